"""The status of a standing coordinator or site, read from its output directory."""

import time
import traceback
from datetime import UTC, datetime
from typing import Any

from vedette.errors import VedetteError
from vedette.federation.network.sent_log import is_directory_locked
from vedette.federation.standing.store import CycleStore
from vedette.progress import logger

type Status = dict[str, Any]

_EXPIRY_WARNING_SECONDS = 14 * 86400


def read_status(store: CycleStore, is_running: bool | None = None) -> Status:
    """Return the history and the service's last saved state. Times are epoch seconds."""
    history = store.load_history()
    if is_running is None:
        is_running = is_directory_locked(store.directory)
    status = {
        "role": "site" if history.site_name else "coordinator",
        "is_running": is_running,
        **history.model_dump(),
        **store.load_status(),
    }
    if not is_running:  # What the service last saved is stale.
        for cycle in status["cycles"]:
            if cycle["state"] == "running":
                cycle["state"] = "interrupted"
        for end in (status, *status.get("sites", {}).values()):
            if "is_connected" in end:
                end["is_connected"] = False
    return status | {"problems": _list_problems(status)}


def format_time(epoch_seconds: float) -> str:
    return f"{datetime.fromtimestamp(epoch_seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


def log_cycle_failure(cycle_id: str, error: Exception) -> Exception:
    """Log `error`, and return it without its traceback, which retains the cycle's data."""
    if not isinstance(error, VedetteError | OSError | MemoryError):
        traceback.print_exception(error)
    logger.error(f"Cycle {cycle_id} failed. {error}")
    return error.with_traceback(None)


def find_last_ended_cycle(status: Status) -> dict[str, Any] | None:
    return next((cycle for cycle in reversed(status["cycles"]) if cycle["ended_at"]), None)


def _list_problems(status: Status) -> list[dict[str, str]]:
    """Return what needs an operator, each with a stable `code` and a `message`."""
    messages = []
    sites = status.get("sites", {})
    if not status["is_running"]:
        messages.append(("not-running", "The service is not running."))
    elif status.get("is_connected") is False:
        messages.append(("not-connected", f"The site is not connected to {status['coordinator']}."))
    elif (count := sum(site["is_connected"] for site in sites.values())) < status.get("quorum", 0):
        messages.append(("no-quorum", f"The quorum is {status['quorum']}, with {count} connected."))
    if (cycle := find_last_ended_cycle(status)) and cycle["error"]:
        messages.append(("cycle-failed", f"Cycle {cycle['id']}: {cycle['error']}"))
    if status["is_pinned"] or status.get("is_federation_pinned"):
        location = "here" if status["is_pinned"] else "at the coordinator"
        messages.append(
            (
                "pinned",
                f"Model {status['current_id']} is pinned, so new models are not used until "
                f"`vedette rollback DIR --unpin` is run {location}.",
            )
        )
    # A connected site renews its own certificate.
    for name, site in (sites or {status["site_name"]: status}).items():
        expiry_time = site.get("certificate_expiry_time")
        is_expiring = expiry_time and expiry_time < time.time() + _EXPIRY_WARNING_SECONDS
        if is_expiring and not site["is_connected"]:
            messages.append(
                (
                    "certificate-expiring",
                    f"Site {name} must connect before {format_time(expiry_time)}, when its "
                    "certificate expires, or get a new invite from `vedette enroll --renew`.",
                )
            )
    return [{"code": code, "message": message} for code, message in messages]
