"""A coordinator and its sites run five scheduled cycles as real processes, over mutual TLS."""

import os
import signal
import time
from functools import partial
from urllib.request import ProxyHandler, build_opener

import pytest
from assertions import assert_error_output
from network.harness import LogFragment, find_free_port
from network.standing_harness import (
    StandingFederation,
    backdate_certificates,
    get_invite_expiry_time,
    kill_coordinator_at_request,
    limit_cycles,
    remove_key_digests,
    simulate_one_attack,
    skip_report,
)
from prometheus_client.parser import text_string_to_metric_families
from traffic.prevalence_fixtures import (
    BROWSED_NAME,
    MONDAY,
    SITE_NAMES,
    simulate_browsing,
    simulate_sites,
    write_site_directories,
)

import vedette
from vedette.durations import DAY
from vedette.errors import ErrorCode
from vedette.federation.network.sent_log import read_sent_log
from vedette.federation.protections.sampling.exact_runs import EXACT_RUNS_FILE
from vedette.storage.lineage import Lineage
from vedette.traffic import synthetic
from vedette.traffic.prevalence.table import Prevalence, PrevalenceTable

LATE_SITE, REMOVED_SITE = "south", "west"
REMAINING_SITES = ["east", "north", LATE_SITE]


def run_hooks(*hooks):
    for hook in hooks:
        hook()


def read_metrics(port):
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        (sample.name.removeprefix("vedette_federation_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def roll_logs_forward(directory, day):
    """Age the site's logs out of the window, and add those of a later day."""
    for path in directory.rglob("*.log"):
        os.utime(path, (0, time.time() - 8 * DAY))
    synthetic.write_zeek_logs(simulate_browsing([BROWSED_NAME], day), directory / f"day-{day}")


@pytest.fixture
def federation(tmp_path):
    """An enrollment in the earlier releases' format, whose invites expire in 65 days."""
    with pytest.MonkeyPatch.context() as patch:
        backdate_certificates(patch, 300)
        federation = StandingFederation(tmp_path, SITE_NAMES)
    remove_key_digests(federation.state_directory)
    with federation:
        yield federation


def has_sampled_rows(site_directory, cycle_id):
    entries = read_sent_log(site_directory / "cycles" / cycle_id)
    return any(entry.get("request") == "set_sample" for entry in entries)


def test_five_cycles_survive_kill_late_site_removal_and_rollback(federation, tmp_path, cli):
    logs = write_site_directories(simulate_sites([*SITE_NAMES, LATE_SITE]), tmp_path / "logs")
    limit_path, metrics_port = tmp_path / "cycle-limit", find_free_port()
    limit_path.write_text("1")
    hold_cycles = partial(run_hooks, skip_report, partial(limit_cycles, limit_path))
    kill_in_cycle_2 = partial(kill_coordinator_at_request, "count_peaks", 2)
    start_coordinator = partial(federation.start_coordinator, "--metrics", metrics_port)
    coordinator = start_coordinator(setup_hook=partial(run_hooks, hold_cycles, kill_in_cycle_2))
    start_site = partial(federation.start_site, setup_hook=simulate_one_attack)
    sites = {name: start_site(name, logs[name]) for name in SITE_NAMES}

    def run_cycle(number, site_names):
        limit_path.write_text(str(number))
        cycle = federation.wait_for_cycle(number)
        assert (cycle["state"], cycle["site_names"]) == ("finished", sorted(site_names))
        for name in site_names:
            assert federation.wait_for_cycle(number, name)["state"] == "finished"
        return cycle["id"]

    # Cycle 1 starts at once. The sites count their domains, and renew their certificates.
    first_id = run_cycle(1, SITE_NAMES)
    federation.wait_for_model(first_id, *SITE_NAMES)
    first_table = PrevalenceTable.from_model_file(federation.load_own_model("east"))
    assert first_table.get_prevalence(BROWSED_NAME) == Prevalence.ENDORSED
    for name in SITE_NAMES:
        assert get_invite_expiry_time(federation.invites[name]) < time.time() + 66 * DAY
        assert get_invite_expiry_time(tmp_path / name / "renewed.invite") > time.time() + 364 * DAY

    # The coordinator is killed during cycle 2, and resumes it. The sites are not restarted.
    limit_path.write_text("2")
    coordinator.wait_for_exit(-signal.SIGKILL)
    status = federation.get_status()
    assert [problem["code"] for problem in status["problems"]] == ["not-running"]
    assert [cycle["state"] for cycle in status["cycles"]] == ["finished", "interrupted"]
    coordinator = start_coordinator(setup_hook=hold_cycles)
    second_id = run_cycle(2, SITE_NAMES)
    assert second_id == status["cycles"][-1]["id"]

    # A late site has the current model before any cycle, and takes part in cycle 3.
    vedette.enroll(LATE_SITE, federation.state_directory)
    sites[LATE_SITE] = start_site(LATE_SITE, logs[LATE_SITE], "--home-net", "10.1.0.0/16")
    federation.wait_for_model(second_id, LATE_SITE)
    description = vedette.inspect(federation.get_own_model_path(LATE_SITE))
    assert description["lineage"]["id"] == second_id
    assert description["flows"]["home_net"] == ["10.1.0.0/16"]
    third_id = run_cycle(3, [*SITE_NAMES, LATE_SITE])
    federation.wait_for_model(third_id, *REMAINING_SITES)
    assert federation.load_lineage("east").parent_id == second_id
    # Its sums would otherwise differ from those of cycle 2 by exactly the late site's rows.
    assert has_sampled_rows(tmp_path / "east", third_id)
    assert not has_sampled_rows(tmp_path / "east", second_id)
    assert (federation.state_directory / EXACT_RUNS_FILE).exists()

    # A removed site exits, and keeps its model.
    vedette.remove_sites(REMOVED_SITE, federation.state_directory)
    output = sites.pop(REMOVED_SITE).wait_for_exit(2)
    assert_error_output(output, ErrorCode.CONNECTION_FAILED, LogFragment.REMOVED)
    assert federation.get_own_model_path(REMOVED_SITE).exists()

    # A rollback restores each site's own earlier model, and cycle 4 does not undo it.
    cli("rollback", federation.run_directory)
    federation.wait_for_model(second_id, *REMAINING_SITES)
    roll_logs_forward(logs["east"], day=3)
    fourth_id = run_cycle(4, REMAINING_SITES)
    for name in REMAINING_SITES:
        expected = federation.get_own_model_path(name, second_id).read_bytes()
        assert federation.get_own_model_path(name).read_bytes() == expected
        cycles = vedette.get_status(federation.get_own_model_path(name).parents[1])["cycles"]
        assert [cycle["id"] for cycle in cycles if cycle["is_rolled_back"]] == [third_id]
    metrics = read_metrics(metrics_port)
    assert metrics["model_pinned",] == metrics["model_info", second_id] == 1
    assert metrics["site_connected", LATE_SITE] == 1
    assert ("site_connected", REMOVED_SITE) not in metrics
    output = cli("status", federation.run_directory).out
    assert all(text in output for text in ("[pinned]", second_id, fourth_id, LATE_SITE))

    # After --unpin, cycle 5 is deployed. Its logs are only the window's, and ages carry over.
    cli("rollback", federation.run_directory, "--unpin")
    assert federation.get_status()["current_id"] == second_id
    roll_logs_forward(logs["east"], day=9)
    fifth_id = run_cycle(5, REMAINING_SITES)
    federation.wait_for_model(fifth_id, *REMAINING_SITES)
    global_model = vedette.load(federation.run_directory / "model.vedette").model_file
    assert Lineage.from_model_file(global_model) == federation.load_lineage("east")
    assert federation.load_lineage("east").parent_id == second_id
    table = PrevalenceTable.from_model_file(federation.load_own_model("east"))
    assert table.first_seen[0] < MONDAY + DAY < MONDAY + 9 * DAY < table.last_seen[0]
    assert table.levels.any()
    assert not table.levels[table.last_seen < MONDAY + 2 * DAY].any()
    assert federation.get_status()["problems"] == []

    for process in (*sites.values(), coordinator):
        process.send_signal(signal.SIGTERM)
        process.wait_for_exit()
