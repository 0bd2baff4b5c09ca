"""The queries that describe a site's rows, label them, split them and audit them."""

from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, StringConstraints

from vedette.config.settings import MAX_EPOCHS
from vedette.features.audit import count_audit_findings
from vedette.features.buckets import GROUP_BUCKET_COUNT
from vedette.features.labels import MAX_CLASSES, UNLABELED, LabelSchema, list_class_names
from vedette.federation import splits
from vedette.federation.protections.privacy.releases import PrivateSite
from vedette.federation.protections.robust.site_weights import MAX_ROW_COUNT
from vedette.federation.protections.summaries import suppression
from vedette.federation.query import (
    GaussianRelease,
    NoReply,
    PerSite,
    Query,
    Sum,
    SummaryRule,
    Unsupported,
    execute_per_site,
)
from vedette.federation.reply_validation import (
    ReplyContext,
    Shapes,
    expect_arrays,
    expect_empty_reply,
    expect_metadata,
    limit_counts,
    limit_to_max_row_count,
)
from vedette.federation.request_validation import (
    RequestContext,
    expect_sections,
    require_valid,
)
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.section import Section

_MAX_HELD_OUT_FRACTION = 0.75

type RowCount = Annotated[int, Field(ge=0, le=MAX_ROW_COUNT, strict=True)]
type _Name = Annotated[str, StringConstraints(min_length=1)]


class SiteDescription(BaseModel):
    """The reply to `DESCRIBE`. A data domain extends it with the keys that its dataset adds."""

    label: str
    labels: Annotated[dict[_Name, RowCount], Field(max_length=MAX_CLASSES)]
    epochs: int = Field(ge=1, le=MAX_EPOCHS, strict=True)
    columns: list[tuple[str, _Name]]


def _describe_site(site: Site) -> Section:
    columns = site.dataset.describe_columns(site.settings)
    description = site.dataset.describe()
    # Each count is 1, so the classes are spelled as most sites spell them.
    labels = dict.fromkeys(list_class_names(description["labels"]), 1)
    return Section(
        description | {"labels": labels, "columns": columns, "epochs": site.local_epochs}
    )


def _redact_class_counts(description: Section) -> Section:
    """A private site's description has noisy counts."""
    return Section(
        description.metadata | {"labels": dict.fromkeys(description.metadata["labels"], 1)}
    )


DESCRIBE = Query(
    name="describe",
    description="Column names and types, and class names",
    execute=execute_per_site(_describe_site),
    validate_request=expect_sections(),
    validate_reply=expect_metadata(SiteDescription),
    aggregation=PerSite(redact=_redact_class_counts),
    privacy=GaussianRelease(PrivateSite.release_description),
    requires=(),
)


def _set_sample(site: Site, rows: Section) -> Section:
    site.sample_key = rows.metadata["key"]
    return Section()


def _validate_sample(context: RequestContext, section: Section) -> None:
    require_valid(isinstance(section.metadata.get("key"), str), "its key is not a string")


SET_SAMPLE = Query(
    name="set_sample",
    description="Nothing",
    execute=execute_per_site(_set_sample),
    validate_request=expect_sections(rows=_validate_sample),
    validate_reply=expect_empty_reply,
    aggregation=NoReply(),
    privacy=Unsupported("noise hides the differences between sums", is_skippable=True),
    requires=(),
    replay_on_reconnect=True,
)
"""Limits the whole run to a sample, if its preparation is repeated with other sites."""


def _set_labels(site: Site, labels: Section) -> Section:
    site.labels = LabelSchema.from_section(labels)
    classes, _ = site.labels.encode(site.dataset.get_category(site.dataset.label))
    site.row_classes = site.omit_unsampled_rows(classes.astype(np.int64))
    counts = splits.count_classes_by_bucket(
        site.dataset, site.row_classes, site.labels, site.settings
    )
    unlabeled_count = np.count_nonzero(classes == UNLABELED)
    return Section({}, {"rows": counts, "unlabelled": np.array([unlabeled_count])})


def _validate_labels(context: RequestContext, section: Section) -> None:
    classes = LabelSchema.from_section(section).classes
    require_valid(2 <= len(set(classes)) == len(classes) <= MAX_CLASSES, "its classes are invalid")


def _get_class_count_shapes(context: ReplyContext) -> Shapes:
    bucket_count = GROUP_BUCKET_COUNT if context.reported_counts.settings.group_column else 1
    return {"rows": (bucket_count, context.reported_counts.class_count), "unlabelled": (1,)}


SET_LABELS = Query(
    name="adopt_labels",
    description="Row counts of each class",
    execute=execute_per_site(_set_labels),
    validate_request=expect_sections(labels=_validate_labels),
    validate_reply=expect_arrays(
        limit_to_max_row_count, _get_class_count_shapes, is_range_exact=True
    ),
    aggregation=Sum(),
    privacy=GaussianRelease(PrivateSite.release_class_counts),
    requires=(),
    replay_on_reconnect=True,
    summary=SummaryRule(
        suppression.map_arrays(suppression.omit_small_counts, rows=suppression.merge_small_groups),
        size_axes={"rows": 0},
    ),
)


def _count_buckets(site: Site, columns: Section) -> Section:
    """Hash each row's features, and return the row counts [hash buckets, classes]."""
    dataset = site.dataset
    site.digests = dataset.digest_features(
        columns.metadata["numbers"], columns.metadata["categories"]
    )
    counts = splits.count_classes_by_bucket(
        dataset, site.row_classes, site.labels, site.settings, site.digests
    )
    return Section({}, {"rows": counts})


def validate_columns(context: RequestContext, section: Section) -> None:
    for key, names in section.metadata.items():
        context.require_columns(names, as_numbers=key == "numbers")


COUNT_BUCKETS = Query(
    name="count_buckets",
    description="Row counts by class and hash bucket, to plan the split",
    execute=execute_per_site(_count_buckets),
    validate_request=expect_sections(columns=validate_columns),
    validate_reply=expect_arrays(limit_counts()),
    aggregation=Sum(),
    privacy=Unsupported("a private site splits its own rows", is_skippable=True),
    requires=(SET_LABELS,),
    replay_on_reconnect=True,
    summary=SummaryRule(
        suppression.map_arrays(suppression.pool_small_buckets),
        suppression.map_arrays(suppression.spread_pooled_buckets),
    ),
)


def create_value_count_cache(site: Site) -> dict[str, dict[str, int]]:
    """Create the site extension that caches the training rows' value counts by column."""
    return {}


def _set_splits(site: Site, plan: Section) -> Section:
    site.row_splits = site.assign_splits(plan)
    if site.is_networked:
        own_classes = site.row_classes[site.get_row_indices(Split.TRAIN)]
        rare_classes = plan.metadata.get("rare_classes", [])
        site.rare_classes = [i for i in np.unique(own_classes).tolist() if i in rare_classes]
    site.get_extension(create_value_count_cache).clear()
    return Section()


def _validate_split_plan(context: RequestContext, section: Section) -> None:
    fractions = test_fraction, validation_fraction = section.metadata["shares"]
    require_valid(
        min(fractions) >= 0
        and test_fraction + validation_fraction <= _MAX_HELD_OUT_FRACTION
        and np.isin(section.arrays.get("bucket_parts", ()), list(Split)).all(),
        "its split fractions are out of range",
    )
    rare_classes = section.metadata.get("rare_classes", [])
    require_valid(all(type(index) is int for index in rare_classes), "its rare_classes are invalid")


SET_SPLITS = Query(
    name="hold_out",
    description="Nothing",
    execute=execute_per_site(_set_splits),
    validate_request=expect_sections(plan=_validate_split_plan),
    validate_reply=expect_empty_reply,
    aggregation=NoReply(),
    privacy=GaussianRelease(PrivateSite.ignore_split_plan),
    requires=(SET_LABELS,),
    replay_on_reconnect=True,
)


def _audit_rows(site: Site) -> Section:
    assert site.digests is not None
    classes = site.get_all_row_classes()  # The counts do not tell classes apart.
    labeled = classes != UNLABELED
    counts = count_audit_findings(
        site.digests.take_rows(labeled), classes[labeled], site.row_splits[labeled]
    )
    return Section({}, counts)


AUDIT = Query(
    name="audit",
    description="Counts of duplicate and conflicting rows",
    execute=execute_per_site(_audit_rows),
    validate_request=expect_sections(),
    validate_reply=expect_arrays(limit_to_max_row_count),
    aggregation=Sum(),
    privacy=Unsupported("one row can change many duplicate counts", is_skippable=True),
    requires=(COUNT_BUCKETS, SET_SPLITS),
    summary=SummaryRule(suppression.map_arrays(suppression.omit_small_counts)),
)
