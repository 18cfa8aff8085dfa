"""The launchers of `csrc/cuda`. Tensors cross as DLPack capsules, and PyTorch allocates all memory."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from fastfill.kernels import memory_format
from fastfill.kernels.arguments import NO_EPILOGUE, Epilogue, Resampling, upfirdn_format
from fastfill.ops.extensions import load_cuda


def _stream(x: Tensor) -> int:
    return torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else 0


def _lend(*tensors: Tensor | None) -> list[Any]:
    return [None if t is None else to_dlpack(t.resolve_neg()) for t in tensors]


def _lend_epilogue(epilogue: Epilogue, dtype: torch.dtype) -> tuple[Any, ...]:
    scale, noise, bias, add, skip, act = memory_format.epilogue(epilogue, dtype)
    return *_lend(scale, noise, bias, add, skip), *act


def pointwise(x: Tensor, epilogue: Epilogue) -> Tensor:
    out = memory_format.empty(x.shape, x)
    load_cuda().pointwise(*_lend(memory_format.pixels(x, x.dtype), out), _lend_epilogue(epilogue, x.dtype), _stream(x))
    return out


def upfirdn(x: Tensor, f: Tensor, resampling: Resampling, epilogue: Epilogue) -> Tensor:
    out_format = upfirdn_format(x, epilogue)

    def run(x: Tensor, f: Tensor, resampling: Resampling, epilogue: Epilogue) -> Tensor:
        out = torch.empty(resampling.output_shape(x, f), dtype=x.dtype, device=x.device, memory_format=out_format)
        taps = f.new_empty(f.shape[0] * f.shape[-1])
        load_cuda().upfirdn(*_lend(x, f, out, taps), *resampling, _lend_epilogue(epilogue, x.dtype), _stream(x))
        return out

    if out_format == torch.channels_last:
        x = memory_format.pixels(x, x.dtype)
    *before, (f, resampling) = resampling.stages(f)
    for taps, stage in before:
        x = run(x, taps, stage, NO_EPILOGUE)
    return run(x, f, resampling, epilogue)


def _crop(image: Tensor, boxes: Tensor, patches: Tensor, adjoint: bool) -> Tensor:
    (n, c, height, width), size = image.shape, patches.shape[2]
    between, scratch = (
        boxes.new_empty(n, c, size, width),
        boxes.new_empty(n, load_cuda().crop_scratch(height, width, size)),
    )
    load_cuda().crop(*_lend(image, boxes, patches, between, scratch), adjoint, _stream(image))
    return image if adjoint else patches


def crop(x: Tensor, boxes: Tensor, size: int) -> Tensor:
    return _crop(x, boxes, x.new_empty(*x.shape[:2], size, size), False)


def crop_adjoint(g: Tensor, boxes: Tensor, height: int, width: int) -> Tensor:
    return _crop(g.new_empty(*g.shape[:2], height, width), boxes, g, True)
