"""Real `serve` and `join` processes: `python -m benchmarks.network [PART...]`.

With no part it runs `start-up`. The others take minutes, and `distant` and `partition` need root.
"""

import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from datetime import datetime
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

import vedette
from benchmarks.support.measurements import Measurement, print_measurements
from tests.network.harness import LogFragment, LoopbackFederation, wait_until

SITES = ["east", "north", "west"]


def write_site_tables(directory, sites, row_count):
    """Write `row_count` rows of KDDTrain+ for each site, and return the paths by site."""
    from benchmarks.support import nsl_kdd

    for index, site in enumerate(sites):
        nsl_kdd.read_nsl_kdd("train").slice(index * row_count, row_count).write_csv(
            directory / f"{site}.csv"
        )
    return {site: directory / f"{site}.csv" for site in sites}


def read_reply_times(federation, site):
    """Return the time of the site's reply in each round."""
    sent = [entry for entry in federation.read_sent_log(site) if entry.get("request") == "train"]
    return [datetime.fromisoformat(entry["time"]).timestamp() for entry in sent]


def time_empty_rounds():
    """Patch the coordinator to time 200 broadcasts of `COUNT_ROWS` after training."""
    from vedette.api import network
    from vedette.federation.queries.preparation import COUNT_ROWS

    train = network.train_federation

    def train_and_time(federation, *arguments):
        run, times = train(federation, *arguments), []
        for _ in range(200):
            times.append(time.perf_counter())
            assert len(federation.broadcast(COUNT_ROWS)) == len(SITES)
        run.metrics["empty_round"] = statistics.median(np.diff(times))
        return run

    network.train_federation = train_and_time


def measure_start_up(directory):
    multiprocessing.set_forkserver_preload(["torch"])  # Every other import is timed.
    data, start_up_seconds, empty_round_seconds, rounds = (
        write_site_tables(directory, SITES, 5000),
        [],
        [],
        [],
    )
    for attempt in range(3):  # The first warms the caches.
        (run_directory := directory / str(attempt)).mkdir()
        with LoopbackFederation(run_directory, SITES) as federation:
            federation.start_process("help", "--help").wait_for_exit()
            start = time.time()
            processes = [federation.start_coordinator("--rounds", 20, setup_hook=time_empty_rounds)]
            for process in processes + [federation.start_site(site, data[site]) for site in SITES]:
                process.wait_for_exit()
        reply_times = np.max([read_reply_times(federation, site) for site in SITES], axis=0)
        start_up_seconds.append(reply_times[0] - start)
        rounds.append(np.median(np.diff(reply_times)))
        empty_round_seconds.append(federation.read_metrics()["empty_round"])
    detail = "3 sites and the coordinator on this machine"
    yield Measurement(
        "start to the first round's replies",
        np.mean(start_up_seconds[1:]),
        "s",
        detail,
        max_value=5,
    )
    yield Measurement("an empty round", 1000 * np.mean(empty_round_seconds[1:]), "ms", max_value=50)
    yield Measurement("a round of the default model", 1000 * np.mean(rounds[1:]), "ms")


def measure_agreement(directory):
    from benchmarks.support import nsl_kdd

    sys.path.append("tests")  # As pytest's `pythonpath` does.
    from network import site_fixtures

    tables, test = write_site_tables(directory, SITES, 10_000), nsl_kdd.read_nsl_kdd("test")
    logs, test_log, labels_path = site_fixtures.write_site_logs(directory, host_count=6)
    cases = {
        "NSL-KDD": (tables, test, {}),
        "synthetic flow logs": (logs, test_log, {"labels": labels_path}),
        "NSL-KDD under FedMA": (tables, test, {"model": "mlp", "strategy": "fedma"}),
    }
    for index, (name, (data, test_data, options)) in enumerate(cases.items()):
        simulated = vedette.train(list(data.values()), **options).model
        (run_directory := directory / str(index)).mkdir()
        flags = [part for key, value in options.items() for part in (f"--{key}", value)]
        site_options = dict.fromkeys(SITES, flags) if "labels" in options else None
        with LoopbackFederation(run_directory, SITES) as federation:
            model = federation.run_training(
                data, *([] if site_options else flags), site_options=site_options
            )
        equal = 100 * site_fixtures.compute_prediction_agreement(model, simulated, test_data)
        detail = (
            "identical files"
            if model.model_file.to_bytes() == simulated.model_file.to_bytes()
            else ""
        )
        yield Measurement(
            f"predictions equal the simulation's: {name}", equal, "%", detail, min_value=99.5
        )


def measure_lossy_link(directory, site_count=30, round_count=8):
    from benchmarks.support.lossy_link import open_lossy_link

    data = write_site_tables(
        directory, sites := [f"site-{index}" for index in range(site_count)], 1000
    )
    with (
        open_lossy_link(0.05, 0.01) as link,
        LoopbackFederation(directory, sites, link.coordinator_host.address) as federation,
    ):
        coordinator = federation.start_coordinator(
            "--rounds", round_count, setup_hook=link.coordinator_host._enter_namespace
        )
        processes = [
            federation.start_site(site, data[site], setup_hook=link.site_host._enter_namespace)
            for site in sites
        ]
        samples = []
        for number in range(1, round_count):
            wait_until(lambda number=number: len(federation.read_round_history()) > number, 900)
            samples.append((time.monotonic(), link.byte_count))
        for process in (coordinator, *processes):
            process.wait_for_exit(timeout_seconds=900)
    seconds, sizes = np.median([np.subtract(b, a) for a, b in pairwise(samples)], axis=0)
    min_site_count = min(entry["sites"] for entry in federation.read_metrics()["rounds"][1:])
    yield Measurement(
        "minimum sites in a round",
        min_site_count,
        "",
        f"{link.dropped_packet_count / link.packet_count:.2%} lost",
        site_count,
    )
    yield Measurement(f"a round of {site_count} sites, 50 ms and 1% loss each way", seconds, "s")
    yield Measurement("IP bytes per round, both directions", sizes / 1e6, "MB")
    sent = sum(
        entry["bytes"]
        for entry in federation.read_sent_log(sites[0])
        if entry.get("request") != "train"
    )
    yield Measurement("one site's other messages in a run", sent / 1e6, "MB")


def measure_kill_recovery(directory, run_count=4, kills_per_run=5, round_count=60):
    data, rng = write_site_tables(directory, SITES, 2000), random.Random(0)
    lost_count = coordinator_kill_count = kill_count = 0
    for run in range(run_count):
        (run_directory := directory / str(run)).mkdir()
        with LoopbackFederation(run_directory, SITES) as federation:
            options = (
                "--rounds",
                round_count,
                "--strategy",
                ["fair", "scaffold"][run % 2],
                "--resume",
            )
            launchers = {site: partial(federation.start_site, site, data[site]) for site in SITES}
            launchers["serve"] = partial(federation.start_coordinator, *options)
            processes, finished = {name: start() for name, start in launchers.items()}, []
            # The first kill occurs around the preparation.
            for min_round_count in [
                0,
                *sorted(rng.sample(range(2, round_count - 10), kills_per_run - 1)),
            ]:
                processes["serve"].wait_for_output("3 of 3" if not min_round_count else "Listening")
                wait_until(lambda: len(federation.read_round_history()) >= min_round_count)  # noqa: B023
                time.sleep(rng.uniform(0, 0.1 if min_round_count else 0.5))
                target = rng.choice([*SITES, "serve", "serve"])
                kill_count += processes[target].is_running
                coordinator_kill_count += target == "serve"
                finished.append(federation.read_round_history())
                processes[target].kill()
                processes[target] = launchers[target]()
            for process in processes.values():
                process.wait_for_exit()
        history = federation.read_metrics()["rounds"]
        assert len(history) == round_count + 1
        lost_count += sum(
            a != b for saved in finished for a, b in zip(saved, history, strict=False)
        )
    yield Measurement(
        f"kills in {run_count} runs, all complete",
        kill_count,
        "",
        f"{coordinator_kill_count} of `serve`",
        run_count * kills_per_run,
    )
    yield Measurement("finished rounds lost or changed", lost_count, "", max_value=0)


def measure_partition(directory, seconds=45):
    from benchmarks.support.lossy_link import open_lossy_link

    data = write_site_tables(directory, SITES, 2000)
    with (
        open_lossy_link(0.005, 0) as link,
        LoopbackFederation(directory, SITES, link.coordinator_host.address) as federation,
    ):
        coordinator = federation.start_coordinator(
            "--rounds", 40, setup_hook=link.coordinator_host._enter_namespace
        )
        site_hosts = zip(
            SITES, (link.coordinator_host, link.site_host, link.site_host), strict=True
        )
        processes = [
            federation.start_site(site, data[site], setup_hook=host._enter_namespace)
            for site, host in site_hosts
        ]
        wait_until(lambda: len(federation.read_round_history()) > 10)
        link.loss = 1
        time.sleep(seconds)
        finished, link.loss, restore_time = federation.read_round_history(), 0, time.monotonic()
        wait_until(lambda: len(federation.read_round_history()) > len(finished))
        recovery_seconds = time.monotonic() - restore_time
        for process in (coordinator, *processes):
            process.wait_for_exit()
    assert coordinator.output.count(LogFragment.DISCONNECTED) == 2, coordinator.output
    lost_count = sum(
        a != b for a, b in zip(finished, federation.read_metrics()["rounds"], strict=False)
    )
    yield Measurement(
        f"rounds lost with 2 of 3 sites disconnected for {seconds} s", lost_count, "", max_value=0
    )
    yield Measurement("from link recovery to the next round", recovery_seconds, "s")


PARTS = {
    "start-up": measure_start_up,
    "agreement": measure_agreement,
    "distant": measure_lossy_link,
    "kills": measure_kill_recovery,
    "partition": measure_partition,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or ["start-up"]:
        with tempfile.TemporaryDirectory() as directory:
            print_measurements(PARTS[part](Path(directory)))
