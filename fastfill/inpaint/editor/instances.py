"""The segments of a layout as a user sees them: listed, drawn and chosen."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fastfill.errors import InputError
from fastfill.io.arrays import as_hole
from fastfill.io.boxes import Box
from fastfill.io.categories import class_of, name_of
from fastfill.io.guides import mark_boundaries, nearest
from fastfill.io.panoptic import Panoptic

DRAWING_SIDE = 1600  # a larger image is drawn reduced to this


@dataclass(frozen=True)
class Instance:
    """Describes a thing, or all the stuff of one class."""

    number: int
    name: str
    thing: bool
    score: float | None
    """The segmenter's confidence; None in a layout that was given."""
    box: Box
    area: int
    segment: int
    """Its id in the layout."""


Choice = str | int | tuple[int, int] | Instance | Image.Image | np.ndarray
"""A class name, for all its instances; an instance or its number; a point (x, y); or a mask, as an exact outline."""


def list_instances(layout: Panoptic) -> list[Instance]:
    """List the things and then the stuff, each from the largest, numbered from 1."""
    areas, things, boxes = layout.areas, layout.things, _boxes(layout)
    order = [segment for segment in np.lexsort((-areas, ~things)).tolist() if segment and areas[segment]]
    instances = []
    for number, segment in enumerate(order, 1):
        box, name = Box(*boxes[segment].tolist()), name_of(layout.classes[segment])
        thing, area = bool(things[segment]), int(areas[segment])
        instances.append(Instance(number, name, thing, layout.scores.get(segment), box, area, segment))
    return instances


def choose(layout: Panoptic, instances: list[Instance], choices: Sequence[Choice]) -> tuple[Panoptic, list[int]]:
    """Return the layout, which gains a segment for each mask, and the chosen segments."""
    if not choices:
        raise InputError("choose what to edit, by class, instance number, point or mask")
    chosen, drawn = [], layout
    for choice in choices:
        if isinstance(choice, str):
            chosen += _of_class(instances, name_of(class_of(choice)))
        elif isinstance(choice, Instance | int | np.integer):
            number = choice.number if isinstance(choice, Instance) else int(choice)
            if not 1 <= number <= len(instances):
                raise InputError(f"there is no instance {number}; this photo has {len(instances)}, numbered from 1")
            chosen.append(instances[number - 1].segment)
        elif isinstance(choice, tuple | list):
            chosen.append(_at_point(layout, choice))
        else:
            shape = as_shape(choice, layout.ids.shape)
            votes = np.bincount(layout.classes[layout.ids[shape]], minlength=2)
            chosen.append(len(drawn.classes))
            drawn = drawn.painted(shape, int(votes[1:].argmax()) + 1 if votes[1:].any() else 0, apart=True)
    return drawn, list(dict.fromkeys(chosen))


def as_shape(mask: Any, size: tuple[int, ...]) -> np.ndarray:
    """Convert a mask of that `size`, or a box (x0, y0, x1, y1), to bool [H, W]."""
    if isinstance(mask, tuple | list):
        x0, y0, x1, y1 = (max(value, 0) for value in _pixels(mask, "a box is (x0, y0, x1, y1)", 4))
        shape = np.zeros(size, bool)
        shape[y0:y1, x0:x1] = True
        if not shape.any():
            raise InputError(f"the box {tuple(mask)} holds nothing of the {size[1]}x{size[0]} photo; it is x0,y0,x1,y1")
        return shape
    shape = as_hole(mask)
    if shape.shape != size:
        raise InputError(f"the mask is {shape.shape[1]}x{shape.shape[0]} but the upright photo is {size[1]}x{size[0]}")
    if not shape.any():
        raise InputError("the mask is empty; white marks the shape")
    return shape


def draw(pixels: np.ndarray, layout: Panoptic, instances: list[Instance]) -> Image.Image:
    """Draw uint8 [H, W, 3] `pixels` with each instance tinted, outlined and labelled with its number and class."""
    scale = min(DRAWING_SIDE / max(layout.ids.shape), 1)
    height, width = (max(round(side * scale), 1) for side in layout.ids.shape)
    ids, small = nearest(layout.ids, height, width), cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    hues = np.array([[(segment * 68 % 180, 220, 255) for segment in range(len(layout.classes))]], np.uint8)
    tinted = cv2.addWeighted(small, 0.65, cv2.cvtColor(hues, cv2.COLOR_HSV2RGB)[0][ids], 0.35, 0)
    tinted[ids == 0] = small[ids == 0]
    tinted[mark_boundaries(ids, np.zeros(ids.shape, bool))] = 255
    image = Image.fromarray(tinted)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(max(max(height, width) // 40, 11))
    for instance in reversed(instances):
        depth = cv2.distanceTransform(np.pad(ids == instance.segment, 1).view(np.uint8), cv2.DIST_L2, 3)
        text, (x, y) = f"{instance.number} {instance.name}", cv2.minMaxLoc(depth)[3]
        _, _, right, below = pen.textbbox((0, 0), text, font, anchor="mm", stroke_width=2)
        place = max(min(x, width - right), right), max(min(y, height - below), below)
        pen.text(place, text, "white", font, anchor="mm", stroke_width=2, stroke_fill="black")
    return image


def _boxes(layout: Panoptic) -> np.ndarray:
    """Return every segment's box as [N, 4], from the runs of equal ids in each row."""
    ids, count = layout.ids, len(layout.classes)
    starts = np.flatnonzero(np.c_[np.ones(len(ids), bool), ids[:, 1:] != ids[:, :-1]])
    y, x = np.divmod(starts, ids.shape[1])
    low, high = np.full((count, 2), max(ids.shape)), np.zeros((count, 2), int)
    np.minimum.at(low, ids[y, x], np.c_[x, y])
    np.maximum.at(high, ids[y, x], np.c_[x + np.diff(starts, append=ids.size), y + 1])
    return np.c_[low, high]


def _of_class(instances: list[Instance], name: str) -> list[int]:
    if found := [instance.segment for instance in instances if instance.name == name]:
        return found
    others = ", ".join(dict.fromkeys(instance.name for instance in instances)) or "nothing"
    raise InputError(f"found no {name} in the photo, which shows: {others}; choose it by point or mask")


def _at_point(layout: Panoptic, point: Sequence[int]) -> int:
    (x, y), (height, width) = _pixels(point, "a point is (x, y)", 2), layout.ids.shape
    if not (0 <= x < width and 0 <= y < height):
        raise InputError(f"the point {x},{y} is outside the {width}x{height} photo")
    if not layout.ids[y, x]:
        raise InputError(f"found nothing at {x},{y}; choose it by mask")
    return int(layout.ids[y, x])


def _pixels(values: Sequence[int], form: str, count: int) -> list[int]:
    if len(values) != count or not all(isinstance(value, int | np.integer) for value in values):
        raise InputError(f"{form} in whole pixels, got {values!r}")
    return [operator.index(value) for value in values]
