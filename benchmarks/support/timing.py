"""Timing on a machine whose speed drifts."""

import statistics
import time


def measure_median_seconds(calls, repeat_count=9):
    """Return each named call's median seconds. Interleaving spreads drift equally over them."""
    seconds = {name: [] for name in calls}
    for _ in range(1 + repeat_count):
        for name, call in calls.items():
            seconds[name].append(measure_seconds(call))
    # The first repetition is a warm-up.
    return {name: statistics.median(samples[1:]) for name, samples in seconds.items()}


def measure_seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure_cpu_seconds(call, repeat_count=7):
    """Return the median CPU time of `call`."""
    samples = []
    for _ in range(repeat_count):
        start = time.process_time()
        call()
        samples.append(time.process_time() - start)
    return statistics.median(samples)


def repeat_call(call, call_count):
    """Return a function that makes `call_count` calls, for a call too short to time alone."""

    def run_calls():
        for _ in range(call_count):
            call()

    return run_calls
