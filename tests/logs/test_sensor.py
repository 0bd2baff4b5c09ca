"""Finite sources as one stream in event-time order."""

import gzip
import io
import random
import shutil
import stat
import tempfile
from contextlib import ExitStack
from itertools import pairwise
from os import fstat

import numpy as np
import polars as pl
import pytest
from assertions import raises_error
from logs.log_builders import HEADERS, ZEEK_HEADER, build_flow_log, read_flow_frame
from logs.sensor_builders import (
    DNS_HEADER,
    Connection,
    assert_time_ordered,
    concatenate_batches,
    create_conn_record,
    create_connections,
    create_dns_record,
    format_conn_log,
    format_dns_log,
    format_eve_lines,
    format_json_lines,
    format_tsv_lines,
    list_ports,
    read_logs,
)

from vedette.errors import ErrorCode, InputError
from vedette.traffic.logs import ordering, reader, record_sorter, sensor
from vedette.traffic.logs.follower import follow_log
from vedette.traffic.logs.pipes import StopSignal
from vedette.traffic.logs.sensor import SensorReader
from vedette.traffic.logs.zeek import write_conn_log
from vedette.traffic.scorer import open_flow_log
from vedette.traffic.synthetic import create_flows

CONNECTIONS = create_connections(120)
CONN_RECORDS = list(map(create_conn_record, CONNECTIONS))
DNS_RECORDS = list(map(create_dns_record, CONNECTIONS))
PORTS = [connection.port for connection in CONNECTIONS]
# The header and the lines of each file that a sensor writes.
SENSOR_FILES = {
    "zeek": {
        "conn": (ZEEK_HEADER, format_tsv_lines(CONN_RECORDS)),
        "dns": (DNS_HEADER, format_tsv_lines(DNS_RECORDS)),
    },
    "zeek-json": {
        "conn": ("", format_json_lines(CONN_RECORDS)),
        "dns": ("", format_json_lines(DNS_RECORDS)),
    },
    "zeek-stream": {
        "all": (
            "",
            format_json_lines(CONN_RECORDS, _path="conn")
            + format_json_lines(DNS_RECORDS, _path="dns")
            + format_json_lines(DNS_RECORDS, _path="weird"),
        )
    },
    "eve": {"eve": ("", format_eve_lines(CONNECTIONS))},
    "nfdump": {
        "flows": (
            HEADERS["nfdump-csv"],
            build_flow_log(PORTS, "nfdump-csv").decode().splitlines(keepends=True)[1:],
        )
    },
}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(sensor, "BATCH_ROW_COUNT", 50)


@pytest.fixture
def spill_files(monkeypatch):
    """Make the sort spill many runs. Return the status of each temporary file."""
    statuses = []
    create_file = tempfile.TemporaryFile

    def create_and_record_file():
        file = create_file()
        statuses.append(fstat(file.fileno()))
        return file

    monkeypatch.setattr(tempfile, "TemporaryFile", create_and_record_file)
    monkeypatch.setattr(reader, "_READ_BYTES", 4000)
    monkeypatch.setattr(record_sorter, "MAX_BUFFERED_BYTES", 2000)
    monkeypatch.setattr(ordering, "BLOCK_ROW_COUNT", 16)
    monkeypatch.setattr(ordering, "MAX_MERGED_RUN_COUNT", 2)
    return statuses


def write_sensor_files(directory, log_format):
    directory.mkdir()
    for name, (header, lines) in SENSOR_FILES[log_format].items():
        (directory / f"{name}.log").write_text(header + "".join(lines))
    return directory


def write_shuffled_pieces(directory, log_format, seed):
    """Split each shuffled log at random lines. For an odd seed, only one piece has the header."""
    rng = random.Random(seed)
    directory.mkdir()
    for name, (header, lines) in SENSOR_FILES[log_format].items():
        lines = rng.sample(lines, len(lines))
        bounds = [0, *sorted(rng.sample(range(1, len(lines)), 4)), len(lines)]
        for index, (start, end) in enumerate(pairwise(bounds)):
            content = (header * (index == 0 or seed % 2 == 0) + "".join(lines[start:end])).encode()
            (directory / f"{name}.{index}").write_bytes(rng.choice([bytes, gzip.compress])(content))
    return directory


def list_batch_rows(source):
    return [
        {log_name: rows.rows() for log_name, rows in concatenate_batches([batch]).items()}
        for batch in SensorReader([source])
    ]


@pytest.mark.parametrize("log_format", ["zeek", "zeek-json", "zeek-stream", "eve"])
def test_flows_and_events_are_merged_by_event_time(tmp_path, log_format):
    progress_values = []
    directory = write_sensor_files(tmp_path / "logs", log_format)
    sensor_reader = SensorReader([directory], on_progress=progress_values.append)
    batches = list(sensor_reader)

    assert len(batches) >= 5
    assert_time_ordered(batches)
    ports = {log_name: sorted(ports) for log_name, ports in list_ports(batches).items()}
    assert ports == {"conn": PORTS, "dns": PORTS}
    assert sensor_reader.log_format == ("suricata" if log_format == "eve" else "zeek")
    assert not sensor_reader.malformed_counts
    assert progress_values == sorted(progress_values)
    assert 0 < progress_values[0] < progress_values[-1] == sensor_reader.progress == 1
    assert list_ports(follow_log(directory, once=True)) == list_ports(batches)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("log_format", SENSOR_FILES)
def test_shuffling_and_splitting_leave_the_stream_unchanged(tmp_path, request, log_format, seed):
    expected_batches = list_batch_rows(write_sensor_files(tmp_path / "whole", log_format))
    assert sum(len(batch.get("conn", ())) for batch in expected_batches) == len(PORTS)
    if seed >= 2:
        request.getfixturevalue("spill_files")
    pieces = write_shuffled_pieces(tmp_path / "pieces", log_format, seed)
    assert list_batch_rows(pieces) == expected_batches
    assert sorted(read_flow_frame(pieces)["src_port"]) == PORTS


def test_spilled_runs_are_private_and_have_no_name(tmp_path, spill_files):
    assert len(read_logs(write_sensor_files(tmp_path / "logs", "zeek"))["conn"]) == len(PORTS)
    assert {(stat.S_IMODE(status.st_mode), status.st_nlink) for status in spill_files} == {
        (0o600, 0)
    }


def test_small_input_is_sorted_without_a_temporary_file(tmp_path, monkeypatch):
    monkeypatch.delattr(tempfile, "TemporaryFile")
    assert len(read_logs(write_sensor_files(tmp_path / "logs", "zeek"))["conn"]) == len(PORTS)


def test_training_reads_in_time_order_and_prediction_in_input_order(tmp_path):
    (path := tmp_path / "conn.log").write_text(format_conn_log(CONNECTIONS))
    assert read_flow_frame(path)["src_port"].to_list() == PORTS
    (training_flows,) = open_flow_log(path).iter_batches()
    assert training_flows.equals(read_logs(path)["conn"])
    assert training_flows["src_port"].to_list() != PORTS


def test_overlapping_sensors_are_one_network(tmp_path):
    whole = write_sensor_files(tmp_path / "whole", "zeek")
    for index, name in enumerate(["east", "west"]):
        (tmp_path / name).mkdir()
        (tmp_path / name / "conn.log").write_text(format_conn_log(CONNECTIONS[index::2]))
        (tmp_path / name / "dns.log").write_text(format_dns_log(CONNECTIONS[index::2]))
    sensor_reader = SensorReader([tmp_path / "west", tmp_path / "east"])
    assert list_ports(sensor_reader) == list_ports(SensorReader([whole]))


def test_threaded_eve_files_equal_one_file(tmp_path):
    (tmp_path / "threads").mkdir()
    for index in range(2):
        text = "".join(format_eve_lines(CONNECTIONS[index::2]))
        (tmp_path / f"threads/eve.{index + 1}.json").write_text(text)
    expected_batches = list_batch_rows(write_sensor_files(tmp_path / "one", "eve"))
    assert list_batch_rows(tmp_path / "threads") == expected_batches


@pytest.mark.parametrize("other_format", ["eve", "zeek-json"])
def test_traffic_in_two_formats_counts_once(tmp_path, other_format):
    write_sensor_files(tmp_path / "other", other_format)
    (tmp_path / "conn.log").write_text(format_conn_log(CONNECTIONS[:100]))
    (tmp_path / "dns.log").write_text(format_dns_log(CONNECTIONS[:100]))
    logs = read_logs(tmp_path)
    assert sorted(logs["conn"]["src_port"]) == sorted(logs["dns"]["src_port"]) == PORTS
    assert logs["conn"]["uid"].str.starts_with("C").sum() >= 100


def test_capture_beside_its_conn_log_adds_only_its_events(data_dir, tmp_path):
    shutil.copy(data_dir / "formats/pcap/http-get.pcap", tmp_path)
    write_conn_log([read_flow_frame(tmp_path)], tmp_path / "conn.log")
    assert {name: len(rows) for name, rows in read_logs(tmp_path).items()} == {"conn": 1, "http": 1}


def test_reused_port_in_another_format_is_another_connection(tmp_path):
    (tmp_path / "conn.log").write_text(format_conn_log([Connection(2000, 0)]))
    (tmp_path / "eve.json").write_text("".join(format_eve_lines([Connection(2000, 3600)])))
    assert len(read_logs(tmp_path)["conn"]) == 2


def test_flows_written_as_tsv_and_json_are_converted_once(tmp_path):
    (tmp_path / "conn.00-09.log").write_text(format_conn_log(CONNECTIONS[:20]))
    json_lines = format_json_lines(CONN_RECORDS[5:25], _path="conn")
    (tmp_path / "json_streaming_conn.1.log").write_text("".join(json_lines))
    assert sorted(read_flow_frame(tmp_path)["src_port"]) == PORTS[:25]


@pytest.mark.parametrize("log_format", ["tsv", "json", "json-stream"])
def test_running_totals_are_not_counted_as_flows(tmp_path, log_format):
    hours = range(1, 8)
    logs = {
        "open_conn": [Connection(port, 0, 3600 * hour) for hour in hours for port in (2000, 2001)],
        "conn_long": [Connection(2000, 0, 3600), Connection(2001, 0, 3600)],
        "conn": [Connection(2000, 0, 3600 * 8)],
    }
    for path, connections in logs.items():
        state = {"conn_state": "SF" if path == "conn" else "S1"}
        records = [create_conn_record(connection, **state) for connection in connections]
        texts = {
            "tsv": format_conn_log(connections, path, **state),
            "json": "".join(format_json_lines(records)),
            "json-stream": "".join(format_json_lines(records, _path=path)),
        }
        name = "all" if log_format == "json-stream" else path
        with (tmp_path / f"{name}.00-09.log").open("a") as stream:
            stream.write(texts[log_format])

    sensor_logs = read_logs(tmp_path)
    assert sensor_logs["open_conn"]["duration"].is_sorted()
    assert len(sensor_logs["open_conn"]) == 16
    for flows in sensor_logs["conn"], read_flow_frame(tmp_path):
        assert sorted(flows["src_port", "duration"].rows()) == [(2000, 3600 * 8), (2001, 3600 * 7)]


def test_concatenated_logs_on_standard_input_are_separated_and_sorted(tmp_path, monkeypatch):
    other_log = format_dns_log(CONNECTIONS).replace("\tdns\n", "\tx509\n")
    text = other_log + format_dns_log(CONNECTIONS) + format_conn_log(CONNECTIONS)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert list_batch_rows("-") == list_batch_rows(write_sensor_files(tmp_path / "logs", "zeek"))


def test_unsupported_log_is_skipped_unless_it_is_the_only_source(tmp_path, caplog):
    (path := tmp_path / "x509.log").write_text(DNS_HEADER.replace("\tdns\n", "\tx509\n"))
    with raises_error(ErrorCode.UNSUPPORTED_FORMAT, path):
        read_logs(path)
    with raises_error(ErrorCode.EMPTY_INPUT, tmp_path):
        read_logs(tmp_path)
    (tmp_path / "dns.log").write_text(format_dns_log(CONNECTIONS))
    assert read_logs(path, tmp_path / "dns.log").keys() == {"dns"}
    assert str(path) in caplog.text
    with raises_error(ErrorCode.FILE_NOT_FOUND, "absent"):
        read_logs(tmp_path / "absent", tmp_path / "dns.log")


def test_records_before_a_corrupt_file_are_yielded(tmp_path):
    (tmp_path / "conn.1.log").write_text(format_conn_log(CONNECTIONS))
    content = gzip.compress(format_conn_log(create_connections(2000)).encode())
    (tmp_path / "conn.2.log.gz").write_bytes(content[:-8] + bytes(8))
    batches = []
    with pytest.raises(InputError, match=r"conn\.2\.log\.gz"):
        batches.extend(SensorReader([tmp_path]))
    assert sorted(list_ports(batches)["conn"]) == PORTS


def test_stop_ends_the_analysis_of_files(tmp_path, monkeypatch):
    monkeypatch.setattr("vedette.traffic.logs.pipes._STOP_GRACE_SECONDS", -1)
    stop_signal = StopSignal()
    batches = iter(SensorReader([write_sensor_files(tmp_path / "logs", "zeek")], stop_signal))
    next(batches)
    stop_signal.request_stop()
    assert not list(batches)


@pytest.mark.parametrize(
    ("name", "row_counts"),
    [
        ("wrccdc", {"dns": 53615, "smb": 393, "ssh": 22, "ssl": 49474}),
        ("home-proxy", {"dns": 3209, "http": 2368, "ssl": 2736}),
    ],
)
def test_real_directories_are_read_whole(data_dir, monkeypatch, name, row_counts):
    monkeypatch.setattr(sensor, "BATCH_ROW_COUNT", 5000)
    batches = list(SensorReader([data_dir / "telemetry" / name]))
    assert_time_ordered(batches)
    logs = concatenate_batches(batches)
    assert {log_name: len(logs[log_name]) for log_name in logs.keys() - {"conn"}} == row_counts


def write_partial_records(path):
    """Write a log in which every seventh connection waits for reassembly, and return its path."""
    endpoints = {"src_ip": "10.0.0.1", "dest_ip": "192.0.2.1", "dest_port": 443}
    flows = create_flows(1767571200.0 + 30 * np.arange(200), 300, 900, **endpoints)
    is_open = pl.int_range(pl.len()) % 7 == 0
    states = pl.when(is_open).then(pl.lit("S1")).otherwise("conn_state")
    write_conn_log(
        [flows.with_columns(conn_state=states, src_port=pl.int_range(200) + 40000)], path
    )
    return path


@pytest.mark.parametrize("max_buffered_bytes", [2000, 1 << 20])
def test_delayed_connections_are_yielded_in_time_order(tmp_path, monkeypatch, max_buffered_bytes):
    monkeypatch.setattr(record_sorter, "MAX_BUFFERED_BYTES", max_buffered_bytes)
    monkeypatch.setattr(ordering, "BLOCK_ROW_COUNT", 16)
    flows = read_logs(write_partial_records(tmp_path / "conn.log"))["conn"]
    assert flows["src_port"].to_list() == list(range(40000, 40200))


def test_sorted_input_is_spilled_once(monkeypatch):
    monkeypatch.setattr(ordering, "MAX_MERGED_RUN_COUNT", 2)
    with ExitStack() as resources:
        sorter = ordering.ExternalSorter(resources)
        for index in range(10):
            sorter.add_rows(pl.DataFrame({"ts": [index + 0.5, index + 0.0]}))
            sorter.spill_buffer()
        monkeypatch.delattr(pl.DataFrame, "write_ipc_stream")
        times = pl.concat(sorter.drain_sorted_blocks())["ts"]
    assert times.to_list() == [index / 2 for index in range(20)]
