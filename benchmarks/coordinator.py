"""The coordinator's CPU time for many simulated traffic sites, with real masks and validation.

python benchmarks/coordinator.py 50 200 [--rounds N]

The sites run in this process, and their time is subtracted. TLS and serialization are not
measured. Each site has synthetic flows without names, so no domains are counted.
"""

import argparse
import logging
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from vedette.config.settings import load_settings
from vedette.federation.coordinator import Federation
from vedette.federation.transport import MeteredTransport, TransportDecorator
from vedette.traffic import synthetic
from vedette.traffic.logs.zeek import write_conn_log
from vedette.training.domain import get_domain_training
from vedette.training.pipeline import train_model
from vedette.training.preparation import prepare_federation

START_TIME = 1767571200.0
DISTINCT_LOG_COUNT = 4


class TimedTransport(TransportDecorator):
    """Measures the CPU time that the sites take."""

    def __init__(self, inner):
        super().__init__(inner)
        self.site_seconds = 0.0

    def send(self, query, sections, site_names=None):
        start_time = time.process_time()
        replies = list(self._inner.send(query, sections, site_names))
        self.site_seconds += time.process_time() - start_time
        return iter(replies)


def read_synthetic_datasets(training, settings, directory):
    """Return a day of one host for each log. With rounds, the first has a labeled implant."""
    rng, datasets = np.random.default_rng(0), []
    for index in range(DISTINCT_LOG_COUNT):
        batches = [synthetic.generate_benign_day(rng, f"10.{index}.0", START_TIME, host_count=1)]
        if settings.rounds and not index:
            implant = synthetic.generate_implant_traffic(rng, START_TIME, "10.0.0.10", "198.19.7.7")
            batches.append(implant.with_columns(label=pl.lit("implant")))
        write_conn_log([synthetic.merge_by_end_time(batches)], path := directory / f"{index}.log")
        datasets.append(training.open_dataset(path.stem, path, settings))
    return datasets


def measure_run(training, settings, datasets, site_count):
    """Return the coordinator's CPU seconds, each site's, and the bytes that all sites send."""
    site_datasets = [
        replace(datasets[index % len(datasets)], name=f"site-{index:03}")
        for index in range(site_count)
    ]
    timed = TimedTransport(training.host_sites(site_datasets, settings))
    metered = MeteredTransport(timed)
    start_time = time.process_time()
    federation = Federation(metered, settings, training.queries)
    train_model(federation, training, prepare_federation(federation, training), None)
    site_seconds = timed.site_seconds
    coordinator_seconds = time.process_time() - start_time - site_seconds
    byte_count = sum(
        site["bytes"] for site in metered.summarize_usage(federation.queries)["sites"].values()
    )
    return coordinator_seconds, site_seconds / site_count, byte_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sites", type=int, nargs="*", default=[50, 200])
    parser.add_argument("--rounds", type=int, help="Also train a classifier for these rounds.")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    training = get_domain_training("traffic")
    settings = training.resolve_settings(load_settings(rounds=options.rounds))
    with tempfile.TemporaryDirectory() as directory:
        datasets = read_synthetic_datasets(training, settings, Path(directory))
        measure_run(training, settings, datasets, DISTINCT_LOG_COUNT)  # Loads the kernels.
        print("sites  coordinator s  s per site  MB received")
        for site_count in options.sites:
            coordinator_seconds, site_seconds, byte_count = measure_run(
                training, settings, datasets, site_count
            )
            print(
                f"{site_count:5}  {coordinator_seconds:13.2f}  {site_seconds:10.2f}  "
                f"{byte_count / 1e6:11.1f}"
            )


if __name__ == "__main__":
    main()
