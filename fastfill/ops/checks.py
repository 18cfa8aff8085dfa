"""Argument checks shared by the public ops."""

from collections.abc import Sequence

import torch
from torch import Tensor


def check_image(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {getattr(x, 'dtype', type(x).__name__)}")
    if x.ndim != 4 or 0 in x.shape[1:]:
        raise ValueError(f"{name} must have four dimensions, none empty but the first, got {list(x.shape)}")


def check_companion(name: str, t: Tensor, x: Tensor) -> None:
    """`t` is used with `x`: it has the same device, and the same dtype or float32."""
    if not isinstance(t, Tensor) or t.dtype not in (x.dtype, torch.float32):
        raise TypeError(f"{name} must be a {x.dtype} tensor like the input, got {getattr(t, 'dtype', type(t))}")
    if t.device != x.device:
        raise ValueError(f"{name} is on {t.device}, but the input is on {x.device}")


def check_positive(**values: int) -> None:
    for name, value in values.items():
        if not isinstance(value, int) or not 1 <= value < 1 << 16:
            raise ValueError(f"{name} must be an integer from 1 to 65535, got {value!r}")


def operand(name: str, t: Tensor | None, x: Tensor, shape: Sequence[int]) -> Tensor | None:
    """`t` as four dimensions that broadcast to `shape`. [C] and [N, C] hold a value per channel."""
    if t is None:
        return None
    check_companion(name, t, x)
    view = t[None, :, None, None] if t.ndim == 1 else t[:, :, None, None] if t.ndim == 2 else t
    n, c, h, w = shape
    if view.ndim != 4 or view.shape[0] not in (1, n) or view.shape[1] != c or view.shape[2:] not in ((1, 1), (h, w)):
        raise ValueError(f"{name} must be [{c}], [{n}, {c}] or {list(shape)}, got {list(t.shape)}")
    return view


def noise_plane(noise: Tensor | None, x: Tensor, shape: Sequence[int]) -> Tensor | None:
    """`noise` as [N or 1, 1, H, W]."""
    if noise is None:
        return None
    check_companion("noise", noise, x)
    n, _, h, w = shape
    if noise.shape not in ((h, w), (1, 1, h, w), (n, 1, h, w)):
        raise ValueError(f"noise must be [{h}, {w}] or [{n}, 1, {h}, {w}], got {list(noise.shape)}")
    return noise[None, None] if noise.ndim == 2 else noise


def autocast(x: Tensor) -> Tensor:
    """`x` in the precision that an enclosing `torch.autocast` asks of a convolution."""
    device = x.device.type
    if x.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return x.to(torch.get_autocast_dtype(device))
    return x
