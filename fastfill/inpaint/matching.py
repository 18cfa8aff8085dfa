"""For each cell of a fill, find a known place whose detail would suit it.

This is image quilting (Efros and Freeman, 2001), steered by the network's fill. Cells are settled from the rim of the
hole inwards. Each weighs the places that look most like it when blurred, and the places that would continue its
settled neighbours, by how well their detail agrees with the detail already around it.
"""

from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

CELL = 6  # side of a cell, in pixels of the octave on which matching is done
RIM = 2  # a patch is a cell with this much around it
PATCH = CELL + 2 * RIM

# The terms of a match's cost, relative to the mean squared difference in blurred shape.
COLOUR = 0.3  # mean colour
ROUGHNESS = 2.0  # amount of detail; without it a soft fill would choose the softest places
AGREEMENT = 0.3  # detail, where it is already settled
DISTANCE = 2e-8  # per squared pixel
CONTINUITY = 0.6  # factor on the cost of continuing a neighbour, which keeps whole pieces of texture together
REUSE = 0.5  # share added to the cost each time that a place has been taken, which keeps a mark from being stamped

_PLACES = 4096  # places drawn for the search by looks
_ALIKE, _SHORTLIST = 32, 10  # a cell weighs a random few of the places most like it, so that like cells differ
_SAMPLES = np.s_[::3]  # of a patch's rows and columns, to describe its blurred shape
_NEIGHBOURS = np.array([(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x])


class Matches(NamedTuple):
    cells: np.ndarray
    """[N, 2]: row and column in the grid of cells."""
    sources: np.ndarray
    """[N, 2]: y and x of the pixel at which each cell's source starts. Its whole patch is known."""


def match(
    smooth: np.ndarray,
    fine: np.ndarray,
    roughness: np.ndarray,
    known: np.ndarray,
    wanted: np.ndarray,
    random: np.random.Generator,
) -> Matches | None:
    """Match every cell that holds a `wanted` pixel of the picture `smooth + fine`, unless no whole patch is known."""
    # With RIM pixels of padding, a patch starts at the coordinates that its cell has without them.
    margin = [(RIM, RIM + -side % CELL) for side in known.shape]
    smooth, roughness = np.pad(smooth, [*margin, (0, 0)], "edge"), np.pad(roughness, margin, "edge")
    detail, settled = np.pad(fine.mean(2), margin), np.pad(known, margin)
    usable = cv2.erode(settled.view(np.uint8), np.ones((PATCH, PATCH), np.uint8), anchor=(0, 0), borderValue=0) > 0
    grid = np.pad(wanted, margin)[RIM:-RIM, RIM:-RIM]
    grid = grid.reshape(len(grid) // CELL, CELL, -1, CELL).any((1, 3))
    if not usable.any() or not grid.any():
        return None
    cells, pool = np.argwhere(grid), np.flatnonzero(usable)
    places = np.stack(np.divmod(random.choice(pool, min(len(pool), _PLACES), replace=False), usable.shape[1]), 1)

    looks, theirs = _describe(smooth, roughness, cells * CELL), _describe(smooth, roughness, places)
    # How rough a cell should be is unknown: expect what is typical of the places of its colour that are near it.
    near = smooth.shape[2] + 2
    looks[:, -1] = theirs[_nearest(looks[:, :near], theirs[:, :near], _ALIKE), -1].mean(1)
    alike = _nearest(looks, theirs, _ALIKE)
    shortlists = places[np.hstack([alike[:, :2], random.permuted(alike[:, 2:], axis=1)])[:, :_SHORTLIST]]

    offsets = np.full((grid.shape[0] + 2, grid.shape[1] + 2, 2), -max(usable.shape))  # unsettled: off the picture
    weight = settled.astype(np.float32)
    details, weights = (sliding_window_view(x, (PATCH, PATCH), writeable=True) for x in (detail, weight))
    taken = np.zeros_like(weight)
    for wave in _waves(grid, cells):
        row, column = cells[wave].T
        start = cells[wave] * CELL
        continued = (
            start[:, None] + offsets[row[:, None] + 1 + _NEIGHBOURS[:, 0], column[:, None] + 1 + _NEIGHBOURS[:, 1]]
        )
        continued = continued.clip(0, np.array(usable.shape) - 1)
        valid = usable[continued[..., 0], continued[..., 1]]
        options = np.hstack([np.where(valid[..., None], continued, shortlists[wave, :1]), shortlists[wave]])

        here, sure = details[start[:, 0], start[:, 1]], weights[start[:, 0], start[:, 1]]
        there = details[options[..., 0], options[..., 1]]
        clash = np.einsum("nkyx,nyx->nk", np.square(there - here[:, None]), sure) / (sure.sum((1, 2))[:, None] + 1)
        cost = np.square(_describe(smooth, roughness, options) - looks[wave, None]).sum(2) + AGREEMENT * clash
        cost *= 1 + REUSE * taken[options[..., 0] + CELL // 2, options[..., 1] + CELL // 2]
        cost[:, : len(_NEIGHBOURS)] = np.where(valid, CONTINUITY * cost[:, : len(_NEIGHBOURS)], np.inf)
        best = np.arange(len(wave)), cost.argmin(1)

        offsets[row + 1, column + 1] = options[best] - start
        for y, x in options[best].tolist():
            taken[y : y + CELL, x : x + CELL] += 1
        details[start[:, 0], start[:, 1]] = np.where(sure > 0, here, there[best])
        weights[start[:, 0], start[:, 1]] = 1
    return Matches(cells, cells * CELL + offsets[cells[:, 0] + 1, cells[:, 1] + 1])


def _describe(smooth: np.ndarray, roughness: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """[..., D] for the patches at [..., 2] `starts`: colour, position, shape, roughness. Squared distance is cost."""
    y, x = starts[..., 0], starts[..., 1]
    samples = sliding_window_view(smooth, (PATCH, PATCH), (0, 1))[..., _SAMPLES, _SAMPLES][y, x]
    samples = samples.reshape(*y.shape, smooth.shape[2], -1)
    mean = samples.mean(-1)
    shape = (samples - mean[..., None]).reshape(*y.shape, -1)
    parts = [
        mean * (COLOUR / mean.shape[-1]) ** 0.5,
        starts * DISTANCE**0.5,
        shape / shape.shape[-1] ** 0.5,
        roughness[y + PATCH // 2, x + PATCH // 2, None] * ROUGHNESS**0.5,
    ]
    return np.concatenate(parts, -1, dtype=np.float32)


def _nearest(queries: np.ndarray, keys: np.ndarray, count: int) -> np.ndarray:
    """[N, count]: for each query the indices of the closest keys, best first."""
    q, k = (torch.from_numpy(x - keys.mean(0)) for x in (queries, keys))
    norms = k.square().sum(1)
    found = [
        torch.addmm(norms, part, k.T, alpha=-2).topk(min(count, len(k)), largest=False)[1] for part in q.split(512)
    ]
    return torch.cat(found).numpy()


def _waves(grid: np.ndarray, cells: np.ndarray) -> list[np.ndarray]:
    """Indices of cells in groups, from the rim inwards. No two cells of a group are neighbours."""
    depth = cv2.distanceTransform(np.pad(grid, 1).view(np.uint8), cv2.DIST_C, 3)[1:-1, 1:-1][grid].astype(int)
    turn = 4 * depth + cells % 2 @ (2, 1)
    return [np.flatnonzero(turn == each) for each in np.unique(turn)]
