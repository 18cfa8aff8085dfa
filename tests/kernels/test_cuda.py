"""Each CUDA kernel, over its real launch grid, against the reference."""

from functools import partial

import pytest
import torch
from gpu_oracle import DTYPES, among_nans, assert_close, assert_matches, randoms
from torch.utils.dlpack import to_dlpack

from fastfill import ops
from fastfill.kernels.arguments import NO_EPILOGUE
from fastfill.ops.extensions import load_cuda
from fastfill.ops.primitive import flatten

FORMS = {
    "vectors": (16, among_nans),
    "misaligned": (16, partial(among_nans, margin=1)),
    "odd channels": (5, among_nans),
    "contiguous": (3, torch.Tensor.contiguous),
}
FILTERS = {
    "blur": ((4,), 1, 1, [1, 1, 1, 1]),
    "cropped blur": ((4,), 1, 1, [5, -1, -2, 5]),
    "2-D blur": ((4, 4), 1, 1, [2, 2, 0, 3]),
    "up": ((4,), 2, 1, [2, 1, 2, 1]),
    "up from an odd pad": ((4, 4), 2, 1, [3, 0, -1, 4]),
    "down": ((4, 4), 1, 2, [1, 2, -1, 3]),
    "any": ((2, 5), (3, 2), (2, 1), [4, -1, 0, 2]),
    "long": ((12,), 2, 3, [6, 5, 7, 4]),
}
CLAMPED = ops.Activation(0.2, 1.5, 1.7)
IDENTITY = tuple(flatten(NO_EPILOGUE))


@pytest.fixture(autouse=True)
def our_kernels(force):
    force()


def terms(shape):
    return {"noise": (shape[0], 1, *shape[2:]), "bias": shape[1:2], "add": shape, "skip": shape}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("scale", [2, 4], ids=["scale by channel", "scale by element"])
def test_bias_act(where, scale, form, dtype):
    channels, arrange = FORMS[form]
    shape = (2, channels, 9, 15)
    tensors = randoms(x=shape, scale=shape[:scale], **terms(shape))
    assert_matches(partial(ops.bias_act, act=CLAMPED), tensors, where, dtype, 0, arrange)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", FILTERS)
def test_upfirdn(where, name, form, dtype):
    (channels, arrange), (taps, up, down, padding) = FORMS[form], FILTERS[name]
    tensors = randoms(x=(2, channels, 11, 14), f=taps)
    op = partial(ops.upfirdn2d, f=tensors.pop("f") / 2, up=up, down=down, padding=padding, flip_filter=channels == 5)
    assert_matches(op, tensors, where, dtype, 2, arrange)
    with ops.use_backend("reference"):
        tensors |= randoms(**terms(op(**tensors).shape))
    assert_matches(partial(op, gain=0.25, act=CLAMPED), tensors, where, dtype, 0, arrange)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("height", "width", "size"), [(37, 50, 8), (9, 6, 21), (1, 3, 4)])
def test_the_crop_and_its_adjoint(where, height, width, size, dtype):
    boxes = torch.tensor([[0, 0, 1, 1], [0.3, 0.1, 0.55, 0.9], [0.7, 0.5, 0.2, 0.5], [-1, 0.9, 2, 3]])
    op = partial(ops.crop_resize, boxes=boxes * torch.tensor([width, height] * 2), size=size)
    assert_matches(op, randoms(x=(4, 2, height, width)), where, dtype, 2)


def test_a_blur_in_tall_strips(where):
    op = partial(ops.upfirdn2d, f=torch.tensor([1, 2, 3, 4]) / 8, padding=2)
    assert_matches(op, randoms(x=(1, 3, 501, 460)), where, torch.float32, 0, torch.Tensor.contiguous)


def test_more_images_than_a_grid_has_rows(where):
    x = torch.arange(66000.0, device=where).view(-1, 1, 1, 1)
    assert_close(ops.bias_act(x, add=x), 2 * x, torch.float32)


@pytest.mark.parametrize("channels", [8, 3])
@pytest.mark.parametrize(("up", "down"), [(1, 1), (2, 1), (1, 2), (3, 1)])
def test_nothing_is_written_outside_the_result(where, up, down, channels):
    x, f = among_nans(torch.ones(2, channels, 5, 7, device=where)), torch.ones(4, device=where)
    h, w = ((side * up - 1) // down + 1 for side in (5, 7))
    whole = torch.full((4, h + 8, w + 8, 24), -1.0, device=where).permute(0, 3, 1, 2)
    out = whole[1:3, 8 : 8 + channels, 4:-4, 4:-4]
    lent = map(to_dlpack, (x, f, out, f.new_empty(16)))
    load_cuda().upfirdn(*lent, (up, up), (down, down), (1, 2, 1, 2), False, 1.0, IDENTITY, 0)
    assert (out >= 0).all() and (whole != -1).sum() == out.numel()


def test_the_extension_checks_for_itself(where):
    native, x = load_cuda(), torch.ones(1, 4, 6, 6, device=where)
    f, boxes, one = x[0, 0, 0], x[0, 0, :1, :4], x[0, 0, 0, :1]
    with pytest.raises(ValueError, match="out must be"):
        native.pointwise(to_dlpack(x), to_dlpack(x[:, :3]), IDENTITY, 0)
    with pytest.raises(TypeError, match="wrong dtype"):
        native.pointwise(to_dlpack(x), to_dlpack(x.half()), IDENTITY, 0)
    with pytest.raises(TypeError, match="wrong dtype"):
        native.pointwise(to_dlpack(x.double()), to_dlpack(x.double()), IDENTITY, 0)
    with pytest.raises(ValueError, match="scratch"):
        native.upfirdn(*map(to_dlpack, (x, f, x[..., :1, :1], one)), (1, 1), (1, 1), (0,) * 4, False, 1, IDENTITY, 0)
    with pytest.raises(ValueError, match="scratch"):
        native.crop(*map(to_dlpack, (x, boxes, x, x, one)), False, 0)
