"""Uploads: a host that sends far more to one destination than it receives, at once or slowly."""

from collections.abc import Iterator

from vedette.durations import DAY
from vedette.kernels.jit import kernel
from vedette.section import Array
from vedette.traffic.channels import EventBatch
from vedette.traffic.detectors.base import (
    EventDetector,
    Evidence,
    Finding,
    format_duration,
    is_peer_to_peer,
    weigh_destination,
    weigh_magnitude,
)
from vedette.traffic.detectors.state_table import (
    Record,
    StateTable,
    TriggerBuffer,
    advance_clock,
    count_event,
    create_episode_table,
    get_entry,
    report_growth,
)
from vedette.traffic.features.hash_table import combine_hashes
from vedette.traffic.features.home_network import OUTBOUND
from vedette.traffic.logs.schema import UDP

_MIN_RATIO = 4
_MIN_FLOW_BYTES = 10_000
_MIN_PACKET_BYTES = 150
"""Smaller packets are the acknowledgments of a download whose data the sensor does not see."""
_FINDING_BYTES, _INCIDENT_BYTES = 5e6, 20e6
"""An email attachment lies between the two."""


class UploadDetector(EventDetector):
    name = "upload"

    def __init__(self) -> None:
        self.channels = create_episode_table(1 << 17, surplus_bytes="f8", total_surplus_bytes="f8")

    def detect(self, batch: EventBatch) -> Iterator[Finding]:
        for trigger in self.run_kernel(_track_surplus, batch.rows, batch.flows, self.channels):
            evidence = _weigh_upload(trigger.row, trigger.entry)
            yield self.create_flow_finding(batch, trigger, evidence)


def _weigh_upload(flow: Record, channel: Record) -> Iterator[Evidence]:
    surplus = channel.surplus_bytes
    is_media = flow.protocol == UDP and flow.port != 443
    # Gigabytes outweigh a popular storage service, but are usual for a call or for file sharing.
    limit = 2.0 if is_media or is_peer_to_peer(flow) else 9.0
    slope = 1.0 if surplus > _INCIDENT_BYTES else 2.0
    weight = min(weigh_magnitude(surplus, _INCIDENT_BYTES, slope, 9.0), limit)
    span = format_duration(channel.last_seen - channel.first_seen)
    reason = f"sent {channel.total_surplus_bytes / 1e6:,.0f} MB more than it received in {span}"
    yield Evidence("upload_bytes", weight, reason)
    if is_media:
        yield Evidence("udp_upload", -6.0, "over UDP, like a video call")
    # Context can only corroborate an upload that is large in itself.
    yield from (item for item in weigh_destination(flow) if weight > 0 or item.weight <= 0)


@kernel
def _track_surplus(flows: Array, channels: StateTable, triggers: TriggerBuffer) -> None:
    for index, flow in enumerate(flows):
        is_upload = flow.sent_bytes >= max(_MIN_FLOW_BYTES, _MIN_RATIO * flow.received_bytes)
        is_upload &= (
            flow.received_packets > 0 or flow.sent_bytes > _MIN_PACKET_BYTES * flow.sent_packets
        )
        if not (is_upload and flow.is_answered and flow.is_relevant and flow.direction == OUTBOUND):
            continue
        channel = get_entry(channels, combine_hashes(flow.source, flow.identity))
        channel.surplus_bytes *= advance_clock(channel, flow.end, DAY)
        channel.surplus_bytes += flow.sent_bytes - flow.received_bytes
        if count_event(channel, flow.start, flow.end):
            channel.total_surplus_bytes = 0
        channel.total_surplus_bytes += flow.sent_bytes - flow.received_bytes
        report_growth(triggers, index, channel, channel.surplus_bytes, _FINDING_BYTES)
