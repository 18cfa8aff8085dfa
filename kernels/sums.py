"""The reductions around a convolution, all in fp32. Programs write partial sums, so results repeat bit for bit."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfill.kernels import memory_format, tiles
from fastfill.kernels.arguments import Activation
from fastfill.kernels.common import at, kernel, operand


@triton.jit
def _shard(pixels, channels, parts, span, COLUMNS: tl.constexpr):
    """Return this program's image, part, block of channels, channels, and range of pixels."""
    blocks = tl.cdiv(channels, COLUMNS)
    block, part = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    first = part % parts * span
    column = block * COLUMNS + tl.arange(0, COLUMNS)
    return part // parts, part.to(tl.int64), block, column, first, tl.minimum(first + span, pixels)


# fmt: off
@kernel
def _epilogue_grad(
    DY, dy_image, dy_pixel, Y, y_image, y_pixel, G, g_image, g_pixel, NOISE, noise_image, noise_pixel,
    ADD, add_image, add_pixel, OVER_PIXELS, WEIGHTED, OVER_CHANNELS, slope, gain, clamp, undo_slope,
    pixels, units, parts, span,
    SUMS: tl.constexpr, UNIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    # fmt: on
    channels = units * UNIT
    image, part, block, column, first, last = _shard(pixels, channels, parts, span, COLUMNS)
    over_pixels, weighted = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(first, last, ROWS):
        pixel = (start + tl.arange(0, ROWS))[:, None]
        wanted = (pixel < last) & (column < channels)[None, :]
        dy = tl.load(at(DY, dy_image, dy_pixel, image, pixel, UNIT) + column[None, :], wanted, other=0.0)
        y = tl.load(at(Y, y_image, y_pixel, image, pixel, UNIT) + column[None, :], wanted, other=0.0).to(tl.float32)
        g = tl.where(tl.abs(y) >= clamp, 0.0, dy.to(tl.float32) * tl.where(y > 0, gain, gain * slope))
        tl.store(at(G, g_image, g_pixel, image, pixel, UNIT) + column[None, :], g.to(dy.dtype), wanted)
        if SUMS:
            inner = y * tl.where(y > 0, 1 / gain, undo_slope / gain)
            if noise_image >= 0:
                inner -= tl.load(at(NOISE, noise_image, noise_pixel, image, pixel, 1), pixel < last, other=0.0)
            if add_image >= 0:
                inner -= tl.load(at(ADD, add_image, add_pixel, image, pixel, UNIT) + column[None, :], wanted, other=0.0)
            over_pixels += g
            weighted += g * inner
            plane = image.to(tl.int64) * tl.cdiv(channels, COLUMNS) + block
            tl.store(OVER_CHANNELS + plane * pixels + pixel, tl.sum(g, 1)[:, None], pixel < last)
    if SUMS:
        tl.store(OVER_PIXELS + part * channels + column, tl.sum(over_pixels, 0), column < channels)
        tl.store(WEIGHTED + part * channels + column, tl.sum(weighted, 0), column < channels)


# fmt: off
@kernel
def _pixel_dot(
    A, a_image, a_pixel, B, b_image, b_pixel, OUT, pixels, units, parts, span,
    UNIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    # fmt: on
    channels = units * UNIT
    image, part, _, column, first, last = _shard(pixels, channels, parts, span, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(first, last, ROWS):
        pixel = (start + tl.arange(0, ROWS))[:, None]
        wanted = (pixel < last) & (column < channels)[None, :]
        a = tl.load(at(A, a_image, a_pixel, image, pixel, UNIT) + column[None, :], wanted, other=0.0)
        b = tl.load(at(B, b_image, b_pixel, image, pixel, UNIT) + column[None, :], wanted, other=0.0)
        total += a.to(tl.float32) * b.to(tl.float32)
    tl.store(OUT + part * channels + column, tl.sum(total, 0), column < channels)


@kernel
def _demodulation(WEIGHT, POWER, OUT, weight_gain, images, channels, taps, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    blocks, terms = tl.cdiv(images, ROWS), channels * taps
    out = (tl.program_id(0) // blocks).to(tl.int64)
    image = (tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    total = tl.zeros((ROWS, DEPTH), tl.float32)
    for start in range(0, terms, DEPTH):
        term = (start + tl.arange(0, DEPTH))[None, :]
        weight = tl.load(WEIGHT + out * terms + term, term < terms, other=0.0).to(tl.float32)
        wanted = (image < images)[:, None] & (term < terms)
        total += weight * weight * tl.load(POWER + image[:, None] * channels + term // taps, wanted, other=0.0)
    variance = tl.sum(total, 1) * weight_gain * weight_gain
    tl.store(OUT + image * (tl.num_programs(0) // blocks) + out, tl.rsqrt(variance + 1e-8), image < images)


class _Split:
    """Divides a tensor among programs: each takes `span` pixels of one image, for one block of channels."""

    def __init__(self, x: Tensor, unit: int) -> None:
        n, channels, height, width = x.shape
        pixels, columns = height * width, 64 if channels > 16 else 16
        rows = 2048 // columns
        self.blocks = triton.cdiv(channels, columns)
        span = rows * triton.cdiv(triton.cdiv(pixels, rows), triton.cdiv(8 * tiles.PROGRAMS, n * self.blocks))
        self.parts = triton.cdiv(pixels, span)
        self.grid = (n * self.parts * self.blocks,)
        self.sizes = pixels, channels // unit, self.parts, span
        self.constants = {"UNIT": unit, "ROWS": rows, "COLUMNS": columns, "num_warps": 8, "enable_fp_fusion": True}


def epilogue_grad(
    dy: Tensor, y: Tensor, noise: Tensor | None, add: Tensor | None, act: Activation, sums: bool
) -> tuple[Tensor, ...]:
    (n, c, h, w), (slope, gain, clamp) = dy.shape, act
    clamp = torch.tensor(clamp, dtype=y.dtype, device="cpu").item()  # a clamped output was rounded when it was stored
    g = memory_format.empty(dy.shape, dy)
    dy = memory_format.pixels(dy, dy.dtype)
    y, add = memory_format.pixels(y, y.dtype), memory_format.pixels(add, y.dtype)
    noise, unit = memory_format.pixels(noise, torch.float32), memory_format.unit(dy, y, g, add)
    split = _Split(dy, unit)
    shapes = [(n, split.parts, c, 1, 1), (n, split.parts, c, 1, 1), (n, split.blocks, 1, h, w)]
    partial = [dy.new_empty(shape if sums else 0, dtype=torch.float32) for shape in shapes]
    _epilogue_grad[split.grid](
        *operand(dy, dy, unit), *operand(y, y, unit), *operand(g, g, unit), *operand(noise, partial[0]),
        *operand(add, y, unit), *partial, slope, gain, clamp, 1 / (slope or 1), *split.sizes, sums, **split.constants,
    )  # fmt: skip
    return g, *(t.sum(1) if sums else t for t in partial)


def pixel_dot(a: Tensor, b: Tensor) -> Tensor:
    a, b = memory_format.pixels(a, a.dtype), memory_format.pixels(b, b.dtype)
    unit = memory_format.unit(a, b)
    split = _Split(a, unit)
    partial = a.new_empty(a.shape[0], split.parts, a.shape[1], 1, 1, dtype=torch.float32)
    _pixel_dot[split.grid](*operand(a, a, unit), *operand(b, b, unit), partial, *split.sizes, **split.constants)
    return partial.sum(1)


def demodulation(weight: Tensor, power: Tensor, weight_gain: float) -> Tensor:
    (filters, channels, k, _), images, rows = weight.shape, len(power), 4
    out = memory_format.empty((images, filters, 1, 1), power, torch.float32)
    _demodulation[(filters * triton.cdiv(images, rows),)](
        weight.contiguous(), power.float().contiguous(), out, weight_gain, images, channels, k * k, rows, 1024,
        enable_fp_fusion=True,
    )  # fmt: skip
    return out
