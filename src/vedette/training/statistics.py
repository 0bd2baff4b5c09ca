"""Aggregates vocabularies, histograms and contingency tables across sites."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from vedette.features.audit import get_quantile_levels
from vedette.features.schema import Schema, merge_vocabulary
from vedette.features.statistics import (
    TEMPERING_EXPONENT,
    Histogram,
    NumericDistributions,
    compute_origin_shift,
)
from vedette.federation.coordinator import Federation
from vedette.federation.queries.preparation import (
    COUNT_NUMBERS,
    COUNT_VALUES,
    CROSS_TABULATE,
    LIST_VALUES,
    SET_SCHEMA,
    send_value_site_counts,
)
from vedette.section import Array, Arrays, Section

_MAX_ORIGIN_PASSES = 4
_MAX_CANDIDATE_COUNT = 1 << 16

_MIN_MAGNITUDE = 4096
_MIN_CLUSTER_FRACTION = 0.2
_MAX_CLUSTER_PASSES = 14
"""A pass resolves at least 4 more of float64's 53 significant bits."""


def aggregate_vocabularies(
    federation: Federation, names: Sequence[str]
) -> dict[str, tuple[str, ...]]:
    """Return each column's vocabulary. Sites list their values, and then sum their counts."""
    if not names:
        return {}
    columns = Section({"names": list(names)})
    site_counts: list[Counter[str]] = [Counter() for _ in names]
    for _, reply in federation.send(LIST_VALUES, {"columns": columns}):
        for name, counter in zip(names, site_counts, strict=True):
            counter.update(set(reply.metadata[name]))
    candidates = [
        sorted(counter, key=lambda value: (-counter[value], value))[:_MAX_CANDIDATE_COUNT]
        for counter in site_counts
    ]
    values = Section({"lists": candidates})
    total = federation.aggregate(COUNT_VALUES, columns=columns, values=values)
    vocabularies, value_site_counts = {}, {}
    for index, name in enumerate(names):
        pairs = zip(candidates[index], total[str(index)].tolist(), strict=True)
        row_counts = {value: count for value, count in pairs if count > 0}
        vocabularies[name] = merge_vocabulary([row_counts])
        value_site_counts[name] = {value: site_counts[index][value] for value in vocabularies[name]}
    send_value_site_counts(federation, value_site_counts)
    return vocabularies


def estimate_distributions(
    federation: Federation, schema: Schema, refine: bool = True
) -> NumericDistributions:
    """Pool the columns' histograms. `refine` moves each origin until the grid resolves it."""
    origins = shifts = np.zeros(len(schema.numeric_columns))
    for _ in range(_MAX_ORIGIN_PASSES):
        origins = origins + shifts
        total = aggregate_histograms(federation, origins)
        shifts = np.array([compute_origin_shift(bin_counts) for bin_counts in total["cells"]])
        if not (refine and shifts.any()):
            break
    return NumericDistributions.from_counts(total, origins)


def aggregate_histograms(
    federation: Federation, origins: Array, normal_only: bool = False
) -> Arrays:
    grid = Section({"normal_only": normal_only}, {"origins": origins})
    return federation.aggregate(COUNT_NUMBERS, grid=grid)


def aggregate_contingency_tables(
    federation: Federation, schema: Schema, distributions: NumericDistributions
) -> Arrays:
    """Return counts [values, classes] by column name."""
    row_count = max((int(column.counts.sum()) for column in distributions.histograms), default=0)
    levels = get_quantile_levels(row_count)
    edges = distributions.compute_quantiles(levels, TEMPERING_EXPONENT).astype(np.float32)
    total = federation.aggregate(CROSS_TABULATE, bins=Section({}, {"edges": edges}))
    return {name: total[str(index)] for index, name in enumerate(schema.columns)}


def cross_tabulate_clusters(
    federation: Federation, schema: Schema, column_distributions: NumericDistributions
) -> Arrays:
    """Return counts [bins, classes] by name for the columns that cluster at a large value.

    Sites subtract a common offset before rounding to float32, and send only histograms. The caller
    must have the sites adopt its schema again.
    """
    modes = (
        _find_mode(column, _MIN_MAGNITUDE, np.inf) for column in column_distributions.histograms
    )
    offset_by_name = {
        name: mode for name, mode in zip(schema.numeric_columns, modes, strict=True) if mode
    }
    if not offset_by_name:
        return {}
    offsets = steps = np.array(list(offset_by_name.values()))
    for _ in range(_MAX_CLUSTER_PASSES):
        centered = Schema(tuple(offset_by_name), {}, tuple(offsets.tolist()))
        federation.broadcast(SET_SCHEMA, schema=centered.to_section())
        residuals = estimate_distributions(federation, centered, refine=False)
        # A bin is at most 1/16 of its value wide, so other clusters lie beyond this limit.
        limits = np.abs(steps) / 8
        pairs = zip(residuals.histograms, limits, strict=True)
        steps = np.array([_find_mode(column, 0, limit) for column, limit in pairs])
        if not steps.any():
            break
        offsets = offsets + steps
    return aggregate_contingency_tables(federation, centered, residuals)


def _find_mode(column: Histogram, min_magnitude: float, max_magnitude: float) -> float:
    """Return the value of the fullest bin in the range of magnitudes, or 0 if it has few rows."""
    magnitudes = np.abs(column.values)
    counts = column.counts * ((min_magnitude <= magnitudes) & (magnitudes <= max_magnitude))
    is_cluster = counts.max() >= _MIN_CLUSTER_FRACTION * column.counts.sum()
    return float(column.values[counts.argmax()]) if is_cluster else 0.0
