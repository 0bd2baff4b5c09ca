"""The protection of the queries that have a `SummaryRule`, unless a privacy option is set."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
from pydantic import TypeAdapter, ValidationError

from vedette.config.settings import Settings
from vedette.federation.lanes import select_lane_count, unpack_lanes
from vedette.federation.protections.base import Protection
from vedette.federation.protections.robust.protection import apply_quantile_limit
from vedette.federation.protections.robust.site_weights import ReportedCounts
from vedette.federation.protections.sampling.roster import is_sampled
from vedette.federation.protections.secure.primitives import MIN_GROUP_SIZE
from vedette.federation.protections.summaries import site_sizes, sparse_sum
from vedette.federation.protections.summaries.sparse_sum import (
    SUM_OCCUPANCY,
    SUM_SUMMARY,
    Layout,
    RetainedSummary,
)
from vedette.federation.query import Query, Replies, Sum, SummaryRule
from vedette.federation.reply_validation import ReplyContext, check_finite, get_signature
from vedette.federation.site import Site
from vedette.federation.transport import ALL_SITES, Transport, TransportDecorator, is_empty_reply
from vedette.progress import logger
from vedette.section import Array, Arrays, Section, Sections

LAYOUT_KEY = "layout"
"""In the metadata of a reply that holds only figures, because the summary itself will be masked."""

_METHOD_SECTION = "disclosure"
_SUPPRESS, _MASK = Section({"is_masked": False}), Section({"is_masked": True})
_LIMIT_FIGURE = "limit_quantiles"
_MAX_ATTEMPT_COUNT = 3
_MAX_DENSE_BLOCK_COUNT = 32
"""Up to this size, masking every block costs fewer bytes than the keys of another secure sum."""
_LAYOUT_ADAPTER: TypeAdapter[Layout] = TypeAdapter(Layout)


class _DropoutError(Exception):
    """A site that sent figures is missing from a sum."""


class _InvalidSumError(Exception):
    """The message is a clause that says why the sum is not used."""


class PrivateSummaries(Protection):
    withholds_summaries = True
    queries = (SUM_OCCUPANCY, SUM_SUMMARY)
    request_sections = frozenset({_METHOD_SECTION})

    def wrap_sites(self, transport: Transport, sites: Sequence[Site]) -> Transport:
        return _WithholdingTransport(transport, sites)

    def wrap_coordinator(self, transport: Transport, reported_counts: ReportedCounts) -> Transport:
        return _SummingTransport(transport, reported_counts)

    def complete_request(self, sections: Sections) -> Sections:
        return {_METHOD_SECTION: _SUPPRESS} | sections


def get_summary_rule(query: Query) -> SummaryRule | None:
    """Return None for a query that is no summary, or that is always masked."""
    return None if query.requires_secure_sum else query.summary


class _WithholdingTransport(TransportDecorator):
    """The sites' half. A simulation's requests name no method, and get exact replies."""

    def __init__(self, inner: Transport, sites: Sequence[Site]) -> None:
        super().__init__(inner)
        self._sites = {site.name: site for site in sites}

    def send(
        self, query: Query, sections: Sections, site_names: Sequence[str] | None = None
    ) -> Replies:
        request = dict(sections)
        method = request.pop(_METHOD_SECTION, None)
        if method is None or not (rule := get_summary_rule(query)):
            return self._inner.send(query, request, site_names)
        if method.metadata == _MASK.metadata:
            return (
                (name, _retain_summary(self._sites[name], query, rule, reply.arrays))
                for name, reply in self._inner.send(query, request, site_names)
            )
        if not query.replay_on_reconnect:
            query = replace(query, execute=partial(_execute_without_small_classes, query))
        replies = self._inner.send(query, request, site_names)
        return (
            (name, Section(reply.metadata, rule.suppress(reply.arrays))) for name, reply in replies
        )


def _execute_without_small_classes(
    query: Query, sites: Sequence[Site], /, **sections: Section
) -> Replies:
    return query.execute([site.withhold_small_classes() for site in sites], **sections)


def _needs_figures(settings: Settings) -> bool:
    return ReportedCounts(settings).is_bounded


def _get_sum_rule(query: Query) -> Sum:
    """A masked `Breakdown` is a plain sum."""
    return query.aggregation if isinstance(query.aggregation, Sum) else Sum()


def _retain_summary(site: Site, query: Query, rule: SummaryRule, summary: Arrays) -> Section:
    """Store `summary` for its secure sum, and return the figures that bound it."""
    site.get_extension(RetainedSummary).store_summary(summary)
    figures = site_sizes.compute_sizes(summary, rule.size_axes)
    if _needs_figures(site.settings):
        if rule.check:
            figures |= rule.check.compute_figures(summary)
        if limit := _get_sum_rule(query).limit:
            figures[_LIMIT_FIGURE] = limit.estimate_for_site(summary, site.settings)
    return Section({LAYOUT_KEY: sparse_sum.describe_layout(summary)}, figures)


class _SummingTransport(TransportDecorator):
    """The coordinator's half. It yields a verified sum, or else each site's suppressed summary."""

    def __init__(self, inner: Transport, reported_counts: ReportedCounts) -> None:
        super().__init__(inner)
        self._reported = reported_counts
        self._warn_once = cache(logger.warning)

    def send(
        self, query: Query, sections: Sections, site_names: Sequence[str] | None = None
    ) -> Replies:
        if not (rule := get_summary_rule(query)):
            return self._inner.send(query, sections, site_names)
        site_count = len(self.site_names if site_names is None else site_names)
        self._reported.suppressing_site_counts[query.name] = 0
        if self._reported.has_capped_site(_get_sum_rule(query).weighted_by):
            self._warn_once(
                "A site that holds most of the rows is downweighted, and a weighted secure sum "
                "would disclose its cells. Each site sends those summaries unmasked, without cells "
                "of under 5 rows. If you trust every site, --aggregate mean masks them."
            )
        elif site_count >= MIN_GROUP_SIZE:
            try:
                totals = self._sum_with_retry(query, rule, sections, site_names)
                return ((name, Section({}, arrays)) for name, arrays in totals.items())
            except _InvalidSumError as error:
                self._warn_once(
                    f"The secure sum of {query.name!r} is not used, because {error}. Each site "
                    "sends that summary unmasked, without cells of under 5 rows."
                )
        self._reported.suppressing_site_counts[query.name] = site_count
        replies = self._inner.send(query, sections | {_METHOD_SECTION: _SUPPRESS}, site_names)
        return (
            (name, Section(reply.metadata, rule.restore(reply.arrays))) for name, reply in replies
        )

    def _sum_with_retry(
        self, query: Query, rule: SummaryRule, sections: Sections, site_names: Sequence[str] | None
    ) -> dict[str, Arrays]:
        """Require every site that sent figures, since one site can make another's reply fail."""
        aggregation, roster = _get_sum_rule(query), self._reported.roster
        for _ in range(_MAX_ATTEMPT_COUNT):
            replies = self._inner.send(query, sections | {_METHOD_SECTION: _MASK}, site_names)
            by_site = {name: reply for name, reply in replies if not is_empty_reply(reply)}
            has_changed = roster.record_responders(site_names or self.site_names, by_site)
            if has_changed and is_sampled(query):
                continue  # The retained summaries are of the previous sites' sample.
            layout = self._validate_figures(query, sections, by_site)
            try:
                total = self._sum_summaries(layout, list(by_site))
            except _DropoutError:
                continue
            context = ReplyContext(ALL_SITES, sections, self._reported, dict.fromkeys(by_site, 1))
            if query.validate_reply(Section({}, total), context):
                raise _InvalidSumError("it is out of range")
            arrays = {name: reply.arrays for name, reply in by_site.items()}
            if not rule.size_axes:
                return {ALL_SITES: self._apply_bounds(total, arrays, rule, aggregation)}
            if parts := site_sizes.apportion_sum(total, arrays, rule.size_axes):
                return parts
            raise _InvalidSumError("it does not have the sites' row counts")
        raise _InvalidSumError("a site's part of it is missing")

    def _validate_figures(
        self, query: Query, sections: Sections, by_site: Mapping[str, Section]
    ) -> Layout:
        """Return the summary's layout, on which all sites must agree."""
        if len(by_site) < MIN_GROUP_SIZE:
            raise _InvalidSumError(f"fewer than {MIN_GROUP_SIZE} sites replied")
        first = next(iter(by_site.values()))
        if any(
            (reply.metadata, get_signature(reply.arrays))
            != (first.metadata, get_signature(first.arrays))
            for reply in by_site.values()
        ):
            raise _InvalidSumError("the sites' summaries have different shapes")
        try:
            layout = _LAYOUT_ADAPTER.validate_python(first.metadata.get(LAYOUT_KEY))
        except ValidationError:
            raise _InvalidSumError("the summary's layout is invalid") from None
        for name, reply in by_site.items():
            coarse = {key: values for key, values in reply.arrays.items() if key in layout}
            context = ReplyContext(name, sections, self._reported)
            if check_finite(reply.arrays) or (
                coarse and query.validate_reply(Section({}, coarse), context)
            ):
                raise _InvalidSumError(f"the figures of site {name!r} are invalid")
        return layout

    def _sum_summaries(self, layout: Layout, site_names: list[str]) -> Arrays:
        """Return the sum of the summaries that `site_names` have retained."""
        block_count = sparse_sum.count_blocks(layout)
        is_filled, lane_count = np.ones(block_count, bool), 1
        try:
            if block_count > _MAX_DENSE_BLOCK_COUNT:
                lane_count = select_lane_count(len(site_names))
                total = self._sum_securely(SUM_OCCUPANCY, site_names, lane_count, is_filled[:0])
                is_filled = unpack_lanes(total["blocks"], lane_count, block_count) > 0
                lane_count = select_lane_count(int(total["max_count"].item()))
            total = self._sum_securely(SUM_SUMMARY, site_names, lane_count, is_filled)
            return sparse_sum.assemble_summary(total, layout, is_filled, lane_count)
        except KeyError, ValueError:
            raise _InvalidSumError("it does not have the summary's shape") from None

    def _sum_securely(
        self, query: Query, site_names: list[str], lane_count: int, is_filled: Array
    ) -> Arrays:
        packing = sparse_sum.create_packing(lane_count, is_filled)
        total = dict(self._inner.send(query, {"packing": packing}, site_names)).get(ALL_SITES)
        if total is None:
            raise _DropoutError
        return total.arrays

    def _apply_bounds(
        self, total: Arrays, figures: Mapping[str, Arrays], rule: SummaryRule, aggregation: Sum
    ) -> Arrays:
        if not _needs_figures(self._reported.settings):
            return total
        if rule.check:
            if (verified := rule.check.verify_sum(total, figures, self._reported)) is None:
                raise _InvalidSumError("it may be distorted by one site")
            total = verified
        if aggregation.limit:
            quantiles = {name: arrays[_LIMIT_FIGURE] for name, arrays in figures.items()}
            apply_quantile_limit(total, quantiles, aggregation.limit, self._reported)
        return total
