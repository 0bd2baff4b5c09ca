"""Inference for a blend, whose logits are a weighted sum of its members'."""

import numpy as np

from vedette.features.schema import Records
from vedette.scoring.architecture import create_engine
from vedette.section import Array
from vedette.storage.model_file import ModelFile


class BlendEngine:
    """Takes records that are not encoded, since each member has its own encoder."""

    def __init__(self, model_file: ModelFile) -> None:
        weights, members = zip(*model_file.list_members(), strict=True)
        self._weights = np.array(weights, np.float32)
        self._encoders = [member.encoder for member in members]
        self._engines = [create_engine(member.parameters) for member in members]
        self.window_size = max(engine.window_size for engine in self._engines)

    def run_members(self, records: Records, history_length: int = 0) -> list[tuple[Array, Array]]:
        """Return each member's logits and anomaly scores."""
        return [
            engine.run_inference(encoder.encode(records), history_length)
            for encoder, engine in zip(self._encoders, self._engines, strict=True)
        ]

    def run_inference(self, records: Records, history_length: int = 0) -> tuple[Array, Array]:
        """The anomaly scores are the first member's."""
        logits, anomaly_scores = zip(*self.run_members(records, history_length), strict=True)
        return np.asarray(
            sum(map(np.multiply, self._weights, logits, strict=True))
        ), anomaly_scores[0]
