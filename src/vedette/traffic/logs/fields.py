"""Parsing of text fields as timestamps, numbers, addresses and labels."""

import ipaddress
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

import polars as pl

_OFFSET_TIME_FORMATS = (
    "%Y-%m-%dT%H:%M:%S%.f%#z",
    "%Y-%m-%d %H:%M:%S%.f%#z",
    "%Y-%m-%d %H:%M:%S%.f %#z",
    "%Y-%m-%d %H:%M:%S%.f UTC",
)
_NAIVE_TIME_FORMATS = (
    "%Y-%m-%d %H:%M:%S%.f",
    "%Y/%m/%d %H:%M:%S%.f",
    "%Y-%m-%dT%H:%M:%S%.f",
    "%Y/%m/%d.%H:%M:%S%.f",  # Argus's sample rarc.
)
_OFFSET_STEP_SECONDS = 900
"""Every time zone changes its offset at a multiple of this."""

# The machine that printed a name can have another /etc/services, and a container has none.
_COMMON_PORTS = {
    "ftp-data": 20,
    "ftp": 21,
    "ssh": 22,
    "telnet": 23,
    "smtp": 25,
    "domain": 53,
    "bootps": 67,
    "bootpc": 68,
    "http": 80,
    "www": 80,
    "www-http": 80,
    "kerberos": 88,
    "pop3": 110,
    "ntp": 123,
    "epmap": 135,
    "loc-srv": 135,
    "netbios-ns": 137,
    "netbios-dgm": 138,
    "netbios-ssn": 139,
    "imap": 143,
    "imap2": 143,
    "snmp": 161,
    "ldap": 389,
    "https": 443,
    "microsoft-ds": 445,
    "imaps": 993,
    "pop3s": 995,
    "ssdp": 1900,
    "ms-wbt-server": 3389,
    "mdns": 5353,
    "llmnr": 5355,
    "http-alt": 8080,
}
_OCTET_PATTERN = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4_PATTERN = rf"^(?:{_OCTET_PATTERN}\.){{3}}{_OCTET_PATTERN}$"


def parse_timestamps(values: pl.Series, is_local: bool = False) -> pl.Series:
    """Convert date-times, or epoch times in any unit from seconds to nanoseconds, to seconds.

    A date-time without an offset is in UTC, unless `is_local`. An unparsable value becomes null.
    """
    if values.dtype == pl.Datetime("us"):
        return values.cast(pl.Int64) / 1e6
    timestamps = values.cast(pl.Float64, strict=False)
    for _ in range(3):
        if not (is_too_large := timestamps >= 1e11).any():
            break
        timestamps = (timestamps / 1e3).zip_with(is_too_large, timestamps)
    if timestamps.null_count() == values.null_count():
        return timestamps
    timestamps = timestamps.fill_null(_parse_fixed_offset_times(values))
    for time_format in (*_NAIVE_TIME_FORMATS[:2], *_OFFSET_TIME_FORMATS, *_NAIVE_TIME_FORMATS[2:]):
        if timestamps.null_count() == values.null_count():
            break
        dates = values.str.to_datetime(time_format, time_unit="us", strict=False, cache=False)
        seconds = dates.to_physical() / 1e6
        if is_local and time_format in _NAIVE_TIME_FORMATS:
            seconds = _convert_local_times(seconds)
        timestamps = timestamps.fill_null(seconds)
    return timestamps


def parse_local_timestamps(values: pl.Series) -> pl.Series:
    """Parse times that a program printed in this machine's time zone, which `TZ` overrides."""
    return parse_timestamps(values, is_local=True)


def _convert_local_times(wall_clock_seconds: pl.Series) -> pl.Series:
    """Convert local times that were parsed as UTC. A repeated hour is read as its first pass."""
    if not (time.timezone or time.daylight):
        return wall_clock_seconds
    steps = (wall_clock_seconds // _OFFSET_STEP_SECONDS).cast(pl.Int64) * _OFFSET_STEP_SECONDS
    offsets = {}
    for step in steps.unique().drop_nulls():
        with suppress(OverflowError, OSError, ValueError):
            offsets[step] = (
                datetime.fromtimestamp(step, UTC).replace(tzinfo=None).timestamp() - step
            )
    return wall_clock_seconds + steps.replace_strict(offsets, default=None, return_dtype=pl.Float64)


def parse_user_timestamp(text: str, default_time_of_day: float = 0) -> float:
    """Convert an epoch time or any ISO 8601 form, which logs do not use, to epoch seconds.

    A date without a time is at `default_time_of_day` seconds. Raises ValueError for other text.
    """
    if re.fullmatch(r"\d+(\.\d+)?", text) and not re.fullmatch(r"(19|20)\d{6}", text):
        return float(parse_timestamps(pl.Series([text]))[0])
    try:
        date_time = datetime.fromisoformat(text.replace("/", "-"))
    except ValueError:
        raise ValueError(
            f"the time {text!r} is ambiguous. Use the form 2026-01-31T14:00:00Z, or epoch seconds"
        ) from None
    is_date_only = len(text) <= len("2026-01-31")
    timestamp = date_time.replace(tzinfo=date_time.tzinfo or UTC).timestamp()
    return timestamp + default_time_of_day * is_date_only


def _parse_fixed_offset_times(values: pl.Series) -> pl.Series:
    """Parse Suricata's times that have the first value's offset, six times faster than `%z`."""
    offset_match = re.search(r"([+-])([01]\d)([0-5]\d)$", values.drop_nulls()[0])
    zone, sign, hours, minutes = (
        offset_match.group(0, 1, 2, 3) if offset_match else ("Z", "+", 0, 0)
    )
    offset_microseconds = int(f"{sign}1") * (60 * int(hours) + int(minutes)) * 60_000_000
    time_format = f"%Y-%m-%dT%H:%M:%S.%6f{zone}"
    dates = values.str.to_datetime(time_format, time_unit="us", strict=False, cache=False)
    return (dates.to_physical() - offset_microseconds) / 1e6


def parse_integer(column: str | pl.Expr) -> pl.Expr:
    return (pl.col(column) if isinstance(column, str) else column).cast(pl.Int64, strict=False)


def parse_integer_or_hex(column: str) -> pl.Expr:
    text = pl.col(column)
    hexadecimal = text.str.strip_prefix("0x").str.to_integer(base=16, strict=False)
    return pl.when(text.str.starts_with("0x")).then(hexadecimal).otherwise(parse_integer(text))


def parse_optional_number(
    column: str, dtype: type[pl.DataType] = pl.Int64, unset_marker: str | None = None
) -> pl.Expr:
    """Parse a number. An unset value is null, and an invalid one is -1, which fails validation."""
    text = pl.col(column)
    is_set = text.is_not_null() if unset_marker is None else (text != unset_marker) & (text != "")
    return pl.when(is_set).then(text.cast(dtype, strict=False).fill_null(-1))


def resolve_port_names(values: pl.Series) -> pl.Series:
    """Replace service names, such as "https", by port numbers. An unknown name is unchanged."""

    def resolve_name(name: str) -> str:
        with suppress(OSError, ValueError):
            return str(_COMMON_PORTS.get(name) or socket.getservbyname(name))
        return name

    return map_masked_values(values, values.str.contains("^[a-zA-Z]"), resolve_name)


def normalize_addresses(values: pl.Series) -> pl.Series:
    """Return IP addresses in canonical form, and null for every other value."""
    distinct_values = values.unique()
    non_ipv4_values = distinct_values.filter(~distinct_values.str.contains(_IPV4_PATTERN))
    return _replace_values(values, non_ipv4_values, _normalize_ipv6)


def _normalize_ipv6(text: str) -> str | None:
    with suppress(OSError, ValueError):
        address = socket.inet_ntop(socket.AF_INET6, socket.inet_pton(socket.AF_INET6, text))
        return address.removeprefix("::ffff:") if "." in address else address
    return None


def parse_cidr(text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    """Parse a user's address or CIDR block. Raises ValueError if it is invalid or ambiguous."""
    try:
        interface = ipaddress.ip_interface(text.strip())
    except ValueError:
        raise ValueError(
            f"{text!r} is not an IP address or a CIDR block such as 10.0.0.0/8"
        ) from None
    if interface.ip != interface.network.network_address:
        raise ValueError(
            f"{text!r} has host bits set. Specify {interface.ip} or {interface.network}"
        )
    return interface.network


def map_masked_values(
    values: pl.Series, mask: pl.Series, transform: Callable[[str], str | None]
) -> pl.Series:
    """Apply `transform` where `mask` is true, calling it once for each distinct value."""
    return _replace_values(values, values.filter(mask).unique(), transform)


def _replace_values(
    values: pl.Series, old_values: pl.Series, transform: Callable[[str], str | None]
) -> pl.Series:
    if old_values.is_empty():
        return values
    return values.replace(
        old_values, pl.Series([transform(text) for text in old_values], dtype=pl.String)
    )


def normalize_flow_label(coarse_label: pl.Expr, detailed_label: pl.Expr) -> pl.Expr:
    """Combine two label fields into "benign", an attack class, or null."""
    lowercase_label = coarse_label.str.to_lowercase()
    return (
        pl.when(lowercase_label.is_in(["benign", "normal"]))
        .then(pl.lit("benign"))
        .when(lowercase_label == "malicious")
        .then(detailed_label.fill_null("malicious"))
        .when(~lowercase_label.is_in(["background", "unknown"]))
        .then(pl.coalesce(detailed_label, coarse_label))
    )
