"""The detection pipeline that `hunt` and `watch` share: events, channels, findings, incidents."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, product
from operator import attrgetter
from typing import NamedTuple, Protocol

import numpy as np
import polars as pl

from vedette.durations import HOUR
from vedette.progress import logger
from vedette.section import Section, Sections
from vedette.storage.model_file import ModelFile
from vedette.traffic.channels import ChannelResolver, EventBatch
from vedette.traffic.detectors.base import EventDetector, Finding, Trigger, list_tables
from vedette.traffic.detectors.registry import DETECTOR_TYPES
from vedette.traffic.detectors.state_table import export_table, restore_table
from vedette.traffic.detectors.trained_model import TrainedModelDetector
from vedette.traffic.detectors.transfer import TransferDetector
from vedette.traffic.features.home_network import HomeNetwork
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.incidents.open_incident import Alert
from vedette.traffic.incidents.ranker import Ranker, load_built_in_ranker
from vedette.traffic.incidents.tracker import IncidentTracker
from vedette.traffic.logs.event_time import compute_event_times
from vedette.traffic.logs.schema import NO_FLOWS
from vedette.traffic.ranking.indicators import IndicatorDetector, load_indicators
from vedette.traffic.ranking.learned import LearnedRanking
from vedette.traffic.rpc_binds import RpcBindTable
from vedette.traffic.scorer import TrafficDetector
from vedette.traffic.triage.allowed_sources import AllowedSources
from vedette.traffic.triage.rules import (
    MODEL_RULES_SECTION,
    NO_ATTACKS,
    ConfirmedAttacks,
    Rule,
    RuleSet,
    parse_model_rules,
)

_SWEEP_INTERVAL_SECONDS = 6 * HOUR
"""Idle incidents close at multiples of this in log time, however the stream is batched."""
_CHUNK_FLOW_COUNT = 1 << 15
"""Amortizes the fixed cost of each detector call, and bounds the temporary arrays."""
_MIN_PARALLEL_ROW_COUNT = 1 << 13

type Events = Mapping[str, pl.DataFrame]


class ResolvedChunk(NamedTuple):
    """A part of a batch that lies within one sweep interval. Later chunks do not modify it."""

    sweep_index: int
    batch: EventBatch
    extra_batches: dict[str, EventBatch]
    """By their names in `EventDetector.extra_inputs`."""


class EngineObserver(Protocol):
    def add_alert(self, alert: Alert, trigger: Trigger | None) -> None:
        """Receive every alert, suppressed or not. `trigger` is of the incident's own finding."""

    def add_batch(self, batch: EventBatch) -> None:
        """Receive each batch after its alerts."""


class DetectionEngine:
    """Converts one time-ordered stream of flows and protocol events to alerts."""

    def __init__(
        self,
        model_file: ModelFile | None = None,
        home_net: Sequence[str] = (),
        allowed_cidrs: Sequence[str] = (),
        on_close: Callable[[Incident], None] | None = None,
        ranker: Ranker | None = None,
    ) -> None:
        """`home_net` overrides the model's. Events from `allowed_cidrs` are skipped."""
        self.model = TrainedModelDetector(model_file) if model_file else None
        self._home_net_override = list(home_net)
        self.home_network = HomeNetwork(self._get_home_net())
        self.set_allowed_sources(allowed_cidrs)
        self._resolver = ChannelResolver()
        self._rpc_binds = RpcBindTable()
        self._detectors = [detector_type() for detector_type in DETECTOR_TYPES]
        self._indicator_detector = IndicatorDetector(load_indicators(model_file))
        self._detectors += [self._indicator_detector, self.model] if self.model else []
        self._tables = dict(list_tables("channel", self._resolver))
        self._transfer_detector = TransferDetector()
        for detector in (*self._detectors, self._transfer_detector):
            self._tables |= list_tables(detector.name, detector)
        self.ranker = ranker or load_built_in_ranker()
        self.learned_ranking = LearnedRanking.from_model_file(model_file)
        self.tracker = IncidentTracker(self._tables, self._transfer_detector.has_transfer, on_close)
        self.event_counts: Counter[str] = Counter()
        """By log type, since the start of this process."""
        self.log_time: float | None = None
        """The end time of the latest flows."""
        self.has_flow_log = True
        """If False, HTTP and TLS events stand in for the connections."""
        self.observer: EngineObserver | None = None
        self._sweep_index = 0
        self._reported_table_names: set[str] = set()
        self.model_rules = _read_model_rules(model_file) if model_file else []
        self.set_rules(())

    def set_allowed_sources(self, cidrs: Sequence[str]) -> None:
        self._allowed_sources = AllowedSources(cidrs) if cidrs else None

    def warn_destination_only_matches(self) -> None:
        """Log the allowed source blocks that so far have matched only destinations."""
        if self._allowed_sources:
            self._allowed_sources.warn_destination_only_matches()

    def set_rules(self, rules: Sequence[Rule], attacks: ConfirmedAttacks = NO_ATTACKS) -> None:
        """Suppress what these or the model's rules match, except the incidents of `attacks`."""
        self._rules, self._attacks = rules, attacks
        self.tracker.set_rules(RuleSet([*rules, *self.model_rules], attacks))

    def set_model(self, model_file: ModelFile) -> None:
        """Switch to another trained model, and retain all state."""
        assert self.model
        model_rules = _read_model_rules(model_file)
        self.model.scorer.set_detector(TrafficDetector(model_file))
        if (home_net := self._get_home_net()) != self.home_network.configured_cidrs:
            self.home_network = HomeNetwork(home_net)
        self.model_rules = model_rules
        self.learned_ranking = LearnedRanking.from_model_file(model_file)
        self._indicator_detector.set_indicators(load_indicators(model_file))
        self.set_rules(self._rules, self._attacks)

    def resolve_chunks(self, flows: pl.DataFrame, events: Events) -> Iterator[ResolvedChunk]:
        """Convert the stream's next batch to the detectors' input.

        This shares no state with detection, so another thread may run it ahead of `process_batch`.
        """
        # Before detection, or a scanner's targets would appear flooded.
        if allowed_sources := self._allowed_sources:
            flows = allowed_sources.drop_events(flows)
            events = {name: allowed_sources.drop_events(frame) for name, frame in events.items()}
        resolver, home_network = self._resolver, self.home_network
        for start_time, chunk_flows, chunk_events in _split_batch(flows, events):
            open_flows = chunk_events.pop("open_conn", None)
            if "dce_rpc" in chunk_events:
                chunk_events["dce_rpc"] = self._rpc_binds.resolve_calls(chunk_events["dce_rpc"])
            batch = resolver.resolve_batch(chunk_flows, chunk_events, home_network)
            extra_batches = {}
            if open_flows is not None:
                extra_batches["open_conn"] = resolver.resolve_batch(
                    open_flows, {}, home_network, is_counted=False
                )
            if requests := resolver.resolve_requests(chunk_events, home_network, self.has_flow_log):
                extra_batches["http"] = requests
            yield ResolvedChunk(int(start_time // _SWEEP_INTERVAL_SECONDS), batch, extra_batches)

    def process_batch(
        self,
        flows: pl.DataFrame,
        events: Events | None = None,
        include_closings: bool = False,
        chunks: Iterable[ResolvedChunk] | None = None,
    ) -> list[Alert]:
        """Analyze the stream's next batch, and return the alerts that it triggers.

        `chunks` defaults to `resolve_chunks(flows, events)`.
        """
        events = events or {}
        frames = {"conn": flows, **events}
        self.event_counts += Counter({name: len(frame) for name, frame in frames.items()})
        if flows.height:  # A median, since any one flow may be late or wrong.
            self.log_time = float(np.median(compute_event_times(flows.tail(9))))
        if chunks is None:
            chunks = self.resolve_chunks(flows, events)
        alerts = self._take_alerts()
        for sweep_index, batch, extra_batches in chunks:
            if sweep_index > self._sweep_index:
                self.tracker.close_idle_incidents(sweep_index * _SWEEP_INTERVAL_SECONDS)
            self._sweep_index = sweep_index
            alerts += self._take_alerts()
            for finding in sorted(self._detect(batch, extra_batches), key=attrgetter("time")):
                self._add_finding(finding)
                alerts += self._take_alerts(finding)
            if self.observer:
                self.observer.add_batch(batch)
        self._warn_full_tables()
        return [
            alert
            for alert in alerts
            if not alert.is_suppressed and (include_closings or not alert.is_closing)
        ]

    def get_eviction_counts(self) -> dict[str, int]:
        """Return the entries that each state table has evicted since the start of this process."""
        return {name: int(table.counters.eviction_count) for name, table in self._tables.items()}

    def export_state(self) -> Sections:
        """Return a snapshot, which later events do not modify."""
        sections = {name: Section({}, export_table(table)) for name, table in self._tables.items()}
        sections["survey"] = Section({}, self.home_network.estimator.export_state())
        sections["names"] = Section({}, self._resolver.export_names())
        sections["tracker"] = Section({"sweep": self._sweep_index}, self.tracker.export_state())
        return sections | (self.model.scorer.export_state() if self.model else {})

    def restore_state(self, sections: Sections) -> None:
        """A part without a section, such as a new detector or a newly added model, starts empty."""
        for name in self._tables.keys() & sections.keys():
            restore_table(self._tables[name], sections[name].arrays)
        if not self.home_network.configured_cidrs:
            self.home_network.estimator.restore_state(sections["survey"].arrays)
        if "tracker" in sections:
            self._resolver.restore_names(sections["names"].arrays)
            self.tracker.restore_state(sections["tracker"].arrays)
            self._sweep_index = sections["tracker"].metadata["sweep"]
        if self.model and "context" in sections:
            self.model.scorer.restore_state(sections)

    def _get_home_net(self) -> list[str]:
        return self._home_net_override or (self.model.scorer.config.home_net if self.model else [])

    def _warn_full_tables(self) -> None:
        """Log each table once, when it has evicted as many entries as it holds."""
        for name, eviction_count in self.get_eviction_counts().items():
            capacity = len(self._tables[name].slots.tags)
            if eviction_count >= capacity and name not in self._reported_table_names:
                self._reported_table_names.add(name)
                logger.warning(
                    f"The state table '{name}' is full at {capacity:,} entries, and evicts the "
                    "least used ones. To retain more, analyze each sensor separately."
                )

    def _add_finding(self, finding: Finding) -> None:
        if finding.origin == "detector" and finding.type == TransferDetector.name:
            self.tracker.add_transfer(finding)
            return
        finding.log_odds = self.ranker.compute_log_odds(finding)
        self.learned_ranking.adjust_finding(finding)
        self.tracker.add_finding(finding)

    def _take_alerts(self, finding: Finding | None = None) -> list[Alert]:
        alerts = self.tracker.take_alerts()
        if self.observer:
            for alert in alerts:
                is_own = finding and alert.event is finding.trigger.event
                self.observer.add_alert(alert, finding.trigger if finding and is_own else None)
        return alerts

    def _detect(self, batch: EventBatch, extra_batches: dict[str, EventBatch]) -> Iterator[Finding]:
        # Without a prevalence table, no discount takes a finding below the alert threshold.
        detectors = [self._transfer_detector] if self.learned_ranking.table else []
        yield from chain.from_iterable(_run_detectors([*detectors, *self._detectors], batch))
        for (name, batch), detector in product(extra_batches.items(), self._detectors):
            if name in detector.extra_inputs:
                yield from detector.detect(batch)


def _run_detectors(detectors: Sequence[EventDetector], batch: EventBatch) -> list[list[Finding]]:
    """Return each detector's findings. They share no state, so any number of threads may run."""

    def list_findings(detector: EventDetector) -> list[Finding]:
        return list(detector.detect(batch))

    row_count = len(batch.flows) + sum(map(len, batch.events.values()))
    if row_count < _MIN_PARALLEL_ROW_COUNT or pl.thread_pool_size() == 1:
        return list(map(list_findings, detectors))
    with ThreadPoolExecutor(pl.thread_pool_size()) as executor:
        # A trained model is the last detector, and the slowest.
        return list(executor.map(list_findings, reversed(detectors)))[::-1]


def _read_model_rules(model_file: ModelFile) -> list[Rule]:
    section = model_file.extra_sections.get(MODEL_RULES_SECTION)
    return parse_model_rules(section.metadata) if section else []


def _split_batch(
    flows: pl.DataFrame, events: Events
) -> Iterator[tuple[float, pl.DataFrame, dict[str, pl.DataFrame]]]:
    """Yield chunks that are small and lie within one sweep interval, with their start times."""
    frames = {name: frame for name, frame in ({"": flows} | dict(events)).items() if len(frame)}
    # A late event has its predecessor's time.
    times = {name: np.maximum.accumulate(compute_event_times(frames[name])) for name in frames}
    while frames:
        start_time = min(float(own_times[0]) for own_times in times.values())
        end_time = (start_time // _SWEEP_INTERVAL_SECONDS + 1) * _SWEEP_INTERVAL_SECONDS
        if len(frames.get("", NO_FLOWS)) > _CHUNK_FLOW_COUNT:
            end_time = min(end_time, math.nextafter(times[""][_CHUNK_FLOW_COUNT - 1], math.inf))
        chunk = {}
        for name, frame in list(frames.items()):
            if count := int(np.searchsorted(times[name], end_time)):
                chunk[name], frames[name], times[name] = (
                    frame[:count],
                    frame[count:],
                    times[name][count:],
                )
            if count == len(frame):
                del frames[name], times[name]
        yield start_time, chunk.pop("", NO_FLOWS), chunk
