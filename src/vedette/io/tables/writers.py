"""Streaming CSV, Parquet and JSON Lines writers."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import polars as pl

from vedette.errors import ErrorCode, InputError
from vedette.io.files import (
    open_atomic_writer,
    open_temporary_file,
    read_prefix,
    translate_write_errors,
)

_FORMULA_PATTERN = r"^(\s*[=+\-@]|[\t\r])"
_NUMBER_PATTERN = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
_JSON_BLOCK_BYTES = 1 << 22


def write_table(batches: Iterable[pl.DataFrame], path: Path) -> int:
    """Write `batches` atomically, in the format of the suffix of `path`. Return the row count."""
    write_batches = TABLE_WRITERS[get_output_suffix(path)]
    row_count = 0

    def count_batch_rows() -> Iterator[pl.DataFrame]:
        nonlocal row_count
        for batch in batches:
            row_count += batch.height
            yield batch

    with open_atomic_writer(path) as stream:
        write_batches(count_batch_rows(), stream, path)
    return row_count


def get_output_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`. Raise InputError if it has no writer."""
    if (suffix := path.suffix.lower()) not in TABLE_WRITERS:
        raise InputError(
            f"{path}: unknown output format. Use one of the suffixes {', '.join(TABLE_WRITERS)}.",
            ErrorCode.INVALID_OPTION,
        )
    return suffix


def read_column_names(path: Path) -> list[str] | None:
    """Return the columns of a file that `write_table` wrote, or None for any other file."""
    suffix = get_output_suffix(path)
    if suffix == ".parquet":
        try:
            with path.open("rb") as stream:
                return list(pl.read_parquet_schema(stream))
        except pl.exceptions.PolarsError, pl.exceptions.PanicException:
            return None
    first_line = read_prefix(path).splitlines()[0].decode()
    if suffix == ".csv":
        return first_line.split(",")
    if not isinstance(first_row := json.loads(first_line), dict):
        return None
    # A key may have been added to any row. Counting keys is much faster than parsing them.
    with path.open("rb") as stream:
        while block := stream.read(_JSON_BLOCK_BYTES) + stream.readline(_JSON_BLOCK_BYTES):
            if block.count(b'":') != len(first_row) * (block.rstrip().count(b"\n") + 1):
                return None
    return list(first_row)


def _write_csv(batches: Iterator[pl.DataFrame], stream: BinaryIO, path: Path) -> None:
    for index, batch in enumerate(batches):
        escaped = pl.DataFrame([_escape_formulas(column) for column in batch])
        escaped.write_csv(stream, include_header=index == 0)


def _escape_formulas(column: pl.Series) -> pl.Series:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(column.dtype, pl.String | pl.Enum | pl.Categorical):
        return column
    values = column.unique().cast(pl.String)
    is_formula = values.str.contains(_FORMULA_PATTERN) & ~values.str.contains(_NUMBER_PATTERN)
    formulas = values.filter(is_formula)
    return column.cast(pl.String).replace(formulas, "'" + formulas) if len(formulas) else column


def _write_jsonl(batches: Iterator[pl.DataFrame], stream: BinaryIO, path: Path) -> None:
    for batch in batches:
        batch.write_ndjson(stream)


def _write_parquet(batches: Iterator[pl.DataFrame], stream: BinaryIO, path: Path) -> None:
    # polars cannot append to Parquet, and would consume batches on threads that Ctrl-C cannot
    # interrupt. So they are spooled beside the output: the temporary directory may be a tmpfs.
    with translate_write_errors(path):
        spool_directory = tempfile.TemporaryDirectory(".partial", ".", path.parent)
    with spool_directory as spool:
        batch_paths = []
        for index, batch in enumerate(batches):
            batch_paths.append(Path(spool, str(index)).absolute())
            with open_temporary_file(batch_paths[-1], path) as batch_stream:
                batch.write_parquet(batch_stream, compression="lz4", statistics=False)
        scan = pl.scan_parquet(batch_paths, glob=False) if batch_paths else pl.LazyFrame()
        scan.sink_parquet(stream)


TABLE_WRITERS: dict[str, Callable[[Iterator[pl.DataFrame], BinaryIO, Path], None]] = {
    ".csv": _write_csv,
    ".parquet": _write_parquet,
    ".jsonl": _write_jsonl,
}
