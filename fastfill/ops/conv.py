"""Convolution fused with modulation, demodulation, noise, bias, activation and clamp."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from fastfill.ops import epilogue
from fastfill.ops.checks import autocast, check_companion, check_image, check_positive, operand
from fastfill.ops.epilogue import LINEAR, LRELU, NO_EPILOGUE, Activation, sum_dtype
from fastfill.ops.pointwise import finish, multiply, pixel_dot, scale_grad
from fastfill.ops.primitive import contiguous, needs_grad, primitive
from fastfill.ops.upfirdn import binomial, upfirdn

_ONE = (1, 1)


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
    """StyleGAN2's layer: `conv2d` with styles, "same" padding and, if `activate`, `LRELU`."""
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
    """skip + act(d * conv(styles * x, weight_gain * weight) + noise + bias + add).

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
    if (up, down) not in (_ONE, (2, 1), (1, 2)):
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
    tail = epilogue.arguments(x, (n, o, *size), None, noise, bias, add, skip, act)[1:]
    if up == 2:
        return upconvolve(x, weight, styles, weight_gain, scale, *tail)
    if down == 2:
        # A 1x1 kernel reads every second filtered sample, so only those are computed.
        keep, stride = ((2, 2), 1) if k == 1 else (_ONE, 2)
        x = upfirdn(multiply(x, styles), binomial(x), _ONE, keep, [(k + 1) // 2] * 4, False, 1.0, *NO_EPILOGUE)
        styles, padding = None, 0
    return finish(convolve, x, weight, styles, False, stride, dilation, padding, size, weight_gain, scale, *tail)


@primitive()
def upconvolve(
    x: Tensor,
    weight: Tensor,
    styles: Tensor | None,
    weight_gain: float,
    scale: Tensor | None,
    noise: Tensor | None,
    bias: Tensor | None,
    add: Tensor | None,
    skip: Tensor | None,
    slope: float,
    gain: float,
    clamp: float,
) -> Tensor:
    """A transposed convolution, the filter and the epilogue. Without gradients, a CPU does them in one pass."""
    k, tail = weight.shape[2], (noise, bias, add, skip, slope, gain, clamp)
    full = [2 * side + k - 2 for side in x.shape[2:]]
    # The scale is cheapest after the filter, but until it is applied the sums may not fit fp16.
    early, scale = (scale, None) if x.dtype == torch.float16 else (None, scale)
    x = convolve(x, weight.transpose(0, 1), styles, True, 2, 1, 0, full, weight_gain, early, *NO_EPILOGUE[1:])
    return finish(upfirdn, x, binomial(x), _ONE, _ONE, [(5 - k) // 2] * 4, False, 4.0, scale, *tail)


@primitive()
def demodulation_by(weight: Tensor, styles: Tensor, weight_gain: float) -> Tensor:
    """`demodulation` from the styles themselves, which a CPU does in one call."""
    if styles.shape[2:] == _ONE:
        return demodulation(weight, styles.to(sum_dtype(styles)).square(), weight_gain)
    return demodulation(weight, pixel_dot(styles, styles) / (styles.shape[2] * styles.shape[3]), weight_gain)


@primitive()
def demodulation(weight: Tensor, power: Tensor, weight_gain: float) -> Tensor:
    """d [N, O, 1, 1], from the mean square [N, I, 1, 1] of the styles."""
    energy = weight.to(sum_dtype(weight)).square().sum((2, 3))
    variance = (power.flatten(1)[:, None] * energy).sum(2)  # not a matmul, which autocast would narrow
    return (variance * weight_gain**2 + 1e-8).rsqrt()[:, :, None, None]


@primitive()
def convolve(
    x: Tensor,
    weight: Tensor,
    styles: Tensor | None,
    transposed: bool,
    stride: int,
    dilation: int,
    padding: int,
    size: Sequence[int],
    weight_gain: float,
    scale: Tensor | None,
    noise: Tensor | None,
    bias: Tensor | None,
    add: Tensor | None,
    skip: Tensor | None,
    slope: float,
    gain: float,
    clamp: float,
) -> Tensor:
    """`F.conv2d` or, if `transposed`, its adjoint with the same weight, giving `size`; then the epilogue."""
    if styles is not None:
        x = x * styles.to(x.dtype)
    weight = (weight if weight_gain == 1 else weight * weight_gain).to(x.dtype)
    if transposed:
        reach = dilation * (weight.shape[2] - 1) + 1 - 2 * padding
        extra = [out - (n - 1) * stride - reach for out, n in zip(size, x.shape[2:], strict=True)]
        x = F.conv_transpose2d(x, weight, None, stride, padding, extra, 1, dilation)
    else:
        x = F.conv2d(x, weight, None, stride, padding, dilation)
    return epilogue.apply(x, scale, noise, bias, add, skip, slope, gain, clamp)


def _convolve_save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.transposed, *ctx.geometry, _, ctx.weight_gain = inputs[3:9]
    epilogue.save(ctx, inputs, output, *inputs[:3])


def _convolve_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, styles, scale = ctx.saved_tensors[:4]
    want_x, want_weight, want_styles = ctx.needs_input_grad[:3]
    g, tail = epilogue.backward(ctx, dy)
    dx = dweight = dstyles = None
    if want_x or want_styles:
        adjoint = not ctx.transposed, *ctx.geometry, x.shape[2:], ctx.weight_gain
        product = convolve(g, weight, scale, *adjoint, *NO_EPILOGUE)
        dstyles = scale_grad(product, x, styles) if want_styles else None
        dx = multiply(product, styles) if want_x else None
    if want_weight:
        if needs_grad(x, g, styles, scale):
            x, g, styles, scale = multiply(x, styles), multiply(g, scale), None, None
        sides = (g, x, scale, styles) if ctx.transposed else (x, g, styles, scale)
        dweight = weight_grad(*sides, weight.shape[2], *ctx.geometry, ctx.weight_gain)
    return dx, dweight, dstyles, None, None, None, None, None, None, *tail


convolve.differentiate(_convolve_save, _convolve_backward)


@primitive(contiguous)
def weight_grad(
    x: Tensor,
    g: Tensor,
    x_scale: Tensor | None,
    g_scale: Tensor | None,
    k: int,
    stride: int,
    dilation: int,
    padding: int,
    weight_gain: float,
) -> Tensor:
    """The gradient of the weight in `F.conv2d`(x_scale * x), given the output's, g_scale * g.

    It is differentiable only without the scales.
    """
    x, g = (t if s is None else t * s.to(t.dtype) for t, s in ((x, x_scale), (g, g_scale)))
    dweight = conv2d_weight(x, (g.shape[1], x.shape[1], k, k), g, stride, padding, dilation)
    return dweight.to(sum_dtype(x)) * weight_gain


def _weight_grad_save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    *ctx.geometry, ctx.weight_gain = inputs[5:]
    ctx.save_for_backward(*inputs[:2])


def _weight_grad_backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
    x, g = ctx.saved_tensors
    dx, dg = (
        convolve(source, weight, None, transposed, *ctx.geometry, like.shape[2:], ctx.weight_gain, *NO_EPILOGUE)
        if wanted
        else None
        for source, like, transposed, wanted in zip((g, x), (x, g), (True, False), ctx.needs_input_grad, strict=False)
    )
    return dx, dg, None, None, None, None, None, None, None


weight_grad.differentiate(_weight_grad_save, _weight_grad_backward)
