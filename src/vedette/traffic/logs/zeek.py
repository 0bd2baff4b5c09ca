"""Zeek's logs: the TSV header and escapes, conn.log parsers for TSV and JSON, and a writer."""

import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import Path

import polars as pl

from vedette.io.files import OutputType, open_atomic_writer, read_prefix
from vedette.traffic.logs.delimited_scanner import try_scan_delimited
from vedette.traffic.logs.estimation import COUNTER_COLUMNS, estimate_missing_fields
from vedette.traffic.logs.fields import (
    map_masked_values,
    normalize_flow_label,
    parse_integer,
    parse_optional_number,
    parse_timestamps,
)
from vedette.traffic.logs.json_scanner import try_scan_json
from vedette.traffic.logs.parser import (
    LineParser,
    LogParser,
    create_string_fields,
    repair_encoding,
    split_lines,
)
from vedette.traffic.logs.schema import (
    FLOW_SCHEMA,
    ICMP,
    ICMP6,
    IP_PROTO_COLUMN,
    IS_ICMP,
    TCP,
    UDP,
    UNKNOWN_PROTOCOL,
)

CONN_FIELD_TYPES = {
    "ts": "time",
    "uid": "string",
    "id.orig_h": "addr",
    "id.orig_p": "port",
    "id.resp_h": "addr",
    "id.resp_p": "port",
    "proto": "enum",
    "service": "string",
    "duration": "interval",
    "orig_bytes": "count",
    "resp_bytes": "count",
    "conn_state": "string",
    "local_orig": "bool",
    "local_resp": "bool",
    "missed_bytes": "count",
    "history": "string",
    "orig_pkts": "count",
    "orig_ip_bytes": "count",
    "resp_pkts": "count",
    "resp_ip_bytes": "count",
    "tunnel_parents": "set[string]",
    "ip_proto": "count",
}
ENDPOINT_FIELDS = {
    "src_ip": "id.orig_h",
    "src_port": "id.orig_p",
    "dest_ip": "id.resp_h",
    "dest_port": "id.resp_p",
}
STRING_FIELDS = ("service", "history", "uid")
_REQUIRED_FIELDS = ("ts", *ENDPOINT_FIELDS.values(), "proto")
_RESPONSE_FIELDS = ("conn_state", "history", "resp_pkts", "resp_ip_bytes", "resp_bytes")
"""Each tells whether a connection was answered, and occurs in no protocol log."""

_LABEL_FIELDS = ("label", "detailedlabel")
_FIELD_ALIASES = {
    name.replace(".", "_"): name for name in ENDPOINT_FIELDS.values()
} | dict.fromkeys(("detailed-label", "detailed_label", "det_label"), "detailedlabel")
HEADERLESS_CONN_PATTERN = (
    r"^\d[\d.:TZ+ -]*\t[\w-]+(\t[\da-f.:]+\t\d+){2}\t\w+\t[^\t\d][^\t]*(\t[\d.-]+){3}"
    r"\t(S[0-3FH]R?|R[A-Z0]+|OTH)(\t|\s*$)"
)
"""The default fields up to `conn_state`, as `tail -f conn.log` or `zeek-cut` prints them."""

_PROTOCOL_NUMBERS = {"tcp": {TCP}, "udp": {UDP}, "icmp": {ICMP, ICMP6}}
_MAX_SAMPLE_ROWS = 100
_MAX_SERVICE_COUNT = 5
_IOT23_SEPARATOR = "   "
"""IoT-23 appends its label fields with spaces instead of tabs."""

_MAX_FOOTER_BYTES = 64
_NUMERIC_TYPES = {"time": pl.Float64, "interval": pl.Float64, "count": pl.Int64, "port": pl.Int64}
_SCANNED_DTYPES: dict[str, type[pl.DataType]] = {
    name: _NUMERIC_TYPES.get(CONN_FIELD_TYPES.get(name, ""), pl.String)
    for name in (*CONN_FIELD_TYPES, *_LABEL_FIELDS)
    if name not in ("missed_bytes", "tunnel_parents")
}


class ZeekHeaderParser(LineParser):
    """Tracks the `#` directives of any Zeek TSV log."""

    def parse_header(self, header_line: str) -> None:
        header_line = header_line.rstrip(" \r")
        if header_line.startswith(("#separator ", "#fields")):
            self.state.pop("inferred", None)
        if re.match(r"#fields\W", header_line):
            header_line = header_line.rstrip()
            # `zeek-cut -c -F` changes the separator, but not the `#separator` line.
            if not header_line.startswith(f"#fields{self.separator}") and len(header_line) > 7:
                self.state["separator"] = header_line[len("#fields")]
        if header_line.startswith("#separator "):
            self.state["separator"] = (
                _unescape_field(header_line.removeprefix("#separator ")) or "\t"
            )
            return
        key, _, value = header_line[1:].partition(self.separator)
        # The default set separator is not stored, so that the state of a conn.log omits it.
        is_custom_set_separator = key == "set_separator" and value != self.state.get(key, ",")
        if key in ("fields", "path", "unset_field", "empty_field") or is_custom_set_separator:
            # Corelight's reduced logs have the fields of the complete ones.
            self.state[key] = value.removesuffix("_red") if key == "path" else value

    @property
    def separator(self) -> str:
        return self.state.get("separator", "\t")

    @property
    def field_names(self) -> list[str]:
        names = self.state.get("fields", "").split(self.separator)
        return [_FIELD_ALIASES.get(name, name) for name in names]

    @property
    def unset_marker(self) -> str:
        return self.state.get("unset_field", "-")

    @property
    def empty_marker(self) -> str:
        return self.state.get("empty_field", "(empty)")


class ZeekTsvParser(ZeekHeaderParser, LogParser):
    log_format = "zeek"
    signature = re.compile(
        rf"#fields\W(?=.*\bid[._]orig_h\b|.*\bconn_state\b).*\b({'|'.join(_RESPONSE_FIELDS)})\b"
        rf"|{HEADERLESS_CONN_PATTERN}".encode()
    )

    def parse_bytes(self, text: bytes) -> Iterator[pl.DataFrame]:
        # Separate the header and footer, so that the rows between them can be read in one pass.
        body_start = 0
        while text.startswith(b"#", body_start):
            body_start = text.find(b"\n", body_start) + 1 or len(text)
        footer_search_start = max(body_start, len(text) - _MAX_FOOTER_BYTES)
        body_end = text.find(b"\n#close", footer_search_start) + 1 or len(text)
        for block in filter(None, (text[:body_start], text[body_start:body_end], text[body_end:])):
            for raw_batch in map(pl.DataFrame.rechunk, self._parse_block(block)):
                has_escapes = b"\\" in block or self.separator == ","
                yield _unescape_strings(raw_batch) if has_escapes else raw_batch

    def parse_lines(self, lines: pl.Series) -> Iterator[pl.DataFrame]:
        for rows in self.split_at_headers(lines, lines.str.starts_with("#")):
            if not (header := self._select_header(rows)):
                self.count_malformed("no header", len(rows))
                continue
            if _IOT23_SEPARATOR in header and self.separator != " ":
                rows = rows.str.replace_all(_IOT23_SEPARATOR, self.separator, literal=True)
            field_names = _split_header(header, self.separator)
            if not (missing_names := list_missing_conn_fields(field_names)):
                if self.separator == "," and "service" in field_names:
                    rows = _escape_service_commas(rows, field_names)
                fields = self.split_fields(self._trim_fields(rows), field_names, self.separator)
                yield _convert_fields(fields, self.unset_marker, self.empty_marker, self.warnings)
            elif self.state.get("path", "conn") == "conn":
                self.count_missing_fields(missing_names, len(rows))

    def _trim_fields(self, rows: pl.Series) -> pl.Series:
        if not rows.str.contains(" ", literal=True).any():
            return rows
        padded_separator = (
            " +" if self.separator == " " else f" *{pl.escape_regex(self.separator)} *"
        )
        return rows.str.strip_chars(" ").str.replace_all(padded_separator, self.separator)

    def _parse_block(self, block: bytes) -> Iterator[pl.DataFrame]:
        """Scan a block of well-formed rows, which is several times faster than by line."""
        names = _list_standard_fields(self.state.get("fields", ""), self.separator)
        fields = None
        if names and block.isascii() and b" " not in block:  # `parse_lines` trims padded fields.
            fields = try_scan_delimited(
                block, names, _SCANNED_DTYPES, self.separator, self.unset_marker
            )
        if fields is None or fields.schema["ts"] == pl.String:  # A row may be a `#` directive.
            yield from self.parse_lines(split_lines(block))
        else:
            yield _convert_fields(fields, self.unset_marker, self.empty_marker, self.warnings)

    def _select_header(self, rows: pl.Series) -> str | None:
        """Return the last header, unless `rows` are of a later file that has other fields."""
        header = self.state.get("fields")
        if header and len(rows) > 1:
            separator_counts = rows.str.count_matches(self.separator, literal=True)
            difference = separator_counts.cast(pl.Int64) - header.count(self.separator)
            if not difference.is_between(0, 1).any():  # 1 is a trailing separator.
                return self._infer_header(rows) or header
        return header or self._infer_header(rows)

    def _infer_header(self, rows: pl.Series) -> str | None:
        """Return the header of rows that start with the default fields, and store it."""
        sample = rows.filter(rows.str.contains(HEADERLESS_CONN_PATTERN)).head(_MAX_SAMPLE_ROWS)
        if sample.is_empty():
            return None
        sample_rows = [row.rstrip().split("\t") for row in sample]
        field_count = int(pl.Series(map(len, sample_rows)).mode().max())  # type: ignore[arg-type]
        names = _infer_field_names([row for row in sample_rows if len(row) == field_count])
        names += [f"unknown_{index}" for index in range(len(names), field_count)]
        self.state |= {"fields": "\t".join(names), "separator": "\t", "inferred": "true"}
        return self.state["fields"]


class ZeekJsonParser(LogParser):
    log_format = "zeek"
    signature = re.compile(
        rf'\s*\{{(?=.*"id[._]orig_h"\s*:).*"({"|".join(_RESPONSE_FIELDS)})"\s*:'.encode()
    )
    _JSON_SCHEMA = pl.Schema(create_string_fields("_path", *_SCANNED_DTYPES, *_FIELD_ALIASES))

    def parse_bytes(self, text: bytes) -> Iterator[pl.DataFrame]:
        fields = try_scan_json(repair_encoding(text), self._JSON_SCHEMA, _SCANNED_DTYPES)
        return super().parse_bytes(text) if fields is None else self._convert_objects(fields)

    def parse_lines(self, lines: pl.Series) -> Iterator[pl.DataFrame]:
        return self._convert_objects(self.parse_json_objects(lines, self._JSON_SCHEMA))

    def _convert_objects(self, fields: pl.DataFrame) -> Iterator[pl.DataFrame]:
        if fields["_path"].count():
            fields = fields.filter(pl.col("_path").fill_null("conn").is_in(["conn", "conn_red"]))
        for alias, name in _FIELD_ALIASES.items():
            if fields[alias].count():
                fields = fields.with_columns(pl.coalesce(name, alias))
        if fields["conn_state"].has_nulls():
            # A stream can mix logs without naming them.
            is_other_log = pl.all_horizontal(pl.col(*_RESPONSE_FIELDS).is_null())
            fields = fields.remove(is_other_log, pl.col("_path").is_null())
            fields = self.remove_malformed(fields, is_other_log, "missing conn_state")
        for name in _REQUIRED_FIELDS:
            if fields[name].has_nulls():
                self.count_missing_fields([name], fields[name].null_count())
                fields = fields.drop_nulls(name)
        if len(fields):
            used_names = (name for name in fields.columns if fields[name].count())
            yield _convert_fields(fields.select(used_names), "-", "(empty)", self.warnings)


def list_missing_conn_fields(field_names: Collection[str]) -> list[str]:
    """Return the fields without which a conn log cannot be read. The others can be estimated."""
    names = {_FIELD_ALIASES.get(name, name) for name in field_names}
    missing_names = [name for name in _REQUIRED_FIELDS if name not in names]
    return missing_names + ["conn_state"] * names.isdisjoint(_RESPONSE_FIELDS)


def _escape_service_commas(rows: pl.Series, field_names: list[str]) -> pl.Series:
    """Escape the commas between a connection's services, which `zeek-cut -F ,` leaves as is."""
    pattern = rf"^((?:[^,]*,){{{field_names.index('service')}}}[^,]*),([a-z])"
    for _ in range(_MAX_SERVICE_COUNT - 1):
        has_extra_field = rows.str.count_matches(",", literal=True) >= len(field_names)
        rows = rows.str.replace(pattern, r"${1}\x2c${2}").zip_with(has_extra_field, rows)
    return rows


def _infer_field_names(rows: list[list[str]]) -> list[str]:
    """Return the default names of the leading fields, as far as the values of `rows` fit them."""

    def is_consistent(row: list[str], names: list[str]) -> bool:
        record = dict(zip(names, row, strict=False))
        protocol_numbers = map(str, _PROTOCOL_NUMBERS.get(record["proto"], ()))
        return (
            len(row) >= len(names)
            and all(re.fullmatch(r"\d+|-", record[name]) for name in COUNTER_COLUMNS)
            and all(
                record.get(name, "-") in ("T", "F", "-") for name in ("local_orig", "local_resp")
            )
            and not record["history"].isdigit()
            and (
                "ip_proto" not in record
                or record["proto"] == "unknown_transport"
                or record["ip_proto"] in protocol_numbers
            )
        )

    names = list(CONN_FIELD_TYPES)
    # Zeek 7.1 added ip_proto, and Bro 2.4 added local_resp. Packages append their own fields.
    for candidate in (names, names[:-2], [name for name in names[:-2] if name != "local_resp"]):
        if 2 * sum(is_consistent(row, candidate) for row in rows) > len(rows):
            return candidate
    return names[: names.index("conn_state") + 1]


@lru_cache(maxsize=16)
def _split_header(header: str, separator: str) -> list[str]:
    names = header.replace(_IOT23_SEPARATOR, separator).split(separator.strip(" ") or None)
    return [_FIELD_ALIASES.get(name.strip(), name.strip()) for name in names]


@lru_cache(maxsize=16)
def _list_standard_fields(header: str, separator: str) -> list[str]:
    """Return the field names, or none if `header` is not standard."""
    names = _split_header(header, separator)
    is_standard = names[:1] == ["ts"] and not list_missing_conn_fields(names)
    return names if is_standard and _IOT23_SEPARATOR not in header else []


def _convert_fields(
    fields: pl.DataFrame, unset_marker: str, empty_marker: str, warnings: set[str]
) -> pl.DataFrame:
    numeric_names = frozenset(name for name, dtype in fields.schema.items() if dtype.is_numeric())
    columns = _create_flow_columns(
        frozenset(fields.columns), numeric_names, unset_marker, empty_marker
    )
    flows = fields.select(parse_timestamps(fields["ts"]).alias("ts"), *columns)
    if absent_names := [name for name in ("conn_state", *COUNTER_COLUMNS) if name not in fields]:
        warnings.add(
            f"lacks {', '.join(absent_names)}. The values are estimated from the other fields. "
            "Keep all fields of conn.log for exact values."
        )
    if "conn_state" not in fields:
        lacks_state = flows["conn_state"].is_null()
    elif (lacks_state := flows["conn_state"].is_null()).any():  # An unknown name is an error.
        lacks_state = fields["conn_state"].fill_null("").is_in(["", unset_marker])
    return estimate_missing_fields(flows, lacks_state)


@lru_cache(maxsize=64)
def _create_flow_columns(
    field_names: frozenset[str], numeric_names: frozenset[str], unset_marker: str, empty_marker: str
) -> list[pl.Expr]:
    def read_string(name: str) -> pl.Expr:
        if name not in field_names:
            return pl.lit(None, pl.String)
        value = pl.col(name)
        return pl.when((value != unset_marker) & (value != empty_marker) & (value != "")).then(
            value
        )

    def read_number(name: str, dtype: type[pl.DataType] = pl.Int64) -> pl.Expr:
        if name in numeric_names:
            return pl.col(name)
        return (
            parse_optional_number(name, dtype, unset_marker)
            if name in field_names
            else pl.lit(None, dtype)
        )

    def read_boolean(name: str) -> pl.Expr:
        value = pl.col(name) if name in field_names else pl.lit(None, pl.String)
        is_true = (value == "T") | (value == "true") | (value == "True")  # `is_in` is slower.
        return pl.when(value != unset_marker).then(is_true)

    proto = pl.col("proto")
    is_ipv6 = pl.col("id.orig_h").str.contains(":", literal=True)
    logged_proto = read_number("ip_proto")
    proto_from_name = (
        pl.when(proto == "tcp")
        .then(TCP)
        .when(proto == "udp")
        .then(UDP)
        .when(proto == "icmp")
        .then(pl.when(is_ipv6).then(ICMP6).otherwise(ICMP))
        .when(proto == "unknown_transport")
        .then(UNKNOWN_PROTOCOL)
    )
    columns = {
        "duration": read_number("duration", pl.Float64).fill_null(0),
        **{
            column_name: pl.col(field_name) if "ip" in column_name else parse_integer(field_name)
            for column_name, field_name in ENDPOINT_FIELDS.items()
        },
        # Zeek logs 65535 for an unknown protocol.
        "ip_proto": pl.when(logged_proto != 65535).then(logged_proto).otherwise(proto_from_name),
        "conn_state": (
            pl.col("conn_state") if "conn_state" in field_names else read_string("conn_state")
        ).cast(FLOW_SCHEMA["conn_state"], strict=False),
        **{name: read_number(name) for name in (*COUNTER_COLUMNS, "orig_bytes", "resp_bytes")},
        **{name: read_boolean(name) for name in ("local_orig", "local_resp")},
        **{name: read_string(name) for name in STRING_FIELDS},
        "label": normalize_flow_label(*map(read_string, _LABEL_FIELDS))
        if "label" in field_names
        else read_string("label"),
    }
    return [column.alias(name) for name, column in columns.items()]


def _unescape_strings(raw_batch: pl.DataFrame) -> pl.DataFrame:
    return raw_batch.with_columns(
        unescape_column(raw_batch[name]) for name in (*STRING_FIELDS, "label")
    )


def unescape_column(values: pl.Series) -> pl.Series:
    """Decode the backslash escapes of Zeek's TSV format in strings, or in lists of strings."""
    is_list = values.dtype == pl.List
    strings = values.explode(empty_as_null=False) if is_list else values
    escaped = strings.filter(strings.str.contains("\\", literal=True)).unique()
    if escaped.is_empty():
        return values
    replacements = {text: _unescape_field(text) for text in escaped}
    if is_list:
        return values.list.eval(pl.element().replace(replacements))
    return values.replace(replacements)


def _unescape_field(text: str) -> str:
    def decode_escape(escape: re.Match[bytes]) -> bytes:
        return bytes.fromhex(escape[1].decode()) if escape[1] else b"\\"

    return re.sub(rb"\\x([\da-fA-F]{2})|\\\\", decode_escape, text.encode()).decode(
        errors="replace"
    )


_OUTPUT_FIELD_TYPES = CONN_FIELD_TYPES | {"label": "string", "detailedlabel": "string"}
# Text that would split a row, be read as a marker, or run as a spreadsheet formula.
_UNSAFE_TEXT_PATTERN = r"[\x00-\x1f\x7f\\]|^[-=+@(]"
_GENERATOR_DIRECTIVE = ("generator", "vedette")


def _create_output_columns() -> list[pl.Expr]:
    label = pl.col("label")
    coarse_labels = {"benign": "Benign"}
    columns = {name: pl.col(name) for name in _OUTPUT_FIELD_TYPES} | {
        **{field_name: pl.col(column_name) for column_name, field_name in ENDPOINT_FIELDS.items()},
        **{
            name: pl.col(name).replace_strict({True: "T", False: "F"}, default=None)
            for name in ("local_orig", "local_resp")
        },
        "proto": pl.when(IS_ICMP)
        .then(pl.lit("icmp"))
        .otherwise(
            IP_PROTO_COLUMN.replace_strict({TCP: "tcp", UDP: "udp"}, default="unknown_transport")
        ),
        "missed_bytes": pl.lit(0),
        "tunnel_parents": pl.lit(None, pl.String),
        "label": pl.when(label.is_not_null()).then(
            label.replace_strict(coarse_labels, default="Malicious")
        ),
        "detailedlabel": pl.when(~label.is_in(["benign", "malicious"])).then(label),
    }
    return [column.alias(name) for name, column in columns.items()]


def write_conn_log(batches: Iterable[pl.DataFrame], path: str | os.PathLike[str]) -> int:
    """Write the flows atomically as a TSV conn.log, and return their count."""
    flow_count = 0
    columns = _create_output_columns()
    with open_atomic_writer(Path(path)) as stream:
        stream.write(b"#separator \\x09\n")
        stream.write(
            _format_directive("set_separator", ",")
            + _format_directive("empty_field", "(empty)")
            + _format_directive("unset_field", "-")
            + _format_directive("path", "conn")
            + _format_directive("open", _format_current_time())
            + _format_directive(*_GENERATOR_DIRECTIVE)
            + _format_directive("fields", *_OUTPUT_FIELD_TYPES)
            + _format_directive("types", *_OUTPUT_FIELD_TYPES.values())
        )
        for batch in filter(len, batches):
            flow_count += len(batch)
            unsafe_masks = batch.select(
                pl.col(*STRING_FIELDS, "label").str.contains(_UNSAFE_TEXT_PATTERN)
            )
            escaped_batch = batch.with_columns(
                map_masked_values(batch[mask.name], mask, _escape_field) for mask in unsafe_masks
            )
            escaped_batch.select(columns).write_csv(
                stream,
                include_header=False,
                separator="\t",
                null_value="-",
                quote_style="never",
                float_precision=6,
            )
        stream.write(_format_directive("close", _format_current_time()))
    return flow_count


def _is_flows_output(path: Path) -> bool:
    """Return True if `write_conn_log` wrote `path`. Labeled Zeek logs can have equal `#fields`."""
    header, fields_line, remainder = read_prefix(path).partition(
        _format_directive("fields", *_OUTPUT_FIELD_TYPES)
    )
    # Earlier releases wrote no `#generator`. Zeek always sets `uid`, which other sources lack.
    has_unset_uid = re.match(rb"#types\t.*\n[\d.]+\t-\t", remainder)
    return bool(
        fields_line and (_format_directive(*_GENERATOR_DIRECTIVE) in header or has_unset_uid)
    )


FLOWS_OUTPUT = OutputType("an output of `vedette flows`", _is_flows_output)


def _format_directive(*values: str) -> bytes:
    return ("#" + "\t".join(values) + "\n").encode()


def _format_current_time() -> str:
    return time.strftime("%Y-%m-%d-%H-%M-%S", time.gmtime())


def _escape_field(text: str) -> str:
    return re.sub(_UNSAFE_TEXT_PATTERN, lambda match: f"\\x{ord(match[0]):02x}", text)
