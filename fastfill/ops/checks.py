"""Argument checks shared by the public ops."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def check_image(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {getattr(x, 'dtype', type(x).__name__)}")
    if x.ndim != 4 or 0 in x.shape[1:]:
        raise ValueError(f"{name} must have four dimensions, none empty but the first, got {list(x.shape)}")


def check_companion(name: str, t: Tensor, x: Tensor) -> None:
    """Check that `t` has the device of `x`, and its dtype or float32."""
    if not isinstance(t, Tensor) or t.dtype not in (x.dtype, torch.float32):
        raise TypeError(f"{name} must be a {x.dtype} tensor like the input, got {getattr(t, 'dtype', type(t))}")
    if not (t.is_cpu and x.is_cpu) and t.device != x.device:
        raise ValueError(f"{name} is on {t.device}, but the input is on {x.device}")


def check_positive(**values: int) -> None:
    for name, value in values.items():
        if not isinstance(value, int) or not 1 <= value < 1 << 16:
            raise ValueError(f"{name} must be an integer from 1 to 65535, got {value!r}")


def operand(name: str, t: Tensor | None, x: Tensor, shape: Sequence[int]) -> Tensor | None:
    """Return `t` as four dimensions that broadcast to `shape`. [C] and [N, C] hold a value per channel."""
    if t is None:
        return None
    check_companion(name, t, x)
    (n, c, h, w), given = shape, tuple(t.shape)
    sides = (1, *given, 1, 1) if len(given) == 1 else (*given, 1, 1) if len(given) == 2 else given
    if len(sides) != 4 or sides[0] not in (1, n) or sides[1] != c or sides[2:] not in ((1, 1), (h, w)):
        raise ValueError(f"{name} must be [{c}], [{n}, {c}] or {list(shape)}, got {list(given)}")
    return t if len(given) == 4 else t.reshape(*sides)


def noise_map(noise: Tensor | None, x: Tensor, shape: Sequence[int]) -> Tensor | None:
    """Return `noise` as [N or 1, 1, H, W]."""
    if noise is None:
        return None
    check_companion("noise", noise, x)
    n, _, h, w = shape
    if noise.shape not in ((h, w), (1, 1, h, w), (n, 1, h, w)):
        raise ValueError(f"noise must be [{h}, {w}] or [{n}, 1, {h}, {w}], got {list(noise.shape)}")
    return noise[None, None] if noise.ndim == 2 else noise


def autocast(x: Tensor) -> Tensor:
    """Return `x` in the precision that an enclosing `torch.autocast` asks of a convolution."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if _is_casting(x) and x.dtype != torch.float64 else x


def no_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Turn autocast off on x's device. If it is off already, this costs far less than `torch.autocast` does."""
    return torch.autocast(x.device.type, enabled=False) if _is_casting(x) else nullcontext()


def _is_casting(x: Tensor) -> bool:
    device = "cpu" if x.is_cpu else x.device.type
    return device != "meta" and torch.is_autocast_enabled(device)
