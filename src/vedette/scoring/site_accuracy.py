"""The accuracy of groups of test rows: what a networked site sends for its confusion matrix.

Counts are [groups, rows and correct rows]. The groups are all rows, all attacks, and each class.
A group that is withheld has zeros, like one without rows. The first group's count is coarsened.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from vedette.features.labels import LabelSchema
from vedette.features.schema import MIN_ROWS_TO_DISCLOSE
from vedette.scoring.metrics import Metrics, compute_fairness_metrics, to_percent
from vedette.section import Array

_ALL_ROWS, _ATTACKS, _FIRST_CLASS = range(3)


def get_count_shape(class_count: int) -> tuple[int, int]:
    return _FIRST_CLASS + class_count, 2


def coarsen_correct_count(row_count: int, correct_count: int) -> int:
    """Return the correct count at the middle of its error count's range: 0 to 4, 5 to 9, etc.

    Every count is coarsened, or a pooled count minus the other sites' would give a small one.
    """
    min_error_count, _ = _bound_error_count(row_count, correct_count)
    return max(row_count - min_error_count - MIN_ROWS_TO_DISCLOSE // 2, 0)


def _bound_error_count(row_count: int, correct_count: int) -> tuple[int, int]:
    """Return the least and the most errors that have the same coarsened count."""
    min_count = (row_count - correct_count) // MIN_ROWS_TO_DISCLOSE * MIN_ROWS_TO_DISCLOSE
    return min_count, min(min_count + MIN_ROWS_TO_DISCLOSE - 1, row_count)


def count_correct_rows(confusion_matrix: Array, has_normal_class: bool, by_class: bool) -> Array:
    """Return counts that show no 1 to 4 correct or incorrect rows, nor do their differences."""
    counts = np.zeros(get_count_shape(len(confusion_matrix)), np.int64)
    row_counts = confusion_matrix.sum(axis=1)
    row_count, correct_count = int(row_counts.sum()), int(confusion_matrix.trace())
    if row_count < MIN_ROWS_TO_DISCLOSE:
        return counts
    counts[_ALL_ROWS] = row_count, coarsen_correct_count(row_count, correct_count)
    if not by_class:
        return counts
    by_class_counts = np.column_stack([row_counts, confusion_matrix.diagonal()])
    is_withheld = np.array(list(map(_has_small_cell, by_class_counts)))
    attack_counts = np.array([row_counts[1:].sum(), confusion_matrix[1:, 1:].sum()])
    # Detected attacks minus correct ones are those that are confused with another attack class.
    confused_counts = confusion_matrix[1:, 1:].sum(axis=1) - confusion_matrix.diagonal()[1:]
    if has_normal_class and 0 < confused_counts.sum() < MIN_ROWS_TO_DISCLOSE:
        is_withheld[1:] |= confused_counts > 0
    # The withheld classes' sum is a difference of groups. The normal class is withheld last.
    for index in sorted(range(len(row_counts)), key=lambda index: (not index, row_counts[index])):
        is_withheld[index] |= _has_small_cell(by_class_counts[is_withheld].sum(axis=0))
    counts[_FIRST_CLASS:] = by_class_counts * ~is_withheld[:, None]
    if has_normal_class and not (is_withheld[0] or _has_small_cell(attack_counts)):
        counts[_ATTACKS] = attack_counts
    return counts


def _has_small_cell(group_counts: Array) -> bool:
    row_count, correct_count = group_counts.tolist()
    cells = correct_count, row_count - correct_count
    return any(0 < count < MIN_ROWS_TO_DISCLOSE for count in cells)


def add_site_accuracies(
    pooled_metrics: Metrics, counts_by_site: Mapping[str, Array], labels: LabelSchema
) -> Metrics:
    """Return `pooled_metrics` with each site's metrics. A site with too few rows has only None.

    A site's accuracy is the one in its range that is nearest to the pooled accuracy, so that
    coarsening makes no site look worse or better than the others.
    """
    has_only_normal_rows = pooled_metrics.get("detection_rate", 0) is None
    sites: dict[str, Metrics] = {}
    for name, counts in counts_by_site.items():
        site = _summarize_counts(counts, labels, _bound_site_error_count(counts))
        sites[name] = site | {"rows": site["rows"] or None}
        if site["rows"] and pooled_metrics["rows"]:
            low, high = site["accuracy_range"]
            sites[name]["accuracy"] = min(max(pooled_metrics["accuracy"], low), high)
        if has_only_normal_rows:
            accuracy = sites[name]["accuracy"]
            sites[name]["false_alarm_rate"] = None if accuracy is None else 100 - accuracy
    fairness = compute_fairness_metrics(site["accuracy"] for site in sites.values() if site["rows"])
    return pooled_metrics | {"fairness": fairness, "sites": sites}


def pool_site_accuracies(counts_by_site: Mapping[str, Array], labels: LabelSchema) -> Metrics:
    """Return the accuracy, and the metrics that are exact without a confusion matrix."""
    counts = np.array(list(counts_by_site.values()))
    row_counts = counts[:, :, 0]
    is_complete = row_counts[:, _FIRST_CLASS:].sum(axis=1) == row_counts[:, _ALL_ROWS]
    is_known = (row_counts > 0) | is_complete[:, None]
    is_known[:, _FIRST_CLASS] |= row_counts[:, _ATTACKS] > 0
    total = counts.sum(axis=0)
    classes = {
        name: {"rows": rows, "precision": None, "recall": to_percent(correct, rows), "f1": None}
        for index, name in enumerate(labels.classes, _FIRST_CLASS)
        for rows, correct in [total[index].tolist()]
        if is_known[:, index].all()
    }
    error_range = np.sum(list(map(_bound_site_error_count, counts)), axis=0).tolist()
    return _summarize_counts(total, labels, error_range) | {"classes": classes, "confusion": {}}


def get_accuracy_range(metrics: Metrics) -> Sequence[float]:
    """Return the lowest and the highest accuracy that `metrics` allow, in percent."""
    return metrics.get("accuracy_range") or [metrics["accuracy"]] * 2


def _bound_site_error_count(counts: Array) -> tuple[int, int]:
    """Return the range of a site's error count, which is exact if no class is withheld."""
    row_count, correct_count = counts[_FIRST_CLASS:].sum(axis=0).tolist()
    if row_count == counts[_ALL_ROWS, 0]:
        return row_count - correct_count, row_count - correct_count
    return _bound_error_count(*counts[_ALL_ROWS].tolist())


def _summarize_counts(counts: Array, labels: LabelSchema, error_range: Sequence[int]) -> Metrics:
    (row_count, _), (attack_count, detected_count), normal_counts = counts[:3].tolist()
    normal_count, passed_count = normal_counts
    high, low = (to_percent(row_count - error_count, row_count) for error_count in error_range)
    summary = {
        "rows": row_count,
        "accuracy": to_percent(2 * row_count - sum(error_range), 2 * row_count),
        "accuracy_range": [low, high] if row_count else None,
        "macro_f1": None,
    }
    if labels.has_normal_class and 0 < row_count == normal_count + attack_count:
        summary |= {
            "attack_or_not_accuracy": to_percent(passed_count + detected_count, row_count),
            "detection_rate": to_percent(detected_count, attack_count),
            "false_alarm_rate": to_percent(normal_count - passed_count, normal_count),
            "auc": None,
        }
    return summary
