"""Training on a sample of a table that exceeds `max_rows`."""

import numpy as np
import onnxruntime
import polars as pl
import pytest
from assertions import raises_error

import vedette
from vedette.config.settings import load_settings
from vedette.errors import ErrorCode
from vedette.features.sampling import RowSampler, compute_row_cap
from vedette.features.schema import MIN_ROWS_TO_DISCLOSE
from vedette.federation.queries.preparation.sampling import BALANCE_SAMPLE
from vedette.federation.splits import Split
from vedette.io.tables import chunks
from vedette.scoring.holdout import HoldoutRule
from vedette.training.inputs import read_dataset, resolve_inputs
from vedette.training.partition import pool_datasets
from vedette.training.simulation import Simulation

CLASS_NAMES = np.array(["normal", "flood", "implant"])


def create_table(row_count, seed=0, fractions=(0.9, 0.095, 0.005), class_names=CLASS_NAMES):
    """Return overlapping classes, sorted by class, so that the priors decide many predictions."""
    rng = np.random.default_rng(seed)
    classes = np.sort(rng.choice(3, row_count, p=fractions))
    first, second = rng.normal(size=(2, row_count)) + 2.5 * np.array([classes == 1, classes == 2])
    return pl.DataFrame({"first": first, "second": second, "kind": class_names[classes]})


def read_sample(source, max_rows, **options):
    return read_dataset("all", source, load_settings(label="kind", max_rows=max_rows, **options))


def count_input_rows(dataset):
    rows = dataset.frame.select("kind", weight=pl.Series(dataset.sample.weights))
    return {name: round(count) for name, count in rows.group_by("kind").sum().rows()}


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_CELL_COUNT", 16 * 1000)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_sample_is_bounded_and_has_every_row_of_a_rare_class(suffix, tmp_path):
    table = create_table(20_000).with_row_index("row").with_columns(text=pl.format("r{}", "row"))
    getattr(table, f"write_{suffix}")(path := tmp_path / f"table.{suffix}")
    dataset = read_sample(path, 2000)
    frame = dataset.frame
    assert 1400 <= frame.height <= 2000
    assert frame.equals(table[frame["row"].cast(int)].cast({"row": pl.Float64}))
    assert (frame["kind"] == "implant").sum() == (table["kind"] == "implant").sum()
    assert count_input_rows(dataset) == dict(table["kind"].value_counts().rows())
    normal_rows = frame.filter(kind="normal")["row"]
    assert normal_rows.mean() == pytest.approx(9000, rel=0.05)


def test_table_within_the_limit_is_not_sampled():
    table = create_table(2000)
    assert read_sample(table, 2000).frame.equals(read_sample(table, 0).frame)
    assert not read_sample(table, 2000).is_sampled
    assert read_sample(table, 1999).is_sampled


def test_invalid_number_in_a_sample_is_reported_at_its_line(tmp_path):
    table = create_table(10_000).cast({"first": pl.String})
    table[-1, "first"] = "12x"
    table.write_csv(path := tmp_path / "table.csv")
    with raises_error(ErrorCode.INVALID_VALUE, "10001", "12x"):
        read_sample(path, 2000)


def test_label_of_distinct_values_is_rejected_while_reading():
    sampler = RowSampler(10_000)
    sampler.select_rows(pl.int_range(20_000, eager=True))
    with raises_error(ErrorCode.INVALID_LABELS, "row_id"):
        sampler.compact_rows("row_id")


def test_private_run_uses_every_row():
    assert read_sample(create_table(3000), 1000, privacy_epsilon=3).frame.height == 3000


def test_windows_are_sampled_as_consecutive_rows():
    table = create_table(20_000, fractions=(0.5, 0.5, 0)).with_row_index("row")
    rows = read_sample(table, 5000, model="lstm-attention").frame["row"]
    assert len(rows) <= 5000
    assert (rows.diff() == 1).mean() > 0.99


@pytest.mark.parametrize(
    ("row_counts", "expected"), [([10, 20], 100), ([10, 200, 300], 45), ([90, 90], 50)]
)
def test_row_cap_spares_small_datasets(row_counts, expected):
    assert compute_row_cap(row_counts, 100) == expected


def test_sites_share_the_limit_and_pool_to_a_uniform_sample():
    tables = [create_table(count).with_columns(size=count) for count in (12_000, 600, 4000)]
    inputs = resolve_inputs(tables, None, None, label="kind", max_rows=4000)
    datasets = inputs.read_datasets()
    assert sum(dataset.frame.height for dataset in datasets) <= 4000
    assert [dataset.is_sampled for dataset in datasets] == [True, False, True]
    pooled = pool_datasets(datasets, "all", inputs.settings)
    assert count_input_rows(pooled) == dict(pl.concat(tables)["kind"].value_counts().rows())
    sizes = pooled.frame.filter(kind="normal")["size"]
    assert (sizes == 12_000).mean() == pytest.approx(12_000 / 16_600, abs=0.04)


def test_evaluation_has_the_input_priors_and_splits_follow_the_holdout_rule():
    table = create_table(100_000, fractions=(0.98, 0.01, 0.01))
    settings = load_settings(label="kind", model="logistic", max_rows=20_000, test_share=0.4)
    simulation = Simulation([read_dataset("all", table, settings)], settings)
    (site,) = simulation.host.sites.values()
    training, test = (site.row_classes[site.get_row_indices(s)] for s in (Split.TRAIN, Split.TEST))
    assert (training > 0).mean() > 0.08
    assert (test > 0).mean() == pytest.approx(0.02, abs=0.006)
    assert simulation.preparation.input_row_count == 100_000
    model_file = simulation.preparation.spec.model_file
    rule = HoldoutRule.from_section(model_file.extra_sections["holdout"])
    columns = site.dataset.frame.select(model_file.schema.columns).get_columns()
    assert (rule.select_rows(model_file.schema, columns) == (site.row_splits != Split.TRAIN)).all()


@pytest.mark.parametrize("rare_count", [MIN_ROWS_TO_DISCLOSE - 1, MIN_ROWS_TO_DISCLOSE])
def test_networked_site_omits_the_oversampling_sum_of_a_small_class(rare_count):
    common, rare = create_table(5000, fractions=(0.9, 0.1, 0)), create_table(50, 1, (0, 0, 1))
    settings = load_settings(label="kind", model="logistic", max_rows=1000)
    tables = {"few": pl.concat([common, rare.head(rare_count)]), "many": pl.concat([common, rare])}
    datasets = [read_dataset(name, table, settings) for name, table in tables.items()]
    site = Simulation(datasets, settings).host.sites["few"]

    def get_rare_sum():
        ((_, reply),) = BALANCE_SAMPLE.execute([site])
        return reply.arrays["log_oversampling"][site.labels.classes.index(CLASS_NAMES[2])]

    exact_sum = get_rare_sum()
    site.is_networked = True
    assert exact_sum > 0
    assert get_rare_sum() == (exact_sum if rare_count == MIN_ROWS_TO_DISCLOSE else 0)


def test_threshold_from_a_sample_meets_the_false_alarm_rate():
    run = vedette.train(
        create_table(60_000), label="kind", model="logistic", max_rows=15_000, false_alarm_rate=0.05
    )
    assert "60,000" in run.metrics["notes"][0]
    metrics = run.model.evaluate(create_table(20_000, seed=1))
    assert metrics["false_alarm_rate"] == pytest.approx(5, abs=1.5)


def test_model_of_a_sample_predicts_with_the_input_priors(tmp_path):
    class_names = np.array(["car", "truck", "tank"])
    table, test = (create_table(60_000, seed, class_names=class_names) for seed in (0, 1))
    sampled = vedette.train(table, label="kind", model="logistic", max_rows=10_000).model
    sampled.save(tmp_path / "model.vedette")
    predictions = vedette.load(tmp_path / "model.vedette").predict(test, probabilities=True)
    # Without the correction it would be 0.04, the class's fraction of the sample.
    assert predictions["probability_tank"].mean() == pytest.approx(0.005, rel=0.3)
    sampled.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    numbers = test.select("first", "second").to_numpy().astype(np.float32)
    (exported,) = session.run(["prediction"], {"numbers": numbers})
    assert (exported == predictions["prediction"].to_numpy()).mean() > 0.9999
