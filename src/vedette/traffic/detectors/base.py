"""`EventDetector`: measures one behavior in absolute terms, with bounded state.

A kernel updates a `StateTable` for each event, and emits a trigger when an entry's evidence has
grown. The detector weighs each trigger in Python, and yields a `Finding` for the `Ranker` to score.
"""

import math
from abc import ABC, abstractmethod
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple

import polars as pl

from vedette.durations import HOUR
from vedette.section import Array
from vedette.traffic.channels import EventBatch
from vedette.traffic.detectors.state_table import Record, StateTable, create_trigger_buffer
from vedette.traffic.features.home_network import DIRECTIONS
from vedette.traffic.incidents.types import Origin
from vedette.traffic.logs.event_time import compute_event_times

KEEPALIVE_PORTS = (1194, 3479, 3544, 5060, 19302, 41641, 51820)
"""UDP of VPNs, Teredo, SIP and STUN, which keeps NAT mappings open."""
SATURATED_HOST_COUNT = 64
"""From here, a destination has the full prevalence discount on a network of any size."""

_MAX_SIBLING_DISCOUNT = 4.5
_MAX_PREVALENCE_DISCOUNT = 3.0
_RARE_HOST_FRACTION = 0.02
_MAX_RARE_HOST_COUNT = SATURATED_HOST_COUNT / 2**_MAX_PREVALENCE_DISCOUNT
_MIN_PEER_PORT_COUNT = 20
_MAX_PING_BYTES = 104
"""The largest IP packet of any operating system's default echo request."""
_MIN_ETHERNET_PAYLOAD_BYTES = 46


class Evidence(NamedTuple):
    """One feature of a finding."""

    name: str
    """Rankers store their parameters under it, so it never changes. See `ranker.json`."""
    weight: float
    """The feature's value, in log odds at a scale of 1. Negative evidence lowers the score."""
    reason: str = ""
    """The measurement, for the analyst. A prior has none."""


class Trigger(NamedTuple):
    table_name: str
    entry: Record
    """As it was after the event."""
    row: Record
    """The event as the kernel read it."""
    event: dict[str, Any]
    """The flow or log record."""
    row_index: int
    time: float
    """Of `event`, from `compute_event_times`."""


@dataclass(slots=True, kw_only=True)
class Finding:
    """A detector's assessment of one table entry, as of one event. It alerts at log odds 0."""

    type: str
    incident_key: tuple[int, ...]
    """Findings of one type with equal keys belong to one incident."""
    trigger: Trigger
    evidence: list[Evidence]
    direction: str
    domain: str | None = None
    has_many_sources: bool = False
    has_many_destinations: bool = False
    has_many_ports: bool = False
    is_revision: bool = False
    """If True, it replaces a stronger finding that has not alerted. Else the strongest counts."""
    origin: Origin = "detector"
    log_odds: float = -math.inf
    """The engine sets this from its `Ranker`."""
    undiscounted: Finding | None = None
    """If endorsements or benign votes have lowered a channel's finding, the one without them."""

    @property
    def time(self) -> float:
        return self.trigger.time


class EventDetector(ABC):
    """To add a detector, subclass this and append it to `registry.DETECTOR_TYPES`.

    Each `StateTable` attribute is saved in a watch's state under `name` and its attribute name.
    """

    name: ClassVar[str]
    """Also the type of its findings."""
    extra_inputs: ClassVar[tuple[str, ...]] = ()
    """Further batches to get as flows: "open_conn", the running totals of connections that are
    still open, and "http", one flow for each request."""

    @abstractmethod
    def detect(self, batch: EventBatch) -> Iterator[Finding]:
        """Update the state with `batch`, and yield the resulting findings."""

    def run_kernel(
        self,
        track_rows: Callable[..., None],
        rows: Array,
        events: pl.DataFrame,
        table: StateTable,
        *arguments: Any,
        max_triggers_per_row: int = 1,
        event_indices: Array | None = None,
    ) -> list[Trigger]:
        """Call `track_rows(rows, table, triggers, *arguments)`.

        `events` has the rows' records: at `event_indices` if that is given, else in order.
        """
        buffer = create_trigger_buffer(table, max_triggers_per_row * len(rows))
        track_rows(rows, table, buffer, *arguments)
        if not (length := buffer.length[0]):
            return []
        table_name = next(name for name, own in list_tables(self.name, self) if own is table)
        row_indices = buffer.row_indices[:length]
        triggering_events = events[
            row_indices if event_indices is None else event_indices[row_indices]
        ]
        columns = (
            _convert_records(buffer.entries[:length]),
            _convert_records(rows.take(row_indices)),
            triggering_events.to_dicts(),
            row_indices.tolist(),
            compute_event_times(triggering_events).tolist(),
        )
        return [Trigger(table_name, *fields) for fields in zip(*columns, strict=True)]

    def create_flow_finding(
        self, batch: EventBatch, trigger: Trigger, evidence: Iterable[Evidence], **overrides: Any
    ) -> Finding:
        """Create a finding whose incident is, unless overridden, the flow's channel."""
        flow = trigger.row
        fields: dict[str, Any] = {
            "incident_key": (flow.source, flow.identity),
            "domain": batch.names.get(flow.name),
            "direction": DIRECTIONS[flow.direction],
        }
        fields |= overrides
        return Finding(type=self.name, trigger=trigger, evidence=list(evidence), **fields)


def list_tables(prefix: str, owner: object) -> list[tuple[str, StateTable]]:
    """Return the `StateTable` attributes of `owner`, with the names under which they are saved."""
    attributes = vars(owner).items()
    return [(f"{prefix} {name}", value) for name, value in attributes if type(value) is StateTable]


def sum_weights(evidence: Iterable[Evidence]) -> float:
    return sum(item.weight for item in evidence)


def weigh_magnitude(value: float, reference: float, slope: float, limit: float) -> float:
    """Return `slope` for each doubling of `value` over `reference`, clipped to `limit`."""
    return max(min(slope * math.log2(max(value, 1e-9) / reference), limit), -limit)


def weigh_destination(flow: Record) -> Iterator[Evidence]:
    """Yield the context of an outbound flow's destination.

    Every discount is bounded, since attackers rent popular domains and infect several hosts.
    """
    if is_peer_to_peer(flow):
        yield Evidence(
            "peer_to_peer",
            -2.5,
            f"the host has peers on {flow.peer_port_count} ports, like file sharing",
        )
        return
    if flow.is_nameless:
        yield Evidence(
            "no_server_name", 1.5, "the client asks for a bare address, not for a server name"
        )
    elif flow.is_unresolved:
        yield Evidence(
            "no_lookup", 1.5, "no DNS lookup preceded the connections, unlike the host's others"
        )
    if not (flow.is_common_port or flow.is_proxied):
        yield Evidence("uncommon_port", 1.0, f"port {flow.port} is not a common service")
    if flow.sibling_count > 1:
        # A vendor runs many services. An attacker's other names are aliases of one server.
        max_discount = min(1.0 + 2 * flow.service_count, _MAX_SIBLING_DISCOUNT)
        discount = weigh_magnitude(flow.sibling_count, 1, 1.5, max_discount)
        siblings = "names under its domain" if flow.name else "addresses in its network block"
        # A name without a lookup may be forged, and strangers share an address block.
        yield Evidence(
            "sibling_count",
            -discount / (3 if flow.is_unresolved or flow.is_nameless else 1),
            f"local hosts use {flow.sibling_count} {siblings}",
        )
    prevalence = weigh_prevalence(flow.host_count, flow.network_size)
    if flow.is_new_destination and flow.host_count > 1:  # It may be an outbreak.
        prevalence = Evidence(
            "new_host_count", prevalence.weight / 2, f"{prevalence.reason}, which is new here"
        )
    yield prevalence


def is_peer_to_peer(flow: Record) -> bool:
    is_bare = not (flow.is_common_port or flow.is_proxied or flow.name)
    return is_bare and bool(flow.peer_port_count >= _MIN_PEER_PORT_COUNT)


def weigh_ping(flow: Record) -> Evidence:
    """An echo reply copies its request, unless the two carry a tunnel."""
    # Some exporters count Ethernet's padding.
    request_size = max(flow.sent_bytes / max(flow.sent_packets, 1), _MIN_ETHERNET_PAYLOAD_BYTES)
    reply_size = flow.received_bytes / max(flow.received_packets, 1)
    if reply_size and abs(max(reply_size, _MIN_ETHERNET_PAYLOAD_BYTES) - request_size) > 4:
        return Evidence("altered_echo", 1.5, "echo replies differ in size from their requests")
    if request_size > _MAX_PING_BYTES:
        return Evidence("large_echo", -1.0, f"echo requests of {request_size:,.0f} bytes")
    return Evidence("ordinary_echo", -5.0, "ordinary pings, as monitoring sends them")


def weigh_prevalence(host_count: int, network_size: int = 0) -> Evidence:
    """A few hosts of a large network are as rare as one host of a small network."""
    if host_count <= 1:
        return Evidence("host_count", 0.0, "no other local host uses the destination")
    rare_count = min(max(_RARE_HOST_FRACTION * network_size, 1), _MAX_RARE_HOST_COUNT)
    discount = max(weigh_magnitude(host_count, rare_count, 1.0, _MAX_PREVALENCE_DISCOUNT), 0.0)
    return Evidence("host_count", -discount, f"{host_count} local hosts use the destination")


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 2 * HOUR else f"{seconds / HOUR:.1f} h"


def _convert_records(records: Array) -> Iterator[Record]:
    """Return named tuples, whose attributes are far faster to read than NumPy's."""
    return map(_get_record_type(records.dtype.names)._make, records.tolist())


@cache
def _get_record_type(field_names: tuple[str, ...]) -> Any:
    return namedtuple("Record", field_names)
