"""The queries of boosting. Each request carries the whole forest, so a site saves no state."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from vedette.features.schema import MIN_ROWS_TO_DISCLOSE
from vedette.federation.protections.summaries.suppression import merge_small_counts, round_counts
from vedette.federation.queries.preparation import SET_SPEC
from vedette.federation.query import Breakdown, Query, Sum, execute_per_site
from vedette.federation.request_validation import expect_sections
from vedette.federation.sensitive_sum import SensitiveSum
from vedette.federation.site import Site, SiteResources
from vedette.federation.splits import Split
from vedette.federation.traceable_rows import find_grouped_rows
from vedette.models.boosted_trees.aggregation import get_max_site_weight, scale_sums
from vedette.models.boosted_trees.binning import NO_PRIVACY
from vedette.models.boosted_trees.forest import Forest
from vedette.models.boosted_trees.gradients import FIXED_POINT_SCALE, BinnedRows, Measure
from vedette.models.boosted_trees.packing import pack_histograms
from vedette.models.boosted_trees.reply_validation import (
    MEASURED_SPLITS,
    validate_class_errors,
    validate_gradient_sums,
    validate_leaf_counts,
    validate_measures,
)
from vedette.models.boosted_trees.requests import (
    expect_tree,
    read_search,
    read_splits,
    validate_forest_section,
    validate_weights,
)
from vedette.section import Array, Arrays, Section


class _RequestCache:
    """Parses each section once, since simulated sites all receive the same object."""

    def __init__(self, resources: SiteResources) -> None:
        self._entries: dict[object, tuple[Section, Any]] = {}

    def parse_section[Result](self, parse: Callable[[Section], Result], section: Section) -> Result:
        entry = self._entries.get(parse)
        if not entry or entry[0] is not section:
            entry = self._entries[parse] = section, parse(section)
        return cast(Result, entry[1])


class SiteBooster:
    """Caches a site's bins, logits and gradients between requests."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self.parse_section = site.resources.get_extension(_RequestCache).parse_section
        self._rows: dict[Split, BinnedRows] = {}
        self._last_section: Section | None = None
        self._gradient_key: tuple[int, bytes, bool] | None = None

    def get_rows(self, split: Split, forest: Forest) -> BinnedRows:
        """Return the rows of `split`, with their logits under `forest`."""
        self._last_section = None
        if (rows := self._rows.get(split)) and forest.extends(rows.forest):
            rows.set_forest(forest)
            return rows
        self._gradient_key = None
        self._rows[split] = BinnedRows(self._site.get_examples(split), forest)
        return self._rows[split]

    def prepare_gradients(self, section: Section, is_secure: bool) -> BinnedRows:
        """Return the training rows, with their gradients under the forest in `section`."""
        # A simulation sends one object for a whole tree. A networked site parses each request.
        if section is self._last_section and not self._site.is_networked:
            return self._rows[Split.TRAIN]
        site, forest = self._site, self.parse_section(_read_trusted_forest, section)
        rows, class_errors = self.get_rows(Split.TRAIN, forest), section.arrays["class_errors"]
        key = forest.tree_count, class_errors.tobytes(), is_secure
        if key != self._gradient_key:
            max_weight = get_max_site_weight(site.resources.strategy)
            weight = rows.compute_site_weight(class_errors, max_weight)
            rows.update_gradients(weight, site.settings.seed, self.list_grouped_rows(is_secure))
        self._last_section, self._gradient_key = section, key
        return rows

    def list_grouped_rows(self, is_secure: bool) -> Array:
        """Return the indices of the training examples that a sum may show only in groups."""
        site = self._site
        if not site.is_networked:
            return np.empty(0, np.intp)
        _, labels, row_indices, _ = site.get_examples(Split.TRAIN)
        if not is_secure:
            return np.arange(len(row_indices))
        is_grouped = site.get_extension(find_grouped_rows)
        if site.settings.smote:  # A synthetic row can copy any row of its class.
            return np.flatnonzero(np.isin(labels, site.row_classes[is_grouped]))
        return np.flatnonzero(is_grouped[row_indices])


def _sum_histograms(
    site: Site, is_secure: bool, forest: Section, tree: Section, weights: Section
) -> Section | None:
    if site.misses_round(forest.metadata["round"]):
        return None
    booster = site.get_extension(SiteBooster)
    splits = booster.parse_section(read_splits, tree)
    search = booster.parse_section(read_search, tree)
    arrays = booster.prepare_gradients(forest, is_secure).sum_histograms(splits, search)
    reply = _create_weighted_reply(site, arrays, weights)
    if lane_count := tree.metadata.get("lane_count"):
        return Section({}, pack_histograms(reply.arrays, lane_count))
    return reply


def _sum_leaves(
    site: Site, is_secure: bool, forest: Section, tree: Section, weights: Section
) -> Section | None:
    if site.misses_round(forest.metadata["round"]):
        return None
    rows = site.get_extension(SiteBooster).prepare_gradients(forest, is_secure)
    return _create_weighted_reply(site, rows.sum_leaves(read_splits(tree)), weights)


def _sum_class_errors(site: Site, is_secure: bool, forest: Section, weights: Section) -> Section:
    """Omit small classes, since the changes in one row's error would identify its leaves."""
    sums = _get_rows(site, Split.TRAIN, forest).sum_class_errors()
    own_counts = sums[:, 0] // FIXED_POINT_SCALE
    row_counts = site.resources.spec.class_row_counts if is_secure else own_counts
    sums[row_counts < MIN_ROWS_TO_DISCLOSE] = 0
    return _create_weighted_reply(site, {"sums": sums}, weights)


def _measure_forest(site: Site, forest: Section) -> Section:
    if len(forest.arrays["split_counts"]) == 1:  # The priors' loss would count each class's rows.
        site = site.get_extension(Site.withhold_small_classes)
    else:  # The loss is compared with the secure sums, so it must be of the same rows.
        site = site.get_extension(Site.withhold_rare_classes)
    totals = {}
    for key, split in MEASURED_SPLITS.items():
        sums = _get_rows(site, split, forest).sum_measures().sum(axis=0)
        row_count, correct_count, *_ = sums // FIXED_POINT_SCALE
        correct_count = site.report_correct_count(row_count, correct_count)
        sums[Measure.CORRECT_COUNT] = correct_count * FIXED_POINT_SCALE
        totals[key] = sums * (row_count >= MIN_ROWS_TO_DISCLOSE)
    # Subtracting `SUM_CLASS_ERRORS` from this total would give the classes that it omits.
    totals["training"][Measure.ERROR] = 0
    return Section({}, totals)


def _count_leaf_rows(site: Site, is_secure: bool, forest: Section) -> Section:
    """Of the grouped rows, a leaf's few normal or abnormal ones are counted with the rest."""
    grouped_rows = site.get_extension(SiteBooster).list_grouped_rows(is_secure)
    rows = _get_rows(site, Split.TRAIN, forest)
    counts = rows.count_leaf_rows(site.labels.has_normal_class, grouped_rows)
    counts = counts[:, 0] + round_counts(merge_small_counts(counts[:, 1]))
    return Section({}, {"counts": np.stack([counts.sum(axis=1), counts[:, 0]])})


def _get_rows(site: Site, split: Split, forest: Section) -> BinnedRows:
    booster = site.get_extension(SiteBooster)
    return booster.get_rows(split, booster.parse_section(_read_trusted_forest, forest))


def _create_weighted_reply(site: Site, arrays: Arrays, weights: Section) -> Section:
    """Apply the site's entry in `weights`, which the coordinator cannot apply to a masked reply."""
    return Section({}, scale_sums(arrays, weights.metadata.get(site.name, 1)))


def _read_trusted_forest(forest: Section) -> Forest:
    return Forest.from_arrays(forest.arrays)


_declare_round_sum = partial(
    SensitiveSum.declare,
    aggregation=Breakdown(),
    privacy=NO_PRIVACY,
    requires=(SET_SPEC,),
    allows_no_reply=True,
)
SUM_HISTOGRAMS = _declare_round_sum(
    _sum_histograms,
    name="sum_histograms",
    description="Row counts and sums of gradients by bin, for tree nodes of 5 rows or more",
    validate_request=expect_tree(has_search=True),
    validate_reply=validate_gradient_sums,
)
SUM_LEAVES = _declare_round_sum(
    _sum_leaves,
    name="sum_leaves",
    description="Sums of gradients by class, for leaves of 5 rows or more",
    validate_request=expect_tree(has_search=False),
    validate_reply=validate_gradient_sums,
)
SUM_CLASS_ERRORS = _declare_round_sum(
    _sum_class_errors,
    name="sum_class_errors",
    description="The training error of each class of 5 rows or more",
    validate_request=expect_sections(forest=validate_forest_section, weights=validate_weights),
    validate_reply=validate_class_errors,
)
MEASURE_FOREST = Query(
    name="measure_forest",
    description="The loss and correct predictions on training and validation rows",
    execute=execute_per_site(_measure_forest),
    validate_request=expect_sections(forest=validate_forest_section),
    validate_reply=validate_measures,
    aggregation=Breakdown(),
    privacy=NO_PRIVACY,
    requires=(SET_SPEC,),
    allows_no_reply=True,
)
COUNT_LEAF_ROWS = SensitiveSum.declare(
    _count_leaf_rows,
    name="count_leaf_rows",
    description="Counts of all and of normal training rows, for leaves of 5 rows or more",
    validate_request=expect_sections(forest=validate_forest_section),
    validate_reply=validate_leaf_counts,
    aggregation=Sum(weighted_by=Split.TRAIN),
    privacy=NO_PRIVACY,
    requires=(SET_SPEC,),
)
