"""Brute force: many short sessions of one size to a login service, on any port."""

from collections.abc import Iterator

from vedette.durations import HOUR
from vedette.kernels.jit import kernel
from vedette.section import Array
from vedette.traffic.channels import EventBatch
from vedette.traffic.detectors.base import (
    EventDetector,
    Evidence,
    Finding,
    format_duration,
    weigh_magnitude,
)
from vedette.traffic.detectors.state_table import (
    Record,
    StateTable,
    TriggerBuffer,
    advance_clock,
    combine_three,
    count_event,
    create_episode_table,
    get_entry,
    report_growth,
)
from vedette.traffic.features.home_network import INBOUND, OUTBOUND
from vedette.traffic.logs.schema import TCP

LOGIN_PORTS = (21, 22, 23, 2323, 3389, 5900, 5901)
"""FTP, SSH, Telnet, RDP and VNC, which people log in to."""
_APPLICATION_PORTS = (25, 110, 143, 445, 587, 993, 995, 1433, 1521, 3306, 5432, 5985, 6379, 27017)
"""Mail, file sharing and databases, which programs log in to all day."""
_WEB_PORTS = (80, 443, 3128, 8080, 8443)
_MAX_SESSION_SECONDS, _MAX_SESSION_BYTES = 120, 30_000
_MIN_SESSION_PACKETS = 4
_SIZE_TOLERANCE_BYTES = 110
"""Two acknowledgments."""
_LOCAL_WINDOW_SECONDS, _INBOUND_WINDOW_SECONDS = 600.0, HOUR
_FAILURE_WINDOW_SECONDS = 12 * HOUR
"""Failures that the SSH log confirms add up, however slow they are."""
_FINDING_COUNT, _INCIDENT_COUNT = 6.0, 12.0
"""A job that logs in every minute stays at 10."""


class BruteForceDetector(EventDetector):
    name = "brute_force"

    def __init__(self) -> None:
        self.edges = create_episode_table(
            1 << 15,
            session_rate="f8",
            uniform_rate="f8",
            latest_size="f8",
            latest_interval="f8",
            periodic_rate="f8",
            failure_count="f8",
            total_failure_count="i8",
            accepted_rate="f8",
        )

    def detect(self, batch: EventBatch) -> Iterator[Finding]:
        for trigger in self.run_kernel(_track_sessions, batch.rows, batch.flows, self.edges):
            flow = trigger.row
            # All of the Internet guesses at an exposed service, which is one incident.
            origin = flow.port if flow.direction == INBOUND else flow.source
            evidence = _weigh_sessions(flow, trigger.entry)
            key = origin, flow.destination
            yield self.create_flow_finding(batch, trigger, evidence, incident_key=key)


def _weigh_sessions(flow: Record, edge: Record) -> Iterator[Evidence]:
    max_weight = 1.0 if flow.direction == INBOUND else 2.5  # Inbound guessing is routine.
    span = format_duration(edge.last_seen - edge.first_seen)
    if edge.failure_count >= _FINDING_COUNT:
        weight = weigh_magnitude(edge.failure_count, _INCIDENT_COUNT, 1.0, max_weight)
        yield Evidence(
            "failed_login_count",
            weight,
            f"{edge.total_failure_count:,} failed SSH logins in {span}",
        )
        return
    if edge.accepted_rate > edge.session_rate / 2:
        yield Evidence("accepted_logins", -4.0, "most of the logins succeed")
    yield Evidence(
        "session_rate",
        weigh_magnitude(edge.session_rate, _INCIDENT_COUNT, 1.0, max_weight),
        f"{edge.event_count:,} short sessions to port {flow.port} in {span}",
    )
    if edge.uniform_rate < 0.6 * edge.session_rate:
        yield Evidence("varied_sessions", -3.0, "their sizes vary, unlike failed logins")
    else:
        yield Evidence(
            "uniform_sessions", 0.0, f"nearly all have about {edge.latest_size:,.0f} bytes"
        )
    if flow.is_ssh or flow.port in LOGIN_PORTS:
        yield Evidence("login_service", 0.0, "the service is SSH" if flow.is_ssh else "")
        return
    if flow.port in _APPLICATION_PORTS:
        yield Evidence(
            "application_service",
            -1.0 if flow.direction == INBOUND else -2.3,
            "programs use this service",
        )
    else:
        weight = -3.6 if flow.direction == OUTBOUND else -0.9 if flow.direction == INBOUND else -2.0
        yield Evidence("unknown_service", weight, "the service is not known to take logins")
    if edge.periodic_rate > 0.6 * edge.session_rate:
        yield Evidence("periodic_sessions", -3.0, "they follow a timer, like a health check")


@kernel
def _track_sessions(flows: Array, edges: StateTable, triggers: TriggerBuffer) -> None:
    for index, flow in enumerate(flows):
        size = flow.sent_bytes + flow.received_bytes
        is_short = flow.end - flow.start < _MAX_SESSION_SECONDS and size < _MAX_SESSION_BYTES
        # A sensor may see only the client's direction.
        packet_count = min(flow.sent_packets, flow.received_packets or flow.sent_packets)
        is_session = flow.is_answered and packet_count >= _MIN_SESSION_PACKETS
        is_web = flow.port in _WEB_PORTS and not flow.is_ssh
        if not (flow.protocol == TCP and flow.is_relevant and is_short and is_session) or is_web:
            continue
        edge = get_entry(edges, combine_three(flow.source, flow.destination, flow.port))
        window = _INBOUND_WINDOW_SECONDS if flow.direction == INBOUND else _LOCAL_WINDOW_SECONDS
        interval = flow.end - edge.updated_at
        is_periodic = interval > 1.5 and abs(interval - edge.latest_interval) < 0.1 * interval
        decay = advance_clock(edge, flow.end, window)
        slow_decay = decay ** (window / _FAILURE_WINDOW_SECONDS)
        if count_event(edge, flow.start, flow.end):
            edge.total_failure_count = 0
        edge.total_failure_count += flow.login_result < 0
        edge.session_rate = edge.session_rate * decay + 1
        # An application's queries are also short, and differ less than people's sessions do.
        fraction = 0.2 if flow.is_ssh or flow.port in LOGIN_PORTS else 0.05
        is_uniform = abs(size - edge.latest_size) <= max(fraction * size, _SIZE_TOLERANCE_BYTES)
        edge.uniform_rate = edge.uniform_rate * decay + is_uniform
        edge.periodic_rate = edge.periodic_rate * decay + is_periodic
        edge.latest_size, edge.latest_interval = size, interval
        edge.accepted_rate = edge.accepted_rate * decay + (flow.login_result > 0)
        edge.failure_count = edge.failure_count * slow_decay + (flow.login_result < 0)
        level = max(edge.session_rate, edge.failure_count)
        report_growth(triggers, index, edge, level, _FINDING_COUNT)
