"""Chunked parsing of delimited text.

polars parses each block in which every line is one complete row. The `csv` module parses the other
blocks, because polars pads short rows silently and does not report line numbers.
"""

import csv
import inspect
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
import polars as pl

from vedette.errors import ErrorCode, InputError
from vedette.io.streams import BLOCK_BYTES, MAX_LINE_BYTES, iter_utf8_blocks, open_binary_input
from vedette.io.tables.chunks import DtypesByIndex, FloatDtypesGetter, TableChunk, TableFile
from vedette.io.tables.number_formats import DecimalSeparator
from vedette.progress import format_count
from vedette.threads import map_in_threads

_EMPTY_AS_NULL = pl.col(pl.String).replace("", None)
_COLUMNS_PER_BLOCK = 48
_MAX_JOINED_BLOCKS = 8

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


@dataclass(frozen=True)
class DelimitedParser:
    """Reads the data rows of a file whose dialect and header are known."""

    path: Path
    field_names: Sequence[str | None]
    """The name of each field of a row, or None for a field that is skipped."""

    skip_line_count: int
    """The number of lines above the first data row."""

    separator: str = ","
    decimal_separator: DecimalSeparator = None
    quote_char: str = '"'
    escape_char: str | None = None
    comment_prefix: str | None = None

    def to_table_file(self) -> TableFile:
        return TableFile(
            str(self.path),
            self._column_names,
            self._iter_chunks,
            "line",
            self.decimal_separator,
            estimate_row_count=self._estimate_row_count,
        )

    def _estimate_row_count(self) -> int:
        """Extrapolate the first block's lines by its stored size, which may be compressed."""
        with open_binary_input(self.path) as stream:
            line_count = stream.read(BLOCK_BYTES).count(b"\n")
            stored_byte_count = os.lseek(stream.fileno(), 0, os.SEEK_CUR)
        return line_count * self.path.stat().st_size // stored_byte_count

    @property
    def _column_names(self) -> list[str]:
        return [name for name in self.field_names if name is not None]

    def _iter_chunks(self, get_float_dtypes: FloatDtypesGetter) -> Iterator[TableChunk]:
        field_indices = [index for index, name in enumerate(self.field_names) if name is not None]

        def get_field_dtypes() -> DtypesByIndex:
            if self.decimal_separator == ",":
                return {}
            return {field_indices[index]: dtype for index, dtype in get_float_dtypes().items()}

        def parse_block(job: tuple[bytes, DtypesByIndex]) -> tuple[bytes, pl.DataFrame | None]:
            block, dtypes = job
            return block, self._parse_regular_block(block, dtypes)

        jobs = ((block, get_field_dtypes()) for block in self._iter_blocks())
        # The first block is parsed alone, because it determines which columns are numeric.
        results = chain(map(parse_block, islice(jobs, 1)), map_in_threads(parse_block, jobs))
        line_number = self.skip_line_count + 1
        pending = b""
        for block, frame in results:
            if frame is not None and not pending:
                row_numbers = range(line_number, line_number + frame.height)
                chunk = TableChunk(frame.get_columns(), row_numbers)
                line_number += frame.height
            elif block.isspace() and not pending:
                blank_line_count = block.count(b"\n")
                line_number += blank_line_count
                yield TableChunk([], [], blank_line_count)
                continue
            else:
                text = (pending + block).decode()
                chunk, line_number, pending = self._parse_irregular_block(text, line_number)
            columns = [chunk.columns[index] for index in field_indices]
            yield chunk._replace(columns=columns).drop_repeated_headers(self._column_names)
            if len(pending) > MAX_LINE_BYTES:
                break
        if pending:
            raise InputError(
                f"{self.path}, line {line_number}: unclosed quote. "
                "Close it, or copy the file again if it was truncated.",
                ErrorCode.MALFORMED_INPUT,
            )

    def _iter_blocks(self) -> Iterator[bytes]:
        """Yield the data lines as UTF-8 blocks, without the first `skip_line_count` lines."""
        # Each column adds a fixed cost to a parse, so a wide table joins several blocks.
        joined_count = min(1 + len(self.field_names) // _COLUMNS_PER_BLOCK, _MAX_JOINED_BLOCKS)
        skip_count = self.skip_line_count
        blocks = iter_utf8_blocks(self.path)
        while block := b"".join(islice(blocks, joined_count)):
            *skipped_lines, data_lines = block.split(b"\n", skip_count)
            skip_count -= len(skipped_lines)
            if data_lines:
                yield data_lines

    def _parse_regular_block(self, block: bytes, dtypes: DtypesByIndex) -> pl.DataFrame | None:
        """Parse a block in which each line is one complete row. Return None for any other."""
        row_count = self._count_regular_rows(block)
        if not row_count or block.isspace():
            return None
        quote = self.quote_char.encode()
        has_quotes = quote in block
        field_indices = range(len(self.field_names))
        # If a number fails to parse, retry as text, so that the caller can convert or locate it.
        for attempted in (dtypes, {}) if dtypes else ({},):
            with suppress(pl.exceptions.PolarsError):
                frame = pl.read_csv(
                    block,
                    has_header=False,
                    schema={str(index): attempted.get(index, pl.String) for index in field_indices},
                    separator=self.separator,
                    quote_char=self.quote_char if has_quotes else None,
                )
                if has_quotes and quote * 2 in block:
                    frame = frame.with_columns(_EMPTY_AS_NULL)
                if frame.height == row_count:
                    return frame
        return None

    def _count_regular_rows(self, block: bytes) -> int:
        """Return the line count, or 0 if the block has anything that polars would misread."""
        if any(char and ord(char) in block for char in (self.escape_char, self.comment_prefix)):
            return 0
        byte_values = np.frombuffer(block, np.uint8)
        if ord(self.quote_char) in block:
            is_quoted = np.logical_xor.accumulate(byte_values == ord(self.quote_char))
            has_quoted_newline = (is_quoted & (byte_values == ord("\n"))).any()
            if has_quoted_newline or f" {self.quote_char}".encode() in block:
                return 0
            byte_values = byte_values * ~is_quoted
        line_count = int(np.count_nonzero(byte_values == ord("\n")))
        # polars rejects long rows but pads short ones, which the separator count reveals.
        separator_count = np.count_nonzero(byte_values == ord(self.separator))
        return line_count if separator_count == line_count * (len(self.field_names) - 1) else 0

    def _parse_irregular_block(
        self, text: str, first_line_number: int
    ) -> tuple[TableChunk, int, bytes]:
        """Return the rows, the next line number, and a last row whose quote is still open."""
        lines = io.StringIO(text).readlines()
        uncommented_lines = ("\n" if self._is_comment(line) else line for line in lines)
        reader = csv.reader(
            uncommented_lines,
            delimiter=self.separator,
            quotechar=self.quote_char,
            escapechar=self.escape_char,
            skipinitialspace=True,
            strict=True,
        )
        rows = []
        line_numbers = []
        parsed_line_count = blank_line_count = 0
        try:
            for fields in reader:
                line_number = first_line_number + parsed_line_count
                if len(fields) == len(self.field_names):
                    rows.append(fields)
                    line_numbers.append(line_number)
                elif "".join(fields).strip():
                    raise self._create_field_count_error(line_number, len(fields))
                elif not self._is_comment(lines[parsed_line_count]):
                    blank_line_count += 1
                parsed_line_count = reader.line_num
        except csv.Error as error:
            # An open quote either continues past the block or exceeds the field size limit.
            is_exhausted = inspect.getgeneratorstate(uncommented_lines) == inspect.GEN_CLOSED
            row_length = sum(map(len, lines[parsed_line_count : reader.line_num]))
            if not is_exhausted and row_length <= MAX_LINE_BYTES:
                raise InputError(
                    f"{self.path}, line {first_line_number + parsed_line_count}: misplaced quote "
                    f"({error}). Quote the entire field, and double any quote inside it.",
                    ErrorCode.MALFORMED_INPUT,
                ) from error
        schema = {str(index): pl.String for index in range(len(self.field_names))}
        frame = pl.DataFrame(rows, schema, orient="row").select(_EMPTY_AS_NULL)
        chunk = TableChunk(frame.get_columns(), line_numbers, blank_line_count)
        pending = "".join(lines[parsed_line_count:]).encode()
        return chunk, first_line_number + parsed_line_count, pending

    def _is_comment(self, line: str) -> bool:
        return self.comment_prefix is not None and line.lstrip().startswith(self.comment_prefix)

    def _create_field_count_error(self, line_number: int, field_count: int) -> InputError:
        remedy = (
            "The line may be truncated: complete or remove it."
            if field_count < len(self.field_names)
            else f"Put quotes around any field that contains {self.separator!r}."
        )
        return InputError(
            f"{self.path}, line {line_number}: {format_count(field_count, 'field')} where "
            f"{len(self.field_names):,} are expected. {remedy}",
            ErrorCode.MALFORMED_INPUT,
        )
