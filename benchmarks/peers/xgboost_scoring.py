"""XGBoost's accuracy and CPU time for scoring on one core, after each number of rounds."""

import json
import sys
from functools import partial

import numpy as np
import xgboost

from benchmarks.support.timing import measure_cpu_seconds


def predict_classes(booster, matrix):
    margins = booster.inplace_predict(matrix, predict_type="margin")
    return margins.argmax(axis=1) if margins.ndim == 2 else margins > 0


def main(path):
    task = np.load(path)
    options = {"objective": "binary:logistic", "nthread": 1}
    if (class_count := int(task["class_count"])) > 2:
        options |= {"objective": "multi:softprob", "num_class": class_count}
    # XGBoost rejects infinity.
    training_matrix, matrix = (task[key].clip(-1e38, 1e38) for key in ("training", "test"))
    round_counts = task["round_counts"].tolist()
    dataset = xgboost.DMatrix(training_matrix, task["training_labels"])
    booster, curve = xgboost.train(options, dataset, max(round_counts)), []
    for count in round_counts:
        predict = partial(predict_classes, booster[:count], matrix)
        accuracy = np.mean(predict() == task["test_labels"])
        curve.append((count, accuracy, measure_cpu_seconds(predict)))
    print(json.dumps(curve))


if __name__ == "__main__":
    main(sys.argv[1])
