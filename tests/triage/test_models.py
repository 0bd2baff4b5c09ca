"""Trained models: a label file's benign rows, the model's ID, and `predict` on flows."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from assertions import raises_error
from triage.triage_fixtures import (
    BACKUP_HOST,
    BACKUP_SERVER,
    DAY,
    INFECTED_HOST,
    START_TIME,
    create_backup,
    create_scan,
    find_incident,
    write_log,
)

import vedette
from vedette.errors import ErrorCode
from vedette.section import Section
from vedette.storage.lineage import Lineage
from vedette.traffic import synthetic
from vedette.traffic.engine import DetectionEngine
from vedette.traffic.scorer import TrafficConfig

MODEL_PATH = Path(__file__).parents[1] / "fixtures" / "flows-format-1" / "model.vedette"


def write_past_log(path):
    day = synthetic.generate_benign_day(np.random.default_rng(0), "10.1.0", START_TIME, 4)
    return write_log(path, day, create_backup(START_TIME + DAY / 4))


def write_labels(path, address):
    path.write_text(f"address,start,end,class\n{address},2026-01-05,2026-01-05,benign\n")
    return path


def list_later_incidents(model, tmp_path):
    later = START_TIME + 7 * DAY
    parts = create_backup(later), create_backup(later, INFECTED_HOST), create_scan(later)
    result = vedette.hunt(write_log(tmp_path / "later.log", *parts), model=model)
    return {(incident.type, incident.source) for incident in result.incidents}


@pytest.mark.parametrize("address", [BACKUP_HOST, BACKUP_SERVER])
def test_benign_row_becomes_a_scoped_rule(tmp_path, address):
    log, labels = write_past_log(tmp_path / "past.log"), write_labels(tmp_path / "l.csv", address)
    model = vedette.calibrate(vedette.load(MODEL_PATH), log, labels=labels)
    model.save(path := tmp_path / "model.vedette")
    assert list_later_incidents(path, tmp_path) == {
        ("scan", BACKUP_HOST),
        ("upload", INFECTED_HOST),
    }
    unlabeled_model = vedette.calibrate(vedette.load(MODEL_PATH), log)
    levels = (
        TrafficConfig.from_model_file(item.model_file).baseline.levels
        for item in (model, unlabeled_model)
    )
    np.testing.assert_array_equal(*levels)


def test_site_gets_only_the_rules_from_its_own_logs(tmp_path):
    day = synthetic.generate_benign_day(np.random.default_rng(1), "10.1.0", START_TIME, 4)
    logs = [write_past_log(tmp_path / "a.log"), write_log(tmp_path / "b.log", day)]
    run = vedette.train(logs, labels=write_labels(tmp_path / "labels.csv", BACKUP_SERVER))
    is_silenced = [
        ("upload", BACKUP_HOST) not in list_later_incidents(model, tmp_path)
        for model in (run.model, run.sites["a"], run.sites["b"])
    ]
    assert is_silenced == [False, True, False]


def test_benign_row_that_matches_nothing_is_no_error(tmp_path):
    labels = write_labels(tmp_path / "labels.csv", "10.99.0.1")
    log = write_past_log(tmp_path / "past.log")
    model = vedette.calibrate(vedette.load(MODEL_PATH), log, labels=labels)
    assert DetectionEngine(model.model_file).model_rules == []


@pytest.mark.parametrize("rules", [1, [{}], [{"type": "scan", "source": "0.0.0.0/0"}], [{"x": 1}]])
def test_invalid_model_rules_are_rejected(rules):
    model_file = vedette.load(MODEL_PATH).model_file.with_sections(rules=Section({"rules": rules}))
    with raises_error(ErrorCode.CORRUPT_FILE, "rules"):
        DetectionEngine(model_file)


def test_store_has_the_id_and_time_of_a_cycles_model(tmp_path):
    lineage, model_path = Lineage("2-0000000a", 1e9, None), tmp_path / "model.vedette"
    lineage.store_in(vedette.load(MODEL_PATH).model_file).save(model_path)
    log, path = write_log(tmp_path / "conn.log", create_backup()), tmp_path / "store.db"
    vedette.hunt(log, model=model_path, store=path)
    (sensor,) = vedette.list_sensors(path)
    assert (sensor.model_id, sensor.model_modified_at) == (lineage.id, lineage.created_at)
    assert find_incident(path, "upload").model_id == lineage.id


def test_incident_names_its_model_and_its_verdict_outlives_it(tmp_path):
    log, path = write_log(tmp_path / "conn.log", create_backup()), tmp_path / "store.db"
    vedette.hunt(log, model=MODEL_PATH, store=path)
    stored = find_incident(path, "upload")
    assert stored.model_id == vedette.list_sensors(path)[0].model_id != "default"
    vedette.record_verdict(path, stored.incident.id, "benign")
    assert vedette.hunt(log, store=path).incidents == []
    assert find_incident(path, "upload").model_id == stored.model_id


def test_predict_appends_each_flows_identity(cli, tmp_path):
    flows = create_backup().with_columns(uid=pl.Series(["Ca", "Cb", "Cc", "Cd", "Ce"]))
    log, output_path = write_log(tmp_path / "conn.log", flows), tmp_path / "scores.csv"
    for _ in range(2):  # The second run replaces the first's output without --force.
        cli("predict", MODEL_PATH, log, "-o", output_path)
    scores = pl.read_csv(output_path)
    assert scores.columns[:4] == ["prediction", "score", "alert", "novel"]
    identity_columns = ("ts", "uid", "src_ip", "dest_ip", "dest_port")
    assert scores.select(identity_columns).rows() == flows.select(identity_columns).rows()
