"""What `hunt` and `watch` write to a store."""

import json
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from assertions import raises_error
from triage.triage_fixtures import (
    C2_SERVER,
    DAY,
    HOUR,
    INFECTED_HOST,
    START_TIME,
    create_beacon,
    create_day,
    create_scan,
    dump_store,
    find_incident,
    get_intrusion,
    write_log,
)

import vedette
from vedette.errors import ErrorCode
from vedette.traffic import synthetic
from vedette.traffic.engine import DetectionEngine
from vedette.traffic.synthetic.office_day import C2_NAME, TUNNEL_DOMAIN
from vedette.traffic.triage import database, event_history, evidence
from vedette.traffic.triage.allow_list import AllowList
from vedette.traffic.triage.recorder import StoreOptions, StoreRecorder
from vedette.traffic.triage.records import MAX_EVIDENCE_COUNT
from vedette.traffic.triage.rule_loader import RuleLoader


@pytest.fixture(scope="module")
def intrusion_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("intrusion")
    synthetic.write_zeek_logs(get_intrusion(), directory)
    vedette.hunt(directory, store=directory / "store.db")
    return directory


def get_detail(path, incident_type):
    return vedette.get_incident(path, find_incident(path, incident_type).incident.id)


def create_recorder(path, sections=None):
    engine = DetectionEngine()
    if sections:
        engine.restore_state(sections)
    loader = RuleLoader(engine, AllowList(), path)
    return engine, StoreRecorder(StoreOptions(path), engine, loader, "watch", "log", sections)


def test_second_hunt_adds_nothing_and_store_matches_its_result(intrusion_directory):
    path = intrusion_directory / "store.db"
    before = dump_store(path)
    result = vedette.hunt(intrusion_directory, store=path)
    assert dump_store(path) == before
    ranking = vedette.list_incidents(path)
    assert [stored.incident for stored in ranking.incidents] == result.incidents
    assert ranking.hosts == result.hosts
    (sensor,) = vedette.list_sensors(path)
    assert (sensor.event_counts, sensor.is_running) == (result.event_counts, False)


def test_beacon_evidence_covers_its_whole_span(intrusion_directory):
    detail = get_detail(intrusion_directory / "store.db", "beacon")
    incident, summary = detail.stored.incident, detail.summary
    flows = [event for event in detail.evidence if event["log_type"] == "conn"]
    assert incident.domain == C2_NAME
    assert MAX_EVIDENCE_COUNT / 2 <= len(flows) <= MAX_EVIDENCE_COUNT
    assert flows[0]["ts"] == incident.first_seen
    assert flows[-1]["ts"] > incident.first_seen + 10 * HOUR
    assert sum(count for _, count, _ in summary.buckets) == incident.event_count
    assert sum(b["sequence"] - a["sequence"] == 1 for a, b in pairwise(flows)) > 100
    assert summary.host_count == 1
    assert len(summary.calls) >= 6
    assert all(incident.first_seen - 1 < time < incident.last_seen for time, _ in summary.calls)


def test_each_type_has_the_evidence_for_its_picture(intrusion_directory):
    path = intrusion_directory / "store.db"
    queries = [event["query"] for event in get_detail(path, "dns_tunnel").evidence]
    assert len(queries) > 100
    assert all(query.endswith(TUNNEL_DOMAIN) for query in queries)
    assert len({event["dest_ip"] for event in get_detail(path, "scan").evidence}) > 100
    ranking = vedette.list_incidents(path, types="lateral_movement")
    details = [vedette.get_incident(path, stored.incident.id) for stored in ranking.incidents]
    log_types = {event["log_type"] for detail in details for event in detail.evidence}
    assert log_types == {"conn", "dce_rpc", "smb"}


def test_store_does_not_depend_on_batches_writes_or_restarts(tmp_path, monkeypatch):
    for module in (event_history, evidence):  # Shorter than the beacon's delay before it alerts.
        monkeypatch.setattr(module, "HISTORY_EVENT_COUNT", 40)
    monkeypatch.setattr(event_history, "_MAX_BLOCK_COUNT", 3)
    flows = pl.concat([create_day(), create_scan(START_TIME + 3 * DAY)])
    engine, recorder = create_recorder(tmp_path / "whole.db")
    engine.process_batch(flows)
    recorder.finish_run()

    engine, recorder = create_recorder(tmp_path / "split.db")
    for index, batch in enumerate(flows.iter_slices(31)):
        engine.process_batch(batch)
        if index % 7 == 0:
            recorder.try_write_changes()
        if index in (7, 28):
            sections = engine.export_state() | recorder.export_state()
            engine, recorder = create_recorder(tmp_path / "split.db", sections)
    recorder.finish_run()
    expected = dump_store(tmp_path / "whole.db")
    assert dump_store(tmp_path / "split.db") == expected
    assert sorted(row["is_open"] for row in expected["incidents"]) == [0, 0, 0, 1]


def create_calls(start_time, count, period, port):
    endpoints = {"src_ip": INFECTED_HOST, "dest_ip": C2_SERVER, "dest_port": port}
    return synthetic.create_flows(start_time + period * np.arange(count), 900, 900, **endpoints)


def create_widening_flows(scope):
    """Return an incident that alerts, and hours later comes to include other flows."""
    later = START_TIME + 5 * HOUR
    parts = {
        "port": [create_calls(START_TIME, 200, 60, 6767), create_calls(later, 100, 180, 7676)],
        "first_seen": [
            create_calls(START_TIME, 200, 60, 6767),
            create_calls(START_TIME - HOUR + 7, 20, HOUR, 7676),
        ],
        "destination": [
            create_scan(port_count=200),
            create_scan(later, port_count=100).with_columns(dest_ip=pl.lit("10.1.0.3")),
        ],
    }
    return synthetic.merge_by_end_time(parts[scope])


@pytest.mark.parametrize("scope", ["port", "first_seen", "destination"])
def test_evidence_follows_a_widening_incident_in_any_batches(tmp_path, scope):
    flows, stores = create_widening_flows(scope), []
    for batch_size in (flows.height, 23):
        engine, recorder = create_recorder(path := tmp_path / f"{batch_size}.db")
        for batch in flows.iter_slices(batch_size):
            engine.process_batch(batch)
        recorder.finish_run()
        stores.append(dump_store(path))
    assert stores[0] == stores[1]
    detail = get_detail(path, "scan" if scope == "destination" else "beacon")
    assert detail.summary.matched_counts == {"conn": flows.height}
    assert detail.stored.incident.event_count == flows.height
    keys = [(event["ts"], event["dest_port"]) for event in detail.evidence]
    assert len(keys) == len(set(keys))
    if scope != "destination":
        assert {port for _, port in keys} == {6767, 7676}
        assert all(port in " ".join(detail.stored.incident.reasons) for port in ("6767", "7676"))


def test_destination_is_first_seen_in_any_hosts_flow(tmp_path):
    visit = create_calls(START_TIME - 3 * DAY, 1, 0, 443).with_columns(src_ip=pl.lit("10.1.0.9"))
    log = write_log(tmp_path / "conn.log", visit, create_beacon())
    vedette.hunt(log, store=(path := tmp_path / "store.db"))
    assert get_detail(path, "beacon").destination_first_seen == START_TIME - 3 * DAY


def test_each_rise_in_severity_sends_an_update():
    engine, rises, alerted = DetectionEngine(), {}, {}
    for index, batch in enumerate(create_calls(START_TIME, 300, 60, 443).iter_slices(6)):
        for alert in engine.process_batch(batch):
            alerted.setdefault(alert.incident.severity, index)
        for incident in engine.tracker.snapshot_recorded_incidents():
            rises.setdefault(incident.severity, index)
    assert {"medium", "high"} <= rises.keys()
    assert alerted == rises


def test_hunt_on_part_of_the_logs_does_not_shrink_an_incident(tmp_path):
    path = tmp_path / "store.db"
    vedette.hunt(write_log(tmp_path / "all.log", create_beacon()), store=path)
    before = dump_store(path)
    assert vedette.hunt(
        write_log(tmp_path / "part.log", create_beacon()[:500]), store=path
    ).incidents
    assert dump_store(path) == before


def test_locked_store_delays_the_write_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_BUSY_TIMEOUT_SECONDS", 0.01)
    engine, recorder = create_recorder(path := tmp_path / "store.db")
    assert recorder.try_write_changes()
    engine.process_batch(create_scan(port_count=100))
    with closing(sqlite3.connect(path, autocommit=True)) as other_writer:
        other_writer.execute("BEGIN IMMEDIATE")
        assert not recorder.try_write_changes()
    assert recorder.try_write_changes()
    assert len(get_detail(path, "scan").evidence) == 100


@pytest.mark.parametrize("content", [b"x", b"notes\n" * 1000, None], ids=["byte", "text", "sqlite"])
def test_store_option_never_modifies_another_file(tmp_path, content):
    path, log = tmp_path / "other", write_log(tmp_path / "conn.log", create_scan())
    if content:
        path.write_bytes(content)
    else:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("CREATE TABLE incidents (id)")
    before = path.read_bytes()
    with raises_error(ErrorCode.OUTPUT_EXISTS, path):
        vedette.hunt(log, store=path)
    with raises_error(ErrorCode.OUTPUT_EXISTS, path):
        vedette.watch("default", log, store=path, once=True, force=True)
    with raises_error(ErrorCode.UNSUPPORTED_FORMAT, path):
        vedette.list_incidents(path)
    assert path.read_bytes() == before


def test_closing_record_has_the_final_counts(tmp_path):
    log = write_log(tmp_path / "conn.log", create_scan(), create_scan(START_TIME + 3 * DAY))
    events = list(vedette.watch("default", log, once=True))
    (closing_event,) = [event for event in events if "vedette_closed" in event["alert"]["metadata"]]
    first_incident = [event for event in events if event["flow_id"] == events[0]["flow_id"]]
    assert first_incident[-1] is closing_event
    metadata = closing_event["alert"]["metadata"]
    assert metadata["vedette_flows"] == ["600"]
    assert metadata["vedette_update"] == [str(len(first_incident) - 1)]
    assert closing_event["alert"]["signature_id"] == events[0]["alert"]["signature_id"]


def test_killed_watch_leaves_the_same_store(tmp_path):
    write_log(tmp_path / "all.log", create_day(), create_day(START_TIME + 3 * DAY))
    worker = subprocess.run(
        [sys.executable, Path(__file__).with_name("kill_worker.py"), tmp_path],
        stdout=subprocess.PIPE,
        timeout=300,
        check=True,
    )
    assert json.loads(worker.stdout) == [0, *20 * [-signal.SIGKILL], 0]
    expected = dump_store(tmp_path / "unbroken" / "store.db")
    assert len(expected["incidents"]) == 6
    assert dump_store(tmp_path / "killed" / "store.db") == expected
