"""Findings from a trained model: its classifier, and its baseline of the site's traffic.

The model flags single flows. Flagged flows form groups, such as all of one scan, and a group is a
finding once its summed weight exceeds the threshold that meets the model's daily budget.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from vedette.durations import DAY, HOUR
from vedette.features.schema import Records
from vedette.features.statistics import BIN_EDGES, count_grid_bins
from vedette.kernels.jit import kernel
from vedette.scoring.detector import Detections
from vedette.section import Array, Arrays
from vedette.storage.model_file import ModelFile
from vedette.traffic.channels import EventBatch
from vedette.traffic.detectors.base import (
    EventDetector,
    Evidence,
    Finding,
    Trigger,
    weigh_magnitude,
)
from vedette.traffic.detectors.baseline import IncidentTopology
from vedette.traffic.detectors.state_table import (
    StateTable,
    TriggerBuffer,
    add_trigger,
    advance_clock,
    combine_three,
    count_event,
    create_episode_table,
    create_state_table,
    create_trigger_buffer,
    get_entry,
    mark_seen,
)
from vedette.traffic.features.hash_table import combine_hashes, hash_rows
from vedette.traffic.features.home_network import DIRECTIONS
from vedette.traffic.scorer import FlowScorer, TrafficDetector

PEER_COUNT_COLUMNS = {
    span: (f"dest_peers_{span}", f"src_peers_{span}") for span in ("minute", "hour")
}
"""The fan-in of a flow's destination and the fan-out of its source."""

_MIN_FAN_IN = 5
_MAX_REASON_COUNT = 3
_GROUP_TIMEOUT_SECONDS = HOUR
_REPORT_GROWTH = 1.5
_GROUP_ROW = np.dtype(
    [
        *((name, "u8") for name in ("key", "source", "destination", "attack_class")),
        *((name, "f8") for name in ("time", "weight")),
        ("port", "i8"),
    ]
)


class FlowIdentities(NamedTuple):
    end_times: Array
    source_keys: Array
    """This and `destination_keys` are `hash_rows` of the addresses."""
    destination_keys: Array


class FlaggedFlows(NamedTuple):
    row_indices: Array
    rows: Array
    """`_GROUP_ROW`s. A `weight` is how far the score exceeds the threshold, in log odds."""

    def filter_flows(self, mask: Array) -> FlaggedFlows:
        return FlaggedFlows(self.row_indices[mask], self.rows[mask])


class TrainedModelDetector(EventDetector):
    name = "model"

    def __init__(self, model_file: ModelFile) -> None:
        self.scorer = FlowScorer(TrafficDetector(model_file))
        self.flagged_flow_count = 0
        self.groups = _create_group_table()
        self.targets = create_state_table(1 << 16, source_count="f8")

    def detect(self, batch: EventBatch) -> Iterator[Finding]:
        if batch.flows.is_empty():
            return
        _, records, detections = self.scorer.score_flows(batch.flows, endpoints=batch.endpoints)
        self.flagged_flow_count += int(detections.alert.sum())

        def identify_flows(row_indices: Array) -> FlowIdentities:
            fields = ("end", "source", "destination")
            return FlowIdentities(*(batch.rows[field][row_indices] for field in fields))

        flagged = collect_flagged_flows(self.scorer.detector, records, detections, identify_flows)
        flagged.rows["port"] = batch.rows["port"][flagged.row_indices]
        is_classified = flagged.rows["attack_class"] > 0
        flagged = flagged.filter_flows(
            is_classified | batch.rows["is_relevant"][flagged.row_indices]
        )
        if not len(flagged.rows):
            return
        _merge_crowded_groups(flagged.rows, self.targets)
        flows = batch.flows[flagged.row_indices]
        limits = self.scorer.config.incident_threshold, _REPORT_GROWTH
        for trigger in self.run_kernel(_track_groups, flagged.rows, flows, self.groups, *limits):
            row_indices = flagged.row_indices[trigger.row_index : trigger.row_index + 1]
            incident_type, evidence = self._weigh_flow(
                trigger, records.take_rows(row_indices), float(detections.score[row_indices[0]])
            )
            flow, group = batch.rows[row_indices[0]], trigger.entry
            # A baseline counts the flows to a proxy under all server names together.
            is_shared_count = flow["is_proxied"] and not trigger.row.attack_class
            yield Finding(
                type=incident_type,
                incident_key=(group.key,),
                trigger=trigger,
                evidence=evidence,
                direction=DIRECTIONS[flow["direction"]],
                domain=None if is_shared_count else batch.names.get(int(flow["name"])),
                has_many_sources=group.has_many_sources,
                has_many_destinations=group.has_many_destinations,
                has_many_ports=group.has_many_ports,
                origin="classifier" if trigger.row.attack_class else "baseline",
            )

    def _weigh_flow(
        self, trigger: Trigger, record: Records, score: float
    ) -> tuple[str, list[Evidence]]:
        """Return the incident type and the evidence of the flow that triggered a group."""
        baseline = self.scorer.config.baseline
        reasons = baseline.list_reasons(record)[:_MAX_REASON_COUNT]
        weight = weigh_magnitude(2 * trigger.entry.event_count, 1, 0.2, 1.5)
        if attack_class := trigger.row.attack_class:
            incident_type = self.scorer.detector.model_file.labels.classes[attack_class]
            reasons.insert(0, f"resembles flows labeled {incident_type} in training")
            weight += score
        elif reasons:
            behavior = baseline.layout.behaviors[baseline.compute_ratios(record).argmax()]
            incident_type = behavior.incident_type
            weight -= 4 * behavior.has_detector
        else:
            incident_type, reasons = "anomaly", ["this host's recent flows are anomalous"]
        return incident_type, [
            Evidence("model_score", weight),
            *(Evidence("model_reason", 0.0, reason) for reason in reasons),
        ]


def collect_flagged_flows(
    detector: TrafficDetector,
    records: Records,
    detections: Detections,
    identify_flows: Callable[[Array], FlowIdentities],
) -> FlaggedFlows:
    """Select the flagged flows of a batch, and assign each a group key and a weight.

    `identify_flows` receives the selected row indices, so that only those rows are hashed.
    """
    assert detector.calibration
    row_indices = _select_reportable_rows(detector, records, detections)
    rows = np.zeros(len(row_indices), _GROUP_ROW)
    if len(row_indices):
        flagged = detections.take_rows(row_indices)
        rows["time"], rows["source"], rows["destination"] = identify_flows(row_indices)
        rows["attack_class"] = np.where(flagged.novel, 0, flagged.prediction)
        rows["key"] = _compute_group_keys(detector, records.take_rows(row_indices), rows)
        scores = np.append(detector.calibration.threshold, flagged.score).clip(1e-6, 1 - 1e-6)
        log_odds = np.log(scores / (1 - scores))
        rows["weight"] = np.maximum(log_odds[1:] - log_odds[0], 1e-6)
    return FlaggedFlows(row_indices, rows)


def count_group_weights(flagged: FlaggedFlows) -> Array:
    """Return a histogram, over `BIN_EDGES`, of the final weights of the groups in `flagged`."""
    groups = _create_group_table()
    triggers = create_trigger_buffer(groups, len(flagged.rows))
    _track_groups(flagged.rows, groups, triggers, -math.inf, 1.0)  # Every flow triggers.
    snapshots = pl.DataFrame(
        {name: triggers.entries[name] for name in ("key", "event_count", "weight")}
    )
    episode_index = (pl.col("event_count") == 1).cum_sum().over("key")
    weights = snapshots.group_by("key", episode_index).agg(pl.max("weight"))["weight"]
    return count_grid_bins(weights.to_numpy().reshape(-1, 1)).ravel()


def compute_incident_threshold(replay_counts: Arrays, alerts_per_day: float) -> float:
    """Return the lowest weight that meets `alerts_per_day`, from summed `replay_flows` results."""
    allowed_count = int(alerts_per_day * replay_counts["seconds"][0] / DAY)
    # With so short a replay, exclude outlier flows: one attack would otherwise set the threshold.
    counts = replay_counts["weights" if allowed_count >= 3 else "unsuspected_weights"]
    # A new period of equal length is expected to have one more incident above the threshold.
    over_budget = np.flatnonzero(np.cumsum(counts[::-1])[::-1] > max(allowed_count - 1, 0))
    return float(BIN_EDGES.take(over_budget[-1] + 1, mode="clip")) if len(over_budget) else 0.0


def _select_reportable_rows(
    detector: TrafficDetector, records: Records, detections: Detections
) -> Array:
    """Return the flagged rows that exceed a baseline level or that the network objects to.

    A fraction of any traffic exceeds the score threshold, so that alone is no evidence.
    """
    row_indices = np.flatnonzero(detections.alert)
    if detector.engine.window_size > 1:
        return row_indices
    ratios = detector.config.baseline.compute_anomaly_scores(records.take_rows(row_indices))
    return np.asarray(row_indices[(ratios > 1) | ~detections.novel[row_indices]])


def _compute_group_keys(detector: TrafficDetector, records: Records, rows: Array) -> Array:
    """Hash each flow's attack class, or 0 if it is novel, with the hosts of its topology."""
    baseline = detector.config.baseline
    columns = detector.model_file.schema.numeric_columns

    def has_high_fan_in(span: str) -> Array:
        fan_in, fan_out = (
            records.numeric_features[:, columns.index(name)] for name in PEER_COUNT_COLUMNS[span]
        )
        return np.asarray(fan_in > np.maximum(fan_out, _MIN_FAN_IN))

    # An exposed host is probed by a new source about once a minute, all day.
    is_inbound = baseline.layout.get_directions(records) == "inbound"
    is_many_to_one = has_high_fan_in("minute") | (is_inbound & has_high_fan_in("hour"))
    behavior_topologies = np.array([behavior.topology for behavior in baseline.layout.behaviors])
    topologies = np.where(
        rows["attack_class"] > 0,
        np.where(is_many_to_one, IncidentTopology.MANY_TO_ONE, IncidentTopology.ONE_TO_MANY),
        behavior_topologies[baseline.compute_ratios(records).argmax(axis=1)],
    )
    sources = rows["source"] * (topologies & IncidentTopology.ONE_TO_MANY > 0)
    destinations = rows["destination"] * (topologies & IncidentTopology.MANY_TO_ONE > 0)
    return hash_rows(np.column_stack([sources, destinations, rows["attack_class"]]))


def _create_group_table() -> StateTable:
    flags = dict.fromkeys(("has_many_sources", "has_many_destinations", "has_many_ports"), "?")
    return create_episode_table(
        1 << 17, weight="f8", source="u8", destination="u8", port="i8", **flags
    )


@kernel
def _merge_crowded_groups(rows: Array, targets: StateTable) -> None:
    """Key the flows by their target once many sources of one class are flagged against it."""
    for row in rows:
        key = combine_three(np.uint64(0), row.destination, row.attack_class)
        is_new = mark_seen(targets, combine_hashes(key, row.source), row.time, HOUR)
        target = get_entry(targets, key)
        target.source_count = target.source_count * advance_clock(target, row.time, HOUR) + is_new
        if target.source_count > _MIN_FAN_IN:
            row.key = key


@kernel
def _track_groups(
    rows: Array, groups: StateTable, triggers: TriggerBuffer, threshold: float, growth: float
) -> None:
    for index, row in enumerate(rows):
        group = get_entry(groups, row.key)
        if abs(row.time - group.updated_at) > _GROUP_TIMEOUT_SECONDS:
            group.event_count = 0
        group.updated_at = row.time
        if count_event(group, row.time, row.time):
            group.weight = 0
            group.source, group.destination, group.port = row.source, row.destination, row.port
        group.weight += row.weight
        group.has_many_sources |= row.source != group.source
        group.has_many_destinations |= row.destination != group.destination
        group.has_many_ports |= row.port != group.port
        if group.weight > threshold and group.event_count >= growth * group.reported_count:
            add_trigger(triggers, index, group)
