"""The default model for tables. All data here is synthetic."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from assertions import raises_error
from interception import intercept_replies
from network.in_process_site import InProcessSite
from table_fixtures import create_flow_table, train_table_run

import vedette
from vedette.config.settings import load_settings
from vedette.errors import ErrorCode
from vedette.federation.checkpoint import Checkpoint
from vedette.federation.protections.robust.site_weights import ReportedCounts
from vedette.models.auto.weights import combine_losses
from vedette.scoring.detector import Detector
from vedette.section import Section

MEMBER_NAMES = {"dual-engine", "boosted-trees", "logistic"}
TABLE = create_flow_table(600)


def train_auto(data=TABLE, output=None, **options):
    return train_table_run(data, output, **{"model": "auto", "sites": 3, "rounds": 4} | options)


def create_noisy_table(row_count, seed=0):
    """The label's log odds are linear in the columns."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(row_count, 12))
    is_positive = features.sum(axis=1) / 2 + rng.logistic(size=row_count) > 0
    return pl.DataFrame(features).with_columns(kind=np.where(is_positive, "yes", "no"))


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("auto")


@pytest.fixture(scope="module")
def run(run_directory):
    return train_auto(output=run_directory, adapt=True)


def test_weights_are_reported_everywhere(run, run_directory, cli):
    weights = run.metrics["blend"]["weights"]
    assert weights.keys() == MEMBER_NAMES
    assert sum(weights.values()) == pytest.approx(1, abs=1e-3)
    assert vedette.inspect(run.model)["training"]["members"] == weights
    texts = (
        " ".join(run.metrics["notes"]),
        run.report().decode(),
        cli("inspect", run_directory / "model.vedette").out,
    )
    for name, weight in weights.items():
        assert all(f"{name} {weight:.0%}" in text for text in texts)


def test_report_plots_the_member_with_the_largest_weight(run):
    weights = {"dual-engine": 0.25, "boosted-trees": 0.75}
    blend = run.metrics["blend"] | {"weights": weights}
    report = replace(run, metrics=run.metrics | {"blend": blend}).report().decode()
    assert "Of boosted-trees," in report
    assert f"selected round ({blend['members']['boosted-trees']['kept_round']})" in report


def test_logits_are_weighted_sum_of_separately_trained_models(run):
    model_file = run.model.model_file
    records = model_file.schema.convert_frame(TABLE[run.model.columns])
    entries = model_file.parameters.metadata["members"]
    assert len(entries) > 1
    outputs = [
        Detector(train_auto(model=entry["model"]).model.model_file).compute_outputs(records)
        for entry in entries
    ]
    logits, anomaly_scores = Detector(model_file).compute_outputs(records)
    terms = (entry["weight"] * term for entry, (term, _) in zip(entries, outputs, strict=True))
    np.testing.assert_allclose(logits, sum(terms), atol=1e-4)
    np.testing.assert_array_equal(anomaly_scores, outputs[0][1])


def test_small_table_does_not_overfit():
    run = train_auto(create_noisy_table(400), rounds=None)
    losses = [metrics.get("validation_loss", 0) for metrics in run.metrics["rounds"]]
    assert len(losses) < 60
    assert max(losses) < 2
    weights = run.metrics["blend"]["weights"]
    assert max(weights, key=weights.get) == "logistic"
    # The Bayes accuracy is 77.
    assert run.model.evaluate(create_noisy_table(4000, seed=1))["accuracy"] > 72


@pytest.mark.parametrize(
    ("options", "flag", "skipped_names"),
    [
        ({"privacy_epsilon": 50}, "--privacy-epsilon", {"boosted-trees", "logistic"}),
        ({"aggregate": "median"}, "--aggregate median", {"boosted-trees", "logistic"}),
        ({"strategy": "fedma", "rounds": 1}, "--strategy fedma", {"boosted-trees"}),
        ({"sites": 65, "rounds": 1}, "64", {"boosted-trees", "logistic"}),
        ({"secure_aggregation": True, "rounds": 1, "smote": True}, "", set()),
    ],
)
def test_unsupported_member_is_skipped_with_reason(options, flag, skipped_names):
    blend = train_auto(create_flow_table(3000), **options).metrics["blend"]
    assert blend["skipped"].keys() == skipped_names
    assert blend["weights"].keys() == MEMBER_NAMES - skipped_names
    assert all(flag in reason for reason in blend["skipped"].values())


def test_members_are_skipped_if_network_makes_no_errors():
    table = create_noisy_table(8000).with_columns(
        column_0=pl.col("column_0") + 12 * (pl.col("kind") == "yes")
    )
    run = train_auto(table, rounds=30, validation_share=0.4)
    assert run.metrics["blend"]["weights"] == {"dual-engine": 1}
    assert "boosted-trees" in run.metrics["blend"]["skipped"]


def test_members_read_their_own_options():
    options = {"dual-engine": {"hidden": [8]}, "boosted-trees": {"leaves": 2}}
    settings = load_settings(options=options)
    assert settings.create_model().hidden == (8,)
    assert settings.to_resolved_dict()["options"]["boosted-trees"]["leaves"] == 2
    with raises_error(ErrorCode.INVALID_OPTION, "options.auto"):
        load_settings(options={"auto": {"hidden": [8]}})


@pytest.mark.parametrize("section_name", ["rounds", "boosted-trees rounds", "logistic rounds"])
def test_run_resumes_within_each_member(run, section_name, tmp_path, monkeypatch):
    original_save = Checkpoint.save

    def save_and_interrupt(checkpoint, sections):
        original_save(checkpoint, sections)
        if section_name in sections and len(sections[section_name].metadata["history"]) == 3:
            monkeypatch.undo()
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_auto(output=tmp_path, adapt=True)
    resumed = train_auto(output=tmp_path, adapt=True, resume=True)
    assert resumed.model.model_file.to_bytes() == run.model.model_file.to_bytes()
    assert resumed.metrics == run.metrics


def test_dual_engine_run_resumes_without_model_option(tmp_path):
    stored = train_auto(output=tmp_path, model="dual-engine")
    resumed = train_auto(output=tmp_path, model=None, resume=True)
    assert resumed.model.model_file.to_bytes() == stored.model.model_file.to_bytes()


@pytest.mark.parametrize("factor", [-30, 10**9])
def test_site_that_corrupts_secure_sums_does_no_harm(factor, monkeypatch):
    def corrupt_reply(host, query, site_name, reply):
        if site_name != "site-1":
            return None
        arrays = dict(reply.arrays)
        if query.name == "sum_blend_losses":  # It claims that only the network is wrong.
            arrays["losses"] = (np.arange(len(arrays["losses"])) == 0) * 400.0
        elif query.name.startswith(("sum_leaves", "sum_histograms")):
            arrays["sums"] = arrays["sums"] * [factor, 1]
        elif "gradient" in arrays and query.requires_secure_sum:
            arrays["gradient"] = arrays["gradient"] * factor
        return Section(reply.metadata, arrays)

    test_table = create_flow_table(2000, seed=1)
    options = {"sites": 4, "rounds": 10, "false_alarm_rate": 0.05}
    expected = train_auto(model="dual-engine", **options).model.evaluate(test_table)
    intercept_replies(monkeypatch, corrupt_reply)
    run = train_auto(**options)
    assert run.metrics["blend"]["weights"].get("boosted-trees", 0) < 0.5
    assert run.model.evaluate(test_table)["accuracy"] >= expected["accuracy"] - 1


def test_minority_cannot_select_candidate_that_harms_other_sites():
    by_site = {name: np.array([10.0, 20, 9]) for name in "abc"} | {"d": np.array([900.0, 0, 900])}
    assert combine_losses(by_site, ReportedCounts(load_settings())).argmin() == 2
    assert combine_losses(by_site, ReportedCounts(load_settings(aggregate="mean"))).argmin() == 1


def replace_last_member(model_file, **changes):
    *others, last = model_file.parameters.metadata["members"]
    metadata = model_file.parameters.metadata | {"members": [*others, last | changes]}
    return replace(model_file, parameters=Section(metadata, model_file.parameters.arrays))


@pytest.mark.parametrize(
    "changes",
    [{"weight": -1}, {"model": "other"}, {"encoder": None}, {"network": {"architecture": "blend"}}],
    ids=str,
)
def test_invalid_member_is_rejected_on_load(run, changes, tmp_path):
    replace_last_member(run.model.model_file, **changes).save(tmp_path / "m.vedette")
    with raises_error(ErrorCode.CORRUPT_FILE):
        vedette.load(tmp_path / "m.vedette")


def test_site_validates_member_requests(tmp_path):
    with ExitStack() as exit_stack:
        site = InProcessSite(tmp_path, exit_stack).begin_run(model="auto")
        model_file = site.train_model().model_file
        assert site.is_accepted("sum_blend_losses", **model_file.to_sections())
        for network in (
            model_file.list_members()[0][1].parameters,
            replace_last_member(model_file, network={"architecture": "later"}).parameters,
        ):
            sections = model_file.to_sections() | {"network": network}
            assert not site.is_accepted("sum_blend_losses", **sections)
        assert not site.is_accepted("measure_forest", forest=Section())
        assert not site.is_accepted("sum_logistic_errors", model=Section())
