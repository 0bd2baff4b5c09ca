"""The interface that each table format implements: column names and row chunks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import polars as pl

from vedette.io.normalization import MISSING_VALUE_TOKENS
from vedette.io.tables.columns import RowLocator
from vedette.io.tables.number_formats import DecimalSeparator

CHUNK_CELL_COUNT = 2_000_000

type DtypesByIndex = Mapping[int, type[pl.DataType]]

type FloatDtypesGetter = Callable[[], DtypesByIndex]
"""Returns the columns that should be numeric in the next chunk, as a hint for the parser."""


class TableChunk(NamedTuple):
    """Consecutive rows of a `TableFile`."""

    columns: list[pl.Series]
    """In the order of `TableFile.columns`, with the dtypes of the source."""

    row_numbers: Sequence[int]
    """The 1-based line or row number of each row."""

    empty_row_count: int = 0
    """The number of empty rows that were dropped from this chunk."""

    def slice_rows(self, row_slice: slice) -> TableChunk:
        columns = [column[row_slice] for column in self.columns]
        return TableChunk(columns, self.row_numbers[row_slice])

    def drop_empty_rows(self) -> TableChunk:
        """Drop the rows in which every value is missing."""
        is_empty = None
        for column in self.columns:
            is_missing = _compute_missing_mask(column)
            is_empty = is_missing if is_empty is None else is_empty & is_missing
            if not is_empty.any():  # Almost always true after the first column.
                return self
        if is_empty is None:
            return self
        empty_row_count = self.empty_row_count + int(is_empty.sum())
        return self._drop_rows(is_empty)._replace(empty_row_count=empty_row_count)

    def drop_repeated_headers(self, names: Sequence[str]) -> TableChunk:
        """Drop the rows that equal the header, as in concatenated files."""
        if any(column.dtype != pl.String for column in self.columns):
            return self  # A numeric column was parsed without error, so no row is a header.
        is_header = pl.repeat(True, len(self.row_numbers), eager=True)
        for name, column in zip(names, self.columns, strict=True):
            is_header &= column.str.strip_chars().str.to_lowercase().fill_null("") == name.lower()
            if not is_header.any():
                return self
        return self._drop_rows(is_header)

    def _drop_rows(self, mask: pl.Series) -> TableChunk:
        retained_indices = (~mask).arg_true()
        row_numbers = pl.Series(self.row_numbers).gather(retained_indices).to_list()
        columns = [column.gather(retained_indices) for column in self.columns]
        return TableChunk(columns, row_numbers, self.empty_row_count)


class TableFile(NamedTuple):
    """One file or data frame of a table."""

    name: str
    columns: Sequence[str]
    iter_chunks: Callable[[FloatDtypesGetter], Iterator[TableChunk]]
    location_unit: str = "row"
    decimal_separator: DecimalSeparator = None
    row_count: int = 0
    """0 if it is unknown until the rows are read."""

    estimate_row_count: Callable[[], int] = lambda: 0
    """For the progress bar, if `row_count` is unknown."""

    def create_row_locator(self, row_numbers: Sequence[int]) -> RowLocator:
        """Return a function from a row index in a chunk to its location, for messages."""
        return lambda index: f"{self.name}, {self.location_unit} {row_numbers[index]}"


def get_chunk_row_count(column_count: int) -> int:
    """Return the number of rows in a chunk of about `CHUNK_CELL_COUNT` values."""
    return max(1, CHUNK_CELL_COUNT // max(column_count, 16))


def _compute_missing_mask(column: pl.Series) -> pl.Series:
    if column.dtype.is_float():
        return column.is_nan().fill_null(True) if column.has_nulls() else column.is_nan()
    if isinstance(column.dtype, pl.String | pl.Categorical | pl.Enum):
        text = column.cast(pl.String).str.strip_chars()
        return text.is_in(list(MISSING_VALUE_TOKENS)).fill_null(True)
    return column.is_null()
