"""Training on flow logs: the baseline, the classifier's evidence, and the incident threshold."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import cast

from vedette.config.settings import IMAGERY_OPTIONS, TABLE_OPTIONS, Settings
from vedette.features.labels import NORMAL_CLASS_NAMES, LabelSchema, merge_labels
from vedette.features.schema import normalize_value
from vedette.federation import splits
from vedette.federation.coordinator import Federation
from vedette.federation.dataset import SiteDataset
from vedette.federation.host import SiteHost
from vedette.federation.model_family import AnomalyDetectorType, ModelSpec
from vedette.federation.network.certificates import TlsCredentials
from vedette.federation.network.policy import SitePolicy
from vedette.federation.protections.secure.identity import SiteIdentity
from vedette.federation.queries.preparation import SET_SCHEMA, SET_SPLITS
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.io.tables.table import DataSource
from vedette.progress import format_count, logger
from vedette.registry import MODELS
from vedette.scoring.fusion import Fusion
from vedette.scoring.metrics import Metrics
from vedette.section import Array, Arrays, Section
from vedette.storage.model_file import ModelFile
from vedette.traffic.detectors.baseline import BaselineLayout, TrafficBaseline
from vedette.traffic.detectors.trained_model import compute_incident_threshold
from vedette.traffic.features.extractor import create_flow_schema
from vedette.traffic.features.feature_sets import get_latest_feature_sets
from vedette.traffic.history import (
    LABEL_COLUMN,
    NORMAL_LABEL,
    check_label_file_matches,
    read_flow_history,
)
from vedette.traffic.logs.reader import is_flow_source
from vedette.traffic.prevalence.coordinator import count_domain_sites
from vedette.traffic.prevalence.site_domains import list_previous_models
from vedette.traffic.prevalence.table import MIN_SITE_COUNT
from vedette.traffic.ranking.candidate_models import BASELINE_LABELS, create_baseline_fusion
from vedette.traffic.ranking.queries import add_shared_verdicts
from vedette.traffic.ranking.stores import assign_stores, check_stores
from vedette.traffic.scorer import (
    DEFAULT_TRAFFIC_FALSE_ALARM_RATE,
    TrafficConfig,
    open_flow_log,
)
from vedette.traffic.site import (
    COUNT_PEAKS,
    REPLAY_FLOWS,
    SET_BASELINE,
    TRAFFIC_QUERIES,
    TrafficDataset,
    TrafficSite,
)
from vedette.traffic.triage.label_file import add_label_file_rules
from vedette.traffic.triage.rules import MODEL_RULES_SECTION
from vedette.training.domain import (
    DomainTraining,
    LabelAgreement,
    SiteDescriptions,
    check_class_grouping,
)
from vedette.training.feature_selection import FeatureSelection
from vedette.training.preparation import Preparation
from vedette.training.site_gain import MEASURE_GAIN
from vedette.training.statistics import aggregate_vocabularies

_DEFAULT_MODEL = "boosted-trees"
"""It needs no PyTorch."""
_TREE_STRATEGY_OPTIONS = {"rounds", "keep", "cap"}
"""A strategy's other options affect only a network."""
_NORMAL_ALIASES = dict.fromkeys(NORMAL_CLASS_NAMES, NORMAL_LABEL)


class TrafficTraining(DomainTraining):
    site_type = TrafficSite
    queries = (*TRAFFIC_QUERIES, MEASURE_GAIN)
    rejected_options = (*TABLE_OPTIONS, *IMAGERY_OPTIONS)
    needs_two_classes = False
    has_absolute_scores = True

    def resolve_settings(self, settings: Settings) -> Settings:
        if settings.previous_run:  # Report a wrong path before reading any logs.
            list_previous_models(settings.previous_run)
        check_stores(settings.verdicts)
        settings = super().resolve_settings(settings)
        return settings.with_defaults(false_alarm_rate=DEFAULT_TRAFFIC_FALSE_ALARM_RATE)

    def select_default_model(self, settings: Settings) -> str:
        network = super().select_default_model(settings)
        requires_network = (
            settings.list_changed(["local_epochs"])
            or settings.device == "cuda"
            or network in settings.options
            or settings.options.get(settings.strategy, {}).keys() - _TREE_STRATEGY_OPTIONS
            or settings.find_model_conflict(_DEFAULT_MODEL)
        )
        return network if requires_network else _DEFAULT_MODEL

    def check_source(self, source: DataSource, settings: Settings) -> None:
        if not is_flow_source(source):  # A stream must not be consumed here.
            open_flow_log(source)

    def check_site_sources(self, sources: Sequence[DataSource], policy: SitePolicy) -> None:
        check_stores(policy.verdicts)
        logs = [
            open_flow_log(source, in_time_order=False) for source in sources
        ]  # Sorting reads all.
        batches = chain.from_iterable(flow_log.iter_batches() for flow_log in logs)
        policy.check_batch_sizes(batch.height for batch in batches)

    def open_dataset(self, name: str, source: DataSource, settings: Settings) -> TrafficDataset:
        frame, (log_format,), sample, archive = read_flow_history(
            [source],
            settings.home_net,
            settings.labels,
            max_flow_count=settings.get_row_limit(),
            uses_windows=MODELS[settings.model].uses_windows,
            start_time=self.start_time,
        )
        return TrafficDataset(
            name,
            frame,
            LABEL_COLUMN,
            log_format,
            (source,),
            settings.home_net,
            sample=sample,
            archives=(archive,) if archive else (),
            start_time=self.start_time,
        )

    def host_sites(self, datasets: Iterable[SiteDataset], settings: Settings) -> SiteHost:
        host = super().host_sites(datasets, settings)
        sites = cast(list[TrafficSite], list(host.sites.values()))
        sources = {site.name: site.dataset.sources for site in sites}
        store_paths = assign_stores(settings.verdicts, sources)
        for site in sites:
            site.enable_ranking(store_paths[site.name])
        sites = [site for site in sites if not site.dataset.is_partition]
        if len(sites) >= MIN_SITE_COUNT:  # Only a simulation hosts several sites.
            for site, identity in zip(
                sites, SiteIdentity.create_simulated(len(sites)), strict=True
            ):
                site.enable_prevalence(identity, is_networked=False)
        return host

    def configure_networked_site(
        self, site: Site, policy: SitePolicy, credentials: TlsCredentials | None
    ) -> None:
        if not policy.prevalence:
            return
        if not credentials:
            logger.warning(
                "The masked sketch of this site's domains is not shown, because it requires the "
                "other sites. --no-prevalence withholds it."
            )
            return
        identity = SiteIdentity.load(credentials, policy.peers)
        cast(TrafficSite, site).enable_prevalence(identity, is_networked=True)

    def check_datasets(self, datasets: Sequence[SiteDataset], settings: Settings) -> None:
        check_label_file_matches([dataset.frame for dataset in datasets], settings.labels)

    def merge_labels(self, descriptions: SiteDescriptions, settings: Settings) -> LabelSchema:
        """Without a labeled attack at any site, the classes are `normal` and `anomaly`."""
        check_class_grouping(descriptions, settings)
        counts = [
            *(description["labels"] for description in descriptions.values()),
            {NORMAL_LABEL: 0},
        ]
        if all(normalize_value(name) in NORMAL_CLASS_NAMES for name in chain.from_iterable(counts)):
            return BASELINE_LABELS
        return merge_labels(
            LABEL_COLUMN, counts, NORMAL_LABEL, _NORMAL_ALIASES, settings.classes == "binary"
        )

    def fit_features(self, agreement: LabelAgreement) -> FeatureSelection:
        federation, descriptions, labels, class_counts = agreement
        settings = federation.settings
        federation.broadcast(
            SET_SPLITS, plan=splits.create_split_plan(class_counts, labels, settings)
        )
        schema = create_flow_schema(aggregate_vocabularies(federation, ["port"])["port"])
        federation.broadcast(SET_SCHEMA, schema=schema.to_section())
        peak_counts = federation.aggregate(COUNT_PEAKS)
        baseline = TrafficBaseline.fit(BaselineLayout.create_default(), peak_counts)
        outlier_counts = federation.aggregate(
            SET_BASELINE, baseline=Section({}, {"usual": baseline.levels})
        )
        config = TrafficConfig(
            log_format=next(iter(descriptions.values()))["flows"],
            home_net=list(settings.home_net),
            feature_sets=get_latest_feature_sets(),
            baseline=baseline,
            alerts_per_day=settings.alerts_per_day,
        )
        return FeatureSelection.from_schema(federation, schema)._replace(
            model_sections={"traffic": config.to_section()},
            outlier_count=int(outlier_counts["suspects"][0]),
        )

    def describe_data(self, preparation: Preparation) -> Iterator[str]:
        # Two sites send no count of a rare class, but they name it.
        has_named_attack = preparation.spec.model_file.labels.classes != BASELINE_LABELS.classes
        if has_named_attack or preparation.count_rows_by_class(Split.TRAIN)[1:].any():
            yield from super().describe_data(preparation)
        else:
            yield (
                f"{preparation.input_row_count:,} flows at "
                f"{format_count(len(preparation.site_epochs), 'site')}. "
                "With no labeled attack, the model learns a baseline of normal traffic."
            )
        if preparation.outlier_count:
            yield (
                f"Excluded {preparation.outlier_count:,} outlier flows from the baseline. "
                "To silence their incidents, use --labels or `vedette verdict`."
            )

    def describe_unlabeled_rows(self, row_count: int) -> str:
        return (
            f"Excluded {format_count(row_count, 'flow')} labeled Unknown, Background or not at "
            "all. In a mostly labeled log, such flows are not assumed to be normal. They still "
            "count toward the features of other flows."
        )

    def get_anomaly_detector(self, federation: Federation) -> AnomalyDetectorType | None:
        """The default model has the baseline, so it needs no labeled attack."""
        if federation.settings.model == _DEFAULT_MODEL:
            return AnomalyDetectorType.SUBSPACE
        return super().get_anomaly_detector(federation)

    def fit_anomaly_detector(self, federation: Federation, spec: ModelSpec) -> Arrays:
        """The baseline replaces the subspace."""
        return {}

    def list_fusions(
        self, federation: Federation, model_file: ModelFile, signals: Array
    ) -> list[Fusion]:
        if self.get_anomaly_detector(federation) != AnomalyDetectorType.SUBSPACE:
            return super().list_fusions(federation, model_file, signals)
        return [create_baseline_fusion(signals[0] if model_file.parameters.arrays else None)]

    def fit_alert_thresholds(self, federation: Federation, model_file: ModelFile) -> ModelFile:
        config = TrafficConfig.from_model_file(model_file)
        replay_counts = federation.aggregate(REPLAY_FLOWS, **model_file.to_sections())
        threshold = compute_incident_threshold(replay_counts, config.alerts_per_day)
        return replace(config, incident_threshold=threshold).store_in(model_file)

    def add_shared_context(self, federation: Federation, model_file: ModelFile) -> ModelFile:
        return add_shared_verdicts(federation, model_file)

    def exchange_site_context(self, federation: Federation) -> Metrics:
        if not (site_names := count_domain_sites(federation.send, federation.site_names)):
            return {}
        logger.warning(
            f"Counted external domains across {format_count(len(site_names), 'site')}. Only each "
            "site's own model has the result."
        )
        return {"prevalence": {"sites": site_names}}

    def localize_simulated_models(
        self,
        shared: ModelFile,
        site_models: Mapping[str, ModelFile],
        datasets: Sequence[SiteDataset],
        settings: Settings,
    ) -> tuple[ModelFile, Mapping[str, ModelFile]]:
        """A site's model gets the rules from its own logs. They hold addresses and domains, so
        the shared model gets them only if there is no other site.
        """
        sources = {dataset.name: cast(TrafficDataset, dataset).sources for dataset in datasets}
        if len(distinct_sources := set(map(tuple, sources.values()))) == 1:
            shared = add_label_file_rules(shared, distinct_sources.pop(), settings.labels)
            rules = shared.extra_sections.get(MODEL_RULES_SECTION)
            sections = {MODEL_RULES_SECTION: rules} if rules else {}
            return shared, {
                name: own.with_sections(**sections) for name, own in site_models.items()
            }
        return shared, {
            name: add_label_file_rules(model_file, sources[name], settings.labels)
            for name, model_file in site_models.items()
        }
