"""`logistic`: L2-regularized logistic regression, by Newton's method on the sites' sums."""

import math
from collections.abc import Callable
from functools import partial
from itertools import combinations

import numpy as np
from pydantic import Field

from vedette.config.settings import Settings
from vedette.errors import ErrorCode, InputError, VedetteError
from vedette.features.encoders import LogScaler
from vedette.features.schema import MIN_ROWS_TO_DISCLOSE, Schema
from vedette.features.statistics import NumericDistributions
from vedette.federation.algorithm import AlgorithmState, FederatedAlgorithm, RoundMetrics
from vedette.federation.model_family import ModelFamily
from vedette.federation.protections.robust.masked_rounds import (
    InconsistentSumError,
    MaskedRounds,
    SiteLosses,
    check_loss_reduction,
)
from vedette.federation.protections.robust.rules import ROBUST_RULES
from vedette.federation.protections.secure.primitives import MIN_GROUP_SIZE
from vedette.federation.sensitive_sum import run_with_sensitive_sums
from vedette.federation.splits import Split
from vedette.models.logistic.queries import (
    COUNT_INPUT_ROWS,
    MAX_WEIGHT_COUNT,
    MEASURE_TRAINING_LOSS,
    SUM_DERIVATIVES,
    SUM_ERRORS,
    get_input_offsets,
    get_weight_shape,
)
from vedette.models.logistic.suppression import InputSuppression
from vedette.progress import logger
from vedette.section import Array, Arrays, Section, sum_sections

_REGULARIZATION_PATH = (100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01)
_UNVALIDATED_REGULARIZATION = 1.0
_MAX_UNIMPROVED_ROUND_COUNT = 2
_MAX_STEP_COUNT = 50
_MAX_HALVING_COUNT = 30
"""Along a true gradient, a billionth of a Newton step lowers the objective."""
_DECREMENT_TOLERANCE = 1e-3
"""In nats, summed over all rows. One more Newton step follows, which about squares the error."""

_DAMPING = 1e-8


class MasksUnavailableError(InputError):
    def __init__(self) -> None:
        super().__init__(
            f"--model logistic needs {MIN_GROUP_SIZE} sites to mask its Hessians, which can "
            "determine a site's rows, and fewer respond. Connect more sites and pass --resume, or "
            "use the default model. To send them unmasked to a coordinator that you trust, start "
            "a run with secure_sum = false under [options.logistic].",
            ErrorCode.CONFLICTING_OPTIONS,
        )


class LogisticModel(ModelFamily):
    """Regularized logistic regression, which equals the fit on the pooled rows."""

    regularization: float | None = Field(None, ge=1e-6, le=1e12)
    """The L2 penalty, scikit-learn's 1/C. By default the validation loss selects it."""
    secure_sum: bool = True
    """Mask the sums, which needs three networked sites. Unmasked, they can determine rows."""

    def create_encoder(
        self, schema: Schema, distributions: NumericDistributions, has_normal: bool
    ) -> LogScaler:
        return LogScaler.from_histograms(distributions.histograms)

    def get_algorithm_type(self, settings: Settings) -> type[FederatedAlgorithm]:
        if settings.aggregate in ROBUST_RULES:
            raise InputError(
                f"--aggregate {settings.aggregate} compares the sites' updates, and --model "
                "logistic has only sums over sites. Remove --aggregate, or use the default model.",
                ErrorCode.CONFLICTING_OPTIONS,
            )
        return NewtonTraining


class NewtonTraining(FederatedAlgorithm):
    """Each round solves for one regularization strength, starting from the previous solution."""

    queries = (*SUM_DERIVATIVES, COUNT_INPUT_ROWS, MEASURE_TRAINING_LOSS, SUM_ERRORS)

    @property
    def round_count(self) -> int:
        return len(self._list_strengths())

    def initialize_state(self) -> tuple[AlgorithmState, RoundMetrics]:
        input_count, class_count = shape = get_weight_shape(self.spec.model_file)
        if math.prod(shape) > MAX_WEIGHT_COUNT:
            raise InputError(
                f"--model logistic has a limit of {MAX_WEIGHT_COUNT:,} weights, and this data "
                f"needs {input_count:,} inputs for each of {class_count:,} classes. Each category "
                "is an input. Exclude columns with --ignore, or use the default model.",
                ErrorCode.LIMIT_EXCEEDED,
            )
        if self._must_mask and not self._has_enough_sites:
            raise MasksUnavailableError
        # From the class priors, a rare class has so little curvature that the first step would
        # saturate its rows. Equal probabilities give it enough.
        weights = np.zeros(shape)
        losses = self._measure_losses(weights)
        history = Section({"losses": losses} | MaskedRounds(losses).to_metadata())
        return AlgorithmState({"weights": weights}, history), {}

    def run_round(
        self, state: AlgorithmState, round_number: int, initial_metrics: RoundMetrics
    ) -> tuple[AlgorithmState, RoundMetrics]:
        strength = self._list_strengths()[round_number - 1]
        federation, previous_weights = self.federation, state.arrays["weights"]
        previous_losses = state.site_history.metadata.get("losses", {})

        def attempt_round(
            site_names: list[str] | None,
        ) -> tuple[tuple[Array, RoundMetrics, SiteLosses], SiteLosses]:
            fit_weights = partial(self._fit_weights, previous_weights, strength, site_names)
            weights, metrics, reduction = run_with_sensitive_sums(
                federation, self._model.secure_sum, fit_weights
            )
            if losses := self._measure_losses(weights) if metrics["secure_sum"] else {}:
                check_loss_reduction(federation, site_names, reduction, previous_losses, losses)
            return (weights, metrics, losses), losses

        checks = MaskedRounds.from_metadata(state.site_history.metadata)
        result, checks = checks.run_round(federation, round_number, attempt_round)
        if not result:
            return AlgorithmState(state.arrays, Section(checks.to_metadata())), checks.to_metrics()
        weights, metrics, losses = result
        history = Section({"losses": losses} | checks.to_metadata())
        metrics |= checks.to_metrics()
        total = self.federation.aggregate(SUM_ERRORS, model=_to_request(weights, strength))
        row_count, loss, correct_count, brier = total["measures"].tolist()
        if row_count:
            metrics |= {
                "validation_loss": loss / row_count,
                "accuracy": 100 * correct_count / row_count,
                "brier": brier / row_count,
            }
        arrays = {"weights": weights, "regularization": np.array([strength])}
        return AlgorithmState(arrays, history), metrics

    def is_improvement(self, metrics: RoundMetrics, best_metrics: RoundMetrics) -> bool:
        if "discarded" in metrics:
            return False
        if "validation_loss" not in metrics:
            return bool(metrics["regularization"] >= _UNVALIDATED_REGULARIZATION)
        # A class can leave with a site. Its validation rows' loss is then unbounded.
        key = "validation_loss" if metrics["sites"] == best_metrics["sites"] else "brier"
        return bool(metrics[key] < best_metrics.get(key, math.inf))

    def should_stop(self, history: list[RoundMetrics], best_round: int) -> bool:
        unimproved_count = len(history) - 1 - best_round
        return "discarded" in history[-1] or unimproved_count >= _MAX_UNIMPROVED_ROUND_COUNT

    def list_flagged_sites(self, state: AlgorithmState) -> dict[str, str]:
        return MaskedRounds.from_metadata(state.site_history.metadata).list_flagged_sites()

    def export_parameters(self, parameters: Arrays) -> Section:
        weights = parameters["weights"].astype(np.float32)
        offsets = get_input_offsets(self.spec.model_file.schema)[:-1]
        return Section(
            {"architecture": "linear", "regularization": parameters["regularization"].item()},
            {"weight": weights[:-1], "bias": weights[-1], "category_offsets": offsets},
        )

    @property
    def _model(self) -> LogisticModel:
        assert isinstance(self.federation.model, LogisticModel)
        return self.federation.model

    @property
    def _must_mask(self) -> bool:
        return self._model.secure_sum and self.federation.protections.withholds_summaries

    @property
    def _has_enough_sites(self) -> bool:
        return len(self.participants.local_epochs) >= MIN_GROUP_SIZE

    def _list_strengths(self) -> tuple[float, ...]:
        strength = self._model.regularization
        return (float(strength),) if strength else _REGULARIZATION_PATH

    def _measure_losses(self, weights: Array) -> SiteLosses:
        """Return the sites' own training losses, unless the run has no secure sums to check."""
        federation = self.federation
        has_masks = self._model.secure_sum or federation.is_masked
        if not has_masks or len(federation.site_names) < MIN_GROUP_SIZE:
            return {}
        replies = federation.broadcast(MEASURE_TRAINING_LOSS, model=_to_request(weights, 1.0))
        return {name: reply.arrays["rows_and_loss"].tolist() for name, reply in replies.items()}

    def _sum_securely(self, site_names: list[str] | None, request: Section) -> Arrays:
        """Return the sum of the derivatives, or raise `InconsistentSumError`."""
        federation, reported = self.federation, self.federation.reported_counts
        names = site_names or federation.site_names
        replies = federation.send(SUM_DERIVATIVES.secure, {"model": request}, names)
        total = sum_sections(reply for _, reply in replies)
        if not (total or federation.supports_secure_sum()):
            raise VedetteError("Too few sites remain for a secure sum.", ErrorCode.NO_VALID_REPLY)
        row_limit = sum(reported.get_example_limit(name, Split.TRAIN) for name in names)
        if not total or not 0 <= total["rows_and_loss"][0] <= row_limit:
            raise InconsistentSumError("were impossible for the sites' row counts")
        return total

    def _fit_weights(
        self, weights: Array, strength: float, site_names: list[str] | None, is_secure: bool
    ) -> tuple[Array, RoundMetrics, float]:
        """Return the weights, the metrics, and the loss reduction according to the sums."""
        federation, arrays = self.federation, {}
        # A run of fewer sites is rejected at its start, so here it is a resumed, unmasked one.
        if self._must_mask and self._has_enough_sites and not is_secure:
            raise MasksUnavailableError
        if is_masked := is_secure and not federation.is_local:
            # Even a secure sum discloses an input of one row, so pooled counts suppress those.
            arrays["input_counts"] = federation.aggregate(COUNT_INPUT_ROWS)["counts"]

        def sum_derivatives(candidate: Array) -> Arrays:
            request = _to_request(candidate, strength, **arrays)
            if is_masked:
                return self._sum_securely(site_names, request)
            return federation.aggregate(SUM_DERIVATIVES.get_query(is_secure), model=request)

        weights, step_count, reduction = _minimize_objective(
            sum_derivatives, weights, strength, is_masked
        )
        if arrays:
            offsets = get_input_offsets(self.spec.model_file.schema)
            suppression = InputSuppression.from_counts(arrays["input_counts"], offsets)
            weights = suppression.expand_weights(weights)
        metrics = {"regularization": strength, "newton_steps": step_count, "secure_sum": is_secure}
        return weights, metrics, reduction


def _minimize_objective(
    sum_derivatives: Callable[[Array], Arrays], weights: Array, strength: float, is_masked: bool
) -> tuple[Array, int, float]:
    """Run Newton's method with backtracking. Return the weights, query count and loss reduction."""
    step = np.zeros_like(weights)
    previous_row_count, previous_objective = None, math.inf
    halving_count, first_loss, reduction = 0, 0.0, 0.0
    for step_count in range(1, _MAX_STEP_COUNT + 1):
        candidate = weights - step
        total = sum_derivatives(candidate)
        row_count, loss = total["rows_and_loss"]
        if not row_count:
            raise InputError(
                f"--model logistic found no class with {MIN_ROWS_TO_DISCLOSE} training rows at a "
                "site, and the sums of a smaller class would disclose its rows. Add rows, or "
                "train on one file.",
                ErrorCode.INSUFFICIENT_DATA,
            )
        objective = loss + strength * np.square(candidate[:-1]).sum() / 2
        # Objectives are not comparable if a site has dropped out or joined in between.
        if row_count == previous_row_count and objective > previous_objective:
            step, halving_count = step / 2, halving_count + 1
            if is_masked and halving_count > _MAX_HALVING_COUNT:
                raise InconsistentSumError("had a gradient that contradicts their loss")
            continue
        first_loss = first_loss if row_count == previous_row_count else loss
        halving_count, reduction = 0, first_loss - loss
        weights, previous_row_count, previous_objective = candidate, row_count, objective
        gradient = total["gradient"].copy()
        gradient[:-1] += strength * weights[:-1]
        try:
            step = solve_newton_step(gradient, total["grams"], strength)
        except np.linalg.LinAlgError:
            if is_masked:
                raise InconsistentSumError("had a singular Hessian") from None
            raise
        if 0 <= np.vdot(gradient, step) < _DECREMENT_TOLERANCE:
            return weights - step, step_count, reduction
    logger.warning(
        f"With regularization {strength:g}, the fit did not converge in {_MAX_STEP_COUNT} "
        "steps. Sites may be dropping out, or sending inconsistent sums."
    )
    return weights, _MAX_STEP_COUNT, reduction


def solve_newton_step(gradient: Array, grams: Array, strength: float) -> Array:
    """Return the inverse of the regularized Hessian times `gradient` [inputs, classes]."""
    input_count, class_count = gradient.shape
    hessian = np.zeros((class_count, input_count, class_count, input_count))
    rows, columns = np.triu_indices(input_count)
    gram = np.empty((input_count, input_count))
    for triangle, (first, second) in zip(grams, combinations(range(class_count), 2), strict=True):
        gram[rows, columns] = gram[columns, rows] = triangle
        hessian[first, :, first] += gram
        hessian[second, :, second] += gram
        hessian[first, :, second] = hessian[second, :, first] = -gram
    # The biases are not penalized, so adding a constant to all of them is a null direction.
    hessian[:, -1, :, -1] += 1
    matrix = hessian.reshape(gradient.size, gradient.size)
    penalties = np.append(np.full(input_count - 1, strength), _DAMPING)
    matrix[np.diag_indices(gradient.size)] += np.tile(penalties, class_count)
    step = np.linalg.solve(matrix, gradient.T.ravel())
    return np.ascontiguousarray(step.reshape(class_count, input_count).T)


def _to_request(weights: Array, strength: float, **arrays: Array) -> Section:
    return Section({"regularization": strength}, {"weights": weights} | arrays)
