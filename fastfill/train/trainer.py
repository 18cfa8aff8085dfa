"""What every preset's training shares: the optimisers, their schedule, the average and the frame of a step."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastfill.data.datasets import Dataset
from fastfill.data.loader import Batch, batches
from fastfill.errors import InputError
from fastfill.train.cluster import Cluster
from fastfill.train.config import TrainConfig
from fastfill.train.meters import Clock, Means
from fastfill.train.muon import Muon


def split_batch(config: TrainConfig, world: int) -> tuple[int, int]:
    """The images that each process takes per pass, and the passes per step."""
    share, rest = divmod(config.batch, world)
    if rest:
        raise InputError(f"a batch of {config.batch} does not divide among {world} processes")
    micro = next(n for n in range(min(config.micro_batch or share, share), 0, -1) if share % n == 0)
    return micro, share // micro


class Trainer:
    """Its whole state is `networks`, `optimizers` and the count of `images`; all randomness follows from that count.

    `generator` is the network that the run is for, whatever it predicts. A subclass supplies `learn`.
    """

    def __init__(
        self,
        config: TrainConfig,
        cluster: Cluster,
        generator: nn.Module,
        discriminators: Mapping[str, nn.Module] | None = None,
    ) -> None:
        self.config, self.cluster, self.images = config, cluster, 0
        self.micro_batch, self.accumulation_steps = split_batch(config, cluster.ranks.world)
        device = cluster.device
        self.generator: Any = generator
        self.ema: Any = copy.deepcopy(generator).requires_grad_(False)
        self.discriminators = nn.ModuleDict(discriminators)
        self.networks = nn.ModuleDict(
            {"generator": self.generator, "ema": self.ema, "discriminators": self.discriminators}
        ).to(device)
        players = {"generator": generator, **self.discriminators}
        self.optimizers = {name: self._optimizer(name, module) for name, module in players.items()}
        self.replicas = {name: cluster.replicate(module) for name, module in players.items()}
        self._weights: dict[str, list[Tensor]] = {name: list(each.parameters()) for name, each in players.items()}
        self._averages: list[Tensor] = list(self.ema.parameters())
        # What changes from step to step lives on the device, where a recorded step reads it.
        self._rate_factor, self._average_share = torch.zeros((), device=device), torch.zeros((), device=device)
        tensor_cores = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.bf16 = config.precision == "bf16" or (config.precision == "auto" and tensor_cores)
        self.means, self.clock = Means(cluster), Clock(device)

    def learn(self, passes: Sequence[Batch]) -> None:
        """Take the gradients of `passes`, call `update` for each network and then `update_average`.

        The generator's loss goes to `means` as "generator/total".
        """
        raise NotImplementedError

    def step(self, data: Iterator[Batch], progress: float = 0) -> None:
        """Update every network on `config.batch` images, when `progress` of the budget is spent."""
        settings, batch = self.config.optimizer, self.config.batch
        passes = [next(data) for _ in range(self.accumulation_steps)]
        self.clock.lap("data")
        decay = min(1, (1 - progress) / settings.decay) if settings.decay else 1
        self._rate_factor.fill_(self.ramp(settings.warmup) * decay)
        half_life = min(settings.ema, (self.images + batch) * settings.ema_ramp) if settings.ema_ramp else settings.ema
        self._average_share.fill_(1 - 0.5 ** (batch / half_life) if half_life else 1)
        self.learn(passes)
        self.images += batch

    def batches(self, dataset: Dataset) -> Iterator[Batch]:
        """This process's passes, from the present step on."""
        config, cluster = self.config, self.cluster
        place = {"seed": config.seed, "start": self.images, "rank": cluster.ranks.rank, "world": cluster.ranks.world}
        return batches(dataset, config.data, batch=self.micro_batch, device=cluster.device, **place)

    def ramp(self, images: int) -> float:
        """Rises to 1 over the first `images`."""
        return min(1, (self.images + self.config.batch) / max(images, 1))

    def autocast(self) -> torch.autocast:
        # Its cache of weights would hand a CUDA graph memory that is freed when the block ends.
        return torch.autocast(self.cluster.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def update(self, name: str) -> None:
        """Spend one network's gradient."""
        optimizer = self.optimizers[name]
        for weight in self._weights[name]:
            if weight.grad is not None:
                weight.grad.nan_to_num_(0, 1e5, -1e5)
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * self._rate_factor
        optimizer.step()
        optimizer.zero_grad()

    @torch.no_grad()
    def update_average(self) -> None:
        changes = torch._foreach_sub(self._weights["generator"], self._averages)
        torch._foreach_mul_(changes, self._average_share)
        torch._foreach_add_(self._averages, changes)

    def laziness(self, name: str) -> float:
        """The share of a network's optimiser steps that follow its main loss. Its rates make up for the rest."""
        return 1

    def _optimizer(self, name: str, module: nn.Module) -> torch.optim.Adam:
        settings, lazy = self.config.optimizer, self.laziness(name)
        rate = settings.discriminator_rate
        if name == "generator":
            rate = settings.rate * (settings.fine_tune if self.config.init else 1)
        betas = settings.betas[0] ** lazy, settings.betas[1] ** lazy
        if name == "generator" and settings.muon:
            return Muon(module.parameters(), rate, betas, settings.muon_decay)
        return torch.optim.Adam(module.parameters(), rate * lazy, betas, fused=True)
