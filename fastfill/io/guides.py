"""What should appear in the hole: classes, instance boundaries or edges.

The network sees a guide as uint8 [3, H, W]. Plane 0 holds classes (0 = unknown), plane 1 instance boundaries and
plane 2 edges; the last two hold `NOT_GIVEN`, `NO_LINE` or `LINE`. All zeros is no guide.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike

from fastfill.errors import InputError
from fastfill.io.categories import CLASS_OF_ID

PLANES = {"panoptic": (0, 1), "semantic": (0,), "instance-edge": (1,), "edge": (2,), "none": ()}
KINDS = tuple(PLANES)
NOT_GIVEN, NO_LINE, LINE = 0, 1, 2


@dataclass(frozen=True, eq=False)
class Guide:
    """A guide for a whole photo, hole included. Make one with `from_panoptic`, `from_classes` or `from_edges`."""

    classes: np.ndarray | None = None  # uint8 [H, W]: classes, not COCO ids
    segments: np.ndarray | None = None  # integer [H, W]: a boundary lies wherever the value changes
    edges: np.ndarray | None = None  # bool [H, W]

    @classmethod
    def from_panoptic(cls, ids: ArrayLike, categories: Mapping[int, int]) -> Guide:
        """Make a guide of [H, W] segment ids and {segment id: COCO category id}. Segment 0 is unknown by default."""
        segments = _integers(ids, "segment ids")
        present = np.unique(segments)
        listed = {0: 0} | {int(segment): int(category) for segment, category in categories.items()}
        if missing := [segment for segment in present.tolist() if segment not in listed]:
            raise InputError(f"segment ids {missing[:5]} have no category; give {{segment id: COCO category id}}")
        classes = _classes([listed[segment] for segment in present.tolist()])
        return cls(classes[np.searchsorted(present, segments)], segments)

    @classmethod
    def from_classes(cls, classes: ArrayLike) -> Guide:
        """Make a guide of [H, W] COCO category ids, with 0 for unknown."""
        categories = _integers(classes, "category ids")
        present = np.unique(categories)
        return cls(_classes(present.tolist())[np.searchsorted(present, categories)])

    @classmethod
    def from_edges(cls, edges: ArrayLike) -> Guide:
        """Make a guide of a bool [H, W] map that is true on the lines. Thick lines are thinned to one pixel."""
        lines = _integers(edges, "edges")
        if np.any((lines != 0) & (lines != lines.max())):
            raise InputError("edges must be true or false, but the map has grey levels; threshold it first")
        return cls(edges=lines != 0)

    @property
    def kind(self) -> str:
        """One of `KINDS`."""
        given = tuple(i for i, plane in enumerate((self.classes, self.segments, self.edges)) if plane is not None)
        return next(kind for kind, planes in PLANES.items() if planes == given)

    @property
    def shape(self) -> tuple[int, ...]:
        """(H, W) of the photo that it guides."""
        return next(plane.shape for plane in (self.classes, self.segments, self.edges) if plane is not None)

    def check_size(self, shape: tuple[int, ...]) -> None:
        """Refuse a photo of another (H, W)."""
        if self.shape != shape:
            sizes = ["x".join(map(str, reversed(each))) for each in (self.shape, shape)]
            raise InputError(f"the guide is {sizes[0]} but the upright photo is {sizes[1]}")

    def planes(self, box: Sequence[int] | None = None, size: Sequence[int] | None = None) -> np.ndarray:
        """Return the uint8 [3, h, w] planes of the crop `box` = (x0, y0, x1, y1), resized to `size` = (h, w).

        Lines are found after resizing, so they are as wide at every scale as they were in training.
        """
        x0, y0, x1, y1 = (0, 0, *self.shape[::-1]) if box is None else box
        height, width = (y1 - y0, x1 - x0) if size is None else size
        crop = np.s_[y0:y1, x0:x1]
        planes = np.zeros((3, height, width), np.uint8)
        if self.classes is not None:
            planes[0] = nearest(self.classes[crop], height, width)
        if self.segments is not None:
            segments = nearest(self.segments[crop], height, width)
            planes[1] = NO_LINE + mark_boundaries(segments, np.zeros((height, width), bool))
        if self.edges is not None:
            planes[2] = NO_LINE + _thin(_resize_lines(self.edges[crop], height, width))
        return planes


def nearest(labels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize [H, W] labels by taking the pixel under each output pixel's centre, which invents no value."""
    rows = (2 * np.arange(height) + 1) * labels.shape[0] // (2 * height)
    columns = (2 * np.arange(width) + 1) * labels.shape[1] // (2 * width)
    return labels.take(rows, 0).take(columns, 1)


def mark_boundaries(segments: Any, out: Any) -> Any:
    """Set bool `out` wherever a 4-neighbour lies in another segment. Takes arrays or tensors of [..., H, W]."""
    across = segments[..., 1:] != segments[..., :-1]
    down = segments[..., 1:, :] != segments[..., :-1, :]
    out[..., 1:] |= across
    out[..., :-1] |= across
    out[..., 1:, :] |= down
    out[..., :-1, :] |= down
    return out


def _integers(values: ArrayLike, what: str) -> np.ndarray:
    array = np.array(np.asarray(values))
    if array.ndim != 2 or not array.size:
        raise InputError(f"{what} must be an H x W array, got shape {array.shape}")
    if array.dtype.kind in "biu":
        return array
    if array.dtype.kind != "f" or not np.isfinite(array).all() or np.any(array % 1):
        raise InputError(f"{what} must be whole numbers; resize label maps with nearest-neighbour sampling")
    return array.astype(np.int64)


def _classes(categories: list[int]) -> np.ndarray:
    if unknown := sorted(set(categories) - CLASS_OF_ID.keys()):
        raise InputError(f"{unknown[:5]} are not COCO panoptic category ids; use 0 for unknown")
    return np.array([CLASS_OF_ID[category] for category in categories], np.uint8)


def _resize_lines(lines: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize without breaking a line: shrinking moves every line pixel, and enlarging interpolates."""
    small = np.zeros((min(height, lines.shape[0]), min(width, lines.shape[1])), np.uint8)
    rows, columns = np.nonzero(lines)
    rows = (2 * rows + 1) * small.shape[0] // (2 * lines.shape[0])
    columns = (2 * columns + 1) * small.shape[1] // (2 * lines.shape[1])
    small[rows, columns] = 255
    return cv2.resize(small, (width, height), interpolation=cv2.INTER_LINEAR) > 100  # diagonal steps dip to 127


def _removable() -> list[np.ndarray]:
    """Guo and Hall's (1989) two thinning passes, as tables over the 256 neighbourhoods coded by `_RING`."""
    ring = (np.arange(256) >> np.arange(8)[:, None] & 1).astype(bool)
    sides, corners = ring[::2], ring[1::2]
    next_sides = np.roll(sides, -1, 0)
    simple = (~sides & (corners | next_sides)).sum(0) == 1
    neighbours = np.minimum((sides | corners).sum(0), (corners | next_sides).sum(0))
    safe = simple & (neighbours >= 2) & (neighbours <= 3)
    return [safe & ~((ring[i + 1] | ring[i + 2] | ~ring[i - 1]) & ring[i]) for i in (0, 4)]


_RING = np.array([[8, 4, 2], [16, 0, 1], [32, 64, 128]], np.float32)
_PASSES = _removable()


def _thin(lines: np.ndarray) -> np.ndarray:
    lines, before = lines.copy(), -1
    while before != (before := int(np.count_nonzero(lines))):
        for removable in _PASSES:
            codes = cv2.filter2D(lines.view(np.uint8), -1, _RING, borderType=cv2.BORDER_CONSTANT)
            lines &= ~removable[codes.view(np.uint8)]
    return lines
