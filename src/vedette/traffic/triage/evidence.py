"""Collects a bounded sample of each incident's events, and a timeline of all of them.

The result depends only on the stream, and not on its batching or on when the store is written.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from vedette.section import Array, Section, Sections, select_by_prefix
from vedette.traffic.channels import EventBatch
from vedette.traffic.detectors.base import Trigger
from vedette.traffic.detectors.beacon import _TICKS_PER_SECOND
from vedette.traffic.detectors.state_table import Record
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.incidents.open_incident import Alert
from vedette.traffic.triage.event_history import HISTORY_EVENT_COUNT, EventBlock, EventHistory
from vedette.traffic.triage.records import (
    EVIDENCE_RUN_LENGTH,
    EvidenceRow,
    EvidenceSummary,
    get_evidence_stride,
)
from vedette.traffic.triage.selectors import (
    Selector,
    SelectorIndex,
    create_selectors,
    widen_selector,
)

MAX_BUCKET_COUNT = 288

_LOG_TYPES = ("conn", "dns", "http", "dce_rpc", "smb")
_OMITTED_COLUMNS = ("label", "local_orig", "local_resp")
_MAX_TEXT_LENGTH, _MAX_ANSWER_COUNT = 1000, 8
"""Attackers choose the size of URIs, user agents and DNS answers."""


class _Match(NamedTuple):
    selector: Selector
    trace: Trace
    row_indices: Array
    block: EventBlock


@dataclass(slots=True)
class Trace:
    """The evidence of one incident."""

    summary: EvidenceSummary
    selectors: list[Selector]
    start_time: float
    """From this time, every event that has the fields of `selectors` has been matched."""
    unwritten_rows: list[EvidenceRow] = field(default_factory=list)
    has_changed: bool = True


type _Entries = list[tuple[Selector, Trace]]


class EvidenceCollector:
    """An `EngineObserver`."""

    def __init__(self, describe_prevalence: Callable[[str | None], str | None]) -> None:
        self._describe_prevalence = describe_prevalence
        self.traces: dict[int, Trace] = {}
        """Of the open incidents, by ID."""
        self.closed: list[tuple[Incident, Trace | None]] = []
        """The consumer clears this."""
        self._histories: dict[str, EventHistory] = defaultdict(EventHistory)
        self._indexes: dict[str, SelectorIndex[Trace]] | None = None
        self._opened: list[tuple[Selector, Trace, float]] = []
        """This and `_ended` are the changes that the next batch has yet to be matched against."""
        self._ended: _Entries = []

    def add_alert(self, alert: Alert, trigger: Trigger | None) -> None:
        incident = alert.incident
        trace = self.traces.get(incident.id)
        if alert.is_closing:
            self.closed.append((incident, self.traces.pop(incident.id, None)))
            if trace:
                self._end_selectors(trace, alert.time)
            return
        if not trace:
            selectors = create_selectors(incident, alert.event)
            trace = self.traces[incident.id] = _create_trace(alert, selectors, trigger)
            self._opened += [(selector, trace, alert.time) for selector in selectors]
            self._indexes = None
        else:
            self._widen_trace(trace, alert)
        if trigger:
            trace.summary.site_prevalence = self._describe_prevalence(incident.domain)
            counts = (getattr(record, "host_count", 0) for record in (trigger.row, trigger.entry))
            trace.summary.host_count = max(counts) or trace.summary.host_count
            trace.has_changed = True

    def add_batch(self, batch: EventBatch) -> None:
        """Match the events that triggered the alerts since the last call."""
        frames = {"conn": batch.flows, **batch.events}
        blocks = {
            name: self._histories[name].add_events(frame, batch.rows if name == "conn" else None)
            for name in _LOG_TYPES
            if (frame := frames.get(name)) is not None and frame.height
        }
        matches = list(self._match_history(blocks))
        if self._indexes is None:
            entries = [(item, trace) for trace in self.traces.values() for item in trace.selectors]
            self._indexes = _create_indexes(self._ended + entries)
        for name, index in self._indexes.items():
            if name in blocks:
                block = blocks[name]
                matches += (_Match(*match, block) for match in index.match_block(block))
        _collect_matches(matches)
        if self._ended:
            self._ended, self._indexes = [], None

    def export_state(self) -> Sections:
        """The consumer must have taken `closed` and every trace's `unwritten_rows`."""
        traces = [
            [
                incident_id,
                asdict(trace.summary),
                list(map(asdict, trace.selectors)),
                trace.start_time,
            ]
            for incident_id, trace in self.traces.items()
        ]
        text = np.frombuffer(json.dumps(traces).encode(), np.uint8)
        return {"evidence": Section({}, {"json": text})} | {
            f"history {name}": Section({}, history.export_state())
            for name, history in self._histories.items()
        }

    def restore_state(self, sections: Sections) -> None:
        for name, section in select_by_prefix("history ", sections).items():
            self._histories[name].restore_state(section.arrays)
        if "evidence" not in sections:
            return
        traces = json.loads(sections["evidence"].arrays["json"].tobytes())
        for incident_id, summary, selectors, start_time in traces:
            self.traces[incident_id] = Trace(
                EvidenceSummary(**summary), [Selector(**fields) for fields in selectors], start_time
            )

    def _end_selectors(self, trace: Trace, time: float) -> None:
        for selector in trace.selectors:
            selector.max_time = time
            self._ended.append((selector, trace))
        trace.selectors, self._indexes = [], None

    def _widen_trace(self, trace: Trace, alert: Alert) -> None:
        """Follow the incident's scope, and match the past events that it has come to include."""
        previous = trace.selectors
        selectors = [widen_selector(item, alert.incident, alert.event) for item in previous]
        start_time = min(trace.start_time, alert.incident.first_seen)
        if (selectors, start_time) == (previous, trace.start_time):
            return
        self._end_selectors(trace, alert.time)
        for narrow, selector in zip(previous, selectors, strict=True):
            backfill = replace(
                selector,
                min_time=start_time,
                max_time=alert.time,
                revision=narrow.revision + 1,
                excluded=replace(narrow, min_time=trace.start_time),
            )
            self._opened.append((backfill, trace, alert.time))
            self._ended.append((backfill, trace))
            selector.min_time = math.nextafter(alert.time, math.inf)
            selector.revision = backfill.revision + 1
        trace.selectors, trace.start_time = selectors, start_time

    def _match_history(self, new_blocks: dict[str, EventBlock]) -> Iterator[_Match]:
        """Match the new selectors against the events that preceded `new_blocks`."""
        entries = []
        for selector, trace, time in self._opened:
            if history := self._histories.get(selector.log_type):
                end_index = history.event_count
                if block := new_blocks.get(selector.log_type):
                    end_index -= int(np.count_nonzero(block.get_field("end") > time))
                selector.min_index = end_index - HISTORY_EVENT_COUNT
                entries.append((selector, trace))
        self._opened = []
        for name, index in _create_indexes(entries).items():
            min_time = min(selector.min_time for selector, _ in entries)
            for block in self._histories[name].iter_blocks():
                if block is not new_blocks.get(name) and block.get_field("end").max() >= min_time:
                    yield from (_Match(*match, block) for match in index.match_block(block))


def _create_trace(alert: Alert, selectors: list[Selector], trigger: Trigger | None) -> Trace:
    for selector in selectors:
        selector.min_time = alert.incident.first_seen
    summary = EvidenceSummary(log_type=selectors[0].log_type)
    summary.trigger_event = {
        name: value
        for name, value in alert.event.items()
        if name not in _OMITTED_COLUMNS and not isinstance(value, list)
    }
    if trigger:
        summary.destination_first_seen = getattr(trigger.row, "identity_first_seen", 0) or None
    if trigger and hasattr(trigger.entry, "call_times"):
        summary.calls = _list_calls(trigger.entry)
        if trigger.row.is_request:
            summary.log_type = "http"
    return Trace(summary, selectors, alert.incident.first_seen)


def _list_calls(channel: Record) -> list[list[float]]:
    """On a busy network, these reach further back than the event history."""
    times = channel.origin + np.asarray(channel.call_times) / _TICKS_PER_SECOND
    calls = np.column_stack([times.round(2), channel.call_sizes])[: channel.call_count]
    return sorted(calls.tolist())


def _create_indexes(entries: Iterable[tuple[Selector, Trace]]) -> dict[str, SelectorIndex[Trace]]:
    entries_by_log: dict[str, _Entries] = defaultdict(list)
    for entry in entries:
        entries_by_log[entry[0].log_type].append(entry)
    return {name: SelectorIndex(own_entries) for name, own_entries in entries_by_log.items()}


def _collect_matches(matches: list[_Match]) -> None:
    """Count and sample `matches`, which are in the order of their blocks."""
    samples_by_block = defaultdict(list)
    for selector, trace, row_indices, block in sorted(
        matches, key=lambda match: match.selector.revision
    ):
        summary, log_type, trace.has_changed = trace.summary, selector.log_type, True
        first = summary.matched_counts.get(log_type, 0)
        count = first + len(row_indices)
        summary.matched_counts = dict(sorted((summary.matched_counts | {log_type: count}).items()))
        if log_type == summary.log_type:
            _add_to_buckets(summary, block, row_indices)
        sequences = np.arange(first, count)
        is_retained = sequences // EVIDENCE_RUN_LENGTH % get_evidence_stride(count) == 0
        if is_retained.any():
            sample = trace, sequences[is_retained].tolist(), row_indices[is_retained]
            samples_by_block[log_type, block].append(sample)
    for (log_type, block), samples in samples_by_block.items():
        texts = _serialize_events(block.frame[np.concatenate([rows for *_, rows in samples])])
        for trace, retained_sequences, _ in samples:
            trace.unwritten_rows += (
                EvidenceRow(log_type, sequence, next(texts)) for sequence in retained_sequences
            )


def _add_to_buckets(summary: EvidenceSummary, block: EventBlock, row_indices: Array) -> None:
    """Add events to the timeline, and double its bucket width until the whole span fits."""
    sizes = (
        block.get_field("sent_bytes")[row_indices] + block.get_field("received_bytes")[row_indices]
    )
    events = np.column_stack([block.get_field("start")[row_indices], np.ones(len(sizes)), sizes])
    times, counts, sizes = np.vstack([np.reshape(summary.buckets, (-1, 3)), events]).T
    first, last, width = int(times.min()), int(times.max()), summary.bucket_seconds
    while last // width - first // width >= MAX_BUCKET_COUNT:
        width *= 2
    indices = times.astype(np.int64) // width - first // width
    counts, sizes = np.bincount(indices, counts), np.bincount(indices, sizes).clip(max=2**53)
    used = np.flatnonzero(counts)
    buckets = np.column_stack([(used + first // width) * width, counts[used], sizes[used]])
    summary.bucket_seconds, summary.buckets = width, buckets.astype(np.int64).tolist()


def _serialize_events(events: pl.DataFrame) -> Iterator[str]:
    columns = [pl.col(name) for name in events.columns if name not in _OMITTED_COLUMNS]
    if "duration" not in events.columns:
        limits = [pl.col(pl.String).str.slice(0, _MAX_TEXT_LENGTH)]
        if "answers" in events.columns:
            answers = pl.col("answers").list.head(_MAX_ANSWER_COUNT)
            limits.append(answers.list.eval(pl.element().str.slice(0, _MAX_TEXT_LENGTH)))
        events = events.with_columns(limits)
    return iter(events.select(pl.struct(columns).struct.json_encode()).to_series().to_list())
