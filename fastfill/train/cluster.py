"""The processes of a run: one, or those that torchrun started."""

import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastfill.runtime.devices import choose_device


@dataclass(frozen=True)
class Cluster:
    device: torch.device
    rank: int = 0
    world: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes files and talks to the user."""
        return self.rank == 0

    def replicate(self, module: nn.Module) -> nn.Module:
        """`module`, with its gradients averaged over the processes."""
        if self.world == 1:
            return module
        return DistributedDataParallel(module, gradient_as_bucket_view=True)

    def sum(self, values: Tensor) -> Tensor:
        if self.world > 1:
            dist.all_reduce(values)
        return values

    def most(self, *values: float) -> list[float]:
        """Each value's maximum over the processes. It travels between hosts, so no GPU is waited for."""
        shared = torch.tensor(values, dtype=torch.float64)
        if self.world > 1:
            dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.tolist()


def synced(module: nn.Module, sync: bool) -> AbstractContextManager:
    """Unless `sync`, passes through a replicated `module` only accumulate gradients on their own process."""
    return module.no_sync() if isinstance(module, DistributedDataParallel) and not sync else nullcontext()


@contextmanager
def join(device: str | None = None) -> Iterator[Cluster]:
    """Join the other processes, if torchrun started any; each then takes the GPU of its local rank."""
    chosen, world = choose_device(device), int(os.environ.get("WORLD_SIZE", 1))
    if chosen.type == "cuda":
        chosen = choose_device(f"cuda:{os.environ['LOCAL_RANK'] if world > 1 else chosen.index or 0}")
        torch.cuda.set_device(chosen)
    if world == 1:
        yield Cluster(chosen)
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if chosen.type == "cuda" else "gloo")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Grad strides do not match")  # they differ only along sides of length 1
        yield Cluster(chosen, dist.get_rank(), world)
    dist.destroy_process_group()  # not after an error: it could wait for processes that are stuck in a collective
