from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from op_oracle import MEMORY_FORMATS, assert_matches, assert_near, in_format, random, restart

from fastfill import ops
from fastfill.ops.crop import SYM6

SHAPES = st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 60), st.integers(1, 60))


def boxes_in(shape):
    """Some are empty, inverted or partly outside."""
    n, _, h, w = shape
    return (0.5 + 0.2 * random(n, 4) + torch.tensor([-0.3, -0.3, 0.3, 0.3])) * torch.tensor([w, h, w, h])


@given(shape=SHAPES, size=st.sampled_from([3, 16, 33]), memory_format=MEMORY_FORMATS)
def test_matches_the_reference(device, shape, size, memory_format):
    restart()
    op = partial(ops.crop_resize, boxes=boxes_in(shape), size=size)
    assert_matches(op, {"x": random(*shape)}, device, memory_format)


def test_a_box_of_the_patch_size_is_a_plain_crop(device):
    x = random(1, 3, 240, 250)
    assert_near(ops.crop_resize(x.to(device), torch.tensor([[26, 0, 250, 224]])), x[:, :, :224, 26:])


def test_against_resampling_through_the_2x_image(device):
    x, f, (x0, y0, x1, y1) = random(1, 2, 50, 70), torch.tensor(SYM6).double() / 2**0.5, (3, 11, 64, 30)
    with ops.use_backend("reference"):
        double = ops.upfirdn2d(F.pad(x.double(), [16] * 4, "reflect"), f, up=2, padding=[6, 5, 6, 5], gain=4)
        steps = (torch.arange(2 * 32 + 12).double() - 5) / 32
        across = (2 * (x0 + 16) - 1 + steps * (x1 - x0)) / (double.shape[3] - 1)
        down = (2 * (y0 + 16) - 1 + steps * (y1 - y0)) / (double.shape[2] - 1)
        grid = torch.stack(torch.meshgrid(across, down, indexing="xy"), 2)[None] * 2 - 1
        expected = ops.upfirdn2d(F.grid_sample(double, grid, align_corners=True), f, 1, 2, -1, True)
    assert_near(ops.crop_resize(x.to(device), torch.tensor([[x0, y0, x1, y1]]), 32), expected)


@pytest.mark.parametrize("backend", ["fused", "reference"])
@given(
    shape=SHAPES,
    size=st.sampled_from([1, 7, 56]),
    dtype=st.sampled_from([torch.bool, torch.uint8, torch.float16, torch.int32, torch.int64]),
    memory_format=st.sampled_from(["contiguous", "channels-last"]),
)
def test_labels_take_the_nearest_pixel(device, backend, shape, size, dtype, memory_format):
    restart()
    n, _, h, w = shape
    labels, boxes = (
        (40 * random(*shape)).clamp(0, 255).to(dtype),
        [(i % w, i % h, w, (h + i % h + 1) // 2) for i in range(n)],
    )
    with ops.use_backend(backend):
        actual = ops.crop_nearest(in_format(labels.to(device), memory_format), torch.tensor(boxes), size).cpu()
    assert actual.dtype == dtype
    for image, patch, (x0, y0, x1, y1) in zip(labels, actual, boxes, strict=True):
        rows, columns = (
            [a + (2 * j + 1) * (b - a) // (2 * size) for j in range(size)] for a, b in ((y0, y1), (x0, x1))
        )
        assert torch.equal(patch, image[:, rows][:, :, columns])


def test_the_reference_keeps_its_gradient_under_inductor():
    restart()
    x, boxes = random(2, 3, 128, 128).requires_grad_(), torch.tensor([[12.0, 25, 51, 115], [0, 0, 128, 128]])

    def loss(x):
        return ops.crop_resize(x, boxes, 56).square().sum()

    with ops.use_backend("reference"):
        actual, expected = (torch.autograd.grad(f(x), x)[0] for f in (torch.compile(loss), loss))
    assert_near(actual, expected)
