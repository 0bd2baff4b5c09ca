"""The findings of a fixed set of synthetic attacks, which no adopted model may lose."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import product

import numpy as np
from numpy.random import Generator

from vedette.durations import HOUR
from vedette.storage.model_file import ModelFile
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.logs.sensor import SensorBatch
from vedette.traffic.ranking.recent_logs import iter_incidents
from vedette.traffic.synthetic import Office, Telemetry, merge_telemetry, simulate_intrusion
from vedette.traffic.synthetic.command_and_control import (
    BeaconProfile,
    simulate_beacon,
    simulate_dga,
    simulate_long_connection,
)
from vedette.traffic.synthetic.intrusion import simulate_upload

_HOME_NET = ("10.0.0.0/8",)
"""The synthetic office's, which overrides that of a site's model."""
_IDLE_PROFILES = [
    BeaconProfile(
        period_seconds=period,
        jitter=jitter,
        duration_seconds=max(5 * HOUR, 24 * period),
        task_fraction=0.02,
    )
    for period, jitter in product((60, 300, 900, 3600), (0.0, 0.5))
]
_INTERACTIVE_PROFILES = [
    BeaconProfile(
        period_seconds=period, jitter=jitter, duration_seconds=5 * HOUR, task_fraction=0.3
    )
    for period, jitter in product((20, 60), (0.0, 0.5))
]
"""An operator shortens the period, and the tasks make the sizes vary."""


@cache
def list_simulated_findings() -> tuple[Incident, ...]:
    """Return those of the built-in detectors."""
    return detect_simulated_attacks(None)


def detect_simulated_attacks(model_file: ModelFile | None) -> tuple[Incident, ...]:
    telemetry = _simulate_attacks()
    batch = SensorBatch(telemetry.flows, telemetry.events)
    return tuple(iter_incidents([batch], model_file, _HOME_NET))


@cache
def _simulate_attacks() -> Telemetry:
    return merge_telemetry(_iter_attacks(np.random.default_rng(0)))


def _iter_attacks(rng: Generator) -> Iterator[Telemetry]:
    office = Office()
    yield simulate_intrusion(rng, office)
    yield simulate_dga(rng, office.start_time, office.clients[0])
    simulators = [
        *(
            partial(simulate_beacon, profile=item)
            for item in _IDLE_PROFILES + _INTERACTIVE_PROFILES
        ),
        partial(simulate_long_connection, duration_seconds=25 * HOUR),
        partial(simulate_upload),
    ]
    for index, simulate in enumerate(simulators):
        # Each server has its own domain or block, so that none is another's sibling.
        for server in f"www.server-{index}.invalid", f"198.18.{index}.1":
            yield simulate(rng, office.start_time, office.sample_client(rng), server)
