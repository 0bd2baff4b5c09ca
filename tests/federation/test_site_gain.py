"""Each site's gain over its best local-only model, on synthetic tables."""

import json
from functools import cache

import numpy as np
import polars as pl
import pytest
from interception import intercept_replies
from table_fixtures import add_edge_case_values, create_flow_table

import vedette
from vedette.cli.results import print_run_summary
from vedette.features.schema import Records, Schema
from vedette.federation.examples import Examples
from vedette.federation.transport import is_empty_reply
from vedette.models.local_baseline import fit_local_baseline
from vedette.scoring.gain import GainOutcome, SiteGain
from vedette.scoring.intervals import compute_paired_interval
from vedette.training.site_gain import MEASURE_GAIN

OPTIONS = {"label": "kind", "model": "logistic", "options": {"logistic": {"regularization": 1}}}


@cache
def create_sites():
    """The label is linear in 40 columns, except at `ring`, where it depends on a magnitude."""
    rng = np.random.default_rng(0)
    sites = {}
    for name, row_count in {"large": 4000, "small": 160, "ring": 600}.items():
        values = rng.normal(size=(row_count, 40))
        is_positive = np.abs(values[:, 0]) > 0.7 if name == "ring" else values.sum(axis=1) > 0
        sites[name] = pl.DataFrame(values).with_columns(kind=np.where(is_positive, "p", "n"))
    return sites


def test_gain_and_loss_are_reported_by_site(tmp_path, capsys):
    run = vedette.train(create_sites(), tmp_path, test_share=0.5, **OPTIONS)
    gain = json.loads((tmp_path / "metrics.json").read_text())["gain"]
    assert gain["sites"] == {name: site.to_metrics() for name, site in run.site_gains.items()}
    small, ring = run.site_gains["small"], run.site_gains["ring"]
    assert (small.local_model, small.outcome) == ("logistic", GainOutcome.GAIN)
    assert (ring.local_model, ring.outcome) == ("boosted-trees", GainOutcome.LOSS)
    assert gain["rows"] == run.metrics["held_out"]["rows"]
    for name, site in run.metrics["own_copies"]["sites"].items():
        assert run.site_gains[name].federated_accuracy == pytest.approx(site["accuracy"])
    print_run_summary(run.metrics, tmp_path)
    assert f"{ring.interval[0]:+.2f} to {ring.interval[1]:+.2f}" in capsys.readouterr().out


def test_compare_trains_the_best_model_alone():
    sites = {name: create_sites()[name].head(600) for name in ("large", "ring")}
    options = OPTIONS | {"models": OPTIONS["model"], "rounds": 20, "test_share": 0.3}
    local_arm, *_ = vedette.compare(sites, seeds=1, **options)["arms"]
    # Logistic regression cannot learn `ring`, and trees learn `large` poorly.
    assert min(site["accuracy"]["mean"] for site in local_arm["sites"].values()) > 85


def test_secure_aggregation_reveals_only_the_total_gain():
    run = vedette.train(create_flow_table(300), sites=3, secure_aggregation=True, **OPTIONS)
    assert run.metrics["gain"]["sites"] == {}
    assert run.metrics["gain"]["rows"] == sum(gain.row_count for gain in run.site_gains.values())


@pytest.mark.parametrize("is_masked", [False, True])
def test_private_site_measures_its_gain_and_sends_nothing(is_masked, monkeypatch):
    replies = []

    def record_reply(host, query, site_name, reply):
        if query is MEASURE_GAIN:
            replies.append(reply)

    intercept_replies(monkeypatch, record_reply)
    options = {"privacy_epsilon": 50, "secure_aggregation": is_masked}
    run = vedette.train(create_flow_table(), label="kind", sites=3, rounds=1, **options)
    assert len(replies) == len(run.site_gains) == 3
    assert all("outcomes" not in reply.arrays for reply in replies)
    assert is_masked or all(map(is_empty_reply, replies))
    assert "gain" not in run.metrics


@pytest.mark.parametrize("options", [{"sites": 1}, {"sites": 2, "test_share": 0}], ids=str)
def test_gain_needs_peers_and_test_rows(options):
    run = vedette.train(create_flow_table(300), **OPTIONS, **options)
    assert "gain" not in run.metrics
    assert not run.site_gains


def test_site_of_one_class_and_edge_case_values_have_a_baseline():
    table = add_edge_case_values(create_flow_table(600))
    sites = {"mixed": table, "quiet": create_flow_table(300, seed=1).filter(kind="normal")}
    gains = vedette.train(sites, **OPTIONS).site_gains
    assert (gains["quiet"].local_model, gains["quiet"].local_accuracy) == ("majority-class", 100)
    assert gains["mixed"].local_accuracy > 90


@pytest.mark.parametrize(("column_count", "validation_count"), [(3, 0), (1100, 20)])
def test_baseline_fits_wide_table_and_needs_no_validation_rows(column_count, validation_count):
    rng = np.random.default_rng(0)
    labels = rng.choice([1, 4], 400)
    numbers = (rng.random((400, column_count)) < 0.01).astype(np.float32)
    numbers[:, -1] = labels
    records = Records(numbers, np.empty((400, 0), np.int32))
    training, validation, test = np.split(np.arange(400), [200, 200 + validation_count])
    baseline = fit_local_baseline(
        Schema(tuple(map(str, range(column_count))), {}),
        *(Examples(records, labels, indices, 1) for indices in (training, validation)),
        rng,
    )
    assert np.mean(baseline.predict_classes(records.take_rows(test)) == labels[test]) > 0.95


@pytest.mark.parametrize("row_count", [10, 100, 5000])
@pytest.mark.parametrize("rates", [(0.01, 0.0), (0.1, 0.1), (0.3, 0.05)], ids=str)
def test_paired_interval_covers_the_true_difference(row_count, rates):
    samples = np.random.default_rng(0).multinomial(row_count, [*rates, 1 - sum(rates)], 1000)
    lows, highs = np.array(
        [compute_paired_interval(*counts[:2], row_count) for counts in samples]
    ).T
    difference = 100 * (rates[0] - rates[1])
    assert np.mean((lows <= difference) & (difference <= highs)) > 0.93


def test_interval_depends_only_on_rows_where_the_models_disagree():
    # Unpaired intervals around 50% and 52% of 1,000 rows would overlap.
    gain = SiteGain.from_counts("logistic", np.array([[480, 20], [0, 500]]))
    assert (gain.points, gain.outcome) == (2, GainOutcome.GAIN)
    assert gain.interval == pytest.approx((1.09, 2.90), abs=0.01)
