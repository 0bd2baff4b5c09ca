"""Real `vedette serve` and `vedette join` processes on loopback, forked to share imports."""

import json
import multiprocessing
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from enum import StrEnum
from functools import partial
from itertools import count
from pathlib import Path

import psutil

import vedette

TIMEOUT_SECONDS = 150
PRELOADED_MODULES = [
    "conftest",  # First, so that its collection threshold applies to the other imports.
    "matplotlib.backends.backend_svg",
    "scipy.linalg",
    "vedette.api.network",
    "vedette.api.standing",
    "vedette.cli.main",
    "vedette.report.training",
    "vedette.tabular.training",
    "vedette.traffic.training",
    # FLARE imports each of its drivers when the first cell starts.
    "nvflare.fuel.f3.drivers.aio_http_driver",
    "nvflare.fuel.f3.drivers.grpc_driver",
    f"{__package__}.preload",
]

_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(PRELOADED_MODULES)


class LogFragment(StrEnum):
    """The fragments of log messages that tests synchronize on."""

    WAITING_FOR_COORDINATOR = "Waiting for the coordinator"
    RUN_FINISHED = "run has finished"
    MISSED_DEADLINE = "missed the deadline"
    DISCONNECTED = "disconnected"
    REMOVED = "removed"
    NOT_ENROLLED = "not enrolled"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, timeout_seconds=TIMEOUT_SECONDS):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.01)
    return result


def _run_cli(arguments, log_path, setup_hook, state_directory):
    import torch

    from vedette.cli.main import main

    for descriptor in (1, 2):
        os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ["XDG_STATE_HOME"] = state_directory  # The fork server has an earlier test's value.
    torch.set_num_threads(1)
    if setup_hook:
        setup_hook()
    sys.argv = ["vedette", *arguments]
    main()


class CliProcess:
    def __init__(self, log_path, arguments, setup_hook=None):
        """Run `vedette` with `arguments` in a new process, after calling `setup_hook` there."""
        self._log_path = log_path
        log_path.write_text("")
        parameters = (
            [*map(str, arguments)],
            log_path,
            setup_hook,
            str(log_path.parent / "user-state"),
        )
        self._process = _FORK_SERVER.Process(target=_run_cli, args=parameters)
        self._process.start()

    @property
    def output(self):
        return self._log_path.read_text()

    @property
    def is_running(self):
        return self._process.is_alive()

    @property
    def is_suspended(self):
        return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED

    def wait_for_output(self, text, occurrence_count=1):
        wait_until(lambda: self.output.count(text) >= occurrence_count or not self.is_running)
        assert self.output.count(text) >= occurrence_count, self.output

    def wait_for_exit(self, expected_status=0, timeout_seconds=TIMEOUT_SECONDS):
        self._process.join(timeout_seconds)
        assert self._process.exitcode == expected_status, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def send_signal(self, signal_number):
        if self.is_running:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal_number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
        self._process.join()


class LoopbackFederation:
    """Enrolled sites on loopback. As a context manager, it kills its processes on exit."""

    def __init__(self, directory, sites, host="127.0.0.1"):
        self.directory = Path(directory)
        self.port = find_free_port()
        self.state_directory = self.directory / "fed"
        self.run_directory = self.directory / "run"
        self._processes = []
        self.invites = vedette.enroll(list(sites), self.state_directory, f"{host}:{self.port}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()

    def start_process(self, name, *arguments, setup_hook=None):
        log_path = self.directory / f"{len(self._processes)}-{name}.log"
        self._processes.append(CliProcess(log_path, arguments, setup_hook))
        return self._processes[-1]

    def start_coordinator(self, *options, setup_hook=None):
        """On a table, train only the network unless `options` can name a model. That is faster."""
        if "--label" in options and not {"--model", "--config"} & {*options}:
            options = "--model", "dual-engine", *options
        command = "serve", "--state", self.state_directory, "-o", self.run_directory, *options
        return self.start_process("serve", *command, setup_hook=setup_hook)

    def start_site(self, site, data, *options, setup_hook=None):
        invite_path = self.state_directory / "invites" / f"{site}.invite"
        command = "join", invite_path, data, "-o", self.directory / site
        return self.start_process(site, *command, *options, setup_hook=setup_hook)

    def read_sent_log(self, site):
        """Return the entries of a site's sent log, without a partially written last line."""
        path = self.directory / site / "sent.jsonl"
        return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []

    def read_round_history(self):
        """Return the checkpoint's history, starting at round 0."""
        from vedette.storage import container

        path = self.run_directory / "checkpoint" / "latest.safetensors"
        saved = container.read_container("checkpoint", path) if path.exists() else {}
        return saved["rounds"].metadata["history"] if "rounds" in saved else []

    def read_metrics(self):
        return json.loads((self.run_directory / "metrics.json").read_text())

    def run_training(self, data, *options, site_options=None):
        """Run to completion, copying every message. `site_options` holds each site's options."""
        copy_requests = partial(_copy_messages, self.directory / "requests")
        processes = [self.start_coordinator(*options, setup_hook=copy_requests)]
        for site, source in data.items():
            processes.append(
                self.start_site(site, source, "--keep-sent", *(site_options or {}).get(site, ()))
            )
        for process in processes:
            process.wait_for_exit()
        return vedette.load(self.run_directory / "model.vedette")

    def list_message_paths(self):
        return [*self.directory.glob("requests/*"), *self.directory.glob("*/sent/*")]


def _copy_messages(directory):
    from vedette.federation.network.link import Link

    send = Link.send
    message_numbers = count()
    directory.mkdir()

    def copy_and_send(link, peer, content):
        (directory / str(next(message_numbers))).write_bytes(content)
        send(link, peer, content)

    Link.send = copy_and_send
