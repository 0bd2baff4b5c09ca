"""The coordinator's network transport, with its quorum and timeouts."""

import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from vedette.config.settings import Settings
from vedette.errors import ErrorCode, InputError, VedetteError
from vedette.federation.network import protocol
from vedette.federation.network.dispatcher import ConnectionManager, Dispatcher
from vedette.federation.network.protocol import BEGIN_REQUEST, FINISH_REQUEST, RunConfig
from vedette.federation.protections.registry import create_protections
from vedette.federation.query import Query, Replies
from vedette.progress import format_count, format_names, logger
from vedette.scoring.domain import DOMAINS
from vedette.section import Section, Sections
from vedette.storage.model_file import ModelFile

CHECKPOINT_SECTION = "hub"
"""The checkpoint section that holds the transport's state."""

_GRACE_PERIOD_SECONDS = 30.0
PREPARATION_TIMEOUT_SECONDS = 1800.0  # Reading a site's logs takes far longer than a round.
_FIRST_STATUS_DELAY_SECONDS = 5.0
_STATUS_INTERVAL_SECONDS = 30.0


class SiteDropoutError(Exception):
    """Sites dropped out during preparation, so the merged statistics are inconsistent."""


class WaitLimits(NamedTuple):
    quorum: int
    round_timeout: float
    """Seconds from a request until late sites are skipped, provided that a quorum has replied."""

    connect_timeout: float
    """Seconds to wait for the remaining sites at the start, once a quorum has connected."""

    @classmethod
    def from_options(
        cls,
        enrolled_count: int,
        settings: Settings,
        quorum: int | None,
        round_timeout: float,
        connect_timeout: float,
    ) -> WaitLimits:
        """Validate the options of `vedette serve`. The default quorum is a majority."""
        min_site_count = create_protections(settings).min_site_count
        if enrolled_count < min_site_count:
            subject = "--secure-aggregation" if min_site_count > 1 else "A run"
            raise InputError(
                f"{subject} requires at least {format_count(min_site_count, 'enrolled site')}, "
                f"but found {enrolled_count}. Add sites with `vedette enroll`.",
                ErrorCode.INSUFFICIENT_DATA,
            )
        if quorum is not None and not min_site_count <= quorum <= enrolled_count:
            raise InputError(
                f"--quorum must be from {min_site_count} to {enrolled_count}, the number of "
                f"enrolled sites, but is {quorum}.",
                ErrorCode.INVALID_OPTION,
            )
        if not (0 < round_timeout < math.inf and connect_timeout >= 0):
            raise InputError(
                "--deadline must be positive and finite, and --wait must not be negative, but "
                f"they are {round_timeout:g} and {connect_timeout:g}.",
                ErrorCode.INVALID_OPTION,
            )
        quorum = quorum or max(enrolled_count // 2 + 1, min_site_count)
        return cls(quorum, round_timeout, connect_timeout)


class QuorumWaiter:
    """Polls the dispatcher until a condition holds, and logs which sites it is waiting for."""

    def __init__(
        self, connections: ConnectionManager, dispatcher: Dispatcher, limits: WaitLimits
    ) -> None:
        self._connections = connections
        self._dispatcher = dispatcher
        self._limits = limits
        self._last_status_time = time.monotonic()

    @property
    def quorum(self) -> int:
        """The configured quorum, capped at the number of sites that are still enrolled."""
        return max(min(self._limits.quorum, len(self._connections.enrolled_names)), 1)

    def wait_for_connections(self) -> None:
        """Wait indefinitely for a quorum, and then up to `connect_timeout` for the other sites."""
        connections = self._connections

        def get_absent_sites() -> set[str]:
            return {*connections.enrolled_names} - {*connections.connected, *connections.departed}

        def lacks_quorum() -> bool:
            connections.check_quorum_reachable(self.quorum)
            return len(connections.connected) < self.quorum

        self._poll_while(get_absent_sites, 0, lacks_quorum)
        self._poll_while(get_absent_sites, self._limits.connect_timeout, lacks_quorum)

    def wait_for_all_replies(self) -> None:
        """Wait up to `round_timeout` for a disconnected site, and longer for a busy one."""
        connections = self._connections
        pending_sites = self._dispatcher.pending_sites
        self._poll_while(
            lambda: (pending_sites & {*connections.enrolled_names}) - {*connections.departed},
            self._limits.round_timeout,
        )
        self._poll_while(
            lambda: pending_sites & {*connections.connected}, PREPARATION_TIMEOUT_SECONDS
        )

    def wait_for_round_replies(self) -> None:
        """Wait for a quorum, and up to `round_timeout` for sites that are executing the request."""
        dispatcher = self._dispatcher
        timeout = self._limits.round_timeout

        def get_busy_sites() -> list[str]:
            return sorted(filter(dispatcher.is_processing_request, dispatcher.pending_sites))

        def lacks_quorum() -> bool:
            # An up-to-date site that was not selected counts toward the quorum.
            idle_sites = self._connections.connected.keys() - dispatcher.pending_sites
            ready_sites = {*dispatcher.replies, *filter(dispatcher.is_caught_up, idle_sites)}
            return len(ready_sites) < self.quorum

        self._poll_while(get_busy_sites, timeout, lacks_quorum)
        if late_sites := get_busy_sites():
            self._log_status(f"{format_names(late_sites)} missed the deadline of {timeout:g} s.")

    def wait_for_sites(self, names: Sequence[str], is_ready: Callable[[str], bool]) -> None:
        """Wait, for at most a grace period, until each of `names` is ready or has left."""
        departed = self._connections.departed
        self._poll_while(
            lambda: [name for name in names if not (is_ready(name) or name in departed)],
            min(self._limits.round_timeout, _GRACE_PERIOD_SECONDS),
        )

    def wait_for_disconnection(self) -> None:
        """Give connected sites time to receive the model, even if `round_timeout` is short."""
        timeout = max(self._limits.round_timeout, _GRACE_PERIOD_SECONDS)
        self._poll_while(lambda: self._connections.connected, timeout)

    def log_status_if_due(self, message: str) -> None:
        if time.monotonic() - self._last_status_time > _STATUS_INTERVAL_SECONDS:
            self._log_status(message)

    def _poll_while(
        self,
        get_awaited_sites: Callable[[], Collection[str]],
        timeout: float,
        lacks_quorum: Callable[[], bool] = lambda: False,
    ) -> None:
        """Poll until there is a quorum, and either no site is awaited or `timeout` has passed."""
        deadline = time.monotonic() + timeout
        next_status_time = time.monotonic() + _FIRST_STATUS_DELAY_SECONDS
        self._dispatcher.dispatch_requests()
        while (needs_quorum := lacks_quorum()) or (
            get_awaited_sites() and time.monotonic() < deadline
        ):
            if time.monotonic() > next_status_time:
                next_status_time += _STATUS_INTERVAL_SECONDS
                if needs_quorum:
                    self._log_status(f"Waiting for a quorum of {self.quorum} to respond.")
                else:
                    self._log_status(f"Waiting for {format_names(sorted(get_awaited_sites()))}.")
            self._dispatcher.poll_messages()

    def _log_status(self, message: str) -> None:
        self._last_status_time = time.monotonic()
        connected = self._connections.connected
        # A site disconnects once it has acknowledged the final model.
        present = {*connected, *self._dispatcher.replies}
        names_by_status = {
            "Connected": list(connected),
            "Lagging": [
                name for name, site in connected.items() if site.pending_request_id is not None
            ],
            "Absent": [name for name in self._connections.enrolled_names if name not in present],
        }
        for status, names in names_by_status.items():
            if names:
                message += f" {status}: {format_names(sorted(names))}."
        logger.warning(message)


class NetworkTransport:
    """The transport to remote sites. Preparation needs every member's reply, a round a quorum."""

    def __init__(self, connections: ConnectionManager, limits: WaitLimits) -> None:
        self._connections = connections
        self._dispatcher = Dispatcher(connections)
        self._waiter = QuorumWaiter(connections, self._dispatcher, limits)
        self._members: set[str] = set()
        self._run_id = secrets.token_hex(8)
        self.is_preparing = True

    @property
    def site_names(self) -> Sequence[str]:
        """The run's members, connected or not, in enrollment order."""
        return [name for name in self._connections.enrolled_names if name in self._members]

    def wait_for_sites(self) -> str:
        """Wait for the initial members, and return the name of their most frequent data domain."""
        connected = self._connections.connected
        while len(self._members & connected.keys()) < self._waiter.quorum:
            self._waiter.wait_for_connections()
            self._members = set(connected)
        self._members &= connected.keys()
        domain_counts = Counter(site.hello.domain_name for site in connected.values())
        return max(reversed(DOMAINS), key=domain_counts.__getitem__)

    def begin_run(self, run_config: RunConfig) -> None:
        """Send `run_config` to the members, which resets their state."""
        body = self._serialize_run_config(run_config)
        self._collect_replies(BEGIN_REQUEST, body, self.site_names, requires_replay=True)

    def resume_run(self, run_config: RunConfig, saved: Sections) -> None:
        """Restore the members and the journal, which is replayed to sites as they reconnect."""
        state = saved[CHECKPOINT_SECTION]
        self._run_id = state.metadata["run"]
        self._members = set(state.metadata["members"])
        self.is_preparing = False
        self._dispatcher.completed_round_count = state.metadata["rounds_done"]
        self._dispatcher.append_to_journal(BEGIN_REQUEST, self._serialize_run_config(run_config))
        for index, request_name in enumerate(state.metadata["journal"]):
            self._dispatcher.append_to_journal(request_name, state.arrays[str(index)].tobytes())

    def wait_for_reconnection(self) -> None:
        self._waiter.wait_for_sites(self.site_names, self._dispatcher.is_caught_up)

    def send(
        self, query: Query, sections: Sections, site_names: Sequence[str] | None = None
    ) -> Replies:
        recipients = [name for name in self.site_names if site_names is None or name in site_names]
        replies = self._collect_replies(
            query.name, protocol.serialize_body(sections), recipients, query.replay_on_reconnect
        )
        if site_names is None and not replies:
            raise VedetteError(
                f"Every site rejected the request {query.name!r}. See the sites' output.",
                ErrorCode.NO_VALID_REPLY,
            )
        return iter(replies.items())

    def save_state(self) -> Sections:
        """End a round, add late sites that have caught up, and return the state to checkpoint."""
        dispatcher = self._dispatcher
        dispatcher.completed_round_count += 1
        self._members |= set(filter(dispatcher.is_caught_up, self._connections.connected))
        self._waiter.log_status_if_due(f"Completed round {dispatcher.completed_round_count}.")
        return self.to_sections()

    def restore_state(self, saved: Sections) -> None:
        """Do nothing: `resume_run` restores the transport, and each site stores its own state."""

    def to_sections(self) -> Sections:
        requests = self._dispatcher.journal[1:]  # `resume_run` recreates `BEGIN_REQUEST`.
        bodies = {
            str(index): np.frombuffer(request.body, np.uint8)
            for index, request in enumerate(requests)
        }
        metadata = {
            "run": self._run_id,
            "members": self.site_names,
            "rounds_done": self._dispatcher.completed_round_count,
            "journal": [request.name for request in requests],
        }
        return {CHECKPOINT_SECTION: Section(metadata, bodies)}

    def finish_run(self, model_file: ModelFile) -> list[str]:
        """Distribute the final model, and return the sites that did not acknowledge it."""
        connections = self._connections
        dispatcher = self._dispatcher
        body = protocol.serialize_body(model_file.to_sections())
        dispatcher.submit_request(
            FINISH_REQUEST, body, connections.enrolled_names, requires_replay=True
        )
        recipients = list(dict.fromkeys([*self.site_names, *connections.connected]))
        self._waiter.wait_for_sites(recipients, dispatcher.replies.__contains__)
        self._waiter.wait_for_disconnection()
        responded = {*dispatcher.replies, *connections.departed}
        return [name for name in recipients if name not in responded]

    def _serialize_run_config(self, run_config: RunConfig) -> bytes:
        return protocol.serialize_body({"terms": run_config.to_section(self._run_id)})

    def _collect_replies(
        self, request_name: str, body: bytes, recipients: Sequence[str], requires_replay: bool
    ) -> dict[str, Section]:
        dispatcher = self._dispatcher
        dispatcher.submit_request(request_name, body, recipients, requires_replay)
        if self.is_preparing:
            self._waiter.wait_for_all_replies()
        else:
            self._waiter.wait_for_round_replies()
        dispatcher.close_request()
        replies = {name: reply for name in recipients if (reply := dispatcher.replies.get(name))}
        if self.is_preparing and len(replies) < len(recipients):
            self._members = set(replies)
            raise SiteDropoutError(format_names(sorted(set(recipients) - replies.keys())))
        return replies
