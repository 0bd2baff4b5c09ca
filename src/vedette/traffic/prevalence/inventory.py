"""Lists the external registered domains that a site's hosts connect to, in bounded memory."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import polars as pl

from vedette.errors import InputError
from vedette.progress import logger
from vedette.traffic.channels import EventBatch
from vedette.traffic.detectors.base import Trigger
from vedette.traffic.detectors.transfer import is_data_transfer
from vedette.traffic.engine import DetectionEngine
from vedette.traffic.features.addresses import encode_addresses
from vedette.traffic.features.home_network import OUTBOUND
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.incidents.open_incident import Alert
from vedette.traffic.logs.discovery import LogKind, find_sensor_logs
from vedette.traffic.logs.fields import normalize_addresses
from vedette.traffic.logs.protocols import DNS, HTTP, SSL
from vedette.traffic.logs.sensor import SensorBatch, read_batches
from vedette.traffic.logs.sensor_decoder import FLOW_LOG_NAMES
from vedette.traffic.names import get_registered_domain, has_public_suffix, map_distinct

MAX_DOMAIN_COUNT = 100_000
"""Beyond this, the domains or server names with the fewest flows are dropped."""
MAX_FINDING_COUNT = 20_000
"""Beyond this, the findings with the lowest scores are dropped."""

_FLAGS = ("has_finding", "has_incident", "is_internal")
_SCHEMA = pl.Schema(
    {"domain": pl.String, "first_seen": pl.Float64, "last_seen": pl.Float64, "flow_count": pl.Int64}
    | dict.fromkeys(_FLAGS, pl.Boolean)
)
_AGGREGATES = (pl.min("first_seen"), pl.max("last_seen"), pl.sum("flow_count"))
_SIZE_FIELDS = ("sent_bytes", "received_bytes")
_SIZE_AGGREGATES = (pl.sum(*_SIZE_FIELDS), pl.max(*(f"max_{name}" for name in _SIZE_FIELDS)))
_UNROUTED_ADDRESSES = r"^(0\.0\.0\.0|127\..*|::1?)$"
"""What a DNS blocklist answers for an external name."""


class DomainInventory(NamedTuple):
    domains: pl.DataFrame
    """`domain`, `first_seen`, `last_seen`, `flow_count`, `has_finding` and `has_incident`, with
    the most flows first."""
    end_time: float
    incidents: Sequence[Incident] | None = None
    """With the findings below the alert threshold. None if the logs were not worth reading."""
    polled_names: frozenset[str] = frozenset()
    """The server names of `incidents` to which no host made a data transfer.

    A C2 can match a poller of the same server in every feature. But its tasks are transfers, and a
    cloud or chat service that can relay them also carries the transfers of its ordinary users.
    """


def read_domain_inventory(
    paths: Sequence[str],
    home_net: Sequence[str],
    requires_names: bool = True,
    start_time: float | None = None,
) -> DomainInventory:
    """Run the built-in detectors on the logs in `paths`."""
    try:
        files = find_sensor_logs(paths, (DNS, HTTP, SSL)) if paths else []
        if any(not requires_names or _may_contain_names(file.kind) for file in files):
            return collect_domain_inventory(read_batches(paths, start_time), home_net)
    except InputError as error:  # Part of the logs could lack the finding on a domain.
        logger.warning(f"This site's domains and findings are not used. {error}")
        return DomainInventory(_SCHEMA.to_frame(), 0.0, ())
    return DomainInventory(_SCHEMA.to_frame(), 0.0)


def collect_domain_inventory(
    batches: Iterable[SensorBatch], home_net: Sequence[str] = ()
) -> DomainInventory:
    collector = _InventoryCollector(home_net)
    for batch in batches:
        collector.process_batch(batch)
    return collector.create_inventory()


class _InventoryCollector:
    """An `EngineObserver`. Its engine has no ranking, so no earlier discount can hide a finding."""

    def __init__(self, home_net: Sequence[str]) -> None:
        self._engine = DetectionEngine(home_net=home_net, on_close=self._add_incident)
        self._engine.observer = self
        self._domains = _SCHEMA.to_frame()
        self._name_sizes = pl.DataFrame()
        self._pending_frames: list[pl.DataFrame] = []
        self._closed_incidents: list[Incident] = []
        self._retained_incidents: list[Incident] = []

    def process_batch(self, batch: SensorBatch) -> None:
        self._engine.process_batch(*batch)
        # A merge regroups every retained row, so it waits for a comparable number of new ones.
        has_many_rows = sum(map(len, self._pending_frames)) >= MAX_DOMAIN_COUNT
        if has_many_rows or len(self._closed_incidents) >= MAX_FINDING_COUNT:
            self._merge_pending_rows()

    def create_inventory(self) -> DomainInventory:
        """Finish the collection."""
        engine = self._engine
        del self._engine  # A reference cycle would retain its tables until a garbage collection.
        self._closed_incidents += engine.tracker.list_open_incidents()
        self._merge_pending_rows()
        domains = self._domains.filter(pl.col("flow_count") > 0, ~pl.col("is_internal"))
        domains = domains.drop("is_internal").sort("flow_count", "domain", descending=True)
        incidents = self._retained_incidents
        polled_names = _select_polled_names(self._name_sizes) & {item.domain for item in incidents}
        return DomainInventory(domains, engine.log_time or 0.0, incidents, polled_names)

    def add_alert(self, alert: Alert, trigger: Trigger | None) -> None:
        """Do nothing: `on_close` also reports the findings that never alert."""

    def add_batch(self, batch: EventBatch) -> None:
        # A lookup without a connection is no use: anyone can make a mail server resolve a name.
        rows = batch.rows
        is_used = (rows["name"] != 0) & (rows["direction"] == OUTBOUND) & ~rows["is_failed"]
        columns = {"key": "name", "first_seen": "start", "last_seen": "end"}
        columns |= {prefix + name: name for prefix in ("", "max_") for name in _SIZE_FIELDS}
        flows = pl.DataFrame({name: rows[field][is_used] for name, field in columns.items()})
        groups = flows.with_columns(flow_count=1).group_by("key")
        usage = groups.agg(*_AGGREGATES, *_SIZE_AGGREGATES)
        names = pl.Series(map(batch.names.get, usage["key"].to_list()), dtype=pl.String)
        self._pending_frames.append(usage.drop("key").with_columns(name=names))
        if DNS.name in batch.events:
            names = _list_internal_names(batch)
            self._pending_frames.append(names.to_frame("name").with_columns(is_internal=True))

    def _add_incident(self, incident: Incident) -> None:
        self._closed_incidents.append(incident)

    def _merge_name_sizes(self, usage: pl.DataFrame) -> None:
        groups = pl.concat([self._name_sizes, usage], how="diagonal_relaxed").group_by("name")
        self._name_sizes = groups.agg(pl.sum("flow_count"), *_SIZE_AGGREGATES)
        if len(self._name_sizes) > MAX_DOMAIN_COUNT:
            self._name_sizes = self._name_sizes.top_k(MAX_DOMAIN_COUNT, by=["flow_count", "name"])

    def _merge_pending_rows(self) -> None:
        incidents = pl.DataFrame(
            [(incident.domain, True, incident.is_alert) for incident in self._closed_incidents],
            {"name": pl.String, "has_finding": pl.Boolean, "has_incident": pl.Boolean},
            orient="row",
        )
        pending = pl.concat([incidents, *self._pending_frames], how="diagonal")
        if self._pending_frames:
            self._merge_name_sizes(pending.drop_nulls("flow_count"))
        self._retained_incidents += self._closed_incidents
        if len(self._retained_incidents) > MAX_FINDING_COUNT:
            self._retained_incidents.sort(key=attrgetter("score"), reverse=True)
            del self._retained_incidents[MAX_FINDING_COUNT:]
        self._pending_frames, self._closed_incidents = [], []
        domains = map_distinct(pending["name"], _get_external_domain, pl.String)
        pending = pending.with_columns(domain=domains).drop("name").drop_nulls("domain")
        merged = pl.concat([self._domains, pending], how="diagonal_relaxed")
        self._domains = merged.group_by("domain").agg(*_AGGREGATES, pl.col(_FLAGS).any())
        if len(self._domains) > MAX_DOMAIN_COUNT:
            # A dropped domain may return, and must not return without its flags.
            priority = pl.any_horizontal(_FLAGS), "flow_count", "domain"
            self._domains = self._domains.top_k(MAX_DOMAIN_COUNT, by=priority)


def _select_polled_names(sizes: pl.DataFrame) -> frozenset[str]:
    if sizes.is_empty():
        return frozenset()
    is_uniform = (
        ~is_data_transfer(pl.col(f"max_{name}"), pl.col(name), pl.col("flow_count"))
        for name in _SIZE_FIELDS
    )
    return frozenset(sizes.filter(*is_uniform)["name"].drop_nulls())


def _may_contain_names(kind: LogKind) -> bool:
    """Return False for a log of flows alone, which is not worth a second pass."""
    has_mixed_records = kind.syntax in ("eve", "zeek-json") or kind.log_format == "capture"
    return has_mixed_records or kind.log_name not in FLOW_LOG_NAMES


def _get_external_domain(name: str) -> str | None:
    return get_registered_domain(name) if has_public_suffix(name) else None


def _list_internal_names(batch: EventBatch) -> pl.Series:
    """Return the names that resolved into the home network, which a proxy makes look external."""
    answers = batch.events[DNS.name].select("query", "answers").explode("answers").unique()
    addresses = pl.col("answers").str
    answers = answers.filter(
        addresses.contains(r"^[\da-fA-F.:]+$"), ~addresses.contains(_UNROUTED_ADDRESSES)
    )
    answers = answers.with_columns(answers=normalize_addresses(answers["answers"])).drop_nulls()
    is_internal = batch.home_network.contains_addresses(encode_addresses(answers["answers"]))
    return answers["query"].gather(np.flatnonzero(is_internal))
