"""Tracks site connections, dispatches requests and replays the ones that a site missed."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import NamedTuple

from vedette.errors import BadMessageError, ErrorCode, InputError
from vedette.federation.network import link, protocol
from vedette.federation.network.enrollment import SiteRegistry
from vedette.federation.network.link import Channel, IncomingMessage
from vedette.federation.network.protocol import (
    BEGIN_REQUEST,
    DISCONNECT_TIMEOUT_SECONDS,
    FINISH_REQUEST,
    MAX_REASON_LENGTH,
    Envelope,
    VersionMismatchError,
)
from vedette.progress import logger
from vedette.section import Section

REDACTED_ABORT_REASON = "See the coordinator's output."

_POLL_INTERVAL_SECONDS = 0.05
_NOT_ENROLLED_REASON = "This site is not enrolled, or has been removed. Request a new invite."
_NO_SCHEDULE_REASON = "The coordinator has no --schedule. Join without --standing."


@dataclass
class SiteConnection:
    name: str
    identity: str
    hello: Envelope
    journal_position: int = 0
    """The number of requests in `Dispatcher.journal` that the site has executed."""

    pending_request_id: int | None = None
    """A site has at most one unanswered request."""


class SiteReply(NamedTuple):
    site: SiteConnection
    envelope: Envelope
    body: bytes


class QueuedRequest(NamedTuple):
    request_id: int
    name: str
    body: bytes


class ConnectionManager:
    """Accepts enrolled sites, rejects other peers, and tracks which sites are connected."""

    stop_scope = ""
    """The request name in each `stop`. By default, a site that receives one exits."""

    def __init__(self, link: Channel, registry: SiteRegistry) -> None:
        self._link = link
        self._registry = registry
        self.connected: dict[str, SiteConnection] = {}
        self.departed: dict[str, str] = {}
        """The reason that each site gave for leaving the run."""

        self._process_ids: dict[str, list[str]] = {}
        self._disconnecting_identities: set[str] = set()
        self.warn_once = cache(logger.warning)

    @property
    def enrolled_names(self) -> list[str]:
        return list(self._registry.names_by_identity.values())

    def receive_reply(self, timeout: float) -> SiteReply | None:
        """Handle at most one message, and return it if it answers a site's pending request."""
        message = self._link.receive(timeout)
        if self._registry.reload_if_changed():
            self._disconnect_removed_sites()
        return message and self._handle_message(message)

    def send_message(self, site: SiteConnection, envelope: Envelope, body: bytes) -> None:
        self._link.send(site.identity, protocol.serialize_message(envelope, body))

    def disconnect_site(self, identity: str, reason: str = "") -> None:
        """Tell the peer with this certificate identity to stop."""
        stop = Envelope(
            message_type="stop", request_name=self.stop_scope, reason=reason[:MAX_REASON_LENGTH]
        )
        self._send_last_message(identity, stop)

    def close(self, reason: str | None = None) -> None:
        """Abort the run with `reason`. Without one, sites wait for the coordinator to resume."""
        deadline = time.monotonic() + DISCONNECT_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            if reason:  # In each iteration, since further sites may connect.
                abort = Envelope(message_type="abort", reason=reason[:MAX_REASON_LENGTH])
                for site in list(self.connected.values()):
                    self._send_last_message(site.identity, abort)
            if not self._disconnecting_identities:
                return
            self.receive_reply(_POLL_INTERVAL_SECONDS)

    def check_quorum_reachable(self, quorum: int) -> None:
        enrolled_names = self.enrolled_names
        reasons = [
            f"Site {name}: {reason}"
            for name, reason in self.departed.items()
            if name in enrolled_names
        ]
        if reasons and len(enrolled_names) - len(reasons) < quorum:
            raise InputError(
                f"Too few sites remain for a quorum of {quorum}. {' '.join(reasons)}",
                ErrorCode.NO_VALID_REPLY,
            )

    def _send_last_message(self, identity: str, envelope: Envelope) -> None:
        self._remove_connection(identity)
        self._disconnecting_identities.add(identity)
        self._link.send(identity, protocol.serialize_message(envelope))

    def _disconnect_removed_sites(self) -> None:
        for site in list(self.connected.values()):
            if site.identity not in self._registry.names_by_identity:
                logger.warning(f"Site {site.name} has been removed.")
                self.disconnect_site(site.identity, _NOT_ENROLLED_REASON)

    def _handle_message(self, message: IncomingMessage) -> SiteReply | None:
        """Process a disconnection, or a message of an enrolled site. Return it if it is a reply."""
        identity = message.peer
        name = self._registry.names_by_identity.get(identity)
        if message.content is None:
            self._disconnecting_identities.discard(identity)
            if self._remove_connection(identity):
                logger.warning(f"Site {name} disconnected ({self._format_connected_count()}).")
        elif name is None:
            self.warn_once(f"Rejected {identity[:64]!r}, which is not enrolled.")
            self.disconnect_site(identity, _NOT_ENROLLED_REASON)
        else:
            try:
                envelope, body = protocol.parse_message(message.content)
                return self._handle_site_message(name, identity, envelope, body)
            except VersionMismatchError as error:
                self.warn_once(f"Rejected site {name}: it runs {error}.")
                self.disconnect_site(identity)
            except BadMessageError as error:
                self.warn_once(f"Rejected a message from site {name}: {error}.")
        return None

    def _handle_site_message(
        self, name: str, identity: str, envelope: Envelope, body: bytes
    ) -> SiteReply | None:
        """Process `hello` and `leave`. Return a reply only if it answers the pending request."""
        site = self.connected.get(name)
        message_type = envelope.message_type
        if message_type == "control":
            self.warn_once(f"Rejected site {name}, which joined with --standing.")
            self.disconnect_site(identity, _NO_SCHEDULE_REASON)
        elif not (site and site.hello.connection_id == envelope.connection_id):
            if message_type == "hello":
                self._accept_connection(SiteConnection(name, identity, envelope))
        elif message_type == "leave":
            self.departed[name] = envelope.reason
            logger.warning(f"Site {name} left the run: {envelope.reason}")
            self.disconnect_site(identity)
        elif (
            message_type in ("reply", "refusal") and envelope.request_id == site.pending_request_id
        ):
            return SiteReply(site, envelope, body)
        return None

    def _accept_connection(self, site: SiteConnection) -> None:
        process_ids = self._process_ids.setdefault(site.name, [])
        # Only the newest process may reconnect. Otherwise two would replace each other forever.
        if site.hello.process_id in process_ids[:-1]:
            self.warn_once(f"Two processes use the invite of site {site.name}. Keeping the newer.")
            self.disconnect_site(site.identity, "Another process joined with this site's invite.")
            return
        if site.hello.process_id not in process_ids:
            process_ids.append(site.hello.process_id)
        self.connected[site.name] = site
        self.departed.pop(site.name, None)
        logger.warning(f"Site {site.name} connected ({self._format_connected_count()}).")

    def _remove_connection(self, identity: str) -> bool:
        """Return True if the identity was connected."""
        for name, site in self.connected.items():
            if site.identity == identity:
                del self.connected[name]
                return True
        return False

    def _format_connected_count(self) -> str:
        return f"{len(self.connected)} of {len(self.enrolled_names)} connected"


class Dispatcher:
    """Sends each site the journal entries that it lacks, and then the current request."""

    def __init__(self, connections: ConnectionManager) -> None:
        self._connections = connections
        self._request_ids = count(1)
        self._current_request: QueuedRequest | None = None
        self.completed_round_count = 0
        self.journal: list[QueuedRequest] = []
        """The requests that mutate site state. Replaying them brings any site up to date."""

        self.pending_sites: set[str] = set()
        self.replies: dict[str, Section | None] = {}
        """The replies to the current request. None if either end rejected the other's message."""

    def append_to_journal(self, request_name: str, body: bytes) -> QueuedRequest:
        """Record a request for replay. `BEGIN_REQUEST` clears the journal first."""
        if request_name == BEGIN_REQUEST:
            self.journal.clear()
            for site in self._connections.connected.values():
                site.journal_position = 0
        request = self._create_request(request_name, body)
        self.journal.append(request)
        return request

    def submit_request(
        self, request_name: str, body: bytes, site_names: Iterable[str], requires_replay: bool
    ) -> None:
        """Make this the current request, which awaits a reply from each of `site_names`."""
        create_request = self.append_to_journal if requires_replay else self._create_request
        self._current_request = create_request(request_name, body)
        self.pending_sites = set(site_names)
        self.replies = {}

    def close_request(self) -> None:
        """Discard any further replies to the current request."""
        self._current_request = None
        self.pending_sites = set()

    def is_caught_up(self, name: str) -> bool:
        """Return True if the site is connected and has executed the whole journal."""
        site = self._connections.connected.get(name)
        return site is not None and site.journal_position == len(self.journal)

    def is_processing_request(self, name: str) -> bool:
        """Return True if the site is executing the current request, rather than an earlier one."""
        site = self._connections.connected.get(name)
        return site is not None and self._is_current(site.pending_request_id)

    def dispatch_requests(self) -> None:
        """Send each idle site its next request."""
        for site in self._connections.connected.values():
            if site.pending_request_id is None and (request := self._get_next_request(site)):
                site.pending_request_id = request.request_id
                envelope = Envelope(
                    message_type="request",
                    connection_id=site.hello.connection_id,
                    request_id=request.request_id,
                    request_name=request.name,
                    completed_round_count=self.completed_round_count,
                    is_replay=not self._is_reply_expected(site, request.request_id),
                )
                self._connections.send_message(site, envelope, request.body)

    def poll_messages(self) -> None:
        """Wait briefly for one message, handle it, and dispatch requests."""
        if reply := self._connections.receive_reply(_POLL_INTERVAL_SECONDS):
            self._record_reply(reply)
        self.dispatch_requests()

    def _create_request(self, request_name: str, body: bytes) -> QueuedRequest:
        if len(body) > link.MAX_MESSAGE_BYTES:
            raise InputError(
                f"The request {request_name!r} exceeds the message size limit of "
                f"{link.MAX_MESSAGE_BYTES:,} bytes. Use fewer columns or a smaller model.",
                ErrorCode.LIMIT_EXCEEDED,
            )
        return QueuedRequest(next(self._request_ids), request_name, body)

    def _get_next_journal_entry(self, site: SiteConnection) -> QueuedRequest | None:
        position = site.journal_position
        return self.journal[position] if position < len(self.journal) else None

    def _get_next_request(self, site: SiteConnection) -> QueuedRequest | None:
        if entry := self._get_next_journal_entry(site):
            return entry
        return self._current_request if site.name in self.pending_sites else None

    def _is_current(self, request_id: int | None) -> bool:
        return self._current_request is not None and self._current_request.request_id == request_id

    def _is_reply_expected(self, site: SiteConnection, request_id: int) -> bool:
        return self._is_current(request_id) and site.name in self.pending_sites

    def _record_reply(self, reply: SiteReply) -> None:
        """Store an expected reply, and advance the site's position in the replay journal."""
        site = reply.site
        site.pending_request_id = None
        if self._is_reply_expected(site, reply.envelope.request_id):
            self.pending_sites.remove(site.name)
            self.replies[site.name] = self._parse_reply(reply)
        entry = self._get_next_journal_entry(site)
        if entry and entry.request_id == reply.envelope.request_id:
            site.journal_position += 1
            if entry.name == FINISH_REQUEST:
                self._connections.disconnect_site(site.identity)

    def _parse_reply(self, reply: SiteReply) -> Section | None:
        """Return the reply's section, or warn and return None for a refusal or a malformed body."""
        assert self._current_request
        request_name = self._current_request.name
        site, envelope, body = reply
        if envelope.message_type == "refusal":
            self._connections.warn_once(
                f"Site {site.name} rejected the request {request_name!r}: {envelope.reason}"
            )
            return None
        try:
            sections = protocol.parse_body(body)
            if list(sections) != ["reply"]:
                raise BadMessageError("its body is not a single 'reply' section")
        except BadMessageError as error:
            self._connections.warn_once(
                f"Rejected the reply of site {site.name} to {request_name!r}: {error}."
            )
            return None
        return sections["reply"]
