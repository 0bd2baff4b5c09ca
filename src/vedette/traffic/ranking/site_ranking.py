"""`SiteRanking`: a site's verdicts and findings, its votes, and its choice of a model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np

from vedette.config.settings import Settings
from vedette.progress import format_count, logger
from vedette.section import Array
from vedette.storage.model_file import ModelFile
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.logs.label_rules import read_label_rules
from vedette.traffic.prevalence.behaviors import list_finding_keys
from vedette.traffic.prevalence.site_domains import load_previous_model
from vedette.traffic.prevalence.table import PREVALENCE_SECTION, PrevalenceTable
from vedette.traffic.ranking import indicators, replay, votes
from vedette.traffic.ranking.adoption import (
    ADOPTION_SECTION,
    Adoption,
    Candidate,
    ModelCandidate,
    ReplayCounts,
)
from vedette.traffic.ranking.findings import LabeledFinding, label_findings
from vedette.traffic.ranking.learned import LearnedRanking
from vedette.traffic.ranking.pattern_ranker import RANKER_SECTION, PatternRanker
from vedette.traffic.ranking.simulated_attacks import list_simulated_findings
from vedette.traffic.triage.finding_features import list_judged_incidents
from vedette.traffic.triage.indicators import (
    MAX_INDICATOR_COUNT,
    Indicator,
    find_matching_incidents,
    list_shared_indicators,
)
from vedette.traffic.triage.store import open_store

_SITE_SECTIONS = (PREVALENCE_SECTION, RANKER_SECTION, ADOPTION_SECTION)


class SiteRanking:
    def __init__(
        self,
        site_name: str,
        settings: Settings,
        store_paths: Sequence[Path],
        read_incidents: Callable[[], Sequence[Incident]],
        has_labels: bool,
    ) -> None:
        """`read_incidents` runs the detectors on the logs. It is called only if needed."""
        self._site_name, self._settings, self._store_paths = site_name, settings, store_paths
        self._read_incidents = read_incidents
        self._verdicts: list[LabeledFinding] = []
        shared: list[Indicator] = []
        for path in store_paths:
            with open_store(path) as store:
                self._verdicts += map(LabeledFinding._make, list_judged_incidents(store))
                shared += list_shared_indicators(store)
        self.shared_indicators = list(dict.fromkeys(shared))[:MAX_INDICATOR_COUNT]
        # Read the logs now, since a query has a deadline.
        findings = self._findings if self._verdicts or has_labels else []
        self.cast_votes: Callable[[bool], Array] = cache(partial(votes.cast_votes, findings))
        """Takes `is_exact`. Callers must not mutate the result."""

    @cached_property
    def logged_findings(self) -> list[LabeledFinding]:
        return self.label_incidents(self._read_incidents())

    @property
    def judged_incidents(self) -> list[Incident]:
        return [item.incident for item in self._verdicts]

    @cached_property
    def previous(self) -> LearnedRanking:
        """The ranking of `--previous-run`, which is empty without one."""
        return LearnedRanking.from_model_file(self.previous_model)

    @cached_property
    def previous_model(self) -> ModelFile | None:
        previous_run = self._settings.previous_run
        return load_previous_model(previous_run, self._site_name) if previous_run else None

    def adopt_model(
        self,
        model_file: ModelFile,
        kept_model: ModelCandidate,
        model_counts: dict[ModelCandidate, ReplayCounts],
        shared: ModelFile,
        table: PrevalenceTable | None,
    ) -> ModelFile:
        """Return `model_file`, the candidate `kept_model`, with the best ranking.

        `table` is this run's prevalence.
        """
        total_votes, is_exact = votes.load_votes(shared)
        other_votes = np.maximum(total_votes - self.cast_votes(is_exact), 0)
        ranking, adoption = self.select_ranking(other_votes, table)
        shared_indicators = indicators.load_indicators(shared)
        matches = self._match_stores(shared_indicators)
        adoption = replace(
            adoption, indicator_matches=matches, kept_model=kept_model, model_counts=model_counts
        )
        if adoption.counts or matches or kept_model != "new":
            logger.warning(f"Site {self._site_name!r}: {' '.join(adoption.describe_result())}")
        own = indicators.store_indicators(remove_site_sections(model_file), shared_indicators)
        return adoption.store_in(ranking.store_in(own))

    def select_ranking(
        self, other_votes: Array, table: PrevalenceTable | None
    ) -> tuple[LearnedRanking, Adoption]:
        """`other_votes` is the sum of the other sites' votes."""
        if not (table or any(self.previous) or other_votes.any() or self.cast_votes(True).any()):
            return LearnedRanking(), Adoption(site_name=self._site_name, kept="local")
        candidates = self._list_candidates(other_votes, table)
        # Simulated attacks use names that no site has, so only a ranker can affect them.
        has_weights = any(ranker and ranker.weights.any() for _, ranker in candidates.values())
        attacks = list_simulated_findings() if has_weights else ()
        counts = replay.replay_findings(candidates, self._findings, attacks)
        day_count = replay.count_days([item.incident for item in self.logged_findings])
        kept = replay.select_candidate(counts, self._settings.alerts_per_day * day_count)
        return candidates[kept], Adoption(
            site_name=self._site_name, kept=kept, counts=counts, finding_count=len(self._findings)
        )

    def label_incidents(self, incidents: Sequence[Incident]) -> list[LabeledFinding]:
        label_file = self._settings.labels
        label_rules = read_label_rules(label_file) if label_file else None
        return label_findings(incidents, self._verdicts, label_rules)

    @cached_property
    def _findings(self) -> list[LabeledFinding]:
        """Those of the logs, and the judged incidents that the logs no longer contain."""
        logged_ids = {item.incident.id for item in self.logged_findings}
        stored = [item for item in self._verdicts if item.incident.id not in logged_ids]
        stored = [item for item in stored if item.incident.origin == "detector"]
        if unusable_count := sum(not item.incident.features for item in stored):
            logger.warning(
                f"Site {self._site_name!r}: skipped {format_count(unusable_count, 'verdict')} on "
                "incidents that were stored without features. To add those, repeat `vedette hunt "
                "--store` on their logs."
            )
        return [*self.logged_findings, *(item for item in stored if item.incident.features)]

    def _list_candidates(
        self, other_votes: Array, table: PrevalenceTable | None
    ) -> dict[Candidate, LearnedRanking]:
        """Return them in the order of preference. Each table carries this run's ages."""
        findings, previous, own_votes = self._findings, self.previous, self.cast_votes(True)
        ages = table or previous.table
        if table:  # The site's own verdict overrules the other sites' endorsements.
            confirmed = (item for item in findings if item.label == "malicious")
            table = table.remove_levels(
                [key for item in confirmed for key in list_finding_keys(item)]
            )
        local = LearnedRanking(
            ages and ages.copy_levels(None), PatternRanker.fit(findings, own_votes)
        )
        ranker = local.ranker
        if other_votes.any():
            ranker = PatternRanker.fit(findings, own_votes, other_votes, list_simulated_findings())
        candidates: dict[Candidate, LearnedRanking] = {}
        if table or other_votes.any():
            candidates["federated"] = LearnedRanking(table or local.table, ranker)
        if any(previous):
            candidates["previous"] = previous._replace(
                table=ages and ages.copy_levels(previous.table)
            )
        if "federated" not in candidates:  # The site's current verdicts then win a tie.
            return {"local": local, **candidates}
        return {**candidates, "local": local}

    def _match_stores(self, shared_indicators: indicators.SharedIndicators) -> tuple[int, ...]:
        incident_ids: set[int] = set()
        for path in self._store_paths if shared_indicators else ():
            with open_store(path) as store:
                for site_indicators in shared_indicators.values():
                    for indicator in site_indicators:
                        incident_ids.update(find_matching_incidents(store, indicator))
        return tuple(sorted(incident_ids))


def remove_site_sections(model_file: ModelFile) -> ModelFile:
    """Only a site computes these sections, so any in the coordinator's model is forged."""
    sections = model_file.extra_sections
    retained = {name: item for name, item in sections.items() if name not in _SITE_SECTIONS}
    return replace(model_file, extra_sections=retained)
