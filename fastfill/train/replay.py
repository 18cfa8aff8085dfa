"""A training step as a CUDA graph. Python takes longer to launch a step's kernels than a GPU does to run them."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from fastfill.train.cluster import Cluster

REHEARSALS = 2
"""Steps of each kind that run from Python first: they choose the kernels and make the optimisers' state."""


class Replay:
    """Runs steps whose shapes are fixed. With one process on a CUDA GPU, each kind is recorded once and replayed."""

    def __init__(self, cluster: Cluster, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        self.enabled = cluster.device.type == "cuda" and cluster.ranks.world == 1
        self._optimizers = list(optimizers)
        self._stream = torch.cuda.Stream(cluster.device) if self.enabled else None
        self._runs: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._inputs: Any = None

    def __call__(self, kind: Hashable, step: Callable[[Any], None], inputs: Any) -> bool:
        """Do what `step(inputs)` does, for nested lists and tuples of tensors. Returns whether it was a replay."""
        if not self.enabled:
            step(inputs)
            return False
        assert self._stream is not None
        self._inputs = self._inputs or tree_map(torch.empty_like, inputs)
        for own, given in zip(tree_leaves(self._inputs), tree_leaves(inputs), strict=True):
            own.copy_(given)
        self._runs[kind] += 1
        if self._runs[kind] <= REHEARSALS:
            # On the recording's stream, because libraries set up their workspaces for each stream.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                step(self._inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return False
        if kind not in self._graphs:
            try:
                self._graphs[kind] = self._record(step)
            except RuntimeError as error:
                self._give_up(error)
                return self(kind, step, inputs)
        self._graphs[kind].replay()
        return True

    def _give_up(self, error: RuntimeError) -> None:
        """Undo what Python did during the recording, which ran no kernel."""
        warnings.warn(f"training goes on without a CUDA graph: {str(error).splitlines()[0]}", RuntimeWarning, 1)
        self.enabled = False
        self._graphs.clear()
        for weight in (w for each in self._optimizers for group in each.param_groups for w in group["params"]):
            weight.requires_grad_().grad = None

    def _record(self, step: Callable[[Any], None]) -> torch.cuda.CUDAGraph:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["capturable"] = True
        # A step leaves nothing in its own memory that the next one reads, so all kinds share it.
        graph, pool = torch.cuda.CUDAGraph(), next((each.pool() for each in self._graphs.values()), None)
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):  # the loader's goes on
            step(self._inputs)
        return graph
