"""`Lineage`: the id, date and parent that a scheduled cycle gives its models."""

import re
from dataclasses import asdict, dataclass
from typing import Self

from vedette.features.schema import Schema
from vedette.section import Section
from vedette.storage.model_file import ModelFile
from vedette.storage.validation import SectionValidator

LINEAGE_SECTION = "lineage"
ORIGIN_SECTION = "origin"
"""Names the command that wrote the file."""
MODEL_ID_PATTERN = r"^[0-9]{1,9}-[0-9a-f]{8}$"
"""The cycle's number, and a random part that distinguishes federations. It names a directory."""

MAX_TIME = 2.0**35
"""In epoch seconds. Any earlier time can be formatted as a date."""


@dataclass(frozen=True)
class Lineage:
    id: str
    """Shared by a cycle's global model and its sites' own models."""
    created_at: float
    """The start of the cycle, in epoch seconds."""
    parent_id: str | None
    """The federation's current model at that time."""

    @classmethod
    def from_model_file(cls, model_file: ModelFile) -> Self | None:
        if not (section := model_file.extra_sections.get(LINEAGE_SECTION)):
            return None
        metadata = section.metadata
        return cls(metadata["id"], metadata["created_at"], metadata.get("parent_id"))

    def store_in(self, model_file: ModelFile) -> ModelFile:
        return model_file.with_sections(**{LINEAGE_SECTION: Section(asdict(self))})


def validate_lineage_section(validator: SectionValidator, schema: Schema) -> None:
    validator.require_number("created_at", 0, MAX_TIME)
    has_parent = validator.metadata.get("parent_id") is not None
    for name in ("id", "parent_id") if has_parent else ("id",):
        model_id = validator.require_metadata(name, str)
        validator.require_condition(bool(re.fullmatch(MODEL_ID_PATTERN, model_id)), name)
