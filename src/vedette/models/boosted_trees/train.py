"""The `boosted-trees` model family, and the coordinator's side of its training."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from vedette.config.settings import Settings
from vedette.features.encoders import IdentityEncoder
from vedette.features.schema import Schema
from vedette.features.statistics import NumericDistributions
from vedette.federation.algorithm import (
    AlgorithmState,
    FederatedAlgorithm,
    Participants,
    RoundMetrics,
)
from vedette.federation.coordinator import Federation
from vedette.federation.model_family import ModelFamily, ModelSpec
from vedette.federation.protections.base import reject_conflicts
from vedette.federation.protections.robust.masked_rounds import MaskedRounds, SiteLosses
from vedette.federation.protections.robust.rules import ROBUST_RULES
from vedette.federation.randomness import create_rng
from vedette.federation.sensitive_sum import run_with_sensitive_sums
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.models.boosted_trees import queries
from vedette.models.boosted_trees.aggregation import compute_excess_ratios, compute_site_weights
from vedette.models.boosted_trees.binning import COUNT_INTERVALS, aggregate_bin_edges
from vedette.models.boosted_trees.bounded_sums import BoundedSums
from vedette.models.boosted_trees.fine_tuning import iter_fine_tuned
from vedette.models.boosted_trees.forest import (
    MAX_EDGE_COUNT,
    MAX_LEAF_COUNT,
    Forest,
    Splits,
    count_bins,
)
from vedette.models.boosted_trees.gradients import FIXED_POINT_SCALE, Measure, compute_class_errors
from vedette.models.boosted_trees.growth import TreeGrower
from vedette.models.boosted_trees.reply_validation import MEASURED_SPLITS
from vedette.models.boosted_trees.requests import read_forest
from vedette.models.boosted_trees.runtime import ARCHITECTURE_NAME, encode_leaf_counts
from vedette.scoring.fusion import FisherFusion, Fusion, fit_tail
from vedette.section import Array, Arrays, Section

_STRATEGY_NAMES = "fair", "fedavg"
_PRIOR_ROW_COUNT = 100
"""The default L2 penalty is the Hessian of this many average rows."""


class BoostedTreesModel(ModelFamily):
    """Gradient-boosted trees, grown from histograms that sum across sites."""

    uses_strategy = True
    supports_privacy = False

    trees_per_round: PositiveInt = 2
    """The number of trees that a round adds. Each tree has a value for every class."""
    leaves: int = Field(32, ge=2, le=MAX_LEAF_COUNT)
    """The maximum leaf count of a tree."""
    depth: int = Field(7, ge=1, le=32)
    """The maximum depth of a tree. Each level takes one exchange with the sites."""
    learning_rate: float | None = Field(None, gt=0, le=1)
    """The factor by which each tree's output is scaled. By default it grows with the row count."""
    l2: PositiveFloat | None = None
    """The L2 penalty on a leaf's values. By default it grows with the training error, from 1."""
    bins: int = Field(128, ge=2, le=MAX_EDGE_COUNT + 1)
    """The maximum bin count of a numeric column."""
    column_fraction: float = Field(0.25, gt=0, le=1)
    """The fraction of the columns that each level searches."""
    exact_search: bool = False
    """Search every bin edge with unrounded sums. Networked sites then send many times more."""
    class_weight_power: float = Field(0.25, ge=0, le=1)
    """A class's odds are scaled by its row count to minus this power: 0 is none, 1 balances."""
    early_stopping_rounds: PositiveInt = 20
    """Training stops after this many rounds without a better validation Brier score."""
    secure_sum: bool = True
    """Mask the histograms of three or more sites. Otherwise a site sums its rows in groups of 5."""

    def create_encoder(
        self, schema: Schema, distributions: NumericDistributions, has_normal: bool
    ) -> IdentityEncoder:
        return IdentityEncoder()

    def get_algorithm_type(self, settings: Settings) -> type[FederatedAlgorithm]:
        conflicts = {
            f"--strategy {settings.strategy} trains only networks. Use fair or fedavg": (
                settings.strategy not in _STRATEGY_NAMES
            ),
            f"--aggregate {settings.aggregate} does not apply to histograms. Use bounded or mean": (
                settings.aggregate in ROBUST_RULES
            ),
        }
        reject_conflicts(f"--model {settings.model}", conflicts)
        return Boosting

    def list_fusions(self, log_odds_counts: Array, anomaly_score_counts: Array) -> list[Fusion]:
        tails = fit_tail(log_odds_counts), fit_tail(anomaly_score_counts)
        return [FisherFusion(*tails, anomaly_weight=weight) for weight in (1.0, 0.5, 0.25, 0.125)]

    def create_grower(
        self, forest: Forest, schema: Schema, class_row_counts: Array, class_errors: Array
    ) -> TreeGrower:
        # Few rows need few trees, and small steps average out more of their noise.
        default_rate = float(np.clip(0.3 * (class_row_counts.sum() / 50_000) ** 0.4, 0.05, 0.3))
        # A calibrated row's Hessians sum to twice its error, so noisy labels get a larger penalty.
        mean_hessian = 2 * np.average(class_errors, weights=class_row_counts) / len(class_errors)
        default_l2 = max(_PRIOR_ROW_COUNT * float(mean_hessian), 1.0)
        return TreeGrower(
            count_bins(forest.edge_counts, schema.vocabulary_sizes),
            self.leaves,
            self.depth,
            self.learning_rate or default_rate,
            self.l2 or default_l2,
            self.column_fraction,
            self.exact_search,
        )


class Boosting(FederatedAlgorithm):
    """The state is a `Forest`, and each class's mean error on the training rows."""

    queries = (
        *COUNT_INTERVALS,
        *queries.SUM_HISTOGRAMS,
        *queries.SUM_LEAVES,
        *queries.SUM_CLASS_ERRORS,
        *queries.COUNT_LEAF_ROWS,
        queries.MEASURE_FOREST,
    )

    def __init__(self, federation: Federation, spec: ModelSpec, participants: Participants) -> None:
        super().__init__(federation, spec, participants)
        assert isinstance(federation.model, BoostedTreesModel)
        self._model, self._strategy = federation.model, federation.settings.create_strategy()
        log_counts = np.log(np.maximum(spec.class_row_counts, 1))
        self._log_priors = log_counts - log_counts.mean()

    def initialize_state(self) -> tuple[AlgorithmState, RoundMetrics]:
        return self._run_with_sums(self._start_forest)

    def run_round(
        self, state: AlgorithmState, round_number: int, initial_metrics: RoundMetrics
    ) -> tuple[AlgorithmState, RoundMetrics]:
        def attempt_round(
            site_names: list[str] | None,
        ) -> tuple[tuple[AlgorithmState, RoundMetrics], SiteLosses]:
            result = self._run_with_sums(partial(self._add_trees, state, round_number, site_names))
            is_masked = result[1]["secure_sum"] and not self.federation.is_local
            return result, result[0].site_history.metadata["losses"] if is_masked else {}

        checks = MaskedRounds.from_metadata(state.site_history.metadata)
        result, checks = checks.run_round(self.federation, round_number, attempt_round)
        (arrays, history), metrics = result or (state, {})
        history = Section(history.metadata | checks.to_metadata())
        return AlgorithmState(arrays, history), metrics | checks.to_metrics()

    def select_parameters(self, state: AlgorithmState) -> Arrays:
        return Forest.from_arrays(state.arrays).to_arrays()

    def is_improvement(self, metrics: RoundMetrics, best_metrics: RoundMetrics) -> bool:
        if "discarded" in metrics:
            return False
        if self._strategy.keep == "last" or "brier" not in best_metrics:
            return True
        return bool(metrics.get("brier", np.inf) < best_metrics["brier"])

    def should_stop(self, history: list[RoundMetrics], best_round: int) -> bool:
        unimproved_count = len(history) - 1 - best_round
        return "discarded" in history[-1] or unimproved_count >= self._model.early_stopping_rounds

    def list_flagged_sites(self, state: AlgorithmState) -> dict[str, str]:
        tree_count = len(state.arrays["split_counts"]) - 1
        return MaskedRounds.from_metadata(state.site_history.metadata).list_flagged_sites() | {
            name: "its gradients or its loss were far larger than the other sites', so it was "
            f"downweighted in {excess_count} of {tree_count} trees"
            for name, excess_count in state.site_history.metadata["excess_counts"].items()
            if excess_count > tree_count / 2
        }

    def export_parameters(self, parameters: Arrays) -> Section:
        total = self._run_with_sums(
            lambda is_secure: self.federation.aggregate(
                queries.COUNT_LEAF_ROWS.get_query(is_secure), forest=Section({}, parameters)
            )
        )
        # Logit adjustment (Menon et al., 2021). Row weights would loosen the bounds on replies.
        bias = (-self._model.class_weight_power * self._log_priors).astype(np.float32)
        arrays = parameters | {"bias": bias, "leaf_counts": encode_leaf_counts(total["counts"])}
        return Section({"architecture": ARCHITECTURE_NAME}, arrays)

    @staticmethod
    def fine_tune(site: Site, parameters: Arrays) -> Iterator[Arrays]:
        model = site.resources.model
        assert isinstance(model, BoostedTreesModel)
        stages = list(iter_fine_tuned(site, model, read_forest(site, parameters)))
        return (forest.to_arrays() for forest in reversed(stages))

    def _run_with_sums[Result](self, function: Callable[[bool], Result]) -> Result:
        federation = self.federation
        is_weighted = federation.protections.withholds_summaries and (
            federation.reported_counts.has_capped_site(Split.TRAIN)
        )
        allows_secure_sum = self._model.secure_sum and not is_weighted
        return run_with_sensitive_sums(federation, allows_secure_sum, function)

    def _start_forest(self, is_secure: bool) -> tuple[AlgorithmState, RoundMetrics]:
        column_count = len(self.spec.model_file.schema.numeric_columns)
        edges = aggregate_bin_edges(self.federation, column_count, self._model.bins, is_secure)
        forest = Forest.from_edges(edges, len(self._log_priors))
        forest = forest.append_tree(Splits.from_rows([]), self._log_priors[None])
        (arrays, history), metrics = self._measure_forest(forest, Counter(), None, is_secure)
        checks = MaskedRounds(history.metadata["losses"])
        return AlgorithmState(arrays, Section(history.metadata | checks.to_metadata())), metrics

    def _add_trees(
        self,
        state: AlgorithmState,
        round_number: int,
        site_names: list[str] | None,
        is_secure: bool,
    ) -> tuple[AlgorithmState, RoundMetrics]:
        forest, spec = Forest.from_arrays(state.arrays), self.spec
        grower = self._model.create_grower(
            forest, spec.model_file.schema, spec.class_row_counts, state.arrays["class_errors"]
        )
        history = state.site_history.metadata
        losses, first_tree = history.get("losses", {}), forest.tree_count
        sums = BoundedSums(self.federation, is_secure, site_names, losses, history["loss_ratios"])
        self.federation.responders.clear()
        for _ in range(self._model.trees_per_round):
            request = Section({"round": round_number}, state.arrays | forest.to_arrays())
            forest = grower.add_tree(
                forest,
                partial(sums.sum_histograms, request),
                partial(sums.sum_leaves, request),
                create_rng(self.federation.settings.seed, "tree", forest.tree_count),
            )
        site_count = len(self.federation.responders)
        excess_counts = Counter(history["excess_counts"]) + sums.excess_counts
        state, metrics = self._measure_forest(forest, excess_counts, site_names, is_secure)
        sums.check_trees(forest.drop_first_trees(first_tree), state.site_history.metadata["losses"])
        return state, metrics | {"sites": site_count, "secure_sum": is_secure}

    def _measure_forest(
        self,
        forest: Forest,
        excess_counts: Counter[str],
        site_names: list[str] | None,
        is_secure: bool,
    ) -> tuple[AlgorithmState, RoundMetrics]:
        """Return the state that follows from `forest`, and its metrics."""
        request = Section({}, forest.to_arrays())
        replies = self.federation.broadcast(queries.MEASURE_FOREST, forest=request)
        metrics: RoundMetrics = {}
        training, loss_ratios = self._sum_measures(replies, "training", Measure.LOSS)
        row_count, _, loss, _ = training
        if row_count:
            metrics["loss"] = loss / row_count
        validation, _ = self._sum_measures(replies, "validation", Measure.ERROR)
        row_count, correct_count, loss, error = validation
        if row_count:
            metrics["validation_loss"] = loss / row_count
            metrics["accuracy"] = 100 * correct_count / row_count
            metrics["brier"] = 2 * error / row_count
        multipliers = self.federation.reported_counts.get_multipliers(Split.TRAIN)
        losses = {
            name: (multipliers[name] / FIXED_POINT_SCALE * reply.arrays["training"])[
                [Measure.ROW_COUNT, Measure.LOSS]
            ].tolist()
            for name, reply in replies.items()
        }
        sums = BoundedSums(self.federation, is_secure, site_names, losses, loss_ratios)
        total = sums.sum_class_errors(request)
        errors = compute_class_errors(total["sums"]) if total else np.ones(len(self._log_priors))
        history = Section(
            {"excess_counts": dict(excess_counts), "loss_ratios": loss_ratios, "losses": losses}
        )
        return AlgorithmState(forest.to_arrays() | {"class_errors": errors}, history), metrics

    def _sum_measures(
        self, replies: dict[str, Section], key: str, bounded_measure: Measure
    ) -> tuple[list[float], dict[str, float]]:
        """Return the weighted sum of each `Measure`, and the excess ratios of `bounded_measure`."""
        reported, split = self.federation.reported_counts, MEASURED_SPLITS[key]
        by_site = {name: reply.arrays[key] / FIXED_POINT_SCALE for name, reply in replies.items()}
        norms = {name: sums[bounded_measure] for name, sums in by_site.items()}
        ratios = compute_excess_ratios(norms, reported, split)
        weights = compute_site_weights(reported, split, ratios)
        terms = (weights.get(name, 1) * sums for name, sums in by_site.items())
        return sum(terms, np.zeros(len(Measure))).tolist(), ratios
