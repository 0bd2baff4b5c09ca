"""`StandingCoordinator`: starts each cycle when it is due, and publishes its model."""

import gc
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from vedette.federation.network.certificates import get_expiry_time
from vedette.federation.network.dispatcher import REDACTED_ABORT_REASON, ConnectionManager
from vedette.federation.network.enrollment import SiteRegistry
from vedette.federation.network.link import open_server_link
from vedette.federation.network.protocol import Address
from vedette.federation.network.renewal import renew_authority
from vedette.federation.network.transport import PREPARATION_TIMEOUT_SECONDS, WaitLimits
from vedette.federation.protections.sampling.exact_runs import register_exact_run
from vedette.federation.protections.sampling.roster import Roster
from vedette.federation.standing.cycle_connections import CycleConnections
from vedette.federation.standing.messages import POLL_INTERVAL_SECONDS, Announcement
from vedette.federation.standing.schedule import Schedule
from vedette.federation.standing.sessions import SiteSessions
from vedette.federation.standing.status import format_time, log_cycle_failure
from vedette.federation.standing.store import CycleStore
from vedette.progress import format_names, logger
from vedette.storage.lineage import Lineage

_RETRY_DELAY_SECONDS = 3600
_AUTHORITY_CHECK_INTERVAL_SECONDS = 3600


class CoordinatorOptions(NamedTuple):
    state_directory: Path
    listen_address: Address | None
    schedule: Schedule
    retries_early: bool
    """False if a failed cycle costs privacy budget, and so must wait for the schedule."""
    get_limits: Callable[[int], WaitLimits]
    """From the number of enrolled sites."""
    run_cycle: Callable[[ConnectionManager, WaitLimits, Path, Roster, Lineage], list[str]]
    """Trains or resumes in the cycle's directory, and returns the sites that took part."""


class StandingCoordinator:
    """Has one thread: a running cycle polls the link, which also serves the control messages."""

    def __init__(self, store: CycleStore, options: CoordinatorOptions) -> None:
        self._store, self._options = store, options
        self._history = store.load_history()
        self._start_time = time.time()
        self._has_started_cycle = False
        self._next_refresh_time = 0.0

    def serve_cycles(self) -> NoReturn:
        """Listen until the process ends. A renewed authority requires a new listener."""
        state_directory = self._options.state_directory
        while True:
            enrollment = renew_authority(state_directory)
            self._ca_certificate = enrollment.ca_certificate
            address = Address.parse(enrollment.address)
            bind_address = self._options.listen_address or address.get_bind_address()
            authority = enrollment.load_authority(state_directory)
            credentials = authority.issue_coordinator_credentials(address)
            with open_server_link(bind_address, credentials) as link:
                logger.warning(f"Listening on {bind_address} for {len(enrollment.sites)} sites.")
                self._sessions = SiteSessions(
                    link, state_directory, self._store, self._create_announcement()
                )
                while self._wait_for_cycle():
                    self._run_cycle()

    def _wait_for_cycle(self) -> bool:
        """Wait until a cycle is due and its sites are connected. False if the authority changed."""
        sessions = self._sessions
        if (due_time := self._get_due_time()) > time.time():
            logger.warning(f"The next cycle starts at {format_time(due_time)}.")
        next_authority_check_time = 0.0
        start_deadline = math.inf
        has_warned = False
        while True:
            self._poll_sessions(POLL_INTERVAL_SECONDS)
            now = time.monotonic()
            if now >= next_authority_check_time:
                next_authority_check_time = now + _AUTHORITY_CHECK_INTERVAL_SECONDS
                enrollment = renew_authority(self._options.state_directory)
                if enrollment.ca_certificate != self._ca_certificate:
                    return False
            if time.time() < self._get_due_time():
                continue
            limits = self._get_limits()
            if len(sessions.connected) < limits.quorum:
                start_deadline = math.inf
                if not has_warned:
                    logger.warning(f"A cycle is due. Waiting for a quorum of {limits.quorum}.")
                has_warned = True
                continue
            absent_names = sorted({*sessions.enrolled_names} - {*sessions.connected})
            if absent_names and start_deadline == math.inf:
                start_deadline = now + limits.connect_timeout
                logger.warning(
                    f"A cycle is due. Waiting up to {limits.connect_timeout:g} s for "
                    f"{format_names(absent_names)}."
                )
            if now >= start_deadline or not absent_names:
                return True

    def _get_due_time(self) -> float:
        """A time that passed while the coordinator was down gives one cycle, at once."""
        if not self._history.cycles:
            return 0.0
        latest = self._history.cycles[-1]
        if latest.ended_at is None:
            return latest.started_at
        # A clock that was once set to the future must not postpone every later cycle.
        ended_at = latest.ended_at if latest.ended_at <= time.time() else self._start_time
        due_time = self._options.schedule.get_next_time(ended_at)
        if latest.has_model:
            return due_time
        if not self._has_started_cycle:  # The operator may have restarted with other settings.
            return ended_at
        retry_delay = _RETRY_DELAY_SECONDS if self._options.retries_early else math.inf
        return min(due_time, ended_at + retry_delay)

    def _run_cycle(self) -> None:
        store, sessions = self._store, self._sessions
        with store.edit_history() as history:
            interrupted = history.find_latest_cycle("running")
            cycle = interrupted or history.open_cycle(history.create_cycle_id())
        self._has_started_cycle |= not interrupted
        logger.warning(f"{'Resuming' if interrupted else 'Starting'} cycle {cycle.id}.")
        self._refresh_state()
        # Every connected site gets the time to read its logs.
        limits = self._get_limits()._replace(connect_timeout=PREPARATION_TIMEOUT_SECONDS)
        channel = sessions.open_cycle_channel(self._poll_sessions)
        model_path = store.get_model_path(cycle.id)
        registry = SiteRegistry(self._options.state_directory)
        connections = CycleConnections(channel, registry, sessions, limits, model_path)
        lineage = Lineage(cycle.id, cycle.started_at, cycle.parent_id)
        roster = Roster(
            register_exact_run=partial(register_exact_run, self._options.state_directory),
            exact_sites=history.get_exact_sites(cycle),
        )
        site_names, failure = [], None
        try:
            site_names = self._options.run_cycle(
                connections, limits, model_path.parent, roster, lineage
            )
        except OSError:  # Such as a full disk. The cycle resumes when the service restarts.
            raise
        except Exception as error:
            failure = log_cycle_failure(cycle.id, error)
            connections.close(REDACTED_ABORT_REASON)
        sessions.close_cycle_channel()
        self._end_cycle(cycle.id, site_names, roster, failure)
        gc.collect()

    def _end_cycle(
        self, cycle_id: str, site_names: list[str], roster: Roster, error: Exception | None
    ) -> None:
        has_model = self._store.get_model_path(cycle_id).exists()
        with self._store.edit_history() as history:
            cycle = history.end_cycle(cycle_id, has_model, error)
            cycle.site_names = site_names
            history.record_exact_sites(cycle, roster.exact_sites)
            if has_model:
                history.offer_model(cycle)
        if history.current_id == cycle_id:
            logger.warning(f"Cycle {cycle_id} has finished, and its model is current.")
        elif has_model:
            logger.warning(
                f"Cycle {cycle_id} has finished, but model {history.current_id} is pinned. To use "
                f"new models again, run: vedette rollback {self._store.directory} --unpin"
            )
        self._refresh_state()

    def _get_limits(self) -> WaitLimits:
        return self._options.get_limits(len(self._sessions.enrolled_names))

    def _poll_sessions(self, timeout: float) -> None:
        self._sessions.receive_reply(timeout)
        if time.monotonic() >= self._next_refresh_time:
            self._refresh_state()

    def _refresh_state(self) -> None:
        """Reload the history, which `vedette rollback` edits, and publish any change."""
        self._next_refresh_time = time.monotonic() + POLL_INTERVAL_SECONDS
        self._history = self._store.load_history()
        announcement = self._create_announcement()
        self._sessions.set_announcement(announcement)
        self._store.save_status(self._create_status(announcement))

    def _create_announcement(self) -> Announcement:
        history = self._history
        running = history.find_latest_cycle("running")
        return Announcement(
            running_cycle_id=running.id if running else None,
            next_cycle_time=self._get_due_time() if history.cycles and not running else None,
            model_ids=[cycle.id for cycle in history.list_ancestry()],
            rolled_back_ids=[cycle.id for cycle in history.cycles if cycle.is_rolled_back],
            is_pinned=history.is_pinned,
            ca_certificate=self._ca_certificate,
        )

    def _create_status(self, announcement: Announcement) -> dict[str, Any]:
        sessions = self._sessions
        sites = {}
        for name, site in sessions.registry.enrollment.sites.items():
            report = sessions.get_report(name)
            sites[name] = {
                "is_connected": name in sessions.connected,
                "model_id": report and report.current_id,
                "is_pinned": bool(report and report.is_pinned),
                "error_code": report and report.error_code,
                "certificate_expiry_time": site.get_expiry_time(),
            }
        return {
            "schedule": self._options.schedule.expression,
            "next_cycle_time": announcement.next_cycle_time,
            "quorum": self._get_limits().quorum,
            "authority_expiry_time": get_expiry_time(self._ca_certificate),
            "sites": sites,
        }
