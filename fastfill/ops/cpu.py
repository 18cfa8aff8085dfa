"""The CPU kernel of each primitive. Tensors cross to `csrc/cpu` and back as DLPack capsules."""

import importlib
import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from fastfill.errors import InputError
from fastfill.ops.epilogue import NO_EPILOGUE
from fastfill.ops.upfirdn import by_axis, layout

native = importlib.import_module("fastfill._cpu")
if _wanted := os.environ.get("FASTFILL_ISA"):
    if _wanted not in native.instruction_sets():
        raise InputError(f"FASTFILL_ISA is {_wanted!r}, but this machine runs {', '.join(native.instruction_sets())}")
    native.select(_wanted)

# Packed weights live as long as the memory that they were packed from.
_packed: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()


def describe() -> str:
    return f"{native.active()}, {torch.get_num_threads()} threads"


def _lend(t: Tensor | None) -> Any:
    return None if t is None else to_dlpack(t.resolve_neg() if t.is_neg() else t)


def _tail(tail: Sequence[Any]) -> tuple[Any, ...]:
    return *[t if t is None else _lend(t) for t in tail[:5]], *tail[5:]


def _first(x: Tensor) -> Any:
    torch.get_num_threads()  # on a new Python thread, this is what passes PyTorch's setting on to OpenMP
    return _lend(x)


def pointwise(x: Tensor, *tail: Any) -> Tensor:
    return from_dlpack(native.pointwise(_first(x), _tail(tail)))


def gate(x: Tensor, elu: bool) -> Tensor:
    return from_dlpack(native.gate(_first(x), elu))


def epilogue_grad(
    dy: Tensor, y: Tensor, noise: Tensor | None, add: Tensor | None, slope: float, gain: float, clamp: float, sums: bool
) -> tuple[Tensor, ...]:
    results = native.epilogue_grad(
        _first(dy), _lend(y), _tail((None, noise, None, add, None, slope, gain, clamp)), sums
    )
    return tuple(dy.new_empty(0) if result is None else from_dlpack(result) for result in results)


def pixel_dot(a: Tensor, b: Tensor) -> Tensor:
    return from_dlpack(native.pixel_dot(_first(a), _lend(b)))


def join(a: Tensor, b: Tensor) -> Tensor:
    return from_dlpack(native.join(_first(a), _lend(b)))


def upfirdn(
    x: Tensor,
    f: Tensor,
    up: Sequence[int],
    down: Sequence[int],
    pad: Sequence[int],
    flip: bool,
    gain: float,
    *tail: Any,
) -> Tensor:
    planar, source = layout(x, *tail) == torch.contiguous_format, _first(x)
    # The kernel for planes separates a filter by itself.
    *before, (f, *geometry) = [(f, up, down, pad)] if planar else by_axis(f, up, down, pad)
    for taps, *across in before:
        source = native.upfirdn(source, _lend(taps), *across, flip, 1.0, planar, NO_EPILOGUE)
    return from_dlpack(native.upfirdn(source, _lend(f), *geometry, flip, gain, planar, _tail(tail)))


def demodulation_by(weight: Tensor, styles: Tensor, weight_gain: float) -> Tensor:
    return from_dlpack(native.demodulation_by(_first(weight), _lend(styles), weight_gain))


def linear(x: Tensor, weight: Tensor, weight_gain: float, bias: Tensor, *rest: float) -> Tensor:
    return from_dlpack(native.linear(_first(x), _lend(weight), weight_gain, _lend(bias), *rest))


def _cache(weight: Tensor) -> Any:
    storage = weight.untyped_storage()
    return _packed.get(storage) or _packed.setdefault(storage, native.WeightCache())


def convolve(x: Tensor, weight: Tensor, styles: Tensor | None, *rest: Any) -> Tensor:
    lent = _first(x), _lend(weight), _cache(weight), None, 0.0, _lend(styles)
    return from_dlpack(native.convolve(*lent, *rest[:-8], _tail(rest[-8:])))


def upconvolve(x: Tensor, weight: Tensor, styles: Tensor | None, weight_gain: float, *tail: Any) -> Tensor:
    lent = _first(x), _lend(weight), _cache(weight), _lend(styles)
    return from_dlpack(native.upconvolve(*lent, weight_gain, _tail(tail)))


def convolve_centred(
    x: Tensor, weight: Tensor, weight_gain: float, centre: Tensor, centre_gain: float, bias: Tensor, *act: float
) -> Tensor:
    lent = _first(x), _lend(weight), _cache(weight), _lend(centre), centre_gain, None
    tail = _tail((None, None, bias.view(1, -1, 1, 1), None, None, *act))
    return from_dlpack(native.convolve(*lent, False, 1, 1, weight.shape[2] // 2, x.shape[2:], weight_gain, tail))


def convolve_pair(*args: Any) -> Tensor:
    def branch(x: Tensor, weight: Tensor, gain: float, bias: Tensor, add: Tensor | None) -> tuple[Any, ...]:
        tail = None, None, bias.view(1, -1, 1, 1), add, None, *args[10:]
        return _first(x), _lend(weight), _cache(weight), gain, _tail(tail)

    return from_dlpack(native.convolve_pair(branch(*args[:5]), branch(*args[5:10])))


def weight_grad(x: Tensor, g: Tensor, x_scale: Tensor | None, g_scale: Tensor | None, *rest: Any) -> Tensor:
    return from_dlpack(native.weight_grad(_first(x), _lend(g), _lend(x_scale), _lend(g_scale), *rest))


def analyse(x: Tensor, interior: float) -> Tensor:
    return from_dlpack(native.analyse(_first(x), interior))


def synthesise(spectrum: Tensor, width: int, interior: float) -> Tensor:
    return from_dlpack(native.synthesise(_first(spectrum), width, interior))


def prefill(image: Tensor, hole: Tensor, levels: int) -> Tensor:
    return from_dlpack(native.prefill(_first(image), _lend(hole), levels))


def composite(image: Tensor, *rest: Any) -> Tensor:
    return from_dlpack(native.composite(_first(image), *map(_lend, rest[:4]), *rest[4:]))


def crop(x: Tensor, boxes: Tensor, size: int) -> Tensor:
    return from_dlpack(native.crop(_first(x), _lend(boxes), size))


def crop_adjoint(g: Tensor, boxes: Tensor, height: int, width: int) -> Tensor:
    return from_dlpack(native.crop_adjoint(_first(g), _lend(boxes), height, width))


def nearest(boxes: Tensor, labels: Tensor, size: int) -> Tensor:
    return from_dlpack(native.nearest(_first(boxes), _lend(labels), size))
