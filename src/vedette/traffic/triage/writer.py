"""Idempotent writes of incidents, evidence and sensor health, and their retention."""

import json
import time
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from vedette.traffic.incidents.incident import SEVERITIES
from vedette.traffic.triage.database import (
    Store,
    begin_transaction,
    count_used_bytes,
    escape_surrogates,
)
from vedette.traffic.triage.finding_features import write_features
from vedette.traffic.triage.hosts import update_hosts
from vedette.traffic.triage.records import (
    DEFAULT_MODEL_ID,
    EVIDENCE_RUN_LENGTH,
    INCIDENT_COLUMNS,
    EvidenceSummary,
    IncidentUpdate,
    SensorHealth,
    get_evidence_stride,
    pack_address,
)
from vedette.traffic.triage.verdicts import ActiveVerdicts

_ABANDONED_SECONDS = 2 * 86400.0
"""A running watch closes an idle incident sooner than this."""
_SIZE_TARGET_FRACTION = 0.9


def write_incidents(
    store: Store, updates: Iterable[IncidentUpdate], model_id: str = DEFAULT_MODEL_ID
) -> None:
    """Insert or update incidents in one transaction. Repeating a write changes nothing."""
    with begin_transaction(store):
        verdicts = ActiveVerdicts(store)
        changed_hosts = []
        for update in updates:
            incident = update.incident
            values = _create_incident_values(update, verdicts)
            row = store.execute("SELECT * FROM incidents WHERE id = ?", [incident.id]).fetchone()
            # A replay after a crash, or a hunt on part of the logs, knows less than the store.
            if row and update.is_open and incident.last_seen < row["last_seen"]:
                continue
            if not row or any(row[name] != value for name, value in values.items()):
                values |= {
                    "written_at": time.time(),
                    "model_id": (row and row["model_id"]) or model_id,
                }
                _upsert_incident(store, values)
                changed_hosts += [incident.local_host, row["host"] if row else None]
            if incident.features:
                write_features(store, incident)
            if update.summary:
                _write_evidence(store, update, update.summary)
        update_hosts(store, changed_hosts)


def write_sensor_health(store: Store, health: SensorHealth) -> None:
    store.execute(
        "INSERT OR REPLACE INTO sensors VALUES (?, ?, ?)",
        [health.command, escape_surrogates(health.source), json.dumps(asdict(health))],
    )


def set_retention(store: Store, retention_seconds: float | None, max_bytes: int | None) -> None:
    """Store the limits that are not None, so that every later writer applies them too."""
    store.execute(
        "UPDATE settings SET retention_seconds = coalesce(?, retention_seconds), "
        "max_bytes = coalesce(?, max_bytes)",
        [retention_seconds, max_bytes],
    )


def apply_retention(store: Store) -> int:
    """Enforce the limits of age and size, and return the number of incidents deleted for size.

    Age counts from the last write, so old logs can be hunted. Verdicts are never deleted, and an
    incident with its own verdict is deleted only for size, and last.
    """
    has_verdict = "id IN (SELECT incident_id FROM verdicts WHERE status != 'undone')"
    with begin_transaction(store):
        settings = store.execute("SELECT * FROM settings").fetchone()
        min_written_at = time.time() - settings["retention_seconds"]
        _delete_incidents(store, f"written_at < ? AND NOT {has_verdict}", min_written_at)
        store.execute("DELETE FROM sensors WHERE health ->> 'written_at' < ?", [min_written_at])
        _close_abandoned_incidents(store)
        deleted_count = 0
        while (used_bytes := count_used_bytes(store)) > settings["max_bytes"]:
            (incident_count,) = store.execute("SELECT count(*) FROM incidents").fetchone()
            if not incident_count:
                break
            # Incidents differ in size, so the excess is approached in steps.
            excess_fraction = 1 - _SIZE_TARGET_FRACTION * settings["max_bytes"] / used_bytes
            deleted_count += _delete_incidents(
                store,
                "id IN (SELECT id FROM incidents "
                f"ORDER BY {has_verdict}, is_alert, last_seen, id LIMIT ?)",
                1 + int(incident_count * excess_fraction / 2),
            )
    return deleted_count


def _create_incident_values(update: IncidentUpdate, verdicts: ActiveVerdicts) -> dict[str, Any]:
    incident = update.incident
    state, verdict_id = verdicts.resolve_state(incident, update.allow_rule)
    search_terms = incident.type, incident.source, incident.destination, incident.domain
    return {name: getattr(incident, name) for name in INCIDENT_COLUMNS} | {
        "state": state,
        "is_alert": incident.is_alert,
        "is_open": update.is_open,
        "risk": incident.risk,
        "severity_index": SEVERITIES.index(incident.severity),
        "host": incident.local_host,
        "source_bytes": incident.source and pack_address(incident.source),
        "destination_bytes": incident.destination and pack_address(incident.destination),
        "verdict_id": verdict_id,
        "allow_rule": update.allow_rule,
        "search_text": " ".join(filter(None, search_terms)).lower(),
        "reasons": json.dumps(incident.reasons),
    }


def _upsert_incident(store: Store, values: dict[str, Any]) -> None:
    """REPLACE would delete the incident's evidence."""
    assignments = ", ".join(f"{name} = excluded.{name}" for name in values if name != "id")
    store.execute(
        f"INSERT INTO incidents ({', '.join(values)}) VALUES ({', '.join('?' * len(values))}) "
        f"ON CONFLICT DO UPDATE SET {assignments}",
        list(values.values()),
    )


def _write_evidence(store: Store, update: IncidentUpdate, summary: EvidenceSummary) -> None:
    incident_id = update.incident.id
    fields = {name: getattr(summary, name) for name in summary.__slots__}  # `asdict` copies deeply.
    store.execute(
        "INSERT OR REPLACE INTO evidence_summaries VALUES (?, ?)", [incident_id, json.dumps(fields)]
    )
    store.executemany(
        "INSERT OR REPLACE INTO evidence VALUES (?, ?, ?, ?)",
        ((incident_id, *row) for row in update.evidence),
    )
    for log_type, matched_count in summary.matched_counts.items():
        store.execute(
            "DELETE FROM evidence WHERE incident_id = ? AND log_type = ? AND sequence / ? % ? != 0",
            [incident_id, log_type, EVIDENCE_RUN_LENGTH, get_evidence_stride(matched_count)],
        )


def _close_abandoned_incidents(store: Store) -> None:
    """Close what an earlier run left open at the end of its logs, once later logs have arrived."""
    rows = store.execute(
        "UPDATE incidents SET is_open = false WHERE is_open "
        "AND last_seen + ? < (SELECT max(health ->> 'log_time') FROM sensors) RETURNING host",
        [_ABANDONED_SECONDS],
    )
    update_hosts(store, [host for (host,) in rows])


def _delete_incidents(store: Store, condition: str, parameter: float) -> int:
    rows = store.execute(f"DELETE FROM incidents WHERE {condition} RETURNING host", [parameter])
    hosts = [host for (host,) in rows]
    update_hosts(store, hosts)
    return len(hosts)
