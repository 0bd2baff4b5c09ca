"""`model.predict` on one core, against ONNX Runtime INT8 and LightGBM.

Vedette is timed from a frame to its decisions. The baselines receive encoded arrays, with
the windows already built, and stop at the network's outputs.
"""

import os
from functools import partial

import numpy as np
import polars as pl
import torch

from benchmarks.support import nsl_kdd
from benchmarks.support.measurements import (
    Measurement,
    create_speedup_measurement,
    print_measurements,
)
from benchmarks.support.timing import measure_median_seconds, repeat_call
from vedette.features.schema import Records, get_window_indices
from vedette.kernels.jit import get_instruction_path
from vedette.kernels.quantization import dequantize_weights
from vedette.models.recurrent.train import WINDOW_SIZE, RecurrentDualEngineNetwork
from vedette.models.trees.train import LightGbmModel
from vedette.scoring.architecture import create_engine

BATCH_SIZES = (16, 32, 64, 128, 256, 512, 1024, 4096)
TUNING_ROW_COUNT = 4096
SINGLE_ROW_CALL_COUNT = 200
LSTM_TARGET_SPEEDUPS = {"vnni": 4, "avx2": 3}


def convert_to_records(frame, schema):
    return schema.convert_frame(frame.select(schema.columns).cast({pl.Float64: pl.Float32}))


def create_onnx_baseline(model_file):
    """Return a function that takes encoded windows and a batch size, and returns a call."""
    from benchmarks.peers.onnx_runtime import create_int8_session

    schema, class_count = model_file.schema, len(model_file.labels.classes)
    network = RecurrentDualEngineNetwork(
        "lstm", len(schema.numeric_columns), schema.vocabulary_sizes, class_count
    )
    weights = dequantize_weights(model_file.parameters.arrays)
    network.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    session = create_int8_session(network)

    def create_scoring_call(inputs, size):
        feeds = [
            {"numbers": numbers, "codes": codes.astype(np.int64)}
            for numbers, codes in (
                map(np.ascontiguousarray, inputs.take_rows(slice(start, start + size)))
                for start in range(0, inputs.row_count, size)
            )
        ]
        return lambda: [session.run(None, feed) for feed in feeds]

    return create_scoring_call


def create_lightgbm_call(model_file, frame):
    """Return a call that scores `frame` with a LightGBM booster of the same classes."""
    training = nsl_kdd.read_nsl_kdd("train")
    labels, classes = model_file.labels.encode(training[model_file.labels.label_column])
    booster = LightGbmModel().train_booster(
        convert_to_records(training, model_file.schema), labels, len(classes), seed=0
    )
    matrix = np.ascontiguousarray(
        np.hstack(convert_to_records(frame, model_file.schema), dtype=np.float32)
    )
    return partial(booster.predict, matrix, num_threads=1)


def measure_scoring():
    path, frame = get_instruction_path(), nsl_kdd.read_nsl_kdd("test")
    lstm, default = (
        nsl_kdd.train_nsl_kdd_model("dual-engine-lstm"),
        nsl_kdd.train_nsl_kdd_model("auto", rounds=None),
    )
    encoded = lstm.model_file.encoder.encode(convert_to_records(frame, lstm.model_file.schema))
    windows = encoded.take_rows(get_window_indices(np.arange(frame.height), WINDOW_SIZE))
    create_onnx_call = create_onnx_baseline(lstm.model_file)
    sample = windows.take_rows(slice(TUNING_ROW_COUNT))
    seconds_by_batch_size = measure_median_seconds(
        {size: create_onnx_call(sample, size) for size in BATCH_SIZES}, repeat_count=3
    )
    best_batch_size = min(seconds_by_batch_size, key=seconds_by_batch_size.get)
    yield f"KDDTest+ on the {path} path. ONNX Runtime is fastest in batches of {best_batch_size}."
    if os.environ.get("VEDETTE_ISA"):
        yield "Not comparable: VEDETTE_ISA restricts Vedette's instructions, and not the peers'."

    calls = {
        "lstm": partial(lstm.predict, frame),
        "default": partial(default.predict, frame),
        "pandas": partial(default.predict, frame.to_pandas()),
        "onnx": create_onnx_call(windows, best_batch_size),
        "lightgbm": create_lightgbm_call(default.model_file, frame),
    }
    row_seconds = {
        name: seconds / frame.height
        for name, seconds in measure_median_seconds(calls, repeat_count=7).items()
    }
    for name, candidate, baseline, target in (
        ("dual-engine-lstm / ONNX Runtime INT8", "lstm", "onnx", LSTM_TARGET_SPEEDUPS.get(path)),
        ("default / ONNX Runtime INT8's LSTM", "default", "onnx", 10),
        ("default from pandas / ONNX Runtime INT8's LSTM", "pandas", "onnx", 10),
        ("default / LightGBM, 100 rounds", "default", "lightgbm", 2),
    ):
        yield create_speedup_measurement(
            name, row_seconds[candidate], row_seconds[baseline], "row", target
        )

    window = Records(*map(np.ascontiguousarray, encoded.take_rows(slice(WINDOW_SIZE))))
    calls = {
        "engine": partial(
            create_engine(lstm.model_file.parameters).run_inference, window, WINDOW_SIZE - 1
        ),
        "onnx": create_onnx_call(windows.take_rows([WINDOW_SIZE - 1]), 1),
        "predict": partial(default.predict, frame[:1]),
    }
    totals = measure_median_seconds(
        {name: repeat_call(call, SINGLE_ROW_CALL_COUNT) for name, call in calls.items()}
    )
    call_seconds = {name: seconds / SINGLE_ROW_CALL_COUNT for name, seconds in totals.items()}
    name = "one record, LSTM engine / ONNX Runtime INT8"
    yield create_speedup_measurement(
        name, call_seconds["engine"], call_seconds["onnx"], "call", min_value=2
    )
    yield Measurement(
        "dual-engine, predict on a frame of one row", call_seconds["predict"] * 1e3, "ms"
    )


if __name__ == "__main__":
    print_measurements(measure_scoring())
