"""Tensors in the form that GPU kernels read. This module does not import Triton."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

VECTOR = 8
"""Channels in a 16-byte load of half precision."""

_constants: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, Tensor]] = weakref.WeakKeyDictionary()


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last)


def is_map(t: Tensor | None) -> bool:
    """Whether `t` varies from pixel to pixel."""
    return t is not None and t.shape[2:] != (1, 1)


def steps(t: Tensor, unit: int = 1) -> tuple[int, int]:
    """How many `unit`s lie between images and between pixels; 0 where `t` broadcasts."""
    n, _, h, w = t.shape
    image, _, row, pixel = t.stride()
    return (image if n > 1 else 0) // unit, (pixel if w > 1 else row if h > 1 else 0) // unit


def is_pixels(t: Tensor) -> bool:
    """Whether channels are adjacent and pixels evenly spaced, as in a channels-last tensor or a slice of channels."""
    _, c, h, w = t.shape
    _, channel, row, pixel = t.stride()
    return (c == 1 or channel == 1) and (h == 1 or w == 1 or row == w * pixel) and not t.is_neg()


def is_aligned(t: Tensor) -> bool:
    """Whether every pixel is a whole number of aligned vectors."""
    image, pixel = steps(t)
    return (t.shape[1] | image | pixel) % VECTOR == 0 and t.data_ptr() % 16 == 0


def unit(*tensors: Tensor | None) -> int:
    """How many channels of all these can be moved at once."""
    return VECTOR if all(t is None or is_aligned(t) for t in tensors) else 1


def pixels(t: Any, dtype: torch.dtype) -> Any:
    """None, or a tensor of `dtype` for which `is_pixels` holds."""
    return t if t is None or (t.dtype == dtype and is_pixels(t)) else empty(t.shape, t, dtype).copy_(t)


def aligned(t: Any, dtype: torch.dtype) -> Any:
    """As `pixels`, and aligned: channels of zeros are added where needed."""
    if t is None or (t.dtype == dtype and is_pixels(t) and is_aligned(t)):
        return t
    result = _widened(t, dtype, VECTOR)
    result[:, : t.shape[1]].copy_(t)
    return result


def freeze(weights: Iterable[Tensor]) -> None:
    """Promise that these never change again, so that each is packed once instead of at every call."""
    for weight in weights:
        _constants.setdefault(weight.untyped_storage(), {})


def packed(weight: Tensor, gain: float, dtype: torch.dtype, multiple: int = 1) -> Tensor:
    """gain * weight, channels-last, with input channels of zeros up to a `multiple`."""
    kept = _constants.get(weight.untyped_storage())
    key = weight.storage_offset(), weight.shape, weight.stride(), gain, dtype, -weight.shape[1] % multiple
    if kept is not None and key in kept:
        return kept[key]
    result = _widened(weight, dtype, multiple)
    torch.mul(weight.detach(), gain, out=result[:, : weight.shape[1]])
    # What is made during a capture holds no values yet, and its memory belongs to the graph.
    if kept is not None and not (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
        kept[key] = result
    return result


def _widened(t: Tensor, dtype: torch.dtype, multiple: int) -> Tensor:
    n, c, h, w = t.shape
    result = empty((n, c + -c % multiple, h, w), t, dtype)
    return result.zero_() if c % multiple else result
