"""Fixed samples that the EMA network is run on at every checkpoint, for scores and for a grid of images."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fastfill import ops
from fastfill.data.datasets import Dataset
from fastfill.data.loader import Batch, batches
from fastfill.io.files import atomic
from fastfill.metrics import HoleScores
from fastfill.models.generator import Generator
from fastfill.train.gan.step import fill
from fastfill.train.trainer import Trainer

SEED = 2**63 + 1  # one for all runs, so that their scores compare, and far from any that a user would pick
SCORES = ("distance", "texture", "psnr")
SHOWN = 8  # samples in the grid


class Validation(ABC):
    """Scores a network on fixed samples, and draws some of them."""

    ERROR_NAME: str
    """What `error` measures."""

    def __init__(self, dataset: Dataset, trainer: Trainer) -> None:
        self.dataset, self.cluster, self.count = dataset, trainer.cluster, trainer.config.validation.images
        self.data = dataclasses.replace(trainer.config.data, jitter=0, loader="torch", workers=0, cache_mb=0)
        self.before_sample: Callable[[], None] = lambda: None

    def samples(self, count: int, rank: int, world: int) -> Iterator[tuple[int, Batch]]:
        """Yield a rank's samples singly, with their indices, so that scores depend on no batch size or world size."""
        samples = batches(
            self.dataset, self.data, batch=1, seed=SEED, rank=rank, world=world, device=self.cluster.device
        )
        for index in range(rank, count, world):
            self.before_sample()
            yield index, next(samples)

    @abstractmethod
    def scores(self, generator: Any) -> dict[str, float]:
        """Return the mean scores of the samples, which are sharded over the ranks. Every rank must call this."""

    @abstractmethod
    def error(self, scores: dict[str, float]) -> float:
        """Reduce `scores` to the one number that the best model minimises."""

    @abstractmethod
    def draw(self, generator: Any, path: Path) -> np.ndarray:
        """Write a grid of samples, and return a preview of it."""


class FillValidation(Validation):
    """Compares a generator's fills with the true images."""

    ERROR_NAME = "hole distance"

    def __init__(self, dataset: Dataset, trainer: Trainer) -> None:
        super().__init__(dataset, trainer)
        self.scorer = HoleScores(self.cluster.device, trainer.config.validation.backbone) if self.count else None

    def error(self, scores: dict[str, float]) -> float:
        return scores["distance"]

    def _fills(self, generator: Generator, count: int, rank: int, world: int) -> Iterator[tuple[Batch, Tensor]]:
        for index, batch in self.samples(count, rank, world):
            # A GPU would spend longer compiling and timing kernels for these few samples than running them.
            with ops.use_backend("reference") if batch.image.is_cuda else nullcontext():
                filled = fill(generator, batch, SEED, [index])
            yield batch, filled

    @torch.no_grad()
    def scores(self, generator: Generator) -> dict[str, float]:
        assert self.scorer is not None
        sums = torch.zeros(len(SCORES), dtype=torch.float64, device=self.cluster.device)
        for batch, filled in self._fills(generator, self.count, self.cluster.ranks.rank, self.cluster.ranks.world):
            scores = self.scorer(filled, batch.image, batch.hole)
            sums += torch.cat([scores[name] for name in SCORES])
        return dict(zip(SCORES, (self.cluster.sum(sums) / self.count).tolist(), strict=True))

    @torch.no_grad()
    def draw(self, generator: Generator, path: Path) -> np.ndarray:
        """Write a column per sample: the hole with its guide, the fill and the true image."""
        columns = [
            torch.cat([torch.lerp(batch.image, _paint(batch.guide), batch.hole), filled, batch.image], 2)
            for batch, filled in self._fills(generator, SHOWN, 0, 1)
        ]
        pixels = (torch.cat(columns, 3)[0].nan_to_num().clamp(-1, 1) + 1) * 127.5
        return write_grid(Image.fromarray(pixels.round().byte().permute(1, 2, 0).cpu().numpy()), path)


def write_grid(grid: Image.Image, path: Path) -> np.ndarray:
    """Save `grid` as a JPEG, and return it as uint8 [H, W, 3], at most 2048 px wide."""
    with atomic(path) as scratch:
        grid.save(scratch, "JPEG", quality=95, subsampling=0)
    return np.array(grid.reduce(-(-grid.width // 2048)))


def _paint(guide: Tensor) -> Tensor:
    """Render a guide with a colour for each class, grey for none, and white lines."""
    colours = torch.sin(guide[:, :1] * torch.tensor([1.7, 2.9, 4.3], device=guide.device).view(3, 1, 1)) * 0.8
    return colours.masked_fill((guide[:, 1:] == 2).any(1, keepdim=True), 1)
