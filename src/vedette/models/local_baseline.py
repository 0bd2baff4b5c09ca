"""The best model that a site can train on its own rows, against which its gain is measured.

Every site of every run fits it, so it takes milliseconds on a small site and imports no PyTorch.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from vedette.features.encoders import compute_signed_log
from vedette.features.schema import Records, Schema
from vedette.federation.examples import Examples
from vedette.models.boosted_trees.forest import Forest, Splits, count_bins, pad_outputs
from vedette.models.boosted_trees.gradients import FIXED_POINT_SCALE, BinnedRows, Measure
from vedette.models.boosted_trees.growth import TreeGrower
from vedette.scoring.probabilities import compute_log_softmax
from vedette.section import Array

MAJORITY, LOGISTIC, TREES = LOCAL_MODEL_NAMES = "majority-class", "logistic", "boosted-trees"

_MAX_ROW_COUNT = 100_000
_MAX_VALUE_COUNT = 1 << 24
"""Of rows times columns, or rows times classes. A larger site is subsampled."""

_REGULARIZATION_PATH = 30.0, 3.0, 0.3, 0.03
_STEPS_PER_STRENGTH = 20
_MAX_LINEAR_ROW_COUNT, _MAX_INPUT_COUNT, _MAX_CATEGORY_COUNT = 4096, 1024, 64
_MAX_Z_SCORE = 10.0

_MAX_TREE_COUNT, _EARLY_STOPPING_TREE_COUNT = 150, 8
_ROWS_PER_LEAF, _MAX_LEAF_COUNT = 20, 32
_MAX_EDGE_COUNT = 127
_LEARNING_RATE, _COLUMN_FRACTION = 0.4, 0.4


class LocalBaseline(NamedTuple):
    name: str
    predict_classes: Callable[[Records], Array]


class _Candidate(NamedTuple):
    name: str
    compute_logits: Callable[[Records], Array]


def fit_local_baseline(
    schema: Schema, training: Examples, validation: Examples, rng: np.random.Generator
) -> LocalBaseline:
    """Return the logistic regression or boosted trees with the lowest validation Brier score.

    `training` must have a row. The inputs of both arguments are records, and are not encoded.
    """
    classes = np.unique(training.labels[training.row_indices])
    if len(classes) == 1:
        return LocalBaseline(MAJORITY, lambda records: np.repeat(classes, records.row_count))
    row_limit = min(_MAX_VALUE_COUNT // max(len(schema.columns), len(classes)), _MAX_ROW_COUNT)
    training, validation = (
        _sample_examples(examples, classes, row_limit, rng) for examples in (training, validation)
    )
    is_true_class = validation.labels[:, None] == np.arange(len(classes))

    def compute_brier_score(candidate: _Candidate) -> float:
        probabilities = np.exp(compute_log_softmax(candidate.compute_logits(validation.inputs)))
        return float(np.square(probabilities - is_true_class).sum())

    # Without validation rows all scores are 0, and the first candidate is selected.
    candidates = list(_iter_logistic_models(schema, training, len(classes)))
    best = min([candidates.pop(1), *candidates], key=compute_brier_score)
    # Validation rows on which it makes no error cannot show that trees are more accurate.
    is_error = best.compute_logits(validation.inputs).argmax(axis=1) != validation.labels
    if is_error.any() and len(training.labels) >= 2 * _ROWS_PER_LEAF:
        forest = fit_local_forest(schema, training, validation, len(classes), rng)
        trees = _Candidate(TREES, partial(_compute_forest_logits, forest))
        best = min(best, trees, key=compute_brier_score)
    return LocalBaseline(
        best.name, lambda records: classes[best.compute_logits(records).argmax(axis=1)]
    )


def _sample_examples(
    examples: Examples, classes: Array, row_limit: int, rng: np.random.Generator
) -> Examples:
    """Return shuffled rows of `classes`, whose labels index `classes`."""
    row_indices = examples.row_indices[np.isin(examples.labels[examples.row_indices], classes)]
    row_indices = rng.permutation(row_indices)[:row_limit]
    labels = np.searchsorted(classes, examples.labels[row_indices])
    return Examples(examples.inputs.take_rows(row_indices), labels, np.arange(len(labels)), 1)


def _iter_logistic_models(
    schema: Schema, training: Examples, class_count: int
) -> Iterator[_Candidate]:
    """Yield a model for each L2 strength, by accelerated steps under Böhning's Hessian bound.

    The exact Hessian of `--model logistic` would take time quadratic in the class count.
    """
    records = training.inputs.take_rows(slice(_MAX_LINEAR_ROW_COUNT))
    targets = np.eye(class_count, dtype=np.float32)[:, training.labels[:_MAX_LINEAR_ROW_COUNT]]
    encode = _fit_linear_encoder(schema, records, targets)
    inputs = encode(records)
    # In the eigenbasis of the Gram matrix, the bound is diagonal at every strength.
    eigenvalues, basis = np.linalg.eigh((inputs.T @ inputs).astype(np.float64))
    curvatures, basis = (eigenvalues.clip(min=0) / 2).astype(np.float32), basis.astype(np.float32)
    inputs = inputs @ basis

    def compute_logits(weights: Array, records: Records) -> Array:
        return np.asarray(encode(records) @ weights.T)

    weights = np.zeros((class_count, len(basis)), np.float32)
    previous, step_count = weights, 0
    for strength in _REGULARIZATION_PATH:
        for _ in range(_STEPS_PER_STRENGTH):
            point = weights + step_count / (step_count + 3) * (weights - previous)
            # The transposes keep the classes outermost, where NumPy's reductions are fastest.
            probabilities = np.exp(compute_log_softmax((point @ inputs.T).T), dtype=np.float32).T
            gradient = (probabilities - targets) @ inputs + strength * point
            previous, weights = weights, point - gradient / (curvatures + strength)
            # Adaptive restart (O'Donoghue and Candès, 2015).
            step_count = 0 if np.vdot(gradient, weights - previous) > 0 else step_count + 1
        yield _Candidate(LOGISTIC, partial(compute_logits, weights @ basis.T))


def _fit_linear_encoder(
    schema: Schema, records: Records, targets: Array
) -> Callable[[Records], Array]:
    """Return an encoder to z-scores, missing indicators, one-hot categories and a constant."""

    def compute_logs(records: Records) -> Array:
        return compute_signed_log(records.numeric_features.clip(-1e30, 1e30))

    logs = compute_logs(records)
    is_present = ~np.isnan(logs)
    counts = is_present.sum(axis=0).clip(min=1)
    means = logs.sum(axis=0, dtype=np.float64, where=is_present) / counts
    deviations = np.sqrt(np.square(logs - means).sum(axis=0, where=is_present) / counts)
    scales = np.divide(1, deviations, out=np.zeros_like(means), where=deviations > 1e-9)
    incomplete_columns = np.flatnonzero(~is_present.all(axis=0))
    # Codes are in order of frequency, so a wide table omits its rarest categories.
    max_code_count = max(min(4 * _MAX_INPUT_COUNT // len(schema.columns), _MAX_CATEGORY_COUNT), 3)
    is_category = np.zeros((len(schema.vocabularies), max_code_count + 1), bool)
    is_category[np.arange(len(is_category)), records.category_codes.clip(max=max_code_count)] = True
    category_columns, codes = np.nonzero(is_category[:, :-1])

    def encode_all(records: Records) -> Array:
        logs = compute_logs(records)
        is_missing = np.isnan(logs)
        blocks = [
            np.where(is_missing, 0, ((logs - means) * scales).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)),
            is_missing[:, incomplete_columns],
            records.category_codes[:, category_columns] == codes,
            np.full((records.row_count, 1), _MAX_Z_SCORE),  # Large, so it is barely penalized.
        ]
        return np.concatenate(blocks, axis=1, dtype=np.float32)

    if len(means) + len(incomplete_columns) + len(codes) < _MAX_INPUT_COUNT:
        return encode_all
    covariances = (targets - targets.mean(axis=1, keepdims=True)) @ encode_all(records)[:, :-1]
    selected = np.append(np.argsort(-np.abs(covariances).max(axis=0))[:_MAX_INPUT_COUNT], -1)
    return lambda records: encode_all(records)[:, selected]


def fit_local_forest(
    schema: Schema,
    training: Examples,
    validation: Examples,
    class_count: int,
    rng: np.random.Generator,
) -> Forest:
    """Boost with larger steps than `--model boosted-trees`, and return the best validated forest.

    `training.row_indices` must select all of its rows.
    """
    row_count = len(training.labels)
    forest = Forest.from_edges(_compute_quantile_edges(training.inputs), class_count)
    log_counts = np.log(np.bincount(training.labels, minlength=class_count).clip(min=1))
    best = forest = forest.append_tree(Splits.from_rows([]), (log_counts - log_counts.mean())[None])
    leaf_count = min(max(row_count // _ROWS_PER_LEAF, 2 * class_count), _MAX_LEAF_COUNT)
    grower = TreeGrower(
        count_bins(forest.edge_counts, schema.vocabulary_sizes),
        leaf_count,
        depth=leaf_count.bit_length(),
        learning_rate=_LEARNING_RATE,
        l2=1.0,
        column_fraction=_COLUMN_FRACTION,
        is_exact=True,
    )
    training_rows, validation_rows = BinnedRows(training, forest), BinnedRows(validation, forest)
    best_error = np.inf
    while forest.tree_count < min(best.tree_count + _EARLY_STOPPING_TREE_COUNT, _MAX_TREE_COUNT):
        training_rows.update_gradients(1.0, seed=0)
        forest = grower.add_tree(
            forest, training_rows.sum_histograms, training_rows.sum_leaves, rng
        )
        training_rows.set_forest(forest)
        validation_rows.set_forest(forest)
        error = validation_rows.sum_measures()[:, Measure.ERROR].sum() / FIXED_POINT_SCALE
        if error < best_error - 0.1:  # A tenth of one misclassified row.
            best, best_error = forest, error
    return best


def _compute_forest_logits(forest: Forest, records: Records) -> Array:
    leaf_logits = forest.compute_leaf_logits()
    class_count = leaf_logits.shape[1]
    logits = pad_outputs(np.zeros((records.row_count, class_count), np.float32))
    forest.add_outputs(forest.assign_bins(records), pad_outputs(leaf_logits), logits)
    return logits[:, :class_count]


def _compute_quantile_edges(records: Records) -> list[Array]:
    """Return each numeric column's bin edges, each midway between two adjacent distinct values."""
    edge_count = min(records.row_count // 4, _MAX_EDGE_COUNT)
    column_edges = []
    for values in records.numeric_features.T:
        distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
        edges = distinct[:-1] / 2 + distinct[1:] / 2
        if len(edges) > edge_count:
            masses = np.cumsum(np.sqrt(counts[:-1]))
            edges = edges[np.searchsorted(masses, np.linspace(0, masses[-1], edge_count + 2)[1:-1])]
        column_edges.append(np.unique(edges))
    return column_edges
