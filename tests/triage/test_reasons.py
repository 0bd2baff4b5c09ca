"""Reasons quote totals over the incident's span, and not the detectors' decayed counters."""

import re

import numpy as np
import polars as pl
from triage.triage_fixtures import BACKUP_HOST, BACKUP_SERVER, HOUR, START_TIME, create_scan

from vedette.traffic import synthetic
from vedette.traffic.engine import DetectionEngine


def detect_incident(*parts):
    engine = DetectionEngine()
    engine.process_batch(synthetic.merge_by_end_time(parts))
    (incident,) = engine.tracker.snapshot_recorded_incidents()
    return incident


def list_numbers(reason):
    return [float(text.replace(",", "")) for text in re.findall(r"\d[\d,.]*", reason)]


def test_upload_reason_has_the_total_and_its_span():
    endpoints = {"src_ip": BACKUP_HOST, "dest_ip": BACKUP_SERVER, "dest_port": 443}
    times = START_TIME + 20 * HOUR * np.arange(3)
    flows = synthetic.create_flows(times, 5_000_000_000, 9000, duration=50.0, **endpoints)
    total_bytes = (flows["orig_ip_bytes"] - flows["resp_ip_bytes"]).sum()
    assert list_numbers(detect_incident(flows).reasons[0]) == [round(total_bytes / 1e6), 40]


def test_scan_starts_after_stray_failures():
    scan = create_scan(START_TIME + 9 * HOUR, port_count=200)
    strays = [
        scan[:1].with_columns(pl.col("ts") - hours * HOUR, pl.col("dest_port") * 0 + 30_000 + hours)
        for hours in (8, 1)
    ]
    incident = detect_incident(*strays, scan)
    assert (incident.first_seen, incident.event_count) == (scan["ts"].min(), 200)


def test_slow_scan_reason_counts_every_target_in_its_span():
    scan = create_scan(port_count=200)
    scan = scan.with_columns(ts=START_TIME + 360 * pl.int_range(200), duration=0.0)
    port_count, hours = list_numbers(detect_incident(scan).reasons[0])
    assert port_count == round(10 * hours) + 1 > 100
