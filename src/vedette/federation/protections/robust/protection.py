"""The protection that is always on: it validates every reply, and bounds each site's influence."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vedette.errors import ErrorCode, InputError, VedetteError
from vedette.federation.protections.base import Protection
from vedette.federation.protections.robust.rules import EXCESS_WEIGHT_REASON, ROBUST_RULES
from vedette.federation.protections.robust.site_weights import (
    ReportedCounts,
    get_byzantine_count,
    scale_summary,
)
from vedette.federation.queries.preparation import COUNT_ROWS, SET_LABELS
from vedette.federation.query import (
    NoReply,
    PerSite,
    QuantileLimit,
    Query,
    Replies,
    Sum,
    WeightedMean,
)
from vedette.federation.reply_validation import ReplyContext, ReplyFault, Signature, get_signature
from vedette.federation.transport import ALL_SITES, Transport, TransportDecorator, is_empty_reply
from vedette.section import Array, Arrays, Section, Sections, sum_sections

_MAX_LISTED_SITES = 10
_QUANTILE_MARGIN = 4.0
"""A limited quantile may be this many times the highest that a trusted site would set alone."""


class RobustAggregation(Protection):
    def check_support(self, queries: Collection[Query], site_count: int | None) -> None:
        settings = self.settings
        if (
            settings.create_strategy().requires_individual_updates
            and settings.aggregate in ROBUST_RULES
        ):
            raise InputError(
                f"--strategy {settings.strategy} has its own aggregation rule. Remove --aggregate.",
                ErrorCode.CONFLICTING_OPTIONS,
            )

    def wrap_coordinator(self, transport: Transport, reported_counts: ReportedCounts) -> Transport:
        return ValidatingTransport(transport, reported_counts)

    def describe_result(self, metrics: Mapping[str, Any]) -> Iterator[str]:
        flagged_sites = list(metrics["standing_out"].items())
        for name, reason in flagged_sites[:_MAX_LISTED_SITES]:
            yield f"Site {name!r} is flagged: {reason}."
        if len(flagged_sites) > _MAX_LISTED_SITES:
            yield f"metrics.json lists all {len(flagged_sites):,} flagged sites."
        if any(reason.startswith(EXCESS_WEIGHT_REASON) for _, reason in flagged_sites):
            yield (
                "An honest site that holds most of the rows is downweighted too. If you trust "
                "every site, --aggregate mean gives each its full weight."
            )


class ValidatingTransport(TransportDecorator):
    """Drops invalid replies, and reduces the replies to a `Sum` query to one."""

    def __init__(self, inner: Transport, reported_counts: ReportedCounts) -> None:
        super().__init__(inner)
        self._reported = reported_counts

    def send(
        self, query: Query, sections: Sections, site_names: Sequence[str] | None = None
    ) -> Replies:
        if query.name == SET_LABELS.name:
            self._reported.class_count = len(sections["labels"].metadata["classes"])
        replies = self._inner.send(query, sections, site_names)
        if isinstance(query.aggregation, WeightedMean):
            return replies  # `Aggregator` validates these, so that faults reach the checkpoint.
        needs_reply = site_names is None and not isinstance(query.aggregation, NoReply)
        replies = self._iter_valid_replies(query, sections, replies, needs_reply)
        if not isinstance(rule := query.aggregation, Sum):
            return replies
        if rule.limit and self._reported.is_bounded:
            total = self._sum_within_limit(query, rule, rule.limit, replies)
        else:
            total = self._sum_replies(query, rule, replies)
        return iter([(ALL_SITES, Section({}, total))])

    def _iter_valid_replies(
        self, query: Query, sections: Sections, replies: Replies, needs_reply: bool
    ) -> Replies:
        valid_count, faults = 0, []
        for name, reply in replies:
            if is_empty_reply(reply):
                if query.allows_no_reply and isinstance(query.aggregation, PerSite):
                    yield name, reply  # The acknowledgment shows progress.
                continue
            if fault := query.validate_reply(reply, ReplyContext(name, sections, self._reported)):
                self._flag_invalid_reply(name, query, fault)
                faults.append(fault)
                continue
            self._record_row_counts(query, name, reply)
            valid_count += 1
            yield name, reply
        if query.allows_no_reply:
            if faults.count(ReplyFault.NOT_FINITE) > valid_count:
                raise OverflowError  # Most sites overflowed, so the model is at fault.
        elif needs_reply and not valid_count:
            cause = " Their privacy budgets may be exhausted." * self._reported.is_noisy
            cause = f" The last {faults[-1]}." if faults else cause
            raise VedetteError(
                f"No site sent a valid reply to {query.name!r}.{cause}", ErrorCode.NO_VALID_REPLY
            )

    def _record_row_counts(self, query: Query, site_name: str, reply: Section) -> None:
        """Store the row counts that a site reports, which bound its later replies."""
        if query.name == SET_LABELS.name:
            self._reported.labeled_row_counts[site_name] = int(reply.arrays["rows"].sum())
        elif query.name == COUNT_ROWS.name:
            self._reported.split_counts[site_name] = reply.arrays["rows"]

    def _sum_replies(self, query: Query, rule: Sum, replies: Replies) -> Arrays:
        multipliers = self._reported.get_multipliers(rule.weighted_by)
        weighted = ((name, scale_summary(reply, multipliers[name])) for name, reply in replies)
        if not rule.combine:
            return self._sum_majority(query, weighted)
        key, by_site = "", {}
        for name, reply in weighted:
            ((key, by_site[name]),) = reply.arrays.items()
        return {key: rule.combine(by_site, self._reported)} if by_site else {}

    def _sum_majority(self, query: Query, replies: Replies) -> Arrays:
        """Sum the replies whose shapes and dtypes most sites send, and drop the others."""
        totals: dict[Signature, Arrays] = defaultdict(dict)
        senders: dict[Signature, list[str]] = defaultdict(list)
        for name, reply in replies:
            senders[signature := get_signature(reply.arrays)].append(name)
            totals[signature] = sum_sections([Section({}, totals[signature]), reply])
        if not senders:
            return {}
        majority, *others = sorted(senders, key=lambda signature: -len(senders[signature]))
        if others and len(senders[others[0]]) == len(senders[majority]):
            raise VedetteError(
                f"Sites {senders[majority][0]!r} and {senders[others[0]][0]!r} reply to "
                f"{query.name!r} with different shapes, and neither has a majority. Check that "
                "they run the same release.",
                ErrorCode.SITE_MISMATCH,
            )
        for name in (name for signature in others for name in senders[signature]):
            self._flag_invalid_reply(name, query, ReplyFault.INVALID_SHAPE)
        return totals[majority]

    def _sum_within_limit(
        self, query: Query, rule: Sum, limit: QuantileLimit, replies: Replies
    ) -> Arrays:
        """Sum histograms, then clip any whose quantile a minority of sites has raised too far."""
        settings = self._reported.settings
        site_quantiles: dict[str, Array] = {}

        def record_quantiles() -> Replies:
            for name, reply in replies:
                if {key: values.shape for key, values in reply.arrays.items()} == limit.shapes:
                    site_quantiles[name] = limit.estimate_for_site(reply.arrays, settings)
                yield name, reply

        total = self._sum_replies(query, rule, record_quantiles())
        apply_quantile_limit(total, site_quantiles, limit, self._reported)
        return total

    def _flag_invalid_reply(self, site_name: str, query: Query, fault: ReplyFault) -> None:
        self._reported.flag_site(site_name, f"its reply to {query.name!r} {fault}, and was dropped")


def apply_quantile_limit(
    total: Arrays,
    site_quantiles: Mapping[str, Array],
    limit: QuantileLimit,
    reported_counts: ReportedCounts,
) -> None:
    """Clip the summed histograms `total` in place, given the quantiles of each site alone."""
    if not (byzantine_count := get_byzantine_count(len(site_quantiles))):
        return
    trusted = np.sort(list(site_quantiles.values()), axis=0)[-byzantine_count - 1]
    bounds = _QUANTILE_MARGIN * trusted
    exceeded = np.flatnonzero(limit.estimate(total, reported_counts.settings) > bounds)
    for counts in total.values():
        for row in exceeded if counts.shape[-1] == len(limit.bin_values) else ():
            last_bin = np.searchsorted(limit.bin_values, bounds[row]) - 1
            _clip_histogram(np.atleast_2d(counts)[row], last_bin)
    for name, quantiles in site_quantiles.items():
        if excess_count := (quantiles > bounds)[exceeded].sum():
            subject = f"the shared {limit.name}"
            if len(bounds) > 1:  # Each has its own bound, so every site can exceed a few.
                subject = f"{excess_count} of the {len(bounds)} separate levels of {subject}"
            reported_counts.flag_site(
                name,
                f"its data would raise {subject} to over {_QUANTILE_MARGIN:g} times the other "
                "sites' value, so the global model uses that limit instead",
            )


def _clip_histogram(counts: Array, last_bin: np.intp) -> None:
    """Move all counts above `last_bin` into it."""
    counts[last_bin] = counts[last_bin:].sum()
    counts[last_bin + 1 :] = 0
