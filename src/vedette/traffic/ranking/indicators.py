"""Shared indicators in a model, and the detector that matches them."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import polars as pl

from vedette.features.schema import Schema
from vedette.kernels.jit import kernel
from vedette.section import Array, Section
from vedette.storage.model_file import ModelFile
from vedette.storage.validation import SectionValidator
from vedette.traffic.channels import EventBatch
from vedette.traffic.detectors.base import EventDetector, Evidence, Finding, weigh_prevalence
from vedette.traffic.detectors.state_table import (
    StateTable,
    TriggerBuffer,
    count_event,
    create_episode_table,
    get_entry,
    hash_addresses,
    hash_strings,
    report_growth,
)
from vedette.traffic.features.hash_table import combine_hashes
from vedette.traffic.features.home_network import DIRECTIONS, INBOUND, OUTBOUND
from vedette.traffic.names import get_registered_domain, map_distinct
from vedette.traffic.triage.indicators import MAX_INDICATOR_COUNT, Indicator

INDICATORS_SECTION = "indicators"

type SharedIndicators = dict[str, list[Indicator]]
"""By the name of the site that shared them."""

_WEIGHT = 2.5
"""Less than the full discount for a destination that many local hosts use."""
_MATCH_ROW = np.dtype(
    [
        *((name, "f8") for name in ("start", "end")),
        *((name, "u8") for name in ("host", "indicator")),
        *((name, "i4") for name in ("direction", "host_count", "network_size")),
    ]
)


def store_indicators(model_file: ModelFile, indicators: SharedIndicators) -> ModelFile:
    if not indicators:
        return model_file
    sites = {name: list(map(asdict, items)) for name, items in indicators.items()}
    return model_file.with_sections(**{INDICATORS_SECTION: Section({"sites": sites})})


def load_indicators(model_file: ModelFile | None) -> SharedIndicators:
    section = model_file.extra_sections.get(INDICATORS_SECTION) if model_file else None
    return parse_indicators(section.metadata["sites"]) if section else {}


def parse_indicators(sites: dict[str, Any]) -> SharedIndicators:
    return {
        name: [Indicator(item["kind"], item["value"]) for item in items]
        for name, items in sites.items()
    }


def validate_indicators_section(validator: SectionValidator, schema: Schema) -> None:
    sites = validator.require_metadata("sites", dict)
    try:
        is_valid = all(len(own) <= MAX_INDICATOR_COUNT for own in parse_indicators(sites).values())
    except KeyError, TypeError, ValueError:
        is_valid = False
    validator.require_condition(is_valid, "sites")


class IndicatorDetector(EventDetector):
    name = "indicator"
    extra_inputs = ("open_conn",)

    def __init__(self, indicators: SharedIndicators) -> None:
        self.contacts = create_episode_table(1 << 12, indicator="u8")
        self.set_indicators(indicators)

    def set_indicators(self, indicators: SharedIndicators) -> None:
        self._by_key: dict[int, tuple[str, Indicator]] = {}
        self._keys: dict[str, list[int]] = {}
        for site_name, site_indicators in indicators.items():
            for indicator in site_indicators:
                hash_values = hash_addresses if indicator.kind == "address" else hash_strings
                key = int(hash_values(pl.Series([indicator.value]))[0])
                self._by_key.setdefault(key, (site_name, indicator))
                self._keys.setdefault(indicator.kind, []).append(key)

    def detect(self, batch: EventBatch) -> Iterator[Finding]:
        if not self._by_key:
            return
        yield from self._report_matches(batch.flows, self._match_flows(batch.rows))
        if "dns_zone" in self._keys and (queries := batch.events.get("dns")) is not None:
            yield from self._report_matches(queries, self._match_queries(queries))

    def _match_flows(self, flows: Array) -> Array:
        # An unanswered inbound attempt reached nothing.
        is_inbound = (flows["direction"] == INBOUND) & flows["is_answered"]
        addresses = np.where(is_inbound, flows["source"], flows["destination"])
        names = self._select_keys(flows["name"], "name")
        rows = np.zeros(len(flows), _MATCH_ROW)
        rows["indicator"] = np.where(names, names, self._select_keys(addresses, "address"))
        rows["indicator"] *= is_inbound | (flows["direction"] == OUTBOUND)
        rows["host"] = np.where(is_inbound, flows["destination"], flows["source"])
        for field in ("start", "end", "direction", "host_count", "network_size"):
            rows[field] = flows[field]
        return rows

    def _match_queries(self, queries: pl.DataFrame) -> Array:
        domains = map_distinct(queries["query"], get_registered_domain, pl.String)
        rows = np.zeros(len(queries), _MATCH_ROW)
        rows["indicator"] = self._select_keys(hash_strings(domains), "dns_zone")
        rows["start"] = rows["end"] = queries["ts"].to_numpy()
        rows["host"], rows["direction"] = hash_addresses(queries["src_ip"]), OUTBOUND
        return rows

    def _select_keys(self, keys: Array, kind: str) -> Array:
        """Return `keys`, with 0 for each that is no indicator of this kind."""
        return np.asarray(keys * np.isin(keys, np.array(self._keys.get(kind, ()), np.uint64)))

    def _report_matches(self, events: pl.DataFrame, rows: Array) -> Iterator[Finding]:
        if not len(indices := np.flatnonzero(rows["indicator"])):
            return
        triggers = self.run_kernel(_track_contacts, rows[indices], events[indices], self.contacts)
        for trigger in triggers:
            row = trigger.row
            site_name, indicator = self._by_key[trigger.entry.indicator]
            reason = f"site {site_name} has confirmed {indicator.value} as malicious"
            evidence = [Evidence("shared_indicator", _WEIGHT, reason)]
            if row.host_count:
                evidence.append(weigh_prevalence(row.host_count, row.network_size))
            yield Finding(
                type=self.name,
                incident_key=(row.host, row.indicator),
                trigger=trigger,
                evidence=evidence,
                direction=DIRECTIONS[row.direction],
                domain=None if indicator.kind == "address" else indicator.value,
            )


@kernel
def _track_contacts(rows: Array, contacts: StateTable, triggers: TriggerBuffer) -> None:
    for index, row in enumerate(rows):
        contact = get_entry(contacts, combine_hashes(row.host, row.indicator))
        contact.indicator = row.indicator
        count_event(contact, row.start, row.end)
        report_growth(triggers, index, contact, 0.0, 0.0)
