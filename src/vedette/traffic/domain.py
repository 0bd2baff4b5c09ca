"""Scoring, calibration and inspection of flow logs and captures."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from vedette.errors import ErrorCode, InputError
from vedette.io.normalization import find_column
from vedette.io.tables.table import DataSource
from vedette.progress import logger
from vedette.scoring.calibration import (
    describe_uncertainty,
    estimate_false_alarm_rate,
    is_rate_measurable,
)
from vedette.scoring.detector import Decisions, Detector
from vedette.scoring.domain import DataDomain
from vedette.scoring.metrics import Metrics
from vedette.scoring.sources import ScoredBatches, ScoringSource
from vedette.storage.model_file import ModelFile
from vedette.traffic.features.addresses import parse_cidr_list
from vedette.traffic.history import (
    LABEL_COLUMN,
    FlowChunk,
    FlowHistory,
    FlowLogFeatures,
    check_label_file_matches,
    read_flow_history,
)
from vedette.traffic.logs.log_type import EVENT_KEY_COLUMNS
from vedette.traffic.logs.reader import INTERFACE_PREFIX, is_flow_source, open_flows
from vedette.traffic.ranking.description import describe_ranking
from vedette.traffic.scorer import (
    FlowScorer,
    TrafficConfig,
    TrafficDetector,
    warn_home_network_mismatch,
    warn_malformed_records,
)
from vedette.traffic.triage.label_file import add_label_file_rules

_PROTOCOL_NAMES = {"1": "icmp", "6": "tcp", "17": "udp", "58": "icmpv6"}
_COUNTED_COLUMNS = {
    "protocols": pl.col("ip_proto").cast(pl.String).replace(_PROTOCOL_NAMES),
    "states": pl.col("conn_state"),
    "labels": pl.col("label"),
}


class TrafficDomain(DataDomain):
    name = "traffic"
    data_description = "flow logs"
    row_noun = "flow"
    training = "vedette.traffic.training:TrafficTraining"
    export_limitation = (
        "A model of flow logs cannot be exported: its inputs are stateful per-host "
        "counters, which an ONNX graph cannot hold. Use `vedette watch` or `vedette predict`, "
        "which need no PyTorch. For ONNX, train on a table with a labeled row for each flow: "
        "vedette train FLOWS.csv --label COL -o RUN"
    )

    def matches_source(self, source: DataSource) -> bool:
        return is_flow_source(source)

    def matches_model(self, model_file: ModelFile) -> bool:
        return "traffic" in model_file.extra_sections

    def describe_source(self, source: DataSource, label: str | None) -> dict[str, Any]:
        assert isinstance(source, str | os.PathLike)
        return describe_flows(source)

    def describe_model(self, model_file: ModelFile) -> dict[str, Any]:
        return {
            "flows": model_file.extra_sections["traffic"].metadata,
            "learned": describe_ranking(model_file),
        }

    def create_detector(self, model_file: ModelFile) -> Detector:
        return TrafficDetector(model_file)

    def open_source(self, detector: Detector, source: DataSource) -> ScoringSource:
        if isinstance(source, str | os.PathLike) and isinstance(detector, TrafficDetector):
            return FlowScoringSource(detector, source)
        return super().open_source(detector, source)

    def calibrate_model(
        self,
        detector: Detector,
        sources: Sequence[DataSource],
        false_alarm_rate: float,
        options: Mapping[str, Any],
    ) -> ModelFile:
        if "label" in options:
            raise InputError(
                "--label selects a table's column. For flow logs, use --labels FILE.",
                ErrorCode.CONFLICTING_OPTIONS,
            )
        assert isinstance(detector, TrafficDetector)
        model_file = detector.model_file
        config = replace(
            detector.config,
            home_net=parse_cidr_list(options.get("home_net", ())) or detector.config.home_net,
            alerts_per_day=options.get("alerts_per_day", detector.config.alerts_per_day),
        )
        frame, (log_format, *_), _, archive = _read_calibration_logs(
            detector, sources, config, options.get("labels")
        )
        normal_indices = np.flatnonzero(model_file.labels.encode(frame[LABEL_COLUMN])[0] == 0)
        _check_normal_flow_count(len(normal_indices))
        schema = model_file.schema
        chunk = FlowChunk(frame, schema.convert_frame(frame.select(schema.columns)))
        history = FlowHistory(chunk, [archive] if archive else [], schema, model_file.labels)
        model_file = history.calibrate_model(
            replace(config, log_format=log_format).store_in(model_file),
            normal_indices,
            normal_indices,
            false_alarm_rate,
            is_held_out="held_out" in options,
        )
        inlier_count = model_file.extra_sections["calibration"].metadata["normal_rows"]
        _check_normal_flow_count(inlier_count)
        if not is_rate_measurable(inlier_count, false_alarm_rate):
            # With so few rows, the threshold is above all of them.
            estimate = estimate_false_alarm_rate(inlier_count, 0)
            logger.warning(describe_uncertainty(estimate, false_alarm_rate))
        return add_label_file_rules(model_file, sources, options.get("labels"))


class FlowScoringSource(ScoringSource):
    """A flow log, scored as one stream."""

    key_columns = EVENT_KEY_COLUMNS
    detector: TrafficDetector

    def __init__(self, detector: TrafficDetector, source: str | os.PathLike[str]) -> None:
        super().__init__(detector)
        self._log = open_flows(source)
        if mismatch := detector.config.describe_format_mismatch(self._log.log_format):
            logger.warning(mismatch)

    def score_batches(self, extra_columns: Sequence[str], thread_count: int) -> ScoredBatches:
        source_name = self._log.name
        scorer = FlowScorer(self.detector)
        for flows in self._log.iter_batches():
            names = [find_column(name, flows.columns, source_name) for name in extra_columns]
            detections = scorer.score_flows(flows, thread_count).detections
            yield Decisions(*detections), [flows[name] for name in names]
        warn_malformed_records(source_name, self._log.malformed_counts)
        warn_home_network_mismatch(source_name, scorer.home_network)


def describe_flows(source: str | os.PathLike[str]) -> Metrics:
    """Return what `vedette inspect` shows of a flow log: its time range, hosts and value counts."""
    if os.fspath(source).startswith(INTERFACE_PREFIX):
        raise InputError(
            f"{source}: a live interface cannot be inspected. Save its flows with `vedette flows`, "
            "and inspect that file.",
            ErrorCode.UNSUPPORTED_FORMAT,
        )
    flow_log = open_flows(source)
    flow_count = 0
    first_time, last_time = math.inf, -math.inf
    value_counts: dict[str, Counter[str]] = {name: Counter() for name in _COUNTED_COLUMNS}
    address_hashes: dict[str, set[int]] = {"src_ip": set(), "dest_ip": set()}
    for flows in flow_log.iter_batches():
        start_times = flows["ts"].to_numpy()
        flow_count += len(flows)
        first_time = min(first_time, start_times.min())
        last_time = max(last_time, start_times.max())
        for column in flows.select(**_COUNTED_COLUMNS):
            value_counts[column.name].update(dict(column.drop_nulls().value_counts().rows()))
        for name, hashes in address_hashes.items():
            hashes.update(flows[name].unique().hash())
    return {
        "kind": "flows",
        "format": flow_log.log_format,
        "rows": flow_count,
        "first": float(first_time),
        "last": float(last_time),
        "originators": len(address_hashes["src_ip"]),
        "responders": len(address_hashes["dest_ip"]),
        "malformed": dict(flow_log.malformed_counts),
    } | {name: _sort_by_frequency(counts) for name, counts in value_counts.items()}


def _sort_by_frequency(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def _read_calibration_logs(
    detector: Detector,
    sources: Sequence[DataSource],
    config: TrafficConfig,
    label_file: str | os.PathLike[str] | None,
) -> FlowLogFeatures:
    """Read `sources`, which must have one format."""
    uses_windows = detector.engine.window_size > 1
    features = read_flow_history(
        sources, config.home_net, label_file, config.feature_sets, uses_windows=uses_windows
    )
    log_formats = features.log_formats
    if len(set(log_formats)) > 1:
        raise InputError(
            f"The logs have several formats ({', '.join(sorted(set(log_formats)))}). Specify "
            "only logs in the format that the model will watch.",
            ErrorCode.INPUT_MISMATCH,
        )
    check_label_file_matches([features.frame], label_file)
    return features


def _check_normal_flow_count(flow_count: int) -> None:
    if not flow_count:
        raise InputError(
            "The logs have no normal flows, so the threshold cannot be set. Specify logs that "
            "include benign traffic.",
            ErrorCode.INSUFFICIENT_DATA,
        )
