"""What gradient training and FedMA share: a PyTorch network with one flat weight vector."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
from threadpoolctl import ThreadpoolController

from vedette.errors import DivergedError
from vedette.features.schema import MIN_ROWS_TO_DISCLOSE
from vedette.federation.algorithm import (
    AlgorithmState,
    FederatedAlgorithm,
    Participants,
    RoundMetrics,
)
from vedette.federation.algorithms.batch_norm import SUM_ACTIVATIONS
from vedette.federation.algorithms.learner import (
    Learner,
    TrainingJob,
    ValidationSums,
    get_site_learner,
)
from vedette.federation.algorithms.neural_model import NeuralModel
from vedette.federation.algorithms.strategy import Plan, Round
from vedette.federation.coordinator import Federation
from vedette.federation.model_family import ModelSpec
from vedette.federation.protections.privacy.releases import PrivateSite
from vedette.federation.protections.robust import validation_sums
from vedette.federation.queries.preparation import SET_SPEC
from vedette.federation.query import GaussianRelease, Query, Sum, execute_per_site
from vedette.federation.randomness import create_rng
from vedette.federation.reply_validation import ReplyContext, ReplyFault, expect_arrays
from vedette.federation.request_validation import (
    RequestContext,
    expect_sections,
    require_valid,
    validate_finite,
)
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.section import Array, Arrays, Section

_DIVERGENCE_FACTOR = 100
"""A validation loss this many times the untrained model's counts as divergence."""
_FINE_TUNING_RATES = (2e-3, 1e-3, 5e-4)
_FINE_TUNING_STEP_COUNT, _FINE_TUNING_BATCH_SIZE = 30, 128
_MIN_FINE_TUNING_CLASS_ROWS = 20

_limit_blas_threads = ThreadpoolController().select(prefix="libscipy_openblas").wrap(limits=1)
"""NumPy's idle threads spin on PyTorch's cores, which makes a round four times as long."""


def _sum_validation_errors(site: Site, model: Section) -> ValidationSums:
    learner = get_site_learner(site, model.arrays)
    examples = site.get_examples(Split.VALIDATION, learner.network.window_size)
    return learner.evaluate_weights(model.arrays["weights"], examples)


def _measure_validation_rows(site: Site, model: Section) -> Section:
    sums = _sum_validation_errors(site, model)
    correct_count = site.report_correct_count(int(sums.row_count), int(sums.correct_count))
    sums = sums._replace(correct_count=correct_count)
    is_disclosable = sums.row_count >= MIN_ROWS_TO_DISCLOSE or not site.omits_small_groups
    return Section({}, {"measures": np.array(sums) * is_disclosable})


def _release_accuracy(private_site: PrivateSite, model: Section) -> Section:
    """Release only the row count and the correct count, since a row's loss is unbounded."""
    exact = _sum_validation_errors(private_site.site, model)
    counts = np.array([exact.row_count - exact.correct_count, exact.correct_count])
    incorrect, correct = private_site.accountant.add_noise("validate", counts, 1)
    return Section({}, {"measures": np.rint([incorrect + correct, 0, correct, 0])})


def _clip_measures(total: Arrays, *_: object) -> Arrays:
    return {name: values.clip(0, max(values[0], 0)) for name, values in total.items()}


def _check_measures(arrays: Arrays, context: ReplyContext) -> ReplyFault | None:
    row_count, _, correct_count, _ = measures = arrays["measures"]
    is_valid = correct_count <= row_count <= context.get_row_limit(Split.VALIDATION)
    return None if is_valid and measures.min() >= 0 else ReplyFault.OUT_OF_RANGE


VALIDATE = Query(
    name="validate",
    description="Correct predictions on validation rows, and their loss unless the run is private",
    execute=execute_per_site(_measure_validation_rows),
    validate_request=expect_sections(model=validate_finite),
    validate_reply=expect_arrays(_check_measures, {"measures": (4,)}, np.float64),
    aggregation=Sum(weighted_by=Split.VALIDATION, combine=validation_sums.combine_validation_sums),
    privacy=GaussianRelease(_release_accuracy, _clip_measures),
    requires=(SET_SPEC,),
    allows_no_reply=True,
)


class NeuralTraining(FederatedAlgorithm):
    """Samples sites, validates the model and detects divergence. Subclasses update the weights."""

    queries: ClassVar[tuple[Query, ...]] = (VALIDATE, SUM_ACTIVATIONS)
    quantizes = True

    def __init__(self, federation: Federation, spec: ModelSpec, participants: Participants) -> None:
        assert isinstance(federation.model, NeuralModel)
        self.strategy = federation.settings.create_strategy()
        self.learner = Learner(federation.model, spec, federation.settings.seed, "cpu")
        super().__init__(federation, spec, participants)

    def set_participants(self, participants: Participants) -> None:
        super().set_participants(participants)
        split_counts = {**participants.row_counts, **participants.late_sites}
        self.class_counts = {name: counts[Split.TRAIN] for name, counts in split_counts.items()}
        row_counts = {name: int(counts.sum()) for name, counts in self.class_counts.items()}
        self.total_row_count = sum(row_counts.values())
        if self.federation.is_masked:  # No site's row count is known.
            names = [*sorted(participants.local_epochs), *participants.late_sites]
            row_counts = dict.fromkeys(names, 1)
        self.row_counts = {name: count for name, count in row_counts.items() if count}
        self.effective_row_count = self.total_row_count

    @abstractmethod
    def update_weights(
        self,
        state: AlgorithmState,
        round_info: Round,
        site_names: Sequence[str],
        should_validate: bool,
    ) -> tuple[AlgorithmState, int, float]:
        """Return the next state, the number of sites that contributed, and their mean loss."""

    def initialize_state(self) -> tuple[AlgorithmState, RoundMetrics]:
        weights = self.learner.initial_weights
        return AlgorithmState(self.strategy.start(weights)), self._compute_validation_metrics(
            {"weights": weights}
        )

    @_limit_blas_threads  # type: ignore[untyped-decorator]
    @np.errstate(all="ignore")  # Overflow is reported once, as divergence.
    def run_round(
        self, state: AlgorithmState, round_number: int, initial_metrics: RoundMetrics
    ) -> tuple[AlgorithmState, RoundMetrics]:
        strategy, is_noisy = self.strategy, self.federation.is_noisy
        # A private site has budget for every round, and more sites average out more noise.
        selected = list(self.row_counts)
        if not is_noisy:
            rng = create_rng(self.federation.settings.seed, round_number)
            selected = strategy.choose(self.row_counts, rng)
        epochs = self.participants.local_epochs.values()
        round_info = Round(
            round_number,
            len(selected),
            self.total_row_count,
            min(epochs),
            max(epochs),
            self.effective_row_count,
        )
        should_validate = (
            round_number % strategy.validate_every == 0 or round_number == strategy.rounds
        )
        state, site_count, loss = self.update_weights(state, round_info, selected, should_validate)
        metrics: RoundMetrics = {"sites": site_count}
        if site_count and not is_noisy:
            metrics["loss"] = loss
        if should_validate:
            metrics |= self._compute_validation_metrics(self.select_parameters(state))
        _check_divergence(round_number, state.arrays["weights"], metrics, initial_metrics)
        return state, metrics

    def select_parameters(self, state: AlgorithmState) -> Arrays:
        return {name: state.arrays[name] for name in ("weights", "widths") if name in state.arrays}

    def is_improvement(self, metrics: RoundMetrics, best_metrics: RoundMetrics) -> bool:
        if self.strategy.keep == "last" or "brier" not in best_metrics:
            return True
        return bool(metrics.get("brier", math.inf) <= best_metrics["brier"])

    def export_parameters(self, parameters: Arrays) -> Section:
        return self.learner.with_stored_widths(parameters).export_parameters(parameters["weights"])

    @staticmethod
    def fine_tune(site: Site, parameters: Arrays) -> Iterator[Arrays]:
        learner = get_site_learner(site, parameters)
        for weights in reversed(list(_iter_fine_tuned(site, learner, parameters["weights"]))):
            yield learner.export_parameters(weights).arrays

    @staticmethod
    def predict_unquantized(site: Site, parameters: Arrays, split: Split) -> Array:
        learner = get_site_learner(site, parameters)
        outputs = learner.iter_outputs(
            parameters["weights"], site.get_examples(split, learner.network.window_size)
        )
        batches = [logits.argmax(dim=1).cpu() for logits, *_ in outputs]
        return np.concatenate([np.zeros(0, np.int64), *batches])

    def _compute_validation_metrics(self, parameters: Arrays) -> RoundMetrics:
        try:
            total = self.federation.aggregate(VALIDATE, model=Section({}, parameters))
        except OverflowError:
            return {"validation_loss": math.inf}
        row_count, loss, correct_count, brier = map(float, total.get("measures", [0] * 4))
        if not row_count:
            return {}
        accuracy = 100 * correct_count / row_count
        if self.federation.is_noisy:
            return {"accuracy": accuracy}
        return {
            "validation_loss": loss / row_count,
            "accuracy": accuracy,
            "brier": brier / row_count,
        }


def drop_absent_sites(sites: Sequence[Site], round_number: int) -> list[Site]:
    """Return the sites that do not miss this round under the simulated `--miss-rate`."""
    return [site for site in sites if not site.misses_round(round_number)]


def validate_round(context: RequestContext, section: Section, counts: Sequence[object]) -> None:
    """Validate a round's broadcast, whose `counts` are the fields of a `Round`."""
    require_valid(
        all(type(count) is int and count > 0 for count in counts), "its round is out of range"
    )
    validate_finite(context, section)


def create_divergence_error(round_number: int, cause: str) -> DivergedError:
    return DivergedError(
        f"Training diverged in round {round_number}: {cause}. No model was written. "
        "Lower the strategy's learning rate, or use the default strategy."
    )


def _check_divergence(
    round_number: int, weights: Array, metrics: RoundMetrics, initial_metrics: RoundMetrics
) -> None:
    if not (np.isfinite(weights).all() and all(map(math.isfinite, metrics.values()))):
        raise create_divergence_error(round_number, "its numbers overflowed")
    loss_limit = _DIVERGENCE_FACTOR * initial_metrics.get("validation_loss", math.inf)
    if metrics.get("validation_loss", 0) > loss_limit:
        raise create_divergence_error(round_number, f"its loss grew over {_DIVERGENCE_FACTOR}-fold")


def _iter_fine_tuned(site: Site, learner: Learner, weights: Array) -> Iterator[Array]:
    """Fine-tune in stages, and yield those that beat the shared weights on validation rows."""
    window_size = learner.network.window_size
    training = site.get_examples(Split.TRAIN, window_size)
    validation = site.get_examples(Split.VALIDATION, window_size)
    # A site cannot detect forgetting a class that it rarely sees, and those are why it joined.
    class_counts = np.bincount(
        training.labels[training.row_indices], minlength=len(site.labels.classes)
    )
    if class_counts.min() < _MIN_FINE_TUNING_CLASS_ROWS:
        return
    rng = create_rng(site.settings.seed, site.name, "adapt")
    shared_error = learner.evaluate_weights(weights, validation).brier
    for learning_rate in _FINE_TUNING_RATES:
        shape = _FINE_TUNING_STEP_COUNT, _FINE_TUNING_BATCH_SIZE
        plan = Plan(rng.integers(len(training.row_indices), size=shape), learning_rate)
        job = TrainingJob(training, plan, int(rng.integers(2**31)))
        (outcome,) = learner.run_local_steps(weights, [job], "adam", max_gradient_norm=1.0)
        weights = weights - outcome.descent
        if learner.evaluate_weights(weights, validation).brier < shared_error:
            yield weights
