"""The images on which exports are checked and timed."""

import base64
import io
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from fastfill.io.categories import NAMES
from fastfill.io.guides import LINE, NO_LINE
from fastfill.runtime.exported import Feed

PHOTO = Path(__file__).with_name("sample.jpg")  # examples/photo.jpg (SpaceX, public domain), reduced


def photo(height: int, width: int) -> np.ndarray:
    """Return the sample image as uint8 [H, W, 3]."""
    with Image.open(PHOTO) as image:
        return np.array(image.resize((width, height)))


def mask(height: int, width: int) -> np.ndarray:
    """Return uint8 [H, W]: an off-centre ellipse that covers 12% of the image."""
    plane = np.zeros((height, width), np.uint8)
    return cv2.ellipse(plane, (width * 3 // 5, height // 2), (width // 6, height * 23 // 100), 0, 0, 360, (255,), -1)


def feed(shape: tuple[int, ...], latent: int, flat: int | None = None, guided: bool = False) -> Feed:
    """Return an export's inputs of `shape` = (batch, height, width), with the sample image or one `flat` level."""
    batch, height, width = shape
    random, pixels = np.random.default_rng(0), photo(height, width)
    guide = np.zeros((3, height, width), np.uint8)
    if guided:
        guide[0] = pixels[..., 2] // 32 * (len(NAMES) // 8)
        guide[1:] = [np.where(cv2.Canny(pixels, level, 2 * level), LINE, NO_LINE) for level in (150, 50)]
    image = np.float32(pixels) if flat is None else np.full(pixels.shape, flat, np.float32)
    shared = {"image": image, "mask": mask(height, width), "guide": guide}
    return {name: np.stack([plane] * batch) for name, plane in shared.items()} | {
        "latent": random.standard_normal((batch, latent), np.float32),
        "noise": random.standard_normal((batch, 2, height, width), np.float32),
    }


def as_text(pixels: np.ndarray) -> str:
    """Encode pixels as a PNG file in base64."""
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
