"""Conversion of the fields that a scanner has located in a block of text to typed columns."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from vedette.kernels.cpu_cache import prefetch_rows
from vedette.kernels.jit import inline_subroutine, kernel, subroutine
from vedette.kernels.text import (
    LINE_FEED,
    WORD_BYTES,
    are_slices_equal,
    count_trailing_zeros,
    hash_slice,
    load_word,
    match_equal,
    store_word,
)
from vedette.section import Array

MIN_SCANNED_BYTES = 1 << 20
"""A smaller block is parsed by polars alone, so that a small log compiles and loads no scanner."""

NO_UNSET_BYTE = -1

_NULL = -1
_INVALID = -2
_CACHE_SLOT_COUNT = 1 << 12
_TILE_ROW_COUNT = 256
"""The text of so many rows stays in the CPU's cache while each column is converted."""

_MAX_EXACT_INTEGER = 2**53
_POWERS_OF_TEN = 10 ** np.arange(2 * WORD_BYTES + 1)
_POINT = ord(".")
_ZEROS = np.uint64(0x3030303030303030)
_COMMA = ord(",")
"""In ASCII it lies between the plus and the minus sign."""

_TIME_TEMPLATE = np.frombuffer(b"0000-00-00T00:00:00.000000+0000", np.uint8)
_TIME_LIMITS = np.frombuffer(b"2999-19-39T29:59:59.999999-1959", np.uint8)
_HIGH_BITS = np.uint64(0x8080808080808080)
_MONTH_START_DAYS = np.arange("1970-01", "2100-02", dtype="M8[M]").astype("M8[D]").astype(np.int64)

_STRING, _INTEGER, _DECIMAL, _TIME = range(4)
_CONVERSIONS = {pl.String: _STRING, pl.Int64: _INTEGER, pl.Float64: _DECIMAL, pl.Datetime: _TIME}


class SpanColumn(NamedTuple):
    position: int
    """Of two adjacent offsets in each row. A value lies strictly between them, or else is null."""
    dtype: type[pl.DataType] = pl.String
    """Becomes String unless every value is a plain decimal or, for Datetime, Suricata's time."""
    is_quoted: bool = False


class _Outputs(NamedTuple):
    integers: Array
    """[columns, rows]. `decimals` and `line_indices` are views of the same memory."""
    decimals: Array
    line_indices: Array
    lines: Array
    """The strings of all columns, without most repetitions."""
    totals: Array
    """The bytes and the lines in use."""
    caches: Array
    """[columns, slots, 3]: the size, offset and index of a line."""


def convert_spans(
    text: Array, offsets: Array, columns: Sequence[SpanColumn], unset_byte: int = NO_UNSET_BYTE
) -> list[pl.Series]:
    """Return the columns of `text`, which is from `pad_text`. A lone `unset_byte` is null.

    `offsets` is [rows, positions].
    """
    layout = [(position, _CONVERSIONS[dtype], is_quoted) for position, dtype, is_quoted in columns]
    specifications = np.array(layout, np.int64).reshape(-1, 3)
    integers = np.empty((len(columns), len(offsets)), np.int64)
    outputs = _Outputs(
        integers,
        integers.view(np.float64),
        integers.view(np.uint32),
        np.empty(len(text), np.uint8),
        np.ones(2, np.int64),
        np.zeros((len(columns), _CACHE_SLOT_COUNT, 3), np.int32),
    )
    # The empty first line is for nulls. It also prevents polars from detecting a compression magic.
    outputs.lines[0] = LINE_FEED
    _convert_columns(text, offsets, specifications, unset_byte, outputs)
    lines = pl.read_lines(outputs.lines[: outputs.totals[0]].tobytes()).to_series().rechunk()
    results = []
    for index, conversion in enumerate(specifications[:, 1].tolist()):
        if conversion == _STRING:
            line_indices = outputs.line_indices[index, : len(offsets)]
            results.append(set_nulls(lines[line_indices], line_indices == 0))
        else:
            values = (outputs.decimals if conversion == _DECIMAL else integers)[index]
            typed_values = values.astype("M8[us]" if conversion == _TIME else values.dtype)
            results.append(set_nulls(pl.Series(typed_values), values == _NULL))
    return results


def create_null_column(name: str, dtype: Any, row_count: int) -> pl.Series:
    """A faster equivalent of `Series.clear`."""
    return _get_null_value(dtype).new_from_index(0, row_count).alias(name)


def set_nulls(values: pl.Series, is_null: Array) -> pl.Series:
    if not is_null.any():
        return values
    return values.zip_with(pl.Series(~is_null), _get_null_value(values.dtype))


@lru_cache(maxsize=64)
def _get_null_value(dtype: Any) -> pl.Series:
    return pl.Series([None], dtype=dtype)


@kernel
def _convert_columns(
    text: Array, offsets: Array, specifications: Array, unset_byte: int, outputs: _Outputs
) -> None:
    """Fill `outputs`. If a column has an invalid value, set its conversion to `_STRING`."""
    for first_row in range(0, len(offsets), _TILE_ROW_COUNT):
        head = offsets[: first_row + _TILE_ROW_COUNT]
        prefetch_rows(text, head[first_row, 0], head[-1, 0] - head[first_row, 0])
        for column in range(len(specifications)):
            start_row = first_row
            while not _try_convert_rows(
                text, head, specifications, unset_byte, outputs, start_row, column
            ):
                specifications[column, 1], start_row = _STRING, 0


@subroutine
def _try_convert_rows(
    text: Array,
    offsets: Array,
    specifications: Array,
    unset_byte: int,
    outputs: _Outputs,
    first_row: int,
    column: int,
) -> bool:
    position, conversion = np.uint64(specifications[column, 0]), specifications[column, 1]
    quote_length, is_valid = specifications[column, 2], True
    integers, decimals = outputs.integers[column], outputs.decimals[column]
    indices, cache = outputs.line_indices[column], outputs.caches[column]
    for row_index in range(first_row, len(offsets)):
        row = np.uint64(row_index)
        start = offsets[row, position] + 1 + quote_length
        end = offsets[row, position + np.uint64(1)] - quote_length
        is_null = end < start or (end == start + 1) & (text[np.uint64(start)] == unset_byte)
        if conversion == _STRING:
            indices[row] = 0 if is_null else _add_line(text, start, end - start, cache, outputs)
        elif conversion == _INTEGER:
            integers[row] = _NULL if is_null else _parse_digits(text, start, end)
            is_valid &= integers[row] != _INVALID
        elif conversion == _DECIMAL:
            decimals[row] = _NULL if is_null else _parse_decimal(text, start, end)
            is_valid &= decimals[row] != _INVALID
        elif conversion == _TIME:
            integers[row] = _NULL if is_null else _parse_time(text, start, end)
            is_valid &= integers[row] != _INVALID
    return is_valid


@inline_subroutine
def _add_line(text: Array, start: int, length: int, cache: Array, outputs: _Outputs) -> int:
    """Return the index of the line that has the value. Append one unless it is in `cache`."""
    lines, totals = outputs.lines, outputs.totals
    slot = hash_slice(text, start, length) & np.uint64(_CACHE_SLOT_COUNT - 1)
    if cache[slot, 0] != length + 1 or not are_slices_equal(
        text, start, lines, cache[slot, 1], length
    ):
        byte_count, line_count = totals[0], totals[1]
        cache[slot, 0], cache[slot, 1], cache[slot, 2] = length + 1, byte_count, line_count
        for offset in range(0, length, WORD_BYTES):
            store_word(lines, byte_count + offset, load_word(text, start + offset))
        lines[np.uint64(byte_count + length)] = LINE_FEED
        totals[0], totals[1] = byte_count + length + 1, line_count + 1
    return int(cache[slot, 2])


@inline_subroutine
def _parse_decimal(text: Array, start: int, end: int) -> float:
    """Divide two integers that float64 represents exactly, which rounds like any other parser."""
    point = start + count_trailing_zeros(match_equal(text, start, _POINT))
    fraction = _parse_digits(text, point + 1, end) if point < end else 0
    whole = _parse_digits(text, start, min(point, end))
    if min(whole, fraction) == _INVALID:
        return _INVALID
    scale = _POWERS_OF_TEN[max(end - point - 1, 0)]
    is_exact = (whole + 1.0) * scale < _MAX_EXACT_INTEGER
    return float((whole * scale + fraction) / scale if is_exact else _INVALID)


@inline_subroutine
def _parse_time(text: Array, start: int, end: int) -> int:
    """Return the microseconds since 1970 of a time like `_TIME_TEMPLATE`, or `_INVALID`."""
    is_valid = end - start == len(_TIME_TEMPLATE)
    for offset in range(0, len(_TIME_TEMPLATE), WORD_BYTES):
        offset = min(offset, len(_TIME_TEMPLATE) - WORD_BYTES)
        word = load_word(text, start + offset)
        # A byte that is out of range sets its high bit in one of the differences.
        borrows = word - load_word(_TIME_TEMPLATE, offset) | load_word(_TIME_LIMITS, offset) - word
        is_valid &= not borrows & _HIGH_BITS
    month, day = _parse_pair(text, start + 5), _parse_pair(text, start + 8)
    hour, zone_hour = _parse_pair(text, start + 11), _parse_pair(text, start + 27)
    month_index = 12 * (_parse_word(text, start, 4) - 1970) + month - 1
    if not (is_valid and 1 <= month <= 12 and 0 <= month_index < len(_MONTH_START_DAYS) - 1):
        return _INVALID
    days, sign = _MONTH_START_DAYS[month_index] + day - 1, _COMMA - text[start + 26]
    if not (day and days < _MONTH_START_DAYS[month_index + 1] and hour < 24 and sign):
        return _INVALID
    zone_minutes = sign * (60 * zone_hour + _parse_pair(text, start + 29))
    minutes = 60 * (24 * days + hour) + _parse_pair(text, start + 14) - zone_minutes
    seconds = 60 * minutes + _parse_pair(text, start + 17)
    return int(seconds * 1_000_000 + _parse_word(text, start + 20, 6)) if seconds >= 0 else _INVALID


@inline_subroutine
def _parse_pair(text: Array, start: int) -> int:
    return int(10 * (text[np.uint64(start)] & 0xF) + (text[np.uint64(start + 1)] & 0xF))


@inline_subroutine
def _parse_digits(text: Array, start: int, end: int) -> int:
    """Return the value of 1 to 16 digits, or `_INVALID`."""
    if not 0 < end - start <= 2 * WORD_BYTES:
        return _INVALID
    if end - start <= WORD_BYTES:
        return _parse_word(text, start, end - start)
    high = _parse_word(text, start, end - start - WORD_BYTES)
    low = _parse_word(text, end - WORD_BYTES, WORD_BYTES)
    return _INVALID if min(high, low) == _INVALID else high * 10**WORD_BYTES + low


@inline_subroutine
def _parse_word(text: Array, start: int, length: int) -> int:
    """Convert 1 to 8 digits at once, by merging adjacent lanes of 1, 2 and then 4 bytes."""
    digits = (load_word(text, start) ^ _ZEROS) << np.uint64(8 * (WORD_BYTES - length))
    if (digits | digits + np.uint64(0x7676767676767676)) & _HIGH_BITS:
        return _INVALID  # A byte exceeds 9.
    pairs = (digits * np.uint64(10 * 2**8 + 1) >> np.uint64(8)) & np.uint64(0x00FF00FF00FF00FF)
    quads = (pairs * np.uint64(100 * 2**16 + 1) >> np.uint64(16)) & np.uint64(0x0000FFFF0000FFFF)
    return int(np.int64(quads * np.uint64(10_000 * 2**32 + 1) >> np.uint64(32)))
