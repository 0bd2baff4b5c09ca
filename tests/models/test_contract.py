"""The contract of every registered model."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from table_fixtures import (
    add_edge_case_values,
    create_flow_table,
    create_quick_settings,
    get_trained_model,
    train_table_run,
)

import vedette
from vedette.registry import MODELS
from vedette.scoring.detector import Detector

parametrize_models = pytest.mark.parametrize("name", MODELS)
ONE_MODEL_PER_FAMILY = ["dual-engine", "dual-engine-gru", "attention-cnn", "lightgbm", "voting"]
TEST_TABLE = create_flow_table(2500, seed=1)


def assert_frames_identical(left, right):
    assert_frame_equal(left, right, check_exact=True)


@parametrize_models
def test_model_reaches_minimum_accuracy(name):
    metrics = get_trained_model(name).evaluate(TEST_TABLE)
    assert metrics["accuracy"] > 93
    assert metrics["auc"] > 98


@pytest.mark.parametrize("name", ONE_MODEL_PER_FAMILY)
def test_training_is_reproducible(name):
    retrained = train_table_run(**create_quick_settings(name)).model
    assert retrained.model_file.to_bytes() == get_trained_model(name).model_file.to_bytes()


@parametrize_models
def test_saved_model_gives_identical_predictions(name, tmp_path):
    model = get_trained_model(name)
    model.save(tmp_path / "m.vedette")
    assert_frames_identical(
        vedette.load(tmp_path / "m.vedette").predict(TEST_TABLE), model.predict(TEST_TABLE)
    )
    assert vedette.inspect(tmp_path / "m.vedette")["training"]["model"] == name


@parametrize_models
def test_output_columns_are_consistent_on_edge_cases(name):
    predictions = get_trained_model(name).predict(add_edge_case_values(TEST_TABLE))
    assert predictions.columns == ["prediction", "score", "alert", "novel"]
    assert predictions.height == TEST_TABLE.height
    assert predictions["score"].is_between(0, 1).all()
    assert (predictions["alert"] == (predictions["prediction"] != "normal")).all()
    assert not (predictions["novel"] & ~predictions["alert"]).any()
    assert (
        predictions.filter("alert")["score"].min()
        > predictions.filter(~pl.col("alert"))["score"].max()
    )
    assert get_trained_model(name).predict(TEST_TABLE.clear()).schema == predictions.schema


@parametrize_models
def test_scores_are_independent_of_column_order_chunking_and_threads(name, monkeypatch):
    model = get_trained_model(name)
    expected = model.predict(TEST_TABLE)
    assert_frames_identical(
        model.predict(TEST_TABLE[TEST_TABLE.columns[::-1]].drop("kind", "src_ip")), expected
    )
    assert_frames_identical(model.predict(TEST_TABLE, threads=3), expected)
    assert_frames_identical(model.predict(TEST_TABLE.to_pandas()), expected)
    for row_count, chunk_size in ((20, 1), (40, 3), (2500, 1030)):
        monkeypatch.setattr(
            "vedette.io.tables.formats.get_chunk_row_count",
            lambda _, chunk_size=chunk_size: chunk_size,
        )
        batches = list(model.predict_batches(TEST_TABLE[:row_count]))
        assert batches[0].height == chunk_size
        assert_frames_identical(pl.concat(batches), expected[:row_count])


@parametrize_models
def test_only_windowed_models_depend_on_row_order(name):
    model = get_trained_model(name)
    order = np.random.default_rng(0).permutation(TEST_TABLE.height)
    is_order_independent = model.predict(TEST_TABLE[order]).equals(model.predict(TEST_TABLE)[order])
    assert is_order_independent == (Detector(model.model_file).engine.window_size == 1)
