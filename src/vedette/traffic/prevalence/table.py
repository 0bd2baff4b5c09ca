"""`PrevalenceTable`: what a site's own model records about each domain that the site has used."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from hashlib import blake2b
from typing import Self

import numpy as np

from vedette.features.schema import Schema
from vedette.section import Array, Section
from vedette.storage.model_file import ModelFile
from vedette.storage.validation import SectionValidator
from vedette.traffic.names import get_registered_domain

PREVALENCE_SECTION = "prevalence"
HASH_KEY_BYTES = 32
MIN_SITE_COUNT = 3
MIN_ENDORSEMENT_COUNT = 2


class Prevalence(IntEnum):
    """Models store these values, so they never change."""

    UNKNOWN = 0
    SHARED = 1
    """At least `MIN_SITE_COUNT` sites use the domain."""
    ENDORSED = 2
    """It is shared, and at least `MIN_ENDORSEMENT_COUNT` sites find it unsuspicious."""
    OUTBREAK = 3
    """It is shared but not endorsed, and is new at this site."""


@dataclass(frozen=True, kw_only=True)
class PrevalenceTable:
    site_name: str
    hash_key: bytes
    """The site's own. The key that the sites shared is never stored."""
    start_time: float
    """Of the earliest logs that this or a previous run has read."""
    domain_hashes: Array
    """Of registered domains, and of the keys of behaviors."""
    first_seen: Array
    last_seen: Array
    levels: Array
    """The `Prevalence` of each of `domain_hashes`."""
    channel_hashes: Array
    """Of each host and server name with a finding, and no data transfer, in the training logs."""

    @classmethod
    def from_model_file(cls, model_file: ModelFile) -> Self | None:
        if not (section := model_file.extra_sections.get(PREVALENCE_SECTION)):
            return None
        arrays = section.arrays
        return cls(
            site_name=section.metadata["site_name"],
            hash_key=arrays["hash_key"].tobytes(),
            start_time=section.metadata["start_time"],
            domain_hashes=arrays["domain_hashes"],
            first_seen=arrays["first_seen"],
            last_seen=arrays["last_seen"],
            levels=arrays["levels"],
            channel_hashes=arrays.get("channel_hashes", np.zeros(0, np.uint64)),
        )

    def store_in(self, model_file: ModelFile) -> ModelFile:
        arrays = {
            "hash_key": np.frombuffer(self.hash_key, np.uint8),
            "domain_hashes": self.domain_hashes,
            "first_seen": self.first_seen,
            "last_seen": self.last_seen,
            "levels": self.levels,
            "channel_hashes": self.channel_hashes,
        }
        metadata = {"site_name": self.site_name, "start_time": self.start_time}
        return model_file.with_sections(**{PREVALENCE_SECTION: Section(metadata, arrays)})

    def get_prevalence(self, name: str | None) -> Prevalence:
        """Return the prevalence of the registered domain of the host name `name`."""
        domain = name and get_registered_domain(name)
        return self.get_level(domain) if domain else Prevalence.UNKNOWN

    def get_level(self, key: str) -> Prevalence:
        return Prevalence(self._levels_by_hash.get(_hash_domain(key, self.hash_key), 0))

    def has_channel(self, source: str | None, name: str | None) -> bool:
        return _hash_domain(format_channel_key(source, name), self.hash_key) in self._channel_set

    def remove_levels(self, keys: Iterable[str]) -> Self:
        is_removed = np.isin(self.domain_hashes, hash_domains(keys, self.hash_key))
        return replace(self, levels=self.levels * ~is_removed)

    def copy_levels(self, other: PrevalenceTable | None) -> Self:
        """Return these ages with the levels of `other`, which has the same `hash_key`."""
        levels_by_hash = other._levels_by_hash if other else {}
        levels = [levels_by_hash.get(value, 0) for value in self.domain_hashes.tolist()]
        return replace(self, levels=np.array(levels, np.uint8))

    @cached_property
    def _channel_set(self) -> set[int]:
        return set(self.channel_hashes.tolist())

    @cached_property
    def _levels_by_hash(self) -> dict[int, int]:
        is_known = self.levels > 0
        columns = self.domain_hashes[is_known].tolist(), self.levels[is_known].tolist()
        return dict(zip(*columns, strict=True))


def format_channel_key(source: str | None, name: str | None) -> str:
    return f"{source} {name}"


def hash_domains(domains: Iterable[str], hash_key: bytes) -> Array:
    return np.array([_hash_domain(domain, hash_key) for domain in domains], np.uint64)


def validate_prevalence_section(validator: SectionValidator, schema: Schema) -> None:
    validator.require_metadata("site_name", str)
    validator.require_number("start_time")
    validator.require_array("hash_key", "uint8", HASH_KEY_BYTES)
    domain_count = len(validator.require_array("domain_hashes", "uint64", None))
    for name in ("first_seen", "last_seen"):
        validator.require_array(name, "float64", domain_count)
    levels = validator.require_array("levels", "uint8", domain_count)
    validator.require_condition(levels < len(Prevalence), "levels")
    if "channel_hashes" in validator.arrays:
        validator.require_array("channel_hashes", "uint64", None)


def _hash_domain(domain: str, hash_key: bytes) -> int:
    return int.from_bytes(blake2b(domain.encode(), key=hash_key, digest_size=8).digest())
