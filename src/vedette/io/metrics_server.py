"""The HTTP server for `--metrics`."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.registry import Collector

from vedette.errors import ErrorCode, InputError
from vedette.progress import logger

_DEFAULT_HOST = "127.0.0.1"


@contextmanager
def serve_metrics(collector: Collector, address: str) -> Iterator[None]:
    """Serve `collector` over HTTP at `address`: PORT or HOST:PORT. Port 0 is any free port."""
    host, _, port = address.rpartition(":")
    if not (port.isdecimal() and int(port) < 1 << 16):
        raise InputError(
            f"--metrics must be PORT or HOST:PORT, such as 9464, not {address!r}.",
            ErrorCode.INVALID_OPTION,
        )
    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(int(port), host.strip("[]") or _DEFAULT_HOST, registry)
    except (OSError, UnicodeError) as error:
        is_busy = getattr(error, "errno", None) == errno.EADDRINUSE
        raise InputError(
            f"--metrics {address}: cannot listen ({error}). Specify another address.",
            ErrorCode.RESOURCE_BUSY if is_busy else ErrorCode.INVALID_OPTION,
        ) from error
    logger.warning(
        f"Serving metrics at http://{host or _DEFAULT_HOST}:{server.server_port}/metrics"
    )
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
