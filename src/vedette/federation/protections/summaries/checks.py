"""Checks a masked sum against coarse figures of each site's summary.

A site with modified code can add any numbers to a masked sum, even negative ones that cancel the
other sites' rows. The figures form a valid reply, which is validated like an unmasked
one. A sum that matches them is therefore close to one that unmasked replies could have produced.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from vedette.features.schema import MIN_ROWS_TO_DISCLOSE
from vedette.features.statistics import (
    MIN_QUANTILE_ROW_COUNT,
    cap_highest_rows,
    compute_mean_and_covariance,
    find_last_bins,
    get_square_sums,
)
from vedette.federation.protections.robust import validation_sums
from vedette.federation.protections.robust.site_weights import ReportedCounts
from vedette.federation.query import SumCheck
from vedette.kernels.int8.linear import INT8_MAX
from vedette.scoring.calibration import compute_threshold, is_rate_measurable
from vedette.section import Array, Arrays, Section, sum_sections

_COLUMN_GROUP_COUNT, _SCORE_GROUP_COUNT = 4, 8
_MAX_ROUNDED_ROW_COUNT = MIN_ROWS_TO_DISCLOSE - 1
_MOMENT_STEP = 16
"""A site's means and standard deviations are multiples of this many INT8 steps."""


def _round_row_count(row_count: int) -> int:
    """An exact count of normal rows, subtracted from the site's size, would count the others."""
    return row_count // MIN_ROWS_TO_DISCLOSE * MIN_ROWS_TO_DISCLOSE


def _divide_ranks(row_count: int, resolves_tail: bool) -> tuple[Array, Array]:
    """Divide a histogram's rows into groups from the top, and return their sizes and median ranks.

    With `resolves_tail`, the groups start small and grow by half.
    """
    group_count = _SCORE_GROUP_COUNT if resolves_tail else _COLUMN_GROUP_COUNT
    starts, start = [], 0
    while True:
        max_size = start // 2 if resolves_tail else row_count
        size = max(min(row_count // group_count, max_size), MIN_QUANTILE_ROW_COUNT)
        if start + size > row_count:
            break
        starts.append(start)
        start += size
    sizes = np.diff([*starts, row_count])
    return sizes, np.array(starts, np.int64) + sizes // 2


def _find_rank_bins(counts: Array, ranks: Array) -> Array:
    """Return the bin of the row at each of `ranks`, where 0 is the highest row."""
    return np.asarray(len(counts) - 1 - np.cumsum(counts[::-1]).searchsorted(ranks, "right"))


def reduce_to_quantiles(histograms: Array, resolves_tail: bool) -> Array:
    """Return [histograms, bins] in which each group of `_divide_ranks` is at its median."""
    reduced = np.zeros_like(histograms)
    for counts, reduced_counts in zip(histograms, reduced, strict=True):
        sizes, ranks = _divide_ranks(_round_row_count(int(counts.sum())), resolves_tail)
        np.add.at(reduced_counts, _find_rank_bins(counts, ranks), sizes)
    return reduced


def _matches_quantiles(
    total: Arrays, figures: Mapping[str, Arrays], key: str, resolves_tail: bool
) -> bool:
    """Return True if the sum has as many rows on each side of every quantile as the sites do."""
    for index, summed in enumerate(total[key]):
        upper_steps, lower_steps = np.zeros((2, len(summed)), np.int64)
        max_row_count = 0
        for arrays in figures.values():
            counts = arrays[key][index]
            row_count = int(counts.sum())
            _, ranks = _divide_ranks(row_count, resolves_tail)
            bins = _find_rank_bins(counts, ranks)
            np.add.at(upper_steps, bins, np.diff(ranks + 1, prepend=0))
            np.add.at(lower_steps, bins[::-1], np.diff(row_count - ranks[::-1], prepend=0))
            max_row_count += max(row_count, MIN_ROWS_TO_DISCLOSE) + _MAX_ROUNDED_ROW_COUNT
        if (
            summed.sum() > max_row_count
            or (np.cumsum(summed - lower_steps) < 0).any()
            or (np.cumsum((summed - upper_steps)[::-1]) < 0).any()
        ):
            return False
    return True


def create_quantile_check(key: str) -> SumCheck:
    """Return the check of the columns' histograms in the array `key`."""

    def verify_sum(
        total: Arrays, figures: Mapping[str, Arrays], reported_counts: ReportedCounts
    ) -> Arrays | None:
        return total if _matches_quantiles(total, figures, key, resolves_tail=False) else None

    return SumCheck(
        "Four quantiles of each numeric column",
        lambda summary: {key: reduce_to_quantiles(summary[key], resolves_tail=False)},
        verify_sum,
    )


_reduce_scores = partial(reduce_to_quantiles, resolves_tail=True)


def _verify_signals(
    total: Arrays, figures: Mapping[str, Arrays], reported_counts: ReportedCounts
) -> Arrays | None:
    if not _matches_quantiles(total, figures, "cells", resolves_tail=True):
        return None
    last_bins = {name: arrays["last_bins"] for name, arrays in figures.items()}
    if np.min(list(last_bins.values())) < 0:
        return None
    weights = dict.fromkeys(figures, 1)
    return {"cells": validation_sums.clip_tails(total["cells"], last_bins, weights)}


SIGNAL_CHECK = SumCheck(
    "Quantiles of the model's outputs on normal validation rows, and their number, rounded down "
    "to a multiple of 5",
    lambda summary: {
        "cells": _reduce_scores(summary["cells"]),
        "last_bins": find_last_bins(cap_highest_rows(summary["cells"])),
    },
    _verify_signals,
)


def _verify_scores(
    total: Arrays, figures: Mapping[str, Arrays], reported_counts: ReportedCounts
) -> Arrays | None:
    """Also reject a sum from which a site must be removed, which a masked sum does not allow."""
    rate = reported_counts.settings.false_alarm_rate
    by_site = {name: arrays["scores"] for name, arrays in figures.items()}
    if not _matches_quantiles(total, figures, "scores", resolves_tail=True):
        return None
    if validation_sums.find_threshold_outliers(by_site, rate):
        return None
    # Quantiles do not bound a site's highest rows, which can decide the threshold.
    normal_counts, attack_counts = total["scores"]
    expected_threshold = compute_threshold(np.sum(list(by_site.values()), axis=0)[0], rate)
    is_raised = is_rate_measurable(normal_counts.sum(), rate) and validation_sums.loses_detections(
        attack_counts, expected_threshold, compute_threshold(normal_counts, rate)
    )
    return None if is_raised else total


SCORE_CHECK = SumCheck(
    "Quantiles of the scores of normal and of other validation rows, and the number of each, "
    "rounded down to a multiple of 5",
    lambda summary: {"scores": _reduce_scores(summary["scores"])},
    _verify_scores,
)


def _compute_means_and_variances(moments: Arrays) -> tuple[Array, Array]:
    return compute_mean_and_covariance(moments | {"products": get_square_sums(moments)})


def _round_moments(moments: Arrays) -> Arrays:
    """Return the moments of rows with rounded means, and standard deviations rounded down."""
    means, variances = _compute_means_and_variances(moments)
    means = np.minimum(np.rint(means / _MOMENT_STEP) * _MOMENT_STEP, INT8_MAX).astype(np.int64)
    stds = (np.sqrt(variances.clip(0)) // _MOMENT_STEP * _MOMENT_STEP).astype(np.int64)
    squares = np.minimum(means**2 + stds**2, INT8_MAX * means)
    row_count = np.array([_round_row_count(int(moments["rows"][0]))])
    return {"rows": row_count, "sums": row_count * means, "products": row_count * squares}


def _verify_moments(
    total: Arrays, figures: Mapping[str, Arrays], reported_counts: ReportedCounts
) -> Arrays | None:
    """A pooled variance is at least the weighted mean of the sites' variances."""
    terms = []
    for moments in figures.values():
        row_count = moments["rows"]
        site_means, site_variances = _compute_means_and_variances(moments)
        sums = {"means": row_count * site_means, "variances": row_count * site_variances}
        terms.append(Section({}, sums | {"rows": row_count}))
    expected = sum_sections(terms)
    means, variances = _compute_means_and_variances(total)
    total_row_count = max(int(total["rows"][0]), 1)
    rounded_count = total["rows"][0] - expected["rows"][0]
    # The rows that rounding omits from the figures can have any inputs.
    excess_means = means - expected["means"] / total_row_count
    max_excess = _MOMENT_STEP / 2 + INT8_MAX * rounded_count / total_row_count
    is_consistent = (
        0 <= rounded_count <= _MAX_ROUNDED_ROW_COUNT * len(figures)
        and ((excess_means >= -_MOMENT_STEP / 2 - 1e-6) & (excess_means <= max_excess + 1e-6)).all()
        and (variances + 1 >= expected["variances"] / total_row_count).all()
    )
    return total if is_consistent else None


MOMENT_CHECK = SumCheck(
    "Each encoded input's mean and standard deviation, to an eighth of its range",
    _round_moments,
    _verify_moments,
)
