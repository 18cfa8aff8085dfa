"""Rebuild the network's fill from patches of the image, so that it has the image's own detail at any resolution.

The network says what goes where. From coarse to fine, each patch of its fill is matched with the image and replaced by
the blend of the matches (Wexler et al., 2007). Patches are compared by colour, by roughness, without which a soft fill
would choose the softest places (Newson et al., 2014), and by the guide. The fill itself gives patches too, at a
penalty, so it stays wherever the image has nothing like it.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from fastfill.io.boxes import Box
from fastfill.io.guides import LINE
from fastfill.models.detail.filters import (
    TINY,
    Known,
    blur,
    blur_reach,
    enlarge,
    enlarge_part,
    interpolate,
    pad_to,
    pieces,
    resize,
    shrink,
    times,
)
from fastfill.models.detail.matching import CELL, PATCH, Matches, squares

# Lengths are in pixels of the pyramid level at hand, and colours run from 0 to 1.
# No gain is on record for these values, so each comment says what its value trades off.

# A hole up to this thick keeps the network's fill, unless that was enlarged. Lower costs time, and overrules the
# network where it already does well; higher leaves more blur.
THINNEST = 96
# Matching starts on the level where the hole is about this thick. Lower follows larger structures, but less exactly.
COARSEST = 30
# PatchMatch iterations on each level, from the finest. More find closer matches, and cost most on the finest.
SEARCHES = (1, 2, 3, 3, 3)
# The most pixels of hole and of crop on the finest level, which bound time and memory. A larger crop is matched at a
# reduced size, and only has its patches copied at full size.
MOST_HOLE, MOST_CROP = 80_000, 1_000_000

# The weight of roughness beside colour in a patch's distance. Higher matches texture at the cost of colour.
ROUGHNESS = 3.0
# How far the target roughness stays at the value interpolated from the rim: at 0 it follows the matches, and can drift
# to smooth ones; at 1 it ignores them.
ROUGHNESS_HOLD = 0.6
# The weights of the guide's classes and lines in that distance. Higher obeys the guide at the cost of colour.
CLASSES, LINES = 0.8, 4.0
# The penalty per pixel, as a squared colour difference, for copying from the network's fill and not from known pixels.
# Higher gives sharper texture, and lower keeps more of the network's structure. PENALTY is multiplied by the fourth
# power of the enlargement, which blurs the fill, up to MAX_PENALTY. BASE_PENALTY is always added.
PENALTY, BASE_PENALTY, MAX_PENALTY = 0.012, 0.005, 0.55

# The largest colour offset added to a patch to suit its place. Higher hides joins, but can tint a texture.
SHIFT = 0.03
# The largest colour step at the rim that is spread over the hole; a larger one counts as an edge. Higher hides more
# seams, but bleeds real edges into the fill.
SEAM = 0.05
# The std of the blur that softens what is left of that step. Higher hides it better, but leaves a wider halo.
SOFTNESS = 2.5
# The exponent of the cross-fade between enlarged patches. Higher averages away less grain, but shows the joins more.
SHARPNESS = 2.0
# The largest gain on the grain that blending has weakened. Higher restores more texture, and amplifies more noise.
MOST_GAIN = 1.5

_PIECE = 192  # the side of the tiles that the image is processed in, so that each fits the CPU's cache
_CLASS_CODES = np.random.default_rng(0).standard_normal((256, 3), np.float32)
_CLASS_CODES *= (np.arange(256) > 0)[:, None] / np.linalg.norm(_CLASS_CODES, axis=1, keepdims=True)


def matching_zoom(hole: np.ndarray, crop: tuple[int, int], scale: float) -> int:
    """Return the factor by which to reduce a crop for matching: a power of two, at most the network's `scale`."""
    excess = max(np.count_nonzero(hole) / MOST_HOLE, math.prod(crop) / MOST_CROP, 1)
    return 2 ** min(math.ceil(math.log(excess, 4)), int(math.log2(scale)))


def restore_detail(
    source: Known, rough: np.ndarray, guide: np.ndarray | None, core: Box, random: np.random.Generator
) -> np.ndarray:
    """Return the fill of the box `core`, at the image's resolution and in its type. Only its unknown pixels are valid.

    `rough` [h, w, C] is the network's fill of the whole crop, from 0 to 1. `guide` is uint8 [3, H, W], at the size of
    `source.weight`.
    """
    zoom, scale, extent = source.zoom, len(source.known) / len(rough), np.array(source.known.shape) // source.zoom
    part = core.reduced(zoom)
    unknown, wanted = 1 - source.weight, np.zeros_like(source.weight)
    wanted[part.slices] = unknown[part.slices]
    inside = wanted[part.grown(1, wanted.shape).slices] > 0
    thickness = 2 * float(cv2.distanceTransform(inside.view(np.uint8), cv2.DIST_L2, 3).max())
    thin = thickness <= (THINNEST if scale == 1 else 0) or extent.min() < PATCH
    if thin and rough.shape[:2] == source.known.shape:
        return source.stored(rough[core.slices] * source.white)
    colour = times(resize(rough, unknown.shape), unknown)
    colour += source.colour
    pixels = source.over(colour)
    if thin:
        return pixels[core.slices]

    levels = [_finest_level(colour, guide, unknown, wanted, extent)]
    depth = np.clip(round(math.log2(thickness / COARSEST)), 1, len(SEARCHES) - 1)
    while len(levels) <= depth and levels[-1].extent.min() >= 3 * PATCH:
        levels.append(levels[-1].halved())
    canvas = None
    for level, searches in reversed(list(zip(levels, SEARCHES, strict=False))):
        everywhere = canvas is None or level is not levels[0]
        canvas = _Canvas(level, min(PENALTY * scale**4, MAX_PENALTY), canvas)
        for iteration in range(searches):
            if iteration:
                canvas.vote()
            canvas.matches.search(canvas.image, everywhere and iteration < 2, random)
    assert canvas is not None
    box = canvas.matches.box.scaled(zoom)
    near = box.overlap(core.grown(1, pixels.shape))
    fill = canvas.render(pixels, zoom, source.white)[near.within(box).slices]
    if zoom > 1:
        _stitch(fill, pixels[near.slices], source.known[near.slices], zoom)
    for piece in pieces(source.known[near.slices] == 0, _PIECE, 0):
        pixels[near.slices][piece.slices] = source.stored(fill[piece.slices])
    return pixels[core.slices]


def _stitch(fill: np.ndarray, pixels: np.ndarray, known: np.ndarray, zoom: int) -> None:
    """Adjust `fill` in place to meet the known `pixels` at the rim, where reduced matching leaves a thin line."""
    rim = _rim(known)
    for sigma in (min(zoom, 4), 1):
        beside = 1 / (sigma * math.sqrt(2 * math.pi))  # a straight rim's blurred weight
        changes = {}
        for piece in pieces(rim, _PIECE // 2, blur_reach(sigma)):
            read = piece.grown(blur_reach(sigma), rim.shape)
            weight, inner = rim[read.slices][..., None].astype(np.float32), piece.within(read).slices
            step = blur(times(pixels[read.slices] - fill[read.slices], weight), sigma)[inner]
            changes[piece] = times(step, 1 / np.maximum(blur(weight, sigma)[inner], beside))
        for piece, change in changes.items():
            fill[piece.slices] += change


def _rim(known: np.ndarray) -> np.ndarray:
    """Return 1 on each known pixel beside an unknown one."""
    return known - cv2.erode(known, np.ones((3, 3), np.uint8))


class _Level(NamedTuple):
    """One scale of a crop, padded to whole cells. The channels of its images are colour, roughness and the guide."""

    donor: np.ndarray
    """The image, with the network's fill in the hole."""
    guess: np.ndarray
    """The same, but with the target roughness in the hole."""
    unknown: np.ndarray
    wanted: np.ndarray
    """`unknown`, where this crop is to fill it."""
    extent: np.ndarray
    """The rows and columns that are not padding."""
    colours: int
    """How many of the channels are colour."""

    def halved(self) -> "_Level":
        donor, guess, unknown, wanted = (pad_to(shrink(x, 2), CELL) for x in self[:4])
        return _Level(donor, guess, unknown, wanted, self.extent // 2, self.colours)


def _finest_level(
    colour: np.ndarray, guide: np.ndarray | None, unknown: np.ndarray, wanted: np.ndarray, extent: np.ndarray
) -> _Level:
    colours, known = colour.shape[2], 1 - unknown
    roughness = _roughness(colour)
    expected = roughness * known + unknown * interpolate(roughness * known, known)
    marks = [] if guide is None else _guide_channels(guide, unknown)
    donor, guess = (pad_to(cv2.merge([colour, each, *marks]), CELL) for each in (roughness, expected))
    return _Level(donor, guess, pad_to(unknown, CELL), pad_to(wanted, CELL), extent, colours)


def _roughness(colour: np.ndarray) -> np.ndarray:
    """Return the square root of the local amplitude of fine detail. The root stresses smooth against rough."""
    grey = cv2.transform(colour, np.full((1, colour.shape[2]), 1 / colour.shape[2]))[..., None]
    return ROUGHNESS * np.sqrt(blur(np.abs(grey - blur(grey, 1)), 2))


def _guide_channels(guide: np.ndarray, unknown: np.ndarray) -> list[np.ndarray]:
    """Encode classes as random unit vectors, interpolated where the hole has none, and lines as blurred ridges."""
    channels: list[np.ndarray] = []
    if guide[0].any():
        codes = CLASSES * _CLASS_CODES[guide[0]]
        free = unknown * (guide[0] == 0)[..., None]
        channels.append(codes + times(interpolate(codes, 1 - free), free))
    if (lines := (guide[1:] == LINE).any(0)).any():
        channels.append(LINES * blur(lines.astype(np.float32), 1.5))
    return channels


class _Canvas:
    """The fill on one level, as it is being rebuilt."""

    def __init__(self, level: _Level, fill_penalty: float, coarser: "_Canvas | None") -> None:
        self.level, self.image = level, level.guess.copy()
        # The fewer whole patches are known for the hole's size, the less the network's pixels cost.
        whole = cv2.erode((level.unknown == 0).view(np.uint8), np.ones((PATCH, PATCH), np.uint8), borderValue=0)
        supply = min(int(np.count_nonzero(whole)) / float(level.unknown.sum()), 4)
        penalty = level.unknown[..., 0] * (BASE_PENALTY + fill_penalty * supply)
        self.matches = Matches(level.donor, penalty, level.extent, level.wanted[..., 0] > 0)
        marks = [np.zeros_like(level.wanted)] * (level.guess.shape[2] - level.colours - 1)
        self._freedom = cv2.merge([level.wanted] * level.colours + [level.wanted * (1 - ROUGHNESS_HOLD), *marks])
        if coarser is not None:
            matches, (shifts, _, correction) = coarser.matches, coarser._fit()
            self.matches.inherit(matches)
            self._paint(matches.box.scaled(2), matches.copy(level.donor, 2, shifts, 1) + enlarge(correction, 2))

    def vote(self) -> None:
        """Replace the fill with the blend of its matches."""
        box, (_, residual, correction) = self.matches.box, self._fit()
        self._paint(box, self.image[box.slices] - residual + correction)

    def render(self, pixels: np.ndarray, zoom: int, white: int) -> np.ndarray:
        """Return the blend of the matches in `matches.box`, cut from `pixels`, which are `zoom` times as fine."""
        shifts, residual, correction = self._fit()
        rest = residual - correction
        correction = correction + blur(cv2.copyTo(rest, self._known(), rest.clip(-SHIFT, SHIFT)), SOFTNESS)
        colours = self.level.colours
        fill = self.matches.copy(pixels, zoom, shifts[:, :colours] * white, SHARPNESS if zoom > 1 else 1)
        # Blending unlike patches averages their grain away: raise it to the roughness that they had.
        box, reduced = self.matches.box.slices, shrink(fill, zoom)
        expected = self.image[box][..., colours, None] - residual[..., colours, None]
        gain = np.square(blur(expected, 4) / (blur(_roughness(reduced / white), 4) + TINY)).clip(1, MOST_GAIN) - 1
        smooth, correction = blur(reduced, 1.5), np.ascontiguousarray(correction[..., :colours]) * white
        for piece in pieces(self.level.unknown[box][..., 0] > 0, max(_PIECE // zoom, 2 * PATCH), 1):
            part = fill[piece.scaled(zoom).slices]
            part += times(part - enlarge_part(smooth, piece, zoom), enlarge_part(gain, piece, zoom))
            part += enlarge_part(correction, piece, zoom)
        return fill

    def _fit(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each match's colour offset, the image minus their blend, and a smooth correction for the rim."""
        matches = self.matches
        differences = squares(self.image, matches.corners) - squares(self.level.donor, matches.sources)
        means = np.full(PATCH**2, PATCH**-2, np.float32) @ differences.reshape(len(differences), PATCH**2, -1)
        shifts = means.clip(-SHIFT, SHIFT)
        shifts[:, self.level.colours :] = 0
        residual = matches.blend(lambda batch: differences[batch], 1, -shifts, 1)
        rim = _rim(self._known())[..., None].astype(np.float32)
        return shifts, residual, interpolate(times(residual.clip(-SEAM, SEAM), rim), rim)

    def _known(self) -> np.ndarray:
        return (self.level.unknown[self.matches.box.slices][..., 0] < 0.5).view(np.uint8)

    def _paint(self, box: Box, values: np.ndarray) -> None:
        guess = self.level.guess[box.slices]
        change = values[: guess.shape[0], : guess.shape[1]] - guess
        self.image[box.slices] = guess + self._freedom[box.slices] * change
