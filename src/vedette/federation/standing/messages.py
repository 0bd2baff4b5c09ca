"""The control messages. Each states the sender's whole state, so only the latest one matters."""

from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from vedette.errors import BadMessageError
from vedette.federation.standing.history import RETAINED_CYCLE_COUNT, ModelId
from vedette.section import Section
from vedette.storage.lineage import MAX_TIME

CYCLE_SCOPE = "cycle"
"""The request name in a `stop` that ends only the site's part in one cycle."""

POLL_INTERVAL_SECONDS = 0.2

_Pem = Annotated[str, Field(max_length=4096)]
_ModelIds = Annotated[list[ModelId], Field(max_length=4 * RETAINED_CYCLE_COUNT)]


class _ControlMessage(BaseModel):
    """Its envelope's `request_id` is a sequence number, because the link may reorder messages."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    @classmethod
    def from_sections(cls, sections: Mapping[str, Section], name: str) -> Self:
        try:
            return cls.model_validate(sections[name].metadata)
        except KeyError, ValidationError:
            raise BadMessageError(f"its section {name!r} is missing or invalid") from None

    def to_section(self) -> Section:
        return Section(self.model_dump())


class SiteReport(_ControlMessage):
    """Sent on connecting, on each change, and periodically. An `Announcement` answers it."""

    active_cycle_id: ModelId | None = None
    """The cycle in which the site is taking part."""
    ended_cycle_id: ModelId | None = None
    """The latest cycle in which it has stopped taking part."""
    error_code: str | None = Field(None, pattern=r"^[a-z-]{1,40}$")
    """Why it failed in that cycle. The message stays at the site, because it names paths."""
    stored_ids: _ModelIds = []
    current_id: ModelId | None = None
    is_pinned: bool = False
    expiring_certificate: _Pem | None = None
    """Requests a renewal."""


class Announcement(_ControlMessage):
    """If the site lacks the current model, the model's sections are in the same message."""

    running_cycle_id: ModelId | None
    next_cycle_time: float | None = Field(ge=0, le=MAX_TIME)
    model_ids: _ModelIds
    """The current model, followed by its ancestors that have not been rolled back."""
    rolled_back_ids: _ModelIds = []
    is_pinned: bool
    ca_certificate: _Pem
    renewed_certificate: _Pem | None = None
