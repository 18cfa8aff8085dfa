"""Puts tensors in the memory format and dtype that GPU kernels read. This module does not import Triton."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfill.kernels.arguments import Epilogue

VECTOR = 8
"""Channels in a 16-byte load of half precision."""

_constants: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, Tensor]] = weakref.WeakKeyDictionary()


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last)


def is_map(t: Tensor | None) -> bool:
    """Return whether `t` varies from pixel to pixel."""
    return t is not None and t.shape[2:] != (1, 1)


def strides(t: Tensor, unit: int = 1) -> tuple[int, int]:
    """Return how many `unit`s lie between images and between pixels; 0 where `t` broadcasts."""
    n, _, h, w = t.shape
    image, _, row, pixel = t.stride()
    return (image if n > 1 else 0) // unit, (pixel if w > 1 else row if h > 1 else 0) // unit


def is_pixels(t: Tensor) -> bool:
    """Return whether channels are adjacent and pixels evenly spaced, as in channels-last or a slice of channels."""
    _, c, h, w = t.shape
    _, channel, row, pixel = t.stride()
    return (c == 1 or channel == 1) and (h == 1 or w == 1 or row == w * pixel) and not t.is_neg()


def is_aligned(t: Tensor) -> bool:
    """Return whether every pixel is a whole number of aligned vectors."""
    image, pixel = strides(t)
    return (t.shape[1] | image | pixel) % VECTOR == 0 and t.data_ptr() % 16 == 0


def unit(*tensors: Tensor | None) -> int:
    """Return how many channels of all these can be moved at once."""
    return VECTOR if all(t is None or is_aligned(t) for t in tensors) else 1


def pixels(t: Any, dtype: torch.dtype) -> Any:
    """Return None, or `t` as a tensor of `dtype` for which `is_pixels` holds."""
    return t if t is None or (t.dtype == dtype and is_pixels(t)) else empty(t.shape, t, dtype).copy_(t)


def aligned(t: Any, dtype: torch.dtype) -> Any:
    """Return what `pixels` does, and aligned: channels of zeros are added where needed."""
    if t is None or (t.dtype == dtype and is_pixels(t) and is_aligned(t)):
        return t
    result = _widened(t, dtype, VECTOR)
    result[:, : t.shape[1]].copy_(t)
    return result


def epilogue(given: Epilogue, dtype: torch.dtype) -> Epilogue:
    """Apply `pixels` to each tensor of an epilogue: `dtype` for those of the output's shape, and fp32 for the rest."""
    scale = pixels(given.scale, dtype if is_map(given.scale) else torch.float32)
    noise, bias = pixels(given.noise, torch.float32), pixels(given.bias, torch.float32)
    return Epilogue(scale, noise, bias, pixels(given.add, dtype), pixels(given.skip, dtype), given.act)


def freeze(weights: Iterable[Tensor]) -> None:
    """Promise that these never change again, so that each is packed once instead of at every call."""
    for weight in weights:
        _constants.setdefault(weight.untyped_storage(), {})


def packed(weight: Tensor, gain: float, dtype: torch.dtype, multiple: int = 1) -> Tensor:
    """Return gain * weight, channels-last, with input channels of zeros up to a `multiple`."""
    cache = _constants.get(weight.untyped_storage())
    key = weight.storage_offset(), weight.shape, weight.stride(), gain, dtype, -weight.shape[1] % multiple
    if cache is not None and key in cache:
        return cache[key]
    result = _widened(weight, dtype, multiple)
    torch.mul(weight.detach(), gain, out=result[:, : weight.shape[1]])
    # What is made during a capture holds no values yet, and its memory belongs to the graph.
    if cache is not None and not (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
        cache[key] = result
    return result


def _widened(t: Tensor, dtype: torch.dtype, multiple: int) -> Tensor:
    n, c, h, w = t.shape
    result = empty((n, c + -c % multiple, h, w), t, dtype)
    return result.zero_() if c % multiple else result
