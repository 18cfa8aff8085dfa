"""Filters on float32 [H, W, C] images of which only a part is known."""

from collections.abc import Iterator

import cv2
import numpy as np

from fastfill.io.boxes import Box, bounds

TINY = 1e-6  # keeps divisions finite
_STRIP = 1 << 16  # pixels turned into floats at a time, which fit the cache


def resize(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize to `shape` = (h, w): by averaging when that is smaller, and bicubic when it is larger."""
    if x.shape[:2] == shape[:2]:
        return x
    how = cv2.INTER_AREA if shape[0] * shape[1] < x.shape[0] * x.shape[1] else cv2.INTER_CUBIC
    return cv2.resize(x, (shape[1], shape[0]), interpolation=how).reshape(shape[0], shape[1], -1)


def enlarge(x: np.ndarray, factor: int) -> np.ndarray:
    return resize(x, (x.shape[0] * factor, x.shape[1] * factor))


def enlarge_part(x: np.ndarray, part: Box, factor: int) -> np.ndarray:
    """Return what `part` of `x` becomes in `enlarge(x, factor)`."""
    read = part.grown(2, x.shape)
    return enlarge(x[read.slices], factor)[part.within(read).scaled(factor).slices]


def shrink(x: np.ndarray, factor: int) -> np.ndarray:
    """Average each square of `factor` pixels a side. The last ones overhang, and repeat the edge."""
    return resize(pad_to(x, factor), (-(-x.shape[0] // factor), -(-x.shape[1] // factor)))


def pad_to(x: np.ndarray, multiple: int) -> np.ndarray:
    below, beside = (-side % multiple for side in x.shape[:2])
    return np.atleast_3d(cv2.copyMakeBorder(x, 0, below, 0, beside, cv2.BORDER_REPLICATE)) if below or beside else x


def blur(x: np.ndarray, sigma: float) -> np.ndarray:
    side = 2 * blur_reach(sigma) + 1
    return cv2.GaussianBlur(x, (side, side), sigma, borderType=cv2.BORDER_REFLECT).reshape(x.shape)


def blur_reach(sigma: float) -> int:
    return round(2.5 * sigma)


def pieces(mask: np.ndarray, side: int, reach: int) -> Iterator[Box]:
    """Yield disjoint boxes of at most `side` that cover everything within `reach` of a true pixel."""
    for top in range(0, mask.shape[0], side):
        for left in range(0, mask.shape[1], side):
            tile = Box(left, top, left + side, top + side)
            if tight := bounds(mask, tile.grown(reach, mask.shape)):
                yield tight.grown(reach, mask.shape).overlap(tile)


def repeated(plane: np.ndarray, channels: int) -> np.ndarray:
    """Repeat one channel to [H, W, channels]. NumPy broadcasts over so short a last axis several times slower."""
    return np.atleast_3d(cv2.cvtColor(plane, cv2.COLOR_GRAY2RGB) if channels == 3 else cv2.merge([plane] * channels))


def times(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return `x * weight` for an [H, W, 1] weight."""
    out = repeated(weight, x.shape[2])
    out *= x
    return out


def interpolate(weighted: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Fill the gaps by push-pull interpolation. `weighted` [H, W, C] is the values times `weight` [H, W, 1]."""
    if max(weight.shape[:2]) == 1:
        return weighted / np.maximum(weight, TINY)
    values, coverage = shrink(weighted, 2), shrink(weight, 2)
    boost = 1 / np.maximum(coverage, 0.25)  # one known pixel of four makes the coarser pixel fully known
    values, coverage = times(values, boost), coverage * boost
    values += times(interpolate(values, coverage), 1 - coverage)
    return np.atleast_3d(cv2.resize(values, None, fx=2, fy=2))[: weight.shape[0], : weight.shape[1]]


class Known:
    """Holds a crop's known pixels, reduced `zoom` times. The others are dropped before a filter could spread them."""

    def __init__(self, pixels: np.ndarray, known: np.ndarray, white: int, zoom: int) -> None:
        self._pixels = pixels.astype(np.float32, copy=False) if pixels.dtype.kind == "f" else pixels
        self.known, self.white, self.zoom = known.view(np.uint8), white, zoom
        height, width, rows = *(-(-side // zoom) for side in known.shape), max(_STRIP // (zoom * known.shape[1]), 1)
        self.weight = np.empty((height, width, 1), np.float32)
        """The fraction of each reduced pixel that is known."""
        self.colour = np.empty((height, width, pixels.shape[2]), np.float32)
        """From 0 to 1, times `weight`."""
        for top in range(0, height, rows):
            strip, mask = (x[zoom * top : zoom * (top + rows)] for x in (self._pixels, self.known))
            colour = shrink(np.atleast_3d(cv2.copyTo(strip, mask)).astype(np.float32, copy=False), zoom)
            np.divide(colour, white, out=self.colour[top : top + rows])
            self.weight[top : top + rows] = shrink(mask[..., None].astype(np.float32), zoom)

    def reduced(self, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """Reduce to `shape`, and return each pixel's mean known colour and whether it counts as known."""
        if shape == self.known.shape:
            return self.colour, self.known.view(bool)
        colour, weight = resize(self.colour, shape), resize(self.weight, shape)
        return times(colour, 1 / np.maximum(weight, TINY)), weight[..., 0] > weight.max() / 2

    def over(self, fill: np.ndarray) -> np.ndarray:
        """Return the crop in the image's type, with the reduced `fill` enlarged into its unknown pixels."""
        height, width = self.known.shape
        out = cv2.resize(self.stored(fill * self.white), None, fx=self.zoom, fy=self.zoom)[:height, :width]
        return cv2.copyTo(self._pixels, self.known, out).reshape(self._pixels.shape)

    def stored(self, values: np.ndarray) -> np.ndarray:
        """Convert floats from 0 to `white` to the image's type. This overwrites `values`."""
        np.clip(values, 0, self.white, out=values)
        return values if self._pixels.dtype.kind == "f" else np.rint(values, out=values).astype(self._pixels.dtype)
