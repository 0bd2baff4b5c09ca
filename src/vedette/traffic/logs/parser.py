"""The parser base classes, and readers of delimited and JSON lines."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import ClassVar

import polars as pl

from vedette.traffic.logs.json_scanner import try_scan_json
from vedette.traffic.logs.schema import LogFormat

JSON_OBJECT_PATTERN = r"^\s*\{"


class LineParser:
    """Splits lines into fields, and counts the malformed ones by reason."""

    def __init__(self, malformed_counts: Counter[str], state: Mapping[str, str]) -> None:
        self.malformed_counts = malformed_counts
        self.state = dict(state)
        """What later lines need from earlier ones, such as the header. It is stored on restart."""

    def count_malformed(self, reason: str, line_count: int = 1) -> None:
        if line_count:
            self.malformed_counts[reason] += line_count

    def count_missing_fields(self, field_names: Sequence[str], line_count: int) -> None:
        self.count_malformed(f"missing {', '.join(field_names)}", line_count)

    def remove_malformed(
        self, rows: pl.DataFrame, is_malformed: pl.Expr, reason: str
    ) -> pl.DataFrame:
        valid_rows = rows.remove(is_malformed)
        self.count_malformed(reason, len(rows) - len(valid_rows))
        return valid_rows

    def split_at_headers(self, lines: pl.Series, is_header: pl.Series) -> Iterator[pl.Series]:
        """Yield each run of data lines, after passing the headers before it to `parse_header`."""
        start = 0
        for header_index in (*is_header.arg_true(), len(lines)):
            if header_index > start:
                yield lines[start:header_index]
            if header_index < len(lines):
                self.parse_header(lines[header_index])
            start = header_index + 1

    def parse_header(self, header_line: str) -> None:
        self.state["header"] = header_line

    def split_fields(
        self, lines: pl.Series, field_names: Sequence[str], separator: str
    ) -> pl.DataFrame:
        """Split `lines` into string columns. A line with another field count is malformed."""
        fields = lines.str.split_exact(separator, len(field_names)).struct.unnest()
        last_field, extra_field = fields.get_columns()[-2:]
        if last_field.has_nulls() or extra_field.null_count() < len(extra_field):
            is_blank = extra_field.str.strip_chars().fill_null("") == ""  # A trailing separator.
            fields = fields.filter(last_field.is_not_null() & is_blank)
            self.count_malformed("wrong number of fields", len(lines) - len(fields))
        return pl.DataFrame(dict(zip(field_names, fields.get_columns(), strict=False)))

    def parse_json_objects(self, lines: pl.Series, schema: pl.Schema) -> pl.DataFrame:
        """Return the `schema` keys of each line. A line that is not a JSON object is malformed."""
        objects = read_json_objects(lines, schema)
        self.count_malformed("not JSON", len(lines) - len(objects))
        return objects


class LogParser(LineParser, ABC):
    """The base class of flow log formats. Register a subclass in `registry.LOG_PARSERS`."""

    log_format: ClassVar[LogFormat]

    signature: ClassVar[re.Pattern[bytes]]
    """Matches a line that occurs in no other format."""

    is_unidirectional: ClassVar[bool] = False
    """True if each direction of a connection is a separate row, with a column of TCP `flags`."""

    def __init__(self, malformed_counts: Counter[str], state: Mapping[str, str]) -> None:
        super().__init__(malformed_counts, state)
        self.warnings: set[str] = set()
        """What the parsed lines omit, and its effect. Each is logged once, after the file name."""

    @abstractmethod
    def parse_lines(self, lines: pl.Series) -> Iterator[pl.DataFrame]:
        """Yield typed rows in line order, for `validate_flows` to check."""

    def parse_bytes(self, text: bytes) -> Iterator[pl.DataFrame]:
        """Parse `text`, which consists of complete lines."""
        return self.parse_lines(split_lines(text))


def repair_encoding(text: bytes) -> bytes:
    """Return valid UTF-8 without byte order marks."""
    return text if text.isascii() else text.decode(errors="replace").replace("\ufeff", "").encode()


def split_lines(text: bytes) -> pl.Series:
    """Return the non-blank lines of `text`."""
    # The leading line feed prevents polars from treating the first bytes as a compression magic.
    lines = pl.read_lines(b"\n" + repair_encoding(text)).to_series()
    return lines.filter(lines.str.contains(r"\S"))


def read_json_objects(lines: pl.Series, schema: pl.Schema) -> pl.DataFrame:
    """Return the `schema` keys of each line that is a JSON object, and skip the other lines."""
    lines = lines.filter(lines.str.contains(JSON_OBJECT_PATTERN))
    if lines.is_empty():
        return schema.to_frame()
    text = lines.str.join("\n").cast(pl.Binary).item()
    if (objects := try_scan_json(text, schema)) is not None:
        return objects
    with suppress(pl.exceptions.ComputeError):
        return pl.read_ndjson(text, schema=schema, ignore_errors=True).rechunk()
    # One invalid line fails the whole read. Validation finds most, and bisection finds the rest.
    valid_lines = lines.filter(lines.str.json_path_match("$").is_not_null())
    if len(valid_lines) < len(lines):
        return read_json_objects(valid_lines, schema)
    middle = len(lines) // 2
    if not middle:
        return schema.to_frame()
    return pl.concat(read_json_objects(half, schema) for half in (lines[:middle], lines[middle:]))


def create_string_fields(*keys: str) -> dict[str, pl.DataType]:
    """Declare JSON keys as strings, so that a mistyped value differs from an absent one."""
    return dict.fromkeys(keys, pl.String())


def resolve_field_aliases(
    fields: pl.DataFrame, aliases: Mapping[str, Sequence[str]]
) -> pl.DataFrame:
    """Add a trimmed column for each name in `aliases`, which is null if blank or absent."""
    columns = {}
    for name, alias_names in aliases.items():
        existing_names = [alias for alias in alias_names if alias in fields]
        value = pl.coalesce(existing_names) if existing_names else pl.lit(None, pl.String)
        columns[name] = value.str.strip_chars().replace("", None)
    return fields.with_columns(**columns)
