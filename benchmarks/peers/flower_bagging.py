"""Flower's `FedXgbBagging`, with the client and the tree depth of its XGBoost examples.

The sites run in this process, without the overhead of Ray, and keep their matrices. Validation rows
select the learning rate and the round. Neither validation nor the other learning rate is timed.
"""

import json
import logging
import sys
import time
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import xgboost
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedXgbBagging
from flwr.supercore.task_identity import TaskIdentity

OPTIONS = {"objective": "binary:logistic", "max_depth": 8, "tree_method": "hist", "nthread": 1}
LEARNING_RATES = 0.1, 0.03
"""The examples' default, and a lower one, since all sites' trees correct the same residuals."""
MAX_ROUND_COUNT, EARLY_STOPPING_ROUND_COUNT = 20, 4
"""A round adds a tree for each site, so this waits for as many trees as `boosted-trees` does."""


class RoundResult(NamedTuple):
    validation_accuracy: float
    accuracy: float
    seconds: float
    round_count: int
    learning_rate: float


def load_booster(arrays, options):
    booster = xgboost.Booster(options)
    booster.load_model(bytearray(arrays["0"].numpy().tobytes()))
    return booster


def train_site(message, matrix, options):
    """Reply with one more tree."""
    if message.content["config"]["server-round"] == 1:
        booster = xgboost.train(options, matrix, 1)
    else:
        booster = load_booster(message.content["arrays"], options)
        booster.update(matrix, booster.num_boosted_rounds())
        booster = booster[booster.num_boosted_rounds() - 1 :]
    arrays = ArrayRecord([np.frombuffer(booster.save_raw("json"), np.uint8)])
    metrics = MetricRecord({"num-examples": matrix.num_row()})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


def run_rounds(task, learning_rate):
    """Return the first round with the best validation accuracy, and the time of all rounds."""
    # With skewed labels, the first site's own base score would bias every other site's trees.
    options = OPTIONS | {"eta": learning_rate, "base_score": 0.5}
    start = time.process_time()
    matrices = {
        index + 1: xgboost.DMatrix(task[f"inputs {index}"], task[f"labels {index}"])
        for index in range(task["sites"])
    }
    grid, strategy = SimpleNamespace(get_node_ids=matrices.keys), FedXgbBagging(fraction_evaluate=0)
    arrays, best, seconds = ArrayRecord([np.empty(0, np.uint8)]), None, 0.0
    for round_number in range(1, MAX_ROUND_COUNT + 1):
        replies = [
            train_site(message, matrices[message.metadata.dst_node_id], options)
            for message in strategy.configure_train(round_number, arrays, ConfigRecord(), grid)
        ]
        arrays, _ = strategy.aggregate_train(round_number, replies)
        seconds += time.process_time() - start
        booster = load_booster(arrays, options)
        if booster.num_boosted_rounds() != round_number * len(matrices):
            raise RuntimeError(f"Round {round_number} has {booster.num_boosted_rounds()} trees.")
        accuracies = [
            np.mean((booster.inplace_predict(task[f"inputs {key}"]) > 0.5) == task[f"labels {key}"])
            for key in ("validation", "test")
        ]
        if not best or accuracies[0] > best.validation_accuracy:
            best = RoundResult(*accuracies, seconds, round_number, learning_rate)
        elif round_number - best.round_count >= EARLY_STOPPING_ROUND_COUNT:
            break
        start = time.process_time()
    return best._replace(seconds=seconds, round_count=round_number)


def main(path):
    logging.disable(logging.WARNING)
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    task = dict(np.load(path))
    results = [run_rounds(task, learning_rate) for learning_rate in LEARNING_RATES]
    print(json.dumps(max(results, key=lambda result: result.validation_accuracy)._asdict()))


if __name__ == "__main__":
    main(sys.argv[1])
