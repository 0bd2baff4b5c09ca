"""Configuration errors that stop a coordinator or a site before training."""

from importlib.util import find_spec

import pytest
from assertions import assert_error_output
from network.fault_injection import crash_coordinator, simulate_version_mismatch
from network.harness import PRELOADED_MODULES, LoopbackFederation
from network.site_fixtures import SITE_NAMES, write_site_tables

import vedette
from vedette.errors import ErrorCode


def test_preloaded_modules_exist():
    """The fork server ignores an `ImportError`, so a stale name would only make tests slow."""
    assert all(map(find_spec, PRELOADED_MODULES))


def test_version_mismatch_stops_one_site_and_wrong_label_stops_all(tmp_path):
    paths = write_site_tables(tmp_path, SITE_NAMES[:2], row_count=120)
    with LoopbackFederation(tmp_path, paths) as federation:
        coordinator = federation.start_coordinator("--label", "knid")
        mismatched = federation.start_site(
            "east", paths["east"], setup_hook=simulate_version_mismatch
        )
        assert_error_output(mismatched.wait_for_exit(2), ErrorCode.VERSION_MISMATCH, "9.9")
        assert coordinator.is_running
        sites = [federation.start_site(name, path) for name, path in paths.items()]
        assert_error_output(coordinator.wait_for_exit(2), ErrorCode.NO_VALID_REPLY, "--label")
        assert str(tmp_path) not in coordinator.output
        for site in sites:
            assert "'knid'" in site.wait_for_exit(2)


def test_sites_stop_with_the_reason_for_which_the_coordinator_refuses(tmp_path):
    paths = write_site_tables(tmp_path, SITE_NAMES[:2], row_count=120)
    with LoopbackFederation(tmp_path, paths) as federation:
        coordinator = federation.start_coordinator("--label", "kind", "--model", "logistic")
        for site in [federation.start_site(name, path) for name, path in paths.items()]:
            assert_error_output(site.wait_for_exit(2), ErrorCode.RUN_ABORTED, "--model logistic")
        assert_error_output(coordinator.wait_for_exit(2), ErrorCode.CONFLICTING_OPTIONS)


def test_site_stops_without_the_text_of_an_unexpected_error(tmp_path):
    path = write_site_tables(tmp_path, ["east"], row_count=120)["east"]
    with LoopbackFederation(tmp_path, ["east"]) as federation:
        coordinator = federation.start_coordinator("--label", "kind", setup_hook=crash_coordinator)
        output = federation.start_site("east", path).wait_for_exit(2)
        coordinator.wait_for_output("private detail")
    assert_error_output(output, ErrorCode.RUN_ABORTED)
    assert "private detail" not in output


@pytest.mark.parametrize(
    ("options", "identifier"),
    [
        (["--model", "lightgbm"], "--model lightgbm"),
        (["--quorum", 3], "--quorum"),
        (["--deadline", 0], "--deadline"),
        (["--secure-aggregation"], "--secure-aggregation"),
        (["--privacy-epsilon", 3, "--strategy", "fedavg"], "--strategy fair"),
        (["--test", "absent.csv"], "absent.csv"),
    ],
)
def test_serve_rejects_invalid_options_before_listening(tmp_path, cli, options, identifier):
    vedette.enroll(SITE_NAMES[:2], tmp_path / "fed", "localhost:1")
    command = "serve", "--state", tmp_path / "fed", "-o", tmp_path / "run"
    assert identifier in cli(*command, *options, status=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("setting", "option"), [("sites = 4", "--sites"), ('labels = "labels.csv"', "--labels")]
)
def test_serve_rejects_simulation_or_site_setting_in_config(tmp_path, cli, setting, option):
    config_path = tmp_path / "config.toml"
    config_path.write_text(setting)
    command = "serve", "--state", tmp_path / "fed", "-o", tmp_path / "run", "--config", config_path
    assert_error_output(cli(*command, status=2).err, ErrorCode.CONFLICTING_OPTIONS, option)
