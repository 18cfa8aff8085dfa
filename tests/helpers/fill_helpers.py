"""Small models and images for the tests of filling."""

import functools
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

from fastfill.inpaint import Inpainter
from fastfill.models.config import GeneratorConfig
from fastfill.models.generator import Generator
from fastfill.runtime.pytorch import TorchRuntime


def small_config(size=32, **changes):
    return GeneratorConfig(size, (8, 8, 8), (4, 4, 4), code=8, latent=4, mapping_layers=1, embedding=2, **changes)


@functools.cache
def small_model():
    """A real generator with random weights, whose output depends on every input."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Inpainter(TorchRuntime(Generator(small_config()), "cpu"))


class Smooth:
    """A runtime that fills with a wide blur of what is known, and keeps what it was given."""

    on_gpu = False

    def __init__(self, size=32, **changes):
        self.config, self.calls = small_config(size, **changes), []

    def __call__(self, image, hole, guide, latent, noise):
        self.calls.append((image, hole, guide))
        keep = 1 - hole[0, 0].numpy()
        channels = [*(image[0].numpy() * keep), keep]
        blurred = np.stack([cv2.GaussianBlur(channel, (0, 0), self.config.size / 8) for channel in channels])
        return torch.lerp(image, torch.from_numpy(blurred[:3] / np.maximum(blurred[3], 1e-20)), hole)


def noise(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def box(shape, y0, y1, x0, x1):
    hole = np.zeros(shape[:2], bool)
    hole[y0:y1, x0:x1] = True
    return hole


PHOTO, HOLE = noise(40, 56, 3), box((40, 56), 10, 18, 20, 30)


def put(path, pixels=PHOTO, **options):
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
