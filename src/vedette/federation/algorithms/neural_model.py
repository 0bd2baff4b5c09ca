"""The base class of model families that are trained by gradient descent."""

from abc import abstractmethod
from itertools import islice
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import NonNegativeFloat

from vedette.config.settings import Settings
from vedette.federation.algorithms.learner import Learner
from vedette.federation.algorithms.neural_network import NeuralNetwork
from vedette.federation.model_family import ModelFamily, ModelSpec
from vedette.federation.reply_validation import get_signature
from vedette.federation.request_validation import require_valid
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.kernels.onnx_validation import read_validated_graph
from vedette.section import Array, Section

if TYPE_CHECKING:
    from vedette.federation.algorithm import FederatedAlgorithm

_MISMATCH_REASON = "its network is not the agreed one"


class NeuralModel(ModelFamily):
    """A model family with a PyTorch network, which any strategy can train across sites."""

    uses_strategy: ClassVar[bool] = True
    uses_local_epochs: ClassVar[bool] = True
    supports_privacy: ClassVar[bool] = False

    class_weight_power: NonNegativeFloat = 0.5
    """A class's loss weight is its row count to minus this power: 0 is none, 1 balances."""

    @abstractmethod
    def create_network(self, spec: ModelSpec) -> NeuralNetwork:
        """Return the untrained network."""

    def compute_class_weights(self, class_row_counts: Array) -> Array:
        weights = np.maximum(class_row_counts, 1) ** -self.class_weight_power
        return np.asarray(weights / np.average(weights, weights=class_row_counts), np.float32)

    def get_algorithm_type(self, settings: Settings) -> type[FederatedAlgorithm]:
        return settings.create_strategy().get_algorithm_type()

    def validate_parameters(self, site: Site, parameters: Section) -> None:
        """Also compare `parameters` with the network that the site builds from the same spec."""
        super().validate_parameters(site, parameters)
        reference = site.get_extension(_export_reference_network)
        metadata = dict(parameters.metadata)
        if "graph" in reference.arrays:
            # FedMA changes the weight count.
            metadata["int8_weights"] = reference.metadata["int8_weights"]
            require_valid(
                _list_operators(parameters) <= _list_operators(reference), _MISMATCH_REASON
            )
        elif not self.supports_fedma:  # FedMA changes the widths.
            require_valid(
                get_signature(parameters.arrays) == get_signature(reference.arrays),
                _MISMATCH_REASON,
            )
        require_valid(metadata == reference.metadata, _MISMATCH_REASON)


def _export_reference_network(site: Site) -> Section:
    """Export an untrained network, after checking that it runs on the site's rows."""
    model = site.resources.model
    assert isinstance(model, NeuralModel)
    learner = Learner(model, site.resources.spec, 0, "cpu")
    # PyTorch checks shapes, so an engine of the same shapes can run whatever it accepts.
    splits = (site.get_examples(split, learner.network.window_size) for split in Split)
    examples = next(examples for examples in splits if len(examples.row_indices))
    list(islice(learner.iter_outputs(learner.initial_weights, examples), 1))
    return learner.export_parameters(learner.initial_weights)


def _list_operators(parameters: Section) -> set[str]:
    import onnx  # Slow to import, and most runs have no stored graph.

    graph = onnx.load_model_from_string(read_validated_graph(parameters)).graph
    return {node.op_type for node in graph.node} - {"Identity"}
