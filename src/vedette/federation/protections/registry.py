"""The ordered list of a run's protections. No other module reads their settings."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vedette.config.settings import Settings
from vedette.federation.protections.base import Protection
from vedette.federation.protections.privacy.protection import DifferentialPrivacy
from vedette.federation.protections.robust.protection import RobustAggregation
from vedette.federation.protections.robust.site_weights import ReportedCounts
from vedette.federation.protections.sampling.protection import RowSampling
from vedette.federation.protections.secure.protection import SecureAggregation
from vedette.federation.protections.secure.selective import SecureSums, SimulatedSecureSums
from vedette.federation.protections.summaries.protection import PrivateSummaries
from vedette.federation.queries.preparation import aggregate_moments
from vedette.federation.query import Query
from vedette.federation.site import Site
from vedette.federation.transport import Transport
from vedette.scoring.fusion import Fusion
from vedette.section import Arrays, Sections

if TYPE_CHECKING:
    from vedette.federation.coordinator import Federation


class ProtectionChain:
    """Applies protections in order at a site, and in reverse order at the coordinator."""

    def __init__(self, protections: Sequence[Protection]) -> None:
        self._protections = protections
        self.adds_noise = any(protection.adds_noise for protection in protections)
        self.masks_replies = any(protection.masks_replies for protection in protections)
        self.withholds_summaries = any(p.withholds_summaries for p in protections)
        self.samples_rows = any(protection.samples_rows for protection in protections)
        self.min_site_count = max(protection.min_site_count for protection in protections)
        self.queries = [query for protection in protections for query in protection.queries]
        self.request_sections = {name for p in protections for name in p.request_sections}

    def check_support(self, queries: Collection[Query], site_count: int | None) -> None:
        for protection in self._protections:
            protection.check_support(queries, site_count)

    def supports_query(self, query: Query) -> bool:
        return all(protection.supports_query(query) for protection in self._protections)

    def complete_request(self, sections: Sections) -> Sections:
        for protection in self._protections:
            sections = protection.complete_request(sections)
        return sections

    def wrap_sites(self, transport: Transport, sites: Sequence[Site]) -> Transport:
        for protection in self._protections:
            transport = protection.wrap_sites(transport, sites)
        return transport

    def restore_before_preparation(
        self, sites: Sequence[Site], load_checkpoint: Callable[[], Sections | None]
    ) -> None:
        for protection in self._protections:
            protection.restore_before_preparation(sites, load_checkpoint)

    def wrap_coordinator(self, transport: Transport, reported_counts: ReportedCounts) -> Transport:
        for protection in reversed(self._protections):
            transport = protection.wrap_coordinator(transport, reported_counts)
        return transport

    def estimate_input_moments(self, federation: Federation, input_count: int) -> Arrays:
        for protection in self._protections:
            if moments := protection.estimate_input_moments(federation, input_count):
                return moments
        return aggregate_moments(federation)

    def estimate_normal_moments(self, federation: Federation, input_moments: Arrays) -> Arrays:
        for protection in self._protections:
            if moments := protection.estimate_normal_moments(federation, input_moments):
                return moments
        return aggregate_moments(federation, normal_pairs=True)

    def select_fusions(self, candidates: list[Fusion]) -> list[Fusion]:
        for protection in self._protections:
            candidates = protection.select_fusions(candidates)
        return candidates

    def get_metrics(self) -> dict[str, Any]:
        entries = (protection.get_metrics().items() for protection in self._protections)
        return {key: value for items in entries for key, value in items}

    def describe_result(self, metrics: Mapping[str, Any]) -> Iterator[str]:
        for protection in self._protections:
            yield from protection.describe_result(metrics)


def has_secure_sums(settings: Settings) -> bool:
    """Return True if the run's algorithm has a query that is masked by default."""
    queries = settings.create_model().list_queries(settings)
    return any(query.requires_secure_sum for query in queries)


def has_privacy_option(settings: Settings) -> bool:
    return bool(settings.privacy_epsilon or settings.secure_aggregation)


def create_protections(settings: Settings, is_simulated: bool = False) -> ProtectionChain:
    """Sites add noise and then masks. The coordinator unmasks, validates and then denoises."""
    secure_sums_type = SimulatedSecureSums if is_simulated else SecureSums
    # Noise or masks already protect every reply, and nothing leaves a simulated site.
    withholds_summaries = not (is_simulated or has_privacy_option(settings))
    enabled: dict[type[Protection], object] = {
        RowSampling: not (is_simulated or settings.privacy_epsilon),
        DifferentialPrivacy: settings.privacy_epsilon,
        RobustAggregation: True,
        SecureAggregation: settings.secure_aggregation,
        PrivateSummaries: withholds_summaries,
        secure_sums_type: not settings.secure_aggregation,
    }
    return ProtectionChain([protection(settings) for protection, on in enabled.items() if on])
