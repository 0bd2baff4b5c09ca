"""`FederatedAlgorithm`, and the one round loop that runs, checkpoints and resumes any of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from vedette.errors import DivergedError
from vedette.federation.checkpoint import Checkpoint
from vedette.federation.coordinator import Federation
from vedette.federation.model_family import ModelSpec
from vedette.federation.queries.preparation import COUNT_ROWS
from vedette.federation.query import Query
from vedette.federation.splits import Split
from vedette.progress import logger, show_progress_bar
from vedette.section import Array, Arrays, Section, Sections, select_by_prefix

if TYPE_CHECKING:
    from vedette.federation.site import Site

type RoundMetrics = dict[str, Any]
"""One entry of `rounds` in `metrics.json`. It may be empty.

The loop adds `round`, and `sites`: the number of sites that replied, unless the algorithm sets it.
"""


class AlgorithmState(NamedTuple):
    """All that an algorithm carries between rounds, so one checkpoint format serves them all."""

    arrays: Arrays
    site_history: Section = Section()
    """What the algorithm has observed of each site's behavior."""


class Participants(NamedTuple):
    row_counts: Mapping[str, Array]
    """[splits, classes] by site. Under secure aggregation there is only the sum, as `ALL_SITES`."""
    local_epochs: Mapping[str, int]
    """By site, for the sites that took part in the preparation."""
    late_sites: Mapping[str, Array] = {}
    """[splits, classes] for each networked site that joined after the preparation."""


class FederatedAlgorithm(ABC):
    """The coordinator's side of training. The sites' side is in `queries`."""

    queries: ClassVar[tuple[Query, ...]]
    requires_pooled_data: ClassVar[bool] = False
    quantizes: ClassVar[bool] = False
    """True if `export_parameters` rounds the flat `weights` array of its parameters to INT8."""

    def __init__(self, federation: Federation, spec: ModelSpec, participants: Participants) -> None:
        self.federation, self.spec = federation, spec
        federation.reported_counts.spec = spec
        self.set_participants(participants)

    def set_participants(self, participants: Participants) -> None:
        """Called again whenever a site joins late."""
        self.participants = participants

    @property
    def round_count(self) -> int:
        """With 0, the loop is skipped and only `export_parameters` is called."""
        return self.federation.settings.create_strategy().rounds

    @abstractmethod
    def initialize_state(self) -> tuple[AlgorithmState, RoundMetrics]:
        """Return the state before round 1, and the untrained model's metrics."""

    @abstractmethod
    def run_round(
        self, state: AlgorithmState, round_number: int, initial_metrics: RoundMetrics
    ) -> tuple[AlgorithmState, RoundMetrics]:
        """Return the next state without mutating `state`. Rounds are numbered from 1."""

    @abstractmethod
    def export_parameters(self, parameters: Arrays) -> Section:
        """Convert the result of `select_parameters` to the model file's `network` section."""

    def select_parameters(self, state: AlgorithmState) -> Arrays:
        """Return the arrays that define the model, without optimizer state."""
        return state.arrays

    def is_improvement(self, metrics: RoundMetrics, best_metrics: RoundMetrics) -> bool:
        """Return True if this round's model should replace the best one so far."""
        return True

    def should_stop(self, history: list[RoundMetrics], best_round: int) -> bool:
        """Return True to skip the remaining rounds. `history` starts with round 0."""
        return False

    def list_flagged_sites(self, state: AlgorithmState) -> dict[str, str]:
        """Return the sites whose updates were anomalous, each with the reason."""
        return {}

    @staticmethod
    def fine_tune(site: Site, parameters: Arrays) -> Iterator[Arrays]:
        """At a site: yield exported arrays of personalized models, the most adapted first."""
        return iter(())

    @staticmethod
    def predict_unquantized(site: Site, parameters: Arrays, split: Split) -> Array:
        """At a site: return the class indices that `parameters` give, if `quantizes` is set."""
        raise NotImplementedError


@dataclass(frozen=True)
class TrainingState:
    """All that the loop needs to continue after round `len(history) - 1`."""

    algorithm_state: AlgorithmState
    history: list[RoundMetrics]
    best_round: int
    best_parameters: Arrays
    late_sites: dict[str, Array] = field(default_factory=dict)

    def to_sections(self) -> Sections:
        metadata = {
            "history": self.history,
            "kept_round": self.best_round,
            # Pairs, because JSON keys are stored sorted and the order decides the sampling.
            "latecomers": [(name, counts.tolist()) for name, counts in self.late_sites.items()],
        }
        return {
            "strategy": Section({}, self.algorithm_state.arrays),
            "rounds": Section(metadata, self.best_parameters),
            "conduct": self.algorithm_state.site_history,
        }

    @classmethod
    def from_sections(cls, sections: Sections) -> TrainingState:
        metadata = sections["rounds"].metadata
        return cls(
            AlgorithmState(sections["strategy"].arrays, sections["conduct"]),
            history=metadata["history"],
            best_round=metadata["kept_round"],
            best_parameters=sections["rounds"].arrays,
            late_sites={name: np.array(counts) for name, counts in metadata["latecomers"]},
        )


class RoundLoop:
    def __init__(
        self,
        algorithm: FederatedAlgorithm,
        should_stop: Callable[[list[RoundMetrics]], bool] = lambda history: False,
        stage_name: str = "",
    ) -> None:
        """`should_stop` adds a stopping rule. A run's loops after the first have a `stage_name`."""
        self._should_stop, self._stage_name = should_stop, stage_name
        self._section_prefix = stage_name and f"{stage_name} "
        self._algorithm, self._federation = algorithm, algorithm.federation
        participants = algorithm.participants
        self._counted_sites = {*participants.local_epochs, *participants.row_counts}

    def run_rounds(self, checkpoint: Checkpoint | None) -> TrainingState:
        """Run the remaining rounds, saving `checkpoint` after each."""
        transport, round_count = self._federation.transport, self._algorithm.round_count
        state = self._resume_from_checkpoint(checkpoint) or self.initialize_state()
        title = f"Training {self._stage_name}".strip()
        with show_progress_bar(title, round_count, "rounds") as show_progress:
            for round_number in range(len(state.history), round_count + 1):
                if self._algorithm.should_stop(state.history, state.best_round):
                    break
                if self._should_stop(state.history):
                    break
                state = self.run_round(self._add_late_sites(state), round_number)
                if checkpoint:
                    checkpoint.save(self._serialize_state(state) | transport.save_state())
                show_progress(round_number)
        if not any(metrics["sites"] for metrics in state.history):
            raise DivergedError("No site answered in any round, so nothing was trained.")
        if checkpoint:  # A later stage's checkpoints must include this one's result.
            checkpoint.static_sections |= self._serialize_state(state)
        for name, reason in self._algorithm.list_flagged_sites(state.algorithm_state).items():
            self._federation.reported_counts.flag_site(name, reason)
        return state

    def initialize_state(self) -> TrainingState:
        state, metrics = self._algorithm.initialize_state()
        history = [{"round": 0, "sites": 0} | metrics]
        return TrainingState(state, history, 0, self._algorithm.select_parameters(state))

    def run_round(self, state: TrainingState, round_number: int) -> TrainingState:
        algorithm, responders = self._algorithm, self._federation.responders
        responders.clear()
        next_state, metrics = algorithm.run_round(
            state.algorithm_state, round_number, state.history[0]
        )
        metrics = {"round": round_number, "sites": len(responders)} | metrics
        state = replace(state, algorithm_state=next_state, history=[*state.history, metrics])
        best_metrics = state.history[state.best_round]
        if state.best_round and not algorithm.is_improvement(metrics, best_metrics):
            return state
        parameters = algorithm.select_parameters(next_state)
        return replace(state, best_round=round_number, best_parameters=parameters)

    def _serialize_state(self, state: TrainingState) -> Sections:
        sections = state.to_sections().items()
        return {self._section_prefix + name: section for name, section in sections}

    def _resume_from_checkpoint(self, checkpoint: Checkpoint | None) -> TrainingState | None:
        saved = (checkpoint and checkpoint.load()) or {}
        if not (sections := select_by_prefix(self._section_prefix, saved)).get("strategy"):
            return None
        self._federation.transport.restore_state(saved)
        state = TrainingState.from_sections(sections)
        self._set_late_sites(state.late_sites)
        logger.warning(f"Resuming {self._section_prefix}after round {len(state.history) - 1}.")
        return state

    def _add_late_sites(self, state: TrainingState) -> TrainingState:
        """Networked sites may connect after the preparation. They train from the next round."""
        federation = self._federation
        new_names = [name for name in federation.site_names if name not in self._counted_sites]
        if not new_names:
            return state
        row_counts = dict.fromkeys(new_names, np.zeros((len(Split), 1), np.int64))
        if not federation.is_masked:
            replies = federation.send(COUNT_ROWS, {}, new_names)
            row_counts = {name: reply.arrays["rows"] for name, reply in replies}
        self._counted_sites |= row_counts.keys()
        # A resumed run keeps each late site's position and first reported counts.
        late_sites = state.late_sites | row_counts | state.late_sites
        self._set_late_sites(late_sites)
        return replace(state, late_sites=late_sites)

    def _set_late_sites(self, late_sites: dict[str, Array]) -> None:
        algorithm = self._algorithm
        algorithm.set_participants(algorithm.participants._replace(late_sites=late_sites))
