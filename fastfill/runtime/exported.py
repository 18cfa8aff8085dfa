"""What the runtimes of exported networks share: the format of the inputs, and fitting any crop to their sizes."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastfill.errors import InputError
from fastfill.processes import Lock
from fastfill.runtime import CONTEXT

FORMAT_VERSION = 1
OUTPUT = "filled"
ANY = 1 << 30

Feed = dict[str, np.ndarray]


def input_shapes(shape: Sequence[Any], latent: int) -> dict[str, tuple[torch.dtype, list[Any]]]:
    """Return the type and shape of every input that an export can have, from `shape` = (batch, height, width)."""
    batch, height, width = shape
    return {
        "image": (torch.uint8, [batch, height, width, 3]),
        "mask": (torch.uint8, [batch, height, width]),
        "guide": (torch.uint8, [batch, 3, height, width]),
        "latent": (torch.float32, [batch, latent]),
        "noise": (torch.float32, [batch, 2, height, width]),
    }


def to_feed(image: Tensor, hole: Tensor, guide: Tensor | None, latent: Tensor, noise: Tensor) -> Feed:
    """Convert `Generator.forward`'s arguments to an export's inputs. The image is not yet rounded to uint8."""
    feed = {
        "image": to_levels(image).permute(0, 2, 3, 1),
        "mask": (hole[:, 0] * 255).to(torch.uint8),
        "guide": torch.zeros(image.shape, dtype=torch.uint8) if guide is None else guide,
        "latent": latent,
        "noise": noise,
    }
    return {name: tensor.contiguous().numpy() for name, tensor in feed.items()}


def from_feed(feed: Feed) -> tuple[Tensor, ...]:
    """Convert an export's inputs to `Generator.forward`'s arguments."""
    image, mask, guide, latent, noise = (torch.from_numpy(feed[name]) for name in input_shapes((1, 1, 1), 1))
    return from_levels(image).permute(0, 3, 1, 2), (mask[:, None] > 0).float(), guide, latent, noise


def to_levels(x: Tensor) -> Tensor:
    """Map [-1, 1] to [0, 255]."""
    return (x * 127.5 + 127.5).clamp(0, 255)


def to_bytes(levels: np.ndarray) -> np.ndarray:
    return levels.round().astype(np.uint8)


def from_levels(x: Tensor) -> Tensor:
    """Map [0, 255] to [-1, 1]."""
    return x.float() / 127.5 - 1


@dataclass(frozen=True)
class ExportedConfig:
    size: int
    multiple: int
    latent: int = 1
    guides: tuple[str, ...] = ("none",)


class Sizes(NamedTuple):
    """The inputs that a network takes, as bounds on (batch, height, width)."""

    least: tuple[int, ...]
    most: tuple[int, ...]

    @classmethod
    def of(cls, sides: Sequence[object]) -> "Sizes":
        """Return the bounds for an ONNX input's sides, of which only the ints are fixed."""
        return cls(*(tuple(side if isinstance(side, int) else free for side in sides) for free in (1, ANY)))

    def reaches(self, shape: Sequence[int]) -> bool:
        """Return whether `shape` is within the upper bounds."""
        return all(side <= high for side, high in zip(shape, self.most, strict=True))


class ExportedRuntime(ABC):
    """Runs a network of limited sizes. A larger crop is filled in overlapping tiles, and a smaller is mirror-padded."""

    divisor = 1
    """The network takes only multiples of this."""

    def __init__(
        self, path: Path, config: ExportedConfig, profiles: Sequence[Sizes], description: str, on_gpu: bool
    ) -> None:
        """`profiles` go from small to large, and have the same lower bounds."""
        self.on_gpu = on_gpu
        self.path, self.profiles, self.sizes, self.description = path, profiles, profiles[-1], description
        self.config = replace(config, size=min(config.size, *self.sizes.most[1:]))
        self._lock = Lock()

    @abstractmethod
    def run(self, feed: Feed) -> np.ndarray:
        """Return the filled images [N, H, W, 3], 0 to 255, for a size that the network takes. It is not thread-safe."""

    def __call__(self, image: Tensor, hole: Tensor, guide: Tensor | None, latent: Tensor, noise: Tensor) -> Tensor:
        shape = len(image), *image.shape[2:]
        if any(profile.reaches(shape) for profile in self.profiles):
            return self._run_padded(to_feed(image, hole, guide, latent, noise))
        filled, todo = image.clone(), hole.clone()
        margins = (0, *[round(CONTEXT * self.config.size)] * 2)
        for tile in product(*map(_tiles, shape, self.sizes.most, margins)):
            (samples, rows, columns), (_, height, width) = zip(*tile, strict=True)
            window, kept = (samples, slice(None), rows, columns), (..., slice(height), slice(width))
            pending = todo[window][kept]
            if pending.any():
                planes = None if guide is None else guide[window]
                fill = self._run_padded(to_feed(filled[window], todo[window], planes, latent[samples], noise[window]))
                filled[window][kept] = torch.where(pending > 0, fill[kept], filled[window][kept])
                pending.zero_()
        return filled

    def padded(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the smallest (batch, height, width) that holds `shape` and is not too small for the network."""
        return tuple(map(max, (shape[0], *(side + -side % self.divisor for side in shape[1:])), self.sizes.least))

    def _run_padded(self, feed: Feed) -> Tensor:
        batch, height, width = shape = feed["mask"].shape
        if (sides := self.padded(shape)) != shape:
            for name, (_, wanted) in input_shapes(sides, feed["latent"].shape[1]).items():
                margins = [(0, more) for more in np.subtract(wanted, feed[name].shape)]
                feed[name] = np.pad(feed[name], margins, "symmetric")
        with self._lock:
            return from_levels(torch.from_numpy(self.run(feed))[:batch, :height, :width]).permute(0, 3, 1, 2)

    def save(self, path: str | os.PathLike[str]) -> None:
        raise InputError(f"{self.path} is an exported model, which cannot be saved as weights; copy the file")


def _tiles(length: int, most: int, margin: int) -> Iterator[tuple[slice, int]]:
    """Yield windows along an axis, each with the length of its fill to keep: all but the end, which had no context."""
    for start in range(0, length - most, most - 2 * margin):
        yield slice(start, start + most), most - margin
    yield slice(max(length - most, 0), length), min(length, most)
