"""Intrusion detection beside RITA's scoring: `python -m benchmarks.scenarios [PART...]`."""

import argparse
import time

from benchmarks.scenarios.confounders import report_confounders
from benchmarks.scenarios.federated import report_federation
from benchmarks.scenarios.formatting import Detail
from benchmarks.scenarios.injection import report_beacon_grid, report_injected_attacks
from benchmarks.scenarios.real_logs import (
    report_attacks,
    report_benign_networks,
    report_trained_models,
)
from benchmarks.scenarios.train_ranker import report_rankers
from benchmarks.scenarios.variants import report_variants
from benchmarks.support.measurements import print_measurements

REAL_PARTS = {
    "attacks": report_attacks,
    "benign": report_benign_networks,
    "trained": report_trained_models,
}
SEEDED_PARTS = {
    "grid": report_beacon_grid,
    "injected": report_injected_attacks,
    "confounders": report_confounders,
    "federated": report_federation,
    "variants": report_variants,
    "ranker": report_rankers,
}
_TRAINING_PARTS = ("trained", "ranker")


def main():
    names = [*REAL_PARTS, *SEEDED_PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=names, help="default: all that do not train")
    parser.add_argument("--details", action="store_true", help="list misses and false incidents")
    parser.add_argument("--seeds", type=int, default=1, help="repetitions of each simulation")
    parser.add_argument("--first-seed", type=int, default=0, help="of the simulations")
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1.")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for name in arguments.parts or [name for name in names if name not in _TRAINING_PARTS]:
        start_time = time.process_time()
        lines = REAL_PARTS[name]() if name in REAL_PARTS else SEEDED_PARTS[name](seeds)
        print_measurements(
            line for line in lines if arguments.details or not isinstance(line, Detail)
        )
        print(f"  ({name}: {time.process_time() - start_time:.0f} s of CPU)\n")


if __name__ == "__main__":
    main()
