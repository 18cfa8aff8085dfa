"""PIL images, arrays and tensors as photos and holes, and back."""

import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from PIL import Image

from fastfill.errors import InputError
from fastfill.io.images import MODES, Photo, check_size
from fastfill.io.mask_values import marked
from fastfill.io.masks import hole_in


def as_hole(mask: Any, image_shape: tuple[int, ...] = ()) -> np.ndarray:
    """Return the bool [H, W] hole of a mask or a stack of masks. `image_shape` tells which axis a stack runs along."""
    if isinstance(mask, Image.Image):
        return hole_in(Photo.from_pil(mask))
    array = _array(mask, "mask")
    if array.dtype == bool and array.ndim == 2 and array.size:
        return np.ascontiguousarray(array)
    if array.ndim == 4 and 1 in (*array.shape[:2], array.shape[3]):
        array = array.squeeze(next(axis for axis in (0, 1, 3) if array.shape[axis] == 1))
    if array.ndim == 3 and _stacked_first(array.shape, image_shape):
        array = np.moveaxis(array, 0, 2)
    if array.ndim not in (2, 3) or 0 in array.shape[:2]:
        raise InputError(f"the mask must be H x W, or a stack N x H x W, got shape {tuple(mask.shape)}")
    if array.dtype.kind not in "buif" or not 0 <= array.min(initial=0) <= array.max(initial=0) < np.inf:
        raise InputError("the mask must hold finite numbers that are not negative, with 0 for what to keep")
    if array.dtype == bool:
        return array.max(2, initial=False)
    if _is_image(array := np.atleast_3d(array)):
        return hole_in(Photo(array, MODES[array.shape[2]]))
    hole = np.zeros(array.shape[:2], bool)
    for index in range(array.shape[2]):
        hole |= marked(array[..., index : index + 1])
    return hole


def _stacked_first(shape: tuple[int, ...], image_shape: tuple[int, ...]) -> bool:
    """Whether a mask of three axes is N x H x W, and not H x W x N."""
    first, last = (sides in list(pairwise(image_shape)) for sides in (shape[1:], shape[:2]))
    return first if first != last else shape[0] == 1 or (shape[2] > 4 and shape[0] <= shape[2])


def _is_image(planes: np.ndarray) -> bool:
    """Whether [H, W, N] `planes` are the channels of one image, and not a mask for each of N instances."""
    count = planes.shape[2]
    if count in (1, 3) or count not in MODES:
        return count in MODES  # three planes mark the same pixels either way
    peak, colour = planes.max(), planes[..., :-1]
    if (planes.min((0, 1)) > peak / 2).any():  # no instance covers everything, but an opaque alpha does
        return True
    if ((colour > peak / 8) & (colour < 7 / 8 * peak)).mean() > 0.25:  # a cut-out of a photo
        return True
    if count == 4:
        return (colour == colour[..., :1]).all()
    return peak >= 255 and (planes[..., 1] == peak).mean() > 0.75  # grey, with a clear margin


def as_photo(image: Any, hole: np.ndarray) -> tuple[Photo, Callable[[Photo], Any]]:
    """Convert `image` to a `Photo`, and return it with the function that converts back to its type and shape."""
    if isinstance(image, Image.Image):
        return Photo.from_pil(image), Photo.to_pil
    array = _array(image, "image")
    pixels = array[0] if array.ndim == 4 and len(array) == 1 else array
    planar = pixels.ndim == 3 and pixels.shape[:2] != hole.shape and len(pixels) <= 4
    pixels = np.moveaxis(pixels, 0, 2) if planar else pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or pixels.shape[2] not in MODES:
        raise InputError(f"the image must be one H x W x C or C x H x W image, got shape {array.shape}")
    check_size(pixels.shape[1], pixels.shape[0])
    if pixels.dtype not in (np.uint8, np.uint16) and pixels.dtype.kind != "f":
        raise InputError(f"the image must be uint8, uint16 or floats from 0 to 1, got {pixels.dtype}")
    if pixels.dtype.kind == "f" and pixels.shape[:2] == hole.shape:
        in_range = (pixels >= -1e-3) & (pixels <= 1 + 1e-3)
        if not (in_range | hole[..., None]).all():
            raise InputError("an image of floats must hold values from 0 to 1")

    def restore(photo: Photo) -> Any:
        out = np.ascontiguousarray(np.moveaxis(photo.pixels, 2, 0) if planar else photo.pixels).reshape(array.shape)
        return image.new_tensor(out) if _is_tensor(image) else out

    return Photo(pixels, MODES[pixels.shape[2]]), restore


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _array(value: Any, what: str) -> np.ndarray:
    if _is_tensor(value):
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)
    if not isinstance(value, np.ndarray):
        raise InputError(f"the {what} must be a PIL image, a NumPy array or a tensor, got {type(value).__name__}")
    return value
