"""Convolution and max pooling operators for the convolutional networks.

Sequences are [length, batch, channels]. A wide convolution is three matrix products in a Fourier
basis.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vedette.kernels.jit import kernel, subroutine
from vedette.models.onnx.train import is_tracing
from vedette.section import Array

_MAX_UNTILED_LENGTH = 128
"""A transform's cost is quadratic in its length, so longer sequences are tiled."""

_TILE_LENGTH = 64
_MAX_DIRECT_TAP_COUNT = 64


class FourierBasis(NamedTuple):
    forward_transform: Tensor
    """[2 x frequencies x 2, input steps]: a signal's spectrum, and that spectrum times i."""

    kernel_transform: Tensor
    """[2 x frequencies, width]: the real and imaginary response to each tap of a kernel."""

    inverse_transform: Tensor
    """[output steps, frequencies x 2]."""


def convolve_sequence(values: Tensor, kernels: Sequence[Tensor]) -> Tensor:
    """Concatenate `conv1d(padding="same")` with each [outputs, inputs, width] kernel."""
    # Sizes converted to int are constants in a traced graph.
    length = len(values)
    channel_count = int(values.shape[2])
    width = max(int(weight.shape[2]) for weight in kernels)
    weight = torch.cat([_pad_kernel(weight, width) for weight in kernels])
    if width == 1:
        return values @ weight.flatten(1).T
    if width * channel_count <= _MAX_DIRECT_TAP_COUNT:
        windows = _extract_windows(values, width, 1).permute(1, 2, 3, 0).flatten(2)
        return windows @ weight.flatten(1).T
    if length <= _MAX_UNTILED_LENGTH:
        return _convolve_in_frequency_domain(values, weight, range(length), range(length))
    tiles = _extract_windows(values, width, _TILE_LENGTH)
    input_steps = range(-((width - 1) // 2), _TILE_LENGTH + width // 2)
    filtered = _convolve_in_frequency_domain(
        tiles.flatten(1, 2), weight, input_steps, range(_TILE_LENGTH)
    )
    by_tile = filtered.view(_TILE_LENGTH, int(tiles.shape[1]), -1, len(weight))
    return by_tile.transpose(0, 1).flatten(0, 1)[:length]


def convolve_with_step_biases(values: Tensor, weight: Tensor, biases: Tensor) -> Tensor:
    """Convolve one channel, [length, batch], and add `biases` [outputs, length].

    Each step's bias is the weight of a constant input, which saves a pass over the outputs.
    """
    length, width = int(biases.shape[1]), int(weight.shape[2])
    padded = nn.functional.pad(values, (0, 0, (width - 1) // 2, width // 2))
    taps = [padded[start : start + length] for start in range(width)]
    step_weights = torch.cat([weight.flatten(1).T.expand(length, -1, -1), biases.T[:, None]], dim=1)
    return torch.stack([*taps, torch.ones_like(values)], dim=2) @ step_weights


def max_pool(values: Tensor, pool_size: int) -> Tensor:
    """Return the maximum over `pool_size` steps, with stride 1 and "same" padding."""
    if values.is_cpu and not is_tracing():
        pooled: Tensor = _CpuMaxPool.apply(values, pool_size)
        return pooled
    return max_pool_by_shifts(values, pool_size)


def max_pool_by_shifts(values: Tensor, pool_size: int) -> Tensor:
    """`max_pool` for a GPU or a traced graph. On a CPU, its gradient is too slow."""
    steps = torch.arange(len(values), device=values.device)
    shifts = (shift for shift in range(-((pool_size - 1) // 2), pool_size // 2 + 1) if shift)
    shifted = (
        values.index_select(0, (steps + shift).clamp(0, len(values) - 1)) for shift in shifts
    )
    return reduce(torch.maximum, shifted, values)


def _create_basis(
    input_steps: range, output_steps: range, width: int, dtype: torch.dtype, device: torch.device
) -> FourierBasis:
    """Return the DFT matrices of the input and the kernel, and the inverse for the output."""
    # Zero-pad so that no tap wraps around onto the signal.
    point_count = output_steps.stop + width // 2 - input_steps.start
    frequencies = torch.arange(point_count // 2 + 1, device=device).view(-1, 1, 1)

    def create_waves(steps: range, quarter_turns: int = 0) -> Tensor:
        """Return i^quarter_turns exp(-2πi f t / point_count), as [frequencies, 2, steps]."""
        times = torch.arange(steps.start, steps.stop, steps.step, device=device)
        phases = torch.tensor([[quarter_turns + 1], [quarter_turns]], device=device) * point_count
        quarters = (phases - 4 * frequencies * times) % (4 * point_count)
        return torch.sin(quarters.to(dtype) * (math.pi / 2 / point_count))

    # Mirrored frequencies are omitted, so the others count twice.
    multiplicities = 1 + (2 * frequencies % point_count).sign()
    return FourierBasis(
        torch.cat([create_waves(input_steps), create_waves(input_steps, 1)]).flatten(0, 1),
        create_waves(range((width - 1) // 2, -(width // 2) - 1, -1)).transpose(0, 1).flatten(0, 1),
        (create_waves(output_steps) * multiplicities.to(dtype) / point_count)
        .flatten(0, 1)
        .T.contiguous(),
    )


_get_cached_basis = lru_cache(_create_basis)


def _pad_kernel(weight: Tensor, width: int) -> Tensor:
    kernel_width = int(weight.shape[2])
    padding = (width - 1) // 2 - (kernel_width - 1) // 2, width // 2 - kernel_width // 2
    return nn.functional.pad(weight, padding) if kernel_width < width else weight


def _extract_windows(values: Tensor, width: int, stride: int) -> Tensor:
    """Return [steps, windows, batch, channels]: the inputs of each run of `stride` outputs."""
    starts = torch.arange(0, len(values), stride, device=values.device)
    indices = torch.arange(stride + width - 1, device=values.device)[:, None] + starts
    padding = (width - 1) // 2, width // 2 + -len(values) % stride
    windows = nn.functional.pad(values, (0, 0, 0, 0, *padding)).index_select(0, indices.flatten())
    return windows.view(len(indices), len(starts), -1, int(values.shape[2]))


def _convolve_in_frequency_domain(
    values: Tensor, weight: Tensor, input_steps: range, output_steps: range
) -> Tensor:
    output_count, channel_count, width = map(int, weight.shape)
    # A traced graph stores the basis as operators, which are far smaller than its values.
    get_basis = _create_basis if is_tracing() else _get_cached_basis
    forward_transform, kernel_transform, inverse_transform = get_basis(
        input_steps, output_steps, width, values.dtype, values.device
    )
    halves = [len(kernel_transform) // 2] * 2
    response = kernel_transform @ weight.transpose(0, 1).reshape(-1, width).T
    real, imaginary = response.view(
        len(kernel_transform), channel_count, output_count
    ).split_with_sizes(halves)
    spectra = (forward_transform @ values.flatten(1)).view(len(kernel_transform), -1, channel_count)
    spectrum, rotated_spectrum = spectra.split_with_sizes(halves)
    filtered = (spectrum @ real).baddbmm_(rotated_spectrum, imaginary)
    return (inverse_transform @ filtered.view(len(kernel_transform), -1)).view(
        len(output_steps), -1, output_count
    )


class _CpuMaxPool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, pool_size: int) -> Tensor:
        pooled = values.new_empty(values.shape)
        context.pool_size = pool_size
        context.argmax_indices = np.empty(_flatten_to_numpy(pooled).shape, np.uint8)
        _max_pool_forward(
            _flatten_to_numpy(values), pool_size, _flatten_to_numpy(pooled), context.argmax_indices
        )
        return pooled

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        input_gradient = gradient.new_empty(gradient.shape)
        _max_pool_backward(
            _flatten_to_numpy(gradient),
            context.pool_size,
            context.argmax_indices,
            _flatten_to_numpy(input_gradient),
        )
        return input_gradient, None


def _flatten_to_numpy(values: Tensor) -> Array:
    return values.detach().flatten(1).contiguous().numpy()


@kernel
def _max_pool_forward(values: Array, pool_size: int, pooled: Array, argmax_indices: Array) -> None:
    """Write each window's maximum to `pooled`, and its position to `argmax_indices`."""
    left_padding = (pool_size - 1) // 2
    for step in range(len(values)):
        center = values[step]
        maxima = pooled[step]
        argmax = argmax_indices[step]
        for index in range(len(center)):
            maxima[index] = center[index]
            argmax[index] = left_padding
        for position in range(
            max(left_padding - step, 0), min(pool_size, len(values) + left_padding - step)
        ):
            if position != left_padding:
                _update_maxima(
                    values[step + position - left_padding], np.uint8(position), maxima, argmax
                )


@subroutine
def _update_maxima(candidates: Array, position: np.uint8, maxima: Array, argmax: Array) -> None:
    # Two branch-free loops, so that LLVM vectorizes them.
    for index in range(len(candidates)):
        argmax[index] ^= (argmax[index] ^ position) & -np.int8(candidates[index] > maxima[index])
    for index in range(len(candidates)):
        maxima[index] = max(maxima[index], candidates[index])


@kernel
def _max_pool_backward(
    gradient: Array, pool_size: int, argmax_indices: Array, input_gradient: Array
) -> None:
    for step in range(len(input_gradient)):
        total = input_gradient[step]
        last = step + (pool_size - 1) // 2
        for index in range(len(total)):
            total[index] = 0
        for position in range(max(last + 1 - len(input_gradient), 0), min(pool_size, last + 1)):
            _accumulate_gradient(
                gradient[last - position],
                argmax_indices[last - position],
                np.uint8(position),
                total,
            )


@subroutine
def _accumulate_gradient(gradient: Array, argmax: Array, position: np.uint8, total: Array) -> None:
    for index in range(len(total)):
        value = gradient[index]
        total[index] += value if argmax[index] == position else np.float32(0)
