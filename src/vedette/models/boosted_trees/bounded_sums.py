"""The coordinator's requests for sums of gradients, each with its bounds on a Byzantine site."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from vedette.federation.coordinator import Federation
from vedette.federation.protections.robust.masked_rounds import (
    InconsistentSumError,
    SiteLosses,
    check_loss_reduction,
)
from vedette.federation.query import Query
from vedette.federation.splits import Split
from vedette.models.boosted_trees import queries
from vedette.models.boosted_trees.aggregation import (
    compute_excess_ratios,
    compute_gradient_norm,
    compute_site_weights,
    get_max_site_weight,
    sum_replies,
)
from vedette.models.boosted_trees.forest import Forest, Splits
from vedette.models.boosted_trees.gradients import FIXED_POINT_SCALE, MAX_ROW_NORM, SplitSearch
from vedette.models.boosted_trees.packing import select_histogram_lane_count, unpack_histograms
from vedette.models.boosted_trees.requests import serialize_tree
from vedette.section import Array, Arrays, Section, Sections, sum_sections

_MAX_HESSIAN_PER_LOSS = 4.0
"""A row's Hessians sum to at most twice its loss. The rest allows for the round's earlier trees."""
_MIN_MEAN_LOSS = 0.01
_GRADIENT_ERROR_FACTOR = 3.0
"""Times the root of a leaf's Hessian, the sampling error that its gradient may have."""


@dataclass
class BoundedSums:
    """The sums that follow one measurement of the sites' losses."""

    federation: Federation
    is_secure: bool
    site_names: list[str] | None
    """The sites whose secure sums are used, or None for all."""
    losses: SiteLosses
    loss_ratios: dict[str, float]
    """A secure sum hides the replies' norms, so the sites apply weights from these ratios."""
    excess_counts: Counter[str] = field(default_factory=Counter)
    """By site, the number of trees in which it was downweighted."""
    _leaf_sums: list[Array] = field(default_factory=list)

    def sum_histograms(self, forest: Section, splits: Splits, search: SplitSearch) -> Arrays:
        is_packed = self.is_secure and not (self.federation.is_simulated or search.unit == 1)
        lane_count = select_histogram_lane_count(self._max_weight) if is_packed else 0
        total, _ = self._sum_within_bounds(
            queries.SUM_HISTOGRAMS.get_query(self.is_secure),
            {"forest": forest, "tree": serialize_tree(splits, search, lane_count)},
            lambda sums: compute_gradient_norm(sums) / len(search.columns),
        )
        if lane_count and total:
            total = unpack_histograms(total["words"], search.get_sums_shape(), lane_count)
        if self._is_masked and total:
            self._check_row_counts(total, len(search.columns))
        return total

    def sum_leaves(self, forest: Section, splits: Splits) -> Arrays:
        total, excess_ratios = self._sum_within_bounds(
            queries.SUM_LEAVES.get_query(self.is_secure),
            {"forest": forest, "tree": serialize_tree(splits)},
            compute_gradient_norm,
        )
        if self._is_masked and total:
            self._check_row_counts(total, column_count=1)
            sums = total["sums"] / FIXED_POINT_SCALE
            # Inflated Hessians would shrink every step, which raises no loss.
            if sums[..., 1].sum() > self._compute_max_hessian():
                raise InconsistentSumError("were impossible for the sites' training losses")
            self._leaf_sums.append(sums)
        self.excess_counts.update(excess_ratios.keys())
        return total

    def sum_class_errors(self, forest: Section) -> Arrays:
        total, _ = self._sum_within_bounds(
            queries.SUM_CLASS_ERRORS.get_query(self.is_secure),
            {"forest": forest},
            lambda sums: sums[:, 1].sum() / FIXED_POINT_SCALE,
        )
        return total

    def check_trees(self, trees: Forest, new_losses: SiteLosses) -> None:
        """Raise `InconsistentSumError` unless `new_losses` follow from the leaves' secure sums."""
        if not self._leaf_sums:
            return
        # A site that reports a loss large enough for its sums must have downweighted them.
        divisors = _compute_divisors(self.loss_ratios)
        old_losses, new_losses = (
            {name: (rows, loss / divisors.get(name, 1)) for name, (rows, loss) in losses.items()}
            for losses in (self.losses, new_losses)
        )
        leaf_sums = np.concatenate(self._leaf_sums) / self._max_site_weight
        leaf_logits = trees.compute_leaf_logits()
        reduction = compute_min_loss_reduction(leaf_sums, leaf_logits)
        if self.federation.roster.has_traceable_rows:  # Their sites resample them.
            gradient_errors = _GRADIENT_ERROR_FACTOR * np.sqrt(leaf_sums[..., 1])
            reduction -= float((np.abs(leaf_logits) * gradient_errors).sum())
        check_loss_reduction(self.federation, self.site_names, reduction, old_losses, new_losses)

    @property
    def _is_masked(self) -> bool:
        return self.is_secure and not self.federation.is_local

    @cached_property
    def _max_site_weight(self) -> float:
        return get_max_site_weight(self.federation.settings.create_strategy())

    def _sum_within_bounds(
        self, query: Query, request: Sections, compute_norm: Callable[[Array], float]
    ) -> tuple[Arrays, dict[str, float]]:
        """Return the weighted sum of the replies, and the downweighted sites' excess ratios."""
        reported = self.federation.reported_counts

        def compute_weights(ratios: dict[str, float]) -> dict[str, float]:
            return compute_site_weights(reported, Split.TRAIN, _compute_divisors(ratios))

        if query.requires_secure_sum:
            weights = Section(compute_weights(self.loss_ratios))
            masked = self.federation.send(query, request | {"weights": weights}, self.site_names)
            return sum_sections(reply for _, reply in masked), self.loss_ratios
        replies = self.federation.broadcast(query, weights=Section(), **request)
        by_site = {name: reply.arrays for name, reply in replies.items()}
        ratios = compute_excess_ratios(
            {name: compute_norm(arrays["sums"]) for name, arrays in by_site.items()},
            reported,
            Split.TRAIN,
        )
        return sum_replies(by_site, compute_weights(ratios)), ratios

    def _check_row_counts(self, total: Arrays, column_count: int) -> None:
        max_norm = MAX_ROW_NORM * self._max_weight * column_count
        is_negative = "counts" in total and total["counts"].min() < 0
        if is_negative or compute_gradient_norm(total["sums"]) > max_norm:
            raise InconsistentSumError("were impossible for the sites' row counts")

    @cached_property
    def _row_limits(self) -> dict[str, int]:
        reported = self.federation.reported_counts
        multipliers = reported.get_multipliers(Split.TRAIN)
        return {
            name: multipliers[name] * reported.get_example_limit(name, Split.TRAIN)
            for name in self.site_names or self.federation.site_names
        }

    @property
    def _max_weight(self) -> float:
        """The largest total weight of the sites' rows."""
        return self._max_site_weight * sum(self._row_limits.values())

    def _compute_max_hessian(self) -> float:
        loss_total = 0.0
        for name, row_limit in self._row_limits.items():
            row_count, loss = self.losses.get(name, (0, 0))
            loss_total += (
                min(loss + _MIN_MEAN_LOSS * row_limit, row_limit) if row_count else row_limit
            )
        return self._max_site_weight * _MAX_HESSIAN_PER_LOSS * loss_total


def _compute_divisors(excess_ratios: dict[str, float]) -> dict[str, float]:
    """Clipping would leave a bad site at the limit. The square takes it further below."""
    return {name: ratio**2 for name, ratio in excess_ratios.items()}


def compute_min_loss_reduction(leaf_sums: Array, leaf_logits: Array) -> float:
    """Return the least that `leaf_logits` lower the log loss of any rows with these sums.

    `leaf_sums` is [leaves, classes, gradient and Hessian]. Along a step whose logits span r, the
    curvature grows by at most exp(r) (Bach, 2010). It starts at most twice that of the diagonal.
    """
    gradients, hessians = np.moveaxis(leaf_sums, -1, 0)
    spans = np.ptp(leaf_logits, axis=1, keepdims=True).astype(np.float64).clip(min=1e-3)
    curvatures = 2 * hessians * (np.expm1(spans) - spans) / spans**2
    return float(-(leaf_logits * (gradients + curvatures * leaf_logits)).sum())
