"""Training on more flows than `max_rows` gives the results of training on all of them."""

import tempfile

import numpy as np
import polars as pl
import pytest
from assertions import raises_error
from traffic.traffic_fixtures import (
    EXTERNAL_HOST,
    HOST,
    HOUR,
    MONDAY,
    create_seeded_rng,
    get_benign_flows,
    write_flow_log,
)

import vedette
from vedette.config.settings import load_settings
from vedette.errors import ErrorCode
from vedette.features.statistics import BIN_EDGES
from vedette.traffic import flow_archive, synthetic
from vedette.traffic.history import read_flow_history
from vedette.traffic.scorer import TrafficConfig
from vedette.traffic.site import REPLAY_FLOWS
from vedette.training.inputs import read_dataset
from vedette.training.simulation import Simulation

MAX_ROWS = 1500


@pytest.fixture(autouse=True)
def use_small_shards(monkeypatch):
    monkeypatch.setattr(flow_archive, "SHARD_FLOW_COUNT", 2000)


def create_sweeps(hours, host_count):
    return [
        synthetic.create_flows(
            MONDAY + hour * HOUR + np.linspace(0, 20, host_count),
            200,
            200,
            src_ip=HOST,
            dest_ip=[f"10.1.{1 + index // 200}.{1 + index % 200}" for index in range(host_count)],
            dest_port=9100,
        )
        for hour in hours
    ]


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    """A day with hourly sweeps that raise the baseline, and one that is an outlier."""
    sweeps = create_sweeps(np.arange(0.5, 24), 60) + create_sweeps([3.2], 900)
    return write_flow_log(tmp_path_factory.mktemp("logs") / "conn.log", get_benign_flows(), *sweeps)


def get_baseline_levels(model):
    return TrafficConfig.from_model_file(model.model_file).baseline.levels


def test_baseline_is_that_of_all_flows(log_path):
    sampled, complete = (vedette.train(log_path, max_rows=count) for count in (MAX_ROWS, 0))
    levels = get_baseline_levels(complete.model)
    layout = TrafficConfig.from_model_file(complete.model.model_file).baseline.layout
    assert (levels > layout.get_min_levels()).any()
    assert get_baseline_levels(sampled.model) == pytest.approx(levels, rel=0.05)
    assert sampled.metrics["held_out"]["rows"] < complete.metrics["held_out"]["rows"] / 3


def test_incidents_are_counted_on_all_flows(log_path):
    model_file = vedette.train(log_path, false_alarm_rate=0.05).model.model_file
    config = TrafficConfig.from_model_file(model_file)
    config.baseline.levels[:] = config.baseline.layout.get_min_levels()

    def replay_flows(max_rows):
        settings = load_settings(max_rows=max_rows, model="boosted-trees", validation_share=0.4)
        simulation = Simulation([read_dataset("all", log_path, settings)], settings)
        sections = config.store_in(model_file).to_sections()
        return simulation.federation.aggregate(REPLAY_FLOWS, **sections), simulation.preparation

    (actual, sampled), (expected, complete) = map(replay_flows, (MAX_ROWS, 0))
    assert expected["weights"].any()
    actual_max, expected_max = (
        BIN_EDGES[counts["weights"] > 0].max() for counts in (actual, expected)
    )
    assert actual_max == pytest.approx(expected_max, rel=0.1)
    assert actual["seconds"] == pytest.approx(expected["seconds"], rel=0.1)
    assert complete.outlier_count >= 900
    assert sampled.outlier_count == pytest.approx(complete.outlier_count, rel=0.2)
    assert sampled.input_row_count == pytest.approx(complete.row_count, rel=0.03)


def test_calibrate_pools_logs_beyond_the_limit(log_path, model_path, monkeypatch, tmp_path):
    logs = [log_path, write_flow_log(tmp_path / "other.log", get_benign_flows(MONDAY, "10.2.0"))]
    expected = get_baseline_levels(vedette.calibrate(vedette.load(model_path), logs))
    monkeypatch.setattr(read_flow_history, "__defaults__", (None, MAX_ROWS, False, None))
    model = vedette.calibrate(vedette.load(model_path), logs)
    assert model.model_file.extra_sections["calibration"].metadata["normal_rows"] <= MAX_ROWS
    assert (get_baseline_levels(model) == expected).all()


def test_rare_attack_is_learned_from_sampled_sites(log_path, tmp_path):
    def write_infected_log(name, seed):
        implant = synthetic.generate_implant_traffic(
            create_seeded_rng(seed), MONDAY + 9 * HOUR, HOST, EXTERNAL_HOST, 100
        )
        benign = get_benign_flows().with_columns(label=pl.lit("benign"))
        return write_flow_log(tmp_path / name, benign, implant.with_columns(label=pl.lit("C&C")))

    run = vedette.train([write_infected_log("a.log", 0), log_path], max_rows=3000, rounds=60)
    metrics = run.model.evaluate(write_infected_log("b.log", 1))
    assert metrics["classes"]["C&C"]["recall"] > 90
    assert metrics["false_alarm_rate"] < 1


def test_unwritable_temporary_directory_is_named(log_path, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with raises_error(ErrorCode.WRITE_FAILED, "missing"):
        vedette.train(log_path, max_rows=MAX_ROWS)
