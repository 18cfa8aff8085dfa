"""The ranks of a training run, with this rank's device and the collectives that training needs."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastfill.errors import InputError
from fastfill.ranks import Ranks, join
from fastfill.runtime.devices import choose_device


@dataclass(frozen=True)
class Cluster:
    """A device, and the ranks that train with it. The default is one process."""

    device: torch.device
    ranks: Ranks = Ranks()  # noqa: RUF009

    def replicate(self, module: nn.Module) -> nn.Module:
        """Wrap `module` so that its gradients are averaged over the ranks."""
        if self.ranks.world == 1:
            return module
        return DistributedDataParallel(module, gradient_as_bucket_view=True)

    def sum(self, values: Tensor) -> Tensor:
        """Sum `values` over the ranks, in place."""
        if self.ranks.world > 1:
            dist.all_reduce(values, group=self.ranks.cpu_group if values.is_cpu else None)
        return values

    def max(self, *values: float) -> list[float]:
        """Return each value's maximum over the ranks. This runs on the CPU, so it waits for no GPU."""
        maxima = torch.tensor(values, dtype=torch.float64)
        if self.ranks.world > 1:
            dist.all_reduce(maxima, dist.ReduceOp.MAX, self.ranks.cpu_group)
        return maxima.tolist()


def ddp_sync(module: nn.Module, sync: bool) -> AbstractContextManager:
    """Return a context in which a replicated `module` all-reduces its gradients only if `sync` is true."""
    return module.no_sync() if isinstance(module, DistributedDataParallel) and not sync else nullcontext()


@contextmanager
def join_cluster(job: str, device: str | torch.device | None = None, distributed: bool = True) -> Iterator[Cluster]:
    """Join the other ranks, as `ranks.join` does, and make this rank's GPU the current one within the block."""
    with join(job, distributed) as ranks:
        chosen = choose_device(ranks.device(device))
        if gpu := chosen.type == "cuda":
            chosen = torch.device("cuda", chosen.index or 0)
            if len(set(ranks.gather(str(torch.cuda.get_device_properties(chosen).uuid)))) < ranks.world:
                raise InputError("several processes would train on one GPU; start at most one for each")
        with torch.cuda.device(chosen) if gpu else nullcontext(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Grad strides do not match")  # they differ only in dimensions of size 1
            yield Cluster(chosen, ranks)
