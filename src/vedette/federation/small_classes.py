"""Selects the rows that a site leaves out of every unmasked reply that tells classes apart.

Omitting only a small class would disclose it, as the difference from a reply of all rows. Rows of
the site's largest class are therefore withheld with it, up to a multiple of `MIN_ROWS_TO_DISCLOSE`.
"""

from typing import NamedTuple

import numpy as np

from vedette.features.labels import UNLABELED
from vedette.features.schema import MIN_ROWS_TO_DISCLOSE
from vedette.federation.splits import Split
from vedette.section import Array


class WithheldRows(NamedTuple):
    is_withheld: Array
    reported_counts: Array
    """[splits, classes], with every withheld row in the largest class, so that sizes stay exact."""
    row_classes: Array
    """Of all rows, before any was withheld."""


def select_withheld_rows(
    row_classes: Array, row_splits: Array, class_count: int, is_eligible: Array | bool = True
) -> WithheldRows:
    """`is_eligible` [splits, classes] limits which small classes are withheld."""
    is_labeled = row_classes != UNLABELED
    counts = np.array(
        [
            np.bincount(row_classes[is_labeled & (row_splits == split)], minlength=class_count)
            for split in Split
        ]
    )
    # One order for all splits, or comparing them would show which class has the extra rows.
    ranked_classes = np.argsort(-counts.sum(axis=0), kind="stable")
    withheld_counts = counts * (is_eligible & (counts < MIN_ROWS_TO_DISCLOSE))
    for split in Split:
        _add_padding(withheld_counts[split], counts[split], ranked_classes)
    is_withheld = np.zeros(len(row_classes), bool)
    for split, class_index in np.argwhere(withheld_counts):
        row_indices = np.flatnonzero((row_splits == split) & (row_classes == class_index))
        is_withheld[row_indices[: withheld_counts[split, class_index]]] = True
    reported_counts = np.zeros_like(counts)
    reported_counts[:, ranked_classes[0]] = withheld_counts.sum(axis=1)
    return WithheldRows(is_withheld, reported_counts, row_classes)


def _add_padding(withheld_counts: Array, counts: Array, ranked_classes: Array) -> None:
    """Pad one split's `withheld_counts`. A class that padding would make small is withheld too."""
    for index in ranked_classes:
        if padding_count := -withheld_counts.sum() % MIN_ROWS_TO_DISCLOSE:
            remains_large = counts[index] - padding_count >= MIN_ROWS_TO_DISCLOSE
            withheld_counts[index] = padding_count if remains_large else counts[index]
