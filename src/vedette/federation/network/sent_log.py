"""The audit log of a site. Each message is logged before it is sent."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vedette.errors import ErrorCode, InputError
from vedette.federation.network import protocol
from vedette.federation.network.protocol import Envelope
from vedette.io.files import translate_write_errors, write_atomically
from vedette.section import Section

SENT_LOG_FILE = "sent.jsonl"
COPIES_DIRECTORY = "sent"
_LOCK_FILE = ".lock"

SentLogEntry = dict[str, Any]


class SentLog:
    def __init__(self, path: Path, copies_directory: Path | None) -> None:
        self._path = path
        self._copies_directory = copies_directory

    def serialize_and_log(self, envelope: Envelope, reply: Section | None = None) -> bytes:
        """Log a message, and return the bytes to send."""
        body = b"" if reply is None else protocol.serialize_reply(reply)
        content = protocol.serialize_message(envelope, body)
        entry: SentLogEntry = {"time": datetime.now(UTC).isoformat(timespec="milliseconds")}
        entry |= envelope.model_dump(exclude_defaults=True)
        entry |= {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        if reply:
            entry["facts"] = reply.metadata
            entry["arrays"] = {
                name: f"{array.dtype.name}{list(array.shape)}"
                for name, array in reply.arrays.items()
            }
        if self._copies_directory:
            write_atomically(self._copies_directory / entry["sha256"], content)
        with translate_write_errors(self._path), self._path.open("a") as stream:
            stream.write(json.dumps(entry) + "\n")
        return content


@contextmanager
def open_sent_log(output_directory: Path, keep_copies: bool) -> Iterator[SentLog]:
    """Lock `output_directory` for the duration of the block, and yield its log."""
    path = output_directory / SENT_LOG_FILE
    try:
        with translate_write_errors(path):
            output_directory.mkdir(parents=True, exist_ok=True)
            path.touch()
        lock = FileLock(output_directory / _LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"{output_directory}: is in use by another `vedette join`. Stop that process, or set "
            "a different --output.",
            ErrorCode.RESOURCE_BUSY,
        ) from None
    with lock:
        yield SentLog(path, output_directory / COPIES_DIRECTORY if keep_copies else None)


def is_directory_locked(directory: Path) -> bool:
    """Return True if a `vedette join` is running with this output directory."""
    if not (directory / _LOCK_FILE).exists():
        return False
    try:
        with FileLock(directory / _LOCK_FILE, timeout=0):
            return False
    except Timeout:
        return True


def read_sent_log(output_directory: Path) -> list[SentLogEntry]:
    return list(map(json.loads, (output_directory / SENT_LOG_FILE).read_text().splitlines()))
