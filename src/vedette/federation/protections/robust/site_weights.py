"""The row counts that sites report, and the caps on the resulting weights."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vedette.config.settings import Settings
from vedette.federation.protections.sampling.roster import Roster
from vedette.federation.splits import Split
from vedette.federation.transport import ALL_SITES
from vedette.section import Array, Section

if TYPE_CHECKING:
    from vedette.federation.model_family import ModelSpec

_MAX_BYZANTINE_WEIGHT = 0.4
"""The maximum fraction of all weight that the Byzantine sites may hold together."""

MAX_ROW_COUNT = 10**10
"""At one site. Every sum of summaries then fits in 64 bits."""
_TRUSTED_ROW_LIMIT, _TRUSTED_VALIDATION_ROW_LIMIT = 20_000, 2_000
_MAX_GROWTH = 2
"""A networked site may be restarted with more rows than it first reported."""


def get_byzantine_count(site_count: int) -> int:
    """Return the number of Byzantine sites to tolerate: a fifth, and at least 1.

    Return 0 if `site_count` is at most 2, because no honest majority exists.
    """
    return max(site_count // 5, 1) if site_count > 2 else 0


def compute_weight_cap(reported_weights: Iterable[float]) -> float:
    """Return the highest cap that limits the largest weights' fraction (Portnoy et al., 2022)."""
    ranked = sorted(reported_weights, reverse=True)
    byzantine_count = get_byzantine_count(len(ranked))
    max_fraction = _MAX_BYZANTINE_WEIGHT if len(ranked) > 4 else 0.5
    if not byzantine_count or sum(ranked[:byzantine_count]) <= max_fraction * sum(ranked):
        return math.inf
    for capped_count in range(1, len(ranked)):
        # Solve for the cap at which the largest sites hold exactly `max_fraction`.
        budget = max_fraction * sum(ranked[max(capped_count, byzantine_count) :]) - (
            1 - max_fraction
        ) * sum(ranked[capped_count:byzantine_count])
        cap = budget / (min(capped_count, byzantine_count) - max_fraction * capped_count)
        if cap >= ranked[capped_count]:
            return cap
    return ranked[-1]


def cap_class_counts(class_counts: Mapping[str, Array]) -> dict[str, Array]:
    """Scale down each site's class counts so that their sum is within the weight cap."""
    totals = {name: max(int(counts.sum()), 1) for name, counts in class_counts.items()}
    cap = compute_weight_cap(totals.values())
    return {name: counts * min(cap / totals[name], 1) for name, counts in class_counts.items()}


def compute_effective_row_count(row_counts: Collection[int]) -> int:
    """Return the number of equally weighted rows whose mean has the capped mean's variance."""
    limit = compute_weight_cap(row_counts)
    weights = [min(row_count, limit) for row_count in row_counts]
    variance = sum(
        weight**2 / row_count for weight, row_count in zip(weights, row_counts, strict=True)
    )
    return round(sum(weights) ** 2 / variance) if row_counts else 0


def compute_multipliers(row_counts: Mapping[str, int], trusted_row_limit: int) -> dict[str, int]:
    """Return integer multipliers for the sites' summaries that approximate the weight cap.

    Upweighting small sites keeps the sums integral and loses none of a large site's detail. A count
    up to `trusted_row_limit` is never capped, or a few rows at tiny sites would outweigh an honest
    large site.
    """
    limit = max(compute_weight_cap(row_counts.values()), trusted_row_limit)
    excess = {name: max(row_count / limit, 1) for name, row_count in row_counts.items()}
    largest = max(excess.values(), default=1)
    return {name: int(largest / ratio) for name, ratio in excess.items()}


@dataclass
class ReportedCounts:
    settings: Settings
    is_noisy: bool = False
    roster: Roster = field(default_factory=Roster)
    class_count: int = 0
    spec: ModelSpec | None = None
    """Set when the algorithm is created, for `ReplyContext.spec`."""
    labeled_row_counts: dict[str, int] = field(default_factory=dict)
    """Each site's first report, which applies until it has reported `split_counts`."""
    split_counts: dict[str, Array] = field(default_factory=dict)
    """Each site's row counts, [splits, classes]."""
    flagged_sites: dict[str, str] = field(default_factory=dict)
    """The sites whose replies were invalid or anomalous, each with the reason."""
    suppressing_site_counts: dict[str, int] = field(default_factory=dict)
    """By query name, the number of sites that were last asked for a suppressed summary."""

    @property
    def is_bounded(self) -> bool:
        """True if site weights are capped. Upweighting a noisy reply would multiply its noise."""
        return self.settings.aggregate != "mean" and not self.is_noisy

    def restore(self, split_counts: Mapping[str, Array], flagged_sites: Mapping[str, str]) -> None:
        """Start from a preparation, which may have been loaded from a checkpoint."""
        self.split_counts, self.flagged_sites = dict(split_counts), dict(flagged_sites)
        self.class_count = next(iter(split_counts.values())).shape[1]
        self.labeled_row_counts = {}

    def get_row_limit(self, site_name: str, split: Split | None) -> int:
        """A late site has reported nothing, so the largest reported count applies to it."""
        if site_name == ALL_SITES:
            return MAX_ROW_COUNT
        if site_name in self.split_counts or site_name in self.labeled_row_counts:
            return _MAX_GROWTH * self._get_row_count(site_name, split)
        return _MAX_GROWTH * max(self._get_row_counts(split).values())

    def get_example_limit(self, site_name: str, split: Split) -> int:
        """Oversampling makes each class of the training rows as large as the largest."""
        is_oversampled = self.settings.smote and split == Split.TRAIN
        return self.get_row_limit(site_name, split) * (self.class_count if is_oversampled else 1)

    def count_examples(self, site_name: str, split: Split) -> int:
        """Return `get_example_limit` of a site that has not grown."""
        return self.get_example_limit(site_name, split) // _MAX_GROWTH

    def get_multipliers(self, split: Split | None) -> dict[str, int]:
        """Return the integer weight of each site's summaries of `split`. None weights them by 1."""
        if split is None or not self.is_bounded:
            return defaultdict(lambda: 1)
        limit = _TRUSTED_VALIDATION_ROW_LIMIT if split == Split.VALIDATION else _TRUSTED_ROW_LIMIT
        return defaultdict(lambda: 1, compute_multipliers(self._get_row_counts(split), limit))

    def has_capped_site(self, split: Split | None) -> bool:
        """Return True if summaries of `split` have unequal weights, which rules out masking them.

        Modulo the other sites' weight, a weighted sum is the capped site's own summary.
        """
        return any(multiplier > 1 for multiplier in self.get_multipliers(split).values())

    def flag_site(self, site_name: str, reason: str) -> None:
        """Record `reason`, unless the site is flagged already."""
        self.flagged_sites.setdefault(site_name or "all sites together", reason)

    def _get_row_counts(self, split: Split | None) -> dict[str, int]:
        names = self.labeled_row_counts.keys() | self.split_counts.keys()
        return {name: self._get_row_count(name, split) for name in names}

    def _get_row_count(self, site_name: str, split: Split | None) -> int:
        if site_name not in self.split_counts:
            return self.labeled_row_counts[site_name]
        return int(self.split_counts[site_name][slice(None) if split is None else split].sum())


def scale_summary(summary: Section, multiplier: int) -> Section:
    if multiplier == 1:
        return summary
    return Section({}, {name: values * multiplier for name, values in summary.arrays.items()})
