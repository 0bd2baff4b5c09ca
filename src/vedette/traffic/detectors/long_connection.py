"""Long connections: a remote access tool that stays connected, and so never looks periodic."""

from collections.abc import Iterator

from vedette.durations import HOUR
from vedette.kernels.jit import kernel
from vedette.section import Array
from vedette.traffic.channels import EventBatch
from vedette.traffic.detectors.base import (
    KEEPALIVE_PORTS,
    EventDetector,
    Evidence,
    Finding,
    format_duration,
    weigh_destination,
    weigh_magnitude,
    weigh_ping,
)
from vedette.traffic.detectors.state_table import (
    Record,
    StateTable,
    TriggerBuffer,
    count_event,
    create_episode_table,
    get_entry,
    report_growth,
)
from vedette.traffic.features.hash_table import combine_hashes
from vedette.traffic.features.home_network import OUTBOUND
from vedette.traffic.logs.schema import ICMP, ICMP6, TCP, UDP

_MIN_SECONDS = 0.25 * HOUR
_PUSH_PORTS = (143, 993, 1883, 5061, 5222, 5223, 5228, 8883)
_LOG_SHIPPING_PORTS = (1514, 4317, 5044, 6514, 9200, 9243, 9997, 10516, 24224)
"""Wazuh, OpenTelemetry, Beats, syslog, Elasticsearch, Splunk, Datadog and Fluentd."""
_IDLE_BYTES_PER_SECOND, _STREAMING_BYTES_PER_SECOND = 500, 30_000


class LongConnectionDetector(EventDetector):
    name = "long_connection"
    extra_inputs = ("open_conn",)

    def __init__(self) -> None:
        self.channels = create_episode_table(1 << 16, latest_start="f8")

    def detect(self, batch: EventBatch) -> Iterator[Finding]:
        for trigger in self.run_kernel(_track_durations, batch.rows, batch.flows, self.channels):
            evidence = [*_weigh_connection(trigger.row), *weigh_destination(trigger.row)]
            yield self.create_flow_finding(batch, trigger, evidence)


def _weigh_connection(flow: Record) -> Iterator[Evidence]:
    seconds = flow.end - flow.start
    weight = weigh_magnitude(seconds, HOUR if flow.is_nameless else 6 * HOUR, 0.75, 3.0)
    yield Evidence("duration", weight, f"one connection lasted {format_duration(seconds)}")
    if flow.protocol in (ICMP, ICMP6):
        yield weigh_ping(flow)
        return
    rate = (flow.sent_bytes + flow.received_bytes) / seconds
    is_known_service = flow.is_common_port or flow.port in KEEPALIVE_PORTS
    if flow.protocol == UDP and rate < _IDLE_BYTES_PER_SECOND and not is_known_service:
        yield Evidence("idle_udp", -2.5, f"{rate:,.0f} bytes/s over UDP, like a device's keepalive")
    elif flow.protocol == UDP or rate > _STREAMING_BYTES_PER_SECOND:
        yield Evidence("media_stream", -4.0, f"{rate:,.0f} bytes/s, like a call, stream or VPN")
    may_be_named = (flow.name or flow.is_midstream) and not flow.is_unresolved
    if flow.port in _PUSH_PORTS:
        yield Evidence("push_port", -2.5, f"port {flow.port} is for push messages or mail")
    elif may_be_named and flow.is_common_port:
        yield Evidence("named_session", -1.5, "chat and push services also stay connected")
    elif flow.port in _LOG_SHIPPING_PORTS:
        yield Evidence("log_shipping_port", -3.0, f"agents send logs to port {flow.port} all day")


@kernel
def _track_durations(flows: Array, channels: StateTable, triggers: TriggerBuffer) -> None:
    for index, flow in enumerate(flows):
        seconds = flow.end - flow.start
        is_session = (
            flow.is_relevant and flow.is_answered and flow.protocol in (TCP, UDP, ICMP, ICMP6)
        )
        if is_session and flow.direction == OUTBOUND and seconds >= _MIN_SECONDS:
            channel = get_entry(channels, combine_hashes(flow.source, flow.identity))
            count_event(channel, flow.start, flow.end)
            channel.event_count -= flow.start == channel.latest_start and channel.event_count > 1
            channel.latest_start = flow.start  # A running total repeats its connection's start.
            report_growth(triggers, index, channel, seconds, _MIN_SECONDS)
