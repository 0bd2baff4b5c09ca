"""Selects the rows that a site sums. The coordinator's transports add the `Roster`'s section."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from vedette.federation.protections.base import Protection
from vedette.federation.protections.sampling.roster import SAMPLE_SECTION, is_sampled
from vedette.federation.query import Query, Replies
from vedette.federation.site import Site
from vedette.federation.transport import Transport, TransportDecorator
from vedette.section import Section, Sections


class RowSampling(Protection):
    samples_rows = True
    request_sections = frozenset({SAMPLE_SECTION})

    def wrap_sites(self, transport: Transport, sites: Sequence[Site]) -> Transport:
        return _SamplingTransport(transport)


class _SamplingTransport(TransportDecorator):
    """Executes sums on each site's sample, and without the federation's rare classes."""

    def __init__(self, inner: Transport) -> None:
        super().__init__(inner)
        self._sample: dict[str, Any] = {}
        self._views: dict[str, Site] = {}
        """The sites under `_sample`, which cache what the algorithm derives from their rows."""

    def send(
        self, query: Query, sections: Sections, site_names: Sequence[str] | None = None
    ) -> Replies:
        request = dict(sections)
        sample = request.pop(SAMPLE_SECTION, Section()).metadata
        if query.replay_on_reconnect:
            self._views.clear()
        if is_sampled(query):
            if sample != self._sample:
                self._sample, self._views = sample, {}
            query = replace(query, execute=partial(self._execute_on_views, query))
        return self._inner.send(query, request, site_names)

    def _execute_on_views(
        self, query: Query, sites: Sequence[Site], /, **sections: Section
    ) -> Replies:
        for site in sites:
            if site.name not in self._views:
                self._views[site.name] = self._select_rows(site).withhold_rare_classes()
        return query.execute([self._views[site.name] for site in sites], **sections)

    def _select_rows(self, site: Site) -> Site:
        key = self._sample.get("key")
        if key in (None, site.sample_key):
            return site
        return site.sample_rows(str(key), int(self._sample.get("absent_count", 0)))
