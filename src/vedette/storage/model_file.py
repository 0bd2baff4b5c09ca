"""`ModelFile`: a trained model as plain data, validated when it is loaded."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from vedette.errors import CorruptFileError
from vedette.features.encoders import Encoder, deserialize_encoder, serialize_encoder
from vedette.features.labels import LabelSchema
from vedette.features.schema import Schema
from vedette.io.files import write_atomically
from vedette.section import Section, Sections
from vedette.storage import container
from vedette.storage.blend import is_blend, split_members, validate_member_list
from vedette.storage.parameter_validation import validate_stored_parameters
from vedette.storage.section_validation import validate_extra_section
from vedette.storage.validation import (
    InvalidSectionError,
    SectionValidator,
    validate_stored_encoder,
    validate_stored_labels,
    validate_stored_schema,
)

MAX_MODEL_FILE_BYTES = 2 << 30
_CONTAINER_KIND = "model"


@dataclass(frozen=True)
class ModelFile:
    """The content of a `.vedette` file."""

    schema: Schema
    labels: LabelSchema
    encoder: Encoder
    parameters: Section
    """Stored as the section `network`."""
    extra_sections: Sections = field(default_factory=dict)
    """Optional sections, such as `calibration`. Those of a later release are preserved."""

    def with_sections(self, **sections: Section) -> ModelFile:
        """Return a copy with these extra sections added or replaced."""
        return replace(self, extra_sections=self.extra_sections | sections)

    def without_sections(self, *names: str) -> ModelFile:
        sections = self.extra_sections.items()
        return replace(self, extra_sections={key: s for key, s in sections if key not in names})

    def list_members(self) -> list[tuple[float, ModelFile]]:
        """Return the weight and the model of each member. Only a blend has more than one."""
        if not is_blend(self.parameters):
            return [(1.0, self)]
        return [
            (weight, replace(self, encoder=deserialize_encoder(encoder), parameters=parameters))
            for _, weight, encoder, parameters in split_members(
                serialize_encoder(self.encoder), self.parameters
            )
        ]

    def to_sections(self) -> Sections:
        return self.extra_sections | {
            "schema": self.schema.to_section(),
            "labels": self.labels.to_section(),
            "encoder": serialize_encoder(self.encoder),
            "network": self.parameters,
        }

    @classmethod
    def from_sections(cls, sections: Sections) -> ModelFile:
        remaining = dict(sections)
        return cls(
            Schema.from_section(remaining.pop("schema")),
            LabelSchema.from_section(remaining.pop("labels")),
            deserialize_encoder(remaining.pop("encoder")),
            remaining.pop("network"),
            remaining,
        )

    def to_bytes(self) -> bytes:
        return container.serialize_container(_CONTAINER_KIND, self.to_sections())

    def save(self, path: Path) -> None:
        write_atomically(path, self.to_bytes())

    @classmethod
    def load(cls, path: Path) -> ModelFile:
        """Read, migrate and validate an untrusted model file."""
        sections = container.read_container(_CONTAINER_KIND, path, MAX_MODEL_FILE_BYTES)
        try:
            validate_model_sections(sections)
            return cls.from_sections(sections)
        except (InvalidSectionError, TypeError) as error:  # An unknown key raises TypeError.
            raise CorruptFileError(
                f"Invalid model file '{path}': {error}. Retrain the model, or upgrade Vedette if "
                "a later release wrote it."
            ) from error


def validate_model_sections(sections: Sections) -> None:
    """Raise `InvalidSectionError` unless `sections` form a complete, consistent model."""
    schema = validate_required_sections(sections)
    if sections["labels"].metadata["has_normal"]:
        _require_section(sections, "calibration")
    elif "traffic" in sections:
        raise InvalidSectionError("'labels/has_normal' is false, expected true for traffic")
    if "backbone" in sections:
        _require_section(sections, "look")
    for name, section in sections.items():
        validate_extra_section(SectionValidator(name, section), schema)


def validate_required_sections(sections: Sections) -> Schema:
    """Validate the sections that every model has, and return its schema."""
    schema = validate_stored_schema(_require_section(sections, "schema"))
    class_count = validate_stored_labels(_require_section(sections, "labels"))
    if is_blend(sections.get("network", Section())):
        validate_member_list(_require_section(sections, "network"))
        _require_section(sections, "encoder")
        for _, _, encoder, parameters in split_members(sections["encoder"], sections["network"]):
            validate_required_sections(sections | {"encoder": encoder, "network": parameters})
    elif input_spec := validate_stored_encoder(_require_section(sections, "encoder"), schema):
        validate_stored_parameters(_require_section(sections, "network"), input_spec, class_count)
    return schema


def validate_encoder_section(encoder: Section, schema: Schema) -> None:
    """Raise `InvalidSectionError` unless `encoder` matches the columns of `schema`."""
    validate_stored_encoder(SectionValidator("encoder", encoder), schema)


def _require_section(sections: Sections, name: str) -> SectionValidator:
    if name not in sections:
        raise InvalidSectionError(f"section {name!r} is missing")
    return SectionValidator(name, sections[name])
