"""Checks the rounds of secure sums, in which no site's part can be inspected or bounded.

A round is discarded if a total is infeasible, or if the training losses that the sites report
individually rise, or fall by less than the totals imply. It is then repeated without each group of
sites in turn. The groups are disjoint and no smaller than a secure sum's, so the difference between
attempts isolates no site.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from vedette.errors import DivergedError
from vedette.federation.coordinator import Federation
from vedette.federation.protections.robust.site_weights import get_byzantine_count
from vedette.federation.protections.secure.primitives import MIN_GROUP_SIZE
from vedette.federation.splits import Split
from vedette.federation.transport import ALL_SITES
from vedette.progress import format_names, logger

_MAX_GROUP_COUNT = 5
_MAX_RELATIVE_INCREASE = 0.05
_MAX_INCREASE_PER_ROW, _MAX_ABSOLUTE_INCREASE = 0.005, 5.0
"""In nats. A nearly perfect fit has a loss so small that it fluctuates by more than 5%."""
_REDUCTION_TOLERANCE = 0.01
"""As a fraction of the loss. A site's weight can change between the trees of a round."""
_MAX_REDUCTION_PER_ROW = 4.0
"""In nats, for a row that no reported loss covers."""
_MAX_INCREASE_PER_SAMPLED_ROW = 0.05
"""In nats. Losses are of all rows, and can rise on those that the sums' sample omits."""

type SiteLosses = Mapping[str, Sequence[float]]
"""Each site's training row count and summed loss, both times its weight in the secure sum."""


class InconsistentSumError(Exception):
    """Honest sites cannot have sent a secure sum. The message completes "The secure sums ..."."""


def check_loss_reduction(
    federation: Federation,
    site_names: Sequence[str] | None,
    implied_reduction: float,
    old_losses: SiteLosses,
    new_losses: SiteLosses,
) -> None:
    """Raise `InconsistentSumError` if the sums imply more loss reduction than the sites report.

    A site that scales its sums also scales its term of `implied_reduction`, but not its rows' loss.
    """
    reported = federation.reported_counts
    multipliers, limit = reported.get_multipliers(Split.TRAIN), _MAX_ABSOLUTE_INCREASE
    for name in site_names or federation.site_names:
        old_row_count, old_loss = old_losses.get(name, (0, 0))
        row_count, loss = new_losses.get(name, (0, 0))
        uncovered_count: float = multipliers[name] * reported.count_examples(name, Split.TRAIN)
        if row_count == old_row_count:
            # An increase counts as 0, or one site's report could cancel the others'.
            limit += max(old_loss - loss, 0) + _REDUCTION_TOLERANCE * old_loss
            limit += _MAX_INCREASE_PER_SAMPLED_ROW * row_count * federation.roster.has_sampled
            uncovered_count = max(uncovered_count - row_count, 0)
        limit += _MAX_REDUCTION_PER_ROW * uncovered_count
    if implied_reduction > limit:
        raise InconsistentSumError("implied a larger drop in the loss than the sites report")


class MaskedRounds(NamedTuple):
    """The state of the checks, which an algorithm keeps in its `site_history`."""

    reference_losses: SiteLosses
    """Those of the accepted round with the lowest total, so that small increases accumulate."""
    failure_count: int = 0
    excluded_sites: Sequence[str] = ()
    has_stopped: bool = False

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> MaskedRounds:
        return cls(**{"reference_losses": {}} | metadata.get("masked_rounds", {}))

    def to_metadata(self) -> dict[str, Any]:
        return {"masked_rounds": self._asdict()}

    def select_sites(self, federation: Federation) -> list[str] | None:
        """Return the sites whose sums are used, or None for all."""
        if not self.excluded_sites:
            return None
        return [name for name in federation.site_names if name not in self.excluded_sites]

    def run_round[Result](
        self,
        federation: Federation,
        round_number: int,
        attempt_round: Callable[[list[str] | None], tuple[Result, SiteLosses]],
    ) -> tuple[Result | None, MaskedRounds]:
        """Return the first consistent `attempt_round(site_names)`, or None if training must stop.

        An attempt that is not masked returns no losses, and is not checked.
        """
        state = self
        while True:
            try:
                result, losses = attempt_round(state.select_sites(federation))
                return result, state._accept_losses(losses, federation.roster.has_sampled)
            except InconsistentSumError as error:
                cause = f"In round {round_number}, the secure sums {error}."
            state = state._exclude_next_group(federation.site_names)
            if not state.has_stopped:
                names = format_names(state.excluded_sites)
                logger.warning(f"{cause} Repeating the round without {names}.")
            elif round_number > 1:
                logger.warning(f"{cause} Stopping with the best earlier round.")
                return None, state
            else:
                raise DivergedError(
                    f"{cause} A site may run faulty or modified code. To bound each site's sums, "
                    "use --model boosted-trees with the option secure_sum = false."
                )

    def to_metrics(self) -> dict[str, Any]:
        """Return the entries of a round's metrics. There are none while every check passes."""
        if self.has_stopped:
            return {"discarded": True}
        return {"excluded_sites": list(self.excluded_sites)} if self.excluded_sites else {}

    def list_flagged_sites(self) -> dict[str, str]:
        if self.has_stopped:
            return {
                ALL_SITES: "their secure sums were inconsistent, so training stopped early with "
                "the best validated round. A site may run faulty or modified code"
            }
        reason = (
            f"the secure sums were inconsistent until its group of {len(self.excluded_sites)} "
            "sites was excluded from training. One of them may run faulty or modified code"
        )
        return dict.fromkeys(self.excluded_sites, reason)

    def _exclude_next_group(self, site_names: Sequence[str]) -> MaskedRounds:
        group_count = min(len(site_names) // MIN_GROUP_SIZE, _MAX_GROUP_COUNT)
        if group_count < 2 or self.failure_count >= group_count:
            return self._replace(has_stopped=True)
        group = sorted(site_names)[self.failure_count :: group_count]
        return self._replace(failure_count=self.failure_count + 1, excluded_sites=group)

    def _accept_losses(self, losses: SiteLosses, has_sampled: bool) -> MaskedRounds:
        """Raise `InconsistentSumError` if the loss has risen at more than the Byzantine sites."""
        references = {
            name: reference
            for name, reference in self.reference_losses.items()
            # A different row count means that a site restarted, or that a sum lacks a site.
            if name in losses and losses[name][0] == reference[0]
            if name not in self.excluded_sites
        }
        increases = {name: losses[name][1] - loss for name, (_, loss) in references.items()}
        # Omit the largest increases, or one site could have every round discarded.
        ranked = sorted(increases, key=increases.__getitem__, reverse=True)
        max_increase = _MAX_INCREASE_PER_SAMPLED_ROW if has_sampled else _MAX_INCREASE_PER_ROW
        excess = sum(
            increases[name] - max_increase * row_count - _MAX_RELATIVE_INCREASE * loss
            for name in ranked[get_byzantine_count(len(ranked)) :]
            for row_count, loss in [references[name]]
        )
        if excess > _MAX_ABSOLUTE_INCREASE:
            raise InconsistentSumError("raised the training loss that the sites report")
        return self if sum(increases.values()) > 0 else self._replace(reference_losses=losses)
