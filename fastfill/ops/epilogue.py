"""The tail that convolution, upfirdn and bias_act share: skip + act(scale * x + noise + bias + add).

Primitives end their arguments with (scale, noise, bias, add, skip, slope, gain, clamp). Every tensor among
them is None or four-dimensional, and broadcasts to the output.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfill.ops.checks import noise_plane, operand
from fastfill.ops.primitive import primitive


class Activation(NamedTuple):
    """clamp(gain * leaky_relu(x, slope), ±clamp)."""

    slope: float = 1.0
    gain: float = 1.0
    clamp: float = math.inf

    def scaled(self, factor: float) -> "Activation":
        return Activation(self.slope, self.gain * factor, self.clamp * factor)


LINEAR = Activation()
RELU = Activation(slope=0.0)
LRELU = Activation(slope=0.2, gain=math.sqrt(2), clamp=256.0)

NO_EPILOGUE = (None, None, None, None, None, *LINEAR)


def is_plain(tail: Sequence[Any]) -> bool:
    """Whether these eight arguments leave x as it is."""
    return all(t is None for t in tail[:5]) and tuple(tail[5:]) == LINEAR


def arguments(
    x: Tensor,
    shape: Sequence[int],
    scale: Tensor | None,
    noise: Tensor | None,
    bias: Tensor | None,
    add: Tensor | None,
    skip: Tensor | None,
    act: Activation,
) -> tuple[Any, ...]:
    """Check a public op's epilogue against its output `shape`, and put it in the form that primitives take."""
    if not (0 <= act.slope <= 1 and act.gain > 0 and act.clamp > 0):
        raise ValueError(f"an activation needs a slope from 0 to 1 and a positive gain and clamp, got {act}")
    return (
        operand("scale", scale, x, shape),
        noise_plane(noise, x, shape),
        operand("bias", bias, x, (shape[0], shape[1], 1, 1)),
        operand("add", add, x, shape),
        operand("skip", skip, x, shape),
        *map(float, act),
    )


def apply(
    x: Tensor,
    scale: Tensor | None,
    noise: Tensor | None,
    bias: Tensor | None,
    add: Tensor | None,
    skip: Tensor | None,
    slope: float,
    gain: float,
    clamp: float,
) -> Tensor:
    """The reference."""
    if scale is not None:
        x = x * scale.to(x.dtype)
    for term in (noise, bias, add):
        if term is not None:
            x = x + term.to(x.dtype)
    if slope != 1:
        x = F.leaky_relu(x, slope)
    if gain != 1:
        x = x * gain
    if clamp != math.inf:
        x = x.clamp(-clamp, clamp)
    return x if skip is None else x + skip.to(x.dtype)


def sum_dtype(x: Tensor) -> torch.dtype:
    """Sums over pixels overflow half precision."""
    return torch.promote_types(x.dtype, torch.float32)


@primitive()
def epilogue_grad(
    dy: Tensor, y: Tensor, noise: Tensor | None, add: Tensor | None, slope: float, gain: float, clamp: float, sums: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradient g before the activation and, if `sums`, three sums of it (else empty tensors).

    They are g over pixels, g * (scale * x + bias) over pixels, and g over channels. The activation is
    inverted to recover its input from its output `y`, so a layer stores one tensor instead of two.
    """
    positive = y > 0
    g = torch.where(y.abs() >= clamp, 0, torch.where(positive, dy * gain, dy * (gain * slope)))
    wide = sum_dtype(g)
    if not sums:
        return g, g.new_empty(0, dtype=wide), g.new_empty(0, dtype=wide), g.new_empty(0, dtype=wide)
    inner = torch.where(positive, y, y / (slope or 1)).to(wide) / gain
    for term in (noise, add):
        if term is not None:
            inner = inner - term
    return (
        g,
        g.sum((2, 3), keepdim=True, dtype=wide),
        (g * inner).sum((2, 3), keepdim=True),
        g.sum(1, keepdim=True, dtype=wide),
    )


def save(ctx: Any, inputs: Sequence[Any], output: Tensor, *tensors: Tensor | None) -> None:
    """Keep `tensors`, then what `backward` needs. The skip is None here: see `pointwise.finish`."""
    scale, noise, bias, add, _, *act = inputs[-8:]
    ctx.act = act
    ctx.shapes = [None if t is None else t.shape for t in (scale, noise, bias, add)]
    ctx.activated = tuple(act) != LINEAR
    ctx.save_for_backward(*tensors, scale, noise, bias, add, output if ctx.activated or scale is not None else None)


def backward(ctx: Any, dy: Tensor, *, of_scale: bool = True) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    """The gradient of scale * x, and those of the epilogue's eight arguments.

    The scale's is right only for a non-zero scale per channel, as demodulation gives; other callers
    turn `of_scale` off.
    """
    scale, noise, bias, add, y = ctx.saved_tensors[-5:]
    want_scale, want_noise, want_bias, want_add = ctx.needs_input_grad[-8:-4]
    want_scale = want_scale and of_scale
    sums = want_scale or want_noise or want_bias
    g, grads = dy, [None, None, None, None]
    if ctx.activated or sums:
        terms = (noise, add) if want_scale else (None, None)
        g, over_pixels, weighted, over_channels = epilogue_grad(dy, dy if y is None else y, *terms, *ctx.act, sums)
        if want_scale:
            grads[0] = (weighted if bias is None else weighted - bias * over_pixels) / scale
        if want_noise:
            grads[1] = over_channels
        if want_bias:
            grads[2] = over_pixels
    summed = [
        None if grad is None else grad.sum_to_size(shape)
        for grad, shape in zip([*grads[:3], g if want_add else None], ctx.shapes, strict=True)
    ]
    return g, (*summed, None, None, None, None)
