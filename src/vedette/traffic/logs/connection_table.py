"""The kernels of reassembly: lookup by 5-tuple, expiry, and the caches of released connections."""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from vedette.kernels.hashing import mix_bits
from vedette.kernels.jit import inline_subroutine, kernel, subroutine
from vedette.kernels.records import copy_record
from vedette.section import Array
from vedette.traffic.logs.connection import (
    CONNECTION_DTYPE,
    MAX_RESIDUAL_PACKETS,
    MAX_TIMEOUT_SECONDS,
    REPLY_TIMEOUT_SECONDS,
    UNKNOWN_SIDE,
    Connection,
    choose_originator,
    compute_timeout,
    count_bytes,
    count_packets,
    finalize_connection,
    get_flags,
    is_bidirectional,
    is_closed,
    is_complete,
    is_open,
    is_rejected,
    is_same_connection,
    merge_record,
)
from vedette.traffic.logs.records import (
    FIREWALL_RECORD,
    HANDSHAKE_MISSED,
    HANDSHAKE_SEEN,
    NETFLOW_RECORD,
    SENSOR_RECORD,
    STATUS_RECORD,
    RecordArrays,
)
from vedette.traffic.logs.schema import ACK, CONN_STATES, FIN, RST, SYN, TCP

_IDLE_SLOT_COUNT = 1 << 16
_CLOSED_SLOT_COUNT = 1 << 14
_TIME_WAIT_SECONDS = 120.0
_MAX_DUPLICATE_OFFSET_SECONDS = 0.05
_NO_ENTRY = -1

_CLOSED_DTYPE = np.dtype(
    [
        ("key", "u8"),
        ("originator_key", "u8"),  # Compare it with `_get_endpoint_key`.
        ("start_time", "f8"),
        ("end_time", "f8"),
        ("byte_count", "i8"),
        ("was_established", "?"),
    ],
    align=True,
)

_OPENED = SYN | ACK
_FLAGS_BY_STATE_NAME = {
    "S0": (SYN, 0),
    "S1": (_OPENED, _OPENED),
    "SF": (_OPENED | FIN, _OPENED | FIN),
    "REJ": (SYN, RST | ACK),
    "S2": (_OPENED | FIN, _OPENED),
    "S3": (_OPENED, _OPENED | FIN),
    "RSTO": (_OPENED | RST, _OPENED),
    "RSTR": (_OPENED, _OPENED | RST),
    "RSTOS0": (SYN | RST, 0),
    "RSTRH": (0, _OPENED | RST),
    "SH": (SYN | FIN, 0),
    "SHR": (0, _OPENED | FIN),
    "OTH": (ACK, ACK),
}
_STATE_FLAGS = np.array([_FLAGS_BY_STATE_NAME[name] for name in CONN_STATES], np.uint8)
_STATE_REQUIRES_SYN = np.isin(CONN_STATES, ("S0", "S1", "REJ", "S2", "S3"))
_IS_FINAL_STATE = np.isin(CONN_STATES, ("S0", "SF", "REJ", "RSTO", "RSTR", "RSTOS0"))


class ReleasedCaches(NamedTuple):
    """Direct-mapped, so a newer connection can evict an older one."""

    idle: Array
    """TCP connections that timed out while open, whose next record is a continuation."""
    closed: Array
    """The other connections, whose duplicates and residual packets are dropped."""

    @classmethod
    def create_empty(cls) -> ReleasedCaches:
        return cls(
            np.zeros(_IDLE_SLOT_COUNT, CONNECTION_DTYPE),
            np.zeros(_CLOSED_SLOT_COUNT, _CLOSED_DTYPE),
        )


@register_jitable  # type: ignore[untyped-decorator]
def compute_keys(
    src_hash: Any, src_port: Any, dest_hash: Any, dest_port: Any, proto: Any
) -> tuple[Any, Any]:
    """Return `key` and `source_key`, for arrays or, in a kernel, for one record."""
    source_key = mix_bits(src_hash + np.uint64(src_port << 8 | proto))
    return source_key + mix_bits(dest_hash + np.uint64(dest_port << 8 | proto)), source_key


@kernel
def add_records(
    connections: Array,
    buffered_count: int,
    records: RecordArrays,
    caches: ReleasedCaches,
    is_unchanged: Array,
) -> int:
    """Merge or append `records`, and return the new number of `connections` in use.

    `connections` starts with `buffered_count` entries, and has room for one more per record.
    A record that is complete as it stands is only marked in `is_unchanged`.
    """
    max_count = buffered_count + _count_partial_records(records)
    slot_count = 2
    while slot_count < 2 * max_count:
        slot_count *= 2
    slots = np.full(slot_count, _NO_ENTRY, np.int32)
    # The loop is a subroutine because a kernel would reference-count every field that it reads.
    return _process_records(connections, buffered_count, records, caches, slots, is_unchanged)


@kernel
def release_expired(connections: Array, caches: ReleasedCaches, timestamp: float) -> None:
    for index in range(len(connections)):
        connection = connections[index]
        if not connection.is_released and connection.release_time <= timestamp:
            _release_connection(connections, index, caches, timestamp)


@kernel
def finalize_connections(connections: Array) -> None:
    for index in range(len(connections)):
        finalize_connection(connections[index])


@subroutine
def _process_records(
    connections: Array,
    buffered_count: int,
    records: RecordArrays,
    caches: ReleasedCaches,
    slots: Array,
    is_unchanged: Array,
) -> int:
    for index in range(buffered_count):
        slots[_find_slot(connections, slots, connections[index].key)] = index
    used_count = buffered_count
    for row_index in range(len(is_unchanged)):
        if _is_self_contained(records, row_index):
            is_unchanged[row_index] = _cache_new_record(records, row_index, caches)
            continue
        record = connections[used_count]
        _load_record(records, row_index, record)
        record.row_index = buffered_count + row_index
        slot = _find_slot(connections, slots, record.key)
        index = slots[slot]
        if index != _NO_ENTRY and not connections[index].is_released:
            connection = connections[index]
            if record.end_time < connection.release_time and is_same_connection(connection, record):
                merge_record(connection, record)
                _schedule_release(connections, index, caches)
                continue
            _release_connection(connections, index, caches, record.end_time)
        if not _apply_caches(caches, record):
            continue
        if is_complete(record) and record.originator == 0 and not record.is_continuation:
            is_unchanged[row_index] = True
            _cache_closed_connection(caches, record, 0)
        else:
            slots[slot] = used_count
            _schedule_release(connections, used_count, caches)
            used_count += 1
    return used_count


@subroutine
def _count_partial_records(records: RecordArrays) -> int:
    record_count = 0
    for row in range(len(records.ts)):
        record_count += not _is_self_contained(records, row)
    return record_count


@inline_subroutine
def _is_self_contained(records: RecordArrays, row: int) -> bool:
    """Return True for a sensor's usual record, which neither continues nor awaits another."""
    # Bitwise operators, because a branch on the protocol is often mispredicted.
    is_final = (records.handshake[row] == HANDSHAKE_SEEN) & _IS_FINAL_STATE[records.conn_state[row]]
    is_sensor_record = records.record_type[row] == SENSOR_RECORD
    return bool(is_sensor_record & (is_final | (records.ip_proto[row] != TCP)))


@inline_subroutine
def _cache_new_record(records: RecordArrays, row: int, caches: ReleasedCaches) -> bool:
    """Cache a self-contained record without loading it. Return False if it is a duplicate."""
    key, source_key = _compute_record_keys(records, row)
    entry = caches.closed[_get_home_slot(caches.closed, key)]
    start_time, duration = records.ts[row], records.duration[row]
    byte_count = records.orig_ip_bytes[row] + records.resp_ip_bytes[row]
    if entry.key == key and _is_duplicate(entry, start_time, duration, byte_count):
        return False
    was_established = bool(_STATE_FLAGS[records.conn_state[row], 0] & ACK)
    _set_entry(
        entry, key, source_key, start_time, start_time + duration, byte_count, was_established
    )
    return True


@inline_subroutine
def _set_entry(
    entry: Any,
    key: Any,
    originator_key: Any,
    start_time: float,
    end_time: float,
    byte_count: int,
    was_established: bool,
) -> None:
    entry.key, entry.originator_key = key, originator_key
    entry.start_time, entry.end_time = start_time, end_time
    entry.byte_count, entry.was_established = byte_count, was_established


@inline_subroutine
def _is_duplicate(entry: Any, start_time: float, duration: float, byte_count: int) -> bool:
    max_offset = min(duration / 2, _MAX_DUPLICATE_OFFSET_SECONDS)
    return bool(byte_count == entry.byte_count and abs(start_time - entry.start_time) <= max_offset)


@inline_subroutine
def _compute_record_keys(records: RecordArrays, row: int) -> Any:
    return compute_keys(
        records.src_hash[row],
        records.src_port[row],
        records.dest_hash[row],
        records.dest_port[row],
        records.ip_proto[row],
    )


@inline_subroutine
def _find_slot(connections: Array, slots: Array, key: np.uint64) -> int:
    """Return the slot that has `key`, or else an empty one, by linear probing."""
    slot = _get_home_slot(slots, key)
    while slots[slot] != _NO_ENTRY and connections[slots[slot]].key != key:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@inline_subroutine
def _get_home_slot(table: Array, key: np.uint64) -> int:
    return int(np.int64(key) & (len(table) - 1))


@inline_subroutine
def _get_endpoint_key(connection: Connection, side: int) -> Any:
    """Return the hash of one side's address and port. `key` is the sum of both sides' hashes."""
    return connection.key - connection.source_key if side else connection.source_key


@inline_subroutine
def _load_record(records: RecordArrays, row: int, record: Connection) -> None:
    proto = records.ip_proto[row]
    record.key, record.source_key = _compute_record_keys(records, row)
    record.record_count = 1
    record.start_time = records.ts[row]
    record.end_time = records.ts[row] + records.duration[row]
    record.max_interval = records.duration[row]
    record.packets[0], record.packets[1] = records.orig_pkts[row], records.resp_pkts[row]
    record.ip_bytes[0], record.ip_bytes[1] = records.orig_ip_bytes[row], records.resp_ip_bytes[row]
    record.payload_bytes[0] = records.orig_bytes[row]
    record.payload_bytes[1] = records.resp_bytes[row]
    record.ports[0], record.ports[1] = records.src_port[row], records.dest_port[row]
    for side in range(2):
        record.first_start_times[side] = record.last_start_times[side] = record.start_time
        record.last_end_times[side] = record.end_time
        record.last_ip_bytes[side] = record.ip_bytes[side]
        record.flags[side] = 0
    record.proto = proto
    record.header_bytes = 60 if records.is_ipv6[row] else 40
    record.record_type = records.record_type[row]
    record.has_seen_syn = record.is_continuation = record.is_released = False
    if proto != TCP:
        is_direction_known = not STATUS_RECORD <= record.record_type <= NETFLOW_RECORD
    elif record.record_type >= NETFLOW_RECORD:
        is_direction_known = _load_exported_flags(record, records.flags[row])
    else:
        is_direction_known = _load_state(record, records.conn_state[row], records.handshake[row])
    record.originator = 0 if is_direction_known else UNKNOWN_SIDE


@inline_subroutine
def _load_state(record: Connection, conn_state: int, handshake: int) -> bool:
    """Set the flags that `conn_state` implies. Return True if the source is the originator."""
    flag_mask = 0xFF ^ SYN if handshake == HANDSHAKE_MISSED else 0xFF
    for side in range(2):
        record.flags[side] = _STATE_FLAGS[conn_state, side] & flag_mask
    has_syn = bool(get_flags(record) & SYN)
    # Without -Z, Argus prints the same state for a handshake and for the records after it.
    record.has_seen_syn = has_syn and (
        handshake == HANDSHAKE_SEEN
        or (record.record_type == SENSOR_RECORD and _STATE_REQUIRES_SYN[conn_state])
    )
    return has_syn or handshake == HANDSHAKE_SEEN


@subroutine
def _load_exported_flags(record: Connection, flags: int) -> bool:
    """Set the flags of each side. Return True if the source is the originator."""
    record.flags[0] = flags
    if record.packets[1]:  # A bidirectional record has one set of flags.
        record.flags[1] = RST | ACK if flags & RST and is_rejected(record, 0) else flags & ~RST
    record.has_seen_syn = bool(flags & SYN)
    return bool(flags & (SYN | ACK) == SYN or record.record_type >= FIREWALL_RECORD)


@subroutine
def _schedule_release(connections: Array, index: int, caches: ReleasedCaches) -> None:
    connection = connections[index]
    connection.release_time = connection.end_time + compute_timeout(connection)
    if is_complete(connection):
        _release_connection(connections, index, caches, connection.end_time)


@subroutine
def _release_connection(
    connections: Array, index: int, caches: ReleasedCaches, timestamp: float
) -> None:
    connection = connections[index]
    has_timed_out = connection.release_time <= timestamp
    connection.is_released = True
    connection.release_time = min(connection.release_time, timestamp)
    is_resumable = connection.proto == TCP and connection.record_type < FIREWALL_RECORD
    if is_resumable and is_open(connection):
        if has_timed_out:
            copy_record(caches.idle[_get_home_slot(caches.idle, connection.key)], connection)
    else:
        _cache_closed_connection(caches, connection, choose_originator(connection))


@inline_subroutine
def _cache_closed_connection(
    caches: ReleasedCaches, connection: Connection, originator: int
) -> None:
    was_established = is_closed(connection) and (
        connection.is_continuation
        or (is_bidirectional(connection) and bool(connection.flags[originator] & ACK))
    )
    _set_entry(
        caches.closed[_get_home_slot(caches.closed, connection.key)],
        connection.key,
        _get_endpoint_key(connection, originator),
        connection.start_time,
        connection.end_time,
        count_bytes(connection),
        was_established,
    )


@inline_subroutine
def _apply_caches(caches: ReleasedCaches, record: Connection) -> bool:
    """Relate `record` to a released connection. Return False if it adds nothing to that."""
    entry = caches.closed[_get_home_slot(caches.closed, record.key)]
    if entry.key == record.key and not _follow_closed_connection(entry, record):
        return False
    if record.proto == TCP and not record.has_seen_syn:
        idle_connection = caches.idle[_get_home_slot(caches.idle, record.key)]
        if idle_connection.key == record.key:
            _resume_idle_connection(idle_connection, record)
    return True


@subroutine
def _follow_closed_connection(entry: Any, record: Connection) -> bool:
    """Give `record` the direction of `entry`. Return False for a duplicate or residual packets."""
    if _is_duplicate(entry, record.start_time, record.max_interval, count_bytes(record)):
        return False
    gap = record.start_time - entry.end_time
    is_within_time_wait = entry.start_time <= record.end_time and gap < _TIME_WAIT_SECONDS
    if not is_within_time_wait or record.record_type >= FIREWALL_RECORD:
        return True
    originator = int(record.source_key != entry.originator_key)
    is_late_reply = originator == 1 and gap < REPLY_TIMEOUT_SECONDS
    # Argus prints a state such as FIN, which implies a handshake, for the last ACK too.
    is_opening = get_flags(record) & SYN and (
        record.record_type != STATUS_RECORD or record.flags[0] == SYN
    )
    if is_opening and not is_late_reply:
        return True
    if record.originator == UNKNOWN_SIDE:
        record.originator = originator
    return not (
        record.proto == TCP
        and count_packets(record) <= MAX_RESIDUAL_PACKETS
        and (entry.was_established or is_late_reply)
    )


@subroutine
def _resume_idle_connection(idle_connection: Connection, record: Connection) -> None:
    """Make `record` a continuation if it belongs to `idle_connection`, and free that entry."""
    gap = record.start_time - idle_connection.end_time
    if (
        record.end_time > idle_connection.end_time
        and gap < MAX_TIMEOUT_SECONDS
        and is_same_connection(idle_connection, record)
    ):
        originator_key = _get_endpoint_key(idle_connection, choose_originator(idle_connection))
        record.originator = int(record.source_key != originator_key)
        record.is_continuation = True
        record.start_time = idle_connection.end_time  # The parts' durations add up to the total.
        record.max_interval = record.end_time - record.start_time
    idle_connection.key = 0
