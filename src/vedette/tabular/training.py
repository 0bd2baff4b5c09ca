"""Training on plain tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import ceil
from typing import Any, Literal

import polars as pl

from vedette.config.settings import IMAGERY_OPTIONS, TRAFFIC_OPTIONS, Settings
from vedette.errors import ErrorCode, InputError
from vedette.features.labels import LabelSchema, merge_labels
from vedette.features.sampling import RowSampler
from vedette.features.statistics import COVERAGE_SECTION_NAME, summarize_coverage
from vedette.federation.dataset import SiteDataset
from vedette.federation.network.policy import SitePolicy
from vedette.federation.queries.interpretation import SUM_CONTRIBUTIONS, SUM_LOG_LOSSES
from vedette.federation.queries.preparation import DESCRIBE, SiteDescription
from vedette.federation.reply_validation import expect_metadata
from vedette.io.normalization import describe_columns, find_column, normalize_column_name
from vedette.io.tables.layouts import LAYOUTS, DatasetLayout
from vedette.io.tables.table import DataSource, open_table
from vedette.registry import MODELS
from vedette.scoring.explanation import BACKGROUND_SECTION_NAME, create_background_section
from vedette.scoring.holdout import HOLDOUT_SECTION_NAME
from vedette.storage.model_file import ModelFile
from vedette.training.domain import (
    DomainTraining,
    LabelAgreement,
    SiteDescriptions,
    check_class_grouping,
)
from vedette.training.feature_selection import (
    FeatureSelection,
    find_empty_columns,
    merge_columns,
    select_features,
)
from vedette.training.preparation import Preparation
from vedette.training.site_gain import MEASURE_GAIN

_MAX_NARROW_COLUMN_COUNT = 25
"""A wider table's row limit is proportionally lower, down to a tenth."""
_WINDOW_BLOCK_ROW_COUNT = 512


@dataclass(frozen=True)
class TableDataset(SiteDataset):
    """One site's table, with its layout if it is a public data set."""

    domain_name = "tabular"

    layout: DatasetLayout | None = None

    @property
    def has_known_label(self) -> bool:
        return self.layout is not None and self.layout.label_column == self.label

    def get_known_exclusions(self) -> Mapping[str, str]:
        if not self.layout:
            return {}
        return self.layout.non_feature_columns | dict.fromkeys(self.layout.retained_columns, "")

    def describe(self) -> dict[str, Any]:
        # A layout's families apply to its own label, and the user may have named another.
        layout_name = self.layout.name if self.layout and self.has_known_label else None
        return super().describe() | {"layout": layout_name}


class _TableDescription(SiteDescription):
    layout: Literal[tuple(LAYOUTS)] | None  # type: ignore[valid-type]


class TabularTraining(DomainTraining):
    """Reads tables, and agrees on their labels and features across sites."""

    queries = (
        replace(DESCRIBE, validate_reply=expect_metadata(_TableDescription)),
        SUM_LOG_LOSSES,
        SUM_CONTRIBUTIONS,
        MEASURE_GAIN,
    )
    rejected_options = (*TRAFFIC_OPTIONS, *IMAGERY_OPTIONS)

    def select_default_model(self, settings: Settings) -> str:
        return "auto"

    def check_source(self, source: DataSource, settings: Settings) -> None:
        open_table(source)

    def check_training_sources(self, sources: Sequence[DataSource], settings: Settings) -> None:
        """No other domain matched a source, and a stream can be opened only once."""

    def check_site_sources(self, sources: Sequence[DataSource], policy: SitePolicy) -> None:
        tables = [open_table(source, [policy.label] if policy.label else []) for source in sources]
        columns = list(dict.fromkeys(chain.from_iterable(table.columns for table in tables)))
        for name in filter(None, [policy.label, policy.group_column, *policy.ignore]):
            find_column(name, columns, tables[0].name)
        batches = chain.from_iterable(table.iter_batches([], table.columns[:1]) for table in tables)
        policy.check_batch_sizes(batch.height for batch in batches)

    def open_dataset(self, name: str, source: DataSource, settings: Settings) -> TableDataset:
        named_columns = [settings.label, settings.site_column, settings.group_column]
        string_columns = [column for column in named_columns if column]
        table = open_table(source, string_columns)
        if not (requested_label := settings.label or (table.layout and table.layout.label_column)):
            raise InputError(
                f"{table.name}: is not a known data set layout. Specify the label column "
                f"with --label. {describe_columns(table.columns)}",
                ErrorCode.MISSING_OPTION,
            )
        label = find_column(requested_label, table.columns, table.name)
        role_columns = list(filter(None, [*string_columns, settings.time_column]))
        for column in role_columns:
            find_column(column, table.columns, table.name)
        required_keys = set(map(normalize_column_name, [label, *role_columns, *settings.keep]))
        excluded = [*settings.ignore, *(table.layout.excluded_columns if table.layout else ())]
        unused_columns = [
            column for column in excluded if normalize_column_name(column) not in required_keys
        ]
        sampler = _create_sampler(settings, len(table.columns))
        frame = table.read_frame([label, *string_columns], unused_columns, sampler)
        sample = sampler.create_sample() if sampler else None
        return TableDataset(name, frame, label, table.layout, sample=sample)

    def needs_label_option(self, source: DataSource) -> bool:
        return not open_table(source).layout

    def merge_labels(self, descriptions: SiteDescriptions, settings: Settings) -> LabelSchema:
        first_description = next(iter(descriptions.values()))
        layout = LAYOUTS[first_description["layout"]] if first_description["layout"] else None
        grouping = settings.classes or (layout.default_classes if layout else "type")
        families = layout.families if layout and grouping == "family" else {}
        if not families:
            check_class_grouping(descriptions, settings)
        counts = [description["labels"] for description in descriptions.values()]
        return merge_labels(
            first_description["label"], counts, settings.normal, families, grouping == "binary"
        )

    def fit_features(self, agreement: LabelAgreement) -> FeatureSelection:
        federation, descriptions, labels, _ = agreement
        site_columns = {name: description["columns"] for name, description in descriptions.items()}
        columns = merge_columns(site_columns, federation.settings)
        features = select_features(federation, columns, labels, federation.settings.keep)
        if federation.is_noisy:  # Noise hides a small class's missing values.
            return features
        summary = summarize_coverage(
            features.schema, features.contingency_tables, find_empty_columns(site_columns)
        )
        return features._replace(model_sections={COVERAGE_SECTION_NAME: summary})

    def complete_model(
        self, agreement: LabelAgreement, features: FeatureSelection, model_file: ModelFile
    ) -> ModelFile:
        background = create_background_section(
            model_file, features.distributions, features.contingency_tables
        )
        sections = {BACKGROUND_SECTION_NAME: background}
        if features.holdout_rule and agreement.labels.has_normal_class:
            sections[HOLDOUT_SECTION_NAME] = features.holdout_rule.to_section()
        return model_file.with_sections(**sections)

    def describe_data(self, preparation: Preparation) -> Iterator[str]:
        yield from super().describe_data(preparation)
        if not preparation.spec.model_file.labels.has_normal_class:
            yield "No class is normal, so this is a plain classifier. For alerts, set --normal."

    def iter_test_features(self, model_file: ModelFile, test: DataSource) -> Iterator[pl.DataFrame]:
        schema = model_file.schema
        return open_table(test, schema.columns).iter_batches(
            schema.numeric_columns, list(schema.vocabularies)
        )


def _create_sampler(settings: Settings, column_count: int) -> RowSampler | None:
    if not (row_limit := settings.get_row_limit()):
        return None
    fraction = min(max(_MAX_NARROW_COLUMN_COUNT / column_count, 0.1), 1)
    # Only a model that the user names has windows, and a lookup imports the model.
    uses_windows = "model" in settings.model_fields_set and MODELS[settings.model].uses_windows
    return RowSampler(ceil(fraction * row_limit), _WINDOW_BLOCK_ROW_COUNT if uses_windows else 1)
