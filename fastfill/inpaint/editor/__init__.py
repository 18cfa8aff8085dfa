"""The models that edits share, and automatic inpainting: a fill under a layout that nobody had to draw."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fastfill.errors import InputError
from fastfill.inpaint import Inpainter, load
from fastfill.inpaint.editor.persons import DETR, Detector, DetrDetector
from fastfill.inpaint.editor.scene import Edit, Scene, rgb
from fastfill.inpaint.segmenters import Segmenter, load_segmenter
from fastfill.io.arrays import as_hole, as_photo
from fastfill.io.guides import Guide
from fastfill.io.images import Photo
from fastfill.io.masks import check_hole
from fastfill.io.panoptic import Panoptic
from fastfill.processes import Lock

METHODS = ("refill", "predict")

Name = str | os.PathLike[str] | None


class Editor:
    """Edits photos by their layouts. Each model is given loaded or by name, and opens when it is first needed.

    `model` fills under a layout, and `first_model` makes the first fill of the method "refill". `segmenter` finds
    layouts, and `detector` the persons to anonymise. Threads may share an editor.
    """

    def __init__(
        self,
        model: Inpainter | Name = None,
        *,
        segmenter: Segmenter | Name = None,
        first_model: Inpainter | Name = None,
        detector: Detector | Name = None,
        device: str | torch.device | None = None,
    ) -> None:
        self._model, self._segmenter = _Lazy(model, device), _Lazy(segmenter, device)
        self._first_model = None if first_model is None else _Lazy(first_model, device)
        self._detector = _Lazy(detector or DETR, device)

    @property
    def model(self) -> Inpainter:
        return self._model.get(load)

    @property
    def first_model(self) -> Inpainter:
        return self.model if self._first_model is None else self._first_model.get(load)

    @property
    def segmenter(self) -> Segmenter:
        return self._segmenter.get(load_segmenter)

    @property
    def detector(self) -> Detector:
        return self._detector.get(DetrDetector)

    def open(self, image: Any, layout: Guide | None = None) -> Scene:
        """A photo to edit: a PIL image, an array or a tensor. It is segmented, unless its `layout` is given."""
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

    def predict_layout(self, photo: Photo, hole: np.ndarray, method: str | None = None) -> Panoptic:
        """The whole layout, from the pixels outside `hole`: "refill" segments a first fill, "predict" does without."""
        if self.choose_method(method, "predict") == "refill":
            return self.segmenter.segment(rgb(self.first_model.fill_photo(photo, hole)[0]))
        return self.segmenter.segment(rgb(photo), hole)

    def choose_method(self, method: str | None, default: str, others: tuple[str, ...] = ()) -> str:
        """One of `METHODS` or `others`. A first model implies "refill"."""
        method = method or ("refill" if self._first_model is not None else default)
        if method not in METHODS + others:
            raise InputError(f"unknown method {method!r}; choose from {', '.join(METHODS + others)}")
        if method != "refill" and self._first_model is not None:
            raise InputError(f"the method {method} makes no first fill, so it has no use for a first model")
        return method


class _Lazy:
    """A model, or its name until one thread has opened it."""

    def __init__(self, given: Any, device: str | torch.device | None) -> None:
        self._value, self._device, self._lock = given, device, Lock()

    def get(self, opener: Callable[..., Any]) -> Any:
        with self._lock:
            if self._value is None or isinstance(self._value, str | os.PathLike):
                self._value = opener(self._value, self._device)
            return self._value


def _as_photo(image: Any, hole: np.ndarray | None = None) -> tuple[Photo, Callable[[Photo], Any]]:
    if isinstance(image, Photo):
        return image, lambda photo: photo
    if hole is None:  # a hole's size tells an array's axes apart; without one, a short first axis holds the channels
        shape = tuple(getattr(image, "shape", ()))[-3:]
        hole = np.zeros(shape[1:] if len(shape) == 3 and shape[0] <= 4 < shape[2] else shape[:2], bool)
    return as_photo(image, hole)
