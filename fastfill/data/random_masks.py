"""Training and evaluation holes, as batched tensor code. Masks here are bool [N, S, S], true in the hole."""

from collections.abc import Sequence
from functools import cached_property

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastfill.data import strokes
from fastfill.data.datasets import Dataset
from fastfill.data.plan import stream, uniforms
from fastfill.io.guides import nearest
from fastfill.io.images import DECODER_ERRORS

Streams = Sequence[np.random.Generator]

TRIES = 8  # draws of one mask, after which the last is kept whatever its area
SILHOUETTE = 128  # side of a stored shape in pixels; a larger one keeps finer outlines, and costs device memory


class Masks:
    """Draws every generated kind of mask at one size. Lengths given for 512 px scale with `size`."""

    def __init__(self, dataset: Dataset, size: int, device: torch.device) -> None:
        self.dataset, self.size, self.device = dataset, size, device

    def __call__(self, kind: str, streams: Streams, things: Tensor, max_fraction: float = 1) -> Tensor:
        """Draw a bool [N, S, S] mask from each stream. `things` [N, S, S] holds each pixel's thing id, or 0.

        A mask is drawn again if its fraction of the image is outside the kind's range, or reaches `max_fraction`.
        """
        make, low, high = {
            "comodgan": (self._comodgan, 0, 1),
            "object-shaped": (self._object_shaped, 0, 1),
            "object-aware": (self._object_aware, 0.05, 1),
            "gap": (self._gap, 0, 1),
            "brush": (self._brush, 0.05, 0.3),
        }[kind]
        masks = make(streams, things)
        for _ in range(TRIES - 1):
            fraction = area(masks) / self.size**2
            if not (again := ((fraction <= low) | (fraction >= min(high, max_fraction))).nonzero()[:, 0].tolist()):
                break
            masks[again] = make([streams[i] for i in again], things[again])
        return masks

    @cached_property
    def _library(self) -> Tensor:
        return torch.from_numpy(silhouettes(self.dataset)).to(self.device)

    def _random(self, streams: Streams, count: int) -> Tensor:
        """Draw [count, N] uniform numbers."""
        return torch.from_numpy(uniforms(streams, count).T).to(self.device)

    def _comodgan(self, streams: Streams, things: Tensor) -> Tensor:
        return strokes.draw(strokes.COMODGAN, streams, self.size, self.device)

    def _boxes(self, streams: Streams, things: Tensor) -> Tensor:
        return strokes.draw(strokes.COMODGAN_BOXES, streams, self.size, self.device)

    def _brush(self, streams: Streams, things: Tensor) -> Tensor:
        return strokes.draw(strokes.DEEPFILL, streams, self.size, self.device)

    def _silhouette(self, streams: Streams) -> Tensor:
        """Draw one from the library, mirrored half the time, and mostly shifted with wrap-around."""
        which, mirror, shifted, *shift = self._random(streams, 5)[..., None]
        shapes = self._library[(which * len(self._library)).long()].float()
        shapes = F.interpolate(shapes, self.size, mode="bilinear")[:, 0] > 127.5
        pixels = torch.arange(self.size, device=self.device)
        x, y = ((pixels + ((u - 0.5) * (shifted < 0.8) * 0.75 * self.size).long()) % self.size for u in shift)
        x = torch.where(mirror < 0.5, self.size - 1 - x, x)
        return shapes.gather(1, y[:, :, None].expand_as(shapes)).gather(2, x[:, None].expand_as(shapes))

    def _object_shaped(self, streams: Streams, things: Tensor) -> Tensor:
        two = self._random(streams, 1)[0, :, None, None] < 0.5
        shapes = self._silhouette(streams) | (self._silhouette(streams) & two)
        for _ in range(round(20 * self.size / 512)):
            shapes = grow(shapes)
        return shapes

    def _object_aware(self, streams: Streams, things: Tensor) -> Tensor:
        """Leave out the objects that the hole would mostly hide, so that the model learns to remove, not invent."""
        base = np.digitize(uniforms(streams), [0.45, 0.9])
        masks = torch.zeros_like(things, dtype=torch.bool)
        for i, make in enumerate((self._object_shaped, self._comodgan, self._boxes)):
            if chosen := np.flatnonzero(base == i).tolist():
                masks[chosen] = make([streams[j] for j in chosen], things[chosen])
        outside, inside = overlaps(things, masks)
        hidden = (inside > outside).gather(1, things.flatten(1).long()).view_as(masks)
        margin = (2 + (3 * self._random(streams, 1)[0]).floor()) * self.size / 512
        return masks & dilate(~hidden, margin.ceil())

    def _gap(self, streams: Streams, things: Tensor) -> Tensor:
        """Draw the band around one or two objects' outlines, or a quarter of the time only its outer half."""
        first, second, radius, outer = self._random(streams, 4)
        everywhere = torch.ones_like(things, dtype=torch.bool)
        objects = pick_object(things, everywhere, first) | pick_object(things, everywhere, second)
        few = (area(objects) < 0.02 * self.size**2)[:, None, None]
        objects |= self._silhouette(streams) & few
        radius = 1 + (radius * max(3, self.size // 64)).floor()
        return dilate(objects, radius, disc=True) & dilate(~objects, radius * (outer >= 0.25), disc=True)


def area(masks: Tensor) -> Tensor:
    """Count the pixels of each mask, as [N]."""
    return masks.flatten(1).count_nonzero(1)


def grow(masks: Tensor, square: bool = False) -> Tensor:
    """Add the 4 neighbours of every pixel, or all 8."""
    masks = masks.view(torch.uint8)  # PyTorch vectorises | on bytes but not on bools
    grown = masks.clone()
    grown[:, 1:] |= masks[:, :-1]
    grown[:, :-1] |= masks[:, 1:]
    source = grown.clone() if square else masks
    grown[:, :, 1:] |= source[:, :, :-1]
    grown[:, :, :-1] |= source[:, :, 1:]
    return grown.view(torch.bool)


def dilate(masks: Tensor, radius: Tensor, disc: bool = False) -> Tensor:
    """Grow each mask `radius[n]` times by the 4-neighbour cross, or towards a disc (an octagon)."""
    for step in range(int(radius.max())):
        active = (radius > step)[:, None, None].expand_as(masks).contiguous()
        masks = masks | (grow(masks, square=disc and step % 2 == 1) & active)
    return masks


def overlaps(things: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Count each thing's pixels outside and inside the mask, as two [N, K + 1] tensors whose column 0 is zero."""
    bins = (2 * things.int() + masks).flatten(1).long()
    counts = torch.zeros(len(things), 2 * int(things.max()) + 2, dtype=torch.int32, device=things.device)
    counts.scatter_add_(1, bins, counts.new_ones(1, 1).expand_as(bins))
    counts[:, :2] = 0
    return counts[:, 0::2], counts[:, 1::2]


def pick_object(things: Tensor, masks: Tensor, uniform: Tensor) -> Tensor:
    """Pick, uniformly, one thing that touches each mask, and return its whole mask; empty where none touches."""
    rank = (overlaps(things, masks)[1] > 0).cumsum(1)
    chosen = (rank <= (uniform * rank[:, -1]).long()[:, None]).sum(1)  # past the last thing if none touches
    return things == chosen.to(things.dtype)[:, None, None]


def tight_boxes(masks: Tensor) -> Tensor:
    """Return float [N, 4] boxes of x0, y0, x1, y1 with exclusive ends; the whole image for an empty mask."""
    occupied = torch.stack([masks.view(torch.uint8).amax(1), masks.view(torch.uint8).amax(2)], 1)
    return torch.cat([occupied.argmax(2), masks.shape[-1] - occupied.flip(2).argmax(2)], 1).float()


def silhouettes(dataset: Dataset, max_images: int = 512, min_shapes: int = 256) -> np.ndarray:
    """Collect uint8 [L, 128, 128] shapes: the dataset's objects in place, and random blobs if those are too few."""
    shapes, random = [], stream(0, 0, "silhouettes")
    sample = random.choice(len(dataset), min(len(dataset), 16 * max_images), replace=False).tolist()
    for index in [index for index in sample if dataset.labelled(index)][:max_images]:
        try:
            layout = dataset.layout(index)
        except DECODER_ERRORS:
            continue  # the file is named when its image comes up
        assert layout is not None
        segments = nearest(layout.ids, 2 * SILHOUETTE, 2 * SILHOUETTE)
        fractions = np.bincount(segments[segments > 0]) / segments.size
        shapes += [_shrink(segments == thing) for thing in np.flatnonzero((fractions > 0.02) & (fractions < 0.4))]
    return np.stack(shapes + [_shrink(_blob(random)) for _ in range(min_shapes - len(shapes))])


def _shrink(shape: np.ndarray) -> np.ndarray:
    return cv2.resize(shape.view(np.uint8) * 255, (SILHOUETTE, SILHOUETTE), interpolation=cv2.INTER_AREA)


def _blob(random: np.random.Generator) -> np.ndarray:
    """Draw a stretched, rotated, closed curve whose radius is a few random harmonics."""
    angle, harmonic = np.linspace(0, 2 * np.pi, 96, endpoint=False), np.arange(2, 9)[:, None]
    wobble = random.normal(0, 0.4, (7, 1)) / harmonic * np.cos(harmonic * angle + random.uniform(0, 2 * np.pi, (7, 1)))
    curve = np.exp(wobble.sum(0) + 1j * angle) * random.uniform(0.08, 0.25)
    stretch = random.uniform(1, 1.6)
    curve = (curve.real * stretch + 1j * curve.imag / stretch) * np.exp(1j * random.uniform(0, np.pi))
    points = (np.column_stack([curve.real, curve.imag]) + random.uniform(0.25, 0.75, 2)) * 2 * SILHOUETTE
    canvas = np.zeros((2 * SILHOUETTE, 2 * SILHOUETTE), np.uint8)
    return cv2.fillPoly(canvas, [points.round().astype(np.int32)], (1,)) > 0
