"""`Protection`: a transform of replies, with one half at the sites and one at the coordinator."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from vedette.config.settings import Settings
from vedette.errors import ErrorCode, InputError
from vedette.federation.protections.robust.site_weights import ReportedCounts
from vedette.federation.query import Query
from vedette.federation.site import Site
from vedette.federation.transport import Transport
from vedette.scoring.fusion import Fusion
from vedette.section import Arrays, Sections

if TYPE_CHECKING:
    from vedette.federation.coordinator import Federation


class Protection:
    """Every hook does nothing by default."""

    adds_noise: ClassVar[bool] = False
    masks_replies: ClassVar[bool] = False
    withholds_summaries: ClassVar[bool] = False
    samples_rows: ClassVar[bool] = False
    min_site_count: ClassVar[int] = 1
    queries: ClassVar[tuple[Query, ...]] = ()
    """The protection's own protocol, if it has one."""
    request_sections: ClassVar[frozenset[str]] = frozenset()
    """The sections that the coordinator's half adds to a request, and the sites' half removes."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def check_support(self, queries: Collection[Query], site_count: int | None) -> None:
        """Raise `InputError` if the run cannot be protected. A site does not know `site_count`."""

    def supports_query(self, query: Query) -> bool:
        return True

    def complete_request(self, sections: Sections) -> Sections:
        """At a networked site: add safe defaults for `request_sections` that `sections` lacks."""
        return sections

    def wrap_sites(self, transport: Transport, sites: Sequence[Site]) -> Transport:
        """Return `transport` with the half that processes each reply before it leaves a site."""
        return transport

    def restore_before_preparation(
        self, sites: Sequence[Site], load_checkpoint: Callable[[], Sections | None]
    ) -> None:
        """Restore site state that the preparation, which a resumed simulation repeats, needs."""

    def wrap_coordinator(self, transport: Transport, reported_counts: ReportedCounts) -> Transport:
        """Return `transport` with the half that processes the replies or their sum."""
        return transport

    def estimate_input_moments(self, federation: Federation, input_count: int) -> Arrays | None:
        """Replace the exact moments of all encoded rows, or return None."""
        return None

    def estimate_normal_moments(
        self, federation: Federation, input_moments: Arrays
    ) -> Arrays | None:
        """Replace the exact second moments of the normal rows, or return None."""
        return None

    def select_fusions(self, candidates: list[Fusion]) -> list[Fusion]:
        """Return the score fusions to evaluate, best first."""
        return candidates

    def get_metrics(self) -> dict[str, Any]:
        """Return this protection's entries in `metrics.json`."""
        return {}

    def describe_result(self, metrics: Mapping[str, Any]) -> Iterator[str]:
        """Yield notes for the user on a finished run."""
        return iter(())


def reject_conflicts(flag: str, conflicts: Mapping[str, object]) -> None:
    """Raise `InputError` with the first reason in `conflicts` whose value is true."""
    for reason, applies in conflicts.items():
        if applies:
            raise InputError(
                f"{flag} cannot be used here: {reason}.", ErrorCode.CONFLICTING_OPTIONS
            )
