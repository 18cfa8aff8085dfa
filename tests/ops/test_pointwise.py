from functools import partial

import torch
from hypothesis import given
from hypothesis import strategies as st
from op_oracle import (
    ACTIVATIONS,
    CHANNELS,
    MEMORY_FORMATS,
    TERMS,
    assert_matches,
    assert_near,
    random,
    restart,
    terms_for,
)

from fastfill import ops

SHAPES = st.tuples(st.integers(1, 3), CHANNELS, st.integers(1, 37), st.integers(1, 37))


@given(shape=SHAPES, scale=st.sampled_from([0, 2, 4]), act=ACTIVATIONS, terms=TERMS, memory_format=MEMORY_FORMATS)
def test_bias_act_matches_the_reference(device, shape, scale, act, terms, memory_format):
    restart()
    tensors = {"x": random(*shape), **terms_for(terms, shape)} | ({"scale": random(*shape[:scale])} if scale else {})
    assert_matches(partial(ops.bias_act, act=act), tensors, device, memory_format)


def test_bias_act_of_an_image_too_large_for_the_cache(device):
    restart()
    x, skip = random(2, 2, 48, 211, 209).to(device)
    bias = random(48).to(device)
    expected = skip + 2**0.5 * torch.nn.functional.leaky_relu(x + bias[:, None, None], 0.2)
    assert_near(ops.bias_act(x, bias, act=ops.LRELU, skip=skip), expected.cpu())


@given(shape=SHAPES, elu=st.booleans(), spread=st.sampled_from([1, 30, 1e30]))
def test_the_gate_follows_its_formula(device, shape, elu, spread):
    restart()
    a, b = spread * random(2, *shape)
    a[0, 0, 0, 0], b[-1, -1, -1, -1] = torch.nan, torch.nan
    expected = torch.where(a <= 0, a.double().expm1() * elu, a) / (1 + (-b.double()).exp())
    actual = ops.gated(torch.cat([a, b], 1).to(device), elu=elu).cpu()
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=2e-7, equal_nan=True)


def test_the_activation_by_hand(device):
    x = torch.tensor([-2000, -2, 0, 2, 2000, torch.nan], device=device).view(1, 1, 1, 6)
    y = ops.bias_act(x, torch.ones(1, device=device), act=ops.LRELU).flatten()
    assert_near(y[:5], torch.tensor([-256, -0.2 * 2**0.5, 2**0.5, 3 * 2**0.5, 256]), tolerance=1e-8)
    assert y[5].isnan()


@given(shape=SHAPES, channels=CHANNELS, memory_format=MEMORY_FORMATS)
def test_cat(device, shape, channels, memory_format):
    restart()
    tensors = {"a": random(*shape), "b": random(shape[0], channels, *shape[2:])}
    assert_matches(lambda a, b: ops.cat([a, b, a]), tensors, device, memory_format)


@given(shape=SHAPES, memory_format=MEMORY_FORMATS)
def test_fourier_transforms_match_pytorch(device, shape, memory_format):
    restart()
    n, c, h, w = shape
    assert_matches(ops.rfft2, {"x": random(*shape)}, device, memory_format)
    assert_matches(partial(ops.irfft2, width=w), {"spectrum": random(n, 2 * c, h, w // 2 + 1)}, device, memory_format)
