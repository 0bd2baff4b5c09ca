"""`vedette.hunt`: find and rank the incidents in a network's logs."""

import heapq
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vedette.api.model import DEFAULT_MODEL, Model, StrPath
from vedette.errors import ErrorCode, InputError
from vedette.io.files import check_not_input
from vedette.progress import format_count, logger, show_progress_bar
from vedette.storage.model_file import ModelFile
from vedette.traffic.coverage import describe_missing_evidence
from vedette.traffic.engine import DetectionEngine, ResolvedChunk
from vedette.traffic.features.addresses import parse_cidr_list
from vedette.traffic.incidents.incident import HostRisk, Incident, rank_hosts, rank_incidents
from vedette.traffic.logs.prefetch import prefetch_items
from vedette.traffic.logs.sensor import SensorBatch, SensorReader
from vedette.traffic.scorer import warn_home_network_mismatch, warn_malformed_records
from vedette.traffic.triage.allow_list import AllowList
from vedette.traffic.triage.recorder import StoreRecorder, resolve_store_options
from vedette.traffic.triage.rule_loader import RuleLoader

MAX_FINDING_COUNT = 20_000
"""Beyond this, the findings with the lowest scores are omitted. Incidents never are."""


@dataclass(frozen=True)
class HuntResult:
    hosts: list[HostRisk]
    """This and `incidents` are ranked, highest first."""
    incidents: list[Incident]
    event_counts: dict[str, int]
    """The events that were read, by log type."""
    finding_count: int
    """Below the alert threshold, whether or not `incidents` includes them."""
    suppressed_count: int = 0
    """The incidents that a verdict or a rule removed from `incidents`."""

    def to_json(self) -> dict[str, Any]:
        return {
            "hosts": [host.to_json() for host in self.hosts],
            "incidents": [incident.to_json() for incident in self.incidents],
        }

    def summarize(self) -> str:
        counts = ", ".join(f"{count:,} {name}" for name, count in self.event_counts.items())
        incident_count = sum(incident.is_alert for incident in self.incidents)
        return (
            f"Events: {counts}. {format_count(incident_count, 'incident')}, and "
            f"{format_count(self.finding_count, 'finding')} below the alert threshold."
            + (f" Suppressed: {self.suppressed_count:,}." if self.suppressed_count else "")
        )


class _IncidentCollector:
    def __init__(self, max_finding_count: int) -> None:
        self.incidents: list[Incident] = []
        self.finding_count = 0
        self._best_findings: list[tuple[float, int, Incident]] = []
        self._max_finding_count = max_finding_count

    def add_incident(self, incident: Incident) -> None:
        if incident.is_alert:
            self.incidents.append(incident)
            return
        self.finding_count += 1
        is_full = len(self._best_findings) >= self._max_finding_count
        push = heapq.heappushpop if is_full else heapq.heappush
        push(self._best_findings, (incident.score, self.finding_count, incident))

    def list_ranked(self) -> list[Incident]:
        return rank_incidents([*self.incidents, *(item[-1] for item in self._best_findings)])


def hunt(
    logs: StrPath | Sequence[StrPath],
    *,
    model: Model | StrPath | None = None,
    home_net: str | Sequence[str] = (),
    allow: StrPath | Sequence[StrPath] = (),
    include_findings: bool = False,
    store: StrPath | None = None,
    retention: str | None = None,
    max_store_mb: float | None = None,
) -> HuntResult:
    """Analyze logs, captures and directories as one network, as `vedette hunt` does.

    `include_findings` is the option `--all`. With `store`, the incidents are added to that file,
    and its verdicts apply.
    """
    sources = [logs] if isinstance(logs, str | os.PathLike) else logs
    if not (isinstance(sources, Sequence) and sources):
        raise InputError(
            "logs must be the path of a log, a capture or a directory, or a list of them.",
            ErrorCode.UNSUPPORTED_FORMAT,
        )
    collector = _IncidentCollector(MAX_FINDING_COUNT if include_findings else 0)
    model_file, allow_list = _load_model_file(model), AllowList(allow)
    engine = DetectionEngine(model_file, parse_cidr_list(home_net), on_close=collector.add_incident)
    if store:
        paths = (Path(source).expanduser() for source in sources)
        check_not_input(Path(store).expanduser(), [path for path in paths if not path.is_dir()])
    options = resolve_store_options(store, retention, max_store_mb)
    rule_loader = RuleLoader(engine, allow_list, options.path if options else None)
    recorder = None
    if options:
        source_name = ", ".join(os.fspath(source) for source in sources)
        recorder = StoreRecorder(options, engine, rule_loader, "hunt", source_name)
        if model_file:
            model_path = None if isinstance(model, Model | None) else Path(model).expanduser()
            recorder.set_model(model_file, model_path)
    with show_progress_bar("Hunting", total=100) as update_progress:
        reader = SensorReader(sources, on_progress=lambda done: update_progress(100 * done))
        with closing(prefetch_items(_resolve_batches(reader, engine))) as batches:
            for batch, chunks in batches:
                engine.process_batch(*batch, chunks=chunks)
                if recorder:
                    recorder.write_if_due()
    warn_malformed_records(reader.name, reader.malformed_counts)
    warn_home_network_mismatch(reader.name, engine.home_network)
    engine.warn_destination_only_matches()
    for incident in engine.tracker.list_open_incidents():
        collector.add_incident(incident)
    incidents = collector.list_ranked()
    if recorder:
        recorder.malformed_counts = reader.malformed_counts
        recorder.finish_run(incident for incident in incidents if not incident.is_alert)
    _report_coverage(reader, engine.event_counts, has_alerts=bool(collector.incidents))
    return HuntResult(
        rank_hosts(incidents),
        incidents,
        dict(engine.event_counts),
        collector.finding_count,
        engine.tracker.suppressed_count,
    )


def _resolve_batches(
    reader: SensorReader, engine: DetectionEngine
) -> Iterator[tuple[SensorBatch, list[ResolvedChunk]]]:
    for batch in reader:
        engine.has_flow_log = reader.log_format is not None
        yield batch, list(engine.resolve_chunks(*batch))


def _report_coverage(
    reader: SensorReader, event_counts: Mapping[str, int], has_alerts: bool
) -> None:
    """Log what was not analyzed. Raise InputError instead of a false result of no incidents."""
    if reader.unreadable_logs:
        message = (
            f"{'; '.join(reader.unreadable_logs)}, so the analysis is incomplete. Check the "
            "sensor's output settings, or omit the log."
        )
        if not has_alerts:
            raise InputError(message, ErrorCode.MALFORMED_INPUT)
        logger.warning(message)
    # A capture has every event of its traffic.
    if reader.log_format != "capture" and (note := describe_missing_evidence(event_counts)):
        logger.warning(note)


def _load_model_file(model: Model | StrPath | None) -> ModelFile | None:
    if isinstance(model, Model):
        return model.model_file
    if model is None or model == DEFAULT_MODEL:
        return None
    return ModelFile.load(Path(model).expanduser())
