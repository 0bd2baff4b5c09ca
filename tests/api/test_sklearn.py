"""`VedetteClassifier`, the scikit-learn estimator."""

import json
import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from assertions import raises_error
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)
from table_fixtures import add_edge_case_values, create_flow_table

import vedette
from vedette.errors import ErrorCode
from vedette.sklearn import VedetteClassifier

IRIS_FEATURES, IRIS_LABELS = load_iris(return_X_y=True)


@parametrize_with_checks([VedetteClassifier("dual-engine", rounds=8)])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_column_names_are_checked():
    check_dataframe_column_names_consistency("VedetteClassifier", VedetteClassifier(rounds=2))


def test_grid_search_over_pipeline():
    pipeline = make_pipeline(StandardScaler(), VedetteClassifier(rounds=20))
    grid = {"vedetteclassifier__model": ["dual-engine", "knn"]}
    search = GridSearchCV(pipeline, grid, cv=3, scoring="roc_auc_ovr").fit(
        IRIS_FEATURES, IRIS_LABELS
    )
    assert search.cv_results_["mean_test_score"].min() > 0.95


@pytest.mark.parametrize(
    "labels",
    [["DoS", "dos", "NA"], ["", " ", "normal"], [10, -2, 9], [2.0, 1.0, 0.0], [True, False, False]],
)
def test_labels_of_any_type_round_trip(labels):
    y = np.array(labels)[IRIS_LABELS]
    classifier = VedetteClassifier(model="knn").fit(IRIS_FEATURES, y)
    predictions = classifier.predict(IRIS_FEATURES)
    assert predictions.dtype == y.dtype
    assert (predictions == y).mean() > 0.9
    assert (
        classifier.classes_[classifier.predict_proba(IRIS_FEATURES).argmax(axis=1)] == predictions
    ).mean() > 0.98


def test_more_than_ten_classes_keep_their_order():
    y = np.arange(240) % 12
    features = y[:, None] + np.random.default_rng(0).random((240, 2)) / 10
    classifier = VedetteClassifier(model="naive-bayes").fit(features, y)
    assert (classifier.predict_proba(features).argmax(axis=1) == y).all()


def test_polars_pandas_and_numpy_agree_on_strings_and_missing_values():
    table = add_edge_case_values(create_flow_table()).drop("src_ip")
    features = table.drop("kind")
    y = table["kind"]
    inputs = [
        (features, y),
        (features.to_pandas(), pd.Categorical(y)),
        (features.to_numpy(), y.to_list()),
    ]
    predictions = [
        VedetteClassifier(model="tree").fit(x, labels).predict(x) for x, labels in inputs
    ]
    assert (predictions[0] == y.to_numpy()).mean() > 0.95
    assert (predictions[0] == predictions[1]).all()
    # An array's generated column names change the validation split.
    assert (predictions[0] == predictions[2]).mean() > 0.98


def test_federated_detector_meets_false_alarm_rate():
    table = create_flow_table(3000)
    test_table = create_flow_table(3000, seed=1)
    detector = VedetteClassifier(rounds=20, normal="normal", false_alarm_rate=0.1)
    detector.fit(table.drop("kind"), table["kind"], site=np.array(["a", "A", "b"] * 1000))
    assert detector.metrics_["sent"]["sites"].keys() == {"a", "A", "b"}
    assert not re.search(r"vedette[ -](site|target)|\d: normal", json.dumps(detector.metrics_))
    assert detector.metrics_["left_out"]["src_ip"] == "an address"
    normal = test_table.filter(pl.col("kind") == "normal").drop("kind")
    assert 0.05 < (pickle.loads(pickle.dumps(detector)).predict(normal) != "normal").mean() < 0.15
    with raises_error(ErrorCode.INVALID_LABELS, "normal='normal'"):
        detector.fit(IRIS_FEATURES, IRIS_LABELS)


def test_all_missing_row_gets_prediction():
    classifier = VedetteClassifier(rounds=8).fit(IRIS_FEATURES, IRIS_LABELS)
    features = IRIS_FEATURES[[0, 0, 149]]
    features[1] = np.nan
    expected = classifier.predict(features[[0, 2]]).tolist()
    assert classifier.predict(features)[[0, 2]].tolist() == expected
    assert classifier.predict_proba(features[1:2]).shape == (1, 3)


def test_saved_model_file_predicts_the_original_labels(tmp_path):
    table = create_flow_table(600)
    features = table.drop("kind")
    estimator = VedetteClassifier(model="logistic", normal="normal").fit(features, table["kind"])
    estimator.save(tmp_path / "m.vedette")
    model = vedette.load(tmp_path / "m.vedette")
    predictions = model.predict(features, probabilities=True)
    assert predictions["prediction"].to_list() == estimator.predict(features).tolist()
    columns = [f"probability_{label}" for label in estimator.classes_]
    np.testing.assert_allclose(predictions[columns], estimator.predict_proba(features), atol=1e-6)
    assert model.evaluate(table)["accuracy"] > 90
