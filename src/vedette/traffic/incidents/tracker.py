"""Merges findings into incidents, and decides when an incident alerts, updates and closes.

Only the log's timestamps are used, never the system clock.
"""

import json
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace

import numpy as np

from vedette.section import Arrays
from vedette.traffic.detectors.base import Evidence, Finding
from vedette.traffic.detectors.state_table import (
    EPISODE_GAP_SECONDS,
    StateTable,
    get_entries,
)
from vedette.traffic.incidents.host_index import HostIndex, Role, implicates_source
from vedette.traffic.incidents.incident import SEVERITIES, Incident
from vedette.traffic.incidents.open_incident import (
    Alert,
    Episode,
    OpenIncident,
    open_incident,
    restore_incident,
)
from vedette.traffic.incidents.types import DISCOUNTED_TYPES
from vedette.traffic.triage.rules import RuleSet

MAX_OPEN_COUNT = 20_000
"""Of incidents, and separately of findings below the threshold. The least recent closes first."""
UPDATE_GROWTH_FACTOR = 10

_MAX_SOURCES_PER_TARGET = {"inbound": 3, "outbound": 50, "internal": 50}
"""Further sources of one type of incident against one target share one incident."""
_COMPROMISED_SOURCE_WEIGHT = 3.0
_BASELINE_WEIGHT = 1.0
_TRANSFER_CAUSE = "the channel made a data transfer"
_CHANNEL_TYPES = ("beacon", "upload", "long_connection", "indicator")
"""Each has one server, even if the server's name has many addresses and `destination` is None."""
_QUERY_TYPES = ("dns_tunnel", "dga")
"""Each has some of a host's queries to a resolver, whereas a baseline counts all of them."""


class IncidentTracker:
    """The open incidents, with the findings that have not reached the alert threshold."""

    def __init__(
        self,
        tables: Mapping[str, StateTable],
        has_transfer: Callable[[Finding], bool],
        on_close: Callable[[Incident], None] | None = None,
    ) -> None:
        """`tables` has the entries that findings refer to, which keep counting between findings."""
        self._tables = tables
        self._has_transfer = has_transfer
        self._on_close = on_close
        self._alerted: OrderedDict[str, OpenIncident] = OrderedDict()
        self._pending: OrderedDict[str, OpenIncident] = OrderedDict()
        self._by_host = HostIndex()
        self._source_counts: Counter[tuple[str, str]] = Counter()
        """The alerted incidents that are not suppressed, by type and target."""
        self._rules = RuleSet()
        self._alerts: list[Alert] = []
        self._time = 0.0
        self.suppressed_count = 0
        """The incidents that were suppressed from their first alert, in this process."""

    def set_rules(self, rules: RuleSet) -> None:
        """Suppress the incidents that `rules` match. One that they no longer hide alerts."""
        self._rules = rules
        for incident in [*self._alerted.values(), *self._pending.values()]:
            self._update_index(incident)
            if self._update_suppression(incident):
                self._time = incident.last_seen
                self._alert_if_due(incident)
                self._reassess_lateral_movement(incident.host)
        for incident in [*self._alerted.values(), *self._pending.values()]:
            if incident.discount:
                self._time = incident.last_seen
                self._review_discounts([incident])

    def take_alerts(self) -> list[Alert]:
        """Return the alerts since the last call, including closing and suppressed ones."""
        alerts, self._alerts = self._alerts, []
        return alerts

    def add_finding(self, finding: Finding) -> None:
        """Merge `finding` into its incident, and queue the alerts that are then due."""
        self._time = finding.time
        incident = self._find_or_open_incident(finding)
        previous_scope, was_discounted = incident.scope, bool(incident.discount)
        incident.add_finding(finding)
        if incident.alert_count and incident.scope != previous_scope:
            self._alerts.append(incident.create_alert(self._time)._replace(is_suppressed=True))
        self._update_suppression(incident)
        self._apply_baseline_context(incident)
        if incident.type == "lateral_movement" and incident.origin == "detector":
            self._apply_source_context(incident)
        # Later causes reach a discounted incident as they occur.
        if incident.discount and not was_discounted:
            has_transfer = self._has_transfer(finding)
            if cause := _TRANSFER_CAUSE if has_transfer else self._find_revocation_cause(incident):
                incident.revoke_discount(cause)
        self._alert_if_due(incident)
        if incident.origin == "baseline":
            for related in list(self._by_host.get_incidents(incident.host, "detected")):
                self._apply_baseline_context(related)
                if _corroborates_incident(incident, related):
                    related.event = incident.event
                self._alert_if_due(related)

    def add_transfer(self, transfer: Finding) -> None:
        """Revoke the discounts of the channel that has made a data transfer."""
        self._time = transfer.time
        for finding_type in DISCOUNTED_TYPES:
            key = _format_incident_key(transfer, finding_type)
            incident = self._pending.get(key) or self._alerted.get(key)
            if incident and incident.discount:
                incident.event = transfer.trigger.event
                incident.revoke_discount(_TRANSFER_CAUSE)
                self._alert_if_due(incident)

    def close_idle_incidents(self, time: float) -> None:
        """Close the incidents whose last event was over `EPISODE_GAP_SECONDS` from `time`."""
        self._time = time
        for incident in self.refresh_incidents():
            if abs(time - incident.last_seen) > EPISODE_GAP_SECONDS:
                self._close_incident(incident)

    def list_open_incidents(self) -> list[Incident]:
        incidents = filter(_is_reportable, self.refresh_incidents())
        return [incident.create_snapshot() for incident in incidents]

    def snapshot_recorded_incidents(self) -> list[Incident]:
        """Return the open incidents that have alerted, suppressed or not, and the dismissed ones.

        Nothing is modified, so the timing of calls cannot affect later alerts.
        """
        dismissed = (incident for incident in self._pending.values() if incident.is_dismissed)
        copies = [
            replace(
                incident, episodes={key: replace(item) for key, item in incident.episodes.items()}
            )
            for incident in (*self._alerted.values(), *dismissed)
        ]
        # A model's entry may restart between two sweeps, and its count would then appear to fall.
        self._refresh_episodes([copy for copy in copies if copy.origin == "detector"])
        return [copy.create_snapshot() for copy in copies]

    def list_latest_alerts(self) -> list[Alert]:
        return [incident.create_alert(incident.last_seen) for incident in self._alerted.values()]

    def export_state(self) -> Arrays:
        incidents = [*self._alerted.values(), *self._pending.values()]
        return {"json": np.frombuffer(json.dumps(list(map(asdict, incidents))).encode(), np.uint8)}

    def restore_state(self, arrays: Arrays) -> None:
        for fields in json.loads(arrays["json"].tobytes()):
            self._register(restore_incident(fields))

    def _find_or_open_incident(self, finding: Finding) -> OpenIncident:
        key = _format_incident_key(finding, finding.type)
        target = finding.domain or finding.trigger.event["dest_ip"]
        is_crowded = (
            self._source_counts[finding.type, target] >= _MAX_SOURCES_PER_TARGET[finding.direction]
        )
        if is_crowded and key not in self._alerted and finding.log_odds >= 0:
            if superseded := self._pending.get(key):
                self._unregister(superseded)
            key = f"{finding.origin} {finding.type} against {target}"
            finding.has_many_sources = True
        entry = finding.trigger.entry
        for incidents in (self._alerted, self._pending):
            if incident := incidents.get(key):
                if entry.first_seen - incident.last_seen <= EPISODE_GAP_SECONDS:
                    incidents.move_to_end(key)
                    return incident
                self._close_incident(incident)
        incident = open_incident(key, target, finding, entry)
        self._register(incident)
        return incident

    def _apply_baseline_context(self, incident: OpenIncident) -> None:
        """Let a baseline's finding corroborate a detector's, and not alert beside it."""
        is_baseline = incident.origin == "baseline"
        other_role: Role = "detected" if is_baseline else "baseline"
        for other in self._by_host.get_incidents(incident.host, other_role):
            baseline, detected = (incident, other) if is_baseline else (other, incident)
            if not baseline.is_suppressed and _corroborates_incident(baseline, detected):
                detected.context["baseline"] = Evidence(
                    "baseline", _BASELINE_WEIGHT, baseline.reasons[0]
                )
            if not baseline.alert_count and _describes_same_behavior(baseline, detected):
                baseline.context["superseded"] = Evidence("superseded", -10.0)

    def _apply_source_context(self, incident: OpenIncident) -> None:
        if other := next(iter(self._by_host.get_incidents(incident.host, "implicating")), None):
            reason = _describe_other_incident(other)
            incident.context.setdefault(
                "source", Evidence("source", _COMPROMISED_SOURCE_WEIGHT, reason)
            )

    def _reassess_lateral_movement(self, host: str) -> None:
        for incident in list(self._by_host.get_incidents(host, "lateral")):
            if not incident.alert_count:  # What corroborated it may now be suppressed.
                incident.context.pop("source", None)
            self._apply_source_context(incident)
            self._alert_if_due(incident)

    def _find_revocation_cause(self, incident: OpenIncident) -> str | None:
        """Return why a verdict or another incident overrules the discount of `incident`, if any."""
        if not incident.discount:
            return None
        if self._rules.attacks.has_channel(incident.source, incident.target):
            return "the channel has a malicious verdict"
        for other in self._by_host.get_incidents(incident.host, "decisive"):
            if other.source == incident.source:
                return _describe_other_incident(other)
        return None

    def _review_discounts(self, incidents: Iterable[OpenIncident]) -> None:
        """Revoke all before the first alert, which would otherwise recurse into the next one."""
        revoked = []
        for incident in list(incidents):
            if cause := self._find_revocation_cause(incident):
                incident.revoke_discount(cause)
                self._update_index(incident)
                revoked.append(incident)
        for incident in revoked:
            self._alert_if_due(incident)

    def _update_suppression(self, incident: OpenIncident) -> bool:
        """Return True if it has changed."""
        is_suppressed = self._rules.find_rule(incident) is not None
        if is_suppressed == incident.is_suppressed:
            return False
        self._unregister(incident)
        incident.is_suppressed = is_suppressed
        self._register(incident)
        if not is_suppressed:
            incident.alerted_event_count = 0  # An alert is then due.
        return True

    def _alert_if_due(self, incident: OpenIncident) -> None:
        """An alert is due at the threshold, at a higher severity, and after tenfold growth."""
        self._update_index(incident)  # This method is called after every change to an incident.
        is_new = not incident.alert_count
        if is_new and incident.total_log_odds < 0:
            incident.record_dismissal()
            return
        incident.context.pop("dismissed", None)
        snapshot = replace(incident.create_snapshot(), is_alert=True)
        has_grown = snapshot.event_count >= UPDATE_GROWTH_FACTOR * incident.alerted_event_count
        previous_index = SEVERITIES.index(incident.alerted_severity or SEVERITIES[0])
        if not has_grown and SEVERITIES.index(snapshot.severity) <= previous_index:
            return
        self._unregister(incident)
        incident.alert_count += 1
        incident.suppressed_alert_count += incident.is_suppressed
        incident.alerted_event_count = snapshot.event_count
        incident.alerted_severity = snapshot.severity
        self._register(incident)
        self._alerts.append(incident.create_alert(self._time))
        self.suppressed_count += is_new and incident.is_suppressed
        if is_new and implicates_source(incident):
            self._reassess_lateral_movement(incident.host)
        host = incident.host
        if incident.source == host and self._by_host.get_incidents(host, "decisive"):
            self._review_discounts(self._by_host.get_incidents(host, "discounted"))

    def _update_index(self, incident: OpenIncident) -> None:
        # At `MAX_OPEN_COUNT`, an alert can close an incident that a loop has yet to visit.
        if incident.key in self._alerted or incident.key in self._pending:
            self._by_host.update_incident(incident, self._rules.attacks.incident_ids)

    def refresh_incidents(self) -> list[OpenIncident]:
        """Add the events that entries have counted since their last findings. Return them all."""
        incidents = [*self._alerted.values(), *self._pending.values()]
        self._refresh_episodes(incidents)
        return incidents

    def _refresh_episodes(self, incidents: Iterable[OpenIncident]) -> None:
        for table_name, pairs in _group_episodes(incidents).items():
            if (table := self._tables.get(table_name)) is None:
                continue
            keys = np.array([episode.entry_key for _, episode in pairs], np.uint64)
            entries = get_entries(table, keys)[["event_count", "first_seen", "last_seen"]].tolist()
            for (incident, episode), (count, first, last) in zip(pairs, entries, strict=True):
                if count >= episode.event_count and first <= episode.first_seen:
                    incident.update_episode(episode, count, last)

    def _close_incident(self, incident: OpenIncident) -> None:
        self._unregister(incident)
        if incident.alert_count:
            incident.alert_count += 1
            self._alerts.append(incident.create_alert(self._time, is_closing=True))
        elif incident.is_dismissed:
            self._alerts.append(
                incident.create_alert(self._time, True)._replace(is_suppressed=True)
            )
        if self._on_close and _is_reportable(incident):
            self._on_close(incident.create_snapshot())

    def _register(self, incident: OpenIncident) -> None:
        incidents = self._alerted if incident.alert_count else self._pending
        if len(incidents) >= MAX_OPEN_COUNT:
            self._close_incident(next(iter(incidents.values())))
        incidents[incident.key] = incident
        self._update_index(incident)
        if incident.is_alerting:
            self._source_counts[incident.type, incident.target] += 1

    def _unregister(self, incident: OpenIncident) -> None:
        del (self._alerted if incident.alert_count else self._pending)[incident.key]
        self._by_host.remove_incident(incident)
        if incident.is_alerting:
            target_key = incident.type, incident.target
            self._source_counts[target_key] -= 1
            if not self._source_counts[target_key]:
                del self._source_counts[target_key]


def _describe_other_incident(other: OpenIncident) -> str:
    return f"the source also has a {other.type} incident"


def _format_incident_key(finding: Finding, finding_type: str) -> str:
    return " ".join(map(str, (finding.origin, finding_type, *finding.incident_key)))


def _describes_same_behavior(baseline: OpenIncident, detected: OpenIncident) -> bool:
    is_unspecific = baseline.type in ("anomaly", "repeated_connections")
    has_same_type = baseline.type == detected.type or (
        is_unspecific and detected.type != "lateral_movement"
    )
    destination = detected.destination
    if detected.type in _CHANNEL_TYPES:
        has_same_name = detected.domain is not None and detected.domain == baseline.domain
        destination = None if has_same_name else detected.event["dest_ip"]
    pairs = (baseline.source, detected.source), (baseline.destination, destination)
    return has_same_type and all(None in pair or pair[0] == pair[1] for pair in pairs)


def _corroborates_incident(baseline: OpenIncident, detected: OpenIncident) -> bool:
    """Return True if the flow that `baseline.reasons` describe is one of `detected`'s."""
    flow = baseline.measured_flow
    if not flow or detected.type in _QUERY_TYPES:
        return False
    if detected.type not in _CHANNEL_TYPES:
        has_same_server = detected.destination in (None, flow["dest_ip"])
    elif detected.domain:
        has_same_server = detected.domain == flow["domain"]
    else:
        has_same_server = detected.event["dest_ip"] == flow["dest_ip"]
    return (
        has_same_server
        and detected.source in (None, flow["src_ip"])
        and detected.port in (None, flow["dest_port"])
        and _describes_same_behavior(baseline, detected)
    )


def _is_reportable(incident: OpenIncident) -> bool:
    return "superseded" not in incident.context and not incident.is_suppressed


def _group_episodes(
    incidents: Iterable[OpenIncident],
) -> dict[str, list[tuple[OpenIncident, Episode]]]:
    pairs_by_table = defaultdict(list)
    for incident in incidents:
        for episode in incident.episodes.values():
            pairs_by_table[episode.table_name].append((incident, episode))
    return pairs_by_table
