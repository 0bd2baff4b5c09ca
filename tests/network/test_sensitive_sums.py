"""Served runs of the models whose sums are masked by default, on synthetic tables."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import polars as pl
import pytest
from assertions import raises_error
from interception import record_exchanges, use_network_protections
from network.harness import find_free_port
from site_changes import ChangingTransport
from table_fixtures import create_flow_table, create_simulation

import vedette
from vedette.config.settings import load_settings
from vedette.errors import ErrorCode, PolicyError
from vedette.federation.network.responder import Responder
from vedette.federation.network.sent_log import read_sent_log
from vedette.federation.queries.registry import index_queries

MODEL_OPTIONS = {
    "boosted-trees": {"depth": 2, "trees_per_round": 1},
    "logistic": {"regularization": 30},
}


def serve_tables(directory, tables, leaving_site_count=0, state_directory=None, **settings):
    state_directory = state_directory or directory / "state"
    if not state_directory.exists():
        vedette.enroll(list(tables), state_directory, f"127.0.0.1:{find_free_port()}")
    with ThreadPoolExecutor(len(tables)) as executor:
        invites = state_directory / "invites"
        sites = [
            executor.submit(
                vedette.join, invites / f"{name}.invite", table, directory / name, wait=30
            )
            for name, table in tables.items()
        ]
        run = vedette.serve(state_directory, directory / "run", wait=30, **settings)
        for site in sites[leaving_site_count:]:
            site.result()
    return run


@pytest.mark.parametrize("site_count", [2, 3])
@pytest.mark.parametrize("model", MODEL_OPTIONS)
def test_served_run_is_masked_from_three_sites_and_equals_simulation(
    model, site_count, tmp_path, monkeypatch, caplog
):
    tables = {f"site{seed}": create_flow_table(300, seed) for seed in range(site_count)}
    settings = {
        "label": "kind",
        "model": model,
        "rounds": 2,
        "options": {model: MODEL_OPTIONS[model]},
    }
    if (model, site_count) == ("logistic", 2):
        settings["options"] = {model: MODEL_OPTIONS[model] | {"secure_sum": False}}
    run = serve_tables(tmp_path, tables, **settings)
    if site_count == 2:  # A simulation does not suppress summaries.
        use_network_protections(monkeypatch)
    expected = vedette.train(tables, **settings).model.model_file.parameters.arrays
    for key, values in run.model.model_file.parameters.arrays.items():
        np.testing.assert_allclose(values, expected[key], atol=1e-6 * (model == "logistic"))
    assert run.metrics["held_out"]["sites"].keys() == tables.keys()

    queries = index_queries(load_settings(model=model))
    secure_names = {name for name in queries if name.endswith("_securely")}
    suppressed_names = {name.removesuffix("_securely") for name in secure_names}
    sent_names = {
        entry["request"] for entry in read_sent_log(tmp_path / "site0") if "request" in entry
    }
    expected_names = secure_names if site_count == 3 else suppressed_names
    assert sent_names & (secure_names | suppressed_names) == expected_names
    assert ("unmask" in sent_names) == (site_count == 3)
    assert ("--secure-aggregation" in caplog.text) == (site_count == 2)


def test_rows_are_grouped_if_a_run_differs_from_the_last_at_one_site(tmp_path, monkeypatch):
    exchanges, has_small_cells = record_exchanges(monkeypatch), []
    tables = {f"site{seed}": create_flow_table(100, seed) for seed in range(3)}
    settings = {
        "label": "kind",
        "model": "logistic",
        "options": {"logistic": MODEL_OPTIONS["logistic"]},
    }
    for name in ("first", "second"):
        run = serve_tables(tmp_path / name, tables, state_directory=tmp_path / "state", **settings)
        total = next(reply for query, _, _, reply in exchanges if query.name == "count_numbers")
        has_small_cells.append(np.isin(total.arrays["cells"], range(1, 5)).any())
        exchanges.clear()
        tables["site0"] = tables["site0"][1:]
    assert has_small_cells == [True, False]
    assert "'site0'" in run.metrics["notes"][0]


def test_masked_histograms_take_under_a_twentieth_of_their_dense_size(tmp_path):
    rng = np.random.default_rng(0)
    column_count, class_count, bin_count = 8, 10, 128
    tables = {
        name: pl.DataFrame(rng.normal(size=(1500, column_count))).with_columns(
            kind=rng.choice(list("abcdefghij"), 1500)
        )
        for name in ("site0", "site1", "site2")
    }
    options = {"boosted-trees": {"depth": 1, "trees_per_round": 1, "column_fraction": 1}}
    serve_tables(
        tmp_path,
        tables,
        label="kind",
        model="boosted-trees",
        rounds=1,
        adapt=False,
        options=options,
    )
    (byte_count,) = (
        entry["bytes"]
        for entry in read_sent_log(tmp_path / "site0")
        if entry.get("request") == "sum_histograms_securely"
    )
    dense_byte_count = 8 * column_count * bin_count * (2 * class_count + 1)
    assert byte_count < dense_byte_count / 20


@pytest.mark.parametrize("model", MODEL_OPTIONS)
def test_only_trees_continue_without_masks_when_one_of_three_sites_leaves(model, monkeypatch):
    sum_numbers = count(1)

    def is_due(query, sections):
        return query.requires_secure_sum and query.allows_dropout and next(sum_numbers) > 16

    use_network_protections(monkeypatch)
    options = {"boosted-trees": MODEL_OPTIONS["boosted-trees"]}
    simulation = create_simulation(
        decorate=lambda host: ChangingTransport(host, "disconnect", is_due),
        model=model,
        sites=3,
        rounds=4,
        options=options,
    )
    if model == "logistic":
        with raises_error(ErrorCode.CONFLICTING_OPTIONS, "--resume"):
            simulation.run_rounds()
        return
    first, *_, last = simulation.run_rounds().history[1:]
    assert (first["secure_sum"], last["secure_sum"]) == (True, False)
    assert last["validation_loss"] < first["validation_loss"]


@pytest.mark.parametrize(("step", "is_sampled"), [("adopt_labels", False), ("count_rows", True)])
def test_preparation_is_repeated_on_a_sample_once_a_sum_is_known(
    step, is_sampled, tmp_path, monkeypatch
):
    answer_request = Responder.answer_request

    def answer_or_leave(responder, envelope, sections):
        if (responder._site.name, envelope.request_name) == ("site0", step):
            raise PolicyError("The site leaves.")
        return answer_request(responder, envelope, sections)

    monkeypatch.setattr(Responder, "answer_request", answer_or_leave)
    tables = {f"site{seed}": create_flow_table(300, seed) for seed in range(4)}
    options = {"logistic": MODEL_OPTIONS["logistic"]}
    run = serve_tables(tmp_path, tables, 1, label="kind", model="logistic", options=options)
    expected = pytest.approx(720, abs=40) if is_sampled else 900
    assert run.metrics["audit"]["rows"] == expected
