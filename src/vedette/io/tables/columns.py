"""Column type inference and casting: every column becomes numbers or text."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import polars as pl

from vedette.errors import ErrorCode, InputError
from vedette.io.normalization import MISSING_VALUE_TOKENS, NEEDS_CLEANING_PATTERN, clean_text
from vedette.io.tables.number_formats import (
    LOCALIZED_NUMBER_PATTERN,
    DecimalSeparator,
    has_ambiguous_separator,
    normalize_number_format,
)
from vedette.section import Array

MAX_CATEGORICAL_DISTINCT_COUNT = 20
"""A column of numbers and text is categorical if it has at most this many distinct numbers."""

MAX_INVALID_FRACTION = 0.1
"""Up to this ratio of text values to numbers, the text values are errors in a numeric column."""

_HEXADECIMAL_PATTERN = r"^0[xX]([0-9a-fA-F]{1,15})$"
_MISSING_NUMBER_TOKENS = [*MISSING_VALUE_TOKENS, "None", "none", "."]
_BUFFER_GROWTH_FACTOR = 4
"""Large, because capacity that is never written uses no physical memory."""

type RowLocator = Callable[[int], str]
"""Maps a row index in a chunk to its file and line."""


class _TextChunk(NamedTuple):
    values: pl.Series
    decimal_separator: DecimalSeparator
    locate_row: RowLocator


@dataclass
class ColumnBuilder:
    """Accumulates a column chunk by chunk, and infers its type from all of its values."""

    name: str
    is_text: bool
    is_lenient: bool = False
    """If True, invalid numbers make the column text and raise no error. For excluded columns."""

    _buffer: Array = field(default_factory=lambda: np.empty(0))
    """The chunks before the first text value, so that a large table is not stored as text."""

    _buffered_count: int = 0
    _text_chunks: list[_TextChunk] = field(default_factory=list)

    @property
    def is_numeric(self) -> bool:
        """Whether every value so far was a number or null."""
        return not (self.is_text or self._text_chunks)

    def append_chunk(
        self, column: pl.Series, decimal_separator: DecimalSeparator, locate_row: RowLocator
    ) -> None:
        if (
            self.is_numeric
            and (numbers := _try_cast_to_float64(column, decimal_separator)) is not None
        ):
            self._append_numbers(numbers.to_numpy())
        else:
            chunk = _TextChunk(cast_to_string(column), decimal_separator, locate_row)
            self._text_chunks.append(chunk)

    def filter_rows(self, mask: Array) -> None:
        """Retain the rows so far where `mask` is true."""
        offset = self._buffered_count
        numbers = self._buffer[:offset][mask[:offset]]
        self._buffered_count = 0
        self._append_numbers(numbers)
        for index, (values, separator, locate_row) in enumerate(self._text_chunks):
            indices = np.flatnonzero(mask[offset : offset + len(values)])
            offset += len(values)
            locate_row = partial(_locate_selected_row, locate_row, indices.astype(np.int32))
            self._text_chunks[index] = _TextChunk(
                take_values(values, indices), separator, locate_row
            )

    def build_series(self) -> pl.Series:
        """Return Float64 or cleaned String. Raise InputError for text in a numeric column."""
        if self.is_text:
            return self._build_text_series()
        numeric_chunks = [pl.Series(self._buffer[: self._buffered_count])]
        invalid_values = pl.Series(dtype=pl.String)
        for separator, chunks in groupby(self._text_chunks, lambda chunk: chunk.decimal_separator):
            values = pl.concat([chunk.values for chunk in chunks])
            numbers, is_invalid = parse_numbers(values, separator)
            numeric_chunks.append(numbers)
            invalid_values.append(values.filter(is_invalid))
        numbers = pl.Series(self.name, pl.concat(numeric_chunks).to_numpy(), nan_to_null=True)
        if numbers.count() and invalid_values.is_empty():
            return numbers
        if (
            len(invalid_values)
            and not self.is_lenient
            and _should_be_numeric(invalid_values, numbers)
        ):
            for values, separator, locate_row in self._text_chunks:  # One of them raises.
                _parse_numbers_strict(values, self.name, separator, locate_row)
        texts = self._build_text_series()
        return texts if texts.count() else numbers

    def _append_numbers(self, values: Array) -> None:
        """Append to one contiguous array, which NumPy and the kernels read without a copy."""
        start = self._buffered_count
        end = start + len(values)
        if end > len(self._buffer):
            larger_buffer = np.empty(max(end, _BUFFER_GROWTH_FACTOR * start))
            larger_buffer[:start] = self._buffer[:start]
            self._buffer = larger_buffer
        self._buffer[start:end] = values
        self._buffered_count = end

    def _build_text_series(self) -> pl.Series:
        head = cast_to_string(pl.Series(self.name, self._buffer[: self._buffered_count]))
        tail = (cast_to_string(values, separator) for values, separator, _ in self._text_chunks)
        return _clean_column(pl.concat([head, *tail]))


def take_values(column: pl.Series, indices: Array) -> pl.Series:
    """Gather values. Strings are copied, because a view would keep the whole chunk in memory."""
    values = column.gather(indices)
    return values + "" if values.dtype == pl.String else values


def _locate_selected_row(locate_row: RowLocator, indices: Array, index: int) -> str:
    return locate_row(int(indices[index]))


def cast_to_string(column: pl.Series, decimal_separator: DecimalSeparator = None) -> pl.Series:
    """Convert a column of any dtype to String, with decimal points and with NaN as null."""
    dtype = column.dtype
    if isinstance(dtype, pl.String):
        if decimal_separator == ",":
            return column.str.replace(r"^(\s*[+-]?\d+),(\d+\s*)$", "$1.$2")
        return column
    if isinstance(dtype, pl.Datetime):
        return column.dt.to_string("%F %T%.f%:z" if dtype.time_zone else "%F %T%.f")
    if dtype.is_temporal():
        return column.dt.to_string()
    if isinstance(dtype, pl.BaseExtension):  # pandas intervals and periods.
        return cast_to_string(column.ext.storage(), decimal_separator)
    if dtype.is_nested() or isinstance(dtype, pl.Binary | pl.Object):
        texts = [None if value is None else str(value) for value in column.to_list()]
        return pl.Series(texts, dtype=pl.String)
    return (column.fill_nan(None) if dtype.is_float() else column).cast(pl.String)


def cast_to_float32(
    column: pl.Series, column_name: str, decimal_separator: DecimalSeparator, locate_row: RowLocator
) -> pl.Series:
    """Convert a column of any dtype to Float32. Raise InputError for an invalid number."""
    dtype = column.dtype
    if type(dtype) is pl.Float32:
        return column
    if not (dtype.is_numeric() or isinstance(dtype, pl.Boolean)):
        texts = cast_to_string(column)
        column = _parse_numbers_strict(texts, column_name, decimal_separator, locate_row)
    return column.cast(pl.Float32)


def parse_numbers(
    column: pl.Series, decimal_separator: DecimalSeparator
) -> tuple[pl.Series, pl.Series]:
    """Return Float64 numbers, and a mask of the values that are neither numeric nor missing."""
    numbers = column.cast(pl.Float64, strict=False)
    has_decimal_commas = decimal_separator == ","
    if not has_decimal_commas and numbers.null_count() == column.null_count():
        return numbers, pl.Series(np.zeros(len(column), bool))
    # With decimal commas, "1.234" means 1234, so even the values that parsed are parsed again.
    unparsed = column if has_decimal_commas else column.filter(numbers.is_null())
    distinct = unparsed.unique().drop_nulls()
    literals = distinct.str.strip_chars()
    if has_decimal_commas or literals.str.contains(LOCALIZED_NUMBER_PATTERN).any():
        literals = normalize_number_format(literals, decimal_separator)
    parsed = literals.cast(pl.Float64, strict=False)
    if literals.str.contains(_HEXADECIMAL_PATTERN).any():
        parsed = parsed.fill_null(
            literals.str.extract(_HEXADECIMAL_PATTERN).str.to_integer(base=16)
        )
    if parsed.count():
        numbers = column.replace_strict(distinct, parsed, default=numbers)
    invalid_values = distinct.filter(parsed.is_null() & ~literals.is_in(_MISSING_NUMBER_TOKENS))
    return numbers, column.is_in(invalid_values.implode(), nulls_equal=True)


def _parse_numbers_strict(
    column: pl.Series, column_name: str, decimal_separator: DecimalSeparator, locate_row: RowLocator
) -> pl.Series:
    """Like `parse_numbers`, but raise InputError with the location of the first invalid value."""
    numbers, is_invalid = parse_numbers(column, decimal_separator)
    if not is_invalid.any():
        return numbers
    index = is_invalid.arg_true()[0]
    value = column[index]
    problem = f"{locate_row(index)}: column {column_name!r} is numeric, but has {value[:60]!r}"
    if has_ambiguous_separator(pl.Series([value])):
        raise InputError(
            f"{problem}, whose comma may separate decimals or thousands. "
            "Save the file with decimal points and no thousands separators.",
            ErrorCode.AMBIGUOUS_INPUT,
        )
    raise InputError(
        f"{problem}. Correct the value, or leave it empty if it is missing.",
        ErrorCode.INVALID_VALUE,
    )


def _try_cast_to_float64(
    column: pl.Series, decimal_separator: DecimalSeparator
) -> pl.Series | None:
    """Return None unless every value is a number or null."""
    if column.dtype.is_numeric():
        return column if column.dtype == pl.Float64 else column.cast(pl.Float64)
    texts = cast_to_string(column)
    numbers, _ = parse_numbers(texts, decimal_separator)
    return numbers if numbers.null_count() == texts.null_count() else None


def _should_be_numeric(invalid_values: pl.Series, numbers: pl.Series) -> bool:
    """Return True if a mixed column is numeric with errors, and False if it is categorical."""
    are_rare = len(invalid_values) <= max(2, MAX_INVALID_FRACTION * numbers.count())
    if are_rare and numbers.drop_nulls().n_unique() > MAX_CATEGORICAL_DISTINCT_COUNT:
        return True
    # The first value usually decides, which avoids a scan of the column.
    return all(map(has_ambiguous_separator, (invalid_values.head(1), invalid_values)))


def _clean_column(values: pl.Series) -> pl.Series:
    """Apply `clean_text`, calling it only for the distinct values that it may change."""
    distinct = values.unique()
    cleaned = distinct.str.strip_chars()
    candidates = cleaned.filter(cleaned.str.contains(NEEDS_CLEANING_PATTERN)).to_list()
    if replacements := {old: new for old in candidates if (new := clean_text(old)) != old}:
        cleaned = cleaned.replace(replacements)
    is_changed = cleaned.ne_missing(distinct)
    if not is_changed.any():
        return values
    return values.replace(distinct.filter(is_changed), cleaned.filter(is_changed))
