"""The edits. Each changes an image's layout and names a region, which is then filled under the new layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from fastfill.errors import InputError
from fastfill.inpaint.editor.edits import Edit
from fastfill.inpaint.editor.instances import Choice, Instance, as_shape, choose, draw, list_instances
from fastfill.inpaint.editor.models import Models
from fastfill.inpaint.editor.persons import box_mask, count_persons
from fastfill.inpaint.editor.warp import Warp
from fastfill.inpaint.layouts import rgb
from fastfill.io.categories import class_of
from fastfill.io.images import Photo
from fastfill.io.masks import grow_hole
from fastfill.io.metadata import COLOUR_KEYS
from fastfill.io.panoptic import Panoptic, spread

# Margins, as fractions of the square root of the image's area.
MARGIN = 0.025  # around what is taken away: its outline is not exact, and a rim left behind is continued inwards
SEAM = 0.006  # on each side of the outline of what is put in
THRESHOLD = 0.2  # the least score of a person


@dataclass(frozen=True, eq=False)
class Scene:
    """Holds an image and its layout, from `Editor.open`. Edits leave it as it is.

    An edit takes any number of choices: a class name, an instance or its number, a point (x, y) or a mask. `grow` is
    the margin in pixels around what is chosen; by default it follows the image's size.
    """

    editor: Models
    photo: Photo
    restore: Callable[[Photo], Any]
    layout: Panoptic

    @cached_property
    def instances(self) -> list[Instance]:
        return list_instances(self.layout)

    def draw(self) -> Image.Image:
        """Draw the image with its instances outlined and numbered."""
        return draw(rgb(self.photo), self.layout, self.instances)

    def remove(self, *choices: Choice, grow: int | None = None, method: str | None = None) -> Edit:
        """Take instances away. `method` finds the layout behind them as for `Editor.auto`; "plain" fills without it.

        "plain" is the default for a model that can do it, since it measures best with the bundled ones.
        """
        unguided = "none" in self.editor.model.runtime.config.guides
        method = self.editor.choose_method(method, "plain" if unguided else "predict", ("plain",))
        layout, chosen = choose(self.layout, self.instances, choices)
        hole = self._grown(layout.mask(chosen), grow, MARGIN)
        edit = self._edit(hole, self._behind(layout, hole, chosen, method), len(chosen))
        return replace(edit, kind="none" if method == "plain" else "semantic")

    def insert(self, category: str | int, shape: Any, *, grow: int | None = None) -> Edit:
        """Add an instance of a class, by name or COCO id, in a `shape`: a mask or a box (x0, y0, x1, y1)."""
        index, shape = class_of(category), as_shape(shape, self.layout.ids.shape)
        return replace(self._edit(self._grown(shape, grow, SEAM), self.layout.painted(shape, index), 1), solid=shape)

    def replace(self, *choices: Choice, to: str | int | None = None, grow: int | None = None) -> Edit:
        """Redraw instances in their own outlines: as the class `to`, or as new ones of the same class."""
        layout, chosen = choose(self.layout, self.instances, choices)
        # A wide margin around stuff would cut into all the things that stand before it.
        shape = layout.mask(chosen)
        hole = self._grown(shape, grow, MARGIN if layout.things[chosen].any() else SEAM)
        if to is not None:
            for segment in chosen:
                layout = layout.painted(layout.ids == segment, class_of(to))
        return replace(self._edit(hole, layout, len(chosen)), solid=shape & _visible(self.photo))

    def move(
        self,
        *choices: Choice,
        by: tuple[float, float] = (0, 0),
        scale: float = 1,
        regenerate: bool = False,
        grow: int | None = None,
        method: str | None = None,
    ) -> Edit:
        """Shift instances `by` (right, down) pixels, and scale them about the centre of their box.

        They take their pixels along, and the model fills the old place and the seam around the new one. With
        `regenerate` it draws them anew from the layout.
        """
        if len(by) != 2 or not all(map(math.isfinite, by)) or not 0.01 <= scale <= 100:
            raise InputError(f"a move is by (right, down) pixels at a scale from 0.01 to 100, got {by} and {scale}")
        if scale == 1 and not any(by):
            raise InputError("this move changes nothing; give a shift or a scale")
        layout, chosen = choose(self.layout, self.instances, choices)
        old = layout.mask(chosen)
        warp = Warp(old, by, scale)
        moved = warp.labels(layout.ids * old)
        if not (new := moved > 0).any():
            raise InputError("this move leaves nothing of the instance in the photo; use remove for that")
        vacated = self._grown(old, grow, MARGIN)
        behind = self._behind(layout, vacated, chosen, self.editor.choose_method(method, "predict"))
        layout = Panoptic(np.where(new, moved, behind.ids), behind.classes)
        edit = self._edit(vacated | self._grown(new, None, SEAM), layout, len(chosen))
        if regenerate:
            return replace(edit, solid=new)
        inner = ~grow_hole(~new, 1)
        pixels = np.where(inner[..., None], warp.pixels(self.photo.pixels), self.photo.pixels)
        photo = self.photo.edited(pixels, inner)
        if photo.extra is not None:
            photo = replace(photo, extra=np.where(inner[..., None], warp.pixels(photo.extra), photo.extra))
        return replace(edit, photo=photo, hole=edit.hole & ~inner, pasted=inner, kind="semantic")

    def anonymize(self, *choices: Choice, threshold: float | None = None, grow: int | None = None) -> Edit:
        """Regenerate every person that the detector or the layout shows, and whatever else is chosen.

        Of the metadata only the colour profile and resolution are kept. Finding nobody is an error.
        """
        threshold = THRESHOLD if threshold is None else threshold
        if not 0 < threshold <= 1:
            raise InputError(f"the threshold is a score above 0 and up to 1, got {threshold}")
        layout, chosen = choose(self.layout, self.instances, choices) if choices else (self.layout, [])
        boxes, scores = self.editor.detector.detect(rgb(self.photo))
        boxes, scores = boxes[scores >= threshold], scores[scores >= threshold]
        boxed = box_mask(boxes, layout.ids.shape)
        persons = [instance.segment for instance in self.instances if instance.name == "person"]
        count = count_persons(boxes, scores)
        for segment in dict.fromkeys(persons + chosen):
            under = boxed[layout.ids == segment]
            count += int(np.count_nonzero(under) < len(under) / 2)
        if not count:
            raise InputError("found no person, so nothing was anonymised; lower the threshold or give a mask")
        hole = self._grown(boxed | layout.mask(persons + chosen), grow, SEAM)
        return replace(self._edit(hole, layout, count), photo=_erased(self.photo, hole))

    def _grown(self, mask: np.ndarray, grow: int | None, fraction: float) -> np.ndarray:
        if grow is not None and grow < 0:
            raise InputError(f"`grow` is a margin in pixels, and cannot be {grow}")
        return grow_hole(mask, margin_of(mask, fraction) if grow is None else grow)

    def _behind(self, layout: Panoptic, hole: np.ndarray, chosen: list[int], method: str) -> Panoptic:
        _check_rest(hole)
        if method == "plain":
            return layout.completed(hole, Panoptic.of(np.zeros(hole.shape, np.int32), {}), chosen)
        return layout.completed(hole, self.editor.predict_layout(self.photo, hole, method), chosen)

    def _edit(self, hole: np.ndarray, layout: Panoptic, count: int) -> Edit:
        _check_rest(hole)
        return Edit(self.editor, self.photo, self.restore, hole, layout, count)


def margin_of(mask: np.ndarray, fraction: float) -> int:
    """Convert `MARGIN` or `SEAM` to pixels, for an image of the size of the [H, W] `mask`."""
    return max(round(fraction * math.sqrt(mask.size)), 2)


def _visible(photo: Photo) -> np.ndarray | bool:
    return True if photo.alpha is None else photo.alpha > photo.white / 2


def _check_rest(hole: np.ndarray) -> None:
    if hole.all():
        raise InputError("this edit covers the whole photo, which leaves nothing to fill from")


def _erased(photo: Photo, hole: np.ndarray) -> Photo:
    """Erase what `hole` holds, its alpha included, and the metadata that may tell who, where or when."""
    blank = replace(photo, pixels=np.where(hole[..., None], photo.pixels.dtype.type(0), photo.pixels))
    if blank.alpha is not None:
        blank.alpha[:] = spread(blank.alpha, ~hole, hole)
    return replace(blank, info={key: photo.info[key] for key in (*COLOUR_KEYS, "dpi") if key in photo.info})
