"""Each feature from Python and from the shell, on synthetic input and on ten times as much.

There is no baseline: the table shows which feature, interface or size is disproportionately slow.
Python timings exclude imports. Shell timings run from process start to exit.

`python -m benchmarks.features [GROUP...]` prints the table as Markdown.
"""

import shutil
import sys
from collections.abc import Callable
from compression import gzip, zstd
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import polars as pl

import vedette
from benchmarks import capture, commands, imagery, readers
from benchmarks.support import flow_logs
from benchmarks.support.measurements import print_measurements
from benchmarks.support.resource_usage import measure_cli_command
from benchmarks.support.timing import measure_seconds

SCALES = 1, 10
FLOW_COUNT, PACKET_COUNT, ROW_COUNT, TILE_COUNT = 30_000, 100_000, 30_000, 200
SEED = 7
"""No other benchmark uses it."""


class Feature(NamedTuple):
    name: str
    call: Callable[[], object]
    arguments: list[object]
    """The equivalent command line."""

    state_path: Path | None = None
    """Removed before each measurement, so that none continues from the previous one."""


def create_hunt_feature(name, path):
    return Feature(f"`hunt`, {name}", partial(vedette.hunt, path), ["hunt", path])


def write_flow_logs(directory, scale):
    day, flow_count = flow_logs.generate_busy_day(SEED, with_attacks=True), scale * FLOW_COUNT
    flows = pl.concat(flow_logs.repeat_day(day, flow_count // len(day) + 1)).head(flow_count)
    return readers.write_logs(flows, directory)


def iter_format_features(directory, scale):
    for name, path in write_flow_logs(directory, scale).items():
        yield create_hunt_feature(name, path)
        compressors = {"gz": partial(gzip.compress, compresslevel=6), "zst": zstd.compress}
        for suffix in compressors if name in ("Zeek TSV", "EVE") else ["gz"]:
            compressed_path = path.with_suffix(f".{suffix}")
            compressed_path.write_bytes(compressors[suffix](path.read_bytes()))
            yield create_hunt_feature(f"{name}, .{suffix}", compressed_path)
    (path := directory / "packets.pcap").write_bytes(
        capture.generate_long_flows(scale * PACKET_COUNT)
    )
    yield create_hunt_feature("pcap", path)


def iter_traffic_features(directory, scale):
    log = write_flow_logs(directory, scale)["Zeek TSV"]
    output = directory / "output"
    store, alerts, model = output / "store.db", output / "alerts.json", directory / "model.vedette"
    yield Feature(
        "`hunt --store`",
        partial(vedette.hunt, log, store=store),
        ["hunt", log, "--store", store],
        output,
    )
    yield Feature(
        "`train`, flows", partial(vedette.train, log, output), ["train", log, "-o", output], output
    )
    shutil.copy(output / model.name, model)
    yield Feature(
        "`watch --once`",
        lambda: list(vedette.watch(model, log, alerts, once=True)),
        ["watch", model, log, "--once", "-o", alerts],
        output,
    )


def iter_table_features(directory, scale):
    table = commands.generate_table(commands.TableShape(scale * ROW_COUNT))
    table.write_csv(csv := directory / "table.csv")
    table.write_parquet(parquet := directory / "table.parquet", row_group_size=len(table))
    output = directory / "output"
    model, scores = output / "model.vedette", directory / "scores.parquet"
    yield Feature(
        "`train --model boosted-trees`",
        partial(vedette.train, csv, output, label="kind", model="boosted-trees"),
        ["train", csv, "--label", "kind", "--model", "boosted-trees", "-o", output],
        output,
    )
    for name, data, flags in (
        ("`predict`, trees, CSV", csv, []),
        ("`predict`, Parquet of one row group", parquet, []),
        ("`predict --probabilities`", parquet, ["probabilities"]),
        ("`predict --explain`", parquet, ["explain"]),
    ):
        options = dict.fromkeys(flags, True)
        call = partial(vedette.load(model).predict, data, **options)
        arguments = ["predict", model, data, "-o", scores, *(f"--{flag}" for flag in flags)]
        yield Feature(name, call, arguments)


def iter_map_features(directory, scale):
    model = imagery.train_model("satellite_3class", SEED)[0]
    model.save(model_path := directory / "model.vedette")
    imagery.write_scene(scene := directory / "scene.tif", 64 * round((scale * TILE_COUNT) ** 0.5))
    output = directory / "map.tif"
    yield Feature(
        "`map`", partial(model.map, scene, output), ["map", model_path, scene, "-o", output]
    )


GROUPS = {
    "formats": iter_format_features,
    "traffic": iter_traffic_features,
    "tables": iter_table_features,
    "map": iter_map_features,
}


def reset_state(feature):
    if feature.state_path and feature.state_path.exists():
        shutil.rmtree(feature.state_path)


def measure_feature(feature, should_warm_up):
    """Return the cells for the Python time, the shell time and the shell's peak memory."""
    for _ in range(1 + should_warm_up):
        reset_state(feature)
        seconds = measure_seconds(feature.call)
    reset_state(feature)
    shell = measure_cli_command(*feature.arguments)
    return f"{seconds:.2f}", f"{shell.seconds:.1f}", f"{shell.peak_mb:,.0f}"


def iter_table_lines(group_names):
    yield "| feature | Python, s | shell, s | peak, MB |"
    yield "|---|---|---|---|"
    for group_name in group_names:
        cells_by_feature = {}
        for scale in SCALES:
            with TemporaryDirectory() as directory:
                for feature in GROUPS[group_name](Path(directory), scale):
                    cells = measure_feature(feature, should_warm_up=scale == SCALES[0])
                    cells_by_feature.setdefault(feature.name, []).append(cells)
        for name, cells in cells_by_feature.items():
            yield f"| {name} | {' | '.join(map(' → '.join, zip(*cells, strict=True)))} |"


if __name__ == "__main__":
    print_measurements(iter_table_lines(sys.argv[1:] or GROUPS))
