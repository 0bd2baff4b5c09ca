"""Synthetic Zeek logs for `vedette demo`."""

from pathlib import Path

import numpy as np

from vedette.durations import DAY, HOUR
from vedette.io.files import write_atomically
from vedette.traffic import synthetic
from vedette.traffic.logs.zeek import write_conn_log

SITE_NETWORKS = {"office": "10.1.0", "plant": "10.2.0", "lab": "10.3.0"}
LABELS_FILENAME = "labels.csv"
INTRUSION_DIRECTORY = "intrusion"
NEXT_DAY_FILENAME = "plant-next-day.log"
INFECTED_HOST = f"{SITE_NETWORKS['plant']}.14"

_START_TIME = 1767571200.0  # A Monday, at 00:00 UTC.
_HOST_COUNT = 8
_LABELED_C2_SERVER = "203.0.113.66"
_UNSEEN_C2_SERVER = "198.51.100.23"


def write_intrusion_logs(output_directory: Path) -> None:
    """Write a day of an office's Zeek logs, in which one host is infected."""
    rng, office = np.random.default_rng(0), synthetic.Office(prefix="10.4.0")
    parts = synthetic.simulate_office_day(rng, office), synthetic.simulate_intrusion(rng, office)
    synthetic.write_zeek_logs(synthetic.merge_telemetry(parts), output_directory)


def write_demo_data(output_directory: Path) -> None:
    """Write one day of Zeek logs per site, the office's labels, and the plant's next day."""
    rng = np.random.default_rng(0)
    infections = [
        synthetic.generate_implant_traffic(
            rng,
            _START_TIME + hour * HOUR,
            f"{SITE_NETWORKS['office']}.{host}",
            _LABELED_C2_SERVER,
        )
        for host, hour in ((11, 6), (12, 11), (15, 16))
    ]
    for site, network in SITE_NETWORKS.items():
        benign_flows = synthetic.generate_benign_day(rng, network, _START_TIME, _HOST_COUNT)
        batches = [benign_flows, *infections] if site == "office" else [benign_flows]
        write_conn_log([synthetic.merge_by_end_time(batches)], output_directory / site / "conn.log")
    label_rules = f"address,start,end,class\n{_LABELED_C2_SERVER},,,implant\n"
    write_atomically(output_directory / LABELS_FILENAME, label_rules.encode())

    next_day_time = _START_TIME + DAY
    batches = [
        synthetic.generate_benign_day(rng, SITE_NETWORKS["plant"], next_day_time, _HOST_COUNT),
        synthetic.generate_implant_traffic(
            rng, next_day_time + 9 * HOUR, INFECTED_HOST, _UNSEEN_C2_SERVER
        ),
        synthetic.generate_port_scan(
            rng,
            next_day_time + 14 * HOUR,
            INFECTED_HOST,
            f"{SITE_NETWORKS['plant']}.2",
            400,
        ),
    ]
    write_conn_log([synthetic.merge_by_end_time(batches)], output_directory / NEXT_DAY_FILENAME)
