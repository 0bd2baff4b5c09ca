"""Sites and coordinators that are killed, suspended, late or removed."""

import signal
from functools import partial

import numpy as np
from network.fault_injection import (
    kill_coordinator_before_checkpoint,
    signal_site_after_training,
    simulate_full_disk,
)
from network.harness import LogFragment, LoopbackFederation, wait_until
from network.site_fixtures import SITE_NAMES, create_site_table, write_site_tables

import vedette


def test_killed_processes_do_not_change_stateful_strategy_result(tmp_path):
    paths = write_site_tables(tmp_path)
    options = "--label", "kind", "--strategy", "scaffold", "--rounds", 8, "--quorum", 3
    uninterrupted_run = vedette.train(
        list(paths.values()), label="kind", model="dual-engine", strategy="scaffold", rounds=8
    )
    with LoopbackFederation(tmp_path, SITE_NAMES) as federation:
        coordinator = federation.start_coordinator(
            *options, setup_hook=partial(kill_coordinator_before_checkpoint, 6)
        )
        killed_site = federation.start_site(
            "east", paths["east"], setup_hook=partial(signal_site_after_training, signal.SIGKILL, 2)
        )
        sites = [federation.start_site(site, paths[site]) for site in SITE_NAMES[1:]]
        killed_site.wait_for_exit(-signal.SIGKILL)
        sites.append(federation.start_site("east", paths["east"]))
        assert f"east {LogFragment.DISCONNECTED}" in coordinator.wait_for_exit(-signal.SIGKILL)
        saved_rounds = federation.read_round_history()
        federation.start_coordinator(*options, "--resume").wait_for_exit()
        for process in sites:
            process.wait_for_exit()

    rounds = federation.read_metrics()["rounds"]
    assert len(saved_rounds) == 6
    assert rounds[:6] == saved_rounds
    assert (
        sum(entry.get("request") == "train" for entry in federation.read_sent_log("west")) == 8 + 1
    )
    expected = [entry["validation_loss"] for entry in uninterrupted_run.metrics["rounds"]]
    np.testing.assert_allclose([entry["validation_loss"] for entry in rounds], expected, rtol=1e-3)


def test_run_skips_suspended_site_and_adds_late_site(tmp_path):
    paths = write_site_tables(tmp_path)
    late_table = create_site_table(3).with_columns(
        kind=create_site_table(3)["kind"].replace("scan", "flood")
    )
    late_table.write_csv(tmp_path / "south.csv")
    options = "--label", "kind", "--rounds", 30, "--deadline", 1
    with LoopbackFederation(tmp_path, SITE_NAMES) as federation:
        coordinator = federation.start_coordinator(*options)
        east = federation.start_site("east", paths["east"])
        north = federation.start_site(
            "north",
            paths["north"],
            setup_hook=partial(signal_site_after_training, signal.SIGSTOP, 5),
        )
        west = federation.start_site(
            "west", paths["west"], setup_hook=partial(signal_site_after_training, signal.SIGSTOP, 2)
        )
        wait_until(lambda: north.is_suspended and west.is_suspended)
        coordinator.wait_for_output(LogFragment.MISSED_DEADLINE)

        # With two of three sites suspended there is no quorum, until a new site joins.
        vedette.remove_sites("west", federation.state_directory)
        coordinator.wait_for_output(LogFragment.REMOVED)
        stalled_round_count = len(federation.read_round_history())
        west.send_signal(signal.SIGCONT)
        assert LogFragment.REMOVED in west.wait_for_exit(2)
        assert len(federation.read_round_history()) <= stalled_round_count + 1 < 20
        vedette.enroll("south", federation.state_directory)
        south = federation.start_site("south", tmp_path / "south.csv")
        wait_until(
            lambda: any(
                entry.get("request") == "train" for entry in federation.read_sent_log("south")
            )
        )
        north.send_signal(signal.SIGCONT)
        for process in (coordinator, east, north, south):
            process.wait_for_exit()

    assert "['flood']" in south.output
    assert "south" in federation.read_metrics()["sent"]["sites"]
    assert (tmp_path / "north" / "model.vedette").exists()


def test_site_waits_while_coordinator_disk_is_full(tmp_path):
    paths = write_site_tables(tmp_path, ["east"])
    options = "--label", "kind", "--rounds", 2
    with LoopbackFederation(tmp_path, paths) as federation:
        east = federation.start_site("east", paths["east"])
        coordinator = federation.start_coordinator(*options, setup_hook=simulate_full_disk)
        assert "No space" in coordinator.wait_for_exit(1)
        federation.start_coordinator(*options, "--resume").wait_for_exit()
        assert "No space" not in east.wait_for_exit()


def test_column_mismatch_is_reported_by_every_process(tmp_path):
    paths = write_site_tables(tmp_path)
    create_site_table(1).drop("duration").write_csv(paths["north"])
    with LoopbackFederation(tmp_path, SITE_NAMES[:2]) as federation:
        processes = [federation.start_site(site, paths[site]) for site in SITE_NAMES[:2]]
        for process in [federation.start_coordinator("--label", "kind"), *processes]:
            output = process.wait_for_exit(2)
            assert "'north'" in output
            assert "'duration'" in output
