"""The keys of a message and of the sent log, and failures to write that log."""

import json

import pytest

from vedette.errors import BadMessageError
from vedette.federation.network import protocol
from vedette.federation.network.protocol import Envelope
from vedette.federation.network.sent_log import SentLog, open_sent_log, read_sent_log
from vedette.io.files import WriteError

WIRE_FIELDS = {
    "kind": "request",
    "visit": "a",
    "ticket": 1,
    "request": "train",
    "round": 2,
    "catching_up": True,
    "process": "b",
    "domain": "tabular",
    "note": "c",
}


def encode_envelope(fields):
    return json.dumps({"version": protocol.PROTOCOL_VERSION} | fields).encode() + b"\n"


def test_wire_and_sent_log_keys_are_stable(tmp_path):
    envelope, _ = protocol.parse_message(encode_envelope(WIRE_FIELDS))
    assert envelope.model_fields_set == Envelope.model_fields.keys()
    with open_sent_log(tmp_path, keep_copies=False) as sent_log:
        assert sent_log.serialize_and_log(envelope) == encode_envelope(WIRE_FIELDS)
    (entry,) = read_sent_log(tmp_path)
    assert list(entry) == ["time", *WIRE_FIELDS, "bytes", "sha256"]


def test_python_field_names_are_rejected_on_the_wire():
    with pytest.raises(BadMessageError):
        protocol.parse_message(encode_envelope({"message_type": "hello"}))


def test_reason_is_escaped_and_bounded():
    reason = "\x1b[2J\n\u202e".ljust(protocol.MAX_REASON_LENGTH, "x")
    fields = {"version": protocol.PROTOCOL_VERSION, "kind": "abort", "note": reason}
    envelope, _ = protocol.parse_message(json.dumps(fields).encode() + b"\n")
    assert envelope.reason == r"\x1b[2J\n\u202e".ljust(protocol.MAX_REASON_LENGTH, "x")


def test_full_disk_error_names_sent_log(tmp_path):
    path = tmp_path / "sent.jsonl"
    path.symlink_to("/dev/full")
    with pytest.raises(WriteError, match=r"sent\.jsonl"):
        SentLog(path, None).serialize_and_log(Envelope(message_type="hello"))
