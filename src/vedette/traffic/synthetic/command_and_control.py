"""Command and control channels: beacons, long connections, DNS tunnels and generated domains."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from vedette.durations import DAY, HOUR
from vedette.section import Array
from vedette.traffic.synthetic.connections import (
    Transfer,
    create_connections,
    create_dns_queries,
    create_web_connections,
    sample_timer_times,
)
from vedette.traffic.synthetic.internet import (
    BASE32_ALPHABET,
    HEX_ALPHABET,
    RESERVED_SUFFIXES,
    sample_addresses,
    sample_domains,
    sample_strings,
)
from vedette.traffic.synthetic.office import Client
from vedette.traffic.synthetic.telemetry import Telemetry, merge_telemetry

_MAX_LABEL_LENGTH = 60


@dataclass(frozen=True, kw_only=True)
class BeaconProfile:
    period_seconds: float = 60
    jitter: float = 0.2
    is_one_sided: bool = False
    """Cobalt Strike only shortens the period by `jitter`. Empire and PoshC2 vary it both ways."""
    duration_seconds: float = DAY
    gap_count: int = 0
    """The number of times that the host is suspended for 1 to 4 hours."""
    task_fraction: float = 0.0
    """The fraction of check-ins that download a task, whose output a second connection sends."""


@dataclass(frozen=True, kw_only=True)
class TunnelProfile:
    query_count: int
    interval_seconds: float
    min_length: int
    """Of the encoded payload in a query, in characters."""
    max_length: int
    alphabet: str = BASE32_ALPHABET
    query_type: str = "TXT"
    has_single_port: bool = False


TUNNEL_PROFILES = {
    # dnscat2 polls once a second with a hexadecimal packet header, from one socket.
    "c2": TunnelProfile(
        query_count=1800,
        interval_seconds=1,
        min_length=18,
        max_length=34,
        alphabet=HEX_ALPHABET,
        has_single_port=True,
    ),
    "c2_a_records": TunnelProfile(
        query_count=1000, interval_seconds=10, min_length=20, max_length=50, query_type="A"
    ),
    # iodine and dns2tcp fill the name, and send as fast as the answers arrive.
    "transfer": TunnelProfile(
        query_count=2000,
        interval_seconds=0.02,
        min_length=170,
        max_length=200,
        has_single_port=True,
    ),
    "transfer_a_records": TunnelProfile(
        query_count=1000, interval_seconds=0.5, min_length=120, max_length=120, query_type="A"
    ),
    "slow_c2": TunnelProfile(query_count=140, interval_seconds=300, min_length=24, max_length=40),
    # Point-of-sale malware sends one card number per query.
    "slow_transfer": TunnelProfile(
        query_count=70,
        interval_seconds=600,
        min_length=60,
        max_length=90,
        alphabet=HEX_ALPHABET,
        query_type="A",
    ),
}


def simulate_beacon(
    rng: Generator,
    start_time: float,
    client: Client,
    server: str,
    profile: BeaconProfile,
    port: int = 443,
    address_count: int = 1,
) -> Telemetry:
    """Simulate web check-ins to a name or an address. A CDN has an `address_count` above 1."""
    times, transfer = _sample_check_ins(rng, start_time, profile)
    return create_web_connections(
        rng, times, client, server, transfer, port=port, address_count=address_count
    )


def simulate_inbound_beacon(
    rng: Generator, start_time: float, controller: str, target: str, profile: BeaconProfile
) -> Telemetry:
    """Simulate a `controller` that polls a bind shell or a web shell on `target`."""
    times, transfer = _sample_check_ins(rng, start_time, profile)
    return create_connections(rng, times, controller, target, 8443, transfer, message_count=3)


def simulate_long_connection(
    rng: Generator,
    start_time: float,
    client: Client,
    server: str,
    duration_seconds: float = 8 * HOUR,
    port: int = 443,
) -> Telemetry:
    """Simulate an interactive TLS session with a keepalive every 30 to 120 s."""
    message_count = int(duration_seconds / rng.uniform(30, 120))
    sent, received = 120 * message_count + rng.lognormal(np.log([300_000, 100_000]), 1)
    transfer = Transfer(sent, received, duration_seconds)
    times = np.array([start_time])
    return create_web_connections(
        rng, times, client, server, transfer, port=port, message_count=message_count
    )


def simulate_dns_tunnel(
    rng: Generator, start_time: float, client: Client, domain: str, profile: TunnelProfile
) -> Telemetry:
    """Simulate queries that carry encoded data in the labels under `domain`."""
    count = profile.query_count
    times = start_time + np.cumsum(profile.interval_seconds * rng.uniform(0.7, 1.3, count))
    payloads = sample_strings(rng, count, profile.min_length, profile.max_length, profile.alphabet)
    queries = [".".join([*_split_labels(payload), domain]) for payload in payloads]
    answers = (
        sample_addresses(rng, count)
        if profile.query_type == "A"
        else sample_strings(rng, count, 18, 60, profile.alphabet)
    )
    return create_dns_queries(
        rng,
        times,
        client.address,
        client.resolver,
        queries,
        answers,
        query_type=profile.query_type,
        has_single_port=profile.has_single_port,
    )


def simulate_dns_beacon(
    rng: Generator, start_time: float, client: Client, domain: str, profile: BeaconProfile
) -> Telemetry:
    """Simulate Cobalt Strike's DNS beacon: one A query per check-in, and TXT queries per task."""
    times = _sample_sleep_times(rng, start_time, profile)
    name = f"{sample_strings(rng, 1, 8, 8, HEX_ALPHABET)[0]}.{domain}"
    endpoints = client.address, client.resolver
    parts = [
        create_dns_queries(rng, times, *endpoints, [name] * len(times), ["0.0.0.0"] * len(times))
    ]
    for task_time in times[rng.random(len(times)) < profile.task_fraction]:
        count = int(rng.integers(3, 30))
        nonce = sample_strings(rng, 1, 8, 8, HEX_ALPHABET)[0]
        queries = [f"api.{index:x}{nonce}.{name}" for index in range(count)]
        answers = sample_strings(rng, count, 252, 252, BASE32_ALPHABET)
        query_times = task_time + np.cumsum(rng.uniform(0.05, 0.2, count))
        parts.append(
            create_dns_queries(rng, query_times, *endpoints, queries, answers, query_type="TXT")
        )
    return merge_telemetry(parts)


def simulate_dga(
    rng: Generator,
    start_time: float,
    client: Client,
    is_dictionary: bool = False,
    domain_count: int = 200,
    interval_seconds: float = 5,
) -> Telemetry:
    """Simulate a search through unregistered domains, which ends at one that resolves.

    Names are random letters, as Necurs has, or with `is_dictionary` two words, as Suppobox has.
    """
    times = start_time + np.cumsum(interval_seconds * rng.uniform(0.5, 1.5, domain_count))
    if is_dictionary:
        domains = sample_domains(rng, domain_count)
    else:
        labels = sample_strings(rng, domain_count, 8, 20)
        domains = [f"{label}.{rng.choice(RESERVED_SUFFIXES)}" for label in labels]
    failures = create_dns_queries(rng, times[:-1], client.address, client.resolver, domains[:-1])
    contact = create_web_connections(rng, times[-1:], client, domains[-1], Transfer(700, 3000, 0.5))
    return merge_telemetry([failures, contact])


def _split_labels(payload: str) -> list[str]:
    offsets = range(0, len(payload), _MAX_LABEL_LENGTH)
    return [payload[offset : offset + _MAX_LABEL_LENGTH] for offset in offsets]


def _sample_sleep_times(rng: Generator, start_time: float, profile: BeaconProfile) -> Array:
    period, duration = profile.period_seconds, profile.duration_seconds
    max_interval = period if profile.is_one_sided else period * (1 + profile.jitter)
    # An implant sleeps after each request completes, so latency adds to the interval.
    limits = period * (1 - profile.jitter) + 0.1, max_interval + 0.4
    times = sample_timer_times(rng, start_time, duration, *limits)
    for gap_start in start_time + duration * rng.uniform(0.05, 0.9, profile.gap_count):
        times = np.where(times > gap_start, times + HOUR * rng.uniform(1, 4), times)
    return times[times < start_time + duration]


def _sample_check_ins(
    rng: Generator, start_time: float, profile: BeaconProfile
) -> tuple[Array, Transfer]:
    times = _sample_sleep_times(rng, start_time, profile)
    has_task = rng.random(len(times)) < profile.task_fraction
    task_count = int(has_task.sum())
    is_output = np.arange(len(times) + task_count) >= len(times)
    times = np.concatenate([times, times[has_task] + rng.uniform(0.5, 3, task_count)])
    # Profiles pad each message by a random amount.
    sizes = rng.uniform([500, 300], [1500, 5000]) + rng.uniform(0, 100) * rng.random(
        (len(times), 2)
    )
    sent, received = sizes.T
    sent[is_output] += rng.lognormal(np.log(8000), 1.5, task_count)
    received[np.flatnonzero(has_task)] += rng.lognormal(np.log(20_000), 1.5, task_count)
    return times, Transfer(sent, received, rng.uniform(0.1, 0.4, len(times)))
