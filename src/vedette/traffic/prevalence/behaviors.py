"""Behaviors: a channel's full name, port, timing and size, as keys that sites can count.

A registered domain, or even a full name, says nothing about a channel: attackers rent popular
services. Only a behavior that other sites have too earns a discount.
"""

import math
from collections.abc import Collection, Sequence
from itertools import product
from operator import attrgetter

import polars as pl

from vedette.traffic.incidents.features import Features
from vedette.traffic.incidents.types import DISCOUNTED_TYPES
from vedette.traffic.names import get_registered_domain
from vedette.traffic.ranking.findings import LabeledFinding

MIN_HOST_COUNT = 3
"""A behavior of fewer hosts is endorsed only by a verdict or a label."""

_PERIOD_BIN_RATIO, _SIZE_BIN_RATIO, _JITTER_BIN_WIDTH = 1.25, 2.0, 0.2
_TOLERANCE = 0.4
"""In bins. Two sites' measurements of one program differ, and may lie on two sides of an edge."""
_SCHEMA = pl.Schema(
    {"domain": pl.String, "source": pl.String, "first_seen": pl.Float64, "last_seen": pl.Float64}
    | {"flow_count": pl.Int64, "is_alert": pl.Boolean, "label": pl.String, "is_polled": pl.Boolean}
)


def list_behavior_keys(
    finding_type: str, name: str | None, features: Features, tolerance: float = _TOLERANCE
) -> list[str]:
    """Return the key of the name and port alone, and then that of each bin within `tolerance`.

    Sites must agree on the keys, so never change them.
    """
    if not (name and finding_type in DISCOUNTED_TYPES and "is_outbound" in features):
        return []
    size = features.get("median_bytes", features.get("bytes_per_second", 0))
    coordinates = (
        math.log(max(features.get("period_seconds", 0), 1), _PERIOD_BIN_RATIO),
        features.get("jitter", 0) / _JITTER_BIN_WIDTH,
        math.log(max(size, 1), _SIZE_BIN_RATIO),
    )
    bins = (sorted({round(value - tolerance), round(value + tolerance)}) for value in coordinates)
    server_key = f"{name} {finding_type} {features['port']:.0f}"
    return [server_key, *(" ".join([server_key, *map(str, indices)]) for indices in product(*bins))]


def list_finding_keys(finding: LabeledFinding) -> list[str]:
    incident = finding.incident
    return list_behavior_keys(incident.type, incident.domain, incident.features)


def summarize_behaviors(
    findings: Sequence[LabeledFinding], domains: pl.Series, polled_names: Collection[str]
) -> pl.DataFrame:
    """Return a row for each behavior under `domains`, with its key as `domain`, busiest first.

    Only a behavior of `polled_names` can be endorsed.
    """
    external_domains = set(domains)
    get_columns = attrgetter("source", "first_seen", "last_seen", "event_count", "is_alert")
    rows = [
        (key, *get_columns(item), label, item.domain in polled_names)
        for finding in findings
        for item, label in [finding]
        if item.domain and get_registered_domain(item.domain) in external_domains
        for key in list_finding_keys(finding)
    ]
    is_benign, is_malicious = (pl.col("label").eq_missing(name) for name in ("benign", "malicious"))
    behaviors = pl.DataFrame(rows, _SCHEMA, orient="row").group_by("domain")
    return behaviors.agg(
        pl.min("first_seen"),
        pl.max("last_seen"),
        pl.sum("flow_count"),
        has_incident=(is_malicious | (pl.col("is_alert") & ~is_benign)).any(),
        is_benign=is_benign.filter("is_polled").any(),
        is_widespread=pl.col("source").filter("is_polled").n_unique() >= MIN_HOST_COUNT,
    ).sort("flow_count", "domain", descending=True)
