"""Batch normalization statistics across sites that share no class."""

import numpy as np
import pytest
import torch
from table_fixtures import create_flow_table, create_simulation

from vedette.federation.algorithm import Participants, RoundLoop
from vedette.federation.algorithms import batch_norm
from vedette.federation.algorithms.gradient import TRAIN, GradientTraining
from vedette.federation.algorithms.learner import Learner
from vedette.federation.algorithms.strategy import Round
from vedette.federation.splits import Split
from vedette.section import Section


def create_skewed_simulation(**options):
    simulation = create_simulation(
        create_flow_table(450), model="inception", sites=3, split="classes:1", **options
    )
    return simulation, Learner(simulation.federation.model, simulation.preparation.spec, 0, "cpu")


def test_pooled_statistics_equal_statistics_of_all_rows():
    simulation, learner = create_skewed_simulation()
    batches = [
        next(site.get_examples(Split.TRAIN).iter_batches(1000))
        for site in simulation.host.sites.values()
    ]
    numbers, codes, _ = (
        torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*batches, strict=True)
    )
    weights = batch_norm.aggregate_batch_norm_statistics(
        simulation.federation, learner, learner.initial_weights, len(numbers)
    )
    with torch.no_grad():
        pooled = learner.load_weights(weights)(numbers, codes)[0]
        one_batch = learner.load_weights(learner.initial_weights).train()(numbers, codes)[0]
    torch.testing.assert_close(pooled, one_batch, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("strategy", ["fair", "fedadam"])
def test_strategy_does_not_change_frozen_statistics(strategy):
    options = {
        strategy: {"batch_size": 48, "weight_decay": 0.1},
        "inception": {"batch_norm_share": 0.5},
    }
    simulation, learner = create_skewed_simulation(strategy=strategy, rounds=4, options=options)
    preparation = simulation.preparation
    participants = Participants(preparation.site_row_counts, preparation.site_epochs)
    loop = RoundLoop(GradientTraining(simulation.federation, preparation.spec, participants))
    states = [loop.initialize_state()]
    for round_number in range(1, 4):
        states.append(loop.run_round(states[-1], round_number))
    first, _, frozen, later = (
        learner.unflatten_weights(state.algorithm_state.arrays["weights"]) for state in states
    )
    for name in learner.shapes:
        assert not np.array_equal(first[name], frozen[name])
        assert np.array_equal(frozen[name], later[name]) == (name in learner.statistic_names)


def test_sgd_steps_are_smaller_under_frozen_statistics():
    simulation, learner = create_skewed_simulation(
        strategy="fedavg", rounds=2, options={"fedavg": {"batch_size": 999}}
    )

    def compute_step_norm(round_number):
        metadata = Round(round_number, sites=3, rows=450, fewest_epochs=1, most_epochs=1)._asdict()
        request = {"brief": Section(metadata, {"weights": learner.initial_weights})}
        replies = simulation.host.send(TRAIN, request)
        return max(np.linalg.norm(reply.arrays["descent"]) for _, reply in replies)

    assert compute_step_norm(2) <= 0.0101 < compute_step_norm(1)
