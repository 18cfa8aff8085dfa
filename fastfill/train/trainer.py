"""The networks, their optimisers and one step. A step has fixed shapes and reads nothing back to the host."""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from fastfill.data.datasets import Dataset
from fastfill.data.loader import Batch, batches
from fastfill.data.plan import stream
from fastfill.errors import InputError
from fastfill.models.discriminators import SpectralConv, View
from fastfill.models.generator import Generator
from fastfill.train.cluster import Cluster, synced
from fastfill.train.config import PAPER_DISCRIMINATORS, TrainConfig
from fastfill.train.losses import LEVELS, Backbones, Losses, build_discriminator
from fastfill.train.meters import Clock, Means
from fastfill.train.muon import Muon


def split_batch(config: TrainConfig, world: int) -> tuple[int, int]:
    """The images that each process takes per pass, and the passes per step."""
    share, rest = divmod(config.batch, world)
    if rest:
        raise InputError(f"a batch of {config.batch} does not divide among {world} processes")
    micro = next(n for n in range(min(config.micro_batch or share, share), 0, -1) if share % n == 0)
    return micro, share // micro


def fill(generator: Generator, batch: Batch, seed: int, indices: Sequence[int], run: nn.Module | None = None) -> Tensor:
    """Fill a batch, by `run` if given. A sample's latent and noise depend only on the seed and its index."""
    random, draws = torch.Generator(batch.image.device), []
    for index in indices:
        random.manual_seed(int(stream(seed, index, "latent").integers(2**63)))
        draws.append(generator.sample(1, batch.image.shape[2], batch.image.shape[3], random))
    return (run or generator)(batch.image, batch.hole, batch.guide, *map(torch.cat, zip(*draws, strict=True)))


class Trainer:
    """Its whole state is `networks`, `optimizers` and the count of `images`; all randomness follows from that count."""

    def __init__(self, config: TrainConfig, cluster: Cluster) -> None:
        self.config, self.cluster, self.images = config, cluster, 0
        self.micro, self.passes = split_batch(config, cluster.world)
        device = cluster.device
        with torch.random.fork_rng(devices=[]):
            self.backbones = Backbones(config).to(device)
            torch.default_generator.manual_seed(config.seed % 2**64)
            self.generator = Generator(config.generator)
            self.discriminators = nn.ModuleDict(
                {name: build_discriminator(name, config, self.backbones) for name in config.loss.discriminators}
            )
        self.ema = copy.deepcopy(self.generator).requires_grad_(False)
        self.networks = nn.ModuleDict(
            {"generator": self.generator, "ema": self.ema, "discriminators": self.discriminators}
        ).to(device)
        self.penalised = [name for name in self.discriminators if name in PAPER_DISCRIMINATORS and config.loss.r1]
        self.optimizers = {name: self._adam(name, module) for name, module in self._players().items()}
        self._replicas = {name: cluster.replicate(module) for name, module in self._players().items()}
        self._weights = {name: list(module.parameters()) for name, module in self._players().items()}
        self._averages = list(self.ema.parameters())
        self._spectral = [m for m in self.discriminators.modules() if isinstance(m, SpectralConv)]
        tensor_cores = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.mixed = config.precision == "bf16" or (config.precision == "auto" and tensor_cores)
        self.means, self.clock = Means(cluster), Clock(device)

    def _players(self) -> dict[str, nn.Module]:
        return {"generator": self.generator, **self.discriminators}

    def _adam(self, name: str, module: nn.Module) -> torch.optim.Adam:
        settings, every = self.config.optimizer, self.config.loss.r1_every
        rate = settings.discriminator_rate
        if name == "generator":
            rate = settings.rate * (settings.fine_tune if self.config.init else 1)
        lazy = every / (every + 1) if name in self.penalised else 1  # makes up for the extra steps of R1
        betas = settings.betas[0] ** lazy, settings.betas[1] ** lazy
        if name == "generator" and settings.muon:
            return Muon(module.parameters(), rate, betas)
        return torch.optim.Adam(module.parameters(), rate * lazy, betas, fused=True)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.cluster.device.type, torch.bfloat16, enabled=self.mixed)

    def _ramp(self, images: int) -> float:
        return min(1, (self.images + self.config.batch) / max(images, 1))

    def rate_factor(self, progress: float) -> float:
        """The learning-rate schedule, when `progress` of the budget is spent."""
        decay = self.config.optimizer.decay
        return self._ramp(self.config.optimizer.warmup) * (min(1, (1 - progress) / decay) if decay else 1)

    def batches(self, dataset: Dataset) -> Iterator[Batch]:
        """This process's passes, from the present step on."""
        config, cluster = self.config, self.cluster
        place = {"seed": config.seed, "start": self.images, "rank": cluster.rank, "world": cluster.world}
        return batches(dataset, config.data, batch=self.micro, device=cluster.device, **place)

    def step(self, data: Iterator[Batch], progress: float = 0) -> None:
        """Update every network on `config.batch` images, taken from `data` in `passes` passes.

        One fill serves both sides: the generator's and the discriminators' gradients are taken at the same weights.
        """
        config, factor, seen = self.config, self.rate_factor(progress), []
        rows, columns = stream(config.seed, self.images, "shift").integers(config.loss.shift + 1, size=2).tolist()
        for turn in range(self.passes):
            losses = Losses(config, self.backbones, next(data), (rows, columns))
            self.clock.lap("data")
            first = self.images + (turn * self.cluster.world + self.cluster.rank) * self.micro
            real = self._accumulate(losses, range(first, first + self.micro), last=turn == self.passes - 1)
            seen.append((losses, {level: list(view.features) for level, view in real.items() if level != "patches"}))
        for name in self.optimizers:
            self._update(name, factor)
        for layer in self._spectral:
            layer.refresh()
        self._update_average()
        self.clock.lap("update")
        if self.penalised and self.images // config.batch % config.loss.r1_every == 0:
            for name in self.penalised:
                self._penalise(name, seen)
                self._update(name, factor)
            self.clock.lap("r1")
        self.images += config.batch

    def _accumulate(self, losses: Losses, indices: range, last: bool) -> dict[str, View]:
        """Add one pass to every gradient. Returns the views of the real images."""
        replica, weights = self._replicas["generator"], self.config.loss
        with synced(replica, last), self._autocast():
            image = fill(self.generator, losses.batch, self.config.seed, indices, replica)
            self.clock.lap("generator")
            real, fake = losses.views(losses.batch.image), losses.views(image)
            terms = losses.reconstruction(fake["patches"], real["patches"])
            self.clock.lap("backbones")
        loss, matches = sum(terms.values()), []
        for name, discriminator in self.discriminators.items():
            level = LEVELS[name]
            targets = self._teach(name, losses, real[level], real=True, sync=False)
            self._teach(name, losses, fake[level].detach(), real=False, sync=last)
            # A pass of its own with frozen weights, so that the generator's backward pass spends nothing on them.
            discriminator.requires_grad_(False)
            with self._autocast():
                verdict = discriminator(fake[level])
                terms[name] = losses.adversarial(level, verdict, real=True)
                if weights.matching:
                    matches += [losses.distance(a, b.detach()) for a, b in zip(verdict.hidden, targets, strict=True)]
            loss = loss + self._ramp(weights.warmup) * getattr(weights, name) * terms[name]
        if matches:
            terms["matching"] = torch.stack(matches).mean()
            loss = loss + self._ramp(weights.warmup) * weights.matching * terms["matching"]
        self.clock.lap("discriminators")
        assert isinstance(loss, Tensor)
        with synced(replica, last):
            (loss / self.passes).backward()
        self.discriminators.requires_grad_(True)
        for name, value in {"total": loss, **terms}.items():
            self.means.add(f"generator/{name}", value)
        self.clock.lap("backward")
        return real

    def _teach(self, name: str, losses: Losses, view: View, *, real: bool, sync: bool) -> list[Tensor]:
        """Add one side of a discriminator's loss to its gradient. Returns its hidden maps."""
        replica = self._replicas[name]
        with synced(replica, sync):
            with self._autocast():
                verdict = replica(view)
                loss = losses.adversarial(LEVELS[name], verdict, real=real)
            (loss / self.passes).backward()
        self.means.add(f"{name}/{'real' if real else 'fake'}", loss)
        return verdict.hidden

    def _penalise(self, name: str, seen: list[tuple[Losses, dict[str, list[Tensor]]]]) -> None:
        replica, level, weights = self._replicas[name], LEVELS[name], self.config.loss
        for turn, (losses, features) in enumerate(seen):
            with synced(replica, turn == self.passes - 1):
                with self._autocast():
                    penalty = losses.r1(level, replica, features[level])
                (penalty * (weights.r1 / 2 * weights.r1_every / self.passes)).backward()
            self.means.add(f"{name}/r1", penalty)

    def _update(self, name: str, factor: float) -> None:
        optimizer = self.optimizers[name]
        for weight in self._weights[name]:
            if weight.grad is not None:
                weight.grad.nan_to_num_(0, 1e5, -1e5)
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * factor
        optimizer.step()
        optimizer.zero_grad()

    def _update_average(self) -> None:
        settings, batch = self.config.optimizer, self.config.batch
        half_life = min(settings.ema, (self.images + batch) * settings.ema_ramp) if settings.ema_ramp else settings.ema
        decay = 0.5 ** (batch / half_life) if half_life else 0.0
        get_ema_multi_avg_fn(decay)(self._averages, self._weights["generator"], None)
