"""The InceptionTime and attention CNN paper: two networks, centralized and federated."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import torch

from vedette.config.settings import Settings, load_settings
from vedette.errors import InputError
from vedette.experiments import datasets
from vedette.experiments.recipes.paper_metrics import (
    compute_classifier_metrics,
    compute_macro_average,
)
from vedette.experiments.recipes.registry import Recipe, ReproductionRow, apply_overrides
from vedette.federation.algorithms.learner import Learner
from vedette.federation.algorithms.neural_model import NeuralModel
from vedette.federation.dataset import SiteDataset
from vedette.federation.splits import Split
from vedette.progress import logger
from vedette.scoring.metrics import Metrics
from vedette.training.inputs import read_dataset
from vedette.training.partition import repartition_datasets
from vedette.training.simulation import Simulation

_FALLBACK_NOTE = "TON_IoT replaces Edge-IIoTset"


def run_recipe(recipe: Recipe) -> Iterator[ReproductionRow]:
    """Train each network in each experiment, on Edge-IIoTset if available or else on TON_IoT."""
    try:
        path = datasets.find_dataset_files("edge-iiotset")["data"]
        note = "Edge-IIoTset"
        paper_values = recipe["paper"]
    except InputError as error:
        logger.warning(f"{_FALLBACK_NOTE}, so there are no values to compare with. {error}")
        path = datasets.find_dataset_files("ton-iot")["data"]
        note = _FALLBACK_NOTE
        paper_values = {}
        recipe = apply_overrides(recipe, recipe["fallback"])
    deduplication_settings = load_settings(
        classes=recipe["settings"]["classes"], sites=1, drop_duplicates=True
    )
    (dataset,) = repartition_datasets(
        [read_dataset("all", path, deduplication_settings)], deduplication_settings
    )
    if recipe["row_count"]:
        dataset = _sample_stratified(dataset, recipe["row_count"], recipe["min_rows_per_class"])
    note += f": {dataset.frame.height:,} rows, FP32, macro averages."
    for model, experiment in product(recipe["networks"], recipe["experiments"]):
        name = f"{model}, {experiment}"
        logger.warning(f"Training {name}.")
        settings, deviations = resolve_experiment(recipe, model, experiment)
        metrics = _train_and_evaluate(dataset, settings)
        accuracy_note = " ".join([note, "Deviations from the paper:", *deviations])
        yield ReproductionRow(
            name, "accuracy", metrics["accuracy"], paper_values.get(name), accuracy_note, metrics
        )
        for metric in ("precision", "recall", "f1"):
            yield ReproductionRow(name, metric, compute_macro_average(metrics, metric), None, note)
        yield ReproductionRow(name, "loss", metrics["loss"], None, note)


def resolve_experiment(recipe: Recipe, model: str, experiment: str) -> tuple[Settings, list[str]]:
    """Return one run's settings, and a sentence for each way that they differ from the paper's."""
    options = apply_overrides(recipe["settings"], recipe["networks"][model])
    options = apply_overrides(options, recipe["experiments"][experiment])
    deviations = list(filter(None, options.pop("deviations").values()))
    return load_settings(model=model, **options), deviations


def _sample_stratified(
    dataset: SiteDataset, row_count: int, min_rows_per_class: int
) -> SiteDataset:
    """Sample about `row_count` rows by class, with `min_rows_per_class` of each if available."""
    rng = np.random.default_rng(0)
    labels = dataset.frame[dataset.label].rank("dense").to_numpy()
    selected_indices = []
    for label in np.unique(labels):
        class_indices = rng.permutation(np.flatnonzero(labels == label))
        selected_indices.append(
            class_indices[
                : max(round(row_count * len(class_indices) / len(labels)), min_rows_per_class)
            ]
        )
    return dataset.take_rows(rng.permutation(np.concatenate(selected_indices)))


def _train_and_evaluate(dataset: SiteDataset, settings: Settings) -> Metrics:
    """Evaluate as the paper does: by argmax, on the rows that selected the round."""
    simulation = Simulation(repartition_datasets([dataset], settings), settings)
    model = settings.create_model()
    preparation = simulation.preparation
    assert isinstance(model, NeuralModel)
    learner = Learner(model, preparation.spec, settings.seed, settings.device)
    parameters = simulation.run_rounds().best_parameters
    learner = learner.with_stored_widths(parameters)
    batches = [
        batch
        for site in simulation.host.sites.values()
        for batch in learner.iter_outputs(
            parameters["weights"], site.get_examples(Split.VALIDATION)
        )
    ]
    logits, _, true_classes = (torch.cat(tensors).cpu() for tensors in zip(*batches, strict=True))
    metrics = compute_classifier_metrics(
        true_classes.numpy(), logits.numpy(), preparation.spec.model_file.labels.classes
    )
    return metrics | {"loss": torch.nn.functional.cross_entropy(logits, true_classes).item()}
