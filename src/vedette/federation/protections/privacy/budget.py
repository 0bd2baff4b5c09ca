"""Allocates a run's ε among a site's releases, and composes it across runs.

The allocation depends only on the settings. A row's split depends only on its own values, so each
of the three splits has the whole budget. Every release is a Gaussian mechanism, composed by
Opacus's Rényi accountant.
"""

import logging
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from statistics import NormalDist
from typing import Any, NamedTuple, TypedDict

import numpy as np

from vedette.config.settings import Settings
from vedette.federation.splits import Split
from vedette.section import Array

SAMPLE_RATE = 0.1
"""The Poisson sampling probability of each row in each round."""

RDP_ORDERS = [1.25, 1.5, *range(2, 13), 14, 16, 20, 24, 32, 48, 64, 128, 256, 512]
_KEY_SELECTION_COUNT = 2
"""One selection of class names, and one of category values."""


class BudgetAllocation(NamedTuple):
    split: Split | None
    """The split that the release reads, or None for all rows."""

    fraction: float
    """Of the split's total 1 / σ². Training uses the remainder of the training split's."""

    max_use_count: int = 1


_SINGLE_USE_ALLOCATIONS = {
    "class_names": BudgetAllocation(None, 0.02),
    "column_kinds": BudgetAllocation(None, 0.01),
    "count_rows": BudgetAllocation(None, 0.01),
    "share_values": BudgetAllocation(Split.TRAIN, 0.05),
    "count_numbers": BudgetAllocation(Split.TRAIN, 0.10),
    "count_normal_numbers": BudgetAllocation(Split.TRAIN, 0.02),
    "cross_tabulate": BudgetAllocation(Split.TRAIN, 0.03),
    "sum_moments": BudgetAllocation(Split.TRAIN, 0.02),
    "sum_normal_moments": BudgetAllocation(Split.TRAIN, 0.10),
    "sum_normal_pairs": BudgetAllocation(Split.TRAIN, 0.15),
    "count_signals": BudgetAllocation(Split.VALIDATION, 0.25),
    "test": BudgetAllocation(Split.TEST, 0.95),
}
_RELEASE_SPLITS = {
    **{name: allocation.split for name, allocation in _SINGLE_USE_ALLOCATIONS.items()},
    "validate": Split.VALIDATION,
    "count_scores": Split.VALIDATION,
    "train": Split.TRAIN,
}


class PrivacyBudget:
    def __init__(
        self,
        epsilon: float,
        delta: float,
        round_count: int,
        validation_count: int,
        fusion_count: int = 1,
    ) -> None:
        self.epsilon, self.delta = epsilon, delta
        self.selection_delta = delta / 2 / (1 + math.exp(epsilon))
        """The probability that one row causes a name to be released. Half of δ covers it."""

        allocations = _SINGLE_USE_ALLOCATIONS | {
            "validate": BudgetAllocation(_RELEASE_SPLITS["validate"], 0.04, validation_count),
            "count_scores": BudgetAllocation(_RELEASE_SPLITS["count_scores"], 0.66, fusion_count),
        }
        self.max_use_counts = {name: entry.max_use_count for name, entry in allocations.items()}
        self.max_use_counts["train"] = round_count
        full_budget_noise = self._find_min_noise(
            lambda noise: self._compose_releases([(noise, 1.0, 1)])
        )
        self.noise_multipliers = {
            name: full_budget_noise * math.sqrt(allocation.max_use_count / allocation.fraction)
            for name, allocation in allocations.items()
        }
        """Each release's noise standard deviation, per unit of sensitivity."""

        self.noise_multipliers["train"] = self._find_min_noise(
            lambda noise: self._compute_split_epsilon(
                Split.TRAIN, self.max_use_counts, self.noise_multipliers | {"train": noise}
            )
        )

    def compute_epsilon(self, use_counts: Mapping[str, int]) -> float:
        """Return the ε at `delta` after `use_counts` uses of each release."""
        return max(
            self._compute_split_epsilon(split, use_counts, self.noise_multipliers)
            for split in Split
        )

    def compute_selection_margin(self, histogram_count: int) -> float:
        """Return the margin, in noise standard deviations, by which a key's count must pass."""
        return -NormalDist().inv_cdf(self.selection_delta / _KEY_SELECTION_COUNT / histogram_count)

    def to_metrics(self) -> dict[str, Any]:
        """Describe the guarantee for a site that used its whole budget."""
        return {
            "epsilon": self.compute_epsilon(self.max_use_counts),
            "delta": self.delta,
            "unit": "row",
            "accountant": "Opacus RDP",
            "sample_rate": SAMPLE_RATE,
            "noise_multipliers": dict(self.noise_multipliers),
        }

    def _compute_split_epsilon(
        self, split: Split, uses: Mapping[str, int], noise: Mapping[str, float]
    ) -> float:
        return self._compose_releases(list_releases(split, uses, noise))

    def _compose_releases(self, releases: list[tuple[float, float, int]]) -> float:
        return _convert_to_epsilon(_sum_release_rdp(releases), self.delta / 2) if releases else 0.0

    def _find_min_noise(self, compute_epsilon: Callable[[float], float]) -> float:
        low, high = 0.05, 1e5
        while high > 1.002 * low:
            middle = math.sqrt(low * high)
            low, high = (low, middle) if compute_epsilon(middle) <= self.epsilon else (middle, high)
        return high


def list_releases(
    split: Split, use_counts: Mapping[str, int], noise_multipliers: Mapping[str, float]
) -> list[tuple[float, float, int]]:
    """Return the noise multiplier, sample rate and use count of each release that reads `split`."""
    names = [name for name in use_counts if _RELEASE_SPLITS[name] in (split, None)]
    return [
        (noise_multipliers[name], SAMPLE_RATE if name == "train" else 1, use_counts[name])
        for name in names
    ]


@cache
def import_accountants() -> Any:
    """Import Opacus, without letting it add a root log handler that would duplicate messages."""
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        from opacus import accountants
    finally:
        logging.root.removeHandler(placeholder)
    return accountants


def get_privacy_budget(settings: Settings) -> PrivacyBudget:
    assert settings.privacy_epsilon
    strategy = settings.create_strategy()
    validation_count = math.ceil(strategy.rounds / strategy.validate_every) + 1
    fusion_count = 2 if settings.create_model().anomaly_detector else 1
    uses = strategy.rounds, validation_count, fusion_count
    return _create_cached_budget(settings.privacy_epsilon, settings.privacy_delta, *uses)


_create_cached_budget = cache(PrivacyBudget)


class PrivacyCost(TypedDict):
    """One site's releases in one run, by release name. The field names are stored keys."""

    noise: Mapping[str, float]
    uses: Mapping[str, int]
    selection_delta: float


def compose_epsilon(
    current: PrivacyCost, other_runs: Iterable[Sequence[PrivacyCost]], delta: float
) -> float:
    """Return the total ε. The sites in one of `other_runs` have disjoint rows."""
    rdp, selection_delta = _compute_rdp(current), current["selection_delta"]
    for costs in other_runs:
        rdp += np.max([_compute_rdp(cost) for cost in costs], axis=(0, 1))
        selection_delta += max(cost["selection_delta"] for cost in costs)
    if (gaussian_delta := min(delta / 2, delta - selection_delta)) <= 0:
        return math.inf
    return max(_convert_to_epsilon(row, gaussian_delta) for row in rdp)


def _convert_to_epsilon(rdp: Array, delta: float) -> float:
    convert = import_accountants().analysis.rdp.get_privacy_spent
    # Opacus warns that more orders might lower ε.
    with warnings.catch_warnings(action="ignore"):
        return float(convert(orders=RDP_ORDERS, rdp=rdp, delta=delta)[0])


def _compute_rdp(cost: PrivacyCost) -> Array:
    """Return the Rényi divergences [splits, orders]."""
    releases_by_split = (list_releases(split, cost["uses"], cost["noise"]) for split in Split)
    return np.stack([_sum_release_rdp(releases) for releases in releases_by_split])


def _sum_release_rdp(releases: Iterable[tuple[float, float, int]]) -> Array:
    terms = (count * _compute_release_rdp(noise, rate) for noise, rate, count in releases)
    return sum(terms, np.zeros(len(RDP_ORDERS)))


@cache
def _compute_release_rdp(noise: float, sample_rate: float) -> Array:
    compute = import_accountants().analysis.rdp.compute_rdp
    return np.asarray(compute(q=sample_rate, noise_multiplier=noise, steps=1, orders=RDP_ORDERS))
