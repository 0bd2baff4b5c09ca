"""The stored format of a blend: several models in one `network` section, each with a weight.

The first member uses the model file's encoder, and its arrays keep their names. Every other member
stores its own encoder, and its arrays are prefixed with its name.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vedette.section import Section, select_by_prefix
from vedette.storage.validation import SectionValidator

BLEND_ARCHITECTURE = "blend"

_MAX_MEMBER_COUNT = 8
_MAX_WEIGHT = 100.0


class BlendMember(NamedTuple):
    name: str
    """The model family."""
    weight: float
    """The factor of the member's logits in the blend's."""
    encoder: Section
    parameters: Section


def is_blend(parameters: Section) -> bool:
    return parameters.metadata.get("architecture") == BLEND_ARCHITECTURE


def join_members(members: Sequence[BlendMember]) -> Section:
    """Return the `network` section of a blend."""
    entries = [
        {"model": member.name, "weight": member.weight, "network": member.parameters.metadata}
        for member in members
    ]
    arrays = dict(members[0].parameters.arrays)
    for entry, member in zip(entries[1:], members[1:], strict=True):
        entry["encoder"] = member.encoder.metadata
        for kind, section in (("encoder", member.encoder), ("network", member.parameters)):
            arrays |= {
                f"{member.name}:{kind}:{key}": array for key, array in section.arrays.items()
            }
    return Section({"architecture": BLEND_ARCHITECTURE, "members": entries}, arrays)


def split_members(encoder: Section, parameters: Section) -> list[BlendMember]:
    """Invert `join_members`. `encoder` is the model file's."""
    first, *others = parameters.metadata["members"]
    arrays = {key: array for key, array in parameters.arrays.items() if ":" not in key}
    members = [
        BlendMember(first["model"], first["weight"], encoder, Section(first["network"], arrays))
    ]
    for entry in others:
        sections = (
            Section(entry[kind], select_by_prefix(f"{entry['model']}:{kind}:", parameters.arrays))
            for kind in ("encoder", "network")
        )
        members.append(BlendMember(entry["model"], entry["weight"], *sections))
    return members


def validate_member_list(validator: SectionValidator) -> None:
    """Raise `InvalidSectionError` unless `split_members` can read the section."""
    entries = validator.require_metadata("members", list)
    validator.require_length(entries, "members", 1, _MAX_MEMBER_COUNT)
    for index, entry in enumerate(entries):
        validator.require_condition(type(entry) is dict, "members")
        entry_validator = SectionValidator(f"{validator.name}/members/{index}", Section(entry))
        entry_validator.require_metadata("model", str)
        entry_validator.require_number("weight", 0, _MAX_WEIGHT)
        network = Section(entry_validator.require_metadata("network", dict))
        entry_validator.require_condition(not is_blend(network), "network", "is a nested blend")
        if index:
            entry_validator.require_metadata("encoder", dict)
