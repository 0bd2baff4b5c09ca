"""A bounded sample of a stream of rows: uniform, plus further rows of each rare label.

Each row gets a pseudorandom priority that is independent of its values, and so of its split. A
label retains the rows whose priorities are up to its cutoff, which is never below the uniform rate.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from vedette.features.audit import hash_uint64
from vedette.features.labels import count_labels
from vedette.section import Array

_UNIFORM_FRACTION, _RARE_FRACTION = 0.7, 0.2
"""Of the row limit. The remainder is for the rows that arrive until the next compaction."""
_PRIORITY_SALT = 0x9E3779B97F4A7C15


def compute_priorities(keys: Array) -> Array:
    """Hash integer `keys` to [0, 1). Rows with equal keys are sampled together."""
    return np.asarray((hash_uint64(keys.astype(np.uint64), _PRIORITY_SALT) >> 11) * 2.0**-53)


@dataclass(frozen=True)
class RowSample:
    """How the rows in memory relate to those of the input."""

    max_row_count: int
    rate: float
    """The rows whose priorities are up to this are a uniform sample. 1 means all of the input."""
    priorities: Array
    weights: Array
    """The number of input rows that each row represents."""

    @property
    def is_complete(self) -> bool:
        return self.rate == 1

    def take_rows(self, row_indices: Array) -> RowSample:
        return replace(
            self, priorities=self.priorities[row_indices], weights=self.weights[row_indices]
        )

    def reduce_rows(self, labels: pl.Series, max_row_count: int) -> tuple[Array, RowSample]:
        """Return the indices of a smaller sample of these rows, and that sample."""
        labels = _fill_labels(labels)
        rate, cutoffs = _compute_cutoffs(labels, self.priorities, self.rate, max_row_count)
        indices = np.flatnonzero(self.priorities <= _map_labels(labels, cutoffs))
        rows = pl.DataFrame({"label": labels, "weight": self.weights})
        input_counts = dict(rows.group_by("label").sum().rows())
        weights = _compute_weights(labels.gather(indices), input_counts)
        return indices, RowSample(self.max_row_count, rate, self.priorities[indices], weights)

    @classmethod
    def concatenate(cls, samples: Sequence[RowSample]) -> RowSample:
        """If the rates of `samples` differ, the result is uniform only after `reduce_rows`."""
        return cls(
            samples[0].max_row_count,
            min(sample.rate for sample in samples),
            np.concatenate([sample.priorities for sample in samples]),
            np.concatenate([sample.weights for sample in samples]),
        )


class RowSampler:
    """Decides which rows of a stream its caller retains. Up to `max_row_count`, that is all."""

    def __init__(self, max_row_count: int, block_row_count: int = 1) -> None:
        """Blocks of `block_row_count` consecutive rows are sampled together."""
        self._max_row_count, self._block_row_count = max_row_count, block_row_count
        self._rate = 1.0
        self._cutoffs: dict[str, float] = {}
        self._input_counts: Counter[str] = Counter()
        self._rows = pl.DataFrame(schema={"label": pl.String, "priority": pl.Float64})

    def select_rows(self, labels: pl.Series, keys: Array | None = None) -> Array:
        """Return a mask of the next batch's rows to retain. `keys` overrides the blocks."""
        if keys is None:
            keys = (self._input_counts.total() + np.arange(len(labels))) // self._block_row_count
        labels, priorities = _fill_labels(labels), compute_priorities(keys)
        self._input_counts.update(dict(labels.value_counts().rows()))
        is_selected = priorities <= _map_labels(labels, self._cutoffs)
        rows = pl.DataFrame({"label": labels, "priority": priorities})
        self._rows.vstack(rows.filter(is_selected), in_place=True)
        return np.asarray(is_selected)

    def compact_rows(self, label_name: str) -> Array | None:
        """If too many rows are retained, return a mask of those that remain."""
        if self._rows.height <= self._max_row_count:
            return None
        labels, priorities = self._rows["label"], self._rows["priority"].to_numpy()
        count_labels(labels.alias(label_name))  # Rejects a column of too many distinct values.
        self._rate, self._cutoffs = _compute_cutoffs(
            labels, priorities, self._rate, self._max_row_count
        )
        is_retained = priorities <= _map_labels(labels, self._cutoffs)
        self._rows = self._rows.filter(is_retained)
        return np.asarray(is_retained)

    def create_sample(self) -> RowSample:
        weights = _compute_weights(self._rows["label"], self._input_counts)
        priorities = self._rows["priority"].to_numpy()
        return RowSample(self._max_row_count, self._rate, priorities, weights)


def compute_row_cap(row_counts: Sequence[int], max_total: int) -> int:
    """Return the largest cap on each of `row_counts` under which they sum to `max_total`."""
    remaining = max_total
    for index, row_count in enumerate(sorted(row_counts)):
        if row_count > (cap := remaining // (len(row_counts) - index)):
            return max(cap, 1)
        remaining -= row_count
    return max_total


def _compute_cutoffs(
    labels: pl.Series, priorities: Array, rate: float, max_row_count: int
) -> tuple[float, dict[str, float]]:
    """Return the uniform rate, which is at most `rate`, and each label's cutoff."""
    if (uniform_count := int(_UNIFORM_FRACTION * max_row_count)) < len(priorities):
        rate = min(rate, float(np.partition(priorities, uniform_count)[uniform_count]))
    min_count = max(int(_RARE_FRACTION * max_row_count / labels.n_unique()), 1)
    cutoff = pl.col("priority").bottom_k(min_count).max().clip(rate)
    rows = pl.DataFrame({"label": labels, "priority": priorities})
    cutoffs = rows.group_by("label").agg(pl.when(pl.len() >= min_count).then(cutoff).otherwise(1.0))
    return rate, dict(cutoffs.rows())


def _compute_weights(labels: pl.Series, input_counts: Mapping[str, float]) -> Array:
    weights = {label: input_counts[label] / count for label, count in labels.value_counts().rows()}
    return _map_labels(labels, weights)


def _map_labels(labels: pl.Series, values: Mapping[str, float]) -> Array:
    """Return each row's entry in `values`, or 1."""
    return labels.replace_strict(dict(values), default=1.0, return_dtype=pl.Float64).to_numpy()


def _fill_labels(labels: pl.Series) -> pl.Series:
    return labels.cast(pl.String).fill_null("").alias("label")
