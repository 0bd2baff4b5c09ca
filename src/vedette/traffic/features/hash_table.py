"""Key hashing, and a fixed-size set-associative hash table that evicts its least useful entry."""

from typing import NamedTuple

import numpy as np

from vedette.kernels.cpu_cache import prefetch_rows
from vedette.kernels.hashing import mix_bits
from vedette.kernels.jit import inline_subroutine, kernel, subroutine
from vedette.section import Array

_WAY_COUNT = 4
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_KEY, _PRIORITY = range(2)

type Word = np.uint64 | int


class FixedHashTable(NamedTuple):
    tags: Array
    """uint64 [slots, 2]: the key, and the flow number until which the entry is worth retaining."""
    values: Array
    """float64 [slots, values]."""

    @classmethod
    def create_empty(cls, slot_count: int, value_count: int) -> FixedHashTable:
        """Allocate a table. `slot_count` must be a power of two."""
        return cls(np.zeros((slot_count, 2), np.uint64), np.zeros((slot_count, value_count)))

    def list_occupied_slots(self) -> Array:
        return np.flatnonzero(self.tags[:, _PRIORITY]).astype(np.int32)


@subroutine
def combine_hashes(first: Word, second: Word) -> np.uint64:
    """Return the hash of an ordered pair."""
    return np.uint64(mix_bits(np.uint64(first) * _GOLDEN_GAMMA + np.uint64(second) + np.uint64(1)))


@kernel
def hash_rows(words: Array) -> Array:
    """Return one key for each row of the uint64 matrix `words`."""
    keys = np.zeros(len(words), np.uint64)
    for row in range(len(words)):
        for word in words[row]:
            keys[row] = combine_hashes(keys[row], word)
    return keys


@inline_subroutine
def find_or_insert_slot(table: FixedHashTable, key: np.uint64, flow_number: int) -> int:
    """Return the slot of `key`. Its values are zeros if the key is new or was evicted."""
    tags, values = table
    slot = select_slot(table, key)
    if tags[slot, _KEY] == key:
        # An entry that was used twice survives a flood of hosts that each occur once.
        tags[slot, _PRIORITY] = flow_number + 64 * len(tags)
        return slot
    tags[slot, _KEY] = key
    tags[slot, _PRIORITY] = flow_number
    for index in range(values.shape[1]):
        values[slot, index] = 0
    return slot


@inline_subroutine
def select_slot(table: FixedHashTable, key: np.uint64) -> int:
    """Return the slot of `key`, or else the slot that inserting it would evict."""
    tags = table.tags
    first_slot = _get_first_slot(table, key)
    evicted_slot = first_slot
    for slot in range(first_slot, first_slot + _WAY_COUNT):
        if tags[slot, _KEY] == key:
            return slot
        if tags[slot, _PRIORITY] < tags[evicted_slot, _PRIORITY]:
            evicted_slot = slot
    return evicted_slot


@inline_subroutine
def find_slot(table: FixedHashTable, key: np.uint64) -> int:
    """Return the slot of `key`, or the number of slots if it is absent."""
    first_slot = _get_first_slot(table, key)
    for slot in range(first_slot, first_slot + _WAY_COUNT):
        if table.tags[slot, _KEY] == key:
            return slot
    return len(table.tags)


@subroutine
def restore_slot(table: FixedHashTable, key: np.uint64, priority: np.uint64) -> int:
    """Insert `key` with its saved `priority`, and return its slot."""
    slot = find_or_insert_slot(table, key, 0)
    table.tags[slot, _PRIORITY] = priority
    return slot


@inline_subroutine
def prefetch_set(table: FixedHashTable, key: np.uint64, slot_values: Array) -> None:
    """Prefetch the tags of the set that `key` maps to, and its first row of `slot_values`."""
    first_slot = _get_first_slot(table, key)
    prefetch_rows(table.tags, first_slot, _WAY_COUNT)
    prefetch_rows(slot_values, first_slot, 1)


@subroutine
def _get_first_slot(table: FixedHashTable, key: np.uint64) -> int:
    """Return the first slot of the set that `key` maps to."""
    return int(np.int64(key & np.uint64(len(table.tags) // _WAY_COUNT - 1))) * _WAY_COUNT
