"""Patterns: a fixed grid of cells over the features of each type of finding.

Models and messages identify a cell by its index, so any change needs a new `LAYOUT_VERSION`.
"""

import math
from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from vedette.section import Array
from vedette.traffic.detectors.base import format_duration
from vedette.traffic.incidents.features import Features
from vedette.traffic.incidents.incident import Incident

LAYOUT_VERSION = 1

_ADJACENT_SIMILARITIES = (1.0, 0.6, 0.2)


class _Axis(NamedTuple):
    labels: Sequence[str]
    locate: Callable[[Features], int]
    similarities: Sequence[float] = (1.0,)
    """Of two cells, by the difference of their indices. It is 0 beyond these."""


def _create_choice_axis(*choices: str | tuple[str, ...], default: str = "") -> _Axis:
    """Select the first choice that has a feature. A tuple is a label and then its features."""
    groups = [(item.replace("_", " "), item) if isinstance(item, str) else item for item in choices]

    def locate(features: Features) -> int:
        is_present = (not features.keys().isdisjoint(names) for _, *names in groups)
        return [*is_present, True].index(True)

    return _Axis([*(group[0] for group in groups), default], locate)


def _create_range_axis(
    name: str, label: str, edges: Sequence[float], format_value: Callable[[float], str]
) -> _Axis:
    texts = list(map(format_value, edges))
    ranges = [f"under {texts[0]}", *map(" to ".join, pairwise(texts)), f"over {texts[-1]}"]
    return _Axis(
        [f"{label} {text}" for text in ranges],
        lambda features: bisect(edges, features.get(name, 0)),
        _ADJACENT_SIMILARITIES,
    )


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e6:,.0f} MB" if byte_count >= 1e6 else f"{byte_count:,.0f} B"


_REMOTE = ("inbound", "is_inbound"), ("internal", "is_internal")
_DIRECTION = _create_choice_axis(*_REMOTE, default="outbound")
_SERVER = _create_choice_axis(("named server", "is_named"), default="bare address")
_DESTINATION = _create_choice_axis(*_REMOTE, ("named server", "is_named"), default="bare address")
_SERVICE = _create_choice_axis(
    (
        *("keepalive service", "periodic_service", "keepalive_port", "mailbox_port", "push_port"),
        *("other_protocol", "login_port", "log_shipping_port", "idle_udp"),
        *("ordinary_echo", "large_echo", "altered_echo"),
    ),
    ("uncommon port", "uncommon_port", "peer_to_peer"),
    default="common port",
)
_BEACON_AXES = (
    _DESTINATION,
    _SERVICE,
    _create_range_axis("size_deviation", "size deviation", [0.2], "{:.0%}".format)._replace(
        similarities=(1.0,)
    ),
    _create_range_axis("jitter", "jitter", [0.15], "{:.0%}".format),
    _create_range_axis(
        "period_seconds", "period", [8, 25, 80, 240, 720, 2160, 6480], format_duration
    ),
    _create_range_axis("median_bytes", "size", [500, 1500, 4500, 13500, 40000], _format_bytes),
)
_AXES_BY_TYPE = {
    "beacon": _BEACON_AXES,
    "long_connection": (
        _SERVER,
        _SERVICE,
        _create_range_axis(
            "bytes_per_second", "per second", [1, 3, 10, 30, 100, 1000, 30000], _format_bytes
        ),
    ),
    "upload": (
        _SERVER,
        _create_choice_axis(("UDP", "udp_upload"), "peer_to_peer", "uncommon_port"),
        _create_range_axis("surplus_bytes", "size", [1e7, 3e7, 1e8, 1e9], _format_bytes),
    ),
    "dns_tunnel": (
        _create_choice_axis("dns_poll_count", "query_bytes", "data_record_types"),
        _create_choice_axis("relayed_subdomains"),
        _create_range_axis("subdomain_length", "length evidence", [-1.5, 0], "{:g}".format),
    ),
    "dga": (
        _create_choice_axis("relayed_domains"),
        _create_range_axis("random_domains", "randomness evidence", [-1, 1], "{:g}".format),
    ),
    "lateral_movement": (
        _create_choice_axis(
            *("registry_export", "wmi_execution", "scheduled_task", "service_creation"),
            *("executable_write", "administrative_share", "winrm_session", "service_manager"),
            *("dcom_activation", "rdp_session", "ssh_session", "rpc_session", "smb_upload"),
            default="smb session",
        ),
        _create_choice_axis("blocked_edge", "fan_out", "shared_server", "established_edge"),
    ),
    "scan": (
        _DIRECTION,
        _create_choice_axis(("ports", "scanned_port_count"), ("hosts", "scanned_host_count")),
        _create_choice_axis("unreachable_peers", "mostly_answered"),
    ),
    "brute_force": (
        _DIRECTION,
        _create_choice_axis("failed_login_count", "login_service", "application_service"),
        _create_choice_axis("accepted_logins", "varied_sessions", "periodic_sessions"),
    ),
    "flood": (
        _DIRECTION,
        _create_choice_axis("shared_outage", "busy_server", "one_way_service", "single_client"),
    ),
}
_SHAPES = {name: tuple(len(axis.labels) for axis in axes) for name, axes in _AXES_BY_TYPE.items()}
*_START_INDICES, CELL_COUNT = accumulate(map(math.prod, _SHAPES.values()), initial=0)
_STARTS_BY_TYPE = dict(zip(_SHAPES, _START_INDICES, strict=True))


def locate_cell(finding_type: str, features: Features) -> int | None:
    """Return None for a type without patterns, and for a finding without features."""
    if not (features and (axes := _AXES_BY_TYPE.get(finding_type))):
        return None
    index = 0
    for axis in axes:
        index = index * len(axis.labels) + axis.locate(features)
    return _STARTS_BY_TYPE[finding_type] + index


def count_cells(incidents: Iterable[Incident]) -> Array:
    """Return the number of distinct destinations that `incidents` have in each cell."""
    pairs = {
        (locate_cell(item.type, item.features), item.domain or item.destination or item.source)
        for item in incidents
    }
    cells = np.array([cell for cell, _ in pairs if cell is not None], np.intp)
    return np.bincount(cells, minlength=CELL_COUNT)


def spread_values(values: Array, reduce: np.ufunc) -> Array:
    """Give each cell the `reduce` of all cells' values, each times its similarity to that cell."""
    blocks = []
    for name, block in zip(_SHAPES, np.split(values, _START_INDICES[1:]), strict=True):
        block = block.reshape(_SHAPES[name])
        for axis in _AXES_BY_TYPE[name]:
            indices = np.arange(len(axis.labels))
            distances = np.abs(indices[:, None] - indices)
            similarities = np.append(axis.similarities, 0).take(distances, mode="clip")
            # Each step moves the first axis to the end, so the last step restores the order.
            block = reduce.reduce(np.moveaxis(block, 0, -1)[..., None, :] * similarities, axis=-1)
        blocks.append(block.ravel())
    return np.concatenate(blocks)


def select_timing_only_cells() -> Array:
    """Return a mask of the beacons to a named server on a common port, in sizes that vary.

    Nothing but their timing is suspicious, whereas an idle implant repeats one request.
    """
    mask = np.zeros(CELL_COUNT, bool)
    beacons = mask[: math.prod(_SHAPES["beacon"])].reshape(_SHAPES["beacon"])
    beacons[_DESTINATION.labels.index("named server"), _SERVICE.labels.index("common port"), 1] = 1
    return mask


def describe_cell(cell: int) -> str:
    name = list(_SHAPES)[bisect(_START_INDICES, cell) - 1]
    indices = np.unravel_index(cell - _STARTS_BY_TYPE[name], _SHAPES[name])
    labels = (
        axis.labels[int(index)] for axis, index in zip(_AXES_BY_TYPE[name], indices, strict=True)
    )
    return ", ".join([name, *filter(None, labels)])
