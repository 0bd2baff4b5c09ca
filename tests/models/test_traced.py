"""Traced networks in `OnnxEngine`, compared with PyTorch, and the validation of stored graphs."""

import zlib
from pathlib import Path

import numpy as np
import onnx
import polars as pl
import pytest
import torch
from assertions import raises_error
from onnx import TensorProto, helper
from polars.testing import assert_frame_equal
from table_fixtures import run_cli_process
from torch import nn

from vedette.errors import ErrorCode
from vedette.features.schema import Records
from vedette.models.convolutional.train import AttentionCnn, InceptionTime
from vedette.models.onnx.runtime import OnnxEngine
from vedette.models.onnx.train import TracedNetwork
from vedette.section import Section

FIXTURES = Path(__file__).parents[1] / "fixtures"


def widen_network(network):
    """Give the layers uneven widths, as FedMA does, and randomize every parameter."""
    spec = network.get_permutation_spec()
    widths = {group: width + index % 3 for index, (group, width) in enumerate(spec.widths.items())}
    for name in spec.axes:
        shape = spec.get_parameter_shape(name, network.get_parameter(name).shape, widths)
        values = torch.randn(shape) / np.prod(shape[1:]) ** 0.5
        owner, _, attribute = name.rpartition(".")
        values = values.abs() + 0.5 if attribute == "variance" else values
        setattr(network.get_submodule(owner), attribute, nn.Parameter(values))
    return network.eval()


def create_section(model):
    graph = np.frombuffer(model.SerializeToString(), np.uint8)
    return Section({"block": 3}, {"graph": graph})


def assert_engine_matches_pytorch(network, numbers, codes):
    records = Records(numbers.numpy(), codes.int().numpy())
    with torch.no_grad():
        expected = network(numbers, codes)
    unquantized = OnnxEngine(create_section(network.trace_graph())).run_inference(records)
    for actual, expected_output in zip(unquantized, expected, strict=True):
        np.testing.assert_allclose(actual, expected_output, atol=1e-4)
    engine = OnnxEngine(network.export_parameters())
    logits, _ = engine.run_inference(records)
    assert 0 < np.abs(logits - unquantized[0]).mean() < 0.03 * np.abs(unquantized[0]).mean()
    np.testing.assert_array_equal(engine.run_inference(records, history_length=1)[0], logits[1:])
    assert engine.run_inference(records.take_rows(slice(0)))[0].shape == (0, logits.shape[1])


@pytest.mark.parametrize("length", [1, 61, 201])
@pytest.mark.parametrize("name", ["inception", "attention-cnn"])
def test_widened_network_matches_pytorch(name, length):
    torch.manual_seed(0)
    factories = {
        "inception": lambda *_: InceptionTime(5, 4, 1, 3, length),
        "attention-cnn": AttentionCnn,
    }
    network = widen_network(factories[name](5, length))
    assert_engine_matches_pytorch(network, torch.randn(14, length), torch.zeros(14, 0))


class EmbeddingNetwork(TracedNetwork):
    def __init__(self):
        super().__init__(numeric_column_count=3, categorical_column_count=2)
        self.embedding, self.linear = nn.Embedding(9, 4), nn.Linear(11, 5)

    def forward(self, numbers, codes):
        logits = self.linear(torch.cat([numbers, self.embedding(codes).flatten(1)], dim=1))
        return logits, numbers.square().sum(dim=1)


def test_graph_takes_codes_and_returns_anomaly_scores():
    torch.manual_seed(0)
    assert_engine_matches_pytorch(
        EmbeddingNetwork().eval(), torch.randn(70, 3), torch.randint(9, (70, 2))
    )


def test_format_1_model_scores_without_training_libraries(tmp_path):
    files = FIXTURES / "format-1-onnx.vedette", FIXTURES / "format-1-input.csv"
    process = run_cli_process(
        "predict", *files, "-o", tmp_path / "out.csv", blocked_packages=("torch", "onnx")
    )
    assert process.returncode == 0, process.stderr
    expected = pl.read_csv(FIXTURES / "format-1-onnx-expected.csv")
    assert_frame_equal(pl.read_csv(tmp_path / "out.csv"), expected, abs_tol=1e-4)


def create_external_tensor():
    tensor = TensorProto(name="outside", data_type=TensorProto.FLOAT, dims=[1])
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="weights.bin")
    return tensor


def create_node(operator, **attributes):
    return helper.make_node(operator, [], ["unused"], **attributes)


def create_branch(**fields):
    return create_node("If", then_branch=onnx.GraphProto(**fields))


@pytest.mark.parametrize(
    ("graph_fields", "expected_term"),
    [
        ({"initializer": [create_external_tensor()]}, "external data"),
        ({"node": [create_node("Constant", value=create_external_tensor())]}, "external data"),
        ({"node": [create_branch(initializer=[create_external_tensor()])]}, "external data"),
        (
            {"sparse_initializer": [onnx.SparseTensorProto(values=create_external_tensor())]},
            "sparse",
        ),
        ({"node": [create_node("Gelu", domain="com.microsoft")]}, "non-standard"),
        (
            {"node": [create_branch(node=[create_node("Gelu", domain="com.microsoft")])]},
            "non-standard",
        ),
        ({"initializer": [helper.make_tensor("text", TensorProto.STRING, [1], ["a"])]}, "strings"),
        ({"node": [create_node("Constant", value_string="a")]}, "strings"),
        ({"node": [create_node("StringConcat")]}, "strings"),
        ({"node": [create_node("Unknown")]}, "Unknown"),
    ],
)
def test_graph_with_forbidden_feature_is_rejected(graph_fields, expected_term):
    model = EmbeddingNetwork().trace_graph()
    model.graph.MergeFrom(onnx.GraphProto(**graph_fields))
    with raises_error(ErrorCode.CORRUPT_FILE, expected_term):
        OnnxEngine(create_section(model))


def test_highly_compressible_graph_loads():
    untrained = AttentionCnn(class_count=1000, sequence_length=200)
    logits, _ = OnnxEngine(untrained.export_parameters()).run_inference(
        Records(np.ones((1, 200)), np.ones((1, 0)))
    )
    np.testing.assert_array_equal(logits, np.zeros((1, 1000)))


def test_truncated_graph_is_rejected():
    serialized = EmbeddingNetwork().trace_graph().SerializeToString()
    metadata = {"block": 3, "deflated": True}
    truncated_graphs = [
        zlib.compress(serialized[:size]) for size in range(0, len(serialized) - 10, 31)
    ]
    for graph in (b"", b"not deflated", zlib.compress(serialized)[:-1], *truncated_graphs):
        with raises_error(ErrorCode.CORRUPT_FILE, "network"):
            OnnxEngine(Section(metadata, {"graph": np.frombuffer(graph, np.uint8)}))
