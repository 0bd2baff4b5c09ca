"""What the coordinator can decode from the trees' unmasked sums, on synthetic tables."""

from collections import defaultdict
from itertools import combinations

import numpy as np
import polars as pl
import pytest
from interception import record_exchanges, record_replies, use_network_protections

import vedette
from vedette.models.boosted_trees import gradients
from vedette.models.boosted_trees.forest import MAX_BIN_COUNT, Forest, Splits
from vedette.models.boosted_trees.gradients import FIXED_POINT_SCALE
from vedette.models.boosted_trees.suppression import DisclosedRows, resample_errors

CLASSES = np.array(["normal", "probe", "scan"])
COLUMN_COUNT = 6


def create_table(row_count, seed, noise):
    """Only the first column depends on the class. The others make a row identifiable."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, row_count, p=[0.6, 0.1, 0.3])
    values = rng.normal(size=(row_count, COLUMN_COUNT))
    values[:, 0] = labels + noise * values[:, 0]
    return pl.DataFrame(values).with_columns(kind=CLASSES[labels])


def record_tree_sums(monkeypatch, tables, rounds, **tree_options):
    """Return the model, and by query name the requests and replies of the site `east`."""
    use_network_protections(monkeypatch)
    exchanges, messages = record_exchanges(monkeypatch), defaultdict(list)
    # Unrounded sums over the same cells in every reply are the easiest to decode.
    options = {"boosted-trees": {"exact_search": True, "column_fraction": 1} | tree_options}
    run = vedette.train(
        tables, label="kind", model="boosted-trees", rounds=rounds, adapt=False, options=options
    )
    for query, sections, name, reply in exchanges:
        if name == "east":
            messages[query.name].append((sections, reply.arrays))
    return run.model, messages


def decode_class_counts(request, reply):
    """Return the first tree's row counts [..., classes]. Every row has the prior probabilities."""
    (logits,) = Forest.from_arrays(request["forest"].arrays).compute_leaf_logits()
    priors = np.exp(logits) / np.exp(logits).sum()
    gradient_sums, hessian_sums = np.moveaxis(reply["sums"] / FIXED_POINT_SCALE, -1, 0)
    counts = hessian_sums / (1 - priors) - gradient_sums
    np.testing.assert_allclose(counts, counts.round(), atol=0.05)
    return counts.round()


def test_no_node_or_bin_has_a_few_rows_of_a_class(monkeypatch):
    tables = {
        name: create_table(500, seed, noise=0.5).with_columns(
            column_1=pl.col("column_1").round().replace_strict(range(-9, 9), list("abcdefghi" * 2)),
            column_2=pl.when(pl.col("column_2") < 1.5).then("column_2"),
        )
        for seed, name in enumerate(["east", "west"])
    }
    replies = record_replies(monkeypatch)
    _, messages = record_tree_sums(monkeypatch, tables, rounds=1, trees_per_round=1)
    histograms = np.concatenate([decode_class_counts(*m) for m in messages["sum_histograms"]])
    leaves = decode_class_counts(*messages["sum_leaves"][0])
    (leaf_reply,) = (r for n, q, r in replies if (n, q.name) == ("east", "count_leaf_rows"))
    row_counts, normal_counts = leaf_reply.arrays["counts"]
    assert min(len(histograms), len(leaves)) > 3
    assert leaves.sum() > 300
    decoded = {
        "bins": histograms,
        "leaves": leaves,
        "differences of bins": [first - second for first, second in combinations(histograms, 2)],
        "differences of nodes": histograms.sum(axis=1)[:, None] / COLUMN_COUNT - leaves,
        "leaf counts": [normal_counts, row_counts - normal_counts],
        "differences of leaf counts": normal_counts[1:] - leaves[:, 0],
    }
    disclosures = [
        key for key, counts in decoded.items() if np.isin(np.abs(counts), range(1, 5)).any()
    ]
    assert disclosures == []


@pytest.mark.parametrize("is_resampled", [True, False])
def test_late_histograms_do_not_single_out_a_mislabeled_row(is_resampled, monkeypatch):
    if not is_resampled:
        monkeypatch.setattr(gradients, "resample_errors", lambda errors, *_: errors)
    east, west = (create_table(600, seed, noise=0.02) for seed in range(2))
    mislabeled = east.filter(kind="normal")[:1].with_columns(kind=pl.lit("scan"))
    tables = {"east": pl.concat([mislabeled, east]), "west": west}
    model, messages = record_tree_sums(monkeypatch, tables, 12, depth=2, learning_rate=0.5, bins=32)
    roots = [m for m in messages["sum_histograms"] if not len(m[0]["tree"].arrays["split_columns"])]
    request, _ = roots[-1]
    forest = Forest.from_arrays(request["forest"].arrays)
    rows = tables["east"].filter(kind="scan")[model.columns]
    row_bins = forest.assign_bins(model.model_file.schema.convert_frame(rows))
    column_starts = np.cumsum(forest.edge_counts + 2)[:-1]
    # In each column, guess the bin with the most negative gradient for the mislabeled class.
    late_gradients = np.array([reply["sums"][0, :, 2, 0] for _, reply in roots[-12:]])
    for histograms in (late_gradients, late_gradients.sum(axis=0, keepdims=True)):
        guesses = np.array([c.argmin(axis=1) for c in np.split(histograms, column_starts, axis=1)])
        match_rates = (guesses[1:, :, None] == row_bins[1:, None]).mean(axis=(0, 1))
        assert (match_rates[0] <= np.sort(match_rates[1:])[-4]) == is_resampled


def test_resampled_errors_are_unbiased_below_their_limit():
    labels = np.repeat([0, 1, 2], [7, 6, 4])
    errors = np.array([0.9, 0.01, 0.02, 0, 0.03, 0.04, 0.001, *[0.6, 0.1] * 3, 0.9, 0.1, 0, 0])
    expected = np.array([0.03, 0.01, 0.02, 0, 0.03, 0.03, 0.001, *[0.3, 0.1] * 3, 0, 0, 0, 0])
    rng = np.random.default_rng(0)
    samples = np.array([resample_errors(errors, labels, rng) for _ in range(1000)])
    np.testing.assert_allclose(samples.mean(axis=0), expected, atol=3e-4)
    assert set(samples[:, 6]) == {0, 0.01}


@pytest.mark.parametrize("row_count", [5, 9, 300])
def test_no_resampled_row_has_half_of_the_error_of_five(row_count):
    rng = np.random.default_rng(0)
    for exponent in range(1, 30):
        errors = resample_errors(rng.random(row_count) ** exponent, np.zeros(row_count, int), rng)
        ranked = np.sort(errors[errors > 0])
        assert len(ranked) >= 5
        assert ranked[-1] < ranked[:4].sum()


@pytest.mark.parametrize("row_count", [0, 4, 9, 200])
def test_sampled_rows_of_a_class_fill_each_cell_in_multiples_of_five(row_count):
    rng = np.random.default_rng(0)
    for _ in range(30):
        bins = rng.choice(np.array([0, 1, 2, 5, 9, 255], np.uint8), (3, 2 * row_count))
        labels, errors = rng.integers(3, size=(2, row_count))
        disclosed = DisclosedRows.select_from(2 * np.arange(row_count), labels, errors)
        assert len(disclosed.indices) == (np.bincount(labels) // 5 * 5).sum()
        rules = [(rng.integers(3), rng.integers(n + 1), 0, rng.integers(10)) for n in range(8)]
        leaves = disclosed.assign_leaves(bins, Splits.from_rows(rules))
        for values in disclosed.merge_bins(bins, np.arange(3), leaves, np.arange(9)):
            indices = leaves, disclosed.labels, values[disclosed.indices]
            assert not (np.bincount(np.ravel_multi_index(indices, (9, 3, MAX_BIN_COUNT))) % 5).any()


@pytest.mark.parametrize(
    ("errors", "expected"), [([1] * 10, [0] * 10), ([1] * 9 + [99], [1] * 4 + [0] * 5 + [1])]
)
def test_rounding_a_split_moves_the_least_error(errors, expected):
    disclosed = DisclosedRows.select_from(np.arange(10), np.zeros(10, np.int64), np.array(errors))
    bins = np.array([[0] * 9 + [1]], np.uint8)
    assert disclosed.assign_leaves(bins, Splits.from_rows([(0, 0, 0, 0)])).tolist() == expected
