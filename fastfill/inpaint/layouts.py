"""Predicting the layout inside a hole, and choosing the form in which a model is given it."""

import numpy as np

from fastfill.errors import InputError
from fastfill.inpaint.filling import fill_photo
from fastfill.inpaint.segmenters import Segmenter
from fastfill.io.images import Photo
from fastfill.io.panoptic import Panoptic
from fastfill.runtime import Runtime

METHODS = ("refill", "predict")


def choose_method(method: str | None, default: str, has_first_model: bool, others: tuple[str, ...] = ()) -> str:
    """Return one of `METHODS` or `others`. A first model implies "refill"."""
    method = method or ("refill" if has_first_model else default)
    if method not in METHODS + others:
        raise InputError(f"unknown method {method!r}; choose from {', '.join(METHODS + others)}")
    if method != "refill" and has_first_model:
        raise InputError(f"the method {method} makes no first fill, so it has no use for a first model")
    return method


def predict_layout(photo: Photo, hole: np.ndarray, segmenter: Segmenter, first_model: Runtime | None) -> Panoptic:
    """Predict the whole layout from the pixels outside the bool [H, W] `hole`.

    With a `first_model` its fill is segmented, which is the method "refill". Without one the method is "predict".
    """
    if first_model is None:
        return segmenter.segment(rgb(photo), hole)
    return segmenter.segment(rgb(fill_photo(first_model, photo, hole)[0]))


def layout_kind(model: Runtime, best: str = "semantic") -> str:
    """Return the form of a layout that the model was trained for, which is `best` if it takes both."""
    trained = model.config.guides
    if not (kinds := [kind for kind in ("panoptic", "semantic") if kind in trained]):
        raise InputError(f"this model was not trained for panoptic or semantic guides; it takes: {', '.join(trained)}")
    return best if best in kinds else kinds[0]


def rgb(photo: Photo) -> np.ndarray:
    """Convert to the uint8 [H, W, 3] that segmenters and detectors take."""
    flat = photo.eight_bit()
    if flat.mode == "CMYK":
        return np.array(flat.to_pil().convert("RGB"))
    return np.ascontiguousarray(flat.colour if flat.mode.startswith("RGB") else flat.colour.repeat(3, 2))
