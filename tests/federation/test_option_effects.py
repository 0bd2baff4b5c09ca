"""Every option that a strategy or a model accepts changes the result, on synthetic flows."""

import tomllib
from functools import cache

import pytest
import tomli_w
from table_fixtures import create_flow_table, create_simulation, train_table_run

import vedette
from vedette.config.settings import load_settings
from vedette.federation.algorithms.neural_model import NeuralModel
from vedette.registry import MODELS, STRATEGIES
from vedette.storage import container

TABLE = create_flow_table(150)
STRATEGY_VALUES = {
    "rounds": 3,
    "fraction": 1.0,
    "sampling": "size",
    "batch_size": 7,
    "optimizer": "adam",
    "learning_rate": 0.02,
    "halve_every": 1,
    "weight_decay": 0.5,
    "clip": 0.01,
    "summed_loss": True,
    "validate_every": 2,
    "mu": 1.0,
    "server_learning_rate": 0.2,
    "beta1": 0.1,
    "beta2": 0.1,
    "tau": 1.0,
    "q": 3.0,
    "theta": 3.0,
    "max_sites": 1,
    "server_weight_decay": 5.0,
    "cap": 1.0,
    "shrink": True,
    "first_epochs": 1,
    "retrain_epochs": 1,
    "fine_tune_epochs": 1,
    "gamma": 1e9,
    "sigma": 1e-3,
    "sigma0": 1e-3,
}
MODEL_VALUES = {
    "class_weight_power": 0.0,
    "hidden": [8],
    "ramps": 16,
    "rank": 2,
    "ridge": 0.5,
    "focal_gamma": 0.0,
    "reconstruction_weight": 5.0,
    "beta": 0.9,
    "scaling": "min-max",
    "depth": 6,
    "narrow_width": 2,
    "pool_width": 5,
    "batch_norm_share": 0.5,
    "max_keys": 2,
    "trees": 2,
    "leaves": 2,
    "learning_rate": 0.5,
    "regularization": 5.0,
    "smoothing": 1.0,
    "neighbors": 1,
    "trees_per_round": 1,
    "l2": 0.5,
    "bins": 4,
    "column_fraction": 1.0,
    "exact_search": True,
}
SHFF_BASELINE = {"theta": 2.0, "alpha": 0.0, "beta": 0.0, "gamma": 1.0}
TESTED_ELSEWHERE = {
    "keep",  # Read by the round loop, whatever the strategy.
    "matrix_gain",  # Requires over 8,000 rows: test_strategies.py.
    *("search", "grid", "folds"),  # tests/models/test_classic.py.
    *("early_stopping_rounds", "secure_sum"),  # tests/models/test_boosted_trees.py.
}


@cache
def get_result(kind, name, options_toml=""):
    options = tomllib.loads(options_toml)
    if kind == "model":
        simulation = create_simulation(
            TABLE, model=name, rounds=2, adapt=False, options={name: options}
        )
        result = simulation.train_model()
        return result.model_file.to_bytes(), result.training_state and result.training_state.history
    baseline = {"rounds": 4, "fraction": 0.5} | (SHFF_BASELINE if name == "shff" else {})
    settings = {"model": "mlp", "sites": 4, "split": "dirichlet:2", "aggregate": "mean"}
    settings["options"] = {name: baseline | options, "mlp": {"hidden": [8]}}
    state = create_simulation(TABLE, strategy=name, **settings).run_rounds()
    return state.best_parameters["weights"].tobytes(), state.history


def list_changes(kind, name):
    """One change for each option, except those that permit a single value."""
    owner = (STRATEGIES if kind == "strategy" else MODELS)[name]
    values = dict(STRATEGY_VALUES if kind == "strategy" else MODEL_VALUES)
    if kind == "strategy":
        values["weighting"] = "uniform" if owner().weighting == "size" else "size"
    elif not issubclass(owner, NeuralModel):
        values["depth"] = 1
    for option, schema in owner.model_json_schema()["properties"].items():
        if name == "shff" and option in ("alpha", "beta", "gamma"):  # They sum to 1.
            yield {"gamma": 0.0, "alpha" if option == "gamma" else option: 1.0}
        elif option not in TESTED_ELSEWHERE and "const" not in schema:
            yield {option: values[option]}


@pytest.mark.parametrize(
    ("kind", "name"),
    [*(("strategy", n) for n in STRATEGIES), *(("model", n) for n in MODELS if n != "auto")],
)
def test_every_accepted_option_changes_the_result(kind, name):
    baseline = get_result(kind, name)
    assert get_result(kind, name, "# The same options.") == baseline
    changes = list_changes(kind, name)
    assert [c for c in changes if get_result(kind, name, tomli_w.dumps(c)) == baseline] == []


@pytest.mark.parametrize(
    ("settings", "identifier"),
    [
        ({"options": {"fair": {"halve_every": 2}}}, "fair.halve_every"),
        ({"options": {"fair": {"summed_loss": True}}}, "fair.summed_loss"),
        ({"strategy": "fedma", "options": {"fedma": {"weighting": "uniform"}}}, "fedma.weighting"),
        ({"privacy_epsilon": 8, "options": {"fair": {"clip": 3}}}, "fair.clip"),
        ({"model": "knn", "options": {"knn": {"folds": 3}}}, "folds"),
    ],
)
def test_option_without_effect_is_rejected(settings, identifier):
    with pytest.raises(vedette.InputError, match=identifier):
        load_settings(**settings)


@pytest.mark.parametrize(
    ("strategy", "settings", "ignored"),
    [
        ("fair", {}, {"halve_every": 1, "summed_loss": True}),
        ("fair", {"privacy_epsilon": 50}, {"summed_loss": False, "cap": 3.0}),
        ("fedma", {}, {"weighting": "uniform"}),
    ],
)
def test_stored_run_with_ignored_options_repeats_and_resumes(tmp_path, strategy, settings, ignored):
    rows, stored_directory = create_flow_table(6000 if settings else 300), tmp_path / "stored"
    original = train_table_run(
        rows, stored_directory, strategy=strategy, model="mlp", rounds=2, **settings
    )
    config = tomllib.loads((stored_directory / "config.toml").read_text())
    del config["format"]  # Releases that stored ignored options wrote no format version.
    config["options"][strategy] |= ignored
    (config_path := tmp_path / "config.toml").write_text(tomli_w.dumps(config))
    checkpoint_path = stored_directory / "checkpoint/latest.safetensors"
    sections = container.read_container("checkpoint", checkpoint_path)
    del sections["settings"].metadata["format"]
    sections["settings"].metadata.update({f"options.{strategy}.{k}": v for k, v in ignored.items()})
    checkpoint_path.write_bytes(container.serialize_container("checkpoint", sections))

    resumed = vedette.train(rows, stored_directory, config=config_path, resume=True)
    assert resumed.metrics["rounds"] == original.metrics["rounds"]
    if not settings:  # A private run draws new noise.
        repeated = vedette.train(rows, config=config_path)
        assert repeated.model.model_file.to_bytes() == original.model.model_file.to_bytes()
