"""Putting cut-outs on a background, and the gap around them. Images are uint8 [H, W, 3], and masks are bool."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import cv2
import numpy as np

from fastfill.io.boxes import Box, bounds

MOTION_LENGTHS = (3, 5, 7, 9)


@dataclass(frozen=True, eq=False)
class Patch:
    """A cut-out in its place. `box` lies within the frame, and `colour` counts only where `mask` is true."""

    box: Box
    colour: np.ndarray
    mask: np.ndarray

    @classmethod
    def cut(cls, colour: np.ndarray, mask: np.ndarray, x: int = 0, y: int = 0) -> "Patch | None":
        """Cut what `mask` marks from an image whose corner is at (x, y) in the frame. An empty mask gives None."""
        if (tight := bounds(mask)) is None:
            return None
        box = Box(tight.x0 + x, tight.y0 + y, tight.x1 + x, tight.y1 + y)
        return cls(box, colour[tight.slices].copy(), mask[tight.slices].copy())

    def widened(self, margin: int, shape: tuple[int, ...]) -> "Patch":
        """Return the same cut-out with an empty margin, as far as the frame goes."""
        box = self.box.grown(margin, shape)
        colour, mask = np.zeros((*box.shape, 3), np.uint8), np.zeros(box.shape, bool)
        inner = self.box.within(box).slices
        colour[inner], mask[inner] = self.colour, self.mask
        return Patch(box, colour, mask)


@dataclass(frozen=True, eq=False)
class Composite:
    """Placement `number` in one blend: its image, and the bool [H, W] gap around its objects."""

    number: int
    blend: str
    image: np.ndarray
    gap: np.ndarray


def compose(background: np.ndarray, patches: Iterable[Patch], blend: str, random: np.random.Generator) -> np.ndarray:
    """Return a copy of `background` with `patches` on it, the last on top.

    The blend "inpaint" gives the hard paste, whose gap a `SeamFiller` then fills. Only "motion" draws from `random`.
    """
    image = background.copy()
    for patch in patches:
        _PASTES[blend](image, patch)
    return _motion_blur(image, random) if blend == "motion" else image


def gap_of(shape: tuple[int, ...], patches: Iterable[Patch], outer: int, inner: int) -> np.ndarray:
    """Compute the gap, bool [H, W]: each mask dilated by a disc of radius `outer`, minus the same eroded by `inner`.

    What later patches hide is left out, and the frame's edge is no seam. A thin object is eroded less, so that at least
    half of it stays as it was.
    """
    gap = np.zeros(shape[:2], bool)
    for patch in patches:
        wide = patch.widened(outer + 1, shape)
        mask = wide.mask.view(np.uint8)
        cores = (cv2.erode(mask, _disc(radius)) for radius in range(inner, -1, -1))
        core = next(core for core in cores if 2 * np.count_nonzero(core) >= np.count_nonzero(mask))
        window = gap[wide.box.slices]
        window[:] = (window | (cv2.dilate(mask, _disc(outer)) > 0)) & (core == 0)
    return gap


def _disc(radius: int) -> np.ndarray:
    return (np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius).view(np.uint8)


def _hard(image: np.ndarray, patch: Patch) -> None:
    np.copyto(image[patch.box.slices], patch.colour, where=patch.mask[..., None])


def _feathered(image: np.ndarray, patch: Patch, blur: Callable[[np.ndarray], np.ndarray]) -> None:
    """Blend by the blurred mask. Beyond its rim the object's own colours go on, so its old background cannot show."""
    wide = patch.widened(3, image.shape)
    mask = wide.mask[..., None].astype(np.float32)
    colour, alpha, window = wide.colour * mask, blur(mask).reshape(mask.shape), image[wide.box.slices]
    window[:] = np.rint(window * (1 - alpha) + np.where(mask, colour * alpha, blur(colour)))


def _poisson(image: np.ndarray, patch: Patch) -> None:
    height, width = patch.box.shape
    if min(height, width) < 3:  # no interior to solve for
        return _hard(image, patch)
    # OpenCV clears the mask's outermost pixels, and centres the box of what is left on the point that it is given.
    window = image[patch.box.slices]
    source, target = (cv2.copyMakeBorder(each, 1, 1, 1, 1, cv2.BORDER_REPLICATE) for each in (patch.colour, window))
    mask = np.pad(patch.mask, 1).view(np.uint8) * 255
    window[:] = cv2.seamlessClone(source, target, mask, (1 + width // 2, 1 + height // 2), cv2.NORMAL_CLONE)[1:-1, 1:-1]


def _motion_blur(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    reach, angle = int(random.choice(MOTION_LENGTHS)) // 2, random.uniform(0, np.pi)
    step = np.array([np.sin(angle), np.cos(angle)])
    rows, columns = np.rint(np.outer(step / abs(step).max(), np.arange(-reach, reach + 1))).astype(int) + reach
    line = np.zeros((2 * reach + 1, 2 * reach + 1), np.float32)
    line[rows, columns] = 1 / len(line)
    return cv2.filter2D(image, -1, line)


_PASTES: dict[str, Callable[[np.ndarray, Patch], None]] = {
    "none": _hard,
    "gaussian": lambda image, patch: _feathered(image, patch, lambda x: cv2.GaussianBlur(x, (5, 5), 2)),
    "box": lambda image, patch: _feathered(image, patch, lambda x: cv2.blur(x, (3, 3))),
    "motion": _hard,
    "poisson": _poisson,
    "inpaint": _hard,
}
