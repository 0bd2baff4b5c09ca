"""`predict --probabilities`, `--explain` and `--passthrough`, and feature importance."""

import os
import re
from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest
from assertions import raises_error
from polars.testing import assert_frame_equal
from table_fixtures import (
    add_edge_case_values,
    create_flow_table,
    get_trained_model,
    train_table_run,
)

import vedette
from vedette.errors import ErrorCode
from vedette.scoring.detector import Detector
from vedette.scoring.explanation import compute_contributions
from vedette.scoring.probabilities import ProbabilityCalibration, sum_log_losses
from vedette.section import Section

ALL_COLUMNS = {"probabilities": True, "explain": True, "passthrough": ["src_ip"]}


def generate_patients(row_count, seed):
    """Synthetic rows in which only `pressure` and `ward` affect the known `risk`."""
    rng = np.random.default_rng(seed)
    pressure, ward = rng.normal(size=row_count), rng.choice(["a", "b"], row_count, p=[0.8, 0.2])
    risk = 1 / (1 + np.exp(3.5 - 2 * pressure - 1.5 * (ward == "b")))
    columns = {"height": rng.normal(size=row_count), "pressure": pressure, "ward": ward}
    kinds = np.where(rng.random(row_count) < risk, "ill", "healthy")
    return pl.DataFrame(columns | {"kind": kinds}), risk


@cache
def train_patient_run(**options):
    return train_table_run(generate_patients(12_000, 0)[0], sites=3, rounds=20, **options)


def test_probabilities_match_true_risk_despite_class_weights():
    model = train_patient_run(normal="healthy").model
    rows, risk = generate_patients(3000, 1)
    predictions = model.predict(rows, probabilities=True)
    assert predictions.columns[-2:] == ["probability_healthy", "probability_ill"]
    np.testing.assert_allclose(predictions[:, -2:].sum_horizontal(), 1, atol=1e-6)
    assert np.abs(predictions["probability_ill"].to_numpy() - risk).mean() < 0.03
    plain_softmax = model.model_file.with_sections(
        probabilities=ProbabilityCalibration().to_section()
    )
    uncalibrated = vedette.Model(plain_softmax).predict(rows, probabilities=True)
    assert np.abs(uncalibrated["probability_ill"].to_numpy() - risk).mean() > 0.06


def test_temperature_is_recovered_from_overconfident_logits():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(4000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    calibration = ProbabilityCalibration.fit(sum_log_losses(4 * logits, labels), False)
    assert calibration == ProbabilityCalibration(temperature=4)


def test_model_without_calibration_or_background_warns_and_explains(caplog):
    model_file = get_trained_model().model_file
    names = model_file.extra_sections.keys() - {"probabilities", "background"}
    sections = {name: model_file.extra_sections[name] for name in names}
    model = vedette.Model(replace(model_file, extra_sections=sections))
    predictions = model.predict(create_flow_table(100), **ALL_COLUMNS)
    assert "not calibrated" in caplog.text
    assert not predictions.filter("alert")["reasons"].has_nulls()


@pytest.mark.parametrize("options", [{"normal": "healthy"}, {}], ids=["detector", "classifier"])
def test_reasons_and_importance_name_the_informative_column(options):
    run = train_patient_run(**options)
    rows = pl.DataFrame({"height": [0.1], "pressure": [2.75], "ward": ["b"]})
    reasons = run.model.predict(rows, explain=True)["reasons"].item().split("; ")
    assert reasons[:2] == ["pressure=2.75", "ward=b"]
    importance = run.metrics["feature_importance"]
    assert next(iter(importance)) == "pressure"
    assert sum(importance.values()) == pytest.approx(100, abs=0.01)


def test_report_lists_importance_and_does_not_call_patients_attacks():
    page = train_patient_run(normal="healthy").report().decode()
    assert "pressure" in page.partition('id="importance"')[2].partition("</section>")[0]
    assert "attack" not in page.lower()


def test_importance_is_equal_under_secure_aggregation_and_absent_under_privacy():
    plain, secure = (
        train_table_run(model="logistic", sites=3, secure_aggregation=is_secure).metrics
        for is_secure in (False, True)
    )
    assert secure["feature_importance"] == pytest.approx(plain["feature_importance"], abs=0.01)
    private = train_table_run(sites=2, rounds=2, privacy_epsilon=50).metrics
    assert not {"sum_contributions", "sum_log_losses"} & private["sent"]["kinds"].keys()


@pytest.mark.parametrize(
    "name", ["dual-engine", "dual-engine-gru", "boosted-trees", "lightgbm", "logistic", "knn"]
)
def test_optional_columns_keep_decisions_and_are_independent_of_chunking(name, monkeypatch):
    model, rows = get_trained_model(name), add_edge_case_values(create_flow_table(60, seed=1))
    predictions = model.predict(rows, **ALL_COLUMNS)
    assert_frame_equal(predictions[:, :4], model.predict(rows))
    assert not predictions.filter("alert")["reasons"].has_nulls()
    assert model.predict(rows.clear(), **ALL_COLUMNS).schema == predictions.schema
    monkeypatch.setattr("vedette.io.tables.formats.get_chunk_row_count", lambda _: 25)
    assert_frame_equal(model.predict(rows, **ALL_COLUMNS), predictions)


def test_engine_can_supply_its_own_contributions():
    model_file = train_patient_run().model.model_file
    detector, terms = Detector(model_file), np.float32([[[0, 0], [1, 4], [2, 0]]])
    detector.engine.compute_contributions = lambda _: terms
    rows = pl.DataFrame({"height": [0.0], "pressure": [3.0], "ward": ["b"]})
    contributions = compute_contributions(detector, model_file.schema.convert_frame(rows))
    np.testing.assert_allclose(contributions, [[0, 3, -2]], atol=1e-5)


def test_reasons_cover_the_anomaly_score_of_an_engine_with_its_own_contributions():
    model_file = train_patient_run(normal="healthy").model.model_file
    detector = Detector(model_file)
    detector.engine.compute_contributions = lambda _: np.zeros((1, 3, 2), np.float32)
    rows = pl.DataFrame({"height": [50.0], "pressure": [0.0], "ward": ["a"]})
    contributions = compute_contributions(detector, model_file.schema.convert_frame(rows))
    assert contributions[0, 0] > 1 > contributions[0, 1:].max()


def test_passthrough_copies_exact_values_even_of_a_feature(tmp_path):
    rows = create_flow_table(30).with_columns(bytes_in=pl.lit(2**53 + 1), ticket=pl.lit("007"))
    rows.write_csv(tmp_path / "rows.csv")
    model, names = get_trained_model(), ["ticket", "bytes_in"]
    assert_frame_equal(model.predict(rows, passthrough=names)[names], rows[names])
    from_csv = model.predict(tmp_path / "rows.csv", passthrough="ticket, bytes_in")
    assert_frame_equal(from_csv[names], rows[names].cast(pl.String))
    assert_frame_equal(from_csv.drop(names), model.predict(rows))
    with raises_error(ErrorCode.COLUMN_NOT_FOUND, "absent"):
        model.predict(rows, passthrough=["absent"])
    with raises_error(ErrorCode.CONFLICTING_OPTIONS, "score"):
        model.predict(rows.with_columns(score=1), passthrough=["score"])


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_command_replaces_its_own_extended_output_only(suffix, cli, tmp_path):
    get_trained_model().save(tmp_path / "m.vedette")
    create_flow_table(50).write_csv(tmp_path / "rows.csv")
    command = (
        "predict",
        tmp_path / "m.vedette",
        tmp_path / "rows.csv",
        "-o",
        tmp_path / f"o.{suffix}",
    )
    for _ in range(2):
        cli(*command, "--probabilities", "--explain", "--passthrough", "src_ip,kind")
    os.utime(command[-1], (0, 0))
    cli(*command, status=2)  # The file was modified, so those columns may be a user's additions.


def test_background_with_out_of_range_category_is_rejected(tmp_path):
    model_file = get_trained_model().model_file
    arrays = model_file.extra_sections["background"].arrays
    background = Section({}, arrays | {"codes": arrays["codes"] + 100})
    model_file.with_sections(background=background).save(tmp_path / "m.vedette")
    with raises_error(ErrorCode.CORRUPT_FILE, "background/codes"):
        vedette.load(tmp_path / "m.vedette")


def test_dict_keys_name_the_sites():
    sites = {"north": create_flow_table(300), "south": create_flow_table(200, 1).to_pandas()}
    run = train_table_run(sites, rounds=1)
    assert list(run.sites) == list(run.model.evaluate(sites)["sites"]) == ["north", "south"]
    with raises_error(ErrorCode.INVALID_OPTION, "North"):
        train_table_run(sites | {"North": sites["north"]})


@pytest.mark.parametrize("empty_line_type", ["separators", "blank"])
@pytest.mark.parametrize("empty_row_count", [0, 3])
def test_predict_counts_skipped_empty_lines(empty_line_type, empty_row_count, tmp_path, caplog):
    model, rows = get_trained_model(), create_flow_table(50)
    lines = rows.write_csv().splitlines()
    empty_line = "," * (rows.width - 1) if empty_line_type == "separators" else ""
    lines[20:20] = [empty_line] * empty_row_count
    (tmp_path / "rows.csv").write_text("\n".join(lines) + "\n")
    assert_frame_equal(model.predict(tmp_path / "rows.csv"), model.predict(rows))
    expected_counts = [str(empty_row_count)] if empty_row_count else []
    assert re.findall(r"rows\.csv: \D+(\d+)", caplog.text) == expected_counts


def test_predict_counts_skipped_empty_rows_of_parquet_file(tmp_path, caplog):
    rows = create_flow_table(50)
    pl.concat([rows.clear(2), rows]).write_parquet(tmp_path / "rows.parquet")
    assert get_trained_model().predict(tmp_path / "rows.parquet").height == rows.height
    assert re.findall(r"rows\.parquet: \D+(\d+)", caplog.text) == ["2"]
