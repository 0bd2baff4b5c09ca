"""Scans: failed connection attempts to many ports of one host, or to one port of many hosts."""

from collections.abc import Iterator

import numpy as np

from vedette.durations import DAY
from vedette.kernels.jit import inline_subroutine, kernel
from vedette.section import Array
from vedette.traffic.channels import EventBatch
from vedette.traffic.detectors.base import (
    EventDetector,
    Evidence,
    Finding,
    format_duration,
    weigh_magnitude,
)
from vedette.traffic.detectors.flood import is_udp_filler
from vedette.traffic.detectors.state_table import (
    Record,
    StateTable,
    TriggerBuffer,
    advance_clock,
    combine_three,
    count_event,
    create_episode_table,
    create_state_table,
    get_entry,
    get_upcoming_rows,
    mark_seen,
    peek_entry,
    prefetch_entries,
    report_growth,
)
from vedette.traffic.features.hash_table import Word, combine_hashes
from vedette.traffic.features.home_network import INBOUND, INTERNAL, OUTBOUND
from vedette.traffic.logs.schema import TCP, UDP

_WINDOW_SECONDS = DAY / 2
"""Long enough that a scan of one probe every few minutes adds up."""
_FINDING_COUNT = 8.0
_MAX_STRAY_COUNT, _STRAY_AGE_SECONDS = 4.0, 600.0
"""Failures that are this few and this old add to a scan's score, but not to its span or totals."""
_FIRST_EPHEMERAL_PORT = 32768
"""UDP to these ports is traceroute, or a reply whose request the sensor missed."""
_WEB_PORTS = (80, 443)
_VERTICAL, _HORIZONTAL, _INBOUND_NOISE, _PEER, _PEER_PORT = range(5)
_MIN_PEER_PORT_COUNT = 10
_MAX_HANDSHAKE_PACKET_BYTES = 80
_MIN_SUCCESS_RATIO = 4


class ScanDetector(EventDetector):
    name = "scan"

    def __init__(self) -> None:
        self.scans = create_episode_table(
            1 << 17,
            kind="i4",
            target_count="f8",
            total_target_count="i8",
            peer_count="f8",
            answered_count="f8",
        )
        self.attempts = create_state_table(1 << 18)
        self.open_services = create_state_table(1 << 17)
        self.peers = create_state_table(1 << 14, peer_count="f8", port_count="f8")

    def detect(self, batch: EventBatch) -> Iterator[Finding]:
        tables = self.scans, self.attempts, self.open_services, self.peers
        for trigger in self.run_kernel(
            _track_attempts, batch.rows, batch.flows, *tables, max_triggers_per_row=3
        ):
            flow, scan = trigger.row, trigger.entry
            # A local scanner is one incident. Inbound scans are summarized by what they target.
            is_inbound = flow.direction == INBOUND
            if scan.kind == _VERTICAL:
                key = (is_inbound, flow.destination if is_inbound else flow.source)
                evidence, overrides = _weigh_port_scan(flow, scan), {"has_many_ports": True}
            elif scan.kind == _HORIZONTAL:
                key = (is_inbound, flow.port if is_inbound else flow.source)
                evidence, overrides = _weigh_host_scan(flow, scan), {"has_many_destinations": True}
            else:
                key = (is_inbound, scan.key)
                evidence, overrides = _weigh_noise(flow, scan), {"has_many_sources": True}
            yield self.create_flow_finding(
                batch, trigger, evidence, incident_key=key, domain=None, **overrides
            )


def _weigh_port_scan(flow: Record, scan: Record) -> Iterator[Evidence]:
    yield _weigh_count("scanned_port_count", scan, 20, "ports of one host")
    if flow.direction == INBOUND:
        yield Evidence("inbound_port_scan", -2.8, "every exposed address is scanned")


def _weigh_host_scan(flow: Record, scan: Record) -> Iterator[Evidence]:
    is_ping = flow.protocol not in (TCP, UDP)
    # Browsers meet dead web servers, and games and VPN clients ping servers to choose one.
    is_usual = is_ping or flow.port in _WEB_PORTS
    reference = 15 if flow.direction == INTERNAL else 150 if is_usual else 30
    service = "ping" if is_ping else f"port {flow.port}"
    yield _weigh_count("scanned_host_count", scan, reference, f"hosts on {service}")
    if flow.direction == INBOUND:
        yield Evidence("inbound_host_scan", -3.5, "every exposed address is scanned")
    elif flow.port > 1024 and scan.peer_count > 1.5 * scan.target_count:
        yield Evidence(
            "unreachable_peers",
            -4.0,
            "the host tries peers on many other high ports, like file sharing",
        )
    elif scan.answered_count > _MIN_SUCCESS_RATIO * scan.target_count:
        reason = f"about {scan.answered_count:,.0f} recent hosts answered, as for a resolver"
        yield Evidence("mostly_answered", -4.0, reason)


def _weigh_noise(flow: Record, scan: Record) -> Iterator[Evidence]:
    yield Evidence(
        "prober_count", 0.0, f"{scan.total_target_count:,} external hosts probed port {flow.port}"
    )
    yield Evidence("inbound_noise", -3.0, "every exposed address is probed")


def _weigh_count(name: str, scan: Record, reference: int, targets: str) -> Evidence:
    span = format_duration(scan.last_seen - scan.first_seen)
    return Evidence(
        name,
        weigh_magnitude(scan.target_count, reference, 1.5, 3.0),
        f"failed connection attempts to {scan.total_target_count:,} {targets} in {span}",
    )


@kernel
def _track_attempts(
    flows: Array,
    scans: StateTable,
    triggers: TriggerBuffer,
    attempts: StateTable,
    open_services: StateTable,
    peers: StateTable,
) -> None:
    for index, flow in enumerate(flows):
        near, far = get_upcoming_rows(flows, index)
        prefetch_entries(open_services, _compute_service_key(near), _compute_service_key(far))
        if not flow.is_relevant or (flow.protocol == UDP and flow.port >= _FIRST_EPHEMERAL_PORT):
            continue
        service = _compute_service_key(flow)
        port = combine_three(flow.port, flow.protocol, flow.direction)
        if flow.is_answered and not _is_half_open(flow):
            is_new = mark_seen(open_services, service, flow.end, DAY)
            if is_new and flow.direction == OUTBOUND and flow.is_common_port:
                scan = _get_scan(scans, _HORIZONTAL, flow.source, port)
                _decay_counts(scan, flow.end)
                scan.answered_count += 1
            continue
        if not (flow.is_failed or flow.is_answered) or is_udp_filler(flow):
            continue
        attempt = combine_hashes(flow.source, service)
        is_new = mark_seen(attempts, attempt, flow.end, _WINDOW_SECONDS)
        if flow.protocol in (TCP, UDP):
            scan = _get_scan(scans, _VERTICAL, flow.source, flow.destination)
            _count_target(scan, flow, is_new, index, triggers)
        if flow.direction == INBOUND:
            scan = _get_scan(scans, _INBOUND_NOISE, service, 0)
            _count_target(scan, flow, is_new, index, triggers)

        # A service that DNS named or that used to answer is down, and was not guessed.
        was_open = peek_entry(open_services, service).key != 0
        if not (was_open or (flow.is_resolved and flow.direction == OUTBOUND)):
            scan = _get_scan(scans, _HORIZONTAL, flow.source, port)
            if flow.direction == OUTBOUND and flow.port > 1024:
                scan.peer_count = _count_peers(flow, peers, attempts)
            _count_target(scan, flow, is_new, index, triggers)


@inline_subroutine
def _compute_service_key(flow: Record) -> np.uint64:
    return combine_three(flow.destination, flow.port, flow.protocol)


@inline_subroutine
def _is_half_open(flow: Record) -> bool:
    """Return True if a local client abandoned a connection as soon as the server accepted it.

    On the scanner's own subnet, unused addresses leave no flows, so these are all that a sweep has.
    """
    is_local = flow.direction == INTERNAL and flow.protocol == TCP and not flow.is_midstream
    is_handshake = flow.received_packets == 1 and 2 <= flow.sent_packets <= 3
    size = max(flow.received_bytes, flow.sent_bytes / max(flow.sent_packets, 1))
    return bool(is_local and is_handshake and size <= _MAX_HANDSHAKE_PACKET_BYTES)


@inline_subroutine
def _decay_counts(scan: Record, time: float) -> None:
    decay = advance_clock(scan, time, _WINDOW_SECONDS)
    scan.target_count *= decay
    scan.answered_count *= decay


@inline_subroutine
def _get_scan(scans: StateTable, kind: int, first_key: Word, second_key: Word) -> Record:
    scan = get_entry(scans, combine_three(kind, first_key, second_key))
    scan.kind = kind
    return scan


@inline_subroutine
def _count_peers(flow: Record, peers: StateTable, attempts: StateTable) -> float:
    """Return the source's unreachable peers on high ports, or 0 if they use only a few ports.

    File sharing tries each peer on its own port. A scan of several ports repeats its hosts.
    """
    host = get_entry(peers, flow.source)
    decay = advance_clock(host, flow.end, _WINDOW_SECONDS)
    peer = combine_three(_PEER, flow.source, flow.destination)
    port = combine_three(_PEER_PORT, flow.source, flow.port)
    host.peer_count = host.peer_count * decay + mark_seen(attempts, peer, flow.end, _WINDOW_SECONDS)
    host.port_count = host.port_count * decay + mark_seen(attempts, port, flow.end, _WINDOW_SECONDS)
    return host.peer_count if host.port_count >= _MIN_PEER_PORT_COUNT else 0.0


@inline_subroutine
def _count_target(
    scan: Record, flow: Record, is_new: bool, index: int, triggers: TriggerBuffer
) -> None:
    _decay_counts(scan, flow.end)
    has_only_strays = scan.target_count < _MAX_STRAY_COUNT and not scan.reported_count
    if is_new and has_only_strays and flow.start - scan.first_seen > _STRAY_AGE_SECONDS:
        scan.event_count = 0
    if count_event(scan, flow.start, flow.end):
        scan.total_target_count = 0
    scan.target_count += is_new
    scan.total_target_count += is_new
    report_growth(triggers, index, scan, scan.target_count, _FINDING_COUNT)
