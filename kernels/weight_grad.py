"""A convolution's weight gradient as an implicit matrix product.

Rows are output channels, columns taps times input channels, and the sum runs over pixels. That sum is long and the
result small, so it is cut into parts, which are added in fp32 in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfill.kernels import memory_format, tiles
from fastfill.kernels.arguments import Geometry
from fastfill.kernels.common import at, kernel, operand
from fastfill.kernels.memory_format import VECTOR


# fmt: off
@kernel
def _weight_grad(
    X, x_image, x_pixel, G, g_image, g_pixel, X_SCALE, x_scale_image, G_SCALE, g_scale_image, PARTS, weight_gain,
    in_h, in_w, in_vectors, out_h, out_w, out_vectors, k, stride, dilation, padding, group, parts, part_steps,
    UNIT: tl.constexpr, PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):
    # fmt: on
    channels, filters = in_vectors * UNIT, out_vectors * UNIT
    width = k * k * channels
    column_tiles, row_tiles = tl.cdiv(width, COLUMNS), tl.cdiv(filters, ROWS)
    program = tl.program_id(0)
    column = program % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    row = program // column_tiles % row_tiles * ROWS + tl.arange(0, ROWS)
    part = program // (column_tiles * row_tiles)
    first_image, first_step = part // parts * group, part % parts * part_steps
    terms = group * out_h * out_w
    tap, channel = column // channels, column % channels
    down, right = tap // k * dilation - padding, tap % k * dilation - padding

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(first_step, tl.minimum(first_step + part_steps, tl.cdiv(terms, DEPTH))):
        term = step * DEPTH + tl.arange(0, DEPTH)
        image, place = first_image + term // (out_h * out_w), term % (out_h * out_w)
        gradients = at(G, g_image, g_pixel, image, place, UNIT)[None, :] + row[:, None]
        a = tl.load(gradients, (term < terms)[None, :] & (row < filters)[:, None], other=0.0)
        y, x = (place // out_w * stride)[:, None] + down[None, :], (place % out_w * stride)[:, None] + right[None, :]
        inside = (y.to(tl.uint32) < in_h) & (x.to(tl.uint32) < in_w) & (term < terms)[:, None]
        b = tl.load(at(X, x_image, x_pixel, image[:, None], y * in_w + x, UNIT) + channel[None, :], inside, other=0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)

    total *= weight_gain
    if x_scale_image >= 0:
        total *= tl.load(at(X_SCALE, x_scale_image, 0, first_image, first_image, UNIT) + channel)[None, :]
    if g_scale_image >= 0:
        total *= tl.load(at(G_SCALE, g_scale_image, 0, first_image, first_image, UNIT) + row, row < filters)[:, None]
    out = PARTS + (part.to(tl.int64) * filters + row[:, None]) * width + column[None, :]
    tl.store(out, total, (row < filters)[:, None] & (column < width)[None, :])


def by_image(x: Tensor, g: Tensor, k: int) -> bool:
    """Return whether each image gets sums of its own, which a scale per channel can then multiply.

    It does unless those sums would be more to write than the images are to read.
    """
    return x.shape[0] == 1 or x[0].numel() + g[0].numel() >= 2 * k * k * x.shape[1] * g.shape[1]


def weight_grad(
    tile: tiles.Tile,
    x: Tensor,
    g: Tensor,
    x_scale: Tensor | None,
    g_scale: Tensor | None,
    k: int,
    geometry: Geometry,
    gain: float,
) -> Tensor:
    """Run the `weight_grad` primitive. Scales are per channel, and only where `by_image`."""
    n, channels, filters = x.shape[0], x.shape[1], g.shape[1]
    group = 1 if by_image(x, g, k) else n
    x, g = memory_format.aligned(x, x.dtype), memory_format.aligned(g, x.dtype)
    x_scale, g_scale = memory_format.aligned(x_scale, torch.float32), memory_format.aligned(g_scale, torch.float32)

    depth = tiles.depth(x.dtype)
    per_part = triton.cdiv(g.shape[1], tile.rows) * triton.cdiv(k * k * x.shape[1], tile.columns)
    steps = triton.cdiv(group * g.shape[2] * g.shape[3], depth)
    part_steps = max(triton.cdiv(steps, triton.cdiv(2 * tiles.PROGRAMS, per_part * n // group)), 8)
    parts = triton.cdiv(steps, part_steps)
    sums = x.new_empty(n // group * parts, g.shape[1], k, k, x.shape[1], dtype=torch.float32)
    _weight_grad[(len(sums) * per_part,)](
        *operand(x, x, VECTOR), *operand(g, g, VECTOR),
        *operand(x_scale, sums, VECTOR)[:2], *operand(g_scale, sums, VECTOR)[:2], sums, gain,
        *x.shape[2:], x.shape[1] // VECTOR, *g.shape[2:], g.shape[1] // VECTOR,
        k, geometry.stride, geometry.dilation, geometry.padding, group, parts, part_steps,
        VECTOR, tiles.precision(x.dtype), tile.rows, tile.columns, depth,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True,
    )  # fmt: skip
    return sums.sum(0)[:filters, :, :, :channels].permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)
