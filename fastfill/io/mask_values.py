"""Which of a mask's values mark something.

A class map has flat regions with hard edges, and all of them but the background are marked, however dark. Any other
mask has grey levels, from a soft brush, a segmenter or a lossy format, and is cut at half of its brightest level.
"""

import functools

import cv2
import numpy as np

from fastfill.errors import InputError

LARGEST_LABEL = 31  # a mask with no brighter value holds labels such as 0 and 1, not grey levels
MOST_SOFT = 0.15  # blended or noisy pixels for each edge in a class map; COCO's and ADE20K's reach 0.12


def marked(values: np.ndarray, invert: bool = False) -> np.ndarray:
    """Return bool [H, W] from a mask's [H, W, C] `values`. `invert` is for one that marks what to keep."""
    level = functools.reduce(np.maximum, np.moveaxis(values, 2, 0))
    peak = level.max()
    if level.dtype.kind == "f" and peak <= 1:
        return (level > 0.5) ^ invert
    if peak <= LARGEST_LABEL:
        return (level > 0) ^ invert
    bright = level > peak / 2 if level.dtype.kind == "f" else level > peak // 2
    black_or_bright = np.count_nonzero(level) == np.count_nonzero(bright) < bright.size
    if black_or_bright or (bright.all() and (values == values[0, 0]).all()):
        return bright ^ invert
    if _is_class_map(level):
        return _classes(values, level, bright, invert)
    darkest = _darkest_class(level)
    return (bright if darkest is None else level > darkest / 2) ^ invert


def _is_class_map(level: np.ndarray) -> bool:
    """Whether edges are steps, with no ramp across them and hardly any blended or noisy pixels."""
    peak, edges, soft, highest = float(level.max()), 0, 0, 0.0
    for lines in (level, level.T):
        changes = lines[:, 1:] != lines[:, :-1]
        steps = lines[:, 1:][changes].astype(np.float32) - lines[:, :-1][changes]
        alone = changes[:, 1:] & changes[:, :-1]
        before, own, after = (each[alone].astype(np.float32) for each in (lines[:, :-2], lines[:, 1:-1], lines[:, 2:]))
        thin_line = ((own - before) * (own - after) > 0) & (np.minimum(abs(own - before), abs(own - after)) > peak / 8)
        # JPEG at its best quality leaves only a few specks, a level or two below white.
        speck = (before == after) & (before == peak) & (before - own <= peak / 100)
        edges, soft = edges + len(steps), soft + int((~thin_line).sum() + 4 * speck.sum())
        highest = max(highest, abs(steps).max(initial=0))
    return soft <= MOST_SOFT * edges and highest >= (peak - level.min()) / 2


def _classes(values: np.ndarray, level: np.ndarray, bright: np.ndarray, invert: bool) -> np.ndarray:
    """All but the background, which is black or else the colour of most of the border."""
    border = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
    colours, counts = np.unique(border, axis=0, return_counts=True)
    background = colours[counts.argmax()] if counts.max() > len(border) / 2 else None
    on_white = background is not None and background.min() == level.max()
    if level.min() == 0 and not (on_white and invert):
        return (level > 0) ^ invert
    if not bright.all() and all((part == part[0]).all() for part in (values[bright], values[~bright])):
        return bright ^ invert  # two tones, of which the lighter is the hole
    if background is None:
        raise InputError("this class map has no background; set what to keep to black")
    return (values != background).any(2) ^ (invert and not on_white)


def _darkest_class(level: np.ndarray) -> float | None:
    """The level of the darkest flat region that ends in a step, if it is too dark to be cut at half of the peak."""
    peak = float(level.max())
    grey = (level * np.float32(255 / peak)).astype(np.uint8)
    patch, around = np.ones((5, 5), np.uint8), np.ones((21, 21), np.uint8)
    low, high = cv2.erode(grey, patch), cv2.dilate(grey, patch)
    steps_to_black = (cv2.erode(high, around) <= 12) & (cv2.dilate(low, around) - low <= 8)
    steep = cv2.dilate(high - low, patch) >= 96
    flat = (high - low <= 8) & (low > LARGEST_LABEL) & (low < 160) & (steps_to_black | steep)
    return float(low[flat].min()) * peak / 255 if np.count_nonzero(flat) >= patch.size else None
