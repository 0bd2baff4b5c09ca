"""Mergeable confusion counts, and the metrics and curves computed from them.

Metrics are in percent. A metric that is undefined for the given rows is None.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from vedette.features.labels import UNLABELED
from vedette.scoring.calibration import SCORE_BIN_COUNT, compute_score_histogram
from vedette.scoring.detector import Decisions
from vedette.section import Array, Section

_CHUNK_ROW_COUNT = 8192
_CLASS_BIN_COUNT = 512

_LOG_ODDS_SCALE = 8.0
"""The log odds that map halfway between the middle and the last bin of a class's histogram."""

_CURVE_STEP_COUNT = 24
"""A curve is downsampled to this many steps along each axis, which keeps its JSON short."""

Metrics = dict[str, Any]


@dataclass(frozen=True)
class ConfusionCounts:
    """The sufficient statistics of the metrics. Those of batches or sites merge with `+`."""

    class_names: tuple[str, ...]
    """The model's classes, then any other labels of the rows."""

    confusion_matrix: Array
    """[`class_names`, the model's classes]."""

    score_histograms: Array
    """[normal and attack, score bins]. All zero for a model without a normal class."""

    @classmethod
    def from_decisions(
        cls,
        true_classes: Array,
        class_names: Sequence[str],
        decisions: Decisions,
        model_class_count: int,
    ) -> ConfusionCounts:
        """Count the labeled rows. `true_classes` indexes `class_names`."""
        is_labeled = true_classes != UNLABELED
        flat_indices = (
            true_classes[is_labeled].astype(np.int64) * model_class_count
            + decisions.prediction[is_labeled]
        )
        pair_counts = np.bincount(flat_indices, minlength=len(class_names) * model_class_count)
        histograms = np.zeros((2, SCORE_BIN_COUNT), np.int64)
        if decisions.score is not None:
            histograms[0] = compute_score_histogram(decisions.score[true_classes == 0])
            histograms[1] = compute_score_histogram(decisions.score[true_classes > 0])
        return cls(tuple(class_names), pair_counts.reshape(-1, model_class_count), histograms)

    @property
    def row_count(self) -> int:
        return int(self.confusion_matrix.sum())

    @property
    def correct_count(self) -> int:
        return int(np.trace(self.confusion_matrix))

    def __add__(self, other: ConfusionCounts) -> ConfusionCounts:
        class_names = tuple(dict.fromkeys(self.class_names + other.class_names))
        matrix = np.zeros((len(class_names), self.confusion_matrix.shape[1]), np.int64)
        for counts in (self, other):
            matrix[[class_names.index(name) for name in counts.class_names]] += (
                counts.confusion_matrix
            )
        return ConfusionCounts(class_names, matrix, self.score_histograms + other.score_histograms)

    def to_section(self) -> Section:
        arrays = {"confusion": self.confusion_matrix, "scores": self.score_histograms}
        return Section({"truths": list(self.class_names)}, arrays)


def compute_summary_metrics(confusion_counts: ConfusionCounts) -> Metrics:
    """Return the scalar metrics, with those of detection if the model has a normal class."""
    row_count = confusion_counts.row_count
    class_metrics = _compute_class_metrics(confusion_counts).values()
    f1_scores = [metrics["f1"] for metrics in class_metrics if metrics["f1"] is not None]
    summary = {
        "rows": row_count,
        "accuracy": to_percent(confusion_counts.correct_count, row_count),
        "macro_f1": float(np.mean(f1_scores)) if f1_scores else None,
    }
    if confusion_counts.score_histograms.any():
        normal_counts, attack_counts = (
            confusion_counts.confusion_matrix[0],
            confusion_counts.confusion_matrix[1:],
        )
        detected_count = attack_counts[:, 1:].sum()
        summary |= {
            "attack_or_not_accuracy": to_percent(normal_counts[0] + detected_count, row_count),
            "detection_rate": to_percent(detected_count, attack_counts.sum()),
            "false_alarm_rate": to_percent(normal_counts[1:].sum(), normal_counts.sum()),
            "auc": compute_roc_auc(*confusion_counts.score_histograms),
        }
    return summary


def compute_detailed_metrics(confusion_counts: ConfusionCounts) -> Metrics:
    """Return the summary, per-class metrics, the confusion matrix and the threshold curve."""
    class_names, matrix = confusion_counts.class_names, confusion_counts.confusion_matrix
    model_classes = class_names[: matrix.shape[1]]
    metrics = compute_summary_metrics(confusion_counts)
    metrics["classes"] = _compute_class_metrics(confusion_counts)
    metrics["confusion"] = {
        true_class: dict(zip(model_classes, counts, strict=True))
        for true_class, counts in zip(class_names, matrix.tolist(), strict=True)
    }
    if curve := compute_threshold_curve(*confusion_counts.score_histograms):
        metrics["curve"] = curve
    return metrics


def compute_cross_site_metrics(counts_by_site: Mapping[str, ConfusionCounts]) -> Metrics:
    """Return the pooled detailed metrics, the fairness metrics and each site's summary."""
    sites = {name: compute_summary_metrics(counts) for name, counts in counts_by_site.items()}
    fairness = compute_fairness_metrics(site["accuracy"] for site in sites.values() if site["rows"])
    pooled_counts = reduce(add, counts_by_site.values())
    return compute_detailed_metrics(pooled_counts) | {"fairness": fairness, "sites": sites}


def compute_fairness_metrics(accuracies: Iterable[float]) -> Metrics | None:
    """Return the mean, variance and extreme deciles of the sites' accuracies."""
    sorted_accuracies = np.sort(list(accuracies))
    if not len(sorted_accuracies):
        return None
    decile_size = max(1, len(sorted_accuracies) // 10)
    return {
        "mean": float(sorted_accuracies.mean()),
        "worst_tenth": float(sorted_accuracies[:decile_size].mean()),
        "best_tenth": float(sorted_accuracies[-decile_size:].mean()),
        "variance": float(sorted_accuracies.var()),
    }


def summarize_runs(results: Sequence[Any]) -> Any:
    """Merge nested metrics, replacing each number by its mean and standard deviation."""
    results = [result for result in results if result is not None]
    if not results:
        return None
    if isinstance(results[0], dict):
        names = sorted({name for result in results for name in result})
        return {name: summarize_runs([result.get(name) for result in results]) for name in names}
    std = float(np.std(results, ddof=1)) if len(results) > 1 else None
    return {"mean": float(np.mean(results)), "spread": std, "seeds": len(results)}


def average_summary_metrics(results: Sequence[Metrics]) -> Metrics:
    """Return the mean of each scalar metric over `results`."""
    scalars = [
        {name: value for name, value in result.items() if not isinstance(value, dict)}
        for result in results
    ]
    return {name: summary and summary["mean"] for name, summary in summarize_runs(scalars).items()}


def compute_roc_auc(negative_counts: Array, positive_counts: Array) -> float | None:
    """Return the area under the ROC curve of two score histograms. Ties count half."""
    pair_count = float(negative_counts.sum()) * float(positive_counts.sum())
    negatives_below = np.cumsum(negative_counts) - negative_counts / 2
    return to_percent(positive_counts @ negatives_below, pair_count)


def compute_threshold_curve(
    negative_counts: Array, positive_counts: Array
) -> dict[str, Any] | None:
    """Return the false-alarm rate, detection rate and precision at descending thresholds.

    Without positives the curve has only false-alarm rates. Without negatives it is None.
    """
    if not negative_counts.any():
        return None
    bins = np.flatnonzero(negative_counts + positive_counts)[::-1]
    false_positives = np.cumsum(negative_counts[bins])
    true_positives = np.cumsum(positive_counts[bins])
    false_alarm_rate = false_positives / false_positives[-1]
    recall = true_positives / max(true_positives[-1], 1)
    precision = true_positives / (true_positives + false_positives)
    # Low false-alarm rates matter most, so that axis is also sampled logarithmically.
    log_false_alarms = np.log1p(false_positives) / np.log1p(false_positives[-1])
    axes = np.array([false_alarm_rate, recall, precision, log_false_alarms])
    step_indices = np.flatnonzero(np.diff((axes * _CURVE_STEP_COUNT).astype(int)).any(axis=0))
    point_indices = np.unique([0, *step_indices, *step_indices + 1, len(bins) - 1])
    curve = {"threshold": bins / len(negative_counts), "false_alarm_rate": 100 * false_alarm_rate}
    if positive_counts.any():
        curve |= {"detection_rate": 100 * recall, "precision": 100 * precision}
    return {name: values[point_indices].round(6).tolist() for name, values in curve.items()}


def compute_class_score_histograms(true_classes: Array, logits: Array) -> Array:
    """Return histograms [classes, negative and positive rows, bins] of one-vs-rest log odds."""
    starts = range(0, max(len(true_classes), 1), _CHUNK_ROW_COUNT)
    chunks = (slice(start, start + _CHUNK_ROW_COUNT) for start in starts)
    return np.asarray(
        sum(_bin_log_odds(true_classes[chunk], logits[chunk].astype(float)) for chunk in chunks)
    )


def compute_class_curves(class_names: Sequence[str], counts: Array) -> dict[str, Any]:
    """Return the one-vs-rest curve and AUC of each class that has positive and negative rows."""
    return {
        name: {"auc": compute_roc_auc(negatives, positives)} | curve
        for name, (negatives, positives) in zip(class_names, counts, strict=True)
        if positives.any() and (curve := compute_threshold_curve(negatives, positives))
    }


def _bin_log_odds(true_classes: Array, logits: Array) -> Array:
    """Return histograms of one-vs-rest log odds, as [classes, is true class, bins]."""
    class_count = logits.shape[1]
    classes = np.arange(class_count)
    is_top = classes == logits.argmax(axis=1)[:, None]
    shifted_logits = logits - logits.max(axis=1, keepdims=True)
    weights = np.exp(shifted_logits)
    log_rest = np.log1p(weights.sum(axis=1, keepdims=True) - 1 - np.where(is_top, 0, weights))
    log_odds = shifted_logits - log_rest
    # The top class's probability rounds to 1, so its log odds come directly from the logits.
    log_odds[is_top] = logits[is_top] - np.logaddexp.reduce(np.where(is_top, -np.inf, logits), 1)
    log_odds += np.log(class_count - 1)  # Centers the finest bins on a uniform prediction.
    scores = (1 + log_odds / (np.abs(log_odds) + _LOG_ODDS_SCALE)) / 2
    bins = np.minimum(scores * _CLASS_BIN_COUNT, _CLASS_BIN_COUNT - 1).astype(np.int64)
    flat_indices = (2 * classes + (true_classes[:, None] == classes)) * _CLASS_BIN_COUNT + bins
    counts = np.bincount(flat_indices.ravel(), minlength=class_count * 2 * _CLASS_BIN_COUNT)
    return counts.reshape(class_count, 2, _CLASS_BIN_COUNT)


def _compute_class_metrics(counts: ConfusionCounts) -> Metrics:
    class_count, model_class_count = counts.confusion_matrix.shape
    matrix = np.pad(counts.confusion_matrix, ((0, 0), (0, class_count - model_class_count)))
    totals = zip(np.diag(matrix), matrix.sum(axis=1), matrix.sum(axis=0), strict=True)
    return {
        name: {
            "rows": int(actual),
            "precision": to_percent(correct, predicted),
            "recall": to_percent(correct, actual),
            "f1": to_percent(2 * correct, actual + predicted),
        }
        for name, (correct, actual, predicted) in zip(counts.class_names, totals, strict=True)
    }


def to_percent(numerator: float, denominator: float) -> float | None:
    return float(100 * numerator / denominator) if denominator else None
