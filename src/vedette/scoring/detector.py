"""`Detector`: runs a model on records, and converts its outputs to decisions."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import polars as pl

from vedette.errors import CorruptFileError, ErrorCode
from vedette.features.encoders import Encoder, IdentityEncoder
from vedette.features.schema import Records
from vedette.features.statistics import COVERAGE_SECTION_NAME, ColumnCoverage
from vedette.scoring.architecture import InferenceEngine, create_engine
from vedette.scoring.blend import BlendEngine
from vedette.scoring.calibration import Calibration
from vedette.scoring.class_priors import get_logit_offsets
from vedette.scoring.fusion import compute_signals, fuse_signals
from vedette.section import Array
from vedette.storage.blend import is_blend
from vedette.storage.model_file import ModelFile

_CHUNK_ROW_COUNT = 2048
"""Small enough that a chunk's inputs stay in the CPU cache between the encoder and the engine."""


class Decisions(NamedTuple):
    """The columns of `predict`.

    Without a normal class a model has only `prediction`, and `novel` if it is an image model.
    """

    prediction: Array
    score: Array | None = None
    alert: Array | None = None
    novel: Array | None = None

    def take_rows(self, row_indices: Array) -> Decisions:
        optional_columns = (None if column is None else column[row_indices] for column in self[1:])
        return Decisions(self.prediction[row_indices], *optional_columns)


class Detections(NamedTuple):
    """The decisions of a model that is known to have a normal class."""

    prediction: Array
    score: Array
    alert: Array
    novel: Array

    def take_rows(self, row_indices: Array) -> Detections:
        return Detections(*(column[row_indices] for column in self))


class Detector:
    """Runs a model on records. A data domain may subclass it to supply its anomaly score."""

    def __init__(self, model_file: ModelFile) -> None:
        self.model_file = model_file
        self._encoder: Encoder = model_file.encoder
        self.engine: InferenceEngine
        if is_blend(model_file.parameters):
            with translate_unknown_fields():
                self._encoder, self.engine = IdentityEncoder(), BlendEngine(model_file)
        else:
            self.engine = create_engine(model_file.parameters)
        calibration = model_file.extra_sections.get("calibration")
        coverage = model_file.extra_sections.get(COVERAGE_SECTION_NAME)
        with translate_unknown_fields():
            self.coverage = ColumnCoverage.from_section(coverage) if coverage else None
            self.calibration = Calibration.from_section(calibration) if calibration else None
        self._logit_offsets = get_logit_offsets(model_file)
        self._class_names = pl.Series("prediction", model_file.labels.classes, pl.String)

    def compute_outputs(
        self, records: Records, history_row_count: int = 0, thread_count: int = 1
    ) -> tuple[Array, Array]:
        """Return the logits and anomaly scores of the rows after the first `history_row_count`."""

        def run_chunk(start: int) -> tuple[Array, Array]:
            context_row_count = min(start, self.engine.window_size - 1)
            chunk = records.take_rows(slice(start - context_row_count, start + _CHUNK_ROW_COUNT))
            inputs = self._encoder.encode(chunk)
            logits, network_scores = self.engine.run_inference(inputs, context_row_count)
            expected_shape = *network_scores.shape, len(self.model_file.labels.classes)
            if self.model_file.parameters.arrays and logits.shape != expected_shape:
                raise CorruptFileError(
                    "The model's network does not fit its classes: the logits have shape "
                    f"{logits.shape}, expected {expected_shape}. Retrain the model."
                )
            if self._logit_offsets is not None:
                logits = logits + self._logit_offsets
            return logits, self.compute_anomaly_scores(chunk, network_scores)

        starts = range(history_row_count, records.row_count, _CHUNK_ROW_COUNT)
        if len(starts) <= 1:
            return run_chunk(history_row_count)
        if thread_count == 1:
            outputs = list(map(run_chunk, starts))
        else:
            with ThreadPoolExecutor(thread_count) as executor:
                outputs = list(executor.map(run_chunk, starts))
        logits, anomaly_scores = zip(*outputs, strict=True)
        return np.concatenate(logits), np.concatenate(anomaly_scores)

    def compute_outputs_for_rows(
        self, records: Records, row_indices: Array, thread_count: int = 1
    ) -> tuple[Array, Array]:
        """Return the outputs at `row_indices`, with all of `records` as their window context."""
        logits, anomaly_scores = self.compute_outputs(records, thread_count=thread_count)
        return logits[row_indices], anomaly_scores[row_indices]

    def compute_anomaly_scores(self, records: Records, network_scores: Array) -> Array:
        """Return the anomaly scores of `records`, which by default are the network's own."""
        return network_scores

    def classify_batch(self, logits: Array, anomaly_scores: Array) -> Decisions:
        """Convert the outputs of any model to decisions."""
        if self.calibration is None:
            return Decisions(logits.argmax(axis=1))
        return Decisions(*self.detect_batch(logits, anomaly_scores))

    def detect_batch(self, logits: Array, anomaly_scores: Array) -> Detections:
        """Apply the threshold. An alert gets the most probable attack class, other rows class 0."""
        assert self.calibration
        signals = compute_signals(logits, anomaly_scores)
        scores, is_anomaly_driven = fuse_signals(self.calibration.fusion, signals)
        is_alert = scores > self.calibration.threshold
        attack_classes = logits[:, 1:].argmax(axis=1) + 1
        return Detections(attack_classes * is_alert, scores, is_alert, is_alert & is_anomaly_driven)

    def to_frame(self, decisions: Decisions) -> pl.DataFrame:
        """Return the columns of `predict`."""
        columns = {
            "prediction": self._class_names.gather(decisions.prediction),
            "score": decisions.score,
            "alert": decisions.alert,
            "novel": decisions.novel,
        }
        return pl.DataFrame(
            {name: values for name, values in columns.items() if values is not None}
        )


@contextmanager
def translate_unknown_fields() -> Iterator[None]:
    """Report a section that has a field of a later release, which raises `TypeError`."""
    try:
        yield
    except TypeError as error:
        raise CorruptFileError(
            f"The model has a field that this release does not support ({error}). Upgrade Vedette.",
            ErrorCode.NEWER_FORMAT,
        ) from error
