"""The names in newly written files equal the lists in tests/golden/keys.

A difference is a format change and needs a migration: see tests/fixtures/README.md.
"""

import gzip
import json
import re
import socket
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
from imagery.image_fixtures import write_backbone, write_tiles
from safetensors.numpy import load_file
from storage.stored_files import (
    CHECKPOINT_PATH,
    INPUTS_DIRECTORY,
    load_golden,
    make_noise_deterministic,
    read_manifest,
)

import vedette
from vedette.federation.standing.store import CycleStore
from vedette.storage.lineage import Lineage

TABLE = {"data": INPUTS_DIRECTORY / "table.csv.gz", "label": "kind", "rounds": 1}
NETWORK = TABLE | {"model": "dual-engine"}
TRAFFIC = {"data": [INPUTS_DIRECTORY / "office.log.gz", INPUTS_DIRECTORY / "plant.log.gz"]}
MODEL_NAMES = [
    *("mlp", "linear-svm", "dual-engine-lstm", "dual-engine-gru", "lstm-attention"),
    *("gru-attention", "inception", "attention-cnn", "lightgbm", "tree", "naive-bayes", "knn"),
    *("voting", "logistic", "boosted-trees"),
]
STRATEGY_NAMES = ["fedavg", "fedprox", "fedadam", "scaffold", "qfedavg", "shff", "fedma"]
DIGEST = re.compile(r"[0-9a-f]{16,}")
IDENTIFIER = re.compile(r"[a-z][a-z0-9_-]{0,40}")


def list_json_paths(value, include_identifiers=False, path=""):
    """Yield the path of each leaf. `include_identifiers` appends values such as enum members."""
    if isinstance(value, dict) and value:
        for key, child in value.items():
            yield from list_json_paths(child, include_identifiers, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value:
        for child in value:
            yield from list_json_paths(child, include_identifiers, f"{path}[]")
    else:
        is_identifier = isinstance(value, str) and IDENTIFIER.fullmatch(value)
        if include_identifiers and is_identifier and not DIGEST.search(value):
            yield f"{path} = {value}"
        else:
            yield path


def list_stored_keys(path):
    match path.suffix:
        case ".toml":
            keys = list_json_paths(tomllib.loads(path.read_text()))
        case ".json" | ".invite":
            keys = list_json_paths(json.loads(path.read_text()))
        case ".jsonl":
            keys = list_json_paths(list(map(json.loads, path.read_text().splitlines())))
        case _:
            tensors = [f"tensor {name}: {array.dtype}" for name, array in load_file(path).items()]
            keys = [*list_json_paths(read_manifest(path), include_identifiers=True), *tensors]
    return sorted({DIGEST.sub("DIGEST", key) for key in keys})


def assert_keys_unchanged(name, directory, *patterns):
    actual = {}
    for pattern in patterns:
        paths = sorted(directory.glob(pattern))
        assert paths, f"no file matches {pattern}"
        actual |= {path.relative_to(directory).as_posix(): list_stored_keys(path) for path in paths}
    expected = load_golden(f"keys/{name}", actual)
    assert actual.keys() == expected.keys()
    for file_name, keys in actual.items():
        assert set(keys) == set(expected[file_name]), file_name


def assert_run_keys_unchanged(name, run_directory, *patterns):
    run_files = "model.vedette", "config.toml", "metrics.json", CHECKPOINT_PATH
    assert_keys_unchanged(name, run_directory, *run_files, *patterns)


def test_default_run_keys(tmp_path):
    run = vedette.train(output=tmp_path, sites=2, test=TABLE["data"], **NETWORK)
    vedette.calibrate(run.model, TABLE["data"], 0.1).save(tmp_path / "calibrated.vedette")
    assert_run_keys_unchanged("default", tmp_path, "sites/*1.vedette", "calibrated.vedette")


def test_blend_run_keys(tmp_path):
    vedette.train(output=tmp_path, sites=2, **TABLE)
    assert_run_keys_unchanged("blend", tmp_path)


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_model_keys(model, tmp_path):
    vedette.train(output=tmp_path, model=model, **TABLE)
    assert_keys_unchanged(f"model-{model}", tmp_path, "model.vedette", "config.toml")


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
def test_strategy_keys(strategy, tmp_path):
    vedette.train(output=tmp_path, strategy=strategy, sites=2, adapt=False, **NETWORK)
    assert_keys_unchanged(f"strategy-{strategy}", tmp_path, CHECKPOINT_PATH)


def test_private_run_keys(tmp_path):
    with make_noise_deterministic():
        vedette.train(output=tmp_path, sites=2, privacy_epsilon=50, **NETWORK)
    assert_run_keys_unchanged("private", tmp_path)


@pytest.mark.parametrize("labels", [None, INPUTS_DIRECTORY / "labels.csv"], ids=["none", "file"])
def test_traffic_run_and_watch_state_keys(labels, tmp_path):
    vedette.train(output=tmp_path, labels=labels, model="dual-engine", rounds=1, **TRAFFIC)
    source, state_path = INPUTS_DIRECTORY / "new.log.gz", tmp_path / "watch.state"
    (tmp_path / "conn.log").write_bytes(gzip.decompress(source.read_bytes()))
    watch = vedette.watch(tmp_path / "model.vedette", tmp_path / "conn.log", state=state_path)
    for _ in watch:
        watch.stop()
    patterns = "model.vedette", "config.toml", "metrics.json", "watch.state"
    assert_keys_unchanged(f"traffic-{'labeled' if labels else 'unlabeled'}", tmp_path, *patterns)


def test_image_run_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tiles, backbone = write_tiles(tmp_path / "tiles"), write_backbone(tmp_path / "backbone")
    vedette.train(tiles, tmp_path / "run", backbone=backbone, image_size=32, rounds=1)
    assert_run_keys_unchanged("images", tmp_path / "run")


def test_enrollment_keys(tmp_path):
    request_path = vedette.request_invite("west", tmp_path)
    vedette.enroll(["east", request_path], tmp_path / "state", "127.0.0.1:7000")
    assert_keys_unchanged("enrollment", tmp_path, "state/*.json", "state/invites/*")


def test_standing_directory_keys(tmp_path):
    store = CycleStore(tmp_path)
    with store.lock_for_service("east"), store.edit_history() as history:
        history.end_cycle("1-0000000a", has_model=False, error=None)
    model_file = vedette.load(INPUTS_DIRECTORY.parents[1] / "format-1.vedette").model_file
    Lineage("1-0000000a", 0.0, None).store_in(model_file).save(tmp_path / "model.vedette")
    assert_keys_unchanged("standing", tmp_path, "history.json", "model.vedette")


def test_served_run_and_site_directory_keys(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    vedette.enroll(["east"], tmp_path / "state", address)
    invite_path = tmp_path / "state/invites/east.invite"
    settings = {"label": "kind", "model": "dual-engine", "strategy": "scaffold", "rounds": 1}
    with ThreadPoolExecutor() as executor:
        site = executor.submit(vedette.join, invite_path, TABLE["data"], tmp_path / "site", wait=30)
        vedette.serve(tmp_path / "state", tmp_path / "run", listen=address, wait=30, **settings)
        site.result()
    patterns = "run/checkpoint/*", "run/*.json", "site/**/*.safetensors", "site/*.json*"
    assert_keys_unchanged("served", tmp_path, *patterns)
