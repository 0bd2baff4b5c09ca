"""The SHFF paper's table: three methods with five ranges of local epochs, on the Vehicle data."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from vedette.config.settings import Settings, load_settings
from vedette.experiments import datasets
from vedette.experiments.recipes.registry import Recipe, ReproductionRow
from vedette.federation.algorithms.gradient import TRAIN
from vedette.federation.dataset import SiteDataset
from vedette.federation.host import SiteHost
from vedette.federation.query import Query, Replies
from vedette.federation.splits import Split
from vedette.federation.transport import TransportDecorator
from vedette.progress import show_progress_bar, suppress_progress
from vedette.scoring.metrics import Metrics
from vedette.section import Sections
from vedette.training.inputs import read_dataset
from vedette.training.partition import repartition_datasets
from vedette.training.simulation import Simulation

_METRIC_NAMES = ("accuracy", "worst_tenth", "best_tenth", "variance")
_FIRST_ROUND_SEED = 4


def run_recipe(recipe: Recipe) -> Iterator[ReproductionRow]:
    """Run each method in each experiment, and yield its mean metrics over the shuffles."""
    methods = {
        name: recipe["shared_options"] | method_options
        for name, method_options in recipe["methods"].items()
    }
    options = recipe["settings"]["options"] | methods
    base_settings = load_settings(**recipe["settings"] | {"options": options})
    vehicle = read_dataset("vehicle", datasets.find_dataset_files("vehicle")["data"], base_settings)
    sensors = list(map(_standardize_columns, repartition_datasets([vehicle], base_settings)))
    experiments = recipe["experiments"]
    seeds = range(recipe["shuffles"])
    with show_progress_bar("Reproducing", len(experiments), "experiments") as update_progress:
        for completed_count, experiment in enumerate(experiments, 1):
            settings = base_settings.with_overrides(local_epochs=experiment["local_epochs"])
            resample_sites = experiment.get("resample_sites", False)
            for method in methods:
                method_settings = settings.with_overrides(strategy=method)
                with suppress_progress():
                    runs = [
                        _run_shuffle(
                            sensors, method_settings.with_overrides(seed=seed), resample_sites
                        )
                        for seed in seeds
                    ]
                yield from _iter_rows(recipe, experiment, method, runs)
            update_progress(completed_count)


def _iter_rows(
    recipe: Recipe, experiment: Recipe, method: str, runs: list[Metrics]
) -> Iterator[ReproductionRow]:
    """Yield each metric's mean over `runs`, paired with the paper's value for `method`."""
    paper_values = experiment.get("paper", {}).get(method, [None] * len(_METRIC_NAMES))
    notes = recipe["notes"] | experiment.get("notes", {}).get(method, {})
    for metric, paper_value in zip(_METRIC_NAMES, paper_values, strict=True):
        values = [metrics[metric] for metrics in runs]
        note = f"± {np.std(values):.1f} over {len(values)} shuffles. {notes.get(metric, '')}"
        yield ReproductionRow(
            f"{experiment['name']}, {method}",
            metric,
            float(np.mean(values)),
            paper_value,
            note.strip(),
        )


def _run_shuffle(
    sensors: Sequence[SiteDataset], settings: Settings, resample_sites: bool
) -> Metrics:
    """Train on the split of the sensors' rows that `settings.seed` determines."""
    simulation = Simulation(
        sensors, settings, decorate=None if resample_sites else ReferenceSamplingTransport
    )
    held_out: Metrics = simulation.train_model(measures_gain=False).metrics["held_out"]
    return dict(held_out | held_out["fairness"])


class ReferenceSamplingTransport(TransportDecorator):
    """Trains the sensors that q-FedAvg's code would select in each round.

    That code seeds NumPy from the round number alone, so all its shuffles select the same sensors.
    """

    def __init__(self, host: SiteHost) -> None:
        super().__init__(host)
        self._sites = host.sites

    def send(
        self, query: Query, sections: Sections, site_names: Sequence[str] | None = None
    ) -> Replies:
        if query.name == TRAIN.name:
            row_counts = {
                name: len(site.get_row_indices(Split.TRAIN)) for name, site in self._sites.items()
            }
            strategy = next(iter(self._sites.values())).resources.strategy
            round_number = sections["brief"].metadata["number"]
            rng = np.random.RandomState(_FIRST_ROUND_SEED + round_number - 1)
            site_names = strategy.choose(row_counts, rng)  # type: ignore[arg-type]
        return super().send(query, sections, site_names)


def _standardize_columns(sensor: SiteDataset) -> SiteDataset:
    """Z-score each numeric column within one sensor."""
    columns = pl.col(pl.Float64)
    scaled = ((columns - columns.mean()) / columns.std()).fill_nan(0)
    return replace(sensor, frame=sensor.frame.with_columns(scaled))
