"""The home network, configured or estimated from flows, and the direction of a flow."""

import ipaddress
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from vedette.progress import format_names, logger
from vedette.section import Array, Arrays
from vedette.traffic.features.addresses import CidrSet, encode_addresses
from vedette.traffic.logs.schema import CONN_STATES

DIRECTIONS = ("outbound", "inbound", "internal")
OUTBOUND, INBOUND, INTERNAL = range(3)

_PRIVATE_CIDRS = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7")
_ON_LINK_CIDRS = (
    *("0.0.0.0/32", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3"),
    *("::/127", "fe80::/10", "ff00::/8"),
)
"""Loopback, link-local, multicast and broadcast addresses are in every home network."""
_MIN_EXTERNAL_FRACTION_TO_WARN = 0.1
_MIN_EXTERNAL_FLOWS_TO_WARN = 100

_MIN_DEGREE_RATIO = 8
_MAX_PREFIX_PAIRS = 20_000
_IPV4_FLAG = 1 << 63
_IS_UNANSWERED_STATE = np.isin(CONN_STATES, ("S0", "REJ", "RSTOS0", "RSTRH", "SH", "SHR"))


class FlowEndpoints(NamedTuple):
    sources: Array
    """This and `destinations` are from `encode_addresses`."""
    destinations: Array
    directions: Array
    """Indices in `DIRECTIONS`."""
    is_answered: Array


class HomeNetwork:
    """The configured CIDR blocks, else private ranges, the log's local flags and an estimate."""

    def __init__(self, cidrs: Sequence[str] = ()) -> None:
        self.configured_cidrs = list(cidrs)
        self.estimator = HomeNetworkEstimator()
        self._cidr_set = CidrSet([*(cidrs or _PRIVATE_CIDRS), *_ON_LINK_CIDRS])
        self._reset_counts()

    def locate_endpoints(self, flows: pl.DataFrame, is_counted: bool = True) -> FlowEndpoints:
        """Encode each flow's addresses, classify its direction, and update the estimate.

        A flow between two external hosts counts as outbound, because its source may be spoofed.
        `is_counted` is False for records that repeat a flow, which `describe_mismatch` omits.
        """
        sources = encode_addresses(flows["src_ip"])
        destinations = encode_addresses(flows["dest_ip"])
        states = flows["conn_state"].to_physical().to_numpy()
        is_answered = ~_IS_UNANSWERED_STATE[states] & (flows["resp_pkts"].to_numpy() > 0)
        from_home = self._cidr_set.contains_addresses(sources)
        to_home = self._cidr_set.contains_addresses(destinations)
        if not self.configured_cidrs:
            from_home |= flows["local_orig"].eq_missing(True).to_numpy()
            to_home |= flows["local_resp"].eq_missing(True).to_numpy()
            is_evidence = is_answered & ~(from_home | to_home)
            if is_evidence.any() and self.estimator.add_flows(
                sources[is_evidence], destinations[is_evidence]
            ):
                self._reset_counts()
        if self.estimator.cidrs:
            from_home |= self.estimator.cidr_set.contains_addresses(sources)
            to_home |= self.estimator.cidr_set.contains_addresses(destinations)
        if is_counted:
            is_external = ~(from_home | to_home)
            self._external_count += int(np.count_nonzero(is_external))
            self._answered_count += int(np.count_nonzero(is_answered))
            self._external_answered_count += int(np.count_nonzero(is_external & is_answered))
        directions = np.where(to_home, np.where(from_home, INTERNAL, INBOUND), OUTBOUND)
        return FlowEndpoints(sources, destinations, directions.astype(np.int32), is_answered)

    def get_cidr_set(self) -> CidrSet:
        """Return the configured or private blocks, and those that are estimated so far."""
        return self._cidr_set | self.estimator.cidr_set

    def describe_mismatch(self) -> str | None:
        """Return a warning if many flows have neither endpoint in the home network."""
        # The fraction is of answered flows: a spoofed flood says nothing about the network.
        if (
            self._external_count < _MIN_EXTERNAL_FLOWS_TO_WARN
            or self._external_answered_count < _MIN_EXTERNAL_FRACTION_TO_WARN * self._answered_count
        ):
            return None
        if self.configured_cidrs:
            return (
                f"{self._external_count:,} flows have neither endpoint in the home network, and "
                "count as outbound. Specify all your ranges, including public and IPv6 ranges, "
                "with --home-net."
            )
        return (
            f"{self._external_count:,} flows are between public addresses with no identifiable "
            "local endpoint, and count as outbound. Specify your ranges with --home-net."
        )

    def _reset_counts(self) -> None:
        self._external_count = 0
        self._answered_count = 0
        self._external_answered_count = 0


class HomeNetworkEstimator:
    """Infers public home prefixes from the graph of prefixes that communicate.

    A prefix is local if it communicates with itself, or has far more peers than its peers have.
    """

    def __init__(self) -> None:
        self.cidrs: list[str] = []
        self.cidr_set = CidrSet(self.cidrs)
        self._pairs = pl.DataFrame(schema={"prefix": pl.UInt64, "peer": pl.UInt64})
        self._reported_cidrs: set[str] = set()

    def add_flows(self, sources: Array, destinations: Array) -> bool:
        """Add answered flows between public addresses. Return True if `cidrs` changed."""
        if len(self._pairs) >= _MAX_PREFIX_PAIRS:
            return False
        prefixes = _encode_prefixes(sources), _encode_prefixes(destinations)
        return self._add_pairs(np.minimum(*prefixes), np.maximum(*prefixes))

    def export_state(self) -> Arrays:
        pairs = self._pairs
        return {"block": pairs["prefix"].to_numpy(), "partner": pairs["peer"].to_numpy()}

    def restore_state(self, arrays: Arrays) -> None:
        self._add_pairs(arrays["block"], arrays["partner"])

    def _add_pairs(self, prefixes: Array, peers: Array) -> bool:
        pairs = self._pairs.vstack(pl.DataFrame({"prefix": prefixes, "peer": peers})).unique()
        if len(pairs) == len(self._pairs):
            return False
        self._pairs = pairs
        cidrs = list(map(_format_prefix, _find_home_prefixes(pairs)))
        if cidrs == self.cidrs:
            return False
        self.cidrs = cidrs
        self.cidr_set = CidrSet(cidrs)
        if new_cidrs := [cidr for cidr in cidrs if cidr not in self._reported_cidrs]:
            self._reported_cidrs.update(new_cidrs)
            logger.warning(
                f"Inferred from the flows that the home network includes {format_names(new_cidrs)}."
                " If that is wrong, specify your ranges with --home-net."
            )
        return True


def _find_home_prefixes(pairs: pl.DataFrame) -> list[int]:
    edges = pairs.vstack(pairs.select(prefix="peer", peer="prefix")).with_columns(
        peer_degree=pl.len().over("peer"), is_self_loop=pl.col("prefix") == pl.col("peer")
    )
    is_hub = pl.len() >= _MIN_DEGREE_RATIO * pl.col("peer_degree").median()
    prefixes = edges.group_by("prefix").agg(is_home=pl.col("is_self_loop").any() | is_hub)
    return prefixes.filter("is_home")["prefix"].sort().to_list()


def _encode_prefixes(addresses: Array) -> Array:
    """Return each address's /24 or /48, the longest prefixes that are routed on the Internet."""
    high_words, low_words = addresses.T
    ipv4_prefixes = low_words >> 8 & 0xFFFFFF | _IPV4_FLAG
    return np.asarray(np.where(high_words == 0, ipv4_prefixes, high_words >> 16))


def _format_prefix(prefix: int) -> str:
    if prefix & _IPV4_FLAG:
        return str(ipaddress.IPv4Network(((prefix ^ _IPV4_FLAG) << 8, 24)))
    return str(ipaddress.IPv6Network((prefix << 80, 48)))
