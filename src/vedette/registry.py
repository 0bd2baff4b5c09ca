"""The model families, strategies and stored architectures by name, each imported on first use.

Outside code adds an entry by assigning an object or an import path to a new name.
"""

from collections import UserDict
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, cast

from vedette.extras import translate_import_errors

if TYPE_CHECKING:
    from vedette.federation.algorithms.strategy import Strategy
    from vedette.federation.model_family import ModelFamily
    from vedette.scoring.architecture import Architecture


class LazyRegistry[Entry](UserDict[str, Any]):
    """Maps names to objects or import paths. A membership test imports nothing."""

    @translate_import_errors()
    def __getitem__(self, name: str) -> Entry:
        entry = self.data[name]
        return cast("Entry", resolve_name(entry) if isinstance(entry, str) else entry)


MODELS: LazyRegistry[type[ModelFamily]] = LazyRegistry(
    {
        "auto": "vedette.models.auto.train:AutoModel",
        "dual-engine": "vedette.models.dense.train:DualEngineModel",
        "dual-engine-lstm": "vedette.models.recurrent.train:DualEngineLstmModel",
        "dual-engine-gru": "vedette.models.recurrent.train:DualEngineGruModel",
        "lstm-attention": "vedette.models.recurrent.train:LstmAttentionModel",
        "gru-attention": "vedette.models.recurrent.train:GruAttentionModel",
        "inception": "vedette.models.convolutional.train:InceptionModel",
        "attention-cnn": "vedette.models.convolutional.train:AttentionCnnModel",
        "mlp": "vedette.models.dense.train:MlpModel",
        "linear-svm": "vedette.models.dense.train:LinearSvmModel",
        "logistic": "vedette.models.logistic.train:LogisticModel",
        "boosted-trees": "vedette.models.boosted_trees.train:BoostedTreesModel",
        "lightgbm": "vedette.models.trees.train:LightGbmModel",
        "tree": "vedette.models.classic.train:DecisionTreeModel",
        "naive-bayes": "vedette.models.classic.train:NaiveBayesModel",
        "knn": "vedette.models.classic.train:NearestNeighborsModel",
        "voting": "vedette.models.classic.train:SoftVotingModel",
    }
)

ARCHITECTURES: LazyRegistry[Architecture] = LazyRegistry(
    {
        "dense": "vedette.models.dense.runtime:DENSE",
        "recurrent": "vedette.models.recurrent.runtime:RECURRENT",
        "onnx": "vedette.models.onnx.runtime:ONNX_GRAPH",
        "boosted-trees": "vedette.models.boosted_trees.runtime:BOOSTED_TREES",
        "trees": "vedette.models.trees.runtime:FOREST",
        "naive-bayes": "vedette.models.classic.runtime:NAIVE_BAYES",
        "neighbours": "vedette.models.classic.runtime:NEAREST_NEIGHBORS",
        "voting": "vedette.models.classic.runtime:SOFT_VOTING",
        "linear": "vedette.models.logistic.runtime:LINEAR",
        "none": "vedette.scoring.architecture:CONSTANT",
    }
)
"""The keys are stored in model files, as `architecture` in the `network` section."""

STRATEGIES: LazyRegistry[type[Strategy]] = LazyRegistry(
    {
        "fair": "vedette.federation.algorithms.fair:FairStrategy",
        "fedavg": "vedette.federation.algorithms.strategy:Strategy",
        "fedprox": "vedette.federation.algorithms.strategies:FedProx",
        "fedadam": "vedette.federation.algorithms.strategies:FedAdam",
        "scaffold": "vedette.federation.algorithms.strategies:Scaffold",
        "qfedavg": "vedette.federation.algorithms.strategies:QFedAvg",
        "shff": "vedette.federation.algorithms.strategies:Shff",
        "fedma": "vedette.federation.algorithms.strategies:FedMa",
    }
)
