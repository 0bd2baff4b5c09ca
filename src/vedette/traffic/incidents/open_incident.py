"""`OpenIncident`: the mutable state of one incident, which accumulates its findings."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vedette.traffic.detectors.base import Evidence, Finding, sum_weights
from vedette.traffic.detectors.state_table import Record
from vedette.traffic.incidents.features import extract_features
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.incidents.types import Origin
from vedette.traffic.logs.schema import TCP, UDP

DISMISSAL_PREFIX = "would be an incident without a discount: "
REVOCATION_PREFIX = "its discount is revoked, since "

_MAX_EPISODE_COUNT = 256
_MAX_LISTED_PORT_COUNT = 5
_DISCOUNT_NAMES = ("site_count", "benign_pattern")
"""The evidence by which other sites can keep a finding below the alert threshold."""


class Alert(NamedTuple):
    incident: Incident
    update_index: int
    """0 for the alert that opens the incident."""
    event: dict[str, Any]
    """The flow or log record that triggered this alert."""
    time: float
    is_closing: bool = False
    """True for the incident's last alert, which has its final counts."""
    is_suppressed: bool = False
    """It is only for the store: the incident is suppressed or dismissed, or its scope changed."""


@dataclass(slots=True)
class Episode:
    """The events that one table entry has contributed to an incident."""

    table_name: str
    entry_key: int
    first_seen: float
    event_count: int
    is_port_scan: bool
    port: int | None = None
    """The TCP or UDP port of its latest finding."""


class _Discount(NamedTuple):
    """Why a finding was lowered, and the fields that its incident would have otherwise."""

    reason: str
    log_odds: float
    features: dict[str, float]
    reasons: list[str]
    reasons_episode_key: str


@dataclass(slots=True, kw_only=True)
class OpenIncident:
    key: str
    id: int
    type: str
    origin: Origin
    direction: str
    source: str | None
    destination: str | None
    domain: str | None
    port: int | None
    host: str
    """The local host under which the incident is indexed."""
    target: str
    first_seen: float
    last_seen: float
    event: dict[str, Any]
    """The latest triggering record."""
    log_odds: float = -math.inf
    """Of the strongest finding, whose `features` and `reasons` these are."""
    features: dict[str, float] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)
    reasons_episode_key: str = ""
    """The episode that `reasons` describe."""
    measured_flow: dict[str, Any] = field(default_factory=dict)
    """Of a baseline: the endpoints and the server name of the flow that `reasons` describe."""
    context: dict[str, Evidence] = field(default_factory=dict)
    """Evidence from the host's other incidents, and the reason for a dismissal or a revocation."""
    discount: _Discount | None = None
    """Of the finding that would be the strongest without its discount."""
    episodes: dict[str, Episode] = field(default_factory=dict)
    retired_event_count: int = 0
    alert_count: int = 0
    alerted_event_count: int = 0
    alerted_severity: str = ""
    is_suppressed: bool = False
    """A rule matches it. It is still tracked, so that it can be counted and can alert later."""
    suppressed_alert_count: int = 0
    """The part of `alert_count` that was not reported."""

    @property
    def total_log_odds(self) -> float:
        return self.log_odds + sum_weights(self.context.values())

    @property
    def is_alerting(self) -> bool:
        return self.alert_count > 0 and not self.is_suppressed

    @property
    def is_dismissed(self) -> bool:
        """True if only a discount has prevented an alert. It may be a C2, so a store records it."""
        return "dismissed" in self.context and not self.is_suppressed

    @property
    def event_count(self) -> int:
        # A scan of many ports on many hosts is counted once by port and once by host.
        counts = [0, 0]
        for episode in self.episodes.values():
            counts[episode.is_port_scan] += episode.event_count
        return self.retired_event_count + max(counts)

    @property
    def scope(self) -> tuple[object, ...]:
        """The fields that determine which events are its evidence."""
        return self.source, self.destination, self.domain, self.port, self.first_seen

    def add_finding(self, finding: Finding) -> None:
        table_name, entry = finding.trigger.table_name, finding.trigger.entry
        episode_key = f"{table_name} {entry.key}"
        self.event = finding.trigger.event
        source, destination, port = _get_endpoints(finding)
        self.source = source if source == self.source else None
        self.destination = destination if destination == self.destination else None
        self.port = port if port == self.port else None
        if finding.has_many_destinations or finding.domain != self.domain:
            self.domain = None
        if (log_odds := finding.log_odds) >= self.log_odds or (
            finding.is_revision and not self.alert_count
        ):
            self.log_odds, self.reasons_episode_key = log_odds, episode_key
            self.features, self.reasons = extract_features(finding), _list_reasons(finding.evidence)
            if finding.origin == "baseline":
                endpoints = {name: self.event[name] for name in ("src_ip", "dest_ip", "dest_port")}
                self.measured_flow = endpoints | {"domain": finding.domain}
        if finding.undiscounted:
            self._record_discount(finding, finding.undiscounted, episode_key)
        previous = self.episodes.pop(episode_key, None)
        if previous and entry.first_seen > previous.first_seen:
            self.retired_event_count += previous.event_count
        if len(self.episodes) >= _MAX_EPISODE_COUNT:
            self.retired_event_count += self.episodes.pop(next(iter(self.episodes))).event_count
        is_port_scan = finding.has_many_ports and finding.origin == "detector"
        episode = Episode(table_name, entry.key, entry.first_seen, 0, is_port_scan)
        if finding.origin == "detector" and self.event.get("ip_proto") in (TCP, UDP):
            episode.port = port
        self.episodes[episode_key] = episode
        self.update_episode(episode, entry.event_count, entry.last_seen)
        self.first_seen = min(self.first_seen, entry.first_seen)

    def _record_discount(self, finding: Finding, undiscounted: Finding, episode_key: str) -> None:
        if not self.discount or undiscounted.log_odds >= self.discount.log_odds:
            discounts = (item for item in finding.evidence if item.name in _DISCOUNT_NAMES)
            self.discount = _Discount(
                " and ".join(_list_reasons(discounts)),
                undiscounted.log_odds,
                extract_features(undiscounted),
                _list_reasons(undiscounted.evidence),
                episode_key,
            )

    def record_dismissal(self) -> None:
        """Record the reason if an incident below the alert threshold is so only by a discount."""
        if self.discount and self.discount.log_odds + sum_weights(self.context.values()) >= 0:
            reason = DISMISSAL_PREFIX + self.discount.reason
            self.context["dismissed"] = Evidence("dismissed", 0.0, reason)

    def revoke_discount(self, cause: str) -> None:
        discount, self.discount = self.discount, None
        if discount and discount.log_odds >= self.log_odds:
            _, self.log_odds, self.features, self.reasons, self.reasons_episode_key = discount
            self.context.setdefault("revoked", Evidence("revoked", 0.0, REVOCATION_PREFIX + cause))

    def update_episode(self, episode: Episode, event_count: int, last_seen: float) -> None:
        episode.event_count = event_count
        self.last_seen = max(self.last_seen, last_seen)

    def create_alert(self, time: float, is_closing: bool = False) -> Alert:
        """`alert_count` must include this alert."""
        update_index = self.alert_count - self.suppressed_alert_count - 1
        snapshot = self.create_snapshot()
        return Alert(snapshot, update_index, self.event, time, is_closing, self.is_suppressed)

    def create_snapshot(self) -> Incident:
        context_reasons = _list_reasons(self.context.values())
        reasons = (item for item in self.reasons if DISMISSAL_PREFIX + item not in context_reasons)
        return Incident(
            id=self.id,
            type=self.type,
            source=self.source,
            destination=self.destination,
            domain=self.domain,
            port=self.port,
            direction=self.direction,
            score=1 / (1 + math.exp(-self.total_log_odds)),
            first_seen=self.first_seen,
            last_seen=self.last_seen,
            event_count=self.event_count,
            reasons=(*reasons, *self._describe_other_ports(), *context_reasons),
            is_alert=self.alert_count > 0,
            origin=self.origin,
            features=self.features,
            logged_label=self.event.get("label"),
        )

    def _describe_other_ports(self) -> list[str]:
        """Return a reason that names the ports whose events `reasons` do not measure."""
        if self.port is not None or not (measured := self.episodes.get(self.reasons_episode_key)):
            return []
        episodes = sorted(self.episodes.values(), key=lambda episode: -episode.event_count)
        ports = [
            *dict.fromkeys(str(e.port) for e in episodes if e.port not in (None, measured.port))
        ]
        if not ports:
            return []
        reason = f"also on port{'s' * (len(ports) > 1)} {', '.join(ports[:_MAX_LISTED_PORT_COUNT])}"
        if len(ports) > _MAX_LISTED_PORT_COUNT:
            reason += " and others"
        if measured.port is not None:
            reason += f"; the measurements are of port {measured.port}"
        return [reason]


def open_incident(key: str, target: str, finding: Finding, entry: Record) -> OpenIncident:
    event = finding.trigger.event
    source, destination, port = _get_endpoints(finding)
    digest = hashlib.sha256(f"{key} {entry.first_seen:.3f}".encode()).digest()
    is_target = finding.direction == "inbound" or source is None
    return OpenIncident(
        key=key,
        id=int.from_bytes(digest) % 2**51,
        type=finding.type,
        origin=finding.origin,
        direction=finding.direction,
        source=source,
        destination=destination,
        domain=finding.domain,
        port=port,
        host=event["dest_ip" if is_target else "src_ip"],
        target=target,
        first_seen=entry.first_seen,
        last_seen=entry.last_seen,
        event=event,
    )


def restore_incident(fields: Mapping[str, Any]) -> OpenIncident:
    """Invert `asdict`, after a round trip through JSON."""
    incident = OpenIncident(**fields)
    incident.episodes = {key: Episode(**episode) for key, episode in fields["episodes"].items()}
    incident.context = {name: Evidence(*evidence) for name, evidence in fields["context"].items()}
    incident.discount = incident.discount and _Discount(*incident.discount)
    return incident


def _list_reasons(evidence: Iterable[Evidence]) -> list[str]:
    return [item.reason for item in evidence if item.reason]


def _get_endpoints(finding: Finding) -> tuple[str | None, str | None, int | None]:
    event = finding.trigger.event
    return (
        None if finding.has_many_sources else event["src_ip"],
        None if finding.has_many_destinations else event["dest_ip"],
        None if finding.has_many_ports else event["dest_port"],
    )
