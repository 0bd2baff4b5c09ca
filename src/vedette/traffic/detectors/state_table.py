"""Fixed-size tables of NumPy records, which bound the memory of every detector.

Kernels update a table one event at a time, so results do not depend on how events are batched.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from vedette.durations import DAY
from vedette.kernels.cpu_cache import prefetch_rows
from vedette.kernels.jit import inline_subroutine, kernel, subroutine
from vedette.kernels.records import copy_record
from vedette.section import Array, Arrays
from vedette.traffic.features.addresses import encode_addresses
from vedette.traffic.features.hash_table import (
    FixedHashTable,
    Word,
    combine_hashes,
    find_or_insert_slot,
    find_slot,
    hash_rows,
    prefetch_set,
    restore_slot,
    select_slot,
)
from vedette.traffic.string_dictionary import encode_dictionary

type Record = Any
"""An element of a structured array in a kernel, and a named tuple outside one."""

EPISODE_GAP_SECONDS = DAY
"""After this long without an event, an entry counts its events from zero again."""

_REPORT_GROWTH = 1.1
_PREFETCH_DISTANCE = 4
_MAX_CACHED_ENTRY_COUNT = 1 << 13
"""So few entries stay in the CPU's cache, and prefetching them only costs time."""
_COUNTERS = np.dtype(
    [
        ("entry_count", "i8"),  # The records in use, excluding the blank one.
        ("lookup_count", "i8"),  # The clock by which entries age.
        ("eviction_count", "i8"),  # Since the start of this process.
    ],
    align=True,
)
_EPISODE_FIELDS = {
    "event_count": "i8",
    "first_seen": "f8",
    "last_seen": "f8",
    "reported_level": "f8",
    "reported_count": "i8",
}


class StateTable(NamedTuple):
    """When it is full, a new key evicts a rarely used one."""

    slots: FixedHashTable
    entry_indices: Array
    """For each slot, and then for an absent key. It is 0 for a slot that was never used."""
    entries: Array
    """A blank record, then the others in order of first use, so that few keys touch few pages."""
    counters: Record
    """One `_COUNTERS` record. Each further array would slow the compilation of every kernel."""


class TriggerBuffer(NamedTuple):
    """The rows at which a kernel found evidence worth scoring, with a copy of each entry."""

    length: Array
    row_indices: Array
    entries: Array


def create_state_table(capacity: int, **field_types: Any) -> StateTable:
    """Create a table of records with `key`, `updated_at` and these fields.

    `capacity` must be a power of two.
    """
    dtype = np.dtype([("key", "u8"), ("updated_at", "f8"), *field_types.items()], align=True)
    slots = FixedHashTable.create_empty(capacity, 0)
    indices, entries = np.zeros(capacity + 1, np.uint32), np.zeros(capacity + 1, dtype)
    return StateTable(slots, indices, entries, np.zeros(1, _COUNTERS).view(np.recarray)[0])


def create_episode_table(capacity: int, **field_types: Any) -> StateTable:
    """Create a table whose entries count events with `count_event`, and can become findings."""
    return create_state_table(capacity, **_EPISODE_FIELDS, **field_types)


def create_trigger_buffer(table: StateTable, capacity: int) -> TriggerBuffer:
    entries = np.empty(capacity, table.entries.dtype)
    return TriggerBuffer(np.zeros(1, np.int64), np.empty(capacity, np.int64), entries)


@inline_subroutine
def get_entry(table: StateTable, key: np.uint64) -> Record:
    """Return the entry for `key`, which is blank if the key is new or was evicted."""
    slots, entry_indices, entries, counters = table
    counters.lookup_count += 1
    slot = find_or_insert_slot(slots, key, counters.lookup_count)
    if not entry_indices[slot]:
        counters.entry_count += 1
        entry_indices[slot] = counters.entry_count
    entry = entries[entry_indices[slot]]
    if entry.key != key:
        counters.eviction_count += entry.key != 0
        copy_record(entry, entries[0])
        entry.key = key
    return entry


@inline_subroutine
def peek_entry(table: StateTable, key: np.uint64) -> Record:
    """Return the entry for `key` or the blank one, for reading only. Nothing is inserted."""
    return table.entries[table.entry_indices[find_slot(table.slots, key)]]


@inline_subroutine
def get_upcoming_rows(rows: Array, index: int) -> tuple[Record, Record]:
    """Return the rows whose keys to pass to `prefetch_entries` at `index`."""
    last_index = len(rows) - 1
    near_index = index + _PREFETCH_DISTANCE
    return rows[min(near_index, last_index)], rows[min(near_index + _PREFETCH_DISTANCE, last_index)]


@inline_subroutine
def prefetch_entries(table: StateTable, near_key: np.uint64, far_key: np.uint64) -> None:
    """Prefetch the slots of `far_key`, and the entry of `near_key`, whose slots have arrived."""
    slots, entry_indices, entries, counters = table
    if counters.entry_count > _MAX_CACHED_ENTRY_COUNT:
        prefetch_set(slots, far_key, entry_indices)
        prefetch_rows(entries, entry_indices[select_slot(slots, near_key)], 1)


@inline_subroutine
def extend_retention(table: StateTable, key: np.uint64, turnover_count: float) -> None:
    """Make the entry that `get_entry` just returned newer, by so many lookups for each slot."""
    clock = table.counters.lookup_count + int(turnover_count * len(table.slots.tags))
    find_or_insert_slot(table.slots, key, clock)


@inline_subroutine
def mark_seen(table: StateTable, key: np.uint64, time: float, window_seconds: float) -> bool:
    """Record `key`, and return True if it was not seen in the last `window_seconds`."""
    entry = get_entry(table, key)
    is_new = entry.updated_at == 0 or time - entry.updated_at > window_seconds
    entry.updated_at = max(entry.updated_at, time, 1e-9)
    return bool(is_new)


@inline_subroutine
def advance_clock(entry: Record, time: float, time_constant: float) -> float:
    """Move the entry to `time`, and return the factor by which its rates have decayed."""
    elapsed = max(time - entry.updated_at, 0.0)
    entry.updated_at += elapsed
    return math.exp(-elapsed / time_constant)


@inline_subroutine
def count_event(entry: Record, start: float, end: float) -> bool:
    """Add an event to the entry's episode, and return True if it is the first."""
    is_first = entry.event_count == 0 or start - entry.last_seen > EPISODE_GAP_SECONDS
    if is_first:
        entry.event_count, entry.reported_level, entry.reported_count = 0, 0, 0
        entry.first_seen, entry.last_seen = start, end
    entry.first_seen, entry.last_seen = min(entry.first_seen, start), max(entry.last_seen, end)
    entry.event_count += 1
    return bool(is_first)


@inline_subroutine
def report_growth(
    triggers: TriggerBuffer, row_index: int, entry: Record, level: float, min_level: float
) -> None:
    """Add a trigger if `level` is at least `min_level`, and it or the event count has grown."""
    has_grown = level > _REPORT_GROWTH * entry.reported_level
    if level >= min_level and (has_grown or entry.event_count >= 2 * entry.reported_count):
        entry.reported_level = max(entry.reported_level, level)
        add_trigger(triggers, row_index, entry)


@subroutine
def add_trigger(triggers: TriggerBuffer, row_index: int, entry: Record) -> None:
    entry.reported_count = entry.event_count
    triggers.row_indices[triggers.length[0]] = row_index
    copy_record(triggers.entries[triggers.length[0]], entry)
    triggers.length[0] += 1


@inline_subroutine
def combine_three(first: Word, second: Word, third: Word) -> np.uint64:
    return combine_hashes(combine_hashes(first, second), third)


def get_entries(table: StateTable, keys: Array) -> Array:
    """Return a copy of the entry for each of `keys`, or a blank one if the table lacks it."""
    return np.asarray(table.entries[table.entry_indices[_find_slots(table.slots, keys)]])


def export_table(table: StateTable) -> Arrays:
    """Return the used entries, as one array for each field."""
    slots = table.slots.list_occupied_slots()
    entries = table.entries[table.entry_indices[slots]]
    fields = {name: entries[name].copy() for name in entries.dtype.names or ()}
    clock = np.array([table.counters.lookup_count])
    return fields | {"priority": table.slots.tags[slots, 1], "clock": clock}


def restore_table(table: StateTable, arrays: Arrays) -> None:
    """Restore entries by key and fields by name, so that capacities and fields may change."""
    slots = _restore_slots(table.slots, arrays["key"], arrays["priority"])
    new_slots = np.unique(slots[table.entry_indices[slots] == 0])
    table.entry_indices[new_slots] = table.counters.entry_count + np.arange(1, len(new_slots) + 1)
    table.counters.entry_count += len(new_slots)
    table.counters.lookup_count = arrays["clock"].item()
    for name in arrays.keys() & set(table.entries.dtype.names or ()):
        table.entries[name][table.entry_indices[slots]] = arrays[name]


def hash_addresses(addresses: pl.Series) -> Array:
    return hash_rows(encode_addresses(addresses))


def hash_strings(strings: pl.Series) -> Array:
    """Return keys that, unlike polars' own hashes, are the same in every release. Null gives 0."""
    codes, values = encode_dictionary(strings.fill_null(""))
    content = np.frombuffer(values.str.join("").cast(pl.Binary).item(), np.uint8)
    return np.asarray(_hash_slices(content, values.str.len_bytes().to_numpy()).take(codes))


@kernel
def _find_slots(slots: FixedHashTable, keys: Array) -> Array:
    indices = np.empty(len(keys), np.int64)
    for index, key in enumerate(keys):
        indices[index] = find_slot(slots, key)
    return indices


@kernel
def _restore_slots(slots: FixedHashTable, keys: Array, priorities: Array) -> Array:
    indices = np.empty(len(keys), np.int64)
    for index, key in enumerate(keys):
        indices[index] = restore_slot(slots, key, priorities[index])
    return indices


@kernel
def _hash_slices(content: Array, lengths: Array) -> Array:
    keys, offset = np.zeros(len(lengths), np.uint64), 0
    for index, length in enumerate(lengths):
        for byte in content[offset : offset + length]:
            keys[index] = combine_hashes(keys[index], byte)
        offset += length
    return keys
