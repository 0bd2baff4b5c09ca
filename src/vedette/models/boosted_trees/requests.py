"""The sections of boosting's requests: the tree that is being grown, and their validators."""

import math

from vedette.errors import BadMessageError
from vedette.features.encoders import IdentityEncoder
from vedette.federation.lanes import MAX_LANE_COUNT
from vedette.federation.protections.robust.site_weights import MAX_ROW_COUNT
from vedette.federation.request_validation import (
    RequestContext,
    RequestValidator,
    expect_sections,
    require_valid,
)
from vedette.federation.site import Site
from vedette.models.boosted_trees.forest import (
    MAX_BIN_COUNT,
    MAX_LEAF_COUNT,
    Forest,
    Splits,
    validate_forest,
)
from vedette.models.boosted_trees.gradients import HISTOGRAM_UNIT, SplitSearch
from vedette.models.boosted_trees.growth import MAX_SEARCHED_CLASSES
from vedette.section import Arrays, Section, Sections
from vedette.storage.validation import (
    MAX_COUNT,
    InvalidSectionError,
    ModelInputSpec,
    SectionValidator,
)

_MAX_REPLY_VALUES = 2 * MAX_LEAF_COUNT * MAX_BIN_COUNT * MAX_SEARCHED_CLASSES
_SEARCH_ARRAY_KEYS = "leaves", "columns", "classes", "cells"


def serialize_tree(
    splits: Splits, search: SplitSearch | None = None, lane_count: int = 0
) -> Section:
    """With `lane_count`, the sites pack their histograms."""
    arrays = {"split_columns": splits.columns, "split_rules": splits.rules}
    if not search:
        return Section({}, arrays)
    arrays |= {key: getattr(search, key) for key in _SEARCH_ARRAY_KEYS}
    return Section({"unit": search.unit, "lane_count": lane_count}, arrays)


def read_splits(tree: Section) -> Splits:
    return Splits(tree.arrays["split_columns"].copy(), tree.arrays["split_rules"].copy())


def read_search(tree: Section) -> SplitSearch:
    leaves, columns, classes, cells = (tree.arrays[key].copy() for key in _SEARCH_ARRAY_KEYS)
    return SplitSearch(leaves, columns, classes, cells, tree.metadata["unit"])


def read_forest(site: Site, arrays: Arrays) -> Forest:
    """Return the forest in untrusted `arrays`, or raise `BadMessageError`."""
    schema, encoder = site.schema, site.resources.spec.model_file.encoder
    require_valid(isinstance(encoder, IdentityEncoder), "its encoder is not the model's")
    input_spec = ModelInputSpec(len(schema.numeric_columns), "float32", schema.vocabulary_sizes)
    try:
        validator = SectionValidator("forest", Section({}, arrays))
        return validate_forest(validator, input_spec, len(site.labels.classes))
    except InvalidSectionError as error:
        raise BadMessageError(f"its trees are invalid ({error})") from error


def validate_forest_section(context: RequestContext, forest: Section) -> None:
    read_forest(context.site, forest.arrays)


def validate_weights(context: RequestContext, weights: Section) -> None:
    weight = weights.metadata.get(context.site.name, 1)
    require_valid(
        type(weight) in (int, float) and 0 < weight <= MAX_ROW_COUNT,
        f"its weight is not a positive number up to {MAX_ROW_COUNT}",
    )


def expect_tree(has_search: bool) -> RequestValidator:
    """Return a validator for a forest with its round, and the tree that is being grown."""
    validate_sections = expect_sections(
        forest=validate_forest_section, tree=lambda *_: None, weights=validate_weights
    )

    def validate_request(context: RequestContext, sections: Sections) -> None:
        validate_sections(context, sections)
        try:
            _validate_tree(context.site, sections, has_search)
        except InvalidSectionError as error:
            raise BadMessageError(f"its tree is invalid ({error})") from error

    return validate_request


def _validate_tree(site: Site, sections: Sections, has_search: bool) -> None:
    class_count, column_count = len(site.labels.classes), len(site.schema.columns)
    forest, tree = (SectionValidator(name, sections[name]) for name in ("forest", "tree"))
    forest.require_integer("round", 1, MAX_COUNT)
    forest.require_array_in_range("class_errors", "float64", class_count, 0, 2)
    split_count = len(tree.require_array_in_range("split_columns", "uint16", None, 0, column_count))
    tree.require_condition(split_count < MAX_LEAF_COUNT, "split_columns")
    tree.require_array("split_rules", "uint8", split_count, 3)
    if has_search:
        limits = {"leaves": split_count + 1, "columns": column_count, "classes": class_count}
        for key, limit in limits.items():
            tree.require_array_in_range(key, "int64", None, 0, limit)
        tree.require_array("cells", "uint8", len(sections["tree"].arrays["columns"]), MAX_BIN_COUNT)
        tree.require_condition(tree.require_metadata("unit", int) in (1, HISTOGRAM_UNIT), "unit")
        tree.require_integer("lane_count", 0, MAX_LANE_COUNT)
        shape = read_search(sections["tree"]).get_sums_shape()
        tree.require_condition(0 < math.prod(shape) <= _MAX_REPLY_VALUES, "columns")
