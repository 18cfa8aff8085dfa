"""EXIF orientation."""

from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from fastfill.io.metadata import read_exif

_STEPS = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}


class Orientation(NamedTuple):
    """What brings stored pixels upright: a transposition or none, and then a step of 1 or -1 along each axis."""

    transpose: int = 0
    rows: int = 1
    columns: int = 1

    @classmethod
    def of(cls, image: Image.Image) -> "Orientation":
        return cls(*_STEPS.get(read_exif(image).get(ExifTags.Base.Orientation, 1), ()))

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        """Turn [H, W, ...] `pixels` as a viewer shows them."""
        return np.ascontiguousarray(
            (pixels.swapaxes(0, 1) if self.transpose else pixels)[:: self.rows, :: self.columns]
        )
