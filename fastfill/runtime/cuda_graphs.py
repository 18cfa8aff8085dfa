"""Capturing and replaying CUDA graphs, for inference in PyTorch and TensorRT, and for training steps."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fastfill.processes import Lock

Inputs = Sequence[Tensor | None]

CAPTURE = Lock()  # hold it to make a `Recording`: a process may capture only one graph at a time


class Recording:
    """Captures `run(*inputs)` on `stream` as a CUDA graph. A call replays it on new inputs of the same shapes.

    `run` must have seen these shapes before. It runs once more before the capture, unless `warm_up` is false: a caller
    whose `run` has side effects warms it up itself, under `side_stream`.
    """

    def __init__(
        self, run: Callable[..., Any], inputs: Inputs, stream: torch.cuda.Stream, pool: Any, *, warm_up: bool = True
    ) -> None:
        with torch.inference_mode(False):  # so that a later call may write to them in any mode
            self.inputs = [None if t is None else t.new_empty(t.shape, device=stream.device) for t in inputs]
        self.graph = torch.cuda.CUDAGraph()
        copy_inputs(self.inputs, inputs)
        with side_stream(stream) if warm_up else nullcontext():
            if warm_up:
                run(*self.inputs)
            # Other threads, such as the data loader's, go on using the GPU during the capture.
            with torch.cuda.graph(self.graph, pool, stream, capture_error_mode="thread_local"):
                self.output = run(*self.inputs)

    def __call__(self, *inputs: Tensor | None) -> Any:
        """Replay the graph and return its output, which the next replay overwrites."""
        copy_inputs(self.inputs, inputs)
        self.graph.replay()
        return self.output


@contextmanager
def side_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Run the block on `stream`, after the work that the current stream has queued.

    Warm-up belongs on the capture's stream, because libraries set up handles and workspaces for each thread and stream.
    """
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield


def copy_inputs(static: Inputs, given: Inputs) -> None:
    """Copy `given` into the `static` tensors that a graph reads."""
    for target, source in zip(static, given, strict=True):
        if target is not None and source is not None:
            target.copy_(source, non_blocking=True)


def shared_pool(recordings: Iterable[Recording]) -> Any:
    """Return the memory pool of `recordings`, or None if there are none.

    Graphs can share a pool if they run one at a time, and each one's output is read before the next starts.
    """
    return next((recording.graph.pool() for recording in recordings), None)
