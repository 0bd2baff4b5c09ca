"""Monitor counters, and rate-limited warnings about lag, drift and malformed records."""

import math
import time
from collections import Counter, deque
from dataclasses import dataclass, field

from vedette.durations import DAY
from vedette.progress import logger
from vedette.traffic.scorer import warn_malformed_records

LAG_WARNING_SECONDS = 5.0

_MAX_RECENT_INCIDENTS = 100_000
_WARNING_INTERVAL_SECONDS = 60.0


@dataclass
class MonitorStatus:
    """Counters since the start of this process."""

    alerts_per_day: float
    """The trained model's budget, or 0 without one."""
    flows: int = 0
    flagged_flow_count: int = 0
    incident_count: int = 0
    alert_counts: Counter[int] = field(default_factory=Counter)
    """By severity, including updates."""
    malformed: Counter[str] = field(default_factory=Counter)
    late_event_count: int = 0
    """Flows and events that were analyzed after later ones."""
    eviction_counts: dict[str, int] = field(default_factory=dict)
    """By state table."""
    lag_bytes: int = 0
    log_time: float = 0.0
    model_load_count: int = 1
    model_id: str | None = None
    """Only the models of a standing federation have one."""
    recent_incident_times: deque[float] = field(
        default_factory=lambda: deque(maxlen=_MAX_RECENT_INCIDENTS)
    )
    """The start of each incident in the last day of log time. It persists across restarts."""
    recent_model_incident_times: deque[float] = field(
        default_factory=lambda: deque(maxlen=_MAX_RECENT_INCIDENTS)
    )
    """Those that the trained model raised, to which its budget applies."""

    @property
    def is_drifting(self) -> bool:
        """Whether the last day's incidents exceed the budget by more than Poisson noise."""
        max_expected_count = self.alerts_per_day + 2 * math.sqrt(self.alerts_per_day) + 1
        return len(self.recent_model_incident_times) > max_expected_count

    def advance_log_time(self, log_time: float) -> None:
        """Set `log_time`, and drop incidents that are more than a day from it."""
        self.log_time = log_time
        for incident_times in (self.recent_incident_times, self.recent_model_incident_times):
            while incident_times and abs(log_time - incident_times[0]) > DAY:
                incident_times.popleft()


class StatusReporter:
    """Warns of each problem when it begins, and then at most once a minute."""

    def __init__(self, source_name: str, status: MonitorStatus) -> None:
        self._source_name = source_name
        self._status = status
        self._last_warning_times: dict[str, float] = {}
        self._reported_malformed_count = 0
        self._was_drifting = False
        self._last_caught_up_time = time.monotonic()

    def report_problems(self) -> None:
        status = self._status
        lag_seconds = time.monotonic() - self._last_caught_up_time
        if not status.lag_bytes:
            self._last_caught_up_time = time.monotonic()
        elif lag_seconds > LAG_WARNING_SECONDS and self._try_acquire_warning("lag"):
            logger.warning(
                f"{self._source_name}: {status.lag_bytes:,} bytes behind, and has not caught up "
                f"for {lag_seconds:,.0f} s."
            )
        if self._has_new_malformed_records() and self._try_acquire_warning("malformed"):
            self.report_malformed_records()
        if status.is_drifting and not self._was_drifting and self._try_acquire_warning("drift"):
            logger.warning(
                f"{self._source_name}: the model's {len(status.recent_model_incident_times):,} "
                f"incidents in one day exceed its budget of {status.alerts_per_day:g}. If they "
                "are benign, run `vedette calibrate`."
            )
        self._was_drifting = status.is_drifting

    def report_malformed_records(self) -> None:
        """Warn if there are new malformed records, regardless of the rate limit."""
        if self._has_new_malformed_records():
            self._reported_malformed_count = self._status.malformed.total()
            warn_malformed_records(self._source_name, self._status.malformed)

    def _has_new_malformed_records(self) -> bool:
        return self._status.malformed.total() > self._reported_malformed_count

    def _try_acquire_warning(self, topic: str) -> bool:
        """Return True, and restart the interval, if the rate limit allows a warning on `topic`."""
        now = time.monotonic()
        if now - self._last_warning_times.get(topic, -math.inf) < _WARNING_INTERVAL_SECONDS:
            return False
        self._last_warning_times[topic] = now
        return True
