"""Inference on a CUDA GPU: half precision, and a CUDA graph for each size of input that comes up again."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfill.kernels.layout import freeze
from fastfill.models.generator import Generator
from fastfill.ops import backend
from fastfill.processes import Lock

Inputs = Sequence[Tensor | None]

MOST_GRAPHS = 8
# After this many sizes all graphs are let go. That frees their memory for the sizes now in use, and comes long before
# PyTorch's cache of 4096 cuFFT plans evicts one that a graph still points into.
MOST_SIZES = 64

CAPTURE = Lock()  # a process may capture only one graph at a time


class Recording:
    """`run` as a CUDA graph, with inputs of its own. `run` must have seen these sizes before."""

    def __init__(self, run: Callable[..., Tensor], inputs: Inputs, stream: torch.cuda.Stream, pool: Any) -> None:
        with torch.inference_mode(False):  # so that a later call may write to them in any mode
            self.inputs = [None if t is None else t.new_empty(t.shape, device=stream.device) for t in inputs]
        self.graph = torch.cuda.CUDAGraph()
        self._fill(inputs)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run(*self.inputs)  # libraries set up their handles and workspaces for each thread and stream
            with torch.cuda.graph(self.graph, pool, stream, capture_error_mode="thread_local"):
                self.output = run(*self.inputs)

    def __call__(self, *inputs: Tensor | None) -> Tensor:
        self._fill(inputs)
        self.graph.replay()
        return self.output

    def _fill(self, inputs: Inputs) -> None:
        for own, given in zip(self.inputs, inputs, strict=True):
            if own is not None and given is not None:
                own.copy_(given, non_blocking=True)


class GraphedGenerator:
    """A private copy of a generator, for one thread at a time and with gradients off.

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
        """As `Generator.forward`, with the result on the CPU."""
        with torch.cuda.device(self.device):
            result = self.on_device(*inputs).cpu()
            if self.half and not result.isfinite().all():  # fp16 ends at 65504, and this model has passed that
                result = self._run(*self._uploaded(inputs), half=False).cpu()
        return result

    def on_device(self, *inputs: Tensor | None) -> Tensor:
        """The result, which the next call may overwrite. Nothing waits for the GPU once a size has its graph."""
        key = backend.current(), *(None if t is None else (t.shape, t.dtype) for t in inputs)
        if key not in self._seen:
            if len(self._seen) == MOST_SIZES:
                self._seen.clear()
                self._recordings.clear()
            self._seen.add(key)
        elif key not in self._recordings and len(self._recordings) < MOST_GRAPHS and self._can_record:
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
        # Graphs can share memory, because they run one at a time and each result is read before the next starts.
        pool = next((recording.graph.pool() for recording in self._recordings.values()), None)
        try:
            with CAPTURE:
                self._recordings[key] = Recording(self._run, inputs, self._stream, pool)
        except RuntimeError as error:
            self._can_record = False
            warnings.warn(f"fastfill records no more CUDA graphs: {str(error).splitlines()[0]}", RuntimeWarning, 1)

    def _uploaded(self, inputs: Inputs) -> Inputs:
        """Contiguous, like a recording's, so that a size gives the same result with and without its graph."""
        return [None if t is None else t.to(self.device).contiguous() for t in inputs]

    def _run(self, *inputs: Tensor | None, half: bool = True) -> Tensor:
        # Autocast's cache of weights would hand a graph memory that is freed when the block ends.
        with torch.autocast(self.device.type, torch.float16, self.half and half, cache_enabled=False):
            return self.generator(*inputs).float()
