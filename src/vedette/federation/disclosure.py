"""What left a site and in which form, read from its sent log."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

from vedette.config.settings import Settings
from vedette.federation.protections.registry import has_privacy_option
from vedette.federation.protections.secure.primitives import is_maskable
from vedette.federation.protections.summaries.protection import (
    LAYOUT_KEY,
    PrivateSummaries,
    get_summary_rule,
)
from vedette.federation.protections.summaries.suppression import WITHHELD_RULE
from vedette.federation.query import GaussianRelease, Query, Sum
from vedette.section import Section

if TYPE_CHECKING:  # Its module needs the packages of a networked run.
    from vedette.federation.network.sent_log import SentLogEntry


class DisclosureForm(StrEnum):
    """In order from the most to the least that the coordinator can read."""

    EXACT = "exact"
    FIGURES = "figures"
    SUPPRESSED = "suppressed"
    NOISY = "noisy"
    MASKED = "masked"
    PROTOCOL = "protocol"


class Disclosure(NamedTuple):
    form: DisclosureForm
    request_name: str
    """Empty for the messages that have no content."""
    description: str
    message_count: int
    byte_count: int


_NO_CONTENT = DisclosureForm.PROTOCOL, "", "Greetings, acknowledgments and the shapes of summaries"


def list_disclosures(
    entries: Iterable[SentLogEntry], queries: Mapping[str, Query], settings: Settings
) -> list[Disclosure]:
    """Total every entry by its form and its request, in the order of first occurrence."""
    message_counts: Counter[tuple[DisclosureForm, str, str]] = Counter()
    byte_counts: Counter[tuple[DisclosureForm, str, str]] = Counter()
    summary_query = None
    for entry in entries:
        query = queries.get(entry.get("request", ""))
        if query and query.summary and LAYOUT_KEY in entry.get("facts", ()):
            summary_query = query
        key = _classify_entry(entry, query, summary_query, settings)
        message_counts[key] += 1
        byte_counts[key] += entry["bytes"]
    return [Disclosure(*key, count, byte_counts[key]) for key, count in message_counts.items()]


def _classify_entry(
    entry: SentLogEntry, query: Query | None, summary_query: Query | None, settings: Settings
) -> tuple[DisclosureForm, str, str]:
    """`summary_query` is the latest one whose reply the site retained for a secure sum."""
    if "note" in entry:
        return DisclosureForm.EXACT, "", "The reason for rejecting a request or leaving"
    if not (entry.get("facts") or entry.get("arrays")):
        return _NO_CONTENT
    if not query:
        return DisclosureForm.EXACT, entry["request"], "A reply in a run with other settings"
    if summary_query and query in PrivateSummaries.queries:
        return DisclosureForm.MASKED, summary_query.name, summary_query.description
    if query.summary and LAYOUT_KEY in entry["facts"]:
        if not entry["arrays"]:
            return _NO_CONTENT
        return DisclosureForm.FIGURES, query.name, ". ".join(describe_figures(query))
    form = get_disclosure_form(query, settings)
    if form == DisclosureForm.SUPPRESSED and query.summary is WITHHELD_RULE:
        return _NO_CONTENT
    return form, query.name, query.description


def get_disclosure_form(query: Query, settings: Settings) -> DisclosureForm:
    """Return the form of a networked site's reply, unless it holds only a summary's figures."""
    if query.is_opaque:
        return DisclosureForm.PROTOCOL
    if query.requires_secure_sum or (settings.secure_aggregation and is_maskable(query)):
        return DisclosureForm.MASKED
    if settings.privacy_epsilon and isinstance(query.privacy, GaussianRelease):
        return DisclosureForm.NOISY
    if query.omits_small_groups or (get_summary_rule(query) and not has_privacy_option(settings)):
        return DisclosureForm.SUPPRESSED
    return DisclosureForm.EXACT


def is_suppressed_reply(query: Query, reply: Section, settings: Settings) -> bool:
    has_summary = bool(reply.arrays) and LAYOUT_KEY not in reply.metadata
    return has_summary and get_disclosure_form(query, settings) == DisclosureForm.SUPPRESSED


def describe_figures(query: Query) -> Iterator[str]:
    """Yield what a site sends unmasked, in order to bound its part of a masked summary."""
    if query.summary and query.summary.size_axes:
        yield "The number of rows, without their classes"
    if query.summary and query.summary.check:
        yield query.summary.check.description
    if isinstance(query.aggregation, Sum) and query.aggregation.limit:
        yield f"The {query.aggregation.limit.name} that the site would set alone"
