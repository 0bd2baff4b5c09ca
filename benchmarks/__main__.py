"""Measure speed and memory against baselines and targets: `python -m benchmarks [NAME...]`."""

import argparse
import os
import subprocess
import sys
import time
from typing import NamedTuple


class Benchmark(NamedTuple):
    module: str
    """Each runs in a separate process, because libraries size their thread pools on import."""

    is_single_core: bool = False


BENCHMARKS = {
    "scoring": Benchmark("scoring", is_single_core=True),
    "trees": Benchmark("trees", is_single_core=True),
    "federated-trees": Benchmark("federated_trees", is_single_core=True),
    "all-cores": Benchmark("all_cores"),
    "start-up": Benchmark("start_up"),
    "large-files": Benchmark("large_files"),
    "wide-file": Benchmark("wide_file"),
    "commands": Benchmark("commands"),
    "features": Benchmark("features"),
    "watch": Benchmark("watch", is_single_core=True),
    "hunt": Benchmark("hunt"),
    "store": Benchmark("store", is_single_core=True),
    "console": Benchmark("console", is_single_core=True),
    "capture": Benchmark("capture", is_single_core=True),
    "readers": Benchmark("readers", is_single_core=True),
    "imagery": Benchmark("imagery", is_single_core=True),
    "training": Benchmark("training"),
    "convolutions": Benchmark("convolutions", is_single_core=True),
    "rounds": Benchmark("rounds"),
    "many-sites": Benchmark("many_sites"),
    "coordinator": Benchmark("coordinator", is_single_core=True),
    "scale": Benchmark("scale"),
    "network": Benchmark("network"),
    "scenarios": Benchmark("scenarios", is_single_core=True),
}


def pin_to_one_core():
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def run_benchmark(benchmark):
    """Run `benchmark` in a subprocess, and return its exit status."""
    environment = dict(os.environ)
    if benchmark.is_single_core:
        environment |= {"POLARS_MAX_THREADS": "1", "OMP_NUM_THREADS": "1"}
    should_pin = benchmark.is_single_core and hasattr(os, "sched_setaffinity")
    command = [sys.executable, "-m", f"benchmarks.{benchmark.module}"]
    return subprocess.run(
        command, env=environment, preexec_fn=pin_to_one_core if should_pin else None
    ).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}. Use {', '.join(BENCHMARKS)}.")
    failed_names = []
    for name in names:
        print(name, flush=True)
        start = time.perf_counter()
        if run_benchmark(BENCHMARKS[name]):
            failed_names.append(name)
        print(f"  ({time.perf_counter() - start:.0f} s)\n", flush=True)
    if failed_names:
        sys.exit(f"Failed: {', '.join(failed_names)}.")


if __name__ == "__main__":
    main()
