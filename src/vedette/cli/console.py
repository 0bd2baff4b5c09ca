"""The console command."""

import os
import signal
from pathlib import Path
from threading import Thread
from typing import Annotated

from typer import Argument, Option

from vedette.progress import logger


def run_console_command(
    store: Annotated[
        Path, Argument(metavar="STORE", help="The file that hunt or watch writes with --store.")
    ],
    port: Annotated[
        int, Option(metavar="N", min=0, max=65535, help="The TCP port. 0 selects a free one.")
    ] = 8470,
    host: Annotated[
        str,
        Option(metavar="ADDRESS", help="The address to listen on. Beyond loopback, needs a token."),
    ] = "127.0.0.1",
    server_name: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A DNS name by which browsers reach it. Needs a token."),
    ] = None,
) -> None:
    """Triage a store's incidents in a browser.

    The token is $VEDETTE_CONSOLE_TOKEN, or else a random one in the printed URL.

    Example: vedette console incidents.db
    """
    from vedette.console.server import TOKEN_VARIABLE, ConsoleServer

    token = os.environ.get(TOKEN_VARIABLE) or None
    with ConsoleServer(store, host, port, token, server_name or ()) as server:
        # An exception from a handler is lost if the signal arrives during a finalizer.
        signal.signal(signal.SIGTERM, lambda *_: Thread(target=server.stop).start())
        if not server.is_loopback:
            logger.warning("The connection is not encrypted. Use a TLS proxy or an SSH tunnel.")
        print(server.url, flush=True)
        logger.warning("Open this URL in a browser. Ctrl-C stops the console.")
        server.serve_requests()
