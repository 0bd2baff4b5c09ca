"""The fast path for large blocks of JSON lines: one pass validates them and locates the values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from vedette.kernels.jit import inline_subroutine, kernel, subroutine
from vedette.kernels.text import (
    LINE_FEED,
    MASK_BYTES,
    are_slices_equal,
    count_trailing_zeros,
    hash_slice,
    load_prefix,
    match_below,
    match_equal,
    pad_text,
)
from vedette.section import Array
from vedette.traffic.logs import field_spans
from vedette.traffic.logs.field_spans import (
    SpanColumn,
    convert_spans,
    create_null_column,
    set_nulls,
)
from vedette.traffic.string_dictionary import encode_dictionary

# The types of values, as bits. `_LITERAL` is true or false, and `_STRING` has no escapes.
_STRING, _INTEGER, _LITERAL, _DECIMAL, _OBJECT, _OTHER, _NULL = (1 << bit for bit in range(7))
_INVALID = -1
_ROOT = 0
_NO_FIELD = -1
_MAX_DEPTH = 32
_KEY_SLOT_COUNT = 1 << 10
_PREDICTED_KEY_COUNT = 1 << 7
_MIN_LINE_BYTES = 32
"""The average, below which the offsets would be many times larger than the text."""

# Parsers differ beyond these limits.
_MAX_INTEGER_DIGITS, _MAX_EXPONENT_DIGITS = 18, 2

_QUOTE, _BACKSLASH, _COMMA, _COLON, _SPACE, _TAB, _RETURN = b'"\\,: \t\r'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b"{}[]"
_MINUS, _PLUS, _POINT, _ZERO, _NINE, _LETTER_E, _LETTER_U, _LETTER_D = b"-+.09eud"
_LOWERCASE_BIT = 0x20
_TRUE_WORD, _FALSE_WORD, _NULL_WORD = (
    np.uint64(int.from_bytes(word, "little")) for word in (b"true", b"false", b"null")
)
_IS_SHORT_ESCAPE = np.isin(np.arange(256), list(b'"\\/bfnrt'))
_IS_HEX_DIGIT = np.isin(np.arange(256), list(b"0123456789abcdefABCDEF"))


class _Field(NamedTuple):
    key: str
    dtype: Any
    parent_index: int


class _KeyTable(NamedTuple):
    text: Array
    fields: Array
    """For each field: the offset and the length of its key in `text`, and its parent's index."""
    slots: Array
    """Field indices by the hash of the key, with linear probing."""
    predictions: Array
    """For each position in a line, the last key there: its offset, length, parent and field."""


def try_scan_json(
    text: bytes, schema: pl.Schema, scanned_types: Mapping[str, type[pl.DataType]] | None = None
) -> pl.DataFrame | None:
    """Return what `read_ndjson` does, or None if `text` is small or any line is not an object.

    A string key in `scanned_types` gets that type if `convert_spans` can convert all its values.
    """
    if len(text) < field_spans.MIN_SCANNED_BYTES:
        return None
    padded_text = pad_text(text)
    if (row_count := _count_lines(padded_text)) * _MIN_LINE_BYTES > len(padded_text):
        return None
    fields = [_Field("", pl.Struct(schema), _NO_FIELD)]
    for index, field in enumerate(fields):
        if field.dtype == pl.Struct:
            fields += (_Field(child.name, child.dtype, index) for child in field.dtype.fields)
    spans = np.zeros((row_count, len(fields), 2), np.int32)
    value_types, stack = np.zeros(len(fields), np.int64), np.empty((_MAX_DEPTH, 2), np.int64)
    if not _scan_lines(padded_text, _create_key_table(fields), spans, value_types, stack):
        return None
    columns = _convert_values(padded_text, fields, spans, value_types.tolist(), scanned_types or {})
    for index, (key, dtype, _) in reversed(list(enumerate(fields))):  # Children before parents.
        if dtype == pl.Struct and value_types[index] & _OBJECT:
            children = [columns[i] for i, field in enumerate(fields) if field.parent_index == index]
            is_object = spans[:, index, 0] < spans[:, index, 1]
            if value_types[index] & ~(_OBJECT | _NULL):  # Each row costs a cache miss.
                is_object = padded_text[spans[:, index, 0] + 1] == _OPEN_OBJECT
            columns[index] = set_nulls(pl.DataFrame(children).to_struct(), ~is_object)
        elif index not in columns:
            columns[index] = create_null_column(key, dtype, row_count)
        columns[index] = columns[index].alias(key)
    return columns[_ROOT].struct.unnest()


def try_find_in_every_line(text: bytes, marker: bytes) -> bool:
    """Return True if `text` is large, and each line contains `marker`, of at least 2 bytes."""
    if len(text) < field_spans.MIN_SCANNED_BYTES or len(marker) > MASK_BYTES:
        return False
    # The last bytes serve as the kernel's padding, which saves a copy of `text`.
    head = np.frombuffer(text, np.uint8)[: -2 * MASK_BYTES]
    last_lines = text[text.rfind(b"\n", 0, -3 * MASK_BYTES) + 1 :].splitlines()
    is_in_last_lines = all(marker in line for line in last_lines)
    return is_in_last_lines and _find_in_every_line(head, pad_text(marker), len(marker))


def _create_key_table(fields: list[_Field]) -> _KeyTable:
    keys = [field.key.encode() for field in fields]
    lengths = np.array(list(map(len, keys)))
    columns = np.cumsum(lengths) - lengths, lengths, [field.parent_index for field in fields]
    slots = np.full(_KEY_SLOT_COUNT, _NO_FIELD)
    predictions = np.zeros((_PREDICTED_KEY_COUNT, 4), np.int64)
    return _KeyTable(pad_text(b"".join(keys)), np.column_stack(columns), slots, predictions)


def _convert_values(
    text: Array,
    fields: list[_Field],
    spans: Array,
    value_types: list[int],
    scanned_types: Mapping[str, type[pl.DataType]],
) -> dict[int, pl.Series]:
    """Return the column of each field that is not a struct and has a value, by its index."""
    columns, encoded_indices, decimal_indices = {}, [], []
    for index, (key, dtype, _) in enumerate(fields):
        if dtype == pl.Struct or not (value_type := value_types[index] & ~_NULL):
            continue
        scanned_type = scanned_types.get(key, pl.String)
        is_quoted = dtype == pl.String and value_type == _STRING
        if is_quoted:
            scanned_type = scanned_type if scanned_type == pl.Datetime else pl.String
        elif scanned_type == pl.Float64 and not value_type & ~(_INTEGER | _DECIMAL):
            decimal_indices.append(index)
        elif dtype != pl.String or value_type & ~(_INTEGER | _LITERAL):
            scanned_type = pl.String
            encoded_indices.append(index)
        columns[index] = SpanColumn(2 * index, scanned_type, is_quoted)
    offsets = spans.reshape(len(spans), -1)
    values = dict(zip(columns, convert_spans(text, offsets, list(columns.values())), strict=True))
    values |= {index: values[index].cast(pl.Float64) for index in decimal_indices}
    for index in encoded_indices:
        values[index] = _decode_values(values[index], fields[index].dtype)
    return values


def _decode_values(values: pl.Series, dtype: Any) -> pl.Series:
    """Let polars decode each distinct JSON value, such as a list or a string with escapes."""
    codes, distinct = encode_dictionary(values)
    joined = distinct.fill_null("null").str.join('}\n{"v":').cast(pl.Binary).item()
    decoded = pl.read_ndjson(b'{"v":%b}' % joined, schema={"v": dtype}, ignore_errors=True)
    return decoded.to_series().rechunk()[codes]


@kernel
def _count_lines(text: Array) -> int:
    line_count = 0
    for start in range(0, len(text) - MASK_BYTES, MASK_BYTES):
        line_feeds = match_equal(text, start, LINE_FEED)
        while line_feeds:
            line_feeds &= line_feeds - np.uint64(1)
            line_count += 1
    return line_count


@kernel
def _find_in_every_line(text: Array, marker: Array, length: int) -> bool:
    is_found = False
    for start in range(0, len(text) - MASK_BYTES, MASK_BYTES):
        candidates = match_equal(text, start + 1, marker[1]) & match_equal(text, start, marker[0])
        candidates |= match_equal(text, start, LINE_FEED)
        while candidates:
            offset = start + count_trailing_zeros(candidates)
            candidates &= candidates - np.uint64(1)
            if text[offset] != LINE_FEED:
                is_found = is_found or are_slices_equal(text, offset, marker, 0, length)
            elif is_found:
                is_found = False
            else:
                return False
    return True


@kernel
def _scan_lines(
    text: Array, keys: _KeyTable, spans: Array, value_types: Array, stack: Array
) -> bool:
    """Write the `SpanColumn` offsets of each row and field, and the types of each field's values.

    Returns False at the first line that is invalid or unusual.
    """
    for field in range(1, len(keys.fields)):
        slot = _find_key_slot(keys, keys.text, *_get_key(keys, field))
        keys.slots[slot] = field
    offset = 0
    for row in range(len(spans)):
        offset = _scan_object(text, _skip_space(text, offset), keys, spans[row], value_types, stack)
        if offset == _INVALID or text[offset] != LINE_FEED:
            return False
        offset += 1
    return True


@subroutine
def _scan_object(
    text: Array, offset: int, keys: _KeyTable, spans: Array, value_types: Array, stack: Array
) -> int:
    """Return the offset after the object. `stack` has each open container's field and offset."""
    if text[offset] != _OPEN_OBJECT:
        return _INVALID
    depth, field, parent, closing_byte, key_count = 0, _ROOT, _NO_FIELD, 0, 0
    while True:
        start, byte = offset, text[np.uint64(offset)]
        is_container = byte in (_OPEN_OBJECT, _OPEN_ARRAY)
        if is_container:
            if depth == _MAX_DEPTH:
                return _INVALID
            stack[depth, 0], stack[depth, 1] = field, start
            depth, parent, closing_byte = depth + 1, field, _get_closing_byte(byte)
            offset += 1
        else:
            offset, value_type = _scan_scalar(text, offset)
            if offset == _INVALID or not _add_value(
                spans, value_types, field, start, offset, value_type
            ):
                return _INVALID
        offset = _skip_space(text, offset)
        while text[np.uint64(offset)] == closing_byte:
            depth, offset, is_container = depth - 1, offset + 1, False
            value_type = _OBJECT if closing_byte == _CLOSE_OBJECT else _OTHER
            if not _add_value(spans, value_types, parent, stack[depth, 1], offset, value_type):
                return _INVALID
            offset = _skip_space(text, offset)
            if not depth:
                return offset
            parent, closing_byte = stack[depth - 1, 0], _get_closing_byte(text[stack[depth - 1, 1]])
        if not is_container:
            if text[np.uint64(offset)] != _COMMA:
                return _INVALID
            offset = _skip_space(text, offset + 1)
        field = _NO_FIELD
        if closing_byte == _CLOSE_OBJECT:
            offset, field = _scan_key(text, offset, keys, parent, key_count)
            if offset == _INVALID:
                return _INVALID
            offset, key_count = _skip_space(text, offset), key_count + 1
            if text[np.uint64(offset)] != _COLON:
                return _INVALID
            offset = _skip_space(text, offset + 1)


@inline_subroutine
def _scan_key(
    text: Array, offset: int, keys: _KeyTable, parent: int, position: int
) -> tuple[int, int]:
    """Return the offset after a key, and its field. It is usually the previous line's key."""
    last_key = keys.predictions[np.uint64(position & (_PREDICTED_KEY_COUNT - 1))]
    length = last_key[1]
    is_comparable = 0 < length <= len(text) - MASK_BYTES - offset and last_key[2] == parent
    if is_comparable and are_slices_equal(text, offset, text, last_key[0], length):
        return offset + length, last_key[3]
    end = _find_string_break(text, offset + 1)
    if text[np.uint64(offset)] != _QUOTE or text[np.uint64(end)] != _QUOTE:
        return _INVALID, _NO_FIELD
    field = keys.slots[_find_key_slot(keys, text, offset + 1, end - offset - 1, parent)]
    last_key[0], last_key[1], last_key[2], last_key[3] = offset, end + 1 - offset, parent, field
    return end + 1, field


@inline_subroutine
def _get_closing_byte(opening_byte: int) -> int:
    return _CLOSE_OBJECT if opening_byte == _OPEN_OBJECT else _CLOSE_ARRAY


@inline_subroutine
def _add_value(
    spans: Array, value_types: Array, field: int, start: int, end: int, value_type: int
) -> bool:
    """Return False if the field already has a value."""
    if field == _NO_FIELD:
        return True
    index = np.uint64(field)
    is_new = spans[index, 1] == 0
    spans[index, 0], spans[index, 1] = end if value_type == _NULL else start - 1, end
    value_types[index] |= value_type
    return bool(is_new)


@inline_subroutine
def _get_key(keys: _KeyTable, field: int) -> tuple[int, int, int]:
    index = np.uint64(field)
    return keys.fields[index, 0], keys.fields[index, 1], keys.fields[index, 2]


@inline_subroutine
def _find_key_slot(keys: _KeyTable, text: Array, start: int, length: int, parent: int) -> Any:
    """Return the slot of the key in the field `parent`, or else an empty slot."""
    slot = hash_slice(text, start, length) & np.uint64(_KEY_SLOT_COUNT - 1)
    while keys.slots[slot] != _NO_FIELD:
        key_start, key_length, key_parent = _get_key(keys, keys.slots[slot])
        is_similar = key_length == length and key_parent == parent
        if is_similar and are_slices_equal(text, start, keys.text, key_start, length):
            break
        slot = (slot + np.uint64(1)) & np.uint64(_KEY_SLOT_COUNT - 1)
    return slot


@inline_subroutine
def _scan_scalar(text: Array, offset: int) -> tuple[int, int]:
    """Return the offset after a value, and its type."""
    byte = text[np.uint64(offset)]
    if byte == _QUOTE:
        return _scan_string(text, offset + 1)
    if byte <= _NINE:
        return _scan_number(text, offset)
    if load_prefix(text, offset, 4) == _TRUE_WORD:
        return offset + 4, _LITERAL
    if load_prefix(text, offset, 5) == _FALSE_WORD:
        return offset + 5, _LITERAL
    return offset + 4 if load_prefix(text, offset, 4) == _NULL_WORD else _INVALID, _NULL


@inline_subroutine
def _scan_string(text: Array, offset: int) -> tuple[int, int]:
    offset, value_type = _find_string_break(text, offset), _STRING
    while text[np.uint64(offset)] == _BACKSLASH:
        if text[offset + 1] == _LETTER_U:
            for index in range(offset + 2, offset + 6):
                if not _IS_HEX_DIGIT[text[index]]:
                    return _INVALID, _OTHER
            if text[offset + 2] | _LOWERCASE_BIT == _LETTER_D:  # It may be an unpaired surrogate.
                return _INVALID, _OTHER
        elif not _IS_SHORT_ESCAPE[text[offset + 1]]:
            return _INVALID, _OTHER
        offset, value_type = _find_string_break(text, offset + 2), _OTHER
    return offset + 1 if text[np.uint64(offset)] == _QUOTE else _INVALID, value_type


@inline_subroutine
def _find_string_break(text: Array, offset: int) -> int:
    """Return the offset of the next quote, backslash or control character."""
    while True:
        breaks = match_equal(text, offset, _QUOTE) | match_equal(text, offset, _BACKSLASH)
        breaks |= match_below(text, offset, _SPACE)
        if breaks:
            return offset + count_trailing_zeros(breaks)
        offset += MASK_BYTES


@inline_subroutine
def _scan_number(text: Array, start: int) -> tuple[int, int]:
    first_digit = start + (text[np.uint64(start)] == _MINUS)
    offset = _skip_digits(text, first_digit)
    max_digit_count = 1 if text[np.uint64(first_digit)] == _ZERO else _MAX_INTEGER_DIGITS
    is_valid = 0 < offset - first_digit <= max_digit_count
    value_type = _INTEGER if first_digit == start else _DECIMAL  # polars reads "-0" as "0".
    if text[np.uint64(offset)] == _POINT:
        first_digit, value_type = offset + 1, _DECIMAL
        offset = _skip_digits(text, first_digit)
        is_valid &= offset > first_digit
    if text[np.uint64(offset)] | _LOWERCASE_BIT == _LETTER_E:
        first_digit, value_type = offset + 1 + (text[offset + 1] in (_MINUS, _PLUS)), _DECIMAL
        offset = _skip_digits(text, first_digit)
        is_valid &= 0 < offset - first_digit <= _MAX_EXPONENT_DIGITS
    return offset if is_valid else _INVALID, value_type


@inline_subroutine
def _skip_digits(text: Array, offset: int) -> int:
    """Skip up to `MASK_BYTES` digits."""
    others = match_below(text, offset, _ZERO) | ~match_below(text, offset, _NINE + 1)
    return offset + count_trailing_zeros(others)


@inline_subroutine
def _skip_space(text: Array, offset: int) -> int:
    while text[np.uint64(offset)] <= _SPACE and text[offset] in (_SPACE, _TAB, _RETURN):
        offset += 1
    return offset
