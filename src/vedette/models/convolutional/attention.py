"""Multi-head self-attention on [batch, channels, length] features, with a fused CPU kernel.

The heads' projections are folded into the queries and the output, so all heads share one set of
keys and values, and their queries are concatenated.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vedette.kernels.activations import exp_negative
from vedette.kernels.jit import kernel, subroutine
from vedette.kernels.simd import (
    allocate_aligned,
    create_vector_loader,
    fma,
    maximum,
    minimum,
    reduce_sum,
    store_vector,
)
from vedette.models.onnx.train import is_tracing
from vedette.section import Array

_MAX_EXPLICIT_KEY_COUNT = 128
"""Above this key count, the attention matrix takes too much memory to store."""

_MAX_SCORE_GAP = 32.0
"""Bounds the weights from below, since subnormal numbers are slow."""

_BLOCK_QUERY_COUNT = 32
_load_block = create_vector_loader(_BLOCK_QUERY_COUNT)


def apply_multi_head_attention(
    features: Sequence[Tensor], head_projections: Sequence[Tensor], output_projection: Tensor
) -> Tensor:
    """Return attention over the query, key and value branches, as [batch, outputs, queries].

    Each branch has `features` [batch, channels, length] and `head_projections` [heads, channels,
    head width]. `output_projection` is [outputs, heads, head width].
    """
    queries, keys, values = features
    to_query, to_key, to_value = head_projections
    head_count, channel_count, width = map(int, to_key.shape)
    length = int(queries.shape[2])
    query_key = (to_key @ to_query.transpose(1, 2)).transpose(0, 1).flatten(0, 1) / width**0.5
    value_output = (to_value @ output_projection.permute(1, 2, 0)).permute(2, 1, 0).flatten(1)
    queries = _multiply_batched(query_key, queries).view(-1, channel_count, head_count * length)
    attended = _compute_attention(queries, keys, values)
    return _multiply_batched(value_output, attended.reshape(-1, int(value_output.shape[1]), length))


def pool_to_length(features: Tensor, max_length: int) -> Tensor:
    """Average runs of adjacent steps, so that at most `max_length` remain. 0 is no limit."""
    length = int(features.shape[2])
    if not 0 < max_length < length:
        return features
    pool_size = math.ceil(length / max_length)
    return nn.functional.avg_pool1d(features, pool_size, ceil_mode=True, count_include_pad=False)


def _compute_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Return `values @ softmax(keys.mT @ queries)`, with the softmax over the keys."""
    if not is_tracing():
        if keys.shape[2] > _MAX_EXPLICIT_KEY_COUNT:
            query, key, value = (part.mT[:, None].contiguous() for part in (queries, keys, values))
            return nn.functional.scaled_dot_product_attention(query, key, value, scale=1.0)[:, 0].mT
        if queries.is_cpu and queries.dtype == torch.float32:
            query_count = queries.shape[2]
            padded = nn.functional.pad(queries, (0, -query_count % _BLOCK_QUERY_COUNT))
            attended: Tensor = _CpuAttention.apply(padded, keys, values)
            return attended[..., :query_count]
    # ONNX Runtime's softmax is fastest along the last axis.
    return values @ (queries.transpose(1, 2) @ keys).softmax(dim=2).transpose(1, 2)


def _multiply_batched(matrix: Tensor, features: Tensor) -> Tensor:
    """Return `matrix @ features`, without the two transposes that PyTorch would make."""
    return torch.bmm(matrix.expand(features.shape[0], -1, -1), features)


class _CpuAttention(torch.autograd.Function):
    """Holds one row's attention matrix at a time, in cache, and recomputes it for the gradient.

    The query count must be a multiple of `_BLOCK_QUERY_COUNT`.
    """

    @staticmethod
    def forward(context: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        context.save_for_backward(queries, keys, values)
        attended = values.new_empty(*values.shape[:2], queries.shape[2])
        _attention_forward(*map(_to_numpy, (queries, keys, values, attended)))
        return attended

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        inputs = context.saved_tensors
        input_gradients = tuple(tensor.new_empty(tensor.shape) for tensor in inputs)
        _attention_backward(*map(_to_numpy, (*inputs, gradient, *input_gradients)))
        return input_gradients


def _to_numpy(tensor: Tensor) -> Array:
    return tensor.detach().contiguous().numpy()


@kernel
def _attention_forward(queries: Array, keys: Array, values: Array, attended: Array) -> None:
    weights = allocate_aligned((keys.shape[2], queries.shape[2]), np.float32)
    for row in range(len(queries)):
        _compute_attention_weights(queries[row], keys[row], weights)
        _multiply(values[row], weights, attended[row])


@kernel
def _attention_backward(
    queries: Array,
    keys: Array,
    values: Array,
    gradient: Array,
    query_gradient: Array,
    key_gradient: Array,
    value_gradient: Array,
) -> None:
    weights = allocate_aligned((keys.shape[2], queries.shape[2]), np.float32)
    score_gradient = allocate_aligned(weights.shape, np.float32)
    for row in range(len(queries)):
        _compute_attention_weights(queries[row], keys[row], weights)
        _multiply_transposed(gradient[row], weights, value_gradient[row])
        _multiply(values[row].T, gradient[row], score_gradient)
        _backpropagate_softmax(weights, score_gradient)
        _multiply(keys[row], score_gradient, query_gradient[row])
        _multiply_transposed(queries[row], score_gradient, key_gradient[row])


@subroutine
def _compute_attention_weights(queries: Array, keys: Array, weights: Array) -> None:
    """Set `weights` [keys, queries] to the softmax of `keys.T @ queries` over the keys."""
    _multiply(keys.T, queries, weights)
    for offset in range(0, weights.shape[1], _BLOCK_QUERY_COUNT):
        max_score = _load_block(weights, 0, offset)
        for key in range(1, len(weights)):
            max_score = maximum(_load_block(weights, key, offset), max_score)
        total = max_score * 0.0
        for key in range(len(weights)):
            gap = minimum(max_score - _load_block(weights, key, offset), _MAX_SCORE_GAP)
            # The approximation is more accurate on half the range, and its errors add over keys.
            root = exp_negative(gap * 0.5)
            weight = root * root
            store_vector(weight, weights, key, offset)
            total += weight
        scale = 1.0 / total
        for key in range(len(weights)):
            store_vector(_load_block(weights, key, offset) * scale, weights, key, offset)


@subroutine
def _backpropagate_softmax(weights: Array, gradient: Array) -> None:
    """Replace the `gradient` of `weights` by that of the scores."""
    for offset in range(0, weights.shape[1], _BLOCK_QUERY_COUNT):
        mean = _load_block(weights, 0, offset) * _load_block(gradient, 0, offset)
        for key in range(1, len(weights)):
            mean = fma(_load_block(weights, key, offset), _load_block(gradient, key, offset), mean)
        for key in range(len(weights)):
            centered = _load_block(gradient, key, offset) - mean
            store_vector(_load_block(weights, key, offset) * centered, gradient, key, offset)


@subroutine
def _multiply(left: Array, right: Array, out: Array) -> None:
    """Set `out = left @ right`."""
    for offset in range(0, right.shape[1], _BLOCK_QUERY_COUNT):
        for row in range(len(left)):
            total = _load_block(right, 0, offset) * left[row, 0]
            for inner in range(1, len(right)):
                total = fma(_load_block(right, inner, offset), left[row, inner], total)
            store_vector(total, out, row, offset)


@subroutine
def _multiply_transposed(left: Array, right: Array, out: Array) -> None:
    """Set `out = left @ right.T`."""
    for column in range(len(right)):
        for row in range(len(left)):
            total = _load_block(left, row, 0) * _load_block(right, column, 0)
            for offset in range(_BLOCK_QUERY_COUNT, left.shape[1], _BLOCK_QUERY_COUNT):
                block = _load_block(right, column, offset)
                total = fma(_load_block(left, row, offset), block, total)
            out[row, column] = reduce_sum(total)
