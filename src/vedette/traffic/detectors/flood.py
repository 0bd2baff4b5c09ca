"""Floods: far more connection attempts or packets than one service answers."""

from collections.abc import Iterator

import numpy as np

from vedette.kernels.jit import inline_subroutine, kernel
from vedette.section import Array
from vedette.traffic.channels import EventBatch
from vedette.traffic.detectors.base import EventDetector, Evidence, Finding, weigh_magnitude
from vedette.traffic.detectors.state_table import (
    Record,
    StateTable,
    TriggerBuffer,
    advance_clock,
    count_event,
    create_episode_table,
    get_entry,
    get_upcoming_rows,
    prefetch_entries,
    report_growth,
)
from vedette.traffic.features.hash_table import combine_hashes
from vedette.traffic.features.home_network import INBOUND, INTERNAL
from vedette.traffic.logs.schema import UDP

_MINUTE = 60.0
_BURST_LOAD, _FINDING_LOAD, _INCIDENT_LOAD = 20.0, 300.0, 1000.0
"""In unanswered flows per minute."""
_PACKETS_PER_FLOW = 200
"""So many unanswered packets in a minute weigh as much as one unanswered flow."""
_ANSWERED_WEIGHT = 0.03
_MIN_ANSWERED_COUNT = 20
_MIN_FILLER_BYTES = 400
_ONE_WAY_PORTS = (162, 514, 2055, 4739, 6343, 8125, 9995, 12201)
"""SNMP traps, syslog, NetFlow, IPFIX, sFlow, StatsD and GELF."""


class FloodDetector(EventDetector):
    name = "flood"

    def __init__(self) -> None:
        self.services = create_episode_table(
            1 << 16,
            load="f8",
            flow_rate="f8",
            packet_rate="f8",
            answered_count="i8",
            latest_source="u8",
            source_changes="f8",
        )

    def detect(self, batch: EventBatch) -> Iterator[Finding]:
        for trigger in self.run_kernel(_track_load, batch.rows, batch.flows, self.services):
            flow, service = trigger.row, trigger.entry
            has_many_sources = service.source_changes > 0.2 * service.flow_rate + 2
            reason = (
                f"about {service.flow_rate:,.0f} flows and {service.packet_rate:,.0f} unanswered "
                "packets to one service in a minute"
            )
            evidence = [
                Evidence(
                    "service_load", weigh_magnitude(service.load, _INCIDENT_LOAD, 1.5, 3.0), reason
                )
            ]
            is_in_use = service.answered_count >= _MIN_ANSWERED_COUNT
            is_answered = service.load < 2 * _ANSWERED_WEIGHT * service.flow_rate
            if has_many_sources and is_in_use and flow.direction != INBOUND:
                evidence.append(
                    Evidence(
                        "shared_outage", -3.5, "local hosts share a service that is down or busy"
                    )
                )
            elif is_answered and (has_many_sources or flow.port == 53):
                evidence.append(
                    Evidence("busy_server", -3.5, "nearly all are answered, as at a busy server")
                )
            elif flow.protocol == UDP and flow.port in _ONE_WAY_PORTS:
                evidence.append(
                    Evidence(
                        "one_way_service",
                        -3.5,
                        f"port {flow.port} receives logs, and never answers",
                    )
                )
            elif is_answered and flow.direction != INTERNAL:
                evidence.append(Evidence("single_client", 2.7, "one client opens nearly all"))
            overrides = {"incident_key": (flow.destination,), "has_many_sources": has_many_sources}
            yield self.create_flow_finding(batch, trigger, evidence, **overrides)


@inline_subroutine
def is_udp_filler(flow: Record) -> bool:
    """Return True for unanswered datagrams that are too large to be a scanner's probes."""
    is_large = flow.sent_bytes >= _MIN_FILLER_BYTES * max(flow.sent_packets, 1)
    return bool(flow.protocol == UDP and is_large and not (flow.is_answered or flow.is_common_port))


@inline_subroutine
def _compute_service_key(flow: Record) -> np.uint64:
    port = 0 if is_udp_filler(flow) else flow.port  # Mirai's floods use random ports.
    return combine_hashes(flow.destination, port)


@kernel
def _track_load(flows: Array, services: StateTable, triggers: TriggerBuffer) -> None:
    for index, flow in enumerate(flows):
        near, far = get_upcoming_rows(flows, index)
        prefetch_entries(services, _compute_service_key(near), _compute_service_key(far))
        if not flow.is_relevant:
            continue
        service = get_entry(services, _compute_service_key(flow))
        decay = advance_clock(service, flow.end, _MINUTE)
        service.answered_count += flow.is_answered
        packets = (
            0.0
            if flow.is_answered
            else flow.sent_packets / max((flow.end - flow.start) / _MINUTE, 1)
        )
        weight = _ANSWERED_WEIGHT if flow.is_answered else 1 + packets / _PACKETS_PER_FLOW
        service.load = service.load * decay + weight
        service.flow_rate = service.flow_rate * decay + 1
        service.packet_rate = service.packet_rate * decay + packets
        service.source_changes = service.source_changes * decay + (
            flow.source != service.latest_source
        )
        service.latest_source = flow.source
        if service.load >= _BURST_LOAD:  # The service's ordinary flows are no part of a flood.
            count_event(service, flow.start, flow.end)
            report_growth(triggers, index, service, service.load, _FINDING_LOAD)
