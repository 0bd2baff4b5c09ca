"""The latest events of one log type, in which a new incident's earlier evidence is found."""

import io
from collections.abc import Iterator

import numpy as np
import polars as pl

from vedette.section import Array, Arrays, select_by_prefix
from vedette.traffic.detectors.state_table import hash_addresses, hash_strings

HISTORY_EVENT_COUNT = 1 << 16

_MAX_BLOCK_COUNT = 64
_FLOW_FIELDS = (
    *("start", "end", "sent_bytes", "received_bytes"),
    *("source", "destination", "name", "port", "direction", "is_failed", "is_answered"),
)


class EventBlock:
    """Consecutive events, with their fields as arrays that are named as in `FLOW_ROW`."""

    def __init__(self, frame: pl.DataFrame, fields: Arrays, first_index: int) -> None:
        self.frame = frame
        self.fields = fields
        self.first_index = first_index
        """Of the first event, among all the events of the log."""

    def get_field(self, name: str) -> Array:
        """A protocol log's fields are computed on first use, since most are never matched."""
        if name not in self.fields:
            self.fields[name] = self._compute_field(name)
        return self.fields[name]

    def _compute_field(self, name: str) -> Array:
        match name:
            case "source" | "destination":
                return hash_addresses(self.frame["src_ip" if name == "source" else "dest_ip"])
            case "name":
                return hash_strings(self.frame["host"])
            case "is_failed":
                return self.frame["response_code"].eq_missing("NXDOMAIN").to_numpy()
            case "start" | "end":
                return self.frame["ts"].to_numpy()
        return np.zeros(self.frame.height)


class EventHistory:
    """The newest block, and the `HISTORY_EVENT_COUNT` or more events before it."""

    def __init__(self) -> None:
        self._blocks: list[EventBlock] = []
        self._has_flows = False
        self.event_count = 0

    def add_events(self, frame: pl.DataFrame, flow_rows: Array | None = None) -> EventBlock:
        self._has_flows = flow_rows is not None
        fields = {} if flow_rows is None else {name: flow_rows[name] for name in _FLOW_FIELDS}
        min_index = self.event_count - HISTORY_EVENT_COUNT
        while len(self._blocks) > 1 and self._blocks[1].first_index <= min_index:
            del self._blocks[0]
        if len(self._blocks) >= _MAX_BLOCK_COUNT:  # A quiet live source gives tiny batches.
            self._blocks = [self._merge_blocks()]
        self._blocks.append(EventBlock(frame, fields, self.event_count))
        self.event_count += frame.height
        return self._blocks[-1]

    def iter_blocks(self) -> Iterator[EventBlock]:
        return iter(self._blocks)

    def export_state(self) -> Arrays:
        block, stream = self._merge_blocks(), io.BytesIO()
        block.frame.write_ipc(stream, compression="lz4")
        return {f"field {name}": values for name, values in block.fields.items()} | {
            "frame": np.frombuffer(stream.getvalue(), np.uint8),
            "count": np.array([self.event_count]),
        }

    def restore_state(self, arrays: Arrays) -> None:
        frame, fields = pl.read_ipc(arrays["frame"].tobytes()), select_by_prefix("field ", arrays)
        self.event_count, self._has_flows = int(arrays["count"][0]), bool(fields)
        self._blocks = [EventBlock(frame, fields, self.event_count - frame.height)]

    def _merge_blocks(self) -> EventBlock:
        frames = (block.frame for block in self._blocks)
        frame = pl.concat(frames, how="diagonal_relaxed").tail(HISTORY_EVENT_COUNT).rechunk()
        fields = {
            name: np.concatenate([block.fields[name] for block in self._blocks])[-frame.height :]
            for name in (_FLOW_FIELDS if self._has_flows else ())
        }
        return EventBlock(frame, fields, self.event_count - frame.height)
