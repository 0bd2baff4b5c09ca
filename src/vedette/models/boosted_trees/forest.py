"""The stored format of boosted trees, and the kernels that training and scoring share.

A tree is a sequence of splits. All rows start in leaf 0. Split `s` moves the rows of its parent
leaf whose bin is outside a range to the new leaf `s + 1`. That needs no branch, so a split is
applied to a whole SIMD register of rows at once. Each leaf holds one value for each class.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from vedette.features.schema import Records
from vedette.kernels.int8.linear import INT8_MAX
from vedette.kernels.jit import inline_subroutine, kernel, subroutine
from vedette.kernels.simd import copy_aligned, create_vector_loader, store_vector
from vedette.section import Array, Arrays
from vedette.storage.validation import ModelInputSpec, SectionValidator

MAX_BIN_COUNT = MAX_LEAF_COUNT = 256
MAX_EDGE_COUNT = MAX_BIN_COUNT - 2
"""A numeric column's bin is 0 for NaN, and otherwise 1 + the number of edges <= the value."""

_MAX_LEAF_SCALE = 1e3
_BLOCK_ROW_COUNT = 2048
_TREES_PER_PASS = 4
_LANE_COUNT = _EDGES_PER_PASS = 8
_load_lanes = create_vector_loader(_LANE_COUNT)

type _Rule = tuple[np.uint8, np.uint8, np.uint8, np.uint8]
"""A split's parent leaf, its first bin, the number of further bins that stay, and its new leaf."""


class Splits(NamedTuple):
    columns: Array
    """uint16 [splits]. It indexes the numeric columns followed by the categorical ones."""
    rules: Array
    """uint8 [splits, 3]: the parent leaf, and the first and the last bin that stay in it."""

    @classmethod
    def from_rows(cls, rows: Sequence[tuple[int, int, int, int]]) -> Self:
        """Build from each split's column followed by its rule."""
        table = np.reshape(rows, (-1, 4))
        return cls(table[:, 0].astype(np.uint16), table[:, 1:].astype(np.uint8))


class Forest(NamedTuple):
    """The field names are stored keys. The splits and leaves of all trees are concatenated."""

    edges: Array
    """float32, concatenated over the numeric columns."""
    edge_counts: Array
    split_counts: Array
    """[trees]. A tree has one more leaf than splits."""
    split_columns: Array
    split_rules: Array
    leaf_values: Array
    """int8 [leaves, classes]."""
    leaf_scales: Array
    """[trees]: the logit that a leaf value of 1 represents."""

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        # Writable arrays, so that Numba compiles one signature for loaded and for new forests.
        fields = (arrays[key] for key in cls._fields)
        return cls(*(values if values.flags.carray else values.copy() for values in fields))

    @classmethod
    def from_edges(cls, column_edges: Sequence[Array], class_count: int) -> Self:
        """Return a forest without trees."""
        return cls(
            np.concatenate([np.empty(0), *column_edges], dtype=np.float32),
            np.array(list(map(len, column_edges)), np.int32),
            np.empty(0, np.int32),
            *Splits.from_rows([]),
            np.empty((0, class_count), np.int8),
            np.empty(0, np.float32),
        )

    def to_arrays(self) -> Arrays:
        return self._asdict()

    @property
    def tree_count(self) -> int:
        return len(self.split_counts)

    @property
    def leaf_tree_indices(self) -> Array:
        return np.repeat(np.arange(self.tree_count), self.split_counts + 1)

    def list_trees(self) -> list[tuple[Splits, slice]]:
        """Return each tree's splits, and the slice of its leaves."""
        bounds = pairwise(np.cumsum([0, *self.split_counts]).tolist())
        return [
            (
                Splits(self.split_columns[start:stop], self.split_rules[start:stop]),
                slice(start + index, stop + index + 1),
            )
            for index, (start, stop) in enumerate(bounds)
        ]

    def append_tree(self, splits: Splits, leaf_logits: Array) -> Self:
        """Return the forest with one more tree, whose `leaf_logits` are rounded to INT8."""
        scale = np.float32(max(np.abs(leaf_logits).max(), 1e-9) / INT8_MAX)
        return self._replace(
            split_counts=np.append(self.split_counts, np.int32(len(splits.columns))),
            split_columns=np.concatenate([self.split_columns, splits.columns]),
            split_rules=np.concatenate([self.split_rules, splits.rules]),
            leaf_values=np.vstack([self.leaf_values, np.rint(leaf_logits / scale).astype(np.int8)]),
            leaf_scales=np.append(self.leaf_scales, scale),
        )

    def drop_first_trees(self, tree_count: int) -> Self:
        split_count = self.split_counts[:tree_count].sum()
        return self._replace(
            split_counts=self.split_counts[tree_count:],
            split_columns=self.split_columns[split_count:],
            split_rules=self.split_rules[split_count:],
            leaf_values=self.leaf_values[split_count + tree_count :],
            leaf_scales=self.leaf_scales[tree_count:],
        )

    def drop_unused_edges(self) -> Self:
        """Return an equivalent forest with only the edges that a split compares with."""
        edge_counts, rules = self.edge_counts, self.split_rules.copy()
        is_numeric = self.split_columns < len(edge_counts)
        columns = self.split_columns[is_numeric]
        starts, last_bins = np.cumsum([0, *edge_counts]), rules[is_numeric, 2]
        # A split that keeps every number has no edge. It then ranks after the column's edges.
        edge_indices = starts[columns] + np.minimum(last_bins - 1, edge_counts[columns])
        used = np.unique(edge_indices[last_bins <= edge_counts[columns]])
        used_starts = np.searchsorted(used, starts)
        rules[is_numeric, 2] = np.searchsorted(used, edge_indices) - used_starts[columns] + 1
        used_counts = np.diff(used_starts).astype(np.int32)
        return self._replace(edges=self.edges[used], edge_counts=used_counts, split_rules=rules)

    def extends(self, other: Forest) -> bool:
        """Return True if this forest has the bins of `other`, and starts with its trees."""
        return other is self or all(
            own[: len(prefix)].tobytes() == prefix.tobytes()
            for own, prefix in zip(self, other, strict=True)
        )

    def compute_leaf_logits(self) -> Array:
        scales = np.repeat(self.leaf_scales, self.split_counts + 1)
        return np.asarray(self.leaf_values * scales[:, None])

    def assign_bins(self, records: Records) -> Array:
        """Return uint8 [columns, rows]. A category's bin is its code, or 0 if that is too large."""
        numbers, codes = records.to_column_major()
        bins = np.empty((len(numbers) + len(codes), records.row_count), np.uint8)
        _count_edges(numbers, self.edges, self.edge_counts, bins)
        bins[len(numbers) :] = codes * (codes < MAX_BIN_COUNT)
        return bins

    def add_outputs(self, bins: Array, leaf_outputs: Array, outputs: Array) -> None:
        """Add each row's `leaf_outputs` of every tree to `outputs`. Both are from `pad_outputs`."""
        _add_leaf_outputs(
            bins, self.split_counts, self.split_columns, self.split_rules, leaf_outputs, outputs
        )


def count_bins(edge_counts: Array, vocabulary_sizes: Sequence[int]) -> Array:
    """Return each column's bin count."""
    category_bin_counts = np.minimum(np.array(vocabulary_sizes, np.int64), MAX_BIN_COUNT)
    return np.concatenate([edge_counts + 2, category_bin_counts])


def pad_outputs(values: Array) -> Array:
    """Return an aligned float32 copy of [rows, outputs], whose rows fill whole SIMD vectors."""
    row_count, output_count = values.shape
    width = -(-output_count // _LANE_COUNT) * _LANE_COUNT
    padded = copy_aligned(np.zeros((row_count, width), np.float32))
    padded[:, :output_count] = values
    return padded


def assign_leaves(bins: Array, splits: Splits) -> Array:
    """Return the leaf index of each row of `bins` in one tree."""
    leaves = np.empty(bins.shape[1], np.uint8)
    _assign_leaves(bins, *splits, leaves)
    return leaves


def validate_forest(
    validator: SectionValidator, input_spec: ModelInputSpec, class_count: int
) -> Forest:
    """Return the forest in an untrusted section, or raise `InvalidSectionError`."""
    validator.require_condition(input_spec.dtype == "float32", "architecture")
    numeric_count = input_spec.numeric_feature_count
    edge_counts = validator.require_array_in_range(
        "edge_counts", "int32", numeric_count, 0, MAX_EDGE_COUNT + 1
    )
    edges = validator.require_array("edges", "float32", edge_counts.sum())
    is_same_column = np.diff(np.repeat(np.arange(numeric_count), edge_counts)) == 0
    validator.require_condition((edges[:-1] < edges[1:])[is_same_column], "edges")

    split_counts = validator.require_array_in_range(
        "split_counts", "int32", None, 0, MAX_LEAF_COUNT
    )
    tree_count, split_count = len(split_counts), int(split_counts.sum())
    column_count = numeric_count + len(input_spec.vocabulary_sizes)
    columns = validator.require_array_in_range(
        "split_columns", "uint16", split_count, 0, column_count
    )
    parents, first_bins, last_bins = validator.require_array(
        "split_rules", "uint8", split_count, 3
    ).T
    first_splits = np.repeat(np.cumsum(split_counts) - split_counts, split_counts)
    # A numeric split is a threshold. A categorical one keeps one code, or the first few.
    is_valid_range = np.where(
        columns < numeric_count,
        (first_bins <= 1) & (last_bins >= 1),
        (first_bins == 0) | (first_bins == last_bins),
    )
    is_valid_parent = parents <= np.arange(split_count) - first_splits
    validator.require_condition(is_valid_range & is_valid_parent, "split_rules")

    validator.require_array("leaf_values", "int8", split_count + tree_count, class_count)
    scales = validator.require_array("leaf_scales", "float32", tree_count)
    validator.require_condition(np.abs(scales) <= _MAX_LEAF_SCALE, "leaf_scales")
    return Forest.from_arrays(validator.arrays)


@kernel
def _count_edges(numbers: Array, edges: Array, edge_counts: Array, bins: Array) -> None:
    """Write the bins of `numbers` [columns, rows]. SIMD comparisons beat a binary search."""
    group = np.empty(_EDGES_PER_PASS, np.float32)
    counts = np.empty(numbers.shape[1], np.int32)
    start = 0
    for column in range(len(numbers)):
        values, stop = numbers[column], start + edge_counts[column]
        for row in range(len(values)):
            counts[row] = values[row] == values[row]
        for first in range(start, stop, _EDGES_PER_PASS):
            for index in range(_EDGES_PER_PASS):
                group[index] = edges[first + index] if first + index < stop else np.nan
            for row in range(len(values)):
                count = counts[row]
                for index in range(_EDGES_PER_PASS):
                    count = np.int32(count + (values[row] >= group[index]))
                counts[row] = count
        for row in range(len(values)):
            bins[column, row] = counts[row]
        start = stop


@inline_subroutine
def _read_rule(rules: Array, split: int) -> _Rule:
    span = np.uint8(rules[split, 2] - rules[split, 1])
    return rules[split, 0], rules[split, 1], span, np.uint8(split + 1)


@inline_subroutine
def _apply_rule(rule: _Rule, value: np.uint8, leaf: np.uint8) -> np.uint8:
    parent, first_bin, span, new_leaf = rule
    return new_leaf if (leaf == parent) & (np.uint8(value - first_bin) > span) else leaf


@subroutine
def _apply_splits(bins: Array, start: int, columns: Array, rules: Array, leaves: Array) -> None:
    """Write one tree's leaf indices for the `len(leaves)` rows from `start`."""
    for row in range(len(leaves)):
        leaves[row] = 0
    # Two splits per pass halve the loads and stores. Repeating the last split changes nothing.
    for first in range(0, len(columns), 2):
        second = min(first + 1, len(columns) - 1)
        first_values, second_values = bins[columns[first]][start:], bins[columns[second]][start:]
        first_rule, second_rule = _read_rule(rules, first), _read_rule(rules, second)
        for row in range(len(leaves)):
            leaf = _apply_rule(first_rule, first_values[row], leaves[row])
            # `max` keeps the store unconditional, without which the loop is not vectorized.
            leaves[row] = max(leaf, _apply_rule(second_rule, second_values[row], leaf))


@kernel
def _assign_leaves(bins: Array, columns: Array, rules: Array, leaves: Array) -> None:
    _apply_splits(bins, 0, columns, rules, leaves)


@kernel
def _add_leaf_outputs(
    bins: Array,
    split_counts: Array,
    columns: Array,
    rules: Array,
    leaf_outputs: Array,
    outputs: Array,
) -> None:
    buffer = np.empty((_TREES_PER_PASS, _BLOCK_ROW_COUNT), np.uint8)
    first_leaves = np.empty(_TREES_PER_PASS, np.uint64)
    for start in range(0, len(outputs), _BLOCK_ROW_COUNT):
        block = outputs[start : start + _BLOCK_ROW_COUNT]
        tree = first = 0
        while tree < len(split_counts):
            tree_count = _TREES_PER_PASS if tree + _TREES_PER_PASS <= len(split_counts) else 1
            for index in range(tree_count):
                stop = first + split_counts[tree]
                leaves = buffer[index][: len(block)]
                _apply_splits(bins, start, columns[first:stop], rules[first:stop], leaves)
                first_leaves[index], first, tree = first + tree, stop, tree + 1
            if tree_count == 1:  # A constant count unrolls the inlined loop.
                _add_trees(buffer, first_leaves, 1, leaf_outputs, block)
            else:
                _add_trees(buffer, first_leaves, _TREES_PER_PASS, leaf_outputs, block)


@inline_subroutine
def _add_trees(
    leaves: Array, first_leaves: Array, tree_count: int, leaf_outputs: Array, outputs: Array
) -> None:
    """Add the trees in order, so that the rounding does not depend on `tree_count`."""
    for lane in range(0, outputs.shape[1], _LANE_COUNT):
        for row in range(len(outputs)):
            total = _load_lanes(outputs, row, lane)
            for index in range(tree_count):
                total += _load_lanes(leaf_outputs, first_leaves[index] + leaves[index, row], lane)
            store_vector(total, outputs, row, lane)
