"""Boosted trees beside pooled baselines: quality on held-out rows, and scoring speed on one core.

`python -m benchmarks.trees [TABLE...]`. Every model has its default settings. The baselines fit all
training rows, and Vedette holds some of them out for early stopping.
"""

import argparse
import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import lightgbm
import numpy as np
import polars as pl
from sklearn import datasets
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import vedette
from benchmarks.peers import launch
from benchmarks.quality import HEART_COLUMNS, HOSPITALS, read_table
from benchmarks.support.measurements import create_speedup_measurement, print_measurements
from benchmarks.support.timing import measure_cpu_seconds
from vedette.scoring.detector import Detector
from vedette.section import Section

SKLEARN_TABLES = "breast_cancer", "wine", "digits"
TABLES = "ton-iot", "cic-ids2017", "vehicle", "heart-disease", *SKLEARN_TABLES
FOLD_COUNT = 5
MAX_CROSS_VALIDATED_ROW_COUNT = 1000
"""A larger table is tested on its first fold only."""
BASELINE_ROUND_COUNT = 100
ROUND_STEP = 5
BASELINE_ROUND_COUNTS = range(ROUND_STEP, BASELINE_ROUND_COUNT + 1, ROUND_STEP)
TARGET_SPEEDUP = 5


class CurvePoint(NamedTuple):
    round_count: int
    accuracy: float
    seconds: float
    """The CPU time to score the test rows."""


class Fold(NamedTuple):
    """Vedette's model, and the rows as it reads them: its numbers, then its category codes."""

    model_file: object
    training_matrix: np.ndarray
    training_labels: np.ndarray
    test_records: object
    test_labels: np.ndarray

    @property
    def test_matrix(self):
        return np.ascontiguousarray(np.hstack(self.test_records, dtype=np.float32))

    @property
    def categorical_indices(self):
        schema = self.model_file.schema
        return list(range(len(schema.numeric_columns), len(schema.columns)))


def read_rows(name):
    """Return a table without duplicates, whose label column is `target`."""
    if name in SKLEARN_TABLES:
        features, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
        return pl.DataFrame(features).with_columns(target=pl.Series(labels).cast(pl.String))
    if name == "heart-disease":
        directory = Path(os.environ["VEDETTE_DATA"], name)
        schema = dict.fromkeys(HEART_COLUMNS.split(), pl.Float64)
        options = {"has_header": False, "schema": schema, "null_values": "?"}
        rows = pl.concat(
            pl.read_csv(directory / f"processed.{site}.data", **options) for site in HOSPITALS
        )
        return rows.with_columns(target=(pl.col("num") > 0).cast(pl.String)).drop("num")
    rows, label = read_table(name)
    rows = rows.with_columns(target=pl.col(label).cast(pl.String))
    return rows.drop(label, "sensor", strict=False).unique(maintain_order=True)


def iter_folds(name, max_row_count, site_count):
    rows = read_rows(name)
    rows = rows.sample(min(rows.height, max_row_count), seed=0)
    for training_indices, test_indices in KFold(FOLD_COUNT, shuffle=True, random_state=0).split(
        np.arange(rows.height)
    ):
        model = vedette.train(
            rows[training_indices],
            label="target",
            model="boosted-trees",
            sites=site_count,
            split="dirichlet:0.5",
            test_share=0,
            adapt=False,
        ).model
        records = model.model_file.schema.convert_frame(rows[model.columns])
        labels, _ = model.model_file.labels.encode(rows["target"])
        yield Fold(
            model.model_file,
            np.hstack(records.take_rows(training_indices), dtype=np.float32),
            labels[training_indices].astype(int),
            records.take_rows_column_major(test_indices),
            labels[test_indices].astype(int),
        )
        if rows.height > MAX_CROSS_VALIDATED_ROW_COUNT:
            return


def create_tree_predictors(fold):
    """Return a function that predicts the test rows, for each number of trees."""
    parameters = fold.model_file.parameters
    arrays = parameters.arrays

    def create_predictor(tree_count):
        split_count = arrays["split_counts"][:tree_count].sum()
        lengths = {"split_counts": tree_count, "leaf_scales": tree_count}
        lengths |= {"split_columns": split_count, "split_rules": split_count}
        lengths |= {"leaf_values": split_count + tree_count}
        truncated = arrays | {key: arrays[key][:length] for key, length in lengths.items()}
        section = Section(parameters.metadata, truncated)
        detector = Detector(replace(fold.model_file, parameters=section))
        return lambda: detector.compute_outputs(fold.test_records)[0].argmax(axis=1)

    total = len(arrays["split_counts"])
    return {
        count: create_predictor(count) for count in [*range(ROUND_STEP, total, ROUND_STEP), total]
    }


def create_lightgbm_predictors(fold):
    class_count, matrix = len(fold.model_file.labels.classes), fold.test_matrix
    # Without an L2 penalty, a class of a few rows makes LightGBM diverge.
    options = {"objective": "binary", "lambda_l2": 1, "num_threads": 1, "verbose": -1}
    if class_count > 2:
        options |= {"objective": "multiclass", "num_class": class_count}
    dataset = lightgbm.Dataset(
        fold.training_matrix, fold.training_labels, categorical_feature=fold.categorical_indices
    )
    booster = lightgbm.train(options, dataset, BASELINE_ROUND_COUNT)

    def predict_classes(count):
        margins = booster.predict(matrix, num_iteration=count, raw_score=True, num_threads=1)
        return margins.argmax(axis=1) if margins.ndim == 2 else (margins > 0).astype(int)

    return {count: partial(predict_classes, count) for count in BASELINE_ROUND_COUNTS}


def measure_xgboost_curve(fold):
    task = {
        "training": fold.training_matrix,
        "training_labels": fold.training_labels,
        "test": fold.test_matrix,
        "test_labels": fold.test_labels,
        "class_count": len(fold.model_file.labels.classes),
        "round_counts": BASELINE_ROUND_COUNTS,
    }
    return [CurvePoint(*point) for point in launch.run_peer("xgboost_scoring", task)]


def predict_by_logistic_regression(fold):
    numeric = make_pipeline(
        FunctionTransformer(lambda values: np.arcsinh(values.clip(-1e30, 1e30))),
        SimpleImputer(add_indicator=True),
        StandardScaler(),
    )
    categorical = OneHotEncoder(handle_unknown="ignore"), fold.categorical_indices
    pipeline = make_pipeline(
        make_column_transformer(categorical, remainder=numeric, sparse_threshold=0),
        LogisticRegression(max_iter=1000),
    )
    return pipeline.fit(fold.training_matrix, fold.training_labels).predict(fold.test_matrix)


def measure_curve(fold, predictors):
    return [
        CurvePoint(count, accuracy_score(fold.test_labels, predict()), measure_cpu_seconds(predict))
        for count, predict in predictors.items()
    ]


def compare_speed(name, fold, *curves):
    """Compare each model at the fewest rounds that reach the accuracy of the less accurate one."""
    target = min(curve[-1].accuracy for curve in curves)
    points = [next(point for point in curve if point.accuracy >= target) for curve in curves]
    title = f"{name} at {target:.1%} ({points[0].round_count} and {points[1].round_count} rounds)"
    seconds = (point.seconds / len(fold.test_labels) for point in points)
    return create_speedup_measurement(title, *seconds, "row", TARGET_SPEEDUP)


def iter_speedups(name, fold, trees, baseline):
    curve = measure_curve(fold, trees)
    yield compare_speed(f"{name}, LightGBM", fold, curve, measure_curve(fold, baseline))
    try:
        yield compare_speed(f"{name}, XGBoost", fold, curve, measure_xgboost_curve(fold))
    except launch.UnavailableError as reason:
        yield f"XGBoost is skipped: {reason}"


def iter_measurements(names, max_row_count, site_count):
    yield f"{'accuracy / macro-F1':<22}{'boosted-trees':<16}{'LightGBM':<16}logistic regression"
    speeds = []
    for name in names:
        results = []
        for fold in iter_folds(name, max_row_count, site_count):
            trees, baseline = create_tree_predictors(fold), create_lightgbm_predictors(fold)
            predictions = trees[max(trees)](), baseline[max(baseline)]()
            results.append([fold.test_labels, *predictions, predict_by_logistic_regression(fold)])
        labels, *predictions = np.hstack(results)
        cells = (
            f"{100 * accuracy_score(labels, predicted):.1f} / "
            f"{100 * f1_score(labels, predicted, labels=np.unique(labels), average='macro'):.1f}"
            for predicted in predictions
        )
        yield f"{name:<22}" + "".join(f"{cell:<16}" for cell in cells)
        if len(fold.test_labels) >= MAX_CROSS_VALIDATED_ROW_COUNT:
            speeds += iter_speedups(name, fold, trees, baseline)
    yield from speeds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--rows", type=int, default=20_000, help="subsample larger tables")
    parser.add_argument("--sites", type=int, default=3)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print_measurements(
        iter_measurements(arguments.names or TABLES, arguments.rows, arguments.sites)
    )


if __name__ == "__main__":
    main()
