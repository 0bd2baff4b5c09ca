"""Loads telemetry, runs Vedette on it, and compares any detector's output with the truth."""

import os
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from vedette.errors import ErrorCode, InputError
from vedette.traffic.engine import DetectionEngine
from vedette.traffic.incidents.incident import rank_hosts, rank_incidents
from vedette.traffic.logs.sensor import SensorReader
from vedette.traffic.synthetic import Telemetry, merge_telemetry


class Detection(NamedTuple):
    """An incident or a finding of either detector."""

    type: str
    source: str | None
    destination: str | None
    domain: str | None
    score: float
    reasons: tuple[str, ...]
    is_alert: bool = True
    port: int | None = None
    direction: str = "outbound"
    alert_time: float | None = None
    """The log time of the first alert. None for a finding, and for batch analysis."""

    @property
    def key(self):
        return self.type, self.source, self.destination, self.domain, self.is_alert

    def __str__(self):
        target = " ".join(filter(None, (self.destination or "*", self.domain)))
        return (
            f"{'incident' if self.is_alert else 'finding'} {self.type} {self.source or '*'} > "
            f"{target} port {'*' if self.port is None else self.port}, {self.direction}, "
            f"score {self.score:.2f}: {'; '.join(self.reasons)}"
        )


class Analysis(NamedTuple):
    """A detector's output for one network. Both lists are ranked, highest first."""

    detections: list[Detection]
    hosts: list[str]


class Outcome(NamedTuple):
    """How one attack appears in an `Analysis`."""

    is_incident: bool
    is_finding: bool
    """True for an incident too."""
    delay_seconds: float | None
    related: list[Detection]
    """Everything about the attack's endpoints, of any type."""


def get_telemetry_path(name):
    path = Path(os.environ.get("VEDETTE_DATA", ""), "telemetry", name)
    if not path.exists():
        raise InputError(
            f"{path} does not exist. Set VEDETTE_DATA to the parent of the telemetry directory.",
            ErrorCode.FILE_NOT_FOUND,
        )
    return path


@cache
def load_telemetry(name):
    return merge_telemetry(Telemetry(*batch) for batch in SensorReader([get_telemetry_path(name)]))


def get_time_range(flows):
    """Return the first and last end time, because one flow can start long before its log does."""
    end_times = flows["ts"] + flows["duration"]
    return end_times.min(), end_times.max()


def run_vedette(telemetry, home_net=(), model_file=None, ranking=None):
    """Return what `hunt --all` lists, with the time at which `watch` would alert."""
    incidents = []
    engine = DetectionEngine(model_file, home_net, on_close=incidents.append)
    engine.learned_ranking = ranking or engine.learned_ranking
    alerts = engine.process_batch(telemetry.flows, telemetry.events)
    alert_times = {alert.incident.id: alert.time for alert in reversed(alerts)}
    incidents += engine.tracker.list_open_incidents()
    shared_fields = [name for name in Detection._fields if name != "alert_time"]
    detections = [
        Detection(
            *(getattr(incident, name) for name in shared_fields), alert_times.get(incident.id)
        )
        for incident in rank_incidents(incidents)
    ]
    hosts = rank_hosts(incident for incident in incidents if incident.is_alert)
    return Analysis(detections, [host.address for host in hosts])


def evaluate_attack(detections, endpoints, types, start_time):
    related = list(filter(endpoints.matches_detection, detections))
    matches = [detection for detection in related if detection.type in types]
    delays = [match.alert_time - start_time for match in matches if match.alert_time is not None]
    is_incident = any(match.is_alert for match in matches)
    return Outcome(is_incident, bool(matches), min(delays, default=None), related)


def list_incidents(analysis):
    return [detection for detection in analysis.detections if detection.is_alert]


def group_items(items, get_key):
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return groups
