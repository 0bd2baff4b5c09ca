"""Alerts as Suricata EVE JSON events, and the append-only log that stores them.

EveBox, Wazuh and Elastic read this format.
"""

import base64
import hashlib
import json
import os
import struct
import zlib
from collections.abc import Sequence
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from vedette.io.files import OutputType, translate_write_errors
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.incidents.open_incident import Alert
from vedette.traffic.incidents.types import OTHER_TYPE
from vedette.traffic.logs.schema import ICMP, ICMP6, ICMP_COUNTERPART_TYPES, SCTP, TCP, UDP

DEFAULT_SID_BASE = 1_900_000
"""In the range of signature IDs that is reserved for local rules."""
SID_COUNT = 10_000
SEVERITY_BY_DIRECTION = {"internal": 1, "outbound": 2, "inbound": 3}
"""1 is the most severe. An exposed host is probed all day, but a local host should not probe."""

_FIRST_CLASS_OFFSET = 100
_PROTOCOL_NAMES = {ICMP: "ICMP", TCP: "TCP", UDP: "UDP", ICMP6: "IPv6-ICMP", SCTP: "SCTP"}
_COMMUNITY_ID_SEED = bytes(2)
_FLOW_COLUMNS = {
    "pkts_toserver": "orig_pkts",
    "pkts_toclient": "resp_pkts",
    "bytes_toserver": "orig_ip_bytes",
    "bytes_toclient": "resp_ip_bytes",
}

_DEDUPLICATED_TAIL_BYTES = 16 << 20
_SAMPLE_BYTES = 1 << 16
_LINE_PREFIX = b'{"timestamp":"'

type EveEvent = dict[str, Any]


class AlertLog:
    """A JSON Lines file of events, which skips those that an earlier process has written.

    After a crash, the flows since the last saved position are read again and give identical lines.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._existing_line_hashes: set[int] = set()
        self._pending_newline = ""
        if path.is_file():
            self._read_existing_lines()

    def append_events(self, events: Sequence[EveEvent]) -> None:
        """Append and sync `events`. The file is reopened each time, so that it can be rotated."""
        lines = map(serialize_eve_event, events)
        new_lines = [f"{line}\n" for line in lines if hash(line) not in self._existing_line_hashes]
        with translate_write_errors(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as stream:
                stream.write(self._pending_newline + "".join(new_lines))
                stream.flush()
                if self._path.is_file():  # A saved position must never be ahead of its alerts.
                    os.fsync(stream.fileno())
        self._pending_newline = ""

    def _read_existing_lines(self) -> None:
        with self._path.open("rb") as stream:
            stream.seek(max(self._path.stat().st_size - _DEDUPLICATED_TAIL_BYTES, 0))
            lines = stream.read().decode(errors="replace").split("\n")
        self._existing_line_hashes = set(map(hash, lines))
        self._pending_newline = "\n" if lines[-1] else ""  # A full disk truncates the last line.


def create_eve_event(alert: Alert, sid_base: int = DEFAULT_SID_BASE) -> EveEvent:
    incident, record = alert.incident, alert.event
    endpoints = {name: record[name] for name in ("src_ip", "src_port", "dest_ip", "dest_port")}
    protocol = record.get("ip_proto", UDP if "query" in record else TCP)
    kind = incident.type_info.eve_name or incident.type
    metadata = {
        "kind": kind,
        "incident": incident.id,
        "update": alert.update_index,
        "flows": incident.event_count,
        "since": _format_timestamp(incident.first_seen),
        "direction": incident.direction,
        "score": f"{incident.score:.3f}",
        "severity": incident.severity,
        "domain": incident.domain,
        "technique": incident.type_info.technique,
        "uid": record["uid"],
    }
    if alert.is_closing:
        metadata |= {"closed": "true", "until": _format_timestamp(incident.last_seen)}
    return {
        "timestamp": _format_timestamp(alert.time),
        "flow_id": incident.id,
        "event_type": "alert",
        **_format_five_tuple(endpoints, protocol),
        "community_id": compute_community_id(**endpoints, protocol=protocol),
        "alert": {
            "action": "allowed",
            "gid": 1,
            "signature_id": sid_base + _get_signature_offset(incident),
            "rev": 1,
            "signature": f"Vedette: {incident.direction} {kind}",
            "category": incident.type_info.category,
            "severity": SEVERITY_BY_DIRECTION[incident.direction],
            # The prefix stops Elastic from remapping keys that it recognizes.
            "metadata": {"vedette_reasons": list(incident.reasons)}
            | {
                f"vedette_{key}": [str(value)]
                for key, value in metadata.items()
                if value is not None
            },
        },
        "flow": {key: record.get(column, 0) for key, column in _FLOW_COLUMNS.items()}
        | {"start": _format_timestamp(record["ts"])},
    }


def serialize_eve_event(event: EveEvent) -> str:
    return json.dumps(event, separators=(",", ":"))


def compute_community_id(
    src_ip: str, src_port: int, dest_ip: str, dest_port: int, protocol: int
) -> str:
    """Return a flow's Community ID, version 1. For ICMP, pass the flow record's port fields."""
    endpoints = [(ip_address(src_ip).packed, src_port), (ip_address(dest_ip).packed, dest_port)]
    if not _is_one_way_icmp(protocol, src_port):
        endpoints.sort()
    addresses, ports = zip(*endpoints, strict=True)
    message = _COMMUNITY_ID_SEED + b"".join(addresses) + bytes([protocol, 0])
    if protocol in (TCP, UDP, SCTP, ICMP, ICMP6):
        message += struct.pack(">HH", *ports)
    return "1:" + base64.b64encode(hashlib.sha1(message, usedforsecurity=False).digest()).decode()


def _is_one_way_icmp(protocol: int, icmp_type: int) -> bool:
    """Return True for an ICMP message type that has no request or reply counterpart."""
    return protocol in (ICMP, ICMP6) and protocol * 256 + icmp_type not in ICMP_COUNTERPART_TYPES


def _format_five_tuple(endpoints: dict[str, Any], protocol: int) -> dict[str, Any]:
    protocol_field = {"proto": _PROTOCOL_NAMES.get(protocol, f"{protocol:03}")}
    if protocol in (TCP, UDP, SCTP):
        return endpoints | protocol_field
    fields = {"src_ip": endpoints["src_ip"], "dest_ip": endpoints["dest_ip"]} | protocol_field
    if protocol in (ICMP, ICMP6):
        icmp_type = endpoints["src_port"]
        icmp_code = endpoints["dest_port"] if _is_one_way_icmp(protocol, icmp_type) else 0
        fields |= {"icmp_type": icmp_type, "icmp_code": icmp_code}
    return fields


def _get_signature_offset(incident: Incident) -> int:
    if incident.type_info is not OTHER_TYPE:
        return incident.type_info.signature_offset
    # A hash of the name, so that a class has the same ID in every model.
    name_hash = zlib.crc32(incident.type.encode())
    return _FIRST_CLASS_OFFSET + name_hash % (SID_COUNT - _FIRST_CLASS_OFFSET)


def _format_timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f%z")


def _is_alert_log(path: Path) -> bool:
    """Sample both ends of the file, since another program may have started or continued it."""
    with path.open("rb") as stream:
        lines = (stream.read(_SAMPLE_BYTES) + stream.readline(_SAMPLE_BYTES)).splitlines()
        stream.seek(max(stream.tell(), path.stat().st_size - _SAMPLE_BYTES))
        lines += stream.read(_SAMPLE_BYTES).splitlines()[1:]
    return all(map(_is_alert_line, lines))


def _is_alert_line(line: bytes) -> bool:
    if not _LINE_PREFIX.startswith(line[: len(_LINE_PREFIX)]):
        return False
    try:
        return "vedette_kind" in json.loads(line)["alert"]["metadata"]
    except json.JSONDecodeError:  # Truncated by a full disk.
        return True
    except KeyError, TypeError:
        return False


ALERT_LOG_OUTPUT = OutputType(
    "a Vedette alert log: it has content other than alerts", _is_alert_log, "append to"
)
