"""Starts a peer in its own environment, to run one round at a time or a whole task."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".venv-bench" / "bin" / "python"

NO_FLOWER_TELEMETRY = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
LOOPBACK_ONLY = [
    *("unshare", "--map-root-user", "--net"),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"', "sh"),
]


class UnavailableError(Exception):
    pass


def start_pfl_research(task):
    return _start_peer("pfl_research", task)


def start_flower(task):
    """Use a loopback-only namespace, because Ray always queries cloud metadata addresses."""
    probe = [*LOOPBACK_ONLY, "true"]
    if not shutil.which(probe[0]) or subprocess.run(probe, capture_output=True).returncode:
        raise UnavailableError("a loopback-only network namespace cannot be created here.")
    return _start_peer(
        "flower",
        task,
        LOOPBACK_ONLY,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Makes Ray use the loopback address.
        RAY_TMPDIR=str(task.parent),
    )


def run_peer(module, arrays):
    """Run a peer on a task of named `arrays`, and return the JSON that it prints."""
    with TemporaryDirectory() as directory:
        np.savez(task := Path(directory, "task.npz"), **arrays)
        command, environment = _build_command(module, task), _build_environment(task)
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise UnavailableError(f"it exited with this log:\n{process.stderr[-1500:]}")
    return json.loads(process.stdout)


def _build_command(module, task):
    if not PYTHON.exists():
        raise UnavailableError("there is no .venv-bench. `make bench` sets it up.")
    return [PYTHON, "-m", f"{__package__}.{module}", task]


def _build_environment(task):
    paths = {"PYTHONPATH": str(ROOT), "FLWR_HOME": str(task.parent)}
    return os.environ | NO_FLOWER_TELEMETRY | paths


@contextmanager
def _start_peer(module, task, wrapper=(), **environment):
    log = task.with_name(f"{module}.log")
    with (
        log.open("w") as log_stream,
        subprocess.Popen(
            [*wrapper, *_build_command(module, task)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_stream,
            env=_build_environment(task) | environment,
        ) as process,
    ):

        def wait_for_round():
            if not process.stdout.readline():
                raise UnavailableError(f"it exited with this log:\n{log.read_text()[-1500:]}")

        def run_round():
            process.stdin.write(b"\n")
            wait_for_round()

        wait_for_round()  # The first round includes start-up, so it is not timed.
        yield run_round
