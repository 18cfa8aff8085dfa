"""The GPU kernels of each primitive, and the candidates among which `Choice` picks.

The Fourier transforms run on cuFFT through their references, and `nearest` on PyTorch's gather.
"""

import importlib
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastfill.kernels import layout, tiles
from fastfill.ops import conv as _conv
from fastfill.ops import crop as _crop
from fastfill.ops import epilogue as _epilogue
from fastfill.ops import pointwise as _pointwise
from fastfill.ops import upfirdn as _upfirdn
from fastfill.ops.epilogue import NO_EPILOGUE
from fastfill.ops.gpu import card, cuda
from fastfill.ops.gpu.choice import Choice, Kernel


def _triton(module: str, name: str) -> Kernel:
    """Imports on the first call, so that a missing or broken Triton is dropped like any kernel that fails."""
    return lambda *args: getattr(importlib.import_module(f"fastfill.kernels.{module}"), name)(*args)


def _tiled(kernel: Kernel, choices: Sequence[tiles.Tile]) -> dict[str, Kernel]:
    return {str(tile): partial(kernel, tile) for tile in choices}


def _multiply(x: Tensor, scale: Tensor | None) -> Tensor:
    return x if scale is None else pointwise(x, scale, *NO_EPILOGUE[1:])


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _cudnn_convolve(x: Tensor, weight: Tensor, styles: Tensor | None, *rest: Any) -> Tensor:
    geometry, weight_gain, (scale, *tail) = rest[:5], rest[5], rest[6:]
    if x.dtype == torch.float16 and scale is not None:
        # cuDNN rounds its sums to fp16, so part of the demodulation goes first: none is then larger than the result.
        least = scale.amin(1, keepdim=True)
        styles, scale = least.expand(-1, x.shape[1], 1, 1) if styles is None else styles * least, scale / least
    weight = layout.packed(weight, weight_gain, x.dtype)
    y = _conv.convolve.reference(_channels_last(_multiply(x, styles)), weight, None, *geometry, 1.0, *NO_EPILOGUE)
    return _channels_last(y) if _epilogue.is_plain((scale, *tail)) else pointwise(y, scale, *tail)


def _convolve_shortlist(x: Tensor, weight: Tensor, _: Any, transposed: bool, stride: int, *rest: Any) -> list[str]:
    dilation, _, size = rest[:3]
    if transposed and min(stride, dilation) > 1:
        return ["cuDNN"]
    phases = stride * stride if transposed else 1
    chosen = tiles.shortlist(tiles.CONVOLUTION, math.prod(size) // phases, weight.shape[transposed], len(x) * phases)
    return [*map(str, chosen), "cuDNN"]


def _unit_output(x: Tensor, weight: Tensor, styles: Any, transposed: bool, *rest: Any) -> tuple[Any, ...]:
    """A gain that keeps the convolution from drowning the epilogue's terms, and a scale like a demodulation's."""
    gain, scale = (x.shape[1] * weight[0, 0].numel()) ** -0.5, None if rest[5] is None else rest[5].sigmoid() + 0.5
    return x, weight, styles, transposed, *rest[:4], gain, scale, *rest[6:]


def _triton_weight_grad(tile: tiles.Tile, x: Tensor, g: Tensor, x_scale: Any, g_scale: Any, k: int, *rest: Any) -> Any:
    by_image = _triton("weight_grad", "by_image")(x, g, k)
    if not by_image or layout.is_map(x_scale):
        x, x_scale = _multiply(x, x_scale), None
    if not by_image or layout.is_map(g_scale):
        g, g_scale = _multiply(g, g_scale), None
    return _triton("weight_grad", "weight_grad")(tile, x, g, x_scale, g_scale, k, *rest)


def _cudnn_weight_grad(x: Tensor, g: Tensor, x_scale: Tensor | None, g_scale: Tensor | None, *rest: Any) -> Tensor:
    # cuDNN would round the sum over all pixels to the inputs' type, and fp16 cannot hold it.
    dtype = torch.float32 if x.dtype == torch.float16 else x.dtype
    x, g = (_channels_last(_multiply(t, scale)).to(dtype) for t, scale in ((x, x_scale), (g, g_scale)))
    return _conv.weight_grad.reference(x, g, None, None, *rest).contiguous()


def _weight_grad_shortlist(x: Tensor, g: Tensor, *_: Any) -> list[str]:
    tall, short = tiles.WEIGHT_GRAD
    return [str(tall if g.shape[1] > short.rows else short), "cuDNN"]


def _with_boxes(sides: Callable[..., Sequence[int]]) -> Callable[..., tuple[Any, ...]]:
    def adapt(x: Tensor, boxes: Tensor, *rest: int) -> tuple[Any, ...]:
        height, width = sides(x, *rest)
        return x, (boxes.sigmoid() + boxes.new_tensor([0, 0, 1, 1])) * boxes.new_tensor([width, height] * 2) / 2, *rest

    return adapt


def _stored_clamp(dy: Tensor, y: Tensor, *rest: Any) -> tuple[Any, ...]:
    """The fp32 reference has to see the clamp as `y`'s type rounds it."""
    return dy, y, *rest[:-2], torch.tensor(rest[-2], dtype=y.dtype, device="cpu").item(), rest[-1]


pointwise: Choice = Choice(_pointwise.pointwise, {"CUDA": cuda.pointwise})
upfirdn = Choice(
    _upfirdn.upfirdn,
    {"CUDA": cuda.upfirdn},
    whole=[1],
    adapt=lambda x, f, *rest: (x, f / f.norm(), *rest[:4], 1.0, *rest[5:]),
)
crop = Choice(_crop.crop, {"CUDA": cuda.crop}, adapt=_with_boxes(lambda x, size: x.shape[2:]))
crop_adjoint = Choice(
    _crop.crop_adjoint, {"CUDA": cuda.crop_adjoint}, sizes=[2, 3], adapt=_with_boxes(lambda g, *sides: sides)
)
epilogue_grad = Choice(_epilogue.epilogue_grad, {"Triton": _triton("sums", "epilogue_grad")}, adapt=_stored_clamp)
pixel_dot = Choice(_pointwise.pixel_dot, {"Triton": _triton("sums", "pixel_dot")})
demodulation = Choice(
    _conv.demodulation,
    {"Triton": _triton("sums", "demodulation")},
    whole=[0],
    adapt=lambda weight, power, _: (weight, power.abs(), weight[0].numel() ** -0.5),
)
convolve = Choice(
    _conv.convolve,
    {**_tiled(_triton("conv", "convolve"), tiles.CONVOLUTION), "cuDNN": _cudnn_convolve},
    _convolve_shortlist,
    whole=[1],
    sizes=[7],
    adapt=_unit_output,
)
weight_grad = Choice(
    _conv.weight_grad,
    {**_tiled(_triton_weight_grad, tiles.WEIGHT_GRAD), "cuDNN": _cudnn_weight_grad},
    _weight_grad_shortlist,
)


def join(a: Tensor, b: Tensor) -> Tensor:
    out = layout.empty((len(a), a.shape[1] + b.shape[1], *a.shape[2:]), a)
    torch.cat([a.detach().permute(0, 2, 3, 1), b.detach().permute(0, 2, 3, 1)], 3, out=out.permute(0, 2, 3, 1))
    return out


def status() -> dict[str, str]:
    """The state of the GPU kernels, for `fastfill doctor`."""
    try:
        cuda.native()
        native = "built"
    except ImportError as error:
        native = str(error)
    triton = "missing, so cuDNN and PyTorch run; " + (
        "pip install triton" if sys.platform == "linux" else "Triton is published only for Linux"
    )
    version = card.triton_version()
    report = {"CUDA kernels": native, "Triton kernels": f"Triton {version}" if version else triton}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = card.card_for(torch.device("cuda", index))
        findings = gpu.findings
        if gpu.too_old:
            report[f"cuda:{index} kernels"] = "cuDNN and PyTorch, because fastfill's need compute capability 8.0"
        report[f"cuda:{index} tuning"] = f"{len(findings.rankings)} shapes in {findings.path}; delete it to start again"
        for name, reason in findings.dropped.items():
            state = "dropped" if name in findings.wrong else "has failed before, and each new process tries it"
            report[f"cuda:{index} {name}"] = f"{state}: {reason}"
    return report
