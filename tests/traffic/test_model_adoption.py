"""A site rejects a classifier or a baseline only on its own evidence, and reports the fallback."""

import weakref
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest
from traffic.traffic_fixtures import (
    EXTERNAL_HOST,
    HOST,
    HOUR,
    MONDAY,
    create_scan_flows,
    create_seeded_rng,
    create_sweep_flows,
    get_benign_flows,
    write_flow_log,
)

import vedette
from vedette.section import Section
from vedette.traffic import synthetic
from vedette.traffic.engine import DetectionEngine
from vedette.traffic.logs.sensor import SensorBatch, read_batches
from vedette.traffic.ranking.adoption import Adoption, ReplayCounts
from vedette.traffic.ranking.model_replay import select_model
from vedette.traffic.ranking.recent_logs import RecentLogs, select_replay_hours
from vedette.traffic.site import TrafficSite

PLANT_HOST = "10.2.0.12"


def create_implant_flows(source, destination):
    return synthetic.generate_implant_traffic(
        create_seeded_rng(), MONDAY + 9 * HOUR, source, destination, 120
    )


def list_origins(model, log_path):
    return {incident.origin for incident in vedette.hunt(log_path, model=model).incidents}


def judge_incidents(model, log_path, origin, label, store):
    incidents = vedette.hunt(log_path, model=model, store=store).incidents
    for incident in incidents:
        if incident.origin == origin:
            vedette.record_verdict(store, incident.id, label)
    return store


def get_adoption(model):
    return Adoption.from_model_file(model.model_file)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """The office has labeled two attacks. The plant has unlabeled flows that resemble one."""
    directory = tmp_path_factory.mktemp("adoption")
    labeled = {
        "benign": get_benign_flows(),
        "implant": create_implant_flows(HOST, EXTERNAL_HOST),
        "scan": create_scan_flows("10.1.0.9", -20, 60),
    }
    office = (flows.with_columns(label=pl.lit(name)) for name, flows in labeled.items())
    # After the training split, which assumes that unlabeled flows are normal.
    similar = create_implant_flows(PLANT_HOST, "198.51.100.9").with_columns(
        pl.col("ts") + 12 * HOUR
    )
    plant = get_benign_flows(network_prefix="10.2.0"), similar.head(40)
    return [
        write_flow_log(directory / "office.log", *office),
        write_flow_log(directory / "plant.log", *plant),
    ]


@pytest.fixture(scope="module")
def run(logs):
    return vedette.train(logs, rounds=10, false_alarm_rate=0.05)


def test_untriaged_incident_does_not_reject_a_classifier(run, logs):
    adoption = get_adoption(run.sites["plant"])
    assert adoption.kept_model == "new"
    assert adoption.model_counts["new"].untriaged > adoption.model_counts["detectors"].untriaged
    assert "classifier" in list_origins(run.sites["plant"], logs[1])


def test_benign_verdict_rejects_another_sites_classifier(run, logs, tmp_path):
    store = judge_incidents(run.sites["plant"], logs[1], "classifier", "benign", tmp_path / "db")
    second_run = vedette.train(logs, rounds=10, false_alarm_rate=0.05, verdicts=store)
    second_run.sites["plant"].save(tmp_path / "plant.vedette")
    model = vedette.load(tmp_path / "plant.vedette")
    assert get_adoption(model).kept_model == "baseline"
    assert "classifier" not in list_origins(model, logs[1])
    assert get_adoption(second_run.sites["office"]).kept_model == "new"


def test_previous_model_is_kept_if_only_it_detects_a_confirmed_attack(run, logs, tmp_path):
    store = judge_incidents(run.sites["plant"], logs[1], "classifier", "malicious", tmp_path / "db")
    run.sites["plant"].save(previous_path := tmp_path / "plant.vedette")
    (model,) = vedette.train(logs[1], verdicts=store, previous_run=previous_path).sites.values()
    assert get_adoption(model).kept_model == "previous"
    assert "classifier" in list_origins(model, logs[1])


def test_baseline_over_the_alert_budget_leaves_the_built_in_detectors(tmp_path):
    sweeps = (create_sweep_flows(f"10.1.0.{20 + hour}", hour, 250) for hour in (1, 3, 5))
    earlier = [flows.with_columns(pl.col("ts") - 20 * HOUR) for flows in sweeps]
    log_path = write_flow_log(tmp_path / "conn.log", get_benign_flows(), *earlier)
    lone_run = vedette.train(log_path, alerts_per_day=1)
    (model,) = lone_run.sites.values()
    assert get_adoption(model).kept_model == "detectors"
    assert "baseline" in list_origins(lone_run.model, log_path) - list_origins(model, log_path)


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ({"untriaged": 10}, "new"),
        ({"untriaged": 11, "confirmed": 1}, "baseline"),
        ({"false": 1, "confirmed": 1}, "new"),
        ({"lost": 1}, "baseline"),
        ({"false": 1}, "baseline"),
    ],
)
def test_confirmed_attacks_outrank_false_incidents_within_the_budget(new, expected):
    counts = {"new": ReplayCounts(**new), "baseline": ReplayCounts(), "detectors": ReplayCounts()}
    assert select_model(counts, alert_budget=10) == expected


def test_local_classifier_is_kept_if_only_it_detects_a_labeled_attack(logs, tmp_path, monkeypatch):
    create_own_model = TrafficSite.create_own_model

    def receive_useless_classifier(site, shared):
        bias = np.float32([100, 0, 0])
        parameters = Section(shared.parameters.metadata, shared.parameters.arrays | {"bias": bias})
        site.personalized_model = replace(shared, parameters=parameters)
        return create_own_model(site, shared)

    monkeypatch.setattr(TrafficSite, "create_own_model", receive_useless_classifier)
    vedette.train(logs[0], rounds=1).sites["office"].save(tmp_path / "office.vedette")
    model = vedette.load(tmp_path / "office.vedette")
    assert get_adoption(model).kept_model == "local"
    assert "implant" in {item.type for item in vedette.hunt(logs[0], model=model).incidents}


def test_week_is_replayed_as_its_latest_hours_and_those_with_attacks_or_verdicts():
    hours = np.arange(7 * 24)
    flows = synthetic.create_flows((hours + 0.5) * HOUR, src_ip=HOST, dest_ip=EXTERNAL_HOST)
    row_classes = np.ones(len(hours), int)  # One attack lasts all week, and another is brief.
    row_classes[3] = 2
    judged = SimpleNamespace(first_seen=30.9 * HOUR, last_seen=31.1 * HOUR)
    selected = select_replay_hours(flows["ts"].to_numpy(), row_classes, [judged])
    logs = RecentLogs((SensorBatch(part, {}) for part in flows.iter_slices(24)), selected)
    replayed = pl.concat(batch.flows for batch in logs)
    assert replayed.equals(flows[[3, 30, 31, *hours[-21:].tolist()]])


def test_replay_reads_the_logs_once_and_retains_no_engine(logs, monkeypatch):
    engines, live_counts = weakref.WeakSet(), []

    def create_engine(*arguments, **options):
        live_counts.append(len(engines))
        engines.add(engine := DetectionEngine(*arguments, **options))
        return engine

    monkeypatch.setattr("vedette.traffic.ranking.recent_logs.DetectionEngine", create_engine)
    monkeypatch.setattr("vedette.traffic.site.read_batches", reader := Mock(wraps=read_batches))
    adoption = get_adoption(vedette.train(logs[0], rounds=3).sites["office"])
    assert list(adoption.model_counts) == ["new", "baseline", "detectors"]
    assert (reader.call_count, set(live_counts), len(engines)) == (1, {0}, 0)
