"""The path of all finite input: sorting, reassembly of connections, and removal of duplicates."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple, Self

import polars as pl

from vedette.traffic.logs.duplicates import (
    OpenConnectionTable,
    drop_answered_requests,
    merge_formats,
)
from vedette.traffic.logs.event_time import compute_event_times
from vedette.traffic.logs.ordering import ExternalSorter
from vedette.traffic.logs.reassembly import ConnectionReassembler
from vedette.traffic.logs.schema import LogFormat
from vedette.traffic.logs.sensor_decoder import CONN, FLOW_LOG_NAMES, OPEN_CONN, RecordBatch

MAX_BUFFERED_BYTES = 32 << 20
"""About 250,000 flows. Larger input is sorted through a temporary file."""

_ROUNDING_MARGIN_SECONDS = 0.001
"""Reassembly rounds a duration, which can move the end of a flow."""

_FORMAT_PREFERENCE = ("zeek", "suricata", "capture", "argus")
"""For a connection that is in several formats. Formats that are not listed come last."""


class _StreamKey(NamedTuple):
    log_name: str
    log_format: LogFormat
    is_json: bool

    def get_preference(self) -> tuple[int, str, bool]:
        formats = (*_FORMAT_PREFERENCE, self.log_format)
        return formats.index(self.log_format), self.log_format, self.is_json


class RecordSorter:
    """Collects records in any order. As a context manager, it deletes its temporary files.

    Call `add_batch` for all input, then call `drain_logs` once.
    """

    def __init__(self) -> None:
        self.row_count = 0
        """The records that were added, less those that reassembly has merged or is buffering."""

        self._resources = ExitStack()
        self._sorters: dict[_StreamKey, ExternalSorter] = {}
        self._flow_counts: Counter[LogFormat] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def log_format(self) -> LogFormat | None:
        """The format that has the most flow records."""
        return max(sorted(self._flow_counts), key=self._flow_counts.__getitem__, default=None)

    def add_batch(self, batch: RecordBatch) -> None:
        self._add_rows(_StreamKey(batch.log_name, batch.log_format, batch.is_json), batch.rows)
        if batch.log_name == CONN:
            self._flow_counts += Counter({batch.log_format: len(batch.rows)})

    def drain_logs(self) -> dict[str, Iterator[pl.DataFrame]]:
        """Return the rows of each log by its name, as blocks in event-time order."""
        self._add_unfinished_connections()
        streams = defaultdict(list)
        for key in sorted(self._sorters, key=_StreamKey.get_preference):
            blocks = self._sorters.pop(key).drain_sorted_blocks()
            if key.log_name == CONN:
                blocks = self._reassemble_flows(blocks)
            if key.log_format == "suricata" and key.log_name not in FLOW_LOG_NAMES:
                blocks = drop_answered_requests(blocks)
            streams[key.log_name].append(blocks)
        return {name: merge_formats(streams[name]) for name in sorted(streams)}

    def _reassemble_flows(self, blocks: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Convert sorted records to sorted connections, which reassembly releases out of order."""
        reassembler, sorter = ConnectionReassembler(), ExternalSorter(self._resources)
        for records in blocks:
            sorter.add_rows(flows := reassembler.add_flows(records))
            self.row_count += len(flows) - len(records)
            min_pending_time = min(reassembler.min_end_time, compute_event_times(records)[-1])
            yield from sorter.drain_early_blocks(min_pending_time - _ROUNDING_MARGIN_SECONDS)
            if sorter.buffered_bytes > MAX_BUFFERED_BYTES:
                sorter.spill_buffer()
        sorter.add_rows(flows := reassembler.flush())
        self.row_count += len(flows)
        yield from sorter.drain_sorted_blocks()

    def _add_rows(self, key: _StreamKey, rows: pl.DataFrame) -> None:
        if rows.is_empty():
            return
        if key not in self._sorters:
            self._sorters[key] = ExternalSorter(self._resources)
        self._sorters[key].add_rows(rows)
        self.row_count += len(rows)
        if sum(sorter.buffered_bytes for sorter in self._sorters.values()) > MAX_BUFFERED_BYTES:
            max(self._sorters.values(), key=lambda sorter: sorter.buffered_bytes).spill_buffer()

    def _list_keys(self, log_name: str) -> list[_StreamKey]:
        keys = (key for key in self._sorters if key.log_name == log_name)
        return sorted(keys, key=_StreamKey.get_preference)

    def _add_unfinished_connections(self) -> None:
        """Add the last total of each connection that has no final record to the flows."""
        if not (open_keys := self._list_keys(OPEN_CONN)):
            return
        table = OpenConnectionTable()
        for log_name, update_table in (OPEN_CONN, table.add_totals), (CONN, table.discard_finished):
            for key in self._list_keys(log_name):
                for rows in self._sorters[key].iter_unsorted_blocks():
                    update_table(rows)
        _, log_format, is_json = open_keys[0]
        self.add_batch(RecordBatch(CONN, log_format, table.get_last_totals(), is_json))
