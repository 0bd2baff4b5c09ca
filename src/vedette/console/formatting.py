"""The value formats of the console's pages. Every time is in UTC, as in the other outputs."""

from datetime import UTC, datetime

from vedette.durations import DAY, HOUR, MINUTE
from vedette.traffic.incidents.types import INCIDENT_TYPES

_TITLES_BY_TYPE = {"dns_tunnel": "DNS tunnel", "dga": "Generated domains"}


def format_type(incident_type: str) -> str:
    """Return a built-in type's title. A labeled class keeps the user's spelling."""
    if incident_type not in INCIDENT_TYPES:
        return incident_type
    return _TITLES_BY_TYPE.get(incident_type) or incident_type.replace("_", " ").capitalize()


def format_timestamp(seconds: float, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime(pattern)


def format_seconds(seconds: float) -> str:
    for unit, scale in (("d", DAY), ("h", HOUR), ("min", MINUTE)):
        if seconds >= 2 * scale:
            return f"{_format_rounded(seconds / scale)} {unit}"
    if 0 < seconds < 1:
        return f"{_format_rounded(1000 * seconds)} ms"
    return f"{_format_rounded(seconds)} s"


def format_age(seconds: float) -> str:
    """Format a time that has passed, coarsely enough that a page seldom changes."""
    for unit, scale, min_count in (("d", DAY, 2), ("h", HOUR, 2), ("min", MINUTE, 1)):
        if seconds >= min_count * scale:
            return f"{seconds // scale:,.0f} {unit} ago"
    return "just now"


def format_bytes(byte_count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= scale:
            return f"{_format_rounded(byte_count / scale)} {unit}"
    return f"{byte_count:.0f} B"


def format_compact(count: float) -> str:
    for suffix, scale, min_count in (("M", 1e6, 1e6), ("k", 1e3, 1e4)):
        if count >= min_count:
            return f"{_format_rounded(count / scale)}{suffix}"
    return f"{count:,.0f}"


def _format_rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}".removesuffix(".0")
