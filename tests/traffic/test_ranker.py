"""The ranker, its built-in parameters, and the fitting of them."""

import re
from pathlib import Path

import pytest
from traffic.traffic_fixtures import create_seeded_rng, list_incidents

from benchmarks.scenarios.ranker_examples import Example
from benchmarks.scenarios.ranker_fitting import fit_ranker, score_examples
from vedette.traffic import synthetic
from vedette.traffic.detectors import base
from vedette.traffic.detectors.base import Evidence, Finding
from vedette.traffic.detectors.registry import DETECTOR_TYPES
from vedette.traffic.incidents.ranker import BUILT_IN_PATH, Ranker, load_built_in_ranker


def create_finding(origin="detector", **weights):
    evidence = [Evidence(name, weight) for name, weight in weights.items()]
    fields = {"incident_key": (), "trigger": None, "direction": "outbound"}
    return Finding(type="beacon", evidence=evidence, origin=origin, **fields)


def test_log_odds_are_the_offset_plus_scaled_weights():
    ranker = Ranker({"beacon": -1.0}, {"regularity": 2.0})
    assert ranker.compute_log_odds(create_finding(regularity=1.5, plugin_feature=0.25)) == 2.25
    assert ranker.compute_log_odds(create_finding("baseline", regularity=1.5)) == 3.0


def test_built_in_parameters_name_every_detector_and_evidence():
    paths = Path(base.__file__).parent.glob("*.py")
    source = "".join(path.read_text() for path in paths if path.stem != "trained_model")
    ranker = load_built_in_ranker()
    assert set(ranker.scales) == set(re.findall(r'(?:Evidence|_weigh_count)\(\s*"(\w+)"', source))
    assert set(ranker.offsets) == {detector.name for detector in DETECTOR_TYPES}
    assert ranker.to_json() == BUILT_IN_PATH.read_text()


def test_engine_alerts_by_its_ranker():
    flows = synthetic.generate_beacon(create_seeded_rng(), 1e9, "10.1.0.9", "203.0.113.7")
    assert len(list_incidents(flows)) == 1
    assert list_incidents(flows, ranker=Ranker({"beacon": -5.0})) == []


def test_fit_counts_an_example_by_its_strongest_finding():
    early = ("beacon", (("persistence", -3.0),))
    attack = Example("site", "injected", "", (early, ("beacon", (("persistence", 1.0),))))
    poller = ("beacon", (("persistence", 1.0), ("named_server", -0.5)))
    examples = [attack, Example("site", "benign", "", (early, poller))] * 20
    initial = Ranker({"beacon": 0.0}, {"persistence": 1.0, "named_server": 1.0, "unseen": 1.0})
    assert score_examples(initial, examples[:2]).tolist() == [1.0, 0.5]
    ranker = fit_ranker(examples, initial, prior_std=1.0)
    attack_score, poller_score = score_examples(ranker, examples[:2])
    assert attack_score > 0 > poller_score
    assert ranker.scales["unseen"] == 1.0
    assert fit_ranker(examples, initial, 1e-3).scales == pytest.approx(initial.scales, abs=0.01)
