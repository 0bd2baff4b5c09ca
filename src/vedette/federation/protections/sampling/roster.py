"""The coordinator's record of the sites in a run's secure sums, which selects the sample."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from vedette.features.buckets import compute_stable_hash
from vedette.federation.protections.secure.primitives import MIN_GROUP_SIZE
from vedette.federation.query import Query
from vedette.federation.site import OMITTED_FRACTION, UNLISTED_SITE_COUNT
from vedette.progress import format_names, logger
from vedette.section import Section, Sections

SAMPLE_SECTION = "sample"


def is_sampled(query: Query) -> bool:
    """Return True if `query` sums a site's labeled rows, and leaves the site unchanged."""
    is_protected = query.summary or query.requires_secure_sum or query.omits_small_groups
    # Verdicts and retained summaries are not rows, and require no earlier query.
    reads_rows = bool(query.requires) and not query.replay_on_reconnect
    return bool(is_protected or query.follows_sums) and reads_rows


@dataclass
class Roster:
    is_enabled: bool = False
    """False if the replies are noisy or never leave the process."""
    register_exact_run: Callable[[Mapping[str, int]], str | None] = lambda row_counts: None
    """See `exact_runs`."""
    has_traceable_rows: bool = False
    """The preparation finds out. A resumed networked run assumes that there are some."""
    exact_sites: frozenset[str] = frozenset()
    """The only set of sites whose sums hold all their rows. Empty before the first sum."""
    has_sampled: bool = False
    notes: list[str] = field(default_factory=list)
    """For the user: why sums were not exact."""
    _absent_sites: set[str] = field(default_factory=set)

    def add_note(self, note: str) -> None:
        if note not in self.notes:  # A preparation can be repeated.
            self.notes.append(note)
            logger.warning(note)

    def record_sum(self, members: Collection[str]) -> None:
        """Call it before a sum can be unmasked."""
        self.exact_sites = self.exact_sites or frozenset(members)

    def record_responders(self, requested: Collection[str], responders: Collection[str]) -> bool:
        """Return True if a site has left or returned."""
        previous = self._absent_sites
        self._absent_sites = {*previous, *requested} - {*responders}
        return self._absent_sites != previous

    def select_sample(self, members: Collection[str], requested: Collection[str]) -> Sections:
        """Return the section to add to a request, or none if the sites use all their rows.

        A caller that requests only some `members` must omit at least a secure sum's site count.
        """
        changed = self.exact_sites ^ ({*members} - self._absent_sites)
        if not (self.is_enabled and self.exact_sites and changed):
            return {}
        if not self.has_sampled:
            self.has_sampled = True
            self.add_note(
                f"Sites have left or joined: {format_names(sorted(changed))}. So that comparing "
                "sums isolates no site, the sums and the row counts now omit a secret "
                f"{OMITTED_FRACTION:.0%} of each site's rows."
            )
        present = {*requested} - self._absent_sites
        key = str(compute_stable_hash(*sorted(present)))
        absent_count = len(self.exact_sites - present)
        if len(self.exact_sites) < MIN_GROUP_SIZE:  # Their names were not counted.
            absent_count = UNLISTED_SITE_COUNT
        return {SAMPLE_SECTION: Section({"key": key, "absent_count": absent_count})}
