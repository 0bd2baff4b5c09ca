"""Writes an engine's incidents, their evidence and the sensor's health to a store.

Each write opens its own connection. The store may be in the directory of the logs, whose reader
opens every file, and closing a file releases the process's SQLite locks on it.
"""

import hashlib
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from vedette.errors import ErrorCode, InputError, VedetteError
from vedette.io.files import check_directory_writable, check_regular_file
from vedette.progress import format_count, logger
from vedette.section import Sections
from vedette.storage.lineage import Lineage
from vedette.storage.model_file import ModelFile
from vedette.traffic.engine import DetectionEngine
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.prevalence.evidence import describe_prevalence
from vedette.traffic.triage import writer
from vedette.traffic.triage.database import begin_transaction
from vedette.traffic.triage.evidence import EvidenceCollector, Trace
from vedette.traffic.triage.records import DEFAULT_MODEL_ID, IncidentUpdate, SensorHealth
from vedette.traffic.triage.rule_loader import RuleLoader
from vedette.traffic.triage.rules import RuleSet
from vedette.traffic.triage.store import open_store
from vedette.traffic.triage.verdicts import parse_duration

WRITE_INTERVAL_SECONDS = 1.0
MAX_WRITE_TIME_FRACTION = 0.03
"""Slow writes become less frequent, so that they cannot take more of the time than this."""

_HEARTBEAT_INTERVAL_SECONDS = 10.0
_RETENTION_INTERVAL_SECONDS = 300.0
_MAX_WRITE_INTERVAL_SECONDS = 60.0


@dataclass(frozen=True)
class StoreOptions:
    path: Path
    retention_seconds: float | None = None
    """This and `max_bytes` are None to keep the store's setting."""
    max_bytes: int | None = None


def resolve_store_options(
    path: str | PathLike[str] | None, retention: str | None, max_megabytes: float | None
) -> StoreOptions | None:
    """Validate `--store` and its limits before the work starts. No file is created."""
    if path is None:
        if retention is None and max_megabytes is None:
            return None
        raise InputError(
            "--retention and --max-store-mb apply to a store. Specify one with --store.",
            ErrorCode.CONFLICTING_OPTIONS,
        )
    if max_megabytes is not None and not 1 <= max_megabytes <= 1e9:
        raise InputError(
            f"--max-store-mb must be from 1 to 1,000,000,000, but is {max_megabytes}.",
            ErrorCode.INVALID_OPTION,
        )
    options = StoreOptions(
        Path(path).expanduser(),
        None if retention is None else parse_duration(retention, "--retention"),
        None if max_megabytes is None else int(max_megabytes * 1e6),
    )
    check_regular_file(options.path)
    check_directory_writable(options.path.parent, options.path)
    if options.path.exists():
        with open_store(options.path, create=True):
            pass
    return options


class StoreRecorder:
    def __init__(
        self,
        options: StoreOptions,
        engine: DetectionEngine,
        rule_loader: RuleLoader,
        command: str,
        source: str,
        sections: Sections | None = None,
    ) -> None:
        """`sections` is the saved state that the engine was restored from."""
        self._options = options
        self._engine = engine
        self._rule_loader = rule_loader
        self._command, self._source, self._started_at = command, source, time.time()
        self._collector = engine.observer = EvidenceCollector(
            lambda name: describe_prevalence(name, engine.learned_ranking.table)
        )
        self._collector.restore_state(sections or {})
        for alert in engine.tracker.list_latest_alerts():  # The last run may have had no store.
            if alert.incident.id not in self._collector.traces:
                self._collector.add_alert(alert, None)
        self._model_id = DEFAULT_MODEL_ID
        self._model_modified_at: float | None = None
        self._written: dict[int, tuple[Incident, str | None]] = {}
        self._written_event_count = -1
        self._next_write_time = self._next_heartbeat_time = self._next_retention_time = -math.inf
        self._is_failing = False
        self.lag_bytes = 0
        self.malformed_counts: Mapping[str, int] = {}

    def set_model(self, model_file: ModelFile, path: Path | None) -> None:
        """Attribute the incidents that are written from now on to this model."""
        if lineage := Lineage.from_model_file(model_file):  # As `status` and `watch` report it.
            self._model_id, self._model_modified_at = lineage.id, lineage.created_at
            return
        self._model_id = hashlib.sha256(model_file.to_bytes()).hexdigest()[:16]
        self._model_modified_at = path.stat().st_mtime if path and path.exists() else None

    def write_if_due(self) -> None:
        now = time.monotonic()
        has_new_events = self._engine.event_counts.total() != self._written_event_count
        if now >= (self._next_write_time if has_new_events else self._next_heartbeat_time):
            self.try_write_changes()

    def try_write_changes(self, is_running: bool = True) -> bool:
        """Return False if the write failed. The changes are then retained for the next one."""
        start_time = time.monotonic()
        try:
            self._write_changes(is_running)
            self._is_failing = False
        except VedetteError as error:
            if not self._is_failing:
                logger.warning(f"{error} Detection continues, and the write will be retried.")
            self._is_failing = True
        now = time.monotonic()
        interval = max((now - start_time) / MAX_WRITE_TIME_FRACTION, WRITE_INTERVAL_SECONDS)
        self._next_write_time = now + min(interval, _MAX_WRITE_INTERVAL_SECONDS)
        self._next_heartbeat_time = max(now + _HEARTBEAT_INTERVAL_SECONDS, self._next_write_time)
        return not self._is_failing

    def finish_run(self, findings: Iterable[Incident] = ()) -> None:
        """Write the remaining changes, with `findings` from below the alert threshold."""
        self._collector.closed += ((finding, None) for finding in findings)
        self._write_changes(is_running=False)

    def export_state(self) -> Sections:
        """Call this only after a write, since a saved state must never be ahead of the store."""
        return self._collector.export_state()

    def _write_changes(self, is_running: bool) -> None:
        collector, options = self._collector, self._options
        rules = self._rule_loader.list_local_rules()
        rule_set = RuleSet(rules)

        def create_update(incident: Incident, trace: Trace | None, is_open: bool) -> IncidentUpdate:
            rule = rule_set.find_rule(incident)
            update = IncidentUpdate(incident, is_open, allow_rule=str(rule) if rule else None)
            if trace and trace.has_changed:
                return update._replace(summary=trace.summary, evidence=tuple(trace.unwritten_rows))
            return update

        updates = [create_update(*closed, is_open=False) for closed in collector.closed]
        written = {}
        for incident in self._engine.tracker.snapshot_recorded_incidents():
            update = create_update(incident, collector.traces.get(incident.id), is_open=True)
            written[incident.id] = incident, update.allow_rule
            if update.summary or written[incident.id] != self._written.get(incident.id):
                updates.append(update)
        health = SensorHealth(
            command=self._command,
            source=self._source,
            started_at=self._started_at,
            written_at=time.time(),
            is_running=is_running,
            log_time=self._engine.log_time,
            lag_bytes=self.lag_bytes,
            event_counts=dict(self._engine.event_counts),
            malformed_counts=dict(self.malformed_counts),
            model_id=self._model_id,
            model_modified_at=self._model_modified_at,
            rules=[rule.to_json() for rule in rules],
        )
        with open_store(options.path, create=True) as store, begin_transaction(store):
            writer.write_incidents(store, updates, self._model_id)
            writer.write_sensor_health(store, health)
            if not is_running or time.monotonic() >= self._next_retention_time:
                self._next_retention_time = time.monotonic() + _RETENTION_INTERVAL_SECONDS
                writer.set_retention(store, options.retention_seconds, options.max_bytes)
                if deleted_count := writer.apply_retention(store):
                    logger.warning(
                        f"{options.path}: deleted {format_count(deleted_count, 'incident')}, "
                        "oldest first, to meet the size limit. To raise it, specify --max-store-mb."
                    )
        self._written, self._written_event_count = written, self._engine.event_counts.total()
        collector.closed.clear()
        for trace in collector.traces.values():
            trace.unwritten_rows, trace.has_changed = [], False
