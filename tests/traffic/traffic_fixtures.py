"""Small synthetic logs, a model trained on them, and helpers that run the CLI in a subprocess."""

import json
import subprocess
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from table_fixtures import build_cli_command

import vedette
from vedette.durations import DAY
from vedette.traffic import synthetic
from vedette.traffic.engine import DetectionEngine
from vedette.traffic.incidents.incident import rank_incidents
from vedette.traffic.logs.zeek import write_conn_log

MONDAY, HOUR = 1767571200.0, 3600.0
TUESDAY = MONDAY + DAY
HOST, SERVER, EXTERNAL_HOST = "10.1.0.11", "10.1.0.2", "203.0.113.7"
TRAINING_PACKAGES = ("torch", "lightgbm", "onnx", "tomli_w", "sklearn")
_TIMEOUT_SECONDS = 150  # Allows for a busy machine with an empty kernel cache.


def create_seeded_rng(seed=0):
    return np.random.default_rng(seed)


@cache
def get_benign_flows(start_time=MONDAY, network_prefix="10.1.0"):
    return synthetic.generate_benign_day(
        create_seeded_rng(int(start_time)), network_prefix, start_time, host_count=4
    )


def create_scan_flows(source, hour, host_count=300):
    return synthetic.generate_host_scan(
        create_seeded_rng(), TUESDAY + hour * HOUR, source, host_count
    )


def create_sweep_flows(source, hour, host_count=40):
    """Return answered flows to many hosts, which only a trained baseline detects."""
    targets = [f"10.1.{hour}.{index + 1}" for index in range(host_count)]
    times = np.full(host_count, TUESDAY + hour * HOUR)  # Simultaneous, so that no counter decays.
    return synthetic.create_flows(times, 200, 200, src_ip=source, dest_ip=targets, dest_port=9100)


@cache
def get_attack_flows():
    """Return a day with a scan, a flood and a beacon. The beacon needs hours of context."""
    beacon = synthetic.generate_beacon(create_seeded_rng(), TUESDAY + 9 * HOUR, HOST, EXTERNAL_HOST)
    flood = synthetic.generate_flood(create_seeded_rng(), TUESDAY + 16 * HOUR, SERVER, 1500)
    return synthetic.merge_by_end_time(
        [get_benign_flows(TUESDAY), create_scan_flows("10.1.0.12", 5, 1500), beacon, flood]
    )


def write_flow_log(path, *batches):
    write_conn_log([synthetic.merge_by_end_time(batches)], path)
    return path


def serialize_flow_log(*batches):
    with TemporaryDirectory() as directory:
        return write_flow_log(Path(directory, "conn.log"), *batches).read_bytes()


def train_traffic_run(*site_flows, **options):
    with TemporaryDirectory() as directory:
        paths = [
            write_flow_log(Path(directory, f"site-{index}"), flows)
            for index, flows in enumerate(site_flows)
        ]
        return vedette.train(paths, **options)


@cache
def get_traffic_model():
    return train_traffic_run(get_benign_flows()).model


def read_eve_events(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return list(map(json.loads, lines))


def get_alert_metadata(event, name):
    return event["alert"]["metadata"][f"vedette_{name}"][0]


def list_incidents(flows, events=None, include_findings=False, **engine_options):
    """Return the ranked incidents of one in-memory stream."""
    incidents = []
    engine = DetectionEngine(**engine_options, on_close=incidents.append)
    engine.process_batch(flows, events)
    incidents += engine.tracker.list_open_incidents()
    return rank_incidents(item for item in incidents if item.is_alert or include_findings)


def list_incident_types(model, log_path):
    events = vedette.watch(model, log_path, once=True)
    return {get_alert_metadata(event, "kind") for event in events}


def wait_until(condition):
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {_TIMEOUT_SECONDS} s"
        time.sleep(0.02)


def append_bytes(path, content):
    with path.open("ab") as stream:
        stream.write(content)


@contextmanager
def start_cli_process(*arguments, wrap_command=lambda *command: command, **streams):
    """Run the CLI without the training packages, as in the base install."""
    command = wrap_command(*build_cli_command(*arguments, blocked_packages=TRAINING_PACKAGES))
    with subprocess.Popen(command, stderr=subprocess.PIPE, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def terminate_process(process):
    """Send SIGTERM, assert a clean exit, and return stderr."""
    process.terminate()
    exit_status = process.wait(_TIMEOUT_SECONDS)
    stderr = process.stderr.read().decode()
    assert exit_status == 0, stderr
    return stderr
