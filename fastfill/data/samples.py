"""The part of loading that touches files: it follows the plan, and runs in worker processes if there are any."""

import io
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image
from torch import Tensor

from fastfill.data.datasets import Dataset
from fastfill.data.decoding import read_reduced
from fastfill.data.plan import Crop, DataConfig, candidates, choose, stream, uniforms
from fastfill.errors import InputError
from fastfill.io.guides import nearest
from fastfill.io.images import DECODER_ERRORS, check_size
from fastfill.io.masks import read_hole
from fastfill.io.panoptic import Panoptic

T = TypeVar("T")
Opened = tuple[np.ndarray | bytes, tuple[int, int], Panoptic | None]  # (reduced pixels or a JPEG, full (H, W), labels)
MAX_SKIPS = 1000  # in a row, before a dataset counts as unreadable


@dataclass
class Samples:
    """Cropped images and labels for N samples, on the host."""

    indices: list[int]
    segments: Tensor  # int16 [N, S, S], as in `Panoptic`
    classes: Tensor  # uint8 [N, S, S]
    labelled: np.ndarray  # bool [N]
    mask_kinds: np.ndarray  # str [N]
    images: dict[int, np.ndarray] = field(default_factory=dict)  # slot -> uint8 [S, S, 3]
    jpegs: dict[int, tuple[bytes, Crop]] = field(default_factory=dict)  # the other slots, left for DALI to decode
    holes: dict[int, np.ndarray] = field(default_factory=dict)  # slot -> bool [S, S], from the user's folder
    skipped: dict[str, str] = field(default_factory=dict)  # path -> cause


class Reader:
    """Reads samples by index. An unreadable file is replaced by another, chosen by the sample's index alone."""

    def __init__(self, dataset: Dataset, config: DataConfig, seed: int, *, decode: bool = True) -> None:
        self.dataset, self.config, self.seed, self.decode = dataset, config, seed, decode
        self._masks = Dataset.open(config.mask_folder) if config.mask_folder else None
        self._unreadable: dict[Path, str] = {}
        self._cache: dict[int, Opened] = {}
        # A cache only pays if it holds most of the dataset, and a decoded image is rarely under half a megabyte.
        self._cache_left = config.cache_mb << 20 if not config.workers and len(dataset) <= 2 * config.cache_mb else 0

    def read(self, indices: list[int]) -> Samples:
        """Read and crop the samples `indices`."""
        shape = (len(indices), self.config.size, self.config.size)
        samples = Samples(
            indices,
            segments=torch.zeros(shape, dtype=torch.int16),
            classes=torch.zeros(shape, dtype=torch.uint8),
            labelled=np.zeros(len(indices), bool),
            mask_kinds=choose(self.config.masks, uniforms(stream(self.seed, i, "mask kind") for i in indices)),
        )
        for slot, index in enumerate(indices):
            self._read_image(samples, slot, index)
            if samples.mask_kinds[slot] == "folder":
                self._read_hole(samples, slot, index)
        return samples

    def _read_image(self, samples: Samples, slot: int, index: int) -> None:
        order, size = candidates(self.seed, index, len(self.dataset)), self.config.size
        image, shape, layout = self._first_readable(self.dataset, order, self._open, samples)
        factor = self.config.reduction(*shape)
        crop = Crop.draw(self.config, self.seed, index, shape[0] // factor, shape[1] // factor)
        if isinstance(image, bytes):
            samples.jpegs[slot] = (image, crop.times(factor))
        else:
            samples.images[slot] = crop_image(image, crop, size)
        if layout:
            segments = crop_labels(layout.ids, crop.times(factor), size)
            samples.segments.numpy()[slot] = segments
            samples.classes.numpy()[slot] = layout.classes.take(segments)
            samples.labelled[slot] = True

    def _open(self, index: int) -> Opened:
        if index in self._cache:
            return self._cache[index]
        path = self.dataset.path(index)
        if not self.decode and (shape := _plain_jpeg_shape(data := path.read_bytes())):
            return data, shape, self.dataset.layout(index, shape)
        pixels, shape = read_reduced(path, self.config.reduction)
        layout = self.dataset.layout(index, shape)
        if (cost := pixels.nbytes + (layout.ids.nbytes if layout else 0)) <= self._cache_left:
            self._cache_left -= cost
            self._cache[index] = (pixels, shape, layout)
        return pixels, shape, layout

    def _read_hole(self, samples: Samples, slot: int, index: int) -> None:
        masks, random = self._masks, stream(self.seed, index, "mask")
        assert masks is not None
        first = int(random.integers(len(masks)))
        order = ((first + step) % len(masks) for step in range(len(masks)))
        hole = self._first_readable(masks, order, lambda i: _read_mask(masks.path(i), self.config.size), samples)
        samples.holes[slot] = hole[:, ::-1] if self.config.flip and random.random() < 0.5 else hole

    def _first_readable(self, files: Dataset, order: Iterable[int], read: Callable[[int], T], samples: Samples) -> T:
        for index in islice(order, MAX_SKIPS):
            path = files.path(index)
            if path not in self._unreadable:
                try:
                    return read(index)
                except DECODER_ERRORS as error:
                    self._unreadable[path] = str(error).removeprefix(f"{path}: ")
            samples.skipped[str(path)] = self._unreadable[path]
        raise InputError(f"found no readable file among {len(samples.skipped)}; {path}: {self._unreadable[path]}")


def crop_image(pixels: np.ndarray, crop: Crop, size: int) -> np.ndarray:
    """Crop uint8 [H, W, 3] and resize it to [size, size, 3], with an antialiasing cubic filter."""
    square = torch.from_numpy(np.ascontiguousarray(crop.of(pixels)))[None].permute(0, 3, 1, 2)
    square = F.interpolate(square, size, mode="bicubic", antialias=True)
    return (square.flip(3) if crop.flip else square)[0].permute(1, 2, 0).numpy()


def crop_labels(labels: np.ndarray, crop: Crop, size: int) -> np.ndarray:
    """Crop [H, W] labels and resize them to [size, size], by nearest neighbour."""
    square = nearest(crop.of(labels), size, size)
    return square[:, ::-1] if crop.flip else square


def _read_mask(path: Path, size: int) -> np.ndarray:
    hole = nearest(read_hole(path), size, size)
    if hole.all() or not hole.any():
        raise InputError("the mask is all hole or has none")
    return hole


def _plain_jpeg_shape(data: bytes) -> tuple[int, int] | None:
    """Return the (H, W) of a whole, upright, grey or RGB JPEG. Decoders disagree on others, which go to Pillow."""
    if not (data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")):
        return None
    with suppress(*DECODER_ERRORS, Image.DecompressionBombError), Image.open(io.BytesIO(data)) as image:
        check_size(*image.size)
        plain = image.mode in ("RGB", "L") and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        return (image.height, image.width) if plain else None
    return None
