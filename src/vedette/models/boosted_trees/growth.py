"""Grows one tree from summed histograms, with one exchange per level and one for the leaves."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vedette.features.schema import MIN_ROWS_TO_DISCLOSE
from vedette.kernels.jit import kernel, subroutine
from vedette.models.boosted_trees.forest import MAX_BIN_COUNT, Forest, Splits
from vedette.models.boosted_trees.gradients import FIXED_POINT_SCALE, HISTOGRAM_UNIT, SplitSearch
from vedette.section import Array, Arrays

MAX_HISTOGRAM_VALUES = 1 << 19
"""In one reply. A wider table has a smaller fraction of its columns searched."""
MAX_SEARCHED_CLASSES = 16
"""With more classes, each tree's splits are chosen for a sample. Its leaves update all classes."""

_MIN_SEARCHED_COLUMNS = 4
_SEARCHED_THRESHOLD_COUNT = 12
"""Of a numeric column. Each level samples its own, so that the forest can use every bin edge."""
_MAX_NEWTON_STEP = 4.0
"""A rare class has a Hessian near 0, so its unclipped step would overshoot."""
_MIN_GAIN, _MIN_EXACT_GAIN = 0.3, 1e-3
"""Twice a split's loss reduction, in nats. A smaller one fits noise, and costs two histograms."""

type HistogramSource = Callable[[Splits, SplitSearch], Arrays]
type LeafSource = Callable[[Splits], Arrays]
"""Both return no arrays if no site replied."""


@dataclass(frozen=True)
class TreeGrower:
    bin_counts: Array
    leaf_count: int
    depth: int
    learning_rate: float
    l2: float
    column_fraction: float
    is_exact: bool
    """Search every bin edge with unrounded sums, and accept a split of nearly any gain."""

    def add_tree(
        self,
        forest: Forest,
        sum_histograms: HistogramSource,
        sum_leaves: LeafSource,
        rng: np.random.Generator,
    ) -> Forest:
        """Return `forest` with one more tree, or unchanged if no site replied."""
        splits = self._find_splits(forest, sum_histograms, rng)
        if not (total := sum_leaves(splits)):
            return forest
        gradients, hessians = np.moveaxis(total["sums"] / FIXED_POINT_SCALE, -1, 0)
        steps = (-gradients / (hessians + self.l2)).clip(-_MAX_NEWTON_STEP, _MAX_NEWTON_STEP)
        # All classes step at once, which would otherwise overshoot (Friedman, 2001).
        damping = 1 - 1 / steps.shape[1]
        return forest.append_tree(splits, self.learning_rate * damping * steps)

    def _find_splits(
        self, forest: Forest, sum_histograms: HistogramSource, rng: np.random.Generator
    ) -> Splits:
        class_count = forest.leaf_values.shape[1]
        # The gradients of two classes differ only in their sign.
        classes = np.sort(rng.permutation(class_count)[:MAX_SEARCHED_CLASSES])
        classes = classes[1:] if class_count == 2 else classes
        rows: list[tuple[int, int, int, int]] = []
        priorities = {0: 0.0}
        for level in range(self.depth):
            width = math.ceil((self.leaf_count - 1 - len(rows)) / (self.depth - level))
            leaves = np.array(sorted(priorities, key=lambda leaf: -priorities[leaf])[:width])
            if not len(leaves):
                break
            search = self._sample_search(leaves, classes, len(forest.edge_counts), rng)
            if not (total := sum_histograms(Splits.from_rows(rows), search)):
                break
            gains, candidates, masses = _search_splits(
                total["sums"],
                total["counts"],
                search.count_cells(),
                search.columns < len(forest.edge_counts),
                self.l2,
                MIN_ROWS_TO_DISCLOSE,
            )
            for index, leaf in enumerate(leaves.tolist()):
                del priorities[leaf]
                if gains[index] > (_MIN_EXACT_GAIN if self.is_exact else _MIN_GAIN):
                    position, first_cell, last_cell = candidates[index]
                    column = search.columns[position]
                    cells = search.cells[position, : self.bin_counts[column]]
                    first_bin, end_bin = cells.searchsorted([first_cell, last_cell + 1])
                    rows.append((column, leaf, first_bin, end_bin - 1))
                    priorities[leaf], priorities[len(rows)] = masses[index]
        return Splits.from_rows(rows)

    def _sample_search(
        self, leaves: Array, classes: Array, numeric_count: int, rng: np.random.Generator
    ) -> SplitSearch:
        """Sample columns, and group their numeric bins into cells at a random offset."""
        count = max(round(self.column_fraction * len(self.bin_counts)), _MIN_SEARCHED_COLUMNS)
        columns = rng.permutation(len(self.bin_counts))[:count]
        last_bins = self.bin_counts[columns, None] - 1
        cells = np.minimum(np.arange(MAX_BIN_COUNT), last_bins)
        if not self.is_exact:
            is_numeric = columns[:, None] < numeric_count
            strides = np.maximum(is_numeric * last_bins / _SEARCHED_THRESHOLD_COUNT, 1)
            cells = np.ceil((cells + rng.random(strides.shape) * (strides - 1)) / strides)
            cells[:, 0] = 0  # The missing values have their own cell.
        sizes = 2 * len(leaves) * len(classes) * np.cumsum(cells[:, -1] + 1)
        count = max(int(np.count_nonzero(sizes <= MAX_HISTOGRAM_VALUES)), 1)
        # The first column wins a tie.
        order = columns[:count].argsort() if self.is_exact else slice(count)
        unit = 1 if self.is_exact else HISTOGRAM_UNIT
        return SplitSearch(leaves, columns[order], classes, cells[order].astype(np.uint8), unit)


@subroutine
def _compute_loss_reduction(gradient: float, hessian: float, l2: float) -> float:
    """Return twice the second-order loss reduction of a leaf's clipped Newton step."""
    step = min(abs(gradient) / (hessian + l2), _MAX_NEWTON_STEP)
    return step * (2 * abs(gradient) - step * (hessian + l2))


@kernel
def _search_splits(
    sums: Array, counts: Array, bin_counts: Array, is_numeric: Array, l2: float, min_row_count: int
) -> tuple[Array, Array, Array]:
    """Return each leaf's best gain, its column position and bin range, and each side's Hessian.

    Each side needs `min_row_count` rows, since even a secure sum discloses a node of one row.
    """
    leaf_count, _, class_count, _ = sums.shape
    gains, masses = np.zeros(leaf_count), np.zeros((leaf_count, 2))
    candidates = np.zeros((leaf_count, 3), np.int64)
    prefixes = np.zeros((bin_counts.max() + 1, class_count, 2))
    count_prefixes = np.zeros(len(prefixes), np.int64)
    for leaf in range(leaf_count):
        offset = 0
        for position in range(len(bin_counts)):
            bin_count = bin_counts[position]
            is_occupied = counts[leaf, offset : offset + bin_count] > 0
            for bin_index in range(bin_count):
                row_count = counts[leaf, offset + bin_index]
                count_prefixes[bin_index + 1] = count_prefixes[bin_index] + row_count
                for index in range(class_count):
                    for order in range(2):
                        value = sums[leaf, offset + bin_index, index, order] / FIXED_POINT_SCALE
                        previous = prefixes[bin_index, index, order]
                        prefixes[bin_index + 1, index, order] = previous + value
            offset += bin_count
            total, parent_reduction = prefixes[bin_count], 0.0
            for index in range(class_count):
                parent_reduction += _compute_loss_reduction(total[index, 0], total[index, 1], l2)
            for last_bin in range(int(is_numeric[position]), bin_count):
                if not is_occupied[last_bin]:
                    continue
                # The second variant moves the missing values, or keeps only one category.
                has_variant = is_occupied[0] if is_numeric[position] else last_bin > 0
                for variant in range(1 + has_variant):
                    first_bin = variant * (1 if is_numeric[position] else last_bin)
                    kept_count = count_prefixes[last_bin + 1] - count_prefixes[first_bin]
                    if min(kept_count, count_prefixes[bin_count] - kept_count) < min_row_count:
                        continue
                    gain, kept_mass, moved_mass = -parent_reduction, 0.0, 0.0
                    for index in range(class_count):
                        gradient = prefixes[last_bin + 1, index, 0] - prefixes[first_bin, index, 0]
                        hessian = prefixes[last_bin + 1, index, 1] - prefixes[first_bin, index, 1]
                        moved_hessian = total[index, 1] - hessian
                        gain += _compute_loss_reduction(gradient, hessian, l2)
                        gain += _compute_loss_reduction(
                            total[index, 0] - gradient, moved_hessian, l2
                        )
                        kept_mass, moved_mass = kept_mass + hessian, moved_mass + moved_hessian
                    if gain > gains[leaf]:
                        if is_numeric[position] and not has_variant:
                            # No value was missing in training, so one goes with the majority.
                            first_bin = int(moved_mass > kept_mass)
                        gains[leaf] = gain
                        masses[leaf, 0], masses[leaf, 1] = kept_mass, moved_mass
                        candidates[leaf, 0], candidates[leaf, 1] = position, first_bin
                        candidates[leaf, 2] = last_bin
    return gains, candidates, masses
