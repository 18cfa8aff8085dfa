"""An inpainter's training step. It has fixed shapes and reads nothing back to the host, so it can be a CUDA graph."""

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

Noise = tuple[Tensor, ...]  # the generator's random inputs: latents and noise maps


def sample_noise(generator: Generator, batch: Batch, seed: int, indices: Sequence[int]) -> Noise:
    """Sample the generator's random inputs. Those of a sample depend only on `seed` and its index."""
    rng, samples = torch.Generator(batch.image.device), []
    for index in indices:
        rng.manual_seed(int(stream(seed, index, "latent").integers(2**63)))
        samples.append(generator.sample(1, batch.image.shape[2], batch.image.shape[3], rng))
    return tuple(map(torch.cat, zip(*samples, strict=True)))


def fill(generator: Generator, batch: Batch, seed: int, indices: Sequence[int]) -> Tensor:
    """Fill the holes of `batch`, whose samples have `indices`. Return [N, 3, S, S]."""
    return generator(batch.image, batch.hole, batch.guide, *sample_noise(generator, batch, seed, indices))


class AdversarialTrainer(Trainer):
    """Trains a generator and its discriminators with simultaneous updates, so one forward pass serves both sides."""

    def __init__(self, config: TrainConfig, cluster: Cluster) -> None:
        with torch.random.fork_rng(devices=[]):
            self.backbones = Backbones(config).to(cluster.device)
            torch.default_generator.manual_seed(config.seed % 2**64)
            generator = NETWORKS[config.network][0](config.architecture)
            names = config.loss.discriminators
            discriminators = {name: build_discriminator(name, config, self.backbones) for name in names}
        self._regularised = [name for name in names if name in PAPER_DISCRIMINATORS and config.loss.r1]
        super().__init__(config, cluster, generator, discriminators)
        if self.bf16 and self.backbones.token:
            self.backbones.token.body.bfloat16()
        self._spectral = [m for m in self.discriminators.modules() if isinstance(m, SpectralConv)]
        self._adversarial_weight = torch.zeros((), device=cluster.device)
        self._shift = torch.zeros(2, dtype=torch.long, device=cluster.device)
        self.graphed_step = GraphedStep(cluster, self.optimizers.values())

    def lazy_ratio(self, name: str) -> float:
        every = self.config.loss.r1_every
        return every / (every + 1) if name in self._regularised else 1

    def optimize(self, micro_batches: Sequence[Batch]) -> None:
        config, inputs = self.config, []
        self._adversarial_weight.fill_(self.warmup_factor(config.loss.warmup))
        shift = stream(config.seed, self.images, "shift").integers(config.loss.shift + 1, size=2)
        for axis in (0, 1):
            self._shift[axis].fill_(int(shift[axis]))
        for index, batch in enumerate(micro_batches):
            first = self.first_sample(index)
            indices = range(first, first + self.micro_batch)
            inputs.append((batch, sample_noise(self.generator, batch, config.seed, indices)))
        r1 = bool(self._regularised) and self.images // config.batch % config.loss.r1_every == 0
        if self.graphed_step(r1, partial(self._device_step, r1), inputs):
            self.clock.lap("replay")

    def _device_step(self, r1: bool, inputs: Sequence[tuple[Batch, Noise]]) -> None:
        """The part of a step that a CUDA graph can hold."""
        r1_inputs = []
        for index, (batch, noise) in enumerate(inputs):
            losses = Losses(self.config, self.backbones, batch, self._shift)
            real = self._accumulate(losses, noise, last=index == self.accumulation_steps - 1)
            features = {level: list(view.features) for level, view in real.items() if level != "patches"}
            r1_inputs.append((losses, features))
        for name in self.optimizers:
            self.optimizer_step(name)
        for layer in self._spectral:
            layer.power_iteration()
        self.update_ema()
        self.clock.lap("update")
        if r1:
            for name in self._regularised:
                self._accumulate_r1(name, r1_inputs)
                self.optimizer_step(name)
            self.clock.lap("r1")

    def _accumulate(self, losses: Losses, noise: Noise, last: bool) -> dict[str, View]:
        """Add one micro-batch to every network's gradients. Return the views of the real images."""
        replica, weights = self.replicas["generator"], self.config.loss
        stages: list[Tensor] = []
        options = {"on_stages": stages.extend} if weights.stages else {}
        with ddp_sync(replica, last), self.autocast():
            image = replica(losses.batch.image, losses.batch.hole, losses.batch.guide, *noise, **options)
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
            targets = self._accumulate_discriminator(name, losses, real[level], real=True, sync=False)
            self._accumulate_discriminator(name, losses, fake[level].detach(), real=False, sync=last)
            # Another forward pass with frozen weights, so that the generator's backward pass skips their gradients.
            discriminator.requires_grad_(False)
            with self.autocast():
                output = discriminator(fake[level])
                terms[name] = losses.generator_loss(level, output)
                if weights.matching:
                    matches += [losses.distance(a, b.detach()) for a, b in zip(output.hidden, targets, strict=True)]
            loss = loss + self._adversarial_weight * getattr(weights, name) * terms[name]
        if matches:
            terms["matching"] = torch.stack(matches).mean()
            loss = loss + self._adversarial_weight * weights.matching * terms["matching"]
        self.clock.lap("discriminators")
        assert isinstance(loss, Tensor)
        with ddp_sync(replica, last):
            (loss / self.accumulation_steps).backward()
        self.discriminators.requires_grad_(True)
        for name, value in {"total": loss, **terms}.items():
            self.means.add(f"generator/{name}", value)
        self.clock.lap("backward")
        return real

    def _accumulate_discriminator(
        self, name: str, losses: Losses, view: View, *, real: bool, sync: bool
    ) -> list[Tensor]:
        """Backpropagate a discriminator's loss on real or on fake images. Return its hidden maps."""
        replica = self.replicas[name]
        with ddp_sync(replica, sync):
            with self.autocast():
                output = replica(view)
                loss = losses.discriminator_loss(LEVELS[name], output, real=real)
            (loss / self.accumulation_steps).backward()
        self.means.add(f"{name}/{'real' if real else 'fake'}", loss)
        return output.hidden

    def _accumulate_r1(self, name: str, r1_inputs: list[tuple[Losses, dict[str, list[Tensor]]]]) -> None:
        replica, level, weights = self.replicas[name], LEVELS[name], self.config.loss
        for index, (losses, features) in enumerate(r1_inputs):
            with ddp_sync(replica, index == self.accumulation_steps - 1):
                with self.autocast():
                    penalty = losses.r1(level, replica, features[level])
                (penalty * (weights.r1 / 2 * weights.r1_every / self.accumulation_steps)).backward()
            self.means.add(f"{name}/r1", penalty)
