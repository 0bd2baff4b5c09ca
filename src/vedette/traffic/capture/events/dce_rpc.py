"""Connection-oriented DCE/RPC. Headers are cleartext even where the arguments are encrypted."""

import struct
from collections.abc import Hashable, Iterator
from contextlib import suppress
from uuid import UUID

from vedette.traffic.capture.events.common import EventFields
from vedette.traffic.logs.protocols import RPC_ENDPOINT_NAMES, RPC_OPERATION_NAMES
from vedette.traffic.lru_cache import LruCache

_REQUEST, _BIND, _ALTER_CONTEXT, _AUTH_3 = CLIENT_PDU_TYPES = (0, 11, 14, 16)
_VERSION = 5
_HEADER_BYTES = 16
_IS_FIRST_FRAGMENT = 0x01
_IS_LITTLE_ENDIAN = 0x10
_SYNTAX_BYTES = 20  # A UUID and a version.


class RpcParser:
    def __init__(self) -> None:
        self._endpoints: LruCache[tuple[Hashable, int], str] = LruCache()

    def parse_requests(self, association: Hashable, payload: bytes) -> Iterator[EventFields]:
        """Yield each call whose bind was captured. `association` is a connection or a pipe."""
        offset = 0
        with suppress(struct.error):  # The last PDU is truncated.
            while offset < len(payload) and payload[offset] == _VERSION:
                pdu_type, flags, encoding = struct.unpack_from("2x3B", payload, offset)
                byte_order = "<" if encoding & _IS_LITTLE_ENDIAN else ">"
                (size,) = struct.unpack_from(byte_order + "8xH", payload, offset)
                body = payload[offset + _HEADER_BYTES : offset + size]
                offset += max(size, _HEADER_BYTES)
                if pdu_type in (_BIND, _ALTER_CONTEXT):
                    self._bind_contexts(association, body, byte_order)
                elif pdu_type == _REQUEST and flags & _IS_FIRST_FRAGMENT:
                    context_id, opnum = struct.unpack_from(byte_order + "4xHH", body)
                    if endpoint := self._endpoints.get((association, context_id)):
                        name = RPC_OPERATION_NAMES.get(f"{endpoint}:{opnum}", f"unknown-{opnum}")
                        yield {"endpoint": endpoint, "operation": name}

    def _bind_contexts(self, association: Hashable, body: bytes, byte_order: str) -> None:
        (context_count,) = struct.unpack_from("8xB", body)
        offset = 12
        for _ in range(context_count):
            context_id, transfer_syntax_count, uuid_bytes = struct.unpack_from(
                byte_order + "HBx16s", body, offset
            )
            uuid = str(UUID(bytes_le=uuid_bytes) if byte_order == "<" else UUID(bytes=uuid_bytes))
            endpoint = RPC_ENDPOINT_NAMES.get(uuid, f"unknown-{uuid}")
            self._endpoints[association, context_id] = endpoint
            offset += 4 + _SYNTAX_BYTES * (1 + transfer_syntax_count)
