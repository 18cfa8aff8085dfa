"""From a user's mask, however it was saved, to the hole that it marks."""

import os
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np

from fastfill.errors import InputError
from fastfill.io.images import FORMATS, SUFFIXES, Photo, decode_photo
from fastfill.io.mask_values import marked

MASK_FORMATS = (*FORMATS, "PPM")
MASK_SUFFIXES = (*SUFFIXES, ".pbm", ".pgm", ".ppm")


def read_hole(path: str | os.PathLike[str], invert: bool = False, grow: int = 0) -> np.ndarray:
    """Read a mask file as a bool [H, W] hole, grown by `grow` pixels."""
    with Path(path).open("rb") as file:
        return decode_hole(file, str(path), invert, grow)


def decode_hole(file: BinaryIO, name: str, invert: bool = False, grow: int = 0) -> np.ndarray:
    """Do as `read_hole` with an open file, which errors call `name`."""
    mask = decode_photo(file, name, MASK_FORMATS)
    try:
        hole = hole_in(mask, invert)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    return grow_hole(hole, grow)


def hole_in(mask: Photo, invert: bool = False) -> np.ndarray:
    """Return bool [H, W], true where the mask is white, holds a class or, on a clear layer, is opaque."""
    if mask.mode == "CMYK":
        return hole_in(Photo.from_pil(mask.to_pil().convert("RGB")), invert)
    if mask.alpha is None or mask.alpha.min() == mask.alpha.max() > 0:
        hole = marked(mask.colour, invert)
        if _coloured_fraction(mask) > 0.5 and _tones(mask.colour[::4, ::4].max(2), mask.white)[1] > 0.25:
            raise InputError("this mask looks like a photo; give the photo first, then a mask that is white on black")
        return hole
    hole = marked(mask.alpha[..., None])
    dark, middle, light = _tones(mask.colour[hole].max(1), mask.white)
    if dark > 0.01 and light > 0 and middle < 0.1:  # black and white, with a clear margin, say
        hole &= marked(mask.colour)
    return ~hole if invert else hole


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
    """Refuse a hole of another size than `photo`, or one that covers all of it."""
    (height, width), expected = hole.shape, photo.pixels.shape[:2]
    if hole.shape != expected:
        turned = "; draw the mask on the photo as a viewer shows it" if (width, height) == expected else ""
        raise InputError(f"the mask is {width}x{height} but the upright photo is {expected[1]}x{expected[0]}{turned}")
    if hole.all():
        raise InputError("the mask covers the whole photo, which leaves nothing to fill from (white is the hole)")


def _tones(level: np.ndarray, white: int) -> np.ndarray:
    """The fractions of dark, middle and light values."""
    return np.histogram(level, np.array([0, 0.125, 0.875, 1]) * white)[0] / max(level.size, 1)


def _coloured_fraction(mask: Photo) -> float:
    """The fraction of pixels that are neither grey nor of one of the flat colours that a mask is painted in."""
    if mask.colour.shape[2] == 1:
        return 0
    steps = np.s_[:: max(1, len(mask.colour) // 64), :: max(1, mask.colour.shape[1] // 64)]
    sample, beside = mask.colour[:, 1:][steps], mask.colour[:, :-1][steps]
    if not sample.size or (sample == beside).all(2).mean() > 0.8:  # a class map, of however many colours
        return 0
    colours, counts = np.unique(sample.reshape(-1, 3) // (mask.white / 64), axis=0, return_counts=True)
    return counts[(np.ptp(colours, axis=1) > 1) & (counts < 0.05 * counts.sum())].sum() / counts.sum()
