"""The layout of a histogram in the lanes of a secure sum: its sums in units, then its counts."""

import math

import numpy as np

from vedette.federation import lanes
from vedette.federation.reply_validation import Shapes
from vedette.models.boosted_trees.gradients import FIXED_POINT_SCALE, HISTOGRAM_UNIT
from vedette.section import Array, Arrays


def select_histogram_lane_count(total_weight: float) -> int:
    """Return the most lanes per word that hold any sum over rows of this total weight."""
    # A row's gradient is at most its weight, and rounding adds less than one unit.
    units_per_row = FIXED_POINT_SCALE // HISTOGRAM_UNIT + 1
    return lanes.select_lane_count(math.ceil(total_weight * units_per_row))


def get_packed_shapes(sums_shape: tuple[int, ...], lane_count: int) -> Shapes:
    return {"words": (lanes.count_words(_count_values(sums_shape), lane_count),)}


def pack_histograms(histograms: Arrays, lane_count: int) -> Arrays:
    """Pack "sums" and "counts". That is exact unless a site's weight is not an integer."""
    units = (histograms["sums"] + HISTOGRAM_UNIT // 2) // HISTOGRAM_UNIT
    return {"words": lanes.pack_lanes(np.append(units, histograms["counts"]), lane_count)}


def unpack_histograms(words: Array, sums_shape: tuple[int, ...], lane_count: int) -> Arrays:
    """Invert `pack_histograms`, given the sum of the sites' "words"."""
    values = lanes.unpack_lanes(words, lane_count, _count_values(sums_shape))
    units, counts = np.split(values, [math.prod(sums_shape)])
    return {
        "sums": HISTOGRAM_UNIT * units.reshape(sums_shape),
        "counts": counts.reshape(sums_shape[:2]),
    }


def _count_values(sums_shape: tuple[int, ...]) -> int:
    return math.prod(sums_shape) + math.prod(sums_shape[:2])
