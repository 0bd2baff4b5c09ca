"""The baseline: an independent implementation of RITA v5's scoring, with its default settings.

A pair is listed at a beacon score of 0.7 or one hour of total duration, and a domain at 100
subdomains. Threat intelligence, strobes and the severity modifiers are not implemented.
"""

import ipaddress
from collections import Counter
from itertools import groupby

import numpy as np
import polars as pl

from benchmarks.scenarios.detections import Analysis, Detection, get_time_range
from vedette.durations import DAY
from vedette.traffic.names import get_registered_domain, is_domain_name, map_distinct

PRIVATE_CIDRS = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fd00::/8")

_NEVER_INCLUDED_CIDRS = (
    *("0.0.0.0/32", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/4", "255.255.255.255/32"),
    *("::/127", "fe80::/10", "ff00::/8"),
)
_MIN_VALUES = {"beacon": 0.7, "long_connection": 3600, "dns_tunnel": 100}
_SEVERITY_THRESHOLDS = {
    "beacon": (0.5, 0.7, 0.9, 1.0),
    "long_connection": (3600, 14_400, 28_800, 43_200),
    "dns_tunnel": (100, 500, 800, 1000),
}
_SEVERITY_SCORES = (0.2, 0.4, 0.6, 0.8)
_MIN_UNIQUE_TIME_COUNT = 4
_BIN_COUNT = 24
_MIN_SKEW_RANGE = 10
_MODE_SENSITIVITY = 0.05
_MIN_BIMODAL_BIN_COUNT = 11
_MIN_DURATION_BIN_COUNT = 6
_IDEAL_RUN_LENGTH = 12


def run_rita(telemetry, home_net=PRIVATE_CIDRS, time_range=None):
    """Return the listed pairs and domains. `time_range` defaults to that of the flows.

    RITA analyzes the last 24 hours. For a longer log, this returns the union over all its days.
    """
    first_time, last_time = time_range or get_time_range(telemetry.flows)
    day_count = max(round((last_time - first_time) / DAY), 1)
    connections = _select_connections(telemetry, home_net)
    detections = list(_detect_subdomains(telemetry.events.get("dns")))
    for end_time in np.linspace(last_time, first_time + DAY, day_count):
        start_time = max(first_time, end_time - DAY)
        is_in_window = (pl.col("ts") + pl.col("duration")).is_between(start_time, end_time)
        detections += _detect_pairs(connections.filter(is_in_window), start_time, end_time)
    # RITA shows one row for a pair, so a beacon that is also a long connection counts once.
    rows = {}
    for detection in sorted(detections, key=lambda detection: -detection.score):
        key = detection.source, detection.domain or detection.destination
        rows.setdefault(key, detection)
    hosts = dict.fromkeys(source for source, _ in rows)
    return Analysis(list(rows.values()), list(hosts))


def compute_beacon_scores(times, sizes, start_time, end_time):
    """Return the interval, size, histogram and duration scores, whose mean is the beacon score."""
    seconds, counts_per_second = np.unique(np.floor(times), return_counts=True)
    bin_counts, _ = np.histogram(
        seconds.clip(start_time, end_time),
        _BIN_COUNT,
        (start_time, end_time),
        weights=counts_per_second,
    )
    coverage = (seconds[-1] - seconds[0]) / (end_time - start_time)
    return (
        _score_regularity(np.diff(seconds)),
        _score_regularity(sizes),
        _score_histogram(bin_counts),
        _score_duration(bin_counts, coverage),
    )


def _score_regularity(values):
    """Average the scores of Bowley's skewness and of the median absolute deviation."""
    values = np.sort(values)
    half_count = len(values) // 2
    lower, median, upper = map(np.median, (values[:half_count], values, values[-half_count:]))
    has_skew = upper - lower >= _MIN_SKEW_RANGE and lower < median < upper
    skewness = (lower + upper - 2 * median) / (upper - lower) if has_skew else 0
    dispersion = np.median(np.abs(values - median)) / median if median >= 1 else 1
    return (1 - abs(skewness) + max(1 - dispersion, 0)) / 2


def _score_histogram(bin_counts):
    """Return the maximum of the flatness and the fraction of bins in the two largest modes."""
    flatness = max(1 - bin_counts.std() / bin_counts.mean(), 0)
    heights = bin_counts[bin_counts > 0]
    if len(heights) < _MIN_BIMODAL_BIN_COUNT:
        return flatness
    modes = Counter(heights // np.ceil(heights.max() * _MODE_SENSITIVITY)).most_common(2)
    return max(flatness, min(sum(count for _, count in modes) / (len(heights) - 1), 1))


def _score_duration(bin_counts, coverage):
    if np.count_nonzero(bin_counts) < _MIN_DURATION_BIN_COUNT:
        return 0
    runs = groupby(np.tile(bin_counts > 0, 2))  # A run can wrap around.
    run_length = max(len(list(run)) for is_active, run in runs if is_active)
    return min(max(coverage, run_length / _IDEAL_RUN_LENGTH), 1)


def _select_connections(telemetry, home_net):
    """Return outbound flows and proxy requests, with the TLS or HTTP name of each."""
    schema = {"uid": pl.String, "name": pl.String, "is_proxied": pl.Boolean}
    names = [pl.DataFrame(schema=schema)]
    if (http := telemetry.events.get("http")) is not None:
        names.append(http.select("uid", name="host", is_proxied=pl.col("method") == "CONNECT"))
    if (ssl := telemetry.events.get("ssl")) is not None:
        names.append(ssl.select("uid", name="server_name", is_proxied=False))
    first_names = pl.concat(names).drop_nulls("name").unique("uid", keep="first")
    flows = telemetry.flows.join(first_names, on="uid", how="left")
    is_external = ~_match_cidrs(flows["dest_ip"], (*home_net, *_NEVER_INCLUDED_CIDRS))
    is_included = is_external | flows["is_proxied"].fill_null(False)
    return flows.filter(_match_cidrs(flows["src_ip"], home_net) & is_included)


def _match_cidrs(addresses, cidrs):
    networks = list(map(ipaddress.ip_network, cidrs))

    def is_contained(text):
        address = ipaddress.ip_address(text)
        return any(address in network for network in networks)

    return map_distinct(addresses, is_contained, pl.Boolean)


def _detect_pairs(connections, start_time, end_time):
    """Score each source and name, then each pair of addresses that no scored name covers."""
    has_enough_times = pl.col("ts").floor().n_unique() >= _MIN_UNIQUE_TIME_COUNT
    is_scored = has_enough_times | (pl.col("duration").sum() >= _MIN_VALUES["long_connection"])
    has_scored_name = pl.col("name").is_not_null() & is_scored.over("src_ip", "name")
    connections = connections.with_columns(name=pl.when(has_scored_name).then("name")).filter(
        pl.col("name").is_not_null() | pl.col("name").is_null().all().over("src_ip", "dest_ip")
    )
    pairs = connections.group_by(
        "src_ip", target=pl.coalesce("name", "dest_ip"), maintain_order=True
    ).agg(
        pl.first("dest_ip", "name", "dest_port"),
        "ts",
        "orig_ip_bytes",
        pl.sum("duration"),
        has_enough_times=has_enough_times,
        is_scored=is_scored,
    )
    for pair in pairs.filter("is_scored").iter_rows(named=True):
        endpoints = pair["src_ip"], pair["dest_ip"], pair["name"], pair["dest_port"]
        reason = f"{len(pair['ts'])} connections, {pair['duration']:.0f} s in total"
        yield from _create_detection("long_connection", pair["duration"], reason, *endpoints)
        if pair["has_enough_times"]:
            scores = compute_beacon_scores(pair["ts"], pair["orig_ip_bytes"], start_time, end_time)
            reason += f", beacon score {np.mean(scores):.3f}"
            yield from _create_detection("beacon", np.mean(scores), reason, *endpoints)


def _detect_subdomains(queries):
    """Count distinct names per registered domain. RITA names no source, so use the first."""
    if queries is None:
        return
    queries = queries.filter(is_domain_name(pl.col("query")))
    domains = queries.group_by(
        domain=map_distinct(queries["query"], get_registered_domain, pl.String), maintain_order=True
    ).agg(pl.first("src_ip"), pl.n_unique("query"))
    for domain, source, count in domains.drop_nulls().iter_rows():
        yield from _create_detection(
            "dns_tunnel", count, f"{count} subdomains", source, None, domain, 53
        )


def _create_detection(detection_type, value, reason, source, destination, domain, port):
    if value < _MIN_VALUES[detection_type]:
        return []
    score = float(np.interp(value, _SEVERITY_THRESHOLDS[detection_type], _SEVERITY_SCORES))
    return [Detection(detection_type, source, destination, domain, score, (reason,), port=port)]
