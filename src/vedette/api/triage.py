"""Reading an incident store and recording verdicts. It imports neither polars nor Numba."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from vedette.errors import ErrorCode, InputError
from vedette.traffic.incidents.incident import HostRisk
from vedette.traffic.triage import queries, verdicts
from vedette.traffic.triage.database import begin_transaction
from vedette.traffic.triage.records import (
    ALERTING_STATES,
    Label,
    SensorHealth,
    State,
    StoredIncident,
    Suppression,
    Verdict,
)
from vedette.traffic.triage.rules import Scope
from vedette.traffic.triage.store import open_store

type StorePath = str | os.PathLike[str]


@dataclass(frozen=True)
class IncidentRanking:
    hosts: list[HostRisk]
    """This and `incidents` are ranked, highest first."""
    incidents: list[StoredIncident]
    total_count: int
    """The matching incidents, including those beyond the limit."""

    def to_json(self) -> dict[str, Any]:
        return {
            "hosts": [host.to_json() for host in self.hosts],
            "incidents": [incident.to_json() for incident in self.incidents],
        }


def list_incidents(
    store: StorePath,
    *,
    search: str = "",
    host: str | None = None,
    types: str | Sequence[str] = (),
    min_severity: str | None = None,
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    states: State | Sequence[State] = ALERTING_STATES,
    include_findings: bool = False,
    limit: int | None = None,
) -> IncidentRanking:
    """Return the ranked hosts and incidents of a store, as `vedette incidents` does.

    A time is in ISO 8601, or is a duration before now. `states=()` selects every state.
    """
    if limit is not None and limit < 1:
        raise InputError(f"--limit must be at least 1, but is {limit}.", ErrorCode.INVALID_OPTION)
    incident_filter = queries.IncidentFilter(
        search=search,
        host=host,
        types=(types,) if isinstance(types, str) else tuple(types),
        min_severity=min_severity,
        since=_parse_time(since, "--since"),
        until=_parse_time(until, "--until"),
        states=(states,) if isinstance(states, str) else tuple(states),
        include_findings=include_findings,
    )
    with open_store(store) as connection, begin_transaction(connection, is_write=False):
        incidents, total_count = queries.list_incidents(connection, incident_filter, limit)
        hosts = queries.list_hosts(connection, incident_filter).items
    addresses = {stored.incident.local_host for stored in incidents}
    return IncidentRanking(
        [item for item in hosts if item.address in addresses], incidents, total_count
    )


def get_incident(store: StorePath, incident_id: int) -> queries.IncidentDetail:
    """Return one incident with its evidence and its verdicts."""
    with open_store(store) as connection:
        return queries.get_incident_detail(connection, incident_id)


def record_verdict(
    store: StorePath,
    incident_id: int,
    label: Label,
    *,
    scope: Scope = "exact",
    expires: str | None = None,
    note: str = "",
    share: bool = False,
) -> Verdict:
    """Label an incident "benign" or "malicious". `expires` is like "30d" or "2030-06-30".

    A benign verdict suppresses the incident's type, source and destination identity. The scopes
    "any-source" and "any-destination" each omit one of those. With `share`, runs on this store send
    the attacker's name or address to the coordinator and to the other sites.
    """
    expires_at = None if expires is None else verdicts.parse_expiry(expires)
    with open_store(store) as connection:
        return verdicts.add_verdicts(
            connection,
            [incident_id],
            label,
            scope=scope,
            note=note,
            expires_at=expires_at,
            is_shared=share,
        )[0]


def undo_verdict(store: StorePath, incident_id: int) -> Verdict:
    """Undo and return the incident's active verdict, and restore the one that it superseded."""
    with open_store(store) as connection, begin_transaction(connection):
        history = queries.list_verdicts(connection, incident_id) if 0 <= incident_id < 2**63 else []
        if active_ids := [verdict.id for verdict in history if verdict.status == "active"]:
            return verdicts.undo_verdicts(connection, active_ids)[0]
        detail = queries.get_incident_detail(connection, incident_id)
    hint = ""
    if detail.stored.verdict_id:
        hint = f" To stop its suppression, undo that of incident {detail.verdicts[0].incident_id}."
    raise InputError(
        f"Incident {incident_id} has no active verdict.{hint}", ErrorCode.INVALID_VALUE
    )


def list_suppressions(store: StorePath) -> list[Suppression]:
    """Return the active benign verdicts and allow rules, with what each one hides."""
    with open_store(store) as connection:
        return queries.list_suppressions(connection)


def list_sensors(store: StorePath) -> list[SensorHealth]:
    """Return the health of each `watch` and `hunt` that has written to the store."""
    with open_store(store) as connection:
        return queries.list_sensors(connection)


def _parse_time(value: str | datetime | None, option_name: str) -> float | None:
    if value is None:
        return None
    try:
        if isinstance(value, str):
            if value[-1:] in "smhdwy":
                return datetime.now(UTC).timestamp() - verdicts.parse_duration(value, option_name)
            is_end_of_day = option_name == "--until" and len(value) <= len("2027-01-31")
            value = datetime.fromisoformat(f"{value}T23:59:59.999999" if is_end_of_day else value)
    except ValueError:
        raise InputError(
            f"{option_name} must be a time such as 2027-01-31T14:00Z, a date, or a duration such "
            f"as 24h, but is {value!r}.",
            ErrorCode.INVALID_OPTION,
        ) from None
    return value.replace(tzinfo=value.tzinfo or UTC).timestamp()
