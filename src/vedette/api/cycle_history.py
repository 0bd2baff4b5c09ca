"""Read and change the directory of a standing coordinator or site, whether or not it is running."""

from pathlib import Path
from typing import Any

from vedette.api.enrollment import StrPath
from vedette.federation.standing.status import read_status
from vedette.federation.standing.store import CycleStore


def get_status(directory: StrPath) -> dict[str, Any]:
    """Return the cycles, current model, connections and `problems` of a coordinator or site."""
    return read_status(CycleStore(Path(directory).expanduser()))


def roll_back(directory: StrPath, to: str | int | None = None) -> str:
    """Pin the previous model, or the one with the id or cycle number `to`, and return its id.

    In the coordinator's directory this applies to every site, and in a site's to that site.
    """
    with CycleStore(Path(directory).expanduser()).edit_history() as history:
        return history.pin_model(None if to is None else str(to))


def unpin_model(directory: StrPath) -> None:
    """Undo the pin of `roll_back`.

    A site returns to the federation's model. The coordinator keeps its model until the next cycle.
    """
    with CycleStore(Path(directory).expanduser()).edit_history() as history:
        history.is_pinned = False
