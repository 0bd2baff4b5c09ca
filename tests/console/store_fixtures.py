"""Stores of synthetic incidents."""

import json
import time
from dataclasses import replace

import numpy as np

import vedette
from vedette.durations import HOUR
from vedette.traffic import synthetic
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.synthetic import command_and_control, intrusion
from vedette.traffic.triage import queries
from vedette.traffic.triage.records import (
    EvidenceRow,
    EvidenceSummary,
    IncidentUpdate,
    SensorHealth,
)
from vedette.traffic.triage.store import open_store
from vedette.traffic.triage.writer import write_incidents, write_sensor_health

OFFICE = synthetic.Office()
START_TIME = OFFICE.start_time


def simulate_attacks(rng):
    """Simulate the intrusion, and each other type of attack on a host of its own."""
    clients, start = OFFICE.clients, START_TIME + 8 * HOUR
    infected_address, pivot_address = OFFICE.infected_client.address, clients[-1].address
    return [
        synthetic.simulate_intrusion(rng, OFFICE),
        intrusion.simulate_lateral_movement(rng, start + 6 * HOUR, infected_address, "10.1.0.19"),
        intrusion.simulate_lateral_movement(rng, start + 7 * HOUR, pivot_address, "10.1.0.3"),
        command_and_control.simulate_long_connection(rng, start, clients[0], "198.18.7.9"),
        command_and_control.simulate_dga(rng, start + HOUR, clients[1]),
        intrusion.simulate_upload(rng, start + 9 * HOUR, clients[-1], "drop.file-box.invalid"),
        intrusion.simulate_brute_force(rng, start + 2 * HOUR, "198.19.4.77", OFFICE.web_server),
        intrusion.simulate_flood(rng, start + 3 * HOUR, None, OFFICE.web_server),
    ]


def hunt_simulated_attacks(directory, has_benign_traffic=False):
    """Return the path of a store with the incidents that `hunt` finds in `simulate_attacks`."""
    rng = np.random.default_rng(0)
    parts = simulate_attacks(rng)
    if has_benign_traffic:
        parts.append(synthetic.simulate_office_day(rng, OFFICE))
    synthetic.write_zeek_logs(synthetic.merge_telemetry(parts), directory / "logs")
    vedette.hunt(directory / "logs", home_net="10.0.0.0/8", store=directory / "office.db")
    return directory / "office.db"


def create_incident(incident_id, **overrides):
    """Return a beacon with its own source and domain. A lower ID has a higher risk."""
    incident = Incident(
        id=incident_id,
        type="beacon",
        source=f"10.0.0.{incident_id}",
        destination="198.18.0.1",
        domain=f"name-{incident_id}.invalid",
        port=443,
        direction="outbound",
        score=0.99 - incident_id / 500,
        first_seen=START_TIME,
        last_seen=START_TIME + HOUR,
        event_count=60,
        reasons=("connects every 60 s with 1% jitter",),
        is_alert=True,
        origin="detector",
    )
    return replace(incident, **overrides)


def create_update(incident, events_by_type):
    """Return `incident` with evidence. Each event overrides the incident's own fields."""
    key = {"ts": incident.first_seen, "src_ip": incident.source, "dest_port": incident.port}
    key["dest_ip"] = incident.destination
    rows = [
        EvidenceRow(log_type, event.pop("sequence", index), json.dumps(key | event))
        for log_type, events in events_by_type.items()
        for index, event in enumerate(events)
    ]
    return IncidentUpdate(incident, summary=EvidenceSummary(), evidence=tuple(rows))


def add_incidents(path, incidents):
    updates = [IncidentUpdate(item) if isinstance(item, Incident) else item for item in incidents]
    with open_store(path, create=True) as store:
        write_incidents(store, updates)


def add_sensor(path, **overrides):
    health = SensorHealth(
        command="watch",
        source="/opt/zeek/logs/current",
        started_at=time.time() - HOUR,
        written_at=time.time(),
        is_running=True,
        log_time=START_TIME + HOUR,
        lag_bytes=0,
        event_counts={"conn": 120_000, "dns": 45_000},
        malformed_counts={"bad time": 3},
        model_id="0123456789ab",
        model_modified_at=time.time() - 40.5 * 24 * HOUR,
        rules=[],
    )
    with open_store(path, create=True) as store:
        write_sensor_health(store, replace(health, **overrides))


def list_stored_incidents(path):
    with open_store(path) as store:
        return queries.list_incidents(store, queries.IncidentFilter(states=())).items


def get_states(path):
    """Return the state of each incident that is not untriaged, by ID."""
    states = {stored.incident.id: stored.state for stored in list_stored_incidents(path)}
    return {key: state for key, state in states.items() if state != "untriaged"}


def list_verdicts(path, incident_id):
    with open_store(path) as store:
        return queries.list_verdicts(store, incident_id)
