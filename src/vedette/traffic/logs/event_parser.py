"""The parser of Zeek TSV, Zeek JSON and EVE lines that serves every `LogType`."""

import re
from collections import Counter
from collections.abc import Mapping

import polars as pl

from vedette.traffic.logs.delimited_scanner import try_scan_delimited
from vedette.traffic.logs.fields import normalize_addresses, parse_timestamps
from vedette.traffic.logs.log_type import EVENT_KEY_COLUMNS, EveMapping, LogType, ZeekMapping
from vedette.traffic.logs.parser import create_string_fields, repair_encoding, split_lines
from vedette.traffic.logs.schema import EVENT_CHECKS, filter_valid_rows
from vedette.traffic.logs.zeek import ENDPOINT_FIELDS, ZeekHeaderParser, unescape_column

TRANSACTION_SCHEMA = {"_is_request": pl.Boolean(), "_transaction_id": pl.String()}
"""Extra columns that pair the requests and responses that EVE logs separately."""

ZEEK_PATH_PATTERN = r'"(?:_path|@stream)"\s*:\s*"([^"]*)"'
EVE_TYPE_PATTERN = r'"event_type"\s*:\s*"([^"]*)"'
_ZEEK_SOURCE_PATTERN = r'"id[._]orig_h"\s*:'
_SCANNED_KEY_DTYPES = {"ts": pl.Float64, "src_port": pl.Int64, "dest_port": pl.Int64}
_BOOLEANS = {"T": True, "F": False, "true": True, "false": False}


class EventParser(ZeekHeaderParser):
    """Parses lines that are known to belong to `log_type`. Its state is the TSV header."""

    def __init__(
        self, log_type: LogType, malformed_counts: Counter[str], state: Mapping[str, str]
    ) -> None:
        super().__init__(malformed_counts, state)
        self._log_type = log_type
        self._schema = pl.Schema({**log_type.schema, **TRANSACTION_SCHEMA})
        renamed_fields = {**ENDPOINT_FIELDS, **log_type.zeek.fields}
        self._zeek_fields = {name: renamed_fields.get(name, name) for name in log_type.schema}

    def parse_zeek_tsv(self, lines: pl.Series) -> pl.DataFrame:
        """Return the valid events in data lines that have the header in `state`."""
        if "ts" not in self.field_names:
            self.count_malformed("no header", len(lines))
            return self._log_type.schema.to_frame()
        return self._convert_tsv_fields(self.split_fields(lines, self.field_names, self.separator))

    def parse_zeek_tsv_block(self, text: bytes) -> pl.DataFrame:
        """Like `parse_zeek_tsv`, and faster for a large block."""
        dtypes = {
            field_name: _SCANNED_KEY_DTYPES.get(name, pl.String)
            for name, field_name in self._zeek_fields.items()
        }
        fields = None
        if "ts" in self.field_names:
            fields = try_scan_delimited(
                repair_encoding(text), self.field_names, dtypes, self.separator, self.unset_marker
            )
        if fields is None or fields["ts"].dtype == pl.String:  # A row may be blank.
            return self.parse_zeek_tsv(split_lines(text))
        return self._convert_tsv_fields(fields)

    def _convert_tsv_fields(self, fields: pl.DataFrame) -> pl.DataFrame:
        return self._convert_events(
            pl.DataFrame(
                self._decode_tsv_field(fields[field_name].alias(name))
                for name, field_name in self._zeek_fields.items()
                if field_name in fields
            )
        ).drop(*TRANSACTION_SCHEMA)

    def _decode_tsv_field(self, values: pl.Series) -> pl.Series:
        if values.dtype != pl.String:
            return values
        text = pl.first()
        is_set, is_empty = text != self.unset_marker, text == self.empty_marker
        if self._schema[values.name] == pl.List:
            items = text.str.split(self.state.get("set_separator", ","))
            decoded = pl.when(is_set).then(items.list.filter(pl.element() != self.empty_marker))
        else:
            decoded = pl.when(is_set & ~is_empty).then(text)
        return unescape_column(values.to_frame().select(decoded).to_series())

    def parse_zeek_json(self, lines: pl.Series) -> pl.DataFrame:
        # Some shippers write `id_orig_h` for `id.orig_h`.
        keys_by_column = {
            name: sorted({field_name, field_name.replace(".", "_")})
            for name, field_name in self._zeek_fields.items()
        }
        json_schema = pl.Schema(
            {
                key: pl.List(pl.String) if self._schema[name] == pl.List else pl.String()
                for name, keys in keys_by_column.items()
                for key in keys
            }
        )
        fields = self.parse_json_objects(lines, json_schema)
        return self._convert_events(
            fields.select(pl.coalesce(keys).alias(name) for name, keys in keys_by_column.items())
        ).drop(*TRANSACTION_SCHEMA)

    def parse_eve(self, lines: pl.Series, eve: EveMapping) -> pl.DataFrame:
        """Return the valid events, with the columns of `TRANSACTION_SCHEMA` too."""
        json_schema = create_string_fields("timestamp", "flow_id", *ENDPOINT_FIELDS)
        if eve.fields:
            json_schema[eve.event_type] = pl.Struct(eve.fields)
        fields = self.parse_json_objects(lines, pl.Schema(json_schema)).select(
            pl.col("src_ip", "dest_ip"),
            pl.col("src_port", "dest_port").cast(pl.Int32, strict=False),
            *(pl.col(eve.event_type).struct.field(key) for key in eve.fields),
            ts="timestamp",
            uid="flow_id",
        )
        endpoints = {
            f"{side}_{part}": pl.when(eve.is_reversed)
            .then(f"{opposite_side}_{part}")
            .otherwise(f"{side}_{part}")
            for side, opposite_side in (("src", "dest"), ("dest", "src"))
            for part in ("ip", "port")
        }
        transaction = {"_is_request": eve.is_request, "_transaction_id": eve.transaction_id}
        columns = {**endpoints, **eve.columns, **transaction}
        return self._convert_events(fields.filter(eve.is_included).select("ts", "uid", **columns))

    def _convert_events(self, fields: pl.DataFrame) -> pl.DataFrame:
        """Cast and normalize `fields`, add the absent columns, and drop the invalid rows."""
        fields = fields.with_columns(
            pl.lit(None, pl.String if name in EVENT_KEY_COLUMNS else dtype).alias(name)
            for name, dtype in self._schema.items()
            if name not in fields
        )
        fields = fields.with_columns(
            parse_timestamps(fields["ts"]).round(6),
            normalize_addresses(fields["src_ip"]),
            normalize_addresses(fields["dest_ip"]),
        )
        events = fields.select(
            pl.col(name).replace_strict(_BOOLEANS, default=None)
            if dtype == pl.Boolean and fields.schema[name] == pl.String
            else pl.col(name).cast(dtype, strict=False)
            for name, dtype in self._schema.items()
        )
        events = events.with_columns(
            normalize(pl.col(name)).alias(name)
            for name, normalize in self._log_type.normalizers.items()
        )
        return filter_valid_rows(events, EVENT_CHECKS, self.malformed_counts)


def is_zeek_header_match(header: ZeekHeaderParser, mapping: ZeekMapping) -> bool:
    """Return True if the TSV header that was parsed last belongs to a log in `mapping`."""
    if "path" in header.state:
        return header.state["path"] in mapping.paths
    return any(set(keys).issubset(header.field_names) for keys in mapping.key_sets)


def match_zeek_json_keys(lines: pl.Series, mapping: ZeekMapping) -> pl.Series:
    """Return a mask of the Zeek JSON lines that have one of `mapping.key_sets`, without parsing."""
    is_match = pl.repeat(False, len(lines), eager=True)
    for keys in mapping.key_sets:
        patterns = [*(rf'"{re.escape(key)}"\s*:' for key in sorted(keys)), _ZEEK_SOURCE_PATTERN]
        has_keys = ~is_match
        for pattern in patterns:
            if has_keys.any():
                has_keys &= lines.str.contains(pattern)
        is_match |= has_keys
    return is_match
