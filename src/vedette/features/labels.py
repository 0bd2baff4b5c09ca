"""Class definitions, and the mapping from label values to class indices."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import polars as pl

from vedette.errors import ErrorCode, InputError
from vedette.features.schema import count_values, lookup_codes, normalize_value
from vedette.io.normalization import clean_text
from vedette.progress import format_names
from vedette.section import Array, Section

ClassGrouping = Literal["binary", "family", "type"]

UNLABELED = -1
MAX_CLASSES = 1000
NORMAL_CLASS_NAMES = ("normal", "benign")
MISSING_LABEL_HINT = (
    "A value such as '-', '?' or 'NA' is a missing label: rename a class that has such a name."
)

_ATTACK_CLASS_NAME = "attack"
_IGNORED_PUNCTUATION = re.compile(
    r"(?<=[^\W\d_])[\s_-]+(?=[^\W_])|(?<=\d)[\s_-]+(?=[^\W\d_])|(?<=[^\W\d])\.$"
)


@dataclass(frozen=True)
class LabelSchema:
    """A model's label column and classes."""

    label_column: str
    classes: tuple[str, ...]
    """In the order of the model's outputs. The normal class, if there is one, is first."""

    has_normal_class: bool
    families: Mapping[str, str] = field(default_factory=dict)
    """The class of each label that is not itself a class, by `normalize_value`."""

    is_binary: bool = False
    """Whether every label other than the normal one belongs to the last class."""

    def resolve_class(self, label: str) -> str:
        """Return the class of `label`. An unseen label is unchanged, unless classes are binary."""
        name = self._families_by_key.get(normalize_class_name(label), label)
        if name in self.classes:
            return name
        default = self.classes[-1] if self.is_binary else name
        return self._classes_by_key.get(normalize_class_name(name), default)

    def encode(self, column: pl.Series) -> tuple[Array, list[str]]:
        """Return each row's index into the returned names: `classes`, then any unseen labels."""
        entries = {normalize_value(name): (index, name) for index, name in enumerate(self.classes)}
        indices_by_label = {}
        for label in count_labels(column):
            name = self.resolve_class(label)
            index, _ = entries.setdefault(normalize_value(name), (len(entries), name))
            indices_by_label[normalize_value(label)] = index
        names = [name for _, name in entries.values()]
        return lookup_codes(column, indices_by_label, UNLABELED), names

    def to_section(self) -> Section:
        metadata = {
            "column": self.label_column,
            "classes": list(self.classes),
            "has_normal": self.has_normal_class,
            "families": dict(self.families),
            "binary": self.is_binary,
        }
        return Section(metadata)

    @classmethod
    def from_section(cls, section: Section) -> LabelSchema:
        """Raise TypeError if the section has an unknown key, or lacks a required one."""
        return cls._from_stored_keys(**section.metadata)

    @classmethod
    def _from_stored_keys(
        cls,
        column: str,
        classes: Sequence[str],
        has_normal: bool,
        families: Mapping[str, str] | None = None,
        binary: bool = False,
    ) -> LabelSchema:
        """The parameter names are the stored keys, and must not change."""
        return cls(column, tuple(classes), has_normal, families or {}, binary)

    @cached_property
    def _families_by_key(self) -> dict[str, str]:
        return _normalize_keys(self.families)

    @cached_property
    def _classes_by_key(self) -> dict[str, str]:
        return {normalize_class_name(name): name for name in self.classes}


def normalize_class_name(label: str) -> str:
    """Return one key for `Port Scan`, `port_scan.` and `PortScan`, but two for `1-2` and `12`."""
    return _IGNORED_PUNCTUATION.sub("", normalize_value(label))


def count_labels(column: pl.Series) -> dict[str, int]:
    """Return the row count of each label, in sorted order. Unlabeled rows are not counted."""
    row_counts = count_values(column, clean_text)
    if len(row_counts) > MAX_CLASSES:
        raise InputError(
            f"The label {column.name!r} has {len(row_counts):,} distinct values, over the limit of "
            f"{MAX_CLASSES:,} classes. Specify a column of classes with --label.",
            ErrorCode.INVALID_LABELS,
        )
    return {name: row_counts[name] for name in sorted(filter(None, row_counts))}


def list_class_names(label_counts: Mapping[str, int]) -> list[str]:
    """Return each class of `count_labels` in its most frequent spelling, in sorted order."""
    return sorted(_select_class_names([label_counts], {}).values())


def merge_labels(
    column: str,
    site_label_counts: Iterable[Mapping[str, int]],
    normal_class: str | None = None,
    families: Mapping[str, str] | None = None,
    is_binary: bool = False,
) -> LabelSchema:
    """Build the classes from every site's `count_labels`, each in its most frequent spelling."""
    families = dict(families or {})
    names_by_key = _select_class_names(site_label_counts, families)
    listing = format_names(list(names_by_key.values()), max_count=12)
    if len(names_by_key) < 2:
        problem = f"only one class, {listing}" if names_by_key else "no values"
        raise InputError(
            f"The label {column!r} has {problem}. "
            f"Training needs rows of at least two classes. {MISSING_LABEL_HINT}",
            ErrorCode.INVALID_LABELS,
        )
    candidates = (
        NORMAL_CLASS_NAMES if normal_class is None else [normalize_class_name(normal_class)]
    )
    normal_keys = [key for key in candidates if key in names_by_key]
    if normal_class is not None and not normal_keys:
        raise InputError(
            f"--normal {normal_class!r} is not a class of {column!r}, which has {listing}.",
            ErrorCode.INVALID_LABELS,
        )
    if is_binary and not normal_keys:
        raise InputError(
            f"--classes binary needs a normal class. Specify one of {listing} with --normal.",
            ErrorCode.INVALID_LABELS,
        )
    other_names = [name for key, name in names_by_key.items() if key not in normal_keys]
    if not other_names:
        raise InputError(
            f"The label {column!r} has only normal rows ({listing}). Add rows of another class.",
            ErrorCode.INVALID_LABELS,
        )
    classes = [_ATTACK_CLASS_NAME] if is_binary else sorted(other_names, key=normalize_value)
    if normal_keys:
        classes.insert(0, names_by_key[normal_keys[0]])
        # If one site uses "normal" and another "benign", both are the normal class.
        families |= dict.fromkeys(normal_keys[1:], classes[0])
    return LabelSchema(column, tuple(classes), bool(normal_keys), families, is_binary)


def _select_class_names(
    site_label_counts: Iterable[Mapping[str, int]], families: Mapping[str, str]
) -> dict[str, str]:
    """Return the most frequent spelling of each class, by `normalize_class_name`."""
    families_by_key = _normalize_keys(families)
    row_counts: Counter[str] = Counter()
    for label_counts in site_label_counts:
        for label, count in label_counts.items():
            row_counts[families_by_key.get(normalize_class_name(label), label)] += count
    names_by_key: dict[str, str] = {}
    for name in sorted(row_counts, key=lambda name: (-row_counts[name], name)):
        names_by_key.setdefault(normalize_class_name(name), name)
    return names_by_key


def _normalize_keys(families: Mapping[str, str]) -> dict[str, str]:
    return {normalize_class_name(label): family for label, family in families.items()}
