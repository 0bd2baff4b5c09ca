"""A short reorder window that merges the records of live logs by event time."""

import math
import time
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Iterator, Mapping
from io import BytesIO
from typing import Any, NamedTuple

import polars as pl

from vedette.traffic.logs.duplicates import IS_REQUEST, RESPONSE_TIMEOUT_SECONDS, TRANSACTION_KEY
from vedette.traffic.logs.event_parser import TRANSACTION_SCHEMA
from vedette.traffic.logs.event_time import compute_event_times
from vedette.traffic.logs.ordering import sort_rows
from vedette.traffic.logs.reassembly import ConnectionReassembler
from vedette.traffic.logs.schema import FLOW_SCHEMA, NO_FLOWS
from vedette.traffic.logs.sensor import SensorBatch
from vedette.traffic.logs.sensor_decoder import CONN, OPEN_CONN, RecordBatch

REORDER_WINDOW_SECONDS = 1.0
"""In wall-clock time: how long a record waits for earlier records."""

_WINDOW_ROW_COUNT = 40_000
"""A record also stops waiting once this many have arrived after it."""

_MAX_BUFFERED_ROW_COUNT = 250_000
_MAX_PENDING_REQUEST_COUNT = 50_000
_TOTALS_INTERVAL_SECONDS = 300
"""In log time: how often the connections that are still being reassembled are reported."""


class _Arrival(NamedTuple):
    monotonic_time: float
    max_event_time: float
    row_count: int


class ReorderBuffer:
    """Buffers live records, and releases them in event-time order with connections reassembled.

    A record that is older than one already released from its log is late. It is released too.
    """

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        """`state` is from `export_state`."""
        state = state or {}
        self.late_event_count = 0
        self.max_lateness_seconds = 0.0
        self._rows: dict[str, pl.DataFrame] = {}
        self._arrivals: deque[_Arrival] = deque()
        self._due_time = -math.inf
        self._released_times: dict[str, float] = {}
        self._requests = _deserialize_frames(state.get("requests", {}))
        self._last_request_time = time.monotonic()
        self._reassembler = ConnectionReassembler(state.get("reassembly"))
        self._flow_time: float = state.get("flow_time", 0.0)
        """The end of the last record that the reassembler was given."""

        self._flow_arrival_time = time.monotonic()
        self._totals_time = self._flow_time
        for log_name, rows in _deserialize_frames(state.get("rows", {})).items():
            self._add_rows(log_name, rows)

    def export_state(self) -> dict[str, Any]:
        """Return JSON-serializable data that includes every buffered record."""
        return {
            "rows": serialize_frames(self._rows),
            "requests": serialize_frames(self._requests),
            "reassembly": self._reassembler.export_state() if len(self._reassembler) else None,
            "flow_time": self._flow_time,
        }

    def add_batch(self, batch: RecordBatch) -> None:
        rows = batch.rows
        if "_is_request" in rows:
            rows = self._resolve_requests(batch.log_name, rows)
        self._add_rows(batch.log_name, rows)

    def release_batches(self, max_time: float = math.inf) -> Iterator[SensorBatch]:
        """Return the records that have waited long enough, and all earlier ones.

        `max_time` is the event time up to which every log with a backlog has been read.
        """
        now = time.monotonic()
        if now - self._last_request_time > RESPONSE_TIMEOUT_SECONDS:
            self._expire_requests()
        waiting_count = sum(arrival.row_count for arrival in self._arrivals)
        while self._arrivals and (
            self._arrivals[0].monotonic_time <= now - REORDER_WINDOW_SECONDS
            or waiting_count - self._arrivals[0].row_count >= _WINDOW_ROW_COUNT
        ):
            arrival = self._arrivals.popleft()
            waiting_count -= arrival.row_count
            self._due_time = max(self._due_time, arrival.max_event_time)
        if sum(map(len, self._rows.values())) > _MAX_BUFFERED_ROW_COUNT:
            max_time = math.inf
        due_time = min(self._due_time, max_time)
        if max_time >= self._due_time:
            self._due_time = -math.inf
        flows = self._reassemble_flows(due_time)
        if max_time == math.inf and CONN not in self._rows:
            # Log time is assumed to advance with the clock while no record arrives.
            idle_seconds = now - self._flow_arrival_time
            flows = flows.vstack(self._reassembler.advance_time(self._flow_time + idle_seconds))
        return self._create_batches(flows, due_time)

    def release_all(self) -> Iterator[SensorBatch]:
        self._expire_requests()
        flows = self._reassemble_flows(math.inf).vstack(self._reassembler.flush())
        return self._create_batches(flows, math.inf)

    def _add_rows(self, log_name: str, rows: pl.DataFrame) -> None:
        if rows.is_empty():
            return
        times = compute_event_times(rows)
        lateness = self._released_times.get(log_name, -math.inf) - times
        self.late_event_count += int((lateness > 0).sum())
        self.max_lateness_seconds = max(self.max_lateness_seconds, lateness.max())
        self._arrivals.append(_Arrival(time.monotonic(), times.max(), len(rows)))
        self._rows[log_name] = _append_rows(self._rows.get(log_name), rows)
        if log_name == CONN:
            self._flow_arrival_time = time.monotonic()

    def _resolve_requests(self, log_name: str, events: pl.DataFrame) -> pl.DataFrame:
        """Drop the answered EVE requests, and buffer those whose response can still arrive."""
        events = _append_rows(self._requests.pop(log_name, None), events)
        if events.select(IS_REQUEST.any()).item():
            is_answered = (~IS_REQUEST).any().over(TRANSACTION_KEY)
            is_recent = pl.col("ts") > events["ts"][-1] - RESPONSE_TIMEOUT_SECONDS
            is_within_limit = IS_REQUEST.cum_sum(reverse=True) <= _MAX_PENDING_REQUEST_COUNT
            is_pending = IS_REQUEST & is_recent & is_within_limit
            events = events.filter(~(IS_REQUEST & is_answered))
            self._requests[log_name] = events.filter(is_pending)
            self._last_request_time = time.monotonic()
            events = events.filter(~is_pending)
        return events.drop(*TRANSACTION_SCHEMA)

    def _expire_requests(self) -> None:
        while self._requests:
            log_name, requests = self._requests.popitem()
            self._add_rows(log_name, requests.drop(*TRANSACTION_SCHEMA))

    def _reassemble_flows(self, max_time: float) -> pl.DataFrame:
        """Pass the records up to `max_time` to the reassembler, and return what it releases."""
        if not len(records := self._pop_rows(CONN, max_time)):
            return NO_FLOWS
        flows = self._reassembler.add_flows(records)
        self._flow_time = float(compute_event_times(records[-1])[0])
        if abs(self._flow_time - self._totals_time) >= _TOTALS_INTERVAL_SECONDS:
            self._totals_time = self._flow_time
            if len(totals := self._reassembler.get_open_connections()):
                self._rows[OPEN_CONN] = _append_rows(self._rows.get(OPEN_CONN), totals)
        return flows

    def _create_batches(self, flows: pl.DataFrame, max_time: float) -> Iterator[SensorBatch]:
        """Yield `flows` with the events up to their end, then the others up to `max_time`."""
        if len(flows):
            flows = sort_rows(flows).rechunk()
            yield SensorBatch(flows, self._pop_events(compute_event_times(flows[-1])[0]))
        if events := self._pop_events(max_time):
            yield SensorBatch(NO_FLOWS, events)

    def _pop_events(self, max_time: float) -> dict[str, pl.DataFrame]:
        log_names = sorted(self._rows.keys() - {CONN})
        return {name: rows for name in log_names if len(rows := self._pop_rows(name, max_time))}

    def _pop_rows(self, log_name: str, max_time: float) -> pl.DataFrame:
        if max_time == -math.inf or (rows := self._rows.pop(log_name, None)) is None:
            return NO_FLOWS
        is_due = compute_event_times(rows) <= max_time
        if not is_due.all():
            self._rows[log_name] = rows.filter(~is_due)
            rows = rows.filter(is_due)
        if rows.is_empty():
            return rows
        rows = sort_rows(rows).rechunk()
        # The clock is a limit, so that one wrong timestamp does not make all later records late.
        last_time = min(compute_event_times(rows[-1])[0], time.time())
        self._released_times[log_name] = max(self._released_times.get(log_name, 0), last_time)
        return rows


def _append_rows(rows: pl.DataFrame | None, new_rows: pl.DataFrame) -> pl.DataFrame:
    return new_rows if rows is None else rows.vstack(new_rows)


def serialize_frames(frames: Mapping[str, pl.DataFrame]) -> dict[str, str]:
    """Encode each frame as Arrow IPC in Base64."""
    texts = {}
    for name, frame in frames.items():
        frame.write_ipc(content := BytesIO(), compression="zstd")
        texts[name] = b64encode(content.getbuffer()).decode()
    return texts


def _deserialize_frames(texts: Mapping[str, str]) -> dict[str, pl.DataFrame]:
    frames = {name: pl.read_ipc(b64decode(text)) for name, text in texts.items()}
    if CONN in frames:  # A column that the stored flows lack is null.
        flows = frames[CONN].cast({name: FLOW_SCHEMA[name] for name in frames[CONN].columns})
        frames[CONN] = pl.concat([NO_FLOWS, flows], how="diagonal")
    return frames
