"""Editing images by their layouts, and automatic inpainting, which fills under a predicted layout."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastfill.errors import InputError
from fastfill.inpaint.editor.edits import Edit
from fastfill.inpaint.editor.models import Models
from fastfill.inpaint.editor.scene import Scene
from fastfill.inpaint.layouts import rgb
from fastfill.io.arrays import as_hole, as_photo
from fastfill.io.guides import Guide
from fastfill.io.images import Photo
from fastfill.io.masks import check_hole
from fastfill.io.panoptic import Panoptic


class Editor(Models):
    """Edits images by their layouts. It takes the arguments of `Models`, and threads may share it."""

    def open(self, image: Any, layout: Guide | None = None) -> Scene:
        """Open a PIL image, an array or a tensor for editing. It is segmented, unless its `layout` is given."""
        photo, restore = _as_photo(image)
        if layout is None:
            return Scene(self, photo, restore, self.segmenter.segment(rgb(photo)))
        if not isinstance(layout, Guide):
            raise InputError(f"the layout must be a fastfill.Guide, got {type(layout).__name__}")
        layout.check_size(photo.pixels.shape[:2])
        return Scene(self, photo, restore, Panoptic.from_guide(layout))

    def auto(self, image: Any, mask: Any, method: str | None = None) -> Edit:
        """Find the layout under `mask`, by default with "refill". `.fill(seed)` then fills the hole under it."""
        hole = as_hole(mask)
        photo, restore = _as_photo(image, hole)
        check_hole(hole, photo)
        layout = self.predict_layout(photo, hole, method or "refill")
        return Edit(self, photo, restore, hole, layout, kind="semantic")


def _as_photo(image: Any, hole: np.ndarray | None = None) -> tuple[Photo, Callable[[Photo], Any]]:
    if isinstance(image, Photo):
        return image, lambda photo: photo
    if hole is None:  # a hole's size tells an array's axes apart; without one, a short first axis holds the channels
        shape = tuple(getattr(image, "shape", ()))[-3:]
        hole = np.zeros(shape[1:] if len(shape) == 3 and shape[0] <= 4 < shape[2] else shape[:2], bool)
    return as_photo(image, hole)
