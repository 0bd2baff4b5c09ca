"""`CycleChannel`: one cycle's use of a long-lived link, at either end."""

from collections.abc import Callable
from typing import NamedTuple

from vedette.federation.network.link import IncomingMessage


class CycleChannel(NamedTuple):
    """A `Channel` whose `receive` serves the control messages while it waits."""

    send: Callable[[str, bytes], None]
    receive: Callable[[float], IncomingMessage | None]

    def close(self) -> None:
        """Do nothing: the link outlives the cycle."""
