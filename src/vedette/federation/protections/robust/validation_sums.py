"""Sums validation statistics while limiting each site's influence.

With a plain sum, one site's loss could select the best round or end the run, and a site with 1% of
the rows could set the threshold for a false alarm rate of 1%.
"""

from collections.abc import Mapping

import numpy as np

from vedette.features.schema import MIN_ROWS_TO_DISCLOSE
from vedette.features.statistics import cap_highest_rows, find_last_bins
from vedette.federation.protections.robust.site_weights import ReportedCounts, get_byzantine_count
from vedette.federation.splits import Split
from vedette.scoring.calibration import (
    SCORE_BIN_COUNT,
    compute_threshold,
    count_scores_above,
    is_rate_measurable,
)
from vedette.section import Array

_LOSS_MARGIN = 2.0
_TAIL_FRACTION = 0.01
_MAX_RECALL_LOSS = 0.25


def combine_validation_sums(by_site: dict[str, Array], reported_counts: ReportedCounts) -> Array:
    stacked = _stack_by_name(by_site)
    return sum_with_clipped_errors(stacked) if reported_counts.is_bounded else stacked.sum(axis=0)


def combine_signals(by_site: dict[str, Array], reported_counts: ReportedCounts) -> Array:
    total: Array = _stack_by_name(by_site).sum(axis=0)
    if not reported_counts.is_bounded:
        return total
    multipliers = reported_counts.get_multipliers(Split.VALIDATION)
    last_bins = {
        name: find_last_bins(cap_highest_rows(counts // multipliers[name]))
        for name, counts in by_site.items()
    }
    return clip_tails(total, last_bins, multipliers)


def combine_scores(by_site: dict[str, Array], reported_counts: ReportedCounts) -> Array:
    """Sum the score histograms, without those of sites that would hide the others' attacks."""
    rate = reported_counts.settings.false_alarm_rate
    for name in find_threshold_outliers(by_site, rate) if reported_counts.is_bounded else ():
        del by_site[name]
        reported_counts.flagged_sites[name] = (
            "its normal rows score like the other sites' abnormal rows, so the shared threshold "
            "was set without them. It still trained the model, so try a run without it too"
        )
    return np.asarray(_stack_by_name(by_site).sum(axis=0))


def sum_with_clipped_errors(validation_sums: Array) -> Array:
    """Sum [sites, `ValidationSums`], clipping mean errors that are far above the other sites'."""
    nonempty = validation_sums[validation_sums[:, 0] > 0]
    if byzantine_count := get_byzantine_count(len(nonempty)):
        row_counts, errors = nonempty[:, :1], nonempty[:, 1::2]
        # Small sites often have no error by chance, which would clip every other site's to 0.
        limits = _LOSS_MARGIN * np.sort((errors + 1) / row_counts, axis=0)[-byzantine_count - 1]
        nonempty[:, 1::2] = np.minimum(errors, limits * row_counts)
    return np.asarray(nonempty.sum(axis=0))


def clip_tails(
    total: Array, site_last_bins: Mapping[str, Array], site_weights: Mapping[str, int]
) -> Array:
    """Clip in place a heavy tail of `total` [signals, bins] beyond all trusted sites' rows.

    Such a tail would flatten the scores near the threshold. It is moved to the last trusted bin.
    `site_last_bins` are those after `cap_highest_rows`, so a few rows of each site lie beyond.
    """
    capped_count = (MIN_ROWS_TO_DISCLOSE - 1) * sum(site_weights[name] for name in site_last_bins)
    trusted_bins = np.sort(list(site_last_bins.values()), axis=0)[
        -get_byzantine_count(len(site_last_bins)) - 1
    ]
    for summed, last_trusted_bin in zip(total, trusted_bins, strict=True):
        tail_count = summed[last_trusted_bin + 1 :].sum()
        if (
            is_rate_measurable(summed.sum() - tail_count, _TAIL_FRACTION)
            and tail_count - capped_count > _TAIL_FRACTION * summed.sum()
        ):
            summed[last_trusted_bin] += tail_count
            summed[last_trusted_bin + 1 :] = 0
    return total


def find_threshold_outliers(
    score_histograms: Mapping[str, Array], false_alarm_rate: float
) -> list[str]:
    """Return a minority of sites whose normal rows would raise the threshold over many attacks."""
    total = sum(score_histograms.values())
    others = np.array(total)
    suspects: list[str] = []
    for _ in range(get_byzantine_count(len(score_histograms))):
        threshold_bin = round(compute_threshold(others[0], false_alarm_rate) * SCORE_BIN_COUNT) - 1
        alarm_counts = {
            name: histogram[0, threshold_bin:].sum() for name, histogram in score_histograms.items()
        }
        suspects.append(max(sorted(alarm_counts.keys() - suspects), key=alarm_counts.__getitem__))
        others -= score_histograms[suspects[-1]]
    trusted_threshold, pooled_threshold = (
        compute_threshold(np.asarray(histogram)[0], false_alarm_rate)
        for histogram in (others, total)
    )
    if not (
        is_rate_measurable(others[0].sum(), false_alarm_rate)
        and loses_detections(others[1], trusted_threshold, pooled_threshold)
    ):
        return []
    normal = {name: score_histograms[name][0] for name in suspects}
    return [
        name
        for name, histogram in normal.items()
        if count_scores_above(histogram, trusted_threshold) > 2 * false_alarm_rate * histogram.sum()
    ]


def loses_detections(attack_counts: Array, trusted_threshold: float, threshold: float) -> bool:
    """Return True if `threshold` misses too many attacks that `trusted_threshold` detects."""
    min_detection_count = (1 - _MAX_RECALL_LOSS) * count_scores_above(
        attack_counts, trusted_threshold
    )
    return count_scores_above(attack_counts, threshold) < min_detection_count


def _stack_by_name(by_site: Mapping[str, Array]) -> Array:
    return np.array([by_site[name] for name in sorted(by_site)])
