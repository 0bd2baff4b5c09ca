"""A networked site's data files, cached while the settings are unchanged."""

from collections.abc import Sequence

import polars as pl

from vedette.config.settings import Settings, load_settings
from vedette.errors import ErrorCode, InputError
from vedette.features.identifiers import detect_identifier_type
from vedette.federation.dataset import SiteDataset
from vedette.federation.host import SiteHost
from vedette.federation.network.certificates import TlsCredentials
from vedette.federation.network.policy import SitePolicy
from vedette.federation.protections.registry import create_protections
from vedette.federation.protections.secure.identity import SiteIdentity, load_peer_keys
from vedette.federation.protections.secure.masker import Masker
from vedette.federation.site import Site
from vedette.io.normalization import normalize_column_name
from vedette.io.tables.exclusions import ExclusionReason
from vedette.io.tables.table import DataSource
from vedette.training.domain import find_domain_training
from vedette.training.inputs import read_datasets
from vedette.training.partition import pool_datasets


class LocalSiteSource:
    """Implements the responder's `SiteSource`."""

    def __init__(
        self,
        name: str,
        sources: Sequence[DataSource],
        policy: SitePolicy,
        credentials: TlsCredentials | None = None,
        start_time: float | None = None,
    ) -> None:
        """Raise now for any fault that can be detected without the coordinator."""
        if not sources or any(isinstance(source, str) and source == "-" for source in sources):
            raise InputError(
                "Specify the site's files or directories. A stream cannot be reread.",
                ErrorCode.MISSING_OPTION,
            )
        self.name, self.policy, self._sources = name, policy, sources
        self._credentials = credentials
        self.site: Site | None = None
        """The site of the latest connection."""
        self._cached: tuple[Settings, SiteDataset] | None = None
        local_settings = policy.apply_overrides(load_settings())
        training = find_domain_training(sources, local_settings)
        self.domain, self.training = training.domain, type(training)(training.domain, start_time)
        self.training.resolve_settings(local_settings)
        if policy.peers:
            load_peer_keys(policy.peers)
        self.training.check_site_sources(sources, policy)

    def host_site(self, settings: Settings) -> SiteHost:
        # Only validates. A default that the coordinator lacks would make the two ends disagree.
        self.training.resolve_settings(settings)
        dataset = self.read_dataset(settings)
        host = self.training.host_sites([dataset], _remove_kept_addresses(settings, dataset))
        self.site = site = host.sites[self.name]
        site.is_networked = True
        if self._credentials:
            identity = SiteIdentity.load(self._credentials, self.policy.peers)
            site.get_extension(Masker).identity = identity
        self.training.configure_networked_site(site, self.policy, self._credentials)
        return host

    def read_dataset(self, settings: Settings) -> SiteDataset:
        if self._cached is None or self._cached[0] != settings:
            datasets = read_datasets(self.training, self._sources, settings, is_pooled=True)
            # The coordinator's --ignore and --keep may name columns that this site lacks.
            self._cached = settings, pool_datasets(datasets, self.name, settings, check_names=False)
        dataset = self._cached[1]
        self.policy.check_label(dataset)
        self.policy.check_group_column(dataset, settings.group_column)
        self.policy.check_row_count(dataset.frame[dataset.label].count())
        return dataset


def _remove_kept_addresses(settings: Settings, dataset: SiteDataset) -> Settings:
    """The coordinator's --keep may restore a port or a time, but never an address.

    The site's description discloses the result. Under differential privacy it must not depend on
    any row, so only the column's name decides.
    """
    frame = dataset.frame.clear() if create_protections(settings).adds_noise else dataset.frame
    retained_keys = set(map(normalize_column_name, settings.keep))
    address_keys = {
        key
        for column in frame
        if (key := normalize_column_name(column.name)) in retained_keys and _holds_addresses(column)
    }
    return settings.with_overrides(
        keep=[name for name in settings.keep if normalize_column_name(name) not in address_keys]
    )


def _holds_addresses(column: pl.Series) -> bool:
    """Also test the values without the column's name, which may suggest an id or a time."""
    return ExclusionReason.ADDRESS in (
        detect_identifier_type(column),
        detect_identifier_type(column.alias("")),
    )
