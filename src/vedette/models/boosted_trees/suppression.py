"""Regroups the rows whose gradients no secure sum hides: traceable ones, or all without masks.

A sum of gradients shows how many rows of each class it has. Every node and bin therefore has a
multiple of `MIN_ROWS_TO_DISCLOSE` rows of each class, and so has any difference of them. Rounding
moves the rows with the smallest errors, since those change the sums least.
"""

from typing import NamedTuple, Self

import numpy as np

from vedette.features.schema import MIN_ROWS_TO_DISCLOSE
from vedette.kernels.jit import kernel, subroutine
from vedette.models.boosted_trees.forest import MAX_BIN_COUNT, MAX_LEAF_COUNT, Splits
from vedette.section import Array

_MAX_ERROR_RATIO = 3.0
"""Below 4, no row has half of the error of five. A ratio of 1 costs small tables 2 more points."""


def resample_errors(errors: Array, labels: Array, rng: np.random.Generator) -> Array:
    """Return errors that are 0, or within `_MAX_ERROR_RATIO` of their class's other nonzero ones.

    Otherwise one misclassified row would dominate a sum, which would then show its bins. An error
    above the range is clipped. One below it is raised, with a probability that leaves it unbiased.
    """
    resampled = np.zeros_like(errors)
    for label in np.flatnonzero(np.bincount(labels) >= MIN_ROWS_TO_DISCLOSE):
        class_errors = errors[is_member := labels == label]
        fifth_error = np.partition(class_errors, -MIN_ROWS_TO_DISCLOSE)[-MIN_ROWS_TO_DISCLOSE]
        min_error = min(fifth_error, class_errors.max() / _MAX_ERROR_RATIO)
        is_sampled = class_errors >= min_error * rng.random(len(class_errors))
        clipped_errors = class_errors.clip(min_error, _MAX_ERROR_RATIO * min_error)
        resampled[is_member] = is_sampled * clipped_errors
    return resampled


class DisclosedRows(NamedTuple):
    """The rows of one tree's sums, sorted by class and then by error."""

    indices: Array
    labels: Array
    errors: Array

    @classmethod
    def select_from(cls, indices: Array, labels: Array, errors: Array) -> Self:
        """Omit each class's remainder modulo `MIN_ROWS_TO_DISCLOSE`."""
        order, counts = np.lexsort((errors, labels)), np.bincount(labels)
        first_kept = np.cumsum(counts) - counts + counts % MIN_ROWS_TO_DISCLOSE
        order = order[np.arange(len(order)) >= first_kept[labels[order]]]
        # With positive errors, moving fewer rows wins a tie.
        return cls(indices[order], labels[order], errors[order].astype(np.int64) + 1)

    def assign_leaves(self, bins: Array, splits: Splits) -> Array:
        """Return each row's leaf. At each split, up to 4 rows of a class take the other branch."""
        leaves = np.zeros(len(self.indices), np.uint8)
        bounds = _find_run_bounds(self.labels)
        _assign_leaves(bins, *splits, self.indices, self.errors, bounds, leaves)
        return leaves

    def merge_bins(
        self, bins: Array, columns: Array, leaves: Array, searched_leaves: Array
    ) -> Array:
        """Return `bins[columns]`, with each 5 adjacent rows of a leaf and class in one bin.

        That bin is their median, weighted by error. Rows outside `searched_leaves` are undefined.
        """
        is_searched = np.bincount(searched_leaves, minlength=MAX_LEAF_COUNT) > 0
        positions = np.flatnonzero(is_searched[leaves])
        positions = positions[leaves[positions].argsort(kind="stable")]
        bounds = _find_run_bounds(self.labels[positions] * MAX_LEAF_COUNT + leaves[positions])
        return _merge_bins(bins, columns, self.indices[positions], self.errors[positions], bounds)


def _find_run_bounds(keys: Array) -> Array:
    """Return the start of each run of equal, non-negative `keys`, and the end of the last."""
    return np.flatnonzero(np.diff(keys, prepend=-1, append=-1))


@kernel
def _assign_leaves(
    bins: Array,
    columns: Array,
    rules: Array,
    rows: Array,
    errors: Array,
    class_bounds: Array,
    leaves: Array,
) -> None:
    for run in range(len(class_bounds) - 1):
        start, stop = class_bounds[run], class_bounds[run + 1]
        class_rows, class_leaves = rows[start:stop], leaves[start:stop]
        for split in range(len(columns)):
            parent, first_bin, last_bin = rules[split, 0], rules[split, 1], rules[split, 2]
            values, child = bins[columns[split]], np.uint8(split + 1)
            moved_count = 0
            for index in range(len(class_rows)):
                value = values[class_rows[index]]
                is_outside = (value < first_bin) | (value > last_bin)
                is_moved = int((class_leaves[index] == parent) & is_outside)
                class_leaves[index] += is_moved * (child - parent)  # A branch is unpredictable.
                moved_count += is_moved
            remainder = moved_count % MIN_ROWS_TO_DISCLOSE
            if remainder:
                _round_children(class_leaves, errors[start:stop], parent, child, remainder)


@subroutine
def _round_children(
    leaves: Array, errors: Array, parent: np.uint8, child: np.uint8, remainder: int
) -> None:
    """Move `remainder` rows out of `child`, or its complement in, whichever moves less error."""
    complement = MIN_ROWS_TO_DISCLOSE - remainder
    child_error, child_stop = _sum_first_errors(leaves, errors, child, remainder)
    parent_error, parent_stop = _sum_first_errors(leaves, errors, parent, complement)
    source, target, stop = (
        (child, parent, child_stop) if child_error <= parent_error else (parent, child, parent_stop)
    )
    for index in range(stop):
        leaves[index] = target if leaves[index] == source else leaves[index]


@subroutine
def _sum_first_errors(
    leaves: Array, errors: Array, leaf: np.uint8, row_count: int
) -> tuple[int, int]:
    """Return the total error of the first `row_count` rows in `leaf`, and the index after them."""
    total = index = 0
    while row_count:
        if leaves[index] == leaf:
            total, row_count = total + errors[index], row_count - 1
        index += 1
    return total, index


@kernel
def _merge_bins(bins: Array, columns: Array, rows: Array, errors: Array, bounds: Array) -> Array:
    merged = np.empty((len(columns), bins.shape[1]), np.uint8)
    values, order = np.empty(len(rows), np.uint8), np.empty(len(rows), np.uint64)
    offsets = np.empty(MAX_BIN_COUNT, np.uint64)
    for position in range(len(columns)):
        for index in range(len(rows)):
            values[index] = bins[columns[position], rows[index]]
        for run in range(len(bounds) - 1):
            _sort_indices(values, bounds[run], bounds[run + 1], offsets, order)
        for start in range(0, len(rows), MIN_ROWS_TO_DISCLOSE):
            median_bin = values[order[_find_weighted_median(order, start, errors)]]
            for offset in range(MIN_ROWS_TO_DISCLOSE):
                merged[position, rows[order[start + offset]]] = median_bin
    return merged


@subroutine
def _sort_indices(values: Array, start: int, stop: int, offsets: Array, order: Array) -> None:
    """Write the indices from `start` to `stop` to that range of `order`, by a counting sort."""
    for value in range(len(offsets)):
        offsets[value] = 0
    for index in range(start, stop):
        offsets[values[index]] += 1
    offset = np.uint64(start)
    for value in range(len(offsets)):
        offsets[value], offset = offset, offset + offsets[value]
    for index in range(start, stop):
        order[offsets[values[index]]] = index
        offsets[values[index]] += 1


@subroutine
def _find_weighted_median(order: Array, start: int, weights: Array) -> int:
    """Return the position in `order` at which the 5 from `start` reach half of their weight."""
    total = cumulative = 0
    for offset in range(MIN_ROWS_TO_DISCLOSE):
        total += weights[order[start + offset]]
    median = start
    for offset in range(MIN_ROWS_TO_DISCLOSE):
        cumulative += weights[order[start + offset]]
        median += 2 * cumulative < total
    return median
