"""A total order of records by event time, and an external sort with bounded memory."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import polars as pl

from vedette.io.files import translate_write_errors
from vedette.section import Array
from vedette.traffic.logs.event_time import compute_event_times
from vedette.traffic.logs.spill_format import BlockLayout, decode_block, encode_block

BLOCK_ROW_COUNT = 1 << 15
MAX_MERGED_RUN_COUNT = 8
"""A merge keeps up to two blocks of each run in memory."""

_MAX_RECHUNK_RATIO = 4
"""A gather from several chunks costs as much as copying this many rows for each gathered row."""


class _SpilledBlock(NamedTuple):
    offset: int
    byte_count: int
    min_time: float
    max_time: float
    layout: BlockLayout


type _SpilledRun = list[_SpilledBlock]


def sort_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Sort by event time, then by content, so that the result is independent of the input order."""
    times = compute_event_times(rows)
    order = _compute_sort_order(times)
    return _gather_in_total_order(rows, order, times[order])


def iter_sorted_blocks(rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield `sort_rows(rows)` in blocks. Each chunk of `rows` is released after its last use."""
    times = compute_event_times(rows)
    order = _compute_sort_order(times)
    times = times[order]
    # A block includes all rows that have its last time.
    last_times = np.append(times[BLOCK_ROW_COUNT - 1 :: BLOCK_ROW_COUNT], times[-1:])
    ends = np.unique(np.searchsorted(times, last_times, side="right"))
    starts = np.append(0, ends)[:-1]
    first_used_indices = np.minimum.accumulate(np.minimum.reduceat(order, starts)[::-1])[::-1]
    offset = 0
    for start, end, first_used_index in zip(starts, ends, first_used_indices.tolist(), strict=True):
        rows, offset = rows.slice(first_used_index - offset), first_used_index
        indices = order[start:end] - offset
        block = _gather_in_total_order(rows.head(int(indices.max()) + 1), indices, times[start:end])
        yield from block.iter_slices(2 * BLOCK_ROW_COUNT)


def _compute_sort_order(times: Array) -> Array:
    # A stable sort is the fastest on nearly sorted input.
    return np.argsort(times, kind="stable").astype(np.uint32)


def _gather_in_total_order(rows: pl.DataFrame, indices: Array, sorted_times: Array) -> pl.DataFrame:
    """Return the rows at `indices`, with those that have equal times sorted by content."""
    equals_next = sorted_times[:-1] == sorted_times[1:]
    if equals_next.any():
        is_tied = np.append(equals_next, False) | np.append(False, equals_next)
        tied_indices = indices[is_tied]
        tied_rows = _gather_rows(rows, tied_indices).with_columns(_time=sorted_times[is_tied])
        tie_order = tied_rows.select(pl.arg_sort_by("_time", *rows.columns)).to_series()
        indices[is_tied] = tied_indices[tie_order.to_numpy()]
    return _gather_rows(rows, indices)


def _gather_rows(rows: pl.DataFrame, indices: Array) -> pl.DataFrame:
    if len(indices) and (np.diff(indices) == 1).all():
        return rows.slice(int(indices[0]), len(indices))
    if len(rows) <= _MAX_RECHUNK_RATIO * len(indices):
        rows = rows.rechunk()
    return rows[indices]


class RowQueue:
    """The unconsumed rows of a sorted stream of blocks, which is read on demand."""

    def __init__(self, blocks: Iterable[pl.DataFrame]) -> None:
        self._blocks = filter(len, blocks)
        self._rows = pl.DataFrame()
        self._times: Array = np.empty(0)

    def peek_times(self, min_row_count: int) -> Array:
        """Return the times of the next rows: at least `min_row_count`, unless the stream ends."""
        while len(self._times) < min_row_count and self._read_block():
            pass
        return self._times

    def pop_rows(self, row_count: int) -> pl.DataFrame:
        """Remove and return the first `row_count` of the rows that `peek_times` returned."""
        rows = self._rows.head(row_count)
        self._rows, self._times = self._rows.slice(row_count), self._times[row_count:]
        return rows

    def pop_until(self, max_time: float) -> pl.DataFrame:
        """Remove and return all rows whose time is at most `max_time`."""
        while (not len(self._times) or self._times[-1] <= max_time) and self._read_block():
            pass
        return self.pop_rows(int(np.searchsorted(self._times, max_time, side="right")))

    def _read_block(self) -> bool:
        if (block := next(self._blocks, None)) is None:
            return False
        self._rows = self._rows.vstack(block) if len(self._rows) else block
        self._times = np.append(self._times, compute_event_times(block))
        return True


def merge_sorted_streams(streams: Sequence[Iterator[pl.DataFrame]]) -> Iterator[pl.DataFrame]:
    """Merge streams of blocks that are each in the order of `sort_rows`."""
    if len(streams) == 1:
        yield from streams[0]
        return
    queues = [RowQueue(stream) for stream in streams]
    while queues := [queue for queue in queues if len(queue.peek_times(1))]:
        max_time = min(queue.peek_times(1)[-1] for queue in queues)
        parts = [
            queue.pop_until(max_time) for queue in queues if queue.peek_times(1)[0] <= max_time
        ]
        yield parts[0] if len(parts) == 1 else sort_rows(pl.concat(parts))


class ExternalSorter:
    """Sorts the rows of one log, in memory or through runs in a temporary file.

    Only its owner can open the file. It has no name, so no log data remains after a crash.
    """

    def __init__(self, resources: ExitStack) -> None:
        """`resources` closes the temporary file."""
        self.buffered_bytes = 0
        self._resources = resources
        self._buffered_frames: list[pl.DataFrame] = []
        self._runs: list[_SpilledRun] = []
        self._file: IO[bytes] | None = None
        self._block_buffer = BytesIO()  # Reused, since page faults double the cost of a new one.

    def add_rows(self, rows: pl.DataFrame) -> None:
        if len(rows):
            self._buffered_frames.append(rows)
            self.buffered_bytes += int(rows.estimated_size())

    def spill_buffer(self) -> None:
        """Move the buffered rows to the temporary file.

        Each block extends the first run that it follows, so nearly sorted input forms few runs.
        """
        for block in map(self._write_block, self._drain_buffer()):
            if run := next((run for run in self._runs if run[-1].max_time < block.min_time), None):
                run.append(block)
            else:
                self._runs.append([block])

    def drain_early_blocks(self, max_time: float) -> Iterator[pl.DataFrame]:
        """Remove and yield the rows before `max_time`, in order. No such row may be added later.

        They are retained instead if rows were spilled, or while most rows would be sorted twice.
        """
        if self._runs or not self._buffered_frames:
            return
        rows = pl.concat(self._buffered_frames, rechunk=False)
        early_count = int(np.count_nonzero(compute_event_times(rows) < max_time))
        if 2 * early_count > len(rows):
            rows = sort_rows(rows)
            self._buffered_frames, self.buffered_bytes = [], 0
            self.add_rows(rows.slice(early_count))
            yield rows.head(early_count)

    def iter_unsorted_blocks(self) -> Iterator[pl.DataFrame]:
        yield from self._buffered_frames
        for run in self._runs:
            yield from self._read_run(run)

    def drain_sorted_blocks(self) -> Iterator[pl.DataFrame]:
        """Return all rows in the order of `sort_rows`. Call this once, after adding them."""
        if not self._runs:
            return self._drain_buffer()
        self.spill_buffer()
        while (excess_count := len(self._runs) - MAX_MERGED_RUN_COUNT) > 0:
            run_count = min(excess_count + 1, MAX_MERGED_RUN_COUNT)
            merged_run = list(map(self._write_block, self._merge_runs(self._runs[:run_count])))
            self._runs = [*self._runs[run_count:], merged_run]
        return self._merge_runs(self._runs)

    def _drain_buffer(self) -> Iterator[pl.DataFrame]:
        if not self._buffered_frames:
            return iter(())
        frames, self._buffered_frames, self.buffered_bytes = self._buffered_frames, [], 0
        return iter_sorted_blocks(pl.concat(frames, rechunk=False))

    def _merge_runs(self, runs: Sequence[_SpilledRun]) -> Iterator[pl.DataFrame]:
        return merge_sorted_streams([self._read_run(run) for run in runs])

    def _write_block(self, rows: pl.DataFrame) -> _SpilledBlock:
        self._block_buffer.seek(0)
        layout = encode_block(rows, self._block_buffer)
        with translate_write_errors(Path(tempfile.gettempdir())):
            self._file = self._file or self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            offset = self._file.seek(0, 2)
            byte_count = self._file.write(
                self._block_buffer.getbuffer()[: self._block_buffer.tell()]
            )
            self._file.flush()
        times = compute_event_times(rows)
        return _SpilledBlock(offset, byte_count, times[0], times[-1], layout)

    def _read_run(self, run: _SpilledRun) -> Iterator[pl.DataFrame]:
        assert self._file
        for block in run:
            self._file.seek(block.offset)
            yield decode_block(self._file.read(block.byte_count), block.layout)
