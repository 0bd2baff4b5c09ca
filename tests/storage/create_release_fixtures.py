"""Stores models and interrupted runs of the installed release, for later releases to open.

Usage, from tests/: python -m storage.create_release_fixtures RELEASE_NAME [NAME...]
"""

import shutil
import sys
import tempfile
import tomllib
from contextlib import chdir, nullcontext, suppress
from pathlib import Path

import tomli_w
from safetensors.numpy import save_file
from storage.stored_files import (
    DUAL_ENGINE,
    INPUTS_DIRECTORY,
    RELEASES_DIRECTORY,
    SMALL_NETWORK,
    make_noise_deterministic,
    observe_checkpoints,
    read_weights,
)

import vedette

TABLE = {"data": ["table.csv.gz"], "label": "kind", "rounds": 4, "false_alarm_rate": 0.05}
TRAFFIC = {"data": ["office.log.gz", "plant.log.gz"], "rounds": 4}
NETWORK = {"model": "dual-engine", "options": DUAL_ENGINE}
FEDERATED = TABLE | NETWORK | {"sites": 3}
LABELED_TRAFFIC = TRAFFIC | NETWORK | {"labels": "labels.csv"}
AUTO = FEDERATED | {"model": "auto"}
TREES = TABLE | {"sites": 3, "model": "boosted-trees"}
FEDADAM = {"server_rate": 0.02, "beta1": 0.8, "batch": 32, "fraction": 0.7, "halve_every": 2}
MODELS = {
    "dual-engine": FEDERATED | {"sites": 2, "rounds": 20},
    "mlp": TABLE | {"model": "mlp", "rounds": 20, "options": {"mlp": SMALL_NETWORK}},
    "lightgbm": TABLE | {"model": "lightgbm", "options": {"lightgbm": {"trees": 5, "leaves": 4}}},
    "tree": TABLE | {"model": "tree", "options": {"tree": {"leaves": 8}}},
    "traffic-labeled": LABELED_TRAFFIC | {"rounds": 20},
    "traffic-unlabeled": TRAFFIC | NETWORK,
    "traffic-trees": TRAFFIC | {"labels": "labels.csv"},
    "auto": AUTO,
    "boosted-trees": TREES,
} | {
    name: TABLE | {"model": name}
    for name in (
        *("linear-svm", "dual-engine-gru", "lstm-attention", "attention-cnn"),
        *("naive-bayes", "knn", "voting", "logistic"),
    )
}
RUNS = {
    "fair": FEDERATED | {"split": "dirichlet:1"},
    "fedadam": FEDERATED
    | {"strategy": "fedadam", "seed": 7, "local_epochs": "1-2", "miss_rate": 0.2}
    | {"options": DUAL_ENGINE | {"fedadam": FEDADAM}},
    "scaffold": FEDERATED | {"strategy": "scaffold"},
    "fedma": FEDERATED | {"strategy": "fedma", "model": "mlp", "options": {"mlp": SMALL_NETWORK}},
    "private": FEDERATED | {"sites": 2, "privacy_epsilon": 50.0},
    "secure": FEDERATED | {"secure_aggregation": True},
    "traffic": LABELED_TRAFFIC,
    "auto": AUTO,
    "boosted-trees": TREES,
}
INTERRUPTED_AFTER_ROUND = 2
ABSOLUTE_PATH_KEYS = ("data", "labels")


def store_model(model, input_path, model_path):
    model.save(model_path)
    predictions = vedette.load(model_path).predict(input_path)
    predictions.write_csv(model_path.with_suffix(".csv"), float_precision=6)


def store_models(names, output_directory):
    output_directory.mkdir(parents=True)
    for name in names:
        settings, is_traffic = MODELS[name], name.startswith("traffic")
        input_path = "new.log.gz" if is_traffic else "new.csv"
        run = vedette.train(**settings)
        models = {name: run.model}
        if name in ("dual-engine", "traffic-unlabeled", "auto", "traffic-trees"):
            models[f"{name}-personalized"] = next(iter(run.sites.values()))
            models[f"{name}-calibrated"] = vedette.calibrate(run.model, settings["data"][-1], 0.1)
        for stem, model in models.items():
            store_model(model, input_path, output_directory / f"{stem}.vedette")


def interrupt_run(round_number):
    if round_number == INTERRUPTED_AFTER_ROUND:
        raise KeyboardInterrupt


def store_run(name, output_directory):
    config_path, run_directory = Path("arguments.toml"), Path(name)
    config_path.write_text(tomli_w.dumps(RUNS[name]))
    with make_noise_deterministic() if name == "private" else nullcontext():
        with observe_checkpoints(interrupt_run), suppress(KeyboardInterrupt):
            vedette.train(output=run_directory, config=config_path)
        shutil.copytree(run_directory, output_directory / "run")
        vedette.train(output=run_directory, config=config_path, resume=True)
    shutil.copy(config_path, output_directory)
    settings = tomllib.loads((run_directory / "config.toml").read_text())
    settings = {key: value for key, value in settings.items() if key not in ABSOLUTE_PATH_KEYS}
    (output_directory / "expected.toml").write_text(tomli_w.dumps(settings))
    save_file({"weights": read_weights(run_directory)}, output_directory / "expected.safetensors")


def store_release(release_name, *names):
    release_directory = RELEASES_DIRECTORY / release_name
    release_directory.mkdir()  # Raises if it exists: a release's fixtures are never regenerated.
    # Relative input paths keep this machine's paths out of the files.
    with tempfile.TemporaryDirectory() as working_directory, chdir(working_directory):
        shutil.copytree(INPUTS_DIRECTORY, ".", dirs_exist_ok=True)
        for name in RUNS.keys() & (names or RUNS):
            store_run(name, release_directory / "runs" / name)
        store_models(MODELS.keys() & (names or MODELS), release_directory / "models")


if __name__ == "__main__":
    store_release(*sys.argv[1:])
