"""Cleartext SMB2 and SMB3: share mappings, opened files, and DCE/RPC over named pipes."""

import struct
from collections.abc import Iterator
from contextlib import suppress

from vedette.traffic.capture.events.common import (
    Connection,
    EventFields,
    reverse_connection,
)
from vedette.traffic.capture.events.dce_rpc import RpcParser
from vedette.traffic.lru_cache import LruCache

MAGIC = b"\xfeSMB"
HEADER_BYTES = 64
IS_RESPONSE = 0x01
TREE_CONNECT, CREATE, WRITE, IOCTL = 3, 5, 9, 11

_HEADER = struct.Struct("<8xIH2xI4xQ4xIQ16x")
_PIPE_TRANSCEIVE = 0x0011C017
_WRITE_ACCESS = 0x2 | 0x4 | 0x10000000 | 0x40000000  # Write, append, generic all and generic write.
_IS_DIRECTORY = 0x1
_MAX_NAME_BYTES = 1024
_STANDARD_PIPES = frozenset(
    (
        "atsvc",
        "eventlog",
        "lsarpc",
        "netlogon",
        "samr",
        "spoolss",
        "srvsvc",
        "svcctl",
        "winreg",
        "wkssvc",
    )
)


class SmbParser:
    def __init__(self, rpc_parser: RpcParser) -> None:
        self._rpc_parser = rpc_parser
        self._paths_by_message_id: LruCache[tuple[Connection, int], str] = LruCache()
        self._paths_by_tree_id: LruCache[tuple[Connection, int, int], str] = LruCache()

    def parse_messages(
        self, connection: Connection, payload: bytes
    ) -> Iterator[tuple[str, EventFields]]:
        """Yield the log type name and the fields of each event in a segment's `payload`."""
        for command in _iter_commands(payload):
            with suppress(struct.error):  # The command is truncated.
                yield from self._parse_command(connection, command)

    def _parse_command(
        self, connection: Connection, command: bytes
    ) -> Iterator[tuple[str, EventFields]]:
        status, command_code, flags, message_id, tree_id, session_id = _HEADER.unpack_from(command)
        if flags & IS_RESPONSE:
            connection = reverse_connection(connection)
            path = self._paths_by_message_id.pop((connection, message_id))
            if path and not status:
                self._paths_by_tree_id[connection, session_id, tree_id] = path
        elif command_code == TREE_CONNECT:
            path = _read_name(command, *struct.unpack_from("<4xHH", command, HEADER_BYTES))
            self._paths_by_message_id[connection, message_id] = path
            yield "smb", {"path": path}
        elif command_code == CREATE:
            path = self._paths_by_tree_id.get((connection, session_id, tree_id))
            yield "smb", _parse_create(command, path)
        elif command_code in (WRITE, IOCTL):
            file_id, data = _read_pipe_input(command_code, command)
            for fields in self._rpc_parser.parse_requests((connection, file_id), data):
                yield "dce_rpc", fields


def _iter_commands(payload: bytes) -> Iterator[bytes]:
    """Yield each command of each message, which is a length and a chain of commands."""
    if payload.startswith(MAGIC):
        payload = len(payload).to_bytes(4) + payload
    message_end = 0
    while payload.startswith(MAGIC, offset := message_end + 4):
        message_end = offset + int.from_bytes(payload[offset - 3 : offset])
        while offset < message_end and payload.startswith(MAGIC, offset):
            next_offset = int.from_bytes(payload[offset + 20 : offset + 24], "little")
            command_end = min(offset + next_offset, message_end) if next_offset else message_end
            yield payload[offset:command_end]
            offset = command_end


def _parse_create(command: bytes, path: str | None) -> EventFields:
    access, options, *name_range = struct.unpack_from("<24xI12xIHH", command, HEADER_BYTES)
    name = _read_name(command, *name_range)
    # Every pipe is opened for writing. The path is unknown if the mapping precedes the capture.
    is_pipe = path.upper().endswith("\\IPC$") if path else name.lower() in _STANDARD_PIPES
    is_write = access & _WRITE_ACCESS and name and not (is_pipe or options & _IS_DIRECTORY)
    return {
        "path": path,
        "file_name": name or "<share_root>",
        "action": "SMB::FILE_WRITE" if is_write else "SMB::FILE_OPEN",
    }


def _read_pipe_input(command_code: int, command: bytes) -> tuple[bytes, bytes]:
    """Return the file ID of a write or an IOCTL, and the data that it sends to that file."""
    if command_code == WRITE:
        offset, size, file_id = struct.unpack_from("<2xHI8x16s", command, HEADER_BYTES)
        return file_id, command[offset : offset + size]
    control_code, file_id, offset, size = struct.unpack_from("<4xI16sII", command, HEADER_BYTES)
    return file_id, command[offset : offset + size] if control_code == _PIPE_TRANSCEIVE else b""


def _read_name(command: bytes, offset: int, size: int) -> str:
    name: bytes = struct.unpack_from(f"{size}s", command, offset)[0] if size else b""
    return name[:_MAX_NAME_BYTES].decode("utf-16-le", errors="replace")
