"""From a user's mask, however it was saved, to the hole that it marks."""

import os
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np

from fastfill.data.photos import FORMATS, SUFFIXES, Photo, decode_photo
from fastfill.errors import InputError

MASK_FORMATS = (*FORMATS, "PPM")
MASK_SUFFIXES = (*SUFFIXES, ".pbm", ".pgm", ".ppm")
LARGEST_LABEL = 31  # a mask with no brighter value holds labels such as 0 and 1, not grey levels


def name_endings(role: str) -> tuple[str, ...]:
    """What a photo's name may gain in that of its "mask" or "guide"."""
    return tuple(f"{mark}{role}" for mark in "_-.")


def read_hole(path: str | os.PathLike[str], invert: bool = False, grow: int = 0) -> np.ndarray:
    """The hole in a mask file, as bool [H, W]."""
    with Path(path).open("rb") as file:
        return decode_hole(file, str(path), invert, grow)


def decode_hole(file: BinaryIO, name: str, invert: bool = False, grow: int = 0) -> np.ndarray:
    """As `read_hole`, from an open file that errors call `name`."""
    mask = decode_photo(file, name, MASK_FORMATS)
    try:
        hole = hole_in(mask)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    return grow_hole(~hole if invert else hole, grow)


def hole_in(mask: Photo) -> np.ndarray:
    """Bool [H, W], true where the mask is white or, if it was painted on a clear layer, opaque."""
    if mask.mode == "CMYK":
        return hole_in(Photo.from_pil(mask.to_pil().convert("RGB")))
    level = mask.colour[..., 0]
    for channel in range(1, mask.colour.shape[2]):
        level = np.maximum(level, mask.colour[..., channel])
    if mask.alpha is None or mask.alpha.min() == mask.alpha.max() > 0:
        if _coloured_share(mask) > 0.5 and _tones(level[::4, ::4], mask.white)[1] > 0.25:
            raise InputError("this mask looks like a photo; give the photo first, then a mask that is white on black")
        return _marked(level)
    opaque = _marked(mask.alpha)
    dark, middle, light = _tones(level[opaque], mask.white)
    black_and_white = dark > 0.01 and light > 0 and middle < 0.1  # with a clear margin, say
    return opaque & _marked(level) if black_and_white else opaque


def grow_hole(hole: np.ndarray, margin: int) -> np.ndarray:
    """Add every pixel within `margin` of the hole."""
    x, y, width, height = cv2.boundingRect(hole.view(np.uint8)) if margin > 0 else (0, 0, 0, 0)
    if not width:
        return hole
    near = np.s_[max(y - margin, 0) : y + height + margin, max(x - margin, 0) : x + width + margin]
    grown = hole.copy()
    grown[near] = cv2.distanceTransform((~hole[near]).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE) <= margin
    return grown


def check_hole(hole: np.ndarray, photo: Photo) -> None:
    (height, width), expected = hole.shape, photo.pixels.shape[:2]
    if hole.shape != expected:
        turned = "; draw the mask on the photo as a viewer shows it" if (width, height) == expected else ""
        raise InputError(f"the mask is {width}x{height} but the upright photo is {expected[1]}x{expected[0]}{turned}")
    if hole.all():
        raise InputError("the mask covers the whole photo, which leaves nothing to fill from (white is the hole)")


def _marked(level: np.ndarray) -> np.ndarray:
    peak = level.max()
    if level.dtype.kind == "f" and peak <= 1:
        return level > 0.5
    return level > (0 if peak <= LARGEST_LABEL else peak / 2 if level.dtype.kind == "f" else peak // 2)


def _tones(level: np.ndarray, white: int) -> np.ndarray:
    """The shares of dark, middle and light values."""
    return np.histogram(level, np.array([0, 0.125, 0.875, 1]) * white)[0] / max(level.size, 1)


def _coloured_share(mask: Photo) -> float:
    """The share of pixels that are neither grey nor of one of the few flat colours that a mask is painted in."""
    if mask.colour.shape[2] == 1:
        return 0
    sample = mask.colour[:: max(1, len(mask.colour) // 64), :: max(1, mask.colour.shape[1] // 64)]
    colours, counts = np.unique(sample.reshape(-1, 3) // (mask.white / 64), axis=0, return_counts=True)
    return counts[(np.ptp(colours, axis=1) > 1) & (counts < 0.05 * counts.sum())].sum() / counts.sum()
