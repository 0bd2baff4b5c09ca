"""Statistics that sum across sites: histograms, contingency tables, moments and column coverage.

Each has a shape that does not depend on the rows, and the sum over sites equals the pooled value.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vedette.features.schema import MIN_ROWS_TO_DISCLOSE, Records, Schema
from vedette.io.normalization import normalize_column_name
from vedette.kernels.jit import kernel
from vedette.section import Array, Arrays, Section

MIN_QUANTILE_ROW_COUNT = 2 * MIN_ROWS_TO_DISCLOSE - 1
"""The median of this many rows has `MIN_ROWS_TO_DISCLOSE` rows at or beyond it on each side."""

# The leading bits of a float32 are a log scale: its exponent, then 16 steps per power of two.
_DROPPED_BIT_COUNT = 19
_MIN_BIT_PREFIX = int(np.float32(2.0**-40).view(np.int32)) >> _DROPPED_BIT_COUNT
_MAX_BIT_PREFIX = int(np.float32(2.0**64).view(np.int32)) >> _DROPPED_BIT_COUNT
_BIT_PREFIXES = np.arange(_MIN_BIT_PREFIX, _MAX_BIT_PREFIX + 1, dtype=np.int32)
_POSITIVE_EDGES = (_BIT_PREFIXES << _DROPPED_BIT_COUNT).view(np.float32)
_ZERO_BIN_INDEX = len(_POSITIVE_EDGES)
_INFINITY_BITS = int(np.float32(np.inf).view(np.int32))
_MAGNITUDE_MASK = 0x7FFFFFFF

BIN_EDGES = np.concatenate([-_POSITIVE_EDGES[::-1], [0], _POSITIVE_EDGES]).astype(np.float64)
"""The value that represents each bin: its edge nearest zero, which is exact for small integers."""

TEMPERING_EXPONENT = 0.5
"""Untempered quantiles would all fall on a column's mode, and none among its rare values."""

QUANTILE_LEVELS = (0.01, 0.25, 0.5, 0.75, 0.99)
MAX_ANCHOR_COUNT = 1024
COVERAGE_SECTION_NAME = "column_coverage"

_MIN_RESOLVED_BIN_COUNT = 32
_EXACT_SUM_ROW_COUNT = 1024
"""This many products of two INT8 inputs sum in float32 without rounding."""

_FREQUENT_FRACTION = 1 / 3
_PRIOR_ROW_COUNT = 3
"""Added to each class's row count, so that one row of a tiny class is not frequent."""


@dataclass(frozen=True)
class Histogram:
    """One column's non-empty bins, in ascending order."""

    values: Array
    counts: Array

    @classmethod
    def from_counts(cls, counts: Array, origin: float = 0.0) -> Histogram:
        """Build from one row of `count_grid_bins`. An empty column gets one bin at `origin`."""
        bin_indices = np.flatnonzero(counts != 0)  # Many times faster on booleans.
        if not len(bin_indices):
            return cls(np.array([origin]), np.ones(1, np.int64))
        return cls(BIN_EDGES[bin_indices] + origin, counts[bin_indices])

    def compute_quantiles(self, levels: ArrayLike, tempering_exponent: float = 1.0) -> Array:
        """Return quantiles. A `tempering_exponent` below 1 gives rare values more weight."""
        mass = np.cumsum(self.counts**tempering_exponent)
        return np.asarray(self.values[np.searchsorted(mass, np.asarray(levels) * mass[-1])])


@dataclass(frozen=True)
class NumericDistributions:
    """The pooled distribution of each numeric column."""

    histograms: Sequence[Histogram]
    missing_counts: Array
    origins: Array

    @classmethod
    def from_counts(cls, total: Arrays, origins: Array) -> NumericDistributions:
        """Build from the sum of `compute_histograms` over sites."""
        histograms = list(map(Histogram.from_counts, total["cells"], origins, strict=True))
        return cls(histograms, total["gaps"], origins)

    def compute_quantiles(self, levels: ArrayLike, tempering_exponent: float = 1.0) -> Array:
        """Return quantiles [columns, levels]."""
        quantiles = [
            histogram.compute_quantiles(levels, tempering_exponent) for histogram in self.histograms
        ]
        return np.reshape(quantiles, (-1, np.size(levels)))

    def select_columns(self, column_indices: Array) -> NumericDistributions:
        return NumericDistributions(
            [self.histograms[index] for index in column_indices],
            self.missing_counts[column_indices],
            self.origins[column_indices],
        )


class ColumnCoverage(NamedTuple):
    """The columns whose training values were often unusable. The field names are stored keys."""

    often_missing: frozenset[str]
    often_unseen: frozenset[str]

    @classmethod
    def from_section(cls, section: Section) -> ColumnCoverage:
        """Raise TypeError if the section has other keys, or values that are not collections."""
        return cls(**{key: frozenset(names) for key, names in section.metadata.items()})


def count_grid_bins(values: Array, origins: ArrayLike = 0.0) -> Array:
    """Return counts [columns, BIN_EDGES] of the finite `values` [rows, columns] minus `origins`."""
    shifted = np.empty(values.T.shape, np.float32)
    np.subtract(values, np.asarray(origins), out=shifted.T)
    counts = np.zeros((len(shifted), len(BIN_EDGES)), np.int64)
    _count_bins(shifted.view(np.int32), counts)
    return counts


def compute_histograms(numeric_features: Array, origins: Array) -> Arrays:
    """Return each column's bin counts ("cells") and missing-value count ("gaps")."""
    return {
        "cells": count_grid_bins(numeric_features, origins),
        "gaps": np.isnan(numeric_features).sum(axis=0),
    }


def find_last_bins(histograms: Array) -> Array:
    """Return the index of the highest filled bin of each of [..., bins], or 0 if it has none."""
    is_filled = histograms > 0
    last_bins = is_filled.shape[-1] - 1 - is_filled[..., ::-1].argmax(axis=-1)
    return np.where(is_filled.any(axis=-1), last_bins, 0)


def cap_highest_rows(histograms: Array) -> Array:
    """Lower the highest rows of [..., bins] until `MIN_ROWS_TO_DISCLOSE` rows share the last bin.

    A histogram is emptied if that bin could be one of its lowest rows instead.
    """
    tail_counts = np.cumsum(histograms[..., ::-1], axis=-1)[..., ::-1]
    has_enough_rows = tail_counts[..., :1] >= MIN_QUANTILE_ROW_COUNT
    tail_counts *= has_enough_rows & (tail_counts >= MIN_ROWS_TO_DISCLOSE)
    return np.asarray(-np.diff(tail_counts, append=0))


def compute_origin_shift(counts: Array) -> float:
    """Return the shift of a column's origin with which the grid resolves its frequent values.

    Pressures of 1013 ± 5 fall into one bin when measured from 0, and into many from 992.
    """
    low, high = Histogram.from_counts(counts).compute_quantiles([0.05, 0.95])
    bin_count = np.searchsorted(BIN_EDGES, high) - np.searchsorted(BIN_EDGES, low)
    if bin_count < _MIN_RESOLVED_BIN_COUNT and low * high > 0:
        return float(min(low, high, key=abs))
    return 0.0


def compute_contingency_tables(
    records: Records, labels: Array, class_count: int, edges: Array, vocabulary_sizes: Sequence[int]
) -> Arrays:
    """Return counts [bins, classes] by column index. Numbers are binned by their row of `edges`."""
    numeric_columns = (
        (assign_bins(values, column_edges), len(column_edges) + 2)
        for values, column_edges in zip(records.numeric_features.T, edges, strict=True)
    )
    categorical_columns = zip(records.category_codes.T, vocabulary_sizes, strict=True)
    return {
        str(index): count_bin_class_pairs(bins, labels, (bin_count, class_count))
        for index, (bins, bin_count) in enumerate(chain(numeric_columns, categorical_columns))
    }


def count_bin_class_pairs(bins: Array, labels: Array, shape: tuple[int, int]) -> Array:
    """Return the contingency table [bins, classes] of one column."""
    return np.bincount(bins * shape[1] + labels, minlength=shape[0] * shape[1]).reshape(shape)


def assign_bins(values: Array, edges: Array) -> Array:
    """Return 0 for NaN, and otherwise 1 + the number of ascending `edges` that are <= the value."""
    padded_edges = np.full(1 << len(edges).bit_length(), np.nan)
    padded_edges[: len(edges)] = edges
    bins = np.zeros(len(values), np.int64)
    _search_edges(values.astype(np.float64), padded_edges, bins.view(np.uint64))
    return bins


def select_anchor_indices(width: int) -> Array:
    """Return the inputs whose products with every input are summed: all, unless a table is wide.

    Multiples of the golden ratio spread them evenly, without aliasing with the column widths.
    """
    return np.sort(np.argsort(np.arange(width) * (5**0.5 - 1) / 2 % 1)[:MAX_ANCHOR_COUNT])


def sum_moments(inputs: Array, include_products: bool) -> Arrays:
    """Return the exact first and second moments of INT8 `inputs`, as sums.

    "products" holds the squares, or with `include_products` the products [inputs, anchors].
    If those lack some inputs' squares, "squares" holds all of them.
    """
    width = inputs.shape[1]
    sums, squares = np.zeros((2, width), np.int64)
    anchors = select_anchor_indices(width) if include_products else np.arange(0)
    products = np.zeros((width, len(anchors)), np.int64)
    for start in range(0, len(inputs), _EXACT_SUM_ROW_COUNT):
        block = np.ascontiguousarray(inputs[start : start + _EXACT_SUM_ROW_COUNT])
        block_sums, block_squares = np.zeros((2, width), np.int32)
        _accumulate_moments(block, block_sums, block_squares)
        sums += block_sums
        squares += block_squares
        if include_products:
            block = block.astype(np.float32)
            # A block times itself is symmetric, which BLAS computes in half the time.
            anchor_block = block if len(anchors) == width else block.take(anchors, axis=1)
            np.add(products, block.T @ anchor_block, out=products, dtype=np.int64, casting="unsafe")
    moments = {"rows": np.array([len(inputs)]), "sums": sums}
    moments["products"] = products if include_products else squares
    if include_products and len(anchors) < width:
        moments["squares"] = squares
    return moments


def compute_mean_and_covariance(total: Arrays) -> tuple[Array, Array]:
    """Return the means, and the variances or covariances, from the sum of `sum_moments`."""
    row_count = max(int(total["rows"][0]), 1)
    means = total["sums"] / row_count
    second_moments = total["products"] / row_count
    if second_moments.ndim == 2:
        return means, second_moments - np.outer(means, means[select_anchor_indices(len(means))])
    return means, second_moments - means**2


def compute_input_variances(total: Arrays) -> Array:
    """Return each input's variance, from the sum of `sum_moments` with `include_products`."""
    return compute_mean_and_covariance(total | {"products": get_square_sums(total)})[1]


def get_square_sums(moments: Arrays) -> Array:
    """Return each input's sum of squares, from `sum_moments` with or without cross products."""
    products = moments["products"]
    return products if products.ndim == 1 else moments.get("squares", products.diagonal())


def summarize_coverage(
    schema: Schema, contingency_tables: Arrays, empty_column_keys: Collection[str]
) -> Section:
    """Return the `ColumnCoverage` section, from pooled counts [bins, classes] by column name.

    `empty_column_keys` are the columns that are empty at some site.
    One class or one site is sufficient, because an input file may hold only its rows.
    """
    often_missing = []
    often_unseen = []
    for name, missing_code in zip(schema.columns, schema.missing_codes, strict=True):
        table = contingency_tables[name]
        row_counts = table.sum(axis=0)
        is_empty_at_a_site = normalize_column_name(name) in empty_column_keys
        if is_empty_at_a_site or _is_frequent(table[missing_code], row_counts):
            often_missing.append(name)
        if missing_code and _is_frequent(table[0], row_counts - table[missing_code]):
            often_unseen.append(name)
    return Section({"often_missing": often_missing, "often_unseen": often_unseen})


def _is_frequent(counts: Array, row_counts: Array) -> bool:
    return bool(np.any(counts >= _FREQUENT_FRACTION * (row_counts + _PRIOR_ROW_COUNT)))


@kernel
def _count_bins(bits: Array, counts: Array) -> None:
    """Add to `counts` from the bit patterns of float32 values [columns, rows]."""
    for column in range(bits.shape[0]):
        for row in range(bits.shape[1]):
            magnitude = bits[column, row] & _MAGNITUDE_MASK
            prefix = magnitude >> _DROPPED_BIT_COUNT
            distance = min(max(prefix - _MIN_BIT_PREFIX + 1, 0), _ZERO_BIN_INDEX)
            is_negative = bits[column, row] < 0
            index = _ZERO_BIN_INDEX - distance if is_negative else _ZERO_BIN_INDEX + distance
            counts[column, np.uint64(index)] += magnitude < _INFINITY_BITS


@kernel
def _search_edges(values: Array, edges: Array, bins: Array) -> None:
    """Binary search with all rows in lockstep, several times faster than `searchsorted`."""
    step = np.uint64(len(edges) // 2)
    one = np.uint64(1)
    while step:
        for row in range(len(values)):
            bins[row] += step * np.uint64(edges[bins[row] + step - one] <= values[row])
        step >>= one
    for row in range(len(values)):
        bins[row] += np.uint64(not np.isnan(values[row]))


@kernel
def _accumulate_moments(inputs: Array, sums: Array, squares: Array) -> None:
    """Add each column's sum and sum of squares to `sums` and `squares`, in place."""
    for row in range(inputs.shape[0]):
        for column in range(inputs.shape[1]):
            sums[column] += inputs[row, column]
            squares[column] += inputs[row, column] * inputs[row, column]
