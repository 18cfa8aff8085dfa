"""The launchers of `csrc/cuda`. Tensors cross as DLPack capsules, and PyTorch allocates all memory."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from fastfill.kernels import layout
from fastfill.ops import backend
from fastfill.ops.epilogue import NO_EPILOGUE
from fastfill.ops.upfirdn import by_axis, output_shape
from fastfill.ops.upfirdn import layout as upfirdn_layout


def native() -> Any:
    try:
        return importlib.import_module("fastfill._cuda")
    except ImportError as error:
        if sys.platform != "linux":
            raise ImportError("the CUDA kernels are built only on Linux, so PyTorch runs their ops") from None
        fix = f"set FASTFILL_CUDA=1, which builds them even where no GPU is seen, and {backend.REINSTALL}"
        raise ImportError(f"the CUDA kernels are missing ({backend.why_missing('_cuda', error)}); {fix}") from None


def _stream(x: Tensor) -> int:
    return torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else 0


def _lend(*tensors: Tensor | None) -> list[Any]:
    return [None if t is None else to_dlpack(t.resolve_neg()) for t in tensors]


def _tail(tail: Sequence[Any], dtype: torch.dtype) -> tuple[Any, ...]:
    dtypes = dtype if layout.is_map(tail[0]) else torch.float32, torch.float32, torch.float32, dtype, dtype
    return *_lend(*map(layout.pixels, tail, dtypes)), *tail[5:]


def pointwise(x: Tensor, *tail: Any) -> Tensor:
    out = layout.empty(x.shape, x)
    native().pointwise(*_lend(layout.pixels(x, x.dtype), out), _tail(tail, x.dtype), _stream(x))
    return out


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
    memory_format = upfirdn_layout(x, *tail)

    def run(x: Tensor, f: Tensor, geometry: Sequence[Any], gain: float, tail: Sequence[Any]) -> Tensor:
        out = torch.empty(output_shape(x, f, *geometry), dtype=x.dtype, device=x.device, memory_format=memory_format)
        taps = f.new_empty(f.shape[0] * f.shape[-1])
        native().upfirdn(*_lend(x, f, out, taps), *geometry, flip, gain, _tail(tail, x.dtype), _stream(x))
        return out

    if memory_format == torch.channels_last:
        x = layout.pixels(x, x.dtype)
    *before, (f, *geometry) = by_axis(f, up, down, pad)
    for taps, *across in before:
        x = run(x, taps, across, 1.0, NO_EPILOGUE)
    return run(x, f, geometry, gain, tail)


def _crop(image: Tensor, boxes: Tensor, patches: Tensor, adjoint: bool) -> Tensor:
    (n, c, height, width), size = image.shape, patches.shape[2]
    between, scratch = (
        boxes.new_empty(n, c, size, width),
        boxes.new_empty(n, native().crop_scratch(height, width, size)),
    )
    native().crop(*_lend(image, boxes, patches, between, scratch), adjoint, _stream(image))
    return image if adjoint else patches


def crop(x: Tensor, boxes: Tensor, size: int) -> Tensor:
    return _crop(x, boxes, x.new_empty(*x.shape[:2], size, size), False)


def crop_adjoint(g: Tensor, boxes: Tensor, height: int, width: int) -> Tensor:
    return _crop(g.new_empty(*g.shape[:2], height, width), boxes, g, True)
