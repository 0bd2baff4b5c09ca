"""Resolves a run's settings and sources. It imports no PyTorch, so that errors appear quickly."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vedette.config.settings import PATH_OPTIONS, Settings, load_settings
from vedette.errors import ErrorCode, InputError
from vedette.federation.dataset import SiteDataset, collect_datasets
from vedette.io.tables.table import DataSource, derive_site_names
from vedette.training.domain import DomainTraining, find_domain_training


class RunInputs(NamedTuple):
    domain: DomainTraining
    sources: list[DataSource]
    test: DataSource | None
    settings: Settings
    site_names: Sequence[str] = ()
    """Overrides the names that are derived from `sources`."""

    def read_datasets(self) -> list[SiteDataset]:
        datasets = read_datasets(self.domain, self.sources, self.settings, self.site_names)
        self.domain.check_datasets(datasets, self.settings)
        return datasets


def resolve_inputs(
    data: list[DataSource] | Mapping[str, DataSource],
    test: DataSource | None,
    config: str | os.PathLike[str] | None,
    **options: Any,
) -> RunInputs:
    """Resolve the training data, test data and settings from arguments and a config file."""
    site_names = list(data) if isinstance(data, Mapping) else []
    sources = list(data.values()) if isinstance(data, Mapping) else data
    if sources:  # The settings name the data only if its paths define the sites.
        paths = list(map(_to_absolute_path, sources))
        options["data"] = paths if all(paths) and not site_names else []
    config_path = None if config is None else Path(config).expanduser().absolute()
    settings = load_settings(config_path, **resolve_path_options(options | {"test": test}))
    sources = sources or list(settings.data)
    if not sources:
        raise InputError(
            "No data to train on. Specify a file or directory for each site.",
            ErrorCode.MISSING_OPTION,
        )
    test = settings.test if test is None else test
    domain = find_domain_training(sources, settings)
    domain.check_training_sources(sources, settings)
    settings = domain.resolve_settings(settings)
    if test is not None:  # Report a mistyped path before training.
        domain.check_source(test, settings)
    return RunInputs(domain, sources, test, settings, site_names)


def resolve_path_options(options: dict[str, Any]) -> dict[str, Any]:
    """Make path options absolute. A `backbone` that is a path becomes `backbone_path`."""
    options = dict(options)
    if (backbone := options.get("backbone")) is not None:
        name = str(backbone).removeprefix("timm/")
        is_path = Path(backbone).expanduser().exists() or not re.fullmatch(r"[\w.,-]+", name)
        options |= {"backbone": None, "backbone_path": backbone} if is_path else {"backbone": name}
    return options | {
        key: _to_absolute_path(options.get(key))
        for key in PATH_OPTIONS
        if key not in ("data", "verdicts")  # These are lists.
    }


def read_dataset(name: str, source: DataSource, settings: Settings) -> SiteDataset:
    """Read one source of any data domain."""
    domain = find_domain_training([source], settings)
    return domain.open_dataset(name, source, domain.resolve_settings(settings))


def read_datasets(
    domain: DomainTraining,
    sources: Sequence[DataSource],
    settings: Settings,
    site_names: Sequence[str] = (),
    is_pooled: bool = False,
) -> list[SiteDataset]:
    named_sources = zip(site_names or derive_site_names(sources), sources, strict=True)
    datasets = (domain.open_dataset(name, source, settings) for name, source in named_sources)
    return collect_datasets(datasets, is_pooled or bool(settings.sites or settings.site_column))


def _to_absolute_path(source: DataSource | None) -> str | None:
    if isinstance(source, str | os.PathLike) and source != "-":
        return str(Path(source).expanduser().absolute())
    return None
