"""Upsample, filter and downsample."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfill.kernels.arguments import LINEAR, Activation, Epilogue, Resampling, upfirdn_format
from fastfill.ops.checks import check_image, check_positive
from fastfill.ops.epilogue import (
    apply_epilogue,
    check_epilogue,
    epilogue_backward,
    load_epilogue,
    save_epilogue,
    sum_dtype,
)
from fastfill.ops.pointwise import with_epilogue
from fastfill.ops.primitive import Gradients, needs_grad, primitive


def upfirdn2d(
    x: Tensor,
    f: Tensor | None,
    up: int | Sequence[int] = 1,
    down: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    flip_filter: bool = False,
    gain: float = 1,
    *,
    noise: Tensor | None = None,
    bias: Tensor | None = None,
    add: Tensor | None = None,
    act: Activation = LINEAR,
    skip: Tensor | None = None,
) -> Tensor:
    """Put up - 1 zeros after each sample of x [N, C, H, W], pad, convolve with `f` and keep every `down`-th sample.

    `f` is 1-D (separable) or 2-D, is used as given and gets no gradient; `flip_filter` correlates instead.
    `up` and `down` are n or [x, y]; `padding` is n, [x, y] or [x0, x1, y0, y1], and crops where negative.
    The keyword arguments fuse a `bias_act` onto the result.
    """
    check_image("x", x)
    f = torch.ones(1, device=x.device) if f is None else torch.as_tensor(f, device=x.device)
    if f.ndim not in (1, 2) or f.numel() == 0:
        raise ValueError(f"f must be a 1-D or 2-D filter, got shape {list(f.shape)}")
    if needs_grad(f):
        raise ValueError("f gets no gradient; pass f.detach()")
    f = f.to(sum_dtype(x))
    ups, downs, pads = _per_axis("up", up, 2), _per_axis("down", down, 2), _per_axis("padding", padding, 4)
    check_positive(up=min(ups), down=min(downs))
    resampling = Resampling(ups, downs, pads, bool(flip_filter), float(gain))
    shape = resampling.output_shape(x, f)
    if min(shape[2:]) < 1:
        raise ValueError(f"a filter of {list(f.shape)} does not fit {list(x.shape)} with up {up} and padding {padding}")
    epilogue = check_epilogue(Epilogue(None, noise, bias, add, skip, act), x, shape)
    return with_epilogue(upfirdn, x, f, resampling, epilogue=epilogue)


def upsample2d(x: Tensor) -> Tensor:
    """Double the size of x [N, C, H, W] through the [1, 3, 3, 1] filter."""
    return upfirdn2d(x, binomial(x), up=2, padding=[2, 1, 2, 1], gain=4)


def downsample2d(x: Tensor) -> Tensor:
    """Halve the size of x [N, C, H, W] through the [1, 3, 3, 1] filter."""
    return upfirdn2d(x, binomial(x), down=2, padding=1)


def binomial(x: Tensor) -> Tensor:
    """Return [1, 3, 3, 1] / 8 for filtering `x`."""
    return constant((0.125, 0.375, 0.375, 0.125), x)


def constant(taps: tuple[float, ...], x: Tensor) -> Tensor:
    """Return `taps` for filtering `x`, read-only. Each device caches its copy, since a CUDA graph cannot make one."""
    dtype = sum_dtype(x)
    if torch.compiler.is_compiling() or type(x) is not Tensor:
        return torch.tensor(taps, device=x.device, dtype=dtype)
    return _cached(taps, x.device, dtype)


@functools.cache
@torch.inference_mode(False)
def _cached(taps: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor(taps, device=device, dtype=dtype)


def _per_axis(name: str, value: int | Sequence[int], count: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    if len(values) not in (1, 2, count) or not all(isinstance(v, int) and abs(v) < 1 << 16 for v in values):
        raise ValueError(f"{name} must be an integer or a list of up to {count}, each under 65536, got {value!r}")
    return [v for v in values for _ in range(count // len(values))]


@primitive(lambda x, f, resampling, epilogue: upfirdn_format(x, epilogue))
def upfirdn(x: Tensor, f: Tensor, resampling: Resampling, epilogue: Epilogue) -> Tensor:
    (n, c, h, w), (up, down, pad, flip, gain) = x.shape, resampling
    taps = (f if f.ndim == 2 else f[:, None] * f) * gain
    taps = (taps if flip else taps.flip(0, 1)).to(x.dtype).expand(c, 1, -1, -1)
    if max(up) > 1:
        x = F.pad(x[:, :, :, None, :, None], [0, up[0] - 1, 0, 0, 0, up[1] - 1]).reshape(n, c, h * up[1], w * up[0])
    if pad[0] == pad[1] >= 0 and pad[2] == pad[3] >= 0:
        x = F.conv2d(x, taps, stride=(down[1], down[0]), padding=(pad[2], pad[0]), groups=c)
    else:
        x = F.pad(x, [max(p, 0) for p in pad])
        left, right, top, bottom = (max(-p, 0) for p in pad)
        x = x[:, :, top : x.shape[2] - bottom, left : x.shape[3] - right]
        x = F.conv2d(x, taps, stride=(down[1], down[0]), groups=c)
    return apply_epilogue(x, epilogue)


def _save(ctx: Any, y: Tensor, x: Tensor, f: Tensor, resampling: Resampling, epilogue: Epilogue) -> None:
    up, down, pad, flip, gain = resampling
    adjoint_pad = []
    for axis in (0, 1):
        before, taps = pad[2 * axis], f.shape[0 if axis else -1]
        after = x.shape[3 - axis] * up[axis] - y.shape[3 - axis] * down[axis] + before - up[axis] + 1
        adjoint_pad += [taps - 1 - before, after]
    ctx.adjoint = Resampling(up=down, down=up, pad=adjoint_pad, flip=not flip, gain=gain)
    save_epilogue(ctx, y, epilogue, f)


def _backward(ctx: Any, dy: Tensor, wanted: set[str]) -> Gradients:
    y, epilogue, (f,) = load_epilogue(ctx)
    g, gradients = epilogue_backward(dy, y, epilogue, wanted)
    if "x" in wanted:
        # A scale per channel commutes with the filter, so the adjoint's epilogue applies it.
        gradients["x"] = upfirdn(g, f, ctx.adjoint, Epilogue(scale=epilogue.scale))
    return gradients


upfirdn.differentiate(_save, _backward)
