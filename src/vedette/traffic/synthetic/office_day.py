"""A whole day of an office, and an intrusion to add to it."""

from numpy.random import Generator

from vedette.durations import HOUR
from vedette.traffic.synthetic.benign import BENIGN_SIMULATORS
from vedette.traffic.synthetic.command_and_control import (
    TUNNEL_PROFILES,
    BeaconProfile,
    simulate_beacon,
    simulate_dns_tunnel,
)
from vedette.traffic.synthetic.intrusion import simulate_lateral_movement, simulate_scan
from vedette.traffic.synthetic.office import Office
from vedette.traffic.synthetic.telemetry import Telemetry, merge_telemetry

C2_NAME = "cdn.static-assets.invalid"
TUNNEL_DOMAIN = "ns-sync.invalid"

_OCCASIONAL_CAUSES = ("bittorrent", "inbound_noise", "outage", "proxy")


def simulate_office_day(rng: Generator, office: Office) -> Telemetry:
    """Simulate the benign traffic that an office has every day."""
    return merge_telemetry(
        simulate(rng, office)
        for name, simulate in BENIGN_SIMULATORS.items()
        if name not in _OCCASIONAL_CAUSES
    )


def simulate_intrusion(rng: Generator, office: Office) -> Telemetry:
    """Simulate a beacon, a scan, PsExec and a DNS tunnel, all from `office.infected_client`."""
    client, start_time = office.infected_client, office.start_time + 9.5 * HOUR
    profile = BeaconProfile(is_one_sided=True, duration_seconds=14 * HOUR, task_fraction=0.02)
    subnet = [f"{office.prefix}.{host}" for host in range(1, 255)]
    subnet.remove(client.address)
    target, tunnel = office.clients[-1].address, TUNNEL_PROFILES["transfer_a_records"]
    return merge_telemetry(
        [
            simulate_beacon(rng, start_time, client, C2_NAME, profile),
            simulate_scan(rng, start_time + 3 * HOUR, client.address, subnet, [445], 0.2),
            simulate_lateral_movement(rng, start_time + 4 * HOUR, client.address, target),
            simulate_dns_tunnel(rng, start_time + 6 * HOUR, client, TUNNEL_DOMAIN, tunnel),
        ]
    )
