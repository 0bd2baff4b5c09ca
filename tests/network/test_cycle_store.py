"""A standing federation's directory, schedule, window and options, without a network."""

import json
import os
import shutil
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from assertions import assert_error_output, raises_error
from traffic.prevalence_fixtures import (
    C2_NAME,
    MONDAY,
    POLLED_NAME,
    simulate_browsing,
    write_site_directories,
)
from traffic.traffic_fixtures import (
    HOST,
    append_bytes,
    create_scan_flows,
    get_alert_metadata,
    get_traffic_model,
    serialize_flow_log,
    write_flow_log,
)

import vedette
from vedette.config.settings import load_settings
from vedette.durations import DAY, HOUR
from vedette.errors import ErrorCode
from vedette.federation.network.policy import SitePolicy
from vedette.federation.standing.history import RETAINED_CYCLE_COUNT, History
from vedette.federation.standing.schedule import Schedule
from vedette.federation.standing.site_models import SiteModels
from vedette.federation.standing.store import CycleStore
from vedette.section import Section
from vedette.storage.lineage import Lineage
from vedette.storage.model_file import ModelFile
from vedette.traffic.cycle_models import localize_received_model, update_domain_ages
from vedette.traffic.names import get_registered_domain
from vedette.traffic.prevalence.table import Prevalence, PrevalenceTable, hash_domains
from vedette.traffic.rolling_window import link_recent_files, select_recent_logs
from vedette.traffic.synthetic import merge_telemetry
from vedette.training.site_source import LocalSiteSource

MODEL = ModelFile.load(Path(__file__).parents[1] / "fixtures/format-1.vedette")


def create_store(directory, site_name=None):
    store = CycleStore(directory)
    with store.lock_for_service(site_name):
        return store


def add_cycle(store, model_file=MODEL):
    """Store a cycle as a service does, and return its id. Without a model, it has failed."""
    with store.edit_history() as history:
        cycle = history.open_cycle(history.create_cycle_id())
        store.get_cycle_directory(cycle.id).mkdir(parents=True)
        history.end_cycle(cycle.id, bool(model_file), None if model_file else OSError("full"))
        if model_file:
            model_file = Lineage(cycle.id, cycle.started_at, cycle.parent_id).store_in(model_file)
            for site_name in (None, history.site_name):
                model_file.save(store.get_model_path(cycle.id, site_name))
            history.offer_model(cycle)
    return cycle.id


def test_other_sites_sum_all_their_rows_only_a_day_after_the_previous_ones():
    history, is_exact = History(site_name=None), []
    for hour, site_names in [(0, "abcd"), (1, "abc"), (2, "abcd"), (21, "abc"), (26, "abc")]:
        cycle = history.open_cycle(history.create_cycle_id())
        cycle.started_at = hour * HOUR
        is_exact.append(history.get_exact_sites(cycle) in (set(), set(site_names)))
        history.record_exact_sites(cycle, frozenset(site_names))
    assert is_exact == [True, False, True, False, True]
    assert history.exact_sites == ["a", "b", "c"]


def read_deployed_id(store, site_name=None):
    return Lineage.from_model_file(ModelFile.load(store.get_model_path(None, site_name))).id


def list_cycle_fields(store, name):
    return [cycle[name] for cycle in vedette.get_status(store.directory)["cycles"]]


@pytest.fixture
def store(tmp_path):
    return create_store(tmp_path / "run")


def test_cycle_of_a_stopped_service_is_shown_as_interrupted(store, cli):
    add_cycle(store)
    with store.lock_for_service(None):
        with store.edit_history() as history:
            history.open_cycle(history.create_cycle_id())
        assert list_cycle_fields(store, "state") == ["finished", "running"]
    assert list_cycle_fields(store, "state") == ["finished", "interrupted"]
    assert "interrupted" in cli("status", store.directory).out


def test_rollback_pins_and_skips_models_that_were_rolled_back(store, cli):
    first, second, third = (add_cycle(store) for _ in range(3))
    assert second in cli("rollback", store.directory).out
    candidate = add_cycle(store)
    assert read_deployed_id(store) == second
    assert vedette.roll_back(store.directory) == first
    with raises_error(ErrorCode.INVALID_OPTION, "--to", third):
        vedette.roll_back(store.directory)
    assert vedette.roll_back(store.directory, 4) == candidate == read_deployed_id(store)

    cli("rollback", store.directory, "--unpin")
    assert read_deployed_id(store) == candidate
    latest = add_cycle(store)
    assert [cycle.id for cycle in store.load_history().list_ancestry()] == [
        *(latest, candidate, first)
    ]
    output = cli("inspect", store.get_model_path(None)).out
    assert all(model_id in output for model_id in (latest, candidate))


def test_rollback_to_a_corrupt_model_changes_nothing(store):
    first, second = add_cycle(store), add_cycle(store)
    path = store.get_model_path(first)
    path.write_bytes(path.read_bytes()[:-8])
    with raises_error(ErrorCode.CORRUPT_FILE, path):
        vedette.roll_back(store.directory)
    assert vedette.get_status(store.directory)["current_id"] == read_deployed_id(store) == second


def test_disk_use_is_bounded_and_failures_evict_no_model(store):
    pinned_id = vedette.roll_back(store.directory, add_cycle(store))
    model_ids = [add_cycle(store) for _ in range(RETAINED_CYCLE_COUNT + 2)]
    failed_ids = [add_cycle(store, None) for _ in range(RETAINED_CYCLE_COUNT + 2)]
    retained_ids = {path.name for path in store.directory.glob("cycles/*")}
    assert retained_ids == {pinned_id, *model_ids[2:], *failed_ids[2:]}
    status = vedette.get_status(store.directory)
    assert {cycle["id"] for cycle in status["cycles"]} == retained_ids
    codes = [problem["code"] for problem in status["problems"]]
    assert codes == ["not-running", "cycle-failed", "pinned"]


def test_deleted_cycles_leave_the_current_model_in_use(store):
    first, second = add_cycle(store), add_cycle(store)
    shutil.rmtree(store.directory / "cycles")
    assert read_deployed_id(create_store(store.directory)) == second
    for model_id in (None, first):
        with raises_error(ErrorCode.INVALID_OPTION, "--to"):
            vedette.roll_back(store.directory, model_id)
    assert add_cycle(store) == read_deployed_id(store)


def test_restart_completes_an_interrupted_deployment(store):
    first, second = add_cycle(store), add_cycle(store)
    store.get_model_path(None).write_bytes(store.get_model_path(first).read_bytes())
    partial_path = store.directory / ".model.vedette.0123.partial"
    partial_path.touch()
    assert read_deployed_id(create_store(store.directory)) == second
    assert not partial_path.exists()


def test_directory_of_another_kind_is_rejected(store, tmp_path):
    with raises_error(ErrorCode.OUTPUT_EXISTS, store.directory):
        create_store(store.directory, "east")
    with raises_error(ErrorCode.OUTPUT_EXISTS, tmp_path):
        create_store(tmp_path)
    for function in (vedette.get_status, vedette.roll_back, vedette.unpin_model):
        with raises_error(ErrorCode.FILE_NOT_FOUND, "history.json"):
            function(tmp_path)
    assert list(tmp_path.iterdir()) == [store.directory]

    path = store.directory / "history.json"
    document = json.loads(path.read_text())
    cases = {
        "{": ErrorCode.CORRUPT_FILE,
        json.dumps(document | {"current_id": "../x"}): ErrorCode.CORRUPT_FILE,
        json.dumps(document | {"format": 2}): ErrorCode.NEWER_FORMAT,
    }
    for content, code in cases.items():
        path.write_text(content)
        with raises_error(code, path):
            vedette.get_status(store.directory)


def test_site_keeps_its_own_model_after_a_missed_cycle_unless_it_was_rolled_back(tmp_path):
    store = create_store(tmp_path, "east")
    models = SiteModels(store, "east", lambda model_file: (model_file, model_file))
    trained_id = add_cycle(store)

    def receive_model(*model_ids):
        sections = Lineage(model_ids[0], 0, None).store_in(MODEL).to_sections()
        models.store_received_model(sections, model_ids)
        models.deploy_model(model_ids[0])
        return read_deployed_id(store), read_deployed_id(store, "east")

    assert receive_model("2-0000000a", trained_id) == ("2-0000000a", trained_id)
    with store.edit_history() as history:
        assert history.end_cycle("2-0000000a", has_model=True, error=None).state == "missed"
    assert receive_model("3-0000000a", "2-0000000a") == ("3-0000000a", trained_id)
    assert receive_model("4-0000000a") == ("4-0000000a", "4-0000000a")
    assert receive_model("5-0000000a", "4-0000000a") == ("5-0000000a", "5-0000000a")
    vedette.roll_back(tmp_path, trained_id)
    assert receive_model("6-0000000a") == (trained_id, trained_id)
    vedette.unpin_model(tmp_path)
    models.deploy_model("6-0000000a")
    assert read_deployed_id(store) == "6-0000000a"

    for sections in (MODEL.to_sections(), {"schema": Section()}):
        with raises_error(ErrorCode.INVALID_MESSAGE):
            models.store_received_model(sections, ["7-0000000a"])
    assert not store.get_cycle_directory("7-0000000a").exists()


def test_missed_cycle_has_the_coordinators_start_time(tmp_path):
    store, start_time = create_store(tmp_path, "east"), time.time() - DAY
    sections = Lineage("1-0000000a", start_time, None).store_in(MODEL).to_sections()
    models = SiteModels(store, "east", lambda model_file: (model_file, model_file))
    models.store_received_model(sections, ["1-0000000a"])
    assert list_cycle_fields(store, "state") == ["missed"]
    assert list_cycle_fields(store, "started_at") == [start_time]


def test_site_records_the_coordinators_rollback_except_of_its_current_model(tmp_path):
    store = create_store(tmp_path, "east")
    first, second, third = (add_cycle(store) for _ in range(3))
    vedette.roll_back(tmp_path, third)
    SiteModels(store, "east", None).mark_rolled_back([second, third, "9-0000000a"])
    flags = {cycle.id: cycle.is_rolled_back for cycle in store.load_history().cycles}
    assert flags == {first: False, second: True, third: False}


@pytest.mark.parametrize(
    "metadata", [{"id": "../1"}, {"parent_id": 3}, {"created_at": 1e20}], ids=str
)
def test_invalid_lineage_is_rejected(tmp_path, metadata):
    section = Section({"id": "1-0000000a", "created_at": 0} | metadata)
    MODEL.with_sections(lineage=section).save(tmp_path / "model.vedette")
    with raises_error(ErrorCode.CORRUPT_FILE, f"lineage/{next(iter(metadata))}"):
        vedette.load(tmp_path / "model.vedette")


def create_prevalence_model(levels_by_name, last_seen):
    count = len(levels_by_name)
    table = PrevalenceTable(
        site_name="east",
        hash_key=bytes(32),
        start_time=0.0,
        domain_hashes=hash_domains(map(get_registered_domain, levels_by_name), bytes(32)),
        first_seen=np.zeros(count),
        last_seen=np.full(count, last_seen),
        levels=np.array(list(levels_by_name.values()), np.uint8),
        channel_hashes=np.zeros(0, np.uint64),
    )
    return table.store_in(get_traffic_model().model_file)


def test_cycle_after_rollback_continues_the_ages_but_not_the_discounts():
    deployed = create_prevalence_model({POLLED_NAME: Prevalence.ENDORSED}, 1.0)
    latest = create_prevalence_model({C2_NAME: Prevalence.ENDORSED, POLLED_NAME: 0}, 2.0)
    table = PrevalenceTable.from_model_file(update_domain_ages(deployed, latest))
    assert table.last_seen.tolist() == [2, 2]
    assert table.get_prevalence(POLLED_NAME) == Prevalence.ENDORSED
    assert table.get_prevalence(C2_NAME) == Prevalence.UNKNOWN


def test_received_model_cannot_carry_discounts():
    forged = create_prevalence_model({C2_NAME: Prevalence.ENDORSED}, 1.0)
    models = localize_received_model(forged, ())
    assert list(map(PrevalenceTable.from_model_file, models)) == [None, None]


def test_watch_follows_a_rollback_without_losing_its_incidents(store, tmp_path):
    first, second = (add_cycle(store, get_traffic_model().model_file) for _ in range(2))
    scan = create_scan_flows(HOST, 3, 500)
    log_path = write_flow_log(tmp_path / "conn.log", scan[:50])
    monitor = vedette.watch(store.get_model_path(None), log_path)
    with closing(iter(monitor)) as events:
        opening = next(events)
        assert monitor.status.model_id == second
        vedette.roll_back(store.directory)
        append_bytes(log_path, serialize_flow_log(scan[50:]))
        update = next(event for event in events if int(get_alert_metadata(event, "flows")) > 50)
    assert monitor.status.model_id == first
    assert update["flow_id"] == opening["flow_id"]


def test_window_selects_copied_and_unrotated_logs_by_record_time(tmp_path):
    days = [simulate_browsing([f"www.day-{day}.example"], day) for day in (0, 1, 9)]
    write_site_directories({"copied": days[0], "unrotated": merge_telemetry(days)}, tmp_path)
    all_sources = [tmp_path / "copied", tmp_path / "unrotated"]
    sources, start_time = select_recent_logs(all_sources, 7 * DAY, time.time())
    assert sources == all_sources[1:]
    source = LocalSiteSource("east", sources, SitePolicy(), start_time=start_time)
    dataset = source.read_dataset(load_settings())
    assert dataset.frame.height == days[-1].flows.height
    assert dataset.domain_inventory.domains["domain"].to_list() == ["day-9.example"]
    # Records from the future do not move the window.
    assert select_recent_logs(all_sources, 7 * DAY, MONDAY + 3 * DAY)[0] == all_sources


def test_window_links_only_recent_files(tmp_path):
    archive, now = tmp_path / "archive", time.time()
    ages = {"old/conn.log": 9, "recent/conn.log": 6, "recent/dns.log": 8, "../spool/conn.log": 0}
    for name, age_days in ages.items():
        (archive / name).parent.mkdir(parents=True, exist_ok=True)
        (archive / name).write_text(name)
        os.utime(archive / name, (now, now - age_days * DAY))
    (archive / "current").symlink_to(tmp_path / "spool")
    sources = [archive, archive / "old", archive / "old/conn.log", tmp_path / "spool/conn.log"]
    link_recent_files(sources, 0, tmp_path / "window")
    directory, file = link_recent_files(sources, now - 7 * DAY, tmp_path / "window")
    assert file == sources[-1]
    contents = {
        str(path.relative_to(directory)): path.read_text() for path in directory.glob("*/*")
    }
    assert contents == {
        "current/conn.log": "../spool/conn.log",
        "recent/conn.log": "recent/conn.log",
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("weekly", "2026-01-11 03:30:00"),
        ("Daily", "2026-01-06 03:30:00"),
        ("0 */6 * * *", "2026-01-05 18:00:00"),
        ("*/20 * * * * *", "2026-01-05 12:00:20"),
    ],
)
def test_schedule_gives_the_next_time_in_utc(text, expected):
    next_time = Schedule.parse(text).get_next_time(datetime(2026, 1, 5, 12, tzinfo=UTC).timestamp())
    assert next_time == datetime.fromisoformat(f"{expected}Z").timestamp()


@pytest.mark.parametrize(
    ("arguments", "code", "identifier"),
    [
        ("serve --schedule often", ErrorCode.INVALID_OPTION, "'often'"),
        ("serve --schedule daily --quorum 0", ErrorCode.INVALID_OPTION, "--quorum"),
        ("serve --schedule daily --metrics x", ErrorCode.INVALID_OPTION, "--metrics"),
        ("serve --metrics 0", ErrorCode.CONFLICTING_OPTIONS, "--schedule"),
        ("join . --window 7d", ErrorCode.CONFLICTING_OPTIONS, "--standing"),
        ("join . --standing --dry-run", ErrorCode.CONFLICTING_OPTIONS, "--dry-run"),
        ("join . --standing --wait 1", ErrorCode.CONFLICTING_OPTIONS, "--wait"),
        ("join . --standing --window 7", ErrorCode.INVALID_OPTION, "--window"),
        ("join absent --standing", ErrorCode.FILE_NOT_FOUND, "absent"),
        ("join . --standing --previous-run fed", ErrorCode.FILE_NOT_FOUND, "--previous-run"),
    ],
)
def test_invalid_option_is_reported_before_connecting(
    cli, tmp_path, monkeypatch, arguments, code, identifier
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    invite_path = vedette.enroll("east", "fed", "localhost:8443")["east"]
    command, *options = arguments.split()
    target = ["--state", "fed"] if command == "serve" else [invite_path]
    assert_error_output(
        cli(command, *target, *options, "-o", "out", status=2).err, code, identifier
    )
