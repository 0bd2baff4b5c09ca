"""What `vedette inspect` shows of a traffic model's learned ranking."""

from dataclasses import asdict

import numpy as np

from vedette.scoring.metrics import Metrics
from vedette.section import Array
from vedette.storage.model_file import ModelFile
from vedette.traffic.prevalence.table import Prevalence
from vedette.traffic.ranking.adoption import Adoption
from vedette.traffic.ranking.indicators import load_indicators
from vedette.traffic.ranking.learned import LearnedRanking
from vedette.traffic.ranking.patterns import describe_cell, spread_values
from vedette.traffic.ranking.votes import VOTE_KINDS, VOTE_UNITS, load_votes


def describe_ranking(model_file: ModelFile) -> Metrics:
    """Each list of patterns has only the peaks, the strongest first, and not their neighbors."""
    table, ranker = LearnedRanking.from_model_file(model_file)
    adoption = Adoption.from_model_file(model_file)
    votes = load_votes(model_file)[0] / VOTE_UNITS
    description: Metrics = {
        "votes": [
            {"pattern": describe_cell(cell), "verdict": label, "sites": float(values[cell])}
            for label, values in zip(VOTE_KINDS, votes, strict=True)
            for cell in _find_peaks(values)
        ],
        "patterns": [],
        "indicators": [
            asdict(indicator) | {"site": site_name}
            for site_name, indicators in load_indicators(model_file).items()
            for indicator in indicators
        ],
        "prevalence": table
        and {level.name.lower(): int((table.levels == level).sum()) for level in Prevalence},
        "adoption": adoption and adoption.to_json() | {"summary": list(adoption.describe_result())},
    }
    if ranker:
        description["patterns"] = [
            {
                "pattern": describe_cell(cell),
                "log_odds": round(float(ranker.weights[cell]), 2),
                "can_cross_threshold": bool(ranker.can_cross[cell]),
            }
            for sign in (1, -1)
            for cell in _find_peaks(np.maximum(sign * ranker.weights, 0))
        ]
    return description


def _find_peaks(values: Array) -> list[int]:
    """Select the highest cell, discard those that resemble it, and repeat."""
    remaining, cells = values.copy(), []
    while remaining.any():
        cells.append(cell := int(remaining.argmax()))
        remaining[spread_values(np.arange(len(values)) == cell, np.maximum) > 0] = 0
    return cells
