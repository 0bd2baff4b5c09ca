"""The query from which each site learns which of its rows are traceable. See `traceable_rows`."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

import numpy as np

from vedette.features.schema import lookup_codes
from vedette.federation.protections.secure.primitives import MIN_GROUP_SIZE, count_groups
from vedette.federation.queries.preparation.rows import SET_LABELS
from vedette.federation.query import NoReply, Query, Unsupported, execute_per_site
from vedette.federation.reply_validation import expect_empty_reply
from vedette.federation.request_validation import (
    RequestContext,
    RequestValidator,
    expect_sections,
    require_valid,
)
from vedette.federation.site import UNLISTED_SITE_COUNT, Site
from vedette.section import Section

if TYPE_CHECKING:
    from vedette.federation.coordinator import Federation

type SiteCounts = Mapping[str, int]
"""By class name or category value, the number of sites that name it."""


def _set_site_counts(site: Site, classes: Section, values: Section) -> Section:
    by_class = [classes.metadata.get(name, UNLISTED_SITE_COUNT) for name in site.labels.classes]
    counts = np.minimum(site.row_site_counts, np.array(by_class, np.int32)[site.row_classes])
    for name, by_value in values.metadata.items():
        column = site.dataset.get_category(name)
        counts = np.minimum(counts, lookup_codes(column, by_value, UNLISTED_SITE_COUNT))
    site.row_site_counts = counts
    return Section()


def expect_site_counts(
    require_columns: Callable[[RequestContext, Collection[str]], None],
) -> RequestValidator:
    """Return the request's validator. `require_columns` raises for a column that is not shared."""

    def validate_values(context: RequestContext, values: Section) -> None:
        require_columns(context, values.metadata)
        for counts in values.metadata.values():
            _validate_counts(counts)

    return expect_sections(
        classes=lambda context, classes: _validate_counts(classes.metadata), values=validate_values
    )


def _validate_counts(counts: SiteCounts) -> None:
    is_valid = all(type(n) is int and 0 < n < UNLISTED_SITE_COUNT for n in counts.values())
    require_valid(is_valid, "its site counts are out of range")


SET_SITE_COUNTS = Query(
    name="set_site_counts",
    description="Nothing",
    execute=execute_per_site(_set_site_counts),
    validate_request=expect_site_counts(RequestContext.require_columns),
    validate_reply=expect_empty_reply,
    aggregation=NoReply(),
    privacy=Unsupported("noise hides each row in a sum", is_skippable=True),
    requires=(SET_LABELS,),
    replay_on_reconnect=True,
)


def send_class_site_counts(federation: Federation, counts: SiteCounts) -> None:
    """Call it after `SET_LABELS`, and before `send_value_site_counts`."""
    roster, reported = federation.roster, federation.reported_counts.labeled_row_counts
    roster.has_traceable_rows = False
    if not _has_secure_sums(federation):
        return
    row_counts = {name: reported.get(name, 0) for name in federation.site_names}
    if reason := roster.register_exact_run(row_counts):
        counts = dict.fromkeys(counts, 1)
        roster.add_note(f"The sites sum all rows in groups of 5, which costs accuracy. {reason}")
    elif 1 in counts.values():
        roster.add_note(
            "Masks would not hide whose rows a class has if only one site names it, so such a "
            "class is summed only in groups of 5 rows."
        )
    _send_counts(federation, _select_counts(federation, counts), by_column={})


def send_value_site_counts(federation: Federation, by_column: Mapping[str, SiteCounts]) -> None:
    if _has_secure_sums(federation):
        selected = {name: _select_counts(federation, counts) for name, counts in by_column.items()}
        _send_counts(federation, by_class={}, by_column=selected)


def _send_counts(
    federation: Federation, by_class: dict[str, int], by_column: dict[str, dict[str, int]]
) -> None:
    counts = [count for by_name in (by_class, *by_column.values()) for count in by_name.values()]
    if counts:
        federation.roster.has_traceable_rows |= 1 in counts
        federation.broadcast(SET_SITE_COUNTS, classes=Section(by_class), values=Section(by_column))


def _has_secure_sums(federation: Federation) -> bool:
    return federation.roster.is_enabled and len(federation.site_names) >= MIN_GROUP_SIZE


def _select_counts(federation: Federation, counts: SiteCounts) -> dict[str, int]:
    """Omit the names that every site has, which no change of sites makes traceable."""
    site_count = len(federation.site_names)
    # A large federation has a sum for each group of sites, and a name's other sites may be in any.
    outside_count = site_count - site_count // count_groups(site_count)
    return {name: max(n - outside_count, 1) for name, n in counts.items() if n < site_count}
