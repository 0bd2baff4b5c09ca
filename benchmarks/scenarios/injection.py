"""Recall on simulated attacks that are injected into the real benign days."""

from itertools import batched, product
from typing import NamedTuple
from zlib import crc32

import numpy as np
import polars as pl

from benchmarks.scenarios.attacks import (
    ATTACKS,
    GRID_JITTERS,
    GRID_PERIODS,
    Attack,
    AttackContext,
    create_grid_attack,
)
from benchmarks.scenarios.detections import (
    Outcome,
    evaluate_attack,
    get_time_range,
    group_items,
    run_vedette,
)
from benchmarks.scenarios.formatting import describe_miss, format_delay, format_fraction, format_row
from benchmarks.scenarios.ground_truth import BENIGN_NETWORKS, Endpoints
from benchmarks.scenarios.real_logs import load_benign_telemetry
from benchmarks.scenarios.rita import PRIVATE_CIDRS, run_rita
from benchmarks.support.measurements import Measurement
from vedette.durations import DAY
from vedette.traffic.synthetic import Client, Telemetry, merge_telemetry
from vedette.traffic.synthetic.internet import sample_addresses, sample_host_names

DAYS = [network for network in BENIGN_NETWORKS if network.path != "home-proxy"]
"""home-proxy has only two hours."""
DAYS_FOR_ATTACKS = ("motd-taidoor", "ctu-sme", "motd-numinon", "ctu-011")
"""All have a DNS log."""
_NAME_LOGS = frozenset({"dns", "ssl", "http"})
_GRID_CELLS = list(product(GRID_PERIODS, GRID_JITTERS))


class Injection(NamedTuple):
    attack: Attack
    host: str
    telemetry: Telemetry
    endpoints: Endpoints


class _InjectionResult(NamedTuple):
    attack_name: str
    path: str
    host: str
    outcome: Outcome
    rita_outcome: Outcome


def report_beacon_grid(seeds):
    yield f"Beacons in each of {len(DAYS)} real days, by period and jitter: Vedette (RITA)."
    yield format_row("", *(f"{jitter:.0%}" for jitter in GRID_JITTERS), "median delay")
    results_by_cell = {cell: [] for cell in _GRID_CELLS}
    flow_only_results = []
    for run_index, (seed, network) in enumerate(product(seeds, DAYS)):
        attacks, day = list_grid_attacks(run_index), load_benign_telemetry(network)
        results = _evaluate_injections(network, day, attacks, seed)
        for cell, result in zip(_GRID_CELLS, results, strict=True):
            results_by_cell[cell].append(result)
        flow_only_results += _evaluate_injections(network, Telemetry(day.flows), attacks, seed)
    for period in GRID_PERIODS:
        row = [results_by_cell[period, jitter] for jitter in GRID_JITTERS]
        delay = format_delay(result.outcome for results in row for result in results)
        yield format_row(f"{period} s", *map(_format_cell, row), delay)
    results = [result for results in results_by_cell.values() for result in results]
    yield from _describe_misses(results)
    yield _format_header()
    by_naming = group_items(results, lambda result: result.attack_name.rpartition(", ")[2])
    yield from (_format_recall(name, group) for name, group in by_naming.items())
    yield _format_recall("all", results)
    yield _format_recall("all, from conn logs only", flow_only_results)
    yield from _describe_misses(flow_only_results)
    recall = sum(result.outcome.is_incident for result in results) / len(results)
    yield Measurement("injected beacons detected", 100 * recall, "%", min_value=90)


def report_injected_attacks(seeds):
    yield f"Attacks in each of {', '.join(DAYS_FOR_ATTACKS)}."
    yield _format_header()
    results = [
        result
        for seed, network in product(seeds, DAYS)
        if network.path in DAYS_FOR_ATTACKS
        for result in _evaluate_injections(network, load_benign_telemetry(network), ATTACKS, seed)
    ]
    for name, group in group_items(results, lambda result: result.attack_name).items():
        yield _format_recall(name, group)
        yield from _describe_misses(group)
    yield _format_recall("all", results)


def list_grid_attacks(run_index):
    """Return one beacon for each cell. Named and bare ones alternate, also from run to run."""
    return [
        create_grid_attack(*cell, is_named=(run_index + cell_index) % 2 == 0)
        for cell_index, cell in enumerate(_GRID_CELLS)
    ]


def iter_injection_passes(network, day, attacks, seed):
    """Yield lists of `Injection`s, in which every host of `network` has at most one attack."""
    clients = [Client(host, _find_resolver(day.flows, host)) for host in network.hosts]
    for batch in batched(attacks, len(clients), strict=False):
        yield [
            Injection(attack, client.address, *_simulate_attack(attack, network, day, client, seed))
            for attack, client in zip(batch, clients, strict=False)
        ]


def _evaluate_injections(network, day, attacks, seed):
    """Yield one result per attack."""
    time_range = get_time_range(day.flows)
    # What the day triggers without an attack must not count as a detection.
    benign_keys = {detection.key for detection in run_vedette(day).detections}
    home_net = (*PRIVATE_CIDRS, f"{network.hosts[0].rpartition('.')[0]}.0/24")
    for injections in iter_injection_passes(network, day, attacks, seed):
        parts = [injection.telemetry for injection in injections]
        detections = run_vedette(merge_telemetry([day, *parts])).detections
        detections = [detection for detection in detections if detection.key not in benign_keys]
        # RITA scores each pair independently, so it needs only the day's time range.
        rita_detections = run_rita(merge_telemetry(parts), home_net, time_range).detections
        for attack, host, telemetry, endpoints in injections:
            truth = endpoints, attack.types, telemetry.flows["ts"].min()
            outcomes = evaluate_attack(detections, *truth), evaluate_attack(rita_detections, *truth)
            yield _InjectionResult(attack.name, network.path, host, *outcomes)


def _simulate_attack(attack, network, day, client, seed):
    """Return the attack as the network's sensor would have logged it, and its endpoints."""
    rng = np.random.default_rng([seed, crc32(f"{network.path} {attack.name}".encode())])
    first_time, last_time = get_time_range(day.flows)
    context = AttackContext(
        client,
        first_time,
        min(last_time - first_time, DAY),
        name=sample_host_names(rng, 1)[0],
        address=sample_addresses(rng, 1)[0],
        neighbor=f"{client.address.rpartition('.')[0]}.{240 + network.hosts.index(client.address)}",
    )
    telemetry, endpoints = attack.simulate(rng, context)
    flows = telemetry.flows.with_columns(
        local_orig=pl.col("src_ip").str.starts_with(f"{context.prefix}."),
        local_resp=pl.col("dest_ip").str.starts_with(f"{context.prefix}."),
    )
    absent_logs = _NAME_LOGS - day.events.keys()
    events = {name: rows for name, rows in telemetry.events.items() if name not in absent_logs}
    return Telemetry(flows, events), endpoints


def _find_resolver(flows, host):
    """Return the host's usual resolver, or else the last address of its /24."""
    resolvers = flows.filter(src_ip=host, dest_port=53)["dest_ip"].mode()
    return resolvers.min() or f"{host.rpartition('.')[0]}.254"


def _describe_misses(results):
    for name, path, host, outcome, _ in results:
        if not outcome.is_incident:
            yield from describe_miss(f"{name}, in {path} on {host}", outcome)


def _format_cell(results):
    rita_count = sum(result.rita_outcome.is_incident for result in results)
    return f"{format_fraction(result.outcome.is_incident for result in results)} ({rita_count})"


def _format_header():
    return format_row("", "incident", "with --all", "median delay", "RITA")


def _format_recall(name, results):
    return format_row(
        name,
        format_fraction(result.outcome.is_incident for result in results),
        format_fraction(result.outcome.is_finding for result in results),
        format_delay(result.outcome for result in results),
        format_fraction(result.rita_outcome.is_incident for result in results),
    )
