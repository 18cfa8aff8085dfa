"""Convolution as an implicit matrix product on tensor cores, between modulation and the epilogue.

Rows are the output pixels of one image, columns the output channels, and the sum runs over taps times input channels
as one axis, so that no channel count wastes part of a step. A transposed convolution of stride s is s * s plain ones,
each writing one phase of the output with only the taps that reach it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfill.kernels import memory_format, tiles
from fastfill.kernels.arguments import Epilogue, Geometry
from fastfill.kernels.common import at, kernel, operand
from fastfill.kernels.memory_format import VECTOR


# fmt: off
@kernel
def _convolve(
    X, x_image, x_pixel, STYLES, styles_image, styles_pixel, WEIGHT, OUT, out_image, out_pixel,
    SCALE, scale_image, BIAS, bias_image, NOISE, noise_image, noise_pixel,
    ADD, add_image, add_pixel, SKIP, skip_image, skip_pixel, slope, gain, clamp,
    in_h, in_w, in_vectors, out_h, out_w, out_units, k, phases, stride, dilation, offset, row_tiles,
    MODULATION: tl.constexpr, IN_UNIT: tl.constexpr, OUT_UNIT: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):
    # fmt: on
    channels, filters = in_vectors * IN_UNIT, out_units * OUT_UNIT
    # Programs that read the same pixels run together.
    column_tiles = tl.cdiv(filters, COLUMNS)
    program = tl.program_id(0)
    column = program % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    program = program // column_tiles
    phase_y, phase_x = program // phases % phases, program % phases
    program = program // (phases * phases)
    row = program % row_tiles * ROWS + tl.arange(0, ROWS)
    image = program // row_tiles

    across = tl.cdiv(out_w, phases)
    first_y, first_x = (phase_y + offset) % phases, (phase_x + offset) % phases
    taps_x = tl.cdiv(k - first_x, phases)
    terms = tl.cdiv(k - first_y, phases) * taps_x * channels
    taps_x = tl.maximum(taps_x, 1)
    top = row // across * stride + (phase_y + offset) // phases
    left = row % across * stride + (phase_x + offset) // phases
    corner = (top * in_w + left)[:, None]
    windows = at(X, x_image, x_pixel, image, corner, IN_UNIT)
    kernels, in_columns = WEIGHT + column.to(tl.int64) * (k * k * channels), column < filters

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, tl.cdiv(terms, DEPTH)):
        term = start * DEPTH + tl.arange(0, DEPTH)
        tap, channel = term // channels, term % channels
        tap_y, tap_x = tap // taps_x, tap % taps_x
        y, x = top[:, None] + tap_y[None, :] * dilation, left[:, None] + tap_x[None, :] * dilation
        inside = (y.to(tl.uint32) < in_h) & (x.to(tl.uint32) < in_w) & (term < terms)[None, :]
        shift = ((tap_y * in_w + tap_x) * dilation)[None, :]
        a = tl.load(windows + (shift.to(tl.int64) * x_pixel * IN_UNIT + channel[None, :]), inside, other=0.0)
        if MODULATION == "channel":
            a *= tl.load(at(STYLES, styles_image, 0, image, image, IN_UNIT) + channel).to(a.dtype)[None, :]
        elif MODULATION == "spatial":
            styles = at(STYLES, styles_image, styles_pixel, image, corner + shift, IN_UNIT)
            a *= tl.load(styles + channel[None, :], inside, other=0.0)
        index = ((first_y + tap_y * phases) * k + first_x + tap_x * phases) * channels + channel
        b = tl.load(kernels[None, :] + index[:, None], (term < terms)[:, None] & in_columns[None, :], other=0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)

    out_y, out_x = row // across * phases + phase_y, row % across * phases + phase_x
    in_rows = (out_y < out_h) & (out_x < out_w)
    place, wanted = (out_y * out_w + out_x)[:, None], in_rows[:, None] & in_columns[None, :]
    if scale_image >= 0:
        total *= tl.load(SCALE + image.to(tl.int64) * scale_image + column, in_columns)[None, :]
    if bias_image >= 0:
        total += tl.load(BIAS + image.to(tl.int64) * bias_image + column, in_columns)[None, :]
    if noise_image >= 0:
        total += tl.load(at(NOISE, noise_image, noise_pixel, image, out_y * out_w + out_x, 1), in_rows)[:, None]
    if add_image >= 0:
        total += tl.load(at(ADD, add_image, add_pixel, image, place, OUT_UNIT) + column[None, :], wanted)
    total *= tl.where(total > 0, gain, gain * slope)
    total = tl.clamp(total, -clamp, clamp, propagate_nan=tl.PropagateNan.ALL)
    if skip_image >= 0:
        total += tl.load(at(SKIP, skip_image, skip_pixel, image, place, OUT_UNIT) + column[None, :], wanted)
    out = at(OUT, out_image, out_pixel, image, place, OUT_UNIT) + column[None, :]
    tl.store(out, total.to(OUT.dtype.element_ty), wanted)


def convolve(
    tile: tiles.Tile,
    x: Tensor,
    weight: Tensor,
    styles: Tensor | None,
    geometry: Geometry,
    weight_gain: float,
    epilogue: Epilogue,
) -> Tensor:
    """Run the `convolve` primitive, with a scale per channel. If transposed, it may not both stride and dilate."""
    size, stride, dilation, padding, transposed = geometry
    modulation = "none" if styles is None else "spatial" if memory_format.is_map(styles) else "channel"
    x = memory_format.aligned(x, x.dtype)
    styles = memory_format.aligned(styles, x.dtype if modulation == "spatial" else torch.float32)
    weight = memory_format.packed(weight.transpose(0, 1) if transposed else weight, weight_gain, x.dtype, VECTOR)
    scale, noise, bias, add, skip, act = memory_format.epilogue(epilogue, x.dtype)
    out = memory_format.empty((x.shape[0], weight.shape[0], *size), x)
    unit, floats = memory_format.unit(out, add, skip), x.new_empty(0, dtype=torch.float32)
    tile = tile.within_registers(x.dtype, unit == VECTOR)

    phases, *walk = (stride, 1, -dilation, padding) if transposed else (1, stride, dilation, -padding)
    row_tiles = triton.cdiv(triton.cdiv(size[0], phases) * triton.cdiv(size[1], phases), tile.rows)
    programs = x.shape[0] * row_tiles * phases * phases * triton.cdiv(out.shape[1], tile.columns)
    _convolve[(programs,)](
        *operand(x, x, VECTOR), *operand(styles, x, VECTOR), weight, *operand(out, x, unit),
        *operand(scale, floats)[:2], *operand(bias, floats)[:2], *operand(noise, floats),
        *operand(add, x, unit), *operand(skip, x, unit), *act,
        *x.shape[2:], x.shape[1] // VECTOR, *size, out.shape[1] // unit, weight.shape[2], phases, *walk, row_tiles,
        modulation, VECTOR, unit, tiles.precision(x.dtype),
        tile.rows, tile.columns, tiles.depth(x.dtype) // (2 if modulation == "spatial" else 1),
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True,
    )  # fmt: skip
    return out
