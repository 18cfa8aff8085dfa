"""The CPU kernel of each primitive. Tensors cross to `csrc/cpu` and back as DLPack capsules."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from fastfill.kernels.arguments import NO_EPILOGUE, Activation, Epilogue, Geometry, Resampling, Weights, upfirdn_format
from fastfill.ops.extensions import cpu as native

# Packed weights live as long as the memory that they were packed from.
_packed: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()


def _lend(t: Tensor | None) -> Any:
    return None if t is None else to_dlpack(t.resolve_neg() if t.is_neg() else t)


def _lend_epilogue(epilogue: Epilogue) -> tuple[Any, ...]:
    scale, noise, bias, add, skip, act = epilogue
    return *[t if t is None else _lend(t) for t in (scale, noise, bias, add, skip)], *act


def _first(x: Tensor) -> Any:
    torch.get_num_threads()  # on a new Python thread, this is what passes PyTorch's setting on to OpenMP
    return _lend(x)


def pointwise(x: Tensor, epilogue: Epilogue) -> Tensor:
    return from_dlpack(native.pointwise(_first(x), _lend_epilogue(epilogue)))


def gate(x: Tensor, elu: bool) -> Tensor:
    return from_dlpack(native.gate(_first(x), elu))


def epilogue_grad(
    dy: Tensor, y: Tensor, noise: Tensor | None, add: Tensor | None, act: Activation, sums: bool
) -> tuple[Tensor, ...]:
    results = native.epilogue_grad(_first(dy), _lend(y), _lend_epilogue(Epilogue(noise=noise, add=add, act=act)), sums)
    return tuple(dy.new_empty(0) if result is None else from_dlpack(result) for result in results)


def pixel_dot(a: Tensor, b: Tensor) -> Tensor:
    return from_dlpack(native.pixel_dot(_first(a), _lend(b)))


def join(a: Tensor, b: Tensor) -> Tensor:
    return from_dlpack(native.join(_first(a), _lend(b)))


def upfirdn(x: Tensor, f: Tensor, resampling: Resampling, epilogue: Epilogue) -> Tensor:
    planar, source = upfirdn_format(x, epilogue) == torch.contiguous_format, _first(x)
    # The kernel for contiguous tensors separates a filter by itself.
    *before, (f, resampling) = [(f, resampling)] if planar else resampling.stages(f)
    for taps, stage in before:
        source = native.upfirdn(source, _lend(taps), *stage, planar, _lend_epilogue(NO_EPILOGUE))
    return from_dlpack(native.upfirdn(source, _lend(f), *resampling, planar, _lend_epilogue(epilogue)))


def demodulation_by(weight: Tensor, styles: Tensor, weight_gain: float) -> Tensor:
    return from_dlpack(native.demodulation_by(_first(weight), _lend(styles), weight_gain))


def linear(x: Tensor, weight: Tensor, weight_gain: float, bias: Tensor, bias_gain: float, act: Activation) -> Tensor:
    return from_dlpack(native.linear(_first(x), _lend(weight), weight_gain, _lend(bias), bias_gain, *act))


def _cache(weight: Tensor) -> Any:
    storage = weight.untyped_storage()
    return _packed.get(storage) or _packed.setdefault(storage, native.WeightCache())


def convolve(
    x: Tensor,
    weight: Tensor,
    styles: Tensor | None,
    geometry: Geometry,
    weight_gain: float,
    epilogue: Epilogue,
    centre: Tensor | None = None,
    centre_gain: float = 0.0,
) -> Tensor:
    operands = _first(x), _lend(weight), _cache(weight), _lend(centre), centre_gain, _lend(styles)
    size, stride, dilation, padding, transposed = geometry
    return from_dlpack(
        native.convolve(*operands, transposed, stride, dilation, padding, size, weight_gain, _lend_epilogue(epilogue))
    )


def upconvolve(x: Tensor, weight: Tensor, styles: Tensor | None, weight_gain: float, epilogue: Epilogue) -> Tensor:
    operands = _first(x), _lend(weight), _cache(weight), _lend(styles)
    return from_dlpack(native.upconvolve(*operands, weight_gain, _lend_epilogue(epilogue)))


def convolve_centred(x: Tensor, wide: Weights, centre: Tensor, centre_gain: float, act: Activation) -> Tensor:
    geometry = Geometry(x.shape[2:], padding=wide.weight.shape[2] // 2)
    epilogue = Epilogue(bias=wide.bias.view(1, -1, 1, 1), act=act)
    return convolve(x, wide.weight, None, geometry, wide.gain, epilogue, centre, centre_gain)


def convolve_pair(x: Tensor, first: Weights, z: Tensor, second: Weights, add: Tensor, act: Activation) -> Tensor:
    def branch(x: Tensor, layer: Weights, add: Tensor | None) -> tuple[Any, ...]:
        epilogue = Epilogue(bias=layer.bias.view(1, -1, 1, 1), add=add, act=act)
        return _first(x), _lend(layer.weight), _cache(layer.weight), layer.gain, _lend_epilogue(epilogue)

    return from_dlpack(native.convolve_pair(branch(x, first, None), branch(z, second, add)))


def weight_grad(
    x: Tensor, g: Tensor, x_scale: Tensor | None, g_scale: Tensor | None, k: int, geometry: Geometry, gain: float
) -> Tensor:
    operands = _first(x), _lend(g), _lend(x_scale), _lend(g_scale)
    return from_dlpack(native.weight_grad(*operands, k, geometry.stride, geometry.dilation, geometry.padding, gain))


def analyse(x: Tensor, interior: float) -> Tensor:
    return from_dlpack(native.analyse(_first(x), interior))


def synthesise(spectrum: Tensor, width: int, interior: float) -> Tensor:
    return from_dlpack(native.synthesise(_first(spectrum), width, interior))


def prefill(image: Tensor, hole: Tensor, levels: int) -> Tensor:
    return from_dlpack(native.prefill(_first(image), _lend(hole), levels))


def composite(
    image: Tensor,
    hole: Tensor,
    detail: Tensor,
    coarse: Tensor | None,
    guess: Tensor | None,
    patch: int,
    top: int,
    left: int,
) -> Tensor:
    return from_dlpack(native.composite(_first(image), *map(_lend, (hole, detail, coarse, guess)), patch, top, left))


def crop(x: Tensor, boxes: Tensor, size: int) -> Tensor:
    return from_dlpack(native.crop(_first(x), _lend(boxes), size))


def crop_adjoint(g: Tensor, boxes: Tensor, height: int, width: int) -> Tensor:
    return from_dlpack(native.crop_adjoint(_first(g), _lend(boxes), height, width))


def nearest(boxes: Tensor, labels: Tensor, size: int) -> Tensor:
    return from_dlpack(native.nearest(_first(boxes), _lend(labels), size))
