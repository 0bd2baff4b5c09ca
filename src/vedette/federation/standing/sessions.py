"""`SiteSessions`: the coordinator's long-lived connections, and the control messages on them."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from vedette.errors import InputError, VedetteError
from vedette.federation.network import protocol
from vedette.federation.network.dispatcher import ConnectionManager, SiteConnection
from vedette.federation.network.enrollment import SiteRegistry
from vedette.federation.network.link import Channel, IncomingMessage
from vedette.federation.network.protocol import Envelope
from vedette.federation.network.renewal import renew_site_certificate
from vedette.federation.standing.cycle_channel import CycleChannel
from vedette.federation.standing.messages import Announcement, SiteReport
from vedette.federation.standing.store import CycleStore
from vedette.progress import logger
from vedette.section import Sections
from vedette.storage.model_file import ModelFile


@dataclass
class _Session:
    report: SiteReport
    sequence_number: int = -1
    sent_model_id: str | None = None
    renewed_certificate: str | None = None


class SiteSessions(ConnectionManager):
    """Answers the sites' reports, and queues their other messages for the running cycle.

    A site that joins without --standing has no session, and takes part in the next cycle.
    """

    def __init__(
        self, link: Channel, state_directory: Path, store: CycleStore, announcement: Announcement
    ) -> None:
        self.registry = SiteRegistry(state_directory)
        super().__init__(link, self.registry)
        self._state_directory, self._store = state_directory, store
        self._announcement = announcement
        self._sequence_numbers = count(1)
        self._sessions: dict[str, _Session] = {}
        self._early_hellos: dict[str, IncomingMessage] = {}
        self._cycle_messages: deque[IncomingMessage] | None = None

    def get_report(self, name: str) -> SiteReport | None:
        """Return the latest report of a connected standing site."""
        return session.report if (session := self._sessions.get(name)) else None

    def set_announcement(self, announcement: Announcement) -> None:
        """Send `announcement` to every standing site, if it differs from the previous one."""
        if announcement != self._announcement:
            self._announcement = announcement
            for name in self._sessions:
                self._send_announcement(name)

    def open_cycle_channel(self, poll_sessions: Callable[[float], None]) -> CycleChannel:
        """Return the channel of the announced cycle. It starts with the hellos of waiting sites."""
        hellos = self._early_hellos.items()
        messages = deque(hello for name, hello in hellos if self._is_in_cycle(name))
        self._cycle_messages = messages
        self._early_hellos.clear()

        def receive_message(timeout: float) -> IncomingMessage | None:
            if not messages:
                poll_sessions(timeout)
            return messages.popleft() if messages else None

        return CycleChannel(self._link.send, receive_message)

    def close_cycle_channel(self) -> None:
        self._cycle_messages = None

    def _handle_site_message(
        self, name: str, identity: str, envelope: Envelope, body: bytes
    ) -> None:
        if envelope.message_type == "control":
            report = SiteReport.from_sections(protocol.parse_body(body), "reply")
            if self._register_sender(SiteConnection(name, identity, envelope)):
                self._handle_report(name, envelope.request_id, report)
            return
        is_hello = envelope.message_type == "hello"
        if is_hello and not self._register_sender(SiteConnection(name, identity, envelope)):
            return
        message = IncomingMessage(identity, protocol.serialize_message(envelope, body))
        if self._cycle_messages is not None and self._is_in_cycle(name):
            self._cycle_messages.append(message)
        elif is_hello:
            self._early_hellos[name] = message

    def _register_sender(self, site: SiteConnection) -> bool:
        """Accept a new process or connection. Return False if a newer process has its invite."""
        greeting = site.hello
        if (known := self.connected.get(site.name)) and (
            known.hello.process_id == greeting.process_id
        ):
            # A cycle's hello has a connection id of its own.
            is_hello = greeting.message_type == "hello"
            if is_hello or known.hello.connection_id == greeting.connection_id:
                return True
        if known:
            self._remove_connection(site.identity)
        self._accept_connection(site)
        return site.name in self.connected

    def _remove_connection(self, identity: str) -> bool:
        was_connected = super()._remove_connection(identity)
        for states in (self._sessions, self._early_hellos):
            for name in states.keys() - self.connected.keys():
                del states[name]
        self._queue_disconnection(identity)
        return was_connected

    def _handle_report(self, name: str, sequence_number: int, report: SiteReport) -> None:
        session = self._sessions.setdefault(name, _Session(report))
        if sequence_number <= session.sequence_number:
            return
        previous_report = session.report
        session.report, session.sequence_number = report, sequence_number
        identity = self.connected[name].identity
        if previous_report.active_cycle_id not in (None, report.active_cycle_id):
            self._early_hellos.pop(name, None)
            self._queue_disconnection(identity)
        if not report.expiring_certificate:
            session.renewed_certificate = None
        elif not session.renewed_certificate:
            try:
                session.renewed_certificate = renew_site_certificate(
                    self._state_directory, identity, report.expiring_certificate
                )
                logger.warning(f"Renewed the certificate of site {name}.")
            except (VedetteError, OSError) as error:
                self.warn_once(f"Cannot renew the certificate of site {name}: {error}")
        self._send_announcement(name)

    def _send_announcement(self, name: str) -> None:
        site, session = self.connected[name], self._sessions[name]
        renewal = {"renewed_certificate": session.renewed_certificate}
        announcement = self._announcement.model_copy(update=renewal)
        sections = self._take_missing_model(session) | {"announcement": announcement.to_section()}
        envelope = Envelope(
            message_type="control",
            connection_id=site.hello.connection_id,
            request_id=next(self._sequence_numbers),
        )
        self.send_message(site, envelope, protocol.serialize_body(sections))

    def _take_missing_model(self, session: _Session) -> Sections:
        """Return the current model once, if the site neither has it nor is still in its cycle."""
        report = session.report
        model_id = next(iter(self._announcement.model_ids), None)
        if model_id in (None, session.sent_model_id, report.active_cycle_id, *report.stored_ids):
            return {}
        session.sent_model_id = model_id
        try:
            return ModelFile.load(self._store.get_model_path(model_id)).to_sections()
        except InputError as error:  # The next cycle replaces it.
            self.warn_once(f"Cannot send the current model to new sites. {error}")
            return {}

    def _is_in_cycle(self, name: str) -> bool:
        report = self.get_report(name)
        return not report or report.active_cycle_id == self._announcement.running_cycle_id

    def _queue_disconnection(self, identity: str) -> None:
        if self._cycle_messages is not None:
            self._cycle_messages.append(IncomingMessage(identity, None))
