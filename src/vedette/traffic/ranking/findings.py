"""A site's findings, with what its verdicts and labels say about each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from vedette.traffic.incidents.incident import Incident
from vedette.traffic.logs.label_rules import BENIGN_LABEL, label_incidents
from vedette.traffic.triage.records import Label

_LEARNED_EVIDENCE_NAMES = ("site_count", "outbreak", "malicious_pattern", "benign_pattern")
_MIN_SCORE = 1e-9


class LabeledFinding(NamedTuple):
    incident: Incident
    """Above or below the alert threshold."""
    label: Label | None = None


def label_findings(
    incidents: Sequence[Incident],
    verdicts: Sequence[LabeledFinding],
    label_rules: pl.DataFrame | None,
) -> list[LabeledFinding]:
    """Label each by a verdict on its channel, else by `label_rules`, else by its logged label."""
    class_names = [incident.logged_label for incident in incidents]
    if label_rules is not None:
        matches = zip(incidents, *label_incidents(incidents, label_rules), strict=True)
        for index, (incident, class_name, destination_class_name) in enumerate(matches):
            # An infected host's ordinary software is still benign.
            is_specific = class_name in (BENIGN_LABEL, destination_class_name) or incident.is_alert
            if class_name and is_specific:
                class_names[index] = class_name
    labels_by_id = {incident.id: label for incident, label in verdicts}
    labels_by_channel = {_get_channel(incident): label for incident, label in verdicts}
    return [
        LabeledFinding(
            incident,
            labels_by_id.get(incident.id)
            or labels_by_channel.get(_get_channel(incident))
            or _convert_class_name(class_name),
        )
        for incident, class_name in zip(incidents, class_names, strict=True)
    ]


def compute_detector_log_odds(incident: Incident) -> float:
    """Return the log odds that `incident` has without any learned evidence."""
    score = min(max(incident.score, _MIN_SCORE), 1 - _MIN_SCORE)
    learned_weight = sum(incident.features.get(name, 0) for name in _LEARNED_EVIDENCE_NAMES)
    return math.log(score / (1 - score)) - learned_weight


def _get_channel(incident: Incident) -> tuple[object, ...]:
    identity = incident.domain or incident.destination or incident.port
    return incident.type, incident.direction, incident.source, identity


def _convert_class_name(class_name: str | None) -> Label | None:
    if not class_name:
        return None
    return "benign" if class_name == BENIGN_LABEL else "malicious"
