"""Sends bytes between named peers over NVIDIA FLARE's CellNet, on gRPC with mutual TLS.

This is the only module that imports FLARE. It uses only its messaging layer, without jobs,
administration, relaying or object deserialization.
"""

import json
import logging
import os
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Otherwise each port scan logs an error.

from nvflare.fuel.f3.cellnet.cell_cipher import InvalidCertChain
from nvflare.fuel.f3.cellnet.core_cell import CoreCell
from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey, MessagePropKey
from nvflare.fuel.f3.comm_config import CommConfigurator
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.stats_pool import StatsPoolManager
from nvflare.fuel.utils.config_service import ConfigService

from vedette.errors import ErrorCode, InputError
from vedette.federation.network import certificates
from vedette.federation.network.certificates import COORDINATOR_NAME, TlsCredentials
from vedette.federation.network.enrollment import MAX_ENROLLED_SITES
from vedette.federation.network.protocol import Address

MAX_MESSAGE_BYTES = 256 << 20
_HEADER_BYTES = 4096
_CHANNEL = "vedette"
_MUTUAL_TLS_OPTIONS = {"connection_security": "mtls"}
_CONNECT_TIMEOUT_SECONDS = 10
_GRPC_OPTIONS = {
    # An unresponsive peer is disconnected within 30 s.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.ping_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
    # A ping queues behind the data in flight. BDP probing allows 4 MB or more, which takes over
    # 30 s at 1 Mbit/s. Without it, flow control allows about 1 MiB, which takes 9 s.
    "grpc.http2.bdp_probe": 0,
    "grpc.so_reuseport": 0,
    "grpc.enable_http_proxy": 0,
    "grpc.dns_enable_srv_queries": 0,
    "grpc.service_config_disable_resolution": 1,
    "grpc.use_local_subchannel_pool": 1,
}

logging.getLogger("nvflare").addHandler(logging.NullHandler())
_flare_config_lock = threading.Lock()


class IncomingMessage(NamedTuple):
    peer: str
    """FLARE has verified this against the peer's certificate."""

    content: bytes | None
    """None when the connection has ended."""


class Channel(Protocol):
    """What a run needs of a `Link`. A standing federation gives each cycle its own."""

    def send(self, peer: str, content: bytes) -> None: ...

    def receive(self, timeout: float) -> IncomingMessage | None: ...

    def close(self) -> None: ...


class Link:
    """A message queue to and from the peers of one FLARE cell."""

    def __init__(self, cell: CoreCell) -> None:
        self._cell = cell
        self._incoming_messages: SimpleQueue[IncomingMessage] = SimpleQueue()
        self.connected = threading.Event()
        cell.add_incoming_filter("*", "*", self._enqueue_message)
        cell.set_cell_connected_cb(lambda _: self.connected.set())
        cell.set_cell_disconnected_cb(
            lambda peer: self._incoming_messages.put(IncomingMessage(peer.get_fqcn(), None))
        )

    def send(self, peer: str, content: bytes) -> None:
        """Send without blocking. Either the message is delivered or the connection ends."""
        self._cell.fire_and_forget(
            _CHANNEL, _CHANNEL, peer, Message(payload=content), optional=True
        )

    def receive(self, timeout: float) -> IncomingMessage | None:
        """Return the next message or disconnection, or None after `timeout` seconds."""
        try:
            return self._incoming_messages.get(timeout=timeout)
        except Empty:
            return None

    def close(self) -> None:
        self._cell.communicator.stop()

    def _enqueue_message(self, message: Message) -> Message:
        """Consume every message, so that FLARE never relays, decodes or executes one."""
        peer = message.get_prop(MessagePropKey.ENDPOINT).name
        route = map(message.get_header, (MessageHeaderKey.ORIGIN, MessageHeaderKey.DESTINATION))
        if tuple(route) == (peer, self._cell.get_fqcn()) and message.payload:
            self._incoming_messages.put(IncomingMessage(peer, bytes(message.payload)))
        return Message()


@contextmanager
def open_server_link(address: Address, credentials: TlsCredentials) -> Iterator[Link]:
    """Listen on `address` for the duration of the block."""
    try:
        socket.create_server(address).close()  # FLARE does not report a failure to bind.
    except OSError as error:
        raise InputError(
            f"Cannot listen on {address} ({error.strerror}). Stop the process that uses the port, "
            "or specify another address with --listen.",
            ErrorCode.RESOURCE_BUSY,
        ) from error
    with _start_cell(address, credentials) as link:
        _wait_for_listener(address)
    with closing(link):
        yield link


def open_client_link(address: Address, credentials: TlsCredentials) -> Link | None:
    """Connect to the coordinator. Return None if the attempt times out."""
    with _start_cell(address, credentials) as link:
        if link.connected.wait(_CONNECT_TIMEOUT_SECONDS):
            return link
    link.close()
    return None


@contextmanager
def _start_cell(address: Address, credentials: TlsCredentials) -> Iterator[Link]:
    """Start a cell. FLARE reads keys from files, which exist only until the block exits."""
    name = certificates.get_common_name(certificates.parse_certificate(credentials.certificate))
    role = "server" if name == COORDINATOR_NAME else "client"
    with tempfile.TemporaryDirectory() as directory:
        credential_paths = {
            key: f"{directory}/{key}" for key in ("ca_cert", f"{role}_cert", f"{role}_key")
        }
        for path, pem in zip(credential_paths.values(), credentials, strict=True):
            Path(path).write_text(pem)
        with _configure_flare(directory):
            try:
                cell = CoreCell(
                    name, f"grpc://{address}", True, credential_paths | _MUTUAL_TLS_OPTIONS
                )
            except InvalidCertChain as error:
                raise InputError(
                    "The federation's certificates are outside their validity period. Check this "
                    "machine's clock, or enroll the sites with a new --state directory.",
                    ErrorCode.INVALID_CREDENTIALS,
                ) from error
            finally:  # Cells that find each other in this registry would bypass TLS.
                CoreCell.ALL_CELLS.pop(name, None)
            link = Link(cell)
            cell.start()
        try:
            yield link
        except BaseException:
            link.close()
            raise


@contextmanager
def _configure_flare(directory: str) -> Iterator[None]:
    """Reset FLARE's process-wide configuration and statistics, and lock them for the block."""
    size_limit = {"grpc.max_receive_message_length": MAX_MESSAGE_BYTES + _HEADER_BYTES}
    options: list[Any] = list((_GRPC_OPTIONS | size_limit).items())
    config = {"grpc": {"max_workers": 2 * MAX_ENROLLED_SITES, "options": options}}
    Path(directory, "comm_config.json").write_text(json.dumps(config))
    with _flare_config_lock:
        ConfigService.reset()
        ConfigService.initialize({}, [directory])
        CommConfigurator.reset()
        StatsPoolManager.pools.clear()
        yield


def _wait_for_listener(address: Address) -> None:
    local_address = address._replace(host="127.0.0.1") if address.host == "0.0.0.0" else address
    for _ in range(100 * _CONNECT_TIMEOUT_SECONDS):
        with suppress(OSError), socket.create_connection(local_address, 1):
            return
        time.sleep(0.01)
    raise InputError(
        f"Cannot listen on {address}. Specify another address with --listen.",
        ErrorCode.RESOURCE_BUSY,
    )
