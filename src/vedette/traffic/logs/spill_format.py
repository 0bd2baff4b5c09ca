"""The format of the blocks in a sort's temporary file, where each byte costs time."""

from io import BytesIO
from typing import NamedTuple

import polars as pl

from vedette.traffic.logs.field_spans import create_null_column
from vedette.traffic.string_dictionary import encode_dictionary


class BlockLayout(NamedTuple):
    """What `decode_block` needs besides the bytes."""

    schema: pl.Schema
    dictionary_offset: int
    dictionary_sizes: dict[str, int]


def encode_block(rows: pl.DataFrame, buffer: BytesIO) -> BlockLayout:
    """Write `rows` with narrow integers, a dictionary of repeated strings, and no null columns."""
    columns, dictionaries = [], {}
    for column in rows:
        if not column.count():
            continue
        if column.dtype == pl.String:
            codes, values = encode_dictionary(column)
            if len(values) < len(codes):
                column, dictionaries[column.name] = pl.Series(column.name, codes), values
        columns.append(_shrink_integers(column) if column.dtype.is_integer() else column)
    _write_frame(pl.DataFrame(columns).rechunk(), buffer)
    dictionary_offset = buffer.tell()
    if dictionaries:
        _write_frame(pl.concat(dictionaries.values()).to_frame(), buffer)
    sizes = {name: len(dictionary) for name, dictionary in dictionaries.items()}
    return BlockLayout(rows.schema, dictionary_offset, sizes)


def decode_block(content: bytes, layout: BlockLayout) -> pl.DataFrame:
    rows = pl.read_ipc_stream(content)
    columns = rows.to_dict()
    if layout.dictionary_sizes:
        strings = pl.read_ipc_stream(content[layout.dictionary_offset :]).to_series()
        for name, size in layout.dictionary_sizes.items():
            columns[name], strings = strings[columns[name]], strings.slice(size)
    return pl.DataFrame(
        columns[name].cast(dtype).alias(name)
        if name in columns
        else create_null_column(name, dtype, len(rows))
        for name, dtype in layout.schema.items()
    )


def _shrink_integers(column: pl.Series) -> pl.Series:
    """A faster equivalent of `Series.shrink_dtype`, which checks each value for overflow."""
    extremes = pl.Series([column.min(), column.max()], dtype=column.dtype)
    return column.cast(extremes.shrink_dtype().dtype, wrap_numerical=True)


def _write_frame(frame: pl.DataFrame, buffer: BytesIO) -> None:
    # The oldest format has no string views, which are larger and slower to validate.
    frame.write_ipc_stream(buffer, compat_level=pl.CompatLevel.oldest())
