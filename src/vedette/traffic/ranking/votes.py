"""Votes: how much each pattern resembles a site's malicious and its benign findings.

A site has at most one vote of each kind in a cell, however large it is and however many verdicts
it has. Their sum is therefore fair to the smallest site, and bounds what wrong verdicts can do.
"""

from collections.abc import Sequence

import numpy as np

from vedette.features.schema import MIN_ROWS_TO_DISCLOSE, Schema
from vedette.section import Array, Section
from vedette.storage.model_file import ModelFile
from vedette.storage.validation import SectionValidator
from vedette.traffic.ranking.findings import LabeledFinding, compute_detector_log_odds
from vedette.traffic.ranking.patterns import CELL_COUNT, LAYOUT_VERSION, count_cells, spread_values

VOTES_SECTION = "verdict_patterns"
VOTE_UNITS = 100
"""One site's full vote. Votes are integers, so that a site can subtract its own exactly."""
VOTE_KINDS = ("malicious", "missed", "benign")
"""A missed attack is malicious, and the detectors alone leave it below the alert threshold."""
VOTES_SHAPE = len(VOTE_KINDS), CELL_COUNT

_RARE_DESTINATION_COUNT = 3


def cast_votes(findings: Sequence[LabeledFinding], is_exact: bool = True) -> Array:
    """Unless `is_exact`, a cell with fewer than `MIN_ROWS_TO_DISCLOSE` destinations has no vote."""
    min_count = 1 if is_exact else MIN_ROWS_TO_DISCLOSE
    malicious = [incident for incident, label in findings if label == "malicious"]
    missed = [incident for incident in malicious if compute_detector_log_odds(incident) < 0]
    benign = [incident for incident, label in findings if label == "benign"]
    groups = malicious, missed, benign
    votes = np.array([spread_values(count_cells(own) >= min_count, np.maximum) for own in groups])
    if is_exact:  # Without masks, this would disclose the counts of the site's other findings.
        votes[:2] *= compute_rarity(findings)
    return np.asarray(np.rint(VOTE_UNITS * votes), np.int64)


def compute_rarity(findings: Sequence[LabeledFinding]) -> Array:
    """Return from 0 to 1 for each cell. A pattern that is common at a site identifies no attack."""
    counts = count_cells(item.incident for item in findings if item.label != "malicious")
    alike_counts = np.maximum(spread_values(counts, np.add), _RARE_DESTINATION_COUNT)
    return np.asarray(_RARE_DESTINATION_COUNT / alike_counts)


def store_votes(model_file: ModelFile, votes: Array, is_exact: bool) -> ModelFile:
    """Store the sum over sites. It has no effect until a site fits its own ranker to it."""
    cells = np.flatnonzero(votes.any(axis=0))
    metadata = {"layout": LAYOUT_VERSION, "is_exact": is_exact}
    section = Section(metadata, {"cells": cells, "votes": votes.take(cells, axis=1)})
    return model_file.with_sections(**{VOTES_SECTION: section})


def load_votes(model_file: ModelFile) -> tuple[Array, bool]:
    """Return the arguments of `store_votes`. A model without them has no votes."""
    votes = np.zeros(VOTES_SHAPE, np.int64)
    if not (section := model_file.extra_sections.get(VOTES_SECTION)):
        return votes, True
    votes[:, section.arrays["cells"]] = section.arrays["votes"]
    return votes, section.metadata["is_exact"]


def require_cells(validator: SectionValidator) -> int:
    """Validate the layout and the indices of a section with sparse cells. Return their count."""
    validator.require_integer("layout", LAYOUT_VERSION, LAYOUT_VERSION)
    return len(validator.require_array_in_range("cells", "int64", None, 0, CELL_COUNT))


def validate_votes_section(validator: SectionValidator, schema: Schema) -> None:
    validator.require_metadata("is_exact", bool)
    votes = validator.require_array("votes", "int64", VOTES_SHAPE[0], require_cells(validator))
    validator.require_condition(votes >= 0, "votes")
