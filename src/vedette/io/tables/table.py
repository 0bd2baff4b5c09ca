"""A typed table over a file, a directory of files or a data frame."""

import os
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import cached_property, lru_cache, partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import polars as pl

from vedette.errors import ErrorCode, InputError
from vedette.io.normalization import normalize_column_name
from vedette.io.streams import COMPRESSION_FORMATS
from vedette.io.tables.chunks import DtypesByIndex, TableChunk, TableFile
from vedette.io.tables.columns import ColumnBuilder, cast_to_float32, cast_to_string, take_values
from vedette.io.tables.formats import (
    FRAME_SOURCE_NAME,
    open_table_directory,
    open_table_file,
    read_dataframe,
)
from vedette.io.tables.layouts import LAYOUTS, DatasetLayout, detect_layout
from vedette.progress import format_names, is_progress_visible, show_progress_bar
from vedette.section import Array
from vedette.threads import map_in_threads

MAX_COLUMNS = 50_000
MAX_TABLE_CELLS = 1_000_000_000
"""Applies to `Table.read_frame`. Streaming has no limit."""

_EXCLUDED_COLUMN_KEYS = {
    normalize_column_name(name) for layout in LAYOUTS.values() for name in layout.excluded_columns
}
_REPLACED_LABEL_KEYS = {
    normalize_column_name(name)
    for layout in LAYOUTS.values()
    for name in (layout.label_column, *layout.label_aliases)
    if layout.label_replacements
}


class PandasFrame(Protocol):
    """Matches a pandas DataFrame without importing pandas."""

    @property
    def iloc(self) -> Any: ...


class RowSelector(Protocol):
    """See `RowSampler`."""

    def select_rows(self, labels: pl.Series) -> Array: ...

    def compact_rows(self, label_name: str) -> Array | None: ...


class _ColumnEntry(NamedTuple):
    position: int
    name: str


type DataSource = str | os.PathLike[str] | pl.DataFrame | pl.LazyFrame | PandasFrame
type _ColumnsByKey = Mapping[str, _ColumnEntry]
type _DtypesByName = Mapping[str, type[pl.DataType]]


class Table:
    """The rows of one or more files, whose columns are matched by normalized name."""

    def __init__(self, name: str, table_files: Sequence[TableFile]) -> None:
        self.name = name
        self.empty_row_count = 0
        """The number of empty rows that the latest pass over the table has skipped."""
        self._files = [
            (table_file, _index_columns(table_file.name, tuple(table_file.columns)))
            for table_file in table_files
        ]

    @property
    def columns(self) -> list[str]:
        return list(self._names_by_key.values())

    @cached_property
    def layout(self) -> DatasetLayout | None:
        return detect_layout(self._names_by_key)

    def read_frame(
        self,
        string_columns: Sequence[str] = (),
        unused_columns: Collection[str] = (),
        sampler: RowSelector | None = None,
    ) -> pl.DataFrame:
        """Read every row, with each column as Float64 or cleaned String, and null for missing.

        `string_columns` are never parsed as numbers. `unused_columns` are filled with nulls.
        `sampler` selects rows by the first of `string_columns`.
        """
        categorical_columns = self.layout.categorical_columns if self.layout else ()
        excluded_columns = self.layout.excluded_columns if self.layout else {}
        string_keys = set(map(normalize_column_name, [*string_columns, *categorical_columns]))
        unused_keys = set(map(normalize_column_name, unused_columns))
        builders = {
            name: ColumnBuilder(name, key in string_keys, is_lenient=name in excluded_columns)
            for key, name in self._names_by_key.items()
            if key not in unused_keys
        }

        def get_float_dtypes() -> _DtypesByName:
            return {name: pl.Float64 for name, builder in builders.items() if builder.is_numeric}

        self._check_size(0 if sampler else sum(file.row_count for file, _ in self._files))
        row_count = read_count = 0
        total = self._estimate_row_count() if is_progress_visible() else None
        with show_progress_bar("Reading", total, "" if total else "rows") as update_progress:
            for table_file, (columns, row_numbers, _) in self._iter_chunks(
                list(builders), get_float_dtypes
            ):
                update_progress(read_count := read_count + len(row_numbers))
                if sampler:
                    labels = cast_to_string(columns[list(builders).index(string_columns[0])])
                    indices = np.flatnonzero(sampler.select_rows(labels))
                    if len(indices) < len(row_numbers):
                        columns = [take_values(column, indices) for column in columns]
                        row_numbers = array("q", map(row_numbers.__getitem__, indices.tolist()))
                row_count += len(row_numbers)
                self._check_size(row_count)
                locate_row = table_file.create_row_locator(row_numbers)
                for builder, column in zip(builders.values(), columns, strict=True):
                    builder.append_chunk(column, table_file.decimal_separator, locate_row)
                if sampler and (mask := sampler.compact_rows(string_columns[0])) is not None:
                    row_count = int(mask.sum())
                    for builder in builders.values():
                        builder.filter_rows(mask)
        if not row_count:
            raise InputError(
                f"{self.name}: has no rows. Specify a table with at least one.",
                ErrorCode.EMPTY_INPUT,
            )
        nulls = pl.repeat(None, row_count, eager=True)

        def build_column(name: str) -> pl.Series:
            return builders.pop(name).build_series() if name in builders else nulls.alias(name)

        return pl.DataFrame(list(map_in_threads(build_column, self.columns, row_count)))

    def iter_batches(
        self, numeric_columns: Sequence[str], string_columns: Sequence[str]
    ) -> Iterator[pl.DataFrame]:
        """Stream `numeric_columns` as Float32, followed by `string_columns` as String.

        Unlike `read_frame`, this does not apply `clean_text`.
        """
        for frame, _ in self.iter_batches_with_copies(numeric_columns, string_columns, ()):
            yield frame

    def iter_batches_with_copies(
        self,
        numeric_columns: Sequence[str],
        string_columns: Sequence[str],
        copied_columns: Sequence[str],
    ) -> Iterator[tuple[pl.DataFrame, list[pl.Series]]]:
        """Like `iter_batches`, and also yield the unconverted values of `copied_columns`.

        They keep their dtypes in a frame or a single typed file, and are otherwise strings.
        """
        names = [*numeric_columns, *string_columns]
        copied_keys = set(map(normalize_column_name, copied_columns))
        float_dtypes = dict.fromkeys(numeric_columns, pl.Float32)
        for name in numeric_columns if copied_keys else ():
            if normalize_column_name(name) in copied_keys:
                del float_dtypes[name]
        for table_file, chunk in self._iter_chunks([*names, *copied_columns], lambda: float_dtypes):
            separator = table_file.decimal_separator
            locate_row = table_file.create_row_locator(chunk.row_numbers)
            numbers = [
                cast_to_float32(column, name, separator, locate_row)
                for name, column in zip(numeric_columns, chunk.columns, strict=False)
            ]
            texts = [
                cast_to_string(column, separator)
                for column in chunk.columns[len(numbers) : len(names)]
            ]
            columns = [
                column if column.name == name else column.alias(name)
                for name, column in zip(names, numbers + texts, strict=True)
            ]
            is_typed = len(self._files) == 1 and table_file.location_unit != "line"
            copies = [
                (
                    column if is_typed and _has_scalar_dtype(column) else cast_to_string(column)
                ).alias(name)
                for name, column in zip(copied_columns, chunk.columns[len(names) :], strict=True)
            ]
            yield pl.DataFrame(columns), copies

    @cached_property
    def _names_by_key(self) -> dict[str, str]:
        """Each column's name in the first file that has it, by normalized name."""
        names: dict[str, str] = {}
        for _, columns_by_key in self._files:
            for key, entry in columns_by_key.items():
                names.setdefault(key, entry.name)
        # Only one of CIC-IDS2018's files has the address columns.
        excluded_columns = layout.excluded_columns if (layout := detect_layout(names)) else ()
        for key in map(normalize_column_name, excluded_columns):
            if any(key not in columns_by_key for _, columns_by_key in self._files):
                del names[key]
        return names

    def _estimate_row_count(self) -> int | None:
        estimates = [file.row_count or file.estimate_row_count() for file, _ in self._files]
        return sum(estimates) if all(estimates) else None

    def _check_size(self, row_count: int) -> None:
        if row_count * len(self._names_by_key) > MAX_TABLE_CELLS:
            raise InputError(
                f"{self.name}: is over the limit of {MAX_TABLE_CELLS:,} cells to load into memory. "
                "Train on a sample of its rows, or lower --max-rows. Scoring has no such limit.",
                ErrorCode.LIMIT_EXCEEDED,
            )

    def _find_label_to_normalize(self, names: Sequence[str]) -> int | None:
        """Return the index in `names` of a label column that has `label_replacements`."""
        keys = list(map(normalize_column_name, names))
        if _REPLACED_LABEL_KEYS.isdisjoint(keys):  # Avoids layout detection in most scoring calls.
            return None
        if not (self.layout and self.layout.label_replacements):
            return None
        label_key = normalize_column_name(self.layout.label_column)
        return keys.index(label_key) if label_key in keys else None

    def _iter_chunks(
        self, names: Sequence[str], get_float_dtypes: Callable[[], _DtypesByName]
    ) -> Iterator[tuple[TableFile, TableChunk]]:
        """Yield the columns `names` of the non-empty rows, with the file that they come from."""
        # Check every file's columns before reading the first row.
        file_indices = [
            (table_file, _find_column_indices(table_file, columns_by_key, names))
            for table_file, columns_by_key in self._files
        ]
        label_index = self._find_label_to_normalize(names)
        self.empty_row_count = 0
        for table_file, indices in file_indices:
            has_rows = False
            for raw_chunk in table_file.iter_chunks(
                partial(_get_dtypes_by_index, get_float_dtypes, indices)
            ):
                chunk = raw_chunk.drop_empty_rows()
                self.empty_row_count += chunk.empty_row_count
                if not chunk.row_numbers:
                    continue
                columns = [chunk.columns[indices[name]] for name in names]
                if label_index is not None and self.layout:
                    labels = cast_to_string(columns[label_index])
                    columns[label_index] = self.layout.normalize_labels(labels)
                has_rows = True
                yield table_file, TableChunk(columns, chunk.row_numbers)
            if not has_rows and table_file.name != FRAME_SOURCE_NAME:
                raise InputError(
                    f"{table_file.name}: has a header but no rows. Export it again with its data.",
                    ErrorCode.EMPTY_INPUT,
                )


def open_table(source: DataSource, expected_columns: Sequence[str] = ()) -> Table:
    """Open a file, a directory of files or a data frame, without reading its rows.

    `expected_columns` helps to select a worksheet and to find a header below titles.
    """
    if not isinstance(source, str | os.PathLike):
        return Table(FRAME_SOURCE_NAME, [read_dataframe(source)])
    path = Path(source).expanduser()
    if path.is_dir():
        return Table(str(path), open_table_directory(path, expected_columns))
    return Table(str(path), [open_table_file(path, expected_columns)])


def derive_site_names(sources: Sequence[DataSource]) -> list[str]:
    """Return a unique name for each source: its stem, or its parent's name if stems collide."""
    candidates = [_get_name_candidates(source, number) for number, source in enumerate(sources, 1)]
    # Site names become file names, and some file systems are case-insensitive.
    stem_counts = Counter(stem.casefold() for stem, _ in candidates)
    names: dict[str, str] = {}
    for stem, parent_name in candidates:
        base_name = stem if stem_counts[stem.casefold()] == 1 else parent_name
        name = base_name
        suffixes = count(2)
        while name.casefold() in names:
            name = f"{base_name}-{next(suffixes)}"
        names[name.casefold()] = name
    return list(names.values())


def _has_scalar_dtype(column: pl.Series) -> bool:
    """Return True for the dtypes, other than text, that every output format can hold."""
    return column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Date, pl.Datetime)


def _get_name_candidates(source: DataSource, site_number: int) -> tuple[str, str]:
    """Return the stem of `source` and the name of its parent directory."""
    default_name = f"site-{site_number}"
    if not isinstance(source, str | os.PathLike):
        return default_name, default_name
    path = Path(os.path.normpath(Path(source).expanduser().absolute()))
    stem = (path.with_suffix("") if path.suffix.lower() in COMPRESSION_FORMATS else path).stem
    stem = (path.name if path.is_dir() else stem) or default_name
    return stem, path.parent.name or stem


@lru_cache(maxsize=16)  # A caller that scores many frames passes the same names each time.
def _index_columns(location: str, names: tuple[str, ...]) -> _ColumnsByKey:
    """Validate a header, and return each column's position and trimmed name by normalized name."""
    if len(names) > MAX_COLUMNS:
        raise InputError(
            f"{location}: {len(names):,} columns are over the limit of {MAX_COLUMNS:,}. "
            "Save the table with fewer columns, and one row on each line.",
            ErrorCode.LIMIT_EXCEEDED,
        )
    columns_by_key: dict[str, _ColumnEntry] = {}
    for position, raw_name in enumerate(names):
        name = raw_name.strip() or f"column {position + 1}"
        # CIC-IDS2017 has one column twice, and its layout excludes the second as "NAME.1".
        is_duplicate = normalize_column_name(name) in columns_by_key
        if is_duplicate and normalize_column_name(f"{name}.1") in _EXCLUDED_COLUMN_KEYS:
            name += ".1"
        if name == "*" or (name.startswith("^") and name.endswith("$")):
            raise InputError(  # polars would interpret it as a column selector.
                f"{location}: column {position + 1} cannot be named {name!r}. Rename it.",
                ErrorCode.MALFORMED_INPUT,
            )
        entry = columns_by_key.setdefault(normalize_column_name(name), _ColumnEntry(position, name))
        if entry.position != position:
            raise InputError(
                f"{location}: columns {entry.position + 1} and {position + 1} are both named "
                f"{name!r}, ignoring case and word separators. Rename or remove one.",
                ErrorCode.MALFORMED_INPUT,
            )
    return columns_by_key


def _find_column_indices(
    table_file: TableFile, columns_by_key: _ColumnsByKey, names: Sequence[str]
) -> dict[str, int]:
    try:
        return {name: columns_by_key[normalize_column_name(name)].position for name in names}
    except KeyError:
        missing = [name for name in names if normalize_column_name(name) not in columns_by_key]
    unused_keys = sorted(columns_by_key.keys() - map(normalize_column_name, names))
    if len(columns_by_key) == 1 and table_file.location_unit == "line":
        remedy = "Only one column was found: separate them by commas, semicolons, tabs or pipes."
    elif similar_keys := get_close_matches(normalize_column_name(missing[0]), unused_keys, n=1):
        remedy = f"Is {columns_by_key[similar_keys[0]].name!r} misnamed?"
    else:
        remedy = "Add it, or check the header."
    raise InputError(
        f"{table_file.name}: missing column {format_names(missing, max_count=5)}. {remedy}",
        ErrorCode.COLUMN_NOT_FOUND,
    )


def _get_dtypes_by_index(
    get_dtypes: Callable[[], _DtypesByName], indices: Mapping[str, int]
) -> DtypesByIndex:
    return {indices[name]: dtype for name, dtype in get_dtypes().items()}
