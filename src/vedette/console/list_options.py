"""The filter, order and page of a list, as a URL's query gives them."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple, cast

from vedette.console.formatting import format_type
from vedette.durations import DAY, HOUR
from vedette.errors import ErrorCode, InputError
from vedette.traffic.incidents.types import INCIDENT_TYPES
from vedette.traffic.triage.queries import IncidentFilter, Order, Page
from vedette.traffic.triage.records import ALERTING_STATES, SensorHealth, State

PAGE_SIZE = 50

CHOICES = {
    "state": {
        "untriaged": "To triage",
        "malicious": "Malicious",
        "alerting": "All but benign",
        "benign": "Benign",
        "all": "Any verdict",
    },
    "severity": {
        "": "Any severity",
        "critical": "Critical",
        "high": "High and up",
        "medium": "Medium and up",
        "findings": "With findings",
    },
    "type": {"": "Any type"} | {name: format_type(name) for name in sorted(INCIDENT_TYPES)},
    "range": {
        "": "Any time",
        "1h": "Last hour of logs",
        "24h": "Last day of logs",
        "7d": "Last week of logs",
        "30d": "Last 30 days of logs",
        "custom": "Custom range",
    },
    "order": {"risk": "Highest risk first", "last_seen": "Latest first"},
}
"""For each query parameter, the label of each value."""

_MAX_INTEGER_DIGITS = 15
_SECONDS_BY_RANGE = {"1h": HOUR, "24h": DAY, "7d": 7 * DAY, "30d": 30 * DAY}
_STATES_BY_CHOICE: dict[str, tuple[State, ...]] = {
    "untriaged": ("untriaged",),
    "malicious": ("malicious",),
    "alerting": ALERTING_STATES,
    "benign": ("benign", "suppressed"),
    "all": (),
}


class NumberedPage[Item](NamedTuple):
    items: list[Item]
    total_count: int
    number: int
    offset: int


@dataclass(frozen=True)
class ListOptions:
    values: dict[str, str]
    """The value of each parameter in `CHOICES`."""
    incident_filter: IncidentFilter
    page_number: int
    is_filtered: bool
    """Whether the filter differs from the page's default."""

    @property
    def order(self) -> Order:
        return cast("Order", self.values["order"])

    def load_page[Item](self, list_items: Callable[[int, int], Page[Item]]) -> NumberedPage[Item]:
        """Call `list_items(limit, offset)`. A page that verdicts have emptied gives the last."""
        number = self.page_number
        page = list_items(PAGE_SIZE, (number - 1) * PAGE_SIZE)
        if number > (page_count := max(math.ceil(page.total_count / PAGE_SIZE), 1)):
            number = page_count
            page = list_items(PAGE_SIZE, (number - 1) * PAGE_SIZE)
        return NumberedPage(*page, number, (number - 1) * PAGE_SIZE)


def parse_list_options(
    query: Mapping[str, str], sensors: list[SensorHealth], default_state: str
) -> ListOptions:
    defaults = dict.fromkeys(CHOICES, "") | {"state": default_state, "order": "risk"}
    values = {name: query.get(name) or default for name, default in defaults.items()}
    for name, value in values.items():
        if value not in CHOICES[name]:
            raise InputError(
                f"{name} must be one of {', '.join(filter(None, CHOICES[name]))}, not {value!r}.",
                ErrorCode.INVALID_OPTION,
            )
    since = until = None
    if values["range"] == "custom":
        since, until = _parse_time(query, "from"), _parse_time(query, "to")
    elif values["range"]:
        # Hunted logs may be years old, so a range ends at the latest event.
        log_time = max(filter(None, (sensor.log_time for sensor in sensors)), default=time.time())
        since = min(log_time, time.time()) - _SECONDS_BY_RANGE[values["range"]]
    include_findings = values["severity"] == "findings"
    incident_filter = IncidentFilter(
        search=query.get("q", ""),
        types=(values["type"],) if values["type"] else (),
        min_severity=None if include_findings else values["severity"] or None,
        since=since,
        until=until,
        states=_STATES_BY_CHOICE[values["state"]],
        verdict_id=_parse_integer(query, "verdict"),
        include_findings=include_findings,
    )
    is_filtered = incident_filter != IncidentFilter(states=_STATES_BY_CHOICE[default_state])
    return ListOptions(values, incident_filter, _parse_integer(query, "page") or 1, is_filtered)


def _parse_time(query: Mapping[str, str], name: str) -> float | None:
    if not (text := query.get(name)):
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError as error:
        raise InputError(
            f"{name} must be a time such as 2027-01-07T08:00, not {text!r}.",
            ErrorCode.INVALID_OPTION,
        ) from error
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _parse_integer(query: Mapping[str, str], name: str) -> int | None:
    if not (text := query.get(name)):
        return None
    if not (text.isdecimal() and len(text) <= _MAX_INTEGER_DIGITS):
        raise InputError(
            f"{name} must be a positive integer, not {text!r}.", ErrorCode.INVALID_OPTION
        )
    return int(text)
