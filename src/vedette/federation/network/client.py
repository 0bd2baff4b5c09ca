"""A site's connection loop, with retries, and its dry run."""

import secrets
import socket
import ssl
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path

from vedette.config.settings import Settings
from vedette.errors import BadMessageError, ErrorCode, InputError, PolicyError, VedetteError
from vedette.federation.disclosure import is_suppressed_reply
from vedette.federation.network import link, protocol
from vedette.federation.network.certificates import COORDINATOR_NAME, TlsCredentials
from vedette.federation.network.enrollment import check_certificate_expiry
from vedette.federation.network.link import Channel, Link, open_client_link
from vedette.federation.network.protocol import (
    BEGIN_REQUEST,
    DISCONNECT_TIMEOUT_SECONDS,
    FINISH_REQUEST,
    MAX_REASON_LENGTH,
    Address,
    Envelope,
    RunConfig,
    VersionMismatchError,
)
from vedette.federation.network.responder import Responder, SiteSource
from vedette.federation.network.sent_log import SentLog
from vedette.federation.protections.registry import has_privacy_option, has_secure_sums
from vedette.federation.queries.preparation import DESCRIBE, SET_LABELS
from vedette.federation.query import Query, Replies
from vedette.progress import logger
from vedette.section import Section, Sections
from vedette.storage.model_file import ModelFile

_SUPPRESSION_WARNING = (
    "The coordinator requested summaries without masks, so this site sends them without cells of "
    "under 5 rows. Its report lists them. To reject such runs, pass --secure-aggregation."
)
_MIN_HELLO_INTERVAL_SECONDS = 0.25
_MAX_HELLO_INTERVAL_SECONDS = 30.0
_MIN_RETRY_DELAY_SECONDS = 0.2
_MAX_RETRY_DELAY_SECONDS = 3.0
_MAX_REJECTION_COUNT = 3

# OpenSSL's X509_V_ERR_* codes.
_VALIDITY_PERIOD_CODES = (9, 10)
_HOST_MISMATCH_CODES = (62, 64)

_REDACTED_REASON = (
    "Its data is incompatible with the run's settings. Check --label, and see the site's output."
)
_PLACEHOLDER_CLASS = "a class of another site"


class SiteClient:
    """Answers the coordinator's requests for one site, and logs every message that it sends."""

    def __init__(
        self,
        source: SiteSource,
        output_directory: Path,
        sent_log: SentLog,
        save_models: Callable[[ModelFile, ModelFile], None],
    ) -> None:
        """`save_models` receives the global model and the site's personalized model."""
        self._source = source
        self._output_directory = output_directory
        self._sent_log = sent_log
        self._save_models = save_models
        self._process_id = secrets.token_hex(8)
        self._connection_id = ""
        self._responder: Responder | None = None
        self._warn_once = cache(logger.warning)

    def join_run(self, connect: Callable[[], Channel], process_id: str | None = None) -> None:
        """Answer requests until the run finishes, calling `connect` after each disconnection.

        A process that joins several runs passes the same `process_id` to each.
        """
        self._process_id = process_id or self._process_id
        while True:
            with closing(connect()) as connection:
                logger.warning(f"Connected as {self._source.name}.")
                if self._run_session(connection):
                    return
            logger.warning("Lost the connection to the coordinator. Reconnecting.")

    def handle_request(self, envelope: Envelope, body: bytes) -> bytes:
        """Return the serialized reply or refusal. Raise if the site must leave the run."""
        request_name = envelope.request_name
        reply_envelope = Envelope(
            message_type="reply",
            connection_id=envelope.connection_id,
            request_id=envelope.request_id,
            request_name=request_name,
            completed_round_count=envelope.completed_round_count,
        )
        try:
            reply = self._execute_request(envelope, body)
            if envelope.is_replay:
                reply = Section()
            if sum(array.nbytes for array in reply.arrays.values()) > link.MAX_MESSAGE_BYTES:
                raise PolicyError(
                    f"The site's reply to {request_name!r} exceeds the message size limit of "
                    f"{link.MAX_MESSAGE_BYTES:,} bytes. Use fewer columns."
                )
            return self._sent_log.serialize_and_log(reply_envelope, reply)
        except InputError, OSError:
            raise
        except Exception as error:
            is_invalid = isinstance(error, BadMessageError)
            # Other exceptions may quote rows, so their text stays at the site.
            reason = str(error) if is_invalid else "it failed at the site"
            # A failure may depend on one row and spends no budget, so it must not be repeatable.
            may_leak = not is_invalid and self._responder and self._responder.is_private
            if self._is_mandatory(request_name) or may_leak:
                raise PolicyError(f"Rejected the request {request_name!r}: {reason}.") from error
            self._warn_once(f"Rejected the request {request_name!r}: {error}")
            refusal = {"message_type": "refusal", "reason": reason[:MAX_REASON_LENGTH]}
            return self._sent_log.serialize_and_log(reply_envelope.model_copy(update=refusal))

    def _is_mandatory(self, request_name: str) -> bool:
        """Return True if the site cannot stay in the run without executing this request."""
        if request_name in (BEGIN_REQUEST, FINISH_REQUEST):
            return True
        query = self._responder and self._responder.queries.get(request_name)
        return bool(query and query.replay_on_reconnect)

    def _execute_request(self, envelope: Envelope, body: bytes) -> Section:
        """Begin or finish the run, or pass a query to the responder. Return the reply."""
        sections = protocol.parse_body(body)
        if envelope.request_name == BEGIN_REQUEST:
            self._responder = Responder(self._source, self._output_directory, sections["terms"])
            self._warn_once(_describe_run(self._responder.settings))
            if self._responder.privacy_ledger:
                self._warn_once(self._responder.privacy_ledger.summary)
            return Section()
        if not self._responder:
            raise BadMessageError(f"it was sent before {BEGIN_REQUEST!r}")
        if envelope.request_name == FINISH_REQUEST:
            self._save_models(*self._responder.finish_run(sections))
            return Section()
        responder = self._responder
        reply = responder.answer_request(envelope, sections)
        if is_suppressed_reply(responder.queries[envelope.request_name], reply, responder.settings):
            self._warn_once(_SUPPRESSION_WARNING)
        return reply

    def _run_session(self, connection: Channel) -> bool:
        """Serve one connection. Return True if the run finished, and False if it disconnected."""
        self._connection_id = secrets.token_hex(8)
        self._responder = None
        hello_interval = _MIN_HELLO_INTERVAL_SECONDS
        hello = Envelope(
            message_type="hello",
            connection_id=self._connection_id,
            process_id=self._process_id,
            domain_name=self._source.domain.name,
        )
        while True:
            if not self._responder:  # The first hello may arrive before the coordinator is ready.
                connection.send(COORDINATOR_NAME, self._sent_log.serialize_and_log(hello))
            if not (message := connection.receive(hello_interval)):
                hello_interval = min(2 * hello_interval, _MAX_HELLO_INTERVAL_SECONDS)
            elif message.content is None:
                return False
            elif request := self._parse_request(message.content):
                envelope, body = request
                self._send_reply(connection, envelope, body)
                if envelope.request_name == FINISH_REQUEST:
                    connection.receive(DISCONNECT_TIMEOUT_SECONDS)
                    return True

    def _parse_request(self, content: bytes) -> tuple[Envelope, bytes] | None:
        """Return None for a malformed or stale message. Raise if the site must stop."""
        try:
            envelope, body = parse_coordinator_message(content)
        except BadMessageError as error:
            self._warn_once(f"Rejected a message from the coordinator: {error}.")
            return None
        if envelope.message_type == "stop":
            raise create_stop_error(envelope)
        if envelope.message_type == "abort":
            raise InputError(
                f"The coordinator ended the run. {envelope.reason}", ErrorCode.RUN_ABORTED
            )
        if envelope.message_type == "request" and envelope.connection_id == self._connection_id:
            return envelope, body
        return None

    def _send_reply(self, connection: Channel, envelope: Envelope, body: bytes) -> None:
        """Answer a request. On a fatal error, notify the coordinator before raising it."""
        try:
            connection.send(COORDINATOR_NAME, self.handle_request(envelope, body))
        except VedetteError as error:
            reason = str(error) if isinstance(error, PolicyError) else _REDACTED_REASON
            leave = Envelope(
                message_type="leave",
                connection_id=self._connection_id,
                reason=reason[:MAX_REASON_LENGTH],
            )
            connection.send(COORDINATOR_NAME, self._sent_log.serialize_and_log(leave))
            connection.receive(DISCONNECT_TIMEOUT_SECONDS)
            raise


class DryRunTransport:
    """An in-process transport to one `SiteClient`, with the same validation and sent log."""

    def __init__(
        self, site_name: str, client: SiteClient, run_config: RunConfig, needs_two_classes: bool
    ) -> None:
        self.site_names = [site_name]
        self._client = client
        self._needs_two_classes = needs_two_classes
        self._send_request(BEGIN_REQUEST, {"terms": run_config.to_section("rehearsal")})

    def send(
        self, query: Query, sections: Sections, site_names: Sequence[str] | None = None
    ) -> Replies:
        if reply := self._send_request(query.name, sections):
            if self._needs_two_classes:
                _add_placeholder_class(query, reply)
            yield self.site_names[0], reply

    def save_state(self) -> Sections:
        return {}

    def restore_state(self, saved: Sections) -> None:
        """Do nothing: a dry run has no checkpoint."""

    def _send_request(self, request_name: str, sections: Sections) -> Section | None:
        request = Envelope(message_type="request", request_name=request_name)
        content = self._client.handle_request(request, protocol.serialize_body(sections))
        envelope, body = protocol.parse_message(content)
        return protocol.parse_body(body)["reply"] if envelope.message_type == "reply" else None


def parse_coordinator_message(content: bytes) -> tuple[Envelope, bytes]:
    """Raise `InputError` for another release, and `BadMessageError` for a malformed message."""
    try:
        return protocol.parse_message(content)
    except VersionMismatchError as error:
        raise InputError(
            f"The coordinator runs {error}. Install the same release on both machines.",
            ErrorCode.VERSION_MISMATCH,
        ) from None


def create_stop_error(stop: Envelope) -> InputError:
    reason = stop.reason or "The coordinator disconnected this site."
    return InputError(reason, ErrorCode.CONNECTION_FAILED)


def connect_with_retry(address: Address, credentials: TlsCredentials, timeout: float) -> Link:
    """Connect to the coordinator, retrying for `timeout` seconds while it is unreachable."""
    start_time = time.monotonic()
    rejection_count = 0
    has_warned = False
    while True:
        check_certificate_expiry(credentials.certificate)
        try:
            _verify_coordinator_certificate(address, credentials.ca_certificate)
        except OSError as error:
            elapsed_seconds = time.monotonic() - start_time
            cause = error.strerror or error
            if elapsed_seconds >= timeout:
                raise VedetteError(
                    f"Cannot connect to the coordinator at {address} after {timeout:g} s "
                    f"({cause}). Check the address, the firewall and that `vedette serve` is "
                    "running, or increase --wait.",
                    ErrorCode.CONNECTION_FAILED,
                ) from error
            if not has_warned:
                logger.warning(f"Waiting for the coordinator at {address} ({cause}).")
            has_warned = True
            rejection_count = 0
            delay_seconds = _MIN_RETRY_DELAY_SECONDS + elapsed_seconds / 50
            time.sleep(min(delay_seconds, _MAX_RETRY_DELAY_SECONDS))
            continue
        if connection := open_client_link(address, credentials):
            return connection
        rejection_count += 1
        if rejection_count == _MAX_REJECTION_COUNT:
            raise VedetteError(
                f"The coordinator at {address} rejected this site's certificate. Check both "
                "machines' clocks, or request a new invite.",
                ErrorCode.INVALID_CREDENTIALS,
            )


def _verify_coordinator_certificate(address: Address, ca_certificate: str) -> None:
    """Perform a TLS handshake without data, because gRPC does not report why its own failed."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=ca_certificate)
    context.hostname_checks_common_name = False
    try:
        with socket.create_connection(address, timeout=5) as tcp_socket:
            context.wrap_socket(tcp_socket, server_hostname=address.host).close()
    except ssl.SSLCertVerificationError as error:
        if error.verify_code in _HOST_MISMATCH_CODES:
            problem = f"is not valid for the host name {address.host!r}. Use the enrolled name"
        elif error.verify_code in _VALIDITY_PERIOD_CODES:
            problem = "has expired or is not yet valid. Check both machines' clocks"
        else:
            problem = "is not from the invite's certificate authority (CA). Request a new invite"
        raise InputError(
            f"The certificate of the coordinator at {address} {problem}.",
            ErrorCode.INVALID_CREDENTIALS,
        ) from None


def _describe_run(settings: Settings) -> str:
    masking = "secure sums of summaries if three sites or more respond,"
    if has_privacy_option(settings):
        masking = "secure aggregation" if settings.secure_aggregation else "no secure aggregation"
    elif has_secure_sums(settings):
        masking = "secure sums of summaries and gradients if three sites or more respond,"
    epsilon = settings.privacy_epsilon
    privacy = f"differential privacy at ε = {epsilon:g}" if epsilon else "no differential privacy"
    return f"The run trains {settings.model} by {settings.strategy}, with {masking} and {privacy}."


def _add_placeholder_class(query: Query, reply: Section) -> None:
    """Add a second class to `reply`, because a single-class site cannot train on its own."""
    if query.name == DESCRIBE.name and len(reply.metadata["labels"]) == 1:
        reply.metadata["labels"][_PLACEHOLDER_CLASS] = 1
    if query.name == SET_LABELS.name:
        reply.arrays["rows"] = reply.arrays["rows"].clip(min=1)
