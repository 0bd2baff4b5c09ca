"""A traffic model's stored configuration, its detector, and stateful scoring of a flow stream."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple

import polars as pl

from vedette.errors import ErrorCode, InputError
from vedette.features.schema import Records
from vedette.io.tables.table import DataSource
from vedette.progress import format_count, logger
from vedette.scoring.detector import Detections, Detector
from vedette.scoring.domain import get_domain
from vedette.section import Array, Section, Sections
from vedette.storage.model_file import ModelFile
from vedette.traffic.detectors.baseline import BaselineLayout, TrafficBaseline
from vedette.traffic.features.extractor import (
    FlowFeatureBatch,
    FlowFeatureExtractor,
    FlowRecordEncoder,
)
from vedette.traffic.features.feature_sets import FeatureSet, resolve_feature_sets
from vedette.traffic.features.hash_table import hash_rows
from vedette.traffic.features.home_network import FlowEndpoints, HomeNetwork
from vedette.traffic.features.windows import HostWindowBuffer
from vedette.traffic.logs.reader import FlowLog, open_flows
from vedette.traffic.logs.schema import LogFormat, select_unreadable_counts

DEFAULT_TRAFFIC_FALSE_ALARM_RATE = 0.001

_EQUIVALENT_FORMATS = {"zeek", "capture"}
"""The flow meter follows Zeek's rules."""


@dataclass(frozen=True)
class TrafficConfig:
    """The `traffic` section of a model file."""

    log_format: LogFormat
    """Of the logs that the model was trained or last calibrated on."""
    home_net: list[str]
    feature_sets: Sequence[FeatureSet]
    baseline: TrafficBaseline
    alerts_per_day: float
    incident_threshold: float = 0.0

    @classmethod
    def from_model_file(cls, model_file: ModelFile) -> TrafficConfig:
        section = model_file.extra_sections.get("traffic")
        if section is None:
            raise get_domain("traffic").create_model_mismatch_error()
        metadata = section.metadata
        layout = BaselineLayout(model_file.schema, metadata["behaviors"], metadata["strata"])
        return cls(
            log_format=metadata["kind"],
            home_net=metadata["home_net"],
            feature_sets=resolve_feature_sets(metadata["feature_sets"]),
            baseline=TrafficBaseline(layout, section.arrays["usual"]),
            alerts_per_day=metadata["alerts_per_day"],
            incident_threshold=metadata["incident_threshold"],
        )

    def to_section(self) -> Section:
        layout = self.baseline.layout
        metadata = {
            "kind": self.log_format,
            "home_net": self.home_net,
            "alerts_per_day": self.alerts_per_day,
            "incident_threshold": self.incident_threshold,
            "feature_sets": {entry.name: entry.version for entry in self.feature_sets},
            "behaviors": [behavior.feature_name for behavior in layout.behaviors],
            "strata": list(map(list, layout.strata)),
        }
        return Section(metadata, {"usual": self.baseline.levels})

    def store_in(self, model_file: ModelFile) -> ModelFile:
        """Return a copy of `model_file` with this configuration."""
        return model_file.with_sections(traffic=self.to_section())

    def describe_format_mismatch(self, log_format: LogFormat) -> str | None:
        """Return a warning if `log_format` measures flows differently from the model's format."""
        if log_format == self.log_format or {log_format, self.log_format} == _EQUIVALENT_FORMATS:
            return None
        return (
            f"The model is calibrated for {self.log_format} flows, but these are {log_format} "
            "flows, which are delimited and counted differently. Run `vedette calibrate` on them."
        )


class TrafficDetector(Detector):
    """A detector whose anomaly score is the ratio to the traffic baseline."""

    def __init__(self, model_file: ModelFile) -> None:
        super().__init__(model_file)
        self.config = TrafficConfig.from_model_file(model_file)

    def compute_anomaly_scores(self, records: Records, network_scores: Array) -> Array:
        if self.engine.window_size > 1:  # A recurrent model has its own reconstruction error.
            return network_scores
        return self.config.baseline.compute_anomaly_scores(records)


class ScoredFlows(NamedTuple):
    features: FlowFeatureBatch
    records: Records
    detections: Detections


class FlowScorer:
    """Scores one flow stream, in stream order."""

    def __init__(self, detector: TrafficDetector) -> None:
        self._extractor = FlowFeatureExtractor(detector.config.home_net)
        self._windows: HostWindowBuffer | None = None
        self._window_layout: list[Any] = []
        self.set_detector(detector)

    @property
    def config(self) -> TrafficConfig:
        return self.detector.config

    @property
    def home_network(self) -> HomeNetwork:
        return self._extractor.home_network

    def set_detector(self, detector: TrafficDetector) -> None:
        """Switch to another model, and retain the host statistics."""
        self.detector = detector
        schema = detector.model_file.schema
        self._extractor.feature_sets = self.config.feature_sets
        self._encoder = FlowRecordEncoder(schema, self.config.feature_sets)
        # Windows hold category codes, which are invalid under another schema.
        window_length = detector.engine.window_size
        layout = [window_length, schema.to_section().metadata]
        if window_length == 1:
            self._windows = None
        elif layout != self._window_layout:
            self._windows = HostWindowBuffer(
                window_length, len(schema.numeric_columns), len(schema.vocabularies)
            )
        self._window_layout = layout

    def score_flows(
        self, flows: pl.DataFrame, thread_count: int = 1, endpoints: FlowEndpoints | None = None
    ) -> ScoredFlows:
        features = self._extractor.extract_features(flows, endpoints)
        records = self._encoder.encode(features)
        if self._windows:
            arranged = self._windows.arrange_batch(records, hash_rows(features.source_addresses))
            outputs = self.detector.compute_outputs_for_rows(*arranged, thread_count)
        else:
            outputs = self.detector.compute_outputs(records, thread_count=thread_count)
        return ScoredFlows(features, records, self.detector.detect_batch(*outputs))

    def export_state(self) -> Sections:
        """Return a snapshot, which later flows do not modify."""
        sections = {"context": self._extractor.host_statistics.export_state()}
        if self._windows:
            metadata = {"layout": self._window_layout}
            sections["windows"] = Section(metadata, self._windows.export_state())
        return sections

    def restore_state(self, sections: Sections) -> None:
        self._extractor.host_statistics.restore_state(sections["context"])
        windows = sections.get("windows")
        if self._windows and windows and windows.metadata["layout"] == self._window_layout:
            self._windows.restore_state(windows.arrays)


def open_flow_log(
    source: DataSource,
    on_progress: Callable[[float], None] | None = None,
    in_time_order: bool = True,
) -> FlowLog:
    """Open the flows at the path `source`. Reject a data frame."""
    if not isinstance(source, str | PathLike):
        raise InputError(
            "A data frame is not a flow log. Specify the path of a log, a capture or a directory.",
            ErrorCode.UNSUPPORTED_FORMAT,
        )
    return open_flows(source, in_time_order, on_progress)


def warn_malformed_records(source_name: str, malformed_counts: Counter[str]) -> None:
    """Log the number of skipped records for each reason, if there are any."""
    unreadable_counts = select_unreadable_counts(malformed_counts)
    for noun, counts in (
        ("malformed record", unreadable_counts),
        ("record", malformed_counts - unreadable_counts),
    ):
        if counts:
            details = ", ".join(f"{reason}: {count:,}" for reason, count in counts.most_common())
            logger.warning(
                f"{source_name}: skipped {format_count(counts.total(), noun)} ({details})."
            )


def warn_home_network_mismatch(source_name: str, home_network: HomeNetwork) -> bool:
    """Log a warning, and return True, if many flows had neither endpoint in `home_network`."""
    if mismatch := home_network.describe_mismatch():
        logger.warning(f"{source_name}: {mismatch}")
    return mismatch is not None
