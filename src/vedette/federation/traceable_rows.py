"""Keeps a secure sum from showing single rows of a known site.

A row is traceable if no other site in the sum names its class, or one of its category values. Such
rows have cells of their own, which masks do not hide, so their site sums them in groups. Every
row is traceable if the run differs from an earlier one at few sites. See `sampling.exact_runs`.
"""

from collections.abc import Callable

import numpy as np

from vedette.features import microaggregation
from vedette.features.encoders import encode_in_parallel
from vedette.features.schema import MIN_ROWS_TO_DISCLOSE, Records
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.section import Array


def find_grouped_rows(site: Site) -> Array:
    """Mark the traceable training rows, and enough others that each class has a whole group."""
    row_indices = site.get_row_indices(Split.TRAIN)
    is_grouped = np.zeros(len(site.row_classes), bool)
    is_grouped[row_indices] = site.find_traceable_rows()[row_indices]
    for class_index in np.unique(site.row_classes[is_grouped]):
        members = row_indices[site.row_classes[row_indices] == class_index]
        traceable_first = members[np.argsort(~is_grouped[members], kind="stable")]
        is_grouped[traceable_first[:MIN_ROWS_TO_DISCLOSE]] = True
    return is_grouped


def merge_traceable_values(site: Site) -> Site:
    """Return the site as secure sums of single columns describe it."""
    return _merge_by_class(site, microaggregation.merge_values)


def merge_traceable_rows(site: Site) -> Site:
    """Return the site as secure sums of products of columns describe it."""
    return _merge_by_class(site, microaggregation.merge_rows)


def _merge_by_class(site: Site, merge: Callable[[Records], Records]) -> Site:
    is_grouped = find_grouped_rows(site)
    if site.withheld:  # Some summaries include these rows, which a difference would isolate.
        is_grouped |= site.withheld.is_withheld & (site.row_splits == Split.TRAIN)
    if not is_grouped.any():
        return site
    view = site.with_resources(site.resources)
    view.records = records = Records(*map(np.copy, site.records))
    for class_index in np.unique(site.row_classes[is_grouped]):
        row_indices = np.flatnonzero(is_grouped & (site.row_classes == class_index))
        for values, merged in zip(records, merge(records.take_rows(row_indices)), strict=True):
            values[row_indices] = merged
    if hasattr(site, "encoder"):
        view.inputs = encode_in_parallel(site.encoder, records)
    return view
