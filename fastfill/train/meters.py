"""Running sums of losses and of time. Both stay on the device until they are read."""

import time
from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fastfill.train.cluster import Cluster


class Means:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._values: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, name: str, value: Tensor) -> None:
        self._values[name].append(value.detach())

    def read(self) -> dict[str, float]:
        """Each value's mean since the last reading, over all processes."""
        values, self._values = self._values, defaultdict(list)
        means = torch.stack([torch.stack(each).float().mean() for each in values.values()])
        return dict(zip(values, (self.cluster.sum(means) / self.cluster.world).tolist(), strict=True))


class Clock:
    """Time per phase. A GPU's is measured on its own timeline, so "data" is the time it really sat idle."""

    def __init__(self, device: torch.device) -> None:
        self.gpu = device.type == "cuda"
        self._marks: list[tuple[str, Any]] = []
        self.lap("")

    def lap(self, phase: str) -> None:
        """Charge the time since the last lap to `phase`."""
        mark = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)) if self.gpu else None
        self._marks.append((phase, mark or time.perf_counter()))

    def read(self) -> dict[str, float]:
        """Seconds in each phase since the last reading."""
        marks, self._marks = self._marks, self._marks[-1:]
        if self.gpu:
            marks[-1][1].synchronize()
        seconds: dict[str, float] = defaultdict(float)
        for (_, start), (phase, end) in pairwise(marks):
            seconds[phase] += start.elapsed_time(end) / 1000 if self.gpu else end - start
        return dict(seconds)
