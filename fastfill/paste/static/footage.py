"""A fixed camera's frames, from a folder or a video, and the masks that a user brings for them."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from fastfill.data.datasets.discovery import SUFFIXES
from fastfill.errors import InputError
from fastfill.io.images import read_photo
from fastfill.io.mask_names import MaskNames
from fastfill.io.masks import MASK_FORMATS, MASK_SUFFIXES, hole_in

MAX_MEGAPIXELS = 20  # the frames of the median are in memory together
STATIC, SHADOW, OUTSIDE, UNKNOWN, MOVING = CDNET = (0, 50, 85, 170, 255)
"""The labels of the change detection benchmark, CDnet."""


class Footage:
    """Reads frames, which count from 0: a video's, or a folder's images with the numbers in their names rising."""

    def __init__(self, path: Path) -> None:
        path.stat()
        self.path = path / "input" if (path / "input").is_dir() else path  # as CDnet keeps them
        images = _listing(self.path, SUFFIXES) if path.is_dir() else []
        self.names = MaskNames(images)
        self.files = [file for file in images if not self.names.is_mask(file)]
        if path.is_dir() and not self.files:
            raise InputError(f"{self.path} holds no images; give a folder of frames, or a video file")
        self.count = len(self.files) or self._count_packets()
        self.shape: tuple[int, ...] = ()

    def read(self, indices: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each of the rising `indices` with its frame, uint8 [H, W, 3]."""
        frames = (read_frame(self.files[i]) for i in indices) if self.files else self._decode(indices)
        for index, frame in zip(indices, frames, strict=False):
            name = self.files[index] if self.files else f"{self.path}, frame {index}"
            if frame.size > 3 * MAX_MEGAPIXELS * 10**6:
                raise InputError(f"{name}: {_size(frame.shape)} is over the limit of {MAX_MEGAPIXELS} megapixels")
            self.shape = self.shape or frame.shape[:2]
            if frame.shape[:2] != self.shape:
                raise InputError(f"{name} is {_size(frame.shape)}, but the frames before it are {_size(self.shape)}")
            yield index, frame

    def _open(self) -> cv2.VideoCapture:
        # By another name, because FFmpeg finds protocols and patterns in one, and OpenCV crashes if it is not UTF-8.
        with tempfile.TemporaryDirectory() as folder:
            (link := Path(folder, "video")).symlink_to(self.path.absolute())
            video = cv2.VideoCapture(str(link), cv2.CAP_FFMPEG)
        if not video.isOpened():
            raise InputError(f"{self.path}: not a video that OpenCV reads; give a video, or a folder of frames")
        return video

    def _count_packets(self) -> int:
        """A video's header gives an estimate at best, and counting packets decodes nothing."""
        video = self._open()
        video.set(cv2.CAP_PROP_FORMAT, -1)
        return sum(iter(video.grab, False))

    def _decode(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """Seeking is inexact, so this goes through every frame. A video may end a few frames before its packets do."""
        video, position = self._open(), 0
        video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        for index in indices:
            if not all(video.grab() for _ in range(index + 1 - position)):
                return
            position = index + 1
            yield cv2.cvtColor(video.retrieve()[1], cv2.COLOR_BGR2RGB)


def pair_masks(footage: Footage, folder: Path) -> dict[int, Path]:
    """Find the mask of each frame that has one: by name or else by its last number, and for a video in order."""
    shared = folder.samefile(footage.path)
    masks = [path for path in _listing(folder, MASK_SUFFIXES) if footage.names.is_mask(path) or not shared]
    if not footage.files:
        if len(masks) != footage.count:
            raise InputError(f"a video needs a mask for each of its {footage.count} frames; {folder} has {len(masks)}")
        return dict(enumerate(masks))
    for key in (footage.names.photo_stem, lambda path: _natural(path)[-2:-1]):
        groups: dict[object, tuple[list[int], list[Path]]] = defaultdict(lambda: ([], []))
        for index, frame in enumerate(footage.files):
            groups[key(frame)][0].append(index)
        for mask in masks:
            groups[key(mask)][1].append(mask)
        pairs = [pair for name, pair in groups.items() if name and all(pair)]
        for indices, found in pairs:
            if len(indices) + len(found) > 2:
                names = ", ".join(path.name for path in [*(footage.files[i] for i in indices[:2]), *found[:2]])
                raise InputError(f"cannot tell which mask goes with which frame among {names}")
        if pairs:
            return {index: mask for (index,), (mask,) in pairs}
    raise InputError(f"no mask in {folder} has the name or the number of a frame, such as {footage.files[0].name}")


def read_foreground(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Read a mask as bool [H, W]: what is `MOVING` if it holds CDnet's labels, and otherwise what is white."""
    mask = read_photo(path, MASK_FORMATS)
    check_shape(path, mask.pixels.shape, shape)
    grey = mask.colour[..., :1]
    if (mask.colour == grey).all() and np.isin(grey, CDNET).all() and np.isin(grey, (SHADOW, OUTSIDE, UNKNOWN)).any():
        return grey[..., 0] == MOVING
    try:
        return hole_in(mask)
    except InputError as error:
        raise InputError(f"{path}: looks like a photo; a mask is white on black") from error


def check_shape(path: Path | None, found: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if found[:2] != shape:
        raise InputError(f"{path} is {_size(found)}, but the frames are {_size(shape)}")


def read_frame(path: Path) -> np.ndarray:
    """Read an image as uint8 [H, W, 3]."""
    photo = read_photo(path, MASK_FORMATS).eight_bit()
    return photo.pixels if photo.mode == "RGB" else np.asarray(photo.to_pil().convert("RGB"))


def _listing(folder: Path, suffixes: Collection[str]) -> list[Path]:
    visible = (path for path in folder.iterdir() if not path.name.startswith(".") and not path.is_dir())
    return sorted((path for path in visible if path.suffix.lower() in suffixes), key=lambda p: (_natural(p), p.name))


def _natural(path: Path) -> tuple[str | int, ...]:
    """Split the name into text, number, text, ..., text, so that frame9 comes before frame10."""
    return tuple(int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path.stem.lower())))


def _size(shape: tuple[int, ...]) -> str:
    return f"{shape[1]}x{shape[0]}"
