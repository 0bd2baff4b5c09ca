"""The default protection of summaries, with real masks in one process, on synthetic data."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest
from assertions import raises_error
from hypothesis import example, given, settings
from hypothesis import strategies as st
from interception import (
    intercept_replies,
    record_exchanges,
    record_replies,
    use_network_protections,
)
from site_changes import CHANGING_SITE, create_changing_simulation
from small_groups import find_disclosures
from table_fixtures import create_flow_table, create_simulation, train_table_run

from vedette.cli.results import print_run_summary
from vedette.config.settings import load_settings
from vedette.errors import BadMessageError, ErrorCode
from vedette.features.audit import is_label_predictor
from vedette.features.labels import UNLABELED
from vedette.features.statistics import find_last_bins, sum_moments
from vedette.federation.disclosure import DisclosureForm, list_disclosures
from vedette.federation.network import protocol
from vedette.federation.protections.robust.site_weights import ReportedCounts
from vedette.federation.protections.secure import primitives
from vedette.federation.protections.summaries import protection, sparse_sum, suppression
from vedette.federation.protections.summaries.checks import SCORE_CHECK, SIGNAL_CHECK
from vedette.federation.protections.summaries.sparse_sum import RetainedSummary
from vedette.federation.queries.evaluation import COUNT_SCORES, TEST
from vedette.federation.queries.preparation import AUDIT, aggregate_moments
from vedette.federation.small_classes import select_withheld_rows
from vedette.federation.splits import Split
from vedette.models.logistic.train import NewtonTraining
from vedette.report.page import format_percent
from vedette.scoring.calibration import SCORE_BIN_COUNT, estimate_false_alarm_rate
from vedette.scoring.site_accuracy import (
    add_site_accuracies,
    count_correct_rows,
    pool_site_accuracies,
)
from vedette.section import Section
from vedette.training.statistics import aggregate_histograms

MALICIOUS_SITE = "site-1"
QUICK_MODEL = {"model": "logistic", "options": {"logistic": {"regularization": 30}}}


def tamper_with_masked_summary(monkeypatch, transform):
    """Make one site send honest figures, and then add `transform(summary)` to the secure sum."""
    retain_summary = protection._retain_summary

    def retain_other_summary(site, query, rule, summary):
        figures = retain_summary(site, query, rule, summary)
        if site.name == MALICIOUS_SITE:
            site.get_extension(RetainedSummary).store_summary(transform(summary))
        return figures

    monkeypatch.setattr(protection, "_retain_summary", retain_other_summary)


def pool_histograms(simulation):
    origins = np.zeros(len(simulation.preparation.spec.model_file.schema.numeric_columns))
    return aggregate_histograms(simulation.federation, origins)["cells"]


def create_unequal_sites():
    sizes = 1500, 200, 200
    return {f"site-{seed}": create_flow_table(size, seed) for seed, size in enumerate(sizes)}


def test_weighted_summaries_are_suppressed_instead_of_masked(monkeypatch):
    """Modulo the other sites' weight, a masked sum would be the capped site's exact summary."""
    monkeypatch.setattr("vedette.federation.protections.robust.site_weights._TRUSTED_ROW_LIMIT", 50)
    use_network_protections(monkeypatch)
    messages = record_replies(monkeypatch)
    train_table_run(create_unequal_sites(), model="boosted-trees", rounds=2)
    masked = {query.name: query for _, query, reply in messages if "layout" in reply.metadata}
    assert masked.keys() >= {"adopt_labels", "test"}
    splits = {getattr(query.aggregation, "weighted_by", None) for query in masked.values()}
    assert Split.TRAIN not in splits
    assert not any(query.name.endswith("_securely") for _, query, _ in messages)
    assert find_disclosures(messages) == (set(), set())


def test_masked_summaries_give_the_model_of_exact_ones(monkeypatch):
    tables = create_unequal_sites()
    expected = train_table_run(tables, rounds=2)
    use_network_protections(monkeypatch)
    messages = record_replies(monkeypatch)
    actual = train_table_run(tables, rounds=2)
    unmasked_names = {
        query.name
        for _, query, reply in messages
        if query.summary and "layout" not in reply.metadata
    }
    assert unmasked_names == set()
    assert actual.model.model_file.to_bytes() == expected.model.model_file.to_bytes()
    site_keys = dict.fromkeys(("sites", "fairness"))
    for key in ("held_out", "gain"):
        assert actual.metrics[key] | site_keys == expected.metrics[key] | site_keys
    for name, site in actual.metrics["held_out"]["sites"].items():
        low, high = site["accuracy_range"]
        assert low <= expected.metrics["held_out"]["sites"][name]["accuracy"] <= high


def create_sites_with_small_groups(site_count):
    """The first site has three rows of a class, and the second is tiny."""
    tables = [
        create_flow_table(size, seed) for seed, size in enumerate([300, 14, 100][:site_count])
    ]
    kinds = pl.when(pl.int_range(pl.len()) < 3).then(pl.lit("rare")).otherwise("kind")
    tables[0] = tables[0].with_columns(kind=kinds)
    return {f"site-{index}": table for index, table in enumerate(tables)}


@pytest.mark.parametrize(
    ("site_count", "model", "is_sum_invalid"),
    [(2, "auto", False), (3, "auto", False), (3, "dual-engine", True)],
)
def test_no_readable_reply_describes_under_five_rows(
    monkeypatch, tmp_path, site_count, model, is_sum_invalid
):
    use_network_protections(monkeypatch)
    if is_sum_invalid:
        tamper_with_masked_summary(monkeypatch, suppression.map_arrays(lambda values: values - 999))
    messages = record_replies(monkeypatch)
    tables = create_sites_with_small_groups(site_count)
    run = train_table_run(tables, tmp_path, model=model, rounds=1, adapt=True)
    assert find_disclosures(messages) == (set(), set())
    assert "sum_logistic_derivatives" not in {query.name for _, query, _ in messages}
    if model == "auto":
        assert list(run.metrics["blend"]["skipped"]) == ["logistic"] * (site_count == 2)
    assert "rare" in run.model.model_file.labels.classes
    assert run.metrics["audit"]["rows"] == sum(map(len, tables.values()))
    assert run.metrics["standing_out"] == {}
    assert run.metrics["held_out"]["sites"]["site-1"]["rows"] is None
    assert bool(run.metrics["held_out"]["confusion"]) == (site_count > 2 and not is_sum_invalid)
    assert "too few</td>" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("secure_aggregation", [False, True])
def test_secure_sums_show_no_row_of_a_class_that_is_rare_overall(monkeypatch, secure_aggregation):
    """Only the first site names the class, so its rows in a sum would be that site's."""
    use_network_protections(monkeypatch)
    exchanges = record_exchanges(monkeypatch)
    tables = create_sites_with_small_groups(3)
    options = {"model": "boosted-trees", "secure_aggregation": secure_aggregation}
    run = train_table_run(tables, rounds=4, **options)
    rare_index = run.model.model_file.labels.classes.index("rare")
    totals = [(query.name, reply.arrays) for query, _, _, reply in exchanges]
    by_name = dict(totals)
    contingency_table = by_name["cross_tabulate"]["0"]
    assert not contingency_table[:, rare_index].any()
    all_rows = next(arrays for name, arrays in totals if name == "count_numbers")["cells"][0]
    assert all_rows.sum() - contingency_table.sum() == 5
    leaf_sums = [arrays["sums"] for name, arrays in totals if name == "sum_leaves_securely"]
    # Only a row's own class has a negative gradient.
    assert (np.concatenate(leaf_sums)[:, :, 0].min(axis=0) < 0).tolist() == [
        index != rare_index for index in range(contingency_table.shape[1])
    ]
    assert (len(leaf_sums), run.metrics["standing_out"]) == (8, {})
    assert sum("'rare'" in note for note in run.metrics["notes"]) == 2  # The first lists all.


def test_exact_replies_describe_under_five_rows(monkeypatch):
    messages = record_replies(monkeypatch)
    train_table_run(create_sites_with_small_groups(2), rounds=1, adapt=True)
    groups, differences = find_disclosures(messages)
    assert groups >= {"adopt_labels", "count_rows", "count_numbers", "test", "measure_gain"}
    assert differences >= {"count_numbers", "count_scores", "validate", "adapt"}


def test_omitting_only_a_small_class_discloses_it_by_subtraction(monkeypatch):
    use_network_protections(monkeypatch)
    monkeypatch.setattr("vedette.federation.small_classes._add_padding", lambda *_: None)
    messages = record_replies(monkeypatch)
    train_table_run(create_sites_with_small_groups(2), rounds=1)
    assert ("count_rows", "sum_moments") in find_disclosures(messages)[1]


@given(st.lists(st.sampled_from([0, 1, 3, 4, 5, 7, 30]), min_size=12, max_size=12))
def test_withheld_rows_are_a_multiple_of_five_and_leave_no_small_class(cells):
    splits, classes = np.divmod(np.repeat(np.arange(12), cells), 4)
    is_withheld, reported_counts, _ = select_withheld_rows(classes, splits, class_count=4)
    remaining = np.bincount((4 * splits + classes)[~is_withheld], minlength=12).reshape(3, 4)
    assert not np.isin(remaining, range(1, 5)).any()
    sizes = np.reshape(cells, (3, 4)).sum(axis=1)
    np.testing.assert_array_equal((remaining + reported_counts).sum(axis=1), sizes)
    assert np.count_nonzero(reported_counts.any(axis=0)) <= 1
    assert not (reported_counts.sum(axis=1) % 5)[remaining.any(axis=1)].any()
    assert is_withheld.any() == np.isin(cells, range(1, 5)).any()


def test_two_sites_train_a_network_on_only_small_classes(monkeypatch):
    use_network_protections(monkeypatch)
    rng, classes = np.random.default_rng(0), np.repeat(np.arange(15), 4)
    tables = {
        name: pl.DataFrame(np.eye(15)[classes] + rng.normal(0, 0.3, (60, 15))).with_columns(
            kind=np.char.add("class ", classes.astype(str))
        )
        for name in ("east", "west")
    }
    assert train_table_run(tables).model.evaluate(tables["east"])["accuracy"] > 40


def test_two_sites_send_logistic_hessians_only_on_request(monkeypatch):
    use_network_protections(monkeypatch)
    messages = record_replies(monkeypatch)
    with raises_error(ErrorCode.CONFLICTING_OPTIONS, "secure_sum"):
        train_table_run(sites=2, **QUICK_MODEL)
    assert not any("grams" in reply.arrays for *_, reply in messages)


def test_unmasked_logistic_run_of_an_earlier_release_resumes(monkeypatch, tmp_path):
    use_network_protections(monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(NewtonTraining, "_must_mask", False)
        patch.setattr(NewtonTraining, "should_stop", Mock(side_effect=[False, KeyboardInterrupt]))
        with pytest.raises(KeyboardInterrupt):
            train_table_run(create_flow_table(300), tmp_path, sites=2, model="logistic")
    run = train_table_run(create_flow_table(300), tmp_path, sites=2, model="logistic", resume=True)
    assert run.metrics["rounds"][2]["secure_sum"] is False


def test_two_sites_report_the_accuracy_range_of_an_equally_good_model(
    monkeypatch, tmp_path, capsys
):
    exact_run = train_table_run(sites=2, rounds=2)
    matrices = []
    use_network_protections(
        monkeypatch, lambda _query, _name, reply: matrices.append(reply.arrays.get("confusion"))
    )
    run = train_table_run(output=tmp_path, sites=2, rounds=2)
    matrix = sum(matrix for matrix in matrices if matrix is not None)
    held_out = run.metrics["held_out"]
    low, high = held_out["accuracy_range"]
    assert low <= 100 * matrix.trace() / matrix.sum() <= high
    assert held_out["accuracy"] == pytest.approx((low + high) / 2)
    assert high - low <= 100 * 2 * 4 / matrix.sum() + 1e-9
    assert "detection_rate" not in held_out  # It rests on under 5 errors.
    print_run_summary(run.metrics, tmp_path)
    assert f"{low:.2f} to {high:.2f}" in capsys.readouterr().out
    report = (tmp_path / "report.html").read_text()
    assert f"<td>{format_percent(low)} to {format_percent(high)}</td>" in report
    for key in ("left_out", "deciding_columns"):
        assert run.metrics[key].keys() == exact_run.metrics[key].keys()
    test_table = create_flow_table(seed=9)
    assert run.model.evaluate(test_table)["auc"] > exact_run.model.evaluate(test_table)["auc"] - 3


def test_rates_without_small_cells_are_exact():
    matrix = np.array([[90, 10, 0], [5, 15, 5], [0, 0, 25]])
    counts = count_correct_rows(matrix, has_normal_class=True, by_class=True)
    labels = SimpleNamespace(classes=("normal", "guessing", "scan"), has_normal_class=True)
    metrics = pool_site_accuracies({"east": counts, "west": counts}, labels)
    assert (metrics["detection_rate"], metrics["false_alarm_rate"]) == (90, 10)
    assert [entry["recall"] for entry in metrics["classes"].values()] == [90, 60, 100]


@pytest.mark.parametrize("error_count", range(5))
def test_small_site_is_not_ranked_by_its_coarsened_accuracy(error_count):
    matrices = {"small": [[20 - error_count, error_count], [0, 0]], "large": [[90, 10], [0, 0]]}
    counts = {
        name: count_correct_rows(np.array(matrix), has_normal_class=True, by_class=False)
        for name, matrix in matrices.items()
    }
    assert counts["small"].tolist() == [[20, 18], [0, 0], [0, 0], [0, 0]]
    labels = SimpleNamespace(has_normal_class=True)
    sites = add_site_accuracies({"rows": 120, "accuracy": 95}, counts, labels)["sites"]
    assert (sites["small"]["accuracy"], sites["small"]["accuracy_range"]) == (95, [80, 100])
    assert (sites["large"]["accuracy"], sites["large"]["accuracy_range"]) == (90, [86, 90])


@given(st.lists(st.sampled_from([0, 0, 1, 3, 5, 9]), min_size=9, max_size=9), st.booleans())
def test_accuracy_counts_and_their_differences_have_no_small_group(cells, has_normal_class):
    matrix = np.reshape(cells, (3, 3))
    counts = count_correct_rows(matrix, has_normal_class, by_class=True)
    row_count, attack_count, *class_counts = counts[:, 0]
    differences = [row_count - sum(class_counts), row_count - attack_count]
    differences.append(attack_count and attack_count - sum(class_counts[1:]))
    assert not np.isin([*counts[:, 0], *differences], range(1, 5)).any()
    withheld_counts = [matrix.sum(), matrix.trace()] - counts[2:].sum(axis=0)
    groups = [*counts[1:], withheld_counts * counts[2:].any()]
    if attack_count and attack_count == sum(class_counts[1:]):
        assert counts[1, 1] - counts[3:, 1].sum() not in range(1, 5)
    assert not np.isin([[correct, rows - correct] for rows, correct in groups], range(1, 5)).any()


@given(st.lists(st.tuples(st.integers(0, 300), st.sampled_from([1, 1, 2, 30])), min_size=5))
@example([(10, 70), (200, 1), (250, 1)])
def test_restored_scores_bound_the_false_alarms_at_every_threshold(cells):
    scores = np.zeros((2, SCORE_BIN_COUNT), np.int64)
    for bin_index, count in cells:
        scores[0, bin_index] += count
    merged = suppression.merge_small_bins(scores)
    restored = suppression.restore_scores(merged)
    expected, actual = (np.cumsum(counts[0, ::-1]) for counts in (scores, restored))
    errors = np.abs(actual - expected)[actual < merged.sum()]
    assert errors.max(initial=0) <= suppression.MAX_DISPLACED_ROW_COUNT


def test_merged_scores_do_not_depend_on_the_highest_normal_score():
    def suppress_scores(highest_bin):
        scores = np.zeros((2, SCORE_BIN_COUNT), np.int64)
        scores[0, [*range(10, 50), highest_bin]], scores[1, 900] = 1, 20
        return COUNT_SCORES.summary.suppress({"scores": scores})

    np.testing.assert_equal(suppress_scores(50), suppress_scores(3000))


@pytest.mark.parametrize(
    ("attack_counts", "expected"), [((5, 20), 1999), ((5, 45), 2099), ((10, 500), 1999)]
)
def test_extrapolated_normal_scores_pass_only_a_few_attacks(attack_counts, expected):
    scores = np.zeros((2, SCORE_BIN_COUNT), np.int64)
    scores[0, 100:2100:100], scores[1, [2000, 2100]] = 1, attack_counts
    merged = suppression.merge_small_bins(scores)
    assert find_last_bins(suppression.extrapolate_upper_tails(merged)[0]) > 2100
    assert find_last_bins(suppression.restore_scores(merged)[0]) == expected


def test_withheld_summaries_are_not_listed_as_sent():
    entry = {"request": "test", "bytes": 100, "facts": {}, "arrays": {"confusion": "int64[2, 2]"}}
    (disclosure,) = list_disclosures([entry], {"test": TEST}, load_settings())
    assert (disclosure.form, disclosure.request_name) == (DisclosureForm.PROTOCOL, "")


def test_false_alarm_interval_allows_for_displaced_rows():
    def get_interval(count, max_count_error=0):
        return estimate_false_alarm_rate(145, count, 4, max_count_error)["false_alarm_interval"]

    assert get_interval(6, max_count_error=4) == [get_interval(2)[0], get_interval(10)[1]]


@given(st.lists(st.integers(0, 7), min_size=12, max_size=12))
def test_merged_groups_are_rounded_and_keep_half_of_the_rows(cells):
    """The coordinator lets a site's later replies count twice as many."""
    merged = suppression.merge_small_groups(np.reshape(cells, (4, 3)))
    assert sum(cells) < 5 or 2 * merged.sum() >= sum(cells)
    assert not (merged % 5).any()


@given(st.lists(st.integers(10, 50), max_size=40))
def test_figures_do_not_show_the_four_highest_or_lowest_rows(bins):
    def compute_figures(outer_bins):
        counts = np.bincount([*bins, *outer_bins], minlength=60)[None]
        return SIGNAL_CHECK.compute_figures({"cells": counts})

    np.testing.assert_equal(compute_figures([1, 2, 3, 4, *[55] * 4]), compute_figures([9, 59] * 4))


@settings(max_examples=50)
@given(st.lists(st.integers(0, 7), min_size=1, max_size=30))
def test_merged_bins_keep_every_row_near_its_rank(counts):
    merged = suppression.merge_small_bins(np.array(counts))
    assert merged.sum() == sum(counts) // 5 * 5
    assert not (merged % 5).any()
    assert np.abs(np.cumsum(merged - counts)).max() <= 6


def test_suppressed_tables_of_noise_columns_do_not_predict_the_label():
    rng, predictor_count = np.random.default_rng(0), 0
    for _ in range(100):
        tables = rng.multinomial(40, np.full(64, 1 / 64), size=2).reshape(2, 32, 2)
        merged_tables = map(suppression.merge_small_cells, tables)
        predictor_count += is_label_predictor(
            sum(map(suppression.spread_merged_cells, merged_tables))
        )
    assert predictor_count == 0


def test_extrapolated_tail_has_the_exceedance_rate_of_the_highest_score():
    scores = np.random.default_rng(0).exponential(100, (200, 40)).astype(int)
    histograms = np.array([np.bincount(row, minlength=4096) for row in scores])
    restored = suppression.extrapolate_upper_tails(suppression.merge_small_bins(histograms))
    assert (restored.sum(), restored.min()) == (scores.size, 0)
    assert np.exp(-find_last_bins(restored) / 100).mean() == pytest.approx(1 / 41, rel=0.3)


@pytest.mark.parametrize("include_products", [False, True])
def test_input_that_differs_in_few_rows_is_sent_as_constant(include_products):
    inputs = np.random.default_rng(0).integers(0, 128, (60, 4)).astype(np.int8)
    inputs[:, 1], inputs[:, 2] = 0, 127
    expected = sum_moments(inputs, include_products)
    inputs[7, 1], inputs[:4, 2] = 90, 0
    actual = suppression.clamp_rare_inputs(sum_moments(inputs, include_products))
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("rule", ["bounded", "mean"])
def test_site_cancels_the_other_sites_histograms_only_without_bounds(monkeypatch, rule):
    use_network_protections(monkeypatch)
    simulation = create_simulation(sites=5, aggregate=rule, **QUICK_MODEL)
    honest_total = pool_histograms(simulation)

    def move_all_rows_to_last_bin(summary):
        cells = summary["cells"] - honest_total
        cells[:, -1] += honest_total.sum(axis=1)
        return summary | {"cells": cells}

    tamper_with_masked_summary(monkeypatch, move_all_rows_to_last_bin)
    total = pool_histograms(simulation)
    assert 0.95 * honest_total.sum() < total.sum() <= honest_total.sum()
    assert total[:, -1].sum() == (rule == "mean") * total.sum()


def test_site_cannot_cancel_the_other_sites_variance(monkeypatch):
    use_network_protections(monkeypatch)
    federation = create_simulation(sites=5).federation
    honest = aggregate_moments(federation)
    removed_squares = honest["products"] - np.ceil(honest["sums"] ** 2 / honest["rows"]).astype(int)
    tamper_with_masked_summary(
        monkeypatch, lambda summary: summary | {"products": summary["products"] - removed_squares}
    )
    assert aggregate_moments(federation)["products"].sum() > 0.99 * honest["products"].sum()
    assert removed_squares.sum() > 0.1 * honest["products"].sum()


def raise_scores(summary):
    """Move the normal rows' scores and signals to the top."""
    if summary.keys() not in ({"scores"}, {"cells"}):
        return summary
    ((key, counts),) = summary.items()
    raised = np.zeros_like(counts)
    raised[:, -2] = counts.sum(axis=1)
    return {key: raised}


@pytest.mark.parametrize("has_honest_figures", [False, True])
def test_site_cannot_raise_threshold(monkeypatch, has_honest_figures):
    def rewrite_reply(query, site_name, reply):
        if site_name == MALICIOUS_SITE and not has_honest_figures:
            return Section(reply.metadata, raise_scores(reply.arrays))
        return None

    use_network_protections(monkeypatch, rewrite_reply)
    if has_honest_figures:
        tamper_with_masked_summary(monkeypatch, raise_scores)
    data = create_flow_table(9000)
    run = train_table_run(data, sites=5, **QUICK_MODEL)
    assert run.metrics["held_out"]["detection_rate"] > 80
    assert list(run.metrics["standing_out"]) == [MALICIOUS_SITE] * (not has_honest_figures)
    unbounded_run = train_table_run(data, sites=5, aggregate="mean", **QUICK_MODEL)
    assert unbounded_run.metrics["held_out"]["detection_rate"] < 5


def test_sum_is_rejected_if_the_highest_rows_of_many_small_sites_are_raised():
    honest = np.zeros((2, 4096), np.int64)
    honest[0, 100:140], honest[1, 1000:1040] = 1, 1
    figures = SCORE_CHECK.compute_figures({"scores": honest})
    by_site = {f"site-{index}": figures for index in range(20)}
    reported_counts, total = ReportedCounts(load_settings()), 20 * honest
    assert SCORE_CHECK.verify_sum({"scores": total}, by_site, reported_counts)
    total[0, [139, -1]] = 0, 20
    assert SCORE_CHECK.verify_sum({"scores": total}, by_site, reported_counts) is None


@pytest.mark.parametrize(
    "transform",
    [
        lambda values: values * np.nan,
        lambda values: values[..., None],
        lambda values: np.full_like(values, 2**62),
        lambda values: -1 - values,
    ],
    ids=["not finite", "wrong shape", "too large", "negative"],
)
def test_site_that_sends_invalid_summaries_is_dropped(monkeypatch, transform):
    def corrupt_reply(host, query, site_name, reply):
        is_summary = query.summary and not query.requires_secure_sum
        if site_name != MALICIOUS_SITE or not (is_summary or query.name == "sum_summary"):
            return None
        return Section(reply.metadata, suppression.map_arrays(transform)(reply.arrays))

    use_network_protections(monkeypatch)
    intercept_replies(monkeypatch, corrupt_reply)
    run = train_table_run(sites=3, rounds=1)
    assert list(run.metrics["standing_out"]) == [MALICIOUS_SITE]


@pytest.mark.parametrize("step", ["offer_keys", "share_secrets", "sum_summary", "unmask"])
@pytest.mark.parametrize("site_count", [3, 4])
def test_dropout_is_survived_and_never_isolated(monkeypatch, step, site_count):
    simulation, transport = create_changing_simulation(
        monkeypatch, "disconnect", sites=site_count, options=QUICK_MODEL["options"]
    )
    requests = []
    transport.is_due = lambda query, sections: (
        requests.append((query.name, sections.get("sample"))) or query.name == step
    )
    (row_count,) = simulation.federation.aggregate(AUDIT)["rows"]
    expected = 1200
    if step != "unmask":
        key = [sample for name, sample in requests if name == AUDIT.name][-1].metadata["key"]
        sites = [site for name, site in simulation.host.sites.items() if name != CHANGING_SITE]
        expected = sum((site.sample_rows(key, 1).row_classes != UNLABELED).sum() for site in sites)
    assert row_count == expected
    assert sum(name == "unmask" for name, _ in requests) == (step == "unmask" or site_count > 3)


def test_many_sites_are_summed_in_groups(monkeypatch):
    table = create_flow_table().select(pl.selectors.numeric(), "kind")  # No row is traceable.
    expected = pool_histograms(create_simulation(table, sites=7, **QUICK_MODEL))
    use_network_protections(monkeypatch)
    monkeypatch.setattr(primitives, "MAX_GROUP_SIZE", 4)
    np.testing.assert_array_equal(
        pool_histograms(create_simulation(table, sites=7, **QUICK_MODEL)), expected
    )


def test_site_does_not_omit_a_filled_block_or_overflow_a_lane():
    def pack_cells(is_filled, lane_count):
        retained = RetainedSummary(SimpleNamespace(name="site"))
        retained.store_summary({"counts": np.repeat([300, 0], sparse_sum.BLOCK_SIZE)})
        return retained.pack_cells(sparse_sum.create_packing(lane_count, np.array(is_filled)))

    assert pack_cells([True, False], 4).arrays["counts"].nbytes == 2 * sparse_sum.BLOCK_SIZE
    assert pack_cells([False, True], 4) is None
    assert pack_cells([True, False], 7) is None


def test_mostly_empty_counts_cross_the_network_as_their_filled_cells():
    counts = np.zeros((200, 3000), np.int64)
    counts[[0, 199], [5, 2999]] = 7, -(2**40)
    reply = Section({"key": 1}, {"counts": counts, "sums": np.zeros(3), "empty": counts[1]})
    body = protocol.serialize_reply(reply)
    assert len(body) < 1000
    ((name, parsed),) = protocol.parse_body(body).items()
    assert name == "reply"
    np.testing.assert_equal(vars(parsed), vars(reply))


@pytest.mark.parametrize(("shape", "cell_index"), [([10**6, 10**6], 0), ([4], 4), ([-1], 0)])
def test_invalid_sparse_array_is_rejected(shape, cell_index):
    index = Section({"counts": shape}, {"counts": np.uint32([cell_index])})
    reply = Section({}, {"counts": np.ones(1, np.int64)})
    with pytest.raises(BadMessageError):
        protocol.parse_body(protocol.serialize_body({"reply": reply, "sparse index": index}))
