"""The differences between the sums before and after a site leaves or joins, on synthetic tables."""

from itertools import count

import numpy as np
import polars as pl
import pytest
from site_changes import CHANGING_SITE, change_sites, create_changing_simulation
from table_fixtures import create_flow_table, train_table_run

from vedette.federation.protections.sampling.roster import Roster
from vedette.federation.queries.preparation import COUNT_EXAMPLES, COUNT_NUMBERS
from vedette.federation.site import OMITTED_FRACTION
from vedette.models.logistic.queries import COUNT_INPUT_ROWS
from vedette.section import Section

TREE_OPTIONS = {"boosted-trees": {"depth": 2, "trees_per_round": 1, "learning_rate": 0.5}}


def create_grid(simulation):
    column_count = len(simulation.preparation.spec.model_file.schema.numeric_columns)
    return Section({"normal_only": False}, {"origins": np.zeros(column_count)})


def sum_histograms(simulation):
    return simulation.federation.aggregate(COUNT_NUMBERS, grid=create_grid(simulation))["cells"]


def measure_disclosed_fraction(monkeypatch, change, **options):
    """Return the fraction of the site's cells of 1 to 4 rows that a difference of sums equals."""
    simulation, transport = create_changing_simulation(monkeypatch, change, **options)
    before = sum_histograms(simulation)
    transport.apply_change()
    after = sum_histograms(simulation)
    np.testing.assert_array_equal(sum_histograms(simulation), after)
    site = simulation.host.sites[CHANGING_SITE]
    ((_, own),) = COUNT_NUMBERS.execute([site], grid=create_grid(simulation))
    own_counts = own.arrays["cells"]
    # Elsewhere the other sites have too few rows to omit any, but could have had this site's.
    is_tested = (own_counts > 0) & (own_counts < 5) & (before - own_counts >= 5)
    assert is_tested.sum() >= 30
    return np.mean(np.abs(before - after)[is_tested] == own_counts[is_tested])


@pytest.mark.parametrize("change", ["disconnect", "remove", "join"])
@pytest.mark.parametrize("secure_aggregation", [False, True])
def test_difference_of_sums_does_not_isolate_a_site(monkeypatch, change, secure_aggregation):
    options = {"sites": 4, "secure_aggregation": secure_aggregation}
    assert measure_disclosed_fraction(monkeypatch, change, **options) < 0.35


def test_difference_of_unsampled_sums_isolates_a_site(monkeypatch):
    monkeypatch.setattr("vedette.federation.site.OMITTED_FRACTION", 0)
    assert measure_disclosed_fraction(monkeypatch, "disconnect", sites=4) == 1


@pytest.mark.parametrize("change", ["disconnect", "remove"])
def test_two_remaining_sites_suppress_a_sample(monkeypatch, change):
    simulation, transport = create_changing_simulation(monkeypatch, change, sites=3)
    training_row_count = simulation.preparation.spec.class_row_counts.sum()
    transport.apply_change()
    expected = (1 - OMITTED_FRACTION) * 2 / 3 * training_row_count
    assert sum_histograms(simulation)[0].sum() == pytest.approx(expected, rel=0.08)


def create_table_with_concentrated_class(rare_counts):
    row = pl.int_range(pl.len())
    tables = {
        f"site-{number}": create_flow_table(200, number).with_columns(
            kind=pl.when(row < rare_count).then(pl.lit("rare")).otherwise("kind")
        )
        for number, rare_count in enumerate(rare_counts, start=1)
    }
    return pl.concat(table.with_columns(site=pl.lit(name)) for name, table in tables.items())


def test_logistic_path_continues_after_a_departure_removes_a_class(monkeypatch):
    change_sites(monkeypatch, "disconnect", lambda query, _: query.name == "sum_logistic_errors")
    data = create_table_with_concentrated_class([30, 4, 4, 4])
    run = train_table_run(data, model="logistic", site_column="site")
    first, second = run.metrics["rounds"][1:3]
    assert second["validation_loss"] > first["validation_loss"]
    assert run.metrics["kept_round"] > 2


def test_class_that_a_departure_makes_rare_is_withheld(monkeypatch):
    data = create_table_with_concentrated_class([30, 4, 0, 0])
    simulation, transport = create_changing_simulation(
        monkeypatch, "disconnect", data=data, site_column="site"
    )
    rare_index = simulation.preparation.spec.model_file.labels.classes.index("rare")
    assert simulation.federation.aggregate(COUNT_EXAMPLES)["examples"][rare_index] > 10
    transport.apply_change()
    assert simulation.federation.aggregate(COUNT_EXAMPLES)["examples"][rare_index] == 0


@pytest.mark.parametrize("step", ["share_secrets", COUNT_INPUT_ROWS.name])
@pytest.mark.parametrize("site_count", [3, 4])
def test_sum_is_not_unmasked_after_a_dropout(monkeypatch, step, site_count):
    simulation, transport = create_changing_simulation(monkeypatch, "disconnect", sites=site_count)
    federation = simulation.federation
    federation.reported_counts.spec = simulation.preparation.spec
    requests = []
    transport.is_due = lambda query, sections: (
        requests.append((query.name, "sample" in sections)) or query.name == step
    )
    list(federation.send(COUNT_INPUT_ROWS, {}, federation.site_names))
    unmasked = [requests[index - 1] for index, (name, _) in enumerate(requests) if name == "unmask"]
    assert unmasked == [(COUNT_INPUT_ROWS.name, True)] * (site_count > 3)


@pytest.mark.parametrize(
    ("model", "change"), [("boosted-trees", "disconnect"), ("logistic", "join")]
)
def test_run_finishes_with_a_good_model_and_flags_no_site(monkeypatch, model, change):
    loss_counter = count()
    change_sites(
        monkeypatch,
        change,
        lambda query, sections: query.name.startswith("measure_") and next(loss_counter) == 2,
    )
    run = train_table_run(model=model, sites=4, rounds=5, adapt=True, options=TREE_OPTIONS)
    assert run.metrics["standing_out"] == {}
    assert CHANGING_SITE in run.metrics["notes"][0]
    assert run.model.evaluate(create_flow_table(seed=9))["accuracy"] > 95
    for key in ("held_out", "own_copies"):
        site_row_counts = [site["rows"] for site in run.metrics[key]["sites"].values()]
        assert sum(site_row_counts) == run.metrics[key]["rows"]


def test_each_set_of_sites_has_its_own_sample_but_the_first():
    members, roster = list("abcdef"), Roster(is_enabled=True)
    roster.record_sum(members)
    keys = []
    for responders in ("bcdef", "cdef", "bcdef"):
        roster.record_responders(members, responders)
        keys.append(roster.select_sample(members, members)["sample"].metadata["key"])
    assert keys[0] == keys[2] != keys[1]
    roster.record_responders(members, members)
    assert roster.select_sample(members, members) == roster.select_sample(members, "ace") == {}
