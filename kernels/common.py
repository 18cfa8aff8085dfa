"""What the Triton kernels share."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastfill.kernels.memory_format import strides


def kernel(function: Callable[..., None]) -> Any:
    """Apply `triton.jit`, specialised on no integer's value, so that one compilation serves every size.

    Pointers and constants have upper-case names. What the compiler must know of alignment comes from strides and
    channel counts that arrive in units of a vector, and are multiplied out in the kernel.
    """
    numbers = [name for name in inspect.signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=numbers)


def operand(t: Tensor | None, stand_in: Tensor, unit: int = 1) -> tuple[Tensor, int, int]:
    """Return a pointer and its two `strides`. These are negative for None: a run-time test saves a compilation."""
    return (stand_in, -1, -1) if t is None else (t, *strides(t, unit))


@triton.jit
def at(BASE, image_stride, pixel_stride, image, pixel, UNIT: tl.constexpr):
    return BASE + (image.to(tl.int64) * image_stride + pixel.to(tl.int64) * pixel_stride) * UNIT
