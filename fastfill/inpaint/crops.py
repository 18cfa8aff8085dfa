"""Where the network runs, and at what scale.

A hole's thickness, the diameter of the largest disc inside it, decides the scale, because what the network finds hard
is distance from known pixels. So a scratch across a whole image is filled at full resolution, a tile at a time.
The constants are lengths in the network's pixels, as fractions of the model's working size.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from fastfill.io.boxes import Box, bounds
from fastfill.runtime import CONTEXT, LARGEST_CROP

NATIVE_THICKNESS = 0.5  # a hole up to this thick is filled at full resolution
REDUCED_THICKNESS = 0.375  # a thicker one is reduced to this

_CUT_COST = 1.5  # a hole is cut in two only where that makes it this many times cheaper
_MAP_PIXELS = 1 << 19  # cells in the coarse map of the hole; more would place crops more exactly, and take longer


@dataclass(frozen=True)
class Crop:
    """One run of the network: it sees `window` resized to `shape`, and fills what is left of the hole in `core`."""

    core: Box
    window: Box
    shape: tuple[int, int]

    @property
    def scale(self) -> float:
        """The factor by which the fill is enlarged."""
        return max(side / reduced for side, reduced in zip(self.window.shape, self.shape, strict=True))


def choose_crops(hole: np.ndarray, size: int, multiple: int) -> list[Crop]:
    """Return the crops that together fill the bool [H, W] `hole`, thickest part first.

    `size` is the model's working size, and the network pads each side of a crop to a `multiple`.
    """
    tight = bounds(hole)
    return [] if tight is None else _CropChooser(hole, tight.grown(1, hole.shape), size, multiple).crops()


class _CropChooser:
    """Works on a coarse map of the `region` that holds the hole. Its boxes count cells, and a `Crop` pixels."""

    def __init__(self, hole: np.ndarray, region: Box, size: int, multiple: int) -> None:
        self.image_shape, self.region, self.size, self.multiple = hole.shape, region, size, multiple
        self.cell = cell = min(math.ceil(math.sqrt(math.prod(region.shape) / _MAP_PIXELS)), max(size // 16, 1))
        marked, square = np.ascontiguousarray(hole[region.slices]).view(np.uint8), np.ones((cell, cell), np.uint8)
        self.todo = cv2.dilate(marked, square, anchor=(0, 0))[::cell, ::cell] > 0
        solid = cv2.erode(marked, square, anchor=(0, 0))[::cell, ::cell]
        self.thickness = 2 * cell * cv2.distanceTransform(solid, cv2.DIST_L2, cv2.DIST_MASK_5)

    def crops(self) -> list[Crop]:
        crops, native = [], NATIVE_THICKNESS * self.size
        deep = self.thickness > native
        count, labels, stats, _ = cv2.connectedComponentsWithStats(deep.view(np.uint8))
        peaks = np.zeros(count, np.float32)
        np.maximum.at(peaks, labels[deep].astype(int), self.thickness[deep])
        for label in np.argsort(-peaks, kind="stable")[:-1]:
            x, y, width, height = stats[label, :4].tolist()
            centre = Box(x, y, x + width, y + height)
            if (self.todo[centre.slices] & (labels[centre.slices] == label)).any():
                # Reach the part's rim and well beyond, so that its corners are not left as slivers.
                box = centre.grown(math.ceil((native + peaks[label]) / 2 / self.cell), self.todo.shape)
                scale = min(float(peaks[label]) / REDUCED_THICKNESS, max(self.image_shape)) / self.size
                crops += self._cover(box, max(scale, 1))
                self.todo[box.slices] = False
        return crops + self._cover(Box(0, 0, *self.todo.shape[::-1]), 1)

    def _cover(self, within: Box, scale: float) -> list[Crop]:
        """Return the cheaper of one crop and the crops for each half."""
        box = bounds(self.todo, within)
        if box is None:
            return []
        whole = self._crop(box, scale)
        if max(whole.core.shape) <= max(self.size * scale / 2, self.cell):
            return [whole]
        across = box.shape[1] > box.shape[0]
        used = np.asarray(self.todo[box.slices].any(0 if across else 1))
        gaps = np.flatnonzero(~used)
        gaps = gaps[abs(gaps - len(used) / 2) <= len(used) / 3]
        cut = int(gaps[abs(gaps - len(used) / 2).argmin()]) if len(gaps) else len(used) // 2
        if across:
            halves = box._replace(x1=box.x0 + cut), box._replace(x0=box.x0 + cut)
        else:
            halves = box._replace(y1=box.y0 + cut), box._replace(y0=box.y0 + cut)
        parts = self._cover(halves[0], scale) + self._cover(halves[1], scale)
        split_cost = sum(math.prod(part.shape) for part in parts) * (1 if len(gaps) else _CUT_COST)
        padded = math.prod(math.ceil(side / self.multiple) * self.multiple for side in whole.shape)
        return [whole] if math.prod(whole.shape) <= split_cost and padded <= (LARGEST_CROP * self.size) ** 2 else parts

    def _crop(self, box: Box, scale: float) -> Crop:
        region, cell = self.region, self.cell
        x0, x1 = region.x0 + box.x0 * cell, min(region.x0 + box.x1 * cell, region.x1)
        y0, y1 = region.y0 + box.y0 * cell, min(region.y0 + box.y1 * cell, region.y1)
        left, right, width = self._span(x0, x1, self.image_shape[1], scale)
        top, bottom, height = self._span(y0, y1, self.image_shape[0], scale)
        return Crop(Box(x0, y0, x1, y1), Box(left, top, right, bottom), (height, width))

    def _span(self, start: int, stop: int, limit: int, scale: float) -> tuple[int, int, int]:
        """Return the window's ends along one axis, and its reduced length. Context takes the place of padding."""
        wanted = (stop - start) / scale + 2 * CONTEXT * self.size
        length = min(round(math.ceil(wanted / self.multiple) * self.multiple * scale), limit)
        first = min(max((start + stop - length) // 2, 0), limit - length)
        return first, first + length, max(round(length / scale), 1)
