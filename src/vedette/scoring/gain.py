"""`SiteGain`: a site's accuracy with its federated model, against its best local-only model."""

from dataclasses import dataclass
from enum import StrEnum

from vedette.progress import format_count
from vedette.scoring.intervals import compute_paired_interval
from vedette.scoring.metrics import Metrics
from vedette.section import Array


class GainOutcome(StrEnum):
    GAIN = "gain"
    NOT_SIGNIFICANT = "not significant"
    LOSS = "loss"
    NO_BASELINE = "no baseline"


@dataclass(frozen=True)
class SiteGain:
    """Both models predict the most probable class of the same held-out rows. Rates are percent."""

    local_model: str | None
    """The model that the site's validation rows selected. None for a sum over sites."""
    row_count: int
    both_correct_count: int
    only_federated_correct_count: int
    only_local_correct_count: int

    @classmethod
    def from_counts(cls, local_model: str | None, counts: Array) -> SiteGain:
        """`counts` is [local model is correct, federated model is correct], and is not all 0."""
        (neither, only_federated), (only_local, both) = counts.tolist()
        row_count = neither + only_federated + only_local + both
        return cls(local_model, row_count, both, only_federated, only_local)

    @property
    def local_accuracy(self) -> float:
        return 100 * (self.both_correct_count + self.only_local_correct_count) / self.row_count

    @property
    def federated_accuracy(self) -> float:
        return 100 * (self.both_correct_count + self.only_federated_correct_count) / self.row_count

    @property
    def points(self) -> float:
        """The federated accuracy minus the local one, in percentage points."""
        return self.federated_accuracy - self.local_accuracy

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of `points`."""
        return compute_paired_interval(
            self.only_federated_correct_count, self.only_local_correct_count, self.row_count
        )

    @property
    def outcome(self) -> GainOutcome:
        low, high = self.interval
        if low <= 0 <= high:
            return GainOutcome.NOT_SIGNIFICANT
        return GainOutcome.GAIN if low > 0 else GainOutcome.LOSS

    def describe(self) -> str:
        """Return the result as sentences addressed to the site."""
        verdict = {
            GainOutcome.GAIN: "This site gained by joining",
            GainOutcome.LOSS: "This site is more accurate alone",
            GainOutcome.NOT_SIGNIFICANT: "Joining made no significant difference to this site",
        }[self.outcome]
        low, high = self.interval
        return (
            f"{verdict}. On its {format_count(self.row_count, 'held-out row')}, the most probable "
            f"class is correct for {self.federated_accuracy:.2f}% with its federated model and "
            f"{self.local_accuracy:.2f}% with its best local-only model ({self.local_model}): "
            f"{self.points:+.2f} points, with a 95% confidence interval of {low:+.2f} to "
            f"{high:+.2f}."
        )

    def to_metrics(self) -> Metrics:
        """Return the entry in `metrics.json`."""
        return {
            "rows": self.row_count,
            "local_model": self.local_model,
            "local_accuracy": self.local_accuracy,
            "federated_accuracy": self.federated_accuracy,
            "points": self.points,
            "interval": list(self.interval),
            "outcome": self.outcome.value,
        }
