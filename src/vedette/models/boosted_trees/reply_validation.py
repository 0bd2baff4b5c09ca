"""Checks the shapes and ranges of boosting's replies."""

import numpy as np

from vedette.federation.reply_validation import (
    ReplyContext,
    ReplyFault,
    Shapes,
    check_counts,
    check_shapes,
)
from vedette.federation.splits import Split
from vedette.federation.transport import ALL_SITES
from vedette.models.boosted_trees.aggregation import compute_gradient_norm, get_max_site_weight
from vedette.models.boosted_trees.forest import Forest
from vedette.models.boosted_trees.gradients import (
    FIXED_POINT_SCALE,
    MAX_ROW_LOSS,
    MAX_ROW_NORM,
    Measure,
)
from vedette.models.boosted_trees.packing import get_packed_shapes
from vedette.models.boosted_trees.requests import read_search
from vedette.section import Array, Section

MEASURED_SPLITS = {"validation": Split.VALIDATION, "training": Split.TRAIN}


def _get_example_limit(context: ReplyContext, split: Split) -> int:
    return context.reported_counts.get_example_limit(context.site_name, split)


def validate_gradient_sums(reply: Section, context: ReplyContext) -> ReplyFault | None:
    if not reply.arrays.keys() & {"sums", "words"}:
        return ReplyFault.INVALID_SHAPE
    tree, class_count = context.request["tree"], context.reported_counts.class_count
    shapes: Shapes = {"sums": (len(tree.arrays["split_columns"]) + 1, class_count, 2)}
    term_limit = _get_example_limit(context, Split.TRAIN)
    if "columns" in tree.arrays:
        shape = read_search(tree).get_sums_shape()
        if lane_count := tree.metadata["lane_count"]:
            return check_shapes(reply.arrays, get_packed_shapes(shape, lane_count), np.int64)
        shapes = {"sums": shape, "counts": shape[:2]}
        term_limit *= len(tree.arrays["columns"])
    if fault := check_shapes(reply.arrays, shapes, np.int64):
        return fault
    if context.site_name == ALL_SITES:  # `BoundedSums` has tighter limits, and a retry.
        return None
    max_weight = get_max_site_weight(context.reported_counts.settings.create_strategy())
    if compute_gradient_norm(reply.arrays["sums"]) > MAX_ROW_NORM * max_weight * term_limit:
        return ReplyFault.OUT_OF_RANGE
    return check_counts({key: reply.arrays[key] for key in shapes.keys() - {"sums"}}, term_limit)


def validate_class_errors(reply: Section, context: ReplyContext) -> ReplyFault | None:
    shapes = {"sums": (context.reported_counts.class_count, 2)}
    return check_shapes(reply.arrays, shapes, np.int64) or _check_row_sums(
        reply.arrays["sums"], [1, 1], _get_example_limit(context, Split.TRAIN)
    )


def validate_measures(reply: Section, context: ReplyContext) -> ReplyFault | None:
    shapes = dict.fromkeys(MEASURED_SPLITS, (len(Measure),))
    fault = check_shapes(reply.arrays, shapes, np.int64)
    max_terms = [MAX_ROW_LOSS if measure == Measure.LOSS else 1 for measure in Measure]
    for key, split in MEASURED_SPLITS.items():
        row_limit = _get_example_limit(context, split)
        fault = fault or _check_row_sums(reply.arrays[key][None], max_terms, row_limit)
    return fault


def _check_row_sums(sums: Array, max_terms: list[float], row_limit: int) -> ReplyFault | None:
    """Check fixed-point `sums` [groups, terms], whose first term is the row count."""
    sums = sums / FIXED_POINT_SCALE
    is_in_range = (sums >= 0).all() and (sums <= np.outer(sums[:, 0], max_terms)).all()
    return None if is_in_range and sums[:, 0].sum() <= row_limit else ReplyFault.OUT_OF_RANGE


def validate_leaf_counts(reply: Section, context: ReplyContext) -> ReplyFault | None:
    if reply.arrays.keys() != {"counts"}:
        return ReplyFault.INVALID_SHAPE
    forest = Forest.from_arrays(context.request["forest"].arrays)
    if fault := check_shapes(reply.arrays, {"counts": (2, len(forest.leaf_values))}, np.int64):
        return fault
    row_limit = forest.tree_count * _get_example_limit(context, Split.TRAIN)
    return check_counts(reply.arrays, row_limit, per_histogram=True)
