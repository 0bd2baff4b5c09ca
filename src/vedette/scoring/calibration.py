"""Alert thresholds, computed from score histograms of held-out normal rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vedette.scoring.fusion import FUSION_TYPES, FisherFusion, Fusion
from vedette.scoring.intervals import Z_95, compute_wilson_interval
from vedette.section import Array, Section, resolve_stored_type

SCORE_BIN_COUNT = 4096

MIN_FALSE_ALARM_COUNT = 10
"""With fewer expected false alarms, a sample alone does not determine the threshold."""

STORED_FALSE_ALARM_RATES = np.geomspace(1, 1e-6, 49)
"""The false-alarm rates whose thresholds a model stores."""

_Z_95_ONE_SIDED = 1.645
_MIN_MEASURABLE_FALSE_ALARMS = 3
_MAX_RELAXED_FALSE_ALARMS = 4
_MIN_RELATIVE_RECALL = 0.9


@dataclass(frozen=True)
class Calibration:
    """How a model's outputs become a score, and the threshold above which a score alerts."""

    fusion: Fusion
    threshold: float
    false_alarm_rate: float
    normal_row_count: int
    rate_thresholds: Array
    """The threshold for each of `STORED_FALSE_ALARM_RATES`."""

    @classmethod
    def fit(cls, fusion: Fusion, counts: Array, false_alarm_rate: float) -> Calibration:
        """Fit the thresholds to `counts`, the score histogram of normal rows."""
        row_count = counts.sum()
        rate_thresholds = np.array(
            [compute_threshold(counts, rate) for rate in STORED_FALSE_ALARM_RATES], np.float32
        )
        threshold = max(
            compute_threshold(counts, false_alarm_rate),
            _compute_prior_threshold(fusion, row_count, false_alarm_rate),
        )
        return cls(fusion, threshold, false_alarm_rate, int(row_count), rate_thresholds)

    def estimate_threshold(self, false_alarm_rate: float) -> float:
        """Return the threshold for any `false_alarm_rate`, interpolated from the stored ones."""
        if false_alarm_rate == self.false_alarm_rate:
            return self.threshold
        interpolated = np.interp(
            -np.log(false_alarm_rate), -np.log(STORED_FALSE_ALARM_RATES), self.rate_thresholds
        )
        prior = _compute_prior_threshold(self.fusion, self.normal_row_count, false_alarm_rate)
        return max(round_threshold(interpolated), prior)

    def relax_threshold(self, normal_counts: Array, attack_counts: Array) -> Calibration:
        """Lower a threshold that depends on a small sample's top scores and costs much recall.

        The top scores of a small sample vary widely, and can exceed those of nearly every attack.
        Of the thresholds that are statistically consistent with `false_alarm_rate`, select the
        one with the fewest false alarms that has `_MIN_RELATIVE_RECALL` of the best recall.
        Large samples are not affected.
        """
        min_threshold = max(
            find_min_threshold(normal_counts, self.false_alarm_rate),
            find_threshold(normal_counts, _MAX_RELAXED_FALSE_ALARMS),
        )
        max_detection_count = count_scores_above(attack_counts, min_threshold)
        required_count = int(np.ceil(_MIN_RELATIVE_RECALL * max_detection_count))
        if count_scores_above(attack_counts, self.threshold) >= required_count:
            return self
        max_threshold = find_threshold(attack_counts, required_count - 1) - 1 / SCORE_BIN_COUNT
        false_alarm_count = count_scores_above(normal_counts, max_threshold)
        return replace(self, threshold=find_threshold(normal_counts, false_alarm_count))

    def to_section(self) -> Section:
        stored = {
            "threshold": self.threshold,
            "false_alarm_rate": self.false_alarm_rate,
            "normal_rows": self.normal_row_count,
            "normal_scores": self.rate_thresholds,
            **self.fusion.to_stored(),
            "fusion": self.fusion.kind,
        }
        arrays = {key: value for key, value in stored.items() if isinstance(value, np.ndarray)}
        return Section({key: value for key, value in stored.items() if key not in arrays}, arrays)

    @classmethod
    def from_section(cls, section: Section) -> Calibration:
        """Raise `TypeError` for an unknown key, which `translate_unknown_fields` reports."""
        stored: dict[str, Any] = section.metadata | section.arrays
        fusion_type = resolve_stored_type(FUSION_TYPES, stored.pop("fusion"), "score fusion")
        return cls(
            fusion=fusion_type.pop_stored(stored),
            threshold=stored.pop("threshold"),
            false_alarm_rate=stored.pop("false_alarm_rate"),
            normal_row_count=stored.pop("normal_rows"),
            rate_thresholds=stored.pop("normal_scores"),
            **stored,
        )


def compute_score_histogram(scores: Array) -> Array:
    """Count the scores in each bin `b`, the interval (b, b + 1] / `SCORE_BIN_COUNT`."""
    bins = np.clip(np.ceil(scores * SCORE_BIN_COUNT).astype(np.int64) - 1, 0, SCORE_BIN_COUNT - 1)
    return np.bincount(bins, minlength=SCORE_BIN_COUNT)


def count_scores_above(counts: Array, threshold: float) -> int:
    """Return the number of scores in the histogram `counts` that exceed `threshold`."""
    return int(counts[round(threshold * SCORE_BIN_COUNT) :].sum())


def round_threshold(score: Array | float) -> float:
    """Round `score` up to a bin edge, where a histogram gives the exact number of alerts."""
    return float(np.clip(np.ceil(score * SCORE_BIN_COUNT), 1, SCORE_BIN_COUNT) / SCORE_BIN_COUNT)


def find_threshold(counts: Array, max_rows_above: int) -> float:
    """Return the lowest threshold that at most `max_rows_above` scores in `counts` exceed."""
    counts_above = counts.sum() - np.cumsum(counts)
    return float((np.argmax(counts_above <= max_rows_above) + 1) / SCORE_BIN_COUNT)


def find_min_threshold(counts: Array, false_alarm_rate: float) -> float:
    """Return the lowest threshold whose 95% Wilson interval includes `false_alarm_rate`."""
    expected_count = false_alarm_rate * counts.sum()
    margin = Z_95 * np.sqrt(expected_count * (1 - false_alarm_rate))
    return find_threshold(counts, int(expected_count + margin))


def compute_threshold(counts: Array, false_alarm_rate: float) -> float:
    """Return the lowest threshold that new normal rows should exceed at most at the given rate.

    A new row is exchangeable with those in `counts`, so the ranks number one more than the rows.
    Targeting the rate itself would exceed it in half of all runs. The target is therefore lower by
    the one-sided 95% margin, which is capped at 20% so that a small sample retains recall.
    """
    expected_count = false_alarm_rate * (counts.sum() + 1)
    margin = min(
        _Z_95_ONE_SIDED * np.sqrt(expected_count * (1 - false_alarm_rate)), expected_count / 5
    )
    return find_threshold(counts, max(int(expected_count - margin) - 1, 0))


def is_rate_measurable(normal_row_count: int, false_alarm_rate: float) -> bool:
    """Return True if the expected number of false alarms suffices to measure the rate."""
    return normal_row_count * false_alarm_rate >= _MIN_MEASURABLE_FALSE_ALARMS


def estimate_false_alarm_rate(
    row_count: int, false_alarm_count: int, candidate_count: int = 1, max_count_error: int = 0
) -> dict[str, Any]:
    """Return both counts, and the 95% interval of the true false-alarm rate in percent.

    Selecting the best recall among `candidate_count` detectors favors one whose threshold is low
    by chance. The interval holds for all of them at once. It also holds for every true count
    within `max_count_error` of `false_alarm_count`.
    """
    sample_size = max(row_count, 1)
    min_count = max(false_alarm_count - max_count_error, 0)
    max_count = min(false_alarm_count + max_count_error, sample_size)
    low, _ = compute_wilson_interval(100 * min_count / sample_size, sample_size, candidate_count)
    _, high = compute_wilson_interval(100 * max_count / sample_size, sample_size, candidate_count)
    return {
        "normal_rows": row_count,
        "false_alarms": false_alarm_count,
        "false_alarm_interval": [low, high],
    }


def describe_uncertainty(estimate: dict[str, Any], false_alarm_rate: float) -> str | None:
    """Return a warning if the sample of an `estimate_false_alarm_rate` result is too small."""
    row_count = estimate["normal_rows"]
    is_within_rate = estimate["false_alarms"] <= row_count * false_alarm_rate
    if is_rate_measurable(row_count, false_alarm_rate) and is_within_rate:
        return None
    low, high = estimate["false_alarm_interval"]
    return (
        f"Only {row_count:,} normal rows set the threshold, too few to measure a false-alarm rate "
        f"of {100 * false_alarm_rate:g}%. It alerts on {estimate['false_alarms']:,} of them, so "
        f"the true rate is between {abs(low):.2f}% and {high:.2f}% (95% confidence interval). "
        "More normal rows narrow the interval; a higher --false-alarm-rate detects more."
    )


def _compute_prior_threshold(fusion: Fusion, row_count: int, false_alarm_rate: float) -> float:
    """Return a lower bound for small samples: evidence exceeds -log p with probability p."""
    if isinstance(fusion, FisherFusion) and row_count * false_alarm_rate < MIN_FALSE_ALARM_COUNT:
        return round_threshold(fusion.compute_score(-np.log(false_alarm_rate)))
    return 0.0
