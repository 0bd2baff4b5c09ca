"""Converts a destination's prevalence across sites to evidence for the ranker."""

from collections.abc import Iterator

from vedette.traffic.detectors.base import Evidence
from vedette.traffic.incidents.features import Features
from vedette.traffic.prevalence.behaviors import list_behavior_keys
from vedette.traffic.prevalence.table import (
    MIN_ENDORSEMENT_COUNT,
    MIN_SITE_COUNT,
    Prevalence,
    PrevalenceTable,
)

DISCOUNT = 2.0
"""In log odds. It exceeds the most that timing alone gives a beacon to a named server."""
OUTBREAK_WEIGHT = 1.0

_DESCRIPTIONS = {
    Prevalence.SHARED: f"fewer than {MIN_ENDORSEMENT_COUNT} find it unsuspicious",
    Prevalence.ENDORSED: f"at least {MIN_ENDORSEMENT_COUNT} find it unsuspicious",
    Prevalence.OUTBREAK: "it is new, as in an outbreak",
}


def weigh_site_prevalence(
    finding_type: str,
    source: str | None,
    name: str | None,
    features: Features,
    table: PrevalenceTable,
) -> Iterator[Evidence]:
    """Yield the evidence from other sites on a finding whose destination is `name`, if any."""
    keys = list_behavior_keys(finding_type, name, features, tolerance=0)
    if not (keys and (prevalence := table.get_prevalence(name))):
        return
    reason = f"at least {MIN_SITE_COUNT} sites use the domain"
    if table.get_level(keys[-1]) != Prevalence.ENDORSED:
        if prevalence == Prevalence.OUTBREAK:
            yield Evidence(
                "outbreak", OUTBREAK_WEIGHT, f"{reason}, and {_DESCRIPTIONS[prevalence]}"
            )
        else:
            reason += f", but fewer than {MIN_ENDORSEMENT_COUNT} endorse this name, timing and size"
            yield Evidence("unendorsed_site_count", 0.0, reason)
    elif cause := _find_distrust_cause(source, name, features, table):
        yield Evidence("unverified_site_count", 0.0, f"{reason}, but {cause}")
    else:
        reason += f" with this name, timing and size, and {_DESCRIPTIONS[Prevalence.ENDORSED]}"
        yield Evidence("site_count", -DISCOUNT, reason)


def is_endorsed_server(
    finding_type: str,
    source: str | None,
    name: str | None,
    features: Features,
    table: PrevalenceTable,
) -> bool:
    """Return True if other sites endorse such findings on this name and port, with any timing."""
    keys = list_behavior_keys(finding_type, name, features, tolerance=0)
    is_endorsed = bool(keys) and table.get_level(keys[0]) == Prevalence.ENDORSED
    return is_endorsed and not _find_distrust_cause(source, name, features, table)


def _find_distrust_cause(
    source: str | None, name: str | None, features: Features, table: PrevalenceTable
) -> str | None:
    """Return why a channel may only imitate an endorsed one, if it may."""
    if "is_name_resolved" not in features:
        return "no DNS answer links it to this address, so the name may be forged"
    if not table.has_channel(source, name):
        return "in the training logs it carried data, or this host did not poll it"
    return None


def describe_prevalence(name: str | None, table: PrevalenceTable | None) -> str | None:
    """Return the text for an incident's context, or None if nothing is known."""
    description = _DESCRIPTIONS.get(table.get_prevalence(name)) if table else None
    return description and f"{MIN_SITE_COUNT} or more, and {description}"
