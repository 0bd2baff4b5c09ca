"""The optimized convolutional operators, compared with PyTorch's layers."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from benchmarks.peers.plain_networks import PlainAttention, PlainInception
from vedette.models.convolutional.attention import apply_multi_head_attention, pool_to_length
from vedette.models.convolutional.functional import convolve_sequence, max_pool, max_pool_by_shifts
from vedette.models.convolutional.train import AttentionCnn, InceptionTime

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def assert_outputs_and_gradients_close(actual, expected, inputs):
    """The tolerance is 1e-4 of each tensor's largest magnitude."""
    direction = torch.randn_like(expected)
    results = (
        [output, *torch.autograd.grad(output, inputs, direction)] for output in (actual, expected)
    )
    for actual_tensor, expected_tensor in zip(*results, strict=True):
        assert_close(
            actual_tensor, expected_tensor, rtol=0, atol=1e-4 * expected_tensor.abs().max().item()
        )


@given(st.integers(1, 300), st.integers(1, 9), st.lists(st.integers(1, 40), min_size=1, max_size=3))
@example(128, 8, [40, 20, 10])
@example(129, 8, [39, 2])
@example(192, 8, [40, 1])
def test_convolution_matches_conv1d(length, channels, widths):
    torch.manual_seed(0)
    values = torch.randn(length, 3, channels, requires_grad=True)
    kernels = [torch.randn(2, channels, width, requires_grad=True) for width in widths]
    reference = [
        nn.functional.conv1d(values.permute(1, 2, 0), kernel, padding="same") for kernel in kernels
    ]
    assert_outputs_and_gradients_close(
        convolve_sequence(values, kernels),
        torch.cat(reference, 1).permute(2, 0, 1),
        [values, *kernels],
    )


@pytest.mark.parametrize("pool", [max_pool, max_pool_by_shifts])
@given(st.integers(1, 50), st.integers(1, 40))
def test_pooling_matches_max_pool1d(pool, length, width):
    torch.manual_seed(0)
    values = torch.randn(length, 3, 23, requires_grad=True)
    reference = nn.functional.max_pool1d(values.permute(1, 2, 0), width, 1, width // 2)[
        ..., -length:
    ]
    assert_outputs_and_gradients_close(pool(values, width), reference.permute(2, 0, 1), [values])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("query_count", "key_count"), [(2, 2), (32, 32), (130, 65), (129, 129)])
def test_attention_matches_separate_heads(query_count, key_count, dtype):
    torch.manual_seed(0)

    def create_random_tensor(*shape):
        return torch.randn(shape, dtype=dtype, requires_grad=True)

    shapes = (7, query_count), (8, key_count), (9, key_count)
    features = [create_random_tensor(3, *shape) for shape in shapes]
    heads, output_projection = (
        [create_random_tensor(5, channels, 6) for channels in (7, 8, 9)],
        create_random_tensor(4, 5, 6),
    )
    projected = (torch.einsum("bcl,hcw->bhlw", *pair) for pair in zip(features, heads, strict=True))
    attended = nn.functional.scaled_dot_product_attention(*projected)
    reference = torch.einsum("bhlw,mhw->bml", attended, output_projection)
    assert_outputs_and_gradients_close(
        apply_multi_head_attention(features, heads, output_projection),
        reference,
        [*features, *heads, output_projection],
    )


@pytest.mark.parametrize(
    ("max_length", "expected"),
    [(0, [0, 1, 2, 3, 4]), (5, [0, 1, 2, 3, 4]), (4, [0.5, 2.5, 4]), (2, [1, 3.5]), (1, [2])],
)
def test_pooling_averages_adjacent_steps_only_above_the_limit(max_length, expected):
    assert pool_to_length(torch.arange(5.0).view(1, 1, 5), max_length).ravel().tolist() == expected


@pytest.mark.parametrize(
    ("length", "options"), [(2, {}), (61, {}), (128, {}), (129, {"max_key_count": 0})]
)
def test_unpooled_attention_cnn_matches_reference_network(length, options):
    torch.manual_seed(0)
    network, numbers = AttentionCnn(5, length, **options), torch.randn(6, length)
    nn.init.normal_(network.classifier)
    assert_outputs_and_gradients_close(
        network(numbers, None)[0], PlainAttention(network)(numbers)[0], list(network.parameters())
    )


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize(
    ("row_count", "length", "depth", "bottleneck_size", "pool_size"),
    [(8, 38, 4, 1, 3), (4, 61, 6, 1, 3), (4, 20, 4, 10, 20), (2, 150, 4, 1, 3), (8, 1, 4, 1, 3)],
)
def test_inception_matches_reference_network(
    row_count, length, depth, bottleneck_size, pool_size, is_training
):
    torch.manual_seed(0)
    network = InceptionTime(5, depth, bottleneck_size, pool_size, length).train(is_training)
    for values in network.parameters():
        if values.ndim == 1:
            values.data += torch.rand_like(values) - 0.5
    # In float32, rounding occasionally flips a ReLU or a pooling argmax.
    reference, numbers = PlainInception(network.double()), torch.randn(row_count, length).double()
    assert_outputs_and_gradients_close(
        network(numbers, None)[0], reference(numbers)[0], list(reference.parameters())
    )


@pytest.mark.parametrize("length", [38, 61])
def test_float32_training_step_matches_reference_network(length):
    torch.manual_seed(0)
    network, numbers = InceptionTime(10, 4, 1, 3, length), torch.randn(64, length)
    reference, labels = PlainInception(network), torch.randint(10, (64,))

    def run_training_step(model):
        logits, _ = model(numbers, None)
        loss = nn.functional.cross_entropy(logits, labels)
        return logits, *torch.autograd.grad(loss, list(reference.parameters()))

    assert_close(run_training_step(network), run_training_step(reference), rtol=0, atol=1e-4)


@pytest.mark.parametrize("length", [38, 150])
def test_all_tensors_follow_input_device(length):
    for network in (InceptionTime(5, 4, 1, 3, length), AttentionCnn(5, length)):
        logits, anomaly_scores = network.to("meta")(torch.empty(3, length, device="meta"), None)
        logits.sum().backward()
        assert (logits.shape, logits.is_meta, anomaly_scores.is_meta) == ((3, 5), True, True)
