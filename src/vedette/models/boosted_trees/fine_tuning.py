"""Personalizes a forest with trees that a site grows from its own rows."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from vedette.federation.randomness import create_rng
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.models.boosted_trees.forest import Forest
from vedette.models.boosted_trees.gradients import BinnedRows, Measure, compute_class_errors

if TYPE_CHECKING:
    from vedette.models.boosted_trees.train import BoostedTreesModel

_STAGE_COUNT, _TREE_COUNT = 4, 10
_MIN_CLASS_ROWS = 20


def iter_fine_tuned(site: Site, model: BoostedTreesModel, forest: Forest) -> Iterator[Forest]:
    """Add trees of the site's own rows in stages, while each improves on its validation rows."""
    examples, seed = site.get_examples(Split.TRAIN), site.settings.seed
    row_counts = np.bincount(
        examples.labels[examples.row_indices], minlength=len(site.labels.classes)
    )
    # A site cannot detect forgetting a class that it rarely sees, and those are why it joined.
    if row_counts.min() < _MIN_CLASS_ROWS:
        return
    training = BinnedRows(examples, forest)
    validation = BinnedRows(site.get_examples(Split.VALIDATION), forest)
    class_errors = compute_class_errors(training.sum_class_errors())
    grower = model.create_grower(forest, site.schema, row_counts, class_errors)
    rng = create_rng(seed, site.name, "adapt")
    best_error = validation.sum_measures()[:, Measure.ERROR].sum()
    for _ in range(_STAGE_COUNT):
        for _ in range(_TREE_COUNT):
            training.update_gradients(1.0, seed)
            forest = grower.add_tree(forest, training.sum_histograms, training.sum_leaves, rng)
            training.set_forest(forest)
        validation.set_forest(forest)
        if (error := validation.sum_measures()[:, Measure.ERROR].sum()) >= best_error:
            return
        best_error = error
        yield forest
