"""FedMA (Wang et al., 2020): layer-wise matching, averaging and retraining."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import batched, chain

import numpy as np

from vedette.federation.algorithm import AlgorithmState, Participants
from vedette.federation.algorithms import batch_norm
from vedette.federation.algorithms.batch_norm_layer import is_batch_norm_statistic
from vedette.federation.algorithms.learner import Learner, TrainingJob, get_site_learner
from vedette.federation.algorithms.neural import NeuralTraining, drop_absent_sites, validate_round
from vedette.federation.algorithms.permutation import (
    AxisGroups,
    GroupWidths,
    PermutationGroup,
    PermutationSpec,
)
from vedette.federation.algorithms.strategies import FedMa
from vedette.federation.algorithms.strategy import Local, Round
from vedette.federation.algorithms.unit_matching import match_units
from vedette.federation.protections.robust.aggregator import compute_mean_loss
from vedette.federation.protections.robust.rules import clip_to_median_norm, compute_l2_norm
from vedette.federation.protections.robust.site_weights import (
    cap_class_counts,
    compute_effective_row_count,
)
from vedette.federation.protections.summaries.suppression import merge_small_counts
from vedette.federation.queries.preparation import SET_SPEC
from vedette.federation.query import PerSite, Query, Replies, Unsupported
from vedette.federation.randomness import create_rng
from vedette.federation.reply_validation import ReplyContext, ReplyFault, Shapes, check_finite
from vedette.federation.request_validation import RequestContext, expect_sections
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.section import Array, Arrays, Section

UnitAssignments = Mapping[PermutationGroup, Array]
"""The index in a wide network of each unit of a narrow one. Omitted groups are unchanged."""

_ASSIGNMENT_PREFIX = "places "
"""Of array names, on the wire and in stored site state."""
_MAX_NORM_RATIO = 3
"""Under `is_bounded`, the limit on a layer's L2 norm, as a multiple of the sites' median."""


def read_units(
    weights: Arrays, permutation_spec: PermutationSpec, widths: GroupWidths, group: PermutationGroup
) -> Array:
    """Return [units, weights]: all parameters of each unit, with its normalization and shortcut."""
    parts = [
        weights[name][span] for name, span in _iter_group_slices(permutation_spec, widths, group)
    ]
    return np.hstack([part.reshape(len(part), -1) for part in parts])


def write_units(
    weights: Arrays,
    permutation_spec: PermutationSpec,
    widths: GroupWidths,
    group: PermutationGroup,
    units: Array,
) -> None:
    """Invert `read_units`, by writing `units` into `weights` in place."""
    start = 0
    for name, span in _iter_group_slices(permutation_spec, widths, group):
        part = weights[name][span]
        part[:] = units[:, start : (start := start + part[0].size)].reshape(part.shape)


def expand_weights(
    weights: Arrays,
    permutation_spec: PermutationSpec,
    expanded_widths: GroupWidths,
    assignments: UnitAssignments,
) -> Arrays:
    """Return a wider network of the same function, with zeros for the unassigned units."""
    expanded = {}
    for name, values in weights.items():
        shape = permutation_spec.get_parameter_shape(name, values.shape, expanded_widths)
        target = expanded[name] = np.zeros(shape, values.dtype)
        axes = permutation_spec.axes[name]
        target[_build_unit_index(axes, target, expanded_widths, assignments)] = values
    return expanded


def select_units(
    weights: Arrays,
    permutation_spec: PermutationSpec,
    expanded_widths: GroupWidths,
    assignments: UnitAssignments,
) -> Arrays:
    """Invert `expand_weights`, by extracting the assigned units."""
    return {
        name: values[
            _build_unit_index(permutation_spec.axes[name], values, expanded_widths, assignments)
        ]
        for name, values in weights.items()
    }


def _get_group_offsets(axis: AxisGroups, widths: GroupWidths) -> dict[PermutationGroup, int]:
    return {
        group: sum(widths[earlier] for earlier in axis[:index]) for index, group in enumerate(axis)
    }


def _iter_group_slices(
    permutation_spec: PermutationSpec, widths: GroupWidths, group: PermutationGroup
) -> Iterator[tuple[str, slice]]:
    for name, (output_groups, _) in permutation_spec.axes.items():
        if group in output_groups and not is_batch_norm_statistic(name):
            start = _get_group_offsets(output_groups, widths)[group]
            yield name, slice(start, start + widths[group])


def _build_unit_index(
    axes: tuple[AxisGroups, AxisGroups],
    values: Array,
    expanded_widths: GroupWidths,
    assignments: UnitAssignments,
) -> tuple[Array, ...]:
    """Return the index at which a site's tensor `values` lies in the matched global tensor."""

    def get_axis_indices(axis: AxisGroups, size: int) -> Array:
        starts = _get_group_offsets(axis, expanded_widths).items()
        parts = [
            start + assignments.get(group, np.arange(expanded_widths[group]))
            for group, start in starts
        ]
        return np.concatenate(parts) if parts else np.arange(size)

    # A bias has one dimension, although `axes` has two.
    return np.ix_(*map(get_axis_indices, axes, values.shape, strict=False))


def _retrain_sites(sites: Sequence[Site], /, brief: Section) -> Replies:
    """Retrain the layers that are not yet matched, and yield each site's next layer."""
    round_info, stage = Round(*brief.metadata["round"]), brief.metadata["stage"]
    ready_sites = []
    for site in drop_absent_sites(sites, round_info.number):
        last_completed = list(site.algorithm_state.get("done", ()))
        if not stage or last_completed == [round_info.number, stage - 1]:
            ready_sites.append(site)
        else:  # A site that missed a layer skips the rest of the pass.
            yield site.name, Section()
    if not ready_sites:
        return

    strategy = sites[0].resources.strategy
    local_learner = get_site_learner(sites[0])  # It has the widths with which every pass starts.
    shared_learner = local_learner.with_stored_widths(brief.arrays)
    learner = shared_learner if stage else local_learner
    for batch in batched(ready_sites, learner.max_stacked_sites, strict=False):
        prepared = (_prepare_job(site, brief, local_learner, shared_learner) for site in batch)
        initial_weights, jobs = zip(*prepared, strict=True)
        outcomes = learner.run_local_steps(
            np.stack(initial_weights), jobs, strategy.optimizer, strategy.clip
        )
        for site, start, outcome in zip(batch, initial_weights, outcomes, strict=True):
            weights = start - outcome.descent
            progress = {"weights": weights, "done": np.array([round_info.number, stage])}
            previous_state = site.algorithm_state if stage else {}
            site.algorithm_state = previous_state | progress | learner.get_width_arrays()
            parameters = learner.unflatten_weights(weights)
            names = learner.permutation_spec.list_stage_parameters(stage)
            yield site.name, Section({"loss": outcome.loss}, {n: parameters[n] for n in names})


def _prepare_job(
    site: Site, broadcast: Section, local_learner: Learner, shared_learner: Learner
) -> tuple[Array, TrainingJob]:
    """Return the site's initial weights for this stage, and its local steps."""
    round_info, stage = Round(*broadcast.metadata["round"]), broadcast.metadata["stage"]
    strategy = site.resources.strategy
    assert isinstance(strategy, FedMa)
    rng = create_rng(site.settings.seed, site.name, round_info.number, stage)
    if stage:
        weights = _insert_matched_layer(site, broadcast, local_learner, shared_learner)
    elif round_info.number > 1:
        weights = _extract_local_weights(
            site.algorithm_state, broadcast.arrays["weights"], local_learner, shared_learner
        )
    else:
        weights = local_learner.initialize_weights(int(rng.integers(2**31)))
    examples = site.get_examples(Split.TRAIN)
    epoch_count = site.local_epochs * strategy.get_epoch_count(round_info.number, stage)
    plan = strategy.plan({}, Local(len(examples.row_indices), epoch_count, {}, rng), round_info)
    matched_stages = map(local_learner.permutation_spec.list_stage_parameters, range(stage))
    plan = plan._replace(frozen=frozenset(chain.from_iterable(matched_stages)), by_batch=True)
    return weights, TrainingJob(examples, plan, int(rng.integers(2**31)))


def _insert_matched_layer(
    site: Site, broadcast: Section, local_learner: Learner, shared_learner: Learner
) -> Array:
    """Return the site's weights with the matched layer, and the later layers' inputs permuted."""
    spec, stage = local_learner.permutation_spec, broadcast.metadata["stage"] - 1
    site_index = broadcast.metadata["sites"].index(site.name)
    assignments = {
        group: broadcast.arrays[_ASSIGNMENT_PREFIX + group][site_index]
        for group in spec.stages[stage]
    }
    state = site.algorithm_state = site.algorithm_state | _serialize_assignments(assignments)
    parameters = local_learner.with_stored_widths(state).unflatten_weights(state["weights"])
    expanded = expand_weights(parameters, spec, shared_learner.widths, assignments)
    layer = {name: broadcast.arrays[name] for name in spec.list_stage_parameters(stage)}
    return shared_learner.flatten_weights(expanded | layer)


def _serialize_assignments(assignments: UnitAssignments) -> Arrays:
    return {_ASSIGNMENT_PREFIX + group: indices for group, indices in assignments.items()}


def _extract_local_weights(
    site_state: Arrays, weights: Array, local_learner: Learner, shared_learner: Learner
) -> Array:
    """Select the units that the site's were matched to, or the most shared if it missed a pass."""
    spec, shared_widths = local_learner.permutation_spec, shared_learner.widths
    assignments = {group: np.arange(width) for group, width in local_learner.widths.items()}
    if np.array_equal(site_state.get("widths", ()), list(shared_widths.values())):
        assignments = {
            group: site_state.get(_ASSIGNMENT_PREFIX + group, default)
            for group, default in assignments.items()
        }
    parameters = shared_learner.unflatten_weights(weights)
    return local_learner.flatten_weights(select_units(parameters, spec, shared_widths, assignments))


def _validate_stage(context: RequestContext, broadcast: Section) -> None:
    validate_round(context, broadcast, broadcast.metadata["round"])


def _validate_layer(reply: Section, context: ReplyContext) -> ReplyFault | None:
    """The coordinator also checks the shapes, which change as the layers grow."""
    if not isinstance(loss := reply.metadata.get("loss"), float):
        return ReplyFault.INVALID_SHAPE
    return check_finite(reply.arrays | {"loss": np.array(loss)})


MATCH_LAYER = Query(
    name="match",
    description="One layer's weights, to be matched with other sites'",
    execute=_retrain_sites,
    validate_request=expect_sections(brief=_validate_stage),
    validate_reply=_validate_layer,
    aggregation=PerSite(redact=None),
    privacy=Unsupported("FedMA sends each site's weights without noise"),
    requires=(SET_SPEC,),
)


class MatchedAveraging(NeuralTraining):
    queries = (*NeuralTraining.queries, MATCH_LAYER)
    strategy: FedMa

    @property
    def is_bounded(self) -> bool:
        return self.federation.settings.aggregate == "bounded"

    def set_participants(self, participants: Participants) -> None:
        super().set_participants(participants)
        if self.is_bounded:
            self.effective_row_count = compute_effective_row_count(self.row_counts.values())

    def update_weights(
        self,
        state: AlgorithmState,
        round_info: Round,
        site_names: Sequence[str],
        should_validate: bool,
    ) -> tuple[AlgorithmState, int, float]:
        rng = create_rng(self.federation.settings.seed, round_info.number, "match")
        arrays, losses = self._run_pass(state.arrays, round_info, site_names, rng)
        return (
            state._replace(arrays=arrays),
            len(losses),
            compute_mean_loss(losses, self.row_counts),
        )

    def _run_pass(
        self, state: Arrays, round_info: Round, site_names: Sequence[str], rng: np.random.Generator
    ) -> tuple[Arrays, dict[str, float]]:
        """Return the matched model, and the loss of each site that completed the pass."""
        learner, spec = self.learner, self.learner.permutation_spec
        broadcast_arrays = state
        matched: Arrays = {}
        for stage in range(len(spec.stages) + 1):
            metadata = {"round": list(round_info), "stage": stage, "sites": list(site_names)}
            shapes = {name: learner.shapes[name] for name in spec.list_stage_parameters(stage)}
            layers, losses = self._collect_layers(Section(metadata, broadcast_arrays), shapes)
            if not (site_names := list(layers)):
                return state, {}
            if stage == len(spec.stages):
                break
            learner, layer, assignments = self._match_stage(
                list(layers.values()), learner, stage, rng
            )
            weights = learner.flatten_weights(matched | layer)
            weights = batch_norm.aggregate_batch_norm_statistics(
                self.federation, learner, weights, self.total_row_count, [stage]
            )
            parameters = learner.unflatten_weights(weights)
            layer = {name: parameters[name] for name in layer}
            matched |= layer
            broadcast_arrays = (
                layer | _serialize_assignments(assignments) | learner.get_width_arrays()
            )

        # A networked site sends no exact small count, and a simulation must give the same model.
        class_counts = {name: merge_small_counts(self.class_counts[name]) for name in layers}
        if self.is_bounded:  # Otherwise a site could control the output layer by inflating counts.
            class_counts = cap_class_counts(class_counts)
        weights = learner.flatten_weights(matched | average_by_class(layers, class_counts))
        return {"weights": weights} | learner.get_width_arrays(), losses

    def _collect_layers(
        self, broadcast: Section, shapes: Shapes
    ) -> tuple[dict[str, Arrays], dict[str, float]]:
        """Return the layer and the loss of each site whose reply has the expected `shapes`."""
        layers, losses = {}, {}
        replies = self.federation.send(
            MATCH_LAYER, {"brief": broadcast}, broadcast.metadata["sites"]
        )
        for site_name, reply in sorted(dict(replies).items()):
            has_shapes = {name: values.shape for name, values in reply.arrays.items()} == shapes
            if has_shapes and np.isfinite(compute_l2_norm(reply.arrays)):
                layers[site_name], losses[site_name] = reply.arrays, reply.metadata["loss"]
        if self.is_bounded and layers:
            layers = clip_to_median_norm(layers, _MAX_NORM_RATIO)
        return layers, losses

    def _match_stage(
        self, layers: Sequence[Arrays], learner: Learner, stage: int, rng: np.random.Generator
    ) -> tuple[Learner, Arrays, Arrays]:
        """Return the grown network, its matched layer, and the assignments of each site's units."""
        strategy, permutation_spec = self.strategy, self.learner.permutation_spec
        means, assignments = {}, {}
        for group in permutation_spec.stages[stage]:
            site_units = [
                read_units(site_layer, permutation_spec, learner.widths, group)
                for site_layer in layers
            ]
            prior = strategy.create_prior(np.array(site_units))
            matching = match_units(site_units, prior, rng)
            means[group] = matching.compute_means(prior if strategy.shrink else None)
            assignments[group] = matching.assignments
        grown_learner = self.learner.with_widths(
            learner.widths | {name: len(units) for name, units in means.items()}
        )
        layer = {name: np.zeros(grown_learner.shapes[name], np.float32) for name in layers[0]}
        for group, mean in means.items():
            write_units(layer, permutation_spec, grown_learner.widths, group, mean)
        return grown_learner, layer, assignments


def average_by_class(layers: Mapping[str, Arrays], class_counts: Mapping[str, Array]) -> Arrays:
    """Average output layers, weighting each site in each class by its fraction of that class."""
    counts = np.array([class_counts[site] for site in layers]) + 1e-9
    weights = counts / counts.sum(axis=0)
    return {
        name: np.einsum("sc,sc...->c...", weights, [layer[name] for layer in layers.values()])
        for name in next(iter(layers.values()))
    }
