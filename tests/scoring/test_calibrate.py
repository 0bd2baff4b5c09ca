"""`calibrate` on tables, including small, contaminated and already fitted samples."""

import json
import lzma
import re
from functools import cache

import numpy as np
import polars as pl
import pytest
from assertions import raises_error
from scipy.stats import binom
from table_fixtures import create_flow_table, generate_flow_table, train_table_run

import vedette
from vedette.errors import ErrorCode
from vedette.io.tables.table import open_table
from vedette.scoring.calibration import (
    Calibration,
    compute_score_histogram,
    count_scores_above,
    estimate_false_alarm_rate,
)
from vedette.scoring.fusion import FisherFusion
from vedette.scoring.holdout import HoldoutRule
from vedette.scoring.site_calibration import fit_site_calibration

FUSION = FisherFusion(np.zeros((2, 2)), np.zeros((2, 2)), 1.0)


@cache
def train_model():
    return train_table_run(create_flow_table(9000), rounds=15).model


def generate_rows(seed=1, scale=1, **row_counts):
    """Synthetic rows, with `bytes_in` of the normal ones multiplied by `scale`."""
    rows = generate_flow_table(row_counts, np.random.default_rng(seed))
    return rows.with_columns(pl.col("bytes_in") * pl.when(kind="normal").then(scale).otherwise(1))


def measure_alert_rate(model, scale=1, **row_counts):
    return model.predict(generate_rows(99, scale, **row_counts))["alert"].mean()


def get_threshold(model):
    return vedette.inspect(model)["threshold"]


def count_evidence(evidence):
    return compute_score_histogram(FUSION.compute_score(evidence))


def test_calibrated_model_meets_rate_on_calibration_rows():
    rows = create_flow_table(3000, seed=5)
    model = vedette.calibrate(train_model(), rows, 0.05)
    assert 0.03 < model.predict(rows.filter(kind="normal"))["alert"].mean() <= 0.05


def test_labeled_attacks_are_skipped_and_unlabeled_rows_are_normal():
    rows = create_flow_table(3000, seed=5)
    only_attacks_labeled = rows.with_columns(pl.col("kind").replace("normal", None))
    unlabeled_normal_rows = rows.filter(kind="normal").drop("kind")
    thresholds = {
        get_threshold(vedette.calibrate(train_model(), table, 0.05))
        for table in (rows, only_attacks_labeled, unlabeled_normal_rows)
    }
    assert len(thresholds) == 1
    with raises_error(ErrorCode.INSUFFICIENT_DATA, "--label"):
        vedette.calibrate(train_model(), rows.filter(kind="scan"))


def test_small_sample_threshold_is_relaxed_for_recall():
    normal = compute_score_histogram(np.r_[np.linspace(0.1, 0.375, 97), 0.5, 0.8, 0.9])
    strict = Calibration.fit(FUSION, normal, 0.01)
    overlapping, separated = (
        compute_score_histogram(np.linspace(low, 0.99, 50)) for low in (0.4, 0.95)
    )
    assert count_scores_above(normal, strict.threshold) == 0
    assert strict.relax_threshold(normal, overlapping).threshold == 0.5
    assert strict.relax_threshold(normal, separated).threshold == strict.threshold


def test_large_sample_threshold_is_not_relaxed():
    rng = np.random.default_rng(0)
    normal, attacks = (count_evidence(rng.gamma(shape, size=2000)) for shape in (2, 4))
    strict = Calibration.fit(FUSION, normal, 0.01)
    assert strict.relax_threshold(normal, attacks).threshold == strict.threshold


@pytest.mark.parametrize("attack", ["scan", "exfiltration"])
@pytest.mark.parametrize("attack_count", [100, 1500, 3000, 4900])
def test_unlabeled_attacks_are_excluded_and_reported(attack, attack_count, caplog):
    rows = generate_rows(normal=5000 - attack_count, **{attack: attack_count})
    model = vedette.calibrate(train_model(), rows.drop("kind"))
    excluded_count = int(re.search(r"Excluded ([\d,]+)", caplog.text)[1].replace(",", ""))
    assert excluded_count == pytest.approx(attack_count, abs=75)
    assert measure_alert_rate(model, scan=500, guessing=500) > 0.95
    assert measure_alert_rate(model, normal=5000) < 0.03


@pytest.mark.parametrize("scale", [10, 50, 10_000])
@pytest.mark.parametrize("attack_count", [0, 1500])
def test_threshold_adapts_to_shifted_unlabeled_rows(scale, attack_count):
    rows = generate_rows(scale=scale, normal=3500, scan=attack_count).drop("kind")
    model = vedette.calibrate(train_model(), rows)
    assert measure_alert_rate(train_model(), scale, normal=5000) > 0.08
    assert measure_alert_rate(model, scale, normal=5000) < 0.025


def test_table_of_one_unknown_attack_reports_alert_counts_before_and_after(caplog):
    model, rows = train_model(), generate_rows(exfiltration=2000).drop("kind")
    calibrated = vedette.calibrate(model, rows)
    old_count, new_count = (
        model.predict(rows)["alert"].sum(),
        calibrated.predict(rows)["alert"].sum(),
    )
    assert old_count > 10 * new_count
    (warning,) = [message for message in caplog.messages if "before calibration" in message]
    assert re.findall(r"\d[\d,]*", warning)[:3] == [f"{old_count:,}", "2,000", f"{new_count:,}"]
    assert "--label" in warning


@pytest.mark.parametrize(("scale", "dropped_columns"), [(1, ["kind"]), (50, [])])
def test_unshifted_or_labeled_rows_report_no_suppressed_alerts(scale, dropped_columns, caplog):
    rows = generate_rows(scale=scale, normal=3000).drop(dropped_columns)
    vedette.calibrate(train_model(), rows, 0.001)
    assert "before calibration" not in caplog.text


def generate_overlapping_rows(normal_count, attack_count, seed):
    """Synthetic rows of whose attacks a model detects about 45% at a 1% false-alarm rate."""
    kinds = np.repeat(["normal", "attack"], [normal_count, attack_count])
    noise = np.random.default_rng(seed).normal(size=(len(kinds), 4))
    return pl.DataFrame(noise + 1.15 * (kinds == "attack")[:, None]).with_columns(kind=kinds)


@cache
def train_weak_model():
    return train_table_run(generate_overlapping_rows(8000, 4000, seed=0)).model


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_unlabeled_attacks_keep_detection_rate_of_weak_model(seed):
    model, test_rows = train_weak_model(), generate_overlapping_rows(5000, 5000, seed=99)
    calibrated = vedette.calibrate(model, generate_overlapping_rows(1080, 120, seed).drop("kind"))
    before, after = model.evaluate(test_rows), calibrated.evaluate(test_rows)
    assert 30 < before["detection_rate"] < 60
    assert after["detection_rate"] > before["detection_rate"] - 7
    assert after["false_alarm_rate"] < 2


def test_suppressed_alerts_are_reported_even_if_they_are_few_of_the_rows(caplog):
    model, rows = train_weak_model(), generate_overlapping_rows(3000, 0, seed=1).drop("kind") + 0.25
    old_count = model.predict(rows)["alert"].sum()
    new_count = vedette.calibrate(model, rows).predict(rows)["alert"].sum()
    assert new_count < 0.025 * rows.height
    assert 0.2 * old_count < old_count - new_count < 0.05 * rows.height
    (warning,) = [message for message in caplog.messages if "before calibration" in message]
    assert re.findall(r"\d[\d,]*", warning)[:3] == [str(old_count), "3,000", str(new_count)]


def test_label_option_selects_column_and_labeled_rows_are_never_excluded():
    rows = generate_rows(normal=3000, scan=1000)
    renamed = vedette.calibrate(train_model(), rows.rename({"kind": "verdict"}), label="verdict")
    assert get_threshold(renamed) == get_threshold(vedette.calibrate(train_model(), rows))
    all_normal = vedette.calibrate(train_model(), rows.with_columns(kind=pl.lit("normal")))
    assert all_normal.predict(rows)["alert"].mean() <= 0.01
    with pytest.raises(vedette.InputError, match="'verdict'"):
        vedette.calibrate(train_model(), rows, label="verdict")


def test_shrinkage_interpolates_shared_and_site_thresholds():
    rng = np.random.default_rng(0)
    shared = Calibration.fit(FUSION, count_evidence(rng.gamma(2, size=50_000)), 0.01)

    def estimate_evidence(row_count):
        samples = map(count_evidence, rng.gamma(2, 0.5, size=(30, row_count)))
        thresholds = [fit_site_calibration(shared, counts, 0.01).threshold for counts in samples]
        return FUSION.invert_score(np.array(thresholds)).mean()

    shared_quantile = 6.64  # The 99th percentile of Gamma(2, 1).
    assert estimate_evidence(3) == pytest.approx(shared_quantile, rel=0.03)
    assert 0.7 * shared_quantile < estimate_evidence(10) < 0.9 * shared_quantile
    assert estimate_evidence(80) == pytest.approx(0.56 * shared_quantile, rel=0.15)
    assert estimate_evidence(5000) == pytest.approx(0.5 * shared_quantile, rel=0.1)


def test_personalized_threshold_improves_recall_of_small_site():
    rng = np.random.default_rng(0)

    def generate_site(row_count, deviation):
        values = rng.normal(size=(2, row_count, 2)) * [[[deviation]], [[0.4]]] + [[[0]], [[1.6]]]
        kinds = np.repeat(["normal", "attack"], row_count)
        return pl.DataFrame(values.reshape(-1, 2)).with_columns(kind=kinds)

    run = train_table_run([generate_site(5000, 1), generate_site(600, 0.4)], adapt=True)
    test_rows = generate_site(2000, 0.4)
    shared, personalized = (model.evaluate(test_rows) for model in (run.model, run.sites["site-2"]))
    assert shared["detection_rate"] < 80 < 90 < personalized["detection_rate"]
    assert personalized["false_alarm_rate"] < 2


@pytest.mark.parametrize("false_alarm_count", [0, 2, 4])
def test_false_alarm_interval_covers_the_selected_candidate(false_alarm_count):
    row_count, candidate_count = 115, 4
    # Of uniform scores, the rate above a threshold is 1 minus that threshold.
    scores = np.sort(np.random.default_rng(0).random((4000, candidate_count, row_count)))
    true_rates = 100 * (1 - scores[..., -1 - false_alarm_count].min(axis=1))

    def measure_coverage(*arguments):
        estimate = estimate_false_alarm_rate(row_count, false_alarm_count, *arguments)
        low, high = estimate["false_alarm_interval"]
        return np.mean((low <= true_rates) & (true_rates <= high))

    assert measure_coverage() < 0.95 < measure_coverage(candidate_count)


def test_heart_disease_gets_detections_and_a_false_alarm_interval(data_dir, tmp_path):
    diagnosis = pl.when(column_13="0").then(pl.lit("healthy")).otherwise(pl.lit("disease"))
    sites = [
        pl.read_csv(path, has_header=False, infer_schema=False).with_columns(column_13=diagnosis)
        for path in sorted((data_dir / "heart-disease").glob("*.data"))
    ]
    vedette.train(sites, tmp_path / "run", label="column_13", normal="healthy")
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    low, high = metrics["calibration"]["false_alarm_interval"]
    assert metrics["held_out"]["detection_rate"] > 15
    # The interval is of the true rate, which about 40 test rows measure with their own error.
    counts = metrics["held_out"]["confusion"]["healthy"]
    assert binom.sf(counts["disease"] - 1, sum(counts.values()), high / 100) > 0.025
    assert low <= 1 < high < 15
    assert any(f"{low:.2f}%" in note and f"{high:.2f}%" in note for note in metrics["notes"])


def test_nsl_kdd_with_30_percent_unlabeled_attacks_keeps_its_detection_rate(data_dir, tmp_path):
    lines = lzma.decompress((data_dir / "nsl-kdd/KDDTrain+.txt.xz").read_bytes()).splitlines(True)
    (tmp_path / "train.txt").write_bytes(b"".join(lines[:30_000]))
    model = vedette.train(tmp_path / "train.txt", rounds=15).model
    (tmp_path / "site.txt").write_bytes(b"".join(lines[60_000:80_000]))
    table, label = open_table(tmp_path / "site.txt"), model.model_file.labels.label_column
    rows = pl.concat(table.iter_batches([], table.columns))
    is_normal = pl.col(label) == "normal"
    contaminated = pl.concat([rows.filter(is_normal)[:3500], rows.filter(~is_normal)[:1500]])
    calibrated = vedette.calibrate(model, contaminated.drop(label))
    before, after = model.evaluate(rows), calibrated.evaluate(rows)
    assert after["detection_rate"] > max(before["detection_rate"] - 3, 90)
    assert after["false_alarm_rate"] < 2


def generate_overlapping_site(row_count, mean, seed):
    rng = np.random.default_rng(seed)
    kinds = np.repeat(["normal", "attack"], row_count)
    features = rng.normal(mean, size=(2 * row_count, 8)) + 0.4 * (kinds == "attack")[:, None]
    return pl.DataFrame(features).with_columns(
        kind=kinds,
        service=rng.choice(["HTTP", "dns", "-"], 2 * row_count),
        batch=rng.integers(300, size=2 * row_count),
    )


@pytest.mark.parametrize("options", [{"ignore": ["batch"]}, {"group_column": "batch"}])
def test_one_sites_training_file_gives_requested_rate_on_new_rows(options, tmp_path):
    sites = [generate_overlapping_site(1500, mean, seed) for seed, mean in enumerate([0, 3])]
    options = options | {"model": "lightgbm", "sites": 1, "false_alarm_rate": 0.1}
    train_table_run(sites, **options).model.save(tmp_path / "m.vedette")
    model = vedette.load(tmp_path / "m.vedette")
    sites[0].write_csv(tmp_path / "site.csv")
    new_rows = generate_overlapping_site(5000, 0, seed=9).filter(kind="normal")
    calibrated = vedette.calibrate(model, tmp_path / "site.csv")
    assert 0.05 < calibrated.predict(new_rows)["alert"].mean() < 0.12
    del model.model_file.extra_sections["holdout"]
    assert get_threshold(vedette.calibrate(model, sites[0])) == get_threshold(model)


def test_model_without_holdout_rule_lowers_threshold_only_for_declared_rows(caplog):
    sites = [
        generate_overlapping_site(1500, mean, seed).with_columns(day=pl.col("batch"))
        for seed, mean in enumerate([0, 3])
    ]
    options = {"model": "lightgbm", "sites": 1, "false_alarm_rate": 0.1, "ignore": ["batch"]}
    model = train_table_run(sites, time_column="day", **options).model
    new_rows = generate_overlapping_site(5000, 0, seed=9).filter(kind="normal")
    assert vedette.calibrate(model, sites[0]).predict(new_rows)["alert"].mean() < 0.15
    assert "--held-out" in caplog.text
    misdeclared = vedette.calibrate(model, sites[0], held_out=True)
    assert misdeclared.predict(new_rows)["alert"].mean() > 0.15


def test_holdout_rule_marks_empty_and_occupied_buckets_at_one_rate():
    counts = np.zeros((1024, 2), np.int64)
    counts[:100] = 1
    is_held_out = np.arange(1024) < 30
    marked = HoldoutRule.from_plan(0, is_held_out, counts, "batch").is_held_out
    np.testing.assert_array_equal(marked[:100], is_held_out[:100])
    assert marked[100:].mean() == pytest.approx(0.3, abs=0.05)
    # The stored seed alone does not reproduce the marks of the empty buckets.
    assert (HoldoutRule.from_plan(0, is_held_out, 2 * counts, "batch").is_held_out != marked).any()
