"""`History`: the retained cycles of a coordinator or a site, and which model is current."""

import secrets
import time
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from vedette.durations import HOUR
from vedette.errors import ErrorCode, InputError
from vedette.progress import format_names
from vedette.storage.lineage import MODEL_ID_PATTERN

RETAINED_CYCLE_COUNT = 10
"""Counted separately for cycles with and without a model, so that failures evict no model."""
_EXACT_SITES_LIFETIME_SECONDS = 20 * HOUR
"""By then, the default window's new and expired logs hide a site as well as a sample does."""

ModelId = Annotated[str, Field(pattern=MODEL_ID_PATTERN)]
type CycleState = Literal["running", "finished", "failed", "missed"]


class CycleRecord(BaseModel):
    id: ModelId
    """Also the id of the cycle's model."""
    parent_id: ModelId | None
    started_at: float
    ended_at: float | None = None
    state: CycleState = "running"
    has_model: bool = False
    """A site also gets the model of a cycle that it missed or failed."""
    trained_id: ModelId | None = None
    """The cycle that trained the model. None if a site only has the global one."""
    is_rolled_back: bool = False
    site_names: list[str] = []
    error: str | None = None
    error_code: str | None = None


class History(BaseModel):
    site_name: str | None
    """None at the coordinator."""
    current_id: ModelId | None = None
    is_pinned: bool = False
    """If True, cycles still run, but their models do not become current."""
    cycles: list[CycleRecord] = []
    """The oldest first."""
    exact_sites: list[str] = []
    """At the coordinator, the sites of the latest cycle that summed all their rows."""
    exact_sites_expire_at: float = 0

    def find_cycle(self, cycle_id: str | None) -> CycleRecord | None:
        return next((cycle for cycle in self.cycles if cycle.id == cycle_id), None)

    def find_latest_cycle(self, state: CycleState) -> CycleRecord | None:
        return next((cycle for cycle in reversed(self.cycles) if cycle.state == state), None)

    def create_cycle_id(self) -> str:
        number = int(self.cycles[-1].id.partition("-")[0]) if self.cycles else 0
        return f"{number + 1}-{secrets.token_hex(4)}"

    def open_cycle(self, cycle_id: str) -> CycleRecord:
        """Return the cycle's record, which is added if it is new."""
        if not (cycle := self.find_cycle(cycle_id)):
            cycle = CycleRecord(id=cycle_id, parent_id=self.current_id, started_at=time.time())
            self.cycles.append(cycle)
        return cycle

    def end_cycle(self, cycle_id: str, has_model: bool, error: Exception | None) -> CycleRecord:
        """Record the outcome. A cycle with a model has finished, even if an error followed.

        Only the first call counts: a site that lags can receive the model before it stops waiting.
        """
        cycle = self.open_cycle(cycle_id)
        if cycle.state != "running":
            return cycle
        cycle.ended_at, cycle.has_model = time.time(), has_model
        cycle.state = "finished" if has_model else "failed" if error else "missed"
        cycle.trained_id = cycle_id if has_model else None
        cycle.error = (str(error) or type(error).__name__) if error else None
        cycle.error_code = code if isinstance(code := getattr(error, "code", None), str) else None
        return cycle

    def get_exact_sites(self, cycle: CycleRecord) -> frozenset[str]:
        """Return the only sites that may sum all their rows in `cycle`. If empty, any may."""
        return frozenset(self.exact_sites if cycle.started_at < self.exact_sites_expire_at else ())

    def record_exact_sites(self, cycle: CycleRecord, site_names: frozenset[str]) -> None:
        """Store the sites that `cycle` began with, unless they had to sum a sample."""
        if self.get_exact_sites(cycle) in (site_names, frozenset()):
            self.exact_sites = sorted(site_names)
            self.exact_sites_expire_at = cycle.started_at + _EXACT_SITES_LIFETIME_SECONDS

    def list_ancestry(self) -> list[CycleRecord]:
        """Return the current model's cycle, then its retained ancestors that are still in use."""
        ancestry: dict[str, CycleRecord] = {}
        cycle = self.find_cycle(self.current_id)
        while cycle and cycle.id not in ancestry:
            ancestry[cycle.id] = cycle
            cycle = self.find_cycle(cycle.parent_id)
        return [cycle for cycle in ancestry.values() if not cycle.is_rolled_back]

    def offer_model(self, cycle: CycleRecord) -> None:
        """Make the cycle's model current, unless another is pinned."""
        if not self.is_pinned:
            self.current_id, cycle.is_rolled_back = cycle.id, False

    def pin_model(self, model_id: str | None) -> str:
        """Make a model current until it is unpinned, and return its id. The default is the parent.

        `model_id` may be just the cycle's number.
        """
        ancestry = self.list_ancestry()
        earlier = (cycle for cycle in ancestry[1:] if cycle.has_model)
        target = self._find_model(model_id) if model_id else next(earlier, None)
        if not target:
            subject = f"model {model_id!r}" if model_id else "a model before the current one"
            model_ids = [cycle.id for cycle in self.cycles if cycle.has_model]
            raise InputError(
                f"Cannot roll back: {subject} is not retained. The choices for --to are: "
                f"{format_names(model_ids) or 'none'}.",
                ErrorCode.INVALID_OPTION,
            )
        for cycle in ancestry[: ancestry.index(target) if target in ancestry else 0]:
            cycle.is_rolled_back = True
        self.current_id, self.is_pinned, target.is_rolled_back = target.id, True, False
        return target.id

    def remove_old_cycles(self) -> None:
        # A site's latest finished cycle has the ages of its domains.
        retained = [self.find_cycle(self.current_id), self.find_latest_cycle("finished")]
        for has_model in (True, False):
            group = [cycle for cycle in self.cycles if cycle.has_model == has_model]
            retained += group[-RETAINED_CYCLE_COUNT:]
        self.cycles = [cycle for cycle in self.cycles if cycle in retained]

    def _find_model(self, model_id: str) -> CycleRecord | None:
        for cycle in reversed(self.cycles):
            if cycle.has_model and model_id in (cycle.id, cycle.id.partition("-")[0]):
                return cycle
        return None
