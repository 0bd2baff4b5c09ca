"""Beacons: a host that connects to one destination on a timer, with or without jitter.

The statistic is a likelihood ratio against Poisson arrivals: how many of the latest intervals fall
in one band, such as 30 to 90 s. Outliers, such as a night asleep, cost only their own share.
"""

import math
from collections.abc import Iterator
from itertools import chain

import numpy as np

from vedette.durations import DAY, HOUR
from vedette.kernels.jit import inline_subroutine, kernel, subroutine
from vedette.section import Array
from vedette.traffic.channels import EventBatch
from vedette.traffic.detectors.base import (
    KEEPALIVE_PORTS,
    SATURATED_HOST_COUNT,
    EventDetector,
    Evidence,
    Finding,
    format_duration,
    is_peer_to_peer,
    sum_weights,
    weigh_destination,
    weigh_magnitude,
    weigh_ping,
)
from vedette.traffic.detectors.brute_force import LOGIN_PORTS
from vedette.traffic.detectors.interval_screen import (
    MAX_REGULAR_COUNT,
    create_interval_screen,
    prefetch_call,
    screen_call,
)
from vedette.traffic.detectors.state_table import (
    Record,
    StateTable,
    TriggerBuffer,
    advance_clock,
    combine_three,
    count_event,
    create_episode_table,
    create_state_table,
    extend_retention,
    get_entry,
    get_upcoming_rows,
    prefetch_entries,
    report_growth,
)
from vedette.traffic.features.hash_table import combine_hashes
from vedette.traffic.features.home_network import INBOUND, INTERNAL, OUTBOUND
from vedette.traffic.logs.schema import ICMP, ICMP6, TCP, UDP

CHANNEL_CAPACITY = 1 << 17

_MIN_REGULAR_COUNT = 3
"""From this many similar intervals, a channel outlasts the irregular ones in a full table."""
_MAX_SCREENED_SECONDS = 2 * HOUR
"""Slower channels need twice as many, since most of a large network's are that slow by chance."""
_REGULAR_TURNOVER_COUNT, _TURNOVER_COUNT_PER_HOUR = 512, 8
_HISTORY_LENGTH = 48
_MIN_POLL_COUNT = 50
_MIN_CALL_COUNT, _AMPLE_CALL_COUNT = 6, 18
_BURST_SECONDS = 0.3
"""Connections that start closer together than this are one call."""
_BANDS = ((1.25, 0.14), (3.2, 0.48), (10.0, 0.75))
"""A band's ratio of longest to shortest interval, and the most that Poisson intervals fill."""
_MIN_LOG_LIKELIHOOD = 6.0
"""From here a channel's time counts as periodic. Poisson arrivals reach it now and then."""
_FINDING_LOG_LIKELIHOOD, _SIGNIFICANT_LOG_LIKELIHOOD = 9.0, 11.0
_MAX_PERIOD_SECONDS = 6 * HOUR
"""Anything slower is a daily routine, of people as much as of programs."""
_PERSISTENT_SECONDS = 4 * HOUR
_TICKS_PER_SECOND = 100
_MAX_FRAGMENT_COUNT = 8
"""More new connections in a row than this from one source port are not retransmissions."""
_MIN_PUBLIC_CLIENT_COUNT = 50

# DNS, DHCP, Kerberos, NTP, NetBIOS, SNMP, LDAP, IKE, syslog, SSDP, STUN and NAT-PMP run on timers.
_INFRASTRUCTURE_PORTS = (
    *(53, 67, 68, 88, 123, 137, 138, 161, 162, 389, 500, 514, 546, 547, 1900, 3478, 4500, 5351),
)
_MAILBOX_PORTS = (110, 143, 993, 995)
_RESOLVER_PORTS = (53, 853)


class BeaconDetector(EventDetector):
    name = "beacon"
    extra_inputs = ("http",)

    def __init__(self) -> None:
        self.channels = create_episode_table(
            CHANNEL_CAPACITY,
            origin="f8",  # Call times are ticks since this.
            latest_start="f8",
            latest_source_port="i4",
            same_port_count="i4",
            client_count="f4",  # Of an inbound channel's service, in about a day.
            call_count="i8",
            call_times=("i4", _HISTORY_LENGTH),
            call_sizes=("f4", _HISTORY_LENGTH),
            empty_count="i8",
            connected_seconds="f8",
            periodic_seconds="f8",  # For how long the channel has been periodic.
            log_likelihood="f4",
            period="f4",
            jitter="f4",
            median_size="f4",
            size_deviation="f4",
        )
        self.services = create_state_table(1 << 12, client_count="f8")
        self._screen = create_interval_screen()

    def detect(self, batch: EventBatch) -> Iterator[Finding]:
        tables = self.channels, self.services, self._screen, np.empty((2, _HISTORY_LENGTH))
        for trigger in self.run_kernel(_track_calls, batch.rows, batch.flows, *tables):
            flow, channel = trigger.row, trigger.entry
            evidence = list(_weigh_timing(channel))
            if _is_uniform_polling(flow, channel):
                evidence = max(evidence, list(_weigh_volume(channel)), key=sum_weights)
            evidence += chain(
                _weigh_calls(flow, channel),
                _weigh_service(flow),
                _weigh_direction(flow, channel),
                _weigh_retries(flow, channel),
            )
            yield self.create_flow_finding(batch, trigger, evidence)


def _weigh_timing(channel: Record) -> Iterator[Evidence]:
    regularity = min((channel.log_likelihood - _SIGNIFICANT_LOG_LIKELIHOOD) / 2, 1.5)
    yield Evidence(
        "regularity",
        regularity - 1.5,
        f"connects every {format_duration(channel.period)} with {channel.jitter:.0%} jitter",
    )
    persistence = min(weigh_magnitude(channel.periodic_seconds, HOUR, 0.75, 4.0), 1.5)
    yield Evidence(
        "persistence", persistence, f"periodic for {format_duration(channel.periodic_seconds)}"
    )
    if channel.call_count < _AMPLE_CALL_COUNT:
        weight = weigh_magnitude(channel.call_count, _AMPLE_CALL_COUNT, 2.0, 4.0)
        yield Evidence("few_calls", weight, f"only {channel.call_count} calls so far")


def _is_uniform_polling(flow: Record, channel: Record) -> bool:
    is_uniform = channel.size_deviation <= 0.1 and not flow.is_request
    return bool(is_uniform and (flow.is_nameless or flow.is_unresolved))


def _weigh_volume(channel: Record) -> Iterator[Evidence]:
    """An implant with random or adaptive delays still repeats one request to a bare address."""
    weight = min(weigh_magnitude(channel.event_count, 4 * _MIN_POLL_COUNT, 1.5, 6.0), 0.0) - 0.5
    span = format_duration(channel.last_seen - channel.first_seen)
    yield Evidence("poll_count", weight, f"{channel.event_count:,} connections in {span}")


def _weigh_calls(flow: Record, channel: Record) -> Iterator[Evidence]:
    if flow.is_request:
        reason = (
            "the calls are HTTP requests or TLS handshakes, whose sizes are not logged"
            if flow.lacks_flow_log
            else "the calls are HTTP requests on a persistent connection"
        )
        yield Evidence("persistent_http", 0.0, reason)
        return
    if channel.median_size > 100_000:
        yield Evidence(
            "large_calls",
            -2.0,
            f"a connection moves {channel.median_size:,.0f} bytes, like a transfer",
        )
    elif channel.size_deviation <= 0.2:
        yield Evidence(
            "uniform_calls", 0.5, f"uniform size of about {channel.median_size:,.0f} bytes"
        )
    elif channel.size_deviation >= 0.5:
        yield Evidence("varied_calls", -1.0, "sizes vary widely")
    call_seconds = channel.connected_seconds / channel.call_count
    if call_seconds > (0.3 if call_seconds > 20 else 0.7) * channel.period > 0:
        yield Evidence("long_poll", -1.5, "stays connected between calls, like a long poll")
    if channel.empty_count > 0.8 * channel.call_count:
        yield Evidence(
            "empty_calls", -2.0, "the connections carry no data, like a reachability check"
        )


def _weigh_retries(flow: Record, channel: Record) -> Iterator[Evidence]:
    """An implant redials its dead server without end. Ordinary software backs off."""
    is_redialing = flow.is_failed and flow.protocol == TCP and channel.call_count >= _HISTORY_LENGTH
    if is_redialing and flow.direction == OUTBOUND and not flow.is_common_port:
        yield Evidence(
            "retry_without_backoff", 2.0, "keeps retrying without backoff, though the attempts fail"
        )


def _weigh_service(flow: Record) -> Iterator[Evidence]:
    if flow.protocol in (ICMP, ICMP6):
        yield weigh_ping(flow)
    elif flow.port == 53 and flow.is_nameless:
        yield Evidence("misused_port", 0.0, "TLS or HTTP on the port of DNS")
    elif flow.port in (_INFRASTRUCTURE_PORTS if flow.protocol == UDP else _RESOLVER_PORTS):
        yield Evidence(
            "periodic_service", -6.0, f"the service on port {flow.port} is periodic by design"
        )
    elif flow.protocol == UDP and flow.port in KEEPALIVE_PORTS:
        yield Evidence("keepalive_port", -5.0, f"clients of port {flow.port} send keepalives")
    elif flow.port in _MAILBOX_PORTS:
        yield Evidence("mailbox_port", -2.5, "mail clients poll on a timer")
    elif flow.protocol not in (TCP, UDP):
        yield Evidence("other_protocol", -2.5, "tunnels and routers send keepalives")
    elif flow.port in LOGIN_PORTS and flow.direction != OUTBOUND:
        yield Evidence("login_port", -3.0, "repeated logins are assessed as brute force")


def _weigh_direction(flow: Record, channel: Record) -> Iterator[Evidence]:
    if flow.direction == OUTBOUND:
        yield from weigh_destination(flow)
        # File sharing, or a NAT gateway's many users, must not hide an implant on the same address.
        is_steady = channel.call_count >= _HISTORY_LENGTH and channel.size_deviation <= 0.2
        if is_steady and flow.protocol == TCP and flow.is_answered and is_peer_to_peer(flow):
            yield Evidence("steady_peer", 1.5, "repeats one exchange, unlike a file sharing peer")
        if flow.name and flow.is_common_port and not flow.is_unresolved:
            yield Evidence("named_server", -0.6)  # Ordinary software polls named servers.
    elif flow.direction == INBOUND:
        yield Evidence("inbound_polling", -1.0, "inbound, as uptime monitors also are")
        if channel.client_count >= _MIN_PUBLIC_CLIENT_COUNT:
            reason = f"a public service, with {channel.client_count:,.0f} clients in a day"
            yield Evidence("public_service", -1.5, reason)
    else:
        yield Evidence("internal_polling", -3.0, "between local hosts, where polling is usual")


@kernel
def _track_calls(
    flows: Array,
    channels: StateTable,
    triggers: TriggerBuffer,
    services: StateTable,
    screen: Array,
    scratch: Array,
) -> None:
    for index, flow in enumerate(flows):
        near, far = get_upcoming_rows(flows, index)
        prefetch_entries(channels, _compute_channel_key(near), _compute_channel_key(far))
        if _is_full(channels):
            prefetch_call(screen, _compute_channel_key(near))
        # Unanswered inbound flows are scans. An outbound one may be calling a dead server.
        if not flow.is_relevant or (flow.direction == INBOUND and not flow.is_answered):
            continue
        is_infrastructure = flow.protocol == UDP and flow.port in _INFRASTRUCTURE_PORTS
        if flow.direction == INTERNAL and is_infrastructure:
            continue
        # Such channels cannot alert, and on a large network would evict those of slow beacons.
        is_popular = flow.host_count >= SATURATED_HOST_COUNT and not flow.is_new_destination
        if is_popular and flow.is_common_port and not (flow.is_nameless or flow.is_unresolved):
            continue
        channel = get_entry(channels, _compute_channel_key(flow))
        if _is_full(channels) and flow.direction == OUTBOUND and not is_infrastructure:
            _retain_if_regular(channels, channel, flow, screen)
        if not _add_call(channel, flow):
            continue
        count = channel.call_count
        if flow.direction == INBOUND:
            server = get_entry(services, combine_hashes(flow.destination, flow.port))
            server.client_count *= advance_clock(server, flow.end, DAY)
            server.client_count += count == 1 and (flow.lacks_flow_log or not flow.is_request)
            channel.client_count = server.client_count
        if count < _MIN_CALL_COUNT or count % (2 if count <= _HISTORY_LENGTH else 16):
            continue
        covered_seconds = _measure_periodicity(channel, scratch)
        if channel.period > _MAX_PERIOD_SECONDS:
            continue
        if channel.log_likelihood >= _MIN_LOG_LIKELIHOOD:
            elapsed = min(max(flow.start - channel.updated_at, 0), covered_seconds)
            channel.periodic_seconds = max(channel.periodic_seconds + elapsed, covered_seconds)
        if channel.log_likelihood >= _FINDING_LOG_LIKELIHOOD:
            # Evidence rises with these and the count, until they saturate.
            regularity = min(channel.log_likelihood, _SIGNIFICANT_LOG_LIKELIHOOD + 3)
            persistence = math.log2(min(channel.periodic_seconds, _PERSISTENT_SECONDS))
            level = 2 ** ((regularity + persistence + min(count, _AMPLE_CALL_COUNT) / 2) / 8)
            report_growth(triggers, index, channel, level, 0.0)
        elif channel.event_count >= _MIN_POLL_COUNT and (flow.is_nameless or flow.is_unresolved):
            report_growth(triggers, index, channel, 0.0, 0.0)
        channel.updated_at = flow.start


@inline_subroutine
def _compute_channel_key(flow: Record) -> np.uint64:
    return combine_three(flow.source, flow.identity, 2 * flow.port + flow.is_request)


@inline_subroutine
def _is_full(channels: StateTable) -> bool:
    """A table that is far from full also evicts a few entries, by chance."""
    return bool(channels.counters.eviction_count > len(channels.entries) // 32)


@inline_subroutine
def _retain_if_regular(channels: StateTable, channel: Record, flow: Record, screen: Array) -> None:
    """Among regular channels, favor more evidence, a rarer destination and a longer interval."""
    regular_count, interval = screen_call(screen, channel.key, flow.start)
    if channel.log_likelihood >= _MIN_LOG_LIKELIHOOD:
        regular_count, interval = MAX_REGULAR_COUNT, channel.period
    if regular_count >= _MIN_REGULAR_COUNT * (1 + (interval > _MAX_SCREENED_SECONDS)):
        hours = regular_count * min(interval / HOUR, 1.0) / max(flow.host_count, 1)
        turnover_count = _REGULAR_TURNOVER_COUNT + _TURNOVER_COUNT_PER_HOUR * hours
        extend_retention(channels, channel.key, turnover_count)


@inline_subroutine
def _add_call(channel: Record, flow: Record) -> bool:
    """Count the flow, and return True if it starts a new call."""
    is_logged_as_flow = flow.is_request and not flow.lacks_flow_log
    if is_logged_as_flow and flow.source_port != channel.latest_source_port:
        channel.latest_source_port = flow.source_port
        return False  # A connection's first request is already counted as its flow.
    is_first = count_event(channel, flow.start, flow.end)
    if is_first or flow.start - channel.origin > (2**31 - 1) / _TICKS_PER_SECOND:
        channel.origin = flow.start
        channel.call_count, channel.empty_count, channel.connected_seconds = 0, 0, 0
    channel.connected_seconds += flow.end - flow.start
    # A sensor logs a TCP connection's late retransmissions and keep-alives as further flows.
    is_same_socket = flow.protocol == TCP and flow.source_port == channel.latest_source_port
    is_fragment = is_same_socket and min(flow.sent_packets, flow.received_packets) <= 2
    channel.same_port_count = channel.same_port_count + 1 if is_same_socket else 0
    has_fixed_port = channel.same_port_count > _MAX_FRAGMENT_COUNT and not flow.is_midstream
    is_fragment &= not (flow.is_request or has_fixed_port)
    is_burst = abs(flow.start - channel.latest_start) < _BURST_SECONDS
    channel.latest_start, channel.latest_source_port = flow.start, flow.source_port
    if not is_first and (is_burst or is_fragment):
        return False
    position = channel.call_count % _HISTORY_LENGTH
    channel.call_times[position] = (flow.start - channel.origin) * _TICKS_PER_SECOND
    channel.call_sizes[position] = flow.sent_bytes + flow.received_bytes
    channel.call_count += 1
    channel.empty_count += flow.is_empty and flow.is_answered and flow.protocol == TCP
    return True


@subroutine
def _measure_periodicity(channel: Record, scratch: Array) -> float:
    """Set the channel's statistics from its latest calls, and return the seconds they cover."""
    count = min(channel.call_count, _HISTORY_LENGTH)
    values, sorted_values = scratch[0], scratch[1]
    for index in range(count):
        values[index] = channel.call_sizes[index]
    _sort_values(values, count, sorted_values)
    channel.median_size = sorted_values[count // 2]
    quartile_range = sorted_values[3 * count // 4] - sorted_values[count // 4]
    channel.size_deviation = quartile_range / 2 / max(channel.median_size, 1)

    for index in range(count):
        values[index] = channel.call_times[index] / _TICKS_PER_SECOND
    _sort_values(values, count, sorted_values)  # Logs are ordered by end time.
    interval_count = count - 1
    for index in range(interval_count):
        values[index] = sorted_values[index + 1] - sorted_values[index]
    _sort_values(values, interval_count, sorted_values)
    # A check-in may be several connections in quick succession, which count as one.
    shortest = max(0.05 * sorted_values[3 * interval_count // 4], _BURST_SECONDS)
    short_count = 0
    while short_count < interval_count and sorted_values[short_count] <= shortest:
        short_count += 1
    intervals = sorted_values[short_count:interval_count]

    channel.log_likelihood, covered_seconds = 0, 0.0
    for ratio, null_share in _BANDS:
        first, length = _find_fullest_band(intervals, ratio)
        log_likelihood = _compute_log_likelihood(length, len(intervals), null_share)
        if log_likelihood > channel.log_likelihood:
            channel.log_likelihood, covered_seconds = log_likelihood, 0.0
            for index in range(first, first + length):
                covered_seconds += intervals[index]
            channel.period = covered_seconds / length
            low, high = intervals[first], intervals[first + length - 1]
            channel.jitter = (high - low) / (high + low)
    return covered_seconds


@inline_subroutine
def _find_fullest_band(intervals: Array, ratio: float) -> tuple[int, int]:
    """Return the start and length of the longest run of sorted `intervals` within `ratio`."""
    best_first = best_length = first = 0
    for last in range(len(intervals)):
        # Merging bursts acts as a dead time, which would make fast Poisson arrivals look regular.
        while intervals[last] - _BURST_SECONDS > ratio * (intervals[first] - _BURST_SECONDS):
            first += 1
        if last - first + 1 > best_length:
            best_first, best_length = first, last - first + 1
    return best_first, best_length


@inline_subroutine
def _compute_log_likelihood(hit_count: int, count: int, null_share: float) -> float:
    """Return the binomial log likelihood ratio of `hit_count` in `count`, against `null_share`."""
    if hit_count <= max(null_share, 0.6) * count:
        return 0.0
    share, miss_count = hit_count / count, count - hit_count
    misses = miss_count * math.log((1 - share) / (1 - null_share)) if miss_count else 0.0
    return hit_count * math.log(share / null_share) + misses


@subroutine
def _sort_values(values: Array, count: int, result: Array) -> None:
    """Sort by counting smaller values. That vectorizes, so it is the fastest sort of 48 values."""
    for index in range(count):
        result[index] = -np.inf
    for index in range(count):
        value, rank = values[index], 0
        for other_index in range(count):
            rank += values[other_index] < value
        result[rank] = value
    for index in range(1, count):  # Equal values have one rank, and leave gaps after it.
        result[index] = max(result[index], result[index - 1])
