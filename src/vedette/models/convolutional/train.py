"""PyTorch definitions and options of InceptionTime and the attention CNN."""

from itertools import pairwise
from typing import ClassVar, Literal, cast

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from vedette.features.encoders import ScalingMethod, SequenceEncoder
from vedette.features.schema import Schema
from vedette.features.statistics import NumericDistributions
from vedette.federation.algorithms.batch_norm_layer import FederatedBatchNorm
from vedette.federation.algorithms.neural_model import NeuralModel
from vedette.federation.algorithms.permutation import AxisGroups, GroupWidths, PermutationSpec
from vedette.federation.model_family import ModelSpec
from vedette.models.convolutional.attention import apply_multi_head_attention, pool_to_length
from vedette.models.convolutional.functional import (
    convolve_sequence,
    convolve_with_step_biases,
    max_pool,
)
from vedette.models.onnx.train import TracedNetwork

INCEPTION_FILTER_COUNT = 32
INCEPTION_KERNEL_SIZES = (40, 20, 10)
INCEPTION_CHANNEL_COUNT = INCEPTION_FILTER_COUNT * (len(INCEPTION_KERNEL_SIZES) + 1)
MODULES_PER_SHORTCUT = 3

BRANCH_NAMES = ("query", "key", "value")
BRANCH_FILTER_COUNTS = (32, 16, 8)
BRANCH_KERNEL_SIZES = (3, 5, 7)
ATTENTION_HEAD_COUNT = 4
ATTENTION_HEAD_WIDTH = 8
ATTENTION_OUTPUT_WIDTH = 16
MAX_KEY_COUNT = 128
"""The paper's table has 61 columns, so its keys are never pooled."""

_MIN_IMAGE_WIDTH = 4
"""ONNX Runtime's convolutions are slow on a batch of fewer rows."""


class InceptionModule(nn.Module):
    """A bottleneck followed by three wide convolutions, in parallel with a max pooling branch."""

    def __init__(
        self, input_channel_count: int, bottleneck_kernel_size: int, pool_size: int
    ) -> None:
        super().__init__()
        self.pool_size = pool_size
        # A single input channel needs no bottleneck.
        self.bottleneck = (
            _create_kernel(INCEPTION_FILTER_COUNT, input_channel_count, bottleneck_kernel_size)
            if input_channel_count > 1
            else None
        )
        bottleneck_width = min(input_channel_count, INCEPTION_FILTER_COUNT)
        self.wide = nn.ParameterList(
            _create_kernel(INCEPTION_FILTER_COUNT, bottleneck_width, width)
            for width in INCEPTION_KERNEL_SIZES
        )
        self.after_pool = _create_kernel(
            INCEPTION_FILTER_COUNT, input_channel_count, bottleneck_kernel_size
        )
        self.norm = FederatedBatchNorm(INCEPTION_CHANNEL_COUNT)

    def forward(self, values: Tensor) -> Tensor:
        bottleneck_output = (
            values if self.bottleneck is None else convolve_sequence(values, [self.bottleneck])
        )
        pooled = convolve_sequence(max_pool(values, self.pool_size), [self.after_pool])
        convolved = convolve_sequence(bottleneck_output, list(self.wide))
        normalized: Tensor = self.norm(torch.cat([convolved, pooled], dim=2))
        return normalized.relu()


class ResidualShortcut(nn.Module):
    def __init__(self, input_channel_count: int) -> None:
        super().__init__()
        self.kernel = _create_kernel(INCEPTION_CHANNEL_COUNT, input_channel_count, 1)
        self.norm = FederatedBatchNorm(INCEPTION_CHANNEL_COUNT)

    def forward(self, residual: Tensor, values: Tensor) -> Tensor:
        return torch.relu_(self.norm(convolve_sequence(residual, [self.kernel])) + values)


class InceptionTime(TracedNetwork):
    """The network of Ismail Fawaz et al. (2020), on [length, batch, channels] tensors."""

    def __init__(
        self,
        class_count: int,
        depth: int,
        bottleneck_kernel_size: int,
        pool_size: int,
        sequence_length: int,
    ) -> None:
        super().__init__(sequence_length)
        channel_counts = [1] + [INCEPTION_CHANNEL_COUNT] * (depth - 1)
        self.blocks = nn.ModuleList(
            InceptionModule(channel_count, bottleneck_kernel_size, pool_size)
            for channel_count in channel_counts
        )
        shortcut_count = depth // MODULES_PER_SHORTCUT
        shortcut_channel_counts = channel_counts[::MODULES_PER_SHORTCUT][:shortcut_count]
        self.shortcuts = nn.ModuleList(map(ResidualShortcut, shortcut_channel_counts))
        self.classifier = nn.Linear(INCEPTION_CHANNEL_COUNT, class_count)

    def forward(self, numbers: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        values = residual = numbers.T.unsqueeze(2)
        for block_number, block in enumerate(self.blocks, 1):
            values = block(values)
            if block_number % MODULES_PER_SHORTCUT == 0:
                shortcut = self.shortcuts[block_number // MODULES_PER_SHORTCUT - 1]
                values = residual = shortcut(residual, values)
        return self.classifier(values.sum(dim=0) / len(values)), numbers.new_zeros(numbers.shape[0])

    def get_permutation_spec(self) -> PermutationSpec:
        stages: list[GroupWidths] = []
        axes: dict[str, tuple[AxisGroups, AxisGroups]] = {}
        input_groups: AxisGroups = ()
        residual_groups = input_groups
        for index in range(len(self.blocks)):
            block = f"blocks.{index}"
            bottleneck_groups = input_groups
            if index:
                bottleneck_groups = [f"{block}.bottleneck"]
                stages.append(dict.fromkeys(bottleneck_groups, INCEPTION_FILTER_COUNT))
                axes[f"{block}.bottleneck"] = bottleneck_groups, input_groups
            sources = {
                f"{block}.wide.{branch_index}": bottleneck_groups
                for branch_index in range(len(INCEPTION_KERNEL_SIZES))
            }
            sources[f"{block}.after_pool"] = input_groups
            stages.append(dict.fromkeys(sources, INCEPTION_FILTER_COUNT))
            axes |= {name: ([name], source) for name, source in sources.items()}
            input_groups = list(sources)
            norms = [f"{block}.norm"]
            if (index + 1) % MODULES_PER_SHORTCUT == 0:
                shortcut = f"shortcuts.{index // MODULES_PER_SHORTCUT}"
                axes[f"{shortcut}.kernel"] = input_groups, residual_groups
                residual_groups = input_groups
                norms.append(f"{shortcut}.norm")
            for norm in norms:
                names = self.get_submodule(norm).named_parameters(prefix=norm)
                axes |= {name: (input_groups, ()) for name, _ in names}
        return PermutationSpec(
            stages, axes | {"classifier.weight": ((), input_groups), "classifier.bias": ((), ())}
        )


class ConvolutionBranch(nn.Module):
    def __init__(self, sequence_length: int) -> None:
        super().__init__()
        sizes = zip(pairwise([1, *BRANCH_FILTER_COUNTS]), BRANCH_KERNEL_SIZES, strict=True)
        self.kernels = nn.ParameterList(
            _create_normal_parameter((output_count, input_count, width), input_count * width, 2)
            for (input_count, output_count), width in sizes
        )
        later_biases = (
            nn.Parameter(torch.full((filter_count, 1), 0.1))
            for filter_count in BRANCH_FILTER_COUNTS[1:]
        )
        self.biases = nn.ParameterList(
            [_create_normal_parameter((BRANCH_FILTER_COUNTS[0], sequence_length), 1), *later_biases]
        )
        self.heads = _create_normal_parameter(
            (ATTENTION_HEAD_COUNT, BRANCH_FILTER_COUNTS[-1], ATTENTION_HEAD_WIDTH),
            BRANCH_FILTER_COUNTS[-1],
        )

    def forward(self, numbers: Tensor) -> Tensor:
        """Return [batch, channels, length].

        The batch is one image with a column for each row, so that its contiguous axis needs no
        padding. Both runtimes are fastest on that.
        """
        (first_kernel, *kernels), (step_biases, *biases) = self.kernels, self.biases
        values = convolve_with_step_biases(numbers.T, first_kernel, step_biases)
        image = nn.functional.silu(values).unsqueeze(0).permute(0, 3, 1, 2)
        for kernel, bias in zip(kernels, biases, strict=True):
            padding = int(kernel.shape[2]) // 2, 0
            image = nn.functional.conv2d(image, kernel[..., None], bias.flatten(), padding=padding)
            image = nn.functional.silu(image)
        return image.squeeze(0).permute(2, 0, 1)


class AttentionCnn(TracedNetwork):
    """Multi-head self-attention whose queries, keys and values come from three CNN branches."""

    def __init__(
        self, class_count: int, sequence_length: int, max_key_count: int = MAX_KEY_COUNT
    ) -> None:
        super().__init__(sequence_length)
        self.max_key_count = max_key_count
        if max_key_count:  # Without pooling, one row's attention matrix can fill the memory.
            self.inference_batch_size = max(self.inference_batch_size, _MIN_IMAGE_WIDTH)
        self.branches = nn.ModuleDict(
            {branch_name: ConvolutionBranch(sequence_length) for branch_name in BRANCH_NAMES}
        )
        self.mixer = _create_normal_parameter(
            (ATTENTION_OUTPUT_WIDTH, ATTENTION_HEAD_COUNT, ATTENTION_HEAD_WIDTH),
            ATTENTION_HEAD_COUNT * ATTENTION_HEAD_WIDTH,
        )
        self.classifier = nn.Parameter(
            torch.zeros(
                class_count, BRANCH_FILTER_COUNTS[-1] + ATTENTION_OUTPUT_WIDTH, sequence_length
            )
        )
        self.bias = nn.Parameter(torch.zeros(class_count))

    def forward(self, numbers: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys, values = (branch(numbers) for branch in self.branches.values())
        pooled = [pool_to_length(features, self.max_key_count) for features in (keys, values)]
        heads = [cast(Tensor, branch.heads) for branch in self.branches.values()]
        attended = apply_multi_head_attention([queries, *pooled], heads, self.mixer)
        steps = torch.cat([values, nn.functional.silu(attended)], dim=1)
        logits = nn.functional.linear(steps.flatten(1), self.classifier.flatten(1), self.bias)
        return logits, numbers.new_zeros(numbers.shape[0])

    def get_permutation_spec(self) -> PermutationSpec:
        """Treat a head as one unit: its queries, keys and values are permuted together."""
        stages: list[GroupWidths] = [
            {f"{branch_name}.{index}": filter_count for branch_name in BRANCH_NAMES}
            for index, filter_count in enumerate(BRANCH_FILTER_COUNTS)
        ]
        axes: dict[str, tuple[AxisGroups, AxisGroups]] = {}
        for branch_name in BRANCH_NAMES:
            input_groups: AxisGroups = ()
            for index in range(len(BRANCH_FILTER_COUNTS)):
                output_groups = [f"{branch_name}.{index}"]
                axes[f"branches.{branch_name}.kernels.{index}"] = output_groups, input_groups
                axes[f"branches.{branch_name}.biases.{index}"] = output_groups, ()
                input_groups = output_groups
            axes[f"branches.{branch_name}.heads"] = ["heads"], input_groups
        axes["mixer"] = ["mixed"], ["heads"]
        axes |= {"classifier": ((), [*input_groups, "mixed"]), "bias": ((), ())}
        return PermutationSpec(
            [*stages, {"heads": ATTENTION_HEAD_COUNT}, {"mixed": ATTENTION_OUTPUT_WIDTH}], axes
        )


class SequenceModel(NeuralModel):
    """A model that treats a row's columns as a sequence."""

    supports_fedma = True

    scaling: ScalingMethod = "quantile"
    """The method that scales each numeric column."""

    def create_encoder(
        self, schema: Schema, distributions: NumericDistributions, has_normal: bool
    ) -> SequenceEncoder:
        return SequenceEncoder.from_distributions(schema, distributions, self.scaling)


class InceptionModel(SequenceModel):
    """InceptionTime: residual modules of parallel convolutions over the columns."""

    # A row is expensive, and more rounds of fewer rows reach a given accuracy sooner.
    tuned_defaults: ClassVar = {
        "fair": {
            "fair": {"rounds": 300, "batch_size": 192, "validate_every": 50},
            "inception": {"batch_norm_share": 0.8},
        }
    }

    depth: Literal[4, 6] = 4
    """The number of Inception modules."""

    narrow_width: int = Field(1, ge=1, le=40)
    """The kernel size of the bottleneck and of the pooling branch. The paper's text gives 10."""

    pool_width: int = Field(3, ge=1, le=40)
    """The window size of the max pooling. The paper's text gives 20."""

    batch_norm_share: float = Field(InceptionTime.batch_norm_round_fraction, gt=0, le=1)
    """The fraction of the rounds before batch normalization is frozen. Under `fair`, 0.8."""

    def create_network(self, spec: ModelSpec) -> InceptionTime:
        class_count = len(spec.class_row_counts)
        length = len(spec.model_file.schema.columns)
        network = InceptionTime(class_count, self.depth, self.narrow_width, self.pool_width, length)
        network.batch_norm_round_fraction = self.batch_norm_share
        return network


class AttentionCnnModel(SequenceModel):
    """Three convolutional branches with multi-head self-attention over the columns."""

    max_keys: NonNegativeInt = MAX_KEY_COUNT
    """With more columns, adjacent keys and values are averaged down to this many. 0 is no limit."""

    def create_network(self, spec: ModelSpec) -> AttentionCnn:
        length = len(spec.model_file.schema.columns)
        return AttentionCnn(len(spec.class_row_counts), length, self.max_keys)


def _create_kernel(output_count: int, input_count: int, width: int) -> nn.Parameter:
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(output_count, input_count, width)))


def _create_normal_parameter(
    shape: tuple[int, ...], fan_in: int, gain: float = 1.0
) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * (gain / fan_in) ** 0.5)
