"""The settings groups, and the reference pages generated from them."""

import runpy
from pathlib import Path
from typing import get_args

import pytest
from assertions import raises_error

from vedette.config import settings
from vedette.config.groups import OPTION_GROUPS, iter_options
from vedette.config.settings import Settings, load_settings
from vedette.errors import ErrorCode
from vedette.features.labels import ClassGrouping
from vedette.features.site_column import MAX_SITES
from vedette.registry import MODELS, STRATEGIES

GENERATOR_PATH = Path(__file__).parents[1] / "docs/generate_reference.py"


def test_settings_has_the_fields_of_every_group_in_order():
    group_fields = [option.name for option in iter_options(*OPTION_GROUPS)]
    assert list(Settings.model_fields) == [*group_fields, "options"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (settings.PATH_OPTIONS, "data test labels previous_run verdicts polygons backbone_path"),
        (settings.TRAFFIC_OPTIONS, "labels home_net previous_run verdicts alerts_per_day"),
        (
            settings.TABLE_OPTIONS,
            "normal ignore keep site_column group_column time_column drop_duplicates smote",
        ),
        (
            settings.IMAGERY_OPTIONS,
            "pipeline backbone backbone_path image_size pixel_size bands white tile",
        ),
    ],
)
def test_derived_option_lists_have_the_expected_members(names, expected):
    assert sorted(names) == sorted(expected.split())


def test_groups_agree_with_the_constants_that_they_cannot_import():
    assert load_settings(sites=MAX_SITES).sites == MAX_SITES
    with raises_error(ErrorCode.INVALID_OPTION, "sites", MAX_SITES + 1):
        load_settings(sites=MAX_SITES + 1)
    assert Settings.model_fields["classes"].annotation == ClassGrouping | None
    assert all(load_settings(classes=name) for name in get_args(ClassGrouping))


def test_values_are_converted_before_validation():
    converted = load_settings(normal=False, ignore="a,b,", keep=[7], local_epochs=2)
    assert (converted.normal, converted.ignore, converted.keep) == ("False", ("a", "b"), ("7",))
    assert converted.epoch_range == (2, 2)


@pytest.mark.parametrize(
    ("options", "code", "identifiers"),
    [
        ({"sites": 2, "site_column": "a"}, ErrorCode.CONFLICTING_OPTIONS, ["--site-column"]),
        ({"group_column": "a", "time_column": "b"}, ErrorCode.CONFLICTING_OPTIONS, ["--time"]),
        ({"strategy": "fedma", "model": "tree"}, ErrorCode.CONFLICTING_OPTIONS, ["fedma", "tree"]),
        ({"smote": True, "model": "dual-engine-gru"}, ErrorCode.CONFLICTING_OPTIONS, ["--smote"]),
        ({"strategy": "unknown"}, ErrorCode.INVALID_OPTION, ["'unknown'", "fedavg"]),
        ({"options": {"unknown": {}}}, ErrorCode.INVALID_OPTION, ["options.unknown"]),
        ({"backbone": "../weights"}, ErrorCode.INVALID_OPTION, ["backbone"]),
        ({"unknown": 1}, ErrorCode.INVALID_OPTION, ["unknown", "test_share"]),
    ],
)
def test_invalid_settings_are_rejected(options, code, identifiers):
    with raises_error(code, *identifiers):
        load_settings(**options)


def test_reference_generator_writes_pages_and_detects_stale_ones(tmp_path):
    run_generator = runpy.run_path(str(GENERATOR_PATH))["main"]
    arguments = ["--output", str(tmp_path)]
    assert run_generator(arguments) == 0
    assert run_generator([*arguments, "--check"]) == 0
    settings_page = (tmp_path / "settings.md").read_text()
    assert "| `test_share` | `--test-share` | number ≥ 0, ≤ 0.5 | `0.1` |" in settings_page
    assert all(f"### {name}\n" in settings_page for name in (*MODELS, *STRATEGIES))
    assert "## data get\n" in (tmp_path / "commands.md").read_text()
    assert all(f"`{code}`" in (tmp_path / "errors.md").read_text() for code in ErrorCode)
    (tmp_path / "errors.md").write_text("stale")
    assert run_generator([*arguments, "--check"]) == 1
    assert (tmp_path / "errors.md").read_text() == "stale"
