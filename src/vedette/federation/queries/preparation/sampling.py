"""The query that relates a site's sample to its input, for true row counts and class priors."""

from typing import TYPE_CHECKING

import numpy as np

from vedette.features.labels import UNLABELED
from vedette.features.schema import MIN_ROWS_TO_DISCLOSE
from vedette.federation.protections.summaries import suppression
from vedette.federation.queries.preparation.rows import SET_SPLITS
from vedette.federation.query import Query, Sum, SummaryRule, Unsupported, execute_per_site
from vedette.federation.reply_validation import (
    ReplyContext,
    ReplyFault,
    Shapes,
    check_counts,
    expect_arrays,
    limit_to_max_row_count,
)
from vedette.federation.request_validation import expect_sections
from vedette.federation.site import Site
from vedette.federation.splits import DROPPED_SPLIT, Split
from vedette.scoring.class_priors import SAMPLING_COUNT_NAMES
from vedette.section import Array, Arrays, Section

if TYPE_CHECKING:
    from vedette.federation.coordinator import Federation

_MIN_TEST_CLASS_ROWS = 50
_MAX_LOG_OVERSAMPLING = 7


def _balance_sample(site: Site) -> Section:
    """Make the test rows a uniform sample, and count what the training rows represent."""
    sample, class_count = site.dataset.sample, len(site.labels.classes)
    if not sample or sample.is_complete:
        zeros = np.zeros(len(SAMPLING_COUNT_NAMES), np.int64), np.zeros(class_count, np.int64)
        return Section({}, dict(zip(("rows", "log_oversampling"), zeros, strict=True)))
    unused_indices = site.get_extension(_select_extra_test_rows)
    site.row_splits[unused_indices] = DROPPED_SPLIT
    is_labeled = site.row_classes != UNLABELED
    has_no_label = site.dataset.frame[site.dataset.label].is_null().to_numpy()
    omitted = sample.weights - 1
    counts = omitted[is_labeled].sum(), omitted[has_no_label].sum(), len(unused_indices)
    log_ratios = np.log(sample.weights.max() / sample.weights).clip(max=_MAX_LOG_OVERSAMPLING)
    log_sums = np.bincount(site.row_classes[is_labeled], log_ratios[is_labeled], class_count)
    if site.is_networked:  # A sum is proportional to its class's row count.
        class_counts = np.bincount(site.row_classes[is_labeled], minlength=class_count)
        log_sums = log_sums * (class_counts >= MIN_ROWS_TO_DISCLOSE)
    arrays = {"rows": np.rint(counts), "log_oversampling": np.floor(log_sums)}
    return Section({}, {name: values.astype(np.int64) for name, values in arrays.items()})


def _select_extra_test_rows(site: Site) -> Array:
    """Return the test rows beyond the uniform sample, except what measuring a class needs.

    The validation rows retain the training rows' priors, or they would select too early a round.
    """
    sample = site.dataset.sample
    assert sample
    test_indices = site.get_row_indices(Split.TEST)
    test_indices = test_indices[np.argsort(sample.priorities[test_indices])]
    classes = site.row_classes[test_indices]
    indices = np.concatenate(
        [
            test_indices[classes == class_index][_MIN_TEST_CLASS_ROWS:]
            for class_index in range(len(site.labels.classes))
        ]
    )
    return np.asarray(indices[sample.priorities[indices] > sample.rate])


def _get_shapes(context: ReplyContext) -> Shapes:
    class_count = context.reported_counts.class_count
    return {"rows": (len(SAMPLING_COUNT_NAMES),), "log_oversampling": (class_count,)}


def _check_sums(arrays: Arrays, context: ReplyContext) -> ReplyFault | None:
    max_log_sum = _MAX_LOG_OVERSAMPLING * context.get_row_limit()
    fault = check_counts({"log_oversampling": arrays["log_oversampling"]}, max_log_sum)
    return fault or limit_to_max_row_count({"rows": arrays["rows"]}, context)


BALANCE_SAMPLE = Query(
    name="balance_sample",
    description="The number of rows outside the sample, and each class's sampling rate",
    execute=execute_per_site(_balance_sample),
    validate_request=expect_sections(),
    validate_reply=expect_arrays(_check_sums, _get_shapes),
    aggregation=Sum(),
    privacy=Unsupported("a private site uses all of its rows", is_skippable=True),
    requires=(SET_SPLITS,),
    replay_on_reconnect=True,
    summary=SummaryRule(suppression.map_arrays(suppression.omit_small_counts)),
)


def create_sampling_section(federation: Federation, class_row_counts: Array) -> Section:
    """Have the sites balance their samples, which have `class_row_counts` rows in total."""
    total = federation.aggregate(BALANCE_SAMPLE)
    log_oversampling = total["log_oversampling"] / np.maximum(class_row_counts, 1)
    # Class weights already cancel part of a change in the priors, and SMOTE cancels all of it.
    power = 1 if federation.settings.smote else getattr(federation.model, "class_weight_power", 0)
    offsets = (power - 1) * log_oversampling.clip(max=_MAX_LOG_OVERSAMPLING)
    counts = dict(zip(SAMPLING_COUNT_NAMES, map(int, total["rows"]), strict=True))
    return Section(counts, {"logit_offsets": offsets.astype(np.float32)})
