"""What secure sums show of the rows that a name, or another run, ties to a site. All synthetic."""

from collections import Counter

import numpy as np
import polars as pl
import pytest
from interception import record_exchanges, use_network_protections
from site_changes import CHANGING_SITE, change_sites

import vedette
from vedette.features.microaggregation import merge_rows, merge_values
from vedette.features.schema import Records
from vedette.federation.protections.sampling.exact_runs import EXACT_RUNS_FILE, register_exact_run
from vedette.federation.site import Site
from vedette.models.boosted_trees.forest import Forest
from vedette.models.boosted_trees.gradients import FIXED_POINT_SCALE

SMALL_COUNTS = range(1, 5)
MODEL_OPTIONS = {
    "boosted-trees": {"exact_search": True, "column_fraction": 1, "trees_per_round": 1, "depth": 2},
    "logistic": {"regularization": 30},
}


def create_table(seed, row_count=200, kind=None, office=None):
    """Every table has each `kind`, `office` and `room`, unless one is given."""
    rng = np.random.default_rng(seed)
    return pl.DataFrame(rng.normal(size=(row_count, 2))).with_columns(
        office=np.array([office] * row_count) if office else rng.choice(["a", "b"], row_count),
        room=rng.choice(list("pqrstuvw"), row_count),
        kind=np.array([kind] * row_count) if kind else rng.choice(["normal", "scan"], row_count),
    )


def create_sites(site_count=3, holders=("site-0",), **names):
    """Give each of `holders` 25 more rows, which have `names`."""
    tables = {f"site-{seed}": create_table(seed) for seed in range(site_count)}
    for seed, name in enumerate(holders, site_count):
        tables[name] = pl.concat([tables[name], create_table(seed, 25, **names)])
    return tables


def record_sums(monkeypatch, tables, model):
    """Return the model, and by query name the first request and the sum of its replies."""
    exchanges = record_exchanges(monkeypatch)
    options = {"rounds": 1, "adapt": False, "options": {model: MODEL_OPTIONS.get(model, {})}}
    run = vedette.train(tables, label="kind", model=model, **options)
    sums = {}
    for query, request, _, reply in exchanges:
        if query.name != "sum_moments" or request["wanted"].metadata["pairs"]:
            sums.setdefault(query.name, (request, reply.arrays))
    return run.model, sums


def decode_root_counts(request, total):
    """Return the first tree's row counts [cells, classes]. Each row has the prior probabilities."""
    (logits,) = Forest.from_arrays(request["forest"].arrays).compute_leaf_logits()
    priors = np.exp(logits) / np.exp(logits).sum()
    gradients, hessians = np.moveaxis(total["sums"][0] / FIXED_POINT_SCALE, -1, 0)
    return (hessians / (1 - priors) - gradients).round()


@pytest.fixture(params=[True, False], ids=["grouped", "control"])
def is_grouped(request, monkeypatch):
    """The control shows that a test finds the single rows of exact sums."""
    if not request.param:
        monkeypatch.setattr(Site, "find_traceable_rows", lambda site: site.row_classes < -1)
    return request.param


def test_class_of_one_site_has_no_small_cell(is_grouped, monkeypatch):
    use_network_protections(monkeypatch)
    model, sums = record_sums(monkeypatch, create_sites(kind="worm"), "boosted-trees")
    worm, scan = map(model.classes.index, ("worm", "scan"))
    tables = np.concatenate(list(sums["cross_tabulate"][1].values()))
    for counts in (tables, decode_root_counts(*sums["sum_histograms_securely"])):
        assert counts[:, worm].any()
        assert np.isin(counts[:, worm], SMALL_COUNTS).any() != is_grouped
    # The other classes stay exact.
    assert np.isin(decode_root_counts(*sums["sum_histograms_securely"])[:, scan], 1).any()


@pytest.mark.parametrize("names", [{"kind": "worm"}, {"office": "c"}], ids=str)
def test_logistic_sums_have_no_small_cell_of_one_site(names, is_grouped, monkeypatch):
    use_network_protections(monkeypatch)
    model, sums = record_sums(monkeypatch, create_sites(**names), "logistic")
    _, total = sums["sum_logistic_derivatives_securely"]
    # The first weights are 0, so every class has the same probability.
    class_count, triangle = len(model.classes), np.triu_indices(len(total["gradient"]))
    gram = np.zeros((len(total["gradient"]),) * 2)
    gram[triangle] = gram.T[triangle] = total["grams"][0] * class_count**2
    if "kind" in names:
        counts = gram[-1] / class_count - total["gradient"][:, model.classes.index("worm")]
    else:
        counts = gram[3 + model.model_file.schema.vocabularies["office"].index("c")]
    category_counts = counts[2:].round()
    assert category_counts.any()
    assert np.isin(category_counts, SMALL_COUNTS).any() != is_grouped


@pytest.mark.parametrize(
    ("change", "site_count", "holders"),
    [
        ("disconnect", 4, ("site-0", CHANGING_SITE)),
        ("remove", 4, ("site-0", CHANGING_SITE)),
        ("join", 3, ("site-0",)),
    ],
)
def test_class_of_one_site_has_no_small_cell_after_the_sites_change(
    change, site_count, holders, is_grouped, monkeypatch
):
    change_sites(monkeypatch, change, lambda query, _: query.name == "measure_forest")
    tables = create_sites(site_count, holders, kind="worm")
    model, sums = record_sums(monkeypatch, tables, "boosted-trees")
    counts = decode_root_counts(*sums["sum_histograms_securely"])[:, model.classes.index("worm")]
    assert counts.any()
    assert np.isin(counts, SMALL_COUNTS).any() != is_grouped


def test_run_is_exact_unless_it_differs_from_an_exact_one_at_few_sites(tmp_path):
    runs = [
        ({"a": 70, "b": 80, "c": 90}, True),
        ({"a": 70, "b": 80, "c": 90, "d": 60}, False),
        ({"a": 71, "b": 80, "c": 90}, False),
        ({"a": 71, "b": 81, "c": 90}, False),
        ({"c": 90, "b": 80, "a": 70}, True),
        ({"a": 170, "b": 180, "c": 190, "d": 160}, True),
        ({"a": 170, "b": 180, "c": 190}, False),
        ({"a": 70, "b": 80, "d": 60}, False),
        (dict.fromkeys("abc", 0), False),  # It lacks only a site of the larger run.
        (dict.fromkeys("efg", 0), True),
        ({"e": 50, "f": 50, "g": 50}, True),
        (dict.fromkeys("efgh", 0), False),
    ]
    assert [(counts, not register_exact_run(tmp_path, counts)) for counts, _ in runs] == runs


@pytest.mark.parametrize("content", [b"\xff", b"", b'[{"a": []}]', None], ids=str)
def test_no_run_is_exact_if_earlier_runs_cannot_be_read_or_stored(content, tmp_path):
    path = tmp_path / (EXACT_RUNS_FILE if content is not None else "state")
    path.write_bytes(content or b"")
    assert EXACT_RUNS_FILE in register_exact_run(path if content is None else tmp_path, {"a": 70})
    assert path.read_bytes() == (content or b"")


def create_records(row_count, rng):
    numbers = rng.standard_cauchy((row_count, 3)).astype(np.float32)
    numbers[rng.random(numbers.shape) < 0.1] = np.nan
    numbers[rng.random(numbers.shape) < 0.1] = -np.inf
    return Records(numbers, rng.integers(4, size=(row_count, 2), dtype=np.int32))


@pytest.mark.parametrize("row_count", [1, 4, 5, 9, 10, 14, 333, 20_000])
def test_merged_records_occur_five_times(row_count):
    records = create_records(row_count, np.random.default_rng(row_count))
    columns, rows = np.hstack(merge_values(records)).T, np.hstack(merge_rows(records))
    assert columns.T.shape == rows.shape == (row_count, 5)
    for items in (*columns, rows):
        assert min(Counter(item.tobytes() for item in items).values()) >= min(row_count, 5)


@pytest.mark.parametrize("merge", [merge_values, merge_rows])
def test_merging_retains_clusters_and_removes_an_outlier(merge):
    rng = np.random.default_rng(0)
    expected = rng.permutation(np.repeat([[0, 0], [3, 0], [3, 50], [900, 50]], 10, axis=0))
    numbers = expected.astype(np.float32)
    numbers[expected[:, 0].argmax(), 0] = 1000
    merged = merge(Records(numbers, np.zeros((len(numbers), 0), np.int32)))
    np.testing.assert_array_equal(merged.numeric_features, expected)
