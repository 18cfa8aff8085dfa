import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from op_oracle import CHANNELS, MEMORY_FORMATS, assert_near, in_format, random, restart

from fastfill import ops
from fastfill.kernels.arguments import Weights
from fastfill.ops.conv_centred import convolve_centred
from fastfill.ops.conv_pair import convolve_pair
from fastfill.ops.linear import linear

SIDES = st.integers(1, 21)


@given(n=st.integers(0, 5), inputs=st.integers(1, 200), outputs=st.integers(1, 70), transposed=st.booleans())
def test_a_fully_connected_layer(device, n, inputs, outputs, transposed):
    restart()
    x, weight, bias = (
        random(n, inputs),
        random(inputs, outputs).T if transposed else random(outputs, inputs),
        random(outputs),
    )
    with ops.use_backend("fused"):
        actual = linear(x.to(device), weight.to(device), 0.1, bias.to(device), 0.5, ops.Activation(0.2, 2.0, 1.5))
    assert_near(actual, (2 * F.leaky_relu(F.linear(x, 0.1 * weight, 0.5 * bias), 0.2)).clamp(-1.5, 1.5))


@given(
    shape=st.tuples(st.integers(1, 2), CHANNELS, SIDES, SIDES),
    width=CHANNELS,
    k=st.sampled_from([3, 3, 1, 5]),
    memory_format=MEMORY_FORMATS,
)
def test_a_centre_is_a_second_branch_and_its_changes_are_noticed(device, shape, width, k, memory_format):
    restart()
    tensors = random(*shape), random(width, shape[1], k, k), random(width, shape[1], 1, 1), random(width)
    x, wide, centre, bias = (in_format(t.to(device), memory_format) for t in tensors)
    for gain in (0.3, 0.3, 0.7):
        with ops.use_backend("fused"):
            actual = convolve_centred(x, Weights(wide, 0.1, bias), centre, gain, ops.RELU)
        assert_near(actual, (F.conv2d(x, 0.1 * wide, bias, padding=k // 2) + F.conv2d(x, gain * centre)).relu().cpu())
        centre[-1, -1] += 1


@given(
    shape=st.tuples(st.integers(0, 2), st.sampled_from([3, 17, 48, 70]), SIDES, st.integers(1, 50)),
    widths=st.tuples(CHANNELS, CHANNELS, CHANNELS),
    k=st.sampled_from([3, 3, 3, 1]),
    start=st.sampled_from([0, 0, 1]),
    memory_format=MEMORY_FORMATS,
)
def test_a_pair_of_convolutions_is_their_concatenation(device, shape, widths, k, start, memory_format):
    restart()
    x = in_format(random(*shape).to(device), memory_format)
    z, add = x[:, start : start + widths[2]], random(shape[0], widths[1], *shape[2:]).to(device)
    layers, expected = [], []
    for part, width in ((x, widths[0]), (z, widths[1])):
        weight, bias = random(width, part.shape[1], k, k).to(device), random(width).to(device)
        layers.append(Weights(weight, 0.1, bias))
        expected.append(F.conv2d(part.double(), 0.1 * weight.double(), bias.double(), padding=k // 2))
    with ops.use_backend("fused"):
        actual = convolve_pair(x, layers[0], z, layers[1], add, ops.RELU)
    assert_near(actual, torch.cat([expected[0], expected[1] + add], 1).relu().cpu())
