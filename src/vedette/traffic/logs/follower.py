"""Flows and events from a live source, with a position from which to resume after a restart."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Empty, Full, Queue
from typing import Any

import polars as pl

from vedette.errors import ErrorCode, InputError
from vedette.progress import format_count, logger
from vedette.traffic.logs.live_logs import LiveLogSet, find_main_log, is_awaiting_logs
from vedette.traffic.logs.pipes import POLL_INTERVAL_SECONDS, StopSignal, is_pipe
from vedette.traffic.logs.protocols import LOG_TYPES
from vedette.traffic.logs.reader import (
    INTERFACE_PREFIX,
    RecordReader,
    get_source_name,
    is_stream_source,
    normalize_source,
)
from vedette.traffic.logs.reorder import ReorderBuffer
from vedette.traffic.logs.schema import NO_FLOWS, LogFormat
from vedette.traffic.logs.sensor import SensorBatch, SensorReader

type ResumePosition = dict[str, Any]

_EMPTY_BATCH = SensorBatch(NO_FLOWS, {})
_CORRUPT_POSITION_ERRORS = (
    KeyError,
    OSError,
    TypeError,
    ValueError,
    AttributeError,
    pl.exceptions.PolarsError,
)
_MAX_SENSOR_DELAY_SECONDS = 3600
"""A sensor writes a flow at its inactivity timeout, which is minutes after its last packet."""


@dataclass(frozen=True, eq=False)
class FollowerUpdate:
    """A `SensorBatch`, which is empty while the source is idle."""

    flows: pl.DataFrame
    events: Mapping[str, pl.DataFrame]
    lag_bytes: int = 0
    export_position: Callable[[], ResumePosition | None] | None = None

    @property
    def position(self) -> ResumePosition | None:
        """The position after this update, which must be the follower's latest.

        It serializes the buffered records, so read it only to save it.
        """
        return self.export_position() if self.export_position else None


def follow_log(
    source: str | os.PathLike[str],
    position: ResumePosition | None = None,
    once: bool = False,
    stop_signal: StopSignal | None = None,
) -> LogFollower:
    """Follow a source until `stop_signal`. A pipe or a finite source is read to its end.

    Finite input is sorted by event time, and live input passes through a reorder window. Buffered
    records are yielded before iteration ends.
    """
    return LogFollower(normalize_source(source), position, once, stop_signal or StopSignal())


def is_live_source(source: str | os.PathLike[str]) -> bool:
    """Return True for a growing log or an interface, which continue after a restart."""
    name = normalize_source(source)
    if is_stream_source(name):
        return name.startswith(INTERFACE_PREFIX)
    return _is_live_path(Path(name))


def _is_live_path(path: Path) -> bool:
    # A log can appear between the first two checks.
    return bool(find_main_log(path) or is_awaiting_logs(path) or find_main_log(path))


class LogFollower:
    def __init__(
        self, source: str, position: ResumePosition | None, once: bool, stop_signal: StopSignal
    ) -> None:
        self.malformed_counts: Counter[str] = Counter()
        self._name = get_source_name(source)
        self._stop_signal = stop_signal
        self._buffer = ReorderBuffer()
        self._has_reported_disorder = False
        self._update_count = 0
        self._reader: SensorReader | RecordReader | LiveLogSet | None = None
        if source.startswith(INTERFACE_PREFIX) or (is_pipe(source) and not once):
            self._reader = RecordReader(self.malformed_counts, LOG_TYPES.values(), stop_signal)
            self._updates = self._follow_stream(self._reader, source)
        elif once or not _is_live_path(Path(source)):
            if not once and Path(source).is_dir():
                logger.warning(f"{source}: contains no growing log, so it is read once.")
            self._reader = SensorReader([source], stop_signal)
            self.malformed_counts = self._reader.malformed_counts
            self._updates = self._read_finite_source(self._reader)
        else:
            self._updates = self._follow_path(Path(source), position)

    @property
    def log_format(self) -> LogFormat | None:
        return self._reader.log_format if self._reader else None

    @property
    def is_finite(self) -> bool:
        """True if all input is read and sorted first. Its updates have no position."""
        return isinstance(self._reader, SensorReader)

    @property
    def late_event_count(self) -> int:
        """The live records that arrived after a later record of their log had been yielded."""
        return self._buffer.late_event_count

    def __iter__(self) -> Generator[FollowerUpdate]:
        return self._updates

    def _read_finite_source(self, reader: SensorReader) -> Generator[FollowerUpdate]:
        with closing(self._iter_in_background(reader)) as batches:
            for batch in batches:
                yield FollowerUpdate(*(batch or _EMPTY_BATCH))

    def _follow_stream(self, reader: RecordReader, source: str) -> Generator[FollowerUpdate]:
        has_records = False
        records = reader.read_stream(source)
        try:
            with closing(self._iter_in_background(records)) as batches:
                for batch in batches:
                    if batch:
                        has_records |= len(batch.rows) > 0
                        self._buffer.add_batch(batch)
                    yield from self._create_updates(self._buffer.release_batches())
        except InputError:
            yield from self._create_updates(self._buffer.release_all())
            raise
        if not has_records and not self._stop_signal.should_stop(is_idle=True):
            raise InputError(
                f"{self._name}: contains no flows or events. {reader.explain_missing_flows()}",
                ErrorCode.EMPTY_INPUT,
            )
        yield from self._create_updates(self._buffer.release_all())
        self._report_late_events()

    def _follow_path(
        self, source_path: Path, position: ResumePosition | None
    ) -> Generator[FollowerUpdate]:
        """Open the logs now if there are any, so that an invalid source fails at once."""
        if main_path := find_main_log(source_path):
            return self._follow_logs(self._open_logs(source_path, main_path, position or {}))
        return self._follow_future_logs(source_path, position)

    def _follow_future_logs(
        self, source_path: Path, position: ResumePosition | None
    ) -> Generator[FollowerUpdate]:
        logger.warning(f"{self._name}: has no log yet. Waiting for Zeek, Suricata or nfcapd.")
        while not (main_path := find_main_log(source_path)):
            # The position must outlast a restart during which the sensor is stopped.
            yield FollowerUpdate(*_EMPTY_BATCH, export_position=lambda: position)
            if self._stop_signal.should_stop(is_idle=True):
                return
            time.sleep(POLL_INTERVAL_SECONDS)
        yield from self._follow_logs(self._open_logs(source_path, main_path, position or {}))

    def _open_logs(
        self, source_path: Path, main_path: Path, position: ResumePosition
    ) -> LiveLogSet:
        try:
            self._buffer = ReorderBuffer(position.get("buffer"))
            self._reader = LiveLogSet(source_path, main_path, position, self.malformed_counts)
        except InputError:
            raise
        except _CORRUPT_POSITION_ERRORS as error:
            raise InputError(
                f"{self._name}: the saved position is corrupt. Delete the state file to start "
                "again.",
                ErrorCode.CORRUPT_FILE,
            ) from error
        return self._reader

    def _follow_logs(self, logs: LiveLogSet) -> Generator[FollowerUpdate]:
        while True:
            # A request to stop is seen before the last read, so what preceded it is read.
            was_stop_requested = self._stop_signal.should_stop(is_idle=True)
            for batch in logs.read_blocks(force_scan=was_stop_requested):
                self._buffer.add_batch(batch)
            if self._stop_signal.should_stop(is_idle=logs.is_idle and was_stop_requested):
                break
            yield from self._create_updates(self._buffer.release_batches(logs.read_time), logs)
            if logs.is_idle:
                time.sleep(POLL_INTERVAL_SECONDS)
        yield from self._create_updates(self._buffer.release_all(), logs)
        self._report_late_events()

    def _create_updates(
        self, batches: Iterator[SensorBatch], logs: LiveLogSet | None = None
    ) -> Iterator[FollowerUpdate]:
        """Wrap each batch, or one empty batch, with the lag and read position of `logs`."""

        def create_update(batch: SensorBatch) -> FollowerUpdate:
            if not logs:
                return FollowerUpdate(*batch)
            self._update_count += 1
            export_position = partial(self._export_position, logs, self._update_count)
            return FollowerUpdate(*batch, logs.lag_bytes, export_position)

        yield create_update(next(batches, _EMPTY_BATCH))
        yield from map(create_update, batches)
        lateness = self._buffer.max_lateness_seconds
        if lateness > _MAX_SENSOR_DELAY_SECONDS and not self._has_reported_disorder:
            self._has_reported_disorder = True
            logger.warning(
                f"{self._name}: a record arrived {lateness:,.0f} s out of time order, which can "
                "hide an attack. To sort a finished log, use --once or `vedette hunt`."
            )

    def _export_position(self, logs: LiveLogSet, update_count: int) -> ResumePosition:
        if update_count != self._update_count:
            raise RuntimeError("The position of an update is available only until the next one.")
        return logs.position | {"buffer": self._buffer.export_state()}

    def _report_late_events(self) -> None:
        if self.late_event_count:
            logger.warning(
                f"{self._name}: analyzed {format_count(self.late_event_count, 'late record')} out "
                f"of time order, by up to {self._buffer.max_lateness_seconds:,.0f} s."
            )

    def _iter_in_background[T](self, items: Iterable[T]) -> Generator[T | None]:
        """Read in a thread, because a stream blocks. Yield None after each idle poll interval."""
        queue: Queue[T | Exception | None] = Queue(maxsize=1)
        consumer_stopped = threading.Event()

        def enqueue_item(item: T | Exception | None) -> bool:
            while not consumer_stopped.is_set():
                with suppress(Full):
                    queue.put(item, timeout=POLL_INTERVAL_SECONDS)
                    return True
            return False

        def read_items() -> None:
            try:
                if all(map(enqueue_item, items)):
                    enqueue_item(None)
            except Exception as error:
                enqueue_item(error)

        thread = threading.Thread(target=read_items, daemon=True)
        thread.start()
        try:
            while True:
                try:
                    item = queue.get(timeout=POLL_INTERVAL_SECONDS)
                except Empty:
                    yield None
                    continue
                if item is None:
                    return
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            consumer_stopped.set()
            thread.join(3 * POLL_INTERVAL_SECONDS)
