"""The rows and models that the scoring benchmarks share."""

from functools import cache

import vedette
from vedette.experiments import datasets
from vedette.io.tables.table import open_table


@cache
def read_nsl_kdd(role):
    return open_table(datasets.find_dataset_files("nsl-kdd")[role]).read_frame()


def train_nsl_kdd_model(model_name, rounds=5):
    """Few rounds suffice for a network, whose weights do not affect inference time."""
    return vedette.train(read_nsl_kdd("train"), model=model_name, rounds=rounds, test_share=0).model
