"""`LearnedRanking`: the parts of a site's model that re-rank the detectors' findings."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

from vedette.storage.model_file import ModelFile
from vedette.traffic.detectors.base import Evidence, Finding, sum_weights
from vedette.traffic.incidents.features import Features, extract_features
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.incidents.types import DISCOUNTED_TYPES
from vedette.traffic.prevalence.evidence import is_endorsed_server, weigh_site_prevalence
from vedette.traffic.prevalence.table import PrevalenceTable
from vedette.traffic.ranking.findings import compute_detector_log_odds
from vedette.traffic.ranking.pattern_ranker import PatternRanker


class LearnedRanking(NamedTuple):
    table: PrevalenceTable | None = None
    ranker: PatternRanker | None = None

    @classmethod
    def from_model_file(cls, model_file: ModelFile | None) -> Self:
        if not model_file:
            return cls()
        return cls(
            PrevalenceTable.from_model_file(model_file), PatternRanker.from_model_file(model_file)
        )

    def store_in(self, model_file: ModelFile) -> ModelFile:
        model_file = self.table.store_in(model_file) if self.table else model_file
        return self.ranker.store_in(model_file) if self.ranker else model_file

    def adjust_finding(self, finding: Finding) -> None:
        """Add the learned evidence to `finding`, whose `log_odds` must be set."""
        if not (any(self) and (features := extract_features(finding))):
            return
        source, name = finding.trigger.event["src_ip"], finding.domain
        weigh = partial(self._weigh, finding.type, source, name, features, finding.log_odds)
        evidence = weigh()
        if finding.type in DISCOUNTED_TYPES and any(item.weight < 0 for item in evidence):
            finding.undiscounted = replace(finding)
            _add_evidence(finding.undiscounted, weigh(min_weight=0))
        _add_evidence(finding, evidence)

    def is_alert(self, incident: Incident) -> bool:
        """Return True if the strongest finding of `incident` reaches the threshold here."""
        features, log_odds = incident.features, compute_detector_log_odds(incident)
        evidence = self._weigh(incident.type, incident.source, incident.domain, features, log_odds)
        return log_odds + sum_weights(evidence) >= 0

    def _weigh(
        self,
        finding_type: str,
        source: str | None,
        name: str | None,
        features: Features,
        log_odds: float,
        min_weight: float = -math.inf,
    ) -> list[Evidence]:
        evidence: list[Evidence] = []
        is_endorsed = False
        if self.table:
            items = weigh_site_prevalence(finding_type, source, name, features, self.table)
            evidence += (item for item in items if item.weight >= min_weight)
            is_endorsed = is_endorsed_server(finding_type, source, name, features, self.table)
        log_odds += sum_weights(evidence)
        if self.ranker:
            item = self.ranker.weigh_pattern(finding_type, features, log_odds, is_endorsed)
            evidence += [item] if item and item.weight >= min_weight else []
        return evidence


def _add_evidence(finding: Finding, evidence: list[Evidence]) -> None:
    finding.evidence = [*finding.evidence, *evidence]
    finding.log_odds += sum_weights(evidence)
