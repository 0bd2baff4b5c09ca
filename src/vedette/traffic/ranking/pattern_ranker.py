"""`PatternRanker`: a site's bounded change to the log odds of each pattern."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from vedette.features.schema import Schema
from vedette.section import Array, Section
from vedette.storage.model_file import ModelFile
from vedette.storage.validation import SectionValidator
from vedette.traffic.detectors.base import Evidence
from vedette.traffic.incidents.features import Features
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.ranking import patterns
from vedette.traffic.ranking.findings import LabeledFinding, compute_detector_log_odds
from vedette.traffic.ranking.votes import VOTE_UNITS, compute_rarity, require_cells

RANKER_SECTION = "pattern_ranker"
MALICIOUS_WEIGHT, BENIGN_WEIGHT = 1.5, 1.0
"""The log odds of one site's full vote."""
MAX_VOTE_COUNT = 2

_MIN_RETAINED_FRACTION = 0.25
"""Of the log odds of a finding that must stay on its side of the alert threshold."""
_MIN_WEIGHT = 0.05
_MIN_MALICIOUS_VOTE = 0.2
_PROTECTED_SIMILARITY = 0.5


@dataclass(frozen=True)
class PatternRanker:
    weights: Array
    """In log odds, for each cell."""
    can_cross: Array
    """The cells whose weight may take a finding across the alert threshold."""

    @classmethod
    def fit(
        cls,
        findings: Sequence[LabeledFinding],
        own_votes: Array,
        other_votes: Array | None = None,
        simulated_attacks: Sequence[Incident] = (),
    ) -> Self:
        """Combine one site's `findings` and their votes with the sum of the other sites' votes."""
        other_votes = np.zeros_like(own_votes) if other_votes is None else other_votes
        own_malicious, own_missed, own_benign = own_votes / VOTE_UNITS
        malicious, missed, benign = (own_votes + other_votes) / VOTE_UNITS
        # The site's own findings and verdicts overrule what the others have confirmed.
        support = own_malicious + (malicious - own_malicious) * compute_rarity(findings)
        increase = MALICIOUS_WEIGHT * np.minimum(support * (1 - own_benign), MAX_VOTE_COUNT)
        decrease = BENIGN_WEIGHT * np.minimum(benign, MAX_VOTE_COUNT)
        # No number of benign votes cancels a confirmed attack.
        weights = np.where(malicious >= _MIN_MALICIOUS_VOTE, increase, increase - decrease)

        # An attack that alerted anyway does not show that the threshold is too high.
        can_alert = np.maximum(own_missed, missed - benign) >= _MIN_MALICIOUS_VOTE
        # One other site cannot turn findings that this site already has into incidents.
        is_familiar = _select_similar_cells(_list_near_misses(findings), _MIN_MALICIOUS_VOTE)
        can_alert &= ~is_familiar | (own_missed >= _MIN_MALICIOUS_VOTE) | (missed > 1)
        confirmed = [item.incident for item in findings if item.label == "malicious"]
        is_protected = _select_similar_cells(
            [*confirmed, *simulated_attacks], _PROTECTED_SIMILARITY
        )
        # More than one vote requires two sites.
        can_dismiss = (benign > 1) & ~is_protected & patterns.select_timing_only_cells()
        weights[np.abs(weights) < _MIN_WEIGHT] = 0
        return cls(weights.astype(np.float32), np.where(weights > 0, can_alert, can_dismiss))

    @classmethod
    def from_model_file(cls, model_file: ModelFile) -> Self | None:
        if not (section := model_file.extra_sections.get(RANKER_SECTION)):
            return None
        ranker = cls(np.zeros(patterns.CELL_COUNT, np.float32), np.zeros(patterns.CELL_COUNT, bool))
        cells = section.arrays["cells"]
        ranker.weights[cells] = section.arrays["weights"]
        ranker.can_cross[cells] = section.arrays["can_cross"]
        return ranker

    def store_in(self, model_file: ModelFile) -> ModelFile:
        """Store nothing if the ranker changes no score."""
        if not len(cells := np.flatnonzero(self.weights)):
            return model_file
        arrays = {
            "cells": cells,
            "weights": self.weights[cells],
            "can_cross": self.can_cross[cells].astype(np.uint8),
        }
        section = Section({"layout": patterns.LAYOUT_VERSION}, arrays)
        return model_file.with_sections(**{RANKER_SECTION: section})

    def weigh_pattern(
        self, finding_type: str, features: Features, log_odds: float, is_endorsed: bool
    ) -> Evidence | None:
        """Return the evidence for a finding that has `log_odds` without it.

        A C2 can have a poller's pattern, so it is dismissed only if its server `is_endorsed`.
        """
        if (cell := patterns.locate_cell(finding_type, features)) is None:
            return None
        weight, can_cross = float(self.weights[cell]), self.can_cross[cell]
        limit = (_MIN_RETAINED_FRACTION - 1) * log_odds
        if weight > 0:
            weight = weight if can_cross or log_odds >= 0 else min(weight, limit)
            return Evidence("malicious_pattern", weight, "resembles a confirmed attack")
        # A finding below the threshold is not lowered, since its host's context may yet raise it.
        if not weight or log_odds <= 0:
            return None
        weight = weight if can_cross and is_endorsed else max(weight, limit)
        return Evidence("benign_pattern", weight, "resembles findings that were judged benign")


def _list_near_misses(findings: Sequence[LabeledFinding]) -> list[Incident]:
    """Return the unconfirmed findings that one vote could raise to the alert threshold."""
    return [
        incident
        for incident, label in findings
        if label != "malicious" and -MALICIOUS_WEIGHT <= compute_detector_log_odds(incident) < 0
    ]


def _select_similar_cells(incidents: Sequence[Incident], min_similarity: float) -> Array:
    similarities = patterns.spread_values(patterns.count_cells(incidents) > 0, np.maximum)
    return np.asarray(similarities >= min_similarity)


def validate_ranker_section(validator: SectionValidator, schema: Schema) -> None:
    cell_count = require_cells(validator)
    weights = validator.require_array("weights", "float32", cell_count) / MAX_VOTE_COUNT
    is_bounded = (weights >= -BENIGN_WEIGHT) & (weights <= MALICIOUS_WEIGHT)
    validator.require_condition(is_bounded, "weights")
    validator.require_array_in_range("can_cross", "uint8", cell_count, 0, 2)
