"""The queries before round 1, by which sites agree on classes, splits, columns and encoding."""

from vedette.federation.queries.preparation.columns import (
    COUNT_NUMBERS,
    COUNT_VALUES,
    CROSS_TABULATE,
    LIST_VALUES,
    SET_SCHEMA,
    validate_candidate_values,
    validate_vocabularies,
)
from vedette.federation.queries.preparation.inputs import (
    COUNT_EXAMPLES,
    COUNT_ROWS,
    SET_ENCODER,
    SET_SPEC,
    SUM_MOMENTS,
    aggregate_moments,
)
from vedette.federation.queries.preparation.rows import (
    AUDIT,
    COUNT_BUCKETS,
    DESCRIBE,
    SET_LABELS,
    SET_SAMPLE,
    SET_SPLITS,
    RowCount,
    SiteDescription,
)
from vedette.federation.queries.preparation.sampling import BALANCE_SAMPLE, create_sampling_section
from vedette.federation.queries.preparation.site_counts import (
    SET_SITE_COUNTS,
    expect_site_counts,
    send_class_site_counts,
    send_value_site_counts,
)

__all__ = [
    "AUDIT",
    "BALANCE_SAMPLE",
    "COUNT_BUCKETS",
    "COUNT_EXAMPLES",
    "COUNT_NUMBERS",
    "COUNT_ROWS",
    "COUNT_VALUES",
    "CROSS_TABULATE",
    "DESCRIBE",
    "LIST_VALUES",
    "PREPARATION_QUERIES",
    "SET_ENCODER",
    "SET_LABELS",
    "SET_SAMPLE",
    "SET_SCHEMA",
    "SET_SITE_COUNTS",
    "SET_SPEC",
    "SET_SPLITS",
    "SUM_MOMENTS",
    "RowCount",
    "SiteDescription",
    "aggregate_moments",
    "create_sampling_section",
    "expect_site_counts",
    "send_class_site_counts",
    "send_value_site_counts",
    "validate_candidate_values",
    "validate_vocabularies",
]

PREPARATION_QUERIES = (
    DESCRIBE,
    SET_LABELS,
    SET_SAMPLE,
    SET_SITE_COUNTS,
    COUNT_BUCKETS,
    SET_SPLITS,
    AUDIT,
    LIST_VALUES,
    COUNT_VALUES,
    SET_SCHEMA,
    COUNT_NUMBERS,
    CROSS_TABULATE,
    BALANCE_SAMPLE,
    SET_ENCODER,
    COUNT_ROWS,
    COUNT_EXAMPLES,
    SUM_MOMENTS,
    SET_SPEC,
)
