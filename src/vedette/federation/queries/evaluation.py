"""The queries after the last round: calibrate the threshold, personalize, and test."""

import numpy as np
from pydantic import BaseModel, ConfigDict

from vedette.config.settings import Settings
from vedette.features.schema import MIN_ROWS_TO_DISCLOSE
from vedette.features.statistics import BIN_EDGES, count_grid_bins
from vedette.federation.personalization import personalize_model
from vedette.federation.protections.privacy import postprocessing
from vedette.federation.protections.privacy.releases import PrivateSite
from vedette.federation.protections.robust import validation_sums
from vedette.federation.protections.summaries import checks, suppression
from vedette.federation.queries.preparation import SET_SPEC, RowCount
from vedette.federation.query import (
    Breakdown,
    GaussianRelease,
    PerSite,
    Query,
    Sum,
    SummaryRule,
    Unsupported,
    Withheld,
    execute_per_site,
)
from vedette.federation.reply_validation import (
    ReplyContext,
    ReplyFault,
    Shapes,
    check_counts,
    expect_arrays,
    expect_metadata,
    limit_counts,
)
from vedette.federation.request_validation import expect_model, validate_finite, validate_flags
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.scoring.calibration import SCORE_BIN_COUNT
from vedette.scoring.fusion import compute_signals
from vedette.scoring.metrics import ConfusionCounts, compute_class_score_histograms
from vedette.scoring.site_accuracy import count_correct_rows, get_count_shape
from vedette.section import Arrays, Section, Sections


def _count_signals(site: Site, **model: Section) -> Section:
    row_indices = site.get_row_indices(Split.VALIDATION, normal_only=True)
    signals = compute_signals(
        *site.compute_outputs(site.resources.open_detector(model), row_indices)
    )
    return Section({}, {"cells": count_grid_bins(np.column_stack(signals))})


def _release_signals(private_site: PrivateSite, **model: Section) -> Section:
    return private_site.release_signals(_count_signals(private_site.site, **model).arrays, model)


COUNT_SIGNALS = Query(
    name="count_signals",
    description="Histograms of the model's outputs on normal validation rows",
    execute=execute_per_site(_count_signals),
    validate_request=expect_model(),
    validate_reply=expect_arrays(
        limit_counts(Split.VALIDATION, per_histogram=True), {"cells": (2, len(BIN_EDGES))}
    ),
    aggregation=Sum(weighted_by=Split.VALIDATION, combine=validation_sums.combine_signals),
    privacy=GaussianRelease(_release_signals, postprocessing.denoise_signals),
    requires=(SET_SPEC,),
    summary=suppression.create_score_rule("cells", checks.SIGNAL_CHECK),
)


def _count_scores(site: Site, **model: Section) -> Section:
    counts = site.count_predictions(site.resources.open_detector(model), Split.VALIDATION)
    return Section({}, {"scores": counts.score_histograms})


def _release_scores(private_site: PrivateSite, **model: Section) -> Section:
    return private_site.release_scores(_count_scores(private_site.site, **model).arrays, model)


COUNT_SCORES = Query(
    name="count_scores",
    description="Histograms of validation rows' scores, to set the threshold",
    execute=execute_per_site(_count_scores),
    validate_request=expect_model(),
    validate_reply=expect_arrays(
        limit_counts(Split.VALIDATION, per_histogram=True), {"scores": (2, SCORE_BIN_COUNT)}
    ),
    aggregation=Sum(weighted_by=Split.VALIDATION, combine=validation_sums.combine_scores),
    privacy=GaussianRelease(_release_scores, postprocessing.denoise_scores),
    requires=(SET_SPEC,),
    summary=SummaryRule(
        suppression.map_arrays(suppression.merge_small_bins),
        suppression.map_arrays(suppression.restore_scores),
        checks.SCORE_CHECK,
    ),
)


class _PersonalizationReport(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    own_weights: bool = False
    own_threshold: bool = False
    validation_rows: RowCount = 0
    shared_correct: RowCount | None = 0
    own_correct: RowCount | None = 0


def _personalize_model(site: Site, trained: Section, **model: Section) -> Section:
    shared = site.resources.open_detector(model).model_file
    site.personalized_model, report = personalize_model(site, shared, trained.arrays)
    row_count = report["validation_rows"]
    is_too_small = site.is_networked and row_count < MIN_ROWS_TO_DISCLOSE
    for key in ("shared_correct", "own_correct"):
        report[key] = None if is_too_small else site.report_correct_count(row_count, report[key])
    return Section(report)


PERSONALIZE = Query(
    name="adapt",
    description="Whether the site's personalized model beat the shared one",
    execute=execute_per_site(_personalize_model),
    validate_request=expect_model(trained=validate_finite),
    validate_reply=expect_metadata(_PersonalizationReport),
    aggregation=PerSite(redact=lambda report: Section()),
    privacy=Withheld(),
    requires=(SET_SPEC,),
    replay_on_reconnect=True,
    allows_no_reply=True,
)


def _count_test_predictions(site: Site, copy: Section, model: Sections) -> ConfusionCounts:
    personalized = site.personalized_model if copy.metadata["own"] else None
    return site.count_predictions(personalized or site.resources.open_detector(model), Split.TEST)


def _test_model(site: Site, copy: Section, **model: Section) -> Section:
    return _count_test_predictions(site, copy, model).to_section()


def _release_test(private_site: PrivateSite, copy: Section, **model: Section) -> Section:
    """Always test the shared model, since the personalized one was trained without noise."""
    site = private_site.site
    counts = site.count_predictions(site.resources.open_detector(model), Split.TEST)
    return private_site.release_test_counts(counts, model)


def _get_test_shapes(context: ReplyContext) -> Shapes:
    class_count = context.reported_counts.class_count
    return {"confusion": (class_count, class_count), "scores": (2, SCORE_BIN_COUNT)}


TEST = Query(
    name="test",
    description="The confusion matrix and score histograms of test rows (zeros from two sites)",
    execute=execute_per_site(_test_model),
    validate_request=expect_model(copy=validate_flags("own")),
    validate_reply=expect_arrays(limit_counts(Split.TEST), _get_test_shapes),
    aggregation=Breakdown(),
    privacy=GaussianRelease(_release_test, postprocessing.denoise_test_counts),
    requires=(SET_SPEC,),
    # Suppressed cells would give wrong metrics, so `MEASURE_ACCURACY` replaces them all.
    summary=suppression.WITHHELD_RULE,
)


def _measure_accuracy(site: Site, copy: Section, **model: Section) -> Section:
    if copy.metadata["by_class"]:
        site = site.withhold_small_classes()
    matrix = _count_test_predictions(site, copy, model).confusion_matrix
    counts = count_correct_rows(matrix, site.labels.has_normal_class, copy.metadata["by_class"])
    return Section({}, {"counts": counts})


def _check_correct_counts(arrays: Arrays, context: ReplyContext) -> ReplyFault | None:
    row_counts, correct_counts = arrays["counts"].T
    counts = {"correct": correct_counts, "incorrect": row_counts - correct_counts}
    return check_counts(counts, context.get_row_limit(Split.TEST), per_histogram=True)


MEASURE_ACCURACY = Query(
    name="measure_accuracy",
    description=(
        "The number of test rows, and that of errors to within 5. Without a secure sum, also both "
        "by class, unless 1 to 4 of its rows are correct or incorrect"
    ),
    execute=execute_per_site(_measure_accuracy),
    validate_request=expect_model(copy=validate_flags("own", "by_class")),
    validate_reply=expect_arrays(
        _check_correct_counts,
        lambda context: {"counts": get_count_shape(context.reported_counts.class_count)},
    ),
    aggregation=Breakdown(),
    privacy=Unsupported("a private site sends its test counts with noise", is_skippable=True),
    requires=(SET_SPEC,),
    follows_sums=True,
)


def _get_examined_split(settings: Settings) -> Split:
    return Split.TEST if settings.test_share else Split.VALIDATION


def _examine_model(site: Site, trained: Section, **model: Section) -> Section:
    """Both precisions predict the most probable class, with no threshold."""
    detector, split = site.resources.open_detector(model), _get_examined_split(site.settings)
    row_indices = site.get_row_indices(split)
    labels, (logits, _) = site.row_classes[row_indices], site.compute_outputs(detector, row_indices)
    counts: Arrays = {}
    if not site.labels.has_normal_class:
        counts["class_scores"] = compute_class_score_histograms(labels, logits)
    if trained.arrays:
        fp32 = site.resources.algorithm_type.predict_unquantized(site, trained.arrays, split)
        int8 = logits.argmax(axis=1)
        matches = fp32 == labels, int8 == labels, fp32 == int8
        counts["precisions"] = np.array([len(labels), *map(np.count_nonzero, matches)])
    return Section({}, counts)


def _check_examination(arrays: Arrays, context: ReplyContext) -> ReplyFault | None:
    row_limit = context.get_row_limit(_get_examined_split(context.reported_counts.settings))
    return check_counts(arrays, row_limit, per_histogram=True)


EXAMINE = Query(
    name="examine",
    description="Agreement of INT8 with FP32, and each class's score histograms",
    execute=execute_per_site(_examine_model),
    validate_request=expect_model(trained=validate_finite),
    validate_reply=expect_arrays(_check_examination),
    aggregation=Sum(),
    privacy=Unsupported("it is only a diagnostic", is_skippable=True),
    requires=(SET_SPEC,),
    # The precisions differ on a few rows, which rounded counts could not show.
    summary=suppression.create_score_rule("class_scores", precisions=np.zeros_like),
)

EVALUATION_QUERIES = (COUNT_SIGNALS, COUNT_SCORES, PERSONALIZE, TEST, MEASURE_ACCURACY, EXAMINE)
