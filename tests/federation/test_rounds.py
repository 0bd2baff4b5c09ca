import json
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from assertions import raises_error
from interception import intercept_replies
from table_fixtures import create_flow_table, train_table_run
from threadpoolctl import ThreadpoolController

from vedette.errors import ErrorCode
from vedette.federation.splits import Split
from vedette.registry import STRATEGIES


@pytest.fixture
def messages(monkeypatch):
    """Every (host, query, site name, reply) that crosses the transport."""
    recorded = []
    intercept_replies(monkeypatch, lambda *message: recorded.append(message))
    return recorded


def test_replies_contain_no_rare_value_address_group_or_row(messages):
    def create_site_table(row_count):
        row = pl.int_range(pl.len())
        service = pl.when(row < 4).then(pl.lit("secret-rare")).when(row < 60)
        return create_flow_table(row_count).with_columns(
            service=service.then(pl.lit("http://203.0.113.9/")).otherwise("service"),
            visit=pl.format("secret-{}", row % 50),
            bytes_in=pl.when(row == 0).then(987654.0).otherwise("bytes_in"),
        )

    run = train_table_run(
        [create_site_table(701), create_site_table(907)], rounds=2, adapt=True, group_column="visit"
    )
    declared = messages[0][0].queries.keys()
    assert declared - {query.name for _, query, _, _ in messages} == {
        *("sum_activations", "balance_sample"),
        *("offer_keys", "share_secrets", "unmask", "sum_occupancy", "sum_summary"),  # With masks.
        *("measure_accuracy", "count_examples"),  # With withheld summaries.
        "set_site_counts",  # With masks too.
        "set_sample",  # After a dropout.
    }
    shapes, sent = {}, [run.model.model_file.to_bytes(), json.dumps(run.metrics).encode()]
    for _, query, name, reply in messages:
        sent += [
            json.dumps(reply.metadata).encode(),
            *(array.tobytes() for array in reply.arrays.values()),
        ]
        shapes.setdefault(name, []).append(
            (query.name, [array.shape for array in reply.arrays.values()])
        )
    assert shapes["site-1"] == shapes["site-2"]
    sent = b"".join(sent)
    assert b"https" in sent
    largest = [dtype(987654).tobytes() for dtype in (np.float32, np.float64)]
    for secret in (b"secret", b"192.0.2.", b"203.0.113.9", b"987654", *largest):
        assert secret not in sent


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_learns_from_unbalanced_sites(name):
    sites = [
        create_flow_table(900),
        create_flow_table(500, 1).filter(pl.col("kind") != "scan"),
        create_flow_table(1, 2),
        create_flow_table(90, 3),
    ]
    run = train_table_run(sites, strategy=name, rounds=12, local_epochs="1-3", miss_rate=0.2)
    assert run.model.evaluate(create_flow_table(seed=9))["auc"] > 95
    history = run.metrics["rounds"]
    assert history[-1]["validation_loss"] < 0.9 * history[0]["validation_loss"]
    assert 30 < sum(entry["sites"] for entry in history) < 48


def test_round_without_replies_leaves_model_unchanged():
    history = train_table_run(sites=2, strategy="fedavg", miss_rate=0.7).metrics["rounds"]
    for earlier, later in pairwise(history):
        assert (later["brier"] == earlier["brier"]) == (later["sites"] == 0)
    assert {bool(entry["sites"]) for entry in history[1:]} == {True, False}
    with raises_error(ErrorCode.DIVERGED):
        train_table_run(sites=2, miss_rate=0.9999)


@pytest.mark.parametrize("rate", [50, 1e30])
def test_diverging_run_writes_no_model(tmp_path, rate):
    with raises_error(ErrorCode.DIVERGED, "round"):
        train_table_run(
            output=tmp_path, sites=2, strategy="fedavg", options={"fedavg": {"learning_rate": rate}}
        )
    assert not (tmp_path / "model.vedette").exists()


def test_best_validation_round_is_exported():
    noisy = create_flow_table(300).with_columns(pl.col("kind").shuffle(0))
    options = {
        "strategy": "fedavg",
        "options": {"fedavg": {"optimizer": "adam", "learning_rate": 0.01}},
    }
    run = train_table_run(noisy, rounds=12, **options)
    errors = [entry["brier"] for entry in run.metrics["rounds"][1:]]
    assert run.metrics["kept_round"] == np.argmin(errors) + 1 < 12
    stopped = train_table_run(noisy, rounds=run.metrics["kept_round"], **options)
    assert stopped.model.model_file.to_bytes() == run.model.model_file.to_bytes()


@pytest.mark.parametrize("normal", ["normal", "quiet"])
def test_personalized_models_are_never_worse_and_help_shifted_site(messages, normal):
    swapped = pl.col("kind").replace({"scan": "guessing", "guessing": "scan"})
    sites = [
        create_flow_table(3000),
        create_flow_table(3000, 1),
        create_flow_table(1500, 2).with_columns(swapped),
        create_flow_table(40, 3),
    ]
    sites = [site.with_columns(pl.col("kind").replace("normal", normal)) for site in sites]
    run = train_table_run(sites, rounds=20, adapt=True, false_alarm_rate=0.05)
    gains = {
        name: site.count_predictions(
            run.personalized_model_files[name], Split.VALIDATION
        ).correct_count
        - site.count_predictions(run.model.model_file, Split.VALIDATION).correct_count
        for name, site in messages[0][0].sites.items()
    }
    assert min(gains.values()) >= 0
    assert gains["site-3"] > 20
    assert run.metrics["adaptation"]["site-3"]["own_threshold"] == (normal == "normal")
    assert run.personalized_model_files["site-4"].to_bytes() == run.model.model_file.to_bytes()


def test_small_site_is_fine_tuned_only_for_significant_gain():
    swapped = pl.col("kind").replace({"scan": "guessing", "guessing": "scan"})
    sites = [
        create_flow_table(4000),
        create_flow_table(450, 1),
        create_flow_table(450, 2).with_columns(swapped),
    ]
    sites = [site.with_columns(pl.col("kind").replace("normal", "quiet")) for site in sites]
    metrics = train_table_run(sites, rounds=10, adapt=True).metrics
    unshifted, shifted = (metrics["adaptation"][name] for name in ("site-2", "site-3"))
    assert max(unshifted["validation_rows"], shifted["validation_rows"]) < 50
    assert (unshifted["own_weights"], shifted["own_weights"]) == (False, True)
    shared, personalized = (metrics[key]["sites"]["site-3"] for key in ("held_out", "own_copies"))
    assert personalized["accuracy"] > shared["accuracy"] + 15


def test_blas_threads_are_limited_during_round_and_restored(monkeypatch):
    blas = ThreadpoolController().select(internal_api="openblas")
    thread_counts = []

    def get_thread_count():
        return max(info["num_threads"] for info in blas.info() if "numpy" in info["filepath"])

    def record_thread_count(host, query, site_name, reply):
        if query.name == "train":
            thread_counts.append(get_thread_count())

    intercept_replies(monkeypatch, record_thread_count)
    with blas.limit(limits=2):
        train_table_run(rounds=2)
        assert (thread_counts, get_thread_count()) == ([1, 1], 2)


def test_small_site_with_many_false_alarms_gets_local_threshold():
    noisy_site = create_flow_table(900, 2).with_columns(
        pl.col("kind").replace("guessing", "normal")
    )
    run = train_table_run(
        [
            create_flow_table(6000),
            create_flow_table(6000, 1),
            create_flow_table(600, 3),
            noisy_site,
        ],
        rounds=10,
        adapt=True,
    )
    assert [report["own_threshold"] for report in run.metrics["adaptation"].values()][2:] == [1, 1]
    shared, personalized = (
        run.metrics[key]["sites"]["site-4"] for key in ("held_out", "own_copies")
    )
    assert personalized["false_alarm_rate"] < shared["false_alarm_rate"] / 2
