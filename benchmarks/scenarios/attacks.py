"""The simulated attacks that are injected into real days.

Each `_simulate_` function returns the attack's telemetry and its `Endpoints`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from benchmarks.scenarios.ground_truth import C2_TYPES, Endpoints
from vedette.durations import HOUR
from vedette.traffic.names import get_registered_domain
from vedette.traffic.synthetic import Client, command_and_control, intrusion
from vedette.traffic.synthetic.command_and_control import TUNNEL_PROFILES, BeaconProfile

GRID_PERIODS = (20, 60, 300, 900, 1800, 3600)
GRID_JITTERS = (0.0, 0.1, 0.25, 0.5)

_COMMON_PORTS = (21, 22, 23, 25, 53, 80, 110, 111, 135, 139, 143, 443, 445, 993, 995, 1723, 3306)
_MAX_ATTACK_SECONDS = 13 * HOUR


class AttackContext(NamedTuple):
    """A real host and its day, with a name and addresses that no other attack uses."""

    client: Client
    start_time: float
    duration_seconds: float
    name: str
    address: str
    neighbor: str
    """A local address that is absent from the real logs, as a target or a proxy."""

    @property
    def prefix(self):
        return self.client.address.rpartition(".")[0]

    def sample_start_time(self, rng):
        return self.start_time + rng.uniform(HOUR, self.duration_seconds - _MAX_ATTACK_SECONDS)

    def get_server(self, is_named):
        """Return the attacker's name or address, and the matching endpoints."""
        if is_named:
            return self.name, Endpoints(self.client.address, domain=self.name)
        return self.address, Endpoints(self.client.address, self.address)


class Attack(NamedTuple):
    name: str
    types: tuple[str, ...]
    simulate: Callable


def _simulate_beacon(rng, context, profile, is_named=True, is_proxied=False, **options):
    server, endpoints = context.get_server(is_named)
    client = context.client._replace(proxy=context.neighbor if is_proxied else None)
    profile = _adapt_profile(rng, context, profile)
    telemetry = command_and_control.simulate_beacon(
        rng, context.start_time, client, server, profile, **options
    )
    # A sensor without name logs sees only the address.
    addresses = telemetry.flows.filter(dest_port=options.get("port", 443))["dest_ip"].unique()
    return telemetry, endpoints._replace(destination=addresses[0] if len(addresses) == 1 else None)


def _simulate_inbound_beacon(rng, context, profile):
    endpoints = Endpoints(context.address, context.client.address)
    profile = _adapt_profile(rng, context, profile)
    simulate = command_and_control.simulate_inbound_beacon
    return simulate(rng, context.start_time, *endpoints[:2], profile), endpoints


def _simulate_dns_beacon(rng, context, profile):
    domain, profile = get_registered_domain(context.name), _adapt_profile(rng, context, profile)
    simulate = command_and_control.simulate_dns_beacon
    telemetry = simulate(rng, context.start_time, context.client, domain, profile)
    return telemetry, Endpoints(context.client.address, domain=domain)


def _simulate_dns_tunnel(rng, context, profile):
    domain, start_time = get_registered_domain(context.name), context.sample_start_time(rng)
    simulate = command_and_control.simulate_dns_tunnel
    telemetry = simulate(rng, start_time, context.client, f"t.{domain}", profile)
    return telemetry, Endpoints(context.client.address, domain=domain)


def _simulate_dga(rng, context, **options):
    start_time = context.sample_start_time(rng)
    telemetry = command_and_control.simulate_dga(rng, start_time, context.client, **options)
    return telemetry, Endpoints(context.client.address)


def _simulate_web_attack(rng, context, simulate, is_named, **options):
    server, endpoints = context.get_server(is_named)
    start_time = context.sample_start_time(rng)
    return simulate(rng, start_time, context.client, server, **options), endpoints


def _simulate_direct_attack(rng, context, simulate, direction="internal", **options):
    host = context.client.address
    source, target = {
        "internal": (host, context.neighbor),
        "outbound": (host, context.address),
        "inbound": (context.address, host),
        "spoofed": (None, host),
    }[direction]
    telemetry = simulate(rng, context.sample_start_time(rng), source, target, **options)
    return telemetry, Endpoints(source, target)


def _simulate_scan(rng, context, ports, is_sweep, interval_seconds):
    source = context.client.address
    subnet = (f"{context.prefix}.{number}" for number in range(1, 255))
    targets = (
        [address for address in subnet if address != source] if is_sweep else [context.neighbor]
    )
    start_time = context.sample_start_time(rng)
    telemetry = intrusion.simulate_scan(rng, start_time, source, targets, ports, interval_seconds)
    return telemetry, Endpoints(source)


def _adapt_profile(rng, context, profile):
    """Span the day, with either kind of jitter."""
    duration_seconds = min(profile.duration_seconds, context.duration_seconds)
    return replace(profile, duration_seconds=duration_seconds, is_one_sided=rng.random() < 0.5)


def _create_attack(name, types, function, **options):
    return Attack(name, types, partial(function, **options))


def create_grid_attack(period_seconds, jitter, is_named):
    profile = BeaconProfile(period_seconds=period_seconds, jitter=jitter)
    name = f"{period_seconds} s, {jitter:.0%}, {'named' if is_named else 'bare address'}"
    return _create_attack(name, ("beacon",), _simulate_beacon, profile=profile, is_named=is_named)


def _list_beacon_attacks():
    profile = BeaconProfile(period_seconds=120, jitter=0.3)
    interactive = replace(profile, gap_count=2, task_fraction=0.05)
    variants = {
        "over HTTP": {"profile": profile, "port": 80},
        "across a CDN": {"profile": profile, "address_count": 12},
        "through a proxy": {"profile": profile, "is_proxied": True},
        "with gaps and tasks": {"profile": interactive},
        "with 90% jitter": {"profile": replace(profile, jitter=0.9), "is_named": False},
    }
    for name, options in variants.items():
        yield _create_attack(f"beacon {name}", ("beacon",), _simulate_beacon, **options)
    yield _create_attack("beacon, inbound", ("beacon",), _simulate_inbound_beacon, profile=profile)
    types = ("dns_tunnel", "beacon")
    yield _create_attack("beacon over DNS", types, _simulate_dns_beacon, profile=interactive)
    for name, is_named in ("named", True), ("bare address", False):
        yield _create_attack(
            f"long connection, {name}",
            C2_TYPES,
            _simulate_web_attack,
            simulate=command_and_control.simulate_long_connection,
            is_named=is_named,
        )


def _list_dns_attacks():
    for name, profile in TUNNEL_PROFILES.items():
        yield _create_attack(
            f"DNS tunnel, {name}", ("dns_tunnel",), _simulate_dns_tunnel, profile=profile
        )
    for name, is_dictionary in ("random", False), ("dictionary", True):
        yield _create_attack(f"DGA, {name}", ("dga",), _simulate_dga, is_dictionary=is_dictionary)


def _list_scans_and_uploads():
    scans = {
        "1,000 ports, fast": (range(1, 1001), False, 0.01),
        "100 ports, every 5 min": (range(1, 101), False, 300),
        "a /24, fast": (_COMMON_PORTS, True, 0.01),
        "a /24, every 2 min": ([445], True, 120),
    }
    for name, (ports, is_sweep, interval) in scans.items():
        options = {"ports": ports, "is_sweep": is_sweep, "interval_seconds": interval}
        yield _create_attack(f"scan, {name}", ("scan",), _simulate_scan, **options)
    uploads = {
        "800 MB in 10 min": (800e6, 600, 8),
        "300 MB in 12 h": (300e6, 12 * HOUR, 150),
        "30 MB in 6 h": (30e6, 6 * HOUR, 60),
    }
    for name, (total_bytes, duration_seconds, connection_count) in uploads.items():
        yield _create_attack(
            f"upload, {name}",
            ("upload",),
            _simulate_web_attack,
            simulate=intrusion.simulate_upload,
            is_named=total_bytes > 100e6,
            total_bytes=total_bytes,
            duration_seconds=duration_seconds,
            connection_count=connection_count,
        )


def _list_direct_attacks():
    variants_by_type = {
        ("lateral_movement", intrusion.simulate_lateral_movement): {
            technique: {"technique": technique} for technique in intrusion.LATERAL_TECHNIQUES
        },
        ("brute_force", intrusion.simulate_brute_force): {
            "SSH, inbound": {"direction": "inbound"},
            "SSH on 2222, slow": {"port": 2222, "interval_seconds": 120},
            "RDP": {"port": 3389, "is_ssh": False},
            "RDP on 13389": {"port": 13389, "is_ssh": False, "direction": "inbound"},
        },
        ("flood", intrusion.simulate_flood): {
            direction: {"direction": direction} for direction in ("spoofed", "outbound")
        },
    }
    for (incident_type, simulate), variants in variants_by_type.items():
        for name, options in variants.items():
            yield _create_attack(
                f"{incident_type.replace('_', ' ')}, {name}",
                (incident_type,),
                _simulate_direct_attack,
                simulate=simulate,
                **options,
            )


ATTACKS = (
    *_list_beacon_attacks(),
    *_list_dns_attacks(),
    *_list_scans_and_uploads(),
    *_list_direct_attacks(),
)
