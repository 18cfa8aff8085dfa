"""What the Triton kernels share."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastfill.kernels.layout import steps


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, specialised on no integer's value, so that one compilation serves every size.

    Pointers and constants have upper-case names. What the compiler must know of alignment comes from strides and
    channel counts that arrive in units of a vector, and are multiplied out in the kernel.
    """
    numbers = [name for name in inspect.signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=numbers)


def operand(t: Tensor | None, stand_in: Tensor, unit: int = 1) -> tuple[Tensor, int, int]:
    """A pointer and its two `steps`. An absent operand has negative ones: a test at run time saves a compilation."""
    return (stand_in, -1, -1) if t is None else (t, *steps(t, unit))


@triton.jit
def at(BASE, image_step, pixel_step, image, pixel, UNIT: tl.constexpr):
    return BASE + (image.to(tl.int64) * image_step + pixel.to(tl.int64) * pixel_step) * UNIT
