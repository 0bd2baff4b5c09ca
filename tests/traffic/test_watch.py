"""Following, restarting and stopping, mostly in real processes."""

import gzip
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from assertions import raises_error
from capture.namespaces import veth  # noqa: F401
from prometheus_client.parser import text_string_to_metric_families
from traffic.traffic_fixtures import (
    HOST,
    HOUR,
    SERVER,
    TUESDAY,
    append_bytes,
    create_scan_flows,
    create_sweep_flows,
    get_alert_metadata,
    get_attack_flows,
    get_benign_flows,
    get_traffic_model,
    read_eve_events,
    serialize_flow_log,
    start_cli_process,
    terminate_process,
    wait_until,
    write_flow_log,
)

import vedette
from vedette.errors import ErrorCode
from vedette.traffic.logs import reassembly
from vedette.traffic.logs.schema import NO_FLOWS
from vedette.traffic.watch import status
from vedette.traffic.watch.state import WatchStateFile

NFDUMP_HEADER = "firstSeen,duration,proto,srcAddr,srcPort,dstAddr,dstPort,packets,bytes,flows\n"


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "conn.log"


@pytest.fixture
def alerts_path(tmp_path):
    return tmp_path / "alerts.json"


@pytest.fixture
def expected_events(tmp_path_factory):
    # In the followed log's directory, a copy would be mistaken for a rotated file.
    reference_log = write_flow_log(
        tmp_path_factory.mktemp("reference") / "conn.log", get_attack_flows()
    )
    events = list(vedette.watch(get_traffic_model(), reference_log, once=True))
    assert {get_alert_metadata(event, "kind") for event in events} == {"scan", "beacon", "flood"}
    return events


@contextmanager
def watch_in_thread(*arguments, **options):
    watch = vedette.watch(*arguments, **options)
    with ThreadPoolExecutor(1) as pool:
        events = pool.submit(list, watch)
        try:
            yield watch
        finally:
            watch.stop()
            events.result()


def find_offset_after(text, event):
    """Return an offset in the middle of the line after the flow of `event`."""
    flow = "\t{src_ip}\t{src_port}\t{dest_ip}\t".format(**event).encode()
    return text.index(b"\n", text.index(flow)) + 30


def test_restarts_and_rotation_neither_lose_nor_repeat_alerts(
    model_path, log_path, alerts_path, expected_events
):
    text = serialize_flow_log(get_attack_flows())
    arguments = "watch", model_path, log_path, "-o", alerts_path
    beacon = next(
        index
        for index, event in enumerate(expected_events)
        if get_alert_metadata(event, "kind") == "beacon"
    )
    first_offset, second_offset = (
        find_offset_after(text, expected_events[1]),
        find_offset_after(text, expected_events[beacon]),
    )
    log_path.touch()
    with start_cli_process(*arguments) as process:  # Killed with a stale saved position.
        wait_until(alerts_path.with_name("alerts.json.state").exists)
        append_bytes(log_path, text[:first_offset])
        wait_until(lambda: len(read_eve_events(alerts_path)) == 2)
    with start_cli_process(*arguments) as process:  # Stopped in the middle of an incident.
        append_bytes(log_path, text[first_offset:second_offset])
        wait_until(lambda: len(read_eve_events(alerts_path)) > beacon)
        terminate_process(process)
    rotation_offset = text.index(b"\n", second_offset + 50_000) + 1
    log_path.with_name("conn.log.1.gz").write_bytes(gzip.compress(text[:rotation_offset], 1))
    log_path.write_bytes(text[: text.index(b"#types")] + text[rotation_offset:])
    with start_cli_process(*arguments) as process:
        wait_until(lambda: len(read_eve_events(alerts_path)) >= len(expected_events))
        stderr = terminate_process(process)
    assert read_eve_events(alerts_path) == expected_events
    assert "malformed" not in stderr


def test_once_saves_no_state_and_repeats_no_alert(
    model_path, log_path, alerts_path, expected_events
):
    write_flow_log(log_path, get_attack_flows())
    for _ in range(2):
        assert (
            list(vedette.watch(model_path, log_path, alerts_path, once=True))
            == read_eve_events(alerts_path)
            == expected_events
        )
    assert not list(log_path.parent.rglob("*.state"))


def test_state_file_is_locked(model_path, log_path, alerts_path):
    with watch_in_thread(model_path, log_path, alerts_path):
        wait_until(alerts_path.exists)
        with raises_error(ErrorCode.RESOURCE_BUSY, "alerts.json.state"):
            list(vedette.watch(model_path, log_path, alerts_path))


def test_temporary_files_of_a_killed_save_are_removed(tmp_path):
    script = f"""
import pathlib, resource, signal, numpy
from vedette.traffic.watch.state import WatchStateFile
from vedette.section import Section
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
with WatchStateFile(pathlib.Path({str(tmp_path / "state")!r})) as state:
    state.save_state(dict(large=Section(dict(), dict(ones=numpy.ones(10_000)))))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGXFSZ
    assert len(list(tmp_path.iterdir())) > 1
    with WatchStateFile(tmp_path / "state"):
        assert list(tmp_path.iterdir()) == [tmp_path / "state.lock"]


def test_model_reload_preserves_incidents_and_skips_a_corrupt_file(
    model_path, log_path, alerts_path, caplog
):
    scan = create_scan_flows(HOST, 3, 500)
    calibrated_model = vedette.calibrate(
        get_traffic_model(),
        write_flow_log(log_path.with_name("past"), get_benign_flows()),
        0.002,
    )
    write_flow_log(log_path, scan[:50])
    with watch_in_thread(model_path, log_path, alerts_path) as watch:
        wait_until(lambda: watch.status.flows == 50)
        model_path.write_bytes(b"half a copy")
        wait_until(lambda: "reload failed" in caplog.text)
        calibrated_model.save(model_path, force=True)
        wait_until(lambda: watch.status.model_load_count == 2)
        append_bytes(log_path, serialize_flow_log(scan[50:]))
    events = read_eve_events(alerts_path)
    first_count, *_, last_count = (int(get_alert_metadata(event, "flows")) for event in events)
    assert first_count < 50 < 10 * first_count <= last_count
    assert len({event["flow_id"] for event in events}) == 1


def test_metrics_are_on_loopback_and_show_malformed_lines_and_drift(model_path, log_path, caplog):
    def scrape_metrics():
        with build_opener(ProxyHandler({})).open(url) as page:
            families = text_string_to_metric_families(page.read().decode())
        return {
            (sample.name, *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }

    write_flow_log(log_path, create_scan_flows(HOST, 0))
    with watch_in_thread(model_path, log_path, metrics=0) as watch:
        wait_until(lambda: watch.status.incident_count == 1)
        url, port = re.search(r"http://127.0.0.1:(\d+)/metrics", caplog.text).group(0, 1)
        bound_addresses = {
            connection.laddr.ip
            for connection in psutil.Process().net_connections()
            if connection.laddr.port == int(port)
        }
        assert bound_addresses == {"127.0.0.1"}
        assert scrape_metrics()["vedette_drift",] == 0
        append_bytes(
            log_path,
            b"stray\n"
            + serialize_flow_log(*(create_sweep_flows(f"10.9.0.{n}", n) for n in range(1, 21))),
        )
        wait_until(lambda: "budget of 10" in caplog.text)
        metrics = scrape_metrics()
        assert (metrics["vedette_drift",], metrics["vedette_flows_total",]) == (1, 1100)
        [(_, reason)] = [key for key in metrics if key[0] == "vedette_malformed_total"]
        assert "field" in reason
        assert metrics["vedette_malformed_total", reason] == 1
        assert metrics["vedette_evictions_total", "beacon channels"] == 0
        assert metrics["vedette_incidents_total",] == 21
        append_bytes(
            log_path,
            serialize_flow_log(get_benign_flows(TUESDAY + 48 * HOUR)[:20]),
        )
        wait_until(lambda: scrape_metrics()["vedette_drift",] == 0)
    assert f"{reason}: 1" in caplog.text


def test_lag_is_reported(model_path, log_path, caplog, monkeypatch):
    monkeypatch.setattr(status, "LAG_WARNING_SECONDS", 0)
    # Identical records would be dropped as copies.
    flows = get_attack_flows()
    days = (flows.with_columns(flows["ts"] + 48 * HOUR * index) for index in range(4))
    write_flow_log(log_path, *days)
    with watch_in_thread(model_path, log_path) as watch:
        wait_until(lambda: watch.status.flows == 4 * len(get_attack_flows()))
    assert re.search(r"[\d,]+ bytes behind", caplog.text)
    assert watch.status.lag_bytes == 0


def create_nfdump_scan():
    rows = (f"2026-01-06 03:00:00.000,0,6,{HOST},4000,{SERVER},{n},1,60,1\n" for n in range(60))
    return (NFDUMP_HEADER + "".join(rows)).encode()


@pytest.mark.parametrize("source_type", ["file", "pipe"])
def test_idle_nfdump_source_flushes_buffered_flows(model_path, log_path, alerts_path, source_type):
    if source_type == "pipe":
        os.mkfifo(log_path)
    with watch_in_thread(model_path, log_path, alerts_path), log_path.open("wb", 0) as stream:
        stream.write(create_nfdump_scan())
        wait_until(lambda: read_eve_events(alerts_path))
    assert get_alert_metadata(read_eve_events(alerts_path)[0], "kind") == "scan"


def test_stopping_a_pipe_flushes_buffered_flows_but_not_a_partial_line(
    model_path, log_path, monkeypatch
):
    monkeypatch.setattr(reassembly, "MAX_BUFFERED_CONNECTIONS", 50)
    monkeypatch.setattr(reassembly.ConnectionReassembler, "advance_time", lambda *_: NO_FLOWS)
    os.mkfifo(log_path)
    watch = vedette.watch(model_path, log_path)
    done = threading.Event()

    def write_to_pipe():
        with log_path.open("wb", 0) as stream:
            stream.write(create_nfdump_scan()[:-1])
            wait_until(lambda: watch.status.flows)
            watch.stop()
            done.wait()

    threading.Thread(target=write_to_pipe, daemon=True).start()
    incident_ids = {event["flow_id"] for event in watch}
    done.set()
    assert len(incident_ids) == 1
    assert watch.status.flows == 59


def test_alerts_from_stdin_are_shown_as_a_table_on_a_terminal(model_path):
    screen, terminal = pty.openpty()
    with start_cli_process(
        "watch", model_path, "-", stdin=subprocess.PIPE, stdout=terminal
    ) as process:
        os.close(terminal)
        process.stdin.write(serialize_flow_log(create_scan_flows(HOST, 3, 30)))
        process.stdin.flush()
        output = b""
        while b"attempts" not in output:
            output += os.read(screen, 4096)
        assert "Flows: 30. Incidents: 1." in terminate_process(process)
    os.close(screen)
    assert re.search(rb"03:00:0\d +2 +outbound scan +\d+ +10.1.0.11 > 198.19.0.\d+:445/tcp", output)


def test_real_port_scan_is_detected_live_and_from_its_conn_log(
    veth,  # noqa: F811
    model_path,
    log_path,
    alerts_path,
):
    scanner, target = veth

    def scan_ports():
        for port in range(1, 1001):
            with socket.socket() as probe:
                assert probe.connect_ex((target.address, port))

    def count_packet_sockets():
        table = subprocess.check_output(target.build_command("cat", "/proc/net/packet"), text=True)
        return sum(row.split()[3] == "0003" for row in table.splitlines())

    source = f"iface:{target.interface}"
    with (
        start_cli_process(
            "watch", model_path, source, "-o", alerts_path, wrap_command=target.build_command
        ) as watch,
        start_cli_process(
            "flows", source, "-o", log_path, wrap_command=target.build_command
        ) as meter,
    ):
        wait_until(lambda: count_packet_sockets() == 2)
        scanner.call_in_namespace(scan_ports)
        terminate_process(watch)  # Immediately, while the flows are still open.
        terminate_process(meter)
    assert log_path.read_text().count("\tREJ\t") == 1000
    for events in (
        read_eve_events(alerts_path),
        list(vedette.watch(model_path, log_path, once=True)),
    ):
        assert 1 <= len(events) <= 20
        assert {(event["src_ip"], get_alert_metadata(event, "kind")) for event in events} == {
            (scanner.address, "scan")
        }
