"""Verdicts, and the state that the active ones give each incident."""

import json
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import get_args

from vedette.errors import ErrorCode, InputError
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.triage.database import Store, begin_transaction, escape_surrogates
from vedette.traffic.triage.hosts import update_hosts
from vedette.traffic.triage.indicators import share_indicator
from vedette.traffic.triage.queries import get_incident, list_verdicts
from vedette.traffic.triage.records import Label, State, StoredIncident, Verdict
from vedette.traffic.triage.rules import ConfirmedAttacks, RuleSet, Scope, create_rule

MAX_NOTE_LENGTH = 10_000

_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}
_MAX_DURATION_SECONDS = 100 * _SECONDS_BY_UNIT["y"]


class ActiveVerdicts:
    """The verdicts in effect: at most one for each incident."""

    def __init__(self, store: Store) -> None:
        rows = store.execute("SELECT * FROM verdicts WHERE status = 'active' ORDER BY id")
        self._by_incident = {row["incident_id"]: Verdict.from_row(row) for row in rows}
        self.by_rule = {item.rule: item for item in self._by_incident.values() if item.rule}
        self._rule_set = RuleSet(self.by_rule)

    def resolve_state(self, incident: Incident, allow_rule: str | None) -> tuple[State, int | None]:
        """Return the incident's state, and the ID of the verdict that determines it."""
        verdict = self._by_incident.get(incident.id)
        # An incident that has spread beyond its benign verdict's scope needs triage again.
        if verdict and (not verdict.rule or verdict.rule.matches_incident(incident)):
            return verdict.label, verdict.id
        if rule := self._rule_set.find_rule(incident):
            return "suppressed", self.by_rule[rule].id
        return ("suppressed" if allow_rule else "untriaged"), None


def read_confirmed_attacks(store: Store) -> ConfirmedAttacks:
    """A verdict whose incident has been deleted for size has no channel."""
    rows = store.execute(
        "SELECT incident_id, source, coalesce(domain, destination) FROM verdicts "
        "LEFT JOIN incidents ON incidents.id = incident_id "
        "WHERE status = 'active' AND label = 'malicious'"
    )
    channels = {incident_id: (source, identity) for incident_id, source, identity in rows}
    return ConfirmedAttacks(frozenset(channels), frozenset(channels.values()))


def parse_duration(text: str, option_name: str) -> float:
    """Return the seconds in a duration such as 90m, 12h, 30d or 2w."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdwy])", text.strip(), re.ASCII)
    seconds = float(match[1]) * _SECONDS_BY_UNIT[match[2]] if match else 0.0
    if not 0 < seconds <= _MAX_DURATION_SECONDS:
        raise InputError(
            f"{option_name} must be a positive number with the unit s, m, h, d, w or y, such as "
            f"30d, and at most 100y, but is {text!r}.",
            ErrorCode.INVALID_OPTION,
        )
    return seconds


def parse_expiry(text: str) -> float:
    """Return the epoch time of a duration from now, or of a future ISO 8601 date or time."""
    now = time.time()
    if text.rstrip().endswith(tuple(_SECONDS_BY_UNIT)):
        return now + parse_duration(text, "--expires")
    with suppress(ValueError):
        date_time = datetime.fromisoformat(text.strip())
        expires_at = date_time.replace(tzinfo=date_time.tzinfo or UTC).timestamp()
        if 0 < expires_at - now <= _MAX_DURATION_SECONDS:
            return expires_at
    raise InputError(
        "--expires must be a duration such as 30d, or an ISO 8601 date or time in the next 100 "
        f"years, but is {text!r}.",
        ErrorCode.INVALID_OPTION,
    )


def add_verdicts(
    store: Store,
    incident_ids: Iterable[int],
    label: Label,
    *,
    scope: Scope = "exact",
    note: str = "",
    expires_at: float | None = None,
    is_shared: bool = False,
) -> list[Verdict]:
    """Give each incident a verdict that supersedes its earlier one, in one transaction."""
    _check_verdict_options(label, scope, note, is_shared)
    now = time.time()
    verdicts: list[Verdict] = []
    superseded: list[Verdict] = []
    with begin_transaction(store):
        for incident_id in dict.fromkeys(incident_ids):
            incident = get_incident(store, incident_id).incident
            rule = json.dumps(create_rule(incident, scope).to_json()) if label == "benign" else None
            superseded += _set_status(
                store, "superseded", "incident_id = ? AND status = 'active'", incident_id
            )
            rows = store.execute(
                "INSERT INTO verdicts VALUES (NULL, ?, ?, 'active', ?, ?, ?, ?, ?) RETURNING *",
                [incident_id, label, scope, rule, escape_surrogates(note), now, expires_at],
            )
            verdicts += map(Verdict.from_row, rows)
            if is_shared:
                share_indicator(store, verdicts[-1].id, incident)
        _update_states(store, superseded + verdicts)
    return verdicts


def undo_verdicts(store: Store, verdict_ids: Iterable[int]) -> list[Verdict]:
    """Undo and return these verdicts, and restore those that they superseded.

    An ID that is unknown or already undone is skipped.
    """
    undone, restored = [], []
    with begin_transaction(store):
        undone += _set_status(
            store,
            "undone",
            "id IN (SELECT value FROM json_each(?)) AND status != 'undone'",
            json.dumps(list(verdict_ids)),
        )
        for verdict in undone:
            history = list_verdicts(store, verdict.incident_id)
            latest = next((item for item in history if item.status != "undone"), None)
            if latest and latest.status == "superseded":
                restored += _set_status(store, "active", "id = ?", latest.id)
        _update_states(store, undone + restored)
        expire_verdicts(store)
    return undone


def expire_verdicts(store: Store) -> None:
    """Return to the queue what expired verdicts hid. It writes only if there are any."""
    condition, now = "status = 'active' AND expires_at <= ?", time.time()
    if store.execute(f"SELECT count(*) FROM verdicts WHERE {condition}", [now]).fetchone()[0]:
        with begin_transaction(store):
            _update_states(store, _set_status(store, "expired", condition, now))


def _check_verdict_options(label: str, scope: str, note: str, is_shared: bool) -> None:
    for name, value, choices_type in (("The verdict", label, Label), ("--scope", scope, Scope)):
        if value not in (choices := get_args(choices_type.__value__)):
            raise InputError(
                f"{name} must be one of {', '.join(choices)}, but is {value!r}.",
                ErrorCode.INVALID_OPTION,
            )
    if label == "malicious" and scope != "exact":
        raise InputError(
            "--scope applies only to a benign verdict. Remove it.", ErrorCode.CONFLICTING_OPTIONS
        )
    if label == "benign" and is_shared:
        raise InputError(
            "--share applies only to a malicious verdict. Remove it.", ErrorCode.CONFLICTING_OPTIONS
        )
    if len(note) > MAX_NOTE_LENGTH:
        raise InputError(
            f"--note has {len(note):,} characters. Shorten it to {MAX_NOTE_LENGTH:,}.",
            ErrorCode.LIMIT_EXCEEDED,
        )


def _set_status(store: Store, status: str, condition: str, parameter: object) -> list[Verdict]:
    statement = f"UPDATE verdicts SET status = ? WHERE {condition} RETURNING *"
    return list(map(Verdict.from_row, store.execute(statement, [status, parameter])))


def _update_states(store: Store, changed_verdicts: Sequence[Verdict]) -> None:
    """Resolve the state of each incident that one of `changed_verdicts` may apply to."""
    if not changed_verdicts:
        return
    conditions: set[tuple[str, tuple[object, ...]]] = set()
    for verdict in changed_verdicts:
        conditions.add(("id = ? OR verdict_id = ?", (verdict.incident_id, verdict.id)))
        if rule := verdict.rule:
            if rule.source:
                column, value = "source", rule.source
            elif identity := rule.destination or rule.domain:
                column, value = "coalesce(domain, destination)", identity
            else:
                column, value = "direction", str(rule.direction)
            conditions.add((f"type = ? AND {column} = ?", (rule.type, value)))
    rows = {
        row["id"]: row
        for condition, parameters in conditions
        for row in store.execute(f"SELECT * FROM incidents WHERE {condition}", parameters)
    }
    active_verdicts = ActiveVerdicts(store)
    hosts = []
    for stored in map(StoredIncident.from_row, rows.values()):
        triage = active_verdicts.resolve_state(stored.incident, stored.allow_rule)
        if triage != (stored.state, stored.verdict_id):
            statement = "UPDATE incidents SET state = ?, verdict_id = ? WHERE id = ?"
            store.execute(statement, [*triage, stored.incident.id])
            hosts.append(stored.incident.local_host)
    update_hosts(store, hosts)
    store.execute(
        "UPDATE settings SET revision = revision + 1, verdict_revision = verdict_revision + 1"
    )
