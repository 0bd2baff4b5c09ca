"""Training on tables with edge-case values, columns and labels."""

import numpy as np
import polars as pl
import pytest
from table_fixtures import (
    add_edge_case_values,
    create_flow_table,
    create_quick_settings,
    train_table_run,
)

import vedette
from vedette.features.labels import merge_labels

ONE_MODEL_PER_ENCODER = ["dual-engine", "gru-attention", "lightgbm"]


@pytest.mark.parametrize("name", ONE_MODEL_PER_ENCODER)
@pytest.mark.parametrize(
    "transform",
    [
        add_edge_case_values,
        lambda frame: frame.drop("service", "state"),
        lambda frame: frame.with_columns(same=7, infinite=np.inf, tiny=pl.col("duration") * 1e-30),
        lambda frame: frame.with_columns(kind=pl.when(pl.col("duration") < 3).then("kind")),
    ],
    ids=["edge cases", "only numbers", "degenerate columns", "unlabeled rows"],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_edge_case_tables_are_learned(name, transform):
    model = train_table_run(transform(create_flow_table()), **create_quick_settings(name)).model
    assert model.evaluate(transform(create_flow_table(seed=1)))["auc"] > 98


def test_categorical_only_table_trains_except_recurrent_models():
    frame = create_flow_table().select("service", "state", "kind")
    assert train_table_run(frame).model.evaluate(frame)["auc"] > 85
    with pytest.raises(vedette.InputError, match=r"(?i)(numeric|number) column"):
        train_table_run(frame, model="lstm-attention")


@pytest.mark.parametrize(("center", "std"), [(1013, 2), (-273, 0.01), (5e6, 50), (0, 1e-7)])
def test_narrow_range_column_is_resolved(center, std):
    offsets = np.random.default_rng(0).normal(size=2000)
    labels = np.where(np.abs(offsets) > 0.7, "far", "near")
    frame = pl.DataFrame({"reading": center + std * offsets, "kind": labels})
    assert train_table_run(frame, sites=3, rounds=20).model.evaluate(frame)["accuracy"] > 93


def test_missingness_is_a_feature():
    readings = pl.when(pl.col("kind") != "scan").then(pl.int_range(pl.len()) % 3)
    frame = create_flow_table().select(reading=readings, kind=pl.col("kind") == "scan")
    model = train_table_run(frame, rounds=30).model
    scored = model.predict(pl.DataFrame({"reading": [None, 1.0, np.nan], "other": 0}))
    assert scored.to_dict(as_series=False) == {"prediction": ["true", "false", "true"]}


@pytest.mark.parametrize("name", ["dual-engine", "linear-svm", "lightgbm"])
@pytest.mark.parametrize("normal", [None, "scan"])
def test_constant_table_gives_constant_model(name, normal):
    frame = pl.DataFrame({"same": 1.0, "kind": ["scan", "flood"] * 100})
    run = train_table_run(frame, model=name, normal=normal)
    assert run.model.predict(frame)["prediction"].n_unique() == 1


def test_column_order_and_case_do_not_affect_model():
    other = create_flow_table(seed=1)
    variant = other[other.columns[::-1]].rename(str.upper)
    for options in ({}, {"sites": 3}):
        runs = [
            train_table_run([create_flow_table(), table], **options) for table in (other, variant)
        ]
        assert runs[0].model.model_file.to_bytes() == runs[1].model.model_file.to_bytes()
    with pytest.raises(vedette.InputError, match=r"'site-2'.*'state'"):
        train_table_run([create_flow_table(), other.drop("state")])


def test_site_column_is_excluded_and_file_names_are_sanitized(tmp_path):
    frame = create_flow_table().with_columns(location=np.resize(["../up", "a/b", "a_b"], 1200))
    run = train_table_run(frame, tmp_path / "run", site_column="location")
    assert "location" not in run.model.columns
    files = {path.name for path in (tmp_path / "run/sites").iterdir()}
    stems = "_._up", "a_b", "a_b-2"
    assert files == {stem + suffix for stem in stems for suffix in (".vedette", ".html")}
    assert run.site_gains["a/b"].describe() in (tmp_path / "run/sites/a_b.html").read_text()
    metrics = run.model.evaluate(frame, site_column="location")
    site_metrics = run.model.evaluate(frame.filter(location="a/b"))
    assert metrics["sites"]["a/b"].items() <= site_metrics.items()


def test_test_rows_do_not_affect_model():
    frame, row = create_flow_table(), pl.int_range(pl.len())
    frame = frame.with_columns(step=row // 2)
    altered = frame.with_columns(
        duration=pl.when(row >= 1100).then(1e6).otherwise("duration"),
        service=pl.when(row >= 1100).then(pl.lit("new")).otherwise("service"),
    )
    first, second = (train_table_run(table, time_column="step") for table in (frame, altered))
    assert first.model.model_file.to_bytes() == second.model.model_file.to_bytes()
    assert first.metrics["held_out"] != second.metrics["held_out"]


def test_word_separators_and_number_formats_do_not_affect_model():
    def create_site_table(seed, scan_label, code_format):
        frame = create_flow_table(seed=seed).with_columns(
            pl.col("kind").replace("scan", scan_label)
        )
        ports = pl.Series(
            [code_format.format(index % 3) if index % 4 else "other" for index in range(1200)]
        )
        return frame.with_columns(port_kind=ports)

    first = create_site_table(0, "Port Scan", "{}")[:1190]
    other = create_site_table(1, "port_scan.", "{}.0").rename(
        lambda name: name.replace("_", " ").title()
    )
    same, variant = (
        train_table_run([first, table[:900]], rounds=1)
        for table in (create_site_table(1, "Port Scan", "{}"), other)
    )
    assert same.model.model_file.to_bytes() == variant.model.model_file.to_bytes()
    assert same.model.evaluate(other) == same.model.evaluate(
        create_site_table(1, "PORT-SCAN", "{}")
    )


def test_classes_differing_in_sign_or_digit_separator_stay_distinct():
    labels = ["1-2", "12", "-1", "1", "A", "A-"]
    assert len(merge_labels("grade", [dict.fromkeys(labels, 1)]).classes) == len(labels)


def test_false_can_be_normal_class():
    rows = create_flow_table().with_columns(pl.col("kind") != "normal")
    model = train_table_run(rows, normal=False).model
    assert model.predict(rows.filter("kind"))["alert"].mean() > 0.9


def test_site_with_different_normal_label_is_reported():
    renamed = create_flow_table(600, 1).with_columns(pl.col("kind").replace("normal", "OK"))
    for second, is_reported in (
        (renamed, True),
        (create_flow_table(600, 1).filter(kind="scan"), False),
    ):
        notes = train_table_run([create_flow_table(600), second], rounds=1).metrics["notes"]
        assert any("site-2" in note and "normal" in note for note in notes) == is_reported
