"""A site with modified code, in the secure sums of trees and of logistic regression."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from assertions import raises_error
from interception import use_network_protections
from table_fixtures import create_flow_table, create_simulation

from vedette.errors import ErrorCode
from vedette.federation.protections.robust.masked_rounds import (
    InconsistentSumError,
    MaskedRounds,
    check_loss_reduction,
)
from vedette.federation.protections.sampling.roster import Roster
from vedette.federation.transport import ALL_SITES, TransportDecorator
from vedette.models.boosted_trees import bounded_sums
from vedette.models.boosted_trees.bounded_sums import compute_min_loss_reduction
from vedette.models.boosted_trees.queries import MEASURE_FOREST, SUM_HISTOGRAMS, SUM_LEAVES
from vedette.models.logistic.queries import SUM_DERIVATIVES
from vedette.scoring.probabilities import compute_log_softmax
from vedette.section import Section

TREES, LOGISTIC = "boosted-trees", "logistic"
BAD_SITE = "site-2"
QUERIES = SUM_HISTOGRAMS.secure, SUM_LEAVES.secure, MEASURE_FOREST, SUM_DERIVATIVES.secure
OPTIONS = {TREES: {"learning_rate": 0.3, "depth": 3}, LOGISTIC: {"regularization": 1}}
ATTACKS = {
    "negated and scaled": (TREES, {"sums": (-8, 1)}),
    "scaled sums": (TREES, {"sums": 15}),
    "scaled sums and loss": (TREES, {"sums": 15, "training": (1, 1, 15, 1)}),
    "inflated Hessians": (TREES, {"sums": (1, 100)}),
    "negative Hessians": (TREES, {"sums": (1, -100)}),
    "negated gradient": (LOGISTIC, {"gradient": -20}),
    "consistently scaled": (LOGISTIC, dict.fromkeys(["rows_and_loss", "gradient", "grams"], 1e3)),
    "doubled weight": (LOGISTIC, {"rows_and_loss": (1, 2), "gradient": 2, "grams": 2}),
    "not finite": (LOGISTIC, {"grams": np.nan}),
}


def train_model(model, factors, site_count, queries=QUERIES, first_reply=0):
    """Return the state of a run in which `BAD_SITE` multiplies its arrays by `factors`."""

    class CorruptingTransport(TransportDecorator):
        reply_count = 0

        def send(self, query, sections, site_names=None):
            if "weights" in sections:  # Modified code does not downweight itself.
                weights = Section(sections["weights"].metadata | {BAD_SITE: 1})
                sections = sections | {"weights": weights}
            for name, reply in super().send(query, sections, site_names):
                arrays = dict(reply.arrays)
                if name == BAD_SITE and query in queries:
                    self.reply_count += 1
                    for key in factors.keys() & arrays if self.reply_count > first_reply else ():
                        arrays[key] = (arrays[key] * factors[key]).astype(arrays[key].dtype)
                yield name, Section(reply.metadata, arrays)

    options = {"model": model, "sites": site_count, "rounds": 8, "options": OPTIONS}
    simulation = create_simulation(create_flow_table(900), CorruptingTransport, **options)
    return simulation.run_rounds(), simulation.federation.reported_counts.flagged_sites


@cache
def get_honest_loss(model):
    state, flagged_sites = train_model(model, {}, 6)
    assert not flagged_sites
    return state.history[state.best_round]["validation_loss"]


@pytest.mark.parametrize("attack", ATTACKS)
def test_group_of_the_bad_site_is_excluded(attack):
    model, factors = ATTACKS[attack]
    state, flagged_sites = train_model(model, factors, 6)
    assert state.history[-1]["excluded_sites"] == ["site-2", "site-4", "site-6"]
    assert BAD_SITE in flagged_sites
    assert "site-1" not in flagged_sites
    assert state.history[state.best_round]["validation_loss"] < get_honest_loss(model) + 0.05


@pytest.mark.parametrize("attack", ["negated and scaled", "negated gradient"])
def test_run_fails_if_no_round_is_consistent(attack):
    with raises_error(ErrorCode.DIVERGED, "secure_sum"):
        train_model(*ATTACKS[attack], site_count=3)


def test_best_earlier_round_is_kept_if_no_group_can_be_excluded():
    state, flagged_sites = train_model(TREES, {"sums": (1e6, 1)}, 3, [SUM_LEAVES.secure], 6)
    honest_state, _ = train_model(TREES, {}, 3)
    assert (state.best_round, state.history[-1]["discarded"]) == (3, True)
    assert state.history[:-1] == honest_state.history[:4]
    assert len(flagged_sites) == 1


def train_on_grouped_rows(monkeypatch, factor=1):
    """Return the last round's metrics. `BAD_SITE` multiplies its leaves' sums by `factor`."""

    def scale_sums(query, site_name, reply):
        is_scaled = (query.name, site_name) == (SUM_LEAVES.secure.name, BAD_SITE)
        return Section({}, {"sums": factor * reply.arrays["sums"]}) if is_scaled else None

    use_network_protections(monkeypatch, scale_sums)
    roster = Roster(register_exact_run=lambda row_counts: "A site has changed.")
    monkeypatch.setattr("vedette.federation.coordinator.Roster", lambda: roster)
    values = np.random.default_rng(0).normal(size=(3000, 4))
    table = pl.DataFrame(values).with_columns(kind=(3 * values[:, 0]).clip(-3, 3).astype(int))
    options = {"strategy": "fedavg", "options": {TREES: {"learning_rate": 0.3, "l2": 1}}}
    simulation = create_simulation(table, model=TREES, sites=3, rounds=10, **options)
    return simulation.run_rounds().history[-1]


def test_sampling_error_of_grouped_rows_discards_no_round(monkeypatch):
    assert "discarded" not in train_on_grouped_rows(monkeypatch)
    monkeypatch.setattr(bounded_sums, "_GRADIENT_ERROR_FACTOR", 0)
    assert "discarded" in train_on_grouped_rows(monkeypatch)


def test_scaled_sums_of_grouped_rows_are_detected(monkeypatch):
    with raises_error(ErrorCode.DIVERGED, "secure_sum"):
        train_on_grouped_rows(monkeypatch, factor=4)


def test_one_site_cannot_have_rounds_discarded_by_its_reported_loss():
    factors = {"training": (1, 1, 20, 1)}
    state, _ = train_model(TREES, factors, 3, [MEASURE_FOREST], first_reply=1)
    assert len(state.history) == 9
    assert not any("discarded" in metrics for metrics in state.history)


@pytest.mark.parametrize("class_count", [2, 7])
@pytest.mark.parametrize("step_size", [0.01, 0.3, 4])
def test_honest_sums_never_overstate_the_loss_reduction(class_count, step_size):
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(200, 1, class_count)) + rng.normal(size=(20, class_count))
    for leaf_logits in logits:
        is_true_class = np.eye(class_count, dtype=bool)[rng.integers(class_count, size=20)]
        before = compute_log_softmax(leaf_logits)
        probabilities = np.exp(before)
        terms = probabilities - is_true_class, probabilities * (1 - probabilities)
        sums = np.stack(terms, axis=-1).sum(axis=0, keepdims=True)
        step = -step_size * sums[..., 0] / np.abs(sums[..., 0]).max()
        actual = (compute_log_softmax(leaf_logits + step) - before)[is_true_class].sum()
        bound = compute_min_loss_reduction(sums, step)
        assert bound <= actual + 1e-4
        assert bound > 0.95 * actual or step_size > 0.01


@pytest.mark.parametrize("losses", [{}, {"site-1": (0, 0)}, {"site-1": (500, 900)}], ids=str)
def test_site_that_disconnects_or_restarts_is_credited_by_its_row_count(losses):
    federation = create_simulation(create_flow_table(900), sites=3, model=TREES).federation
    old_losses = dict.fromkeys(federation.site_names, (300, 300))
    with pytest.raises(InconsistentSumError):
        check_loss_reduction(federation, None, 100, old_losses, old_losses)
    others = {name: old_losses[name] for name in ("site-2", "site-3")}
    check_loss_reduction(federation, None, 100, old_losses, others | losses)
    with pytest.raises(InconsistentSumError):
        check_loss_reduction(federation, None, 2000, old_losses, others | losses)


def test_small_increases_in_loss_accumulate():
    federation = create_simulation(sites=3, model=TREES).federation
    checks, accepted = MaskedRounds({ALL_SITES: (1000, 1000)}), []
    for loss in range(1020, 1200, 20):
        attempt = loss, {ALL_SITES: (1000, loss)}
        result, checks = checks.run_round(federation, 2, lambda _, attempt=attempt: attempt)
        accepted.append(result)
    assert list(filter(None, accepted)) == [1020, 1040, 1060]
