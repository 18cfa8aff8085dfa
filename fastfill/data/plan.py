"""The training sample plan. Sample i depends only on (seed, i), whatever the loader, batch size or rank."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from fastfill.errors import InputError
from fastfill.io.guides import KINDS as GUIDE_KINDS

MASK_KINDS = ("comodgan", "object-shaped", "object-aware", "gap", "brush", "folder")
LOADERS = ("auto", "dali", "torch")


@dataclass(frozen=True)
class DataConfig:
    """How images become training samples. `masks` and `guides` map kinds to relative weights."""

    size: int = 512
    masks: Mapping[str, float] = field(default_factory=lambda: {"comodgan": 1.0})
    guides: Mapping[str, float] = field(default_factory=lambda: {"none": 1.0})
    crop: tuple[float, float] = (0.6, 1.0)  # range of the square crop's side, as a fraction of the short side
    flip: bool = True
    jitter: float = 0.0  # brightness, contrast and saturation each vary by up to this fraction; 0.1 is mild
    mask_folder: str | None = None  # the masks of kind "folder"; white is the hole
    # The rest change speed, not which samples are drawn.
    loader: str = "auto"  # "auto" is DALI on a GPU where it is installed and starts, else "torch"
    workers: int = 0  # processes that read files; 0 reads in the training process
    cache_mb: int = 2048  # with no workers, a small dataset stays decoded in up to this much memory

    def __post_init__(self) -> None:
        _check_weights("masks", self.masks, MASK_KINDS)
        _check_weights("guides", self.guides, GUIDE_KINDS)
        object.__setattr__(self, "crop", tuple(self.crop))
        rules = {
            "size": (self.size >= 16, "at least 16"),
            "crop": (len(self.crop) == 2 and 0 < self.crop[0] <= self.crop[1] <= 1, "[low, high] within (0, 1]"),
            "jitter": (0 <= self.jitter < 1, "at least 0 and under 1"),
            "loader": (self.loader in LOADERS, f"one of {', '.join(LOADERS)}"),
            "workers": (self.workers >= 0, "at least 0"),
            "cache_mb": (self.cache_mb >= 0, "at least 0"),
        }
        for name, (valid, rule) in rules.items():
            if not valid:
                raise InputError(f"data.{name} must be {rule}, got {getattr(self, name)!r}")
        if bool(self.masks.get("folder")) != bool(self.mask_folder):
            raise InputError('data.mask_folder and a weight for the mask kind "folder" go together; set both')

    def reduction(self, height: int, width: int) -> int:
        """Return the factor by which an image can shrink in decoding, with its smallest crop still 1.5 x `size`."""
        return next((n for n in (8, 4, 2) if min(height, width) * self.crop[0] >= 1.5 * n * self.size), 1)


def _check_weights(name: str, weights: Mapping[str, float], kinds: Sequence[str]) -> None:
    if unknown := [kind for kind in weights if kind not in kinds]:
        raise InputError(f"data.{name} has no kind {unknown[0]!r}; the kinds are {', '.join(kinds)}")
    if not all(isinstance(w, int | float) and 0 <= w < math.inf for w in weights.values()) or not any(weights.values()):
        raise InputError(f"data.{name} needs weights of 0 or more, one of them positive, got {dict(weights)}")


def stream(seed: int, index: int, purpose: str) -> np.random.Generator:
    """Return the random generator of one sample and purpose, so that a changed setting leaves other draws alone."""
    return np.random.default_rng([seed % 2**64, index, *purpose.encode()])


def uniforms(streams: Iterable[np.random.Generator], *shape: int) -> np.ndarray:
    """Draw [N, *shape] numbers in [0, 1), a row from each stream."""
    return np.stack([each.random(shape) for each in streams])


def choose(weights: Mapping[str, float], uniform: np.ndarray) -> np.ndarray:
    """Pick a kind for each uniform number, by its weight and whatever the order of `weights`."""
    kinds = sorted(weights)
    edges = np.cumsum([weights[kind] for kind in kinds])
    return np.array(kinds)[np.searchsorted(edges / edges[-1], uniform, side="right")]


@lru_cache(maxsize=4)
def _epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return stream(seed, epoch, "order").permutation(np.arange(count, dtype=np.uint32))


def candidates(seed: int, index: int, count: int) -> Iterable[int]:
    """Yield the image of sample `index`, of `count` images, then those that replace it if it cannot be read.

    Every epoch shows each image once, in an order of its own.
    """
    epoch, position = divmod(index, count)
    order = _epoch_order(seed, epoch, count)
    yield int(order[position])
    first = int(stream(seed, index, "spare").integers(count))
    yield from (int(order[(first + step) % count]) for step in range(count))


@dataclass(frozen=True)
class Crop:
    """A square of the upright image, mirrored if `flip`."""

    x: int
    y: int
    side: int
    flip: bool = False

    @classmethod
    def draw(cls, config: DataConfig, seed: int, index: int, height: int, width: int) -> "Crop":
        """Draw the crop of sample `index`. It is never enlarged unless the image is smaller than `config.size`."""
        scale, x, y, flip = stream(seed, index, "crop").random(4)
        (low, high), short = config.crop, min(height, width)
        side = min(short, max(config.size, round(short * low * (high / low) ** scale)))
        return cls(int(x * (width - side + 1)), int(y * (height - side + 1)), side, config.flip and bool(flip < 0.5))

    @classmethod
    def centre(cls, height: int, width: int) -> "Crop":
        """Return the largest central square."""
        side = min(height, width)
        return cls((width - side) // 2, (height - side) // 2, side)

    def times(self, factor: int) -> "Crop":
        """Return the same square in an image `factor` times as large."""
        return Crop(self.x * factor, self.y * factor, self.side * factor, self.flip)

    def of(self, array: np.ndarray) -> np.ndarray:
        """Return the square, not yet mirrored, as a view of [H, W, ...]."""
        return array[self.y : self.y + self.side, self.x : self.x + self.side]
