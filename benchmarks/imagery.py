"""Tiles and scenes: accuracy, novelty, speed against the paper's backbones, and a map's memory.

`python -m benchmarks.imagery [quality|speed|scene]` runs one part.
"""

import sys
import time
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import rasterio
from rasterio.windows import Window

from benchmarks.support.measurements import (
    Measurement,
    create_speedup_measurement,
    print_measurements,
)
from benchmarks.support.resource_usage import measure_cli_command
from vedette.api.simulation import run_simulation
from vedette.config.settings import load_settings
from vedette.experiments import datasets
from vedette.imagery.image_sets import ImageSet
from vedette.imagery.raster_io import decode_image, infer_band_order
from vedette.imagery.tiles import create_tile
from vedette.io.tables.table import derive_site_names
from vedette.training.inputs import read_dataset
from vedette.training.partition import repartition_datasets, split_off_test_rows

SEEDS = range(3)
SCENE_SIZE = 10_980
TIMED_TILE_COUNT, BASELINE_TILE_COUNT, BASELINE_BATCH_SIZE = 768, 48, 16


def get_image_set_path(name):
    return datasets.find_dataset_files("satellite")["data"].with_name(f"{name}.zip")


@cache
def read_image_dataset(name):
    path = get_image_set_path(name)
    return read_dataset(*derive_site_names([path]), path, load_settings(pixel_size=10))


@cache
def train_model(name, seed, **options):
    """Return a model and its held-out fifth of the tiles, which `options` do not affect."""
    training_datasets, tests = split_off_test_rows(
        [read_image_dataset(name)], load_settings(seed=seed, test_share=0.2)
    )
    settings = load_settings(seed=seed, test_share=0, adapt=False, **options)
    return run_simulation(repartition_datasets(training_datasets, settings), settings).model, tests[
        name
    ].frame


def create_mean_measurement(name, values, **targets):
    return Measurement(
        name, np.mean(values), "%", " ".join(f"{value:.1f}" for value in values), **targets
    )


def compute_accuracies(name, **options):
    runs = (train_model(name, seed, **options) for seed in SEEDS)
    return np.array([model.evaluate(test)["accuracy"] for model, test in runs])


def measure_quality():
    yield create_mean_measurement(
        "three classes, accuracy", compute_accuracies("satellite_3class"), min_value=99.5
    )
    runs = [train_model("satellite_3class", seed) for seed in SEEDS]
    cloudy = [
        100 * model.predict(get_image_set_path("cloudy_sample"))["novel"].mean()
        for model, _ in runs
    ]
    yield create_mean_measurement("cloudy tiles flagged as novel", cloudy, min_value=80)
    held_out = [100 * model.predict(test)["novel"].mean() for model, test in runs]
    yield create_mean_measurement("held-out tiles flagged as novel", held_out, max_value=2)
    pooled = compute_accuracies("eurosat_rgb_500")
    yield create_mean_measurement("EuroSAT subset, accuracy", pooled, min_value=95.5)
    federated = compute_accuracies("eurosat_rgb_500", sites=10, split="dirichlet:0.5")
    yield create_mean_measurement("EuroSAT subset, 10 dirichlet:0.5 sites", federated)
    yield create_mean_measurement("points lost to federation", pooled - federated, max_value=1)


def write_sample_images(directory, image_count):
    """Write evenly spaced images of the three-class set, so that both its sizes occur."""
    images = ImageSet(get_image_set_path("satellite_3class"))
    with images.open_reader() as read:
        for index in np.linspace(0, len(images.files) - 1, image_count, dtype=int):
            Path(directory, f"{index}.jpg").write_bytes(read(images.files[index]))
    return sorted(Path(directory).iterdir())


def measure_baseline_seconds(files):
    """Return the paper's backbones' seconds per file. Random weights take the same time."""
    import timm
    import torch

    torch.set_num_threads(1)
    networks = [
        timm.create_model(name, num_classes=0).eval().to(memory_format=torch.channels_last)
        for name in ("legacy_xception", "densenet201")
    ]
    times = []
    for offset in [0, *range(0, len(files), BASELINE_BATCH_SIZE)]:
        start = time.perf_counter()
        rasters = [
            decode_image(path.read_bytes(), infer_band_order)
            for path in files[offset:][:BASELINE_BATCH_SIZE]
        ]
        tiles = np.stack([create_tile(raster, 150, None, edge_crop=True) for raster in rasters])
        with torch.inference_mode():
            batch = torch.from_numpy(tiles).permute(0, 3, 1, 2) / 255
            torch.cat([network(batch) for network in networks], dim=1)
        times.append((time.perf_counter() - start) / len(tiles))
    return np.mean(times[1:])


def measure_speed(model=None):
    model = model or train_model("satellite_3class", SEEDS[0])[0]
    with TemporaryDirectory() as directory, TemporaryDirectory() as cache_directory:
        files = write_sample_images(directory, TIMED_TILE_COUNT)
        with patch("vedette.imagery.embeddings.user_cache_path", lambda _: Path(cache_directory)):
            model.predict(files[0])
            start = time.perf_counter()
            model.predict(directory)
            seconds = (time.perf_counter() - start) / len(files)
        baseline_seconds = measure_baseline_seconds(
            files[:: TIMED_TILE_COUNT // BASELINE_TILE_COUNT]
        )
    yield create_speedup_measurement(
        "files to predictions, against the paper's backbones", seconds, baseline_seconds, "tile", 15
    )


def write_scene(path, side=SCENE_SIZE):
    """Write a 16-bit mosaic of real tiles, by default with the size of a Sentinel-2 granule."""
    images, rng = ImageSet(get_image_set_path("satellite_3class")), np.random.default_rng(0)
    with images.open_reader() as read:
        rasters = (decode_image(read(file), infer_band_order) for file in images.files[::8])
        tiles = np.stack([create_tile(raster, 64, None) for raster in rasters])
    size = {"width": side, "height": side, "count": 3, "dtype": "uint16"}
    georeference = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 4e5, 0, -10, 4e6)}
    with rasterio.open(path, "w", **size, **georeference) as scene:
        for top in range(0, side, 64):
            row = np.hstack(rng.choice(tiles, side // 64 + 1)) * np.uint16(16)
            row = np.moveaxis(row[: side - top, :side], -1, 0)
            scene.write(row, window=Window(0, top, side, row.shape[1]))


def measure_scene(model=None):
    with TemporaryDirectory() as directory:
        paths = [Path(directory, name) for name in ("model.vedette", "scene.tif", "map.tif")]
        (model or train_model("satellite_3class", SEEDS[0])[0]).save(paths[0])
        write_scene(paths[1])
        seconds, peak = measure_cli_command("map", *paths[:2], "-o", paths[2])
    name = f"map of {SCENE_SIZE:,} x {SCENE_SIZE:,} pixels, peak"
    yield Measurement(name, peak, "MB", f"{seconds:.0f} s", max_value=1500)


PARTS = {"quality": measure_quality, "speed": measure_speed, "scene": measure_scene}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        print_measurements(PARTS[part]())
