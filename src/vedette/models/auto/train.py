"""`auto`: trains `dual-engine`, then the other members that apply, and blends their logits."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from vedette.config.settings import Settings
from vedette.errors import ErrorCode, VedetteError
from vedette.features.encoders import serialize_encoder
from vedette.features.schema import Schema
from vedette.features.statistics import NumericDistributions
from vedette.federation import member_view
from vedette.federation.algorithm import Participants, RoundLoop, RoundMetrics
from vedette.federation.checkpoint import Checkpoint
from vedette.federation.coordinator import Federation
from vedette.federation.model_family import ModelFamily, ModelSpec
from vedette.federation.query import Query
from vedette.federation.request_validation import require_valid
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.models.auto.weights import SUM_BLEND_LOSSES, select_weights
from vedette.models.dense.train import DualEngineModel
from vedette.models.logistic.train import MasksUnavailableError
from vedette.scoring.metrics import Metrics
from vedette.section import Section, Sections
from vedette.storage.blend import BlendMember, is_blend, join_members, split_members
from vedette.storage.model_file import ModelFile, validate_required_sections
from vedette.storage.validation import InvalidSectionError

_NETWORK, _TREES, _LINEAR = "dual-engine", "boosted-trees", "logistic"
_ARCHITECTURES = {_TREES: "boosted-trees", _LINEAR: "linear"}

_MAX_SMALL_ROW_COUNT = 5000
"""On more training rows, the network neither overfits nor loses to a linear model."""
_OVERFITTING_LOSS_RATIO = 1.5
_MIN_PLATEAU_ROUND_COUNT, _MAX_PLATEAU_ROUND_COUNT = 10, 20
_MIN_BRIER_GAIN = 5e-4

_MAX_SITE_COUNT, _MAX_CLASS_COUNT = 64, 32
_MAX_HISTOGRAM_COUNT = 20_000
"""Of sites times columns times classes, to which the trees' time and traffic are proportional."""
_MAX_LINEAR_WEIGHT_COUNT = 1024

_MIN_RELATIVE_ERROR, _ERROR_COUNT_MARGIN = 0.01, 3
"""The network's validation errors, plus the margin, as a fraction of the majority class rule's."""

_NUMERIC_ERROR_TYPES = InvalidSectionError, OverflowError, np.linalg.LinAlgError
_MEMBER_ERROR_CODES = ErrorCode.NO_VALID_REPLY, ErrorCode.DIVERGED, ErrorCode.INSUFFICIENT_DATA


class AutoModel(DualEngineModel):
    """A blend of `dual-engine`, `boosted-trees` and `logistic`, weighted on validation rows."""

    member_names = _NETWORK, _TREES, _LINEAR

    def list_queries(self, settings: Settings) -> Iterator[Query]:
        yield from super().list_queries(settings)
        for name in _list_supported_members(settings):
            member_settings = member_view.create_member_settings(settings, name)
            for query in member_settings.create_model().list_queries(member_settings):
                yield member_view.redirect_query(query, name)
            yield SUM_BLEND_LOSSES

    def create_spec_sections(
        self, settings: Settings, schema: Schema, distributions: NumericDistributions
    ) -> Sections:
        return {
            member_view.get_encoder_section_name(name): serialize_encoder(
                member_view.create_member_settings(settings, name)
                .create_model()
                .create_encoder(schema, distributions, has_normal=False)
            )
            for name in _list_supported_members(settings)
        }

    def should_stop(self, spec: ModelSpec, history: list[RoundMetrics]) -> bool:
        """Stop a network that is memorizing a small table."""
        losses = [metrics["validation_loss"] for metrics in history[1:] if "brier" in metrics]
        is_small = spec.class_row_counts.sum() <= _MAX_SMALL_ROW_COUNT
        return bool(is_small and losses and losses[-1] > _OVERFITTING_LOSS_RATIO * min(losses))

    def add_members(
        self,
        federation: Federation,
        spec: ModelSpec,
        participants: Participants,
        best_metrics: RoundMetrics,
        checkpoint: Checkpoint | None,
    ) -> tuple[ModelFile, Metrics]:
        encoder_names = map(member_view.get_encoder_section_name, _ARCHITECTURES)
        model_file = spec.model_file.without_sections(*encoder_names)
        encoder = serialize_encoder(model_file.encoder)
        members = [BlendMember(_NETWORK, 1, encoder, model_file.parameters)]
        skipped, histories = {}, {}
        for name in _ARCHITECTURES:
            if reason := (
                federation.settings.find_model_conflict(name)
                or _find_exceeded_limit(name, spec, len(participants.local_epochs))
                or _find_saturation(best_metrics, participants)
            ):
                skipped[name] = reason
                continue
            try:
                member, histories[name] = _train_member(
                    name, federation, spec, participants, checkpoint
                )
                members.append(member)
            except MasksUnavailableError:
                skipped[name] = "too few sites can mask its sums"
            except (VedetteError, *_NUMERIC_ERROR_TYPES) as error:
                # One site can invalidate a secure sum, which must not end the run.
                if isinstance(error, VedetteError) and error.code not in _MEMBER_ERROR_CODES:
                    raise
                skipped[name] = f"its training failed ({str(error).rstrip('.')})"
        model_file, fractions = _weight_members(federation, model_file, members)
        return model_file, {"weights": fractions, "skipped": skipped, "members": histories}

    def validate_parameters(self, site: Site, parameters: Section) -> None:
        if not is_blend(parameters):
            return super().validate_parameters(site, parameters)
        ModelFamily.validate_parameters(self, site, parameters)
        network, *others = split_members(Section(), parameters)
        supported_names = _list_supported_members(site.settings)
        for member in others:
            require_valid(
                member.name in supported_names
                and member.parameters.metadata.get("architecture") == _ARCHITECTURES[member.name],
                "its blend has a member that the run does not train",
            )
        return super().validate_parameters(site, network.parameters)


def _list_supported_members(settings: Settings) -> list[str]:
    """Return the members after the network that support `settings`."""
    return [name for name in _ARCHITECTURES if not settings.find_model_conflict(name)]


def _find_exceeded_limit(member_name: str, spec: ModelSpec, site_count: int) -> str | None:
    """Return the reason why the member is not worth its training time, if there is one."""
    schema, class_count = spec.model_file.schema, len(spec.class_row_counts)
    limits = {"sites": (site_count, _MAX_SITE_COUNT), "classes": (class_count, _MAX_CLASS_COUNT)}
    if member_name == _TREES:
        histogram_count = site_count * len(schema.columns) * class_count
        limits["sites times columns times classes"] = histogram_count, _MAX_HISTOGRAM_COUNT
    else:
        input_count = len(schema.numeric_columns) + sum(schema.vocabulary_sizes)
        limits["training rows"] = int(spec.class_row_counts.sum()), _MAX_SMALL_ROW_COUNT
        limits["weights"] = input_count * class_count, _MAX_LINEAR_WEIGHT_COUNT
    for quantity, (count, limit) in limits.items():
        if count > limit:
            return f"it is tried on up to {limit:,} {quantity}"
    return None


def _find_saturation(network_metrics: RoundMetrics, participants: Participants) -> str | None:
    """Return a reason to skip every member if the network leaves nearly no error to correct."""
    counts = np.sum(list(participants.row_counts.values()), axis=0)[Split.VALIDATION]
    majority_error_count = counts.sum() - counts.max()
    error_count = counts.sum() * (1 - network_metrics.get("accuracy", 0) / 100)
    if error_count + _ERROR_COUNT_MARGIN > _MIN_RELATIVE_ERROR * majority_error_count:
        return None
    return f"the network's validation accuracy is already {network_metrics['accuracy']:.2f}%"


def _train_member(
    name: str,
    federation: Federation,
    spec: ModelSpec,
    participants: Participants,
    checkpoint: Checkpoint | None,
) -> tuple[BlendMember, Metrics]:
    """Return the trained member, and its rounds."""
    view = member_view.create_member_federation(federation, name)
    member_spec = member_view.create_member_spec(spec, name)
    algorithm = view.model.get_algorithm_type(view.settings)(view, member_spec, participants)
    state = RoundLoop(algorithm, _has_plateaued, stage_name=name).run_rounds(checkpoint)
    parameters = algorithm.export_parameters(state.best_parameters)
    sections = replace(member_spec.model_file, parameters=parameters).to_sections()
    validate_required_sections(sections)
    member = BlendMember(name, 1, sections["encoder"], parameters)
    return member, {"kept_round": state.best_round, "rounds": state.history}


def _weight_members(
    federation: Federation, model_file: ModelFile, members: list[BlendMember]
) -> tuple[ModelFile, dict[str, float]]:
    """Return the blend of `members`, and each one's fraction of the total weight."""
    if len(members) == 1:
        return model_file, {_NETWORK: 1.0}
    weights = select_weights(federation, replace(model_file, parameters=join_members(members)))
    network, *others = members = [
        member._replace(weight=weight) for member, weight in zip(members, weights, strict=True)
    ]
    # The network stays at any weight, because it includes the anomaly detector.
    if others := [member for member in others if member.weight]:
        model_file = replace(model_file, parameters=join_members([network, *others]))
    return model_file, {member.name: round(member.weight / sum(weights), 4) for member in members}


def _has_plateaued(history: list[RoundMetrics]) -> bool:
    """Return True if the last third of the rounds gained too little to change the predictions."""
    scores = [metrics["brier"] for metrics in history if "brier" in metrics]
    round_count = np.clip(len(scores) // 3, _MIN_PLATEAU_ROUND_COUNT, _MAX_PLATEAU_ROUND_COUNT)
    earlier_scores = scores[:-round_count]
    return bool(earlier_scores) and min(earlier_scores) - min(scores) < _MIN_BRIER_GAIN
