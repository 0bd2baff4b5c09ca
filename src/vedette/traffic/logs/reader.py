"""Readers of logs, captures, directories, pipes and interfaces, in input order."""

import os
from codecs import BOM_UTF8
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from io import BufferedIOBase
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from vedette.errors import ErrorCode, InputError
from vedette.io.streams import BLOCK_BYTES, open_binary_input
from vedette.progress import logger
from vedette.traffic.capture import create_meter
from vedette.traffic.logs import netflow
from vedette.traffic.logs.discovery import (
    LogFile,
    detect_log_format,
    find_sensor_logs,
    list_flow_logs,
    raise_capture_ratio_limit,
    read_decompressed_prefix,
    walk_candidate_files,
)
from vedette.traffic.logs.duplicates import OpenConnectionTable
from vedette.traffic.logs.log_type import LogType
from vedette.traffic.logs.parallel_decoding import decode_blocks
from vedette.traffic.logs.pipes import (
    STDIN_SOURCE,
    ReadInterruptedError,
    StopSignal,
    is_pipe,
    open_pipe,
)
from vedette.traffic.logs.prefetch import prefetch_items
from vedette.traffic.logs.record_sorter import RecordSorter
from vedette.traffic.logs.registry import detect_binary_format
from vedette.traffic.logs.schema import (
    NO_FLOWS,
    LogFormat,
    NoPacketsError,
    select_unreadable_counts,
)
from vedette.traffic.logs.sensor_decoder import CONN, OPEN_CONN, RecordBatch, SensorDecoder
from vedette.traffic.logs.truncation import iter_log_blocks

if TYPE_CHECKING:
    from vedette.traffic.capture.meter import FlowMeter

INTERFACE_PREFIX = "iface:"
_READ_BYTES = 2 * BLOCK_BYTES
_JSON_SIZE_RATIO = 2
"""JSON records are larger, and each block has a fixed cost. Larger blocks cost too much memory."""

_MIN_BATCH_FLOW_COUNT = 12_000
"""Amortizes the cost per batch, and lets the first batch estimate the home network."""

_BIDIRECTIONAL_FORMATS = ("zeek", "suricata", "capture", "argus")
_CONCATENABLE_FORMATS = ("zeek", "suricata")
"""Consecutive files of these formats are decoded together, because each block has a fixed cost."""


def get_source_name(source: str) -> str:
    return "standard input" if source == STDIN_SOURCE else source


def normalize_source(source: str | os.PathLike[str]) -> str:
    text = os.fspath(source)
    return str(Path(text).expanduser()) if text.startswith("~") else text


def is_stream_source(source: str) -> bool:
    return source.startswith(INTERFACE_PREFIX) or is_pipe(source)


def is_flow_source(source: object) -> bool:
    """Return True if `source` is for `open_flows`. A stream is not inspected, and always is."""
    if not isinstance(source, str | os.PathLike):
        return False
    if is_stream_source(normalize_source(source)):
        return True
    path = Path(normalize_source(source))
    for file_path in walk_candidate_files(path) if path.is_dir() else [path]:
        with suppress(InputError):
            if detect_log_format(read_decompressed_prefix(file_path)):
                return True
    return False


def open_flows(
    source: str | os.PathLike[str],
    in_time_order: bool = False,
    on_progress: Callable[[float], None] | None = None,
) -> FlowLog:
    """Open a log, a capture, a directory of them, `-` for standard input, or `iface:NAME`."""
    reader = FlowReader(normalize_source(source), in_time_order=in_time_order)
    reader.on_progress = on_progress or reader.on_progress
    return FlowLog(reader)


class RecordReader:
    """Reads the flows and the events of `log_types` from files and streams, in input order."""

    def __init__(
        self,
        malformed_counts: Counter[str],
        log_types: Collection[LogType],
        stop_signal: StopSignal,
    ) -> None:
        self.log_format: LogFormat | None = None
        """The format of the last flow log that was detected, even if it has no flows."""

        self.read_byte_count = 0
        """Of files, before decompression."""

        self.unreadable_logs: list[str] = []
        """A description of each log of which most records were malformed."""

        self._malformed_counts = malformed_counts
        self._log_types = log_types
        self._stop_signal = stop_signal
        self._meter: FlowMeter | None = None
        self._capture_events: deque[RecordBatch] = deque()

    def read_files(self, files: Iterable[LogFile]) -> Iterator[RecordBatch]:
        for kind, group in groupby(files, lambda file: file.kind):
            similar_files = list(group)
            decoder = SensorDecoder(self._malformed_counts, self._log_types, kind.log_name)
            if kind.log_format in _CONCATENABLE_FORMATS and kind.is_concatenable:
                batches = self._read_concatenated_files(similar_files, decoder)
            else:
                batches = self._read_separate_files(similar_files, decoder)
            for batch in self._check_readability(batches, str(similar_files[0].path)):
                yield batch
                if self._stop_signal.should_stop():
                    return
            yield from self._flush_meter()

    def read_stream(self, source: str) -> Iterator[RecordBatch]:
        name = get_source_name(source)
        decoder = SensorDecoder(self._malformed_counts, self._log_types)
        if source.startswith(INTERFACE_PREFIX):
            interface_name = source.removeprefix(INTERFACE_PREFIX)
            flows = self._open_meter().read_interface(interface_name, self._stop_signal)
            yield from self._add_capture_events(flows)
        else:
            with (
                suppress(ReadInterruptedError),
                open_pipe(source, name, self._stop_signal) as stream,
            ):
                yield from self._check_readability(self._decode_stream(stream, name, decoder), name)
        yield from self._flush_meter()

    def explain_missing_flows(self) -> str:
        if self._malformed_counts:
            reasons = ", ".join(
                f"{reason} ({count:,})" for reason, count in self._malformed_counts.most_common(3)
            )
            return f"Malformed records: {reasons}. Check the sensor's output settings."
        if self.log_format == "suricata":
            return "Add `flow` to the types of eve-log in suricata.yaml."
        return "Specify a log that has at least one flow record."

    def _check_readability(
        self, batches: Iterator[RecordBatch], name: str
    ) -> Iterator[RecordBatch]:
        """Yield `batches`, and add the log to `unreadable_logs` if most records are malformed."""
        previous_counts = self._malformed_counts.copy()
        row_counts: Counter[str] = Counter()
        for batch in batches:
            row_counts[batch.log_name] += len(batch.rows)
            yield batch
        counts = select_unreadable_counts(self._malformed_counts - previous_counts)
        if self._meter or not counts:  # A capture's counts are of packets, and not of records.
            return
        reason = counts.most_common(1)[0][0]
        # Only flows lack required fields, and the events in the same stream must not hide that.
        row_count = row_counts[CONN] if reason.startswith("missing ") else row_counts.total()
        if counts.total() > row_count:
            self.unreadable_logs.append(
                f"{name}: {counts.total():,} of {counts.total() + row_count:,} records are "
                f"unreadable ({reason})"
            )

    def _read_concatenated_files(
        self, files: list[LogFile], decoder: SensorDecoder
    ) -> Iterator[RecordBatch]:
        name = str(files[0].path)
        if files[0].kind.log_name == CONN:
            self.log_format = files[0].kind.log_format
        block_size = _READ_BYTES * (1 if files[0].kind.syntax == "zeek" else _JSON_SIZE_RATIO)
        truncation_counts: Counter[str] = Counter()  # Separate, because another thread counts them.
        blocks: Iterator[bytes] = chain.from_iterable(
            self._iter_text_blocks(file, block_size, truncation_counts) for file in files
        )
        try:
            blocks = prefetch_items(_coalesce_blocks(blocks, block_size))
            yield from decode_blocks(decoder, blocks, name)
        finally:
            self._malformed_counts.update(truncation_counts)
        yield from decoder.feed_bytes(b"", name, is_final=True)

    def _iter_text_blocks(
        self, file: LogFile, block_size: int, truncation_counts: Counter[str]
    ) -> Iterator[bytes]:
        """Yield the content of `file`, such that the content of another file can follow it."""
        start_count = self.read_byte_count
        with open_binary_input(file.path) as stream:
            block = b""
            blocks = iter_log_blocks(stream, str(file.path), block_size, truncation_counts)
            for index, block in enumerate(blocks):
                self.read_byte_count = start_count + _get_file_offset(stream)
                yield block if index else block.lstrip(b"\0").removeprefix(BOM_UTF8)
            if not block.endswith(b"\n"):
                yield b"\n"

    def _read_separate_files(
        self, files: Iterable[LogFile], decoder: SensorDecoder
    ) -> Iterator[RecordBatch]:
        for file in files:
            start_count = self.read_byte_count
            try:
                with open_binary_input(file.path) as stream:
                    for batch in self._decode_stream(stream, str(file.path), decoder):
                        self.read_byte_count = start_count + _get_file_offset(stream)
                        yield batch
            except NoPacketsError:
                if not file.is_in_directory:
                    raise
                logger.warning(f"{file.path}: skipped, because it contains no complete packet.")
            self.read_byte_count = start_count + file.byte_count

    def _decode_stream(
        self,
        stream: BufferedIOBase,
        name: str,
        decoder: SensorDecoder,
    ) -> Iterator[RecordBatch]:
        binary_format = detect_binary_format(stream.peek(4))  # type: ignore[attr-defined]
        if binary_format == "capture":
            raise_capture_ratio_limit(stream)
            yield from self._add_capture_events(self._open_meter().read_stream(stream, name))
            return
        if binary_format == "nfdump":
            blocks = netflow.convert_nfcapd_to_csv(stream, name)
        else:
            blocks = iter_log_blocks(stream, name, _READ_BYTES, self._malformed_counts)
        for block in chain(blocks, [b""]):
            batches = decoder.feed_bytes(block, name, is_final=not block)
            self.log_format = decoder.log_format or self.log_format
            yield from batches

    def _open_meter(self) -> FlowMeter:
        """Return the one meter of all captures, so that a connection can span several files."""
        self.log_format = "capture"
        log_names = {log_type.name for log_type in self._log_types}

        def add_events(log_name: str, events: pl.DataFrame) -> None:
            if log_name in log_names:
                self._capture_events.append(RecordBatch(log_name, "capture", events))

        self._meter = self._meter or create_meter(
            self._malformed_counts, on_events=add_events if log_names else None
        )
        return self._meter

    def _add_capture_events(self, flow_batches: Iterable[pl.DataFrame]) -> Iterator[RecordBatch]:
        """Yield each of the meter's batches after the events that preceded it."""
        for flows in chain(flow_batches, [NO_FLOWS]):
            while self._capture_events:
                yield self._capture_events.popleft()
            yield RecordBatch(CONN, "capture", flows)

    def _flush_meter(self) -> Iterator[RecordBatch]:
        if self._meter:
            yield from self._add_capture_events(self._meter.flush())
            self._meter = None


def _get_file_offset(stream: BufferedIOBase) -> int:
    return os.lseek(stream.fileno(), 0, os.SEEK_CUR)


def _coalesce_blocks(blocks: Iterator[bytes], block_size: int) -> Iterator[bytes]:
    """Join small blocks. Buffered bytes are yielded before an InputError propagates."""
    buffered_blocks, byte_count = [], 0
    try:
        for block in blocks:
            buffered_blocks.append(block)
            if (byte_count := byte_count + len(block)) >= block_size:
                yield b"".join(buffered_blocks)
                buffered_blocks, byte_count = [], 0
    except InputError:
        yield b"".join(buffered_blocks)
        raise
    yield b"".join(buffered_blocks)


class FlowReader:
    """One pass over the flows of a source. `log_format` is set before the first is yielded.

    With `in_time_order`, the flows are those of `SensorReader`. Otherwise each record is one flow,
    in input order, with two exceptions. NetFlow's one-way records are still sorted and reassembled,
    and of a connection's running totals only the last is a flow, if there is no final record.
    """

    def __init__(
        self,
        source: str,
        malformed_counts: Counter[str] | None = None,
        stop_signal: StopSignal | None = None,
        in_time_order: bool = False,
    ) -> None:
        self.source = source
        self.in_time_order = in_time_order
        self.stop_signal = stop_signal or StopSignal()
        self.name = get_source_name(source)
        self.malformed_counts: Counter[str] = (
            Counter() if malformed_counts is None else malformed_counts
        )
        self.log_format: LogFormat | None = None
        self.on_progress: Callable[[float], None] = lambda fraction: None
        """Receives the completed fraction of a pass in time order. Sorting is its first half."""
        self._records = RecordReader(self.malformed_counts, (), self.stop_signal)
        self._total_bytes = 0

    def __iter__(self) -> Iterator[pl.DataFrame]:
        flow_count = 0
        batches = filter(len, self._iter_flows())
        for batch in batches if is_stream_source(self.source) else _coalesce_batches(batches):
            flow_count += len(batch)
            yield batch
        if not flow_count and not self.stop_signal.should_stop(is_idle=True):
            raise InputError(
                f"{self.name}: contains no flows. {self._records.explain_missing_flows()}",
                ErrorCode.EMPTY_INPUT,
            )

    def _iter_flows(self) -> Iterator[pl.DataFrame]:
        open_connections = OpenConnectionTable()
        with RecordSorter() as sorter:
            for batch in self._read_records():
                self.log_format = batch.log_format
                if self.in_time_order or batch.log_format not in _BIDIRECTIONAL_FORMATS:
                    sorter.add_batch(batch)
                    if self._total_bytes:
                        self.on_progress(self._records.read_byte_count / self._total_bytes / 2)
                elif batch.log_name == OPEN_CONN:
                    open_connections.add_totals(batch.rows)
                else:
                    open_connections.discard_finished(batch.rows)
                    yield batch.rows
            yield open_connections.get_last_totals()
            logs = sorter.drain_logs()
            self.log_format = sorter.log_format or self.log_format
            flow_count = 0
            for flows in logs.get(CONN, ()):
                flow_count += len(flows)
                self.on_progress((1 + flow_count / max(sorter.row_count, flow_count, 1)) / 2)
                yield flows

    def _read_records(self) -> Iterator[RecordBatch]:
        if is_stream_source(self.source):
            return self._records.read_stream(self.source)
        if self.in_time_order:
            files = find_sensor_logs([self.source], ())
            self._total_bytes = sum(file.byte_count for file in files)
            return self._records.read_files(files)
        files = list_flow_logs(self.source)
        batches = self._records.read_files(files)
        has_both_syntaxes = {"zeek", "zeek-json"} <= {file.kind.syntax for file in files}
        return _drop_repeated_uids(batches) if has_both_syntaxes else batches


def _drop_repeated_uids(batches: Iterator[RecordBatch]) -> Iterator[RecordBatch]:
    """Drop the second record of each flow that Zeek wrote as both TSV and JSON."""
    unmatched_uids: dict[bool, set[str]] = defaultdict(set)
    for batch in batches:
        if batch.log_name != CONN:
            yield batch
            continue
        uids = set(batch.rows["uid"].drop_nulls())
        repeated_uids = uids & unmatched_uids[not batch.is_json]
        unmatched_uids[not batch.is_json] -= repeated_uids
        unmatched_uids[batch.is_json] |= uids - repeated_uids
        is_repeated = pl.col("uid").is_in(list(repeated_uids), nulls_equal=True)
        yield batch._replace(rows=batch.rows.filter(~is_repeated))


def _coalesce_batches(batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Join small batches. Buffered flows are yielded before an InputError propagates."""
    buffered_flows = NO_FLOWS
    try:
        for batch in batches:
            if len(buffered_flows := buffered_flows.vstack(batch)) >= _MIN_BATCH_FLOW_COUNT:
                yield buffered_flows.rechunk()
                buffered_flows = NO_FLOWS
    except InputError:
        if len(buffered_flows):
            yield buffered_flows.rechunk()
        raise
    if len(buffered_flows):
        yield buffered_flows.rechunk()


class FlowLog:
    """A source that is known to contain flows. Unless it is a pipe, it can be read repeatedly."""

    def __init__(self, reader: FlowReader) -> None:
        self.name = reader.name
        self.malformed_counts = reader.malformed_counts
        self._source = reader.source
        self._in_time_order = reader.in_time_order
        batches = iter(reader)
        # Reading the first batch detects the format, and rejects an empty source early.
        self._first_pass_batches: Iterator[pl.DataFrame] | None = chain([next(batches)], batches)
        assert reader.log_format
        self.log_format: LogFormat = reader.log_format

    def iter_batches(self) -> Iterator[pl.DataFrame]:
        """Yield the flows. A later call rereads, and resets `malformed_counts`."""
        batches = self._first_pass_batches
        self._first_pass_batches = None
        if batches is not None:
            return batches
        if is_pipe(self._source):
            raise InputError(
                f"{self.name}: a pipe can be read only once. Save it to a file first.",
                ErrorCode.UNREADABLE_FILE,
            )
        self.malformed_counts.clear()
        return iter(
            FlowReader(self._source, self.malformed_counts, in_time_order=self._in_time_order)
        )
