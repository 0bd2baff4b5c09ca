"""`vedette.inspect`: describe a model file or a data source."""

from dataclasses import asdict
from pathlib import Path

from vedette.api.model import Model
from vedette.errors import ErrorCode, InputError
from vedette.io.tables.table import DataSource
from vedette.scoring.calibration import STORED_FALSE_ALARM_RATES, Calibration, is_rate_measurable
from vedette.scoring.domain import find_model_domain, find_source_domain
from vedette.scoring.metrics import Metrics
from vedette.section import Section
from vedette.storage.container import is_container_file
from vedette.storage.lineage import Lineage
from vedette.storage.model_file import ModelFile

_POWERS_OF_TEN = slice(8, None, 8)
"""Selects the rates to report from `STORED_FALSE_ALARM_RATES`."""


def inspect(source: DataSource | Model, label: str | None = None) -> Metrics:
    """Describe a model, flows, images, or a table with its classes and a leakage audit."""
    if isinstance(source, Model):
        return _describe_model(source.model_file) | {"bytes": len(source.model_file.to_bytes())}
    if isinstance(source, str | Path):
        path = Path(source).expanduser()
        if (path / "metrics.json").is_file() and (model_path := next(path.glob("*.vedette"), None)):
            raise InputError(
                f"{source}: is the output directory of a run. Specify its model, {model_path}.",
                ErrorCode.UNSUPPORTED_FORMAT,
            )
        if path.suffix == ".vedette" or is_container_file(path):
            return _describe_model(ModelFile.load(path)) | {"bytes": path.stat().st_size}
    return find_source_domain([source]).describe_source(source, label)


def _describe_model(model_file: ModelFile) -> Metrics:
    schema = model_file.schema
    labels = model_file.labels
    parameters = model_file.parameters
    sections = model_file.extra_sections
    int8_count = sum(array.size for array in parameters.arrays.values() if array.dtype == "int8")
    description = {
        "kind": "model",
        "training": sections.get("training", Section()).metadata,
        "architecture": parameters.metadata["architecture"],
        "int8_weights": parameters.metadata.get("int8_weights", int8_count),
        "rows_held": parameters.metadata.get("rows_held", 0),
        "label": labels.label_column,
        "classes": list(labels.classes),
        "normal": labels.classes[0] if labels.has_normal_class else None,
        "numbers": list(schema.numeric_columns),
        "categories": {name: list(values) for name, values in schema.vocabularies.items()},
    }
    if lineage := Lineage.from_model_file(model_file):
        description["lineage"] = asdict(lineage)
    if labels.has_normal_class:
        description |= _describe_thresholds(Calibration.from_section(sections["calibration"]))
    if quantiles := sections.get("normal_quantiles"):
        description["quantile_levels"] = quantiles.metadata["levels"]
        description["normal_quantiles"] = dict(
            zip(schema.numeric_columns, quantiles.arrays["numbers"].tolist(), strict=True)
        )
    return description | find_model_domain(model_file).describe_model(model_file)


def _describe_thresholds(calibration: Calibration) -> Metrics:
    rates = STORED_FALSE_ALARM_RATES[_POWERS_OF_TEN]
    thresholds = calibration.rate_thresholds[_POWERS_OF_TEN]
    return {
        "threshold": calibration.threshold,
        "false_alarm_rate": calibration.false_alarm_rate,
        "thresholds": {
            f"{rate:g}": float(threshold)
            for rate, threshold in zip(rates, thresholds, strict=True)
            if is_rate_measurable(calibration.normal_row_count, rate)
        },
    }
