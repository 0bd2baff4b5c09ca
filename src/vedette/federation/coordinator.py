"""`Federation`: the coordinator's view of the sites. It sees messages and never rows."""

from collections.abc import Iterable, Sequence

from vedette.config.settings import Settings
from vedette.federation.protections.registry import create_protections
from vedette.federation.protections.robust.site_weights import ReportedCounts
from vedette.federation.protections.sampling.roster import Roster
from vedette.federation.protections.secure.masker import OFFER_KEYS
from vedette.federation.protections.secure.primitives import MIN_GROUP_SIZE
from vedette.federation.queries.registry import index_queries
from vedette.federation.query import Query, Replies
from vedette.federation.transport import ResponderTracker, Transport
from vedette.section import Arrays, Section, Sections, sum_sections


class Federation:
    """Sends the run's queries through its protections."""

    def __init__(
        self,
        transport: Transport,
        settings: Settings,
        domain_queries: Iterable[Query] = (),
        *,
        is_simulated: bool = False,
        roster: Roster | None = None,
    ) -> None:
        """`roster` has the sites of any earlier sums of the same rows."""
        self.settings, self.model = settings, settings.create_model()
        self.is_simulated = is_simulated
        self.protections = create_protections(settings, is_simulated)
        self.queries = index_queries(settings, domain_queries, self.protections.queries)
        self.protections.check_support(self.queries.values(), len(transport.site_names))
        self.roster = roster or Roster()
        self.roster.is_enabled = self.roster.has_traceable_rows = self.protections.samples_rows
        self.reported_counts = ReportedCounts(settings, self.protections.adds_noise, self.roster)
        self.responders: set[str] = set()
        """The sites that have replied since the current round began."""
        self.transport = self.protections.wrap_coordinator(
            ResponderTracker(transport, self.responders), self.reported_counts
        )

    @property
    def site_names(self) -> Sequence[str]:
        return self.transport.site_names

    @property
    def is_masked(self) -> bool:
        """True if the coordinator sees only sums over sites."""
        return self.protections.masks_replies

    @property
    def is_noisy(self) -> bool:
        """True if replies carry privacy noise, and each query has a limited number of uses."""
        return self.protections.adds_noise

    @property
    def is_local(self) -> bool:
        """True if the only site is in this process, so that there is nobody to hide rows from."""
        return self.is_simulated and len(self.site_names) == 1

    def supports_secure_sum(self) -> bool:
        """Return True if enough sites respond now for a query with `requires_secure_sum`."""
        if self.is_simulated or len(self.site_names) < MIN_GROUP_SIZE:
            return len(self.site_names) >= MIN_GROUP_SIZE
        offers = self.broadcast(OFFER_KEYS)
        self.roster.record_responders(self.site_names, offers)
        return len(offers) >= MIN_GROUP_SIZE

    def supports_query(self, query: Query) -> bool:
        """Return False for a skippable query that a protection rules out."""
        return self.protections.supports_query(self.queries[query.name])

    def send(
        self, query: Query, sections: Sections, site_names: Sequence[str] | None = None
    ) -> Replies:
        """Send a request to `site_names`, or to all sites. An undeclared query is a `KeyError`."""
        return self.transport.send(self.queries[query.name], sections, site_names)

    def broadcast(self, query: Query, /, **sections: Section) -> dict[str, Section]:
        """Return each site's reply, in the order of `site_names`."""
        replies = dict(self.send(query, sections))
        return {name: replies[name] for name in self.site_names if name in replies} or replies

    def aggregate(self, query: Query, /, **sections: Section) -> Arrays:
        """Return the sum of the sites' replies."""
        return sum_sections(reply for _, reply in self.send(query, sections))
