"""Data transfers: flows that are far larger than a channel's polls, such as a C2's tasks."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vedette.kernels.jit import inline_subroutine, kernel
from vedette.section import Array
from vedette.traffic.channels import EventBatch
from vedette.traffic.detectors.base import EventDetector, Finding
from vedette.traffic.detectors.state_table import (
    StateTable,
    TriggerBuffer,
    add_trigger,
    combine_three,
    count_event,
    create_episode_table,
    get_entries,
    get_entry,
)
from vedette.traffic.features.hash_table import hash_rows
from vedette.traffic.features.home_network import OUTBOUND

_MAX_POLL_SIZE_RATIO = 4


class TransferDetector(EventDetector):
    """Finds each named channel's first transfer. That opens no incident, but revokes a discount."""

    name = "transfer"

    def __init__(self) -> None:
        self.channels = create_episode_table(
            1 << 18,
            total_bytes=("f8", 2),  # Sent and received.
            max_bytes=("f4", 2),
            transfer_time="f8",
        )

    def detect(self, batch: EventBatch) -> Iterator[Finding]:
        for trigger in self.run_kernel(_track_sizes, batch.rows, batch.flows, self.channels):
            yield self.create_flow_finding(batch, trigger, ())

    def has_transfer(self, finding: Finding) -> bool:
        """Return True if the channel of a flow's `finding` made a transfer by `finding.time`."""
        flow = finding.trigger.row
        keys = hash_rows(np.array([[flow.source, flow.identity]], np.uint64))
        return bool(0 < get_entries(self.channels, keys)["transfer_time"][0] <= finding.time)


def is_data_transfer(size: Any, total_size: Any, flow_count: Any) -> Any:
    """Compare a flow's size in one direction with the mean. It takes numbers or expressions."""
    return size * flow_count > _MAX_POLL_SIZE_RATIO * total_size


_is_data_transfer = inline_subroutine(is_data_transfer)


@kernel
def _track_sizes(flows: Array, channels: StateTable, triggers: TriggerBuffer) -> None:
    for index, flow in enumerate(flows):
        if not flow.name or flow.direction != OUTBOUND or flow.is_failed:
            continue
        channel = get_entry(channels, combine_three(0, flow.source, flow.identity))
        is_first = count_event(channel, flow.start, flow.end)
        if is_first:
            channel.transfer_time = 0
        totals, maxima = channel.total_bytes, channel.max_bytes
        for side, size in enumerate((flow.sent_bytes, flow.received_bytes)):
            totals[side] = size if is_first else totals[side] + size
            # A transfer among the first flows exceeds the mean only once more polls follow.
            maxima[side] = size if is_first else max(maxima[side], size)
            is_transfer = _is_data_transfer(maxima[side], totals[side], channel.event_count)
            if is_transfer and not channel.transfer_time:
                channel.transfer_time = flow.end
                add_trigger(triggers, index, channel)
