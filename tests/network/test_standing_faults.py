"""Standing federations on their real schedule, with sites that refuse, leave or join only once."""

import signal
import time
from functools import partial

import pytest
from assertions import assert_error_output
from network.fault_injection import kill_coordinator_before_checkpoint, signal_site_after_training
from network.harness import LoopbackFederation, wait_until
from network.site_fixtures import write_site_tables
from network.standing_harness import StandingFederation, backdate_certificates, skip_report

import vedette
from vedette.durations import DAY
from vedette.errors import ErrorCode
from vedette.federation.network.certificates import get_expiry_time
from vedette.federation.network.enrollment import ENROLLMENT_FILE, Enrollment, Invite
from vedette.federation.standing import coordinator as coordinator_module
from vedette.storage import container

TABLE_OPTIONS = "--label", "kind", "--model", "boosted-trees", "--rounds", 1


def check_authority_continuously():
    coordinator_module._AUTHORITY_CHECK_INTERVAL_SECONDS = 0


def test_privacy_limit_spans_cycles_and_a_failed_cycle_stops_no_service(tmp_path):
    paths = write_site_tables(tmp_path, ["east"])
    with StandingFederation(tmp_path, ["east"]) as federation:
        options = "--label", "kind", "--model", "mlp", "--rounds", 1, "--privacy-epsilon", 50
        federation.start_coordinator(*options, setup_hook=skip_report)
        federation.start_site("east", paths["east"], "--privacy-epsilon", 50)
        first, second = map(federation.wait_for_cycle, (1, 2))
        assert federation.wait_for_cycle(2, "east")["error_code"] == ErrorCode.POLICY_VIOLATION
        federation.wait_for_status(lambda status: len(status["cycles"]) > 2, "east")
    assert (first["state"], second["state"]) == ("finished", "failed")
    assert "--privacy-epsilon" in second["error"]
    assert second["started_at"] >= int(first["ended_at"]) + 1
    assert federation.load_lineage("east").id == first["id"]
    ledger_path = tmp_path / "user-state/vedette/privacy-ledger.safetensors"
    assert len(container.read_container("privacy ledger", ledger_path)["entries"].metadata) == 1


def test_site_records_the_reason_for_a_failed_cycle_and_joins_the_next(tmp_path):
    path = write_site_tables(tmp_path, ["east"], 120)["east"]
    with StandingFederation(tmp_path, ["east"]) as federation:
        federation.start_coordinator("--label", "kind", "--model", "logistic")
        site = federation.start_site("east", path)
        cycles = [federation.wait_for_cycle(number, "east") for number in (1, 2)]
        assert "--model logistic" in site.output
    for cycle in cycles:
        assert cycle["error_code"] == ErrorCode.RUN_ABORTED
        assert "--model logistic" in cycle["error"]


def test_cycle_waits_for_no_absent_or_failed_site_and_serves_a_single_join(tmp_path):
    paths = write_site_tables(tmp_path, ["east", "north"], 300)
    with StandingFederation(tmp_path, ["east", "north", "west"]) as federation:
        options = *TABLE_OPTIONS, "--quorum", 1, "--wait", 0
        federation.start_coordinator(*options, schedule="monthly", setup_hook=skip_report)
        older_site = federation.start_site("east", paths["east"], "--window", "0.001s")
        assert federation.wait_for_cycle(1)["error_code"] == ErrorCode.NO_VALID_REPLY
        assert federation.wait_for_cycle(1, "east")["error_code"] == ErrorCode.EMPTY_INPUT
        status = federation.wait_for_status(lambda status: status["next_cycle_time"] and status)
        assert status["next_cycle_time"] <= time.time() + 3600
        assert status["sites"]["east"]["error_code"] == ErrorCode.EMPTY_INPUT
        assert str(tmp_path) not in status["cycles"][0]["error"]

        # A restart retries at once, here with a site that joins without --standing.
        federation.kill_coordinator()
        single_site = LoopbackFederation.start_site(federation, "north", paths["north"])
        options = *TABLE_OPTIONS, "--quorum", 1, "--wait", 120
        vedette.remove_sites("west", federation.state_directory)
        federation.start_coordinator(*options, schedule="monthly", setup_hook=skip_report)
        single_site.wait_for_exit()
        cycle = federation.wait_for_cycle(2)
        assert cycle["site_names"] == ["north"]
        federation.wait_for_model(cycle["id"], "east")
        assert federation.load_lineage("north") == federation.load_lineage("east")

        arguments = federation.invites["east"], paths["east"], "--standing", "-o", tmp_path / "copy"
        federation.start_process("copy", "join", *arguments)
        federation.wait_for_model(cycle["id"], "copy")
        # An idle process notices only at its next message, which a pin causes.
        vedette.roll_back(tmp_path / "east", cycle["id"])
        assert_error_output(older_site.wait_for_exit(2), ErrorCode.CONNECTION_FAILED)


def test_killed_site_and_coordinator_resume_a_cycle_from_its_checkpoint(tmp_path):
    path = write_site_tables(tmp_path, ["east"], 300)["east"]
    options = "--label", "kind", "--model", "mlp", "--strategy", "fedavg", "--rounds", 4
    with StandingFederation(tmp_path, ["east"]) as federation:
        start_coordinator = partial(federation.start_coordinator, *options, schedule="monthly")
        coordinator = start_coordinator(setup_hook=partial(kill_coordinator_before_checkpoint, 3))
        kill_site = partial(signal_site_after_training, signal.SIGKILL, 1)
        federation.start_site("east", path, setup_hook=kill_site).wait_for_exit(-signal.SIGKILL)
        federation.start_site("east", path)
        coordinator.wait_for_exit(-signal.SIGKILL)
        start_coordinator(setup_hook=skip_report)
        cycle = federation.wait_for_cycle(1)
        federation.wait_for_model(cycle["id"], "east")
    entries = federation.read_sent_log(f"east/cycles/{cycle['id']}")
    rounds = [entry.get("round", 0) for entry in entries if entry.get("request") == "train"]
    assert rounds == [0, 1, 2, 2, 3]


def test_standing_site_is_rejected_by_a_coordinator_without_schedule(tmp_path):
    with LoopbackFederation(tmp_path, ["east"]) as federation:
        federation.start_coordinator(*TABLE_OPTIONS)
        output = federation.start_site("east", tmp_path, "--standing").wait_for_exit(2)
    assert_error_output(output, ErrorCode.CONNECTION_FAILED, "--schedule")


def test_running_site_gets_a_renewed_authority(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        backdate_certificates(patch, 100)
        federation = StandingFederation(tmp_path, ["east", "west"])
    state_directory, renewal_path = federation.state_directory, tmp_path / "east/renewed.invite"
    with federation:
        federation.start_coordinator(setup_hook=check_authority_continuously)
        federation.start_site("east", tmp_path)
        federation.wait_for_status(lambda status: status.get("is_connected"), "east")
        enrollment = Enrollment.from_directory(state_directory).renew_authority(state_directory)
        enrollment.save(state_directory / ENROLLMENT_FILE)
        wait_until(renewal_path.exists)
        status = federation.get_status()
    assert get_expiry_time(Invite.load(renewal_path).ca_certificate) > time.time() + 3649 * DAY
    assert [problem["code"] for problem in status["problems"]] == ["no-quorum"]
