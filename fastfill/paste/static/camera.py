"""What a fixed camera sees: an empty background, and the objects that pass in front of it."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

import cv2
import numpy as np

from fastfill.errors import InputError
from fastfill.io.masks import grow_hole
from fastfill.paste.blends import Patch
from fastfill.paste.static.footage import Footage, check_shape, read_foreground, read_frame

MIN_FRAMES = 3
BACKGROUND_FRAMES = 50
MAX_MOVED = 0.1  # the fraction of those frames in which the camera may point elsewhere
MIN_AREA = 0.0005  # of the frame; what the subtractor finds below this is noise
MAX_AREA = 0.5  # of the frame; what it finds above this is a change of light, or the camera moving
MAX_CORRELATION = 0.5  # an object hides the background, so it correlates with it no more than this
REACH = 1 / 80  # of the frame's short side; pieces of a mask with twice this between them are one object


@dataclass(frozen=True, eq=False)
class Camera:
    """The background of some footage, uint8 [H, W, 3], and the objects that were cut from it."""

    background: np.ndarray
    objects: dict[int, list[Patch]]
    """Each frame's objects, where they were seen."""
    unsteady: int
    """Frames that were left out because most of the image had changed."""

    @cached_property
    def patches(self) -> list[Patch]:
        """The objects of all frames."""
        return list(chain.from_iterable(self.objects.values()))

    @property
    def fingerprint(self) -> str:
        """A digest that changes with anything that is pasted, but not when the footage is moved."""
        digest = hashlib.sha256(self.background.tobytes())
        for patch in self.patches:
            digest.update(repr(patch.box).encode() + patch.mask.tobytes() + patch.colour.tobytes())
        return digest.hexdigest()[:16]


class Subtractor:
    """OpenCV's mixture of Gaussians per pixel (MOG2), fitted once. It needs no labels, and no order among frames."""

    def __init__(self, background: np.ndarray, frames: Sequence[np.ndarray]) -> None:
        self.model = cv2.createBackgroundSubtractorMOG2(varThreshold=25)
        self.model.setBackgroundRatio(0.6)  # a busy road shows cars for much of the time
        self.model.setVarMin(15)
        self.model.setShadowThreshold(0.75)  # OpenCV's 0.5 takes grey cars and clothes for shadows
        self.model.apply(background, learningRate=1)
        for index in np.random.default_rng(0).permutation(len(frames)):  # or whatever stood still last would count most
            self.model.apply(frames[index], learningRate=1 / BACKGROUND_FRAMES)
        self.reach = reach = _reach(background.shape)
        self.disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * reach + 1, 2 * reach + 1))
        self.grey = np.pad(cv2.cvtColor(background, cv2.COLOR_RGB2GRAY), reach, "edge")

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        """Find what has changed, as bool [H, W] with holes closed, except shadows, specks and swaying background."""
        raw = (self.model.apply(frame, learningRate=0) == 255).view(np.uint8)
        changed = cv2.morphologyEx(cv2.medianBlur(raw, 3), cv2.MORPH_CLOSE, self.disc)
        moving = np.zeros(changed.shape, bool)
        for outline in cv2.findContours(changed, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
            if cv2.contourArea(outline) >= MIN_AREA * changed.size:
                x, y, width, height = cv2.boundingRect(outline)
                window = np.s_[y : y + height, x : x + width]
                mask = (
                    cv2.drawContours(np.zeros((height, width), np.uint8), [outline - (x, y)], 0, (1,), cv2.FILLED) > 0
                )
                around = self.grey[y : y + height + 2 * self.reach, x : x + width + 2 * self.reach]
                if best_correlation(cv2.cvtColor(frame[window], cv2.COLOR_RGB2GRAY), mask, around) <= MAX_CORRELATION:
                    moving[window] |= mask
        return moving


def best_correlation(grey: np.ndarray, mask: np.ndarray, around: np.ndarray) -> float:
    """Return the highest correlation of the masked pixels with any place in the larger image `around`.

    OpenCV's own masked correlation divides by zero on flat areas, which here correlate with nothing.
    """
    weights = (mask / mask.sum()).astype(np.float32)
    piece, around = (grey - grey[mask].mean()).astype(np.float32), (around - around.mean()).astype(np.float32)
    mean, square, product = (
        cv2.matchTemplate(image, template, cv2.TM_CCORR)
        for image, template in ((around, weights), (around**2, weights), (around, weights * piece))
    )
    return float((product / np.sqrt((square - mean**2 + 1) * ((weights * piece**2).sum() + 1))).max())


def spread(indices: Sequence[int], most: int) -> list[int]:
    """Pick up to `most` of `indices`, evenly from the first to the last."""
    return [indices[i] for i in np.linspace(0, len(indices) - 1, min(most, len(indices))).round().astype(int)]


def fit_background(footage: Footage, span: range, empty: Path | None = None) -> tuple[np.ndarray, Subtractor]:
    """Return the image `empty` or else the median of frames from all over `span`, and a subtractor fitted to them."""
    indices = spread(span, BACKGROUND_FRAMES)
    frames = [frame for _, frame in footage.read(indices)]
    if len(frames) < MIN_FRAMES:
        found = f"{len(frames)}" + f" of its {footage.count}" * (len(frames) < footage.count)
        raise InputError(f"a background needs at least {MIN_FRAMES} frames, and {footage.path} gave {found}")
    moved = [index for index, frame in zip(indices, frames, strict=False) if _has_moved(frames[0], frame)]
    if len(moved) > MAX_MOVED * len(frames):
        raise InputError(f"{footage.path}: the camera has moved by frame {moved[0]}; see `start` and `stop`")
    background = _median(frames) if empty is None else read_frame(empty)
    check_shape(empty, background.shape, footage.shape)
    return background, Subtractor(background, frames)


def _median(frames: Sequence[np.ndarray]) -> np.ndarray:
    background = np.empty_like(frames[0])
    for y in range(len(background)):
        rows = np.sort(np.stack([frame[y] for frame in frames], -1), kind="stable")  # a radix sort
        background[y] = (rows[..., (len(frames) - 1) // 2] + np.uint16(1) + rows[..., len(frames) // 2]) // 2
    return background


def _has_moved(first: np.ndarray, frame: np.ndarray) -> bool:
    """Whether most pixels match far better once shifted. An object that crosses a plain wall does not do that."""
    step = -(-max(first.shape) // 320)
    a, b = (each[::step, ::step].mean(2, dtype=np.float32) for each in (first, frame))
    x, y = np.rint(np.nan_to_num(cv2.phaseCorrelate(a, b)[0])).astype(int) if min(a.shape) > 1 else (0, 0)
    shifted, unshifted = (np.median(abs(each - b)) for each in (np.roll(a, (y, x), (0, 1)), a))
    return max(abs(x), abs(y)) > _reach(a.shape) and 2 * shifted + 1 < unshifted


def observe(
    footage: Footage, span: range, frames: int, masks: Mapping[int, Path] | None = None, empty: Path | None = None
) -> Camera:
    """Find the background of `span`, and cut the objects from up to `frames` of its frames: by `masks`, if given."""
    background, subtractor = fit_background(footage, span, empty)
    usable = span if masks is None else [index for index in sorted(masks) if index in span]
    objects, unsteady = {}, 0
    for index, frame in footage.read(spread(usable, frames)):
        mask = subtractor(frame) if masks is None else read_foreground(masks[index], footage.shape)
        if mask.mean() > MAX_AREA:
            unsteady += 1
        else:
            objects[index] = list(cut_objects(frame, mask))
    if unsteady > len(objects):
        cause = "is the camera fixed?" if masks is None else "objects must be white, and the background black"
        raise InputError(f"over half of the image is foreground in {unsteady} frames of {footage.path}; {cause}")
    if not any(objects.values()):
        cause = "nothing moves in them" if masks is None else "they have no masks, or empty ones"
        raise InputError(f"found no object in frames {span[0]} to {span[-1]} of {footage.path}: {cause}")
    return Camera(background, objects, unsteady)


def cut_objects(frame: np.ndarray, mask: np.ndarray) -> Iterator[Patch]:
    """Yield the objects that `mask` marks. Close pieces stay together, since a weak mask often splits a person."""
    count, labels, boxes, _ = cv2.connectedComponentsWithStats(grow_hole(mask, _reach(mask.shape)).view(np.uint8))
    for label in range(1, count):
        x, y, width, height = boxes[label, :4].tolist()
        window = np.s_[y : y + height, x : x + width]
        if patch := Patch.cut(frame[window], mask[window] & (labels[window] == label), x, y):
            yield patch


def _reach(shape: tuple[int, ...]) -> int:
    return max(1, round(REACH * min(shape[:2])))
