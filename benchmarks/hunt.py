"""Log formats, cores, start-up and a large site: `python -m benchmarks.hunt [PART...]`."""

import gzip
import os
import subprocess
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import polars as pl

from benchmarks import watch
from benchmarks.peers.launch import PYTHON, ROOT
from benchmarks.readers import serialize_zeek_json
from benchmarks.support import flow_logs
from benchmarks.support.measurements import (
    Measurement,
    create_speedup_measurement,
    print_measurements,
)
from benchmarks.support.resource_usage import measure_cli_command
from vedette.traffic import synthetic
from vedette.traffic.engine import DetectionEngine
from vedette.traffic.logs.zeek import write_conn_log

OFFICE_COUNT, OFFICE_CLIENT_COUNT = 5, 100
LARGE_SITE_HOST_COUNT = 50_000
LARGE_SITE_DAILY_FLOW_COUNT = 20_000_000


@contextmanager
def limit_cores(core_count):
    """Limit the processes that start in this block. This requires Linux."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[-core_count:])
    try:
        with patch.dict(os.environ, POLARS_MAX_THREADS=str(core_count), OMP_NUM_THREADS="1"):
            yield
    finally:
        os.sched_setaffinity(0, cores)


def write_zeek_json_log(batches, path):
    with path.open("w") as stream:
        stream.writelines(map(serialize_zeek_json, batches))


def write_hourly_logs(batches, directory, is_compressed):
    directory.mkdir()
    flows = pl.concat(batches).with_columns(hour=(pl.col("ts") + pl.col("duration")) // 3600)
    for (hour,), rows in flows.partition_by("hour", as_dict=True).items():
        write_conn_log([rows], path := directory / f"conn.{hour:.0f}.log")
        if is_compressed:
            path.with_suffix(".log.gz").write_bytes(gzip.compress(path.read_bytes(), 6))
            path.unlink()


def measure_json(directory, day, baseline_source):
    configurations = [("default", None)]
    if baseline_source:
        model = watch.train_models(directory / "baseline", baseline_source)["unlabeled"]
        configurations.append((model, baseline_source))
    for name, write_log in ("EVE", flow_logs.write_eve_log), ("Zeek JSON", write_zeek_json_log):
        log_paths, flow_count = watch.write_speed_logs(directory / name, write_log, day)
        with limit_cores(1):
            durations, *baseline_durations = watch.measure_watch_seconds(
                configurations, log_paths, repeat_count=2
            )
        yield Measurement(f"{name}, flows per second", flow_count / durations[0] / 1e3, "k")
        if baseline_source:
            yield from watch.compare_durations("the baseline", durations, baseline_durations[0], 2)


def measure_gzip(directory, day):
    seconds = []
    for is_compressed in (True, False):
        log_paths, flow_count = watch.write_speed_logs(
            directory / f"hourly-{is_compressed}",
            partial(write_hourly_logs, is_compressed=is_compressed),
            day,
        )
        with limit_cores(1):
            seconds.append(watch.measure_watch_seconds([("default", None)], log_paths)[0][0])
    yield Measurement("hourly gzip logs, flows per second", flow_count / seconds[0] / 1e3, "k")
    yield Measurement("  time against plain files", seconds[0] / seconds[1], "x", max_value=1.5)


def measure_cores(directory, day):
    log_paths, flow_count = watch.write_speed_logs(directory / "cores", write_conn_log, day)
    durations = []
    for core_count in (2, 1):
        with limit_cores(core_count):
            durations += watch.measure_watch_seconds([("default", None)], log_paths)
    rate = flow_count / durations[0][0] / 1e3
    yield Measurement("Zeek TSV on two cores, flows per second", rate, "k")
    yield from watch.compare_durations("one core", *durations, 1.7)


def measure_duckdb_seconds(log_directory):
    command = [PYTHON, ROOT / "benchmarks/peers/duckdb_beacons.py", log_directory]
    start = time.perf_counter()
    result = subprocess.run(command, capture_output=True, check=True, text=True)
    seconds = time.perf_counter() - start
    assert result.stdout, "DuckDB listed no beacon."
    return seconds


def write_protocol_logs(log_directory, seed):
    """Write a day of several offices, one with an intrusion, and return the number of records."""
    rng = np.random.default_rng(seed)
    offices = [
        synthetic.Office(f"10.1.{index}", client_count=OFFICE_CLIENT_COUNT)
        for index in range(OFFICE_COUNT)
    ]
    days = [synthetic.simulate_office_day(rng, office) for office in offices]
    telemetry = synthetic.merge_telemetry([*days, synthetic.simulate_intrusion(rng, offices[0])])
    events = {name: telemetry.events[name] for name in ("dns", "ssl", "http")}
    log_directory.mkdir()
    synthetic.write_zeek_logs(synthetic.Telemetry(telemetry.flows, events), log_directory)
    return len(telemetry.flows) + sum(map(len, events.values()))


def measure_protocol_logs(directory, seed):
    record_count = write_protocol_logs(log_directory := directory / "offices", seed)
    name, detail = "conn, dns, ssl and http", f"{record_count:,} records, start to exit"
    with limit_cores(1):
        usage = min(measure_cli_command("hunt", log_directory) for _ in range(3))
        rate = record_count / usage.seconds / 1e3
        yield Measurement(f"{name}, records per second", rate, "k", detail)
        yield Measurement(f"{name}, peak", usage.peak_mb, "MB")
        probe = [PYTHON, "-c", "import duckdb"]
        if not PYTHON.exists() or subprocess.run(probe, capture_output=True).returncode:
            yield "DuckDB is not installed in .venv-bench. Run `make bench`."
            return
        peer_seconds = min(measure_duckdb_seconds(log_directory) for _ in range(3))
    name = "  against DuckDB with RITA's beacon score"
    yield create_speedup_measurement(name, usage.seconds, peer_seconds, "day", 2)


def measure_start_up(directory, day):
    write_conn_log([day[:2000]], path := directory / "small.log")
    with limit_cores(1), patch.dict(os.environ, NUMBA_CACHE_DIR=str(directory / "kernels")):
        first_seconds, *seconds = (measure_cli_command("hunt", path).seconds for _ in range(6))
    yield Measurement("hunt on 2,000 flows, the first run", first_seconds, "s", max_value=10)
    yield Measurement("hunt on 2,000 flows, later runs", np.median(seconds), "s", max_value=1)


def measure_large_site():
    incidents = []
    engine = DetectionEngine(on_close=incidents.append)
    for flows in flow_logs.generate_large_site_day(
        LARGE_SITE_HOST_COUNT, LARGE_SITE_DAILY_FLOW_COUNT
    ):
        engine.process_batch(flows)
    incidents += engine.tracker.list_open_incidents()
    addresses = [
        incident.destination
        for incident in incidents
        if incident.is_alert and incident.type == "beacon"
    ]
    counts = np.array(list(map(addresses.count, flow_logs.SLOW_BEACON_ADDRESSES)))
    detail = f"{LARGE_SITE_HOST_COUNT:,} hosts, {LARGE_SITE_DAILY_FLOW_COUNT:,} flows"
    yield Measurement("hourly beacons found", 100 * (counts > 0).mean(), "%", detail, min_value=90)
    yield Measurement("  split into several incidents", (counts > 1).sum(), "", max_value=0)
    yield Measurement("  other beacon incidents", len(addresses) - counts.sum(), "")
    eviction_count = engine.get_eviction_counts()["beacon channels"]
    yield Measurement("  channels evicted", eviction_count / 1e6, "M", min_value=1)


def run_parts(arguments, day):
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        parts = {
            "json": measure_json(directory, day, arguments.baseline),
            "gzip": measure_gzip(directory, day),
            "cores": measure_cores(directory, day),
            "protocols": measure_protocol_logs(directory, arguments.seed),
            "start-up": measure_start_up(directory, day),
            "large-site": measure_large_site(),
        }
        for name in arguments.parts or parts:
            yield from parts[name]


if __name__ == "__main__":
    PART_NAMES = ("json", "gzip", "cores", "protocols", "start-up", "large-site")
    print_measurements(run_parts(*watch.parse_arguments(__doc__, PART_NAMES)))
