"""A confusion matrix, arranged for display."""

from typing import NamedTuple

from vedette.scoring.metrics import Metrics

_MAX_MATRIX_CLASSES = 64
_MAX_LISTED_ERRORS = 8


class Misclassification(NamedTuple):
    true_class: str
    predicted_class: str
    row_count: int
    percent_of_class: float


class ConfusionTable(NamedTuple):
    predicted_classes: list[str]
    counts: dict[str, list[int]]
    """By true class. Empty if there are too many classes to display."""

    frequent_errors: list[Misclassification]
    class_metrics: Metrics

    @classmethod
    def from_metrics(cls, metrics: Metrics) -> ConfusionTable:
        """Build the table from the true classes that have at least one row."""
        confusion = {name: row for name, row in metrics["confusion"].items() if any(row.values())}
        class_metrics = {name: entry for name, entry in metrics["classes"].items() if entry["rows"]}
        errors = [
            Misclassification(name, predicted, count, 100 * count / class_metrics[name]["rows"])
            for name, row in confusion.items()
            for predicted, count in row.items()
            if count and predicted != name
        ]
        errors.sort(key=lambda error: -error.row_count)
        predicted_classes = list(next(iter(metrics["confusion"].values()), ()))
        counts = {}
        if max(len(predicted_classes), len(confusion)) <= _MAX_MATRIX_CLASSES:
            counts = {name: list(row.values()) for name, row in confusion.items()}
        return cls(predicted_classes, counts, errors[:_MAX_LISTED_ERRORS], class_metrics)
