"""False incidents on simulated benign traffic that resembles an attack."""

import numpy as np

from benchmarks.scenarios.detections import list_incidents, run_vedette
from benchmarks.scenarios.formatting import describe_false_incidents, format_row, format_types
from benchmarks.scenarios.rita import run_rita
from vedette.traffic.synthetic import Office, simulate_office_day
from vedette.traffic.synthetic.benign import BENIGN_SIMULATORS


def report_confounders(seeds):
    office = Office()
    yield f"Each synthetic cause alone, for a day of {office.client_count} clients."
    yield "Inbound noise is hostile, and should give a few summaries."
    yield format_row("", "incidents", "RITA")
    for name, simulate in (BENIGN_SIMULATORS | {"whole office day": simulate_office_day}).items():
        incidents, rita_count = [], 0
        for seed in seeds:
            telemetry = simulate(np.random.default_rng(seed), office)
            incidents += list_incidents(run_vedette(telemetry))
            time_range = office.start_time, office.end_time
            rita_count += len(run_rita(telemetry, time_range=time_range).detections)
        yield f"{format_row(name, len(incidents), rita_count)}  {format_types(incidents)}".rstrip()
        yield from describe_false_incidents(incidents)
