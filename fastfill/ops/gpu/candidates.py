"""The GPU kernels among which `Choice` picks for each primitive, and the arguments on which it checks them."""

import importlib
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastfill.kernels import memory_format, tiles
from fastfill.kernels.arguments import NO_EPILOGUE, Activation, Epilogue, Geometry, Resampling
from fastfill.ops.gpu import cuda
from fastfill.ops.gpu.choice import Candidates
from fastfill.ops.primitive import Kernel


def _triton(module: str, name: str) -> Kernel:
    """Import the kernel on its first call, so that a missing or broken Triton is dropped like any kernel that fails."""
    return lambda *args: getattr(importlib.import_module(f"fastfill.kernels.{module}"), name)(*args)


def _tiled(kernel: Kernel, choices: Sequence[tiles.Tile]) -> dict[str, Kernel]:
    return {str(tile): partial(kernel, tile) for tile in choices}


def _multiply(pointwise: Kernel, x: Tensor, scale: Tensor | None) -> Tensor:
    return x if scale is None else pointwise(x, Epilogue(scale=scale))


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def convolve(reference: Kernel, pointwise: Kernel) -> Candidates:
    """Return the Triton tiles, and cuDNN: the `reference` convolution between two `pointwise` kernels."""

    def cudnn(
        x: Tensor, weight: Tensor, styles: Tensor | None, geometry: Geometry, weight_gain: float, epilogue: Epilogue
    ) -> Tensor:
        if x.dtype == torch.float16 and epilogue.scale is not None:
            # cuDNN rounds its sums to fp16, so part of the demodulation goes first. Then none exceeds the result.
            least = epilogue.scale.amin(1, keepdim=True)
            styles = least.expand(-1, x.shape[1], 1, 1) if styles is None else styles * least
            epilogue = epilogue._replace(scale=epilogue.scale / least)
        weight = memory_format.packed(weight, weight_gain, x.dtype)
        y = reference(_channels_last(_multiply(pointwise, x, styles)), weight, None, geometry, 1.0, NO_EPILOGUE)
        return _channels_last(y) if epilogue.is_identity() else pointwise(y, epilogue)

    def shortlist(x: Tensor, weight: Tensor, geometry: Geometry, **_: Any) -> list[str]:
        if geometry.transposed and min(geometry.stride, geometry.dilation) > 1:
            return ["cuDNN"]
        phases = geometry.stride**2 if geometry.transposed else 1
        pixels, filters = math.prod(geometry.size) // phases, weight.shape[geometry.transposed]
        return [*map(str, tiles.shortlist(tiles.CONVOLUTION, pixels, filters, len(x) * phases)), "cuDNN"]

    def adapt(x: Tensor, weight: Tensor, epilogue: Epilogue, **_: Any) -> dict[str, Any]:
        """Choose a gain at which the convolution does not drown the other terms, and a scale like a demodulation's."""
        scale = None if epilogue.scale is None else epilogue.scale.sigmoid() + 0.5
        return {"weight_gain": (x.shape[1] * weight[0, 0].numel()) ** -0.5, "epilogue": epilogue._replace(scale=scale)}

    kernels = {**_tiled(_triton("conv", "convolve"), tiles.CONVOLUTION), "cuDNN": cudnn}
    return Candidates(kernels, shortlist, adapt, unbatched=["weight"], sizes=["geometry_size"])


def weight_grad(reference: Kernel, pointwise: Kernel) -> Candidates:
    """Return the Triton tiles, and cuDNN through the `reference`. `pointwise` applies the scales that they cannot."""

    def triton(
        tile: tiles.Tile,
        x: Tensor,
        g: Tensor,
        x_scale: Tensor | None,
        g_scale: Tensor | None,
        k: int,
        geometry: Geometry,
        gain: float,
    ) -> Tensor:
        by_image = _triton("weight_grad", "by_image")(x, g, k)
        if not by_image or memory_format.is_map(x_scale):
            x, x_scale = _multiply(pointwise, x, x_scale), None
        if not by_image or memory_format.is_map(g_scale):
            g, g_scale = _multiply(pointwise, g, g_scale), None
        return _triton("weight_grad", "weight_grad")(tile, x, g, x_scale, g_scale, k, geometry, gain)

    def cudnn(
        x: Tensor, g: Tensor, x_scale: Tensor | None, g_scale: Tensor | None, k: int, geometry: Geometry, gain: float
    ) -> Tensor:
        # cuDNN would round the sum over all pixels to the inputs' type, and fp16 cannot hold it.
        dtype = torch.float32 if x.dtype == torch.float16 else x.dtype
        x, g = (_channels_last(_multiply(pointwise, t, scale)).to(dtype) for t, scale in ((x, x_scale), (g, g_scale)))
        return reference(x, g, None, None, k, geometry, gain).contiguous()

    def shortlist(g: Tensor, **_: Any) -> list[str]:
        tall, short = tiles.WEIGHT_GRAD
        return [str(tall if g.shape[1] > short.rows else short), "cuDNN"]

    return Candidates({**_tiled(triton, tiles.WEIGHT_GRAD), "cuDNN": cudnn}, shortlist, sizes=["geometry_size"])


def join(a: Tensor, b: Tensor) -> Tensor:
    """Concatenate channels straight into a channels-last tensor."""
    out = memory_format.empty((len(a), a.shape[1] + b.shape[1], *a.shape[2:]), a)
    torch.cat([a.detach().permute(0, 2, 3, 1), b.detach().permute(0, 2, 3, 1)], 3, out=out.permute(0, 2, 3, 1))
    return out


def _unit_filter(f: Tensor, resampling: Resampling, **_: Any) -> dict[str, Any]:
    return {"f": f / f.norm(), "resampling": resampling._replace(gain=1.0)}


def _boxes_inside(boxes: Tensor, height: int, width: int, **_: Any) -> dict[str, Any]:
    return {"boxes": (boxes.sigmoid() + boxes.new_tensor([0, 0, 1, 1])) * boxes.new_tensor([width, height] * 2) / 2}


def _stored_clamp(y: Tensor, act: Activation, **_: Any) -> dict[str, Any]:
    """Round the clamp to `y`'s type, as the fp32 reference has to see it."""
    return {"act": act._replace(clamp=torch.tensor(act.clamp, dtype=y.dtype, device="cpu").item())}


def _unit_variance(weight: Tensor, power: Tensor, **_: Any) -> dict[str, Any]:
    return {"power": power.abs(), "weight_gain": weight[0].numel() ** -0.5}


POINTWISE = Candidates({"CUDA": cuda.pointwise})
UPFIRDN = Candidates({"CUDA": cuda.upfirdn}, adapt=_unit_filter, unbatched=["f"])
CROP = Candidates({"CUDA": cuda.crop}, adapt=lambda x, boxes, size: _boxes_inside(boxes, *x.shape[2:]))
CROP_ADJOINT = Candidates({"CUDA": cuda.crop_adjoint}, adapt=_boxes_inside, sizes=["height", "width"])
EPILOGUE_GRAD = Candidates({"Triton": _triton("sums", "epilogue_grad")}, adapt=_stored_clamp)
PIXEL_DOT = Candidates({"Triton": _triton("sums", "pixel_dot")})
DEMODULATION = Candidates({"Triton": _triton("sums", "demodulation")}, adapt=_unit_variance, unbatched=["weight"])
