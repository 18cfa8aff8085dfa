"""The base class of trainers: the optimisers, the learning-rate schedule, the EMA and the outline of a step."""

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
    """Return the size of a micro-batch, and how many of them each of `world` ranks accumulates in a step."""
    per_rank, rest = divmod(config.batch, world)
    if rest:
        raise InputError(f"a batch of {config.batch} does not divide among {world} processes")
    size = next(n for n in range(min(config.micro_batch or per_rank, per_rank), 0, -1) if per_rank % n == 0)
    return size, per_rank // size


class Trainer:
    """Holds the networks and their optimisers, and takes training steps. A subclass supplies `optimize`.

    Its whole state is `networks`, `optimizers` and the count of `images`; all randomness follows from that count.
    `generator` is the network that the run is for, whatever it predicts.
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
        trained = {"generator": generator, **self.discriminators}
        self.optimizers = {name: self._optimizer(name, module) for name, module in trained.items()}
        self.replicas = {name: cluster.replicate(module) for name, module in trained.items()}
        self._weights: dict[str, list[Tensor]] = {name: list(each.parameters()) for name, each in trained.items()}
        self._ema_weights: list[Tensor] = list(self.ema.parameters())
        # What changes from step to step lives on the device, where a CUDA graph reads it.
        self._lr_factor, self._ema_alpha = torch.zeros((), device=device), torch.zeros((), device=device)
        tensor_cores = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.bf16 = config.precision == "bf16" or (config.precision == "auto" and tensor_cores)
        self.means, self.clock = Means(cluster), Clock(device)

    def optimize(self, micro_batches: Sequence[Batch]) -> None:
        """Accumulate the gradients of `micro_batches`, then call `optimizer_step` for each network and `update_ema`.

        The generator loss goes to `means` as "generator/total".
        """
        raise NotImplementedError

    def step(self, data: Iterator[Batch], fraction_done: float = 0) -> None:
        """Update every network on `config.batch` images, when `fraction_done` of the budget is spent."""
        settings, batch = self.config.optimizer, self.config.batch
        micro_batches = [next(data) for _ in range(self.accumulation_steps)]
        self.clock.lap("data")
        decay = min(1, (1 - fraction_done) / settings.decay) if settings.decay else 1
        self._lr_factor.fill_(self.warmup_factor(settings.warmup) * decay)
        half_life = min(settings.ema, (self.images + batch) * settings.ema_ramp) if settings.ema_ramp else settings.ema
        self._ema_alpha.fill_(1 - 0.5 ** (batch / half_life) if half_life else 1)
        self.optimize(micro_batches)
        self.images += batch

    def batches(self, dataset: Dataset) -> Iterator[Batch]:
        """Return this rank's micro-batches, from the current step on."""
        config, cluster = self.config, self.cluster
        position = {"seed": config.seed, "start": self.images, "rank": cluster.ranks.rank, "world": cluster.ranks.world}
        return batches(dataset, config.data, batch=self.micro_batch, device=cluster.device, **position)

    def first_sample(self, index: int) -> int:
        """Return the index, within the run, of the first sample of this rank's micro-batch `index` in this step."""
        return self.images + (index * self.cluster.ranks.world + self.cluster.ranks.rank) * self.micro_batch

    def warmup_factor(self, images: int) -> float:
        """Return a factor that rises linearly to 1 over the run's first `images`."""
        return min(1, (self.images + self.config.batch) / max(images, 1))

    def autocast(self) -> torch.autocast:
        """Return the run's autocast context."""
        # Its cache of weights would hand a CUDA graph memory that is freed when the block ends.
        return torch.autocast(self.cluster.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def optimizer_step(self, name: str) -> None:
        """Step the optimiser of the network `name`, with non-finite gradients made finite, and zero its gradients."""
        optimizer = self.optimizers[name]
        for weight in self._weights[name]:
            if weight.grad is not None:
                weight.grad.nan_to_num_(0, 1e5, -1e5)
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * self._lr_factor
        optimizer.step()
        optimizer.zero_grad()

    @torch.no_grad()
    def update_ema(self) -> None:
        """Move the EMA weights towards the generator's."""
        changes = torch._foreach_sub(self._weights["generator"], self._ema_weights)
        torch._foreach_mul_(changes, self._ema_alpha)
        torch._foreach_add_(self._ema_weights, changes)

    def lazy_ratio(self, name: str) -> float:
        """Return the fraction of a network's optimiser steps that follow its main loss, not a lazy regulariser.

        Its learning rate and betas are adjusted by this, as in StyleGAN2.
        """
        return 1

    def _optimizer(self, name: str, module: nn.Module) -> torch.optim.Adam:
        settings, ratio = self.config.optimizer, self.lazy_ratio(name)
        lr = settings.discriminator_rate
        if name == "generator":
            lr = settings.rate * (settings.fine_tune if self.config.init else 1)
        betas = settings.betas[0] ** ratio, settings.betas[1] ** ratio
        if name == "generator" and settings.muon:
            return Muon(module.parameters(), lr, betas, settings.muon_decay)
        return torch.optim.Adam(module.parameters(), lr * ratio, betas, fused=True)
