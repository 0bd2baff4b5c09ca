"""The sites' side of logistic regression: sums of the log loss and of its derivatives.

Weights are [inputs, classes], and the last input is the constant 1. The Hessian is the sum over
pairs of classes k < l of p_k p_l (e_k - e_l)(e_k - e_l)ᵀ ⊗ x xᵀ, so a site sends the upper
triangle of one weighted Gram matrix for each pair.
"""

import math
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from vedette.features.schema import MIN_ROWS_TO_DISCLOSE, Schema
from vedette.federation.examples import Examples
from vedette.federation.protections.robust import validation_sums
from vedette.federation.queries.interpretation import limit_validation_sums
from vedette.federation.queries.preparation import SET_SPEC
from vedette.federation.query import Breakdown, Query, Sum, Unsupported, execute_per_site
from vedette.federation.reply_validation import (
    ReplyContext,
    ReplyFault,
    Shapes,
    expect_arrays,
    limit_counts,
    limit_sums,
)
from vedette.federation.request_validation import (
    RequestContext,
    expect_sections,
    require_valid,
    validate_finite,
)
from vedette.federation.sensitive_sum import SensitiveSum
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.federation.traceable_rows import merge_traceable_rows
from vedette.models.logistic.runtime import compute_input_offsets
from vedette.models.logistic.suppression import InputSuppression, count_input_rows
from vedette.scoring.probabilities import compute_log_softmax
from vedette.section import Array, Arrays, Section
from vedette.storage.model_file import ModelFile

MAX_WEIGHT_COUNT = 4096
"""The Hessian has the square of this many entries."""

_CHUNK_ROW_COUNT = 4096
_MAX_TERM = 1e4
"""The bound on one row's term in any sum. An encoded input is at most 100."""

_MAX_REPORTED_LOSS = 30.0

_MIN_EXACT_LEVERAGE = 0.01
"""A row that changes the regularized Hessian by less than this fraction is subsampled in it."""

_NO_NOISE = Unsupported("the sums of --model logistic have no noise")


def get_input_offsets(schema: Schema) -> Array:
    """Return the index of each categorical column's first input, then that of the constant."""
    return compute_input_offsets(len(schema.numeric_columns), schema.vocabulary_sizes)


def get_weight_shape(model_file: ModelFile) -> tuple[int, int]:
    return int(get_input_offsets(model_file.schema)[-1]) + 1, len(model_file.labels.classes)


def _iter_design_matrices(
    site: Site, examples: Examples, suppression: InputSuppression | None = None
) -> Iterator[tuple[Array, Array]]:
    """Yield float64 inputs [rows, inputs], and one-hot labels [rows, classes]."""
    offsets = get_input_offsets(site.schema)
    for numbers, codes, labels in examples.iter_batches(_CHUNK_ROW_COUNT):
        inputs, category_indices = np.zeros((len(labels), offsets[-1] + 1)), codes + offsets[:-1]
        inputs[:, : numbers.shape[1]] = numbers
        if suppression:
            inputs[:, suppression.constant_indices] = suppression.constants
            category_indices = suppression.merged_indices[category_indices]
        np.put_along_axis(inputs, category_indices, 1, axis=1)
        inputs[:, -1] = 1
        yield inputs, labels[:, None] == np.arange(len(site.labels.classes))


def _select_examples(site: Site, class_row_counts: Array | None) -> Examples:
    """Omit small classes, whose rows the gradient sums. None selects by the site's own counts."""
    examples = site.get_examples(Split.TRAIN)
    labels = examples.labels[examples.row_indices]
    counts = np.bincount(labels) if class_row_counts is None else class_row_counts
    row_indices = examples.row_indices[counts[labels] >= MIN_ROWS_TO_DISCLOSE]
    return examples._replace(row_indices=row_indices)


def _suppress_by_own_counts(site: Site) -> tuple[Examples, InputSuppression | None]:
    examples, offsets = _select_examples(site, None), get_input_offsets(site.schema)
    if not len(examples.row_indices):
        return examples, None
    numbers = examples.inputs.numeric_features[examples.row_indices]
    medians = np.median(numbers, axis=0)
    counts = count_input_rows(examples, offsets, medians)
    return examples, InputSuppression.from_counts(counts, offsets, medians)


def _count_input_rows(site: Site) -> Section:
    site = site.get_extension(merge_traceable_rows)
    examples = _select_examples(site, site.resources.spec.class_row_counts)
    return Section({}, {"counts": count_input_rows(examples, get_input_offsets(site.schema))})


COUNT_INPUT_ROWS = Query(
    name="count_logistic_inputs",
    description="Row counts by category, and of atypical numbers (by secure sum)",
    execute=execute_per_site(_count_input_rows),
    validate_request=expect_sections(),
    validate_reply=expect_arrays(
        limit_counts(Split.TRAIN, per_histogram=True),
        lambda context: {"counts": (get_weight_shape(context.spec.model_file)[0] - 1,)},
    ),
    aggregation=Sum(),
    privacy=_NO_NOISE,
    requires=(SET_SPEC,),
    requires_secure_sum=True,
)


def _compute_gram_matrix(inputs: Array, row_weights: Array, leverages: Array) -> Array:
    """Estimate the weighted Gram matrix without bias, by systematic sampling of minor rows.

    That affects only the rate of convergence: the gradient, which defines the optimum, is exact.
    """
    rates = np.minimum(leverages / _MIN_EXACT_LEVERAGE, 1)
    indices = np.flatnonzero(np.diff(np.floor(0.5 + rates.cumsum()), prepend=0))
    scaled = inputs[indices] * np.sqrt(row_weights[indices] / rates[indices])[:, None]
    return np.asarray(scaled.T @ scaled)


def _sum_derivatives(site: Site, is_secure: bool, model: Section) -> Section:
    """Return the training loss, its gradient, and the Hessian's Gram matrix by class pair."""
    site = site.get_extension(merge_traceable_rows)
    examples, suppression = site.get_examples(Split.TRAIN), None
    if not is_secure:
        examples, suppression = site.get_extension(_suppress_by_own_counts)
    elif (counts := model.arrays.get("input_counts")) is not None:  # A local run has none.
        examples = _select_examples(site, site.resources.spec.class_row_counts)
        suppression = InputSuppression.from_counts(counts, get_input_offsets(site.schema))
    weights, regularization = model.arrays["weights"], model.metadata["regularization"]
    input_count, class_count = weights.shape
    class_pairs = list(combinations(range(class_count), 2))
    triangle = np.triu_indices(input_count)
    totals, gradient = np.zeros(2), np.zeros_like(weights)
    grams = np.zeros((len(class_pairs), len(triangle[0])))
    for inputs, is_true_class in _iter_design_matrices(site, examples, suppression):
        log_probabilities = compute_log_softmax(inputs @ weights)
        probabilities = np.exp(log_probabilities)
        totals += len(inputs), np.minimum(-log_probabilities[is_true_class], _MAX_TERM).sum()
        gradient += inputs.T @ (probabilities - is_true_class)
        relative_norms = np.square(inputs).sum(axis=1) / regularization
        for gram, (first, second) in zip(grams, class_pairs, strict=True):
            row_weights = probabilities[:, first] * probabilities[:, second]
            leverages = row_weights * relative_norms
            gram += _compute_gram_matrix(inputs, row_weights, leverages)[triangle]
    return Section({}, {"rows_and_loss": totals, "gradient": gradient, "grams": grams})


def _validate_model(context: RequestContext, model: Section) -> None:
    shape = get_weight_shape(context.site.resources.spec.model_file)
    require_valid(math.prod(shape) <= MAX_WEIGHT_COUNT, "its model has too many weights")
    weights = model.arrays.get("weights", np.zeros(0))
    require_valid(
        weights.shape == shape and weights.dtype == np.float64,
        f"its weights are {weights.dtype} {weights.shape}, expected float64 {shape}",
    )
    validate_finite(context, model)
    counts = model.arrays.get("input_counts")
    require_valid(
        counts is None or counts.shape == (shape[0] - 1,), "its input_counts have the wrong shape"
    )
    regularization = model.metadata.get("regularization")
    require_valid(
        isinstance(regularization, float) and regularization > 0,
        "its regularization is not a positive number",
    )


def _get_derivative_shapes(context: ReplyContext) -> Shapes:
    input_count, class_count = shape = get_weight_shape(context.spec.model_file)
    gram_shape = math.comb(class_count, 2), math.comb(input_count + 1, 2)
    return {"rows_and_loss": (2,), "gradient": shape, "grams": gram_shape}


SUM_DERIVATIVES = SensitiveSum.declare(
    _sum_derivatives,
    name="sum_logistic_derivatives",
    description="The summed loss, gradient and Hessian, without inputs and classes of under 5 rows",
    validate_request=expect_sections(model=_validate_model),
    validate_reply=expect_arrays(
        limit_sums(_MAX_TERM, Split.TRAIN), _get_derivative_shapes, np.float64
    ),
    aggregation=Sum(weighted_by=Split.TRAIN),
    privacy=_NO_NOISE,
    requires=(SET_SPEC,),
)


def _measure_training_loss(site: Site, model: Section) -> Section:
    totals = np.zeros(2)
    site = site.get_extension(merge_traceable_rows).get_extension(Site.withhold_small_classes)
    examples = _select_examples(site, site.resources.spec.class_row_counts)
    if len(examples.row_indices) >= MIN_ROWS_TO_DISCLOSE:
        for inputs, is_true_class in _iter_design_matrices(site, examples):
            losses = -compute_log_softmax(inputs @ model.arrays["weights"])[is_true_class]
            totals += len(inputs), np.minimum(losses, _MAX_REPORTED_LOSS).sum()
    return Section({}, {"rows_and_loss": totals})


def _check_training_loss(arrays: Arrays, context: ReplyContext) -> ReplyFault | None:
    row_count, loss = arrays["rows_and_loss"]
    row_limit = context.reported_counts.get_example_limit(context.site_name, Split.TRAIN)
    is_in_range = row_count <= row_limit and 0 <= loss <= _MAX_REPORTED_LOSS * row_count
    return None if is_in_range else ReplyFault.OUT_OF_RANGE


MEASURE_TRAINING_LOSS = Query(
    name="measure_logistic_loss",
    description="The loss on training rows, to check the secure sums",
    execute=execute_per_site(_measure_training_loss),
    validate_request=expect_sections(model=_validate_model),
    validate_reply=expect_arrays(_check_training_loss, {"rows_and_loss": (2,)}, np.float64),
    aggregation=Breakdown(),
    privacy=_NO_NOISE,
    requires=(SET_SPEC,),
    allows_no_reply=True,
    follows_sums=True,
)


def _sum_errors(site: Site, model: Section) -> Section:
    """Return the row count, the log loss, the correct count and the Brier score, as sums."""
    measures, examples = np.zeros(4), site.get_examples(Split.VALIDATION)
    if len(examples.row_indices) < MIN_ROWS_TO_DISCLOSE:
        return Section({}, {"measures": measures})
    for inputs, is_true_class in _iter_design_matrices(site, examples):
        log_probabilities = compute_log_softmax(inputs @ model.arrays["weights"])
        terms = [
            len(inputs),
            np.minimum(-log_probabilities[is_true_class], _MAX_TERM).sum(),
            np.count_nonzero(log_probabilities.argmax(axis=1) == is_true_class.argmax(axis=1)),
            np.square(np.exp(log_probabilities) - is_true_class).sum(),
        ]
        measures += np.array(terms)
    measures[2] = site.report_correct_count(int(measures[0]), int(measures[2]))
    return Section({}, {"measures": measures})


SUM_ERRORS = Query(
    name="sum_logistic_errors",
    description="Correct predictions on validation rows, and their loss",
    execute=execute_per_site(_sum_errors),
    validate_request=expect_sections(model=_validate_model),
    validate_reply=expect_arrays(limit_validation_sums(_MAX_TERM), {"measures": (4,)}, np.float64),
    aggregation=Sum(weighted_by=Split.VALIDATION, combine=validation_sums.combine_validation_sums),
    privacy=_NO_NOISE,
    requires=(SET_SPEC,),
)
