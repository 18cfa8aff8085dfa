"""Rectangles of pixels."""

from typing import NamedTuple

import cv2
import numpy as np


class Box(NamedTuple):
    x0: int
    y0: int
    x1: int
    y1: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.y0, self.y1), slice(self.x0, self.x1)

    @property
    def shape(self) -> tuple[int, int]:
        return self.y1 - self.y0, self.x1 - self.x0

    def grown(self, margin: int, shape: tuple[int, ...]) -> "Box":
        """Add `margin` on every side, within an image of `shape` = (H, W)."""
        x0, y0, x1, y1 = self
        return Box(max(x0 - margin, 0), max(y0 - margin, 0), min(x1 + margin, shape[1]), min(y1 + margin, shape[0]))

    def overlap(self, other: "Box") -> "Box":
        return Box(max(self.x0, other.x0), max(self.y0, other.y0), min(self.x1, other.x1), min(self.y1, other.y1))

    def scaled(self, factor: int) -> "Box":
        return Box(*(factor * edge for edge in self))

    def reduced(self, factor: int) -> "Box":
        """Return the smallest box that holds this one when `scaled` by `factor`."""
        return Box(self.x0 // factor, self.y0 // factor, -(-self.x1 // factor), -(-self.y1 // factor))

    def within(self, outer: "Box") -> "Box":
        """Return this box relative to the corner of `outer`."""
        return Box(self.x0 - outer.x0, self.y0 - outer.y0, self.x1 - outer.x0, self.y1 - outer.y0)


def bounds(mask: np.ndarray, box: Box | None = None) -> Box | None:
    """Return the tight box around the true pixels of [H, W] `mask` within `box`, or None if there are none."""
    box = box or Box(0, 0, mask.shape[1], mask.shape[0])
    x, y, width, height = cv2.boundingRect(np.ascontiguousarray(mask[box.slices]).view(np.uint8))
    return Box(box.x0 + x, box.y0 + y, box.x0 + x + width, box.y0 + y + height) if width else None
