"""Rewrites a summary so that no cell describes fewer than `MIN_ROWS_TO_DISCLOSE` rows.

Counts that divide the rows into cells become multiples of that number. Two such counts therefore
never differ by a few rows, and their difference from an exact total is not any group's row count.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from vedette.features.buckets import DIGEST_BUCKET_COUNT
from vedette.features.schema import MIN_ROWS_TO_DISCLOSE
from vedette.features.statistics import (
    BIN_EDGES,
    find_last_bins,
    get_square_sums,
    select_anchor_indices,
)
from vedette.federation.query import SumCheck, SummaryRule
from vedette.kernels.int8.linear import INT8_MAX
from vedette.section import Array, Arrays

MAX_DISPLACED_ROW_COUNT = MIN_ROWS_TO_DISCLOSE // 2
"""The most rows that merging moves across a bin edge above the lowest cell of a histogram."""

_TAIL_CELL_COUNT = 5
_MAX_PASSED_ATTACK_FRACTION = 0.1
_EDGE_BIN_STEP = 4
"""On `BIN_EDGES`, this rounds a value up by at most 25%."""
_SPREAD_FRACTIONS = np.array([0.4, 0.8])
"""Five evenly spaced rows are at their median, and at these fractions of the radius around it."""
_MAX_SPREAD_BIN_COUNT = 16
"""On `BIN_EDGES`, a factor of two."""
_SPREAD_OFFSETS = range(-2, 3)


def map_arrays(
    default: Callable[[Array], Array] = np.asarray, /, **transforms: Callable[[Array], Array]
) -> Callable[[Arrays], Arrays]:
    """Return a function that applies to each array the transform of its name, or `default`."""
    return lambda arrays: {
        name: transforms.get(name, default)(values) for name, values in arrays.items()
    }


WITHHELD_RULE = SummaryRule(map_arrays(np.zeros_like))
"""For a summary that is wrong without its small cells. Unless it is masked, it is all zeros."""


def omit_small_counts(counts: Array) -> Array:
    return np.where(counts >= MIN_ROWS_TO_DISCLOSE, counts, 0)


def round_counts(counts: Array) -> Array:
    """Omit the small counts, and round the others to multiples of `MIN_ROWS_TO_DISCLOSE`."""
    return _round_down(omit_small_counts(counts) + MAX_DISPLACED_ROW_COUNT)


def _round_down(counts: Array) -> Array:
    return np.asarray(counts - counts % MIN_ROWS_TO_DISCLOSE)


def merge_small_bins(histograms: Array) -> Array:
    """Move each `MIN_ROWS_TO_DISCLOSE` consecutive rows of [..., bins] to their median bin.

    Thresholds depend on the upper tail, so the rows that are left over are the lowest ones.
    """
    tail_counts = np.cumsum(histograms[..., ::-1], axis=-1)
    rounded = _round_down(np.minimum(tail_counts + MAX_DISPLACED_ROW_COUNT, tail_counts[..., -1:]))
    return np.ascontiguousarray(np.diff(rounded, prepend=0)[..., ::-1])


def spread_merged_bins(histograms: Array) -> Array:
    """Spread each small cell of [columns, `BIN_EDGES`] toward its neighbors.

    Tempered quantiles weigh the number of filled bins, so merged tails would lose their knots.
    """
    is_valid = histograms.shape[1:] == BIN_EDGES.shape and histograms.dtype == np.int64
    if not is_valid:  # The reply's validation rejects it.
        return histograms
    spread = histograms.copy()
    for counts, spread_counts in zip(histograms, spread, strict=True):
        bins = np.flatnonzero(counts > 0)
        gaps = np.diff(bins, prepend=-len(counts), append=2 * len(counts))
        radii = np.minimum(gaps / 2, _MAX_SPREAD_BIN_COUNT)
        is_small = (counts[bins] < 2 * MIN_ROWS_TO_DISCLOSE) & (BIN_EDGES[bins] != 0)
        offsets = np.hstack(
            [np.outer(radii[:-1], -_SPREAD_FRACTIONS), np.outer(radii[1:], _SPREAD_FRACTIONS)]
        )
        targets = np.rint(bins[:, None] + offsets)[is_small].astype(np.intp)
        spread_counts[bins[is_small]] -= offsets.shape[1]
        np.add.at(spread_counts, targets.clip(0, len(counts) - 1), 1)
    return spread


def create_score_rule(
    key: str, check: SumCheck | None = None, **transforms: Callable[[Array], Array]
) -> SummaryRule:
    """Return the rule that merges the histograms in `key`. `transforms` suppress other arrays."""
    return SummaryRule(
        map_arrays(**{key: merge_small_bins}, **transforms),
        map_arrays(**{key: extrapolate_upper_tails}),
        check,
    )


def extrapolate_upper_tails(merged: Array) -> Array:
    """Move two rows of each highest cell of `merge_small_bins` to where an exponential tail ends.

    At their median, a threshold from a small sample would raise several times the false alarms.
    """
    if not merged.ndim or merged.dtype != np.int64:  # The reply's validation rejects it.
        return merged
    restored = merged.copy()
    for index in np.ndindex(merged.shape[:-1]):
        bins = np.flatnonzero(merged[index] > 0)[::-1][:_TAIL_CELL_COUNT]
        counts = merged[index][bins]
        if len(bins) < 3 or counts[0] >= 2 * MIN_ROWS_TO_DISCLOSE:
            continue
        # In such a tail, a row's value is linear in the logarithm of its rank from the top.
        log_ranks = np.log(np.cumsum(counts, dtype=float) - counts / 2)
        # The highest cell is left out, because a few outliers would push the tail past the attacks.
        slope = (bins[1] - bins[-1]) / (log_ranks[-1] - log_ranks[1])
        max_offset = (merged.shape[-1] - 1 - bins[0]) / 2
        offsets = np.minimum(slope * (log_ranks[0] - np.log([1.5, 0.5])), max_offset)
        restored[index][bins[0]] -= len(offsets)
        np.add.at(restored[index], bins[0] + offsets.astype(np.intp), 1)
    return restored


def restore_scores(merged: Array) -> Array:
    """Extrapolate the normal rows of [normal and attack, bins], past at most one cell of attacks.

    From a few cells, the extrapolation often passes all attacks, which would then raise no alert.
    """
    if merged.shape[:-1] != (2,) or merged.dtype != np.int64:  # The reply's validation rejects it.
        return merged
    restored = extrapolate_upper_tails(merged)
    last_bin = find_last_bins(merged[0])
    passed_counts = np.cumsum(merged[1, last_bin + 1 :])
    max_count = _MAX_PASSED_ATTACK_FRACTION * passed_counts.max(initial=0)
    max_bin = last_bin + np.count_nonzero(passed_counts <= min(max_count, MIN_ROWS_TO_DISCLOSE))
    restored[0, max_bin] = restored[0, max_bin:].sum()
    restored[0, max_bin + 1 :] = 0
    return restored


def reduce_to_upper_bound(histograms: Array, min_values: ArrayLike) -> Array:
    """Replace each nonempty histogram of [..., `BIN_EDGES`] by one cell, with a fixed count.

    This is for totals over rows, of which the coordinator uses only the maximum. The cell is at no
    less than `min_values`, because a lower total could be that of a few rows.
    """
    last_bins = find_last_bins(histograms)
    rounded_bins = np.minimum(last_bins + -last_bins % _EDGE_BIN_STEP, len(BIN_EDGES) - 1)
    bins = np.maximum(rounded_bins, BIN_EDGES.searchsorted(min_values, "right") - 1)
    is_bound = np.arange(len(BIN_EDGES)) == bins[..., None]
    return np.asarray(MIN_ROWS_TO_DISCLOSE * (is_bound & histograms.any(axis=-1, keepdims=True)))


def merge_small_counts(counts: Array) -> Array:
    """Add the small counts of each row of [..., classes] to its largest."""
    large_counts = omit_small_counts(counts)
    small_totals = (counts - large_counts).sum(axis=-1, keepdims=True)
    is_largest = np.arange(counts.shape[-1]) == counts.argmax(axis=-1, keepdims=True)
    return np.asarray(large_counts + small_totals * is_largest)


def merge_small_groups(table: Array) -> Array:
    """Add each small cell of [groups, classes] to its group's largest cell, or else the table's."""
    return round_counts(merge_small_counts(merge_small_counts(table).ravel())).reshape(table.shape)


def merge_small_cells(table: Array) -> Array:
    """Return [2, values, classes]: the large cells of `table`, and its small cells merged."""
    small_cells = table - omit_small_counts(table)
    return np.stack([round_counts(table), merge_small_bins(small_cells.T).T])


def spread_merged_cells(tables: Array) -> Array:
    """Invert `merge_small_cells` approximately, by spreading a merged cell over adjacent values.

    Merged cells seldom coincide, so every column of a small table would seem to predict the label.
    """
    if tables.ndim != 3 or len(tables) != 2:
        return tables  # The reply's validation rejects it.
    large_cells, merged_cells = tables
    table = large_cells.astype(np.float64)
    for offset in _SPREAD_OFFSETS:
        targets = (np.arange(len(table)) + offset).clip(0, len(table) - 1)
        np.add.at(table, targets, merged_cells / len(_SPREAD_OFFSETS))
    return np.asarray(table)


def pool_small_buckets(table: Array) -> Array:
    """Move the small cells of [row hash buckets, classes] into one appended row.

    A split by group or by time has other buckets.
    """
    if len(table) != DIGEST_BUCKET_COUNT:
        return merge_small_groups(table)
    pooled = merge_small_counts((table - omit_small_counts(table)).sum(axis=0))
    return round_counts(np.vstack([table, pooled]))


def spread_pooled_buckets(table: Array) -> Array:
    """Spread the last row of `pool_small_buckets` evenly over each class's empty buckets."""
    if table.shape[:-1] != (DIGEST_BUCKET_COUNT + 1,):
        return table
    is_empty = table[:-1] == 0
    return np.asarray(table[:-1] + is_empty * table[-1] / is_empty.sum(axis=0).clip(1))


def clamp_rare_inputs(moments: Arrays) -> Arrays:
    """Treat as constant each input that may differ from 0 or `INT8_MAX` in only a few rows.

    Its products with the other inputs would be those rows.
    """
    (row_count,), sums, products = (moments[name].copy() for name in ("rows", "sums", "products"))
    squares = get_square_sums(moments).copy()
    constants = np.full(len(sums), -1)
    for constant in (0, INT8_MAX):
        deviation_sums = sums / 1.0 - constant * row_count
        deviation_squares = squares - 2 * constant * sums + constant**2 * row_count
        # By Cauchy-Schwarz, at least deviation_sums² / deviation_squares rows differ.
        constants[deviation_sums**2 <= (MIN_ROWS_TO_DISCLOSE - 1) * deviation_squares] = constant
    is_rare = constants >= 0
    sums[is_rare] = constants[is_rare] * row_count
    squares[is_rare] = constants[is_rare] ** 2 * row_count
    if products.ndim == 1:
        return moments | {"sums": sums, "products": squares}
    anchors = select_anchor_indices(len(sums))
    products[is_rare] = np.outer(constants[is_rare], sums[anchors])
    products[:, is_rare[anchors]] = np.outer(sums, constants[anchors][is_rare[anchors]])
    clamped = {"sums": sums, "products": products, "squares": squares}
    return {name: clamped.get(name, values) for name, values in moments.items()}
