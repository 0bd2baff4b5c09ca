"""The flows and protocol events of finite sources, as one stream in event-time order."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from vedette.errors import ErrorCode, InputError
from vedette.traffic.logs.discovery import find_sensor_logs
from vedette.traffic.logs.event_time import drop_earlier_rows
from vedette.traffic.logs.ordering import RowQueue
from vedette.traffic.logs.pipes import StopSignal
from vedette.traffic.logs.prefetch import prefetch_items
from vedette.traffic.logs.protocols import LOG_TYPES
from vedette.traffic.logs.reader import (
    RecordReader,
    get_source_name,
    is_stream_source,
    normalize_source,
)
from vedette.traffic.logs.record_sorter import RecordSorter
from vedette.traffic.logs.schema import NO_FLOWS, LogFormat
from vedette.traffic.logs.sensor_decoder import CONN

BATCH_ROW_COUNT = 1 << 15
_PROGRESS_AFTER_READING = 0.5


class SensorBatch(NamedTuple):
    flows: pl.DataFrame
    """Has `FLOW_SCHEMA`, and is ordered by end time. It can be empty."""

    events: Mapping[str, pl.DataFrame]
    """Non-empty frames by `LOG_TYPES` name, sorted by `ts`, up to the end of the last flow.

    `events["open_conn"]` has `FLOW_SCHEMA`: running totals of open connections, by end time.
    """

    def filter_frames(self, filter_rows: Callable[[pl.DataFrame], pl.DataFrame]) -> SensorBatch:
        """Apply `filter_rows` to each frame, and omit the event types that have no rows left."""
        frames = {name: filter_rows(rows) for name, rows in self.events.items()}
        events = {name: rows for name, rows in frames.items() if len(rows)}
        return SensorBatch(filter_rows(self.flows), events)


class SensorReader:
    """One pass over files, directories, pipes and interfaces that belong to one network.

    All input is read before the first batch, so an interface is read until `stop_signal`. If a file
    is corrupt, the records that were read before it are yielded, and then InputError is raised.
    """

    def __init__(
        self,
        sources: Sequence[str | os.PathLike[str]],
        stop_signal: StopSignal | None = None,
        on_progress: Callable[[float], None] | None = None,
    ) -> None:
        """`on_progress` receives each new `progress`."""
        self._sources = [normalize_source(source) for source in sources]
        self.name = ", ".join(map(get_source_name, self._sources))
        self.stop_signal = stop_signal or StopSignal()
        self.malformed_counts: Counter[str] = Counter()

        self.log_format: LogFormat | None = None
        """The format that has the most flows. It is set before the first batch."""

        self.progress = 0.0
        """From 0 to 1. It counts the bytes read, and in its second half the rows yielded."""

        self._on_progress = on_progress
        self._records = RecordReader(self.malformed_counts, LOG_TYPES.values(), self.stop_signal)

    @property
    def unreadable_logs(self) -> list[str]:
        """A description of each log of which most records were malformed."""
        return self._records.unreadable_logs

    def __iter__(self) -> Iterator[SensorBatch]:
        with RecordSorter() as sorter:
            try:
                self._read_sources(sorter)
            except InputError:
                yield from self._iter_sorted_batches(sorter)
                raise
            if not sorter.row_count and not self.stop_signal.should_stop(is_idle=True):
                raise InputError(
                    f"{self.name}: contains no flows or events. "
                    f"{self._records.explain_missing_flows()}",
                    ErrorCode.EMPTY_INPUT,
                )
            yield from self._iter_sorted_batches(sorter)
        self._set_progress(0, 1, 1)

    def _read_sources(self, sorter: RecordSorter) -> None:
        paths = [source for source in self._sources if not is_stream_source(source)]
        files = find_sensor_logs(paths, LOG_TYPES.values())
        total_bytes = sum(file.byte_count for file in files)
        for batch in prefetch_items(self._records.read_files(files)):
            sorter.add_batch(batch)
            fraction = min(self._records.read_byte_count / total_bytes, 1)
            self._set_progress(0, _PROGRESS_AFTER_READING, fraction)
        for source in filter(is_stream_source, self._sources):
            for batch in self._records.read_stream(source):
                sorter.add_batch(batch)

    def _iter_sorted_batches(self, sorter: RecordSorter) -> Iterator[SensorBatch]:
        queues = {name: RowQueue(blocks) for name, blocks in sorter.drain_logs().items()}
        self.log_format = sorter.log_format
        yielded_count = 0
        with closing(prefetch_items(iter(partial(_pop_batch, queues), None))) as batches:
            while not self._should_stop_early() and (batch := next(batches, None)):
                yielded_count += len(batch.flows) + sum(map(len, batch.events.values()))
                fraction = yielded_count / sorter.row_count
                self._set_progress(_PROGRESS_AFTER_READING, 1, fraction)
                yield batch

    def _should_stop_early(self) -> bool:
        """Records from a pipe or an interface cannot be read again, so a stop never drops them."""
        return self.stop_signal.should_stop() and not any(map(is_stream_source, self._sources))

    def _set_progress(self, start: float, end: float, fraction: float) -> None:
        self.progress = max(self.progress, start + (end - start) * fraction)
        if self._on_progress:
            self._on_progress(self.progress)


def read_batches(paths: Sequence[str], start_time: float | None) -> Iterator[SensorBatch]:
    """Yield the records since `start_time`, or all of them if it is None."""
    for batch in SensorReader(paths):
        yield batch.filter_frames(partial(drop_earlier_rows, start_time=start_time))


def _pop_batch(queues: Mapping[str, RowQueue]) -> SensorBatch | None:
    """Remove about `BATCH_ROW_COUNT` rows. The boundary depends only on the rows' times."""
    times = {
        name: queue.peek_times(BATCH_ROW_COUNT)[:BATCH_ROW_COUNT] for name, queue in queues.items()
    }
    if not any(map(len, times.values())):
        return None
    all_times = np.concatenate(list(times.values()))
    last_index = min(len(all_times), BATCH_ROW_COUNT) - 1
    max_time = np.partition(all_times, last_index)[last_index]
    flows = NO_FLOWS
    if flow_count := int(np.searchsorted(times.get(CONN, []), max_time, side="right")):
        flows = queues[CONN].pop_rows(flow_count).rechunk()
        max_time = times[CONN][flow_count - 1]
    events = {
        name: rows.rechunk()
        for name, queue in queues.items()
        if name != CONN and len(rows := queue.pop_until(max_time))
    }
    return SensorBatch(flows, events)
