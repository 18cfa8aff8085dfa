"""Object patches: one box per image, cut out and resized."""

import math
from typing import Any

import torch
from torch import Tensor

from fastfill.kernels.arguments import NO_EPILOGUE, Resampling
from fastfill.ops.checks import check_image, check_positive, no_autocast
from fastfill.ops.epilogue import sum_dtype
from fastfill.ops.primitive import contiguous, primitive
from fastfill.ops.upfirdn import constant, upfirdn

# The low-pass filter of the sym6 wavelet. Its taps sum to √2.
SYM6 = (
    0.015404109327, 0.003490712084, -0.117990111148, -0.048311742586, 0.491055941927, 0.787641141030,
    0.337929421728, -0.072637522786, -0.021060292512, 0.044724901771, 0.001767711864, -0.007800708325,
)  # fmt: skip


def crop_resize(x: Tensor, boxes: Tensor, size: int = 224) -> Tensor:
    """Cut boxes[n] out of x[n] and resize it to size x size, band-limited: upsample, sample, downsample.

    `boxes` is [N, 4]: x0, y0, x1, y1 in pixels, the ends exclusive. They are clipped to the image and get no
    gradient. Filters that reach past the image's edge see its reflection.
    """
    check_image("x", x)
    return crop(x, _clipped(boxes, x, size).to(sum_dtype(x)), size)


def crop_nearest(labels: Tensor, boxes: Tensor, size: int = 224) -> Tensor:
    """Cut the same patches as `crop_resize` out of labels [N, C, H, W], of any dtype, by nearest neighbour."""
    if not isinstance(labels, Tensor) or labels.ndim != 4 or 0 in labels.shape[1:]:
        raise ValueError(f"labels must be a tensor [N, C, H, W], got {getattr(labels, 'shape', type(labels))}")
    return nearest(_clipped(boxes, labels, size).float(), labels, size)


@primitive(contiguous)
def nearest(boxes: Tensor, labels: Tensor, size: int) -> Tensor:
    n, c, h, w = labels.shape
    x0, y0, x1, y1 = boxes.T[:, :, None]
    twice = torch.arange(1, 2 * size, 2, device=labels.device)
    steps = boxes.new_full((1,), 2 * size)  # a GPU would multiply by a number's reciprocal, and round ties down
    rows = (y0 + twice * (y1 - y0) / steps).long().clamp(max=h - 1)
    columns = (x0 + twice * (x1 - x0) / steps).long().clamp(max=w - 1)
    index = (rows[:, :, None] * w + columns[:, None]).view(n, 1, size * size)
    return labels.flatten(2).gather(2, index.expand(-1, c, -1)).view(n, c, size, size)


def _clipped(boxes: Tensor, x: Tensor, size: int) -> Tensor:
    check_positive(size=size)
    if not isinstance(boxes, Tensor) or boxes.shape != (x.shape[0], 4):
        raise ValueError(f"boxes must be a tensor [{x.shape[0]}, 4], got {getattr(boxes, 'shape', type(boxes))}")
    boxes = boxes.detach().to(x.device).nan_to_num().clamp(min=0)
    return torch.stack([boxes[:, 0::2].clamp(max=x.shape[3]), boxes[:, 1::2].clamp(max=x.shape[2])], 2).flatten(1)


def _reflect(x: Tensor, dim: int, margin: int) -> Tensor:
    """Pad by reflection, by any margin. This avoids `index_select`, whose gradient Inductor gets wrong in `crop`."""
    last = x.shape[dim] - 1
    if not last:
        return torch.cat([x] * (2 * margin + 1), dim)
    step = min(margin, last)
    y = torch.cat([x.narrow(dim, 1, step).flip(dim), x, x.narrow(dim, last - step, step).flip(dim)], dim)
    return y if step == margin else _reflect(y, dim, margin - step)


def _sample(x: Tensor, dim: int, position: Tensor) -> Tensor:
    """Interpolate linearly along `dim` at position [N, Q]."""
    position = position[:, None, :, None] if dim == 2 else position[:, None, None, :]
    below = position.floor()
    low, high = (x.take_along_dim(below.long() + step, dim) for step in (0, 1))
    return torch.lerp(low, high, position - below)


@primitive(contiguous)
def crop(x: Tensor, boxes: Tensor, size: int) -> Tensor:
    f = constant(SYM6, boxes) / math.sqrt(2)
    margin = 8 + 3 * max(x.shape[2:]) // size
    y = _reflect(_reflect(x.to(boxes.dtype), 2, margin), 3, margin)
    steps = (torch.arange(2 * size + 12, dtype=boxes.dtype, device=x.device) - 5) / size
    x0, y0, x1, y1 = boxes.T[:, :, None]
    with no_autocast(x):
        y = upfirdn.reference(y, f[None], Resampling(up=(2, 1), pad=(6, 5, 0, 0), gain=2.0), NO_EPILOGUE)
        y = upfirdn.reference(y, f[:, None], Resampling(up=(1, 2), pad=(0, 0, 6, 5), gain=2.0), NO_EPILOGUE)
        y = _sample(y, 2, 2 * (y0 + margin) - 1 + steps * (y1 - y0))
        y = _sample(y, 3, 2 * (x0 + margin) - 1 + steps * (x1 - x0))
        y = upfirdn.reference(y, f[None], Resampling(down=(2, 1), pad=(-1, -1, 0, 0), flip=True), NO_EPILOGUE)
        y = upfirdn.reference(y, f[:, None], Resampling(down=(1, 2), pad=(0, 0, -1, -1), flip=True), NO_EPILOGUE)
    return y.to(x.dtype)


@primitive(contiguous)
def crop_adjoint(g: Tensor, boxes: Tensor, height: int, width: int) -> Tensor:
    zeros = g.new_zeros(*g.shape[:2], height, width)
    return torch.func.vjp(lambda x: crop.reference(x, boxes, g.shape[2]), zeros)[1](g)[0]


def _save(ctx: Any, y: Tensor, x: Tensor, boxes: Tensor, *_: int) -> None:
    ctx.height, ctx.width = x.shape[2:]
    ctx.save_for_backward(boxes)


crop.differentiate(_save, lambda ctx, dy, _: {"x": crop_adjoint(dy, *ctx.saved_tensors, ctx.height, ctx.width)})
crop_adjoint.differentiate(_save, lambda ctx, dy, _: {"g": crop(dy, *ctx.saved_tensors, ctx.height)})

# `torch.func` does not run on the fake tensors that `torch.compile` traces with.
torch.library.register_fake(
    crop_adjoint.qualified, lambda g, _, height, width: g.new_empty(*g.shape[:2], height, width), allow_override=True
)
