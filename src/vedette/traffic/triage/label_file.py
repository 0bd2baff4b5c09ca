"""Converts a label file's benign rows to rules in a model, which raise no other host's baseline."""

import os
from collections.abc import Iterator, Sequence
from typing import cast

import polars as pl

from vedette.io.tables.table import DataSource
from vedette.progress import format_count, logger
from vedette.section import Section
from vedette.storage.model_file import ModelFile
from vedette.traffic.engine import DetectionEngine
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.logs.label_rules import BENIGN_LABEL, label_incidents, read_label_rules
from vedette.traffic.logs.reader import is_stream_source, normalize_source
from vedette.traffic.logs.sensor import SensorReader
from vedette.traffic.triage.rules import MODEL_RULES_SECTION, Rule, create_rule


def add_label_file_rules(
    model_file: ModelFile, sources: Sequence[DataSource], label_file: str | os.PathLike[str] | None
) -> ModelFile:
    """Replace the model's rules with one for each incident of `sources` that is labeled benign.

    A row selects incidents and findings by address and time. Each rule has the scope of a verdict.
    """
    if not label_file:
        return model_file
    label_rules = read_label_rules(label_file)
    if not (label_rules["label"] == BENIGN_LABEL).any():
        return model_file
    model_file = model_file.with_sections(**{MODEL_RULES_SECTION: Section({"rules": []})})
    rules: dict[Rule, None] = {}
    for source in map(normalize_source, cast(Sequence[str], sources)):
        if is_stream_source(source):
            logger.warning(
                f"{label_file}: its benign rows give no rules for a stream, which cannot be read "
                "twice. Save the flows with `vedette flows`, and specify that file."
            )
        else:
            rules |= dict.fromkeys(_create_rules(_find_incidents(model_file, source), label_rules))
    logger.warning(f"{label_file}: its benign rows give {format_count(len(rules), 'rule')}.")
    section = Section({"rules": [rule.to_json() for rule in rules]})
    return model_file.with_sections(**{MODEL_RULES_SECTION: section})


def _find_incidents(model_file: ModelFile, source: str) -> list[Incident]:
    incidents: list[Incident] = []
    engine = DetectionEngine(model_file, on_close=incidents.append)
    for flows, events in SensorReader([source]):
        engine.process_batch(flows, events)
    return incidents + engine.tracker.list_open_incidents()


def _create_rules(incidents: list[Incident], label_rules: pl.DataFrame) -> Iterator[Rule]:
    labels, destination_labels = label_incidents(incidents, label_rules)
    for incident, label, destination_label in zip(
        incidents, labels, destination_labels, strict=True
    ):
        if label != BENIGN_LABEL:
            continue
        is_by_destination = incident.destination and destination_label == BENIGN_LABEL
        if incident.domain or not (is_by_destination and incident.source):
            yield create_rule(incident)
        # The row names this address, so the rule holds whether or not later logs name it too.
        if is_by_destination and incident.source:
            yield Rule(type=incident.type, source=incident.source, destination=incident.destination)
