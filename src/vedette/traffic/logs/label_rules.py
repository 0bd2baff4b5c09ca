"""Label rules from Suricata alerts or a CSV file, and their application to flows."""

import math
import os
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from vedette.errors import ErrorCode, InputError
from vedette.io.normalization import clean_text, describe_columns, normalize_column_name
from vedette.io.streams import BLOCK_BYTES, MAX_LINE_BYTES, open_binary_input
from vedette.io.tables.table import open_table
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.logs.discovery import detect_log_format, read_decompressed_prefix
from vedette.traffic.logs.envelope import unwrap_envelopes
from vedette.traffic.logs.fields import (
    normalize_addresses,
    parse_cidr,
    parse_timestamps,
    parse_user_timestamp,
)
from vedette.traffic.logs.parser import create_string_fields, read_json_objects, split_lines
from vedette.traffic.logs.schema import FLOW_SCHEMA
from vedette.traffic.logs.suricata import prefilter_event_lines

BENIGN_LABEL = "benign"
LABEL_RULE_SCHEMA = pl.Schema(
    {
        "address": pl.String,  # One address, or a network as CIDR.
        "peer": pl.String,
        "src_port": pl.Int32,  # The port at `address`.
        "dest_port": pl.Int32,
        "start": pl.Float64,  # Infinite if the range is unbounded.
        "end": pl.Float64,
        "label": pl.String,
    }
)
_COLUMN_ALIASES = {
    "address": ("address", "ip", "host", "cidr", "network", "ip_address", "src_ip"),
    "start": ("start", "from", "begin", "start_time", "first", "since"),
    "end": ("end", "to", "until", "end_time", "last", "stop"),
    "label": ("class", "label", "type", "attack", "category"),
}
_ALERT_SCHEMA = pl.Schema(
    create_string_fields("event_type", "timestamp", "src_ip", "src_port", "dest_ip", "dest_port")
    | {
        "alert": pl.Struct(create_string_fields("category", "signature")),
        "flow": pl.Struct(create_string_fields("start")),
    }
)
_END_OF_DAY_SECONDS = 86_400 - 1e-6
_MATCH_COLUMNS = ("address", "peer", "src_port", "dest_port")
_FLOW_ORIENTATIONS = (
    ("src_ip", "dest_ip", "src_port", "dest_port"),
    ("dest_ip", "src_ip", "dest_port", "src_port"),
)
"""The flow columns that correspond to `_MATCH_COLUMNS`, in each direction."""


def read_label_rules(path: str | os.PathLike[str]) -> pl.DataFrame:
    """Read an EVE log's alerts, or a table, as rows of `LABEL_RULE_SCHEMA`."""
    file_path = Path(path).expanduser()
    if detect_log_format(read_decompressed_prefix(file_path)) != "suricata":
        return _read_rule_table(file_path)
    rules = pl.concat(_read_alert_rules(file_path))
    if rules.is_empty():
        raise InputError(
            f"{file_path}: contains no alerts. Specify an EVE log with alerts, or a CSV file.",
            ErrorCode.EMPTY_INPUT,
        )
    return rules


def _read_alert_rules(path: Path) -> Iterator[pl.DataFrame]:
    with open_binary_input(path) as stream:
        while block := stream.read(BLOCK_BYTES):
            lines = prefilter_event_lines(
                split_lines(unwrap_envelopes(block + stream.readline(MAX_LINE_BYTES))), "alert"
            )
            events = read_json_objects(lines, _ALERT_SCHEMA).filter(pl.col("event_type") == "alert")
            alerts = events.unnest("alert", "flow")
            # In a replayed capture, an alert's timestamp can precede the start of its flow.
            alert_times = parse_timestamps(alerts["timestamp"])
            flow_start_times = parse_timestamps(alerts["start"])
            yield alerts.select(
                address=normalize_addresses(alerts["src_ip"]),
                peer=normalize_addresses(alerts["dest_ip"]),
                src_port=pl.col("src_port").cast(pl.Int32, strict=False),
                dest_port=pl.col("dest_port").cast(pl.Int32, strict=False),
                start=flow_start_times.fill_null(alert_times).round(6),
                end=pl.max_horizontal(flow_start_times, alert_times).round(6),
                label=pl.coalesce(
                    pl.col("category").replace("", None), "signature", pl.lit("malicious")
                ),
            ).drop_nulls(["address", "peer", "end"])


def _read_rule_table(path: Path) -> pl.DataFrame:
    table = open_table(path)
    columns_by_alias = {
        normalize_column_name(name).replace(" ", "_"): name for name in table.columns
    }
    columns = {
        field: next((columns_by_alias[name] for name in names if name in columns_by_alias), None)
        for field, names in _COLUMN_ALIASES.items()
    }
    # The time columns are required, or a misnamed one would label a host for all time.
    missing_columns = [_COLUMN_ALIASES[key][0] for key, name in columns.items() if name is None]
    if missing_columns:
        raise InputError(
            f"{path}: column {missing_columns[0]!r} is missing. A label file requires address, "
            f"start, end and class. Times can be blank. {describe_columns(table.columns)}",
            ErrorCode.COLUMN_NOT_FOUND,
        )
    batches = table.iter_batches([], [*filter(None, columns.values())])
    rows = (row for batch in batches for row in batch.rows())
    rules = []
    for row_number, row in enumerate(rows, 1):
        try:
            rules.append(_parse_rule(*(clean_text(value or "") for value in row)))
        except ValueError as error:
            raise InputError(
                f"{path}, row {row_number}: {error}.", ErrorCode.INVALID_VALUE
            ) from error
    return pl.DataFrame(rules, schema=LABEL_RULE_SCHEMA, orient="row")


def _parse_rule(*values: str | None) -> tuple[object, ...]:
    address, start_text, end_text, label = values
    if not address or not label:
        raise ValueError("the address or class is blank. Specify both")
    network = parse_cidr(address)
    start = parse_user_timestamp(start_text) if start_text else -math.inf
    end = parse_user_timestamp(end_text, _END_OF_DAY_SECONDS) if end_text else math.inf
    if end < start:
        raise ValueError(f"end {end_text!r} is before start {start_text!r}. Swap the times")
    address_or_network = network.network_address if network.num_addresses == 1 else network
    normalized_label = "benign" if label.lower() in ("benign", "normal") else label
    return str(address_or_network), None, None, None, start, end, normalized_label


def apply_label_rules(batch: pl.DataFrame, label_rules: pl.DataFrame) -> pl.DataFrame:
    """Relabel the flows that match a rule's address and time range. The last matching rule wins."""
    flows = batch.with_row_index("flow").with_columns(until=pl.col("ts") + pl.col("duration"))
    if flows.is_empty():
        return batch
    active_rules = (
        label_rules.with_row_index("rule")
        .with_columns(pl.col("start").fill_null(-math.inf), pl.col("end").fill_null(math.inf))
        .filter(pl.col("start") <= flows["until"].max(), pl.col("end") >= flows["ts"].min())
    )
    is_network = pl.col("address").str.contains("/", literal=True)
    members = _find_network_members(active_rules.filter(is_network)["address"], flows)
    expanded_rules = (
        active_rules.join(members, on="address").with_columns(address="member").drop("member")
    )
    active_rules = pl.concat([active_rules.remove(is_network), expanded_rules])
    oriented_flows = pl.concat(
        flows.lazy().select(
            "flow", "ts", "until", **dict(zip(_MATCH_COLUMNS, orientation, strict=True))
        )
        for orientation in _FLOW_ORIENTATIONS
    )
    has_peer = pl.col("peer").is_not_null()
    has_ports = pl.col("src_port").is_not_null()
    matches = pl.concat(
        oriented_flows.join(active_rules.lazy().filter(rule_filter), on=_MATCH_COLUMNS[:key_count])
        .filter(pl.col("start") <= pl.col("until"), pl.col("end") >= pl.col("ts"))
        .select("flow", "rule")
        for rule_filter, key_count in (
            (~has_peer, 1),
            (has_peer & ~has_ports, 2),
            (has_peer & has_ports, 4),
        )
    )
    last_matches = matches.group_by("flow").max().sort("flow").collect(engine="streaming")
    if last_matches.is_empty():
        return batch
    labels = label_rules["label"].gather(last_matches["rule"])
    return batch.with_columns(batch["label"].clone().scatter(last_matches["flow"], labels))


def label_incidents(incidents: Sequence[Incident], label_rules: pl.DataFrame) -> list[pl.Series]:
    """Return each incident's label by either of its addresses, and by its destination alone."""
    columns = {
        "ts": [incident.first_seen for incident in incidents],
        "duration": [incident.last_seen - incident.first_seen for incident in incidents],
        "src_ip": [incident.source or incident.destination for incident in incidents],
        "dest_ip": [incident.destination or incident.source for incident in incidents],
    } | {name: len(incidents) * [None] for name in ("src_port", "dest_port", "label")}
    spans = pl.DataFrame(columns, {name: FLOW_SCHEMA[name] for name in columns})
    return [
        apply_label_rules(frame, label_rules)["label"]
        for frame in (spans, spans.with_columns(src_ip="dest_ip"))
    ]


def _find_network_members(networks: pl.Series, flows: pl.DataFrame) -> pl.DataFrame:
    """Return (network, member address) pairs, with one lookup per address and prefix length."""
    prefixes_by_length: dict[tuple[int, int], dict[int, str]] = {}
    for text in networks.unique():
        network = parse_cidr(text)
        host_bits = network.max_prefixlen - network.prefixlen
        prefixes = prefixes_by_length.setdefault((network.version, host_bits), {})
        prefixes[int(network.network_address) >> host_bits] = text
    pairs = []
    addresses = pl.concat([flows["src_ip"], flows["dest_ip"]]).drop_nulls()
    for member in addresses.unique() if prefixes_by_length else ():
        version, family = (6, socket.AF_INET6) if ":" in member else (4, socket.AF_INET)
        address_value = int.from_bytes(socket.inet_pton(family, member))
        pairs += [
            (prefixes[address_value >> host_bits], member)
            for (network_version, host_bits), prefixes in prefixes_by_length.items()
            if network_version == version and address_value >> host_bits in prefixes
        ]
    return pl.DataFrame(pairs, schema={"address": pl.String, "member": pl.String}, orient="row")
