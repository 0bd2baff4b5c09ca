"""The queries that summarize the training rows' columns, and set the schema."""

from collections.abc import Callable
from itertools import chain
from typing import Annotated

import numpy as np
from pydantic import Field

from vedette.features import statistics
from vedette.features.audit import get_quantile_levels
from vedette.features.identifiers import contains_address
from vedette.features.schema import MAX_VOCABULARY_SIZE, Schema, count_disclosable_values
from vedette.federation.protections.privacy import postprocessing
from vedette.federation.protections.privacy.releases import PrivateSite
from vedette.federation.protections.robust.site_weights import MAX_ROW_COUNT
from vedette.federation.protections.summaries import checks, suppression
from vedette.federation.queries.preparation.rows import (
    SET_SPLITS,
    create_value_count_cache,
    validate_columns,
)
from vedette.federation.query import (
    GaussianRelease,
    NoReply,
    PerSite,
    Query,
    Sum,
    SummaryRule,
    Withheld,
    execute_per_site,
)
from vedette.federation.reply_validation import (
    ReplyContext,
    ReplyFault,
    expect_arrays,
    expect_empty_reply,
    expect_metadata,
    limit_counts,
)
from vedette.federation.request_validation import (
    RequestContext,
    expect_sections,
    require_valid,
    validate_flags,
)
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.federation.traceable_rows import merge_traceable_values
from vedette.section import Array, Arrays, Section, sum_sections
from vedette.threads import get_chunk_slices, map_in_threads

_MAX_BIN_EDGE_COUNT = len(get_quantile_levels(MAX_ROW_COUNT))


def _count_shareable_values(site: Site, names: list[str]) -> dict[str, dict[str, int]]:
    """Count the training rows' values. Two queries need these, so they are cached."""
    cache = site.get_extension(create_value_count_cache)
    training_rows = site.select_summarized_rows(normal_only=False)
    for name in set(names) - cache.keys():
        cache[name] = count_disclosable_values(site.dataset.get_category(name)[training_rows])
    return {name: cache[name] for name in names}


type _ValueCounter[AnySite] = Callable[[AnySite, list[str]], dict[str, dict[str, int]]]


def _list_values_with[AnySite](count_values: _ValueCounter[AnySite]) -> Callable[..., Section]:
    def list_values(site: AnySite, columns: Section) -> Section:
        counts = count_values(site, columns.metadata["names"])
        return Section({name: sorted(by_value) for name, by_value in counts.items()})

    return list_values


def _count_values_with[AnySite](count_values: _ValueCounter[AnySite]) -> Callable[..., Section]:
    """Return a query handler that reports the counts of only the requested category values."""

    def count_listed_values(site: AnySite, columns: Section, values: Section) -> Section:
        counts = count_values(site, columns.metadata["names"]).values()
        pairs = enumerate(zip(counts, values.metadata["lists"], strict=True))
        arrays = {
            str(index): np.array([by_value.get(value, 0) for value in listed], np.int64)
            for index, (by_value, listed) in pairs
        }
        return Section({}, arrays)

    return count_listed_values


_validate_vocabularies = expect_metadata(
    dict[str, Annotated[list[str], Field(max_length=MAX_VOCABULARY_SIZE)]]
)


def _validate_listed_values(reply: Section, context: ReplyContext) -> ReplyFault | None:
    if reply.metadata.keys() != set(context.request["columns"].metadata["names"]):
        return ReplyFault.INVALID_SHAPE
    return _validate_vocabularies(reply, context)


def validate_candidate_values(context: RequestContext, section: Section) -> None:
    values = chain.from_iterable(section.metadata["lists"])
    require_valid(all(type(value) is str for value in values), "its values are not strings")


LIST_VALUES = Query(
    name="share_values",
    description=(
        "Category values that at least five rows hold: no IP addresses, but a table's host names"
    ),
    execute=execute_per_site(_list_values_with(_count_shareable_values)),
    validate_request=expect_sections(columns=validate_columns),
    validate_reply=_validate_listed_values,
    aggregation=PerSite(redact=lambda names_without_counts: names_without_counts),
    privacy=GaussianRelease(_list_values_with(PrivateSite.select_values)),
    requires=(SET_SPLITS,),
)

COUNT_VALUES = Query(
    name="count_values",
    description="Counts of the agreed category values",
    execute=execute_per_site(_count_values_with(_count_shareable_values)),
    validate_request=expect_sections(columns=validate_columns, values=validate_candidate_values),
    validate_reply=expect_arrays(limit_counts()),
    aggregation=Sum(weighted_by=Split.TRAIN),
    privacy=GaussianRelease(_count_values_with(PrivateSite.select_values)),
    requires=(SET_SPLITS,),
    summary=SummaryRule(suppression.map_arrays(suppression.round_counts)),
)


def _set_schema(site: Site, schema: Section) -> Section:
    requested, dataset = Schema.from_section(schema), site.dataset
    # Screening sends the schema twice, often unchanged.
    if not hasattr(site, "schema") or site.schema.to_section() != requested.to_section():
        site.schema = requested
        numbers = map(dataset.get_column, site.schema.numeric_columns)
        columns = [*numbers, *dataset.get_categories(site.schema.vocabularies)]
        site.records = site.schema.convert_columns(columns, dataset.frame.height)
    return Section()


def validate_vocabularies(schema: Schema) -> None:
    longest = max(schema.vocabulary_sizes, default=0)
    require_valid(longest <= MAX_VOCABULARY_SIZE + 1, "a vocabulary is too long")
    # No site shares an address, so one here is a guess, which the site's counts would confirm.
    values = chain.from_iterable(schema.vocabularies.values())
    require_valid(not any(map(contains_address, values)), "a vocabulary holds an address")


def _validate_schema(context: RequestContext, section: Section) -> None:
    schema = Schema.from_section(section)
    context.require_columns(schema.numeric_columns, as_numbers=True)
    context.require_columns(schema.vocabularies)
    has_valid_offsets = len(schema.offsets) in (0, len(schema.numeric_columns))
    require_valid(
        has_valid_offsets and np.isfinite(schema.offsets).all(), "its offsets are invalid"
    )
    validate_vocabularies(schema)


SET_SCHEMA = Query(
    name="adopt_schema",
    description="Nothing",
    execute=execute_per_site(_set_schema),
    validate_request=expect_sections(schema=_validate_schema),
    validate_reply=expect_empty_reply,
    aggregation=NoReply(),
    privacy=Withheld(),
    requires=(SET_SPLITS,),
    replay_on_reconnect=True,
)


def summarize_in_chunks(summarize: Callable[[Array], Arrays], row_indices: Array) -> Section:
    """Summaries add up, so no copy of all the rows is needed."""
    chunks = (row_indices[chunk] for chunk in get_chunk_slices(len(row_indices)))
    partial_sums = map_in_threads(summarize, chunks, len(row_indices))
    return Section({}, sum_sections(Section({}, arrays) for arrays in partial_sums))


def _count_numbers(site: Site, grid: Section) -> Section:
    """Return a histogram of each numeric column, over the bins that `grid` defines."""
    site = merge_traceable_values(site)

    def count_chunk(row_indices: Array) -> Arrays:
        """Return the numeric columns' histograms over these rows."""
        numbers, _ = site.records.take_rows_column_major(row_indices)
        return statistics.compute_histograms(numbers, grid.arrays["origins"])

    return summarize_in_chunks(
        count_chunk, site.select_summarized_rows(grid.metadata["normal_only"])
    )


def _release_numbers(private_site: PrivateSite, grid: Section) -> Section:
    return private_site.release_histograms(_count_numbers(private_site.site, grid).arrays, grid)


def _validate_grid(context: RequestContext, section: Section) -> None:
    validate_flags("normal_only")(context, section)
    origins = section.arrays["origins"]
    is_valid = (
        origins.shape == (len(context.schema.numeric_columns),) and np.isfinite(origins).all()
    )
    require_valid(is_valid, "its grid does not match the columns")


COUNT_NUMBERS = Query(
    name="count_numbers",
    description="A histogram of each numeric column, on a fixed grid",
    execute=execute_per_site(_count_numbers),
    validate_request=expect_sections(grid=_validate_grid),
    validate_reply=expect_arrays(limit_counts(per_histogram=True)),
    aggregation=Sum(weighted_by=Split.TRAIN),
    privacy=GaussianRelease(_release_numbers, postprocessing.denoise_histograms),
    requires=(SET_SCHEMA,),
    summary=SummaryRule(
        suppression.map_arrays(suppression.merge_small_bins, gaps=suppression.round_counts),
        suppression.map_arrays(cells=suppression.spread_merged_bins),
        check=checks.create_quantile_check("cells"),
    ),
)


def _cross_tabulate(site: Site, bins: Section) -> Section:
    """Return each column's contingency table with the class, over the training rows."""
    site = merge_traceable_values(site)
    shape = len(site.labels.classes), bins.arrays["edges"], site.schema.vocabulary_sizes

    def count_chunk(row_indices: Array) -> Arrays:
        """Return each column's contingency table with the class, over these rows."""
        records = site.records.take_rows_column_major(row_indices)
        return statistics.compute_contingency_tables(records, site.row_classes[row_indices], *shape)

    return summarize_in_chunks(count_chunk, site.get_row_indices(Split.TRAIN))


def _release_contingency_tables(private_site: PrivateSite, bins: Section) -> Section:
    tables = _cross_tabulate(private_site.site, bins).arrays
    return private_site.release_contingency_tables(tables, bins)


def _validate_bins(context: RequestContext, section: Section) -> None:
    column_count, edge_count = section.arrays["edges"].shape
    is_valid = (
        column_count == len(context.schema.numeric_columns) and edge_count <= _MAX_BIN_EDGE_COUNT
    )
    require_valid(is_valid, "it has too many bins")


CROSS_TABULATE = Query(
    name="cross_tabulate",
    description="A contingency table of each column against the classes",
    execute=execute_per_site(_cross_tabulate),
    validate_request=expect_sections(bins=_validate_bins),
    validate_reply=expect_arrays(limit_counts()),
    aggregation=Sum(weighted_by=Split.TRAIN),
    privacy=GaussianRelease(_release_contingency_tables, postprocessing.denoise_contingency_tables),
    requires=(SET_SCHEMA,),
    summary=SummaryRule(
        suppression.map_arrays(suppression.merge_small_cells),
        suppression.map_arrays(suppression.spread_merged_cells),
    ),
)
