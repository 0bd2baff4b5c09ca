"""`inception` and `attention-cnn` on one core, against standard PyTorch layers."""

from dataclasses import replace
from functools import partial

import polars as pl
import torch
from torch import nn

import vedette
from benchmarks.peers.plain_networks import PlainAttention, PlainInception
from benchmarks.support.measurements import (
    Measurement,
    create_speedup_measurement,
    format_duration,
    print_measurements,
)
from benchmarks.support.timing import measure_median_seconds
from vedette.experiments import datasets
from vedette.features.schema import Records
from vedette.models.convolutional.train import AttentionCnn, InceptionTime
from vedette.models.onnx.runtime import OnnxEngine
from vedette.section import Section

CLASS_COUNT, BATCH_SIZE, SCORED_ROW_COUNT, WIDE_ROW_COUNT = 10, 64, 256, 16
COLUMN_COUNTS = 38, 61
"""Of TON_IoT and of Edge-IIoTset."""

NETWORKS = {
    "inception": (partial(InceptionTime, CLASS_COUNT, 4, 1, 3), PlainInception),
    "attention-cnn": (partial(AttentionCnn, CLASS_COUNT), PlainAttention),
}


def create_network_pair(name, column_count, is_training):
    """Return Vedette's network and the baseline, which share random weights."""
    torch.manual_seed(0)
    create_network, baseline_type = NETWORKS[name]
    network = create_network(column_count).train(is_training)
    for values in network.parameters():
        values.data += torch.randn_like(values) / 100
    return network, baseline_type(network)


def compute_gradients(network, features, parameters):
    logits, _ = network(features, None)
    loss = nn.functional.cross_entropy(logits, torch.arange(len(features)) % CLASS_COUNT)
    return logits, *torch.autograd.grad(loss, parameters)


def measure_training(name, column_count, uses_batch_statistics=True):
    network, plain = create_network_pair(name, column_count, uses_batch_statistics)
    arguments = torch.randn(BATCH_SIZE, column_count), list(plain.parameters())
    calls = {
        "optimized": partial(compute_gradients, network, *arguments),
        "plain": partial(compute_gradients, plain, *arguments),
    }
    torch.testing.assert_close(calls["optimized"](), calls["plain"](), rtol=0, atol=1e-4)
    suffix = "" if uses_batch_statistics else ", fixed statistics"
    title = f"{name} training, {column_count} columns{suffix}"
    return create_speedup_measurement(
        title,
        *measure_median_seconds(calls, 7).values(),
        "step",
        3 if name == "inception" else 2,
    )


@torch.no_grad()
def predict_in_batches(network, features, batch_size):
    return [network(batch, None) for batch in features.split(batch_size)]


def measure_scoring(name, column_count):
    """Compare the engine with PyTorch at the faster of two batch sizes."""
    network, plain = create_network_pair(name, column_count, is_training=False)
    features, networks = (
        torch.randn(SCORED_ROW_COUNT, column_count),
        {"plain": plain, "optimized": network},
    )
    calls = {
        (kind, batch_size): partial(predict_in_batches, network, features, batch_size)
        for kind, network in networks.items()
        for batch_size in (BATCH_SIZE, SCORED_ROW_COUNT)
    }
    seconds = measure_median_seconds(calls | {"engine": create_engine_call(network, features)}, 5)
    for kind, target in (("plain", 2), ("optimized", None)):
        baseline_seconds = min(seconds[kind, BATCH_SIZE], seconds[kind, SCORED_ROW_COUNT])
        title = f"{name} scoring, {column_count} columns, {kind} PyTorch"
        yield create_speedup_measurement(
            title,
            seconds["engine"] / SCORED_ROW_COUNT,
            baseline_seconds / SCORED_ROW_COUNT,
            "row",
            target,
        )


def create_engine_call(network, features):
    records = Records(features.numpy(), features[:, :0].int().numpy())
    return partial(OnnxEngine(network.export_parameters()).run_inference, records)


def measure_width_scaling(name):
    """Compare 200 with 2,000 columns."""
    calls = {}
    for column_count in (200, 2000):
        network, plain = create_network_pair(name, column_count, is_training=True)
        features = torch.randn(WIDE_ROW_COUNT, column_count)
        calls["training", column_count] = partial(
            compute_gradients, network, features, list(plain.parameters())
        )
        calls["scoring", column_count] = create_engine_call(network, features)
    seconds = measure_median_seconds(calls, 1)
    for phase in ("training", "scoring"):
        narrow, wide = seconds[phase, 200], seconds[phase, 2000]
        detail = f"{format_duration(wide / WIDE_ROW_COUNT)} per row"
        yield Measurement(
            f"{name} {phase} time, 2,000 columns / 200", wide / narrow, "x", detail, max_value=15
        )


def measure_file_size(name):
    """Compare model files for a TON_IoT sample, with random weights: zeros would compress."""
    rows = pl.read_parquet(datasets.find_dataset_files("ton-iot")["data"]).sample(3000, seed=0)
    model_file = vedette.train(rows, model=name, rounds=1, adapt=False).model.model_file
    network, _ = create_network_pair(name, len(model_file.schema.columns), is_training=False)
    stored = network.export_parameters(), Section({}, network.to_arrays())
    int8, fp32 = (len(replace(model_file, parameters=section).to_bytes()) for section in stored)
    return Measurement(
        f"{name} file, FP32 / INT8", fp32 / int8, "x", f"{int8:,} bytes", min_value=3
    )


def measure_networks():
    for name in NETWORKS:
        yield measure_file_size(name)
        for column_count in COLUMN_COUNTS:
            yield measure_training(name, column_count)
            if name == "inception":
                yield measure_training(name, column_count, uses_batch_statistics=False)
            yield from measure_scoring(name, column_count)
        yield from measure_width_scaling(name)


if __name__ == "__main__":
    print_measurements(measure_networks())
