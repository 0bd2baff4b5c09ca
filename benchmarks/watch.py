"""`vedette watch` on one core: `python -m benchmarks.watch [PART...]`."""

import argparse
import math
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.peers.launch import PYTHON, ROOT, UnavailableError
from benchmarks.support import flow_logs
from benchmarks.support.measurements import (
    Measurement,
    create_speedup_measurement,
    print_measurements,
)
from benchmarks.support.resource_usage import create_environment, measure_cli_command
from vedette.traffic import synthetic
from vedette.traffic.logs.zeek import write_conn_log

MIN_FLOW_COUNT = 1_000_000
UNIQUE_HOST_FLOW_COUNTS = (1_000_000, 10_000_000)
LATENCY_TRIAL_COUNT = 10
MIN_BASELINE_RATIO = 0.67
REPEAT_COUNT = 3
MAX_PEAK_MB = 700
MAX_LATENCY_SECONDS = 2
"""This includes the reorder window of 1 s."""

SCANNER_ADDRESS = "172.16.0.{}"
TRAINING_SCRIPT = """
import pathlib, sys, vedette
log_path, labels_path, output_directory = map(pathlib.Path, sys.argv[1:])
vedette.train(log_path).model.save(output_directory / "unlabeled")
vedette.train(log_path, labels=labels_path, rounds=5).model.save(output_directory / "labeled")
"""


def train_models(directory, source_directory=None):
    """Train without labels, and with labels, which adds a classifier. Return the paths by name."""
    directory.mkdir(exist_ok=True)
    log_path, labels_path = directory / "training.log", directory / "labels.csv"
    write_conn_log([flow_logs.generate_busy_day(0, with_attacks=True)], log_path)
    labels_path.write_text("address,start,end,class\n203.0.113.66,,,implant\n")
    command = [sys.executable, "-c", TRAINING_SCRIPT, log_path, labels_path, directory]
    subprocess.run(
        command, env=create_environment(source_directory), check=True, capture_output=True
    )
    return {name: directory / name for name in ("unlabeled", "labeled")}


def generate_scan(index, start_time=flow_logs.START_TIME):
    rng = np.random.default_rng(index)
    return synthetic.generate_host_scan(
        rng, start_time + 60 * index, SCANNER_ADDRESS.format(index), host_count=300
    )


def measure_watch_once(model, log_path, source_directory=None):
    output_path = log_path.with_name("alerts.json")
    usage = measure_cli_command(
        "watch", model, log_path, "--once", "-o", output_path, source_directory=source_directory
    )
    assert output_path.stat().st_size
    output_path.unlink()
    return usage


def measure_watch_seconds(configurations, log_paths, repeat_count=REPEAT_COUNT):
    """Return, for each model and source directory, the second log's seconds and their excess.

    The excess is over the first log. Each time is the minimum of runs that alternate between the
    configurations, because a shared machine's speed drifts.
    """
    for model, source_directory in configurations:
        measure_watch_once(model, log_paths[1], source_directory)  # Fills the kernel cache.
    seconds = [
        [
            [measure_watch_once(model, path, source_directory).seconds for path in log_paths]
            for model, source_directory in configurations
        ]
        for _ in range(repeat_count)
    ]
    return [(long, long - short) for short, long in np.min(seconds, axis=0).tolist()]


def measure_zat_seconds(*log_paths):
    probe = [PYTHON, "-c", "import zat.log_to_dataframe, sklearn.ensemble"]
    if not PYTHON.exists() or subprocess.run(probe, capture_output=True).returncode:
        raise UnavailableError("it is not installed in .venv-bench. Run `make bench`.")
    command = [PYTHON, ROOT / "benchmarks/peers/zat_forest.py", *log_paths]
    start = time.perf_counter()
    result = subprocess.run(command, capture_output=True, check=True)
    return time.perf_counter() - start - float(result.stdout.split()[-1])


def write_speed_logs(directory, write_log, day):
    """Return the paths of a short and a long log, and the flow count of the long one."""
    directory.mkdir()
    day_count = math.ceil(MIN_FLOW_COUNT / len(day))
    log_paths = directory / "short", directory / "long"
    write_log([synthetic.merge_by_end_time([day[:1000], generate_scan(0)])], log_paths[0])
    write_log(flow_logs.repeat_day(day, day_count), log_paths[1])
    return log_paths, day_count * len(day)


def measure_speed(directory, models, day, baseline_source):
    log_paths, flow_count = write_speed_logs(directory / "speed", write_conn_log, day)
    baseline_models, zat_results = {}, []
    if baseline_source:
        baseline_models = train_models(directory / "baseline", baseline_source)
        baseline_models["default"] = baseline_models["unlabeled"]  # Not every release has one.
    try:
        zat_results = [
            ("plain", measure_zat_seconds(log_paths[1]), 2),
            ("fastest", measure_zat_seconds(log_paths[1], directory / "training.log"), None),
        ]
    except UnavailableError as reason:
        yield f"zat is missing: {reason}"
    for model_name, model in ({"default": "default"} | models).items():
        configurations = [(model, None)]
        if baseline_source:
            configurations.append((baseline_models[model_name], baseline_source))
        durations, *baseline_durations = measure_watch_seconds(configurations, log_paths)
        name = f"Zeek TSV, {model_name} model, flows per second"
        detail = f"{flow_count:,} flows, start to exit"
        yield Measurement(name, flow_count / durations[0] / 1e3, "k", detail, 150)
        if baseline_source:
            yield from compare_durations(
                "the baseline", durations, baseline_durations[0], MIN_BASELINE_RATIO
            )
        for usage, zat_seconds, min_ratio in zat_results:
            name = f"  against zat and IsolationForest, {usage} use"
            yield create_speedup_measurement(name, durations[0], zat_seconds, "log", min_ratio)


def compare_durations(baseline_name, durations, baseline_durations, min_ratio):
    for scope, *seconds in zip(
        ("start to exit", "marginal rate"), durations, baseline_durations, strict=True
    ):
        name = f"  against {baseline_name}, {scope}"
        yield create_speedup_measurement(name, *seconds, "log", min_ratio)


@contextmanager
def start_live_watch(model, log_path):
    """Yield a `watch` process, and a function that waits for an alert about an address."""
    with TemporaryDirectory() as directory:
        output_path = Path(directory, "alerts.json")
        output_path.touch()

        def wait_for_alert(address):
            while f'"{address}"' not in output_path.read_text():
                assert process.poll() is None
                time.sleep(0.01)

        command = [sys.executable, "-m", "vedette", "watch", model, log_path, "-o", output_path]
        streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, **streams) as process:
            try:
                yield process, wait_for_alert
            finally:
                process.terminate()


def serialize_conn_log(flows):
    with TemporaryDirectory() as directory:
        write_conn_log([flows], path := Path(directory, "conn.log"))
        return path.read_bytes()


def measure_latency(directory, model):
    """Measure the time from writing a scan's records to reading its alert."""
    serializers = {"Zeek": serialize_conn_log, "nfdump": flow_logs.serialize_nfdump_csv}
    for format_name, serialize_flows in serializers.items():
        log_path, latencies = directory / format_name, []
        with (
            log_path.open("wb", 0) as stream,
            start_live_watch(model, log_path) as (_, wait_for_alert),
        ):
            for index in range(1 + LATENCY_TRIAL_COUNT):
                content = serialize_flows(generate_scan(index))
                time.sleep(index / LATENCY_TRIAL_COUNT / 10)  # Varies the phase of the polling.
                start = time.perf_counter()
                stream.write(content)
                wait_for_alert(SCANNER_ADDRESS.format(index))
                latencies.append(time.perf_counter() - start)
        del latencies[0]  # It includes the start-up of the process.
        name = f"{format_name} record to alert, maximum of {LATENCY_TRIAL_COUNT}"
        detail = f"median {statistics.median(latencies):.2f} s"
        yield Measurement(name, max(latencies), "s", detail, max_value=MAX_LATENCY_SECONDS)


def measure_live_peak_mb(model, log_path):
    """Follow the log to its end, and include the saving of the state. This requires Linux."""
    peak_mb = 0
    with start_live_watch(model, log_path) as (process, wait_for_alert):
        wait_for_alert(SCANNER_ADDRESS.format(0))
        process.terminate()
        while process.poll() is None:
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak_mb = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
            time.sleep(0.005)
    return peak_mb


def measure_memory(directory, model):
    log_path, peaks_by_mode = directory / "unique-hosts", {"--once": [], "live": []}
    for flow_count in UNIQUE_HOST_FLOW_COUNTS:
        final_scan = generate_scan(0, flow_logs.START_TIME + flow_count / 1000)
        parts = flow_logs.generate_unique_host_flows(flow_count), [final_scan]
        write_conn_log((batch for part in parts for batch in part), log_path)
        peaks_by_mode["--once"].append(measure_watch_once(model, log_path).peak_mb)
        peaks_by_mode["live"].append(measure_live_peak_mb(model, log_path))
        for mode, peaks in peaks_by_mode.items():
            name = f"{flow_count:,} flows from unique hosts, {mode}, peak"
            yield Measurement(name, peaks[-1], "MB", max_value=MAX_PEAK_MB)
    for mode, peaks in peaks_by_mode.items():
        name = f"{mode}, maximum peak / minimum peak"
        yield Measurement(name, max(peaks) / min(peaks), "x", max_value=1.25)


def run_parts(arguments, day):
    with TemporaryDirectory() as directory_name:
        models = train_models(directory := Path(directory_name))
        parts = {
            "speed": measure_speed(directory, models, day, arguments.baseline),
            "latency": measure_latency(directory, models["labeled"]),
            "memory": measure_memory(directory, models["labeled"]),
        }
        for name in arguments.parts or parts:
            yield from parts[name]


def parse_arguments(description, part_names):
    """Return the options, and the day of flows that they select."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", choices=part_names)
    parser.add_argument(
        "--baseline", type=Path, metavar="SRC", help="the src directory of a checkout to compare"
    )
    parser.add_argument("--seed", type=int, default=1, help="of the synthetic logs")
    parser.add_argument(
        "--logs", nargs="+", metavar="LOG", help="flow logs to repeat, instead of a synthetic day"
    )
    arguments = parser.parse_args()
    if arguments.baseline and not (arguments.baseline / "vedette").is_dir():
        parser.error(f"--baseline {arguments.baseline} does not contain the vedette package.")
    if arguments.logs:
        return arguments, flow_logs.overlay_logs(arguments.logs)
    return arguments, flow_logs.generate_busy_day(arguments.seed, with_attacks=True)


if __name__ == "__main__":
    print_measurements(run_parts(*parse_arguments(__doc__, ("speed", "latency", "memory"))))
