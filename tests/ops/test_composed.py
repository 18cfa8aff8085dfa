import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from op_oracle import CHANNELS, LAYOUTS, assert_near, laid_out, random, restart

from fastfill import ops
from fastfill.ops.composed import convolve_centred, convolve_pair, linear

SIDES = st.integers(1, 21)


@given(n=st.integers(0, 5), inputs=st.integers(1, 200), outputs=st.integers(1, 70), turned=st.booleans())
def test_a_fully_connected_layer(device, n, inputs, outputs, turned):
    restart()
    x, weight, bias = (
        random(n, inputs),
        random(inputs, outputs).T if turned else random(outputs, inputs),
        random(outputs),
    )
    with ops.use_backend("fused"):
        actual = linear(x.to(device), weight.to(device), 0.1, bias.to(device), 0.5, 0.2, 2.0, 1.5)
    assert_near(actual, (2 * F.leaky_relu(F.linear(x, 0.1 * weight, 0.5 * bias), 0.2)).clamp(-1.5, 1.5))


@given(
    shape=st.tuples(st.integers(1, 2), CHANNELS, SIDES, SIDES),
    width=CHANNELS,
    k=st.sampled_from([3, 3, 1, 5]),
    layout=LAYOUTS,
)
def test_a_centre_is_a_second_branch_and_its_changes_are_noticed(device, shape, width, k, layout):
    restart()
    tensors = random(*shape), random(width, shape[1], k, k), random(width, shape[1], 1, 1), random(width)
    x, wide, centre, bias = (laid_out(t.to(device), layout) for t in tensors)
    for gain in (0.3, 0.3, 0.7):
        with ops.use_backend("fused"):
            actual = convolve_centred(x, wide, 0.1, centre, gain, bias, *ops.RELU)
        assert_near(actual, (F.conv2d(x, 0.1 * wide, bias, padding=k // 2) + F.conv2d(x, gain * centre)).relu().cpu())
        centre[-1, -1] += 1


@given(
    shape=st.tuples(st.integers(0, 2), st.sampled_from([3, 17, 48, 70]), SIDES, st.integers(1, 50)),
    widths=st.tuples(CHANNELS, CHANNELS, CHANNELS),
    k=st.sampled_from([3, 3, 3, 1]),
    start=st.sampled_from([0, 0, 1]),
    layout=LAYOUTS,
)
def test_a_pair_of_convolutions_is_their_concatenation(device, shape, widths, k, start, layout):
    restart()
    x = laid_out(random(*shape).to(device), layout)
    args, expected = [], []
    for part, width in ((x, widths[0]), (x[:, start : start + widths[2]], widths[1])):
        terms = random(width, part.shape[1], k, k), random(width), random(shape[0], width, *shape[2:])
        weight, bias, add = (t.to(device) for t in terms)
        args += [part, weight, 0.1, bias, add]
        expected.append(F.conv2d(part.double(), 0.1 * weight.double(), bias.double(), padding=k // 2) + add)
    with ops.use_backend("fused"):
        assert_near(convolve_pair(*args, *ops.RELU), torch.cat(expected, 1).relu().cpu())
