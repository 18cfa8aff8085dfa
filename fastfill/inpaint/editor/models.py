"""The models that edits use, each of which opens when it is first needed."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fastfill.inpaint import Inpainter, load
from fastfill.inpaint.editor.persons import DETR, Detector, DetrDetector
from fastfill.inpaint.layouts import choose_method, predict_layout
from fastfill.inpaint.segmenters import Segmenter, load_segmenter
from fastfill.io.images import Photo
from fastfill.io.panoptic import Panoptic
from fastfill.processes import Lock

Name = str | os.PathLike[str] | None


class Models:
    """Holds an editor's models. Each is given loaded or by name.

    `model` fills under a layout, and `first_model` makes the first fill of the method "refill". `segmenter` finds
    layouts, and `detector` the persons to anonymise.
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

    def predict_layout(self, photo: Photo, hole: np.ndarray, method: str | None = None) -> Panoptic:
        """Predict the whole layout from the pixels outside the bool [H, W] `hole`, by default with "predict"."""
        refill = self.choose_method(method, "predict") == "refill"
        return predict_layout(photo, hole, self.segmenter, self.first_model.runtime if refill else None)

    def choose_method(self, method: str | None, default: str, others: tuple[str, ...] = ()) -> str:
        """Check or choose the method, as `layouts.choose_method` does."""
        return choose_method(method, default, self._first_model is not None, others)


class _Lazy:
    """A model, or its name until one thread has opened it."""

    def __init__(self, given: Any, device: str | torch.device | None) -> None:
        self._value, self._device, self._lock = given, device, Lock()

    def get(self, opener: Callable[..., Any]) -> Any:
        with self._lock:
            if self._value is None or isinstance(self._value, str | os.PathLike):
                self._value = opener(self._value, self._device)
            return self._value
