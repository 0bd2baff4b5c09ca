"""Agrees on each numeric column's bin edges, from counts that sum across sites.

The first pass counts the rows on a fixed logarithmic grid. Each later pass subdivides the intervals
that hold many rows, so a narrow range far from 0 is resolved too.
"""

import numpy as np

from vedette.features.statistics import BIN_EDGES, TEMPERING_EXPONENT, assign_bins
from vedette.federation.coordinator import Federation
from vedette.federation.protections.summaries import checks, suppression
from vedette.federation.queries.preparation import SET_SPEC
from vedette.federation.query import Query, Sum, SummaryRule, Unsupported
from vedette.federation.reply_validation import ReplyContext, Shapes, expect_arrays, limit_counts
from vedette.federation.request_validation import RequestContext, expect_sections, require_valid
from vedette.federation.sensitive_sum import SensitiveSum
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.federation.traceable_rows import merge_traceable_values
from vedette.section import Array, Section

NO_PRIVACY = Unsupported("the histograms of --model boosted-trees have no noise")

_POSITIVE_GRID = BIN_EDGES[BIN_EDGES > 0][::4]
_INITIAL_GRID = np.concatenate([-_POSITIVE_GRID[::-1], [0], _POSITIVE_GRID], dtype=np.float32)
_PASS_COUNT = 9
_SUBDIVISIONS = np.array([0.25, 0.5, 0.75])
_MIN_SUBDIVIDED_ROW_COUNT = 10
_MAX_GRID_EDGE_COUNT = 1 << 13


def aggregate_bin_edges(
    federation: Federation, column_count: int, bin_count: int, is_secure: bool
) -> list[Array]:
    """Return each numeric column's edges, which divide it into at most `bin_count` bins."""
    if not column_count:
        return []
    grids = [_INITIAL_GRID] * column_count
    query = COUNT_INTERVALS.get_query(is_secure)
    counts = _aggregate_counts(federation, query, grids)
    for _ in range(_PASS_COUNT - 1):
        grids = [_refine_grid(*pair, bin_count) for pair in zip(grids, counts, strict=True)]
        counts = _aggregate_counts(federation, query, grids)
    return [_select_edges(*pair, bin_count) for pair in zip(grids, counts, strict=True)]


def _aggregate_counts(federation: Federation, query: Query, grids: list[Array]) -> list[Array]:
    """Return the row count below, between and above each column's grid edges."""
    padded = np.full((len(grids), max(map(len, grids))), np.nan, np.float32)
    for row, grid in zip(padded, grids, strict=True):
        row[: len(grid)] = grid
    total = federation.aggregate(query, grid=Section({}, {"edges": padded}))["counts"]
    return [counts[: len(grid) + 1] for counts, grid in zip(total, grids, strict=True)]


def _refine_grid(grid: Array, counts: Array, bin_count: int) -> Array:
    """Subdivide the full intervals, and merge adjacent empty ones."""
    min_count = max(counts.sum() / (2 * bin_count), _MIN_SUBDIVIDED_ROW_COUNT)
    full = np.flatnonzero(counts[1:-1] >= min_count)
    added = grid[full, None] + np.diff(grid)[full, None] * _SUBDIVISIONS
    retained = grid[(counts[:-1] > 0) | (counts[1:] > 0)]
    return np.unique(np.append(retained, added).astype(np.float32))


def _select_edges(grid: Array, counts: Array, bin_count: int) -> Array:
    """Group the occupied intervals by tempered quantiles. An edge is midway between two groups."""
    occupied = np.flatnonzero(counts)
    groups = np.arange(len(occupied))
    if len(occupied) > bin_count:
        masses = counts[occupied] ** TEMPERING_EXPONENT
        groups = ((np.cumsum(masses) - masses / 2) * (bin_count / masses.sum())).astype(int)
    boundaries = np.flatnonzero(np.diff(groups))
    return np.unique(grid[occupied[boundaries]] / 2 + grid[occupied[boundaries + 1] - 1] / 2)


def _count_intervals(site: Site, is_secure: bool, grid: Section) -> Section:
    """Without masks, the query's `SummaryRule` suppresses a networked site's counts."""
    site = site.get_extension(merge_traceable_values)
    edges, row_indices = grid.arrays["edges"], site.select_summarized_rows(normal_only=False)
    counts = [
        np.bincount(assign_bins(values[row_indices], column_edges), minlength=edges.shape[1] + 2)
        for values, column_edges in zip(site.records.numeric_features.T, edges, strict=True)
    ]
    return Section({}, {"counts": np.array(counts)[:, 1:]})  # Bin 0 holds the missing values.


def _validate_grid(context: RequestContext, grid: Section) -> None:
    edges = grid.arrays["edges"]
    require_valid(
        edges.dtype == np.float32
        and edges.shape[:-1] == (len(context.schema.numeric_columns),)
        and edges.shape[1] <= _MAX_GRID_EDGE_COUNT,
        "its edges do not match the numeric columns",
    )


def _get_count_shapes(context: ReplyContext) -> Shapes:
    grid = context.request.get("grid")
    column_count, edge_count = grid.arrays["edges"].shape if grid else (0, 0)
    return {"counts": (column_count, edge_count + 1)}


COUNT_INTERVALS = SensitiveSum.declare(
    _count_intervals,
    name="count_intervals",
    description="Histograms of the numeric columns, to agree on the trees' bins",
    validate_request=expect_sections(grid=_validate_grid),
    validate_reply=expect_arrays(limit_counts(Split.TRAIN, per_histogram=True), _get_count_shapes),
    aggregation=Sum(weighted_by=Split.TRAIN),
    privacy=NO_PRIVACY,
    requires=(SET_SPEC,),
    summary=SummaryRule(
        suppression.map_arrays(suppression.merge_small_bins),
        check=checks.create_quantile_check("counts"),
    ),
)
