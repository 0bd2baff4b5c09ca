"""What federating changes: each site alone, and with the ranking that it adopts."""

from collections import Counter
from functools import partial
from itertools import chain, product

import numpy as np

from benchmarks.scenarios.detections import (
    evaluate_attack,
    get_telemetry_path,
    list_incidents,
    load_telemetry,
    run_vedette,
)
from benchmarks.scenarios.formatting import Detail, describe_false_incidents, format_row
from benchmarks.scenarios.ground_truth import (
    BENIGN_NETWORKS,
    HELD_OUT_LOGS,
    SCENARIOS,
    TUNING_NOTE,
)
from benchmarks.scenarios.real_logs import count_host_days
from benchmarks.support.measurements import Measurement
from benchmarks.support.ranking import collect_inventory, federate_rankings
from vedette.durations import DAY
from vedette.traffic import synthetic
from vedette.traffic.prevalence.inventory import read_domain_inventory
from vedette.traffic.synthetic.command_and_control import BeaconProfile, simulate_beacon
from vedette.traffic.synthetic.office_day import C2_NAME

_TRIAGE_LEVELS = ("no verdicts", "incidents", "findings")
"""What the other sites' analysts have judged."""
_CLIENT_COUNTS = (2, 3, 4, 6, 8, 12)
_INFECTED_OFFICE_COUNT = 3
_RUN_DAYS = {0: {"same day": 0, "first run": 7}, 7: {"second run": 8}}
"""By the day that each run trains on, the days that its rankings are used on."""
_OFFICE_ATTACKS = {
    C2_NAME: ("shared C2", BeaconProfile()),
    # The simulated offices use this domain legitimately, and some poll the next name.
    "api.video-calls.example": ("C2 on a common domain", BeaconProfile()),
    "api.weather-widget.test": ("C2 on a polled name", BeaconProfile()),
    "www.operator.invalid": (
        "C2 with many tasks",
        BeaconProfile(period_seconds=600, task_fraction=0.3),
    ),
}


def report_federation(seeds):
    yield "Built-in detectors alone, and with the ranking from the real protocol and replay."
    yield "The other sites have judged nothing, their incidents, or also their findings, by the"
    yield "ground truth. A site's own ground truth is never used for it."
    yield from _report_real_networks()
    yield from _report_simulated_offices(seeds)


def _report_real_networks():
    home_nets = dict.fromkeys((network.path for network in BENIGN_NETWORKS), ())
    home_nets |= {_get_site_name(scenario): scenario.home_net for scenario in SCENARIOS}
    inventories = {name: _read_inventory(name, home_net) for name, home_net in home_nets.items()}
    rankings = _list_rankings(inventories)
    yield f"{len(inventories)} real networks with their attacks, each on the logs it contributed."
    yield format_row("false incidents", "alone", *_TRIAGE_LEVELS)
    false_counts = np.zeros(1 + len(_TRIAGE_LEVELS), int)
    for network in BENIGN_NETWORKS:
        telemetry = load_telemetry(network.path)
        false_incidents = [
            [item for item in list_incidents(analysis) if _is_false(network, item)]
            for analysis in (run_vedette(telemetry, ranking=own) for own in rankings[network.path])
        ]
        false_counts += (counts := list(map(len, false_incidents)))
        yield format_row(network.path, *counts)
        yield from describe_false_incidents(false_incidents[-1])
    rates = false_counts / sum(map(count_host_days, BENIGN_NETWORKS))
    yield format_row("all", *false_counts)
    yield format_row("per host-day", *(f"{rate:.2f}" for rate in rates))
    yield TUNING_NOTE
    for level, rate in zip(_TRIAGE_LEVELS, rates[1:], strict=True):
        yield Measurement(f"false incidents per host-day, {level}", rate, "", max_value=0.15)
        yield Measurement(f"federated / alone, {level}", rate / rates[0], "", max_value=0.5)

    lost_count = 0
    for scenario in SCENARIOS:
        analyze = partial(run_vedette, load_telemetry(scenario.path), scenario.home_net)
        alone, *federated = (
            evaluate_attack(analyze(ranking=own).detections, scenario.endpoints, scenario.types, 0)
            for own in rankings[_get_site_name(scenario)]
        )
        if alone.is_incident and not all(outcome.is_incident for outcome in federated):
            lost_count += 1
            yield Detail(f"    lost: {scenario.path}")
    yield Measurement("real attacks that federating loses", lost_count, "", max_value=0)
    yield from _report_held_out_logs(inventories)


def _report_held_out_logs(inventories):
    rankings = _list_rankings(inventories | {name: _read_inventory(name) for name in HELD_OUT_LOGS})
    yield f"{len(HELD_OUT_LOGS)} held-out real logs as further sites, which have no verdicts."
    yield format_row("incidents", "alone", *_TRIAGE_LEVELS)
    for name in HELD_OUT_LOGS:
        analyses = [run_vedette(load_telemetry(name), ranking=own) for own in rankings[name]]
        incidents = list(map(list_incidents, analyses))
        yield format_row(name.rpartition("/")[2], *map(len, incidents))
        for title, own in ("alone", incidents[0]), ("federated", incidents[-1]):
            yield from (Detail(f"    {title}: {incident}") for incident in own)


def _read_inventory(name, home_net=()):
    return read_domain_inventory([get_telemetry_path(name)], home_net, requires_names=False)


def _list_rankings(inventories):
    """Return each real site's ranking alone, and then for each of `_TRIAGE_LEVELS`."""
    rankings_by_level = _federate_at_each_level(inventories, _get_real_label)
    return {name: [None, *(own[name] for own in rankings_by_level)] for name in inventories}


def _report_simulated_offices(seeds):
    yield f"Synthetic offices of {', '.join(map(str, _CLIENT_COUNTS))} clients, on the day that"
    yield f"they trained on and later. {_INFECTED_OFFICE_COUNT} have the same C2 on every day."
    yield format_row("incidents", "alone", *_TRIAGE_LEVELS)
    counts = Counter()
    for seed in seeds:
        tables = None
        for training_day, test_days in _RUN_DAYS.items():
            offices = _simulate_offices(seed, training_day, [C2_NAME])
            inventories = {name: collect_inventory(logs) for name, logs in offices.items()}
            rankings_by_level = _federate_at_each_level(inventories, _get_office_label, tables)
            tables = {name: ranking.table for name, ranking in rankings_by_level[0].items()}
            for run_name, test_day in test_days.items():
                offices = _simulate_offices(seed, test_day, _OFFICE_ATTACKS)
                counts.update((run_name, *key) for key in _iter_kinds(offices, rankings_by_level))
    lost_count = 0
    attack_kinds = [kind for kind, _ in _OFFICE_ATTACKS.values()]
    for run_name, kind in product(chain(*_RUN_DAYS.values()), ["false", *attack_kinds]):
        row = [counts[run_name, kind, index] for index in range(1 + len(_TRIAGE_LEVELS))]
        yield format_row(f"{run_name}: {kind}", *row)
        lost_count += row[0] - min(row) if kind in attack_kinds else 0
    yield Measurement("simulated C2 incidents that federating loses", lost_count, "", max_value=0)


def _iter_kinds(offices, rankings_by_level):
    """Yield each incident's kind, with the index of its column."""
    for name, logs in offices.items():
        for index, ranking in enumerate([None, *(own[name] for own in rankings_by_level)]):
            for incident in list_incidents(run_vedette(logs, ranking=ranking)):
                yield _classify_incident(name, incident), index


def _federate_at_each_level(inventories, get_label, previous_tables=None):
    """Return the sites' rankings for each of `_TRIAGE_LEVELS`."""

    def get_incident_label(site_name, incident):
        return get_label(site_name, incident) if incident.is_alert else None

    return [
        federate_rankings(inventories, function, previous_tables)
        for function in (None, get_incident_label, get_label)
    ]


def _get_site_name(scenario):
    """The captures in one directory are from one laboratory."""
    return scenario.path.partition("/")[0]


def _is_false(network, incident):
    is_c2 = network.c2_address and incident.destination == network.c2_address
    return network.is_benign(incident) and not is_c2


def _get_real_label(site_name, incident):
    for network in BENIGN_NETWORKS:
        if network.path == site_name and _is_false(network, incident):
            return "benign"
    for scenario in SCENARIOS:
        is_attack = incident.type in scenario.types and scenario.endpoints.matches_detection(
            incident
        )
        if _get_site_name(scenario) == site_name and is_attack:
            return "malicious"
    return None


def _get_office_label(site_name, incident):
    return "malicious" if incident.domain == C2_NAME else "benign"


def _simulate_offices(seed, day, c2_names):
    offices = {}
    for index, client_count in enumerate(_CLIENT_COUNTS):
        start_time = synthetic.Office().start_time + day * DAY
        office = synthetic.Office(start_time=start_time, client_count=client_count)
        rng = np.random.default_rng([seed, index, day])
        parts = [synthetic.simulate_office_day(rng, office)]
        for name in c2_names if index < _INFECTED_OFFICE_COUNT else ():
            profile = _OFFICE_ATTACKS[name][1]
            parts.append(simulate_beacon(rng, start_time, office.infected_client, name, profile))
        offices[f"office-{index}"] = synthetic.merge_telemetry(parts)
    return offices


def _classify_incident(site_name, incident):
    infected_hosts = {
        f"office-{index}": synthetic.Office(client_count=client_count).infected_client.address
        for index, client_count in enumerate(_CLIENT_COUNTS[:_INFECTED_OFFICE_COUNT])
    }
    is_attack = incident.type == "beacon" and incident.domain in _OFFICE_ATTACKS
    is_attack &= incident.source == infected_hosts.get(site_name)
    return _OFFICE_ATTACKS[incident.domain][0] if is_attack else "false"
