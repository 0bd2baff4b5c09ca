"""The API as it is called from a notebook, on pandas frames."""

import re

import numpy as np
import pandas as pd
import pytest
from assertions import raises_error

import vedette
from vedette.errors import ErrorCode, InputError


@pytest.fixture
def frame():
    wear = np.random.default_rng(0).random(300)
    return pd.DataFrame({"wear": wear, "kind": np.where(wear > 0.5, "worn", "normal")})


def test_interval_period_and_complex_columns_are_supported(frame, tmp_path):
    months = pd.period_range("2024", periods=300, freq="M")
    frame = frame.assign(band=pd.cut(frame.wear, 3), month=months)
    run = vedette.train(frame.assign(phase=1j), label="kind", rounds=2)
    assert run.model.columns == ["wear", "band", "phase"]
    assert run.metrics["left_out"] == {"month": "a time"}
    frame.assign(band=frame.band.astype("interval")).to_parquet(tmp_path / "saved.parquet")
    assert vedette.inspect(tmp_path / "saved.parquet")["columns"]["band"]["distinct"] == 3


@pytest.mark.parametrize("name", ["*", "^a.*$"])
def test_column_name_that_polars_reads_as_pattern_is_rejected(frame, name):
    with pytest.raises(InputError, match=r"[Cc]olumn 1\b"):
        vedette.inspect(frame.rename(columns={"wear": name}))


def test_continuous_label_column_adds_note(frame):
    run = vedette.train(frame.assign(age=np.arange(300) % 70), label="age", rounds=1)
    assert any(re.search("'age'.*(measurement|continuous)", note) for note in run.metrics["notes"])


def test_compare_accepts_single_model_name(frame):
    comparison = vedette.compare(frame, label="kind", sites=2, models="mlp", seeds=1, rounds=1)
    assert {arm["model"] for arm in comparison["arms"]} == {"mlp"}


def test_run_has_short_repr_and_inspectable_model(frame, tmp_path):
    run = vedette.train(frame, tmp_path, label="kind", rounds=1)
    assert repr(run) == "<Run of auto under fair>"
    assert vedette.inspect(run.model) == vedette.inspect(tmp_path / "model.vedette")
    with raises_error(ErrorCode.UNSUPPORTED_FORMAT, tmp_path / "model.vedette"):
        vedette.inspect(tmp_path)
