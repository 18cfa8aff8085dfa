"""The checks, the reference and the gradient of an `Epilogue`: skip + act(scale * x + noise + bias + add)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfill.kernels.arguments import LINEAR, Activation, Epilogue
from fastfill.ops.checks import noise_map, operand
from fastfill.ops.primitive import primitive


def check_epilogue(given: Epilogue, x: Tensor, shape: Sequence[int]) -> Epilogue:
    """Check a public op's epilogue against its input x and output `shape`, and give its tensors four dimensions."""
    act = given.act
    if not (0 <= act.slope <= 1 and act.gain > 0 and act.clamp > 0):
        raise ValueError(f"an activation needs a slope from 0 to 1 and a positive gain and clamp, got {act}")
    return Epilogue(
        operand("scale", given.scale, x, shape),
        noise_map(given.noise, x, shape),
        operand("bias", given.bias, x, (shape[0], shape[1], 1, 1)),
        operand("add", given.add, x, shape),
        operand("skip", given.skip, x, shape),
        Activation(float(act.slope), float(act.gain), float(act.clamp)),
    )


def apply_epilogue(x: Tensor, epilogue: Epilogue) -> Tensor:
    """Compute the epilogue in plain PyTorch."""
    if epilogue.scale is not None:
        x = x * epilogue.scale.to(x.dtype)
    for term in (epilogue.noise, epilogue.bias, epilogue.add):
        if term is not None:
            x = x + term.to(x.dtype)
    slope, gain, clamp = epilogue.act
    if slope != 1:
        x = F.leaky_relu(x, slope)
    if gain != 1:
        x = x * gain
    if clamp != math.inf:
        x = x.clamp(-clamp, clamp)
    return x if epilogue.skip is None else x + epilogue.skip.to(x.dtype)


def sum_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype for sums over x, at least fp32, because sums over pixels overflow half precision."""
    return torch.promote_types(x.dtype, torch.float32)


@primitive()
def epilogue_grad(
    dy: Tensor, y: Tensor, noise: Tensor | None, add: Tensor | None, act: Activation, sums: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Compute the gradient g before the activation and, if `sums`, three sums of it (else empty tensors).

    They are g over pixels, g * (scale * x + bias) over pixels, and g over channels. The activation is
    inverted to recover its input from its output `y`, so a layer stores one tensor instead of two.
    """
    (slope, gain, clamp), positive = act, y > 0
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


def save_epilogue(ctx: Any, y: Tensor, epilogue: Epilogue, *tensors: Tensor | None) -> None:
    """Keep what `epilogue_backward` needs, and the op's own `tensors`. There is no skip: see `with_epilogue`."""
    ctx.act = epilogue.act
    needs_y = epilogue.act != LINEAR or epilogue.scale is not None
    ctx.save_for_backward(y if needs_y else None, epilogue.scale, epilogue.noise, epilogue.bias, epilogue.add, *tensors)


def load_epilogue(ctx: Any) -> tuple[Tensor | None, Epilogue, list[Any]]:
    """Return what `save_epilogue` was given. y is None where the gradient does not need it."""
    y, scale, noise, bias, add, *tensors = ctx.saved_tensors
    return y, Epilogue(scale, noise, bias, add, act=ctx.act), tensors


def epilogue_backward(
    dy: Tensor, y: Tensor | None, epilogue: Epilogue, wanted: set[str]
) -> tuple[Tensor, dict[str, Tensor | None]]:
    """Compute the gradient of scale * x, and the `wanted` gradients of the epilogue's tensors.

    The scale's is right only for a non-zero scale per channel, as demodulation gives.
    """
    scale, noise, bias, add, _, act = epilogue
    of_scale, of_noise, of_bias = "epilogue_scale" in wanted, "epilogue_noise" in wanted, "epilogue_bias" in wanted
    g, sums = dy, of_scale or of_noise or of_bias
    if act != LINEAR or sums:
        terms = (noise, add) if of_scale else (None, None)
        g, over_pixels, weighted, over_channels = epilogue_grad(dy, dy if y is None else y, *terms, act, sums)
    gradients: dict[str, Tensor | None] = {}
    if scale is not None and of_scale:
        dscale = (weighted if bias is None else weighted - bias * over_pixels) / scale
        gradients["epilogue_scale"] = dscale.sum_to_size(scale.shape)
    if noise is not None and of_noise:
        gradients["epilogue_noise"] = over_channels.sum_to_size(noise.shape)
    if bias is not None and of_bias:
        gradients["epilogue_bias"] = over_pixels.sum_to_size(bias.shape)
    if add is not None and "epilogue_add" in wanted:
        gradients["epilogue_add"] = g.sum_to_size(add.shape)
    return g, gradients
