"""Labeled examples for the ranker: the features of every finding of each would-be incident."""

from collections import defaultdict
from itertools import product
from typing import NamedTuple

import numpy as np

from benchmarks.scenarios.attacks import ATTACKS
from benchmarks.scenarios.detections import Detection, load_telemetry
from benchmarks.scenarios.ground_truth import BENIGN_NETWORKS, SCENARIOS, BenignNetwork
from benchmarks.scenarios.injection import (
    DAYS,
    DAYS_FOR_ATTACKS,
    iter_injection_passes,
    list_grid_attacks,
)
from benchmarks.scenarios.real_logs import load_benign_telemetry
from vedette.traffic.engine import DetectionEngine
from vedette.traffic.synthetic import Office, Telemetry, merge_telemetry, simulate_office_day
from vedette.traffic.synthetic.benign import BENIGN_SIMULATORS

SIMULATOR = "simulator"
"""The `network` of the examples that involve no real log."""


class Example(NamedTuple):
    """An incident alerts at its first finding above the threshold, so the strongest one counts."""

    network: str
    group: str
    """benign, benign flows, grid, grid flows, injected, real C2 or real other.

    "flows" means the same day from its conn log only.
    """
    name: str
    findings: tuple
    """Each is a type, and pairs of an evidence name and its weight."""

    @property
    def is_attack(self):
        return not self.group.startswith("benign")


class _FindingRecorder:
    """Takes the place of the engine's `Ranker`."""

    def __init__(self):
        self.records = defaultdict(list)

    def compute_log_odds(self, finding):
        event = finding.trigger.event
        detection = Detection(
            finding.type,
            None if finding.has_many_sources else event["src_ip"],
            None if finding.has_many_destinations else event["dest_ip"],
            finding.domain,
            score=0.0,
            reasons=(),
            direction=finding.direction,
        )
        features = tuple((name, weight) for name, weight, _ in finding.evidence if weight)
        self.records[finding.type, finding.incident_key].append((detection, features))
        return -1.0


def collect_examples(seeds):
    """Run the detectors on the real logs, the injected attacks and the simulator."""
    return [*_iter_real_examples(), *_iter_injected_examples(seeds)] + [
        example for seed in seeds for example in _iter_simulated_examples(seed)
    ]


def _iter_real_examples():
    for network in BENIGN_NETWORKS:
        day = load_benign_telemetry(network)
        yield from _iter_benign_examples(network, "benign", day)
        yield from _iter_benign_examples(network, "benign flows", Telemetry(day.flows))
    for path, category, types, endpoints, home_net, _ in SCENARIOS:
        records = _record_findings(load_telemetry(path), home_net)
        group = "real C2" if category == "C2 channel" else "real other"
        yield Example(path, group, category, _select_findings(records, endpoints, types))


def _iter_injected_examples(seeds):
    for run_index, (seed, network) in enumerate(product(seeds, DAYS)):
        day, grid = load_benign_telemetry(network), list_grid_attacks(run_index)
        yield from _iter_attack_examples(network, "grid", day, grid, seed)
        yield from _iter_attack_examples(network, "grid flows", Telemetry(day.flows), grid, seed)
        if network.path in DAYS_FOR_ATTACKS:
            yield from _iter_attack_examples(network, "injected", day, ATTACKS, seed)


def _iter_simulated_examples(seed):
    office = Office()
    hosts = tuple(client.address for client in office.clients)
    network = BenignNetwork(SIMULATOR, hosts, has_inbound_attacks=True)
    for simulate in BENIGN_SIMULATORS.values():
        cause = simulate(np.random.default_rng(seed), office)
        yield from _iter_benign_examples(network, "benign", cause)
    day = simulate_office_day(np.random.default_rng(seed), office)
    grid = [*list_grid_attacks(0), *list_grid_attacks(1)]
    yield from _iter_attack_examples(network, "grid", day, grid, seed)
    yield from _iter_attack_examples(network, "injected", day, ATTACKS, seed)


def _iter_benign_examples(network, group, telemetry):
    for (finding_type, _), records in _record_findings(telemetry).items():
        if network.is_benign(records[0][0]):
            findings = dict.fromkeys((finding_type, features) for _, features in records)
            yield Example(network.path, group, finding_type, tuple(findings))


def _iter_attack_examples(network, group, day, attacks, seed):
    # What the day triggers without an attack must not count as a detection.
    benign_records = {record for records in _record_findings(day).values() for record in records}
    for injections in iter_injection_passes(network, day, attacks, seed):
        records = _record_findings(merge_telemetry([day, *(item.telemetry for item in injections)]))
        for attack, _, _, endpoints in injections:
            findings = _select_findings(records, endpoints, attack.types, benign_records)
            yield Example(network.path, group, attack.name, findings)


def _record_findings(telemetry, home_net=()):
    recorder = _FindingRecorder()
    engine = DetectionEngine(home_net=home_net, ranker=recorder)
    engine.process_batch(telemetry.flows, telemetry.events)
    return recorder.records


def _select_findings(records_by_incident, endpoints, types, excluded_records=frozenset()):
    findings = (
        (detection.type, features)
        for records in records_by_incident.values()
        for detection, features in records
        if detection.type in types
        and endpoints.matches_detection(detection)
        and (detection, features) not in excluded_records
    )
    return tuple(dict.fromkeys(findings))
