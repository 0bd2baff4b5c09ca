"""The `federate-traffic` extra excludes PyTorch, and suffices to train on flow logs."""

import subprocess
import tomllib
from contextlib import ExitStack
from functools import cache
from importlib import metadata
from pathlib import Path

from network.harness import TIMEOUT_SECONDS, find_free_port
from network.site_fixtures import write_site_logs
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from table_fixtures import build_cli_command, run_cli_process

import vedette

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def list_installed_distributions():
    """Return the transitive requirements of `vedette[federate-traffic]`."""
    lines = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["federate-traffic"]
    pending, names = list(map(Requirement, lines)), set()
    while pending:
        requirement = pending.pop()
        names.add(canonicalize_name(requirement.name))
        environments = [{"extra": extra} for extra in ("", *requirement.extras)]
        pending += [
            dependency
            for dependency in map(Requirement, metadata.requires(requirement.name) or ())
            if canonicalize_name(dependency.name) not in names
            and (not dependency.marker or any(map(dependency.marker.evaluate, environments)))
        ]
    return names


@cache
def list_absent_packages():
    installed = list_installed_distributions() | {"vedette"}
    return tuple(
        package
        for package, distributions in metadata.packages_distributions().items()
        if installed.isdisjoint(map(canonicalize_name, distributions))
    )


def test_extra_installs_no_training_library():
    assert {"torch", "sklearn", "lightgbm"} <= set(list_absent_packages())


def test_train_needs_only_the_extra(tmp_path):
    logs, _, _ = write_site_logs(tmp_path, host_count=1)
    arguments = "train", *logs.values(), "-o", tmp_path / "run"
    process = run_cli_process(*arguments, blocked_packages=list_absent_packages())
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "run/report.html").is_file()


def test_serve_and_join_train_a_classifier_with_only_the_extra(tmp_path):
    logs, _, labels_path = write_site_logs(tmp_path, sites=["north"])
    invites = vedette.enroll(["north"], tmp_path / "state", f"127.0.0.1:{find_free_port()}")
    commands = [
        ("serve", "--state", tmp_path / "state", "--rounds", 2, "-o", tmp_path / "run"),
        ("join", invites["north"], logs["north"], "--labels", labels_path, "-o", tmp_path / "site"),
    ]
    with ExitStack() as stack:
        processes = []
        for arguments in commands:
            command = build_cli_command(*arguments, blocked_packages=list_absent_packages())
            processes.append(stack.enter_context(subprocess.Popen(command)))
            stack.callback(processes[-1].kill)
        for process in processes:
            assert process.wait(TIMEOUT_SECONDS) == 0
    assert vedette.load(tmp_path / "site/model.vedette").classes == ["normal", "implant"]
