"""Federated boosted trees, on synthetic tables."""

import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest
from assertions import raises_error
from interception import intercept_replies, use_network_protections
from network.in_process_site import InProcessSite
from table_fixtures import add_edge_case_values, create_flow_table, generate_flow_table

import vedette
from vedette.errors import ErrorCode
from vedette.features.schema import MIN_ROWS_TO_DISCLOSE
from vedette.federation.coordinator import Federation
from vedette.federation.transport import ALL_SITES
from vedette.models.boosted_trees import packing, queries
from vedette.models.boosted_trees.forest import MAX_BIN_COUNT, Forest, Splits
from vedette.models.boosted_trees.gradients import FIXED_POINT_SCALE, SplitSearch
from vedette.models.boosted_trees.requests import serialize_tree
from vedette.models.boosted_trees.train import Boosting
from vedette.scoring.architecture import create_engine
from vedette.section import Section

NAME = "boosted-trees"
SKEWED_SITES = {"sites": 10, "split": "dirichlet:0.1"}
GRADIENT_QUERIES = *queries.SUM_HISTOGRAMS, *queries.SUM_LEAVES


def create_noisy_table(row_count, seed=0):
    """Three overlapping classes that depend on two numbers, a missing value and a category."""
    rng = np.random.default_rng(seed)
    first, second, unrelated = rng.normal(size=(3, row_count))
    color, is_missing = rng.choice(["red", "green", "blue"], row_count), rng.random(row_count) < 0.2
    logits = 4 * np.array([first * np.sign(second), is_missing - 0.5, (color == "green") - 0.5])
    labels = np.array(list("abc"))[(logits + rng.gumbel(size=logits.shape)).argmax(axis=0)]
    columns = {"first": first, "second": second, "color": color, "kind": labels}
    return pl.DataFrame(columns | {"partial": np.where(is_missing, np.nan, unrelated)})


TABLE, TEST_TABLE = create_noisy_table(3000), create_noisy_table(3000, seed=1)


def train_trees(table=TABLE, output=None, tree_options=None, **options):
    defaults = {"label": "kind", "model": NAME, "rounds": 10, "adapt": False}
    defaults["options"] = {NAME: {"learning_rate": 0.3} | (tree_options or {})}
    return vedette.train(table, output, **defaults | options)


@cache
def get_pooled_model():
    return train_trees().model


def measure_accuracy(run, table=TEST_TABLE):
    return run.model.evaluate(table)["accuracy"]


def assert_same_parameters(actual, expected):
    np.testing.assert_equal(
        actual.model_file.parameters.arrays, expected.model_file.parameters.arrays
    )


def convert_records(model, frame):
    return model.model_file.schema.convert_frame(frame[model.columns])


@pytest.mark.parametrize(
    "options",
    [SKEWED_SITES, SKEWED_SITES | {"aggregate": "mean"}, {"sites": 3, "split": "classes:1"}],
    ids=str,
)
def test_skewed_sites_give_the_pooled_model(options):
    assert_same_parameters(train_trees(**options).model, get_pooled_model())


def test_secure_aggregation_gives_the_pooled_model():
    masked = train_trees(sites=3, split="dirichlet:0.1", secure_aggregation=True, rounds=2)
    assert_same_parameters(masked.model, train_trees(rounds=2).model)


@pytest.mark.parametrize("total_weight", [7, 1927, 1928, 60_000, 10**8, 10**12])
def test_packed_histograms_sum_exactly_up_to_the_total_weight(total_weight):
    rng = np.random.default_rng(0)
    shape, lane_count = (3, 7, 2, 2), packing.select_histogram_lane_count(total_weight)
    total = {
        "sums": rng.integers(-1, 2, shape) * total_weight * FIXED_POINT_SCALE,
        "counts": rng.integers(2, size=shape[:2]) * total_weight,
    }
    first = {
        "sums": rng.integers(-99, 99, shape) * FIXED_POINT_SCALE,
        "counts": total["counts"] // 3,
    }
    second = {name: values - first[name] for name, values in total.items()}
    words = sum(packing.pack_histograms(part, lane_count)["words"] for part in (first, second))
    np.testing.assert_equal(packing.unpack_histograms(words, shape, lane_count), total)


def test_resumed_run_equals_uninterrupted_run(tmp_path, monkeypatch):
    run_round = Boosting.run_round

    def interrupt_round(algorithm, state, round_number, metrics):
        if round_number == 4:
            raise KeyboardInterrupt
        return run_round(algorithm, state, round_number, metrics)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Boosting, "run_round", interrupt_round)
        train_trees(output=tmp_path, sites=3)
    monkeypatch.setattr(Boosting, "initialize_state", lambda _: pytest.fail("restarted"))
    resumed = train_trees(output=tmp_path, sites=3, resume=True)
    monkeypatch.undo()
    assert_same_parameters(resumed.model, get_pooled_model())


def test_absent_sites_are_tolerated():
    run = train_trees(sites=2, miss_rate=0.5, rounds=16)
    assert {metrics["sites"] for metrics in run.metrics["rounds"][1:]} == {0, 1, 2}
    assert measure_accuracy(run) > get_pooled_model().evaluate(TEST_TABLE)["accuracy"] - 3


@pytest.mark.parametrize(
    ("options", "identifier"),
    [
        ({"privacy_epsilon": 3}, "--privacy-epsilon"),
        ({"aggregate": "median"}, "--aggregate median"),
        ({"strategy": "scaffold"}, "--strategy scaffold"),
    ],
)
def test_unsupported_option_is_rejected(options, identifier):
    with raises_error(ErrorCode.CONFLICTING_OPTIONS, NAME, identifier):
        train_trees(sites=3, **options)


@pytest.mark.parametrize(
    ("factors", "is_flagged"),
    [((-1, 1), False), ((-12, 12), True), ((1, -1), True), ((-1e6, 1), True)],
    ids=["negated", "negated and scaled", "negative Hessians", "out of range"],
)
def test_bad_site_has_bounded_influence_without_secure_sum(factors, is_flagged, monkeypatch):
    def corrupt_reply(host, query, site_name, reply):
        if query in GRADIENT_QUERIES and site_name == next(iter(host.sites)):
            sums = (reply.arrays["sums"] * factors).astype(np.int64)
            return Section({}, reply.arrays | {"sums": sums})
        return None

    expected = get_pooled_model().evaluate(TEST_TABLE)["accuracy"]
    intercept_replies(monkeypatch, corrupt_reply)
    run = train_trees(sites=10, tree_options={"secure_sum": False})
    assert measure_accuracy(run) > expected - 2
    assert len(run.metrics["standing_out"]) == is_flagged


def test_site_with_wrong_labels_is_downweighted_under_secure_sum():
    renamed = pl.col("kind").replace("normal", "quiet")  # So that no threshold flags a site.
    tables = {
        f"site{seed}": create_flow_table(300, seed).with_columns(renamed) for seed in range(10)
    }
    swapped = pl.col("kind").replace({"quiet": "scan", "scan": "quiet"})
    tables["site0"] = tables["site0"].with_columns(swapped)
    run = train_trees(tables)
    assert all(metrics["secure_sum"] for metrics in run.metrics["rounds"][1:])
    assert run.metrics["standing_out"].keys() == {"site0"}
    records = convert_records(run.model, create_flow_table(seed=9).filter(kind="normal"))
    logits, _ = create_engine(run.model.model_file.parameters).run_inference(records)
    # At its full weight, the site would hold the odds of quiet against scan near 9.
    quiet, scan = (logits[:, run.model.classes.index(name)] for name in ("quiet", "scan"))
    assert np.median(quiet - scan) > np.log(100)


@pytest.mark.parametrize(
    ("site_count", "secure_sum", "is_masked"),
    [(2, True, False), (3, False, False), (3, True, True)],
)
def test_coordinator_sees_no_node_of_a_few_rows(site_count, secure_sum, is_masked, monkeypatch):
    send, visible_counts, names = Federation.send, [], set()

    def record_node_sizes(federation, query, sections, site_names=None):
        for name, reply in send(federation, query, sections, site_names):
            if query in queries.SUM_HISTOGRAMS:
                column_count = len(sections["tree"].arrays["columns"])
                visible_counts.extend(reply.arrays["counts"].sum(axis=1) / column_count)
                names.add(name)
            elif query in queries.COUNT_LEAF_ROWS:
                visible_counts.extend(reply.arrays["counts"][0])
            yield name, reply

    monkeypatch.setattr(Federation, "send", record_node_sizes)
    if not is_masked:  # A simulated site's sums are exact.
        use_network_protections(monkeypatch)
    options = {"sites": site_count, "split": "dirichlet:0.5"}
    run = train_trees(tree_options={"secure_sum": secure_sum}, **options)
    assert min(filter(None, visible_counts)) == MIN_ROWS_TO_DISCLOSE
    assert (names == {ALL_SITES}) == is_masked
    assert measure_accuracy(run) > get_pooled_model().evaluate(TEST_TABLE)["accuracy"] - 2


def test_missing_values_and_categories_are_learned():
    rng = np.random.default_rng(0)
    values, is_missing = rng.normal(size=1500), rng.random(1500) < 0.3
    codes = rng.integers(12, size=1500)
    table = pl.DataFrame(
        {
            "value": np.where(is_missing, np.nan, values),
            "group": [f"group {chr(97 + code)}" for code in codes],
            "kind": np.where(is_missing & (codes % 3 > 0), "yes", "no"),
        }
    )
    assert measure_accuracy(train_trees(table), table) == 100


def test_narrow_range_far_from_zero_is_resolved():
    pressures = np.random.default_rng(0).normal(1013, 0.5, 2000)
    table = pl.DataFrame(
        {"pressure": pressures, "kind": np.where(pressures > 1013.2, "up", "down")}
    )
    assert measure_accuracy(train_trees(table, rounds=3), table) > 99


def test_many_classes_are_learned_including_a_rare_one():
    rng = np.random.default_rng(0)
    labels = np.append(rng.integers(1, 24, 2400), [0] * 12)
    first, second = np.array(np.divmod(labels, 5)) + rng.normal(0, 0.05, (2, len(labels)))
    table = pl.DataFrame({"first": first, "second": second, "kind": [f"c{n}" for n in labels]})
    model = train_trees(table).model
    assert model.evaluate(table)["macro_f1"] > 97
    assert model.predict(table[-12:])["prediction"].to_list() == ["c0"] * 12


def test_small_table_stops_before_overfitting():
    run = train_trees(create_noisy_table(200), None, {"early_stopping_rounds": 7}, rounds=500)
    history, best_round = run.metrics["rounds"], run.metrics["kept_round"]
    assert len(history) - 1 == best_round + 7 < 500
    assert history[best_round]["brier"] == min(metrics["brier"] for metrics in history)
    assert measure_accuracy(run) > 65


@cache
def create_drifted_table():
    """The label is the sign of a number. One site has the opposite rule where it is large."""
    rng = np.random.default_rng(0)
    values, sites = (
        rng.normal(size=12_000),
        rng.choice(list("abcd"), 12_000, p=[0.2, 0.2, 0.2, 0.4]),
    )
    is_positive = (values > 0) ^ ((sites == "d") & (np.abs(values) > 1))
    return pl.DataFrame({"value": values, "site": sites, "kind": np.where(is_positive, "p", "n")})


def test_weakest_site_gets_more_weight():
    def measure_weakest_site(strategy):
        options = {"site_column": "site", "strategy": strategy, "aggregate": "mean"}
        model = train_trees(create_drifted_table(), **options).model
        records = convert_records(model, pl.DataFrame({"value": [2.0]}))
        (logits,), _ = create_engine(model.model_file.parameters).run_inference(records)
        return logits[model.classes.index("n")] - logits[model.classes.index("p")]

    assert measure_weakest_site("fair") > measure_weakest_site("fedavg") + 0.1


def test_personalized_model_learns_its_sites_rule(tmp_path):
    table = create_drifted_table()
    run = train_trees(table, tmp_path, site_column="site", adapt=True)
    rows = table.filter(site="d")
    personalized = vedette.load(tmp_path / "sites/d.vedette")
    assert personalized.evaluate(rows)["accuracy"] > max(95, measure_accuracy(run, rows) + 10)


def test_unseen_attack_has_a_high_anomaly_score():
    model = train_trees(create_flow_table(3000), false_alarm_rate=0.03).model
    unseen = generate_flow_table({"flood": 200}, np.random.default_rng(1))
    normal = create_flow_table(seed=1).filter(kind="normal")
    engine = create_engine(model.model_file.parameters)
    unseen_scores, normal_scores = (
        engine.run_inference(convert_records(model, frame))[1] for frame in (unseen, normal)
    )
    assert np.median(unseen_scores) > np.quantile(normal_scores, 0.95)
    assert model.predict(unseen)["alert"].mean() > 0.8
    assert model.predict(normal)["alert"].mean() < 0.08


def test_engine_matches_row_by_row_traversal():
    table = add_edge_case_values(create_flow_table()).with_columns(
        bytes_out=pl.when(pl.col("kind") != "scan").then("bytes_out")  # Splits on NaN alone.
    )
    model = train_trees(table, rounds=3).model
    arrays = model.model_file.parameters.arrays
    forest = Forest.from_arrays(arrays)
    records = convert_records(model, add_edge_case_values(create_flow_table(600, seed=1)))
    column_edges = np.split(forest.edges, np.cumsum(forest.edge_counts)[:-1])
    bins = [
        np.where(np.isnan(values), 0, 1 + np.searchsorted(edges, values, "right"))
        for values, edges in zip(records.numeric_features.T, column_edges, strict=True)
    ]
    expected = np.tile(arrays["bias"], (records.row_count, 1))
    for row, row_bins in enumerate(np.column_stack([*bins, records.category_codes])):
        for (columns, rules), leaves in forest.list_trees():
            leaf = 0
            for split, (parent, first_bin, last_bin) in enumerate(rules.tolist()):
                if parent == leaf and not first_bin <= row_bins[columns[split]] <= last_bin:
                    leaf = split + 1
            expected[row] += forest.compute_leaf_logits()[leaves][leaf]
    logits, _ = create_engine(model.model_file.parameters).run_inference(records)
    np.testing.assert_allclose(logits, expected, atol=1e-5)


def test_contributions_sum_to_the_logits():
    model = get_pooled_model()
    engine, records = create_engine(model.model_file.parameters), convert_records(model, TABLE)
    contributions, (logits, _) = (
        engine.compute_contributions(records),
        engine.run_inference(records),
    )
    residuals = logits - contributions.sum(axis=1)
    assert np.ptp(residuals, axis=0).max() < 1e-4
    np.testing.assert_allclose(residuals[0], logits.mean(axis=0), atol=0.1)
    by_column = np.abs(contributions[:, :, model.classes.index("c")]).mean(axis=0)
    assert model.columns[by_column.argmax()] == "color"


@pytest.mark.parametrize(
    ("key", "corrupt_array"),
    [
        ("edges", lambda values: values[::-1]),
        ("edge_counts", lambda values: values + 300),
        ("split_counts", lambda values: -values),
        ("split_columns", lambda values: values + 4),
        ("split_rules", lambda values: values | 128),
        ("leaf_values", lambda values: values[1:]),
        ("leaf_scales", lambda values: values + 1e30),
        ("leaf_counts", lambda values: np.tile(values, 2)),
        ("bias", lambda values: values[1:]),
    ],
)
def test_corrupt_file_is_rejected(key, corrupt_array, tmp_path):
    model_file = get_pooled_model().model_file
    arrays = model_file.parameters.arrays
    parameters = replace(model_file.parameters, arrays=arrays | {key: corrupt_array(arrays[key])})
    replace(model_file, parameters=parameters).save(tmp_path / "m.vedette")
    with raises_error(ErrorCode.CORRUPT_FILE, f"network/{key}"):
        vedette.load(tmp_path / "m.vedette")


def test_networked_site_trains_and_refuses_invalid_indices(tmp_path):
    with ExitStack() as exit_stack:
        site = InProcessSite(tmp_path, exit_stack, TABLE).begin_run(model=NAME, rounds=2)
        model_file = site.train_model().model_file
        # The bins differ, because a networked site without peers merges its small counts.
        simulated = vedette.train(TABLE, label="kind", model=NAME, rounds=2)
        accuracy = vedette.Model(model_file).evaluate(TEST_TABLE)["accuracy"]
        assert accuracy > measure_accuracy(simulated) - 2
        forest = Section({"round": 1}, model_file.parameters.arrays | {"class_errors": np.ones(3)})
        search = SplitSearch(*np.zeros((3, 1), np.int64), np.zeros((1, MAX_BIN_COUNT), np.uint8), 1)
        tree = serialize_tree(Splits.from_rows([(0, 0, 0, 5)]), search)
        request = {"forest": forest, "tree": tree, "weights": Section()}
        assert site.is_accepted("sum_histograms", **request)
        assert "shares" in site.get_refusal_reason("sum_histograms_securely", **request)
        index_keys = "split_columns", "leaves", "columns", "classes"
        invalid_trees = {
            key: replace(tree, arrays=tree.arrays | {key: tree.arrays[key] + 9})
            for key in index_keys
        }
        invalid_trees["cells"] = replace(tree, arrays=tree.arrays | {"cells": search.cells[:, 1:]})
        for key in tree.metadata:
            invalid_trees[key] = replace(tree, metadata=tree.metadata | {key: 99})
        for key, invalid in invalid_trees.items():
            assert key in site.get_refusal_reason("sum_histograms", **request | {"tree": invalid})
        invalid = replace(forest, arrays=forest.arrays | {"leaf_values": np.zeros((1, 3), np.int8)})
        assert "leaf_values" in site.get_refusal_reason(
            "sum_leaves", **request | {"forest": invalid}
        )


def test_training_and_scoring_do_not_import_pytorch(tmp_path):
    create_flow_table(300).write_csv(tmp_path / "rows.csv")
    program = (
        "import sys, vedette\n"
        f"vedette.train('rows.csv', 'run', label='kind', model='{NAME}', sites=2, rounds=2)\n"
        "vedette.load('run/model.vedette').predict('rows.csv')\n"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
