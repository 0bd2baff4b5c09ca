"""A site's binned rows, and the sums of their gradients from which trees are grown.

Each row's terms are rounded to fixed-point integers. Their sums therefore do not depend on the
order of the rows, or on which site holds them.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from vedette.federation.examples import Examples
from vedette.kernels.hashing import mix_bits
from vedette.kernels.jit import kernel, subroutine
from vedette.models.boosted_trees.forest import (
    MAX_LEAF_COUNT,
    Forest,
    Splits,
    assign_leaves,
    pad_outputs,
)
from vedette.models.boosted_trees.suppression import DisclosedRows, resample_errors
from vedette.section import Array, Arrays

FIXED_POINT_SCALE = 1 << 16
HISTOGRAM_UNIT = FIXED_POINT_SCALE // 16
"""A histogram's terms are rounded to multiples of it, without bias (Shi et al., 2022).

That suffices to select a split, and makes a secure sum small. The leaves' sums are not rounded.
"""
MAX_ROW_LOSS = 30.0
MAX_ROW_NORM = 3
"""The largest L1 norm of a row's gradients (2) and Hessians (1)."""

_NO_ROWS = np.empty(0, np.intp)
_FULL_SAMPLING_ERROR = 1 / 16
"""A row whose error is n times smaller enters 1 in n trees' histograms, with weight n."""
_MAX_SAMPLING_PERIOD = 64
_MAX_LOSSY_PROBABILITY = 1 - 0.25 / FIXED_POINT_SCALE
"""Above it, a row's fixed-point loss is 0."""
_SIGNIFICANCE_EXPONENT = 10.0
"""A site that differs only in its class mix is upweighted with a probability below exp(-this)."""


class Measure(IntEnum):
    """The columns of `BinnedRows.sum_measures`. All are fixed-point sums over rows."""

    ROW_COUNT = 0
    CORRECT_COUNT = 1
    LOSS = 2
    ERROR = 3
    """Half of the Brier score, which is in [0, 1]."""


_MEASURE_COUNT = len(Measure)


def compute_class_errors(sums: Array) -> Array:
    """Return each class's mean error, from `BinnedRows.sum_class_errors`."""
    return np.asarray(sums[:, 1] / sums[:, 0].clip(min=1)).clip(0, 1)


class SplitSearch(NamedTuple):
    """The indices for which one level's histograms are summed. The fields are wire keys."""

    leaves: Array
    columns: Array
    classes: Array
    cells: Array
    """uint8 [columns, `MAX_BIN_COUNT`]: each bin's cell in its column's histogram."""
    unit: int
    """1 or `HISTOGRAM_UNIT`. Each row's terms are rounded to its multiples."""

    def count_cells(self) -> Array:
        """Return each searched column's cell count."""
        return np.asarray(self.cells.max(axis=1), np.int64) + 1

    def get_sums_shape(self) -> tuple[int, ...]:
        return len(self.leaves), int(self.count_cells().sum()), len(self.classes), 2


class BinnedRows:
    """One split of a site's rows, with their logits under the latest forest."""

    def __init__(self, examples: Examples, forest: Forest) -> None:
        inputs, labels, row_indices, _ = examples
        self.forest = forest.drop_first_trees(forest.tree_count)
        self.bins = forest.assign_bins(inputs.take_rows_column_major(row_indices))
        self.labels = labels[row_indices].astype(np.int64)
        self._class_count = forest.leaf_values.shape[1]
        self._logits = pad_outputs(np.zeros((len(row_indices), self._class_count), np.float32))
        # A hash of the row's content, so that sampling does not depend on the row's site.
        self._row_hashes = self.labels.astype(np.uint64)
        for column_bins in self.bins:
            self._row_hashes = mix_bits(self._row_hashes + column_bins + np.uint64(1))
        self._gradients = np.empty((0, self._class_count, 2), np.int32)
        self._sample_weights, self._sampled_rows = np.empty(0, np.uint8), np.empty(0, np.int64)
        self._rounding_offsets = np.empty(0, np.int32)
        self._disclosed: DisclosedRows | None = None
        self._probabilities = np.empty((self._class_count, len(row_indices)))
        self._measures: Array | None = None
        self.set_forest(forest)

    def set_forest(self, forest: Forest) -> None:
        """Add the new trees of `forest`, which must extend the current one."""
        if forest.tree_count > self.forest.tree_count:
            added = forest.drop_first_trees(self.forest.tree_count)
            added.add_outputs(self.bins, pad_outputs(added.compute_leaf_logits()), self._logits)
            self._measures = None
        self.forest = forest

    def sum_measures(self) -> Array:
        """Return int64 [true classes, `Measure`]."""
        return self._update_probabilities().copy()

    def sum_class_errors(self) -> Array:
        """Return int64 [true classes, row count and error]."""
        return self.sum_measures()[:, [Measure.ROW_COUNT, Measure.ERROR]].copy()

    def compute_site_weight(self, class_errors: Array, max_weight: float) -> float:
        """Return the ratio of these rows' error to the pooled `class_errors`, up to `max_weight`.

        It is 1 unless the excess is significant by Bernstein's inequality. Label skew gives none.
        """
        sums = self.sum_measures() / FIXED_POINT_SCALE
        actual = float(sums[:, Measure.ERROR].sum())
        expected = float(sums[:, Measure.ROW_COUNT] @ class_errors)
        margin = math.sqrt(2 * _SIGNIFICANCE_EXPONENT * expected) + 2 * _SIGNIFICANCE_EXPONENT / 3
        return actual / max(expected, actual / max_weight) if actual > expected + margin else 1.0

    def update_gradients(self, weight: float, seed: int, grouped_rows: Array = _NO_ROWS) -> None:
        """Compute the weighted gradients and Hessians for the next tree, and sample its rows.

        That tree's sums show `grouped_rows` only in groups. See `suppression`.
        """
        self._update_probabilities()
        salt = seed << 32 | self.forest.tree_count
        probabilities, resampled_rows = self._resample_probabilities(grouped_rows, salt)
        self._gradients = np.empty((len(self.labels), self._class_count, 2), np.int32)
        self._sample_weights = np.empty(len(self.labels), np.uint8)
        self._rounding_offsets = _compute_gradients(
            probabilities,
            self.labels,
            self._row_hashes,
            np.uint64(salt),
            float(weight * FIXED_POINT_SCALE),
            self._gradients,
            self._sample_weights,
        )
        self._sample_weights[grouped_rows] = 0
        self._sampled_rows, self._disclosed = np.flatnonzero(self._sample_weights > 0), None
        if len(grouped_rows):
            labels = self.labels[resampled_rows]
            errors = -self._gradients[resampled_rows, labels, 0]
            self._disclosed = DisclosedRows.select_from(resampled_rows, labels, errors)
            self._sample_weights[self._disclosed.indices] = 1
            self._gradients[grouped_rows[self._sample_weights[grouped_rows] == 0]] = 0

    def sum_histograms(self, splits: Splits, search: SplitSearch) -> Arrays:
        """Return the sampled rows' int64 `counts` [leaves, cells of the searched columns].

        `sums` has two more axes: [classes, gradient and Hessian].
        """
        leaves = self._assign_leaves(splits)
        sums, counts = self._sum_cells(self.bins, leaves, self._sampled_rows, search)
        if disclosed := self._disclosed:
            rows = disclosed.indices
            bins = disclosed.merge_bins(self.bins, search.columns, leaves[rows], search.leaves)
            search = search._replace(columns=np.arange(len(bins)))
            grouped_sums, grouped_counts = self._sum_cells(bins, leaves, rows, search)
            sums, counts = sums + grouped_sums, counts + grouped_counts
        return {"sums": sums, "counts": counts}

    def sum_leaves(self, splits: Splits) -> Arrays:
        """Return int64 `sums` [leaves, classes, gradient and Hessian].

        They are of all rows, except the grouped ones that the histograms omit.
        """
        sums = np.zeros((len(splits.columns) + 1, 2 * self._class_count), np.int64)
        _add_by_leaf(self._assign_leaves(splits), self._gradients.reshape(-1, sums.shape[1]), sums)
        return {"sums": sums.reshape(len(sums), -1, 2)}

    def count_leaf_rows(self, has_normal: bool, grouped_rows: Array) -> Array:
        """Return row counts [leaves of all trees, other or grouped rows, normal or abnormal]."""
        counts = np.zeros((len(self.forest.leaf_values), 4), np.int64)
        cells = np.where(has_normal & (self.labels == 0), 0, 1)
        cells[grouped_rows] += 2
        terms = np.eye(4, dtype=np.int32)[cells]
        for splits, leaves in self.forest.list_trees():
            _add_by_leaf(assign_leaves(self.bins, splits), terms, counts[leaves])
        return counts.reshape(-1, 2, 2)

    def _resample_probabilities(self, rows: Array, seed: int) -> tuple[Array, Array]:
        """Return the probabilities with the resampled errors of `rows`, and the sampled rows."""
        if not len(rows):
            return self._probabilities, rows
        probabilities, labels = self._probabilities.copy(), self.labels[rows]
        errors = (1 - probabilities[labels, rows]).clip(min=np.finfo(np.float64).eps)
        resampled = resample_errors(errors, labels, np.random.default_rng(seed))
        probabilities[:, rows] *= resampled / errors
        probabilities[labels, rows] = 1 - resampled
        return probabilities, rows[resampled > 0]

    def _sum_cells(
        self, bins: Array, leaves: Array, rows: Array, search: SplitSearch
    ) -> tuple[Array, Array]:
        weights, offsets = self._sample_weights, self._rounding_offsets
        return _sum_histograms(bins, leaves, rows, self._gradients, weights, offsets, *search)

    def _assign_leaves(self, splits: Splits) -> Array:
        leaves = assign_leaves(self.bins, splits)
        if disclosed := self._disclosed:
            leaves[disclosed.indices] = disclosed.assign_leaves(self.bins, splits)
        return leaves

    def _update_probabilities(self) -> Array:
        """Compute the probabilities once for each forest, and return their measures."""
        if self._measures is None:
            predictions = _compute_softmax(self._logits, self._probabilities)
            self._measures = _sum_measures(self._probabilities, predictions, self.labels)
        return self._measures


# The kernels loop over rows innermost, so that all but `exp` and `log` is vectorized.


@kernel
def _compute_softmax(logits: Array, probabilities: Array) -> Array:
    """Write `probabilities` [classes, rows], and return each row's most probable class."""
    class_count, row_count = probabilities.shape
    predictions, totals = np.zeros(row_count, np.int64), np.zeros(row_count)
    for row in range(row_count):
        if class_count == 2:  # One `exp` suffices, and needs no branch.
            best = int(logits[row, 1] > logits[row, 0])
            probabilities[best, row] = 1
            probabilities[1 - best, row] = np.exp(-abs(logits[row, 1] - logits[row, 0]))
        else:
            best = 0
            for index in range(class_count):
                best = index if logits[row, index] > logits[row, best] else best
            for index in range(class_count):
                probabilities[index, row] = np.exp(logits[row, index] - logits[row, best])
        predictions[row] = best
    for index in range(class_count):
        for row in range(row_count):
            totals[row] += probabilities[index, row]
    for index in range(class_count):
        for row in range(row_count):
            probabilities[index, row] /= totals[row]
    return predictions


@kernel
def _sum_measures(probabilities: Array, predictions: Array, labels: Array) -> Array:
    sums = np.zeros((len(probabilities), _MEASURE_COUNT), np.int64)
    briers = np.zeros(len(labels))
    for index in range(len(probabilities)):
        for row in range(len(labels)):
            residual = probabilities[index, row] - (index == labels[row])
            briers[row] += residual * residual
    for row in range(len(labels)):
        label = np.uint64(labels[row])
        probability, loss = probabilities[label, row], 0.0
        if probability < _MAX_LOSSY_PROBABILITY:
            loss = min(-np.log(probability), MAX_ROW_LOSS)
        is_correct = predictions[row] == labels[row]
        sums[label, Measure.ROW_COUNT.value] += FIXED_POINT_SCALE
        sums[label, Measure.CORRECT_COUNT.value] += FIXED_POINT_SCALE * is_correct
        sums[label, Measure.LOSS.value] += np.int64(FIXED_POINT_SCALE * loss + 0.5)
        sums[label, Measure.ERROR.value] += np.int64(FIXED_POINT_SCALE * briers[row] / 2 + 0.5)
    return sums


@kernel
def _compute_gradients(
    probabilities: Array,
    labels: Array,
    row_hashes: Array,
    salt: np.uint64,
    scale: float,
    gradients: Array,
    sample_weights: Array,
) -> Array:
    """Write `gradients` and `sample_weights`. Return random offsets below `HISTOGRAM_UNIT`."""
    errors, rounding_offsets = np.empty(len(labels)), np.empty(len(labels), np.int32)
    for index in range(len(probabilities)):
        for row in range(len(labels)):
            probability, is_true_class = probabilities[index, row], index == labels[row]
            gradient = np.rint(scale * (probability - is_true_class))
            gradients[row, index, 0] = np.int32(gradient)
            gradients[row, index, 1] = np.int32(np.rint(scale * probability * (1 - probability)))
            errors[row] = 1 - probability if is_true_class else errors[row]
    for row in range(len(labels)):
        period = np.floor(max(min(_FULL_SAMPLING_ERROR / errors[row], _MAX_SAMPLING_PERIOD), 1))
        # A float64 quotient is exact here, and is vectorized unlike an integer remainder.
        random_bits = mix_bits(row_hashes[row] ^ salt)
        quotient = np.float64(np.uint32(random_bits)) / period
        sample_weights[row] = np.int32(period if quotient == np.floor(quotient) else 0.0)
        rounding_offsets[row] = np.int32(random_bits >> np.uint64(32)) & (HISTOGRAM_UNIT - 1)
    return rounding_offsets


@kernel
def _sum_histograms(
    bins: Array,
    leaves: Array,
    sampled_rows: Array,
    gradients: Array,
    sample_weights: Array,
    rounding_offsets: Array,
    searched_leaves: Array,
    columns: Array,
    classes: Array,
    cells: Array,
    unit: int,
) -> tuple[Array, Array]:
    offsets = np.zeros(len(columns) + 1, np.int64)  # The first cell of each searched column.
    for position in range(len(columns)):
        last_cell = np.uint8(0)
        for bin_index in range(cells.shape[1]):
            last_cell = max(last_cell, cells[position, bin_index])
        offsets[position + 1] = offsets[position] + last_cell + 1
    slots = np.full(MAX_LEAF_COUNT, -1)  # The first cell of each searched leaf.
    for position in range(len(searched_leaves)):
        slots[searched_leaves[position]] = position * offsets[-1]
    rows, row_count = np.empty(len(sampled_rows), np.uint64), 0
    for row in sampled_rows:
        rows[row_count] = row
        row_count += slots[leaves[np.uint64(row)]] >= 0
    terms = np.empty((row_count, 2 * len(classes)), np.int64)
    starts = np.empty(row_count, np.uint64)
    for index in range(row_count):
        row = rows[index]
        starts[index], rounding_offset = slots[leaves[row]], rounding_offsets[row] & (unit - 1)
        for position in range(len(classes)):
            for order in range(2):
                term = np.int32(gradients[row, classes[position], order] * sample_weights[row])
                terms[index, 2 * position + order] = (term + rounding_offset) & -unit
    shape = len(searched_leaves), offsets[-1]
    sums, counts = np.zeros((*shape, len(classes), 2), np.int64), np.zeros(shape, np.int64)
    flat_sums, flat_counts = sums.reshape(-1), counts.reshape(-1)
    for position in range(len(columns)):
        values, offset = bins[columns[position]], offsets[position]
        column_sums, column_counts = flat_sums[offset * 2 * len(classes) :], flat_counts[offset:]
        _add_column(values, cells[position], rows, starts, terms, column_sums, column_counts)
    return sums, counts


@subroutine
def _add_column(
    values: Array,
    cells: Array,
    rows: Array,
    starts: Array,
    terms: Array,
    sums: Array,
    counts: Array,
) -> None:
    width, one = np.uint64(terms.shape[1]), np.uint64(1)
    if width == 2:  # Two classes. The general loop's overhead would dominate.
        for index in range(len(terms)):
            cell = starts[index] + cells[values[rows[index]]]
            gradient, hessian = terms[index, 0], terms[index, 1]
            counts[cell] += 1
            sums[cell + cell] += gradient
            sums[cell + cell + one] += hessian
        return
    for index in range(len(terms)):
        cell = starts[index] + cells[values[rows[index]]]
        counts[cell] += 1
        for channel in range(width):
            sums[cell * width + channel] += terms[index, channel]


@kernel
def _add_by_leaf(leaves: Array, terms: Array, sums: Array) -> None:
    for row in range(len(leaves)):
        for channel in range(terms.shape[1]):
            sums[leaves[row], channel] += terms[row, channel]
