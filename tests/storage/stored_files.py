"""Reads stored files and controls runs without importing any of Vedette's internal modules."""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file

RELEASES_DIRECTORY = Path(__file__).parents[1] / "fixtures/releases"
INPUTS_DIRECTORY = RELEASES_DIRECTORY / "inputs"
CHECKPOINT_PATH = "checkpoint/latest.safetensors"
WEIGHT_TOLERANCE = 2e-3
"""The maximum L2 norm of the difference between two weight vectors, relative to the expected."""

SCORE_TOLERANCE = 1e-3
"""The maximum difference in one model's score, where a CPU rounds an activation the other way."""

SMALL_NETWORK = {"hidden": [8, 8], "ramps": 16}
DUAL_ENGINE = {"dual-engine": SMALL_NETWORK | {"rank": 4}}


def read_manifest(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["vedette"])


def read_last_round(checkpoint_path):
    return read_manifest(checkpoint_path)["sections"]["rounds"]["history"][-1]["round"]


def read_weights(run_directory):
    """Return the last round's FP32 weights or trees' scales, which are not rounded to INT8."""
    arrays = load_file(run_directory / CHECKPOINT_PATH)
    return arrays.get("strategy/weights", arrays.get("strategy/leaf_scales"))


def normalize_unit_order(weights, strategy):
    """Sort FedMA's weights, since the order of its matched units depends on the CPU's rounding."""
    return np.sort(weights) if strategy == "fedma" else weights


def assert_weights_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    relative_error = np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)
    assert relative_error < WEIGHT_TOLERANCE, f"relative L2 error {relative_error:.2g}"


def load_golden(name, actual):
    """Return tests/golden/NAME.json. With VEDETTE_UPDATE_GOLDEN=1, write `actual` to it first."""
    path = Path(__file__).parents[1] / "golden" / f"{name}.json"
    if os.environ.get("VEDETTE_UPDATE_GOLDEN") == "1":
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(actual, indent=1) + "\n")
    return json.loads(path.read_text())


@contextmanager
def observe_checkpoints(callback):
    """Call `callback(round_number)` after each atomic write of a checkpoint."""
    replace_file = os.replace

    def replace_and_notify(source, destination):
        replace_file(source, destination)
        if Path(destination).match(CHECKPOINT_PATH):
            callback(read_last_round(destination))

    with patch("os.replace", replace_and_notify):
        yield


@contextmanager
def make_noise_deterministic():
    """Replace os.urandom, the source of privacy noise, with a function of the byte count alone."""
    system_urandom = os.urandom

    def generate_bytes(byte_count):
        return np.random.default_rng(byte_count).bytes(byte_count)

    def rebind_urandom(current, replacement):
        for name, module in list(sys.modules.items()):
            is_patchable = name == "os" or name.startswith("vedette.")
            if is_patchable and vars(module).get("urandom") is current:
                module.urandom = replacement

    rebind_urandom(system_urandom, generate_bytes)
    try:
        yield
    finally:
        rebind_urandom(generate_bytes, system_urandom)
