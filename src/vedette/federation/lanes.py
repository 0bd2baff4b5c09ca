"""Packs small integers into the signed lanes of a secure sum's words, which cannot be compressed.

A word is the sum of its shifted lanes modulo 2**64, so the sites' words sum to the packed total.
"""

import math

import numpy as np

from vedette.section import Array

MAX_LANE_COUNT = 32
_WORD_BITS = 64


def select_lane_count(max_magnitude: int) -> int:
    """Return the most lanes per word that hold any total from -`max_magnitude` to it."""
    return min(max(_WORD_BITS // (max_magnitude.bit_length() + 1), 1), MAX_LANE_COUNT)


def count_words(value_count: int, lane_count: int) -> int:
    return math.ceil(value_count / lane_count)


def pack_lanes(values: Array, lane_count: int) -> Array:
    """Return int64 words. Only the total must fit its lanes, and not each site's `values`."""
    lanes = np.pad(values.ravel().astype(np.int64), (0, -values.size % lane_count))
    return np.asarray((lanes.reshape(lane_count, -1) << _get_shifts(lane_count)).sum(axis=0))


def unpack_lanes(words: Array, lane_count: int, value_count: int) -> Array:
    """Invert `pack_lanes`. Raise `ValueError` unless `words` holds `value_count` values."""
    if words.dtype != np.int64 or words.shape != (count_words(value_count, lane_count),):
        raise ValueError(f"expected the int64 words of {value_count} values")
    shifts, unused_bits = _get_shifts(lane_count), _WORD_BITS - _WORD_BITS // lane_count
    # A negative lane has borrowed from the next one, so round to the nearest multiple.
    halves = (1 << shifts) >> 1
    lanes: Array = (words + halves >> shifts) << unused_bits >> unused_bits
    return lanes.ravel()[:value_count]


def _get_shifts(lane_count: int) -> Array:
    return _WORD_BITS // lane_count * np.arange(lane_count)[:, None]
