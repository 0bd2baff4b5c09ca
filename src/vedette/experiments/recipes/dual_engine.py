"""The dual-engine paper's tables: four networks on NSL-KDD, in FP32 and INT8."""

import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl
import torch

from vedette.config.settings import Settings, load_settings
from vedette.experiments import datasets
from vedette.experiments.recipes.registry import Recipe, ReproductionRow
from vedette.features.schema import Records
from vedette.federation.algorithms.learner import Learner
from vedette.federation.algorithms.neural_model import NeuralModel
from vedette.federation.dataset import SiteDataset
from vedette.federation.examples import Examples
from vedette.io.tables.layouts import LAYOUTS
from vedette.io.tables.table import Table, open_table
from vedette.progress import logger
from vedette.scoring.detector import Decisions, Detector
from vedette.scoring.metrics import ConfusionCounts, Metrics, compute_detailed_metrics
from vedette.section import Array, Section
from vedette.training.inputs import read_dataset
from vedette.training.simulation import Simulation

_TASKS = ("five_classes", "two_classes", "attack_or_not")


def run_recipe(recipe: Recipe) -> Iterator[ReproductionRow]:
    """Train each experiment's models on KDDTrain+, and evaluate them on KDDTest+."""
    files = datasets.find_dataset_files("nsl-kdd")
    dataset = read_dataset("train", files["train"], load_settings())
    for experiment in recipe["experiments"]:
        train_dataset = resample_families(dataset) if experiment.get("resample") else dataset
        for model in experiment["models"]:
            logger.warning(f"Training {model}.")
            options = recipe["settings"] | experiment.get("settings", {})
            settings = load_settings(model=model, **options)
            evaluator = PrecisionEvaluator(
                train_dataset, open_table(files["test"]), settings, recipe["threshold"]
            )
            notes = recipe["notes"] | experiment.get("notes", {})
            for row in _iter_rows(evaluator, experiment):
                yield row._replace(name=f"{model}, {row.name}", note=notes.get(row.metric, ""))


def resample_families(dataset: SiteDataset) -> SiteDataset:
    """Draw as many rows with replacement, so that each NSL-KDD family is equally probable."""
    families = dataset.frame[dataset.label].replace(LAYOUTS["nsl-kdd"].families)
    weights = 1 / families.to_frame().select(pl.len().over(families.name)).to_series().to_numpy()
    rng = np.random.default_rng(0)
    return dataset.take_rows(rng.choice(len(weights), len(weights), p=weights / weights.sum()))


def _iter_rows(evaluator: PrecisionEvaluator, experiment: Recipe) -> Iterator[ReproductionRow]:
    """Yield each measured metric and throughput, paired with the paper's value."""
    for task in _TASKS:
        for precision, paper_values in experiment.get(task, {}).items():
            metrics = evaluator.compute_metrics(precision, use_threshold=task == "attack_or_not")
            for metric, paper_value in paper_values.items():
                row = ReproductionRow(
                    f"{task.replace('_', ' ')}, {precision}", metric, metrics[metric], paper_value
                )
                yield row._replace(detail=metrics) if metric == "accuracy" else row
    for precision, paper_times in experiment.get("batch_ms", {}).items():
        for batch_size, milliseconds in paper_times.items():
            rate = int(batch_size) / evaluator.measure_batch_seconds(precision, int(batch_size))
            paper_rate = round(1000 * int(batch_size) / milliseconds)
            yield ReproductionRow(
                f"batch {batch_size}, {precision}", "flows_per_second", round(rate), paper_rate
            )


class PrecisionEvaluator:
    """Trains one network, and evaluates it on the test rows in FP32 and INT8."""

    def __init__(
        self, train_dataset: SiteDataset, test_table: Table, settings: Settings, threshold: float
    ) -> None:
        simulation = Simulation([train_dataset], settings)
        preparation = simulation.preparation
        trained = simulation.train_model()
        model = settings.create_model()
        assert trained.training_state
        assert isinstance(model, NeuralModel)
        self._model_file = model_file = trained.model_file
        self._weights = trained.training_state.best_parameters["weights"]
        self._learner = Learner(model, preparation.spec, settings.seed, "cpu")
        self._detector = Detector(model_file)
        assert self._detector.calibration
        self._detector.calibration = replace(self._detector.calibration, threshold=threshold)

        schema = model_file.schema
        labels = model_file.labels
        frame = pl.concat(
            test_table.iter_batches(
                schema.numeric_columns, [*schema.vocabularies, labels.label_column]
            )
        )
        self._inputs = model_file.encoder.encode(schema.convert_frame(frame))
        self._true_classes, self._class_names = labels.encode(frame[labels.label_column])
        row_indices = np.arange(frame.height)
        window_size = self._learner.network.window_size
        self._examples = Examples(self._inputs, self._true_classes, row_indices, window_size)

    def compute_metrics(self, precision: str, use_threshold: bool) -> Metrics:
        """Evaluate as the paper does: by argmax, or by thresholding the fused score."""
        logits, anomaly_scores = self._compute_outputs(precision)
        decisions = self._detector.classify_batch(logits, anomaly_scores)
        if use_threshold:
            alerts = Decisions(np.sign(decisions.prediction), decisions.score)
            counts = ConfusionCounts.from_decisions(
                np.sign(self._true_classes), ("normal", "attack"), alerts, 2
            )
        else:
            most_probable = Decisions(logits.argmax(axis=1))
            counts = ConfusionCounts.from_decisions(
                self._true_classes, self._class_names, most_probable, logits.shape[1]
            )
        metrics = compute_detailed_metrics(counts)
        for name, class_metrics in metrics["classes"].items():
            metrics |= {f"{name}_{metric}": value for metric, value in class_metrics.items()}
        return metrics | {"size_kb": self._compute_file_size(precision) / 1024}

    def measure_batch_seconds(self, precision: str, batch_size: int) -> float:
        """Return the single-threaded inference time for one batch."""
        history_length = self._examples.window_size - 1
        if precision == "INT8":
            rows = self._inputs.take_rows(slice(history_length + batch_size))
            batch = Records(*map(np.ascontiguousarray, rows))
            engine = self._detector.engine
            return _measure_min_seconds(lambda: engine.run_inference(batch, history_length))
        numeric_features, category_codes, _ = map(
            torch.from_numpy, self._examples.take_batch(np.arange(batch_size))
        )
        network = self._learner.load_weights(self._weights)
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with torch.no_grad():
                return _measure_min_seconds(lambda: network(numeric_features, category_codes))
        finally:
            torch.set_num_threads(thread_count)

    def _compute_outputs(self, precision: str) -> tuple[Array, Array]:
        """Return test logits and anomaly scores, from the INT8 engine or else from PyTorch."""
        if precision == "INT8":
            return self._detector.engine.run_inference(self._inputs)
        logits, anomaly_scores, _ = zip(
            *self._learner.iter_outputs(self._weights, self._examples), strict=True
        )
        return np.concatenate(logits), np.concatenate(anomaly_scores)

    def _compute_file_size(self, precision: str) -> int:
        parameters = self._model_file.parameters
        if precision == "FP32":
            arrays = self._learner.load_weights(self._weights).to_arrays()
            parameters = Section(parameters.metadata, arrays)
        return len(replace(self._model_file, parameters=parameters).to_bytes())


def _measure_min_seconds(function: Callable[[], object]) -> float:
    return min(timeit.repeat(function, number=5, repeat=5)) / 5
