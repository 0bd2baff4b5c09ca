"""An incident as users see it, and the ranking of incidents and hosts."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from vedette.traffic.incidents.types import INCIDENT_TYPES, OTHER_TYPE, IncidentType, Origin

SEVERITIES = ("low", "medium", "high", "critical")

_SEVERITY_THRESHOLDS = (0.45, 0.7, 0.9)
"""Of the score times the impact."""
_TARGET_SHARE = 0.5
"""Being attacked says less about a host than attacking does."""
_REPEAT_SHARE = 0.15


@dataclass(frozen=True, slots=True, kw_only=True)
class Incident:
    id: int
    """It has 51 bits, so a JavaScript number holds it exactly."""
    type: str
    source: str | None
    """This, `destination` and `port` are None where there are many."""
    destination: str | None
    domain: str | None
    port: int | None
    direction: str
    score: float
    first_seen: float
    """In seconds since 1970 UTC."""
    last_seen: float
    event_count: int
    reasons: tuple[str, ...]
    is_alert: bool
    """False for a finding below the alert threshold."""
    origin: Origin
    features: Mapping[str, float] = field(default_factory=dict, compare=False, repr=False)
    """Of its strongest finding. See `extract_features`."""
    logged_label: str | None = field(default=None, compare=False, repr=False)
    """The label that the log has for its latest triggering flow."""

    @property
    def type_info(self) -> IncidentType:
        return (
            OTHER_TYPE if self.origin == "classifier" else INCIDENT_TYPES.get(self.type, OTHER_TYPE)
        )

    @property
    def risk(self) -> float:
        """From 0 to 1: the evidence that the incident's local host is compromised."""
        is_target = self.direction == "inbound" or self.source is None
        return self.score * self.type_info.impact * (_TARGET_SHARE if is_target else 1)

    @property
    def local_host(self) -> str | None:
        return self.destination if self.direction == "inbound" else self.source or self.destination

    @property
    def severity(self) -> str:
        return SEVERITIES[bisect(_SEVERITY_THRESHOLDS, self.risk) if self.is_alert else 0]

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "type": self.type,
            "source": self.source,
            "destination": self.destination,
            "domain": self.domain,
            "port": self.port,
            "direction": self.direction,
            "severity": self.severity,
            "score": round(self.score, 4),
            "first_seen": format_time(self.first_seen),
            "last_seen": format_time(self.last_seen),
            "event_count": self.event_count,
            "reasons": list(self.reasons),
            "technique": self.type_info.technique,
        }


class HostRisk(NamedTuple):
    address: str
    risk: float

    def to_json(self) -> dict[str, Any]:
        return {"address": self.address, "risk": round(self.risk, 4)}


def rank_incidents(incidents: Iterable[Incident]) -> list[Incident]:
    return sorted(
        incidents, key=lambda incident: (-incident.score, incident.first_seen, incident.id)
    )


def rank_hosts(incidents: Iterable[Incident]) -> list[HostRisk]:
    """Return the local hosts of `incidents`, highest risk first."""
    incidents_by_host: dict[str, list[Incident]] = defaultdict(list)
    for incident in incidents:
        if incident.local_host:
            incidents_by_host[incident.local_host].append(incident)
    hosts = [HostRisk(host, compute_host_risk(own)) for host, own in incidents_by_host.items()]
    return sorted(hosts, key=lambda host: (-host.risk, host.address))


def compute_host_risk(incidents: list[Incident]) -> float:
    """Combine one host's incidents. Different types count for more than repeats of one.

    Findings below the alert threshold count only for a host without any incident.
    """
    if not (alerts := [incident for incident in incidents if incident.is_alert]):
        return max(incident.risk for incident in incidents) / 4
    repeat_counts: dict[str, int] = defaultdict(int)
    risks = []
    for incident in sorted(alerts, key=lambda incident: -incident.risk):
        risks.append(incident.risk * _REPEAT_SHARE ** repeat_counts[incident.type])
        repeat_counts[incident.type] += 1
    return 1 - math.prod(1 - risk for risk in risks)


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
