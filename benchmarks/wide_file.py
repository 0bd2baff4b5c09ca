"""Reading and encoding a synthetic file of Edge-IIoTset's shape, against pandas and scikit-learn.

Both convert the CSV file to model inputs: they exclude the authors' 15 columns, one-hot encode 7,
scale the rest, and split the rows. Vedette also audits for duplicates and label leakage.
Each runs in a separate process, after a warm-up on a small file.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import polars as pl

from benchmarks.support.measurements import (
    Measurement,
    create_speedup_measurement,
    print_measurements,
)
from benchmarks.support.resource_usage import MAXRSS_UNIT_BYTES
from vedette.io.tables.layouts import LAYOUTS

ROW_COUNT, COLUMN_COUNT = 2_000_000, 63
LAYOUT = LAYOUTS["edge-iiotset"]
_CHUNK_ROW_COUNT = 250_000


def generate_rows(first_row, row_count, rng):
    """Return sparse packet fields, with a timestamp, a payload and a few 32-bit counters."""
    labels = rng.choice(list(LAYOUT.families), row_count, p=[0.72] + [0.02] * 14)
    names = [
        *LAYOUT.signature_columns,
        *LAYOUT.retained_columns,
        *LAYOUT.excluded_columns,
        *LAYOUT.categorical_columns,
    ]
    names += [f"field.{index}" for index in range(COLUMN_COUNT - 1 - len(names))]
    columns = {}
    for index, name in enumerate(names):
        max_value, nonzero_fraction = (
            (2**32, 0.7),
            (2**16, 0.3),
            (1500, 0.1),
            (2, 0.1),
            (8, 0.02),
        )[index % 5]
        values = rng.integers(max_value, size=row_count) * (
            rng.random(row_count) < nonzero_fraction
        )
        columns[name] = values.astype(float)
    for name in LAYOUT.categorical_columns:
        columns[name] = rng.choice(["0", "0.0", "GET", "POST"], row_count, p=[0.6, 0.3, 0.07, 0.03])
    row = pl.int_range(first_row, first_row + row_count)
    return pl.DataFrame(columns).with_columns(
        pl.format(" 2021 22:14:30.{} ", row).alias("frame.time"),
        pl.format("192.168.0.{}", row % 200).alias("ip.src_host"),
        pl.format("192.168.0.{}", row % 7).alias("ip.dst_host"),
        pl.format("a{}f{}", row.hash(1), row.hash(2)).alias("tcp.payload"),
        Attack_label=pl.Series(labels != "normal").cast(pl.Int8),
        Attack_type=pl.Series(labels),
    )


def write_table(path, row_count=ROW_COUNT):
    rng = np.random.default_rng(0)
    with Path(path).open("wb") as stream:
        for first_row in range(0, row_count, _CHUNK_ROW_COUNT):
            batch = generate_rows(first_row, min(row_count - first_row, _CHUNK_ROW_COUNT), rng)
            batch.write_csv(stream, include_header=not first_row)


def prepare_with_vedette(path):
    from vedette.config.settings import load_settings
    from vedette.training.inputs import read_dataset
    from vedette.training.simulation import Simulation

    start, settings = time.perf_counter(), load_settings(max_rows=0)
    prepared = Simulation([read_dataset("all", path, settings)], settings).preparation
    return prepared.audit["rows"], time.perf_counter() - start


def prepare_with_pandas(path):
    import pandas as pd
    from sklearn.compose import make_column_transformer
    from sklearn.model_selection import train_test_split
    from sklearn.preprocessing import MinMaxScaler, OneHotEncoder

    start, categories = time.perf_counter(), list(LAYOUT.categorical_columns)
    frame = pd.read_csv(
        path,
        usecols=lambda name: name not in LAYOUT.excluded_columns,
        dtype=dict.fromkeys([*categories, LAYOUT.label_column], "category"),
    )
    labels = frame.pop(LAYOUT.label_column)
    training_rows, test_rows = train_test_split(frame, test_size=0.2, stratify=labels.cat.codes)
    one_hot = OneHotEncoder(sparse_output=False, handle_unknown="ignore"), categories
    encoder = make_column_transformer(one_hot, remainder=MinMaxScaler())
    row_count = len(encoder.fit_transform(training_rows)) + len(encoder.transform(test_rows))
    return row_count, time.perf_counter() - start


class Cost(NamedTuple):
    total_seconds: float
    row_count: float
    seconds_after_imports: float
    peak_gb: float


def run_step(step, path):
    """Run `step` in a subprocess, and return the fields of its `Cost`."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "benchmarks.wide_file", step.__name__, path]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return time.perf_counter() - start, *map(float, output.split())


def measure_preparation():
    with TemporaryDirectory() as directory:
        write_table(path := Path(directory, "packets.csv"), row_count=3000)
        for step in (prepare_with_vedette, prepare_with_pandas):
            run_step(step, path)
        run_step(write_table, path)  # A subprocess, because children inherit this one's peak RSS.
        vedette_cost, baseline_cost = (
            Cost(*run_step(step, path)) for step in (prepare_with_vedette, prepare_with_pandas)
        )
        size = f"{path.stat().st_size / 1e6:,.0f} MB of CSV"
    assert vedette_cost.row_count == baseline_cost.row_count == ROW_COUNT
    yield Measurement(
        "2M x 63 read, audited and encoded", vedette_cost.total_seconds, "s", size, max_value=60
    )
    yield Measurement(
        "peak memory",
        vedette_cost.peak_gb,
        "GB",
        f"against {baseline_cost.peak_gb:.2f} GB",
        max_value=4,
    )
    name = "against pandas and scikit-learn"
    yield create_speedup_measurement(
        name, vedette_cost.total_seconds, baseline_cost.total_seconds, "file", min_value=2
    )
    yield create_speedup_measurement(
        "against pandas and scikit-learn, without imports",
        vedette_cost.seconds_after_imports,
        baseline_cost.seconds_after_imports,
        "file",
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        result = {
            step.__name__: step for step in (write_table, prepare_with_vedette, prepare_with_pandas)
        }[sys.argv[1]](sys.argv[2])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MAXRSS_UNIT_BYTES / 1e9
        print(*result or (), peak)
    else:
        print_measurements(measure_preparation())
