"""Give a fill the fine detail of the photo around it.

The network's fill says what goes where. `matching` finds, for each small cell of it, a known place that looks alike.
The fill is then enlarged an octave at a time, and at each octave every cell takes the detail that its place gains
there. Only detail is copied, so brightness and colour stay the network's, and the joins between cells do not show.
"""

import math

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastfill.inpaint.matching import CELL, RIM, Matches, match
from fastfill.inpaint.passes import Box
from fastfill.inpaint.planes import TINY, Known, blur, resize, spread

STRENGTH = 1.0  # of borrowed detail in an upscaled fill
NATIVE_STRENGTH = 1.0  # in a fill made at full resolution; 0 leaves that to the network alone
SOFTNESS = 2.0  # in the network's pixels: detail finer than a Gaussian of this width is topped up where it is lacking


def restore_detail(source: Known, rough: np.ndarray, core: Box, random: np.random.Generator) -> np.ndarray:
    """The fill within `core` at the resolution of `source`, from the network's `rough` fill of the whole crop."""
    height, width = source.colour.shape[:2]
    scale = max(height / rough.shape[0], width / rough.shape[1])
    strength = STRENGTH if scale > 1 else NATIVE_STRENGTH
    if scale == 1 and not strength:
        return rough[core.slices]
    octaves = int(math.log2(scale))
    levels = _pyramid(source, octaves)
    colour, weight = levels.pop()
    picture = _composite(_to_base(rough, (height, width), octaves), colour, weight)

    smooth = blur(picture, SOFTNESS * scale / 2**octaves)
    fine = picture - smooth
    wanted = np.zeros(weight.shape[:2], bool)
    part = Box(core.x0 >> octaves, core.y0 >> octaves, -(-core.x1 >> octaves), -(-core.y1 >> octaves)).slices
    wanted[part] = weight[part][..., 0] < 1
    matches = match(smooth, fine, _roughness(fine, weight, levels), weight[..., 0] == 1, wanted, random)
    if matches is not None:
        borrowed = strength * _borrow(fine, matches, 1)
        # Add only the energy that the network left out, so that a sharp fill stays as it is.
        has, needs = (spread(_energy(band) * (1 - weight), 1 - weight, CELL / 2) for band in (fine, borrowed))
        picture += borrowed * (1 - weight) * np.sqrt(np.maximum(1 - has / (needs + TINY**2), 0))

    for octave in range(1, octaves + 1):
        colour, weight = levels.pop()
        picture = resize(picture, colour.shape)
        # Where the photo is known, this is the detail that the octave adds.
        band = colour - picture * weight
        if matches is not None:
            picture += strength * (1 - weight) * _borrow(band, matches, 2**octave)
        picture += band
    return picture[core.slices]


def _pyramid(source: Known, octaves: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """(colour times weight, weight) from the finest octave to the coarsest, each exactly half the one before."""
    level = [source.colour, source.weight]
    below, beside = (-side % 2**octaves for side in source.colour.shape[:2])
    if below or beside:
        level = [np.pad(x, ((0, below), (0, beside), (0, 0)), "edge") for x in level]
    levels = [(level[0], level[1])]
    for _ in range(octaves):
        colour, weight = levels[-1]
        half = (colour.shape[0] // 2, colour.shape[1] // 2)
        levels.append((resize(colour, half), resize(weight, half)))
    return levels


def _to_base(rough: np.ndarray, shape: tuple[int, int], octaves: int) -> np.ndarray:
    """Resample the fill of a crop of `shape` onto the coarsest octave, which overhangs the crop by its padding."""
    if not octaves:
        return resize(rough, shape)
    height, width = (-(-side >> octaves) for side in shape)
    y, x = (rough.shape[axis] * 2**octaves / shape[axis] for axis in (0, 1))
    matrix = np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2]])
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return np.atleast_3d(cv2.warpAffine(rough, matrix, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE))


def _composite(fill: np.ndarray, colour: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return colour + fill * (1 - weight)


def _energy(band: np.ndarray) -> np.ndarray:
    return np.einsum("hwc,hwc->hw", band, band)[..., None] / band.shape[2]


def _roughness(fine: np.ndarray, weight: np.ndarray, levels: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """The local amplitude of known detail, which tells apart textures that look the same when reduced."""
    solid = (weight == 1).astype(np.float32)
    return np.sqrt(spread(_energy(fine) * solid, solid, CELL / 2))[..., 0]


def _borrow(band: np.ndarray, matches: Matches, zoom: int) -> np.ndarray:
    """A picture like `band`, in which each matched cell holds what its source holds, fading into its neighbours."""
    height, width, channels = band.shape
    cell, rim = CELL * zoom, RIM if zoom > 1 else 1
    side = cell + 2 * rim
    ramp = np.minimum((np.arange(side, dtype=np.float32) + 0.5) / (2 * rim), 1)
    ramp = np.minimum(ramp, ramp[::-1])
    y, x = (matches.sources * zoom - rim).T
    tiles = sliding_window_view(band, (side, side, channels))[y, x, 0] * (ramp[:, None] * ramp)[..., None]

    rows, columns = -(-height // cell) + 1, -(-width // cell) + 1
    out = np.zeros((rows, cell, columns, cell, channels), np.float32)
    row, column = matches.cells.T
    for down, right in ((0, 0), (0, 1), (1, 0), (1, 1)):
        piece = tiles[:, down * cell : (down + 1) * cell, right * cell : (right + 1) * cell]
        out[row + down, : piece.shape[1], column + right, : piece.shape[2]] += piece
    return out.reshape(rows * cell, columns * cell, channels)[rim : rim + height, rim : rim + width]
