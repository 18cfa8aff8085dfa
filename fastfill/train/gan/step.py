"""An inpainter's training step. It has fixed shapes and reads nothing back to the host, so a GPU can replay it."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fastfill.data.loader import Batch
from fastfill.data.plan import stream
from fastfill.models.discriminators import SpectralConv, View
from fastfill.models.file import NETWORKS
from fastfill.models.generator import Generator
from fastfill.train.cluster import Cluster, ddp_sync
from fastfill.train.config import PAPER_DISCRIMINATORS, TrainConfig
from fastfill.train.gan.losses import LEVELS, Backbones, Losses, build_discriminator
from fastfill.train.graphed_step import GraphedStep
from fastfill.train.trainer import Trainer

Draws = tuple[Tensor, ...]  # latents and noise


def draw(generator: Generator, batch: Batch, seed: int, indices: Sequence[int]) -> Draws:
    """A sample's latent and noise depend only on the seed and its index."""
    random, draws = torch.Generator(batch.image.device), []
    for index in indices:
        random.manual_seed(int(stream(seed, index, "latent").integers(2**63)))
        draws.append(generator.sample(1, batch.image.shape[2], batch.image.shape[3], random))
    return tuple(map(torch.cat, zip(*draws, strict=True)))


def fill(generator: Generator, batch: Batch, seed: int, indices: Sequence[int]) -> Tensor:
    return generator(batch.image, batch.hole, batch.guide, *draw(generator, batch, seed, indices))


class AdversarialTrainer(Trainer):
    """One fill serves both sides: the generator's and the discriminators' gradients are taken at the same weights."""

    def __init__(self, config: TrainConfig, cluster: Cluster) -> None:
        with torch.random.fork_rng(devices=[]):
            self.backbones = Backbones(config).to(cluster.device)
            torch.default_generator.manual_seed(config.seed % 2**64)
            generator = NETWORKS[config.network][0](config.architecture)
            judges = {name: build_discriminator(name, config, self.backbones) for name in config.loss.discriminators}
        self.penalised = [name for name in judges if name in PAPER_DISCRIMINATORS and config.loss.r1]
        super().__init__(config, cluster, generator, judges)
        if self.bf16 and self.backbones.token:
            self.backbones.token.body.bfloat16()
        self._spectral = [m for m in self.discriminators.modules() if isinstance(m, SpectralConv)]
        self._adversity = torch.zeros((), device=cluster.device)
        self._shift = torch.zeros(2, dtype=torch.long, device=cluster.device)
        self.graphed_step = GraphedStep(cluster, self.optimizers.values())

    def laziness(self, name: str) -> float:
        every = self.config.loss.r1_every
        return every / (every + 1) if name in self.penalised else 1

    def learn(self, passes: Sequence[Batch]) -> None:
        config, cluster, inputs = self.config, self.cluster, []
        self._adversity.fill_(self.ramp(config.loss.warmup))
        shift = stream(config.seed, self.images, "shift").integers(config.loss.shift + 1, size=2)
        for axis in (0, 1):
            self._shift[axis].fill_(int(shift[axis]))
        for turn, batch in enumerate(passes):
            first = self.images + (turn * cluster.ranks.world + cluster.ranks.rank) * self.micro_batch
            inputs.append((batch, draw(self.generator, batch, config.seed, range(first, first + self.micro_batch))))
        r1 = bool(self.penalised) and self.images // config.batch % config.loss.r1_every == 0
        if self.graphed_step(r1, partial(self._learn, r1), inputs):
            self.clock.lap("replay")

    def _learn(self, r1: bool, inputs: Sequence[tuple[Batch, Draws]]) -> None:
        seen = []
        for turn, (batch, draws) in enumerate(inputs):
            losses = Losses(self.config, self.backbones, batch, self._shift)
            real = self._accumulate(losses, draws, last=turn == self.accumulation_steps - 1)
            seen.append((losses, {level: list(view.features) for level, view in real.items() if level != "patches"}))
        for name in self.optimizers:
            self.update(name)
        for layer in self._spectral:
            layer.refresh()
        self.update_average()
        self.clock.lap("update")
        if r1:
            for name in self.penalised:
                self._penalise(name, seen)
                self.update(name)
            self.clock.lap("r1")

    def _accumulate(self, losses: Losses, draws: Draws, last: bool) -> dict[str, View]:
        """Add one pass to every gradient. Returns the views of the real images."""
        replica, weights = self.replicas["generator"], self.config.loss
        stages: list[Tensor] = []
        options = {"on_stages": stages.extend} if weights.stages else {}
        with ddp_sync(replica, last), self.autocast():
            image = replica(losses.batch.image, losses.batch.hole, losses.batch.guide, *draws, **options)
            self.clock.lap("generator")
            real, fake = losses.views(losses.batch.image), losses.views(image)
            terms = losses.reconstruction(fake["patches"], real["patches"])
            if stages:
                distances = [losses.distance(each, losses.batch.image) for each in stages]
                terms["stages"] = weights.stages * torch.stack(distances).sum()
            self.clock.lap("backbones")
        loss, matches = sum(terms.values()), []
        for name, discriminator in self.discriminators.items():
            level = LEVELS[name]
            targets = self._teach(name, losses, real[level], real=True, sync=False)
            self._teach(name, losses, fake[level].detach(), real=False, sync=last)
            # A pass of its own with frozen weights, so that the generator's backward pass spends nothing on them.
            discriminator.requires_grad_(False)
            with self.autocast():
                verdict = discriminator(fake[level])
                terms[name] = losses.deception(level, verdict)
                if weights.matching:
                    matches += [losses.distance(a, b.detach()) for a, b in zip(verdict.hidden, targets, strict=True)]
            loss = loss + self._adversity * getattr(weights, name) * terms[name]
        if matches:
            terms["matching"] = torch.stack(matches).mean()
            loss = loss + self._adversity * weights.matching * terms["matching"]
        self.clock.lap("discriminators")
        assert isinstance(loss, Tensor)
        with ddp_sync(replica, last):
            (loss / self.accumulation_steps).backward()
        self.discriminators.requires_grad_(True)
        for name, value in {"total": loss, **terms}.items():
            self.means.add(f"generator/{name}", value)
        self.clock.lap("backward")
        return real

    def _teach(self, name: str, losses: Losses, view: View, *, real: bool, sync: bool) -> list[Tensor]:
        """Add one side of a discriminator's loss to its gradient. Returns its hidden maps."""
        replica = self.replicas[name]
        with ddp_sync(replica, sync):
            with self.autocast():
                verdict = replica(view)
                loss = losses.adversarial(LEVELS[name], verdict, real=real)
            (loss / self.accumulation_steps).backward()
        self.means.add(f"{name}/{'real' if real else 'fake'}", loss)
        return verdict.hidden

    def _penalise(self, name: str, seen: list[tuple[Losses, dict[str, list[Tensor]]]]) -> None:
        replica, level, weights = self.replicas[name], LEVELS[name], self.config.loss
        for turn, (losses, features) in enumerate(seen):
            with ddp_sync(replica, turn == self.accumulation_steps - 1):
                with self.autocast():
                    penalty = losses.r1(level, replica, features[level])
                (penalty * (weights.r1 / 2 * weights.r1_every / self.accumulation_steps)).backward()
            self.means.add(f"{name}/r1", penalty)
