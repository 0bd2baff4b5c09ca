"""Seeded runs equal tests/golden/runs, so no refactoring changes a split or a random stream.

tests/fixtures/README.md says how to update those files after an intended change.
"""

import tomllib

import numpy as np
import polars as pl
import pytest
from storage.stored_files import (
    DUAL_ENGINE,
    INPUTS_DIRECTORY,
    SMALL_NETWORK,
    assert_weights_close,
    load_golden,
    make_noise_deterministic,
    normalize_unit_order,
    read_weights,
)

import vedette

TABLE = {"label": "kind", "model": "dual-engine", "rounds": 3, "sites": 2, "false_alarm_rate": 0.05}
SAMPLED_FEDAVG = {"fedavg": {"fraction": 0.7}}
TABLE_RUNS = {
    "default": {"sites": 3, "split": "dirichlet:1", "rounds": 10},
    "personalized": {"rounds": 2, "options": DUAL_ENGINE},
    "sampled": {"strategy": "fedavg", "sites": 4, "local_epochs": "1-4", "miss_rate": 0.3}
    | {"smote": True, "seed": 5, "options": DUAL_ENGINE | SAMPLED_FEDAVG},
    "grouped": {"group_column": "batch", "options": DUAL_ENGINE},
    "fedma": {"strategy": "fedma", "model": "mlp", "sites": 4, "options": {"mlp": SMALL_NETWORK}},
    "recurrent": {"model": "dual-engine-gru", "strategy": "fedavg", "rounds": 2},
    "convolutional": {"model": "attention-cnn", "strategy": "fedavg", "rounds": 2},
    "lightgbm": {"model": "lightgbm", "sites": 1, "options": {"lightgbm": {"trees": 10}}},
    "private": {"privacy_epsilon": 50, "options": DUAL_ENGINE},
}
PROJECTION_COUNT = 24
MEAN_SCORE_TOLERANCE = 3e-3


def project_weights(weights):
    """Return a short random projection, which preserves relative L2 distances approximately."""
    directions = np.random.default_rng(0).standard_normal((PROJECTION_COUNT, len(weights)))
    return (directions @ weights).round(5).tolist()


def summarize_run(run, run_directory, input_name):
    models = {"shared": run.model} | (run.sites if len(run.sites) > 1 else {})
    scores = {
        name: model.predict(INPUTS_DIRECTORY / input_name)["score"].cast(float).round(5).to_list()
        for name, model in models.items()
    }
    summary = {"classes": list(run.model.classes), "scores": scores}
    if "rounds" in run.metrics:
        strategy = tomllib.loads((run_directory / "config.toml").read_text())["strategy"]
        weights = normalize_unit_order(read_weights(run_directory), strategy)
        summary["weights"] = project_weights(weights)
    return summary


def assert_matches_golden(name, actual):
    expected = load_golden(f"runs/{name}", actual)
    assert actual.keys() == expected.keys()
    assert actual["classes"] == expected["classes"]
    assert actual.get("alerts") == expected.get("alerts")
    if "weights" in expected:
        assert_weights_close(actual["weights"], expected["weights"])
    assert actual["scores"].keys() == expected["scores"].keys()
    for model_name, scores in actual["scores"].items():
        # On another CPU a few weights round to the adjacent INT8 value, which moves single scores.
        errors = np.abs(np.subtract(scores, expected["scores"][model_name]))
        assert errors.mean() < MEAN_SCORE_TOLERANCE, model_name


@pytest.mark.parametrize("name", TABLE_RUNS)
def test_table_run_matches_golden(name, tmp_path):
    table = pl.read_csv(INPUTS_DIRECTORY / "table.csv.gz")
    if name == "grouped":
        table = table.with_columns(batch=pl.int_range(pl.len()) // 10)
    with make_noise_deterministic():
        run = vedette.train(table, tmp_path, **TABLE | TABLE_RUNS[name])
    assert_matches_golden(name, summarize_run(run, tmp_path, "new.csv"))


def test_traffic_run_and_alerts_match_golden(tmp_path):
    logs = [INPUTS_DIRECTORY / "office.log.gz", INPUTS_DIRECTORY / "plant.log.gz"]
    labels_path = INPUTS_DIRECTORY / "labels.csv"
    run = vedette.train(logs, tmp_path, labels=labels_path, model="dual-engine", rounds=10)
    events = vedette.watch(tmp_path / "model.vedette", INPUTS_DIRECTORY / "new.log.gz", once=True)
    alerts = sorted(
        {
            f"{event['src_ip']} {event['dest_ip']} {event['alert']['signature_id']}"
            for event in events
        }
    )
    assert alerts
    summary = summarize_run(run, tmp_path, "new.log.gz")
    assert_matches_golden("traffic", summary | {"alerts": alerts})
