"""Exported ONNX models, compared with `predict`."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import polars as pl
import pytest
from table_fixtures import (
    add_edge_case_values,
    create_flow_table,
    create_quick_settings,
    get_trained_model,
    train_table_run,
)

from vedette.federation.algorithms.neural_model import NeuralModel
from vedette.models.export.pipeline import build_onnx_model
from vedette.registry import MODELS
from vedette.scoring.detector import Detector


def run_onnx(model, frame):
    proto = build_onnx_model(model.model_file)
    onnx.checker.check_model(proto, full_check=True)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    names = {entry.key: json.loads(entry.value) for entry in proto.metadata_props}
    assert names.pop("classes") == model.classes
    casts = {"numbers": pl.all().cast(pl.Float32), "categories": pl.all().fill_null("")}
    inputs = {
        key: frame[columns].select(casts[key]).to_numpy()
        for key, columns in names.items()
        if columns
    }
    outputs = [output.name for output in session.get_outputs()]
    return dict(zip(outputs, session.run(None, inputs), strict=True))


def assert_matches_predict(model, frame):
    actual, expected = run_onnx(model, frame), model.predict(frame)
    assert list(actual) == [*expected.columns, "logits"]
    schema = model.model_file.schema
    typed = frame[model.columns].cast(dict.fromkeys(schema.numeric_columns, pl.Float32))
    logits, _ = Detector(model.model_file).compute_outputs(schema.convert_frame(typed))
    mean_tolerance, max_tolerance = {
        "dense": (2e-3, 0.03),
        "blend": (2e-3, 0.03),
        "recurrent": (0.01, 0.3),
        "linear": (1e-5, 1e-4),
        "onnx": (1e-5, 1e-3),
        "trees": (1e-6, 1e-5),
        "boosted-trees": (1e-6, 1e-5),
        "naive-bayes": (1e-5, 1e-4),
    }[model.model_file.parameters.metadata["architecture"]]
    error = np.abs(actual["logits"] - logits) / max(logits.std(), 1)
    assert error.mean() < mean_tolerance
    assert error.max() < max_tolerance
    for column in expected:
        if column.name == "score":
            assert np.abs(actual["score"] - column.to_numpy()).mean() < max(mean_tolerance, 1e-4)
        else:
            assert (actual[column.name] == column.to_numpy()).mean() >= 0.99


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("knn", "voting")])
def test_exported_model_matches_predict(name):
    assert_matches_predict(
        get_trained_model(name), add_edge_case_values(create_flow_table(600, seed=1))
    )
    assert_matches_predict(get_trained_model(name), create_flow_table(1))


@pytest.mark.parametrize(
    "name",
    [
        "dual-engine",
        "lightgbm",
        "tree",
        "naive-bayes",
        "attention-cnn",
        "logistic",
        "boosted-trees",
    ],
)
@pytest.mark.parametrize(
    "frame",
    [
        add_edge_case_values(create_flow_table()),
        create_flow_table().drop("service", "state"),
        create_flow_table().select("service", "state", "kind"),
        create_flow_table().with_columns(pl.col("kind").replace("normal", "quiet")),
    ],
    ids=["missing values", "only numeric", "only categorical", "no normal class"],
)
def test_export_matches_predict_for_other_schemas(name, frame):
    assert_matches_predict(train_table_run(frame, **create_quick_settings(name)).model, frame)


def test_category_aliases_match_predict():
    values = ["80", "Écho", "WebDav", "Na", None]
    frame = pl.DataFrame({"service": values * 40, "kind": list("abcde") * 40})
    model = train_table_run(frame, keep="service", rounds=20).model
    aliases = pl.DataFrame({"service": ["80.0", "ÉCHO", "wEBdAV", "Na", "NA"]})
    assert run_onnx(model, aliases)["prediction"].tolist() == list("abcde")


@pytest.mark.parametrize(
    "name", [name for name in MODELS if issubclass(MODELS[name], NeuralModel) and name != "auto"]
)
def test_exported_weights_remain_int8(name):
    def count_int8_values(arrays):
        return sum(array.size for array in arrays if array.dtype == np.int8)

    model_file = get_trained_model(name).model_file
    constants = map(onnx.numpy_helper.to_array, build_onnx_model(model_file).graph.initializer)
    expected_count = model_file.parameters.metadata.get("int8_weights") or count_int8_values(
        model_file.parameters.arrays.values()
    )
    assert count_int8_values(constants) == expected_count > 0


def assert_example_matches_predict(model, frame):
    model.export("model.onnx")
    frame.write_csv("today.csv", null_value="-")
    page = (Path(__file__).parents[2] / "docs/how-to/export-onnx.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], example := {})
    expected = model.predict("today.csv")
    for name in ("prediction", "alert"):
        assert (example[name] == expected[name].to_numpy()).mean() > 0.995


@pytest.mark.parametrize(
    "frame",
    [
        add_edge_case_values(create_flow_table()),
        create_flow_table().with_columns(service=" " + pl.col("service") + "."),
        create_flow_table().filter(kind="normal").head(1),
    ],
    ids=["dashes for missing values", "padding and punctuation", "no alert"],
)
def test_documented_example_matches_predict(frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_example_matches_predict(get_trained_model(), frame)


def test_documented_example_works_without_categories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = create_flow_table().drop("service", "state")
    assert_example_matches_predict(train_table_run(frame).model, frame)


def test_documented_example_matches_predict_on_ton_iot(data_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pl.read_parquet(data_dir / "ton-iot/train_test_network.parquet").sample(6000, seed=0)
    assert_example_matches_predict(train_table_run(frame, label="type").model, frame)
