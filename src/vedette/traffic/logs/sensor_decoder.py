"""Decoding of a sensor's log, which can mix record types, to flows and protocol events."""

import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import polars as pl

from vedette.traffic.logs.decoder import LogDecoder
from vedette.traffic.logs.event_parser import (
    EVE_TYPE_PATTERN,
    ZEEK_PATH_PATTERN,
    EventParser,
    is_zeek_header_match,
    match_zeek_json_keys,
)
from vedette.traffic.logs.headerless import has_zeek_rows, iter_protocol_rows, match_conn_rows
from vedette.traffic.logs.json_scanner import try_find_in_every_line
from vedette.traffic.logs.line_buffer import LineBuffer
from vedette.traffic.logs.log_type import LogType
from vedette.traffic.logs.parser import split_lines
from vedette.traffic.logs.protocols import LOG_TYPES
from vedette.traffic.logs.registry import SNIFF_BYTES, UnknownLogFormatError, detect_parser_name
from vedette.traffic.logs.schema import LogFormat
from vedette.traffic.logs.zeek import ZeekHeaderParser

CONN = "conn"
OPEN_CONN = "open_conn"
FLOW_LOG_NAMES = (CONN, OPEN_CONN)
OPEN_CONN_PATHS = ("open_conn", "conn_long")
"""The Zeek logs of the running totals of open connections."""

_OPEN_CONN_PATH_PATTERN = rf'"(?:_path|@stream)"\s*:\s*"(?:{"|".join(OPEN_CONN_PATHS)})"'
_FLOW_LINE_PATTERN = r'"event_type"\s*:\s*"flow"|"conn_state"\s*:'
_PATH_SEARCH_BYTES = 4096


class RecordBatch(NamedTuple):
    """Records of one log, in input order."""

    log_name: str
    """`CONN`, `OPEN_CONN`, or a key of `LOG_TYPES`."""

    log_format: LogFormat

    rows: pl.DataFrame
    """EVE events also have the columns of `TRANSACTION_SCHEMA`."""

    is_json: bool = False


class SensorDecoder:
    """Decodes consecutive logs, split at any byte offsets, in one pass for all record types.

    Each Zeek TSV section is routed by its header, and each JSON line by its type or keys. Other
    content goes to a `LogDecoder`.
    """

    def __init__(
        self,
        malformed_counts: Counter[str],
        log_types: Collection[LogType],
        log_name: str = CONN,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        """`log_name` is what the file is known to contain. `log_types` are the events to read."""
        state = dict(state or {})
        self._malformed_counts = malformed_counts
        self._log_types = log_types
        self._flow_log_name = OPEN_CONN if log_name == OPEN_CONN else CONN
        self._has_other_logs: bool = state.get("other_logs", log_name not in FLOW_LOG_NAMES)
        self._is_json = False
        self._lines = LineBuffer(malformed_counts, state)
        self._header = ZeekHeaderParser(malformed_counts, state.get("header", {}))
        # The inner decoders get complete, unwrapped lines.
        conn_state = state | LineBuffer(malformed_counts, {}).state
        conn_state["pending"] = state.get("undetected", "")
        self._unrecognized_prefix = None if conn_state["pending"] else self._lines.pending_bytes
        """The first bytes, for as long as they contain no record. Envelopes can be all there is."""
        self._flow_decoders = {
            CONN: LogDecoder(malformed_counts, conn_state),
            OPEN_CONN: LogDecoder(malformed_counts, state.get(OPEN_CONN)),
        }

    @property
    def state(self) -> dict[str, Any]:
        """JSON-serializable data from which a new decoder resumes. It extends `LogDecoder`'s."""
        conn_state = self._flow_decoders[CONN].state
        open_decoder = self._flow_decoders[OPEN_CONN]
        return {
            **conn_state,
            **self._lines.state,
            "undetected": conn_state["pending"],
            "header": dict(self._header.state),
            "other_logs": self._has_other_logs,
            OPEN_CONN: open_decoder.state if open_decoder.log_format else None,
        }

    @property
    def log_format(self) -> LogFormat | None:
        """The format of the flows, once it is detected."""
        return self._flow_decoders[CONN].log_format or self._flow_decoders[OPEN_CONN].log_format

    def feed_bytes(
        self, data: bytes, source_name: str, is_final: bool = False
    ) -> list[RecordBatch]:
        """Return the records of the lines that `data` completes. `is_final` ends a file."""
        batches: list[RecordBatch] = []
        if text := self._lines.extract_lines(data, is_final).removeprefix(BOM_UTF8):
            self._unrecognized_prefix = None
            self._is_json = self._contains_json_lines(text)
            decode_text = self._decode_json_lines if self._is_json else self._decode_sections
            batches += decode_text(text, source_name)
        elif self._unrecognized_prefix is not None and not self._is_format_known:
            self._unrecognized_prefix = (self._unrecognized_prefix + data).lstrip(b"\0")[
                :SNIFF_BYTES
            ]
            detect_parser_name(self._unrecognized_prefix, source_name, is_final)
        if is_final:
            for log_name, decoder in self._flow_decoders.items():
                if decoder.log_format or (log_name == self._flow_log_name and not self.log_format):
                    batches += self._decode_flows(log_name, b"", source_name, is_final=True)
        return [batch for batch in batches if len(batch.rows)]

    def get_context(self) -> object:
        """Return a value that `feed_bytes` changes unless its result is independent of position."""
        flow_contexts = [decoder.get_context() for decoder in self._flow_decoders.values()]
        own_context = self._lines.state, self._has_other_logs, self._unrecognized_prefix
        return flow_contexts, dict(self._header.state), own_context

    def create_fork(self) -> SensorDecoder:
        """Return a decoder that has the same context and its own counts, for another thread."""
        fork = SensorDecoder(Counter(), self._log_types, self._flow_log_name, self.state)
        fork._unrecognized_prefix = self._unrecognized_prefix
        for name, decoder in self._flow_decoders.items():
            fork._flow_decoders[name] = decoder.create_fork(fork._malformed_counts)
        return fork

    def try_merge_fork(self, fork: SensorDecoder) -> bool:
        """Add the counts of `fork`, unless its context differs."""
        if fork.get_context() != self.get_context():
            return False
        self._malformed_counts.update(fork._malformed_counts)
        for name, decoder in self._flow_decoders.items():
            decoder.merge_fork(fork._flow_decoders[name])
        return True

    def discard_partial_line(self) -> None:
        """Drop the incomplete last line of a file that was truncated or lost."""
        self._lines.discard_partial_line()
        for decoder in self._flow_decoders.values():
            decoder.discard_partial_line()

    @property
    def _is_format_known(self) -> bool:
        return self._has_other_logs or self.log_format is not None

    def _contains_json_lines(self, text: bytes) -> bool:
        if is_json_line(text):
            return True
        # The first line can be corrupt. In a TSV log, a later JSON line is the corrupt one.
        is_tsv = self._header.state or text.startswith(b"#")
        return not is_tsv and b"{" in text and b'\n{"' in text

    def _decode_sections(self, text: bytes, source_name: str) -> Iterator[RecordBatch]:
        """Decode consecutive sections with equal headers together, such as hourly files."""
        sections: list[tuple[ZeekHeaderParser, bytes, list[bytes]]] = []
        for directives, rows in split_sections(text):
            self._header = parse_directives(directives, self._header)
            if not sections or sections[-1][0].state != self._header.state:
                sections.append((self._header, directives, []))
            sections[-1][2].append(rows)
        for header, directives, row_blocks in sections:
            if not (header.state or directives) and has_zeek_rows(row_blocks[0]):
                yield from self._decode_headerless_rows(b"".join(row_blocks), source_name)
                continue
            log_name = identify_tsv_log(header, self._flow_log_name)
            if log_name in FLOW_LOG_NAMES:
                content = b"".join([directives, *row_blocks] if directives else row_blocks)
                yield from self._decode_flows(log_name, content, source_name)
                continue
            self._has_other_logs = True
            for log_type in self._log_types:
                if log_type.name == log_name and any(row_blocks):
                    parser = EventParser(log_type, self._malformed_counts, header.state)
                    events = parser.parse_zeek_tsv_block(b"".join(row_blocks))
                    yield RecordBatch(log_type.name, "zeek", events)

    def _decode_headerless_rows(self, text: bytes, source_name: str) -> Iterator[RecordBatch]:
        """Route each row by its values, because a shipper can interleave the rows of all logs."""
        lines = split_lines(text)
        is_flow = match_conn_rows(lines)
        unknown_count = len(other_lines := lines.filter(~is_flow))
        for log_name, header_state, rows in iter_protocol_rows(other_lines):
            self._has_other_logs = True
            unknown_count -= len(rows)
            for log_type in self._log_types:
                if log_type.name == log_name:
                    parser = EventParser(log_type, self._malformed_counts, header_state)
                    yield RecordBatch(log_name, "zeek", parser.parse_zeek_tsv(rows))
        if not self._has_other_logs:
            yield from self._decode_flows(self._flow_log_name, text, source_name)
            return
        self._header.count_malformed("unknown record type", unknown_count)
        if is_flow.any():
            content = _join_lines(lines.filter(is_flow))
            yield from self._decode_flows(self._flow_log_name, content, source_name)

    def _decode_json_lines(self, text: bytes, source_name: str) -> Iterator[RecordBatch]:
        has_paths = re.search(ZEEK_PATH_PATTERN.encode(), text[:_PATH_SEARCH_BYTES])
        if not has_paths and (not self._log_types or _has_only_flows(text)):
            yield from self._decode_flows(self._flow_log_name, text, source_name)
            return
        lines = split_lines(text)
        line_count = len(lines)
        if has_paths and (is_open := lines.str.contains(_OPEN_CONN_PATH_PATTERN)).any():
            totals = lines.filter(is_open).str.replace(_OPEN_CONN_PATH_PATTERN, '"_path":"conn"')
            yield from self._decode_flows(OPEN_CONN, _join_lines(totals), source_name)
            lines = lines.filter(~is_open)
        if not (is_flow := lines.str.contains(_FLOW_LINE_PATTERN)).all():
            batches, unknown_lines = self._decode_json_events(lines.filter(~is_flow))
            yield from batches
            lines = lines.filter(is_flow).append(unknown_lines)
        if len(lines):
            content = text if len(lines) == line_count and is_flow.all() else _join_lines(lines)
            yield from self._decode_flows(self._flow_log_name, content, source_name)

    def _decode_json_events(self, lines: pl.Series) -> tuple[list[RecordBatch], pl.Series]:
        """Return the events in `lines`, and the lines that belong to no known log."""
        batches = []
        event_types = lines.str.extract(EVE_TYPE_PATTERN)
        zeek_lines = lines.filter(event_types.is_null())
        paths = zeek_lines.str.extract(ZEEK_PATH_PATTERN)
        is_unnamed = paths.str.starts_with(CONN).fill_null(True)
        unknown_lines = zeek_lines.filter(is_unnamed)
        present_event_types, present_paths = set(event_types.unique()), set(paths.unique())
        for log_type in self._log_types:
            parser = EventParser(log_type, self._malformed_counts, {})
            for eve in log_type.eve:
                if eve.event_type in present_event_types:
                    events = parser.parse_eve(lines.filter(event_types == eve.event_type), eve)
                    batches.append(RecordBatch(log_type.name, "suricata", events, is_json=True))
            selected_lines = zeek_lines.clear()
            if not present_paths.isdisjoint(log_type.zeek.paths):
                selected_lines = zeek_lines.filter(paths.is_in(list(log_type.zeek.paths)))
            if len(unknown_lines):
                is_match = match_zeek_json_keys(unknown_lines, log_type.zeek)
                selected_lines.append(unknown_lines.filter(is_match))
                unknown_lines = unknown_lines.filter(~is_match)
            if len(selected_lines):
                events = parser.parse_zeek_json(selected_lines)
                batches.append(RecordBatch(log_type.name, "zeek", events, is_json=True))
        self._has_other_logs |= len(unknown_lines) < len(lines)
        return batches, unknown_lines

    def _decode_flows(
        self, log_name: str, text: bytes, source_name: str, is_final: bool = False
    ) -> list[RecordBatch]:
        try:
            flows = self._flow_decoders[log_name].feed_bytes(text, source_name, is_final)
        except UnknownLogFormatError:
            if not self._has_other_logs:
                raise
            self._header.count_malformed("unknown record type", text.count(b"\n"))
            return []
        return self._create_flow_batches(log_name, flows)

    def _create_flow_batches(self, log_name: str, flows: pl.DataFrame) -> list[RecordBatch]:
        log_format = self._flow_decoders[log_name].log_format
        if not (log_format and len(flows)):
            return []
        return [RecordBatch(log_name, log_format, flows, self._is_json)]


def is_json_line(text: bytes) -> bool:
    """Return True if `text` starts with a JSON object that is not pretty-printed."""
    return bool(re.match(rb'\s*\{[ \t]*"', text))


def _has_only_flows(text: bytes) -> bool:
    """Return True for most large blocks of only flows, without splitting them into lines."""
    first_line = text[: text.find(b"\n")]
    marker = re.search(_FLOW_LINE_PATTERN.encode(), first_line)
    return bool(marker and try_find_in_every_line(text, marker[0]))


def split_sections(text: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield each run of `#` directives, with the data lines that follow it."""
    start = 0
    while start < len(text):
        rows_start = start
        while text.startswith(b"#", rows_start):
            rows_start = text.find(b"\n", rows_start) + 1 or len(text)
        # A search for one byte is many times faster than a search for two.
        end = text.find(b"#", rows_start)
        end = len(text) if end < 0 else text.find(b"\n#", max(end - 1, 0)) + 1 or len(text)
        yield text[start:rows_start], text[rows_start:end]
        start = end


def parse_directives(directives: bytes, previous: ZeekHeaderParser) -> ZeekHeaderParser:
    """Return the header that is in effect after `directives`. `#separator` starts a new one."""
    is_new_header = b"#separator " in directives
    header = ZeekHeaderParser(previous.malformed_counts, {} if is_new_header else previous.state)
    for line in directives.splitlines():
        header.parse_header(line.decode(errors="replace"))
    return header


def identify_tsv_log(header: ZeekHeaderParser, flow_log_name: str) -> str | None:
    """Return the name of the log that has `header`, or None if it is not read."""
    path = header.state.get("path")
    if path in OPEN_CONN_PATHS:
        return OPEN_CONN
    if "conn_state" in header.field_names:
        return flow_log_name
    for log_type in LOG_TYPES.values():
        if is_zeek_header_match(header, log_type.zeek):
            return log_type.name
    return flow_log_name if path in (None, CONN) else None


def _join_lines(lines: pl.Series) -> bytes:
    text: bytes = lines.str.join("\n").cast(pl.Binary).item()
    return text + b"\n"
