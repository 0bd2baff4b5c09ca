"""A site's flow history, and the calibration of a model to it."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from typing import NamedTuple

import numpy as np
import polars as pl

from vedette.config.limits import DEFAULT_MAX_ROW_COUNT
from vedette.errors import ErrorCode, InputError
from vedette.features.labels import LabelSchema
from vedette.features.sampling import RowSample, RowSampler
from vedette.features.schema import Records, Schema
from vedette.io.tables.table import DataSource
from vedette.progress import logger, show_progress_bar
from vedette.scoring.calibration import Calibration, compute_score_histogram
from vedette.scoring.detector import Detector
from vedette.scoring.site_calibration import limit_threshold_decrease
from vedette.section import Array, Arrays
from vedette.storage.model_file import ModelFile
from vedette.traffic.detectors.baseline import (
    PERIOD_SECONDS,
    BaselineLayout,
    TrafficBaseline,
    count_periods,
)
from vedette.traffic.detectors.trained_model import (
    FlaggedFlows,
    FlowIdentities,
    collect_flagged_flows,
    compute_incident_threshold,
    count_group_weights,
)
from vedette.traffic.features.extractor import FlowFeatureExtractor
from vedette.traffic.features.feature_sets import FeatureSet
from vedette.traffic.features.hash_table import hash_rows
from vedette.traffic.features.windows import arrange_host_windows
from vedette.traffic.flow_archive import FlowArchive
from vedette.traffic.logs.event_time import drop_earlier_rows
from vedette.traffic.logs.label_rules import BENIGN_LABEL, apply_label_rules, read_label_rules
from vedette.traffic.logs.prefetch import prefetch_items
from vedette.traffic.logs.schema import LogFormat
from vedette.traffic.scorer import (
    TrafficConfig,
    TrafficDetector,
    open_flow_log,
    warn_home_network_mismatch,
    warn_malformed_records,
)

LABEL_COLUMN = "label"
NORMAL_LABEL = "normal"

_OUTLIER_RATIO = 4.0
"""Above this multiple of the baseline, an unlabeled flow is no longer assumed to be benign."""
_MIN_PERIODS_TO_LOWER_BASELINE = 72
_MIN_FRAME_FLOW_COUNT = 1 << 15
_WINDOW_BLOCK_BITS = 18
"""For windows, a source's flows are sampled together within each 2**18 flows of the log."""


class FlowLogFeatures(NamedTuple):
    frame: pl.DataFrame
    """The features, followed by columns that never leave the site.

    Those are `label`, `marked` (labeled by the label file), `time` (the end time), `source` and
    `destination` (address hashes), `presumed` (normal unless it is an outlier) and `log_index`.
    """
    log_formats: Sequence[LogFormat]
    sample: RowSample | None
    archive: FlowArchive | None
    """All flows, if `frame` is a sample."""


def read_flow_history(
    sources: Sequence[DataSource],
    home_net: Sequence[str],
    label_file: str | PathLike[str] | None,
    feature_sets: Sequence[FeatureSet] | None = None,
    max_flow_count: int = DEFAULT_MAX_ROW_COUNT,
    uses_windows: bool = False,
    start_time: float | None = None,
) -> FlowLogFeatures:
    """Read each source as one stream, and hold up to `max_flow_count` flows. 0 holds all."""
    label_rules = read_label_rules(label_file) if label_file else None
    collector = _FlowCollector(max_flow_count, uses_windows)
    log_formats, unlabeled_log_indices = [], []
    for log_index, source in enumerate(sources):
        extractor = FlowFeatureExtractor(home_net, feature_sets)
        flow_count = logged_label_count = 0
        with show_progress_bar("Reading", total=1) as update_progress:
            flow_log = open_flow_log(source, update_progress)
            extract_frame = partial(_extract_frame, extractor, label_rules, log_index)
            # Sorting has consumed the input, so no stage blocks on a pipe.
            recent = (drop_earlier_rows(flows, start_time) for flows in flow_log.iter_batches())
            batches = prefetch_items(filter(len, recent))
            for frame, label_count in prefetch_items(map(extract_frame, batches)):
                collector.add_flows(frame)
                flow_count += frame.height
                logged_label_count += label_count
        warn_malformed_records(flow_log.name, flow_log.malformed_counts)
        warn_home_network_mismatch(flow_log.name, extractor.home_network)
        log_formats.append(flow_log.log_format)
        # In a mostly labeled log, an unlabeled flow is unknown. In any other, most are benign.
        if logged_label_count < flow_count / 2:
            unlabeled_log_indices.append(log_index)
    assume_benign = partial(_assume_benign, unlabeled_log_indices)
    if archive := collector.archive:
        archive.transform = assume_benign
    sample = collector.sampler.create_sample() if collector.sampler else None
    return FlowLogFeatures(assume_benign(pl.concat(collector.frames)), log_formats, sample, archive)


class _FlowCollector:
    """Holds all flows until they exceed the limit. From then on, it samples and archives them."""

    def __init__(self, max_flow_count: int, uses_windows: bool) -> None:
        self.frames: list[pl.DataFrame] = []
        self.sampler = RowSampler(max_flow_count) if max_flow_count else None
        self.archive: FlowArchive | None = None
        self._uses_windows = uses_windows
        self._flow_count = 0

    def add_flows(self, frame: pl.DataFrame) -> None:
        if not self.sampler:
            self.frames.append(frame)
            return
        if self.archive:
            self.archive.add_flows(frame)
        keys = self._flow_count + np.arange(frame.height, dtype=np.uint64)
        if self._uses_windows:
            keys = frame["source"].to_numpy() + (keys >> _WINDOW_BLOCK_BITS)
        self._flow_count += frame.height
        self.frames.append(frame.filter(self.sampler.select_rows(frame[LABEL_COLUMN], keys)))
        if (mask := self.sampler.compact_rows(LABEL_COLUMN)) is not None:
            self.archive = self.archive or FlowArchive(self.frames)
            self._filter_frames(mask)

    def _filter_frames(self, mask: Array) -> None:
        """Filter a few frames at a time, so that memory never holds two copies, and merge them."""
        pending, self.frames = deque(self.frames), []
        while pending:
            parts = [pending.popleft()]
            while pending and sum(map(len, parts)) < _MIN_FRAME_FLOW_COUNT:
                parts.append(pending.popleft())
            frame = pl.concat(parts)
            self.frames.append(frame.filter(mask[: frame.height]).rechunk())
            mask = mask[frame.height :]


def _extract_frame(
    extractor: FlowFeatureExtractor,
    label_rules: pl.DataFrame | None,
    log_index: int,
    flows: pl.DataFrame,
) -> tuple[pl.DataFrame, int]:
    """Return the frame of the stream's next batch, and how many of its flows the log labels."""
    features = extractor.extract_features(flows)
    logged_labels = flows[LABEL_COLUMN]
    user_labels = logged_labels.clear(flows.height)
    if label_rules is not None:
        user_labels = apply_label_rules(flows.with_columns(user_labels), label_rules)[LABEL_COLUMN]
    local_columns = {
        LABEL_COLUMN: user_labels.fill_null(logged_labels),
        "marked": user_labels.is_not_null(),
        "time": flows["ts"] + flows["duration"],
        "source": hash_rows(features.source_addresses),
        "destination": hash_rows(features.destination_addresses),
        # A label file's benign rows become scoped rules, and must not raise every host's baseline.
        "presumed": user_labels.eq_missing(BENIGN_LABEL),
        "log_index": np.full(flows.height, log_index, np.int32),
    }
    return features.to_frame().hstack(pl.DataFrame(local_columns)), logged_labels.count()


def _assume_benign(log_indices: Sequence[int], flows: pl.DataFrame) -> pl.DataFrame:
    is_assumed = pl.col(LABEL_COLUMN).is_null() & pl.col("log_index").is_in(log_indices)
    labels = pl.when(is_assumed).then(pl.lit(NORMAL_LABEL)).otherwise(LABEL_COLUMN)
    return flows.with_columns(labels.alias(LABEL_COLUMN), presumed=pl.col("presumed") | is_assumed)


def check_label_file_matches(
    frames: Sequence[pl.DataFrame], label_file: str | PathLike[str] | None
) -> None:
    """Reject a label file that matches no flow of `frames`, unless all its rows are benign."""
    if not label_file or any(frame["marked"].any() for frame in frames):
        return
    message = (
        f"{label_file}: matches no flow in these logs. Check its addresses and its timestamps, "
        "which are UTC unless they specify a time zone."
    )
    if set(read_label_rules(label_file)["label"]) != {BENIGN_LABEL}:
        raise InputError(message, ErrorCode.INVALID_LABELS)
    logger.warning(message)


class FlowChunk:
    """Flows in memory."""

    def __init__(self, frame: pl.DataFrame, records: Records) -> None:
        """`frame` is from `read_flow_history`, and `records` are its features."""
        self.records = records
        self.end_times = frame["time"].to_numpy()
        self.source_keys = frame["source"].to_numpy()
        self.is_assumed_benign = frame["presumed"].to_numpy()
        self.destination_keys = frame["destination"].to_numpy()
        self._period_indices = self.end_times // PERIOD_SECONDS

    def count_peaks(self, layout: BaselineLayout, normal_indices: Array) -> Arrays:
        return layout.count_peaks(
            self.records.take_rows(normal_indices),
            self._period_indices[normal_indices],
            ~self.is_assumed_benign[normal_indices],
        )

    def compute_group_keys(self, layout: BaselineLayout) -> Array:
        """Hash each flow's source, period and stratum."""
        periods = self._period_indices.astype(np.uint64)
        strata = layout.get_stratum_indices(self.records).astype(np.uint64)
        return hash_rows(np.column_stack([self.source_keys, periods, strata]))

    def find_extreme_flows(self, baseline: TrafficBaseline) -> Array:
        """Return a mask of the unlabeled flows that far exceed `baseline`."""
        is_extreme = baseline.compute_anomaly_scores(self.records) > _OUTLIER_RATIO
        return np.asarray(self.is_assumed_benign & is_extreme)

    def select_groups(self, layout: BaselineLayout, group_keys: Array) -> Array:
        """Return a mask of the unlabeled flows with one of `group_keys`."""
        is_member = pl.Series(self.compute_group_keys(layout)).is_in(
            pl.Series(group_keys).implode()
        )
        return np.asarray(self.is_assumed_benign & is_member.to_numpy())

    def compute_outputs(self, detector: Detector, row_indices: Array) -> tuple[Array, Array]:
        """Return the logits and anomaly scores of these rows."""
        if detector.engine.window_size == 1:
            return detector.compute_outputs(self.records.take_rows(row_indices))
        order, positions = arrange_host_windows(self.source_keys, detector.engine.window_size)
        arranged = self.records.take_rows(order)
        return detector.compute_outputs_for_rows(arranged, positions[row_indices])

    def flag_flows(self, detector: TrafficDetector, row_indices: Array) -> FlaggedFlows:
        def identify_flows(selected_indices: Array) -> FlowIdentities:
            columns = self.end_times, self.source_keys, self.destination_keys
            return FlowIdentities(*(column[row_indices[selected_indices]] for column in columns))

        detections = detector.detect_batch(*self.compute_outputs(detector, row_indices))
        records = self.records.take_rows(row_indices)
        flagged = collect_flagged_flows(detector, records, detections, identify_flows)
        return flagged._replace(row_indices=row_indices[flagged.row_indices])


class FlowHistory:
    """The flows of one site, and the statistics that fit a model to them.

    Row indices are of normal flows in `chunk`. If that is a sample, they stand for all normal flows
    of `archives` in their time range, so peaks, outliers and incidents are not estimates.
    """

    def __init__(
        self,
        chunk: FlowChunk,
        archives: Sequence[FlowArchive],
        schema: Schema,
        labels: LabelSchema,
    ) -> None:
        self.chunk, self._schema, self._labels = chunk, schema, labels
        self._shards = [shard for archive in archives for shard in archive.list_shards()]
        self._outlier_keys: dict[bytes, Array] = {}

    def count_peaks(self, layout: BaselineLayout, normal_indices: Array) -> Arrays:
        if not (self._shards and len(normal_indices)):
            return self.chunk.count_peaks(layout, normal_indices)
        is_earlier = self._peaks["time"].to_numpy() <= self.chunk.end_times[normal_indices].max()
        peak_indices = np.flatnonzero(is_earlier & self._find_normal_flows(self._peaks))
        return self._convert_frame(self._peaks).count_peaks(layout, peak_indices)

    def find_outliers(self, baseline: TrafficBaseline) -> Array:
        """Return a mask of unlabeled flows whose source far exceeded `baseline` in their period."""
        return self.chunk.select_groups(baseline.layout, self._get_outlier_keys(baseline))

    def replay_flows(self, model_file: ModelFile, row_indices: Array) -> Arrays:
        """Return histograms of these rows' incident weights, and the duration that they cover."""
        detector = TrafficDetector(model_file)
        baseline = detector.config.baseline
        all_parts: list[Array] = []
        inlier_parts: list[Array] = []
        hours: set[float] = set()  # Logs may have gaps of days.
        for chunk, indices in self._iter_normal_flows(row_indices):
            flagged = chunk.flag_flows(detector, indices)
            is_outlier = chunk.select_groups(baseline.layout, self._get_outlier_keys(baseline))
            for parts, rows in (
                (all_parts, flagged.rows),
                (inlier_parts, flagged.rows[~is_outlier[flagged.row_indices]]),
            ):
                parts.append(rows if chunk is self.chunk else _sum_weights_by_period(rows))
            hours.update(np.unique(chunk.end_times[indices] // 3600).tolist())
        duration = np.ptp(self.chunk.end_times[row_indices]) if hours else 0
        return {
            "weights": _count_weights(all_parts),
            "unsuspected_weights": _count_weights(inlier_parts),
            "seconds": np.array([min(3600.0 * len(hours), duration)]),
        }

    def calibrate_model(
        self,
        model_file: ModelFile,
        training_indices: Array,
        validation_indices: Array,
        false_alarm_rate: float,
        is_held_out: bool = True,
    ) -> ModelFile:
        """Fit the baseline and then both thresholds. The indices are of normal flows.

        `is_held_out` is False if a classifier may have been trained on `validation_indices`.
        """
        config = TrafficConfig.from_model_file(model_file)
        layout = config.baseline.layout
        peak_counts = self.count_peaks(layout, training_indices)
        baseline = TrafficBaseline.fit(layout, peak_counts)
        if count_periods(peak_counts) < _MIN_PERIODS_TO_LOWER_BASELINE:
            baseline = TrafficBaseline(layout, np.maximum(baseline.levels, config.baseline.levels))
        config = replace(config, baseline=baseline)

        detector = TrafficDetector(config.store_in(model_file))
        inlier_indices = validation_indices[~self.find_outliers(baseline)[validation_indices]]
        scores = detector.detect_batch(*self.chunk.compute_outputs(detector, inlier_indices)).score
        shared = Calibration.from_section(model_file.extra_sections["calibration"])
        calibration = Calibration.fit(
            shared.fusion, compute_score_histogram(scores), false_alarm_rate
        )
        may_be_training_rows = model_file.parameters.arrays and not is_held_out
        if may_be_training_rows and (limited := limit_threshold_decrease(shared, calibration)):
            calibration = replace(limited, normal_row_count=calibration.normal_row_count)
        model_file = detector.model_file.with_sections(calibration=calibration.to_section())
        replay_counts = self.replay_flows(model_file, validation_indices)
        threshold = compute_incident_threshold(replay_counts, config.alerts_per_day)
        return replace(config, incident_threshold=threshold).store_in(model_file)

    @cached_property
    def _peaks(self) -> pl.DataFrame:
        return pl.concat(
            shard.peaks.with_columns(shard=index) for index, shard in enumerate(self._shards)
        )

    def _get_outlier_keys(self, baseline: TrafficBaseline) -> Array:
        if (cache_key := baseline.levels.tobytes()) not in self._outlier_keys:
            chunks: Iterable[FlowChunk] = [self.chunk]
            if self._shards:
                is_extreme = self._convert_frame(self._peaks).find_extreme_flows(baseline)
                chunks = map(self._convert_frame, self._read_shards(is_extreme))
            keys = [
                np.unique(chunk.compute_group_keys(baseline.layout)[mask])
                for chunk in chunks
                if (mask := chunk.find_extreme_flows(baseline)).any()
            ]
            self._outlier_keys[cache_key] = np.concatenate([np.zeros(0, np.uint64), *keys])
        return self._outlier_keys[cache_key]

    def _iter_normal_flows(self, row_indices: Array) -> Iterator[tuple[FlowChunk, Array]]:
        """Yield chunks, with the indices of their flows that `row_indices` stands for."""
        if not (self._shards and len(row_indices)):
            yield self.chunk, row_indices
            return
        end_times = self.chunk.end_times[row_indices]
        start, end = end_times.min(), end_times.max()
        overlaps = (self._peaks["time"] <= end) & (self._peaks["last_time"] >= start)
        for frame in self._read_shards(overlaps.to_numpy()):
            is_in_range = frame["time"].is_between(start, end).to_numpy()
            indices = np.flatnonzero(is_in_range & self._find_normal_flows(frame))
            yield self._convert_frame(frame), indices

    def _read_shards(self, peak_mask: Array) -> Iterator[pl.DataFrame]:
        """Yield the flows of each shard that has one of these peaks."""
        shard_indices = self._peaks["shard"].filter(peak_mask).unique().sort()
        with show_progress_bar("Replaying", len(shard_indices)) as update_progress:
            for completed_count, index in enumerate(shard_indices):
                update_progress(completed_count)
                yield self._shards[index].read_flows()

    def _convert_frame(self, frame: pl.DataFrame) -> FlowChunk:
        return FlowChunk(frame, self._schema.convert_frame(frame.select(self._schema.columns)))

    def _find_normal_flows(self, frame: pl.DataFrame) -> Array:
        return np.asarray(self._labels.encode(frame[LABEL_COLUMN])[0] == 0)


def _sum_weights_by_period(rows: Array) -> Array:
    """Merge the flagged flows of each group and period, so that a long flood fits in memory."""
    periods = (rows["time"] // PERIOD_SECONDS).astype(np.uint64)
    keys = hash_rows(np.column_stack([rows["key"], periods]))
    _, first_indices, group_indices = np.unique(keys, return_index=True, return_inverse=True)
    merged = rows[first_indices]
    merged["weight"] = np.bincount(group_indices, rows["weight"], len(merged))
    return np.asarray(merged[np.argsort(first_indices)])


def _count_weights(parts: Sequence[Array]) -> Array:
    rows = np.concatenate(parts)
    return count_group_weights(FlaggedFlows(np.arange(len(rows)), rows))
