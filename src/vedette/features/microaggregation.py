"""Replaces similar rows by their median, so that no statistic of them shows a single row.

Both functions take the rows of one class, and return as many. Each group has at least
`MIN_ROWS_TO_DISCLOSE` rows and less than twice that, unless there are fewer in all.
"""

import math

import numpy as np

from vedette.features.schema import MIN_ROWS_TO_DISCLOSE, Records
from vedette.section import Array

_MAX_CHUNK_ROW_COUNT = 1 << 14
_DIRECTION_STEP_COUNT = 3


def merge_values(records: Records) -> Records:
    """Group each column on its own. That hides a row only from statistics of one column."""
    group_count = max(records.row_count // MIN_ROWS_TO_DISCLOSE, 1)
    starts = MIN_ROWS_TO_DISCLOSE * np.arange(group_count)
    sizes = np.diff(starts, append=records.row_count)
    median_ranks = np.repeat(starts + sizes // 2, sizes)
    merged = Records(*map(np.empty_like, records))
    for values, merged_values in zip(records, merged, strict=True):
        for column, merged_column in zip(values.T, merged_values.T, strict=True):
            order = column.argsort()
            merged_column[order] = column[order[median_ranks]]
    return merged


def merge_rows(records: Records) -> Records:
    """Group whole rows. That also hides them from products of columns, and loses more detail."""
    merged = Records(*map(np.empty_like, records))
    chunk_count = math.ceil(records.row_count / _MAX_CHUNK_ROW_COUNT)
    for chunk in np.array_split(np.arange(records.row_count), chunk_count):
        order, starts = _group_points(_scale_columns(records.take_rows(chunk)))
        row_indices, sizes = chunk[order], np.diff(starts, append=len(chunk))
        members = row_indices[starts[:, None] + np.arange(sizes.min())]
        for values, merged_values in zip(records, merged, strict=True):
            medians = np.sort(values[members], axis=1)[:, sizes.min() // 2]
            merged_values[row_indices] = medians.repeat(sizes, axis=0)
    return merged


def _scale_columns(records: Records) -> Array:
    """Use a log scale, or a column's largest values would determine the groups."""
    points = np.arcsinh(np.nan_to_num(np.hstack(records, dtype=np.float32)))
    return np.asarray(points / points.std(axis=0).clip(min=1e-6))


def _group_points(points: Array) -> tuple[Array, Array]:
    """Return an order of `points`, and the start of each group in it.

    Every group is halved along its approximate principal axis, until none can be.
    """
    order, starts = np.arange(len(points)), np.zeros(1, np.intp)
    while (sizes := np.diff(starts, append=len(points))).max() >= 2 * MIN_ROWS_TO_DISCLOSE:
        groups, centered = np.arange(len(starts)).repeat(sizes), points[order]
        centered -= (np.add.reduceat(centered, starts) / sizes[:, None])[groups]
        projections = centered.sum(axis=1)
        for _ in range(_DIRECTION_STEP_COUNT):
            axes = np.add.reduceat(centered * np.sign(projections)[:, None], starts)
            projections = np.vecdot(centered, axes[groups])
        order = order[np.lexsort((projections, groups))]
        halves = sizes // (2 * MIN_ROWS_TO_DISCLOSE) * MIN_ROWS_TO_DISCLOSE
        starts = np.union1d(starts, starts + halves)
    return order, starts
