"""Selects the members' weights by the sites' validation loss."""

from itertools import product

import numpy as np

from vedette.federation.coordinator import Federation
from vedette.federation.protections.robust.site_weights import ReportedCounts, get_byzantine_count
from vedette.federation.queries.interpretation import limit_validation_sums, sample_validation_rows
from vedette.federation.queries.preparation import SET_SPEC
from vedette.federation.query import Query, Sum, Unsupported, execute_per_site
from vedette.federation.reply_validation import ReplyContext, Shapes, expect_arrays
from vedette.federation.request_validation import RequestContext, expect_model, require_valid
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.scoring.blend import BlendEngine
from vedette.scoring.probabilities import MAX_LOG_LOSS, compute_log_softmax
from vedette.section import Array, Section, Sections
from vedette.storage.blend import is_blend
from vedette.storage.model_file import ModelFile

_WEIGHT_GRID = (0.0, 0.1, 0.2, 0.35, 0.5, 0.7, 1.0, 1.4)
_MIN_TOTAL_WEIGHT = 0.5
_SAMPLE_ROW_COUNT = 8192
_PRIOR_STRENGTH = 4.0
"""In nats. On few rows it keeps the members' fractions of the weight close to equal."""
_MAX_LOSS_RATIO = 1.1


def list_candidate_weights(member_count: int) -> Array:
    """Return [candidates, members]. Candidate 0 is the first member alone."""
    grid = np.array(list(product(_WEIGHT_GRID, repeat=member_count)))
    # A member alone has the weight 1, since temperature scaling follows.
    is_mixed = (np.count_nonzero(grid, axis=1) > 1) & (grid.sum(axis=1) >= _MIN_TOTAL_WEIGHT)
    return np.vstack([np.eye(member_count), grid[is_mixed]])


def select_weights(federation: Federation, blend: ModelFile) -> list[float]:
    """Return the weights of least validation loss. Without any, the first member is alone."""
    candidates = list_candidate_weights(len(blend.list_members()))
    losses = federation.aggregate(SUM_BLEND_LOSSES, **blend.to_sections())["losses"]
    fractions = candidates / candidates.sum(axis=1, keepdims=True)
    penalties = _PRIOR_STRENGTH * np.square(fractions - 1 / fractions.shape[1]).sum(axis=1)
    return list(candidates[np.argmin(losses + penalties) if losses.any() else 0].tolist())


def combine_losses(by_site: dict[str, Array], reported_counts: ReportedCounts) -> Array:
    """Sum the losses, and make those of unsafe candidates infinite.

    A Byzantine site can corrupt a member through a secure sum, and then report that it is the best.
    A candidate must therefore hold up against the first member, whose updates are bounded, without
    the sites that favor that candidate most.
    """
    losses = np.array([by_site[name] for name in sorted(by_site)])
    total: Array = losses.sum(axis=0)
    losses = losses[losses.any(axis=1)]
    if reported_counts.is_bounded and (byzantine_count := get_byzantine_count(len(losses))):
        excess_losses = np.sort(losses - _MAX_LOSS_RATIO * losses[:, :1], axis=0)
        total[excess_losses[byzantine_count:].sum(axis=0) > 1] = np.inf
    return total


def _sum_losses(site: Site, **model: Section) -> Section:
    engine = site.resources.open_detector(model).engine
    assert isinstance(engine, BlendEngine)
    row_indices, row_weight = sample_validation_rows(site, _SAMPLE_ROW_COUNT)
    outputs = engine.run_members(site.records.take_rows(row_indices))
    logits = np.stack([member_logits for member_logits, _ in outputs], axis=2)
    true_indices = np.arange(len(row_indices)), site.row_classes[row_indices]
    losses = [
        -compute_log_softmax(logits @ weights)[true_indices].clip(min=-MAX_LOG_LOSS).sum()
        for weights in list_candidate_weights(len(outputs))
    ]
    return Section({}, {"losses": row_weight * np.array(losses)})


def _validate_request(context: RequestContext, sections: Sections) -> None:
    expect_model()(context, sections)
    require_valid(is_blend(sections["network"]), "its model is not a blend")


def _get_loss_shapes(context: ReplyContext) -> Shapes:
    member_count = len(context.request["network"].metadata["members"])
    return {"losses": (len(list_candidate_weights(member_count)),)}


SUM_BLEND_LOSSES = Query(
    name="sum_blend_losses",
    description="The loss of validation rows under each weighting of the blend's members",
    execute=execute_per_site(_sum_losses),
    validate_request=_validate_request,
    validate_reply=expect_arrays(limit_validation_sums(MAX_LOG_LOSS), _get_loss_shapes, np.float64),
    aggregation=Sum(weighted_by=Split.VALIDATION, combine=combine_losses),
    privacy=Unsupported("the losses have no noise"),
    requires=(SET_SPEC,),
)
