"""`StandingSite`: stays connected, takes part in each cycle, and follows the current model."""

import gc
import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple, NoReturn

from vedette.errors import BadMessageError, VedetteError
from vedette.federation.network import protocol
from vedette.federation.network.certificates import (
    COORDINATOR_NAME,
    TlsCredentials,
    get_expiry_time,
)
from vedette.federation.network.client import (
    connect_with_retry,
    create_stop_error,
    parse_coordinator_message,
)
from vedette.federation.network.enrollment import check_certificate_expiry
from vedette.federation.network.link import Channel, IncomingMessage, Link
from vedette.federation.network.protocol import Address, Envelope
from vedette.federation.network.renewal import RenewableCredentials
from vedette.federation.network.sent_log import SENT_LOG_FILE, SentLog
from vedette.federation.standing.cycle_channel import CycleChannel
from vedette.federation.standing.history import CycleRecord
from vedette.federation.standing.messages import (
    CYCLE_SCOPE,
    POLL_INTERVAL_SECONDS,
    Announcement,
    SiteReport,
)
from vedette.federation.standing.site_models import ModelLocalizer, SiteModels
from vedette.federation.standing.status import log_cycle_failure
from vedette.federation.standing.store import CycleStore
from vedette.progress import logger

_MIN_REPORT_INTERVAL_SECONDS = 0.5
_MAX_REPORT_INTERVAL_SECONDS = 600.0
"""An unchanged report is repeated, in case the coordinator has dropped the site's session."""
_MAX_SENT_LOG_BYTES = 4 << 20


class SiteCycle(NamedTuple):
    record: CycleRecord
    credentials: TlsCredentials
    connect: Callable[[], Channel]
    process_id: str


class SiteOptions(NamedTuple):
    site_name: str
    coordinator_address: Address
    credentials: RenewableCredentials
    run_cycle: Callable[[SiteCycle], None]
    localize_model: ModelLocalizer


class _CycleEndedError(Exception):
    """The coordinator has ended the cycle in which the site is still taking part."""


class StandingSite:
    """Has one thread: a running cycle polls the link, which also serves the control messages."""

    def __init__(self, store: CycleStore, options: SiteOptions) -> None:
        self._store, self._options = store, options
        self._models = SiteModels(store, options.site_name, options.localize_model)
        self._process_id = secrets.token_hex(8)
        self._sequence_numbers = count(1)
        self._link: Link | None = None
        self._announcement: Announcement | None = None
        """The latest on the current connection."""
        self._active_cycle_id: str | None = None
        self._fatal_error: VedetteError | None = None
        self._next_refresh_time = 0.0
        self._warn_once = cache(logger.warning)

    def join_cycles(self) -> NoReturn:
        """Run until the process ends, or raise if the coordinator rejects the site."""
        try:
            while True:
                self._connect()
                cycle_id = self._get_running_cycle_id()
                cycle = self._store.load_history().find_cycle(cycle_id)
                if cycle_id and (not cycle or cycle.state == "running"):
                    self._run_cycle(cycle_id)
                else:
                    self._receive_message(POLL_INTERVAL_SECONDS)
        finally:
            if self._link:
                self._link.close()

    def _run_cycle(self, cycle_id: str) -> None:
        with self._store.edit_history() as history:
            record = history.open_cycle(cycle_id)
        logger.warning(f"Taking part in cycle {cycle_id}.")
        self._active_cycle_id = cycle_id
        self._refresh_state()
        credentials = self._options.credentials.current
        failure = None
        try:
            self._options.run_cycle(
                SiteCycle(record, credentials, self._open_channel, self._process_id)
            )
        except _CycleEndedError:
            pass
        except Exception as error:
            failure = error if error is self._fatal_error else log_cycle_failure(cycle_id, error)
        self._active_cycle_id = None
        self._end_cycle(cycle_id, failure)
        if self._fatal_error:
            raise self._fatal_error
        self._refresh_state()
        gc.collect()

    def _end_cycle(self, cycle_id: str, error: Exception | None) -> None:
        has_model = self._store.get_model_path(cycle_id).exists()
        with self._store.edit_history() as history:
            cycle = history.end_cycle(cycle_id, has_model, error)
        if not error:
            logger.warning(f"{cycle.state.capitalize()} cycle {cycle_id}.")

    def _open_channel(self) -> Channel:
        link = self._connect()
        if self._has_cycle_ended():
            raise _CycleEndedError
        return CycleChannel(link.send, self._receive_cycle_message)

    def _receive_cycle_message(self, timeout: float) -> IncomingMessage | None:
        deadline = time.monotonic() + timeout
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            if message := self._receive_message(min(remaining_seconds, POLL_INTERVAL_SECONDS)):
                return message
            if self._has_cycle_ended():
                # A site that was slow to adopt the model still writes its remaining outputs.
                if self._store.get_model_path(self._active_cycle_id).exists():
                    return IncomingMessage(COORDINATOR_NAME, None)
                raise _CycleEndedError
        return None

    def _get_running_cycle_id(self) -> str | None:
        return self._announcement.running_cycle_id if self._announcement else None

    def _has_cycle_ended(self) -> bool:
        return bool(self._announcement) and self._get_running_cycle_id() != self._active_cycle_id

    def _connect(self) -> Link:
        """Return a link on which the coordinator has announced its state. There is no timeout."""
        while not (self._link and self._announcement):
            if not self._link:
                self._save_status()
                options = self._options
                self._link = connect_with_retry(
                    options.coordinator_address, options.credentials.current, math.inf
                )
                self._connection_id = secrets.token_hex(8)
                self._announced_sequence_number = -1
                self._sent_report: SiteReport | None = None
                self._refresh_state()
            self._receive_message(POLL_INTERVAL_SECONDS)
        return self._link

    def _receive_message(self, timeout: float) -> IncomingMessage | None:
        """Handle at most one control message. Return a disconnection, or a message of a cycle."""
        assert self._link
        if time.monotonic() >= self._next_refresh_time:
            self._refresh_state()
        if not (message := self._link.receive(timeout)):
            return None
        if message.content is None:
            self._link.close()
            self._link = self._announcement = None
            if not self._active_cycle_id:  # A cycle logs this itself.
                logger.warning("Lost the connection to the coordinator. Reconnecting.")
            return message
        try:
            envelope, body = parse_coordinator_message(message.content)
            if envelope.message_type == "stop" and envelope.request_name != CYCLE_SCOPE:
                raise create_stop_error(envelope)
            if envelope.message_type != "control":
                return message
            if envelope.connection_id == self._connection_id:
                self._handle_announcement(envelope.request_id, body)
        except BadMessageError as error:
            self._warn_once(f"Rejected a message from the coordinator: {error}.")
        except VedetteError as error:
            self._fatal_error = error
            raise
        return None

    def _handle_announcement(self, sequence_number: int, body: bytes) -> None:
        sections = protocol.parse_body(body)
        announcement = Announcement.from_sections(sections, "announcement")
        del sections["announcement"]
        if sequence_number > self._announced_sequence_number:
            if not self._announcement:
                logger.warning(
                    f"Connected to the standing federation as {self._options.site_name}."
                )
            self._announcement, self._announced_sequence_number = announcement, sequence_number
            self._next_report_time = time.monotonic() + _MAX_REPORT_INTERVAL_SECONDS
            self._end_interrupted_cycles(announcement)
            self._options.credentials.apply_renewal(
                announcement.ca_certificate, announcement.renewed_certificate
            )
        if sections and announcement.model_ids:  # Even if stale: a model is sent only once.
            self._models.store_received_model(sections, announcement.model_ids)
        self._refresh_state()

    def _end_interrupted_cycles(self, announcement: Announcement) -> None:
        """End the cycles in which an earlier process was killed, once they have ended."""
        running_ids = announcement.running_cycle_id, self._active_cycle_id
        for cycle in self._store.load_history().cycles:
            if cycle.state == "running" and cycle.id not in running_ids:
                self._end_cycle(cycle.id, None)

    def _refresh_state(self) -> None:
        """Apply the announcement to the history, which `vedette rollback` edits, and report."""
        self._next_refresh_time = time.monotonic() + POLL_INTERVAL_SECONDS
        check_certificate_expiry(self._options.credentials.current.certificate)
        if self._announcement and self._announcement.model_ids:
            self._models.deploy_model(self._announcement.model_ids[0])
            self._models.mark_rolled_back(self._announcement.rolled_back_ids)
        if self._link:
            self._send_report_if_due(self._link)
        self._save_status()

    def _send_report_if_due(self, link: Link) -> None:
        report, now = self._create_report(), time.monotonic()
        if report != self._sent_report:
            self._report_interval = _MIN_REPORT_INTERVAL_SECONDS
        elif now >= self._next_report_time:
            self._report_interval = min(2 * self._report_interval, _MAX_REPORT_INTERVAL_SECONDS)
        else:
            return
        self._sent_report, self._next_report_time = report, now + self._report_interval
        envelope = Envelope(
            message_type="control",
            connection_id=self._connection_id,
            request_id=next(self._sequence_numbers),
            process_id=self._process_id,
        )
        sent_log = _open_rotating_log(self._store.directory / SENT_LOG_FILE)
        link.send(COORDINATOR_NAME, sent_log.serialize_and_log(envelope, report.to_section()))

    def _create_report(self) -> SiteReport:
        history = self._store.load_history()
        candidates = history.find_cycle(self._get_running_cycle_id()), *reversed(history.cycles)
        latest = next((cycle for cycle in candidates if cycle and cycle.ended_at), None)
        return SiteReport(
            active_cycle_id=self._active_cycle_id,
            ended_cycle_id=latest.id if latest else None,
            error_code=latest.error_code if latest else None,
            stored_ids=[cycle.id for cycle in history.cycles if cycle.has_model],
            current_id=history.current_id,
            is_pinned=history.is_pinned,
            expiring_certificate=self._options.credentials.get_expiring_certificate(),
        )

    def _save_status(self) -> None:
        announcement, credentials = self._announcement, self._options.credentials.current
        status = {
            "coordinator": str(self._options.coordinator_address),
            "is_connected": bool(announcement),
            "next_cycle_time": announcement and announcement.next_cycle_time,
            "is_federation_pinned": bool(announcement and announcement.is_pinned),
            "certificate_expiry_time": get_expiry_time(credentials.certificate),
            "authority_expiry_time": get_expiry_time(credentials.ca_certificate),
        }
        self._store.save_status(status)


def _open_rotating_log(path: Path) -> SentLog:
    """Return the log of the site's reports. Each cycle logs its messages in its own directory."""
    with suppress(FileNotFoundError):
        if path.stat().st_size > _MAX_SENT_LOG_BYTES:
            path.replace(f"{path}.1")
    return SentLog(path, None)
