"""The rendered reports, in headless Chromium."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from chromium import start_chromium
from markupsafe import escape
from table_fixtures import create_flow_table, train_table_run

import vedette
from vedette.experiments.recipes.paper_metrics import compute_classifier_metrics
from vedette.experiments.recipes.registry import ReproductionRow
from vedette.report.comparison import GainOutcome
from vedette.report.footnotes import extract_footnotes
from vedette.report.page import format_percent, format_signed
from vedette.scoring.metrics import ConfusionCounts, compute_cross_site_metrics
from vedette.traffic import synthetic
from vedette.traffic.logs.zeek import write_conn_log

INJECTION_STRINGS = ['"><img src=x>', "</style><script>1</script>", r"$\frac{1$ {{7*7}}"]


@pytest.fixture(scope="module")
def browser():
    with start_chromium() as chrome:
        yield chrome


@pytest.fixture
def open_report(browser):
    """Open a run's report, check the invariants of all reports, and return a text selector."""

    def get_texts(selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.innerText ?? '')"
        return browser.execute_script(script, selector)

    def open_and_check(run_directory):
        browser.get((run_directory / "report.html").as_uri())
        assert browser.get_log("browser") == []  # Any fetch would be blocked, and logged.
        assert get_texts("script, img, link, iframe") == []
        for width in (400, 1280):
            browser.set_window_size(width, 900)
            overflow = "const e = document.documentElement; return e.scrollWidth - e.clientWidth"
            assert browser.execute_script(overflow) == 0
        assert not re.search(r"\b(None|nan)\b|\{'", *get_texts("body"))
        return get_texts

    return open_and_check


def test_detector_report_with_two_sites(open_report, tmp_path):
    test_table = create_flow_table(600, seed=1)
    run = train_table_run(None, tmp_path, sites=2, classes="binary", test=test_table, adapt=True)
    get_texts = open_report(tmp_path)
    alerts = run.model.predict(test_table)["alert"]
    is_normal = test_table["kind"] == "normal"
    detection_rate, false_alarm_rate = (
        100 * alerts.filter(mask).mean() for mask in (~is_normal, is_normal)
    )
    assert re.findall(r"[\d.]+%", *get_texts("h1")) == [
        format_percent(detection_rate),
        format_percent(false_alarm_rate),
    ]
    assert get_texts("h2") == [
        *("Learning curves", "Results", "Feature importance", "Sites", "Gain by site"),
        *("INT8 quantization", "Leakage audit", "Data sent by the sites", "Notes", "Settings"),
    ]
    assert len(get_texts("svg")) == 4
    assert get_texts(".finding .figure")[-1] == format_signed(run.metrics["gain"]["points"])
    cells = [int(cell or 0) for cell in get_texts(".confusion tr + tr td")[:4]]
    assert cells == [n for row in run.metrics["test"]["confusion"].values() for n in row.values()]
    assert get_texts(".brand")[0].endswith("train")
    assert get_texts("#settings pre") == [(tmp_path / "config.toml").read_text()]


def test_report_with_1000_sites_and_40_classes(open_report, browser, tmp_path):
    rng = np.random.default_rng(0)
    class_indices = np.arange(2000) % 40
    labels = [f"k{index}" for index in class_indices]
    table = pl.DataFrame({"x": class_indices + rng.normal(size=2000), "kind": labels})
    run = train_table_run(table, sites=2, rounds=1)
    # Training 1,000 sites is slow, so their confusion counts are random.
    counts = {f"s{index}": rng.poisson(0.01 + np.eye(40) * rng.random()) for index in range(1000)}
    classes = tuple(run.model.classes)
    no_scores = np.zeros((2, 1), int)
    run.metrics["held_out"] = compute_cross_site_metrics(
        {name: ConfusionCounts(classes, matrix, no_scores) for name, matrix in counts.items()}
    )
    run.metrics["sent"]["sites"] = dict.fromkeys(counts, run.metrics["sent"]["sites"]["site-1"])
    run.save(tmp_path)
    get_texts = open_report(tmp_path)
    worst = min(np.trace(matrix) / matrix.sum() for matrix in counts.values())
    assert (
        get_texts(".finding .figure")[2]
        == get_texts("#sites .bar")[0]
        == format_percent(100 * worst)
    )
    assert (len(get_texts("#sites tbody tr")), len(get_texts(".confusion tr + tr td"))) == (
        1000,
        1600,
    )
    assert browser.execute_script("return document.body.scrollHeight") < 7200
    assert (tmp_path / "report.html").stat().st_size < 1e6


@pytest.mark.parametrize("run", [train_table_run, vedette.compare])
def test_user_text_is_escaped(open_report, tmp_path, run):
    names = [*INJECTION_STRINGS[:2], "w" * 300]
    table = create_flow_table(900).with_columns(
        pl.col("kind").replace(["normal", "scan", "guessing"], INJECTION_STRINGS),
        pl.lit(1).alias(INJECTION_STRINGS[0]),
        site=pl.Series(names * 300),
    )
    options = {"seeds": 1} if run is vedette.compare else {}
    run(
        table,
        tmp_path,
        label="kind",
        site_column="site",
        ignore=INJECTION_STRINGS[:1],
        rounds=3,
        **options,
    )
    get_texts = open_report(tmp_path)
    assert set(get_texts(".confusion [scope=row]")) == set(INJECTION_STRINGS)
    assert set(get_texts("#sites tbody th .name")) == set(names)
    assert INJECTION_STRINGS[0] in get_texts("#audit .name")
    assert set(INJECTION_STRINGS) <= set(get_texts(".legend .name"))


def test_unlabeled_traffic_report_claims_no_accuracy(open_report, tmp_path):
    logs = [tmp_path / "east.log", tmp_path / "west.log"]
    for seed, log in enumerate(logs):
        day = synthetic.generate_benign_day(
            np.random.default_rng(seed), f"10.0.{seed}", 1.7e9, host_count=3
        )
        write_conn_log([synthetic.merge_by_end_time([day])], log)
    vedette.train(logs, tmp_path / "run")
    get_texts = open_report(tmp_path / "run")
    assert len(re.findall(r"[\d.]+%", *get_texts("h1"))) == 1
    assert get_texts(".finding .figure")[0] == "Not measured"
    assert "accuracy" not in get_texts("body")[0].lower()


def test_report_without_test_rows_says_so(open_report, tmp_path):
    train_table_run(None, tmp_path, model="knn", test_share=0)
    get_texts = open_report(tmp_path)
    assert "held out" in get_texts("h1")[0]
    assert "training rows" in get_texts(".alert")[-1]


def test_leakage_warning_is_shown(open_report, tmp_path):
    noise = pl.DataFrame({"x": np.random.default_rng(0).random(400), "kind": ["a", "b"] * 200})
    train_table_run(noise, tmp_path / "clean", model="tree")
    assert open_report(tmp_path / "clean")(".alert") == []
    train_table_run(noise, tmp_path / "leaky", model="tree", test=noise[:100])
    get_texts = open_report(tmp_path / "leaky")
    assert get_texts(".alert a[href='#audit']")
    assert "duplicate" in get_texts(".alert")[0]
    assert any("100 of 100 rows" in row for row in get_texts("#audit tr"))


def test_comparison_report_shows_each_sites_gain(open_report, tmp_path):
    sites = [
        create_flow_table(),
        create_flow_table(seed=1),
        create_flow_table(seed=2).filter(kind="normal"),
    ]
    arms = vedette.compare(sites, tmp_path, label="kind", rounds=8, seeds=1)["arms"]
    get_texts = open_report(tmp_path)
    assert ". 1 site " in get_texts("h1")[0]
    assert get_texts("#sites .tag")[-1] == GainOutcome.NO_BASELINE
    local_sites, _, federated_sites, _ = (arm["sites"] for arm in arms)
    for name, site in local_sites.items():
        gain = federated_sites[name]["accuracy"]["mean"] - site["accuracy"]["mean"]
        assert federated_sites[name]["gain"]["mean"] == pytest.approx(gain)
    assert {"INT8 quantization", "Leakage audit", "Data sent by the sites"} < set(get_texts("h2"))


def test_reproduce_prints_report_path(open_report, cli, monkeypatch, tmp_path):
    true_classes = np.arange(90) % 3
    detail = compute_classifier_metrics(
        true_classes, np.eye(3)[true_classes], ["desert", "green", "water"]
    )
    rows = [
        ReproductionRow("a", "accuracy", 90.0, 95.0, detail=detail),
        ReproductionRow("b", "accuracy", 99.0, 99.5),
    ]
    monkeypatch.setattr("vedette.experiments.recipes.shff.run_recipe", lambda recipe: iter(rows))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    output = cli("reproduce", "shff", "--json")
    assert list(json.loads(output.out)["rows"][0]) == ["name", "metric", "ours", "paper", "note"]
    get_texts = open_report(Path(re.search(r"/\S+/report\.html", output.err)[0]).parent)
    assert get_texts("h1")[0].startswith("1 of 2 accuracies")
    assert (len(get_texts("svg")), get_texts(".confusion .right")) == (3, ["30"] * 3)


@pytest.mark.parametrize(
    ("protection", "expected_text"),
    [({"secure_aggregation": True}, "only sums over sites"), ({"privacy_epsilon": 5}, "ε = ")],
)
def test_protections_are_reported_and_apply_only_to_federated_arm(
    open_report, tmp_path, protection, expected_text
):
    options = {"label": "kind", "sites": 3, "rounds": 3, "model": "linear-svm", "adapt": False}
    vedette.train(create_flow_table(3000), tmp_path / "train", **options, **protection)
    get_texts = open_report(tmp_path / "train")
    assert expected_text in get_texts("#sent .lead")[0]
    assert "only sums" in get_texts("#sites .lead")[0]
    comparison = vedette.compare(
        create_flow_table(3000), tmp_path / "compare", seeds=1, **options, **protection
    )
    assert [arm["training"] for arm in comparison["arms"]] == ["alone", "federated", "pooled"]
    assert "privacy" not in comparison["arms"][-1]["first_seed"]
    assert expected_text in open_report(tmp_path / "compare")("#sent .lead")[0]


def test_flagged_site_is_listed_with_reason(open_report, tmp_path):
    run = train_table_run(sites=2, rounds=1)
    run.metrics["standing_out"] = {"site-2": "its updates were far longer than the others'"}
    run.save(tmp_path)
    *_, alert = open_report(tmp_path)(".alert")
    assert re.search("site-2.*far longer", alert)


def test_run_without_personalized_models_is_reported_as_networked(open_report, tmp_path):
    run = train_table_run(sites=2, rounds=1)
    run.save(tmp_path / "simulated")
    assert "would receive" in open_report(tmp_path / "simulated")("#sent .lead")[0]
    replace(run, personalized_model_files={}).save(tmp_path / "served")
    get_texts = open_report(tmp_path / "served")
    assert get_texts(".brand")[0].endswith("serve")
    assert "simulated" not in get_texts("body")[0]


@pytest.mark.parametrize(("rounds", "is_unconverged"), [(10, True), (150, False)])
def test_unconverged_run_gets_warning(rounds, is_unconverged):
    assert (b"not converged" in train_table_run(rounds=rounds).report()) == is_unconverged


def test_notes_that_differ_only_in_first_sentence_share_footnote():
    common_note = "Over all test rows, as the code does."
    other_note = "A substitute for the paper's own data. Small."
    notes, footnotes = extract_footnotes(
        [f"± 0.1. {common_note}", f"± 0.4. {common_note}", "± 2.0.", other_note, ""]
    )
    assert notes == [("± 0.1", 1), ("± 0.4", 1), ("± 2.0", None), ("", 2), ("", None)]
    assert footnotes == [common_note, other_note]


def test_user_text_is_escaped_without_browser():
    """Keeps escaping tested where Chromium is not installed."""
    labels = pl.col("kind").replace(["normal", "scan", "guessing"], INJECTION_STRINGS)
    page = train_table_run(create_flow_table(300).with_columns(labels), rounds=1).report().decode()
    for text in INJECTION_STRINGS[:2]:
        assert text not in page
        assert escape(text) in page
