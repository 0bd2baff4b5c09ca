"""ONNX nodes that encode raw columns as network inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from vedette.features.encoders import Encoder, LogScaler, PiecewiseLinearEncoder, SequenceEncoder
from vedette.features.schema import (
    TRAILING_PUNCTUATION,
    Schema,
    index_normalized_categories,
    normalize_category,
)
from vedette.io.normalization import MISSING_VALUE_TOKENS
from vedette.kernels.int8.linear import INT8_MAX
from vedette.models.export.graph import OnnxGraphBuilder, TensorName


class GraphInputs(NamedTuple):
    numeric_features: TensorName | None
    """float32 [rows, columns], or None where there are no such columns."""

    category_codes: list[TensorName]
    """int64 [rows] for each categorical column."""


def add_raw_inputs(graph: OnnxGraphBuilder, schema: Schema) -> GraphInputs:
    """Declare the graph's inputs, and add the category lookup."""
    numeric_features = None
    codes = []
    if schema.numeric_columns:
        numeric_features = graph.add_input(
            "numbers", TensorProto.FLOAT, len(schema.numeric_columns)
        )
    if schema.vocabularies:
        strings = graph.add_input("categories", TensorProto.STRING, len(schema.vocabularies))
        codes = [
            _add_category_lookup(graph, graph.Gather(strings, index, axis=1), vocabulary)
            for index, vocabulary in enumerate(schema.vocabularies.values())
        ]
    return GraphInputs(numeric_features, codes)


def add_encoder(graph: OnnxGraphBuilder, encoder: Encoder, raw_inputs: GraphInputs) -> GraphInputs:
    """Add `encoder` to the graph, and return its outputs."""
    numeric_features, codes = raw_inputs
    if isinstance(encoder, PiecewiseLinearEncoder):
        return GraphInputs(_add_piecewise_linear_encoder(graph, encoder, raw_inputs), [])
    if isinstance(encoder, SequenceEncoder):
        return GraphInputs(_add_sequence_encoder(graph, encoder, raw_inputs), [])
    if numeric_features and isinstance(encoder, LogScaler):
        numeric_features = _add_log_scaler(graph, encoder, numeric_features)
    return GraphInputs(numeric_features, codes)


def _add_category_lookup(
    graph: OnnxGraphBuilder, strings: TensorName, vocabulary: Sequence[str]
) -> TensorName:
    def add_label_encoder(strings: TensorName, table: dict[str, int], default: int) -> TensorName:

        return graph.LabelEncoder(
            strings,
            keys_strings=list(table),
            values_int64s=list(table.values()),
            default_int64=default,
        )

    codes = {value: code for code, value in enumerate(vocabulary, 1)}
    aliases = {
        alias: code for value, code in codes.items() for alias in _list_lowercased_aliases(value)
    }
    normalized_codes = index_normalized_categories(vocabulary)
    variants = {
        stem + suffix: code
        for value, code in codes.items()
        if (normalized := normalize_category(value)) in normalized_codes
        for stem in (normalized, value.rstrip(TRAILING_PUNCTUATION))
        for suffix in ("", *TRAILING_PUNCTUATION)
    }
    # Only the "C" locale is installed on every machine.
    lowered = graph.StringNormalizer(strings, case_change_action="LOWER", locale="C")
    category_codes = add_label_encoder(lowered, variants | aliases | codes, default=0)
    missing_codes = add_label_encoder(
        strings, dict.fromkeys(sorted(MISSING_VALUE_TOKENS), codes.get("", 0)), default=-1
    )
    return graph.Where(graph.Less(missing_codes, 0), category_codes, missing_codes)


def _list_lowercased_aliases(value: str) -> list[str]:
    """Return the other spellings of `value`, as they are after ASCII lowercasing."""
    case_variants = [
        variant.encode().lower().decode() for variant in (value.upper(), value.title())
    ]
    return [*case_variants, f"{value}.0"] if value.removeprefix("-").isdigit() else case_variants


def _add_piecewise_linear_encoder(
    graph: OnnxGraphBuilder, encoder: PiecewiseLinearEncoder, raw_inputs: GraphInputs
) -> TensorName:
    """Return the encoder's output divided by `INT8_MAX`."""
    columns, starts, slopes = encoder.segments
    parts = []
    if raw_inputs.numeric_features:
        is_missing = graph.IsNaN(raw_inputs.numeric_features)
        values = graph.Gather(
            graph.Where(is_missing, encoder.fill_values, raw_inputs.numeric_features),
            columns,
            axis=1,
        )
        quantized = graph.Clip(graph.Mul(graph.Sub(values, starts), slopes), 0.0, float(INT8_MAX))
        parts.append(graph.Div(graph.Round(quantized), float(INT8_MAX)))
        parts.append(
            graph.cast_to_float(graph.Gather(is_missing, encoder.missing_indicator_columns, axis=1))
        )
    for codes, size in zip(raw_inputs.category_codes, encoder.vocabulary_sizes, strict=True):
        parts.append(graph.cast_to_float(graph.Equal(graph.Unsqueeze(codes, [1]), np.arange(size))))
    used_width = (
        len(starts) + len(encoder.missing_indicator_columns) + int(encoder.vocabulary_sizes.sum())
    )
    return graph.Pad(graph.Concat(*parts, axis=1), [0, 0, 0, encoder.width - used_width])


def _add_sequence_encoder(
    graph: OnnxGraphBuilder, encoder: SequenceEncoder, raw_inputs: GraphInputs
) -> TensorName:
    """Compute `np.interp` for all columns, as the sum of each segment's clipped rise."""
    shape = len(encoder.missing_outputs), max(encoder.knot_counts.max() - 1, 1)
    starts = np.zeros(shape)
    runs = np.ones(shape)
    rises = np.zeros(shape)
    for index, (knots, heights) in enumerate(encoder.curves):
        segments = index, slice(len(knots) - 1)
        starts[segments] = knots[:-1]
        runs[segments] = np.diff(knots)
        rises[segments] = np.diff(heights)
    codes = [
        graph.cast_to_float(graph.Unsqueeze(column_codes, [1]))
        for column_codes in raw_inputs.category_codes
    ]
    values = graph.Concat(*filter(None, [raw_inputs.numeric_features, *codes]), axis=1)
    fractions = graph.Clip(
        graph.Div(graph.Sub(graph.Unsqueeze(values, [2]), starts), runs), 0.0, 1.0
    )
    total_rises = graph.ReduceSum(graph.Mul(fractions, rises), [2], keepdims=0)
    first_heights = [heights[0] for _, heights in encoder.curves]
    return graph.Where(
        graph.IsNaN(values), encoder.missing_outputs, graph.Add(total_rises, first_heights)
    )


def _add_log_scaler(
    graph: OnnxGraphBuilder, encoder: LogScaler, numeric_features: TensorName
) -> TensorName:
    signed_logs = graph.Mul(
        graph.Sign(numeric_features), graph.Log(graph.Add(graph.Abs(numeric_features), 1.0))
    )
    scaled = graph.Div(graph.Sub(signed_logs, encoder.means), encoder.standard_deviations)
    lower_bounds, upper_bounds = encoder.bounds
    return graph.Min(
        graph.Max(graph.Where(graph.IsNaN(numeric_features), 0.0, scaled), lower_bounds),
        upper_bounds,
    )
