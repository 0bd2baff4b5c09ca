"""The fast path for large blocks of regular, delimited lines."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view

from vedette.kernels.jit import kernel
from vedette.kernels.text import LINE_FEED, MASK_BYTES, count_trailing_zeros, match_equal, pad_text
from vedette.section import Array
from vedette.traffic.logs import field_spans
from vedette.traffic.logs.field_spans import SpanColumn, convert_spans

_MIN_SIZE_RATIO = 3
"""Unlike a block of JSON lines, a full block is not divided among several types of record."""


def try_scan_delimited(
    text: bytes,
    field_names: Sequence[str],
    dtypes: Mapping[str, type[pl.DataType]],
    separator: str,
    unset_marker: str,
) -> pl.DataFrame | None:
    """Return the fields in `dtypes`, as `convert_spans` does. `unset_marker` becomes null.

    Returns None if `text` is small, or unless every line has all fields. `text` is valid UTF-8.
    """
    markers = (separator + unset_marker).encode()
    is_supported = len(markers) == 2 and len(separator) == 1 and b"\r" not in text
    if len(text) < _MIN_SIZE_RATIO * field_spans.MIN_SCANNED_BYTES or not is_supported:
        return None
    padded_text, field_count = pad_text(text), len(field_names)
    offsets = np.empty(len(padded_text), np.int32)
    offset_count = _find_delimiters(padded_text, markers[0], field_count, offsets)
    if not offset_count:
        return None
    # Each row's offsets start with the line feed that ends the previous row.
    rows = sliding_window_view(offsets[:offset_count], field_count + 1, writeable=True)
    columns = {
        name: SpanColumn(index, dtypes[name])
        for index, name in enumerate(field_names)
        if name in dtypes
    }
    values = convert_spans(padded_text, rows[::field_count], list(columns.values()), markers[1])
    return pl.DataFrame(dict(zip(columns, values, strict=True)))


@kernel
def _find_delimiters(text: Array, separator: int, field_count: int, offsets: Array) -> int:
    """Write -1, then the offset of each separator and line feed, and return their number.

    Returns 0 unless every line has `field_count` fields.
    """
    offsets[0], offset_count, line_count = -1, 1, 0
    for start in range(0, len(text) - MASK_BYTES, MASK_BYTES):
        line_feeds = match_equal(text, start, LINE_FEED)
        delimiters = line_feeds | match_equal(text, start, separator)
        while delimiters:
            index = count_trailing_zeros(delimiters)
            offsets[np.uint64(offset_count)] = start + index
            offset_count += 1
            line_count += bool(line_feeds >> np.uint64(index) & np.uint64(1))
            delimiters &= delimiters - np.uint64(1)
    if offset_count != line_count * field_count + 1:
        return 0
    for index in range(field_count, offset_count, field_count):
        if text[offsets[index]] != LINE_FEED:
            return 0
    return offset_count
