"""`SiteDataset`: the rows that one site holds. Each data domain has a subclass."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from vedette.config.settings import Settings
from vedette.features.audit import RowDigests, compute_row_digests
from vedette.features.identifiers import detect_identifier_type
from vedette.features.labels import count_labels
from vedette.features.sampling import RowSample, compute_row_cap
from vedette.features.schema import cast_to_enum
from vedette.io.normalization import find_column, normalize_column_name
from vedette.section import Array
from vedette.threads import map_in_threads

NUMBER_COLUMN, TEXT_COLUMN, EMPTY_COLUMN = FEATURE_TYPES = "number", "text", "empty"
"""A site describes each column by one of these, or by its reason for excluding the column."""
IGNORED_COLUMN = "on request"
"""The reason for excluding a column that `--ignore` names."""


@dataclass(frozen=True)
class SiteDataset:
    domain_name: ClassVar[str]

    name: str
    frame: pl.DataFrame
    """Float64 and String columns. An excluded column that was not read has the dtype Null."""
    label: str
    sample: RowSample | None = field(default=None, kw_only=True)
    """None if the row count is not limited."""
    _categories: dict[str, pl.Series] = field(default_factory=dict, init=False, repr=False)

    @property
    def has_known_label(self) -> bool:
        """True if the data's format, and not the coordinator, decides the label column."""
        return False

    @property
    def has_generated_groups(self) -> bool:
        """True if Vedette generates the values of `--group-column`, so they identify nobody."""
        return False

    @property
    def is_sampled(self) -> bool:
        """True if `frame` has only some rows of the input."""
        return self.sample is not None and not self.sample.is_complete

    def get_known_exclusions(self) -> Mapping[str, str]:
        """Return the reason to exclude each column that the format knows. "" means to keep it."""
        return {}

    def describe(self) -> dict[str, Any]:
        """Return the label's name and counts, and whatever else the domain must agree on."""
        description = {"label": self.label, "labels": count_labels(self.get_category(self.label))}
        return description | ({"sampled": True} if self.is_sampled else {})

    def describe_columns(self, settings: Settings) -> list[tuple[str, str]]:
        """Return each column but the label, with its feature type or the reason to exclude it."""
        reasons = {
            normalize_column_name(name): reason
            for name, reason in self.get_known_exclusions().items()
        }
        reasons |= {normalize_column_name(name): "" for name in settings.keep}
        retained = {key for key, reason in reasons.items() if not reason}
        reasons |= {normalize_column_name(name): IGNORED_COLUMN for name in settings.ignore}
        for role in ("site", "group", "time"):
            if name := getattr(settings, f"{role}_column"):
                reasons[normalize_column_name(name)] = f"the {role} column"

        def describe_column(column: pl.Series) -> tuple[str, str]:
            """Return the column's name, with its exclusion reason or else its type."""
            key = normalize_column_name(column.name)
            if reason := reasons.get(key) or (
                key not in retained and detect_identifier_type(column)
            ):
                return column.name, reason
            if column.null_count() == len(column):
                return column.name, EMPTY_COLUMN
            return column.name, TEXT_COLUMN if column.dtype == pl.String else NUMBER_COLUMN

        columns = [column for column in self.frame if column.name != self.label]
        return list(map_in_threads(describe_column, columns, self.frame.height))

    def get_column(self, name: str) -> pl.Series:
        """Find a column by its normalized name."""
        if (column := self._columns_by_key.get(normalize_column_name(name))) is None:
            return self.frame[find_column(name, self.frame.columns, self.name)]
        return column

    def get_category(self, name: str) -> pl.Series:
        """Return a column as an Enum, cached because successive queries count its values."""
        if name not in self._categories:
            self._categories[name] = cast_to_enum(self.get_column(name))
        return self._categories[name]

    def get_categories(self, names: Iterable[str]) -> list[pl.Series]:
        return list(map_in_threads(self.get_category, names, self.frame.height))

    def digest_features(
        self, numeric_names: Sequence[str], categorical_names: Sequence[str]
    ) -> RowDigests:
        """Hash each row's values in these numeric and categorical columns."""
        numeric_columns = map(self.get_column, numeric_names)
        return compute_row_digests(
            self.frame.height, numeric_columns, self.get_categories(categorical_names)
        )

    def take_rows(self, row_indices: Array, name: str | None = None) -> Self:
        sample = self.sample and self.sample.take_rows(row_indices)
        return replace(self, name=name or self.name, frame=self.frame[row_indices], sample=sample)

    def select_uniform_rows(self, row_indices: Array) -> Array:
        """Return `row_indices` without the extra rows that a sample has of rare classes."""
        if not self.sample:
            return row_indices
        return np.asarray(row_indices[self.sample.priorities[row_indices] <= self.sample.rate])

    def reduce_rows(self, max_row_count: int) -> Self:
        """Return the dataset with a sample of at most `max_row_count` rows."""
        assert self.sample
        row_indices, sample = self.sample.reduce_rows(self.frame[self.label], max_row_count)
        return replace(self, frame=self.frame[row_indices], sample=sample)

    @classmethod
    def concatenate(cls, datasets: Sequence[Self], name: str) -> Self:
        """Pool datasets whose columns have been checked against each other."""
        first = datasets[0]
        canonical_names: dict[str, str] = {}
        frames = []
        for dataset in datasets:
            columns = dataset.frame.columns
            names = {
                column: canonical_names.setdefault(normalize_column_name(column), column)
                for column in columns
            }
            frames.append(dataset.frame.rename(names | {dataset.label: first.label}))
        frame = pl.concat(frames, how="diagonal_relaxed")
        samples = [dataset.sample for dataset in datasets if dataset.sample]
        sample = RowSample.concatenate(samples) if samples else None
        if sample and len({part.rate for part in samples}) > 1:
            row_indices, sample = sample.reduce_rows(frame[first.label], sample.max_row_count)
            frame = frame[row_indices]
        return replace(first, name=name, frame=frame, sample=sample)

    @cached_property
    def _columns_by_key(self) -> dict[str, pl.Series]:
        return {normalize_column_name(column.name): column for column in self.frame}


def collect_datasets[Dataset: SiteDataset](
    datasets: Iterable[Dataset], is_pooled: bool
) -> list[Dataset]:
    """Consume `datasets`, and reduce the largest so that all together are within the row limit.

    Unless they will be pooled, each may retain a tenth of the limit, to set its own threshold.
    """
    collected: list[Dataset] = []
    for dataset in datasets:
        collected.append(dataset)
        if not dataset.sample:
            continue
        limit = dataset.sample.max_row_count
        cap = compute_row_cap([item.frame.height for item in collected], limit)
        cap = cap if is_pooled else max(cap, limit // 10)
        del dataset  # Frees its rows once they are replaced.
        for index in range(len(collected)):
            if collected[index].frame.height > cap:
                collected[index] = collected[index].reduce_rows(cap)
    return collected
