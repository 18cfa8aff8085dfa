"""A training step as a CUDA graph. Python takes longer to launch a step's kernels than a GPU does to run them."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from fastfill.runtime.cuda_graphs import CAPTURE, Recording, copy_inputs, shared_pool, side_stream
from fastfill.train.cluster import Cluster

WARMUP_STEPS = 2
"""Eager steps of each variant before its capture. They choose the kernels and create the optimisers' state."""


class GraphedStep:
    """Runs steps whose shapes are fixed. With one process on a CUDA GPU, each variant is captured once and replayed."""

    def __init__(self, cluster: Cluster, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        self.enabled = cluster.device.type == "cuda" and cluster.ranks.world == 1
        self._optimizers = list(optimizers)
        self._stream: Any = torch.cuda.Stream(cluster.device) if self.enabled else None
        self._calls: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, Recording] = {}
        self._inputs: Any = None  # static tensors, which all variants read

    def __call__(self, variant: Hashable, step: Callable[[Any], None], inputs: Any) -> bool:
        """Run `step(inputs)`, for nested lists and tuples of tensors. Return whether a graph was replayed."""
        if not self.enabled:
            step(inputs)
            return False
        self._inputs = self._inputs or tree_map(torch.empty_like, inputs)
        copy_inputs(tree_leaves(self._inputs), tree_leaves(inputs))
        self._calls[variant] += 1
        if self._calls[variant] <= WARMUP_STEPS:
            with side_stream(self._stream):
                step(self._inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return False
        if variant not in self._recordings:
            try:
                self._recordings[variant] = self._record(step)
            except RuntimeError as error:
                self._disable(error)
                return self(variant, step, inputs)
        self._recordings[variant]()
        return True

    def _param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _record(self, step: Callable[[Any], None]) -> Recording:
        for group in self._param_groups():
            group["capturable"] = True
        pool = shared_pool(self._recordings.values())  # a step leaves nothing in it that the next one reads
        with CAPTURE:
            return Recording(partial(step, self._inputs), (), self._stream, pool, warm_up=False)

    def _disable(self, error: RuntimeError) -> None:
        """Undo what Python did during the failed capture, which ran no kernel."""
        warnings.warn(f"training goes on without a CUDA graph: {str(error).splitlines()[0]}", RuntimeWarning, 1)
        self.enabled = False
        self._recordings.clear()
        for weight in (weight for group in self._param_groups() for weight in group["params"]):
            weight.requires_grad_().grad = None
