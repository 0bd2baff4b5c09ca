"""Recognition of each command's earlier output, which it may replace without `--force`."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from vedette.io.files import OutputType, read_prefix
from vedette.io.tables.writers import read_column_names
from vedette.scoring.detector import Decisions
from vedette.scoring.explanation import REASONS_COLUMN
from vedette.scoring.probabilities import PROBABILITY_COLUMN_PREFIX
from vedette.section import Section
from vedette.storage.container import read_manifest
from vedette.storage.lineage import ORIGIN_SECTION
from vedette.storage.model_file import ModelFile
from vedette.traffic.logs.log_type import EVENT_KEY_COLUMNS

_DETECTOR_HEADERS = [
    [*Decisions._fields],
    [*Decisions._fields, *EVENT_KEY_COLUMNS],
    ["path", *Decisions._fields],
]
_PREDICT_ATTRIBUTE = "user.vedette.predict"

# A serialized ModelProto starts with field 1, ir_version, and field 2, producer_name.
_ONNX_PREFIX = re.compile(rb"\x08.\x12\x07vedette", re.DOTALL)


def mark_model_origin(model_file: ModelFile, command: str) -> ModelFile:
    """Add the section by which `command` recognizes the file as its own output."""
    return model_file.with_sections(**{ORIGIN_SECTION: Section({"command": command})})


def select_saved_model_output(model_file: ModelFile) -> tuple[ModelFile, OutputType]:
    """Return what `Model.save` writes, and what it may replace.

    A calibrated model never replaces a trained one, and neither replaces a run's own model.
    """
    if ORIGIN_SECTION not in model_file.extra_sections:
        model_file = mark_model_origin(model_file, "save")
    is_calibrated = model_file.extra_sections[ORIGIN_SECTION].metadata == {"command": "calibrate"}
    return model_file, CALIBRATE_OUTPUT if is_calibrated else _SAVE_OUTPUT


def _has_origin(command: str, path: Path) -> bool:
    sections = read_manifest(path).get("sections", {})
    return bool(sections.get(ORIGIN_SECTION) == {"command": command})


def mark_as_predict_output(path: Path) -> None:
    """Identify the file by an extended attribute, since CSV has no metadata.

    Without support in the platform or the file system, only a detector's header identifies it.
    """
    with suppress(OSError, AttributeError):
        os.setxattr(path, _PREDICT_ATTRIBUTE, _get_file_version(path))


def _has_predict_mark(path: Path) -> bool:
    with suppress(OSError, AttributeError):
        return os.getxattr(path, _PREDICT_ATTRIBUTE) == _get_file_version(path)
    return False


def _get_file_version(path: Path) -> bytes:
    """Return a value that changes when another program writes the file in place."""
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}".encode()


def create_predict_output_type(passthrough: Collection[str]) -> OutputType:
    """Accept an unmodified output, or a detector's columns followed only by `passthrough`.

    A classifier's header proves nothing: other programs write a `prediction` column too.
    """

    def is_predict_output(path: Path) -> bool:
        if _has_predict_mark(path):
            return True
        names = [
            name
            for name in read_column_names(path) or ()
            if name != REASONS_COLUMN and not name.startswith(PROBABILITY_COLUMN_PREFIX)
        ]
        return any(
            names[: len(header)] == header and set(names[len(header) :]) <= set(passthrough)
            for header in _DETECTOR_HEADERS
        )

    return OutputType("an output of `vedette predict`", is_predict_output)


EXPORT_OUTPUT = OutputType(
    "an output of `vedette export`", lambda path: bool(_ONNX_PREFIX.match(read_prefix(path)))
)
CALIBRATE_OUTPUT = OutputType("an output of `vedette calibrate`", partial(_has_origin, "calibrate"))
_SAVE_OUTPUT = OutputType("a trained model that `save` wrote", partial(_has_origin, "save"))
