"""Parser for the flow events of Suricata's EVE log."""

import re
from collections.abc import Iterator

import polars as pl

from vedette.traffic.logs.estimation import estimate_missing_fields
from vedette.traffic.logs.fields import parse_integer, parse_optional_number, parse_timestamps
from vedette.traffic.logs.json_scanner import try_scan_json
from vedette.traffic.logs.parser import LogParser, create_string_fields, repair_encoding
from vedette.traffic.logs.schema import (
    ETHERNET_HEADER_BYTES,
    TCP,
    compute_ip_bytes,
    infer_conn_state,
    normalize_ports,
    parse_protocol,
)

_DIRECTION_BY_SIDE = {"orig": "toserver", "resp": "toclient"}
_COUNTER_KEYS = [
    f"{unit}_{direction}" for unit in ("pkts", "bytes") for direction in _DIRECTION_BY_SIDE.values()
]
FLOW_EVENT_SCHEMA = pl.Schema(
    create_string_fields(
        "event_type", "flow_id", "src_ip", "src_port", "dest_ip", "dest_port", "proto"
    )
    | create_string_fields("icmp_type", "icmp_code", "app_proto")
    | {
        "vlan": pl.List(pl.Int64),
        "flow": pl.Struct(create_string_fields("start", "end", *_COUNTER_KEYS)),
        "tcp": pl.Struct(create_string_fields("tcp_flags_ts", "tcp_flags_tc")),
    }
)
_SCANNED_TYPES: dict[str, type[pl.DataType]] = {
    **dict.fromkeys(("src_port", "dest_port", "icmp_type", "icmp_code", *_COUNTER_KEYS), pl.Int64),
    **dict.fromkeys(("start", "end"), pl.Datetime),
}
_ZEEK_SERVICE_NAMES = {
    "failed": None,
    "unknown": None,
    "tls": "ssl",
    "dcerpc": "dce_rpc",
    "krb5": "krb",
}


def _parse_hex_flags(column: str) -> pl.Expr:
    return pl.col(column).fill_null("00").str.to_integer(base=16, strict=False)


_BASE_COLUMNS = {
    "ip_proto": parse_protocol("proto"),
    "link_header_bytes": ETHERNET_HEADER_BYTES + 4 * pl.col("vlan").list.len().fill_null(0),
    **{
        f"{side}_pkts": parse_optional_number(f"pkts_{direction}")
        for side, direction in _DIRECTION_BY_SIDE.items()
    },
}
_DERIVED_COLUMNS = {
    "duration": pl.when(pl.col("end").is_null()).then(0).otherwise(pl.col("end_ts") - pl.col("ts")),
    **normalize_ports(
        parse_integer("src_port"),
        parse_integer("dest_port"),
        parse_optional_number("icmp_type"),
        parse_optional_number("icmp_code"),
    ),
    "conn_state": infer_conn_state(
        _parse_hex_flags("tcp_flags_ts"), _parse_hex_flags("tcp_flags_tc")
    ),
    **{
        f"{side}_ip_bytes": compute_ip_bytes(
            parse_optional_number(f"bytes_{direction}"),
            pl.col(f"{side}_pkts"),
            pl.col("link_header_bytes"),
        )
        for side, direction in _DIRECTION_BY_SIDE.items()
    },
    "service": pl.col("app_proto").replace(_ZEEK_SERVICE_NAMES),
    "uid": pl.col("flow_id"),
}


class EveParser(LogParser):
    log_format = "suricata"
    signature = re.compile(rb'\s*\{.*"event_type"\s*:(?!\s*"purge")')  # "purge" is pmacct's.

    def parse_bytes(self, text: bytes) -> Iterator[pl.DataFrame]:
        events = try_scan_json(repair_encoding(text), FLOW_EVENT_SCHEMA, _SCANNED_TYPES)
        return super().parse_bytes(text) if events is None else self._convert_events(events)

    def parse_lines(self, lines: pl.Series) -> Iterator[pl.DataFrame]:
        flow_lines = prefilter_event_lines(lines, "flow")
        return self._convert_events(self.parse_json_objects(flow_lines, FLOW_EVENT_SCHEMA))

    def _convert_events(self, events: pl.DataFrame) -> Iterator[pl.DataFrame]:
        self.count_malformed("no event type", events["event_type"].null_count())
        flows = events.filter(events["event_type"] == "flow").unnest("flow", "tcp")
        if flows["start"].has_nulls():
            self.count_missing_fields(["flow.start"], flows["start"].null_count())
            flows = flows.drop_nulls("start")
        times = {"ts": parse_timestamps(flows["start"]), "end_ts": parse_timestamps(flows["end"])}
        flows = flows.with_columns(**times, **_BASE_COLUMNS).with_columns(**_DERIVED_COLUMNS)
        lacks_state = (flows["ip_proto"] == TCP) & flows["tcp_flags_ts"].is_null()
        if any(flows[key].has_nulls() for key in _COUNTER_KEYS):
            lacks_state |= (flows["ip_proto"] != TCP) & flows["resp_pkts"].is_null()
            lacks_response = pl.all_horizontal(
                pl.col("pkts_toclient", "bytes_toclient", "tcp_flags_tc").is_null()
            )
            flows = self.remove_malformed(
                flows.with_columns(lacks_state=lacks_state),
                lacks_response,
                "missing flow.pkts_toclient",
            )
            lacks_state = flows["lacks_state"]
        yield estimate_missing_fields(flows, lacks_state.fill_null(False))


def prefilter_event_lines(lines: pl.Series, event_type: str) -> pl.Series:
    """Drop complete lines of other event types by substring, which is faster than parsing."""
    line = pl.first()
    key = '"event_type":"'
    has_event_type = line.str.contains(key, literal=True) & line.str.ends_with("}")
    has_requested_type = line.str.contains(f'{key}{event_type}"', literal=True)
    return lines.to_frame().filter(has_requested_type | ~has_event_type).to_series()
