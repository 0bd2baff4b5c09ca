"""The compiled scanners of large blocks yield what polars yields for small ones."""

import json
import random
from collections import Counter
from datetime import datetime, timedelta, timezone
from itertools import cycle

import numpy as np
import polars as pl
import pytest
from logs.log_builders import ZEEK_HEADER, format_zeek_line
from polars.testing import assert_frame_equal

from vedette.traffic.logs import field_spans
from vedette.traffic.logs.delimited_scanner import try_scan_delimited
from vedette.traffic.logs.json_scanner import try_scan_json
from vedette.traffic.logs.protocols import LOG_TYPES
from vedette.traffic.logs.sensor_decoder import SensorDecoder

TSV_VALUES = (
    *("", "-", "(empty)", " 7", "7 ", "+7", "-7", "007", "7.5", "7.", ".5", "1e3", "0x10", "nan"),
    *("9" * 30, '"', "#", "a\\x09b", "7\r", "7\t7", "é", "2026-01-01T00:00:00Z", "1767225600000"),
)
VALID_LINE = format_zeek_line(1)
DNS_HEADER = (
    "#separator \\x09\n#path\tdns\n"
    "#fields\tts\tuid\tid.orig_h\tid.orig_p\tid.resp_h\tid.resp_p\tquery\trtt\tanswers\n"
)
DNS_LINE = "{}\tC1\t10.0.0.1\t{}\t10.0.0.2\t53\t{}\t0.1\t{}\n"
DNS_VALUES = ("1767225600.5", "50000", "a.example", "10.0.0.3,b.example")

JSON_VALUES = (
    *('""', '"a"', '"7"', '"é"', r'"a\/b\n\"\\"', r'"\u00e9"', f'"{"x" * 150}"', "null", "true"),
    *("0", "7", "-0", "-7", "7.0", "7.25", "1e3", "1.5E-05", "0.06685185432434082", "9" * 18),
    *("[]", "[1, 2]", '["a",null]', "{}", '{"b":"x"}', '{ "b" : 1 , "c":[{"b":2}] }'),
)
IRREGULAR_JSON_VALUES = (
    *("", '"a', '"\t"', r'"\x41"', r'"\u12"', r'"\ud800"', "07", "7.", "-", "1e", "1e999", "+7"),
    *("9" * 19, "tru", "nul", "NaN", "[1,]", "[1}", '{"b"}', '{"b":1,}', "1 2", "1}", "[" * 40),
    '1,"a":2',
)
JSON_DTYPES = (pl.String, pl.Int64, pl.List(pl.String), pl.Struct({"b": pl.String}))
PADDING = f'"padding":"{"x" * 32}"'
ZEEK_JSON_FIELDS = {
    "ts": 1767225600.5,
    "id.orig_h": "10.0.0.1",
    "id.orig_p": 50000,
    "id.resp_h": "10.0.0.2",
    "id.resp_p": 80,
    "proto": "tcp",
    "duration": 0.25,
    "conn_state": "SF",
    "local_orig": True,
    "orig_pkts": 4,
    "orig_ip_bytes": 400,
    "resp_pkts": 3,
    "resp_ip_bytes": 300,
}
EVE_FIELDS = {
    "event_type": "flow",
    "flow_id": 7,
    "src_ip": "10.0.0.1",
    "src_port": 50000,
    "dest_ip": "10.0.0.2",
    "dest_port": 80,
    "proto": "TCP",
    "vlan": [3],
    "flow": {
        "start": "2026-01-01T00:00:00.000000+0000",
        "end": "2026-01-01T00:00:01.000000+0000",
        "pkts_toserver": 4,
        "pkts_toclient": 3,
        "bytes_toserver": 400,
        "bytes_toclient": 300,
    },
    "tcp": {"tcp_flags_ts": "1b", "tcp_flags_tc": "1b"},
}
EVE_TIMES = (
    *(f"{date}T00:00:00.000000+0000" for date in ("2024-02-29", "2026-02-29", "2026-01-00")),
    *(f"{date}T00:00:00.000000+0100" for date in ("2026-13-01", "1970-01-01", "2200-01-01")),
    *(f"2026-01-01T{time}+0000" for time in ("24:00:00.000000", "23:59:60.000000", "00:00:00.5")),
    *(f"2026-01-01T00:00:00.000001{zone}" for zone in ("-0930", ",0000", "+2300", "+0060", "Z")),
    *("2026-01-01 00:00:00.000000+0000", "2026-01-01T00:00:00.00000é+000", "", None, 1767225600),
)


@pytest.fixture(autouse=True)
def scan_small_blocks(monkeypatch):
    monkeypatch.setattr(field_spans, "MIN_SCANNED_BYTES", 0)


def decode_rows(header, rows):
    decoder = SensorDecoder(malformed_counts := Counter(), LOG_TYPES.values())
    decoder.feed_bytes(header.encode(), "log")
    batches = decoder.feed_bytes(rows.encode(), "log")
    return pl.concat(batch.rows for batch in batches), malformed_counts


def assert_read_paths_agree(header, rows):
    scanned_rows, scanned_counts = decode_rows(header, rows)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(field_spans, "MIN_SCANNED_BYTES", len(rows) + 1000)
        expected_rows, expected_counts = decode_rows(header, rows)
    assert_frame_equal(scanned_rows, expected_rows, check_exact=True)
    assert scanned_counts == expected_counts


@pytest.mark.parametrize("field", ["ts", "uid", "duration", "orig_pkts"])
def test_conn_paths_agree_on_unusual_values(field):
    for value in TSV_VALUES:
        line = format_zeek_line(2, **{field: value})
        assert_read_paths_agree(ZEEK_HEADER, VALID_LINE + line + VALID_LINE)


@pytest.mark.parametrize(
    "line",
    [
        "\n",
        "#close\t2026\n",
        "#" + VALID_LINE,
        VALID_LINE[:40] + "\n",
        VALID_LINE[:-1] + "\t\n",
        VALID_LINE[:-1] + "\r\n",
    ],
)
def test_conn_paths_agree_on_unusual_lines(line):
    for rows in (line + VALID_LINE, VALID_LINE + line, VALID_LINE + line + VALID_LINE):
        assert_read_paths_agree(ZEEK_HEADER, rows)


@pytest.mark.parametrize("field_index", range(len(DNS_VALUES)))
def test_event_paths_agree_on_unusual_values(field_index):
    for value in TSV_VALUES:
        values = (*DNS_VALUES[:field_index], value, *DNS_VALUES[field_index + 1 :])
        assert_read_paths_agree(DNS_HEADER, DNS_LINE.format(*DNS_VALUES) + DNS_LINE.format(*values))


@pytest.mark.parametrize(
    ("fields", "key"),
    [
        *((ZEEK_JSON_FIELDS, key) for key in ("ts", "duration", "orig_pkts")),
        (EVE_FIELDS, "src_port"),
    ],
)
def test_json_paths_agree_on_unusual_values(fields, key):
    valid_line = json.dumps(fields) + "\n"
    for value in JSON_VALUES:
        line = json.dumps(fields | {key: "?"}).replace('"?"', value)
        assert_read_paths_agree(valid_line, f"{valid_line}{line}\n")


@pytest.mark.parametrize("time", EVE_TIMES)
def test_json_paths_agree_on_unusual_times(time):
    valid_line = json.dumps(EVE_FIELDS) + "\n"
    line = json.dumps(EVE_FIELDS | {"flow": EVE_FIELDS["flow"] | {"start": time, "end": time}})
    assert_read_paths_agree(valid_line, f"{valid_line}{line}\n")


def test_scanned_times_equal_the_standard_library():
    rng = np.random.default_rng(0)
    microseconds = rng.integers(10**11, 4 * 10**15, 2000).tolist()
    zones = [timezone(timedelta(minutes=15 * step)) for step in range(-48, 57)]
    times = [
        (datetime.fromtimestamp(0, zone) + timedelta(microseconds=value))
        for value, zone in zip(microseconds, cycle(zones))
    ]
    text = "\n".join(f'{{"time":"{time:%Y-%m-%dT%H:%M:%S.%f%z}"}}' for time in times)
    fields = try_scan_json(text.encode(), pl.Schema({"time": pl.String}), {"time": pl.Datetime})
    assert fields["time"].dt.epoch("us").to_list() == microseconds


@pytest.mark.parametrize("flow_count_after", [0, 1, 9])
def test_one_event_among_flows_is_decoded(flow_count_after):
    flow_line = json.dumps(EVE_FIELDS) + "\n"
    event = EVE_FIELDS | {"event_type": "tls", "timestamp": EVE_FIELDS["flow"]["start"]}
    decoder = SensorDecoder(Counter(), LOG_TYPES.values())
    text = (
        f"{flow_line * (10 - flow_count_after)}{json.dumps(event)}\n{flow_line * flow_count_after}"
    )
    batches = decoder.feed_bytes(text.encode(), "log")
    assert {batch.log_name: len(batch.rows) for batch in batches} == {"ssl": 1, "conn": 10}


def test_scanned_numbers_and_strings_are_exact():
    rng, row_count = np.random.default_rng(0), 20_000
    integers = rng.integers(10 ** rng.integers(1, 16, row_count)).astype(str).tolist()
    decimals = [f"{digits[:-6] or 0}.{digits[-6:]}" for digits in integers]
    # Many have equal first and last bytes, and so the same slot of the cache.
    strings = [f"prefix--{digits[:3]}--suffix"[: 5 * len(digits) - 5] for digits in integers]
    text = "\n".join(map("\t".join, zip(integers, decimals, strings, strict=True)))
    dtypes = {"integer": pl.Int64, "decimal": pl.Float64, "string": pl.String}
    fields = try_scan_delimited(text.encode(), list(dtypes), dtypes, "\t", "-")
    assert fields.to_dict(as_series=False) == {
        "integer": list(map(int, integers)),
        "decimal": list(map(float, decimals)),
        "string": strings,
    }


def test_invalid_number_in_a_later_tile_converts_the_whole_column_to_strings():
    values = [*map(str, range(600)), "x", "7"]
    fields = try_scan_delimited("\n".join(values).encode(), ["a"], {"a": pl.Int64}, "\t", "-")
    assert fields["a"].to_list() == values


def test_lines_whose_field_counts_cancel_out_are_not_scanned():
    assert try_scan_delimited(b"1\n2\t3\t4\n", ["a", "b"], {"a": pl.Int64}, "\t", "-") is None


@pytest.mark.parametrize("dtype", JSON_DTYPES, ids=str)
def test_scanned_json_equals_polars(dtype):
    schema = pl.Schema({"a": dtype, "absent": dtype})
    for values in (*([value] for value in JSON_VALUES), JSON_VALUES):
        lines = [f'{{{PADDING},"a":{value}}}' for value in values]
        text = "\n".join([f'{{"b":{{"a":1}},{PADDING}}}', *lines]).encode()
        expected = pl.read_ndjson(text, schema=schema, ignore_errors=True)
        assert_frame_equal(try_scan_json(text, schema), expected, check_exact=True)


@pytest.mark.parametrize("value", IRREGULAR_JSON_VALUES)
def test_irregular_json_is_not_scanned(value):
    text = f'{{{PADDING},"a":{value}}}\n'
    assert try_scan_json(text.encode(), pl.Schema({"a": pl.String})) is None


def test_mutated_json_is_rejected_or_scanned_like_the_standard_library():
    rng = random.Random(0)
    schema = pl.Schema({"proto": pl.String, "flow": pl.Struct({"end": pl.String})})
    documents = EVE_FIELDS, dict(reversed(EVE_FIELDS.items())), {"x" * 99: 1, "tcp": EVE_FIELDS}
    scanned_count = 0
    for _ in range(400):
        lines = [json.dumps(document) for document in rng.choices(documents, k=3)]
        index = rng.randrange(len(lines[2]))
        lines[2] = lines[2][:index] + rng.choice(["", *'{}[]",:\\ e7']) + lines[2][index + 1 :]
        if (fields := try_scan_json("\n".join(lines).encode(), schema)) is not None:
            expected = pl.DataFrame(list(map(json.loads, lines)), schema)
            assert fields.rows() == expected.rows()
            scanned_count += 1
    assert 100 < scanned_count < 300


def test_truncated_json_is_not_scanned():
    line = json.dumps(EVE_FIELDS).encode()
    schema = pl.Schema({"proto": pl.String})
    assert try_scan_json(line, schema).item() == "TCP"
    assert all(try_scan_json(line[:end], schema) is None for end in range(len(line)))
