"""Compare rankers, leaving one real network out at a time, and write the best as the built-in one.

Run `python -m benchmarks.scenarios.train_ranker`, and then the tests in tests/traffic.
"""

import argparse
import json
from collections import Counter
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.scenarios.formatting import format_row
from benchmarks.scenarios.ground_truth import BENIGN_NETWORKS, TUNING_NOTE
from benchmarks.scenarios.ranker_examples import SIMULATOR, Example, collect_examples
from benchmarks.scenarios.ranker_fitting import add_anomaly_scores, fit_ranker, score_examples
from benchmarks.support.measurements import print_measurements
from vedette.traffic.incidents.ranker import BUILT_IN_PATH, Ranker, load_built_in_ranker

_PRIOR_STDS = (0.1, 0.3)
_FALSE_COSTS = (1, 5, 25)
_WEAK_PRIOR_STD = 3.0
_MIN_GRID_RECALL = 0.95
_GROUPS = ("benign", "benign flows", "grid", "grid flows", "injected", "real C2", "real other")


class Candidate(NamedTuple):
    name: str
    ranker: Ranker | None
    """Fitted on every network. None if it needs a feature that the engine does not compute."""
    alert_counts: Counter
    """By group, each example scored without its own network."""
    totals: Counter

    @property
    def has_required_recall(self):
        counts, totals = self.alert_counts, self.totals
        return counts["real C2"] == totals["real C2"] and all(
            counts[group] >= _MIN_GRID_RECALL * totals[group] for group in ("grid", "grid flows")
        )

    @property
    def sort_key(self):
        """Lower is better. False incidents are never traded for recall."""
        false_counts = [self.alert_counts[group] for group in _GROUPS[:2]]
        return not self.has_required_recall, *false_counts, -self.alert_counts.total()


def compare_rankers(examples):
    """Return the candidates, with the hand-set weights first so that they win a tie."""
    built_in = load_built_in_ranker()
    hand_set = Ranker(dict.fromkeys(built_in.offsets, 0.0), dict.fromkeys(built_in.scales, 1.0))
    real = [example for example in examples if example.network != SIMULATOR]
    candidates = [_create_candidate("hand-set", hand_set, real, score_examples(hand_set, real))]
    for prior_std, false_cost in product(_PRIOR_STDS, _FALSE_COSTS):
        ranker, scores = _cross_validate(examples, real, hand_set, prior_std, false_cost)
        name = f"shrunk, std {prior_std}, cost {false_cost}"
        candidates.append(_create_candidate(name, ranker, real, scores))
    return [*candidates, *_iter_simulator_candidates(examples, hand_set)]


def report_rankers(seeds):
    yield from _format_candidates(compare_rankers(collect_examples(seeds)))


def _cross_validate(examples, real, *settings):
    """Return the ranker of all networks, and the held-out scores of the `real` examples."""
    # Real attacks are only ever tested.
    training = [
        example
        for example in examples
        if not (
            example.group.startswith("real") or (example.network == SIMULATOR and example.is_attack)
        )
    ]
    ranker = fit_ranker(training, *settings)
    scores = score_examples(ranker, real)
    for network in BENIGN_NETWORKS:
        fold = fit_ranker([item for item in training if item.network != network.path], *settings)
        indices = np.flatnonzero([example.network == network.path for example in real])
        scores[indices] = score_examples(fold, [real[index] for index in indices])
    return ranker, scores


def _iter_simulator_candidates(examples, hand_set):
    """Yield supervised plus anomaly scores that have seen no real log, and no prior scales."""
    benign = [item for item in examples if item.network == SIMULATOR and not item.is_attack]
    examples = add_anomaly_scores(examples, benign, hand_set)
    simulated = [example for example in examples if example.network == SIMULATOR]
    real = [example for example in examples if example.network != SIMULATOR]
    blank = Ranker(hand_set.offsets, dict.fromkeys([*hand_set.scales, "anomaly"], 0.0))
    for false_cost in _FALSE_COSTS:
        scores = score_examples(fit_ranker(simulated, blank, _WEAK_PRIOR_STD, false_cost), real)
        yield _create_candidate(f"simulator and anomaly, cost {false_cost}", None, real, scores)


def _create_candidate(name, ranker, examples, scores):
    groups = np.array([example.group for example in examples])
    return Candidate(name, ranker, Counter(groups[scores >= 0].tolist()), Counter(groups.tolist()))


def _select_best(candidates):
    return min(candidates, key=lambda candidate: candidate.sort_key)


def _format_candidates(candidates):
    yield "Incidents in each real network, by a ranker that was fitted without that network."
    yield f"{TUNING_NOTE} That favors hand-set and shrunk rankers."
    yield format_row("", *_GROUPS)
    yield format_row("examples", *(candidates[0].totals[group] for group in _GROUPS))
    for candidate in candidates:
        yield format_row(candidate.name, *(candidate.alert_counts[group] for group in _GROUPS))
    yield f"Fewest false incidents at the required recall: {_select_best(candidates).name}."


def _load_examples(seeds, cache_path):
    if cache_path and cache_path.exists():
        return [Example(*fields) for fields in json.loads(cache_path.read_text())]
    examples = collect_examples(seeds)
    if cache_path:
        cache_path.write_text(json.dumps(examples))
    return examples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="repetitions of each simulation")
    parser.add_argument("--cache", type=Path, help="a file of examples to reuse, or to create")
    parser.add_argument("--output", type=Path, default=BUILT_IN_PATH)
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1.")
    candidates = compare_rankers(_load_examples(range(arguments.seeds), arguments.cache))
    print_measurements(_format_candidates(candidates))
    best = _select_best([candidate for candidate in candidates if candidate.ranker])
    arguments.output.write_text(best.ranker.to_json())
    print(f"Wrote the {best.name} parameters to {arguments.output}.")


if __name__ == "__main__":
    main()
