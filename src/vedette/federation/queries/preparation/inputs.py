"""The queries that encode the rows, summarize the encoded inputs, and set the model spec."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from vedette.errors import BadMessageError
from vedette.features.encoders import (
    PiecewiseLinearEncoder,
    deserialize_encoder,
    encode_in_parallel,
)
from vedette.features.statistics import get_square_sums
from vedette.federation.model_family import ModelSpec
from vedette.federation.protections.privacy.releases import PrivateSite
from vedette.federation.protections.robust.site_weights import MAX_ROW_COUNT
from vedette.federation.protections.summaries import checks, suppression
from vedette.federation.queries.preparation.columns import SET_SCHEMA, summarize_in_chunks
from vedette.federation.query import (
    Breakdown,
    GaussianRelease,
    NoReply,
    Query,
    Replies,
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
    expect_empty_reply,
    limit_counts,
)
from vedette.federation.request_validation import (
    RequestContext,
    expect_model,
    expect_sections,
    require_valid,
    validate_finite,
    validate_flags,
)
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.federation.traceable_rows import merge_traceable_rows, merge_traceable_values
from vedette.kernels.int8.linear import INT8_MAX
from vedette.section import Arrays, Section
from vedette.storage.model_file import validate_encoder_section
from vedette.storage.validation import InvalidSectionError

if TYPE_CHECKING:
    from vedette.federation.coordinator import Federation


def _set_encoder(site: Site, encoder: Section) -> Section:
    site.encoder = deserialize_encoder(encoder)
    site.inputs = encode_in_parallel(site.encoder, site.records)
    return Section()


def _validate_encoder(context: RequestContext, section: Section) -> None:
    """Raise `BadMessageError` unless the encoder fits the schema and is safe for privacy."""
    try:
        validate_encoder_section(section, context.schema)
    except InvalidSectionError as error:
        raise BadMessageError(f"its encoder does not match the columns ({error})") from error
    # Another encoder could give NaN for one row, which no noise hides.
    is_bounded = section.metadata["kind"] == PiecewiseLinearEncoder.type_name
    require_valid(is_bounded or not context.is_noisy, "its encoder is not the model's")


SET_ENCODER = Query(
    name="adopt_encoder",
    description="Nothing",
    execute=execute_per_site(_set_encoder),
    validate_request=expect_sections(encoder=_validate_encoder),
    validate_reply=expect_empty_reply,
    aggregation=NoReply(),
    privacy=Withheld(),
    requires=(SET_SCHEMA,),
    replay_on_reconnect=True,
)


def _count_rows(site: Site) -> Section:
    """Return row counts [splits, classes], and the training examples' count by class."""
    class_count = len(site.labels.classes)
    counts = [
        np.bincount(site.row_classes[site.get_row_indices(split)], minlength=class_count)
        for split in Split
    ]
    _, labels, row_indices, _ = site.get_examples(Split.TRAIN)
    example_counts = np.bincount(labels[row_indices], minlength=class_count)
    added = site.withheld.reported_counts if site.withheld else np.zeros_like(counts)
    return Section({}, {"rows": added + counts, "examples": added[Split.TRAIN] + example_counts})


def _get_row_count_shapes(context: ReplyContext) -> Shapes:
    class_count = context.reported_counts.class_count
    return {"rows": (len(Split), class_count), "examples": (class_count,)}


def _check_row_counts(arrays: Arrays, context: ReplyContext) -> ReplyFault | None:
    is_late = context.site_name not in context.reported_counts.labeled_row_counts
    limit = MAX_ROW_COUNT if is_late else context.get_row_limit()
    # Oversampling makes each class as large as the largest, so each is limited separately.
    fault = check_counts({"rows": arrays["rows"]}, limit)
    return fault or check_counts({"examples": arrays["examples"]}, limit, per_histogram=True)


COUNT_ROWS = Query(
    name="count_rows",
    description="Counts of training, validation and test rows",
    execute=execute_per_site(_count_rows),
    validate_request=expect_sections(),
    validate_reply=expect_arrays(_check_row_counts, _get_row_count_shapes, is_range_exact=True),
    aggregation=Breakdown(),
    privacy=GaussianRelease(PrivateSite.repeat_row_counts),
    requires=(SET_ENCODER,),
    summary=SummaryRule(size_axes={"rows": 1, "examples": 0}),
)
COUNT_EXAMPLES = Query(
    name="count_examples",
    description="Counts of training examples by class, weighted to cap a large site",
    execute=execute_per_site(
        lambda site: Section({}, {"examples": _count_rows(site).arrays["examples"]})
    ),
    validate_request=expect_sections(),
    validate_reply=expect_arrays(
        limit_counts(per_histogram=True),
        lambda context: {"examples": (context.reported_counts.class_count,)},
    ),
    aggregation=Sum(weighted_by=Split.TRAIN),
    privacy=Unsupported("a private site's weight is not capped", is_skippable=True),
    requires=(SET_ENCODER,),
    summary=SummaryRule(),
)


def _sum_moments(site: Site, wanted: Section) -> Section:
    # A product with a category's indicator can be one row's, unlike one of dense numbers.
    has_sparse_products = wanted.metadata["pairs"] and site.schema.vocabularies
    site = merge_traceable_rows(site) if has_sparse_products else merge_traceable_values(site)
    row_indices = site.select_summarized_rows(wanted.metadata["normal_only"])
    return summarize_in_chunks(
        lambda chunk: site.sum_moments(chunk, wanted.metadata["pairs"]), row_indices
    )


def _validate_moment_request(context: RequestContext, section: Section) -> None:
    """NumPy would broadcast other shapes or fail, depending on the private row count."""
    validate_flags("normal_only")(context, section)
    if context.is_noisy:
        width = context.site.inputs.numeric_features.shape[1]
        paired = section.arrays.get("paired", np.zeros(0, int))
        is_valid = section.arrays["centre"].shape == (width,) and paired.dtype.kind == "i"
        require_valid(is_valid and np.isin(paired, range(width)).all(), "it names unknown inputs")


def _check_moments(moments: Arrays, context: ReplyContext) -> ReplyFault | None:
    """Check that inputs from 0 to `INT8_MAX` could have these sums."""
    try:
        (row_count,), sums, products = (moments[name] for name in ("rows", "sums", "products"))
        squares = get_square_sums(moments)
        is_possible = (
            0 <= row_count <= context.get_row_limit()
            and not check_counts({"sums": sums}, INT8_MAX * row_count, per_histogram=True)
            and (products >= 0).all()
            and (INT8_MAX * sums >= products.T).all()
            and (squares <= INT8_MAX * sums).all()
            and (np.square(sums / 1.0) <= squares * (row_count * (1 + 1e-9))).all()
        )
    except KeyError, TypeError, ValueError:
        return ReplyFault.INVALID_SHAPE
    return None if is_possible else ReplyFault.OUT_OF_RANGE


SUM_MOMENTS = Query(
    name="sum_moments",
    description="Sums of the encoded inputs and of their products",
    execute=execute_per_site(_sum_moments),
    validate_request=expect_sections(wanted=_validate_moment_request),
    validate_reply=expect_arrays(_check_moments),
    aggregation=Sum(weighted_by=Split.TRAIN),
    privacy=GaussianRelease(PrivateSite.release_moments),
    requires=(SET_ENCODER,),
    summary=SummaryRule(suppression.clamp_rare_inputs, check=checks.MOMENT_CHECK),
)


def aggregate_moments(federation: Federation, normal_pairs: bool = False) -> Arrays:
    """Return the moments of all training rows, or those of the normal rows with cross products."""
    request = Section({"normal_only": normal_pairs, "pairs": normal_pairs})
    return federation.aggregate(SUM_MOMENTS, wanted=request)


def _set_spec(sites: Sequence[Site], /, **spec: Section) -> Replies:
    for site in sites[:1]:
        site.resources.spec = ModelSpec.from_sections(**spec)
    return ((site.name, Section()) for site in sites)


def _validate_class_rows(context: RequestContext, section: Section) -> None:
    expected_shape = (len(context.site.labels.classes),)
    require_valid(section.arrays["rows"].shape == expected_shape, "it miscounts the classes")


SET_SPEC = Query(
    name="adopt_blueprint",
    description="Nothing",
    execute=_set_spec,
    validate_request=expect_model(classes=_validate_class_rows, moments=validate_finite),
    validate_reply=expect_empty_reply,
    aggregation=NoReply(),
    privacy=Withheld(),
    requires=(SET_ENCODER,),
    replay_on_reconnect=True,
)
