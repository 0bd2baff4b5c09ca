"""ONNX export of a model file, from raw columns to predictions and alerts."""

import json
from collections.abc import Callable
from pkgutil import resolve_name

import numpy as np
import onnx
from onnx import TensorProto

from vedette.errors import ErrorCode, InputError
from vedette.models.export.graph import OnnxGraphBuilder, TensorName
from vedette.models.export.inputs import GraphInputs, add_encoder, add_raw_inputs
from vedette.scoring.architecture import get_architecture
from vedette.scoring.calibration import Calibration
from vedette.scoring.class_priors import get_logit_offsets
from vedette.scoring.fusion import HALF_SCORE_EVIDENCE, BlendFusion, Fusion
from vedette.section import Array
from vedette.storage.blend import is_blend
from vedette.storage.model_file import ModelFile

type NetworkExporter = Callable[
    [OnnxGraphBuilder, ModelFile, GraphInputs], tuple[TensorName, TensorName | None]
]
"""Adds a network to the graph, and returns its logits and its anomaly scores, if it has any."""


def build_onnx_model(model_file: ModelFile) -> onnx.ModelProto:
    """Return a self-contained ONNX model whose outputs are the columns of `predict`, and logits."""
    graph = OnnxGraphBuilder()
    raw_inputs = add_raw_inputs(graph, model_file.schema)
    weights, members = zip(*model_file.list_members(), strict=True)
    outputs = [_add_member(graph, member, raw_inputs) for member in members]
    logits, anomaly_scores = outputs[0]
    if is_blend(model_file.parameters):
        logits = graph.Sum(
            *(
                graph.Mul(terms, float(weight))
                for weight, (terms, _) in zip(weights, outputs, strict=True)
            )
        )
    if (offsets := get_logit_offsets(model_file)) is not None:
        logits = graph.Add(logits, offsets)
    _add_prediction_outputs(graph, model_file, logits, anomaly_scores)
    graph.add_output("logits", logits, TensorProto.FLOAT, len(model_file.labels.classes))
    axis_names = {
        "numbers": model_file.schema.numeric_columns,
        "categories": model_file.schema.vocabularies,
        "classes": model_file.labels.classes,
    }
    return graph.build_model({key: json.dumps(list(names)) for key, names in axis_names.items()})


def _add_member(
    graph: OnnxGraphBuilder, model_file: ModelFile, raw_inputs: GraphInputs
) -> tuple[TensorName, TensorName | None]:
    """Add the encoder and the network of a model that is not a blend."""
    exporter_path = get_architecture(model_file.parameters).onnx_exporter
    if exporter_path is None:
        raise InputError(
            f"The architecture {model_file.parameters.metadata['architecture']!r} has no ONNX "
            "exporter. Score with `vedette predict`, or export another --model.",
            ErrorCode.UNSUPPORTED_MODEL,
        )
    export_network: NetworkExporter = resolve_name(exporter_path)
    return export_network(graph, model_file, add_encoder(graph, model_file.encoder, raw_inputs))


def _add_prediction_outputs(
    graph: OnnxGraphBuilder,
    model_file: ModelFile,
    logits: TensorName,
    anomaly_scores: TensorName | None,
) -> None:
    classes = np.array(model_file.labels.classes, object)

    def add_prediction(index: TensorName) -> None:
        graph.add_output("prediction", graph.Gather(classes, index), TensorProto.STRING)

    if "calibration" not in model_file.extra_sections:
        add_prediction(graph.ArgMax(logits, axis=1, keepdims=0))
        return
    calibration = Calibration.from_section(model_file.extra_sections["calibration"])
    attack_logits = graph.Gather(logits, np.arange(1, len(classes)), axis=1)
    normal_logits = graph.Gather(logits, 0, axis=1)
    log_odds = graph.Sub(graph.ReduceLogSumExp(attack_logits, [1], keepdims=0), normal_logits)
    anomaly_scores = anomaly_scores or graph.ConstantOfShape(graph.Shape(log_odds))
    score, classifier_evidence, anomaly_evidence = _add_fusion(
        graph, calibration.fusion, log_odds, anomaly_scores
    )
    alert = graph.Greater(score, calibration.threshold)
    is_novel = graph.And(
        graph.Less(log_odds, 0.0), graph.Greater(anomaly_evidence, classifier_evidence)
    )
    add_prediction(
        graph.Where(alert, graph.Add(graph.ArgMax(attack_logits, axis=1, keepdims=0), 1), 0)
    )
    graph.add_output("score", score, TensorProto.FLOAT)
    graph.add_output("alert", alert, TensorProto.BOOL)
    graph.add_output("novel", graph.And(alert, is_novel), TensorProto.BOOL)


def _add_fusion(
    graph: OnnxGraphBuilder, fusion: Fusion, log_odds: TensorName, anomaly_scores: TensorName
) -> tuple[TensorName, TensorName, TensorName]:
    """Return the fused score, the classifier's evidence and the anomaly detector's evidence."""
    if isinstance(fusion, BlendFusion):
        error = graph.Div(graph.Sub(anomaly_scores, fusion.error_mean), fusion.error_std)
        classifier_evidence = graph.Mul(graph.Sigmoid(log_odds), 1.0 - fusion.beta)
        anomaly_evidence = graph.Mul(graph.Sigmoid(error), float(fusion.beta))
        return (
            graph.Add(classifier_evidence, anomaly_evidence),
            classifier_evidence,
            anomaly_evidence,
        )
    classifier_evidence = _add_negative_log_p(graph, log_odds, fusion.attack_log_odds_tail)
    anomaly_evidence = _add_negative_log_p(graph, anomaly_scores, fusion.anomaly_score_tail)
    anomaly_evidence = graph.Mul(anomaly_evidence, float(fusion.anomaly_weight))
    evidence = graph.Add(classifier_evidence, anomaly_evidence)
    return (
        graph.Div(evidence, graph.Add(evidence, HALF_SCORE_EVIDENCE)),
        classifier_evidence,
        anomaly_evidence,
    )


def _add_negative_log_p(graph: OnnxGraphBuilder, signal: TensorName, tail: Array) -> TensorName:
    """Interpolate `signal` in `tail`, as the sum of each segment's clipped rise from 0."""
    runs, rises = np.diff(tail)
    fractions = graph.Div(graph.Sub(graph.Unsqueeze(signal, [1]), tail[0, :-1]), runs)
    return graph.MatMul(graph.Clip(fractions, 0.0, 1.0), rises)
