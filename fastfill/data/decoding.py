"""Decoding a dataset's files to 8-bit RGB, without the metadata and bit depth that `io.images` keeps."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, JpegImagePlugin, UnidentifiedImageError

from fastfill.errors import InputError
from fastfill.io.images import check_size
from fastfill.io.orientation import Orientation


def read_pixels(path: Path) -> np.ndarray:
    """Decode an image file to upright uint8 [H, W, 3]."""
    return read_reduced(path, lambda height, width: 1)[0]


def read_reduced(path: Path, reduction: Callable[[int, int], int]) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the upright pixels, `reduction(H, W)` times smaller, and the full (H, W).

    A JPEG is decoded straight to the smaller size, which is much faster.
    """
    with path.open("rb") as file:  # given the path, Pillow scrambles a grey TIFF that is stored on its side
        try:
            image: Image.Image = Image.open(file)
        except UnidentifiedImageError as error:
            raise InputError("not an image") from error
        except Image.DecompressionBombError as error:
            raise InputError(str(error)) from error
        check_size(*image.size)
        (width, height), factor = image.size, reduction(image.height, image.width)
        jpeg = isinstance(image, JpegImagePlugin.JpegImageFile)  # a HEIC would give its thumbnail for a draft
        drafted = jpeg and factor > 1 and image.draft(None, (width // factor, height // factor))
        image.load()
        rgb = image
        if rgb.mode.startswith("I"):  # Pillow would clip 16-bit grey
            rgb = Image.fromarray((np.asarray(rgb) >> 8).astype(np.uint8))
        if rgb.mode != "RGB":
            rgb = rgb.convert("RGBA").convert("RGB")
        orientation = Orientation.of(image)
        pixels = orientation.upright(np.array(rgb))
        if drafted:
            return pixels, (width, height) if orientation.transpose else (height, width)
    return np.array(Image.fromarray(pixels).reduce(factor)) if factor > 1 else pixels, pixels.shape[:2]
