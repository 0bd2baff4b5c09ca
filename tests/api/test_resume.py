"""Resuming a run from its checkpoint, and repeating one from its config file."""

import json
import signal
import time
from functools import partial
from unittest.mock import patch

import polars as pl
import pytest
from assertions import raises_error
from network.harness import CliProcess
from table_fixtures import ADAM_OPTIONS, create_flow_table, train_table_run

import vedette
from vedette.errors import ErrorCode
from vedette.federation.checkpoint import Checkpoint
from vedette.registry import STRATEGIES


def read_outputs(directory):
    """Return the bytes of a run's model files by relative path, and its metrics."""
    paths = directory.rglob("*.vedette")
    models = {path.relative_to(directory): path.read_bytes() for path in paths}
    return models, json.loads((directory / "metrics.json").read_text())


@pytest.fixture
def train_until_round(monkeypatch):
    """A function that trains, and raises `KeyboardInterrupt` once `last_round` is checkpointed.

    It returns a list that records the round of every later checkpoint.
    """

    def train_and_interrupt(last_round, *arguments, **options):
        saved_rounds = []
        original_save = Checkpoint.save

        def save_and_record(checkpoint, sections):
            original_save(checkpoint, sections)
            saved_rounds.append(len(sections["rounds"].metadata["history"]) - 1)
            if saved_rounds[-1] == last_round:
                raise KeyboardInterrupt

        monkeypatch.setattr(Checkpoint, "save", save_and_record)
        with pytest.raises(KeyboardInterrupt):
            train_table_run(*arguments, **options)
        saved_rounds.clear()
        return saved_rounds

    return train_and_interrupt


@pytest.mark.parametrize(
    ("strategy", "model"), [*((name, "mlp") for name in STRATEGIES), ("fedavg", "gru-attention")]
)
def test_resumed_run_equals_uninterrupted_run(tmp_path, train_until_round, strategy, model):
    options = {"strategy": strategy, "model": model, "sites": 4, "rounds": 4, "miss_rate": 0.2}
    options |= {"local_epochs": "1-2", "options": {strategy: {"fraction": 0.75}}, "adapt": True}
    with patch.object(vedette.Run, "report", return_value=b""):  # It takes longer than training.
        train_table_run(create_flow_table(300), tmp_path / "uninterrupted", **options)
    later_rounds = train_until_round(2, create_flow_table(300), tmp_path / "resumed", **options)
    train_table_run(create_flow_table(300), tmp_path / "resumed", resume=True, **options)
    assert later_rounds == [3, 4]
    assert read_outputs(tmp_path / "resumed") == read_outputs(tmp_path / "uninterrupted")


def wait_for_new_checkpoint(process, path, previous_content):
    while process.is_running and (not path.exists() or path.read_bytes() == previous_content):
        time.sleep(0.005)


def test_process_resumes_after_sigkill_and_sigint(tmp_path, cli):
    create_flow_table().write_csv(tmp_path / "flows.csv")
    arguments = ["train", tmp_path / "flows.csv", "--label=kind", "--sites=3", "--rounds=60"]
    arguments += ["--model=dual-engine", "-o"]
    output_directory = tmp_path / "resumed"
    checkpoint_path = output_directory / "checkpoint/latest.safetensors"
    checkpoint_content = b""
    # A shell's background jobs inherit SIG_IGN for SIGINT.
    hook = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    for signal_number, exit_status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)):
        process = CliProcess(tmp_path / "log", [*arguments, output_directory, "--resume"], hook)
        wait_for_new_checkpoint(process, checkpoint_path, checkpoint_content)
        process.send_signal(signal_number)
        assert "Traceback" not in process.wait_for_exit(exit_status)
        assert not (output_directory / "model.vedette").exists()
        checkpoint_content = checkpoint_path.read_bytes()
    cli(*arguments, output_directory, "--resume")
    cli(*arguments, tmp_path / "uninterrupted")
    assert read_outputs(output_directory) == read_outputs(tmp_path / "uninterrupted")


def test_resume_rejects_changed_data_or_settings(tmp_path, train_until_round):
    table = create_flow_table()
    train_until_round(1, table, tmp_path)
    one_value_changed = table.with_columns(pl.col("duration") + (pl.int_range(pl.len()) == 7))
    for change, pattern in [
        ({"data": one_value_changed}, r"\bdata\b"),
        ({"data": table.reverse()}, r"\bdata\b"),
        ({"seed": 1}, r"\bseed\b.*\b0\b.*\b1\b"),
        ({"rounds": 9}, r"\brounds\b.*\b8\b.*\b9\b"),
        ({"options": {"fair": {"cap": 7}}}, r"options\.fair\.cap"),
    ]:
        with pytest.raises(vedette.InputError, match=pattern):
            train_table_run(output=tmp_path, resume=True, **change)
    with raises_error(ErrorCode.OUTPUT_EXISTS, tmp_path, "--resume"):
        train_table_run(output=tmp_path)


def test_resume_restarts_without_complete_checkpoint(tmp_path):
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint/.latest.safetensors.1.partial").write_bytes(b"incomplete")
    resumed = train_table_run(output=tmp_path, resume=True)
    assert resumed.model.model_file.to_bytes() == train_table_run().model.model_file.to_bytes()


def test_resume_rejects_directory_of_other_files(tmp_path):
    (tmp_path / "model.vedette").write_text("user data")
    with raises_error(ErrorCode.OUTPUT_EXISTS, tmp_path, "checkpoint"):
        train_table_run(output=tmp_path, resume=True)


@pytest.mark.parametrize(
    "options",
    [
        {"sites": 3, "split": "dirichlet:0.5", "seed": 7, "local_epochs": "1-3", "adapt": True},
        {"strategy": "fedavg", "options": ADAM_OPTIONS, "ignore": "state", "classes": "binary"},
        {
            "model": "linear-svm",
            "options": {"fair": {"clip": None}, "linear-svm": {"class_weight_power": 0}},
        },
    ],
)
def test_config_file_reproduces_run(tmp_path, cli, options):
    create_flow_table().write_csv(tmp_path / "flows.csv")
    train_table_run(
        tmp_path / "flows.csv", tmp_path / "first", test=tmp_path / "flows.csv", **options
    )
    cli("train", "--config", tmp_path / "first/config.toml", "-o", tmp_path / "repeated")
    assert read_outputs(tmp_path / "repeated") == read_outputs(tmp_path / "first")
    cli(
        "train", "--config", tmp_path / "first/config.toml", "-o", tmp_path / "reseeded", "--seed=1"
    )
    assert read_outputs(tmp_path / "reseeded") != read_outputs(tmp_path / "first")
