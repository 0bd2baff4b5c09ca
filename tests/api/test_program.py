"""Behavior that all commands share: help, options, exit statuses and logging."""

import errno
import os
import re
from pathlib import Path

import pytest
import typer
from assertions import assert_error_output
from table_fixtures import run_cli_process

import vedette
from vedette.cli.main import app
from vedette.errors import ErrorCode
from vedette.federation.network.enrollment import Enrollment
from vedette.registry import MODELS, STRATEGIES

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL_PATH = FIXTURES / "format-1.vedette"
TABLE_PATH = FIXTURES / "format-1-input.csv"
COMMAND_NAMES = [*(command.name for command in app.registered_commands), "data get"]
SETTING_ARGUMENTS = {
    **dict.fromkeys(("label", "normal", "ignore", "keep", "group-column", "time-column"), "a"),
    **dict.fromkeys(("test-share", "false-alarm-rate", "privacy-delta", "miss-rate"), "0.001"),
    **dict.fromkeys(("image-size", "pixel-size", "white", "tile", "sites", "rounds", "seed"), "64"),
    **dict.fromkeys(("alerts-per-day", "local-epochs", "privacy-epsilon"), "2"),
    **dict.fromkeys(("labels", "previous-run", "polygons", "backbone", "site-column"), "a"),
    "verdicts": "a.db",
    "max-rows": "1000",
    **dict.fromkeys(("drop-duplicates", "smote", "secure-aggregation"), None),
    "test": TABLE_PATH,
    "model": "mlp",
    "strategy": "fedavg",
    "classes": "binary",
    "home-net": "10.0.0.0/8",
    "pipeline": "paper",
    "bands": "3,2,1",
    "split": "iid",
    "device": "cpu",
    "aggregate": "mean",
}


@pytest.fixture
def wide_terminal(monkeypatch):
    """Prevents the help from wrapping."""
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 400)
    monkeypatch.setenv("COLUMNS", "400")


@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_command_help_has_example(cli, name):
    assert f"Example: vedette {name}" in cli(*name.split(), "--help").out


def test_train_has_exactly_the_expected_setting_flags():
    parameters = typer.main.get_command(app).commands["train"].params
    flags = {parameter.opts[0] for parameter in parameters if parameter.rich_help_panel}
    assert flags == {f"--{option}" for option in SETTING_ARGUMENTS}


@pytest.mark.usefixtures("wide_terminal")
def test_help_shows_metavars_choices_and_defaults(cli):
    help_text = cli("train", "--help").out
    assert re.search(r"--test-share +P +The .* Default: 0\.1\.", help_text)
    assert re.search(r"--aggregate +RULE .*median, trimmed-mean.* Default: bounded\.", help_text)
    assert re.search(r"--smote +Oversample", help_text)  # A flag shows no value type.


@pytest.mark.usefixtures("wide_terminal")
@pytest.mark.parametrize("name", ["train", "compare", "serve"])
def test_help_lists_registered_names_including_plugins(cli, monkeypatch, name):
    monkeypatch.setitem(MODELS.data, "plugin-model", MODELS.data["mlp"])
    monkeypatch.setitem(STRATEGIES.data, "plugin-strategy", STRATEGIES.data["fedavg"])
    help_text = cli(name, "--help").out
    assert ", ".join(MODELS) in help_text
    assert ", ".join(STRATEGIES) in help_text


@pytest.mark.parametrize(("option", "value"), SETTING_ARGUMENTS.items())
def test_serve_accepts_every_setting_flag_that_it_lists(cli, monkeypatch, tmp_path, option, value):
    def stop_after_validation(_state):
        raise typer.Exit(0)

    monkeypatch.setattr(Enrollment, "from_directory", stop_after_validation)
    arguments = ["serve", "--state", tmp_path, "-o", tmp_path / "run", f"--{option}"]
    arguments += [value] if value else []
    if option == "privacy-delta":
        arguments += ["--privacy-epsilon", 2]
    site_options = "labels", "polygons", "previous-run", "verdicts"
    if option in ("sites", "split", "site-column", "miss-rate", *site_options):
        assert "No such option" in cli(*arguments, status=2).err
    else:
        cli(*arguments)


@pytest.mark.parametrize(
    ("line", "expected"),
    [("--help", "predict"), ("train --help", "--secure-aggregation"), ("--version", "vedette 0.")],
)
def test_help_and_version_import_no_heavy_library(line, expected):
    heavy_packages = ("numpy", "polars", "numba", "torch", "onnxruntime", "tomli_w")
    if line == "--help":  # Typer itself imports pydantic once it parses a value.
        heavy_packages += ("pydantic",)
    result = run_cli_process(*line.split(), blocked_packages=heavy_packages)
    assert expected in result.stdout, result.stderr


def test_every_exported_name_resolves():
    assert all(callable(getattr(vedette, name)) for name in vedette.__all__)
    assert not hasattr(vedette, "unknown")


@pytest.mark.parametrize(
    ("error", "code", "identifier"),
    [
        (MemoryError(), ErrorCode.OUT_OF_MEMORY, "memory"),
        *(
            (OSError(error_number, os.strerror(error_number), "rows.csv"), code, "rows.csv")
            for error_number, code in [
                (errno.EACCES, ErrorCode.PERMISSION_DENIED),
                (errno.ENOSPC, ErrorCode.WRITE_FAILED),
                (errno.EIO, ErrorCode.UNREADABLE_FILE),
            ]
        ),
    ],
)
def test_system_error_exits_1_with_error_code(cli, monkeypatch, error, code, identifier):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(vedette, "inspect", raise_error)
    assert_error_output(cli("inspect", "rows.csv", status=1).err, code, identifier)


def test_quiet_suppresses_progress_but_not_errors(cli, tmp_path):
    arguments = "predict", MODEL_PATH, TABLE_PATH, "-o", tmp_path / "out.csv"
    assert "out.csv" in cli(*arguments).err
    assert cli(*arguments, "--quiet").err == cli("-q", *arguments).err == ""
    assert "missing.csv" in cli("inspect", "missing.csv", "--quiet", status=2).err


@pytest.mark.parametrize(
    ("arguments", "identifier"),
    [
        (["train", "missing.csv"], "missing.csv"),
        (["train", TABLE_PATH, "--label", "unknown"], "'unknown'"),
        (["compare", TABLE_PATH, "--model", "mlp,unknown"], "--model 'unknown'"),
    ],
)
def test_input_error_is_reported_before_pytorch_is_imported(tmp_path, arguments, identifier):
    result = run_cli_process(
        *arguments, "-o", tmp_path / "run", blocked_packages=("torch", "matplotlib")
    )
    assert result.returncode == 2, result.stderr
    assert identifier in result.stderr


def test_unwritable_output_is_rejected_as_input_error(cli, tmp_path):
    assert str(tmp_path) in cli("export", MODEL_PATH, "-o", tmp_path, status=2).err
    output = cli("compare", TABLE_PATH, "--label", "kind", "-o", TABLE_PATH / "run", status=2)
    assert os.strerror(errno.ENOTDIR) in output.err
