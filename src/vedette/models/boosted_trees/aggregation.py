"""Sums the sites' fixed-point replies, and bounds each site's influence on the sum.

Honest sites differ widely under label skew, either in their total or in their mean per row. A site
is therefore downweighted only if it far exceeds the trusted sites in both.
"""

from collections.abc import Mapping

import numpy as np

from vedette.federation.algorithms.fair import FairStrategy
from vedette.federation.algorithms.strategy import Strategy
from vedette.federation.protections.robust.site_weights import ReportedCounts, get_byzantine_count
from vedette.federation.splits import Split
from vedette.kernels.jit import kernel
from vedette.models.boosted_trees.gradients import FIXED_POINT_SCALE
from vedette.section import Array, Arrays, Section, sum_sections

_MAX_NORM_RATIO = 4.0
_MAX_SITE_WEIGHT = 100.0
"""With it, a row's fixed-point gradient still fits in 32 bits."""


def get_max_site_weight(strategy: Strategy) -> float:
    """Return the `cap` of `--strategy fair`. FedAvg weights all rows equally."""
    return min(strategy.cap, _MAX_SITE_WEIGHT) if isinstance(strategy, FairStrategy) else 1.0


def compute_gradient_norm(sums: Array) -> float:
    """Return the L1 norm of int64 [..., gradient and Hessian], or infinity if a Hessian is < 0."""
    pairs = np.require(sums, requirements=["C", "W"]).reshape(-1, 2)
    return _sum_magnitudes(pairs) / FIXED_POINT_SCALE


@kernel
def _sum_magnitudes(pairs: Array) -> float:
    total, min_hessian = 0.0, 0
    for index in range(len(pairs)):
        total += abs(float(pairs[index, 0])) + float(pairs[index, 1])
        min_hessian = min(min_hessian, pairs[index, 1])
    return total if min_hessian >= 0 else np.inf


def compute_excess_ratios(
    by_site: Mapping[str, float], reported_counts: ReportedCounts, split: Split
) -> dict[str, float]:
    """Return each norm's ratio to its limit, where that is above 1. One row adds about 1 to it."""
    if not (reported_counts.is_bounded and get_byzantine_count(len(by_site))):
        return {}
    row_limits = {name: reported_counts.get_row_limit(name, split) for name in by_site}
    names = [name for name in by_site if row_limits[name]]
    if not (byzantine_count := get_byzantine_count(len(names))):
        return {}
    norms = np.array([by_site[name] for name in names])
    sizes = np.array([row_limits[name] for name in names])
    # A small site often has no error by chance, which is no bound for the others.
    trusted_total, trusted_mean = np.sort([norms + 1, (norms + 1) / sizes])[:, -byzantine_count - 1]
    ratios = norms / (_MAX_NORM_RATIO * np.maximum(trusted_total, trusted_mean * sizes))
    return {name: ratio for name, ratio in zip(names, ratios.tolist(), strict=True) if ratio > 1}


def compute_site_weights(
    reported_counts: ReportedCounts, split: Split, excess_ratios: Mapping[str, float]
) -> dict[str, float]:
    """Return the weights other than 1, from the cap on row counts and from `excess_ratios`."""
    multipliers = reported_counts.get_multipliers(split)
    weights: dict[str, float] = {name: value for name, value in multipliers.items() if value != 1}
    return weights | {name: multipliers[name] / ratio for name, ratio in excess_ratios.items()}


def scale_sums(arrays: Arrays, weight: float) -> Arrays:
    """Scale `sums`. The row `counts` keep their meaning, on which the minimum node size depends."""
    return arrays if weight == 1 else arrays | {"sums": (arrays["sums"] * weight).astype(np.int64)}


def sum_replies(replies: Mapping[str, Arrays], weights: Mapping[str, float]) -> Arrays:
    """Return the weighted sum of `replies`, which is exact for integer weights."""
    return sum_sections(
        Section({}, scale_sums(arrays, weights.get(name, 1))) for name, arrays in replies.items()
    )
