"""A compact record of the last interval of millions of channels, to select the few worth keeping.

On a large network, more channels are active between two calls of a slow beacon than the beacon
detector has entries. It is not saved across restarts, since a few calls restore it.
"""

import numpy as np

from vedette.kernels.cpu_cache import prefetch_rows
from vedette.kernels.jit import inline_subroutine, subroutine
from vedette.section import Array

CAPACITY = 1 << 22
MAX_REGULAR_COUNT = 16

_WAY_COUNT = 4
_MIN_INTERVAL_SECONDS = 2
_MIN_INTERVAL_FRACTION = 0.05
"""A connection that follows sooner than this part of the last interval is of the same call."""
_MAX_INTERVAL_RATIO = 3.2
"""Between consecutive intervals, with 50% jitter."""
_ENTRY = np.dtype([("time", "u4"), ("interval", "f4"), ("tag", "u2"), ("regular_count", "u2")])


def create_interval_screen() -> Array:
    return np.zeros(CAPACITY, _ENTRY)


@subroutine
def screen_call(screen: Array, key: np.uint64, start_time: float) -> tuple[int, float]:
    """Record a call. Return how many of the channel's last intervals are similar, and the last."""
    tag, time = np.uint16(key >> np.uint64(48)), np.uint32(np.int64(start_time))
    first_slot = _get_first_slot(screen, key)
    oldest_slot = first_slot
    for slot in range(first_slot, first_slot + _WAY_COUNT):
        entry = screen[slot]
        if entry.tag == tag and entry.time:
            interval = float(time) - float(entry.time)
            if interval >= max(_MIN_INTERVAL_SECONDS, _MIN_INTERVAL_FRACTION * entry.interval):
                ratio = max(interval / entry.interval, entry.interval / interval)
                regular_count = entry.regular_count + 1 if ratio <= _MAX_INTERVAL_RATIO else 1
                entry.regular_count = min(regular_count, MAX_REGULAR_COUNT)
                entry.time, entry.interval = time, interval
            return entry.regular_count, entry.interval
        if entry.time < screen[oldest_slot].time:
            oldest_slot = slot
    entry = screen[oldest_slot]
    entry.time, entry.interval, entry.tag, entry.regular_count = time, 0, tag, 0
    return 0, 0.0


@inline_subroutine
def prefetch_call(screen: Array, key: np.uint64) -> None:
    prefetch_rows(screen, _get_first_slot(screen, key), _WAY_COUNT)


@inline_subroutine
def _get_first_slot(screen: Array, key: np.uint64) -> int:
    return int(np.int64(key & np.uint64(len(screen) - _WAY_COUNT)))
