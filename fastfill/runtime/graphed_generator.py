"""Inference on a CUDA GPU: half precision, and a CUDA graph for each size of input that comes up again."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor

from fastfill.kernels.memory_format import freeze
from fastfill.models.generator import Generator
from fastfill.ops import backend
from fastfill.runtime.cuda_graphs import CAPTURE, Inputs, Recording, shared_pool

MAX_GRAPHS = 8  # more would speed up more sizes, and each holds GPU memory
# After this many sizes all graphs are dropped. That frees their memory for the sizes now in use, and comes long before
# PyTorch's cache of 4096 cuFFT plans evicts one that a graph still points into.
MAX_SIZES = 64


class GraphedGenerator:
    """Runs a private copy of a generator, for one thread at a time and with gradients off.

    Masking, padding, the guide's embedding, every cast and the composite are all inside the graph.
    """

    def __init__(self, generator: Generator, device: torch.device, half: bool = True) -> None:
        self.half = half
        self.generator = copy.deepcopy(generator).to(device).requires_grad_(False)
        self.device = next(self.generator.parameters()).device  # with its index, which threads do not share
        freeze(self.generator.parameters())
        self._stream = torch.cuda.Stream(self.device)
        self._seen: set[Any] = set()
        self._recordings: dict[Any, Recording] = {}
        self._can_record = True

    def __call__(self, *inputs: Tensor | None) -> Tensor:
        """Run `Generator.forward`, and return the result on the CPU."""
        with torch.cuda.device(self.device):
            result = self.on_device(*inputs).cpu()
            if self.half and not result.isfinite().all():  # fp16 ends at 65504, and this model has exceeded that
                result = self._run(*self._uploaded(inputs), half=False).cpu()
        return result

    def on_device(self, *inputs: Tensor | None) -> Tensor:
        """Return the result on the GPU, where the next call may overwrite it. A replay does not synchronise."""
        key = backend.current(), *(None if t is None else (t.shape, t.dtype) for t in inputs)
        if key not in self._seen:
            if len(self._seen) == MAX_SIZES:
                self._seen.clear()
                self._recordings.clear()
            self._seen.add(key)
        elif key not in self._recordings and len(self._recordings) < MAX_GRAPHS and self._can_record:
            self._record(key, inputs)
        if key in self._recordings:
            return self._recordings[key](*inputs)
        try:
            return self._run(*self._uploaded(inputs))
        except torch.OutOfMemoryError:
            if not self._recordings:
                raise
            self._recordings.clear()
        return self._run(*self._uploaded(inputs))

    def _record(self, key: Any, inputs: Inputs) -> None:
        try:
            with CAPTURE:
                self._recordings[key] = Recording(
                    self._run, inputs, self._stream, shared_pool(self._recordings.values())
                )
        except RuntimeError as error:
            self._can_record = False
            warnings.warn(f"fastfill records no more CUDA graphs: {str(error).splitlines()[0]}", RuntimeWarning, 1)

    def _uploaded(self, inputs: Inputs) -> Inputs:
        """Upload contiguous tensors, like a recording's, so that the result is the same with and without a graph."""
        return [None if t is None else t.to(self.device).contiguous() for t in inputs]

    def _run(self, *inputs: Tensor | None, half: bool = True) -> Tensor:
        # Autocast's cache of weights would hand a graph memory that is freed when the block ends.
        with torch.autocast(self.device.type, torch.float16, self.half and half, cache_enabled=False):
            return self.generator(*inputs).float()
