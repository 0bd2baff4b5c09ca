"""Dispatch of the selected segments to the protocol parsers, and assembly of event batches."""

from collections import OrderedDict, defaultdict
from typing import NamedTuple

import numpy as np
import polars as pl

from vedette.traffic.capture import EventCallback
from vedette.traffic.capture.events import signatures
from vedette.traffic.capture.events.common import (
    KEY_SCHEMA,
    PENDING_TIMEOUT,
    Connection,
    EventFields,
    reverse_connection,
)
from vedette.traffic.capture.events.dce_rpc import RpcParser
from vedette.traffic.capture.events.dns import DnsParser
from vedette.traffic.capture.events.http import parse_http_request
from vedette.traffic.capture.events.smb import SmbParser
from vedette.traffic.capture.events.tls import parse_client_hello
from vedette.traffic.capture.headers import ByteArray, StructArray
from vedette.traffic.capture.records import convert_to_seconds, format_addresses
from vedette.traffic.logs.log_type import EVENT_KEY_COLUMNS, LogType
from vedette.traffic.logs.protocols import LOG_TYPES
from vedette.traffic.lru_cache import LruCache

MAX_INCOMPLETE_MESSAGES = 2048


class _Message(NamedTuple):
    message_type: int
    time: int
    connection: Connection  # From the sender.
    side: int
    payload: bytes


class EventExtractor:
    def __init__(self, on_events: EventCallback) -> None:
        self._on_events = on_events
        self._continuations = signatures.create_continuation_cache()
        self._incomplete_messages: OrderedDict[Connection, _Message] = OrderedDict()
        self._dns_parser = DnsParser()
        self._rpc_parser = RpcParser()
        self._smb_parser = SmbParser(self._rpc_parser)
        self._ssh_banner_sides: LruCache[Connection, int] = LruCache()
        self._events: dict[str, list[tuple[_Message, EventFields]]] = defaultdict(list)

    def extract_events(self, segments: StructArray, data: ByteArray, clock: int) -> None:
        """Report the events of tracked `segments`, and those that time out by `clock`."""
        matches = np.zeros(len(segments), signatures.MATCH_DTYPE)
        signatures.match_signatures(segments, data, self._continuations, matches)
        is_dns = matches["message_type"] == signatures.DNS
        transactions = self._dns_parser.parse_transactions(segments[is_dns], data, clock)
        if transactions is not None:
            self._on_events("dns", _create_event_frame(LOG_TYPES["dns"], transactions))
        is_selected = (matches["message_type"] != signatures.NO_MESSAGE) & ~is_dns
        self._add_segments(segments[is_selected], matches[is_selected], data)
        self._expire_messages(clock)
        while self._events:
            name, events = self._events.popitem()
            log_type = LOG_TYPES[name]
            self._on_events(name, _create_event_frame(log_type, _tabulate_events(log_type, events)))

    def _add_segments(self, segments: StructArray, matches: StructArray, data: ByteArray) -> None:
        for key, (side, start, size), (message_type, is_incomplete) in zip(
            segments[KEY_SCHEMA.names()].tolist(),
            segments[["side", "payload_start", "captured_payload"]].tolist(),
            matches.tolist(),
            strict=True,
        ):
            payload = data[start : start + size].tobytes()
            message = _Message(message_type, key[0], key[1:], side, payload)
            previous = self._incomplete_messages.pop(message.connection, None)
            if message_type == signatures.CONTINUATION:
                if not previous:
                    continue
                message = previous._replace(payload=previous.payload + payload)
            elif previous:
                self._parse_message(previous)
            if not is_incomplete:
                self._parse_message(message)
                continue
            self._incomplete_messages[message.connection] = message
            if len(self._incomplete_messages) > MAX_INCOMPLETE_MESSAGES:
                self._parse_message(self._incomplete_messages.popitem(last=False)[1])

    def _expire_messages(self, clock: int) -> None:
        """Parse the captured part of each message whose continuation is overdue."""
        for message in list(self._incomplete_messages.values()):
            if abs(clock - message.time) >= PENDING_TIMEOUT:
                self._parse_message(self._incomplete_messages.pop(message.connection))

    def _parse_message(self, message: _Message) -> None:
        connection, payload = message.connection, message.payload
        match message.message_type:
            case signatures.TLS:
                self._events["ssl"].append((message, parse_client_hello(payload)))
            case signatures.HTTP:
                if request := parse_http_request(payload):
                    self._events["http"].append((message, request))
            case signatures.SSH:
                self._add_ssh_banner(message)
            case signatures.SMB:
                for name, fields in self._smb_parser.parse_messages(connection, payload):
                    self._events[name].append((message, fields))
            case signatures.DCE_RPC:
                for fields in self._rpc_parser.parse_requests(connection, payload):
                    self._events["dce_rpc"].append((message, fields))

    def _add_ssh_banner(self, message: _Message) -> None:
        """Add one event for a connection, although both sides send a banner."""
        if message.side:
            message = message._replace(connection=reverse_connection(message.connection))
        if self._ssh_banner_sides.pop(message.connection) != 1 - message.side:
            self._ssh_banner_sides[message.connection] = message.side
            self._events["ssh"].append((message, {}))


def _tabulate_events(log_type: LogType, events: list[tuple[_Message, EventFields]]) -> pl.DataFrame:
    keys = [(message.time, *message.connection) for message, _ in events]
    return pl.DataFrame(keys, KEY_SCHEMA, orient="row").with_columns(
        pl.Series(name, [fields.get(name) for _, fields in events], dtype)
        for name, dtype in log_type.schema.items()
        if name not in EVENT_KEY_COLUMNS
    )


def _create_event_frame(log_type: LogType, raw_events: pl.DataFrame) -> pl.DataFrame:
    """Convert `KEY_SCHEMA` and a parser's columns to `log_type.schema`, ordered by time."""
    raw_events = raw_events.sort("time", maintain_order=True)
    columns = raw_events.to_dict()
    columns["ts"] = pl.Series(convert_to_seconds(raw_events["time"].to_numpy()))
    for side in ("src", "dest"):
        columns[f"{side}_ip"] = format_addresses(
            raw_events[f"{side}_high"].to_numpy(), raw_events[f"{side}_low"].to_numpy()
        )
    null_column = pl.Series().clear(len(raw_events))
    events = pl.DataFrame(
        {
            name: columns.get(name, null_column).cast(dtype)
            for name, dtype in log_type.schema.items()
        }
    )
    return events.with_columns(
        normalize(pl.col(name)).alias(name) for name, normalize in log_type.normalizers.items()
    )
