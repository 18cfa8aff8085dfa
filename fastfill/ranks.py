"""The processes that torchrun or Slurm's srun started for one job, and how they divide its work."""

import atexit
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from fastfill.errors import InputError

T = TypeVar("T")

JOIN_TIMEOUT = timedelta(minutes=10)  # for every process to start
GATHER_TIMEOUT = timedelta(days=7)  # one may finish long before another; one that dies is noticed at once

_group: Any = None  # the Gloo group that Python objects travel over
_owned = False  # whether the default group is ours, and not the calling program's


@dataclass(frozen=True)
class Ranks:
    """This process's place among the `world` processes of a job. The default is a job of one process."""

    rank: int = 0
    world: int = 1
    local_rank: int | None = None
    """Its place among those of its machine, or None if no launcher started several."""

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes what they have in common, and talks to the user."""
        return self.rank == 0

    @property
    def cpu_group(self) -> Any:
        """The Gloo group of all ranks, for collectives on CPU tensors."""
        return _group

    def split(self, items: Sequence[T]) -> Sequence[T]:
        """This process's part of `items`, which must be the same in every process."""
        return items[self.rank :: self.world]

    def gather(self, value: T) -> list[T]:
        """Wait for every process, and return their values in the order of their ranks."""
        if self.world == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.world
        try:
            dist.all_gather_object(values, value, _group)
        except RuntimeError as error:
            raise InputError("another process of this job has stopped; its output has the cause") from error
        return values

    def device(self, requested: Any) -> Any:
        """The `requested` device, but the GPU of the local rank where several processes would take the same."""
        if self.local_rank is None or not str(requested or "cuda").startswith("cuda"):
            return requested
        import torch

        count = torch.cuda.device_count()  # which is 1 if Slurm binds each task to its GPU
        return f"cuda:{self.local_rank % count}" if count else requested


@contextmanager
def join(job: str, distributed: bool = True) -> Iterator[Ranks]:
    """Join the other processes that the launcher started, if it started any and `distributed` is true.

    `job` describes the work, such as by its output's path. Processes that were given different jobs each work alone.
    Blocks may be nested, if every process enters the inner one.
    """
    ranks = _launched() if distributed else Ranks()
    if ranks.world == 1:
        yield ranks
        return
    try:
        _connect(ranks)
        yield ranks if len(set(ranks.gather(job))) == 1 else Ranks(local_rank=ranks.local_rank)
    finally:
        atexit.unregister(_disconnect)  # after an error, it could wait for processes that are stuck
    atexit.register(_disconnect)  # not now, because a group cannot be made again for the next job


def _launched() -> Ranks:
    # Only srun sets a step's count of tasks. A batch script has the job's count too, and is one process.
    for names in (("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")):
        if names[1] in os.environ:
            rank, world, local_rank = (int(os.environ.get(name, 0)) for name in names)
            return Ranks(rank, world, local_rank) if world > 1 else Ranks()
    return Ranks()


def _connect(ranks: Ranks) -> None:
    """Make the process groups, once."""
    global _group, _owned
    import torch
    import torch.distributed as dist

    if _group is None or not dist.is_initialized():
        try:
            if _owned := not dist.is_initialized():
                if "WORLD_SIZE" not in os.environ:
                    _find_slurm_leader()
                backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
                store, *_ = next(dist.rendezvous("env://", ranks.rank, ranks.world, timeout=JOIN_TIMEOUT))
                store = dist.PrefixStore(f"fastfill/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
                dist.init_process_group(backend, rank=ranks.rank, world_size=ranks.world, store=store)
            _group = dist.new_group(backend="gloo", timeout=GATHER_TIMEOUT)
        except (RuntimeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"cannot reach the other {ranks.world - 1} processes of this job ({cause}); "
                "to work alone, set WORLD_SIZE=1"
            ) from error


def _disconnect() -> None:
    """End Gloo's threads. One that frees a tensor while the interpreter is shutting down aborts the process."""
    global _group
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group(None if _owned else _group)
    _group = None  # the threads end only with the last reference to their group


def _find_slurm_leader() -> None:
    """Set the address at which the processes meet, as torchrun would."""
    if "MASTER_ADDR" not in os.environ:
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        if os.environ.get("SLURM_STEP_NUM_NODES", "1") != "1":
            command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
            os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    job, step = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    os.environ.setdefault("MASTER_PORT", str(15000 + (job * 101 + step) % 15000))  # under Linux's ephemeral ports
