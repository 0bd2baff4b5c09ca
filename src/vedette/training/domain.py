"""`DomainTraining`: the steps of a run that differ between data domains."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import polars as pl

from vedette.config.settings import Settings
from vedette.errors import ErrorCode, InputError
from vedette.extras import translate_import_errors
from vedette.features.encoders import Encoder
from vedette.features.labels import MISSING_LABEL_HINT, LabelSchema
from vedette.federation.coordinator import Federation
from vedette.federation.dataset import SiteDataset
from vedette.federation.host import SiteHost
from vedette.federation.model_family import AnomalyDetectorType, ModelSpec
from vedette.federation.network.certificates import TlsCredentials
from vedette.federation.network.policy import SitePolicy
from vedette.federation.query import Query
from vedette.federation.site import Site, SiteResources
from vedette.io.tables.table import DataSource
from vedette.progress import format_count
from vedette.scoring.domain import DOMAINS, DataDomain, find_source_domain, get_domain
from vedette.scoring.fusion import Fusion
from vedette.scoring.metrics import Metrics
from vedette.section import Array, Arrays
from vedette.storage.model_file import ModelFile
from vedette.training.feature_selection import FeatureSelection

if TYPE_CHECKING:
    from vedette.training.preparation import Preparation

type SiteDescriptions = Mapping[str, Mapping[str, Any]]
"""Each site's reply to `DESCRIBE`."""


class LabelAgreement(NamedTuple):
    """What the coordinator knows once the sites have agreed on the classes."""

    federation: Federation
    descriptions: SiteDescriptions
    labels: LabelSchema
    class_counts: Array
    """[buckets, classes], summed over the sites."""


class DomainTraining(ABC):
    site_type: ClassVar[type[Site]] = Site
    queries: ClassVar[tuple[Query, ...]] = ()
    """The domain's own queries, and its specializations of the common ones."""
    rejected_options: ClassVar[tuple[str, ...]]
    """The settings that do not apply to the domain."""
    needs_two_classes: ClassVar[bool] = True
    """False if the domain can train on normal rows alone."""
    has_absolute_scores: ClassVar[bool] = False
    """True if scores have a fixed scale, so that few rows must not lower the threshold."""

    def __init__(self, domain: DataDomain, start_time: float | None = None) -> None:
        """A domain of logs does not read the records before `start_time`."""
        self.domain, self.start_time = domain, start_time

    # Reading, at each site.

    def resolve_settings(self, settings: Settings) -> Settings:
        """Reject the options of other domains, and apply this domain's defaults."""
        self.domain.reject_options(settings.list_changed(self.rejected_options))
        return self.resolve_model(settings)

    def resolve_model(self, settings: Settings) -> Settings:
        """Apply the domain's default model, unless the user named one other than `auto`."""
        is_named = settings.model != "auto" and "model" in settings.model_fields_set
        if is_named or (default_model := self.select_default_model(settings)) == "auto":
            return settings
        resolved = settings.model_copy(update={"model": default_model})
        resolved.model_fields_set.discard("model")
        return resolved

    def select_default_model(self, settings: Settings) -> str:
        """Return the model family that `--model auto` selects."""
        return "dual-engine"

    @abstractmethod
    def check_source(self, source: DataSource, settings: Settings) -> None:
        """Raise `InputError` for a source that cannot be opened, without reading all of it."""

    def check_training_sources(self, sources: Sequence[DataSource], settings: Settings) -> None:
        """Raise `InputError` for a source of another domain, before any source is read."""
        for source in sources:
            self.check_source(source, settings)

    @abstractmethod
    def check_site_sources(self, sources: Sequence[DataSource], policy: SitePolicy) -> None:
        """Raise whatever `join` can detect in its sources before it connects."""

    @abstractmethod
    def open_dataset(self, name: str, source: DataSource, settings: Settings) -> SiteDataset: ...

    def check_datasets(self, datasets: Sequence[SiteDataset], settings: Settings) -> None:
        """Raise `InputError` for a fault that shows only in all the datasets together."""
        return

    def localize_simulated_models(
        self,
        shared: ModelFile,
        site_models: Mapping[str, ModelFile],
        datasets: Sequence[SiteDataset],
        settings: Settings,
    ) -> tuple[ModelFile, Mapping[str, ModelFile]]:
        """Add what never leaves a networked site. See `Site.localize_models`."""
        return shared, site_models

    def needs_label_option(self, source: DataSource) -> bool:
        """Return True if `source` cannot be trained on without `--label`."""
        return False

    def host_sites(self, datasets: Iterable[SiteDataset], settings: Settings) -> SiteHost:
        resources = SiteResources(settings)
        return SiteHost([self.site_type(dataset, resources) for dataset in datasets], self.queries)

    def configure_networked_site(
        self, site: Site, policy: SitePolicy, credentials: TlsCredentials | None
    ) -> None:
        """Give `site` what a simulated one lacks. A dry run has no `credentials`."""
        return

    # Preparing, at the coordinator.

    def check_networked_run(self, settings: Settings) -> None:
        """Raise `InputError` for settings that work only in a simulation."""
        return

    @abstractmethod
    def merge_labels(self, descriptions: SiteDescriptions, settings: Settings) -> LabelSchema: ...

    @abstractmethod
    def fit_features(self, agreement: LabelAgreement) -> FeatureSelection:
        """Have the sites split their rows and adopt a schema."""

    def create_encoder(self, agreement: LabelAgreement, features: FeatureSelection) -> Encoder:
        model, has_normal = agreement.federation.model, agreement.labels.has_normal_class
        return model.create_encoder(features.schema, features.distributions, has_normal)

    def complete_model(
        self, agreement: LabelAgreement, features: FeatureSelection, model_file: ModelFile
    ) -> ModelFile:
        """Add sections that the sites do not need in order to train."""
        return model_file

    def describe_data(self, preparation: Preparation) -> Iterator[str]:
        """Yield the first notes of a run."""
        yield preparation.describe_size()

    def describe_unlabeled_rows(self, row_count: int) -> str:
        """Return the note on the rows that training excludes because they have no class."""
        return f"Skipped {format_count(row_count, 'row')} with no label. {MISSING_LABEL_HINT}"

    # Calibrating and evaluating.

    def get_anomaly_detector(self, federation: Federation) -> AnomalyDetectorType | None:
        """Return how the run's model scores rows that resemble no known class."""
        return federation.model.anomaly_detector

    def fit_anomaly_detector(self, federation: Federation, spec: ModelSpec) -> Arrays:
        """Return the parameters to add to the trained network."""
        model = federation.model
        if (
            model.anomaly_detector != AnomalyDetectorType.SUBSPACE
            or not spec.model_file.labels.has_normal_class
        ):
            return {}
        moments = federation.protections.estimate_normal_moments(federation, spec.input_moments)
        return model.fit_anomaly_detector(moments)

    def list_fusions(
        self, federation: Federation, model_file: ModelFile, signals: Array
    ) -> list[Fusion]:
        """Return the score fusions to try, from the histograms of normal rows' two signals."""
        return federation.model.list_fusions(*signals)

    def fit_alert_thresholds(self, federation: Federation, model_file: ModelFile) -> ModelFile:
        """Set any threshold that follows the per-row one."""
        return model_file

    def add_shared_context(self, federation: Federation, model_file: ModelFile) -> ModelFile:
        """Return the finished global model, with anything else that the sites share."""
        return model_file

    def exchange_site_context(self, federation: Federation) -> Metrics:
        """Run the last queries, whose results only the sites retain, and return their metrics."""
        return {}

    def iter_test_features(
        self, model_file: ModelFile, test: DataSource
    ) -> Iterator[pl.DataFrame] | None:
        """Return the features of `--test`, to find training rows in it, or None to skip that."""
        return None


@cache
def get_domain_training(name: str) -> DomainTraining:
    domain = get_domain(name)
    with translate_import_errors():
        training: DomainTraining = resolve_name(domain.training)(domain)
    return training


def find_domain_training(sources: Sequence[DataSource], settings: Settings) -> DomainTraining:
    """Return the domain that an option selects, or else the one that the sources belong to."""
    for domain in map(get_domain, DOMAINS):
        if domain.selecting_option and getattr(settings, domain.selecting_option):
            return get_domain_training(domain.name)
    return get_domain_training(find_source_domain(sources).name)


def check_class_grouping(descriptions: SiteDescriptions, settings: Settings) -> None:
    """Reject `--classes family` for data whose classes have no known families."""
    if settings.classes == "family":
        label = next(iter(descriptions.values()))["label"]
        raise InputError(
            f"--classes family: no families are known for {label!r}. Use type or binary.",
            ErrorCode.CONFLICTING_OPTIONS,
        )
