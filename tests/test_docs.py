"""The manual's commands run, its links resolve, and its reference matches the source."""

import inspect
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer
from imagery.image_fixtures import (
    UTM_PROFILE,
    generate_mosaic,
    write_backbone,
    write_raster,
    write_tiles,
)
from table_fixtures import create_flow_table

import vedette
from vedette.cli.main import app
from vedette.traffic import synthetic
from vedette.traffic.detectors.registry import DETECTOR_TYPES
from vedette.traffic.incidents.types import INCIDENT_TYPES
from vedette.traffic.logs.zeek import write_conn_log

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
MANUAL_PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
COMMANDS = typer.main.get_command(app).commands
# These need the network, block, take minutes, or name files that only a user has. Their arguments
# are parsed here, and their own tests run them.
PARSE_ONLY_PATTERN = re.compile(
    r"^(serve|console|reproduce|data|status|rollback)|^join(?!.*--dry-run)|--polygons|/opt/|/var/"
    r"|\.pcap|iface:|^watch plant/|^demo -o demo$"
)
THIRD_PARTY_FLAGS = {
    *("--python", "--system", "--wheel", "--with", "--now"),  # uv, useradd and systemctl
    *("--runmode", "--disable-detection", "--datastore", "--input"),  # Suricata and EveBox
    *("--details", "--first-seed", "--logs", "--no-deps"),  # benchmarks
}
BUILT_IN_FLAGS = {"--help", "--install-completion", "--version"}


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.stem)


def extract_commands(page):
    lines = re.findall(r"^(?: {4}|\$ )?vedette (.+)", page.read_text(), re.MULTILINE)
    return [shlex.split(line.removesuffix(" &"), comments=True) for line in lines]


def extract_links(page):
    """Return the path and the anchor of each relative link."""
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def extract_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def add_test_options(arguments):
    """Shorten a command, and adapt it to the synthetic inputs."""
    name = arguments[0]
    options = {"train": "--rounds 2", "compare": "--rounds 2 --seeds 1", "watch": "--once"}
    extra_arguments = options.get(name, "").split()
    if "tiles/" in arguments:
        extra_arguments += ["--backbone", "./backbone", "--image-size", "32"]
    if "flows.csv" in arguments and name != "predict":
        extra_arguments += ["--label", "kind"]
    if "ID" in arguments:
        incident_id = vedette.list_incidents(arguments[1], states=()).incidents[0].incident.id
        arguments = [str(incident_id) if argument == "ID" else argument for argument in arguments]
    return [*arguments, *extra_arguments]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Synthetic data under each file name that the pages use."""
    directory, rng = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    for seed, name in enumerate(["east", "west", "today", "labeled", "train", "flows"]):
        create_flow_table(600, seed).write_csv(directory / f"{name}.csv")
    for name in ("office", "plant", "lab", "current", "logs", "branch-logs", "week"):
        flows = [synthetic.generate_benign_day(rng, "10.0.0", 1767571200.0, 1)]
        if name == "logs":  # The triage commands need an incident.
            flows.append(synthetic.generate_beacon(rng, 1767571200.0, "10.0.0.9", "203.0.113.7"))
        write_conn_log([synthetic.merge_by_end_time(flows)], directory / name / "conn.log")
    triage_page = (DOCS / "how-to/triage-incidents.md").read_text()
    (rules,) = re.findall(r"# allow\.rules\n[^`]+", triage_page)
    (directory / "allow.rules").write_text(rules)
    write_tiles(directory / "tiles", tiles_per_class=20)
    shutil.copytree(directory / "tiles" / "forest", directory / "new")
    write_raster(directory / "scene.tif", generate_mosaic([["forest", "water"]] * 2), **UTM_PROFILE)
    write_backbone(directory / "backbone")
    return directory


@parametrize_pages(filter(extract_commands, MANUAL_PAGES))
def test_commands_run_in_order(page, input_directory, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(input_directory, tmp_path / "work"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for arguments in extract_commands(page):
        if PARSE_ONLY_PATTERN.search(" ".join(arguments)):
            COMMANDS[arguments[0]].make_context(arguments[0], arguments[1:])
            continue
        if "--dry-run" in arguments:
            shutil.copy("fed/invites/east.invite", ".")
        cli(*add_test_options(arguments))


@parametrize_pages([*MANUAL_PAGES, ROOT / "CHANGELOG.md"])
def test_links_resolve_to_file_and_heading(page):
    for path, anchor in extract_links(page):
        assert path.exists(), path
        assert not anchor or anchor in extract_anchors(path), (path, anchor)


def test_index_links_to_every_page():
    linked_paths = {path for path, _ in extract_links(DOCS / "index.md")}
    assert {page.resolve() for page in DOCS.rglob("*.md")} - linked_paths == {DOCS / "index.md"}


def test_pages_named_in_source_exist():
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    paths = re.findall(r"docs/[\w/-]+\.md", source)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_generated_reference_is_current():
    generator = runpy.run_path(str(DOCS / "generate_reference.py"))
    assert generator["main"](["--check"]) == 0, "Run docs/generate_reference.py."


def test_documented_flags_exist():
    parameters = [parameter for command in COMMANDS.values() for parameter in command.params]
    flags = {flag for parameter in parameters for flag in parameter.opts + parameter.secondary_opts}
    manual = "\n".join(page.read_text() for page in MANUAL_PAGES)
    documented_flags = set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", manual))
    assert documented_flags - flags - BUILT_IN_FLAGS - THIRD_PARTY_FLAGS == set()


@pytest.mark.parametrize("name", [name for name in vedette.__all__ if name.islower()])
def test_python_reference_has_function_signature(name):
    page = (DOCS / "reference/python-api.md").read_text()
    (signature,) = re.findall(rf"^\| `{name}\((.*?)\)`", page, re.MULTILINE)
    documented_names = re.findall(r"(?:^|, )\**(\w+)", signature)
    assert documented_names == list(inspect.signature(getattr(vedette, name)).parameters)


def test_signature_table_matches_incident_types():
    page = (DOCS / "reference/alerts.md").read_text()
    rows = re.findall(r"^\| (\d+) \| `(\w+)`.*? \| (.+) \|$", page, re.MULTILINE)
    assert {name: (int(offset), category) for offset, name, category in rows} == {
        name: (info.signature_offset, info.category) for name, info in INCIDENT_TYPES.items()
    }


def test_detector_table_matches_registry():
    page = (DOCS / "reference/detectors.md").read_text()
    rows = re.findall(r"^\| \[`(\w+)`\].* \| (T[\d.]+) \|$", page, re.MULTILINE)
    assert dict(rows) == {
        detector.name: INCIDENT_TYPES[detector.name].technique for detector in DETECTOR_TYPES
    }


def test_extension_examples_are_valid_declarations():
    page = (DOCS / "contributing/extending.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace := {})
    assert namespace["NTP"].schema.names()[-2:] == ["stratum", "reference_id"]
    assert isinstance(namespace["COUNT_TRAINING_ROWS"], vedette.plugins.Query)
