"""Convolution fused with modulation, demodulation, noise, bias, activation and clamp."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from fastfill.kernels.arguments import LINEAR, LRELU, NO_EPILOGUE, Activation, Epilogue, Geometry, Resampling
from fastfill.ops.checks import autocast, check_companion, check_image, check_positive, operand
from fastfill.ops.epilogue import (
    apply_epilogue,
    check_epilogue,
    epilogue_backward,
    load_epilogue,
    save_epilogue,
    sum_dtype,
)
from fastfill.ops.pointwise import multiply, pixel_dot, scale_grad, with_epilogue
from fastfill.ops.primitive import Gradients, contiguous, needs_grad, primitive
from fastfill.ops.upfirdn import binomial, upfirdn


def modulated_conv2d(
    x: Tensor,
    weight: Tensor,
    styles: Tensor,
    *,
    up: int = 1,
    demodulate: bool = True,
    noise: Tensor | None = None,
    bias: Tensor | None = None,
    activate: bool = False,
) -> Tensor:
    """Compute StyleGAN2's layer: `conv2d` with styles, "same" padding and, if `activate`, `LRELU`."""
    act = LRELU if activate else LINEAR
    return conv2d(x, weight, up=up, styles=styles, demodulate=demodulate, noise=noise, bias=bias, act=act)


def conv2d(
    x: Tensor,
    weight: Tensor,
    *,
    up: int = 1,
    down: int = 1,
    stride: int = 1,
    padding: int | None = None,
    dilation: int = 1,
    weight_gain: float = 1.0,
    styles: Tensor | None = None,
    demodulate: bool | Tensor = False,
    noise: Tensor | None = None,
    bias: Tensor | None = None,
    add: Tensor | None = None,
    act: Activation = LINEAR,
    skip: Tensor | None = None,
) -> Tensor:
    """Compute skip + act(d * conv(styles * x, weight_gain * weight) + noise + bias + add).

    x is [N, I, H, W] and weight [O, I, k, k]. `styles` is [N, I] or, for spatial modulation, [N, I, H, W]; with
    `demodulate`, d gives each output channel unit variance. Where `styles` is cut from a larger map, `demodulate` may
    be that map. The rest is as in `bias_act`.

    `up=2` is a transposed convolution followed by the [1, 3, 3, 1] filter, and `down=2` that filter followed by a
    strided one. `stride`, `dilation` and `padding` (by default "same") belong to the plain convolution.
    """
    check_image("x", x)
    check_image("weight", weight)
    x = autocast(x)
    check_companion("weight", weight, x)
    check_positive(stride=stride, dilation=dilation)
    n, c, h, w = x.shape
    o, i, k, kw = weight.shape
    if i != c or k != kw or o == 0:
        raise ValueError(f"weight must be [out, {c}, k, k] for an input of {list(x.shape)}, got {list(weight.shape)}")
    if (up, down) not in ((1, 1), (2, 1), (1, 2)):
        raise ValueError(f"one of up and down may be 2 and the other must be 1, got up={up!r}, down={down!r}")
    if up != down and (stride, dilation, padding) != (1, 1, None):
        raise ValueError("stride, dilation and padding do not combine with up or down")
    if padding is None:
        if k % 2 == 0:
            raise ValueError(f'"same" padding needs an odd kernel size, got {k}')
        padding = dilation * (k // 2)
    elif not isinstance(padding, int) or not 0 <= padding < 1 << 16:
        raise ValueError(f"padding must be an integer from 0 to 65535, got {padding!r}")
    size = [((s + 2 * padding - dilation * (k - 1) - 1) // stride + 1) * up // down for s in (h, w)]
    if min(size) < 1:
        raise ValueError(f"an input of {h}x{w} is too small for this {k}x{k} convolution")

    styles = operand("styles", styles, x, x.shape)
    weight_gain = float(weight_gain)
    whole, scale = styles, None
    if isinstance(demodulate, Tensor):
        whole = operand("demodulate", demodulate, x, (n, c, *(1, 1, *demodulate.shape[2:])[-2:]))
    if isinstance(demodulate, Tensor) or demodulate:
        whole = weight.new_ones(1, c, 1, 1) if whole is None else whole
        by = demodulation_by if whole.dtype == weight.dtype else demodulation_by.reference
        scale = by(weight, whole, weight_gain)
    epilogue = check_epilogue(Epilogue(None, noise, bias, add, skip, act), x, (n, o, *size))
    if scale is not None:
        epilogue = epilogue._replace(scale=scale)
    if up == 2:
        return upconvolve(x, weight, styles, weight_gain, epilogue)
    if down == 2:
        # A 1x1 kernel reads every second filtered sample, so only those are computed.
        keep, stride = ((2, 2), 1) if k == 1 else ((1, 1), 2)
        x = upfirdn(multiply(x, styles), binomial(x), Resampling(down=keep, pad=[(k + 1) // 2] * 4), NO_EPILOGUE)
        styles, padding = None, 0
    geometry = Geometry(size, stride, dilation, padding)
    return with_epilogue(convolve, x, weight, styles, geometry, weight_gain, epilogue=epilogue)


@primitive()
def upconvolve(x: Tensor, weight: Tensor, styles: Tensor | None, weight_gain: float, epilogue: Epilogue) -> Tensor:
    """Apply a transposed convolution, the filter and the epilogue. Without gradients, a CPU does so in one kernel."""
    k, early = weight.shape[2], NO_EPILOGUE
    # The scale is cheapest after the filter, but until it is applied the sums may not fit fp16.
    if x.dtype == torch.float16:
        early, epilogue = Epilogue(scale=epilogue.scale), epilogue._replace(scale=None)
    geometry = Geometry([2 * side + k - 2 for side in x.shape[2:]], stride=2, transposed=True)
    x = convolve(x, weight.transpose(0, 1), styles, geometry, weight_gain, early)
    return with_epilogue(upfirdn, x, binomial(x), Resampling(pad=[(5 - k) // 2] * 4, gain=4.0), epilogue=epilogue)


@primitive()
def demodulation_by(weight: Tensor, styles: Tensor, weight_gain: float) -> Tensor:
    """Compute `demodulation` from the styles themselves, which a CPU does in one call."""
    if styles.shape[2:] == (1, 1):
        return demodulation(weight, styles.to(sum_dtype(styles)).square(), weight_gain)
    return demodulation(weight, pixel_dot(styles, styles) / (styles.shape[2] * styles.shape[3]), weight_gain)


@primitive()
def demodulation(weight: Tensor, power: Tensor, weight_gain: float) -> Tensor:
    """Compute d [N, O, 1, 1] from the mean square [N, I, 1, 1] of the styles."""
    energy = weight.to(sum_dtype(weight)).square().sum((2, 3))
    variance = (power.flatten(1)[:, None] * energy).sum(2)  # not a matmul, which autocast would narrow
    return (variance * weight_gain**2 + 1e-8).rsqrt()[:, :, None, None]


@primitive()
def convolve(
    x: Tensor, weight: Tensor, styles: Tensor | None, geometry: Geometry, weight_gain: float, epilogue: Epilogue
) -> Tensor:
    """Apply `F.conv2d`, or its adjoint with the same weight, to styles * x, and then the epilogue."""
    size, stride, dilation, padding, transposed = geometry
    if styles is not None:
        x = x * styles.to(x.dtype)
    weight = (weight if weight_gain == 1 else weight * weight_gain).to(x.dtype)
    if transposed:
        reach = dilation * (weight.shape[2] - 1) + 1 - 2 * padding
        extra = [out - (n - 1) * stride - reach for out, n in zip(size, x.shape[2:], strict=True)]
        x = F.conv_transpose2d(x, weight, None, stride, padding, extra, 1, dilation)
    else:
        x = F.conv2d(x, weight, None, stride, padding, dilation)
    return apply_epilogue(x, epilogue)


def _convolve_save(
    ctx: Any, y: Tensor, x: Tensor, weight: Tensor, styles: Any, geometry: Geometry, gain: float, epilogue: Epilogue
) -> None:
    ctx.geometry, ctx.gain = geometry, gain
    save_epilogue(ctx, y, epilogue, x, weight, styles)


def _convolve_backward(ctx: Any, dy: Tensor, wanted: set[str]) -> Gradients:
    y, epilogue, (x, weight, styles) = load_epilogue(ctx)
    g, gradients = epilogue_backward(dy, y, epilogue, wanted)
    scale, k, adjoint = epilogue.scale, weight.shape[2], ctx.geometry.adjoint(x.shape[2:])
    if "x" in wanted or "styles" in wanted:
        product = convolve(g, weight, scale, adjoint, ctx.gain, NO_EPILOGUE)
        gradients["styles"] = scale_grad(product, x, styles) if "styles" in wanted else None
        gradients["x"] = multiply(product, styles) if "x" in wanted else None
    if "weight" in wanted:
        if needs_grad(x, g, styles, scale):
            x, g, styles, scale = multiply(x, styles), multiply(g, scale), None, None
        if ctx.geometry.transposed:
            gradients["weight"] = weight_grad(g, x, scale, styles, k, adjoint, ctx.gain)
        else:
            gradients["weight"] = weight_grad(x, g, styles, scale, k, ctx.geometry, ctx.gain)
    return gradients


convolve.differentiate(_convolve_save, _convolve_backward)


@primitive(contiguous)
def weight_grad(
    x: Tensor, g: Tensor, x_scale: Tensor | None, g_scale: Tensor | None, k: int, geometry: Geometry, gain: float
) -> Tensor:
    """Compute the gradient of a k x k weight in `F.conv2d`(x_scale * x, gain * weight), from the output's, g_scale * g.

    It is differentiable only without the scales.
    """
    x, g = (t if s is None else t * s.to(t.dtype) for t, s in ((x, x_scale), (g, g_scale)))
    dweight = conv2d_weight(x, (g.shape[1], x.shape[1], k, k), g, geometry.stride, geometry.padding, geometry.dilation)
    return dweight.to(sum_dtype(x)) * gain


def _weight_grad_save(
    ctx: Any, y: Tensor, x: Tensor, g: Tensor, x_scale: None, g_scale: None, k: int, geometry: Geometry, gain: float
) -> None:
    ctx.geometry, ctx.gain = geometry, gain
    ctx.save_for_backward(x, g)


def _weight_grad_backward(ctx: Any, weight: Tensor, wanted: set[str]) -> Gradients:
    x, g = ctx.saved_tensors
    return {
        name: convolve(other, weight, None, geometry, ctx.gain, NO_EPILOGUE)
        for name, other, geometry in (("x", g, ctx.geometry.adjoint(x.shape[2:])), ("g", x, ctx.geometry))
        if name in wanted
    }


weight_grad.differentiate(_weight_grad_save, _weight_grad_backward)
