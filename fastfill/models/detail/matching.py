"""For each patch of a fill, find a patch of the image that looks like it, and blend what was found.

The search is PatchMatch (Barnes et al., 2009) on a grid of half-overlapping patches, which all take each step at once.
Positions are (y, x) of a patch's top left pixel.
"""

from collections.abc import Callable

import cv2
import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from fastfill.io.boxes import Box

CELL = 8  # the stride of patches: larger keeps more texture whole, and smaller follows the fill more closely
PATCH = 2 * CELL

# The fraction added to a match's cost per pixel of distance. Higher prefers nearby sources to closer likenesses.
DISTANCE = 0.03
# The fraction taken off for each neighbour with the same offset. Higher keeps textures whole, but clones larger areas.
COHERENCE = 0.13

_FLOOR = 1e-3  # added to each cost, so that those fractions decide between perfect matches
_JUMPS = np.array([1, 2, 5, 16])  # radii of the random search around the best match
_PAIRS, _PLACES = 1 << 17, 1024  # a search of the whole image compares at most about these many pairs and positions
_BATCH = 32  # patches whose options fit the cache together
_BLENDED = 1 << 16  # values of the tiles that are blended together
_NEIGHBOURS = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])
_PACK = np.array([1 << 32, 1])  # makes one number of a position
_QUARTERS = np.array([(0, 0), (0, 1), (1, 0), (1, 1)])


def squares(image: np.ndarray, corners: np.ndarray, side: int = PATCH) -> np.ndarray:
    """Return [..., side, side * C]: copies of the squares at `corners` [..., 2]."""
    return _windows(image, side)[corners[..., 0], corners[..., 1]]


def _windows(image: np.ndarray, side: int) -> np.ndarray:
    """Return [H - side + 1, W - side + 1, side, side * C]: a view of every square."""
    (height, width, channels), rows = image.shape, image.reshape(len(image), -1)
    down, step = rows.strides
    shape = height - side + 1, width - side + 1, side, side * channels
    return as_strided(rows, shape, (down, step * channels, down, step), writeable=False)


class Matches:
    """Tracks the patches that touch a `wanted` pixel, and for each the best of `donor`'s patches so far.

    The sides of `donor` [H, W, C] are multiples of `CELL`, and only its first `extent` rows and columns give patches.
    A match costs its squared difference plus the sum of `penalty` [H, W] over it.
    """

    def __init__(self, donor: np.ndarray, penalty: np.ndarray, extent: np.ndarray, wanted: np.ndarray) -> None:
        self._windows, self._last = _windows(donor, PATCH), extent - PATCH
        touched = cv2.dilate(wanted.view(np.uint8), np.ones((PATCH, PATCH), np.uint8), anchor=(0, 0))
        grid = touched[:-CELL:CELL, :-CELL:CELL] > 0
        self._cells = np.argwhere(grid)
        self.corners = self.sources = self._cells * CELL
        self._numbers = np.full(grid.shape, -1)
        self._numbers[grid] = np.arange(len(self._cells))
        neighbours = self._number(self._cells[:, None] + _NEIGHBOURS)
        self._neighbours = np.where(neighbours < 0, self._numbers[grid][:, None], neighbours)
        # Not NumPy's matrix product, whose threads would spin on through the network's next forward pass.
        energy = cv2.transform(np.square(donor), np.ones((1, donor.shape[2]))) + penalty
        self._norms = cv2.boxFilter(energy, -1, (PATCH, PATCH), anchor=(0, 0), normalize=False)
        self._candidates = self.corners[:, None]
        (y0, x0), (y1, x1) = self.corners.min(0).tolist(), (self.corners.max(0) + PATCH).tolist()
        self.box = Box(x0, y0, x1, y1)
        """The bounding box of all the patches."""

    def inherit(self, coarser: "Matches") -> None:
        """Start the next search from the matches of an image of half the size."""
        parents = coarser._number((self._cells[:, None] - _QUARTERS) // 2)
        self._candidates = self.corners[:, None] + 2 * (coarser.sources - coarser.corners)[parents]

    def search(self, image: np.ndarray, everywhere: bool, random: np.random.Generator) -> None:
        """Improve the matches of `image`'s patches: near those they have, and if asked all over the donor."""
        queries = squares(image, self.corners).reshape(len(self.corners), -1)
        own = np.einsum("nd,nd->n", queries, queries)[:, None]
        candidates = [
            self.corners[:, None],
            self._candidates,
            *([self._search_everywhere(queries, own, random)] if everywhere else []),
        ]
        options, cost = self._score(queries, own, np.hstack(candidates))
        each = np.arange(len(options))
        best = options[each, cost.argmin(1)]

        offsets = (best - self.corners)[self._neighbours]
        jumps = random.integers(-_JUMPS[:, None], _JUMPS[:, None], (len(best), len(_JUMPS), 2), endpoint=True)
        candidates = [best[:, None], self.corners[:, None] + offsets, best[:, None] + jumps]
        options, cost = self._score(queries, own, np.hstack(candidates))
        moves, theirs = (options - self.corners[:, None]) @ _PACK, offsets @ _PACK
        continued = sum(moves == neighbour[:, None] for neighbour in theirs.T)
        self.sources = options[each, (cost * (1 - COHERENCE * continued)).argmin(1)]
        self._candidates = self.sources[:, None]

    def blend(
        self, tiles: Callable[[slice], np.ndarray], zoom: int, shifts: np.ndarray, sharpness: float
    ) -> np.ndarray:
        """Blend an image of `box`, `zoom` times as fine, from each patch's square plus its row of `shifts` [N, C].

        `tiles` gives the squares of some of the patches. They fade into each other: linearly at `sharpness` 1, and
        over a narrower band above that.
        """
        cell, channels = CELL * zoom, shifts.shape[1]
        ramp = ((np.arange(cell, dtype=np.float32) + 0.5) / cell) ** sharpness
        rise = ramp / (ramp + ramp[::-1])
        down = np.concatenate([rise, rise[::-1]])[:, None]
        across, channel = down.repeat(channels), np.tile(np.arange(channels), 2 * cell)
        weights, (height, width) = down * across, self.box.scaled(zoom).shape
        places = (self.corners - (self.box.y0, self.box.x0)) * (zoom, zoom * channels)
        out, count = np.zeros((height, width * channels), np.float32), max(_BLENDED // weights.size, 1)
        for start in range(0, len(places), count):
            batch = slice(start, start + count)
            shifted = tiles(batch).astype(np.float32, copy=False) + shifts[batch, None].take(channel, 2)
            for tile, (y, x) in zip(shifted, places[batch].tolist(), strict=True):
                cv2.accumulateProduct(tile, weights, out[y : y + 2 * cell, x : x + len(across)])
        # The outermost cells have nothing to fade into.
        for rows, columns in (np.s_[:cell, : cell * channels], np.s_[-cell:, -cell * channels :]):
            out[rows] /= down[rows]
            out[:, columns] /= across[columns]
        return out.reshape(height, width, channels)

    def copy(self, image: np.ndarray, zoom: int, shifts: np.ndarray, sharpness: float) -> np.ndarray:
        """Return the `blend` of the matches cut from `image`, which is `zoom` times as fine as the donor."""
        windows, (y, x) = _windows(image, PATCH * zoom), self.sources.T * zoom
        return self.blend(lambda batch: windows[y[batch], x[batch]], zoom, shifts, sharpness)

    def _number(self, cells: np.ndarray) -> np.ndarray:
        """Return the index of the patch at each of `cells` [..., 2], or -1."""
        cells = cells.clip(0, np.array(self._numbers.shape) - 1)
        return self._numbers[cells[..., 0], cells[..., 1]]

    def _search_everywhere(self, queries: np.ndarray, own: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Return [N, 1, 2]: each patch's best among random positions in the whole donor."""
        places = random.integers(0, self._last, (np.clip(_PAIRS // len(queries), 16, _PLACES), 2), endpoint=True)
        keys = torch.from_numpy(self._windows[places[:, 0], places[:, 1]].reshape(len(places), -1))
        cost = self._cost(own, (torch.from_numpy(queries) @ keys.T).numpy(), places[None])
        return places[cost.argmin(1), None]

    def _score(self, queries: np.ndarray, own: np.ndarray, options: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `options` [N, K, 2], moved inside the donor, and their costs."""
        options = options.clip(0, self._last)
        dots = np.empty(options.shape[:2], np.float32)
        for start in range(0, len(options), _BATCH):
            batch = slice(start, start + _BATCH)
            keys = self._windows[options[batch, :, 0], options[batch, :, 1]].reshape(*dots[batch].shape, -1)
            dots[batch] = (keys @ queries[batch, :, None])[..., 0]
        return options, self._cost(own, dots, options)

    def _cost(self, own: np.ndarray, dots: np.ndarray, options: np.ndarray) -> np.ndarray:
        """Return each option's cost, from the queries' squared norms `own` and their `dots`, which it overwrites."""
        (y, x), corners = np.moveaxis(options, 2, 0), self.corners.astype(np.float32)
        away = cv2.magnitude(y.astype(np.float32) - corners[:, :1], x.astype(np.float32) - corners[:, 1:])
        away *= DISTANCE
        away += 1
        dots *= -2
        dots += own
        dots += self._norms[y, x]
        away *= np.maximum(dots, 0, out=dots) + _FLOOR
        return away
