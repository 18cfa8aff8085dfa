from functools import partial

import numpy as np
import pytest
import scipy.signal
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from op_oracle import (
    ACTIVATIONS,
    CHANNELS,
    MEMORY_FORMATS,
    TERMS,
    assert_matches,
    assert_near,
    in_format,
    random,
    restart,
    terms_for,
)

from fastfill import ops

SHAPES = st.tuples(st.integers(1, 2), CHANNELS, st.integers(1, 14), st.sampled_from([1, 2, 5, 16, 31, 67, 150]))
FACTORS = st.tuples(st.integers(1, 3), st.integers(1, 3))
PADS = st.tuples(*[st.integers(-2, 7)] * 4)


def fits(shape, taps, up, pad):
    return shape[3] * up[0] + pad[0] + pad[1] >= taps[-1] and shape[2] * up[1] + pad[2] + pad[3] >= taps[0]


@given(
    shape=SHAPES,
    taps=st.sampled_from([(1,), (3,), (4,), (12,), (4, 4), (2, 5), (6, 1)]),
    up=FACTORS,
    down=FACTORS,
    pad=PADS,
    flip=st.booleans(),
    memory_format=MEMORY_FORMATS,
)
def test_any_filter_matches_the_reference(device, shape, taps, up, down, pad, flip, memory_format):
    assume(fits(shape, taps, up, pad))
    restart()
    op = partial(ops.upfirdn2d, f=random(*taps), up=up, down=down, padding=pad, flip_filter=flip, gain=1.7)
    assert_matches(op, {"x": random(*shape)}, device, memory_format)


@given(
    shape=SHAPES,
    taps=st.sampled_from([(4,), (4, 4), (6,)]),
    factors=st.sampled_from([(1, 1), (2, 1), (1, 2)]),
    pad=PADS,
    act=ACTIVATIONS,
    terms=TERMS,
    memory_format=MEMORY_FORMATS,
)
def test_resampling_with_an_epilogue(device, shape, taps, factors, pad, act, terms, memory_format):
    up, down = factors
    assume(fits(shape, taps, (up, up), pad))
    restart()
    op, x = partial(ops.upfirdn2d, f=random(*taps), up=up, down=down, padding=pad, act=act), random(*shape)
    assert_matches(op, {"x": x, **terms_for(terms, op(x).shape)}, device, memory_format)


@pytest.mark.parametrize("backend", ["fused", "reference"])
@given(
    shape=SHAPES,
    taps=st.sampled_from([3, 4, 4, 12]),
    up=st.integers(1, 3),
    down=st.integers(1, 3),
    memory_format=MEMORY_FORMATS,
)
def test_against_scipy(device, backend, shape, taps, up, down, memory_format):
    assume(taps >= up)
    restart()
    x, f = random(*shape), random(taps)
    expected = x.double().numpy()
    for axis in (2, 3):
        expected = scipy.signal.upfirdn(f.double().numpy(), expected, up, down, axis=axis)
    with ops.use_backend(backend):
        actual = ops.upfirdn2d(in_format(x.to(device), memory_format), f, up, down, [taps - 1, taps - up] * 2)
    assert_near(actual, torch.from_numpy(np.ascontiguousarray(expected)))


@pytest.mark.parametrize("memory_format", ["contiguous", "channels-last"])
@pytest.mark.parametrize("op", [ops.upsample2d, ops.downsample2d])
def test_a_tall_image_in_its_own_memory_format(device, op, memory_format):
    x = random(1, 3, 301, 45)
    assert_matches(op, {"x": x}, device, memory_format)
    assert op(in_format(x.to(device), memory_format)).is_contiguous() == (memory_format == "contiguous")
