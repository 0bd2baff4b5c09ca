"""Time and peak memory of `train` and `calibrate` on large synthetic input.

python benchmarks/scale.py flows 100_000_000
python benchmarks/scale.py table 20_000_000

The input is written to a temporary directory, or to `--directory`, where a later run reuses it.
Other arguments are passed to `vedette train`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

from vedette.traffic.logs.zeek import CONN_FIELD_TYPES

START_TIME = 1767571200.0
FLOWS_PER_DAY, HOST_COUNT, SERVER_COUNT = 20_000_000, 20_000, 50_000
CHUNK_ROW_COUNT = 500_000
CLASS_FRACTIONS = {"normal": 0.9, "flood": 0.09, "scan": 0.00995, "implant": 0.00005}
ZEEK_FIELDS = [
    *("ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto", "duration"),
    *("orig_bytes", "resp_bytes", "conn_state"),
    *("orig_pkts", "orig_ip_bytes", "resp_pkts", "resp_ip_bytes"),
]


def iter_chunks(row_count):
    """Yield each chunk's generator and row indices."""
    for start in range(0, row_count, CHUNK_ROW_COUNT):
        end = min(start + CHUNK_ROW_COUNT, row_count)
        yield np.random.default_rng(start), np.arange(start, end)


def write_flows(path, row_count):
    """Write a conn log of at least a day, in which popularity has a heavy tail."""
    hosts = pl.Series([f"10.{i >> 14}.{i >> 7 & 127}.{i % 128 + 1}" for i in range(HOST_COUNT)])
    servers = pl.Series([f"198.18.{i // 250}.{i % 250 + 1}" for i in range(SERVER_COUNT)])
    interval = 86400 / min(row_count, FLOWS_PER_DAY)
    with path.open("w") as file:
        file.write("#separator \\x09\n#path\tconn\n")
        for name, values in (
            ("fields", ZEEK_FIELDS),
            ("types", map(CONN_FIELD_TYPES.get, ZEEK_FIELDS)),
        ):
            file.write("\t".join([f"#{name}", *values]) + "\n")
        file.flush()
        for rng, indices in iter_chunks(row_count):
            count = len(indices)
            durations = rng.exponential(2, count)
            is_answered = rng.random(count) < 0.97
            sent, received = rng.lognormal([[6], [8]], 1.5, (2, count)).astype(int) * is_answered
            sent_packets, received_packets = sent // 1400 + 3, (received // 1400 + 3) * is_answered
            columns = [
                START_TIME + indices * interval - durations,
                "C" + pl.Series(indices).cast(pl.String),
                hosts.gather((HOST_COUNT * rng.random(count) ** 3).astype(int)),
                rng.integers(32768, 61000, count),
                servers.gather((SERVER_COUNT * rng.random(count) ** 5).astype(int)),
                rng.choice([443, 80, 22, 8443], count, p=[0.8, 0.15, 0.01, 0.04]),
                pl.repeat("tcp", count, eager=True),
                durations,
                sent,
                received,
                pl.Series(["S0", "SF"]).gather(is_answered.astype(int)),
                sent_packets,
                sent + 52 * sent_packets,
                received_packets,
                received + 52 * received_packets,
            ]
            frame = pl.DataFrame(dict(zip(ZEEK_FIELDS, columns, strict=True)))
            frame.write_csv(file, include_header=False, separator="\t", float_precision=6)


def write_table(path, row_count):
    """Write a directory of Parquet files with 40 columns and four overlapping classes."""
    path.mkdir()
    centers = np.random.default_rng(1).normal(0, 0.6, (37, len(CLASS_FRACTIONS))).astype("f4")
    for rng, indices in iter_chunks(row_count):
        count = len(indices)
        classes = rng.choice(len(CLASS_FRACTIONS), count, p=list(CLASS_FRACTIONS.values()))
        columns = {
            f"feature_{index}": center[classes] + rng.standard_normal(count, np.float32)
            for index, center in enumerate(centers)
        }
        columns |= {
            "protocol": pl.Series(["tcp", "udp", "icmp"]).gather(rng.integers(3, size=count)),
            "zone": pl.Series(["east", "west"]).gather(rng.integers(2, size=count)),
            "label": pl.Series(list(CLASS_FRACTIONS)).gather(classes),
        }
        pl.DataFrame(columns).write_parquet(path / f"{indices[0]:012}.parquet", compression="lz4")


def measure_command(*arguments):
    """Run `vedette` in a child process, and print its wall time, CPU time and peak memory."""
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "vedette", *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed with wait status {status}")
    print(
        f"{arguments[0]}: {time.perf_counter() - start_time:.1f} s, "
        f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss / 1e6:.2f} GB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=("flows", "table"), nargs="?", default="flows")
    parser.add_argument("rows", type=int, nargs="?", default=5_000_000)
    parser.add_argument("--directory", type=Path)
    parser.add_argument("--no-calibrate", action="store_true")
    options, train_options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        run = Path(temporary_directory, "run")
        path = Path(options.directory or temporary_directory, f"{options.data}-{options.rows}")
        if not path.exists():
            # A child's peak memory starts at its parent's, so this process stays small.
            with ProcessPoolExecutor(1) as executor:
                write_input = write_flows if options.data == "flows" else write_table
                executor.submit(write_input, path, options.rows).result()
        if options.data == "table":
            train_options += ["--label", "label"]
        measure_command("train", path, "-o", run, *train_options)
        if not options.no_calibrate:
            measure_command("calibrate", run / "model.vedette", path, "-o", run / "local.vedette")


if __name__ == "__main__":
    main()
