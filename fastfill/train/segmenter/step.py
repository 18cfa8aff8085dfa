"""A segmenter's training step, and its validation."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fastfill.data.datasets import Dataset
from fastfill.data.loader import Batch
from fastfill.data.plan import stream
from fastfill.inpaint.editor import instances
from fastfill.inpaint.segmenters.dino_head import KernelSegmenter
from fastfill.io.panoptic import Panoptic
from fastfill.metrics.panoptic import PanopticScores
from fastfill.models.segmenter import FINE, SegmenterHead, Tokens
from fastfill.train.cluster import Cluster, ddp_sync
from fastfill.train.config import TrainConfig
from fastfill.train.segmenter.losses import Labels, copy_paste, drop_hidden, segmenter_losses, warp
from fastfill.train.trainer import Trainer
from fastfill.train.validation import SHOWN, Validation, write_grid


class SegmenterTrainer(Trainer):
    """Trains a segmenter's head on the tokens of a frozen backbone."""

    def __init__(self, config: TrainConfig, cluster: Cluster) -> None:
        with torch.random.fork_rng(devices=[]):
            self.tokens = Tokens(config.segmenter).to(cluster.device)
            torch.default_generator.manual_seed(config.seed % 2**64)
            super().__init__(config, cluster, SegmenterHead(config.segmenter))
        self.cells = max(1, round(config.segmenter.size / self.tokens.patch))

    def optimize(self, micro_batches: Sequence[Batch]) -> None:
        cluster, replica = self.cluster, self.replicas["generator"]
        for index, batch in enumerate(micro_batches):
            gpus = [cluster.device] if cluster.device.type == "cuda" else []
            with torch.random.fork_rng(devices=gpus), ddp_sync(replica, index == self.accumulation_steps - 1):
                rng = torch.cuda.default_generators[gpus[0].index] if gpus else torch.default_generator
                rng.manual_seed(int(stream(self.config.seed, self.first_sample(index), "augment").integers(2**63)))
                image, hole, labels = self._augment(batch)
                with self.autocast():
                    inputs = self.tokens(image, hole)
                    self.clock.lap("backbones")
                    prediction = replica(*inputs, self.config.augment.dropout)
                terms = segmenter_losses(prediction, labels)
                loss = torch.stack(list(terms.values())).sum()
                self.clock.lap("generator")
                (loss / self.accumulation_steps).backward()
            for name, value in {"total": loss, **terms}.items():
                self.means.add(f"generator/{name}", value)
            self.clock.lap("backward")
        self.optimizer_step("generator")
        self.update_ema()
        self.clock.lap("update")

    def _augment(self, batch: Batch) -> tuple[Tensor, Tensor, Labels]:
        """Return images and holes at the working size, and labels at that of the shared feature map."""
        settings, side = self.config.augment, self.cells * self.tokens.patch
        image, labels = copy_paste(batch.image, Labels.of(batch.segments, batch.classes), settings.paste)
        image, labels = warp(image, labels, side, self.cells * FINE, settings.warp)
        hole = torch.nn.functional.interpolate(batch.hole, side, mode="nearest-exact")
        hole = hole * (torch.rand_like(hole[:, :, :1, :1]) < settings.holes)
        return image, hole, drop_hidden(labels, hole)


class LayoutValidation(Validation):
    """Segments the samples as a user's images are segmented, every second one with its hole."""

    ERROR_NAME = "1 - PQ"

    def __init__(self, dataset: Dataset, trainer: SegmenterTrainer) -> None:
        super().__init__(dataset, trainer)
        self.tokens = trainer.tokens

    def error(self, scores: dict[str, float]) -> float:
        return 1 - scores["pq"]

    def _layouts(
        self, head: SegmenterHead, count: int, rank: int, world: int
    ) -> Iterator[tuple[np.ndarray, Panoptic, Panoptic]]:
        segmenter = KernelSegmenter(head, self.tokens, self.cluster.device)
        for index, batch in self.samples(count, rank, world):
            hole = batch.hole[0, 0].bool().cpu().numpy() & bool(index % 2)
            pixels = ((batch.image[0] + 1) * 127.5).round().byte().permute(1, 2, 0).cpu().numpy() * ~hole[..., None]
            segments = batch.segments[0].cpu().numpy()
            classes = np.zeros(int(segments.max(initial=0)) - int(segments.min(initial=0)) + 1, np.uint8)
            classes[segments] = batch.classes[0].cpu().numpy()
            yield pixels, segmenter.segment(pixels, hole), Panoptic(segments, classes)

    def scores(self, generator: SegmenterHead) -> dict[str, float]:
        scores = PanopticScores()
        for _, found, truth in self._layouts(generator, self.count, self.cluster.ranks.rank, self.cluster.ranks.world):
            scores.add(found, truth)
        scores.sums = self.cluster.sum(torch.from_numpy(scores.sums)).numpy()
        return scores.means()

    def draw(self, generator: SegmenterHead, path: Path) -> np.ndarray:
        """Write a column per sample: the predicted layout, and the true one."""
        columns = []
        for pixels, found, truth in self._layouts(generator, SHOWN, 0, 1):
            layouts = found, truth.counted_up()
            overlays = [np.asarray(instances.draw(pixels, x, instances.list_instances(x))) for x in layouts]
            columns.append(np.vstack(overlays))
        return write_grid(Image.fromarray(np.hstack(columns)), path)
