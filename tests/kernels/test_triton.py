"""Each Triton kernel, and cuDNN between our prologue and epilogue, against the reference."""

from functools import partial

import pytest
import torch
from gpu_oracle import TRITON_DTYPES, among_nans, assert_close, assert_matches, randoms

from fastfill import ops
from fastfill.kernels import memory_format, tiles
from fastfill.ops.epilogue import epilogue_grad
from fastfill.ops.pointwise import pixel_dot

BIG, MEDIUM, NARROW, SMALL = map(str, tiles.CONVOLUTION)
SHORT = str(tiles.WEIGHT_GRAD[1])
RESAMPLING = {"same": {}, "up": {"up": 2}, "down": {"down": 2}}
CLAMPED = ops.Activation(0.2, 1.5, 1.7)


def layer(shape, styles=None, terms=(), **options):
    n, cin, cout, h, w, k = shape
    op = partial(ops.conv2d, weight_gain=(cin * k * k) ** -0.5, **options)
    shapes = {"x": (n, cin, h, w), "weight": (cout, cin, k, k)}
    shapes |= {"styles": (n, cin) if styles == "channel" else shapes["x"]} if styles else {}
    with ops.use_backend("reference"):
        out = op(**randoms(**shapes)).shape
    extra = {"noise": (n, 1, *out[2:]), "bias": (cout,), "add": out, "skip": out}
    return op, randoms(**shapes, **{name: extra[name] for name in terms})


@pytest.mark.parametrize("dtype", TRITON_DTYPES)
@pytest.mark.parametrize("kernel", [BIG, MEDIUM, NARROW, SMALL, "cuDNN"])
def test_each_tile_with_the_whole_epilogue(where, force, kernel, dtype):
    force(kernel)
    shape = (2, 8, 136 if kernel == BIG else 72, 13, 11, 3)
    op, tensors = layer(shape, "channel", ("noise", "bias", "add", "skip"), demodulate=True, act=CLAMPED)
    assert_matches(op, tensors, where, dtype, order=0)


@pytest.mark.parametrize("styles", [None, "channel", "spatial"])
@pytest.mark.parametrize("resampling", RESAMPLING)
def test_second_derivatives(where, force, resampling, styles):
    force()
    options = {**RESAMPLING[resampling], "demodulate": True, "act": CLAMPED}
    assert_matches(*layer((1, 5, 8, 4, 6, 3), styles, ("noise", "bias", "add"), **options), where, torch.float32, 2)


@pytest.mark.parametrize("dtype", TRITON_DTYPES)
@pytest.mark.parametrize("kernel", ["ours", "cuDNN"])
@pytest.mark.parametrize(("resampling", "styles"), [("same", "spatial"), ("up", "channel"), ("down", None)])
def test_gradients(where, force, resampling, styles, kernel, dtype):
    force(kernel)  # with no activation, whose kink half precision would cross here and there
    op, tensors = layer((2, 16, 3, 14, 12, 3), styles, ("noise", "bias"), demodulate=True, **RESAMPLING[resampling])
    assert_matches(op, tensors, where, dtype)


@pytest.mark.parametrize(
    ("k", "stride", "dilation", "padding"),
    [(1, 1, 1, 0), (1, 3, 1, 0), (4, 3, 1, 5), (2, 2, 1, 0), (3, 1, 3, 1), (3, 2, 2, 2)],
)
def test_any_geometry(where, force, k, stride, dilation, padding):
    force()
    op, tensors = layer((2, 3, 5, 7, 9, k), "channel", stride=stride, dilation=dilation, padding=padding)
    assert_matches(op, tensors, where, torch.float32, arrange=partial(among_nans, margin=1))


@pytest.mark.parametrize("tile", [BIG, SHORT])
@pytest.mark.parametrize("shape", [(2, 8, 8, 19, 17, 1), (3, 136, 136, 2, 3, 1)], ids=["many pixels", "many channels"])
def test_the_weight_gradient_in_parts(where, force, shape, tile):
    force(tile)
    assert_matches(*layer(shape, "channel", demodulate=True), where, torch.float32)


@pytest.mark.parametrize("kernel", ["ours", "cuDNN"])
def test_sums_past_the_range_of_fp16(where, force, kernel):
    force(kernel)
    x = torch.full((1, 8, 8, 8), 250, dtype=torch.float16, device=where, requires_grad=True)
    weight = torch.full((8, 8, 3, 3), 4.0, device=where, requires_grad=True)
    y = ops.conv2d(x, weight, padding=0, styles=torch.full((1, 8), 8.0, device=where), demodulate=True)
    assert_close(y, torch.full(y.shape, 250 * 72**0.5), torch.float16)
    y = ops.conv2d(x, weight, padding=0, weight_gain=0.01)
    y.backward(torch.full_like(y, 100))
    assert_close(weight.grad, torch.full(weight.shape, 36 * 250.0), torch.float16)
    assert pixel_dot(x, x).unique().item() == 64 * 250 * 250


@pytest.mark.parametrize("dtype", TRITON_DTYPES)
@pytest.mark.parametrize("shape", [(2, 72, 9, 8), (1, 3, 17, 19)], ids=["aligned", "unaligned"])
def test_the_epilogue_gradient_and_its_sums(where, force, monkeypatch, shape, dtype):
    force()
    monkeypatch.setattr(tiles, "PROGRAMS", 1)  # so that programs loop, as they do on large images
    tensors = randoms(dy=shape, y=shape, noise=(1, 1, *shape[2:]), add=shape)
    tensors["y"] = tensors["y"].to(dtype).clamp(-CLAMPED.clamp, CLAMPED.clamp)
    stored = CLAMPED._replace(clamp=tensors["y"].max().item())
    expected = epilogue_grad.reference(*(t.double() for t in tensors.values()), stored, True)
    actual = epilogue_grad(*(among_nans(t.to(where, dtype)) for t in tensors.values()), CLAMPED, True)
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_close(*pair, dtype, f"result {index}")


def test_nan_goes_through_the_clamp(where, force):
    force()
    x = torch.tensor([1e4, torch.nan], device=where).view(1, 1, 1, 2)
    y = ops.conv2d(x, torch.ones(1, 1, 1, 1, device=where), act=ops.LRELU).flatten()
    assert y[0] == 256 and y[1].isnan()


def test_only_frozen_weights_are_packed_once(where):
    weight = torch.ones(4, 4, 3, 3, device=where)
    memory_format.packed(weight, 2.0, torch.float16)
    weight.data.add_(1)
    assert memory_format.packed(weight, 2.0, torch.float16).unique().item() == 4
    memory_format.freeze([weight])
    assert memory_format.packed(weight[:, :2], 2.0, torch.float16) is memory_format.packed(
        weight[:, :2], 2.0, torch.float16
    )
    assert memory_format.packed(weight, 3.0, torch.float16).unique().item() == 6


@pytest.mark.parametrize("kernel", ["ours", "cuDNN"])
def test_upsampling_demodulates_before_it_rounds_to_fp16(where, force, kernel):
    force(kernel)
    t = randoms(x=(1, 16, 4, 4), weight=(8, 16, 3, 3), styles=(1, 16))
    x, weight, styles = (100 * t["x"]).half(), 100 * t["weight"], 10 * t["styles"]
    with ops.use_backend("reference"):
        expected = ops.modulated_conv2d(x.float(), weight, styles, up=2)
    actual = ops.modulated_conv2d(x.to(where), weight.to(where), styles.to(where), up=2)
    torch.testing.assert_close(actual.float().cpu(), expected, rtol=0, atol=0.005 * expected.abs().max().item())
