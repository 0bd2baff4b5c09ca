"""Exponentially decayed counters and periodicity statistics per host and host pair.

They are computed in one pass and in bounded memory. "Per minute" means with a time constant of one
minute. A flow counts at its end time, which is about when it is logged. A late flow is decayed to
the current time, so the order of nearby log lines hardly matters.
"""

import math

import numpy as np

from vedette.kernels.jit import inline_subroutine, kernel, subroutine
from vedette.section import Array, Section
from vedette.traffic.features.hash_table import (
    FixedHashTable,
    combine_hashes,
    find_or_insert_slot,
    prefetch_set,
)

AGGREGATION_SCOPES = ("src", "dest", "sweep", "pair")
"""The source, the destination, the source on one port, and both hosts on one port."""
DECAY_TIME_CONSTANTS = {"minute": 60.0, "hour": 3600.0}
COUNTER_NAMES = (
    *("flows", "failures", "sent", "received"),
    *("peers", "ports", "failed_peers", "failed_ports"),
)
PAIR_FEATURE_NAMES = ("upload", "regularity", "gap", "connected")
"""Bytes sent minus bytes received over eight hours; 0 for random to 1 for equal intervals between
connections; the mean interval; and the fraction of it that is spent connected."""

_TIME_CONSTANTS = tuple(DECAY_TIME_CONSTANTS.values())
_MINUTE, _HOUR = _TIME_CONSTANTS
_UPLOAD_TIME_CONSTANT = 8 * _HOUR
_COUNTER_COUNT = len(COUNTER_NAMES)

# The columns of `measurements`.
_START_TIME, _DURATION, _FAILED, _BYTES_SENT, _BYTES_RECEIVED, _OPENS_CONNECTION = range(6)

# The fields of the tables' entries. A stored state is restored by these names.
_PERIODICITY_FIELDS = (
    *("last_start_time", "interval_count", "mean_interval", "interval_deviation"),
    *("connected_seconds", "mean_connected_seconds"),
)
_SCOPE_FIELDS = (
    *("timestamp", "late_flow_count", "upload", *_PERIODICITY_FIELDS),
    *(f"{counter}_{span}" for span in DECAY_TIME_CONSTANTS for counter in COUNTER_NAMES),
)
_LINK_FIELDS = ("timestamp", "last_failure_time")
_TIMESTAMP, _LATE_FLOW_COUNT, _UPLOAD, _FIRST_PERIODICITY_FIELD = range(4)
_FIRST_COUNTER = _FIRST_PERIODICITY_FIELD + len(_PERIODICITY_FIELDS)
_LAST_START_TIME, _INTERVAL_COUNT, _MEAN_INTERVAL, _DEVIATION, _CONNECTED, _MEAN_CONNECTED = range(
    6
)
_LAST_FAILURE_TIME = 1
_TABLE_LAYOUTS = {"subjects": (1 << 17, _SCOPE_FIELDS), "links": (1 << 19, _LINK_FIELDS)}
"""The slot count and the fields of each table, by its stored name."""

_MIN_INTERVAL_SECONDS = 2.0
"""Connections that start closer together count as one."""
_FULL_CONFIDENCE_SECONDS = 1800.0
"""Regularity is discounted until the connections span this duration."""
_POISSON_RELATIVE_DEVIATION = 2 / math.e
"""The mean absolute deviation of a Poisson process's intervals, divided by their mean."""
_AVERAGED_INTERVAL_COUNT = 16.0

_LATE_FLOW_SECONDS = 900.0
_LATE_FLOWS_BEFORE_RESET = 4
_PREFETCH_DISTANCE = 4
_STEPS_PER_TIME_CONSTANT = 128
_MAX_DECAY_STEPS = 20 * _STEPS_PER_TIME_CONSTANT
_DECAY_TABLE = np.append(np.exp(-np.arange(_MAX_DECAY_STEPS) / _STEPS_PER_TIME_CONSTANT), 0)

type DistinctCountIncrements = tuple[tuple[float, float], tuple[float, float]]
"""For each time constant, what a flow adds to a distinct count and to that count's failures."""


class HostStatistics:
    """The state of one flow stream. It does not depend on how the stream is batched."""

    def __init__(self) -> None:
        self._tables = {
            name: FixedHashTable.create_empty(slot_count, len(fields))
            for name, (slot_count, fields) in _TABLE_LAYOUTS.items()
        }
        self._flow_count = 0

    def add_flows(self, endpoints: Array, measurements: Array) -> tuple[Array, Array]:
        """Update the state, and return its values after each flow.

        `endpoints` is uint64 [flows, 6]: source (two words), destination (two), port and direction.
        `measurements` is float64 [flows, 6]: start time, duration, failed, bytes sent, bytes
        received, and whether the flow opens a connection.
        Returns counters [scopes, time constants, counters, flows] and [flows, pair features].
        """
        flow_count = len(endpoints)
        # If the stride is a power of two, all counters of a flow compete for one CPU cache set.
        stride = (flow_count + 15) // 16 * 16 | 16
        counters = np.empty(
            (len(AGGREGATION_SCOPES), len(_TIME_CONSTANTS), _COUNTER_COUNT, stride), np.float32
        )
        pair_features = np.zeros((flow_count, len(PAIR_FEATURE_NAMES)), np.float32)
        scopes, links = self._tables.values()
        keys = _compute_keys(endpoints)
        _update_tables(
            scopes, links, self._flow_count + 1, keys, measurements, counters, pair_features
        )
        self._flow_count += flow_count
        return counters[..., :flow_count], pair_features

    def export_state(self) -> Section:
        arrays = {"flows_seen": np.array([self._flow_count])}
        for name, table in self._tables.items():
            slots = table.list_occupied_slots()
            arrays[name] = slots
            arrays[f"{name}.tags"] = table.tags[slots]
            arrays[f"{name}.values"] = table.values[slots]
        field_names = {name: list(fields) for name, (_, fields) in _TABLE_LAYOUTS.items()}
        return Section({"fields": field_names}, arrays)

    def restore_state(self, section: Section) -> None:
        """Restore each field by name. A field that `section` lacks starts at zero."""
        arrays = section.arrays
        self._flow_count = int(arrays["flows_seen"][0])
        for name, table in self._tables.items():
            slots = arrays[name]
            table.tags[slots] = arrays[f"{name}.tags"]
            _, fields = _TABLE_LAYOUTS[name]
            stored_fields = section.metadata["fields"][name]
            for field, values in zip(stored_fields, arrays[f"{name}.values"].T, strict=True):
                if field in fields:
                    table.values[slots, fields.index(field)] = values


@kernel
def _compute_keys(endpoints: Array) -> Array:
    """Return the keys of the source, the destination and both, then of each on the flow's port."""
    keys = np.empty((len(endpoints), 6), np.uint64)
    for row in range(len(endpoints)):
        port = endpoints[row, 4]
        direction = endpoints[row, 5]
        # A host has separate state for each direction, and as a source and as a destination.
        source = combine_hashes(combine_hashes(endpoints[row, 0], endpoints[row, 1]), direction)
        destination = combine_hashes(
            combine_hashes(endpoints[row, 2], endpoints[row, 3]), direction + np.uint64(8)
        )
        for index, key in enumerate((source, destination, combine_hashes(source, destination))):
            keys[row, index] = key
            keys[row, index + 3] = combine_hashes(key, port)
    return keys


@kernel
def _update_tables(
    scopes: FixedHashTable,
    links: FixedHashTable,
    first_flow_number: int,
    keys: Array,
    measurements: Array,
    counters: Array,
    pair_features: Array,
) -> None:
    # The loop is a subroutine because a kernel would reference-count every row that it slices.
    _process_rows(scopes, links, first_flow_number, keys, measurements, counters, pair_features)


@subroutine
def _process_rows(
    scopes: FixedHashTable,
    links: FixedHashTable,
    first_flow_number: int,
    keys: Array,
    measurements: Array,
    counters: Array,
    pair_features: Array,
) -> None:
    for row in range(len(keys)):
        prefetched_row = min(row + _PREFETCH_DISTANCE, len(keys) - 1)
        source, destination, both_hosts, sweep, service, pair = keys[prefetched_row]
        for key in (source, destination, sweep, pair):
            prefetch_set(scopes, key, scopes.values)
        for key in (both_hosts, sweep, service, pair):
            prefetch_set(links, key, links.values)

        source, destination, both_hosts, sweep, service, pair = keys[row]
        flow = measurements[row]
        flow_number = first_flow_number + row
        end_time = flow[_START_TIME] + flow[_DURATION] + 1e-6  # Zero marks an unused entry.
        peer = _update_link(links, both_hosts, flow_number, end_time, flow[_FAILED])
        source_port = _update_link(links, sweep, flow_number, end_time, flow[_FAILED])
        destination_port = _update_link(links, service, flow_number, end_time, flow[_FAILED])
        peer_on_port = _update_link(links, pair, flow_number, end_time, flow[_FAILED])

        scope_updates = (
            (source, peer, source_port),
            (destination, peer, destination_port),
            (sweep, peer_on_port, source_port),
            (pair, peer_on_port, peer_on_port),
        )
        for scope, (key, new_peers, new_ports) in enumerate(scope_updates):
            entry = scopes.values[find_or_insert_slot(scopes, key, flow_number)]
            elapsed = _advance_timestamp(entry, end_time)
            _update_counters(entry, flow, elapsed, new_peers, new_ports, counters[scope, :, :, row])

        # The pair is the last scope, so `entry` and `elapsed` are the pair's.
        state_weight, flow_weight = _compute_decay_weights(elapsed, _UPLOAD_TIME_CONSTANT)
        decayed_upload = entry[_UPLOAD] * state_weight
        net_bytes_sent = flow[_BYTES_SENT] - flow[_BYTES_RECEIVED]
        pair_features[row, 0] = max(decayed_upload + net_bytes_sent, 0.0)
        entry[_UPLOAD] = decayed_upload + net_bytes_sent * flow_weight
        if flow[_OPENS_CONNECTION]:
            _update_periodicity(
                entry[_FIRST_PERIODICITY_FIELD:],
                flow[_START_TIME],
                flow[_DURATION],
                pair_features[row, 1:],
            )


@inline_subroutine
def _update_link(
    links: FixedHashTable, key: np.uint64, flow_number: int, end_time: float, failed: float
) -> DistinctCountIncrements:
    """Record a contact. A peer or port counts as new by how far its last contact has decayed."""
    link = links.values[find_or_insert_slot(links, key, flow_number)]
    contact_age = abs(end_time - link[_TIMESTAMP]) if link[_TIMESTAMP] else math.inf
    link[_TIMESTAMP] = end_time
    new_failures = (0.0, 0.0)
    if failed:
        last_failure_time = link[_LAST_FAILURE_TIME]
        failure_age = abs(end_time - last_failure_time) if last_failure_time else math.inf
        link[_LAST_FAILURE_TIME] = end_time
        new_failures = _compute_decay(failure_age, _MINUTE), _compute_decay(failure_age, _HOUR)
    return (
        (_compute_decay(contact_age, _MINUTE), new_failures[0]),
        (_compute_decay(contact_age, _HOUR), new_failures[1]),
    )


@inline_subroutine
def _update_counters(
    entry: Array,
    flow: Array,
    elapsed: float,
    new_peers: DistinctCountIncrements,
    new_ports: DistinctCountIncrements,
    output: Array,
) -> None:
    """Decay the counters of `entry`, add `flow` to them, and copy them to `output`."""
    for span in range(len(_TIME_CONSTANTS)):
        state_weight, flow_weight = _compute_decay_weights(elapsed, _TIME_CONSTANTS[span])
        increments = (
            1.0,
            flow[_FAILED],
            flow[_BYTES_SENT],
            flow[_BYTES_RECEIVED],
            new_peers[span][0],
            new_ports[span][0],
            new_peers[span][1],
            new_ports[span][1],
        )
        for counter in range(_COUNTER_COUNT):
            field = np.uint64(_FIRST_COUNTER + span * _COUNTER_COUNT + counter)
            decayed = entry[field] * state_weight
            output[span, counter] = decayed + increments[counter]  # Undecayed even if it is late.
            entry[field] = decayed + increments[counter] * flow_weight


@subroutine
def _update_periodicity(state: Array, start_time: float, duration: float, output: Array) -> None:
    """Add a connection. Given two intervals, write the last three pair features to `output`."""
    interval = start_time - state[_LAST_START_TIME]
    if state[_LAST_START_TIME] == 0:
        state[_LAST_START_TIME] = start_time
    elif interval >= _MIN_INTERVAL_SECONDS:
        state[_LAST_START_TIME] = start_time
        state[_INTERVAL_COUNT] += 1
        smoothing = 1 / min(state[_INTERVAL_COUNT], _AVERAGED_INTERVAL_COUNT)
        if state[_INTERVAL_COUNT] > 1:
            interval = min(interval, 3 * state[_MEAN_INTERVAL])  # Bounds the effect of a pause.
            deviation = abs(interval - state[_MEAN_INTERVAL])
            state[_DEVIATION] += smoothing * (deviation - state[_DEVIATION])
        state[_MEAN_INTERVAL] += smoothing * (interval - state[_MEAN_INTERVAL])
        connected_seconds = min(state[_CONNECTED], 3 * state[_MEAN_INTERVAL])
        state[_MEAN_CONNECTED] += smoothing * (connected_seconds - state[_MEAN_CONNECTED])
        state[_CONNECTED] = 0
    state[_CONNECTED] += duration
    interval_count = state[_INTERVAL_COUNT]
    mean_interval = state[_MEAN_INTERVAL]
    if interval_count >= 2:
        regularity = max(1 - state[_DEVIATION] / mean_interval / _POISSON_RELATIVE_DEVIATION, 0.0)
        output[0] = regularity * min(
            interval_count / (interval_count + 4),
            interval_count * mean_interval / _FULL_CONFIDENCE_SECONDS,
        )
        output[1] = mean_interval
        output[2] = state[_MEAN_CONNECTED] / mean_interval


@subroutine
def _compute_decay_weights(elapsed: float, time_constant: float) -> tuple[float, float]:
    """Return the weights of a counter and of the flow added to it. The older one is decayed."""
    remaining = 1 - _compute_decay(abs(elapsed), time_constant)
    return (remaining, 1.0) if elapsed >= 0 else (1.0, remaining)


@subroutine
def _compute_decay(age: float, time_constant: float) -> float:
    """Return 1 - exp(-age / time_constant) to within 3e-9.

    Uses a table and a cubic Taylor polynomial, because each flow needs about 20 evaluations.
    """
    steps = min(age * (_STEPS_PER_TIME_CONSTANT / time_constant), _MAX_DECAY_STEPS)
    step = np.uint64(np.int64(steps))
    x = (steps - np.int64(step)) * (1 / _STEPS_PER_TIME_CONSTANT)
    return float(1 - _DECAY_TABLE[step] * (1 - x * (1 - x * (1 / 2 - x * (1 / 6)))))


@subroutine
def _advance_timestamp(entry: Array, end_time: float) -> float:
    """Advance `entry` to `end_time`. Return the elapsed time, which is negative for a late flow."""
    elapsed = end_time - entry[_TIMESTAMP]
    entry[_LATE_FLOW_COUNT] = entry[_LATE_FLOW_COUNT] + 1 if elapsed < -_LATE_FLOW_SECONDS else 0
    # Consecutive late flows mean that the entry's own timestamp is wrong.
    if entry[_LATE_FLOW_COUNT] >= _LATE_FLOWS_BEFORE_RESET:
        for field in range(len(entry)):
            entry[field] = 0
        elapsed = end_time
    entry[_TIMESTAMP] = max(entry[_TIMESTAMP], end_time)
    return float(elapsed)
