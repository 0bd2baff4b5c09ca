"""The local constraints of a site, which the coordinator cannot override."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Literal

from pydantic import Field

from vedette.config.groups import CidrList, PathList
from vedette.config.options import BaseOptions
from vedette.config.settings import NameList, Settings
from vedette.errors import PolicyError
from vedette.features.identifiers import contains_address, detect_identifier_type
from vedette.features.labels import count_labels
from vedette.features.schema import (
    MIN_ROWS_TO_DISCLOSE,
    MIN_ROWS_TO_JOIN,
    count_values,
    normalize_value,
)
from vedette.federation.dataset import SiteDataset
from vedette.io.normalization import normalize_column_name
from vedette.io.tables.exclusions import ExclusionReason

_MAX_RARE_CLASS_COUNT = 10


class SitePolicy(BaseOptions):
    """The options of `vedette join`."""

    label: str | None = None
    group_column: str | None = None
    ignore: NameList = ()
    min_rows: int = Field(MIN_ROWS_TO_JOIN, ge=2 * MIN_ROWS_TO_DISCLOSE)
    secure_aggregation: bool = False
    privacy_epsilon: float | None = Field(None, gt=0)
    privacy_delta: float = Field(1e-6, gt=0, lt=1)
    privacy_ledger: str | None = None
    prevalence: bool = True
    peers: str | None = None

    labels: str | None = None
    previous_run: str | None = None
    verdicts: PathList = ()
    home_net: CidrList = ()
    polygons: str | None = None
    backbone_path: str | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"

    def resolve_settings(self, requested: Settings) -> Settings:
        """Validate the coordinator's settings, and return them with the site's overrides."""
        if self.secure_aggregation and not requested.secure_aggregation:
            raise PolicyError(
                "The site requires --secure-aggregation, but the run does not use it."
            )
        epsilon = self.privacy_epsilon
        delta = self.privacy_delta
        if epsilon and not (0 < (requested.privacy_epsilon or 0) <= epsilon):
            raise PolicyError(
                f"The site requires a run with --privacy-epsilon {epsilon:g} or less."
            )
        if epsilon and requested.privacy_delta > delta:
            raise PolicyError(f"The site requires a run with --privacy-delta {delta:g} or less.")
        if (
            self.label
            and requested.label
            and normalize_column_name(self.label) != normalize_column_name(requested.label)
        ):
            raise PolicyError(
                f"The site's --label is {self.label!r}, but the run's is {requested.label!r}."
            )
        self.check_not_ignored(
            filter(None, [requested.label, requested.group_column, requested.time_column])
        )
        return self.apply_overrides(requested)

    def apply_overrides(self, requested: Settings) -> Settings:
        """Return `requested` with the site's own columns, paths and device."""
        return requested.with_overrides(
            label=self.label or requested.label,
            ignore=(*requested.ignore, *self.ignore),
            labels=self.labels,
            previous_run=self.previous_run,
            verdicts=self.verdicts,
            polygons=self.polygons,
            backbone_path=self.backbone_path,
            home_net=self.home_net or requested.home_net,
            device=self.device,
        )

    def check_not_ignored(self, columns: Iterable[str]) -> None:
        ignored = set(map(normalize_column_name, self.ignore))
        for name in columns:
            if normalize_column_name(name) in ignored:
                raise PolicyError(
                    f"The run requires column {name!r}, which is in the site's --ignore."
                )

    def check_row_count(self, row_count: int) -> None:
        if row_count < self.min_rows:
            raise PolicyError(
                f"The site has fewer than {self.min_rows:,} usable rows (--min-rows), so its "
                "statistics could disclose individual rows. Join with more data."
            )

    def check_batch_sizes(self, row_counts: Iterable[int]) -> None:
        """Apply `check_row_count` to the sum of `row_counts`, consuming as few as necessary."""
        totals = accumulate(row_counts)
        self.check_row_count(next((total for total in totals if total >= self.min_rows), 0))

    def check_label(self, dataset: SiteDataset) -> None:
        """Reject a label column with identifying values: even rare class names are sent."""
        self.check_not_ignored([dataset.label])
        if self.label or dataset.has_known_label:
            return
        column = dataset.frame[dataset.label]
        counts = count_labels(column)
        rare_count = sum(count < MIN_ROWS_TO_DISCLOSE for count in counts.values())
        is_identifying = detect_identifier_type(column) or any(map(contains_address, counts))
        if is_identifying or rare_count > min(_MAX_RARE_CLASS_COUNT, len(counts) - rare_count + 1):
            raise PolicyError(
                f"The run's label column {dataset.label!r} contains identifiers or rare values, "
                "which would be sent. To allow that, join with the same --label."
            )

    def check_group_column(self, dataset: SiteDataset, column_name: str | None) -> None:
        """Reject identifying groups: counts by group hash are open to a dictionary attack."""
        if (
            not column_name
            or dataset.has_generated_groups
            or normalize_column_name(column_name) == normalize_column_name(self.group_column or "")
        ):
            return
        column = dataset.get_column(column_name)
        counts = count_values(column, normalize_value)
        has_addresses = detect_identifier_type(column) == ExclusionReason.ADDRESS or any(
            map(contains_address, counts)
        )
        if has_addresses or min(counts.values()) < MIN_ROWS_TO_DISCLOSE:
            raise PolicyError(
                f"The run's --group-column {column_name!r} contains addresses or rare values, "
                "which the coordinator could infer from their counts. To allow that, join with "
                "the same --group-column."
            )
