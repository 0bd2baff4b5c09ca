"""Gives each flow a destination identity and its context on this network.

A channel is a source and an identity: the TLS or HTTP name, else the DNS name that resolved to the
address, else the address. So one channel spans a proxy, or all of a CDN's addresses.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np
import polars as pl

from vedette.kernels.jit import inline_subroutine, kernel
from vedette.section import Array, Arrays
from vedette.traffic.detectors.state_table import (
    Record,
    StateTable,
    combine_three,
    create_state_table,
    get_entry,
    get_upcoming_rows,
    hash_addresses,
    hash_strings,
    mark_seen,
    peek_entry,
    prefetch_entries,
)
from vedette.traffic.dns_queries import DnsQueries, encode_queries
from vedette.traffic.encoded_names import EncodedNames, encode_names
from vedette.traffic.features.addresses import CidrSet
from vedette.traffic.features.hash_table import combine_hashes, hash_rows
from vedette.traffic.features.home_network import INTERNAL, OUTBOUND, FlowEndpoints, HomeNetwork
from vedette.traffic.flow_rows import create_flow_rows
from vedette.traffic.logs.fields import normalize_addresses
from vedette.traffic.logs.log_type import EVENT_KEY_COLUMNS
from vedette.traffic.logs.schema import FLOW_SCHEMA, TCP, UDP
from vedette.traffic.string_dictionary import encode_dictionary

MEMBERSHIP_CAPACITY = 1 << 19

_NAME_ROW = np.dtype(
    [
        ("time", "f8"),
        *((name, "u8") for name in ("address", "connection", "name", "domain")),
        ("source", "u1"),
    ],
    align=True,
)
_FROM_DNS, _FROM_HANDSHAKE, _FROM_PROXY_REQUEST, _NAMELESS = range(4)
_FROM_SSH, _FROM_FAILED_LOGIN, _FROM_ACCEPTED_LOGIN = range(4, 7)

_MIN_DOWNLOAD_BYTES = 20_000
"""Well above a TLS handshake."""
_BLOCK, _DOMAIN, _HOST, _PEER_PORT, _NETWORK = range(5)
_PROXY_PORTS = (1080, 3128, 8080, 8118)
_ADDRESS_TEXT = r"^[\da-fA-F.:]+$"
_CONTEXT_WINDOW_SECONDS = 30 * 86400.0
_MAX_FILTERED_COUNT = 32
"""With more members, the Bloom filter would miss most new ones."""
_MIN_RESOLVED_COUNT = 5
_ESTABLISHED_SECONDS = 2 * 3600.0
_MAX_NAME_COUNT = 200_000
_MAX_NAME_DELAY_SECONDS = 5.0
"""How long after a flow's logged end a handshake with the same 4-tuple still belongs to it."""


@dataclass(frozen=True)
class EventBatch:
    """The input of the detectors. Resolving later batches does not modify it."""

    flows: pl.DataFrame
    endpoints: FlowEndpoints
    rows: Array
    """`flows` as `FLOW_ROW`s."""
    events: Mapping[str, pl.DataFrame]
    """By log type. A type without events in this batch is absent."""
    home_network: CidrSet
    names: Mapping[int, str]
    """The text of each `name` key in `rows`."""
    queries: DnsQueries | None = None
    """The DNS events."""


class ChannelResolver:
    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self.named_connections = create_state_table(
            1 << 17,
            name="u8",
            domain="u8",
            is_proxied="?",
            is_ssh="?",
            is_nameless="?",
            login_result="i1",
        )
        self.named_addresses = create_state_table(1 << 18, name="u8", domain="u8", is_resolved="?")
        self.memberships = create_state_table(MEMBERSHIP_CAPACITY)
        counter_fields = ("member_count", "resolved_count", "service_count", "peer_port_count")
        self.counters = create_state_table(
            1 << 18,
            **dict.fromkeys(counter_fields, "i4"),
            first_seen="f8",
            source_bits="u8",  # A one-hash Bloom filter of an identity's members.
            is_member="?",
            is_new="?",
            is_service="?",
        )

    def resolve_batch(
        self,
        flows: pl.DataFrame,
        events: Mapping[str, pl.DataFrame],
        home_network: HomeNetwork,
        is_counted: bool = True,
    ) -> EventBatch:
        """`is_counted` is False for the running totals of flows that are logged later."""
        endpoints = home_network.locate_endpoints(flows, is_counted)
        rows = create_flow_rows(flows, endpoints)
        tables = self.named_connections, self.named_addresses, self.memberships, self.counters
        queries = encode_queries(events["dns"]) if "dns" in events else None
        names = _align_late_names(self._create_name_rows(events, queries), rows)
        _resolve_flows(rows, names, *tables)
        home_cidrs = home_network.get_cidr_set()
        return EventBatch(
            flows, endpoints, rows, events, home_cidrs, self._copy_names(rows), queries
        )

    def resolve_requests(
        self, events: Mapping[str, pl.DataFrame], home_network: HomeNetwork, has_flow_log: bool
    ) -> EventBatch | None:
        """Treat each HTTP request as a flow, since a persistent connection hides their timing.

        Without a flow log, so is each TLS handshake. Returns None if `events` has neither.
        """
        if (requests := _select_requests(events, has_flow_log)) is None:
            return None
        placeholders = {"duration": 0, "ip_proto": TCP, "conn_state": "SF"}
        placeholders |= dict.fromkeys(
            ("orig_pkts", "resp_pkts", "orig_ip_bytes", "resp_ip_bytes"), 0
        )
        flows = requests.select(
            pl.col(name)
            if name in EVENT_KEY_COLUMNS
            else pl.lit(placeholders.get(name), dtype).alias(name)
            for name, dtype in FLOW_SCHEMA.items()
        )
        endpoints = home_network.locate_endpoints(flows, is_counted=False)
        rows = create_flow_rows(flows, endpoints)
        rows["is_request"], rows["is_answered"], rows["is_failed"] = True, True, False
        rows["lacks_flow_log"] = not has_flow_log
        tables = self.named_connections, self.named_addresses, self.memberships, self.counters
        _resolve_flows(rows, np.zeros(0, _NAME_ROW), *tables)
        home_cidrs = home_network.get_cidr_set()
        return EventBatch(flows, endpoints, rows, {}, home_cidrs, self._copy_names(rows))

    def export_names(self) -> Arrays:
        return {"text": np.frombuffer(json.dumps(list(self._names.values())).encode(), np.uint8)}

    def restore_names(self, arrays: Arrays) -> None:
        names = pl.Series(json.loads(arrays["text"].tobytes()), dtype=pl.String)
        self._remember_names(hash_strings(names), names)

    def _create_name_rows(
        self, events: Mapping[str, pl.DataFrame], queries: DnsQueries | None
    ) -> Array:
        """Return a row for each event that names an address or a connection, in time order."""
        parts = [np.zeros(0, _NAME_ROW)]
        for log_type, frame in events.items():
            if log_type == "dns" and queries:
                parts.append(self._assign_names(*_select_answers(queries)))
            elif log_type in ("ssl", "http"):
                parts.append(self._assign_names(*_select_handshakes(log_type, frame)))
            elif log_type == "ssh":
                parts.append(_select_logins(frame))
        return _sort_by_time(np.concatenate(parts))

    def _assign_names(self, rows: Array, names: EncodedNames) -> Array:
        """Set the keys of each row's name and domain, and return `rows`."""
        rows["name"], rows["domain"] = names.name_keys[names.codes], names.domain_keys[names.codes]
        used_codes = np.flatnonzero(np.bincount(names.codes[rows["name"] != 0]))
        self._remember_names(names.name_keys[used_codes], names.values["name"][used_codes])
        return rows

    def _copy_names(self, rows: Array) -> dict[int, str]:
        keys = pl.Series(rows["name"]).unique().to_list() if self._names else []
        return {key: self._names[key] for key in keys if key in self._names}

    def _remember_names(self, keys: Array, names: pl.Series) -> None:
        """Keep the text of the most recently seen names, which findings need."""
        for key, name in zip(keys.tolist(), names.to_list(), strict=True):
            self._names.pop(key, None)
            self._names[key] = name
        if len(self._names) > _MAX_NAME_COUNT:
            self._names = dict(islice(self._names.items(), _MAX_NAME_COUNT // 4, None))


def _select_requests(events: Mapping[str, pl.DataFrame], has_flow_log: bool) -> pl.DataFrame | None:
    requests, handshakes = events.get("http"), events.get("ssl")
    if has_flow_log or handshakes is None:
        return requests
    handshakes = handshakes.select(EVENT_KEY_COLUMNS)
    if requests is None:
        return handshakes
    # Through a proxy, one connection has both a CONNECT request and a handshake.
    endpoint_columns = ("src_ip", "src_port", "dest_ip", "dest_port")
    tunnels = requests.filter(method="CONNECT")
    handshakes = handshakes.join(tunnels, endpoint_columns, "anti", maintain_order="left")
    return handshakes.vstack(requests.select(EVENT_KEY_COLUMNS)).sort("ts", maintain_order=True)


def _align_late_names(names: Array, flows: Array) -> Array:
    """Move each handshake that shortly follows the end of its flow to that end.

    The logged end is too early if the duration is unknown or rounded, or if two clocks differ.
    """
    indices = np.flatnonzero(names["source"] != _FROM_DNS)
    if not (len(indices) and len(flows)):
        return names
    keys = names["connection"][indices]
    order = np.argsort(flows["connection"], kind="stable")
    last_flows = order[np.searchsorted(flows["connection"][order], keys, side="right") - 1]
    end_times = flows["end"][last_flows]
    delays = names["time"][indices] - end_times
    is_late = (delays > 0) & (delays <= _MAX_NAME_DELAY_SECONDS)
    is_late &= flows["connection"][last_flows] == keys
    if not is_late.any():
        return names
    names["time"][indices[is_late]] = end_times[is_late]
    return _sort_by_time(names)


def _sort_by_time(rows: Array) -> Array:
    return rows.take(np.argsort(rows["time"], kind="stable"))


def _select_answers(queries: DnsQueries) -> tuple[Array, EncodedNames]:
    """Return a row and a name for each address that answers a query for a domain name."""
    answers = queries.events.select("answers").with_row_index().explode("answers")
    codes, values = encode_dictionary(answers["answers"])
    text = pl.first()
    candidates = values.to_frame().select(pl.when(text.str.contains(_ADDRESS_TEXT)).then(text))
    addresses = normalize_addresses(candidates.to_series())
    keys = np.zeros(len(addresses), np.uint64)
    keys[addresses.is_not_null().to_numpy()] = hash_addresses(addresses.drop_nulls())
    keys, indices = keys[codes], answers["index"].to_numpy()
    is_selected = (keys != 0) & (queries.rows["query"][indices] != 0)
    keys, indices = keys[is_selected], indices[is_selected]
    rows = np.zeros(len(indices), _NAME_ROW)
    rows["time"], rows["address"], rows["source"] = queries.rows["time"][indices], keys, _FROM_DNS
    rows["connection"] = hash_rows(np.column_stack([queries.rows["source"][indices], keys]))
    return rows, queries.names._replace(codes=queries.names.codes[indices])


def _select_handshakes(log_type: str, events: pl.DataFrame) -> tuple[Array, EncodedNames]:
    """Return a row and a name for each TLS or HTTP event that has a domain name or an address."""
    names = encode_names(events["server_name" if log_type == "ssl" else "host"])
    is_proxied = pl.col("dest_port").is_in(_PROXY_PORTS)
    if log_type == "http":
        is_proxied |= (pl.col("method") == "CONNECT") | pl.col("uri").str.contains("^https?://")
    source = pl.when(is_proxied).then(_FROM_PROXY_REQUEST).otherwise(_FROM_HANDSHAKE)
    rows = _create_connection_rows(events, source)
    # An HTTP record without a host is a response whose request the sensor missed.
    is_nameless = names.evaluate_expression(pl.col("is_address").fill_null(log_type == "ssl"))
    rows["source"][is_nameless] = _NAMELESS
    indices = np.flatnonzero(is_nameless | (names.name_keys[names.codes] != 0))
    return rows.take(indices), names._replace(codes=names.codes[indices])


def _select_logins(events: pl.DataFrame) -> Array:
    results = {False: _FROM_FAILED_LOGIN, True: _FROM_ACCEPTED_LOGIN}
    source = pl.col("auth_success").replace_strict(results, default=_FROM_SSH)
    return _create_connection_rows(events, source)


def _create_connection_rows(events: pl.DataFrame, source: pl.Expr) -> Array:
    """Return rows without names. Their key is the 4-tuple, which unlike `uid` every sensor has."""
    rows = np.zeros(events.height, _NAME_ROW)
    rows["time"], rows["address"] = events["ts"].to_numpy(), hash_addresses(events["dest_ip"])
    rows["source"] = events.select(source).to_series().to_numpy()
    ports = (events[name].to_numpy().astype(np.uint64) for name in ("src_port", "dest_port"))
    endpoints = hash_addresses(events["src_ip"]), rows["address"], *ports
    rows["connection"] = hash_rows(np.column_stack(endpoints))
    return rows


@kernel
def _resolve_flows(
    flows: Array,
    names: Array,
    connections: StateTable,
    addresses: StateTable,
    memberships: StateTable,
    counters: StateTable,
) -> None:
    """Interleave the inputs by time, so that a flow sees only the names that preceded its end.

    The context is a second pass, because prefetching its entries requires later flows' identities.
    """
    name_index = 0
    domains = np.empty(len(flows), np.uint64)
    for index in range(len(flows) + 1):
        end = flows[index].end if index < len(flows) else np.inf
        while name_index < len(names) and names[name_index].time <= end:
            _record_name(names[name_index], connections, addresses)
            name_index += 1
        if index < len(flows) and flows[index].is_relevant:
            domains[index] = _identify_destination(flows[index], connections, addresses)
    for index, flow in enumerate(flows):
        near, far = get_upcoming_rows(flows, index)
        prefetch_entries(memberships, _compute_channel_key(near), _compute_channel_key(far))
        prefetch_entries(counters, near.identity, far.identity)
        if flow.is_relevant and flow.direction == OUTBOUND:
            _add_context(flow, domains[index], memberships, counters)


@inline_subroutine
def _compute_channel_key(flow: Record) -> np.uint64:
    return combine_hashes(flow.source, flow.identity)


@inline_subroutine
def _record_name(event: Record, connections: StateTable, addresses: StateTable) -> None:
    if event.source == _NAMELESS:
        get_entry(connections, event.connection).is_nameless = True
    elif event.source == _FROM_DNS:  # Many names share a CDN's address, so note who asked.
        lookup = get_entry(addresses, event.connection)
        lookup.name, lookup.domain, lookup.is_resolved = event.name, event.domain, True
    else:
        connection = get_entry(connections, event.connection)
        connection.name, connection.domain = event.name, event.domain
        connection.is_proxied |= event.source == _FROM_PROXY_REQUEST
        connection.is_ssh = event.source >= _FROM_SSH
        is_accepted = event.source == _FROM_ACCEPTED_LOGIN
        connection.login_result = is_accepted - (event.source == _FROM_FAILED_LOGIN)
    # A handshake also names its address, for QUIC and for the handshakes that the sensor missed.
    if event.source in (_FROM_DNS, _FROM_HANDSHAKE):
        address = get_entry(addresses, event.address)
        if event.source == _FROM_DNS or not address.is_resolved:
            address.name, address.domain = event.name, event.domain
            address.is_resolved = event.source == _FROM_DNS


@inline_subroutine
def _identify_destination(
    flow: Record, connections: StateTable, addresses: StateTable
) -> np.uint64:
    """Set the flow's name and identity, and return the key of its registered domain."""
    domain = np.uint64(0)
    if addresses.counters.lookup_count and flow.protocol in (TCP, UDP):
        lookup_key = combine_three(0, flow.source, flow.destination)
        resolved = peek_entry(addresses, lookup_key)
        if not resolved.name:
            resolved = peek_entry(addresses, flow.destination)
        flow.name, domain, flow.is_resolved = resolved.name, resolved.domain, resolved.is_resolved
        flow.is_name_resolved = resolved.is_resolved
    if connections.counters.lookup_count and not flow.is_failed:
        named = peek_entry(connections, flow.connection)
        flow.is_ssh |= named.is_ssh
        flow.login_result = named.login_result
        flow.is_nameless = named.is_nameless and not (named.name or flow.name)
        flow.is_nameless &= flow.sent_packets > 0 or flow.is_request
        if named.name:
            is_own_name = named.name == flow.name
            flow.is_proxied = named.is_proxied and flow.direction == INTERNAL and not is_own_name
            flow.is_name_resolved &= named.domain == domain
            flow.name, domain = named.name, named.domain
    if flow.is_proxied:
        flow.direction = OUTBOUND
    elif flow.direction != OUTBOUND:  # A local host is known by its address.
        flow.name = 0
    flow.identity = flow.name if flow.name else flow.destination
    return domain


@inline_subroutine
def _add_context(
    flow: Record, domain: np.uint64, memberships: StateTable, counters: StateTable
) -> None:
    """Count who uses the flow's destination, its siblings, and how its source behaves."""
    time, window = flow.end, _CONTEXT_WINDOW_SECONDS
    eviction_count = memberships.counters.eviction_count
    is_new_channel = mark_seen(memberships, _compute_channel_key(flow), time, window)
    identity = get_entry(counters, flow.identity)
    source_bit = np.uint64(1) << (flow.source >> np.uint64(58))
    # If its membership was evicted, each call of a slow beacon would count as another host.
    may_be_evicted = memberships.counters.eviction_count > eviction_count
    if may_be_evicted and identity.member_count < _MAX_FILTERED_COUNT:
        is_new_channel = not identity.source_bits & source_bit
    identity.source_bits |= source_bit
    identity.member_count += is_new_channel
    flow.host_count = identity.member_count
    identity.first_seen = min(identity.first_seen or flow.start, flow.start)
    flow.identity_first_seen = identity.first_seen

    # Only destinations that answer count as siblings, or a scan would make its targets popular.
    group_key = combine_hashes(_DOMAIN, domain) if flow.name else combine_hashes(_BLOCK, flow.block)
    group = get_entry(counters, group_key)
    is_service = flow.received_bytes >= _MIN_DOWNLOAD_BYTES
    if flow.is_answered and not identity.is_member:
        identity.is_member = True
        group.member_count += 1
        is_new_block = mark_seen(memberships, combine_hashes(group_key, flow.block), time, window)
        is_service |= is_new_block and flow.name != 0
    if is_service and not identity.is_service:
        identity.is_service = True
        group.service_count += 1
    flow.sibling_count = group.member_count + (not identity.is_member)
    flow.service_count = group.service_count - identity.is_service

    host = get_entry(counters, combine_hashes(_HOST, flow.source))
    host.first_seen = host.first_seen or flow.start
    network = get_entry(counters, combine_hashes(_NETWORK, 0))
    network.member_count += flow.is_answered and not host.is_member  # Spoofed sources get none.
    host.is_member |= flow.is_answered
    flow.network_size = network.member_count
    if is_new_channel and identity.member_count == 1:
        identity.is_new = flow.start - host.first_seen > _ESTABLISHED_SECONDS
    flow.is_new_destination = identity.is_new
    if is_new_channel and flow.is_answered and not flow.is_proxied:
        if flow.is_common_port:
            host.member_count += 1
            host.resolved_count += flow.is_resolved
        else:
            port = combine_three(_PEER_PORT, flow.source, flow.port)
            host.peer_port_count += mark_seen(memberships, port, time, window)
    flow.peer_port_count = host.peer_port_count
    has_logged_lookups = host.resolved_count >= max(_MIN_RESOLVED_COUNT, host.member_count / 2)
    # The lookup of a midstream connection may precede the logs.
    is_explained = flow.is_resolved or flow.is_proxied or flow.is_midstream
    flow.is_unresolved = has_logged_lookups and not is_explained
