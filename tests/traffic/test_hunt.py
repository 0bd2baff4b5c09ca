"""`hunt` and the engine behind it: the interface, ranking, determinism and bounded state."""

import json
import subprocess
from functools import cache
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from assertions import raises_error
from traffic.traffic_fixtures import (
    HOST,
    HOUR,
    SERVER,
    TUESDAY,
    create_scan_flows,
    create_seeded_rng,
    get_alert_metadata,
    get_benign_flows,
    get_traffic_model,
    list_incidents,
    start_cli_process,
    train_traffic_run,
    write_flow_log,
)

import vedette
from vedette.errors import ErrorCode
from vedette.storage.container import deserialize_container, serialize_container
from vedette.traffic import synthetic
from vedette.traffic.engine import DetectionEngine
from vedette.traffic.incidents import tracker
from vedette.traffic.incidents.incident import rank_hosts
from vedette.traffic.logs import sensor

OFFICE = synthetic.Office(client_count=6)
INFECTED_HOST = OFFICE.infected_client.address
INCIDENT_KEYS = {
    *("id", "type", "source", "destination", "domain", "port", "direction", "severity", "score"),
    *("first_seen", "last_seen", "event_count", "reasons"),
}


@cache
def get_infected_day():
    rng = create_seeded_rng()
    return synthetic.merge_telemetry(
        [synthetic.simulate_office_day(rng, OFFICE), synthetic.simulate_intrusion(rng, OFFICE)]
    )


@pytest.fixture(scope="module")
def log_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("zeek")
    synthetic.write_zeek_logs(get_infected_day(), directory)
    return directory


def test_base_install_prints_the_ranking_as_json(log_directory):
    with start_cli_process("hunt", log_directory, "--json", stdout=subprocess.PIPE) as process:
        result = json.loads(process.communicate()[0])
    assert process.returncode == 0
    hosts, incidents = result["hosts"], result["incidents"]
    assert hosts[0]["address"] == INFECTED_HOST
    for values in ([host["risk"] for host in hosts], [item["score"] for item in incidents]):
        assert values == sorted(values, reverse=True)
        assert 0 < values[-1] <= values[0] <= 1
    assert all(incident.keys() >= INCIDENT_KEYS and incident["reasons"] for incident in incidents)
    assert {item["type"] for item in incidents if item["source"] == INFECTED_HOST} == {
        *("beacon", "scan", "lateral_movement", "dns_tunnel")
    }


def test_hunt_lists_what_watch_alerts_on_and_all_adds_findings(log_directory):
    incidents = vedette.hunt(log_directory).incidents
    events = vedette.watch("default", log_directory, once=True)
    opened_ids = [
        event["flow_id"] for event in events if get_alert_metadata(event, "update") == "0"
    ]
    assert sorted(opened_ids) == sorted(incident.id for incident in incidents)
    with_findings = vedette.hunt(log_directory, include_findings=True).incidents
    assert with_findings[: len(incidents)] == incidents
    assert 0 < max(finding.score for finding in with_findings[len(incidents) :]) < 0.5


def test_benign_log_exits_with_zero_and_empty_lists(cli, tmp_path):
    log = write_flow_log(tmp_path / "conn.log", get_benign_flows())
    assert json.loads(cli("hunt", log, "--json").out) == {"hosts": [], "incidents": []}


def test_missing_log_is_an_error(tmp_path):
    with raises_error(ErrorCode.FILE_NOT_FOUND, "absent.log"):
        vedette.hunt(tmp_path / "absent.log")


def test_hostile_name_is_escaped_for_the_terminal(cli, tmp_path):
    day = get_infected_day().filter_rows(pl.col("src_ip") == INFECTED_HOST)
    hostile_names = pl.col("server_name").str.replace("^", "\x1b[2J[bold]")
    events = {"ssl": day.events["ssl"].with_columns(hostile_names)}
    synthetic.write_zeek_logs(synthetic.Telemetry(day.flows, events), tmp_path)
    stdout = cli("hunt", tmp_path).out
    assert r"\x1b[2j[bold]" in stdout
    assert "\x1b" not in stdout


@pytest.mark.parametrize("seed", range(2))
def test_incidents_do_not_depend_on_batching_or_restarts(seed):
    day = get_infected_day()
    cuts = OFFICE.start_time + np.sort(create_seeded_rng(seed).uniform(0, 24 * HOUR, 4))
    state = None
    for start, end in pairwise([0, *cuts, np.inf]):
        engine = DetectionEngine()
        if state:
            engine.restore_state(deserialize_container("watch state", state, ""))
        flows = day.flows.filter((pl.col("ts") + pl.col("duration")).is_between(start, end))
        is_due = pl.col("ts").is_between(start, end)
        engine.process_batch(
            flows, {name: rows.filter(is_due) for name, rows in day.events.items()}
        )
        state = serialize_container("watch state", engine.export_state())
    incidents = {item for item in engine.tracker.list_open_incidents() if item.is_alert}
    assert incidents == set(list_incidents(day.flows, day.events))


def test_incidents_and_alerts_do_not_depend_on_the_core_count(tmp_path, monkeypatch):
    day = get_infected_day().filter_rows(pl.col("src_ip") == INFECTED_HOST)
    synthetic.write_zeek_logs(day, tmp_path)
    monkeypatch.setattr(sensor, "BATCH_ROW_COUNT", len(day.flows) // 2)
    monkeypatch.setattr("vedette.traffic.engine._MIN_PARALLEL_ROW_COUNT", 0)
    model = get_traffic_model()

    def analyze_logs(core_count):
        monkeypatch.setattr(pl, "thread_pool_size", lambda: core_count)
        incidents = vedette.hunt(tmp_path, model=model, include_findings=True).incidents
        return incidents, list(vedette.watch(model, tmp_path, once=True))

    expected_results = analyze_logs(1)
    assert all(expected_results)
    assert analyze_logs(4) == expected_results


def test_later_names_do_not_change_a_resolved_chunk():
    day = get_infected_day()
    chunks = DetectionEngine().resolve_chunks(day.flows, day.events)
    names = next(chunks).batch.names
    expected_names = dict(names)
    assert any(chunk.batch.names.keys() - expected_names.keys() for chunk in list(chunks))
    assert names == expected_names


def test_different_types_outrank_repeats_of_one_type():
    rng = create_seeded_rng()
    beacons = [
        synthetic.generate_beacon(rng, TUESDAY, source, f"198.19.{index}.1")
        for index, source in enumerate([HOST] + ["10.1.0.12"] * 4)
    ]
    flows = synthetic.merge_by_end_time([*beacons, create_scan_flows(HOST, 1, 60)])
    assert [host.address for host in rank_hosts(list_incidents(flows))] == [HOST, "10.1.0.12"]


def test_scan_after_a_quiet_day_is_a_new_incident_and_both_have_final_counts():
    scans = [create_scan_flows(HOST, hour, count) for hour, count in ((0, 303), (50, 777))]
    incidents = list_incidents(synthetic.merge_by_end_time(scans))
    assert sorted(incident.event_count for incident in incidents) == [303, 777]
    assert incidents[0].id != incidents[1].id


def create_probes(count, start_time, flows_per_second):
    sources = [f"198.19.{index // 250}.{index % 250 + 1}" for index in range(count)]
    endpoints = {"src_ip": sources, "dest_ip": SERVER, "dest_port": 23}
    times = start_time + np.arange(count) / flows_per_second
    return synthetic.create_flows(times, conn_state="S0", label="probe", **endpoints)


def test_many_sources_against_one_target_raise_few_alerts_with_a_classifier():
    probes = create_probes(1000, TUESDAY - 24 * HOUR, 0.02)
    flows = synthetic.merge_by_end_time([get_benign_flows(), probes])
    model_file = train_traffic_run(flows, rounds=10).model.model_file
    for flows_per_second in (0.05, 5, 5000):
        engine = DetectionEngine(model_file)
        alerts = engine.process_batch(create_probes(30_000, TUESDAY, flows_per_second))
        assert engine.model.flagged_flow_count > 15_000
        assert len(alerts) <= 20
        assert max(alert.incident.event_count for alert in alerts) >= 3000


def test_open_findings_are_bounded_and_cannot_evict_an_incident(monkeypatch):
    monkeypatch.setattr(tracker, "MAX_OPEN_COUNT", 20)
    sessions = synthetic.create_flows(
        TUESDAY + HOUR + np.arange(200.0),
        2000,
        2000,
        src_ip=[f"10.2.0.{host}" for host in range(1, 201)],
        dest_ip=SERVER,
        dest_port=22,
    )
    engine = DetectionEngine()
    engine.process_batch(synthetic.merge_by_end_time([create_scan_flows(HOST, 0), sessions]))
    is_alert = [incident.is_alert for incident in engine.tracker.list_open_incidents()]
    assert sorted(is_alert) == [False] * 20 + [True]


@pytest.mark.parametrize("has_model", [False, True])
def test_traceroute_icmp_errors_and_an_attachment_are_quiet(has_model):
    causes = ("traceroute", "icmp_errors", "attachment", "multicast", "video_calls")
    day = synthetic.merge_telemetry(
        synthetic.benign.BENIGN_SIMULATORS[name](create_seeded_rng(), OFFICE) for name in causes
    )
    model_file = get_traffic_model().model_file if has_model else None
    assert list_incidents(day.flows, model_file=model_file) == []


@pytest.mark.parametrize(
    ("path", "incident_type", "source", "destination"),
    [
        ("motd-taidoor", "beacon", "192.168.99.51", "104.248.234.238"),
        ("motd-numinon", "beacon", "192.168.2.115", "64.23.212.29"),
        ("rita-proxy", "beacon", "10.136.0.18", "www.honestimnotevil.com"),
        ("ctu-remcos", "beacon", "192.168.1.107", "66.63.168.35"),
        ("daca/c2-dnscat-bind9.pcap.gz", "dns_tunnel", "192.168.0.30", "example.attack"),
        ("ssh-guessing", "brute_force", "147.32.80.40", "147.32.80.37"),
        (
            "otrf/lat-covenant_sharpwmi_create_dcerpc_wmi.pcap.gz",
            *("lateral_movement", "172.18.39.5", "172.18.39.6"),
        ),
    ],
)
def test_real_attack_ranks_first(data_dir, path, incident_type, source, destination):
    result = vedette.hunt(data_dir / "telemetry" / path)
    top = result.incidents[0]
    assert (top.type, top.source, top.domain or top.destination) == (
        incident_type,
        source,
        destination,
    )
    assert result.hosts[0].address == source
