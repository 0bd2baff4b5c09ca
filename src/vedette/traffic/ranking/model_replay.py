"""Replays a site's recent logs with each candidate model, and selects the best."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from vedette.storage.model_file import ModelFile
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.ranking.adoption import ModelCandidate, ReplayCounts
from vedette.traffic.ranking.findings import LabeledFinding
from vedette.traffic.ranking.recent_logs import RecentLogs, iter_incidents
from vedette.traffic.ranking.simulated_attacks import (
    detect_simulated_attacks,
    list_simulated_findings,
)

type _Endpoints = tuple[str | None, str | None]
"""A source and a destination. None stands for many."""


class ModelReplay:
    def __init__(
        self,
        logs: RecentLogs,
        home_net: Sequence[str],
        label_incidents: Callable[[Sequence[Incident]], Sequence[LabeledFinding]],
    ) -> None:
        self._logs, self._home_net, self._label_incidents = logs, home_net, label_incidents
        self.models: dict[ModelCandidate, ModelFile] = {}
        self._alerts: dict[ModelCandidate, Sequence[LabeledFinding]] = {}
        self._simulated: dict[ModelCandidate, Sequence[Incident]] = {}

    def run_candidate(self, name: ModelCandidate, model_file: ModelFile) -> None:
        """Detect incidents in the logs and in the simulated attacks."""
        self.models[name] = model_file
        active_model = None if name == "detectors" else model_file
        incidents = iter_incidents(self._logs, active_model, self._home_net)
        self._alerts[name] = self._label_incidents([item for item in incidents if item.is_alert])
        self._simulated[name] = (
            detect_simulated_attacks(active_model) if active_model else list_simulated_findings()
        )

    def count_incidents(self) -> dict[ModelCandidate, ReplayCounts]:
        """Count attacks by endpoints, since the candidates give one attack different types."""
        confirmed_attacks = _collect_endpoints(
            item for own in self._alerts.values() for item, label in own if label == "malicious"
        )
        required_attacks = _collect_endpoints(self._simulated["baseline"])
        counts = {}
        for name, own in self._alerts.items():
            labels = [item.label for item in own]
            simulated_count = _count_detected(required_attacks, self._simulated[name])
            counts[name] = ReplayCounts(
                confirmed=_count_detected(confirmed_attacks, [item.incident for item in own]),
                simulated=simulated_count,
                false=labels.count("benign"),
                untriaged=labels.count(None),
                lost=len(required_attacks) - simulated_count,
            )
        return counts


def select_model(
    counts: Mapping[ModelCandidate, ReplayCounts], alert_budget: float
) -> ModelCandidate:
    """Return the best of those within `alert_budget` of "detectors". The first wins a tie.

    Untriaged incidents do not rank them, since they may be attacks that another site has labeled.
    """
    limit = counts["detectors"].false + counts["detectors"].untriaged + alert_budget
    eligible = {name: own for name, own in counts.items() if own.false + own.untriaged <= limit}
    ranks = {name: (own.confirmed, -own.lost, -own.false) for name, own in eligible.items()}
    return max(ranks, key=ranks.__getitem__)


def _collect_endpoints(incidents: Iterable[Incident]) -> set[_Endpoints]:
    return {(item.source, item.destination) for item in incidents if item.is_alert}


def _count_detected(attacks: set[_Endpoints], incidents: Sequence[Incident]) -> int:
    """A classifier's incident has all flagged flows of a source, whatever their destinations."""
    endpoints = _collect_endpoints(incidents)
    classified = _collect_endpoints(item for item in incidents if item.origin == "classifier")
    return sum(attack in endpoints or (attack[0], None) in classified for attack in attacks)
