"""Assigns a site's rows to the training, validation and test splits."""

from enum import IntEnum

import numpy as np
import polars as pl

from vedette.config.settings import Settings
from vedette.features.audit import RowDigests, find_duplicate_rows
from vedette.features.buckets import (
    DIGEST_BUCKET_COUNT,
    GROUP_BUCKET_COUNT,
    compute_digest_buckets,
    compute_group_buckets,
)
from vedette.features.labels import UNLABELED, LabelSchema
from vedette.features.schema import MIN_ROWS_TO_DISCLOSE
from vedette.federation.dataset import SiteDataset
from vedette.federation.randomness import create_rng
from vedette.io.tables.timestamps import parse_time_column
from vedette.kernels.jit import kernel
from vedette.section import Array, Section

MIN_DISTINCT_BUCKETS = 25
_MAX_SWEEPS = 6

DROPPED_SPLIT = -1
"""The split index of a row that `--drop-duplicates` excludes."""

SplitFractions = tuple[float, float]
"""The test fraction and the validation fraction."""


def has_too_few_distinct_rows(counts: Array) -> bool:
    """Return True if the table repeats a few rows, all of which training must include."""
    distinct_count = np.count_nonzero(counts.any(axis=1))
    return bool(distinct_count < MIN_DISTINCT_BUCKETS and counts.sum() > 2 * distinct_count)


def assign_buckets(counts: Array, fractions: tuple[float, ...], rng: np.random.Generator) -> Array:
    """Return each bucket's index in `fractions`, or `len(fractions)` for a training bucket.

    `counts` is [buckets, classes]. Buckets move one at a time, in random order, while that brings
    the classes closer to their fractions. Rare and common classes have equal weight, and every
    class retains a training row.
    """
    class_count, train_index = counts.shape[1], len(fractions)
    counts = np.column_stack([counts, counts.sum(axis=1)])  # The total is one more column.
    target_counts = np.outer(fractions, counts.sum(axis=0))
    weights = np.append(np.ones(class_count), class_count) / np.square(target_counts + 1)
    split_counts = np.vstack([np.zeros_like(target_counts), counts.sum(axis=0)])
    splits = np.full(len(counts), train_index, np.int8)
    order = rng.permutation(np.flatnonzero(counts[:, -1]))
    for _ in range(_MAX_SWEEPS):
        if not _move_buckets(splits, split_counts, order, counts, target_counts, weights):
            break
    return splits


@kernel
def _move_buckets(
    splits: Array, split_counts: Array, order: Array, counts: Array, targets: Array, weights: Array
) -> bool:
    """Move each bucket to its best split, in `splits` and `split_counts`. False if none moved."""
    train_index, column_count = targets.shape
    has_moved = False
    for bucket in order:
        is_last_of_class = False
        for column in range(column_count):
            count = counts[bucket, column]
            split_counts[splits[bucket], column] -= count
            is_last_of_class |= count > 0 and split_counts[train_index, column] <= 0
        best_split, min_cost = train_index, 0.0
        for split in range(0 if is_last_of_class else train_index):
            cost = 0.0  # The increase in the split's weighted squared error if it takes the bucket.
            for column in range(column_count):
                count = counts[bucket, column]
                excess = split_counts[split, column] - targets[split, column]
                cost += weights[split, column] * count * (2 * excess + count)
            if cost < min_cost:
                best_split, min_cost = split, cost
        has_moved |= best_split != splits[bucket]
        splits[bucket] = best_split
        for column in range(column_count):
            split_counts[best_split, column] += counts[bucket, column]
    return has_moved


class Split(IntEnum):
    TEST = 0
    VALIDATION = 1
    TRAIN = 2


def count_classes_by_bucket(
    dataset: SiteDataset,
    row_classes: Array,
    labels: LabelSchema,
    settings: Settings,
    digests: RowDigests | None = None,
) -> Array:
    """Return row counts [buckets, classes]. Without groups or `digests` there is one bucket."""
    buckets, bucket_count = _compute_row_buckets(dataset, settings, digests)
    is_counted = (row_classes != UNLABELED) & ~_find_dropped_rows(row_classes, settings, digests)
    bin_indices = (buckets * len(labels.classes) + row_classes)[is_counted]
    return np.bincount(bin_indices, minlength=bucket_count * len(labels.classes)).reshape(
        bucket_count, -1
    )


def create_split_plan(counts: Array, labels: LabelSchema, settings: Settings) -> Section:
    """Return the split fractions, given the sites' sum of `count_classes_by_bucket`.

    Buckets are assigned centrally, so that no group, and no row with its duplicates, is in
    different splits at different sites.
    """
    validation_fraction = _select_validation_fraction(
        counts.sum(axis=0), labels.has_normal_class, settings.false_alarm_rate
    )
    fractions = settings.test_share, settings.validation_share or validation_fraction
    rng = create_rng(settings.seed, "groups")
    if settings.group_column:
        majority_classes = np.where(counts.any(axis=1), counts.argmax(axis=1), UNLABELED)
        splits = split_stratified(majority_classes, fractions, rng, min_count=1)
    elif len(counts) == 1 or has_too_few_distinct_rows(counts):
        # Each site splits its own rows, of which at least about half are for training.
        return Section({"shares": fractions, "rare_classes": _list_rare_classes(counts / 2)})
    else:
        splits = assign_buckets(counts, fractions, rng)
    rare_classes = _list_rare_classes(counts[splits == Split.TRAIN])
    return Section({"shares": fractions, "rare_classes": rare_classes}, {"bucket_parts": splits})


def _list_rare_classes(training_counts: Array) -> list[int]:
    """Return the classes whose sums would show their rows. The counts are [buckets, classes]."""
    return np.flatnonzero(training_counts.sum(axis=0) < MIN_ROWS_TO_DISCLOSE).tolist()


def assign_row_splits(
    dataset: SiteDataset,
    row_classes: Array,
    plan: Section,
    settings: Settings,
    digests: RowDigests | None = None,
) -> Array:
    """Return each row's `Split`, or `DROPPED_SPLIT`."""
    fractions = plan.metadata["shares"]
    if settings.time_column:
        splits = split_by_time(dataset.get_column(settings.time_column), fractions)
    elif plan.arrays:
        splits = plan.arrays["bucket_parts"][_compute_row_buckets(dataset, settings, digests)[0]]
    else:
        splits = split_stratified(
            row_classes, fractions, create_rng(settings.seed, dataset.name, "holdout")
        )
    return np.where(
        _find_dropped_rows(row_classes, settings, digests), np.int8(DROPPED_SPLIT), splits
    )


def split_stratified(
    row_classes: Array, fractions: SplitFractions, rng: np.random.Generator, min_count: int = 0
) -> Array:
    """Return each row's `Split`, stratified by class. Every class retains a training row."""
    splits = np.full(len(row_classes), Split.TRAIN, np.int8)
    for label in np.unique(row_classes[row_classes != UNLABELED]):
        row_indices = rng.permutation(np.flatnonzero(row_classes == label))
        # Stochastic rounding keeps the fractions unbiased over many small sites.
        test_count, validation_count = (
            max(int(fraction * len(row_indices) + rng.random()), min_count if fraction else 0)
            for fraction in fractions
        )
        eligible = row_indices[1:]
        splits[eligible[:validation_count]] = Split.VALIDATION
        splits[eligible[validation_count:][:test_count]] = Split.TEST
    return splits


def split_by_time(times: pl.Series, fractions: SplitFractions) -> Array:
    """Test on the latest rows and validate on those before. Equal timestamps share a split."""
    timestamps = parse_time_column(times).to_numpy()
    later_row_counts = len(timestamps) - np.searchsorted(np.sort(timestamps), timestamps)
    return np.searchsorted(np.cumsum(fractions) * len(timestamps) + 1e-6, later_row_counts).astype(
        np.int8
    )


def _find_dropped_rows(classes: Array, settings: Settings, digests: RowDigests | None) -> Array:
    if digests is None or not settings.drop_duplicates:
        return np.zeros(len(classes), bool)
    return find_duplicate_rows(digests, classes)


def _select_validation_fraction(
    class_counts: Array, has_normal: bool, false_alarm_rate: float
) -> float:
    """Return 0.1, or up to 0.25 if that has too few rows to select a round or a threshold."""
    fraction = 400 / class_counts.sum()
    if has_normal:
        fraction = max(fraction, 4 / false_alarm_rate / max(class_counts[0], 1))
    return float(np.clip(fraction, 0.1, 0.25))


def _compute_row_buckets(
    dataset: SiteDataset, settings: Settings, digests: RowDigests | None
) -> tuple[Array, int]:
    """Return each row's bucket, which is the same at any site, and the bucket count."""
    if settings.group_column:
        groups = dataset.get_category(settings.group_column)
        return compute_group_buckets(groups, settings.seed), GROUP_BUCKET_COUNT
    if digests is None or settings.time_column:
        return np.zeros(dataset.frame.height, np.int64), 1
    return compute_digest_buckets(digests, settings.seed), DIGEST_BUCKET_COUNT
