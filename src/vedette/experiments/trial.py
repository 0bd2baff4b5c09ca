"""One seed of a comparison: local-only, federated and pooled training on the same split."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from vedette.api.model import Model
from vedette.api.run import Run
from vedette.api.simulation import audit_test_overlap, run_simulation, train_simulation
from vedette.config.settings import Settings
from vedette.errors import ErrorCode, InputError, VedetteError
from vedette.features.audit import describe_column_findings
from vedette.federation.dataset import SiteDataset
from vedette.federation.splits import Split
from vedette.io.tables.table import DataSource
from vedette.models.local_baseline import LOGISTIC, TREES
from vedette.progress import format_names, suppress_progress
from vedette.scoring.detector import Decisions
from vedette.scoring.metrics import (
    ConfusionCounts,
    Metrics,
    average_summary_metrics,
    compute_cross_site_metrics,
)
from vedette.training.partition import (
    merge_dataset_labels,
    repartition_datasets,
    split_off_test_rows,
)
from vedette.training.simulation import Simulation

_NO_PROTECTIONS = {"aggregate": "bounded", "secure_aggregation": False, "privacy_epsilon": None}
"""Overrides for the local-only and pooled baselines, which send nothing to a coordinator."""

_DATA_AUDIT_KEYS = ("left_out", "deciding_columns", "audit")


class ComparisonArm(NamedTuple):
    """One way of training. The field names and `training` values are stored in `metrics.json`."""

    model: str
    training: Literal["alone", "federated", "own copy", "pooled"]
    strategy: str | None = None


class ArmResult(NamedTuple):
    arm: ComparisonArm
    metrics: Metrics
    run: Run | None = None
    """Set if every site uses the same model."""


class _LocalResult(NamedTuple):
    model_name: str
    model: Model
    validation_accuracy: float


class ComparisonTrial:
    """One seed's sites, each with test rows that no model is trained on."""

    def __init__(
        self, datasets: Sequence[SiteDataset], test_source: DataSource | None, settings: Settings
    ) -> None:
        self._datasets = repartition_datasets(datasets, settings)
        if len(self._datasets) < 2:
            raise InputError(
                "compare requires at least two sites. Add --sites or --site-column.",
                ErrorCode.INSUFFICIENT_DATA,
            )
        self._labels = merge_dataset_labels(self._datasets, settings)
        self._train_datasets, self._test_datasets = split_off_test_rows(
            self._datasets, settings.with_overrides(**_NO_PROTECTIONS)
        )
        self._settings = settings.with_overrides(test_share=0)
        self._test_source = test_source
        self._local_results: dict[tuple[str, str], _LocalResult | VedetteError] = {}
        """By site name and model name."""
        self.notes: list[str] = []
        self.data_audit: Metrics = {}

    def run_arms(self, model_name: str, strategy_names: Sequence[str]) -> Iterator[ArmResult]:
        """Yield the local-only arm, each strategy's arms, and then the pooled arm."""
        settings = self._settings.with_overrides(model=model_name)
        baseline_settings = settings.with_overrides(**_NO_PROTECTIONS)
        pooled_run = self._train_pooled(baseline_settings)
        local_metrics: Metrics = {}
        if local_models := self._train_local(baseline_settings, pooled_run.metrics["left_out"]):
            local_metrics = self._evaluate_site_models(local_models)
            yield ArmResult(ComparisonArm(model_name, "alone"), local_metrics)
        for strategy in () if settings.requires_pooled_data() else strategy_names:
            arm_settings = settings.with_overrides(strategy=strategy)
            description = f"{model_name} with {strategy}"
            if run := self._try_train(self._train_datasets, arm_settings, description):
                metrics = _add_site_gains(self._evaluate_model(run.model), local_metrics)
                yield ArmResult(ComparisonArm(model_name, "federated", strategy), metrics, run)
                if settings.adapt:
                    metrics = _add_site_gains(self._evaluate_site_models(run.sites), local_metrics)
                    yield ArmResult(ComparisonArm(model_name, "own copy", strategy), metrics)
        pooled_metrics = self._evaluate_model(pooled_run.model)
        yield ArmResult(ComparisonArm(model_name, "pooled"), pooled_metrics, pooled_run)

    def _train_pooled(self, settings: Settings) -> Run:
        """Train on all sites' rows, and record that run's leakage audit."""
        with suppress_progress():
            dataset = self._train_datasets[0].concatenate(self._train_datasets, "pooled")
            run = run_simulation([dataset], settings)
            if self._test_source is not None:
                note_count = len(run.metrics["notes"])
                audit_test_overlap(run, self._datasets, self._test_source)
                self.notes += run.metrics["notes"][note_count:]
        self.data_audit = {key: run.metrics[key] for key in _DATA_AUDIT_KEYS}
        self.notes += describe_column_findings(
            run.metrics["left_out"], run.metrics["deciding_columns"]
        )
        return run

    def _train_local(
        self, settings: Settings, excluded_columns: Collection[str]
    ) -> dict[str, Model]:
        """Return each site's best model, without the columns that the pooled run excluded.

        A single site may have too few classes to detect label leakage itself.
        """
        selected = {}
        for dataset in self._train_datasets:
            ignore = [name for name in excluded_columns if name in dataset.frame]
            if result := self._select_local(dataset, settings.with_overrides(ignore=ignore)):
                selected[dataset.name] = result
        for model_name in (name for name in (LOGISTIC, TREES) if name != settings.model):
            if names := [name for name in selected if selected[name].model_name == model_name]:
                self.notes.append(
                    f"With seed {settings.seed}, validation rows selected {model_name} over "
                    f"{settings.model} as the local-only model of {format_names(names)}."
                )
        return {name: result.model for name, result in selected.items()}

    def _select_local(self, dataset: SiteDataset, settings: Settings) -> _LocalResult | None:
        """Return the most accurate on validation rows of `settings.model` and its alternatives."""
        candidates = {
            name: settings.with_overrides(model=name, strategy="fair") for name in (LOGISTIC, TREES)
        }
        results = []
        for model_name in dict.fromkeys([settings.model, *candidates]):
            if (key := (dataset.name, model_name)) not in self._local_results:
                self._local_results[key] = _train_alone(
                    dataset, settings if model_name == settings.model else candidates[model_name]
                )
            if isinstance(result := self._local_results[key], _LocalResult):
                results.append(result)
                if result.validation_accuracy == 1:
                    break
        if not results:
            error = self._local_results[dataset.name, settings.model]
            self.notes.append(
                f"No result for local-only {settings.model} at {dataset.name!r}. {error}"
            )
        return max(results, key=lambda result: result.validation_accuracy, default=None)

    def _try_train(
        self, datasets: Sequence[SiteDataset], settings: Settings, description: str
    ) -> Run | None:
        """Return the run, or add a note and return None if it fails."""
        try:
            with suppress_progress():
                return run_simulation(datasets, settings)
        except VedetteError as error:
            self.notes.append(f"No result for {description}. {error}")
            return None

    def _evaluate_model(self, model: Model) -> Metrics:
        return self._evaluate_site_models(dict.fromkeys(self._test_datasets, model))

    def _evaluate_site_models(self, models: Mapping[str, Model]) -> Metrics:
        """Evaluate each site's model on that site's test rows, and on the --test data."""
        counts = {
            name: self._count_decisions(models[name], dataset)
            for name, dataset in self._test_datasets.items()
            if name in models
        }
        metrics = compute_cross_site_metrics(counts)
        if self._test_source is not None:
            distinct_models = dict.fromkeys(models.values())
            metrics["test"] = average_summary_metrics(
                [model.evaluate(self._test_source) for model in distinct_models]
            )
        return metrics

    def _count_decisions(self, model: Model, dataset: SiteDataset) -> ConfusionCounts:
        """Score `dataset` with `model`, and count its predictions against the true classes."""
        true_classes, _ = self._labels.encode(dataset.frame[dataset.label])
        predictions = model.predict(dataset.frame)
        # A local-only model may have fewer classes, so its predictions are matched by name.
        predicted_classes, _ = self._labels.encode(predictions["prediction"])
        scores = predictions["score"].to_numpy() if "score" in predictions else None
        class_names = self._labels.classes
        return ConfusionCounts.from_decisions(
            true_classes, class_names, Decisions(predicted_classes, scores), len(class_names)
        )


def _train_alone(dataset: SiteDataset, settings: Settings) -> _LocalResult | VedetteError:
    try:
        with suppress_progress():
            simulation = Simulation([dataset], settings)
            model = train_simulation(simulation, [dataset]).model
    except VedetteError as error:
        return error
    site = simulation.host.sites[dataset.name]
    counts = site.count_predictions(model.model_file, Split.VALIDATION)
    return _LocalResult(settings.model, model, counts.correct_count / max(counts.row_count, 1))


def _add_site_gains(metrics: Metrics, local_metrics: Metrics) -> Metrics:
    """Add each site's accuracy gain over its local-only baseline to `metrics`, and return it."""
    for name, local_site in local_metrics.get("sites", {}).items():
        if local_site["rows"]:
            site = metrics["sites"][name]
            site["gain"] = site["accuracy"] - local_site["accuracy"]
    return metrics
