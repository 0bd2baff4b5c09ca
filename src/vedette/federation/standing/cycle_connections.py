"""`CycleConnections`: one cycle's view of the coordinator's long-lived connections."""

import math
import time
from pathlib import Path

from vedette.errors import ErrorCode, VedetteError
from vedette.federation.network.dispatcher import ConnectionManager, SiteReply
from vedette.federation.network.enrollment import SiteRegistry
from vedette.federation.network.link import Channel
from vedette.federation.network.transport import WaitLimits
from vedette.federation.standing.messages import CYCLE_SCOPE, POLL_INTERVAL_SECONDS
from vedette.federation.standing.sessions import SiteSessions

_MAX_SILENCE_SECONDS = 6 * 3600
"""A site can hang and stay connected. If the quorum needs it, no later cycle would ever start."""
_ABSENT_REASON = "It is not connected."


class CycleConnections(ConnectionManager):
    """Ends a cycle that cannot finish, where a single run would wait for an operator."""

    stop_scope = CYCLE_SCOPE

    def __init__(
        self,
        channel: Channel,
        registry: SiteRegistry,
        sessions: SiteSessions,
        limits: WaitLimits,
        model_path: Path,
    ) -> None:
        """`model_path` is where the cycle writes its model, in a directory named by its id."""
        super().__init__(channel, registry)
        self._sessions, self._limits, self._model_path = sessions, limits, model_path
        self._last_connected_times: dict[str, float] = {}
        self._last_reply_time = self._next_check_time = time.monotonic()

    def receive_reply(self, timeout: float) -> SiteReply | None:
        if (now := time.monotonic()) >= self._next_check_time:
            self._next_check_time = now + POLL_INTERVAL_SECONDS
            self._update_departed_sites(now)
            if not self._model_path.exists():  # Distributing the model needs no quorum.
                self._check_progress(now)
        if reply := super().receive_reply(timeout):
            self._last_reply_time = time.monotonic()
        return reply

    def close(self, reason: str | None = None) -> None:
        self._next_check_time = math.inf  # The sites now leave, which must not replace `reason`.
        super().close(reason)

    def _update_departed_sites(self, now: float) -> None:
        """Stop waiting for sites that were absent from the start or for a deadline, or gave up."""
        cycle_id = self._model_path.parent.name
        for name in self.enrolled_names:
            report = self._sessions.get_report(name)
            if name not in self._sessions.connected:
                absent_seconds = now - self._last_connected_times.get(name, -math.inf)
                if absent_seconds > self._limits.round_timeout:
                    self.departed.setdefault(name, _ABSENT_REASON)
                continue
            self._last_connected_times[name] = now
            if self.departed.get(name) == _ABSENT_REASON:
                del self.departed[name]
            if report and report.ended_cycle_id == cycle_id:
                cause = f" [{report.error_code}]" if report.error_code else ""
                self.departed.setdefault(name, f"It left the cycle{cause}. See its output.")

    def _check_progress(self, now: float) -> None:
        self.check_quorum_reachable(min(self._limits.quorum, len(self.enrolled_names)))
        timeout = max(_MAX_SILENCE_SECONDS, 2 * self._limits.round_timeout)
        if now - self._last_reply_time > timeout:
            raise VedetteError(
                f"No site has replied for {timeout:g} s. See the sites' output.",
                ErrorCode.NO_VALID_REPLY,
            )
