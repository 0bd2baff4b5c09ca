"""A site whose rows are flows, mostly unlabeled, and the queries that only such a site answers."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import polars as pl

from vedette.config.settings import Settings
from vedette.durations import DAY, HOUR
from vedette.errors import BadMessageError, InputError
from vedette.features.labels import UNLABELED
from vedette.features.schema import MIN_ROWS_TO_DISCLOSE, Schema
from vedette.features.statistics import BIN_EDGES, cap_highest_rows
from vedette.federation.dataset import SiteDataset
from vedette.federation.examples import Examples
from vedette.federation.protections.robust import validation_sums
from vedette.federation.protections.secure.identity import SiteIdentity
from vedette.federation.protections.summaries import suppression
from vedette.federation.queries.evaluation import COUNT_SCORES
from vedette.federation.queries.preparation import (
    COUNT_BUCKETS,
    COUNT_VALUES,
    DESCRIBE,
    LIST_VALUES,
    SET_SCHEMA,
    SET_SITE_COUNTS,
    SET_SPEC,
    SiteDescription,
    expect_site_counts,
    validate_candidate_values,
    validate_vocabularies,
)
from vedette.federation.query import (
    QuantileLimit,
    Query,
    Sum,
    SummaryRule,
    Unsupported,
    execute_per_site,
)
from vedette.federation.reply_validation import (
    ReplyContext,
    ReplyFault,
    check_counts,
    expect_arrays,
    expect_metadata,
    limit_counts,
    limit_to_max_row_count,
)
from vedette.federation.request_validation import (
    RequestContext,
    expect_model,
    expect_sections,
    require_valid,
    validate_finite,
)
from vedette.federation.site import OMITTED_FRACTION, Site
from vedette.federation.splits import Split, split_by_time
from vedette.io.tables.table import DataSource
from vedette.progress import logger
from vedette.scoring import calibration
from vedette.scoring.calibration import SCORE_BIN_COUNT
from vedette.scoring.detector import Detector
from vedette.scoring.fusion import HALF_SCORE_EVIDENCE
from vedette.section import Array, Arrays, Section, Sections
from vedette.storage.model_file import ModelFile
from vedette.traffic.detectors.baseline import (
    NATS_AT_BASELINE,
    BaselineLayout,
    TrafficBaseline,
)
from vedette.traffic.detectors.trained_model import compute_incident_threshold
from vedette.traffic.features.extractor import create_flow_schema
from vedette.traffic.features.windows import arrange_host_windows
from vedette.traffic.flow_archive import FlowArchive
from vedette.traffic.history import NORMAL_LABEL, FlowChunk, FlowHistory
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.logs.reader import is_stream_source, normalize_source
from vedette.traffic.logs.schema import LogFormat
from vedette.traffic.logs.sensor import read_batches
from vedette.traffic.prevalence.inventory import DomainInventory, read_domain_inventory
from vedette.traffic.prevalence.participant import PrevalenceParticipant
from vedette.traffic.prevalence.queries import PREVALENCE_QUERIES
from vedette.traffic.prevalence.site_domains import SiteDomains
from vedette.traffic.ranking import candidate_models
from vedette.traffic.ranking.model_replay import ModelReplay, select_model
from vedette.traffic.ranking.queries import RANKING_QUERIES
from vedette.traffic.ranking.recent_logs import RecentLogs, select_replay_hours
from vedette.traffic.ranking.site_ranking import SiteRanking, remove_site_sections
from vedette.traffic.scorer import TrafficConfig, TrafficDetector
from vedette.traffic.triage.label_file import add_label_file_rules
from vedette.traffic.upload_cap import cap_upload_peaks

_BASELINE_LAYOUT = BaselineLayout.create_default()
_MIN_INCIDENT_LIMIT = 50.0
"""Any site may raise the shared incident threshold to this weight."""
_SCORE_ODDS = np.arange(1, SCORE_BIN_COUNT + 1) / (np.arange(SCORE_BIN_COUNT, 0, -1) - 0.5)
_NOT_PRIVATE = Unsupported(
    "in flow logs, one flow changes the features of many others. Train on a table"
)


@dataclass(frozen=True)
class TrafficDataset(SiteDataset):
    """`frame` is from `read_flow_history`."""

    domain_name = "traffic"

    log_format: LogFormat
    sources: tuple[DataSource, ...]
    home_net: Sequence[str] = ()
    is_partition: bool = False
    """True if the site has only some rows of `sources`, whose domains are then not its own."""
    archives: tuple[FlowArchive, ...] = ()
    """All flows of `sources`, if `frame` is a sample of them."""
    start_time: float | None = None
    """The site ignores the earlier records of `sources`."""

    @cached_property
    def domain_inventory(self) -> DomainInventory:
        return read_domain_inventory(self.own_paths, self.home_net, start_time=self.start_time)

    @cached_property
    def incidents(self) -> Sequence[Incident]:
        """The built-in detectors' incidents and findings."""
        inventory = self.domain_inventory
        if inventory.incidents is None:
            inventory = read_domain_inventory(
                self.own_paths, self.home_net, requires_names=False, start_time=self.start_time
            )
        return inventory.incidents or ()

    @property
    def own_paths(self) -> Sequence[str]:
        """The sources that hold only this site's rows, and that can be read again."""
        sources = () if self.is_partition else cast(Sequence[str], self.sources)
        return [path for path in map(normalize_source, sources) if not is_stream_source(path)]

    def take_rows(self, row_indices: Array, name: str | None = None) -> Self:
        return replace(super().take_rows(row_indices, name), is_partition=True)

    @classmethod
    def concatenate(cls, datasets: Sequence[Self], name: str) -> Self:
        sources = dict.fromkeys(source for dataset in datasets for source in dataset.sources)
        archives: dict[FlowArchive, None] = {}
        for dataset in datasets if any(dataset.archives for dataset in datasets) else ():
            archives |= dict.fromkeys(dataset._archive_flows())
        pooled = super().concatenate(datasets, name)
        return replace(pooled, sources=tuple(sources), archives=tuple(archives))

    def reduce_rows(self, max_row_count: int) -> Self:
        return replace(super().reduce_rows(max_row_count), archives=self._archive_flows())

    def _archive_flows(self) -> tuple[FlowArchive, ...]:
        return self.archives or (FlowArchive([self.frame]),)

    @property
    def has_known_label(self) -> bool:
        return True

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"flows": self.log_format}

    def describe_columns(self, settings: Settings) -> list[tuple[str, str]]:
        """The features are fixed, so there are no columns to agree on."""
        return []


class TrafficSite(Site):
    min_calibration_rows = math.inf  # The local threshold is never shrunk toward the shared one.
    dataset: TrafficDataset
    _initial_normal_indices: tuple[Array, ...] = ()
    """The normal training and validation rows, before outliers were excluded."""
    _windowed_examples: Examples | None = None
    prevalence: PrevalenceParticipant | None = None

    def enable_ranking(self, store_paths: Sequence[Path]) -> None:
        """Read the site's verdicts. Call it before any query."""
        dataset = self.dataset
        has_labels = bool(dataset.describe()["labels"].keys() - {NORMAL_LABEL})
        self.ranking = SiteRanking(
            self.name, self.settings, store_paths, lambda: dataset.incidents, has_labels
        )

    def enable_prevalence(self, identity: SiteIdentity, is_networked: bool) -> None:
        """Read the site's domains. If there are any, take part in counting them."""
        inventory, ranking = self.dataset.domain_inventory, self.ranking
        if len(inventory.domains):
            findings = ranking.logged_findings
            domains = SiteDomains(self.name, inventory, ranking.previous.table, findings)
            self.prevalence = PrevalenceParticipant(domains, identity, is_networked)

    def assign_splits(self, plan: Section) -> Array:
        """Split by time within each class, so that an attack at the very end is still learned."""
        flows = self.dataset.frame
        classes = self.row_classes
        splits = np.full(len(classes), Split.TRAIN, np.int8)
        for class_index in np.unique(classes):
            is_member = classes == class_index
            end_times = flows["time"].filter(is_member)
            splits[is_member] = split_by_time(end_times, plan.metadata["shares"])
        return splits

    def get_examples(self, split: Split, window_size: int = 1) -> Examples:
        if window_size == 1:
            return super().get_examples(split)
        if not self._windowed_examples:
            order, positions = arrange_host_windows(self._history.chunk.source_keys, window_size)
            self._windowed_examples = Examples(
                self.inputs.take_rows(order), self.row_classes[order], positions, window_size
            )
        return self._windowed_examples._replace(
            row_indices=self._windowed_examples.row_indices[self.get_row_indices(split)]
        )

    def compute_outputs(self, detector: Detector, row_indices: Array) -> tuple[Array, Array]:
        return self._history.chunk.compute_outputs(detector, row_indices)

    def calibrate_model(self, model_file: ModelFile) -> ModelFile:
        config = replace(
            TrafficConfig.from_model_file(model_file), log_format=self.dataset.log_format
        )
        training_indices, validation_indices = self._initial_normal_indices
        return self._history.calibrate_model(
            config.store_in(model_file),
            training_indices,
            validation_indices,
            self.settings.false_alarm_rate,
        )

    def localize_models(self, shared: ModelFile) -> tuple[ModelFile, ModelFile]:
        shared, personalized = super().localize_models(remove_site_sections(shared))
        home_net = list(self.settings.home_net)
        config = replace(TrafficConfig.from_model_file(personalized), home_net=home_net)
        personalized = config.store_in(personalized)
        return shared, add_label_file_rules(
            personalized, self.dataset.sources, self.settings.labels
        )

    def create_own_model(self, shared: ModelFile) -> ModelFile:
        table = self.prevalence.create_table() if self.prevalence else None
        own = super().create_own_model(shared)
        if not (self._requires_replay(own) and (logs := self._read_recent_logs())):
            return self.ranking.adopt_model(own, "new", {}, shared, table)
        replay = self._replay_candidates(own, logs)
        counts = replay.count_incidents()
        kept = select_model(counts, self.settings.alerts_per_day)
        return self.ranking.adopt_model(replay.models[kept], kept, counts, shared, table)

    def _requires_replay(self, own: ModelFile) -> bool:
        """Return False if reading the logs again is impossible, or could not reject `own`."""
        if not self.dataset.own_paths:
            return False
        has_labels = not self.dataset.frame["presumed"].all()
        if own.parameters.arrays or has_labels or self.ranking.judged_incidents:
            return True
        row_indices = np.sort(np.concatenate(self._initial_normal_indices))
        counts = self._history.replay_flows(own, row_indices)["weights"]
        threshold = TrafficConfig.from_model_file(own).incident_threshold
        hour_count = (self.dataset.frame["time"] // HOUR).n_unique()  # Logs may have gaps of days.
        alert_budget = self.settings.alerts_per_day * max(hour_count * HOUR / DAY, 1)
        return bool(counts[threshold <= BIN_EDGES].sum() > alert_budget)

    def _replay_candidates(self, own: ModelFile, logs: RecentLogs) -> ModelReplay:
        """Replay `own`, and then its alternatives in order of preference."""
        replay = ModelReplay(logs, self.dataset.home_net, self.ranking.label_incidents)
        replay.run_candidate("new", own)
        if previous := self.ranking.previous_model:
            replay.run_candidate("previous", candidate_models.copy_run_sections(own, previous))
        baseline = self.calibrate_model(candidate_models.remove_classifier(own))
        replay.run_candidate("baseline", baseline)
        replay.run_candidate("detectors", candidate_models.disable_model_findings(baseline))
        # A local classifier is replayed on its own training rows, and lacks the other sites'
        # attacks. It therefore competes only with a model that has failed.
        is_rejected = select_model(replay.count_incidents(), self.settings.alerts_per_day) != "new"
        has_failed = is_rejected or self._misses_labeled_attack(own)
        if has_failed and (local := candidate_models.train_local_classifier(self, own)):
            replay.run_candidate("local", self.calibrate_model(local))
        return replay

    def _read_recent_logs(self) -> RecentLogs | None:
        # Every candidate has the built-in detectors' incidents, so those distinguish none.
        judged = (item for item in self.ranking.judged_incidents if item.origin != "detector")
        hours = select_replay_hours(self._history.chunk.end_times, self.row_classes, judged)
        try:
            return RecentLogs(read_batches(self.dataset.own_paths, self.dataset.start_time), hours)
        except InputError as error:
            logger.warning(f"Site {self.name!r} keeps the new model without a replay. {error}")
            return None

    def _misses_labeled_attack(self, model_file: ModelFile) -> bool:
        """Return True if the model flags under half of some source's flows of an attack class."""
        if not len(row_indices := np.flatnonzero(self.row_classes > 0)):
            return False
        detector = TrafficDetector(model_file)
        is_flagged = detector.detect_batch(*self.compute_outputs(detector, row_indices)).alert
        sources, classes = self._history.chunk.source_keys, self.row_classes
        attacks = pl.DataFrame(
            {"source": sources[row_indices], "class": classes[row_indices], "recall": is_flagged}
        )
        return (attacks.group_by("source", "class").mean()["recall"] < 0.5).any()

    def count_peaks(self) -> Section:
        """Return the histograms from which the shared baseline is fitted."""
        normal_indices = self.get_row_indices(Split.TRAIN, normal_only=True)
        peaks = self._history.count_peaks(_BASELINE_LAYOUT, normal_indices)
        if self.is_networked:
            peaks = cap_upload_peaks(peaks, _BASELINE_LAYOUT, self._history.chunk, normal_indices)
        if self.sample_key is not None:  # Omitting some of a host's flows rarely changes its peak.
            rng = self.create_sample_rng()
            peaks = {name: rng.binomial(peaks[name], 1 - OMITTED_FRACTION) for name in peaks}
        return Section({}, peaks)

    def exclude_outliers(self, baseline: Section) -> Section:
        """Stop assuming that unlabeled flows far above `baseline` are normal."""
        if not self._initial_normal_indices:  # Secure aggregation repeats this for each site group.
            self._initial_normal_indices = (
                self.get_row_indices(Split.TRAIN, normal_only=True),
                self.get_row_indices(Split.VALIDATION, normal_only=True),
            )
        shared_baseline = TrafficBaseline(_BASELINE_LAYOUT, baseline.arrays["usual"])
        is_outlier = self._history.find_outliers(shared_baseline)
        is_excluded = is_outlier & (self.row_classes != UNLABELED)
        # The site's size, which it sends before and after this, would count a few outliers.
        if self.is_networked and 0 < is_excluded.sum() < MIN_ROWS_TO_DISCLOSE:
            padding_indices = np.flatnonzero((self.row_classes == 0) & ~is_outlier)
            is_excluded[padding_indices[: MIN_ROWS_TO_DISCLOSE - is_excluded.sum()]] = True
        self.row_classes = np.where(is_excluded, UNLABELED, self.row_classes)
        sample = self.dataset.sample
        outlier_count = sample.weights[is_outlier].sum() if sample else is_outlier.sum()
        return Section({}, {"suspects": np.array([round(outlier_count)])})

    def replay_flows(self, **model: Section) -> Section:
        """Return the incident statistics of `model` on the normal validation flows."""
        _, validation_indices = self._initial_normal_indices
        model_file = ModelFile.from_sections(model)
        return Section({}, self._history.replay_flows(model_file, validation_indices))

    @cached_property
    def _history(self) -> FlowHistory:
        chunk = FlowChunk(self.dataset.frame, self.records)
        return FlowHistory(chunk, self.dataset.archives, self.schema, self.labels)


class _TrafficDescription(SiteDescription):
    flows: LogFormat


def _validate_port_column(context: RequestContext, columns: Section) -> None:
    require_valid(columns.metadata == {"names": ["port"]}, "flows share only their ports")


def _require_port_column(context: RequestContext, names: Collection[str]) -> None:
    require_valid({*names} <= {"port"}, "flows share only their ports")


def _reject_table_query(context: RequestContext, sections: Sections) -> None:
    raise BadMessageError("it does not apply to flows")


def _validate_flow_schema(context: RequestContext, section: Section) -> None:
    schema = Schema.from_section(section)
    expected = create_flow_schema(schema.vocabularies["port"]).to_section()
    require_valid(section.metadata == expected.metadata, "its features are not those of flows")
    validate_vocabularies(schema)


def _validate_baseline(context: RequestContext, section: Section) -> None:
    validate_finite(context, section)
    has_expected_shape = np.shape(section.arrays.get("usual", ())) == _BASELINE_LAYOUT.shape
    require_valid(has_expected_shape, "its baseline has the wrong shape")


def _check_replay_counts(arrays: Arrays, context: ReplyContext) -> ReplyFault | None:
    # One flow can account for at most an hour.
    counts = {name: values / (3600 if name == "seconds" else 1) for name, values in arrays.items()}
    return check_counts(counts, context.get_row_limit())


def _estimate_score_odds(counts: Arrays, settings: Settings) -> Array:
    threshold = calibration.compute_threshold(counts["scores"][0], settings.false_alarm_rate)
    odds = _SCORE_ODDS[round(threshold * SCORE_BIN_COUNT) - 1]
    return np.array([max(odds, NATS_AT_BASELINE / HALF_SCORE_EVIDENCE)])


def _estimate_incident_threshold(replay_counts: Arrays, settings: Settings) -> Array:
    threshold = compute_incident_threshold(replay_counts, settings.alerts_per_day)
    return np.array([max(threshold, _MIN_INCIDENT_LIMIT)])


# The baseline and both thresholds are high quantiles of summed counts. Without limits, one site
# could raise them until the other sites detect nothing.
_BASELINE_LIMIT = QuantileLimit(
    "baseline",
    dict.fromkeys(("all", "vouched"), (math.prod(_BASELINE_LAYOUT.shape), len(BIN_EDGES))),
    BIN_EDGES,
    lambda peaks, settings: TrafficBaseline.fit(_BASELINE_LAYOUT, peaks).levels.ravel(),
)
_SCORE_LIMIT = QuantileLimit(
    "threshold",
    {"scores": (2, SCORE_BIN_COUNT)},
    _SCORE_ODDS,
    _estimate_score_odds,
    suppression.map_arrays(cap_highest_rows),
)
_INCIDENT_LIMIT = QuantileLimit(
    "incident threshold",
    dict.fromkeys(("weights", "unsuspected_weights"), BIN_EDGES.shape) | {"seconds": (1,)},
    BIN_EDGES,
    _estimate_incident_threshold,
)

COUNT_PEAKS = Query(
    name="count_peaks",
    description="Histograms of hosts' peak activity, with no addresses",
    execute=execute_per_site(TrafficSite.count_peaks),
    validate_request=expect_sections(),
    validate_reply=expect_arrays(limit_counts(per_histogram=True)),
    aggregation=Sum(limit=_BASELINE_LIMIT),
    privacy=_NOT_PRIVATE,
    requires=(SET_SCHEMA,),
    summary=SummaryRule(
        suppression.map_arrays(
            suppression.merge_small_bins,
            vouched=partial(
                suppression.reduce_to_upper_bound,
                min_values=_BASELINE_LAYOUT.get_min_levels().ravel(),
            ),
        )
    ),
)
SET_BASELINE = Query(
    name="adopt_baseline",
    description="The number of flows excluded as probable attacks",
    execute=execute_per_site(TrafficSite.exclude_outliers),
    validate_request=expect_sections(baseline=_validate_baseline),
    validate_reply=expect_arrays(limit_to_max_row_count),
    aggregation=Sum(),
    privacy=_NOT_PRIVATE,
    requires=(SET_SCHEMA,),
    replay_on_reconnect=True,
    summary=SummaryRule(suppression.map_arrays(suppression.omit_small_counts)),
)
REPLAY_FLOWS = Query(
    name="replay",
    description="Counts of the incidents that validation flows would raise",
    execute=execute_per_site(TrafficSite.replay_flows),
    validate_request=expect_model(),
    validate_reply=expect_arrays(_check_replay_counts),
    aggregation=Sum(limit=_INCIDENT_LIMIT),
    privacy=_NOT_PRIVATE,
    requires=(SET_BASELINE, SET_SPEC),
    summary=suppression.create_score_rule(
        "weights",
        unsuspected_weights=partial(
            suppression.reduce_to_upper_bound, min_values=_MIN_INCIDENT_LIMIT
        ),
    ),
)

TRAFFIC_QUERIES = (
    COUNT_PEAKS,
    SET_BASELINE,
    REPLAY_FLOWS,
    *PREVALENCE_QUERIES,
    *RANKING_QUERIES,
    replace(DESCRIBE, validate_reply=expect_metadata(_TrafficDescription)),
    replace(LIST_VALUES, validate_request=expect_sections(columns=_validate_port_column)),
    replace(
        COUNT_VALUES,
        validate_request=expect_sections(
            columns=_validate_port_column, values=validate_candidate_values
        ),
    ),
    replace(SET_SITE_COUNTS, validate_request=expect_site_counts(_require_port_column)),
    replace(COUNT_BUCKETS, validate_request=_reject_table_query),
    replace(SET_SCHEMA, validate_request=expect_sections(schema=_validate_flow_schema)),
    replace(
        COUNT_SCORES,
        aggregation=Sum(Split.VALIDATION, validation_sums.combine_scores, _SCORE_LIMIT),
    ),
)
