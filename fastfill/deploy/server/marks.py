"""From the strokes and outlines that a page sends to a hole and a guide at the photo's full resolution."""

import itertools
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import cv2
import numpy as np
import torch
from pydantic import Field, TypeAdapter, ValidationError

from fastfill.data.edges import canny
from fastfill.deploy.server.schema import Mark, first_fault
from fastfill.deploy.server.turns import stop_if_abandoned
from fastfill.errors import InputError
from fastfill.inpaint.crops import choose_crops
from fastfill.io.boxes import Box
from fastfill.io.categories import NAMES, class_of
from fastfill.io.guides import nearest
from fastfill.models.detail.filters import Known, interpolate

MOST_POINTS = 20_000
MOST_COATS = 500  # how many times over the marks may paint the photo, which bounds the time to draw them

_VALUES = {"erase": 0, "hole": 254, "edge": 255}  # a class is its own value
_SHIFT = 3  # OpenCV takes coordinates in fixed point, with this many bits after the point
_THIN = 32  # a thinner line takes about as long to draw as one of this width
_CLOSED = 3  # the coats that a closed mark counts as, over its box
_MARKS: TypeAdapter[list[Mark]] = TypeAdapter(Annotated[list[Mark], Field(fail_fast=True)])


@dataclass(frozen=True, eq=False)
class Drawing:
    values: np.ndarray
    """uint8 [H, W]: the last mark on each pixel."""

    @property
    def hole(self) -> np.ndarray:
        return self.values > 0

    @property
    def edges(self) -> np.ndarray:
        return self.values == _VALUES["edge"]

    @property
    def classes(self) -> np.ndarray:
        """uint8 [H, W], with 0 where no class was painted."""
        return self.values * (self.values <= len(NAMES))


def parse_marks(document: Any) -> list[Mark]:
    """Validate the parsed JSON of the field `marks`."""
    # Counted first, since no other thread runs while they are validated. What cannot be counted is refused there.
    with suppress(TypeError, KeyError):
        counts = itertools.accumulate(len(line) for mark in document for line in mark["lines"])
        if any(count > MOST_POINTS for count in counts):
            raise InputError(f"marks: more than {MOST_POINTS} points; fill in several steps")
    try:
        marks = _MARKS.validate_python(document)
    except ValidationError as error:
        raise InputError(f"marks: {first_fault(error.errors())}") from error
    if any((mark.tool == "class") != (mark.category is not None) for mark in marks):
        raise InputError('marks: the tool "class" needs a category, and no other tool takes one')
    if {"class", "edge"} <= {mark.tool for mark in marks}:
        raise InputError("marks: a fill follows edges or classes, not both")
    return marks


def draw_marks(marks: list[Mark], shape: tuple[int, ...]) -> Drawing:
    """Draw `marks` in order on an [H, W] plane. A pixel spans a unit square, so the first centre is (0.5, 0.5)."""
    values, paint = np.zeros(shape, np.uint8), 0.0
    for mark in marks:
        value = _VALUES[mark.tool] if mark.category is None else class_of(mark.category) or _VALUES["hole"]
        # The last point is repeated, because OpenCV draws no dot for a line of one.
        lines = [np.array([*line, line[0 if mark.closed else -1]]) for line in mark.lines]
        width = max(round(mark.width), 1)
        paint += sum((np.abs(np.diff(line, axis=0)).sum() + width * len(line)) * max(width, _THIN) for line in lines)
        box = _box_around(lines, shape) if mark.closed else Box(0, 0, 0, 0)
        if (paint := paint + _CLOSED * math.prod(box.shape)) > MOST_COATS * max(values.size, 10**6):
            raise InputError(f"marks: they paint the photo more than {MOST_COATS} times over")
        stop_if_abandoned()
        fixed = [np.rint((line - 0.5) * 2**_SHIFT).astype(np.int32) for line in lines]
        cv2.polylines(values, fixed, False, (value,), width, shift=_SHIFT)
        if all(box.shape):
            inside = _inside([line - (box.x0 + 0.5, box.y0 + 0.5) for line in lines], box.shape)
            np.copyto(values[box.slices], value, where=inside)
    return Drawing(values)


def _box_around(lines: list[np.ndarray], shape: tuple[int, ...]) -> Box:
    points = np.concatenate(lines).clip(0, shape[::-1])
    return Box(*np.floor(points.min(0)).astype(int).tolist(), *np.ceil(points.max(0)).astype(int).tolist())


def _inside(outlines: list[np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    """The pixels whose centres, at whole coordinates, have an odd number of the closed `outlines`' sides above them.

    The time follows the outlines' length. OpenCV's fill sorts the sides in each row, in quadratic time if they cross.
    """
    height, width = shape
    flips = np.zeros((height + 1, -(-width // 8) * 8), np.uint8)
    for outline in outlines:
        for (x0, y0), (x1, y1) in map(sorted, itertools.pairwise(outline.tolist())):
            columns = np.arange(max(math.ceil(x0), 0), min(math.ceil(x1), width))
            if len(columns):
                rows = np.ceil(y0 + (columns - x0) / (x1 - x0) * (y1 - y0)).clip(0, height).astype(int)
                flips[rows, columns] ^= 1
    eights = flips.view(np.uint64)
    np.bitwise_xor.accumulate(eights, out=eights)
    return flips[:height, :width].view(bool)


def edges_around(pixels: np.ndarray, hole: np.ndarray, size: int, multiple: int) -> np.ndarray:
    """Find the Canny edges of RGB `pixels` outside `hole`, at the scales at which the network will see them.

    It was trained on the edges of whole photos, and follows a sketch better when the rest is not left blank.
    """
    edges = np.zeros_like(hole)
    for step in choose_crops(hole, size, multiple):
        stop_if_abandoned()
        window = step.window.slices
        colour, known = Known(pixels[window], ~hole[window], 255, max(int(step.scale), 1)).reduced(step.shape)
        weight = known[..., None].astype(np.float32)
        smooth = cv2.convertScaleAbs(interpolate(colour * weight, weight), alpha=255)  # or the rim would be an edge
        edges[window] |= nearest(canny(torch.from_numpy(smooth)[None])[0].numpy(), *step.window.shape)
    return edges & ~hole


def outlines(mask: np.ndarray, corner: tuple[int, int], tolerance: float) -> list[list[list[float]]]:
    """Trace `mask`, a crop whose first pixel is at `corner`, as the lines of a closed mark."""
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=corner)
    return [(cv2.approxPolyDP(contour, tolerance, True)[:, 0] + 0.5).tolist() for contour in contours]
