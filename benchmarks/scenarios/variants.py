"""Whether an attack that one site has confirmed ranks higher at a site that has never seen it."""

from dataclasses import replace
from functools import partial
from itertools import product
from statistics import mean

import numpy as np

from benchmarks.scenarios.detections import get_time_range, list_incidents, run_vedette
from benchmarks.scenarios.formatting import format_fraction, format_row
from benchmarks.scenarios.ground_truth import BENIGN_NETWORKS
from benchmarks.scenarios.injection import DAYS_FOR_ATTACKS
from benchmarks.scenarios.real_logs import analyze_benign_network, load_benign_telemetry
from benchmarks.support.measurements import Measurement
from benchmarks.support.ranking import collect_inventory, create_site
from vedette.durations import HOUR
from vedette.traffic.synthetic import Client, Office, merge_telemetry, simulate_office_day
from vedette.traffic.synthetic import command_and_control as c2
from vedette.traffic.synthetic.intrusion import simulate_lateral_movement, simulate_upload

_CONFIRMED_DOMAIN, _UNSEEN_DOMAIN = "first-operator.invalid", "second-operator.test"
_TARGET_HOST_NUMBER = 240


def _create_beacon(period_seconds, jitter, hours, port=443):
    profile = c2.BeaconProfile(
        period_seconds=period_seconds, jitter=jitter, duration_seconds=hours * HOUR
    )
    return partial(c2.simulate_beacon, profile=profile, port=port)


def _create_tunnel(**settings):
    return partial(
        c2.simulate_dns_tunnel, profile=replace(c2.TUNNEL_PROFILES["slow_c2"], **settings)
    )


def _simulate_remote_execution(rng, start_time, client, domain, technique):
    target = f"{client.address.rpartition('.')[0]}.{_TARGET_HOST_NUMBER}"
    return simulate_lateral_movement(rng, start_time, client.address, target, technique)


_VARIANTS = {
    # What one site confirms, and then what another site meets, with other settings and seeds.
    "brief beacon": (_create_beacon(60, 0.5, 0.6), _create_beacon(100, 0.3, 0.8)),
    "slow beacon": (_create_beacon(3600, 0.1, 13), _create_beacon(2400, 0.25, 9)),
    "beacon on a mail port": (_create_beacon(300, 0.2, 12, 993), _create_beacon(120, 0.4, 8, 995)),
    "named long connection": tuple(
        partial(c2.simulate_long_connection, duration_seconds=hours * HOUR) for hours in (8, 12)
    ),
    "sparse DNS tunnel": (
        _create_tunnel(query_count=60, interval_seconds=300),
        _create_tunnel(query_count=45, interval_seconds=600, max_length=50),
    ),
    "small upload": tuple(
        partial(simulate_upload, total_bytes=size, duration_seconds=hours * HOUR)
        for size, hours in ((9e6, 1), (15e6, 3))
    ),
    "remote execution by SSH": 2 * (partial(_simulate_remote_execution, technique="ssh"),),
}


def report_variants(seeds):
    yield "A synthetic office confirms one attack. Four real networks train without it, and"
    yield "then meet it with other settings. The rank is among all the network's findings."
    yield format_row(
        "", "higher score", "rank alone", "federated", "alerts alone", "federated", "new false"
    )
    networks = [network for network in BENIGN_NETWORKS if network.path in DAYS_FOR_ATTACKS]
    sites = {
        network: create_site(
            network.path, collect_inventory(load_benign_telemetry(network)).incidents
        )
        for network in networks
    }
    all_results = []
    for name, (simulate_confirmed, simulate_unseen) in _VARIANTS.items():
        votes = [_confirm_attack(simulate_confirmed, seed) for seed in seeds]
        results = [
            _evaluate_attack(
                simulate_unseen, network, sites[network].select_ranking(own, None)[0], seed
            )
            for (seed, own), network in product(zip(seeds, votes, strict=True), networks)
        ]
        all_results += results
        yield _format_results(name, results)
    yield _format_results("all", all_results)
    fraction = mean(federated["score"] > alone["score"] for alone, federated in all_results)
    yield Measurement("variants with a higher score", 100 * fraction, "%")


def _confirm_attack(simulate, seed):
    """Return the votes of an office whose analyst has judged only this attack."""
    rng, office = np.random.default_rng([seed, 0]), Office(client_count=4)
    attack = simulate(rng, office.start_time + HOUR, office.infected_client, _CONFIRMED_DOMAIN)
    inventory = collect_inventory(merge_telemetry([simulate_office_day(rng, office), attack]))

    def get_label(site_name, incident):
        return "malicious" if _is_attack(incident, _CONFIRMED_DOMAIN) else None

    return create_site("office", inventory.incidents, get_label).cast_votes(True)


def _evaluate_attack(simulate, network, ranking, seed):
    """Return the attack's figures alone, and with `ranking`."""
    day, host = load_benign_telemetry(network), network.hosts[-1]
    client = Client(host, f"{host.rpartition('.')[0]}.254")
    rng, start_time = np.random.default_rng([seed, 1]), get_time_range(day.flows)[0] + HOUR
    telemetry = merge_telemetry([day, simulate(rng, start_time, client, _UNSEEN_DOMAIN)])
    false_count = sum(map(network.is_benign, list_incidents(analyze_benign_network(network))))
    results = []
    for own in (None, ranking):
        detections = run_vedette(telemetry, ranking=own).detections
        attacks = [item for item in detections if _is_attack(item, _UNSEEN_DOMAIN)]
        others = [item for item in detections if item not in attacks and network.is_benign(item)]
        score = max((item.score for item in attacks), default=0)
        results.append(
            {
                "score": score,
                "rank": 1 + sum(item.score >= score for item in others),
                "is_alert": any(item.is_alert for item in attacks),
                "new_false_count": sum(item.is_alert for item in others) - false_count,
            }
        )
    return results


def _is_attack(incident, domain):
    is_target = (incident.destination or "").endswith(f".{_TARGET_HOST_NUMBER}")
    return incident.domain == domain or (incident.type == "lateral_movement" and is_target)


def _format_results(name, results):
    columns = list(zip(*results, strict=True))
    return format_row(
        name,
        format_fraction(federated["score"] > alone["score"] for alone, federated in results),
        *(f"{mean(item['rank'] for item in column):.1f}" for column in columns),
        *(format_fraction(item["is_alert"] for item in column) for column in columns),
        sum(item["new_false_count"] for item in columns[1]),
    )
