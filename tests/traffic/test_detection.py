"""What a trained model adds to the built-in detectors, and what it can never take away."""

from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from traffic.prevalence_fixtures import CLIENT, POLLED_NAME
from traffic.traffic_fixtures import (
    EXTERNAL_HOST,
    HOST,
    HOUR,
    SERVER,
    TUESDAY,
    create_scan_flows,
    create_seeded_rng,
    create_sweep_flows,
    get_attack_flows,
    get_benign_flows,
    get_traffic_model,
    list_incidents,
    train_traffic_run,
    write_flow_log,
)

import vedette
from vedette.features.statistics import count_grid_bins
from vedette.traffic import synthetic
from vedette.traffic.detectors.trained_model import compute_incident_threshold
from vedette.traffic.engine import DetectionEngine
from vedette.traffic.logs.reader import open_flows
from vedette.traffic.synthetic.command_and_control import BeaconProfile, simulate_beacon

NOON = TUESDAY + 12 * HOUR
BENIGN = pl.col("label") == "benign"
UNLABELED = {"label": pl.lit(None, pl.String)}


def generate_alerts(model, *batches, **options):
    return DetectionEngine(model.model_file, **options).process_batch(
        synthetic.merge_by_end_time(batches)
    )


def test_benign_day_raises_no_alert():
    assert generate_alerts(get_traffic_model(), get_benign_flows(TUESDAY)) == []


@pytest.mark.parametrize(
    ("generate_attack", "hosts", "incident_type", "direction"),
    [
        (synthetic.generate_port_scan, [HOST, SERVER], "scan", "internal"),
        (synthetic.generate_host_scan, [HOST], "scan", "outbound"),
        (synthetic.generate_flood, [SERVER], "flood", "inbound"),
        (synthetic.generate_brute_force, [EXTERNAL_HOST, SERVER], "brute_force", "inbound"),
        (synthetic.generate_beacon, [HOST, EXTERNAL_HOST], "beacon", "outbound"),
        (synthetic.generate_slow_upload, [HOST, EXTERNAL_HOST], "upload", "outbound"),
    ],
)
def test_attack_is_one_incident_that_the_baseline_corroborates(
    generate_attack, hosts, incident_type, direction
):
    flows = generate_attack(create_seeded_rng(), NOON, *hosts)
    flows = synthetic.merge_by_end_time([get_benign_flows(TUESDAY), flows])
    [untrained], [trained] = (
        list_incidents(flows, model_file=model_file)
        for model_file in (None, get_traffic_model().model_file)
    )
    assert (trained.type, trained.direction) == (incident_type, direction)
    assert trained.id == untrained.id
    assert trained.score > untrained.score
    assert "baseline is" in trained.reasons[-1]


@pytest.mark.parametrize("frequent_server", ["203.0.113.7", "api.frequent-poller.test"])
@pytest.mark.parametrize("address_count", [1, 4])
def test_baseline_corroborates_only_the_channel_that_it_measured(frequent_server, address_count):
    def simulate_channel(server, period_seconds):
        profile, rng = BeaconProfile(period_seconds=period_seconds), create_seeded_rng()
        return simulate_beacon(rng, TUESDAY, CLIENT, server, profile, address_count=address_count)

    telemetry = synthetic.merge_telemetry(
        [simulate_channel(frequent_server, 30), simulate_channel(POLLED_NAME, 900)]
    )

    def find_beacons(model_file):
        engine = DetectionEngine(model_file)
        engine.process_batch(telemetry.flows, telemetry.events)
        incidents = engine.tracker.list_open_incidents()
        return {item.domain or item.destination: item for item in incidents}

    untrained, trained = find_beacons(None), find_beacons(get_traffic_model().model_file)
    assert trained[POLLED_NAME] == untrained[POLLED_NAME]
    if address_count == 1:  # A baseline measures each address separately.
        assert trained[frequent_server].score > untrained[frequent_server].score


def test_baseline_alerts_on_a_behavior_that_no_detector_assesses():
    sweep = create_sweep_flows(HOST, 12)
    assert list_incidents(sweep) == []
    alert = generate_alerts(get_traffic_model(), sweep)[0]
    assert (alert.incident.type, alert.incident.origin) == ("scan", "baseline")
    host_count = sweep["dest_ip"].index_of(alert.event["dest_ip"]) + 1
    assert alert.incident.reasons == (
        f"{host_count} distinct hosts contacted on one port in one minute; baseline is 20",
    )


def test_training_or_calibrating_on_an_infection_does_not_hide_it(tmp_path):
    infected_log = write_flow_log(tmp_path / "conn.log", get_attack_flows())
    expected_ids = {incident.id for incident in list_incidents(get_attack_flows())}
    assert len(expected_ids) == 3
    for model in (
        train_traffic_run(get_attack_flows()).model,
        vedette.calibrate(get_traffic_model(), infected_log),
    ):
        incidents = list_incidents(get_attack_flows(), model_file=model.model_file)
        assert {incident.id for incident in incidents} == expected_ids


def test_incident_threshold_meets_the_budget_on_average():
    incident_counts = []
    for seed in range(200):
        held_out, next_day = np.split(create_seeded_rng(seed).lognormal(size=300 + 1200), [300])
        counts = count_grid_bins(held_out[:, None]).ravel()
        replay = {"weights": counts, "unsuspected_weights": counts, "seconds": [6 * HOUR]}
        incident_counts.append(
            (next_day > compute_incident_threshold(replay, alerts_per_day=8)).sum()
        )
    assert 5 < np.mean(incident_counts) <= 8.5


def test_low_threshold_flags_benign_flows_without_raising_incidents():
    engine = DetectionEngine(
        train_traffic_run(get_benign_flows(), false_alarm_rate=0.05).model.model_file
    )
    alerts = engine.process_batch(
        synthetic.merge_by_end_time([get_benign_flows(TUESDAY), create_scan_flows(HOST, 3)])
    )
    assert engine.model.flagged_flow_count > 400
    assert {alert.incident.type for alert in alerts} == {"scan"}


def test_only_allowed_sources_are_skipped():
    scans = (
        create_scan_flows(HOST, 3),
        create_scan_flows("10.1.9.9", 4),
    )
    alerts = generate_alerts(get_traffic_model(), *scans, allowed_cidrs=["10.1.9.0/24"])
    assert {alert.event["src_ip"] for alert in alerts} == {HOST}


@pytest.mark.parametrize("name", ["dual-engine", "dual-engine-gru"])
def test_alerts_do_not_depend_on_batching_or_restarts(name):
    model_file = train_traffic_run(get_benign_flows()[::3], model=name, rounds=2).model.model_file
    flows = get_attack_flows()
    alerts = []
    state = None
    boundaries = [
        0,
        1,
        *sorted(create_seeded_rng().integers(len(flows), size=6).tolist()),
        len(flows),
    ]
    for start, end in pairwise(boundaries):
        engine = DetectionEngine(model_file)
        if state:
            engine.restore_state(state)
        alerts += engine.process_batch(flows[start:end])
        state = engine.export_state()
    assert "10.1.0.12" in {alert.event["src_ip"] for alert in alerts}
    assert alerts == DetectionEngine(model_file).process_batch(flows)


def read_flows(data_dir, name):
    return pl.concat(open_flows(data_dir / name).iter_batches())


def test_held_out_ctu_day_raises_few_incidents(data_dir):
    *training_days, day = (
        read_flows(data_dir, f"ctu/normal-{n}.conn.log.labeled").filter(BENIGN)
        for n in (40, 42, 43)
    )
    engine = DetectionEngine(
        train_traffic_run(
            *(flows.with_columns(**UNLABELED) for flows in training_days)
        ).model.model_file
    )
    assert len({alert.incident.id for alert in engine.process_batch(day)}) <= 10
    assert engine.model.flagged_flow_count <= 0.01 * len(day)


def test_iot_23_is_detected_without_labels(data_dir):
    name = "iot-23/capture-34-1.conn.log.labeled"
    flows = read_flows(data_dir, name)
    is_training_period = pl.col("ts") <= flows.filter(BENIGN)["ts"].median()
    model = train_traffic_run(
        flows.filter(BENIGN, is_training_period).with_columns(**UNLABELED)
    ).model
    flows = flows.hstack(model.predict(data_dir / name).select("alert"))
    assert np.mean(flows.filter(~BENIGN)["alert"].to_numpy()) >= 0.9
    assert np.mean(flows.filter(BENIGN, ~is_training_period)["alert"].to_numpy()) <= 0.02
