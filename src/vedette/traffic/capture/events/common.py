"""Types, limits and conversions that the protocol parsers share."""

import re

import polars as pl

from vedette.traffic.capture.headers import NANOSECONDS_PER_SECOND

KEY_SCHEMA = pl.Schema(
    dict.fromkeys(
        ("time", "src_high", "src_low", "src_port", "dest_high", "dest_low", "dest_port"), pl.Int64
    )
)
"""An event's time and connection, in the fields of `SEGMENT_DTYPE`."""

type Connection = tuple[int, ...]
"""The values of `KEY_SCHEMA` after the time."""

type EventFields = dict[str, str | None]

PENDING_TIMEOUT = 5 * NANOSECONDS_PER_SECOND
"""The wait for a response or a continuation. No flow times out sooner, so events precede flows."""

_UNPRINTABLE_BYTE = re.compile(rb"[^ -~]")


def reverse_connection(connection: Connection) -> Connection:
    return connection[3:] + connection[:3]


def escape_bytes(value: bytes) -> str:
    r"""Decode ASCII, with `\xNN` for each byte that is not printable."""
    return _UNPRINTABLE_BYTE.sub(lambda match: b"\\x%02x" % match[0][0], value).decode()
