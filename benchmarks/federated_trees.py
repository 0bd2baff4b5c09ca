"""Training `boosted-trees` at 10 sites, against Flower's XGBoost bagging, in CPU time on one core.

`python -m benchmarks.federated_trees [TABLE...]`. Both get the same sites and test rows. Flower's
strategy supports only two classes, so the intrusion sets are labeled normal or attack. Both are
timed from rows in memory until they stop. Vedette has its default options, and its time includes
the leakage audit, validation and calibration.
"""

import argparse
import logging
import time

import numpy as np
import polars as pl

from benchmarks.peers import launch
from benchmarks.quality import read_table
from benchmarks.support.measurements import (
    Measurement,
    create_speedup_measurement,
    print_measurements,
)
from vedette.api.simulation import run_simulation
from vedette.training.inputs import resolve_inputs

TABLES = "vehicle", "ton-iot", "nsl-kdd"
SITE_COUNT, DIRICHLET_ALPHA = 10, 0.5
TEST_FRACTION, VALIDATION_FRACTION = 0.2, 0.1
TARGET_SPEEDUP = 2


def create_sites(name, seed):
    """Return each site's rows and the test rows. The skew is in the table's original classes."""
    rows, label = read_table(name)
    rows = rows.drop("sensor", "difficulty", strict=False).unique(maintain_order=True)
    rows = rows.sample(fraction=1, shuffle=True, seed=seed)
    class_names, classes = np.unique(rows[label].cast(pl.String), return_inverse=True)
    is_positive = class_names[classes] != "normal" if "normal" in class_names else classes > 0
    rows = rows.drop(label).with_columns(target=np.where(is_positive, "1", "0"))
    rng = np.random.default_rng(seed)
    bounds = rng.dirichlet([DIRICHLET_ALPHA] * SITE_COUNT, len(class_names)).cumsum(axis=1)
    site_indices = (rng.random((rows.height, 1)) > bounds[classes, :-1]).sum(axis=1)
    is_test = np.arange(rows.height) < TEST_FRACTION * rows.height
    sites = [rows.filter((site_indices == index) & ~is_test) for index in range(SITE_COUNT)]
    return sites, rows.filter(is_test)


def train_trees(sites, seed):
    """Return the run and its CPU seconds."""
    options = {"label": "target", "model": "boosted-trees", "test_share": 0, "adapt": False}
    inputs = resolve_inputs(sites, None, None, seed=seed, **options)
    datasets = inputs.read_datasets()
    run_simulation(datasets[:3], inputs.settings.with_overrides(rounds=2))  # Loads the kernels.
    datasets, start = inputs.read_datasets(), time.process_time()
    return run_simulation(datasets, inputs.settings), time.process_time() - start


def create_flower_task(sites, test_rows, model):
    """Return the rows as matrices of the columns that Vedette's `model` reads."""
    counts = [round(VALIDATION_FRACTION * frame.height) for frame in sites]
    pairs = list(zip(sites, counts, strict=True))
    frames = dict(enumerate(frame[count:] for frame, count in pairs))
    frames["validation"] = pl.concat(frame[:count] for frame, count in pairs)
    task = {"sites": len(sites)}
    for key, frame in (frames | {"test": test_rows}).items():
        records = model.model_file.schema.convert_frame(frame[model.columns])
        task[f"inputs {key}"] = np.hstack(records, dtype=np.float32).clip(-1e38, 1e38)
        task[f"labels {key}"] = (frame["target"] == "1").to_numpy()
    return task


def compare_training(name, seed):
    sites, test_rows = create_sites(name, seed)
    run, seconds = train_trees(sites, seed)
    accuracy = 100 * (run.model.predict(test_rows)["prediction"] == test_rows["target"]).mean()
    try:
        flower = launch.run_peer("flower_bagging", create_flower_task(sites, test_rows, run.model))
    except launch.UnavailableError as reason:
        yield f"Flower is skipped: {reason}"
        return
    title = f"{name}, {len(run.metrics['rounds']) - 1} and {flower['round_count']} rounds"
    yield create_speedup_measurement(title, seconds, flower["seconds"], "run", TARGET_SPEEDUP)
    flower_accuracy = 100 * flower["accuracy"]
    detail = f"{accuracy:.2f} against {flower_accuracy:.2f}% at eta {flower['learning_rate']}"
    yield Measurement(f"{name}, accuracy", accuracy - flower_accuracy, "pt", detail, min_value=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in arguments.names or TABLES:
        print_measurements(compare_training(name, arguments.seed))


if __name__ == "__main__":
    main()
