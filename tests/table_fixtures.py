"""Synthetic tables, and helpers that train on them quickly."""

import subprocess
import sys
from functools import cache

import numpy as np
import polars as pl

import vedette
from vedette.config.settings import load_settings
from vedette.federation.algorithms.neural_model import NeuralModel
from vedette.registry import MODELS
from vedette.training.inputs import read_dataset
from vedette.training.partition import repartition_datasets
from vedette.training.simulation import Simulation

ADAM_OPTIONS = {"fedavg": {"optimizer": "adam", "learning_rate": 0.01}}
# By class: services, states, and the median duration, bytes out, bytes in and peer count.
_CLASS_PROFILES = {
    "normal": (["https", "dns", "ssh", "smtp"], ["SF", "SF", "SF", "RSTO"], (1, 700, 9000, 3)),
    "scan": (["other", "ssh", "https"], ["S0", "REJ"], (0.01, 40, 1, 150)),
    "flood": (["https", "dns"], ["S0", "SF"], (0.02, 6000, 10, 1)),
    "guessing": (["ssh"], ["SF", "RSTO"], (4, 1500, 300, 1)),
    "exfiltration": (["https", "dns"], ["SF"], (900, 4e7, 5000, 2)),
}


def generate_flow_table(class_row_counts, rng):
    frames = []
    for class_name, count in class_row_counts.items():
        services, states, medians = _CLASS_PROFILES[class_name]
        seconds, sent, received, peers = rng.lognormal(np.log(medians), 0.8, (count, 4)).T
        columns = {
            "src_ip": [f"192.0.2.{host}" for host in rng.integers(1, 255, count)],
            "service": rng.choice(services, count),
            "state": rng.choice(states, count),
            "duration": seconds.round(3),
            "bytes_out": sent.round(),
            "bytes_in": received.round(),
            "peers_per_minute": np.ceil(peers),
            "kind": [class_name] * count,
        }
        frames.append(pl.DataFrame(columns))
    return pl.concat(frames)[rng.permutation(sum(class_row_counts.values()))]


def create_flow_table(row_count=1200, seed=0):
    """Two thirds normal, with an identifier column `src_ip` and the label `kind`."""
    counts = {
        "normal": row_count - 2 * (row_count // 6),
        "scan": row_count // 6,
        "guessing": row_count // 6,
    }
    return generate_flow_table(counts, np.random.default_rng(seed))


def add_edge_case_values(frame):
    """Missing, infinite and huge numbers, and missing, unseen and uppercase categories."""
    row = pl.int_range(pl.len())

    def replace_every(step, value, column):
        return pl.when(row % step == 1).then(value).otherwise(column)

    duration = replace_every(
        7, None, replace_every(11, np.inf, replace_every(13, -np.inf, pl.col("duration")))
    )
    service = replace_every(
        5,
        None,
        replace_every(9, pl.lit("N/A"), replace_every(17, pl.lit("SSH"), pl.col("service"))),
    )
    return frame.with_columns(
        duration=duration,
        bytes_in=replace_every(19, 1e300, replace_every(23, np.nan, pl.col("bytes_in"))),
        service=service,
        state=pl.when(row == 3).then(pl.lit("unheard-of")).otherwise("state"),
    )


def train_table_run(data=None, output=None, **options):
    """Train for a few rounds, by default only the network, and without personalized models."""
    options = {"label": "kind", "model": "dual-engine", "rounds": 8, "adapt": False} | options
    return vedette.train(create_flow_table() if data is None else data, output, **options)


def create_quick_settings(model_name):
    settings = {"model": model_name, "false_alarm_rate": 0.03}
    if not issubclass(MODELS[model_name], NeuralModel):
        return settings | {"options": {"lightgbm": {"trees": 15}}}
    return settings | {"strategy": "fedavg", "rounds": 6, "sites": 2, "options": ADAM_OPTIONS}


@cache
def get_trained_model(model_name="dual-engine"):
    return train_table_run(**create_quick_settings(model_name)).model


def create_simulation(data=None, decorate=None, **options):
    """Return a federation just before round 1. `decorate` wraps its transport."""
    settings = load_settings(**{"label": "kind", "model": "dual-engine"} | options)
    dataset = read_dataset("all", create_flow_table() if data is None else data, settings)
    return Simulation(repartition_datasets([dataset], settings), settings, decorate=decorate)


def build_cli_command(*arguments, blocked_packages=()):
    """Return the command that runs the CLI with imports of `blocked_packages` failing."""
    block_imports = f"import sys; sys.modules.update(dict.fromkeys({blocked_packages!r}))"
    program = f"{block_imports}; from vedette.cli.main import main; main()"
    return [sys.executable, "-c", program, *map(str, arguments)]


def run_cli_process(*arguments, blocked_packages=()):
    command = build_cli_command(*arguments, blocked_packages=blocked_packages)
    return subprocess.run(command, capture_output=True, text=True, check=False)
