"""The network protocol: addresses, the message format and the run configuration.

A message is an `Envelope` on one line of JSON, followed by an optional safetensors body.
"""

import ipaddress
import json
import re
import secrets
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, field_validator

from vedette.config.settings import PATH_OPTIONS, Settings
from vedette.errors import BadMessageError, ErrorCode, InputError
from vedette.escaping import escape_control_characters
from vedette.federation.sparse_arrays import decode_sparse, encode_sparse
from vedette.section import Section, Sections
from vedette.storage import container

PROTOCOL_VERSION = f"{version('vedette')} (protocol 7)"
"""Each end runs its own code, so only identical releases compute the same results."""

BEGIN_REQUEST = "begin"
"""The network-only request that carries the `RunConfig`."""

FINISH_REQUEST = "finish"
"""The network-only request that carries the final model."""

MAX_REASON_LENGTH = 1000

DISCONNECT_TIMEOUT_SECONDS = 3
"""How long to wait for the peer to disconnect. Closing a link discards its unsent messages."""

_CONTAINER_TYPE = "message"
_INDEX_SECTION = "sparse index"
_MAX_ENVELOPE_BYTES = 8 * MAX_REASON_LENGTH
_NUMERIC_DTYPE_KINDS = "biuf"
_SIMULATION_SETTINGS = ("sites", "split", "site_column", "miss_rate")
_LOCAL_ONLY_SETTINGS = (*PATH_OPTIONS, "device")
_ADDRESS_PATTERN = re.compile(
    r"(?P<host>[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?):(?P<port>[0-9]{1,5})"
)

_WIRE_KEYS = {
    "message_type": "kind",
    "connection_id": "visit",
    "request_id": "ticket",
    "request_name": "request",
    "completed_round_count": "round",
    "is_replay": "catching_up",
    "process_id": "process",
    "domain_name": "domain",
    "reason": "note",
}
"""The key of each `Envelope` field, on the wire and in `sent.jsonl`."""


class VersionMismatchError(BadMessageError):
    code = ErrorCode.VERSION_MISMATCH

    def __init__(self, peer_version: object) -> None:
        super().__init__(
            f"version {str(peer_version)[:40]!r}, but the local version is {PROTOCOL_VERSION!r}"
        )


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Address:
        """Parse HOST:PORT, where HOST is a host name or an IPv4 address."""
        match = _ADDRESS_PATTERN.fullmatch(text.strip().lower())
        if not match or not 0 < int(match["port"]) < 1 << 16:
            raise InputError(
                f"Invalid address {text!r}. Specify HOST:PORT, with a host name or IPv4 address "
                "and a port from 1 to 65535, such as coordinator.example.org:8443.",
                ErrorCode.INVALID_OPTION,
            )
        return cls(match["host"], int(match["port"]))

    @property
    def ip(self) -> ipaddress.IPv4Address | None:
        """The host as an IP address, or None if it is a host name."""
        try:
            return ipaddress.IPv4Address(self.host)
        except ValueError:
            return None

    def get_bind_address(self) -> Address:
        """Return loopback for a loopback host, and otherwise 0.0.0.0: the host may be a router."""
        if self.host == "localhost":
            return self._replace(host="127.0.0.1")
        return self if self.ip and self.ip.is_loopback else self._replace(host="0.0.0.0")

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class Envelope(BaseModel):
    """The header of a message."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        strict=True,
        alias_generator=_WIRE_KEYS.__getitem__,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    message_type: Literal[
        "hello", "request", "reply", "refusal", "leave", "stop", "abort", "control"
    ]
    """`stop` disconnects one site, and `abort` ends a run or cycle that has failed. Only a standing
    federation sends `control` messages."""

    connection_id: str = Field(default="", max_length=64)
    """Random for each connection of a site, so that stale messages can be discarded."""

    request_id: NonNegativeInt = 0
    """Pairs a reply with its request."""

    request_name: str = Field(default="", pattern=r"^[a-z_]{0,40}$")
    completed_round_count: NonNegativeInt = 0
    is_replay: bool = False
    """The coordinator no longer awaits the reply, so the site executes the request and replies
    with an empty section."""

    process_id: str = Field(default="", max_length=64)
    """Random for each `join`, which distinguishes a reconnection from reuse of an invite."""

    domain_name: str = Field(default="", pattern=r"^[a-z_]{0,40}$")
    """In a hello, the data domain of the site's files."""

    reason: str = Field(default="", max_length=MAX_REASON_LENGTH)

    @field_validator("reason")
    @classmethod
    def _escape_reason(cls, reason: str) -> str:
        """The other end's text reaches exceptions, logs and stored files."""
        return escape_control_characters(reason)[:MAX_REASON_LENGTH]


@dataclass(frozen=True)
class RunConfig:
    """What the coordinator sends in `BEGIN_REQUEST`."""

    settings: Settings
    domain_name: str
    session_id: str = field(default_factory=lambda: secrets.token_hex(8))
    """Random for each start of the coordinator, including when it resumes a run."""

    def to_section(self, run_id: str) -> Section:
        settings = {
            name: value
            for name, value in self.settings.to_resolved_dict().items()
            if name not in _LOCAL_ONLY_SETTINGS
        }
        metadata = {"run": run_id, "session": self.session_id, "domain": self.domain_name}
        return Section(metadata | {"settings": settings})

    @classmethod
    def from_section(cls, section: Section) -> tuple[RunConfig, str]:
        """Validate an untrusted section, and return the configuration and the run id."""
        metadata = section.metadata
        if not metadata["settings"].keys().isdisjoint(_LOCAL_ONLY_SETTINGS):
            raise BadMessageError("its settings contain a path or a device")
        settings = Settings.model_validate(metadata["settings"])
        check_network_settings(settings)
        run_config = cls(settings, str(metadata["domain"]), str(metadata["session"]))
        return run_config, str(metadata["run"])


def check_network_settings(settings: Settings) -> None:
    """Raise if `settings` can only be used in a simulation."""
    for name in _SIMULATION_SETTINGS:
        if getattr(settings, name):
            raise InputError(
                f"--{name.replace('_', '-')} applies only to simulated sites. Remove it from the "
                "settings of a networked run.",
                ErrorCode.CONFLICTING_OPTIONS,
            )
    if settings.requires_pooled_data():
        raise InputError(
            f"--model {settings.model} requires pooled data, so it cannot train across machines. "
            "Choose another model.",
            ErrorCode.UNSUPPORTED_MODEL,
        )


def serialize_body(sections: Sections) -> bytes:
    return container.serialize_container(_CONTAINER_TYPE, sections)


def serialize_reply(reply: Section) -> bytes:
    """Return a body that `parse_body` reads as the one section "reply"."""
    encoded, index = encode_sparse(reply)
    return serialize_body({"reply": encoded} | ({_INDEX_SECTION: index} if index.arrays else {}))


def parse_body(body: bytes) -> Sections:
    """Parse an untrusted body. Raise `BadMessageError` if it is malformed."""
    try:
        sections = container.deserialize_container(_CONTAINER_TYPE, body, "")
        if index := sections.pop(_INDEX_SECTION, None):
            sections["reply"] = decode_sparse(sections["reply"], index)
    except Exception:  # Untrusted bytes can cause any exception in the parsers.
        raise BadMessageError("its body is not valid safetensors and JSON") from None
    for section in sections.values():
        arrays = section.arrays.values()
        is_numeric = all(array.dtype.kind in _NUMERIC_DTYPE_KINDS for array in arrays)
        if not (is_numeric and isinstance(section.metadata, dict)):
            raise BadMessageError("a section is not a metadata object with numeric arrays")
    return sections


def serialize_message(envelope: Envelope, body: bytes = b"") -> bytes:
    fields = {"version": PROTOCOL_VERSION} | envelope.model_dump(exclude_defaults=True)
    return json.dumps(fields, ensure_ascii=False).encode(errors="replace") + b"\n" + body


def parse_message(content: bytes) -> tuple[Envelope, bytes]:
    """Split an untrusted message into its validated envelope and its unparsed body."""
    try:
        newline_offset = content.index(b"\n", 0, _MAX_ENVELOPE_BYTES)
        fields = json.loads(content[:newline_offset])
        if fields["version"] != PROTOCOL_VERSION:
            raise VersionMismatchError(fields["version"])
        del fields["version"]
        return Envelope.model_validate(fields, by_name=False), content[newline_offset + 1 :]
    except ValueError, KeyError, TypeError, RecursionError:
        raise BadMessageError("its envelope is malformed") from None
