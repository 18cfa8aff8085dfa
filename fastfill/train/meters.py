"""Running sums of losses and of time. Both stay on the device until they are read."""

import time
from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fastfill.train.cluster import Cluster


class Means:
    """Averages named losses over steps and ranks."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._sums: dict[str, Tensor] = {}  # a total and a count, changed in place so that a CUDA graph adds to them

    def add(self, name: str, value: Tensor) -> None:
        if name not in self._sums:
            self._sums[name] = torch.zeros(2, dtype=torch.float64, device=self.cluster.device)
        self._sums[name][0].add_(value.detach())
        self._sums[name][1].add_(1)

    def read(self) -> dict[str, float]:
        """Return each value's mean since the last reading, over all ranks."""
        sums = self.cluster.sum(torch.stack(list(self._sums.values()))).tolist()
        for each in self._sums.values():
            each.zero_()
        return {name: total / count for name, (total, count) in zip(self._sums, sums, strict=True) if count}


class Clock:
    """Times the phases of a step. A GPU is timed by its own events, so "data" is the time that it really sat idle."""

    def __init__(self, device: torch.device) -> None:
        self.gpu = device.type == "cuda"
        self._marks: list[tuple[str, Any]] = []
        self.lap("")

    def lap(self, phase: str) -> None:
        """Charge the time since the last lap to `phase`."""
        if self.gpu and torch.cuda.is_current_stream_capturing():
            return
        mark = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)) if self.gpu else None
        self._marks.append((phase, mark or time.perf_counter()))

    def read(self) -> dict[str, float]:
        """Return the seconds in each phase since the last reading."""
        marks, self._marks = self._marks, self._marks[-1:]
        if self.gpu:
            marks[-1][1].synchronize()
        seconds: dict[str, float] = defaultdict(float)
        for (_, start), (phase, end) in pairwise(marks):
            seconds[phase] += start.elapsed_time(end) / 1000 if self.gpu else end - start
        return dict(seconds)
