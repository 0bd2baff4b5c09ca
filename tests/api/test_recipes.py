"""The recipes' settings, preprocessing and notes."""

from itertools import product

import polars as pl
import pytest

from vedette.config.settings import load_settings
from vedette.experiments import datasets
from vedette.experiments.recipes import dual_engine, inception_attention
from vedette.experiments.recipes.registry import apply_overrides, read_recipe
from vedette.training.inputs import read_dataset


def test_resampling_balances_families_and_not_types():
    counts = {"normal": 2000, "neptune": 900, "smurf": 90, "rootkit": 10}
    labels = [label for label, count in counts.items() for _ in range(count)]
    frame = pl.DataFrame({"duration": range(len(labels)), "label": labels})
    dataset = read_dataset("train", frame, load_settings(label="label"))
    resampled = dual_engine.resample_families(dataset).frame
    expected = {"normal": 1000, "neptune": 909, "smurf": 91, "rootkit": 1000}
    assert dict(resampled["label"].value_counts().iter_rows()) == pytest.approx(expected, abs=80)


@pytest.mark.parametrize("overrides", [(), ("fallback",), ("full",), ("full", "fallback")])
def test_scaling_and_schedule_deviations_are_named_where_they_apply(overrides):
    recipe = read_recipe("inception-attention")
    scaling_deviation = recipe["fallback"]["settings"]["deviations"]["inputs"]
    for name in overrides:
        recipe = apply_overrides(recipe, recipe[name])
    for model, experiment in product(recipe["networks"], recipe["experiments"]):
        settings, deviations = inception_attention.resolve_experiment(recipe, model, experiment)
        is_min_max = settings.create_model().scaling == "min-max"
        assert is_min_max == ("fallback" not in overrides or "min-max" in experiment)
        assert (scaling_deviation in deviations) != is_min_max
        if settings.strategy == "fedavg":
            round_count = settings.create_strategy().rounds
            assert (round_count == 50) == ("full" in overrides)
            is_named = any(text.startswith(f"{round_count} ") for text in deviations)
            assert is_named == (round_count != 50)


def test_attention_cnn_learns_under_fedma_on_ton_iot_sample(data_dir, tmp_path, monkeypatch):
    path = datasets.find_dataset_files("ton-iot")["data"]
    (sample_path := tmp_path / "ton-iot" / path.name).parent.mkdir()
    pl.read_parquet(path).sample(1200, seed=0).write_parquet(sample_path)
    monkeypatch.setenv("VEDETTE_DATA", str(tmp_path))
    recipe = read_recipe("inception-attention")
    recipe = apply_overrides(recipe, recipe["fallback"]) | {"fallback": {}}
    fedma = recipe["experiments"]["FedMA, class weights"]
    recipe["experiments"] = {"FedMA": fedma | {"sites": 2, "rounds": 1}}
    del recipe["networks"]["inception"]
    accuracy_row, *_ = inception_attention.run_recipe(recipe)
    assert accuracy_row.ours > 60
    assert fedma["deviations"]["schedule"] in accuracy_row.note
