"""The monitoring loop, with its options, outputs and model reloading."""

import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vedette.errors import InputError
from vedette.extras import import_optional_module
from vedette.progress import logger
from vedette.section import Section, Sections
from vedette.storage.lineage import Lineage
from vedette.storage.model_file import ModelFile
from vedette.traffic.engine import DetectionEngine, ResolvedChunk
from vedette.traffic.logs.follower import FollowerUpdate, LogFollower, ResumePosition, follow_log
from vedette.traffic.logs.pipes import StopSignal
from vedette.traffic.logs.prefetch import prefetch_items
from vedette.traffic.logs.reassembly import ConnectionReassembler
from vedette.traffic.logs.schema import LogFormat
from vedette.traffic.scorer import warn_home_network_mismatch
from vedette.traffic.synthetic import generate_port_scan
from vedette.traffic.triage.allow_list import AllowList, read_file_signature
from vedette.traffic.triage.recorder import StoreOptions, StoreRecorder
from vedette.traffic.triage.rule_loader import RuleLoader
from vedette.traffic.watch.eve import SEVERITY_BY_DIRECTION, AlertLog, EveEvent, create_eve_event
from vedette.traffic.watch.state import WatchStateFile
from vedette.traffic.watch.status import MonitorStatus, StatusReporter
from vedette.traffic.watch.webhook import WebhookOptions, WebhookSender

SAVE_INTERVAL_SECONDS = 60.0


@dataclass(frozen=True)
class MonitorOptions:
    source: str
    once: bool
    output_path: Path | None
    state_path: Path | None
    home_net: list[str]
    allow_list: AllowList
    metrics_address: str | None
    sid_base: int
    force: bool
    store: StoreOptions | None = None
    webhook: WebhookOptions | None = None


class ReloadingModelFile:
    """The path of a model that may be replaced while it is in use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._loaded_signature: tuple[int, ...] | None = None

    def load_model(self) -> ModelFile:
        # The signature comes first, so that a change during the read is detected later.
        self._loaded_signature = read_file_signature(self.path)
        return ModelFile.load(self.path)

    def has_changed(self) -> bool:
        return read_file_signature(self.path) not in (None, self._loaded_signature)


class Monitor:
    """A single-use iterable of EVE events.

    An event is written to the output file before it is yielded. The position is saved after that,
    and after the store is written, so what follows a crash is a replay and never a gap.
    """

    def __init__(
        self, model: ModelFile | ReloadingModelFile | None, options: MonitorOptions
    ) -> None:
        """Without a `model`, only the built-in detectors run."""
        self._options = options
        self._reloading_model: ReloadingModelFile | None = None
        self._model_path: Path | None = None
        if isinstance(model, ReloadingModelFile):
            self._model_path = model.path
            self._reloading_model = None if options.once else model
            model = model.load_model()
        self._engine = DetectionEngine(model, options.home_net)
        self._recorder: StoreRecorder | None = None
        self._webhook: WebhookSender | None = None
        self._scorer = self._engine.model.scorer if self._engine.model else None
        self.status = MonitorStatus(self._scorer.config.alerts_per_day if self._scorer else 0.0)
        self.status.model_id = _get_model_id(model) if model else None
        self._source_name = "standard input" if options.source == "-" else options.source
        self._reporter = StatusReporter(self._source_name, self.status)
        self._stop_signal = StopSignal()
        self._checked_log_format: LogFormat | None = None
        self._has_reported_home_network = False
        self._events = self._generate_events()

    def __iter__(self) -> Generator[EveEvent]:
        return self._events

    def stop(self) -> None:
        """Process the flows that have arrived, save the state, and end the iteration.

        Safe to call from a signal handler or another thread.
        """
        self._stop_signal.request_stop()

    def _generate_events(self) -> Generator[EveEvent]:
        options = self._options
        with ExitStack() as stack:
            state_file = None
            if options.state_path:
                state_file = stack.enter_context(WatchStateFile(options.state_path, options.force))
            alert_log = AlertLog(options.output_path) if options.output_path else None
            sections = self._restore_state(state_file) if state_file else {}
            position = sections["watch"].metadata["position"] if sections else None
            rule_loader = self._start_triage(sections, stack)
            if options.metrics_address is not None:
                prometheus = import_optional_module("vedette.traffic.watch.prometheus")
                stack.enter_context(prometheus.serve_metrics(self.status, options.metrics_address))
            if not options.once:
                _warm_up_kernels(self._scorer.detector.model_file if self._scorer else None)
            follower = follow_log(options.source, position, options.once, self._stop_signal)
            stack.callback(self._reporter.report_malformed_records)

            next_save_time = 0.0
            has_unsaved_records = True
            update = None
            has_created_output = False
            for update, chunks in stack.enter_context(closing(self._iter_updates(follower))):
                self._reload_model_if_changed()
                rule_loader.poll_rules()
                self._check_log_format(follower.log_format)
                self.status.malformed = follower.malformed_counts.copy()
                self.status.late_event_count = follower.late_event_count
                events = self._process_update(update, chunks)
                # Create the output only once the source has proved valid, or is being followed.
                is_source_accepted = state_file or self.status.flows
                if alert_log and (events or (is_source_accepted and not has_created_output)):
                    alert_log.append_events(events)
                    has_created_output = True
                if self._webhook:
                    self._webhook.add_events(events)
                if self._recorder and is_source_accepted:
                    self._recorder.lag_bytes = update.lag_bytes
                    self._recorder.malformed_counts = self.status.malformed
                    self._recorder.write_if_due()
                yield from events
                has_unsaved_records |= bool(update.flows.height or update.events)
                if state_file and has_unsaved_records and time.monotonic() >= next_save_time:
                    if not self._recorder or self._recorder.try_write_changes():
                        self._save_state(state_file, update.position)
                        has_unsaved_records = False
                    next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS
                    if not update.lag_bytes:
                        self._engine.warn_destination_only_matches()
                self._reporter.report_problems()
            self._engine.warn_destination_only_matches()
            if self._recorder:
                if not state_file:
                    self._engine.tracker.refresh_incidents()
                self._recorder.finish_run()
            if self._webhook:
                self._webhook.wait_for_delivery()
            if state_file:
                self._save_state(state_file, update.position if update else position)

    def _start_triage(self, sections: Sections, stack: ExitStack) -> RuleLoader:
        """Load the rules, and start the store's recorder and the webhook."""
        options, engine = self._options, self._engine
        if webhook := options.webhook:
            self._webhook = stack.enter_context(WebhookSender(webhook, sections.get("webhook")))
        store = options.store
        rule_loader = RuleLoader(engine, options.allow_list, store.path if store else None)
        if store:
            self._recorder = StoreRecorder(
                store, engine, rule_loader, "watch", self._source_name, sections
            )
            if self._scorer:
                self._recorder.set_model(self._scorer.detector.model_file, self._model_path)
            stack.push(self._write_after_error)
        return rule_loader

    def _write_after_error(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Store what was found before a corrupt log, or before the caller stopped iterating."""
        if error_type and self._recorder and self.status.flows:
            self._recorder.try_write_changes(is_running=False)

    def _iter_updates(
        self, follower: LogFollower
    ) -> Generator[tuple[FollowerUpdate, Iterable[ResolvedChunk]]]:
        """Yield each update with its chunks, which only for finite input are resolved ahead.

        Live input is resolved on demand, so that a saved state matches the saved position.
        """
        with closing(iter(follower)) as updates:
            pairs = ((update, self._resolve_chunks(follower, update)) for update in updates)
            if follower.is_finite:
                yield from prefetch_items((update, list(chunks)) for update, chunks in pairs)
            else:
                yield from pairs

    def _resolve_chunks(
        self, follower: LogFollower, update: FollowerUpdate
    ) -> Iterator[ResolvedChunk]:
        self._engine.has_flow_log = follower.log_format is not None
        yield from self._engine.resolve_chunks(update.flows, update.events)
        if not self._has_reported_home_network:
            self._has_reported_home_network = warn_home_network_mismatch(
                self._source_name, self._engine.home_network
            )

    def _process_update(
        self, update: FollowerUpdate, chunks: Iterable[ResolvedChunk]
    ) -> list[EveEvent]:
        alerts = self._engine.process_batch(
            update.flows, update.events, include_closings=True, chunks=chunks
        )
        opened = [alert for alert in alerts if alert.update_index == 0]
        status = self.status
        status.flows += update.flows.height
        status.flagged_flow_count = (
            self._engine.model.flagged_flow_count if self._engine.model else 0
        )
        status.eviction_counts = self._engine.get_eviction_counts()
        status.lag_bytes = update.lag_bytes
        status.incident_count += len(opened)
        status.alert_counts.update(
            SEVERITY_BY_DIRECTION[alert.incident.direction]
            for alert in alerts
            if not alert.is_closing
        )
        status.recent_incident_times.extend(alert.time for alert in opened)
        status.recent_model_incident_times.extend(
            alert.time for alert in opened if alert.incident.origin != "detector"
        )
        if self._engine.log_time is not None:
            status.advance_log_time(self._engine.log_time)
        return [create_eve_event(alert, self._options.sid_base) for alert in alerts]

    def _reload_model_if_changed(self) -> None:
        model = self._reloading_model
        if not (model and self._scorer and model.has_changed()):
            return
        try:
            self._engine.set_model(model.load_model())
        except InputError as error:
            logger.warning(f"Model reload failed, so the current model stays in use. {error}")
            return
        if self._recorder:
            self._recorder.try_write_changes()  # These incidents are the previous model's.
            self._recorder.set_model(self._scorer.detector.model_file, model.path)
        self.status.alerts_per_day = self._scorer.config.alerts_per_day
        self.status.model_load_count += 1
        self.status.model_id = model_id = _get_model_id(self._scorer.detector.model_file)
        self._checked_log_format = None
        suffix = f" Its id is {model_id}." if model_id else ""
        logger.warning(f"Reloaded the model from {model.path}.{suffix}")

    def _check_log_format(self, log_format: LogFormat | None) -> None:
        if self._scorer and log_format and log_format != self._checked_log_format:
            self._checked_log_format = log_format
            if mismatch := self._scorer.config.describe_format_mismatch(log_format):
                logger.warning(mismatch)

    def _save_state(self, state_file: WatchStateFile, position: ResumePosition | None) -> None:
        recent_times = {
            "recent": np.array(self.status.recent_incident_times, np.float64),
            "recent model": np.array(self.status.recent_model_incident_times, np.float64),
        }
        sections = self._engine.export_state()
        sections["watch"] = Section({"position": position}, recent_times)
        if self._recorder:
            sections |= self._recorder.export_state()
        if self._webhook:
            sections["webhook"] = self._webhook.export_state()
        state_file.save_state(sections)

    def _restore_state(self, state_file: WatchStateFile) -> Sections:
        """Return the saved sections, which are empty on the first run."""
        source = self._options.source
        if not (sections := state_file.load_state()):
            logger.warning(f"Watching {source}. The position is saved in {state_file.path}.")
            return {}
        self._engine.restore_state(sections)
        recent_times = sections["watch"].arrays
        self.status.recent_incident_times.extend(recent_times["recent"].tolist())
        self.status.recent_model_incident_times.extend(recent_times["recent model"].tolist())
        logger.warning(f"Watching {source} from the position saved in {state_file.path}.")
        return sections


def _get_model_id(model_file: ModelFile) -> str | None:
    return lineage.id if (lineage := Lineage.from_model_file(model_file)) else None


def _warm_up_kernels(model_file: ModelFile | None) -> None:
    """Compile or load every kernel now, so that the first alert is not delayed."""
    scan = generate_port_scan(np.random.default_rng(0), 1.0, "10.0.0.1", "10.0.0.2", port_count=200)
    reassembler = ConnectionReassembler()
    DetectionEngine(model_file).process_batch(
        reassembler.add_flows(scan).vstack(reassembler.flush())
    )
