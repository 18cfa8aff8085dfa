"""Cut-outs and backgrounds, read when they are drawn and kept in a bounded cache."""

import difflib
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import cv2
import numpy as np

from fastfill.data.decoding import read_reduced
from fastfill.errors import InputError
from fastfill.io.boxes import Box, bounds
from fastfill.io.images import DECODER_ERRORS, read_photo
from fastfill.paste.config import LONGEST_SIDE, PasteConfig
from fastfill.paste.labelled_images import Label, LabelledImages

CACHE_BYTES = 64 << 20  # for each source, in each process
PROBES = 200  # a source of which this many objects, spread over it, are unusable is refused


@dataclass(frozen=True, eq=False)
class Instance:
    """An object's visible pixels. `box` is tight around them, and `mask` is the size of `box`."""

    category: str
    box: Box
    mask: np.ndarray
    crowd: bool = False
    pasted: bool = False
    box_only: bool = False  # a background's label that came without a mask


@dataclass(frozen=True, eq=False)
class Cutout:
    pixels: np.ndarray
    """uint8 [h, w, 4], tight, with the colours multiplied by alpha. It is reduced to the most that a scene can show."""
    side: int
    """The longer side in its source image."""
    category: str

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes


@dataclass(frozen=True, eq=False)
class Background:
    pixels: np.ndarray
    """uint8 [H, W, 3], resized to cover the scene."""
    instances: list[Instance]

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes + sum(each.mask.nbytes for each in self.instances)


T = TypeVar("T", Cutout, Background)


class _Source(Generic[T]):
    def __init__(self, images: LabelledImages, config: PasteConfig, read: Callable[[int], T | str]) -> None:
        self.images, self.config = images, config
        self._read: Callable[[int], T | str] = read
        # Nothing is evicted. Draws are uniform, so that would gain no hits, and each new item would pin another part of
        # the heap, which then grows with the count of scenes.
        self._cache: dict[int, T | str] = {}
        self._bytes = 0

    def __getitem__(self, index: int) -> T | str:
        """Return the item, or a line that says why it cannot be used, which is empty if it is only too small."""
        if index in self._cache:
            return self._cache[index]
        item = self._read(index)
        if (total := self._bytes + _size_in_cache(item)) <= CACHE_BYTES:
            self._cache[index], self._bytes = item, total
        return item

    def _check_usable(self, count: int, what: str) -> None:
        causes = []
        for index in range(0, count, -(-count // PROBES)):
            if not isinstance(item := self[index], str):
                return
            causes.append(item)
        cause = next(filter(None, causes), f"their masks are empty, or under {self.config.min_side} px a side")
        raise InputError(f"{self.images.source} has no usable {what}; {cause}")


def _size_in_cache(item: Cutout | Background | str) -> int:
    return 1024 + (0 if isinstance(item, str) else item.nbytes)


def _error_line(path: Path, error: Exception) -> str:
    return str(error) if str(error).startswith(str(path.parent)) else f"{path}: {error}"


class Cutouts(_Source[Cutout]):
    """Reads the objects of the `wanted` categories, or of all."""

    def __init__(self, images: LabelledImages, config: PasteConfig, wanted: tuple[str, ...] = ()) -> None:
        super().__init__(images, config, self._cutout)
        for name in set(wanted) - images.categories.keys():
            close = difflib.get_close_matches(name, list(images.categories), 5, 0)
            raise InputError(f"{images.source} has no category {name!r}; the nearest are {', '.join(close)}")
        self.categories = {name: key for name, key in images.categories.items() if not wanted or name in wanted}
        self._objects, boxes = array("q"), 0  # an image and one of its labels, for each object
        for index in range(len(images)):
            for number, label in enumerate(images.labels(index)):
                if label.category in self.categories and not label.crowd:
                    usable = config.boxes or label.kind != "box"
                    boxes += not usable
                    self._objects.extend((index, number) if usable else ())
        if boxes and not len(self):
            raise InputError(f"{images.source} has boxes only; pasting needs masks, or `boxes` to paste whole boxes")
        if not len(self):
            raise InputError(f"{images.source} has no labelled objects" + f" of {', '.join(wanted)}" * bool(wanted))
        if boxes:
            images.notes.append(f"{boxes} objects of {images.source} have only a box, and are left out; see `boxes`")
        self._check_usable(len(self), "objects")

    def __len__(self) -> int:
        return len(self._objects) // 2

    def _cutout(self, index: int) -> Cutout | str:
        image, number = self._objects[2 * index : 2 * index + 2]
        label, config = self.images.labels(image)[number], self.config
        try:
            pixels, mask = self._masked(image, label)
        except DECODER_ERRORS as error:
            return _error_line(self.images.path(image), error)
        if (box := bounds(mask)) is None:
            return f"{self.images.path(image)}: its mask is empty" if label.kind in ("file", "alpha") else ""
        if min(box.shape) < config.min_side:
            return ""
        pixels = pixels[box.slices] | np.array([0, 0, 0, 255], np.uint8)
        pixels, side = pixels * mask[box.slices][..., None], max(box.shape)
        most = config.scale[1] * (side if config.own_size else min(config.size or [LONGEST_SIDE]))
        return Cutout(resized(pixels, min(most / side, 1)), side, label.category)

    def _masked(self, index: int, label: Label) -> tuple[np.ndarray, np.ndarray]:
        """Return the image as uint8 RGBA, and the object's mask."""
        photo = read_photo(self.images.path(index))
        pixels = np.asarray(photo.eight_bit().to_pil().convert("RGBA"))
        opaque = pixels[..., 3] > pixels[..., 3].max() // 2
        if label.kind == "alpha":
            if photo.alpha is None and not self.config.boxes:
                raise InputError("it has no alpha channel and no mask file; `boxes` would paste all of it")
            return pixels, opaque
        mask = self.images.mask(index, label, pixels.shape[:2])
        if label.kind == "file":
            mask = mask ^ self.config.invert_masks
            if mask[[0, -1]].all() and mask[:, [0, -1]].all() and not mask.all():
                raise InputError("its mask marks the surroundings and not the object; see `invert_masks`")
        return pixels, mask & opaque


class Backgrounds(_Source[Background]):
    """Reads each image with its labels, resized to cover a scene."""

    def __init__(self, images: LabelledImages, config: PasteConfig) -> None:
        super().__init__(images, config, self._background)
        self._check_usable(len(images), "backgrounds")

    def _factor(self, height: int, width: int) -> float:
        size = self.config.size
        return max(size[0] / width, size[1] / height) if size else 1

    def _reduction(self, height: int, width: int) -> int:
        # The longer side of the scene on the shorter of the image, since the image may yet be rotated upright.
        most = min(height, width) / max(self.config.size) if self.config.size else 1
        return next((n for n in (8, 4, 2) if n <= most), 1)

    def _background(self, index: int) -> Background | str:
        path = self.images.path(index)
        try:
            pixels, (height, width) = read_reduced(path, self._reduction)
            factor = self._factor(height, width)
            if max(height, width) * factor > 4 * LONGEST_SIDE:
                raise InputError(f"at {width}x{height} it is too long to be a background")
            pixels, instances = _resize(pixels, round(width * factor), round(height * factor)), []
            for label in self.images.labels(index):
                cover = resized(self.images.mask(index, label, (height, width)).view(np.uint8) * np.uint8(255), factor)
                if box := bounds(mask := cover > cover.max() // 2):
                    boxed = label.kind == "box"
                    instances.append(Instance(label.category, box, mask[box.slices].copy(), label.crowd, False, boxed))
        except DECODER_ERRORS as error:
            return _error_line(path, error)
        return Background(pixels, instances)


def resized(pixels: np.ndarray, factor: float) -> np.ndarray:
    """Resize an [H, W] or [H, W, C] image by `factor`."""
    height, width = pixels.shape[:2]
    return _resize(pixels, max(round(width * factor), 1), max(round(height * factor), 1))


def _resize(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    shrinks = width * height < pixels.shape[0] * pixels.shape[1]
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_CUBIC)
