"""Small synthetic sites whose hosts browse, poll or beacon to chosen names."""

from dataclasses import replace

import numpy as np
import polars as pl

from vedette.durations import DAY, HOUR
from vedette.traffic import synthetic
from vedette.traffic.synthetic.command_and_control import BeaconProfile, simulate_beacon
from vedette.traffic.synthetic.connections import Transfer, create_web_connections
from vedette.traffic.synthetic.office import Client

MONDAY = 1767571200.0
CLIENT = Client("10.1.0.11", "10.1.0.2")
POLLED_NAME, C2_NAME = "updates.editor-vendor.example", "cdn.static-assets.invalid"
BROWSED_NAME = "www.video-calls.example"
SITE_NAMES = ("east", "north", "west")


def simulate_browsing(names, day=0, client=CLIENT, flow_count=60):
    """Return connections at random times, which give no finding."""
    rng = np.random.default_rng(day)
    names = np.repeat(names, flow_count)
    times = MONDAY + day * DAY + rng.uniform(0, DAY, len(names))
    return create_web_connections(rng, times, client, names, Transfer(2000, 9000, 1))


def simulate_timer(name, day=0, client=CLIENT, start_hour=0, **profile):
    """Return connections on a timer until the day ends. Alone, they are a beacon incident."""
    profile = {"period_seconds": 600, "duration_seconds": DAY - start_hour * HOUR} | profile
    start_time = MONDAY + day * DAY + start_hour * HOUR
    rng = np.random.default_rng(0)  # One program has the same sizes on every day.
    return simulate_beacon(rng, start_time, client, name, BeaconProfile(**profile))


def simulate_fleet(name, day=0, host_count=8, **profile):
    """Return one timer on so many hosts that, alone, each is only a finding."""
    clients = [CLIENT._replace(address=f"10.1.0.{20 + index}") for index in range(host_count)]
    return synthetic.merge_telemetry(simulate_timer(name, day, item, **profile) for item in clients)


def simulate_sites(site_names=SITE_NAMES):
    """All poll a vendor, which the logs of all but the first label benign. All have the same C2."""
    sites = {}
    for index, name in enumerate(site_names):
        vendor = simulate_timer(POLLED_NAME)
        if index:
            vendor = replace(vendor, flows=vendor.flows.with_columns(label=pl.lit("benign")))
        browsing = simulate_browsing([BROWSED_NAME, f"www.only-at-{name}.example"])
        sites[name] = synthetic.merge_telemetry([vendor, browsing, simulate_timer(C2_NAME)])
    return sites


def write_site_directories(sites, directory):
    for name, telemetry in sites.items():
        synthetic.write_zeek_logs(telemetry, directory / name)
    return {name: directory / name for name in sites}
