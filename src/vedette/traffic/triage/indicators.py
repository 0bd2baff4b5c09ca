"""`Indicator`: the external party of a confirmed incident, which an analyst may choose to share."""

import re
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Literal

from vedette.errors import ErrorCode, InputError
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.triage.database import Store, has_table

MAX_INDICATOR_COUNT = 100
"""The latest that one site shares in a run."""

_NAME = re.compile(r"(?=.{,253}$)[a-z0-9_-]+(\.[a-z0-9_-]+)+")


@dataclass(frozen=True)
class Indicator:
    kind: Literal["address", "name", "dns_zone"]
    """An address or a name matches connections, and a zone matches the queries under it."""
    value: str

    def __post_init__(self) -> None:
        if self.kind == "address":
            is_valid = "%" not in self.value and bool(ip_address(self.value))
        else:
            is_valid = self.kind in ("name", "dns_zone") and bool(_NAME.fullmatch(self.value))
        if not is_valid:
            raise ValueError(f"{self.value!r} is not a valid {self.kind}")


def create_indicator(incident: Incident) -> Indicator:
    """Raise `InputError` unless `incident` has exactly one external party."""
    with suppress(ValueError):
        if incident.domain:
            is_zone = incident.type == "dns_tunnel"
            return Indicator("dns_zone" if is_zone else "name", incident.domain)
        addresses = {"outbound": incident.destination, "inbound": incident.source}
        # The destination of these two types is a resolver, and of the others a victim.
        is_attacker = incident.direction == "inbound" or incident.type not in (
            *("dns_tunnel", "dga", "scan", "flood", "brute_force"),
        )
        if is_attacker and (address := addresses.get(incident.direction)):
            return Indicator("address", address)
    raise InputError(
        f"Incident {incident.id} has no single external attacker to share. Remove --share.",
        ErrorCode.INVALID_OPTION,
    )


def share_indicator(store: Store, verdict_id: int, incident: Incident) -> None:
    """Share the indicator of `incident` for as long as the verdict is active."""
    indicator = create_indicator(incident)
    store.execute(
        "CREATE TABLE IF NOT EXISTS shared_indicators (verdict_id INTEGER PRIMARY KEY "
        "REFERENCES verdicts, kind TEXT NOT NULL, value TEXT NOT NULL) STRICT"
    )
    values = verdict_id, indicator.kind, indicator.value
    store.execute("INSERT INTO shared_indicators VALUES (?, ?, ?)", values)


def list_shared_indicators(store: Store) -> list[Indicator]:
    """Return those of active verdicts, the latest first."""
    if not has_table(store, "shared_indicators"):
        return []
    rows = store.execute(
        "SELECT kind, value FROM shared_indicators JOIN verdicts ON id = verdict_id "
        "WHERE status = 'active' ORDER BY id DESC"
    )
    return [Indicator(*row) for row in rows]


def find_matching_incidents(store: Store, indicator: Indicator) -> list[int]:
    """Return the IDs of the incidents and findings with `indicator` that are not yet confirmed."""
    conditions = {
        "address": "(direction = 'outbound' AND destination = :value) "
        "OR (direction = 'inbound' AND source = :value)",
        "name": "domain = :value",
        "dns_zone": "substr('.' || domain, -length(:value) - 1) = '.' || :value",
    }
    rows = store.execute(
        f"SELECT id FROM incidents WHERE state != 'malicious' AND ({conditions[indicator.kind]})",
        {"value": indicator.value},
    )
    return [incident_id for (incident_id,) in rows]
