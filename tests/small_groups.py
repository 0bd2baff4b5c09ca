"""Finds the replies that the coordinator can read and that describe fewer than 5 rows."""

from collections import defaultdict
from itertools import combinations

import numpy as np

from vedette.federation.splits import Split
from vedette.models.boosted_trees.gradients import FIXED_POINT_SCALE


def _select_nothing(values):
    return []


def _select_first(values):
    return values[..., 0]


# For an array that does not itself count rows, the counts of the rows that its values are of.
# Any other array must hold row counts, so a new reply fails until it complies or is listed.
_ROW_COUNT_SELECTORS = {
    "measures": _select_first,
    "rows_and_loss": _select_first,
    "precisions": _select_first,
    ("measure_accuracy", "counts"): _select_first,
    ("measure_forest", "training"): lambda values: values[0] // FIXED_POINT_SCALE,
    ("measure_forest", "validation"): lambda values: values[0] // FIXED_POINT_SCALE,
    # The size of a split says nothing of its rows. A small one is always in the largest class.
    "size of rows": _select_nothing,
    ("count_rows", "rows"): lambda values: values[np.count_nonzero(values, axis=1) > 1],
    # Sums over all training rows, over a sample of at least 5, or over cells that are counted.
    **dict.fromkeys(("gradient", "log_loss", "grams", "sums", "products"), _select_nothing),
    **dict.fromkeys(("squares", "losses", "contributions", "seconds"), _select_nothing),
    # Quantiles and bounds, which have their own tests.
    **dict.fromkeys(("last_bins", "limit_quantiles"), _select_nothing),
}


# The suppressed summaries that a run reports as they are. The others' counts must be rounded.
_UNROUNDED_NAMES = {"unlabelled", "count_rows", "sum_moments", "audit", "adopt_baseline"}
_UNROUNDED_NAMES |= {"count_examples", "balance_sample"}


def _iter_error_counts(query, reply):
    """Yield the row count and the error count of each accuracy over a whole split."""
    arrays, metadata = reply.arrays, reply.metadata
    pairs = []
    if "measures" in arrays:
        pairs = [arrays["measures"][[0, 2]]]
    elif query.name == "measure_forest":
        pairs = [values[:2] // FIXED_POINT_SCALE for values in arrays.values()]
    elif query.name == "measure_accuracy":
        pairs = arrays["counts"][:1]
    elif "precisions" in arrays:
        pairs = [arrays["precisions"][[0, index]] for index in (1, 2, 3)]
    elif metadata.get("own_correct") is not None:
        keys = "shared_correct", "own_correct"
        pairs = [(metadata["validation_rows"], metadata[key]) for key in keys]
    return ((row_count, row_count - correct_count) for row_count, correct_count in pairs)


def _iter_totals(query, reply):
    """Yield a split, a class index and their row count in `reply`. None stands for all."""
    arrays = reply.arrays
    by_class = {}
    if "size of rows" in arrays:
        yield None, None, arrays["size of rows"].sum()
        if query.name == "count_rows":
            yield from ((split, None, arrays["size of rows"][split]) for split in Split)
    elif query.name == "count_rows":
        by_class = dict(enumerate(arrays["rows"]))
        yield from ((Split.TRAIN, *item) for item in enumerate(arrays["examples"]))
    elif query.name == "sum_moments" and "layout" not in reply.metadata:
        yield Split.TRAIN, 0 if arrays["products"].ndim == 2 else None, arrays["rows"][0]
    elif query.name == "sum_class_errors":
        by_class = {Split.TRAIN: arrays["sums"][:, 0] // FIXED_POINT_SCALE}
    elif query.name == "measure_accuracy":
        yield Split.TEST, None, arrays["counts"][0, 0]
        yield from ((Split.TEST, *item) for item in enumerate(arrays["counts"][2:, 0]))
    elif query.name == "measure_forest":
        yield Split.TRAIN, None, arrays["training"][0] // FIXED_POINT_SCALE
        yield Split.VALIDATION, None, arrays["validation"][0] // FIXED_POINT_SCALE
    elif query.name == "measure_logistic_loss":
        yield Split.TRAIN, None, arrays["rows_and_loss"][0]
    elif "measures" in arrays:
        yield Split.VALIDATION, None, arrays["measures"][0]
    for split, counts in by_class.items():
        yield split, None, counts.sum()
        yield from ((split, *item) for item in enumerate(counts))


def list_small_differences(messages):
    """Return the queries, or pairs of them, from which subtraction can count 1 to 4 rows.

    `messages` are one site's queries and replies.
    """
    names, totals = [], defaultdict(set)
    for query, reply in messages:
        if query.is_opaque or query.requires_secure_sum:
            continue
        if query.summary and "layout" not in reply.metadata:
            for key, values in reply.arrays.items():
                is_rounded = values.dtype.kind == "i" and not {query.name, key} & _UNROUNDED_NAMES
                names += [query.name] * int(is_rounded and (values % 5).any())
        # Only a coarsened count hides a small one from the difference with a pooled count.
        for row_count, error_count in _iter_error_counts(query, reply):
            names += [query.name] * int(error_count % 5 != 2 and error_count != row_count)
        for split, class_index, row_count in _iter_totals(query, reply):
            if row_count:
                totals[split, class_index].add((row_count, query.name))
    for group_totals in totals.values():
        for (count, name), (other_count, other_name) in combinations(group_totals, 2):
            names += [tuple(sorted([name, other_name]))] * int(0 < abs(count - other_count) < 5)
    return names


def list_small_groups(query, reply):
    """Return the name of `query` once for each part of `reply` that describes 1 to 4 rows."""
    if query.is_opaque or query.requires_secure_sum:
        return []
    row_counts = []
    for key, values in reply.arrays.items():
        select = _ROW_COUNT_SELECTORS.get((query.name, key)) or _ROW_COUNT_SELECTORS.get(key)
        assert select or values.dtype.kind == "i" or not values.any(), (query.name, key)
        row_counts.append(select(values) if select else values)
    if query.name == "describe":
        assert set(reply.metadata["labels"].values()) == {1}
    if reply.metadata.get("own_correct") is not None:
        row_counts.append([reply.metadata["validation_rows"]])
    return [query.name for counts in row_counts if np.isin(counts, range(1, 5)).any()]


def find_disclosures(messages):
    """Return the queries that show 1 to 4 rows, and those that do so by subtraction."""
    by_site = defaultdict(list)
    for site_name, *message in messages:
        by_site[site_name].append(message)
    return (
        {name for _, *message in messages for name in list_small_groups(*message)},
        {name for replies in by_site.values() for name in list_small_differences(replies)},
    )
