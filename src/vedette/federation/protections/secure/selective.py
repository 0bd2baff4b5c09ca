"""Masks only the queries with `requires_secure_sum`, so the others keep their per-site bounds."""

from collections.abc import Sequence

from vedette.federation.protections.base import Protection
from vedette.federation.protections.robust.site_weights import ReportedCounts
from vedette.federation.protections.secure.protection import (
    MaskingTransport,
    SecureAggregation,
    UnmaskingTransport,
)
from vedette.federation.query import Query, Replies
from vedette.federation.site import Site
from vedette.federation.transport import ALL_SITES, Transport, TransportDecorator
from vedette.section import Section, Sections, sum_sections


class SecureSums(Protection):
    queries = SecureAggregation.queries
    request_sections = SecureAggregation.request_sections

    def wrap_sites(self, transport: Transport, sites: Sequence[Site]) -> Transport:
        return _SelectiveMasking(transport, sites)

    def wrap_coordinator(self, transport: Transport, reported_counts: ReportedCounts) -> Transport:
        return _SelectiveUnmasking(transport, reported_counts)


class SimulatedSecureSums(SecureSums):
    """Gives the coordinator the same sums without masks, whose cost is quadratic in the sites."""

    def wrap_coordinator(self, transport: Transport, reported_counts: ReportedCounts) -> Transport:
        return _SelectiveSummation(transport)


class _SelectiveMasking(MaskingTransport):
    """A networked site's `Responder` rejects a `requires_secure_sum` query without `shares`."""

    def send(
        self, query: Query, sections: Sections, site_names: Sequence[str] | None = None
    ) -> Replies:
        send = super().send if "shares" in sections else self._inner.send
        return send(query, sections, site_names)


class _SelectiveUnmasking(UnmaskingTransport):
    def send(
        self, query: Query, sections: Sections, site_names: Sequence[str] | None = None
    ) -> Replies:
        if query.requires_secure_sum:
            return super().send(query, sections, site_names)
        # Subtracting the remaining sites' suppressed replies from a sum could isolate a site too.
        sample = self._select_sample(query, self.site_names) if site_names is None else {}
        return self._inner.send(query, sections | sample, site_names)


class _SelectiveSummation(TransportDecorator):
    def send(
        self, query: Query, sections: Sections, site_names: Sequence[str] | None = None
    ) -> Replies:
        replies = self._inner.send(query, sections, site_names)
        if not query.requires_secure_sum:
            return replies
        total = sum_sections(reply for _, reply in replies)
        return iter([(ALL_SITES, Section({}, total))] if total else [])
