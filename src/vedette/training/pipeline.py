"""A run after its preparation: fit the model, calibrate it, personalize it, and evaluate it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from vedette.federation.algorithm import RoundLoop, TrainingState
from vedette.federation.checkpoint import Checkpoint
from vedette.federation.coordinator import Federation
from vedette.federation.queries.evaluation import EXAMINE, MEASURE_ACCURACY, PERSONALIZE, TEST
from vedette.federation.queries.interpretation import (
    MAX_IMPORTANCE_COLUMN_COUNT,
    SUM_CONTRIBUTIONS,
    SUM_LOG_LOSSES,
)
from vedette.federation.query import Query
from vedette.federation.splits import Split
from vedette.federation.transport import ALL_SITES
from vedette.progress import show_progress_bar
from vedette.scoring.explanation import BACKGROUND_SECTION_NAME
from vedette.scoring.metrics import (
    ConfusionCounts,
    Metrics,
    compute_class_curves,
    compute_cross_site_metrics,
    compute_detailed_metrics,
)
from vedette.scoring.probabilities import ProbabilityCalibration
from vedette.scoring.site_accuracy import add_site_accuracies, pool_site_accuracies
from vedette.section import Arrays, Section
from vedette.storage.blend import is_blend
from vedette.storage.model_file import ModelFile
from vedette.training.domain import DomainTraining
from vedette.training.preparation import Preparation
from vedette.training.site_gain import MEASURE_GAIN, measure_site_gains
from vedette.training.thresholds import fit_thresholds


@dataclass(frozen=True)
class TrainingResult:
    model_file: ModelFile
    training_state: TrainingState | None
    """None for a model that is fitted in one step."""
    metrics: Metrics


def train_model(
    federation: Federation,
    domain: DomainTraining,
    preparation: Preparation,
    checkpoint: Checkpoint | None,
    measures_gain: bool = True,
) -> TrainingResult:
    settings, spec = federation.settings, preparation.spec
    parameters, training_state = fit_parameters(federation, preparation, checkpoint)
    trained = training_state.best_parameters if training_state else {}
    arrays = parameters.arrays | domain.fit_anomaly_detector(federation, spec)
    model_file = replace(spec.model_file, parameters=Section(parameters.metadata, arrays))
    network_file = model_file

    metrics: Metrics = {}
    if federation.model.member_names:
        best_metrics = training_state.history[training_state.best_round] if training_state else {}
        model_file, metrics["blend"] = federation.model.add_members(
            federation,
            replace(spec, model_file=network_file),
            preparation.participants,
            best_metrics,
            checkpoint,
        )
    model_file = model_file.with_sections(training=_describe_run(federation, preparation, metrics))
    if model_file.labels.has_normal_class:
        model_file, metrics["calibration"] = fit_thresholds(federation, domain, model_file)
    if _is_available(federation, SUM_LOG_LOSSES):
        model_file = _calibrate_probabilities(federation, model_file)
    if _is_available(federation, SUM_CONTRIBUTIONS):
        metrics |= _measure_feature_importance(federation, model_file)
    metrics["held_out"] = _test_model(federation, model_file, personalized=False)
    if federation.supports_query(EXAMINE):
        if is_blend(model_file.parameters):  # Only its network has an FP32 form.
            metrics |= _examine_model(federation, network_file, trained)
            metrics |= _examine_model(federation, model_file, {})
        else:
            metrics |= _examine_model(federation, model_file, trained)
    if settings.adapt and len(federation.site_names) > 1:
        network_weight, _ = model_file.list_members()[0]
        reports = _personalize_models(federation, model_file, trained if network_weight else {})
        if not federation.is_noisy:  # A personalized model is trained without noise.
            metrics["own_copies"] = _test_model(federation, model_file, personalized=True)
            metrics["adaptation"] = reports
    if measures_gain and _can_measure_gain(federation, preparation):
        metrics |= measure_site_gains(federation, model_file)
    model_file = domain.add_shared_context(federation, model_file)
    metrics |= domain.exchange_site_context(federation)
    # Resuming must not spend the budget again.
    if federation.is_noisy and checkpoint and training_state:
        checkpoint.save(training_state.to_sections() | federation.transport.save_state())

    metrics |= federation.protections.get_metrics()
    metrics["standing_out"] = dict(sorted(federation.reported_counts.flagged_sites.items()))
    return TrainingResult(model_file, training_state, metrics)


def fit_parameters(
    federation: Federation, preparation: Preparation, checkpoint: Checkpoint | None
) -> tuple[Section, TrainingState | None]:
    """Return the model file's `network` section, and the rounds if there were any."""
    spec, transport = preparation.spec, federation.transport
    federation.reported_counts.restore(preparation.site_row_counts, preparation.flagged_sites)
    federation.roster.exact_sites = frozenset(preparation.site_epochs)
    algorithm = None
    if preparation.needs_parameters:
        algorithm_type = federation.model.get_algorithm_type(federation.settings)
        algorithm = algorithm_type(federation, spec, preparation.participants)
    if algorithm and algorithm.round_count:
        should_stop = partial(federation.model.should_stop, spec)
        training_state = RoundLoop(algorithm, should_stop).run_rounds(checkpoint)
        return algorithm.export_parameters(training_state.best_parameters), training_state
    if checkpoint:  # There are no rounds, but the checkpoint still guards another run's model.
        if saved := checkpoint.load():
            transport.restore_state(saved)
        checkpoint.save(transport.save_state())
    return algorithm.export_parameters({}) if algorithm else spec.model_file.parameters, None


def _describe_run(federation: Federation, preparation: Preparation, metrics: Metrics) -> Section:
    """Return the model file's section that records how the model was trained."""
    settings = federation.settings
    return Section(
        {
            "model": settings.model,
            "strategy": settings.strategy,
            "seed": settings.seed,
            "sites": len(preparation.site_epochs),
            "rows": int(preparation.count_rows_by_class(Split.TRAIN).sum()),
        }
        | ({"members": metrics["blend"]["weights"]} if "blend" in metrics else {})
    )


def _is_available(federation: Federation, query: Query) -> bool:
    """Return True if the data domain declares `query`, and no protection rules it out."""
    return query.name in federation.queries and federation.supports_query(query)


def _can_measure_gain(federation: Federation, preparation: Preparation) -> bool:
    """Return True if there are test rows, and more than the one class of unlabeled flow logs."""
    has_classes = int((preparation.count_rows_by_class(Split.TRAIN) > 0).sum()) > 1
    has_peers, has_test_rows = not federation.is_local, federation.settings.test_share > 0
    return has_classes and has_peers and has_test_rows and _is_available(federation, MEASURE_GAIN)


def _calibrate_probabilities(federation: Federation, model_file: ModelFile) -> ModelFile:
    losses = federation.aggregate(SUM_LOG_LOSSES, **model_file.to_sections())["losses"]
    if not losses.any():  # No site has enough validation rows.
        return model_file
    calibration = ProbabilityCalibration.fit(losses, model_file.labels.has_normal_class)
    return model_file.with_sections(probabilities=calibration.to_section())


def _measure_feature_importance(federation: Federation, model_file: ModelFile) -> Metrics:
    """Return each column's percentage of all absolute contributions, in descending order."""
    columns = model_file.schema.columns
    has_background = BACKGROUND_SECTION_NAME in model_file.extra_sections
    if len(columns) > MAX_IMPORTANCE_COLUMN_COUNT or not has_background:
        return {}
    sums = federation.aggregate(SUM_CONTRIBUTIONS, **model_file.to_sections())["contributions"]
    if not sums.any():
        return {}
    percentages = zip(columns, (100 * sums / sums.sum()).round(4).tolist(), strict=True)
    return {"feature_importance": dict(sorted(percentages, key=lambda item: -item[1]))}


def _test_model(federation: Federation, model_file: ModelFile, personalized: bool) -> Metrics:
    """Have each site score its test split, and return the combined metrics."""
    labels, sections = model_file.labels, model_file.to_sections()
    replies = federation.broadcast(TEST, copy=Section({"own": personalized}), **sections)
    counts = {
        name: ConfusionCounts(labels.classes, reply.arrays["confusion"], reply.arrays["scores"])
        for name, reply in replies.items()
    }
    total = counts.get(ALL_SITES)
    if not federation.protections.withholds_summaries:
        if total:
            return compute_detailed_metrics(total) | {"fairness": None, "sites": {}}
        return compute_cross_site_metrics(counts)
    request = Section({"own": personalized, "by_class": not total})
    replies = federation.broadcast(MEASURE_ACCURACY, copy=request, **sections)
    by_site = {name: reply.arrays["counts"] for name, reply in replies.items()}
    pooled = compute_detailed_metrics(total) if total else pool_site_accuracies(by_site, labels)
    return add_site_accuracies(pooled, by_site, labels)


def _examine_model(federation: Federation, model_file: ModelFile, trained: Arrays) -> Metrics:
    """Compare INT8 with FP32 on held-out rows, and compute each class's curves."""
    if not federation.model.get_algorithm_type(federation.settings).quantizes:
        trained = {}
    if not trained and model_file.labels.has_normal_class:
        return {}
    total = federation.aggregate(EXAMINE, trained=Section({}, trained), **model_file.to_sections())
    metrics: Metrics = {}
    if "class_scores" in total:
        metrics["class_curves"] = compute_class_curves(
            model_file.labels.classes, total["class_scores"]
        )
    if trained and total["precisions"][0]:
        row_count, fp32_correct, int8_correct, agreeing = total["precisions"].tolist()
        metrics["quantisation"] = {
            "rows": row_count,
            "fp32_accuracy": 100 * fp32_correct / row_count,
            "int8_accuracy": 100 * int8_correct / row_count,
            "agreement": 100 * agreeing / row_count,
            "weights": len(trained["weights"]),
        }
    return metrics


def _personalize_models(
    federation: Federation, model_file: ModelFile, trained: Arrays
) -> dict[str, Any]:
    """Have each site personalize the model, and return the reports of those that send one."""
    reports: dict[str, Any] = {}
    sections = model_file.to_sections() | {"trained": Section({}, trained)}
    with show_progress_bar("Personalizing", len(federation.site_names), "sites") as show_progress:
        for name, reply in federation.send(PERSONALIZE, sections):
            reports[name] = reply.metadata
            show_progress(len(reports))
    return {name: reports[name] for name in federation.site_names if reports.get(name)}
