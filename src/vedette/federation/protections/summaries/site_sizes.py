"""Row counts by class, of which a site sends only the totals unmasked.

The coordinator weights and validates replies by each site's row counts. It gets counts that have
the site's true totals and the pooled class proportions, and that add up to the exact sum.
"""

import math
from collections.abc import Mapping

import numpy as np

from vedette.federation.protections.robust.site_weights import MAX_ROW_COUNT
from vedette.section import Array, Arrays

_SIZE_PREFIX = "size of "


def compute_sizes(summary: Arrays, size_axes: Mapping[str, int]) -> Arrays:
    """Return a site's figures. See `SummaryRule.size_axes`."""
    return {
        _SIZE_PREFIX + key: summary[key].reshape(math.prod(summary[key].shape[:count]), -1).sum(1)
        for key, count in size_axes.items()
    }


def apportion_sum(
    total: Arrays, figures: Mapping[str, Arrays], size_axes: Mapping[str, int]
) -> dict[str, Arrays] | None:
    """Divide `total` among the sites, or return None if it does not have their sizes.

    The first site gets the whole of each array that has no sizes.
    """
    parts = {name: {key: np.zeros_like(total[key]) for key in total} for name in sorted(figures)}
    parts[min(parts)] |= total
    for key, expected in zip(size_axes, compute_sizes(total, size_axes).values(), strict=True):
        sizes = np.array([figures[name].get(_SIZE_PREFIX + key, -1) for name in parts])
        is_valid = sizes.dtype == np.int64 and 0 <= sizes.min() <= sizes.max() <= MAX_ROW_COUNT
        if not (is_valid and np.array_equal(sizes.sum(axis=0), expected)):
            return None
        remaining = total[key].reshape(len(expected), -1)
        for part, site_sizes in zip(parts.values(), sizes, strict=True):
            counts = _scale_counts(remaining, site_sizes)
            part[key], remaining = counts.reshape(total[key].shape), remaining - counts
    return parts


def _scale_counts(counts: Array, sizes: Array) -> Array:
    """Scale each row of `counts` down to integers whose sum is its entry in `sizes`."""
    cumulative = counts.cumsum(axis=1).astype(object)  # The products can exceed 64 bits.
    scaled = cumulative * sizes.astype(object)[:, None] // np.maximum(cumulative[:, -1:], 1)
    return np.asarray(np.diff(scaled.astype(np.int64), prepend=0))
