"""The conversion of blocks of bytes to complete lines of plain records, for every parser."""

import re
from codecs import BOM_UTF8
from collections import Counter
from typing import Any

from vedette.io.streams import MAX_LINE_BYTES
from vedette.traffic.logs.envelope import unwrap_envelopes
from vedette.traffic.logs.json_framing import is_json_document, split_json_objects
from vedette.traffic.logs.zeek_table import convert_zeek_table, is_zeek_table_header

_MAX_FIRST_LINE_BYTES = 16 << 10
_CARRIAGE_RETURN_LINES = re.compile(rb"[^\r\n]*+\r++[^\n]++\n?")
"""A CR is followed by another line, and so is not the first half of a CRLF."""


class LineBuffer:
    """Reassembles and unwraps the lines in blocks of bytes. Skips lines over `MAX_LINE_BYTES`."""

    def __init__(self, malformed_counts: Counter[str], state: dict[str, Any]) -> None:
        self._malformed_counts = malformed_counts
        self._is_skipping_line: bool = state.get("overlong", False)
        self.pending_bytes: bytes = state.get("pending", "").encode("latin-1")
        self._framing: str | None = state.get("framing")
        """One of "lines", "objects" and "carriage returns", or None at the start of a file."""
        self._table_header: str | None = state.get("table_header")

    @property
    def state(self) -> dict[str, Any]:
        return {
            "overlong": self._is_skipping_line,
            "pending": self.pending_bytes.decode("latin-1"),
            "framing": self._framing,
            "table_header": self._table_header,
        }

    def extract_lines(self, data: bytes, is_final: bool) -> bytes:
        """Return the complete lines in the pending bytes and `data`, and buffer the remainder."""
        data = self.skip_unusable_bytes(self._convert_line_ends(data), is_final)
        if not self._framing:
            data = self.pending_bytes + data
            self._detect_framing(data[:_MAX_FIRST_LINE_BYTES], is_final)
            data = self._convert_line_ends(data)
            self.pending_bytes = b"" if self._framing else data
            if not self._framing:
                return b""
        if self._framing == "objects":
            lines = self._split_objects(data, is_final)
        else:
            lines = self._split_lines(data, is_final)
        if self._table_header:
            lines, self._table_header = convert_zeek_table(lines, self._table_header)
        if is_final:
            self._framing = self._table_header = None
        return unwrap_envelopes(lines)

    def skip_unusable_bytes(self, data: bytes, is_final: bool) -> bytes:
        """Return `data` without the remainder of an overlong line, or leading NUL bytes."""
        if self._is_skipping_line:
            _, newline, data = data.partition(b"\n")
            self._is_skipping_line = not (newline or is_final)
        # A writer that keeps its offset through a truncation leaves NUL bytes before its output.
        return data if self.pending_bytes else data.lstrip(b"\0")

    def discard_partial_line(self) -> None:
        if self.pending_bytes.strip():
            self._malformed_counts["line cut off"] += 1
        self.pending_bytes = b""
        self._is_skipping_line = False
        self._framing = self._table_header = None

    def _convert_line_ends(self, data: bytes) -> bytes:
        return data.replace(b"\r", b"\n") if self._framing == "carriage returns" else data

    def _detect_framing(self, prefix: bytes, is_final: bool) -> None:
        is_final |= len(prefix) == _MAX_FIRST_LINE_BYTES
        line_end = b"\r" if _CARRIAGE_RETURN_LINES.fullmatch(prefix) else b"\n"
        first_line, newline, _ = prefix.removeprefix(BOM_UTF8).lstrip(b"\r\n").partition(line_end)
        is_document = is_json_document(prefix, is_final)
        if is_document:
            self._framing = "objects"
        elif is_document is not None and (newline or is_final):
            self._framing = "lines" if line_end == b"\n" else "carriage returns"
            header = first_line.decode(errors="replace")
            self._table_header = header if is_zeek_table_header(header) else None

    def _split_objects(self, data: bytes, is_final: bool) -> bytes:
        lines, remainder = split_json_objects(self.pending_bytes + data)
        if not is_final and len(remainder) <= MAX_LINE_BYTES:
            self.pending_bytes = remainder
            return lines
        # After an unterminated object, the nesting depth is unknown.
        self._framing = "lines"
        self.pending_bytes = b""
        return lines + self._split_lines(remainder, is_final)

    def _split_lines(self, data: bytes, is_final: bool) -> bytes:
        end = len(data) if is_final else data.rfind(b"\n") + 1
        if end or is_final:
            # Slicing all of `data` does not copy it.
            lines = (
                self.pending_bytes + memoryview(data)[:end] if self.pending_bytes else data[:end]
            )
            self.pending_bytes = data[end:]
        else:
            lines = b""
            self.pending_bytes += data
        if len(self.pending_bytes) > MAX_LINE_BYTES:
            self._malformed_counts["line too long"] += 1
            self.pending_bytes = b""
            self._is_skipping_line = True
        return lines


def normalize_prefix(prefix: bytes, is_final: bool = True) -> bytes:
    """Return the lines that a parser gets from the start of a file."""
    return LineBuffer(Counter(), {}).extract_lines(prefix, is_final)
