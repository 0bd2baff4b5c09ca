"""The queries that calibrate probabilities and measure feature importance, on validation rows."""

import math

import numpy as np

from vedette.errors import BadMessageError
from vedette.features.schema import MIN_ROWS_TO_DISCLOSE, get_window_indices
from vedette.federation.queries.preparation import SET_SPEC
from vedette.federation.query import Query, Sum, SummaryRule, Unsupported, execute_per_site
from vedette.federation.randomness import create_rng
from vedette.federation.reply_validation import (
    RangeCheck,
    ReplyContext,
    ReplyFault,
    Shapes,
    expect_arrays,
    limit_sums,
)
from vedette.federation.request_validation import RequestContext, expect_model, require_valid
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.scoring import explanation, probabilities
from vedette.section import Array, Arrays, Section, Sections
from vedette.storage.validation import InvalidSectionError, SectionValidator

MAX_IMPORTANCE_COLUMN_COUNT = 500
"""The cost of a row's contributions is quadratic in the column count."""

_LOSS_ROW_COUNT = 8192
_CONTRIBUTION_ROW_COUNT = 256
_CONTRIBUTION_CELL_COUNT = 5_000_000
_MAX_CONTRIBUTION = 20.0
"""Of one column in one row, in nats."""
_SAMPLE_SUM_RULE = SummaryRule()
"""`_sample_validation_rows` leaves nothing to suppress."""


def limit_validation_sums(max_value: float) -> RangeCheck:
    """Return a range check for sums over validation rows, of terms from 0 to `max_value`."""
    check_magnitude = limit_sums(max_value, Split.VALIDATION)

    def check_sums(arrays: Arrays, context: ReplyContext) -> ReplyFault | None:
        is_negative = any((sums < 0).any() for sums in arrays.values())
        return ReplyFault.OUT_OF_RANGE if is_negative else check_magnitude(arrays, context)

    return check_sums


def sample_validation_rows(site: Site, total_sample_size: int) -> tuple[Array, float]:
    """Return the site's part of a sample over all sites, and the weight of each sampled row.

    The part is empty if the site has so few rows that their sum would disclose them.
    """
    row_indices = site.get_row_indices(Split.VALIDATION)
    if len(row_indices) < MIN_ROWS_TO_DISCLOSE:
        return row_indices[:0], 0.0
    total_row_count = max(site.resources.spec.class_row_counts.sum(), 1)
    fraction = min(len(site.get_row_indices(Split.TRAIN)) / total_row_count, 1)
    size = max(math.ceil(fraction * total_sample_size), MIN_ROWS_TO_DISCLOSE)
    rng = create_rng(site.settings.seed, site.name, "interpretation")
    sample = np.sort(rng.permutation(row_indices)[:size])
    return sample, len(row_indices) / len(sample)


def _sum_log_losses(site: Site, **model: Section) -> Section:
    row_indices, weight = sample_validation_rows(site, _LOSS_ROW_COUNT)
    row_indices = site.dataset.select_uniform_rows(row_indices)
    logits, _ = site.compute_outputs(site.resources.open_detector(model), row_indices)
    losses = probabilities.sum_log_losses(logits, site.row_classes[row_indices])
    return Section({}, {"losses": weight * losses})


SUM_LOG_LOSSES = Query(
    name="sum_log_losses",
    description="The loss of validation rows at each temperature, to calibrate probabilities",
    execute=execute_per_site(_sum_log_losses),
    validate_request=expect_model(),
    validate_reply=expect_arrays(
        limit_validation_sums(probabilities.MAX_LOG_LOSS),
        {"losses": (len(probabilities.TEMPERATURES), len(probabilities.NORMAL_OFFSETS))},
        np.float64,
    ),
    aggregation=Sum(weighted_by=Split.VALIDATION),
    privacy=Unsupported("the losses have no noise", is_skippable=True),
    requires=(SET_SPEC,),
    summary=_SAMPLE_SUM_RULE,
)


def _sum_contributions(site: Site, **model: Section) -> Section:
    """Return each column's summed absolute contribution, over sampled validation rows."""
    detector = site.resources.open_detector(model)
    window_size, column_count = detector.engine.window_size, len(site.schema.columns)
    sample_size = min(_CONTRIBUTION_ROW_COUNT, _CONTRIBUTION_CELL_COUNT // column_count**2)
    row_indices, weight = sample_validation_rows(site, sample_size // window_size)
    sums = np.zeros(column_count)
    if len(row_indices):
        windows = site.records.take_rows(get_window_indices(row_indices, window_size).ravel())
        contributions = explanation.compute_contributions(detector, windows)
        magnitudes = np.abs(np.nan_to_num(contributions[window_size - 1 :: window_size]))
        sums += weight * magnitudes.clip(max=_MAX_CONTRIBUTION).sum(axis=0)
    return Section({}, {"contributions": sums})


def _validate_contribution_request(context: RequestContext, sections: Sections) -> None:
    """The background rows go through the encoder, which does no bounds checks."""
    expect_model()(context, sections)
    name = explanation.BACKGROUND_SECTION_NAME
    require_valid(name in sections, f"it lacks the section {name!r}")
    try:
        validator = SectionValidator(name, sections[name])
        explanation.validate_background_section(validator, context.schema)
    except InvalidSectionError as error:
        raise BadMessageError(f"its background rows are invalid ({error})") from error


def _get_contribution_shapes(context: ReplyContext) -> Shapes:
    return {"contributions": (len(context.spec.model_file.schema.columns),)}


SUM_CONTRIBUTIONS = Query(
    name="sum_contributions",
    description="Each column's total contribution to the results of validation rows",
    execute=execute_per_site(_sum_contributions),
    validate_request=_validate_contribution_request,
    validate_reply=expect_arrays(
        limit_validation_sums(_MAX_CONTRIBUTION), _get_contribution_shapes, np.float64
    ),
    aggregation=Sum(weighted_by=Split.VALIDATION),
    privacy=Unsupported("the contributions have no noise", is_skippable=True),
    requires=(SET_SPEC,),
    summary=_SAMPLE_SUM_RULE,
)
