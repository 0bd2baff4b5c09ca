"""A seeded simulator of benign and hostile traffic.

A `generate_` function returns flows. A `simulate_` function, in `benign`, `command_and_control`,
`intrusion` or `office_day`, returns `Telemetry`: flows together with their protocol events.
"""

from vedette.traffic.synthetic.flows import (
    create_flows,
    generate_beacon,
    generate_benign_day,
    generate_brute_force,
    generate_flood,
    generate_host_scan,
    generate_implant_traffic,
    generate_port_scan,
    generate_slow_upload,
    merge_by_end_time,
)
from vedette.traffic.synthetic.office import Client, Office
from vedette.traffic.synthetic.office_day import simulate_intrusion, simulate_office_day
from vedette.traffic.synthetic.telemetry import Telemetry, merge_telemetry, write_zeek_logs

__all__ = [
    "Client",
    "Office",
    "Telemetry",
    "create_flows",
    "generate_beacon",
    "generate_benign_day",
    "generate_brute_force",
    "generate_flood",
    "generate_host_scan",
    "generate_implant_traffic",
    "generate_port_scan",
    "generate_slow_upload",
    "merge_by_end_time",
    "merge_telemetry",
    "simulate_intrusion",
    "simulate_office_day",
    "write_zeek_logs",
]
