"""Which events are an incident's evidence, and a vectorized match of many such selectors."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from vedette.section import Array
from vedette.traffic.detectors.state_table import hash_addresses, hash_strings
from vedette.traffic.features.home_network import DIRECTIONS
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.triage.event_history import EventBlock

_FIELD_NAMES = ("source", "destination", "name", "port", "direction", "is_failed", "is_answered")
_MULTIPLIERS = {
    name: pow(0x9E3779B97F4A7C15, index, 1 << 64) for index, name in enumerate(_FIELD_NAMES, 1)
}
_FILTER_SHIFT = 48
_WEB_TYPES = ("beacon", "upload", "long_connection")


@dataclass(slots=True)
class Selector:
    """The events of one log that have these field values. Selectors of one scope are equal."""

    log_type: str
    fields: dict[str, int]
    parent_domain: str | None = None
    """Of a DNS query."""
    min_time: float = field(default=-math.inf, compare=False)
    """This and `max_time` bound an event's end, so that batching has no effect."""
    max_time: float = field(default=math.inf, compare=False)
    min_index: int = field(default=0, compare=False)
    revision: int = field(default=0, compare=False)
    """An incident's events are numbered in the order of its selectors' revisions."""
    excluded: Selector | None = field(default=None, compare=False)
    """The events that earlier revisions have already matched."""

    def filter_rows(self, block: EventBlock, row_indices: Array) -> Array:
        """Apply the conditions other than `fields`."""
        times = block.get_field("end")[row_indices]
        is_match = (times >= self.min_time) & (times <= self.max_time)
        if self.min_index > block.first_index:
            is_match &= row_indices >= self.min_index - block.first_index
        if self.parent_domain:
            queries = block.frame["query"].gather(row_indices).fill_null("")
            is_below = queries.str.ends_with(f".{self.parent_domain}")
            is_match &= is_below.to_numpy() | (queries == self.parent_domain).to_numpy()
        if excluded := self.excluded:
            is_excluded = times >= excluded.min_time
            for name, value in excluded.fields.items():
                is_excluded &= block.get_field(name)[row_indices] == value
            is_match &= ~is_excluded
        return np.asarray(row_indices[is_match])


def create_selectors(incident: Incident, event: Mapping[str, Any]) -> list[Selector]:
    """Return one selector for each log with evidence, the main one first. `event` is a trigger."""
    source = _hash_address("source", incident.source)
    identity = _hash_address("destination", incident.destination)
    is_detected = incident.origin == "detector"
    if is_detected and incident.type == "lateral_movement":
        return [Selector(log_type, source | identity) for log_type in ("conn", "dce_rpc", "smb")]
    if "query" in event:
        if incident.domain:
            return [Selector("dns", source, incident.domain)]
        return [Selector("dns", source | {"is_failed": 1})]
    if incident.domain:
        identity = {"name": int(hash_strings(pl.Series([incident.domain]))[0])}
    fields = source | identity
    if incident.port is not None:
        fields["port"] = incident.port
    if not source:
        fields["direction"] = DIRECTIONS.index(incident.direction)
    if is_detected and incident.type == "scan":
        fields["is_failed"] = 1
    elif incident.type == "flood" and not event.get("resp_pkts"):
        fields["is_answered"] = 0
    selectors = [Selector("conn", fields)]
    if incident.type in _WEB_TYPES and identity:
        selectors.append(Selector("http", source | identity))
    return selectors


def widen_selector(selector: Selector, incident: Incident, event: Mapping[str, Any]) -> Selector:
    """Return a copy without the conditions that `incident` or its trigger `event` exceeds."""
    is_retained = {
        "source": incident.source,
        "destination": incident.destination,
        "name": incident.domain,
        "port": incident.port is not None,
        "is_answered": not event.get("resp_pkts"),
    }
    fields = {name: value for name, value in selector.fields.items() if is_retained.get(name, True)}
    if "name" in selector.fields and not incident.domain:
        fields |= _hash_address("destination", incident.destination)
    if selector.log_type == "conn":
        if "source" in selector.fields and not incident.source:
            fields["direction"] = DIRECTIONS.index(incident.direction)
    elif selector.fields.keys() - fields.keys() and not fields.keys() & {"destination", "name"}:
        return replace(selector)  # It would match unrelated destinations.
    return replace(selector, fields=fields)


class SelectorIndex[Owner]:
    """Matches in time that depends on the number of field combinations, and not of selectors."""

    def __init__(self, entries: Iterable[tuple[Selector, Owner]]) -> None:
        self._entries: dict[tuple[str, ...], dict[int, list[tuple[Selector, Owner]]]] = {}
        for entry in entries:
            fields = entry[0].fields
            key = sum(value * _MULTIPLIERS[name] for name, value in fields.items()) % (1 << 64)
            self._entries.setdefault(tuple(fields), defaultdict(list))[key].append(entry)
        self._filters = {names: _create_filter(keys) for names, keys in self._entries.items()}

    def match_block(self, block: EventBlock) -> Iterator[tuple[Selector, Owner, Array]]:
        """Yield each selector that matches events of `block`, with their row indices."""
        for names, entries in self._entries.items():
            keys = np.zeros(block.frame.height, np.uint64)
            for name in names:
                keys += block.get_field(name).astype(np.uint64) * np.uint64(_MULTIPLIERS[name])
            prefixes = (keys >> np.uint64(_FILTER_SHIFT)).view(np.int64)
            candidates = np.flatnonzero(self._filters[names].take(prefixes))
            if not len(candidates):
                continue
            candidates = candidates[np.argsort(keys[candidates], kind="stable")]
            keys = keys[candidates]
            bounds = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist(), len(keys)]
            for index, key in enumerate(keys[bounds[:-1]].tolist()):
                for selector, owner in entries.get(key, ()):
                    row_indices = candidates[bounds[index] : bounds[index + 1]]
                    if len(row_indices := selector.filter_rows(block, row_indices)):
                        yield selector, owner, row_indices


def _create_filter(keys: Iterable[int]) -> Array:
    """Return a bitmap of key prefixes, which rejects nearly every event in one lookup."""
    bitmap = np.zeros(1 << (64 - _FILTER_SHIFT), np.bool_)
    bitmap[[key >> _FILTER_SHIFT for key in keys]] = True
    return bitmap


def _hash_address(name: str, address: str | None) -> dict[str, int]:
    return {name: int(hash_addresses(pl.Series([address]))[0])} if address else {}
