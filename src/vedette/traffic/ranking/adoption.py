"""`Adoption`: which model and ranking a site kept after its replay, and what joining gained.

It is stored only in the site's own model. Read it with `Adoption.from_model_file`.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, Self, get_args

from vedette.features.schema import Schema
from vedette.progress import format_count
from vedette.section import Section
from vedette.storage.model_file import ModelFile
from vedette.storage.validation import SectionValidator

ADOPTION_SECTION = "adoption"

type Candidate = Literal["federated", "previous", "local"]
"""This run's ranking, that of `--previous-run`, or the one from the site's own verdicts alone."""
type ModelCandidate = Literal["new", "previous", "baseline", "detectors", "local"]

_MODEL_DESCRIPTIONS: dict[ModelCandidate, str] = {
    "new": "the new model",
    "previous": "the previous model",
    "baseline": "the local baseline without a classifier",
    "detectors": "only the built-in detectors",
    "local": "a classifier of only this site's labels",
}


@dataclass(frozen=True)
class ReplayCounts:
    """The findings that are incidents under one candidate, by what is known of them."""

    confirmed: int = 0
    """Malicious, by a verdict or a label."""
    simulated: int = 0
    false: int = 0
    """Benign, by a verdict or a label."""
    untriaged: int = 0
    lost: int = 0
    """The confirmed and simulated attacks that are incidents only under the local candidate.

    For a `ModelCandidate`, the simulated attacks that only the site's baseline detects.
    """


@dataclass(frozen=True)
class Adoption:
    site_name: str
    kept: Candidate
    counts: dict[Candidate, ReplayCounts] = field(default_factory=dict)
    """Empty if there was nothing to compare. Otherwise it has `kept` and "local"."""
    finding_count: int = 0
    """The site's own findings that were replayed, above or below the alert threshold."""
    indicator_matches: tuple[int, ...] = ()
    """The IDs of the incidents in the site's stores that match a shared indicator."""
    kept_model: ModelCandidate = "new"
    model_counts: dict[ModelCandidate, ReplayCounts] = field(default_factory=dict)
    """Empty if the site had no evidence that could reject a model without a classifier."""

    @classmethod
    def from_model_file(cls, model_file: ModelFile) -> Self | None:
        if not (section := model_file.extra_sections.get(ADOPTION_SECTION)):
            return None
        stored = section.metadata
        return cls(
            stored["site_name"],
            stored["kept"],
            {name: ReplayCounts(**counts) for name, counts in stored["counts"].items()},
            stored["finding_count"],
            tuple(stored["indicator_matches"]),
            stored.get("kept_model", "new"),
            {name: ReplayCounts(**own) for name, own in stored.get("model_counts", {}).items()},
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"indicator_matches": list(self.indicator_matches)}

    def store_in(self, model_file: ModelFile) -> ModelFile:
        return model_file.with_sections(**{ADOPTION_SECTION: Section(self.to_json())})

    def describe_result(self) -> Iterator[str]:
        """Yield sentences for the site's operator. They contain no address or domain."""
        if self.model_counts:
            yield f"Kept {_MODEL_DESCRIPTIONS[self.kept_model]}, after a replay of recent logs."
        if self.kept_model != "new":
            change = _describe_change(self.model_counts[self.kept_model], self.model_counts["new"])
            yield f"The new model would {change}."
        if not self.counts:
            yield "No verdict, label or shared behavior changes the built-in ranking."
        else:
            finding_count = format_count(self.finding_count, "finding")
            yield f"Kept the {self.kept} ranking, after a replay of {finding_count}."
            yield from self._describe_gain()
        if self.indicator_matches:
            incident_ids = ", ".join(map(str, self.indicator_matches))
            yield f"Shared indicators match these stored incidents: {incident_ids}."

    def _describe_gain(self) -> Iterator[str]:
        if self.kept != "federated" and (rejected := self.counts.get("federated")):
            yield f"The federated one would {_describe_change(self.counts[self.kept], rejected)}."
        if self.kept != "local":
            change = _describe_change(self.counts["local"], self.counts[self.kept])
            yield f"Compared with the site alone, it will {change}."


def validate_adoption_section(validator: SectionValidator, schema: Schema) -> None:
    validator.require_metadata("site_name", str)
    validator.require_metadata("finding_count", int)
    validator.require_metadata("indicator_matches", list)
    kept = validator.require_metadata("kept", str)
    validator.require_condition(kept in get_args(Candidate.__value__), "kept")
    counts = validator.require_metadata("counts", dict)
    _validate_counts(validator, "counts")
    validator.require_condition(not counts or {kept, "local"} <= counts.keys(), "counts")
    if validator.metadata.keys() & {"kept_model", "model_counts"}:
        kept_model = validator.require_metadata("kept_model", str)
        validator.require_condition(kept_model in _MODEL_DESCRIPTIONS, "kept_model")
        names = validator.require_metadata("model_counts", dict).keys()
        _validate_counts(validator, "model_counts")
        is_complete = kept_model == "new" or {kept_model, "new"} <= names
        validator.require_condition(is_complete, "model_counts")


def _validate_counts(validator: SectionValidator, key: str) -> None:
    expected_types = {entry.name: int for entry in fields(ReplayCounts)}
    for entry in validator.metadata[key].values():
        types = type(entry) is dict and {name: type(count) for name, count in entry.items()}
        validator.require_condition(types == expected_types, key)


def _describe_change(before: ReplayCounts, after: ReplayCounts) -> str:
    """Speak of findings, since those that alert on one crowded target merge into one incident."""
    changes = [
        f"{new_count:,} {name} findings instead of {getattr(before, name):,}"
        for name in ("false", "untriaged", "confirmed", "simulated")
        if (new_count := getattr(after, name)) != getattr(before, name)
    ]
    loss = f", and lose {format_count(after.lost, 'attack')}" if after.lost else ""
    return f"alert on {', '.join(changes) or 'the same number of findings'}{loss}"
