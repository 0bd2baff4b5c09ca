"""`Query`: one kind of request to the sites, declared once with all of its rules.

The safety fields have no defaults, so a query cannot be declared without its validators and its
aggregation and privacy rules. Both ends accept only the queries that the run declares.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Concatenate, NamedTuple

from vedette.section import Array, Arrays, Section, Sections

if TYPE_CHECKING:
    from vedette.config.settings import Settings
    from vedette.federation.protections.privacy.postprocessing import NoiseModel
    from vedette.federation.protections.privacy.releases import PrivateSite
    from vedette.federation.protections.robust.site_weights import ReportedCounts
    from vedette.federation.reply_validation import ReplyValidator
    from vedette.federation.request_validation import RequestValidator
    from vedette.federation.site import Site
    from vedette.federation.splits import Split

type Replies = Iterator[tuple[str, Section]]
"""Each site's name and reply. A site that does not answer is omitted."""

type Executor = Callable[Concatenate[Sequence[Site], ...], Replies]
"""Takes the selected sites of one process, then the request's sections as keyword arguments."""


class QuantileLimit(NamedTuple):
    """A high quantile of summed histograms, which a minority must not be able to raise."""

    name: str
    shapes: Mapping[str, tuple[int, ...]]
    bin_values: Array
    estimate: Callable[[Arrays, Settings], Array]
    """Computes one quantile for each leading row of the histograms."""
    suppress: Callable[[Arrays], Arrays] = dict
    """Removes from one site's histograms the single rows that its quantiles would disclose."""

    def estimate_for_site(self, histograms: Arrays, settings: Settings) -> Array:
        return self.estimate(self.suppress(histograms), settings)


@dataclass(frozen=True)
class Sum:
    """The coordinator uses only the sum of the replies."""

    weighted_by: Split | None = None
    """The split whose reported row counts cap each site's weight in the sum."""
    combine: Callable[[dict[str, Array], ReportedCounts], Array] | None = None
    """A robust replacement for the plain sum, for replies that hold one array."""
    limit: QuantileLimit | None = None


@dataclass(frozen=True)
class Breakdown:
    """Counts that the coordinator sees by site, unless they are masked and so arrive as a sum."""


@dataclass(frozen=True)
class WeightedMean:
    """Model updates, each with a `log_weight` and a `loss`, which an `Aggregator` averages."""


@dataclass(frozen=True)
class PerSite:
    """Replies that cannot be summed, and therefore cannot be masked."""

    redact: Callable[[Section], Section] | None
    """Returns the part that may be sent under secure aggregation. None if no part may."""


@dataclass(frozen=True)
class NoReply:
    """A command that only changes the site's state."""


@dataclass(frozen=True)
class GaussianRelease:
    """Under differential privacy, `release` replaces `execute` and spends privacy budget."""

    release: Callable[Concatenate[PrivateSite, ...], Section | None]
    denoise: Callable[[Arrays, Sections, NoiseModel], Arrays] | None = None
    """Post-processes the sum of the noisy replies at the coordinator."""


@dataclass(frozen=True)
class Public:
    """The reply does not depend on the site's rows."""


@dataclass(frozen=True)
class Withheld:
    """Under differential privacy the site executes the query and sends an empty reply."""


@dataclass(frozen=True)
class Unsupported:
    """Under differential privacy the site does not execute the query."""

    reason: str
    is_skippable: bool = False
    """True if the run can proceed without the query. Otherwise it is rejected before round 1."""


class SumCheck(NamedTuple):
    """Bounds one site's influence on a masked sum, by figures that each site sends unmasked."""

    description: str
    """What the figures disclose, as shown in a site's report."""
    compute_figures: Callable[[Arrays], Arrays]
    """Takes a site's summary. The results that have the summary's names must be a valid reply."""
    verify_sum: Callable[[Arrays, Mapping[str, Arrays], ReportedCounts], Arrays | None]
    """Returns the sum to use, or None to request suppressed summaries instead."""


@dataclass(frozen=True)
class SummaryRule:
    """By default, a networked site sends this reply only in a secure sum, or suppressed."""

    suppress: Callable[[Arrays], Arrays] = dict
    """Returns the reply without cells that describe fewer than `MIN_ROWS_TO_DISCLOSE` rows.

    Unless the query mutates the site, the reply is that of `Site.withhold_small_classes`.
    """
    restore: Callable[[Arrays], Arrays] = dict
    """Gives a suppressed reply the exact one's shapes, at the coordinator and before validation."""
    check: SumCheck | None = None
    size_axes: Mapping[str, int] = field(default_factory=dict)
    """The arrays of row counts whose totals each site sends unmasked, for its weight.

    Each value is the number of leading axes that are not summed.
    """


type Aggregation = Sum | Breakdown | WeightedMean | PerSite | NoReply
type PrivacyRule = GaussianRelease | Public | Withheld | Unsupported


@dataclass(frozen=True, kw_only=True, eq=False)
class Query:
    name: str
    """The name on the wire, in checkpoints and in `sent.jsonl`. It must never change."""
    description: str
    """What a reply discloses, as shown in the report."""
    execute: Executor
    validate_request: RequestValidator
    validate_reply: ReplyValidator
    aggregation: Aggregation
    privacy: PrivacyRule
    requires: tuple[Query, ...]
    """The queries that a site must have executed first."""
    replay_on_reconnect: bool = False
    """True if the query mutates site state, so a site that missed it must still execute it."""
    allows_no_reply: bool = False
    """True if the run continues when no site sends a valid reply."""
    requires_secure_sum: bool = False
    """True if a site answers only with masks, even in a run without `--secure-aggregation`."""
    allows_dropout: bool = True
    """False if a secure sum fails unless every requested site is in it."""
    summary: SummaryRule | None = None
    """How the reply is protected by default. None sends it to the coordinator as it is."""
    omits_small_groups: bool = False
    """True if `execute` itself omits groups of fewer than `MIN_ROWS_TO_DISCLOSE` rows."""
    follows_sums: bool = False
    """True if an unmasked reply is compared with secure sums, and so must have their rows."""
    is_opaque: bool = False
    """True if the reply holds only keys, or values that its own protocol masks or encrypts."""


def execute_per_site(function: Callable[..., Section | None]) -> Executor:
    """Adapt `function(site, **sections)` to an `Executor`. A result of None sends no reply."""

    def execute_at_sites(sites: Sequence[Site], /, **sections: Section) -> Replies:
        for site in sites:
            if (reply := function(site, **sections)) is not None:
                yield site.name, reply

    return execute_at_sites
