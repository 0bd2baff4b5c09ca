"""Incremental, resumable decoding of log bytes to flow records."""

from collections import Counter
from typing import Any

import polars as pl

from vedette.errors import ErrorCode, InputError
from vedette.progress import logger
from vedette.traffic.logs.line_buffer import LineBuffer
from vedette.traffic.logs.records import encode_exported_records
from vedette.traffic.logs.registry import LOG_PARSERS, UnknownLogFormatError, detect_parser_name
from vedette.traffic.logs.schema import NO_FLOWS, LogFormat, cast_to_flow_schema, validate_flows

_END_OF_1970 = 365 * 86_400
_MIN_UNSET_TIME_COUNT = 8


class LogDecoder:
    """Decodes consecutive flow logs, split at any byte offsets, and detects their format."""

    def __init__(self, malformed_counts: Counter[str], state: dict[str, Any] | None = None) -> None:
        state = state or {}
        self._malformed_counts = malformed_counts
        self._parser_name: str | None = state.get("format")
        self._parser_state: dict[str, str] = state.get("memory", {})
        self._is_new_file: bool = state.get("new_file", True)
        self._dated_majority: int = state.get("dated_majority", 0)
        """The number of this file's records after 1970, minus the number in 1970."""
        self._undated_count = 0
        self._warnings: frozenset[str] = frozenset()
        self._lines = LineBuffer(malformed_counts, state)

    @property
    def state(self) -> dict[str, Any]:
        """JSON-serializable data from which a new decoder resumes."""
        return {
            "format": self._parser_name,
            "memory": self._parser_state,
            "new_file": self._is_new_file,
            "dated_majority": self._dated_majority,
            **self._lines.state,
        }

    @property
    def log_format(self) -> LogFormat | None:
        return LOG_PARSERS[self._parser_name].log_format if self._parser_name else None

    def feed_bytes(self, data: bytes, source_name: str, is_final: bool = False) -> pl.DataFrame:
        """Return the flows of the lines that `data` completes. `is_final` ends a file.

        With an empty `source_name`, which is for probing a file, no warning is logged.
        """
        if self._is_new_file:
            data = self._lines.skip_unusable_bytes(data, is_final)
            if not self._select_parser(self._lines.pending_bytes + data, source_name, is_final):
                self._lines.pending_bytes += data
                return NO_FLOWS
            self._dated_majority = 0
        self._is_new_file = is_final
        lines = self._lines.extract_lines(data, is_final)
        flows = self._parse_flows(lines, source_name) if lines else NO_FLOWS
        if is_final and self._parser_state.pop("opened", ""):
            self._malformed_counts["line cut off"] += 1
        return flows

    def get_context(self) -> object:
        """Return a value that `feed_bytes` changes unless its result is independent of position."""
        return self.state | {"dated_majority": None}, self._undated_count, self._warnings

    def create_fork(self, malformed_counts: Counter[str]) -> LogDecoder:
        """Return a decoder that has the same context, and no counts."""
        fork = LogDecoder(malformed_counts, self.state | {"dated_majority": 0})
        fork._undated_count, fork._warnings = self._undated_count, self._warnings
        return fork

    def merge_fork(self, fork: LogDecoder) -> None:
        self._dated_majority += fork._dated_majority

    def discard_partial_line(self) -> None:
        """Drop the incomplete last line of a file that was truncated or lost."""
        self._lines.discard_partial_line()
        self._is_new_file = True

    def _select_parser(self, prefix: bytes, source_name: str, is_final: bool) -> bool:
        """Select the parser for a new file. Return False if `prefix` is inconclusive."""
        try:
            parser_name = detect_parser_name(prefix, source_name, is_final)
        except UnknownLogFormatError:
            if not self._parser_name:
                raise
            parser_name = self._parser_name  # A truncated log continues under its previous header.
        if parser_name is None:
            return False
        log_format = LOG_PARSERS[parser_name].log_format
        if self.log_format not in (None, log_format):
            raise InputError(
                f"{source_name}: the log format changed from {self.log_format} to {log_format}. "
                "Write each format to a separate file.",
                ErrorCode.MALFORMED_INPUT,
            )
        # The fields that were inferred for a file without a header do not apply to the next one.
        if parser_name != self._parser_name or "inferred" in self._parser_state:
            self._parser_name = parser_name
            self._parser_state = {}
        return True

    def _parse_flows(self, lines: bytes, source_name: str) -> pl.DataFrame:
        assert self._parser_name
        parser = LOG_PARSERS[self._parser_name](self._malformed_counts, self._parser_state)
        finalize = encode_exported_records if parser.is_unidirectional else cast_to_flow_schema
        batches = [
            finalize(validate_flows(self._remove_undated(raw_batch), self._malformed_counts))
            for raw_batch in parser.parse_bytes(lines)
            if len(raw_batch)
        ]
        self._parser_state = parser.state
        if source_name:
            for warning in sorted(parser.warnings - self._warnings):
                logger.warning(f"{source_name}: {warning}")
        self._warnings |= parser.warnings
        return pl.concat(batches) if batches else NO_FLOWS

    def _remove_undated(self, raw_batch: pl.DataFrame) -> pl.DataFrame:
        """Remove the records of an exporter whose clock is not set.

        A log that is mostly in 1970 is valid if its times advance: sandboxes start at 0.
        """
        timestamps = raw_batch["ts"]
        is_undated = timestamps.is_between(-86_400, _END_OF_1970)
        undated_count = int(is_undated.sum())
        self._dated_majority += timestamps.count() - 2 * undated_count
        if not undated_count:
            return raw_batch
        self._undated_count += undated_count
        undated_times = timestamps.filter(is_undated)
        is_unset = (
            undated_count >= _MIN_UNSET_TIME_COUNT
            and undated_times.n_unique() == 1
            and undated_times[0] % 900 == 0  # 0, printed in any time zone.
        )
        if self._dated_majority < 0 and not is_unset:
            return raw_batch
        self._malformed_counts["time in 1970"] += undated_count
        return raw_batch.filter(~is_undated.fill_null(False))
