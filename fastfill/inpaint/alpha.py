"""Filling the channels that the network does not see: alpha, and a TIFF's extra channels."""

import cv2
import numpy as np

from fastfill.io.boxes import bounds
from fastfill.models.detail.filters import TINY, resize, shrink

SOFT_FRACTION = 0.25  # a rim with more of its pixels between its extremes is a gradient, and not two sides of an edge
SWEEPS = 8  # smoothing iterations on each level; more come closer to the exact solution, and take longer

_NEIGHBOURS = np.ones((3, 3), np.uint8)


def fill_alpha(alpha: np.ndarray, hole: np.ndarray, white: int) -> np.ndarray:
    """Continue [H, W] `alpha` across `hole`, in place. Return the bool [H, W] region that may have changed.

    Where alpha fades from the hole to even surroundings, that rim belongs to what was removed or erased, and goes too.
    """
    tight = bounds(hole)
    if tight is None:
        return hole
    near = tight.grown(max(*tight.shape, 32), hole.shape).slices
    part, inside = alpha[near], hole[near]
    erased, fringe = (_soft_rim(levels, inside, white) for levels in (white - part, part))
    part[erased], part[fringe] = white, 0
    fill_channel(part, inside, white)
    changed = hole.copy()
    changed[near] |= erased | fringe
    return changed


def fill_channel(channel: np.ndarray, hole: np.ndarray, white: int) -> None:
    """Continue [H, W] `channel` across each part of `hole` from the pixels that border it, in place.

    Even surroundings give exactly their level, an edge between two levels goes on sharp, and a gradient goes on smooth.
    """
    tight = bounds(hole)
    if tight is None:
        return
    near = tight.grown(1, hole.shape).slices
    channel, hole = channel[near], hole[near]
    grown = cv2.dilate(hole.view(np.uint8), _NEIGHBOURS)
    count, parts = _components(grown)
    rim = grown.view(bool) & ~hole
    owners, values = parts[rim], channel[rim].astype(np.float32)
    low, high = np.full(count, np.inf, np.float32), np.zeros(count, np.float32)
    np.minimum.at(low, owners, values)
    np.maximum.at(high, owners, values)
    channel[hole] = high[parts[hole]]
    if (uneven := bounds((low < high)[parts])) is None:
        return

    channel, hole, parts, rim = (each[uneven.slices] for each in (channel, hole, parts, rim))
    owners, span = parts[rim], high - low
    levels = np.zeros(hole.shape, np.float32)  # from 0 to 1 between the extremes of each part's rim
    levels[rim] = (channel[rim] - low[owners]) / np.maximum(span[owners], TINY)
    between = np.bincount(owners, abs(levels[rim] - 0.5) < 0.45, count)
    soft = between > SOFT_FRACTION * np.bincount(owners, minlength=count)
    # An edge is continued through the signed distance to it, which is linear where the edge is straight.
    upper = levels > 0.5
    to_lower, to_upper = (
        cv2.distanceTransform((~(rim & side)).view(np.uint8), cv2.DIST_L2, 5) for side in (~upper, upper)
    )
    distance = np.where(upper, to_lower - 0.5, 0.5 - to_upper).clip(-max(hole.shape), max(hole.shape))
    crossings = np.bincount(owners, upper[rim] & (to_lower[rim] < 1.5), count)
    distance /= np.maximum(between / np.maximum(crossings, 1), 1).astype(np.float32)[parts]  # the width of the edge
    smooth = _harmonic(np.where(soft[parts], levels - 0.5, distance)[..., None], rim[..., None].astype(np.float32))
    owners = parts[hole]
    filled = low[owners] + (smooth[..., 0][hole] + 0.5).clip(0, 1) * span[owners]
    channel[hole] = filled if white == 1 else np.rint(filled)


def _harmonic(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Solve Laplace's equation between the [H, W, 1] `values` that have a `weight`, from coarse to fine."""
    known = weight > 0
    if known.all() or max(weight.shape) == 1:
        return values
    coverage = shrink(weight, 2)
    coarse = _harmonic(shrink(values * weight, 2) / np.maximum(coverage, TINY), coverage)
    smooth = resize(coarse, (2 * len(coarse), 2 * coarse.shape[1]))[: len(weight), : weight.shape[1]]
    for _ in range(SWEEPS):
        np.copyto(smooth, values, where=known)
        smooth = cv2.blur(smooth, (3, 3), borderType=cv2.BORDER_REPLICATE)[..., None]
    return smooth


def _components(mask: np.ndarray) -> tuple[int, np.ndarray]:
    count, labels = cv2.connectedComponents(mask.view(np.uint8))
    return count, np.asarray(labels, np.int32)


def _soft_rim(levels: np.ndarray, hole: np.ndarray, white: int) -> np.ndarray:
    """Find the pixels around `hole` over which `levels` fade to 0 from a peak inside it."""
    faded = (levels > 0) & ~hole
    if not faded.any():
        return faded
    count, parts = _components((levels > 0) | hole)
    inner, outer = np.zeros((2, count), levels.dtype)
    np.maximum.at(inner, parts[hole], levels[hole])
    np.maximum.at(outer, parts[faded], levels[faded])
    is_rim = (outer < inner) & (inner > white / 2)
    # A faint thing of its own, such as a line or a pane, has a ridge or a plateau, where the levels rise no further.
    levels = levels.astype(np.float32)
    ridge = (levels > white / 64) & (levels == cv2.dilate(levels, np.ones((9, 9), np.uint8)))
    is_rim[parts[faded & ridge]] = False
    return faded & is_rim[parts] & (levels[~hole].min() == 0)
