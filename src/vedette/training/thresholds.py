"""Fits a detector's thresholds from the sites' histograms of INT8 scores."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vedette.errors import ErrorCode, InputError
from vedette.federation.coordinator import Federation
from vedette.federation.protections.summaries.suppression import MAX_DISPLACED_ROW_COUNT
from vedette.federation.queries.evaluation import COUNT_SCORES, COUNT_SIGNALS
from vedette.scoring.calibration import (
    SCORE_BIN_COUNT,
    Calibration,
    count_scores_above,
    estimate_false_alarm_rate,
)
from vedette.scoring.fusion import FisherFusion, Fusion
from vedette.scoring.metrics import Metrics
from vedette.storage.blend import is_blend
from vedette.storage.model_file import ModelFile
from vedette.training.domain import DomainTraining

_MAX_RECALL_LOSS = 0.01
"""The recall of known attacks that may be traded for detecting unknown ones."""
_PROBE_RATE = 0.03
"""The false alarm rate at which a blend's anomaly detector is measured alone."""
_MIN_ANOMALY_FACTOR = 0.5


class _Candidate(NamedTuple):
    model_file: ModelFile
    recall: float
    normal_row_count: int
    false_alarm_count: int
    max_count_error: int


def fit_thresholds(
    federation: Federation, domain: DomainTraining, model_file: ModelFile
) -> tuple[ModelFile, Metrics]:
    """Calibrate the first fusion with nearly the best recall, and estimate its false alarm rate."""
    false_alarm_rate = federation.settings.false_alarm_rate
    signals = federation.aggregate(COUNT_SIGNALS, **model_file.to_sections())["cells"]
    if not signals[0].any():
        raise InputError(
            f"Too few rows of {model_file.labels.classes[0]!r} to hold any out for setting the "
            "threshold. Add normal rows, or use fewer sites.",
            ErrorCode.INSUFFICIENT_DATA,
        )
    fusions = federation.protections.select_fusions(
        domain.list_fusions(federation, model_file, signals)
    )
    # Noisy counts do not resolve single rows.
    may_relax = not (federation.is_noisy or domain.has_absolute_scores)
    if is_blend(model_file.parameters):
        fusions = _scale_anomaly_weights(federation, model_file, fusions)
    candidates = [
        _fit_threshold(federation, model_file, fusion, false_alarm_rate, may_relax)
        for fusion in fusions
    ]
    best_recall = max(candidate.recall for candidate in candidates)
    selected = next(
        candidate for candidate in candidates if candidate.recall >= best_recall - _MAX_RECALL_LOSS
    )
    estimate = estimate_false_alarm_rate(
        selected.normal_row_count,
        selected.false_alarm_count,
        len(candidates),
        selected.max_count_error,
    )
    return domain.fit_alert_thresholds(federation, selected.model_file), estimate


def _scale_anomaly_weights(
    federation: Federation, model_file: ModelFile, fusions: list[Fusion]
) -> list[Fusion]:
    """Scale the weights by the anomaly detector's own detection rate on validation rows.

    A blend detects nearly all known attacks at any weight, so its recall does not show that a weak
    anomaly detector dilutes it. To the anomaly detector the known attacks are unseen ones.
    """
    fisher_fusions = [fusion for fusion in fusions if isinstance(fusion, FisherFusion)]
    flat_tail = fisher_fusions[0].attack_log_odds_tail * np.array([[1], [0]], np.float32)
    anomaly_only = replace(fisher_fusions[0], attack_log_odds_tail=flat_tail)
    recall = _fit_threshold(federation, model_file, anomaly_only, _PROBE_RATE, False).recall
    factor = max(round(float(recall), 2), _MIN_ANOMALY_FACTOR)
    return [replace(f, anomaly_weight=factor * f.anomaly_weight) for f in fisher_fusions]


def _fit_threshold(
    federation: Federation,
    model_file: ModelFile,
    fusion: Fusion,
    false_alarm_rate: float,
    may_relax: bool,
) -> _Candidate:
    """Fit the threshold of one `fusion` to the sites' scores, and measure its detection rate."""
    uncalibrated = Calibration.fit(fusion, np.zeros(SCORE_BIN_COUNT), false_alarm_rate)
    model_file = model_file.with_sections(calibration=uncalibrated.to_section())
    normal, attacks = federation.aggregate(COUNT_SCORES, **model_file.to_sections())["scores"]
    calibration = Calibration.fit(fusion, normal, false_alarm_rate)
    if may_relax:
        calibration = calibration.relax_threshold(normal, attacks)
    false_alarm_count = count_scores_above(normal, calibration.threshold)
    site_count = federation.reported_counts.suppressing_site_counts.get(COUNT_SCORES.name, 0)
    return _Candidate(
        model_file.with_sections(calibration=calibration.to_section()),
        count_scores_above(attacks, calibration.threshold) / max(attacks.sum(), 1),
        int(normal.sum()),
        false_alarm_count,
        MAX_DISPLACED_ROW_COUNT * site_count,
    )
