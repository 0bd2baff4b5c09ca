"""Recalibration of a threshold on one site's rows, with outlier removal and shrinkage."""

from collections.abc import Iterable
from dataclasses import replace
from typing import cast

import numpy as np

from vedette.errors import ErrorCode, InputError
from vedette.features.labels import UNLABELED
from vedette.progress import logger
from vedette.scoring.calibration import (
    MIN_FALSE_ALARM_COUNT,
    SCORE_BIN_COUNT,
    STORED_FALSE_ALARM_RATES,
    Calibration,
    compute_score_histogram,
    compute_threshold,
    count_scores_above,
    describe_uncertainty,
    estimate_false_alarm_rate,
    find_min_threshold,
    find_threshold,
    round_threshold,
)
from vedette.scoring.detector import Detections
from vedette.scoring.holdout import HOLDOUT_SECTION_NAME, HoldoutRule
from vedette.scoring.metrics import compute_roc_auc
from vedette.scoring.sources import ScoringSource
from vedette.section import Array
from vedette.storage.model_file import ModelFile

MIN_SITE_ROW_COUNT = 5
"""With fewer normal rows, the shared threshold is used unchanged."""

_PRIOR_ROW_COUNT = 10
"""The weight of the shared threshold, as a number of the site's rows."""

_TAIL_ROW_COUNT = 5
"""The expected number of rows above the highest quantile that is estimated directly."""

_BULK_RATES = (0.6, 0.25)
"""Upper-tail probabilities of the two quantiles that give the location and scale of the scores."""

_CUTOFF_FACTOR, _CONTAMINATED_CUTOFF_FACTOR = 1.5, 1.15
"""The ratio of the cutoff's evidence to that of the threshold which those quantiles predict."""

_EXCESS_ALERT_FACTOR = 1.3
"""Classifier alerts are counted above this multiple of that evidence. A site that is only shifted
has many above a lower one."""

_CONTAMINATED_FRACTION = 0.05
_MAX_CUTOFF_RATE = 0.01
_SHIFTED_FRACTION = 0.998
_MIN_CANDIDATE_FRACTION = 0.25

_MAX_SUPPRESSED_FRACTION, _MIN_SUPPRESSED_COUNT = 0.2, 5
"""A warning reports the loss of more than this fraction of the alerts, unless they are few."""

_MIN_GAP_STANDARD_ERRORS = 1.0
"""Low, because a false positive only estimates the threshold from fewer rows."""


def calibrate_threshold(
    model_file: ModelFile,
    sources: Iterable[ScoringSource],
    label_column: str | None,
    false_alarm_rate: float,
    is_held_out: bool,
) -> ModelFile:
    """Return the model with its threshold fitted to the normal rows of `sources`.

    Unlabeled rows are assumed to be normal, except those that `remove_outliers` excludes.
    `is_held_out` declares that none is a training row.
    """
    shared = Calibration.from_section(model_file.extra_sections["calibration"])
    all_counts, held_out_counts = total_counts = np.zeros((2, 3, SCORE_BIN_COUNT), np.int64)
    has_unidentified_rows = False
    for source in sources:
        rule = None if is_held_out else _find_holdout_rule(source)
        has_unidentified_rows |= not (is_held_out or rule)
        total_counts += _count_source_scores(source, label_column, rule)
    labeled_counts, unlabeled_counts, candidate_counts = all_counts
    inlier_counts = remove_outliers(shared, unlabeled_counts, candidate_counts, false_alarm_rate)
    counts = labeled_counts + inlier_counts
    normal_class = model_file.labels.classes[0]
    remedy = f"label them {normal_class!r} in a column, and specify that column with --label."
    if not counts.any():
        raise InputError(
            "No row is normal: each is labeled as another class, or has no label and scores as "
            f"abnormal. If some rows are normal, {remedy}",
            ErrorCode.INSUFFICIENT_DATA,
        )
    unlabeled_row_count = unlabeled_counts.sum()
    if outlier_count := unlabeled_row_count - inlier_counts.sum():
        logger.warning(
            f"Excluded {outlier_count:,} of {unlabeled_row_count:,} unlabeled rows "
            f"({outlier_count / unlabeled_row_count:.1%}) that score as abnormal. If they are "
            f"normal, {remedy}"
        )
    calibration = fit_site_calibration(shared, counts, false_alarm_rate)
    shared_threshold = shared.estimate_threshold(false_alarm_rate)
    if outlier_count:
        # The excluded rows include the normal rows' own tail, so the quantile is biased low.
        evidence = _predict_threshold_evidence(shared, counts, false_alarm_rate)
        floor = min(round_threshold(shared.fusion.compute_score(evidence)), shared_threshold)
        calibration = replace(calibration, threshold=max(calibration.threshold, floor))
    if has_unidentified_rows and (limited := limit_threshold_decrease(shared, calibration)):
        calibration = limited
    else:
        held_out = held_out_counts[0] + held_out_counts[1] * (inlier_counts > 0)
        if _has_generalization_gap(counts - held_out, held_out):
            unbiased = fit_site_calibration(shared, held_out, false_alarm_rate)
            if unbiased.threshold > calibration.threshold:
                logger.warning(
                    f"The model may have been trained on some of these {counts.sum():,} normal "
                    f"rows, which lowers their scores. The threshold is set on the "
                    f"{held_out.sum():,} that cannot be training rows."
                )
                calibration, counts = unbiased, held_out
        false_alarm_count = count_scores_above(counts, calibration.threshold)
        estimate = estimate_false_alarm_rate(calibration.normal_row_count, false_alarm_count)
        if warning := describe_uncertainty(estimate, false_alarm_rate):
            logger.warning(warning)
    if calibration.threshold > shared_threshold:
        # A lower `false_alarm_rate` suppresses alerts too, but the user requested that.
        expected_threshold = max(shared.threshold, shared_threshold)
        if _suppresses_many_alerts(unlabeled_counts, expected_threshold, calibration.threshold):
            _warn_of_suppressed_alerts(unlabeled_counts, shared.threshold, calibration.threshold)
    return model_file.with_sections(calibration=calibration.to_section())


def limit_threshold_decrease(shared: Calibration, site: Calibration) -> Calibration | None:
    """Return a replacement for `site`, which may be fitted to training rows, if it is the lower."""
    threshold = shared.estimate_threshold(site.false_alarm_rate)
    if site.threshold >= threshold:
        return None
    logger.warning(
        "These rows would lower the threshold, but the model cannot determine whether they are "
        "training rows, whose scores are biased low. The threshold from its validation rows is "
        "used instead. If the model was trained on none of them, pass --held-out."
    )
    return replace(shared, threshold=threshold, false_alarm_rate=site.false_alarm_rate)


def fit_site_calibration(
    shared_calibration: Calibration, counts: Array, false_alarm_rate: float
) -> Calibration:
    """Fit one site's normal score histogram, shrinking a small sample toward the shared fit."""
    calibration = Calibration.fit(shared_calibration.fusion, counts, false_alarm_rate)
    if calibration.normal_row_count * false_alarm_rate >= MIN_FALSE_ALARM_COUNT:
        return calibration
    rate_thresholds = [
        _shrink_threshold(shared_calibration, counts, rate) for rate in STORED_FALSE_ALARM_RATES
    ]
    return Calibration(
        calibration.fusion,
        _shrink_threshold(shared_calibration, counts, false_alarm_rate),
        false_alarm_rate,
        calibration.normal_row_count,
        np.maximum.accumulate(rate_thresholds).astype(np.float32),
    )


def remove_outliers(
    shared_calibration: Calibration, counts: Array, candidate_counts: Array, false_alarm_rate: float
) -> Array:
    """Return the histogram `counts` of unlabeled rows, without scores too high for normal rows.

    `candidate_counts` counts only the rows that are not alerts of the classifier. A forward search
    starts from those below the threshold, and raises the cutoff while their location and scale
    justify it. So a shifted distribution is included, and a separate cluster of high scores is not.
    """
    fusion, cutoff = shared_calibration.fusion, shared_calibration.threshold
    row_count, candidate_count = counts.sum(), candidate_counts.sum()
    if candidate_count < _MIN_CANDIDATE_FRACTION * row_count:
        # The candidates may be mostly missed attacks, which must not raise the threshold.
        cutoff = max(cutoff, shared_calibration.estimate_threshold(false_alarm_rate))
        return _truncate_counts(counts, cutoff)
    if count_scores_above(candidate_counts, cutoff) > _SHIFTED_FRACTION * candidate_count:
        # The whole site is shifted above the threshold, so the search starts from its median.
        cutoff = find_threshold(candidate_counts, candidate_count // 2)
    while True:
        evidence = _predict_threshold_evidence(
            shared_calibration,
            _truncate_counts(candidate_counts, cutoff),
            min(false_alarm_rate, _MAX_CUTOFF_RATE),
        )
        next_cutoff = round_threshold(fusion.compute_score(_CUTOFF_FACTOR * evidence))
        if next_cutoff <= cutoff:
            break
        cutoff = next_cutoff
    outlier_count = count_scores_above(counts, cutoff)

    def compute_cutoff(evidence_factor: float) -> float:
        score = fusion.compute_score(evidence_factor * evidence)
        return max(round_threshold(score), shared_calibration.threshold)

    classifier_alert_count = count_scores_above(
        counts - candidate_counts, compute_cutoff(_EXCESS_ALERT_FACTOR)
    )
    if outlier_count > _CONTAMINATED_FRACTION * row_count:  # Many attacks are just below it too.
        cutoff = compute_cutoff(_CONTAMINATED_CUTOFF_FACTOR)
    elif classifier_alert_count > _compute_max_false_alarm_count(false_alarm_rate * row_count):
        # A weak model's attacks form no separate cluster, and show only as an excess of alerts.
        cutoff = compute_cutoff(1)
    elif outlier_count <= false_alarm_rate * row_count / 2:
        # Normal rows have outliers too, and removing those would bias the threshold downward.
        return counts
    return _truncate_counts(counts, cutoff)


def _compute_max_false_alarm_count(expected_count: float) -> float:
    """Allow a factor of 2 for the threshold's error, and 2 standard deviations for sampling."""
    return float(2 * expected_count + 2 * np.sqrt(expected_count) + 1)


def _count_source_scores(
    source: ScoringSource, label_column: str | None, rule: HoldoutRule | None
) -> Array:
    """Return score histograms of rows labeled normal, unlabeled rows, and inlier candidates.

    The first axis has those of all rows, then those of the rows in held-out buckets.
    """
    model_file = source.detector.model_file
    labels, schema = model_file.labels, model_file.schema
    column = label_column or source.get_label_column()
    has_label = bool(label_column) or source.has_column(column)
    extra_columns = list(rule.list_columns(schema)) if rule else []
    if has_label:
        extra_columns.append(column)
    counts = np.zeros((2, 3, SCORE_BIN_COUNT), np.int64)
    for decisions, columns in source.score_batches(extra_columns, thread_count=1):
        _, scores, is_alert, is_novel = cast(Detections, decisions)
        classes = labels.encode(columns.pop())[0] if has_label else np.full(len(scores), UNLABELED)
        is_normal, is_unlabeled = classes == 0, classes == UNLABELED
        masks = is_normal, is_unlabeled, is_unlabeled & (~is_alert | is_novel)
        counts[0] += [compute_score_histogram(scores[mask]) for mask in masks]
        if rule:
            is_held_out = rule.select_rows(schema, columns)
            counts[1] += [compute_score_histogram(scores[mask & is_held_out]) for mask in masks]
    return counts


def _find_holdout_rule(source: ScoringSource) -> HoldoutRule | None:
    """Return the model's rule, if it has one and `source` has the columns that it needs."""
    model_file = source.detector.model_file
    if not (section := model_file.extra_sections.get(HOLDOUT_SECTION_NAME)):
        return None
    rule = HoldoutRule.from_section(section)
    return rule if all(map(source.has_column, rule.list_columns(model_file.schema))) else None


def _has_generalization_gap(training_counts: Array, held_out_counts: Array) -> bool:
    """Return True if held-out buckets have higher scores, by a one-sided Mann-Whitney test.

    New rows fall into buckets at random, so among them both histograms have one distribution.
    """
    if (auc := compute_roc_auc(training_counts, held_out_counts)) is None:
        return False
    standard_error = np.sqrt((1 / training_counts.sum() + 1 / held_out_counts.sum()) / 12)
    return bool(auc / 100 - 0.5 > _MIN_GAP_STANDARD_ERRORS * standard_error)


def _suppresses_many_alerts(counts: Array, old_threshold: float, new_threshold: float) -> bool:
    alert_count = count_scores_above(counts, old_threshold)
    suppressed_count = alert_count - count_scores_above(counts, new_threshold)
    max_count = min(_MAX_SUPPRESSED_FRACTION * alert_count, _CONTAMINATED_FRACTION * counts.sum())
    return bool(suppressed_count >= _MIN_SUPPRESSED_COUNT and suppressed_count > max_count)


def _warn_of_suppressed_alerts(counts: Array, old_threshold: float, new_threshold: float) -> None:
    """Scores alone cannot distinguish a shifted site from a table of one unknown attack."""
    old_alert_count = count_scores_above(counts, old_threshold)
    new_alert_count = count_scores_above(counts, new_threshold)
    logger.warning(
        f"{old_alert_count:,} of {counts.sum():,} unlabeled rows alerted before calibration, "
        f"and {new_alert_count:,} alert after it: they were assumed to be normal, and raised "
        f"the threshold from {old_threshold:.3f} to {new_threshold:.3f}. If they may be "
        "abnormal, keep the original model, or calibrate on rows that are known to be normal, "
        "or label the abnormal rows in a column and specify it with --label."
    )


def _predict_threshold_evidence(shared: Calibration, counts: Array, rate: float) -> Array:
    """Return the shared threshold's evidence, mapped to the location and scale of `counts`."""
    site_scores = [find_threshold(counts, int(bulk * counts.sum())) for bulk in _BULK_RATES]
    rates = *_BULK_RATES, rate
    site_low, site_high, low, high, tail = shared.fusion.invert_score(
        np.array([*site_scores, *map(shared.estimate_threshold, rates)])
    )
    scale = (site_high - site_low) / (high - low) if high > low else 1
    return np.asarray(site_high + scale * (tail - high))


def _truncate_counts(counts: Array, cutoff: float) -> Array:
    return np.where(np.arange(SCORE_BIN_COUNT) < round(cutoff * SCORE_BIN_COUNT), counts, 0)


def _shrink_threshold(shared: Calibration, counts: Array, rate: float) -> float:
    """Extrapolate a quantile that `counts` can estimate along the shared model's tail."""
    row_count = int(counts.sum())
    if row_count < MIN_SITE_ROW_COUNT:
        return shared.estimate_threshold(rate)
    if row_count * rate >= MIN_FALSE_ALARM_COUNT:
        return compute_threshold(counts, rate)
    anchor_rate = max(rate, min(_TAIL_ROW_COUNT / row_count, 0.5))
    scores = [
        compute_threshold(counts, anchor_rate),
        shared.estimate_threshold(anchor_rate),
        shared.estimate_threshold(rate),
    ]
    site_anchor, shared_anchor, prior = shared.fusion.invert_score(np.array(scores))
    # Evidence is bounded by zero, so lower scores are scaled down and higher ones are shifted up.
    estimate = site_anchor + min(site_anchor / shared_anchor, 1) * (prior - shared_anchor)
    evidence = (row_count * estimate + _PRIOR_ROW_COUNT * prior) / (row_count + _PRIOR_ROW_COUNT)
    threshold = round_threshold(shared.fusion.compute_score(evidence))
    return max(threshold, find_min_threshold(counts, rate))
