"""PIL images, arrays and tensors as photos and holes, and back."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from fastfill.data.holes import hole_in
from fastfill.data.photos import MODES, Photo, check_size
from fastfill.errors import InputError


def as_hole(mask: Any) -> np.ndarray:
    if isinstance(mask, Image.Image):
        return hole_in(Photo.from_pil(mask))
    array = _array(mask, "mask")
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 3 and (len(array) == 1 or len(array) <= 4 < array.shape[2]):
        array = np.moveaxis(array, 0, 2)
    if array.ndim not in (2, 3) or not array.size or np.atleast_3d(array).shape[2] not in MODES:
        raise InputError(f"the mask must be H x W, got shape {tuple(mask.shape)}")
    if array.dtype == bool and array.ndim == 2:
        return np.ascontiguousarray(array)
    if array.dtype.kind not in "buif" or not 0 <= array.min() <= array.max() < np.inf:
        raise InputError("the mask must hold finite numbers that are not negative, with 0 for what to keep")
    array = np.atleast_3d(array.view(np.uint8) if array.dtype == bool else array)
    return hole_in(Photo(array, MODES[array.shape[2]]))


def as_photo(image: Any, hole: np.ndarray) -> tuple[Photo, Callable[[Photo], Any]]:
    """The photo, and the function that turns a photo back into the kind, layout and dtype of `image`."""
    if isinstance(image, Image.Image):
        return Photo.from_pil(image), Photo.to_pil
    array = _array(image, "image")
    pixels = array[0] if array.ndim == 4 and len(array) == 1 else array
    planar = pixels.ndim == 3 and pixels.shape[:2] != hole.shape and len(pixels) <= 4
    pixels = np.moveaxis(pixels, 0, 2) if planar else pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or pixels.shape[2] not in MODES:
        raise InputError(f"the image must be one H x W x C or C x H x W picture, got shape {array.shape}")
    check_size(pixels.shape[1], pixels.shape[0])
    if pixels.dtype not in (np.uint8, np.uint16) and pixels.dtype.kind != "f":
        raise InputError(f"the image must be uint8, uint16 or floats from 0 to 1, got {pixels.dtype}")
    if pixels.dtype.kind == "f" and pixels.shape[:2] == hole.shape:
        in_range = (pixels >= -1e-3) & (pixels <= 1 + 1e-3)
        if not (in_range | hole[..., None]).all():
            raise InputError("an image of floats must hold values from 0 to 1")

    def restore(photo: Photo) -> Any:
        out = np.ascontiguousarray(np.moveaxis(photo.pixels, 2, 0) if planar else photo.pixels).reshape(array.shape)
        return torch.from_numpy(out).to(image.device, image.dtype) if isinstance(image, torch.Tensor) else out

    return Photo(pixels, MODES[pixels.shape[2]]), restore


def _array(value: Any, what: str) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if not isinstance(value, np.ndarray):
        raise InputError(f"the {what} must be a PIL image, a NumPy array or a tensor, got {type(value).__name__}")
    return value
