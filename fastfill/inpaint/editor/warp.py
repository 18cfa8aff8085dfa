"""The geometry of a move."""

import math

import cv2
import numpy as np

from fastfill.io.boxes import bounds


class Warp:
    """Shifts `by` (right, down) pixels, and scales about the centre of the box around the bool [H, W] `mask`."""

    def __init__(self, mask: np.ndarray, by: tuple[float, float], scale: float) -> None:
        box = bounds(mask)
        assert box is not None
        centre = np.array([box.x0 + box.x1 - 1, box.y0 + box.y1 - 1]) / 2
        self._matrix = np.c_[scale * np.eye(2), (1 - scale) * centre + np.round(np.array(by, float))]
        self._size, self._scale = mask.shape[::-1], scale

    def labels(self, ids: np.ndarray) -> np.ndarray:
        """Warp [H, W] segment ids. What comes from outside the image is 0."""
        moved = cv2.warpAffine(ids.astype(np.float32), self._matrix, self._size, flags=cv2.INTER_NEAREST)
        return moved.astype(np.int32)

    def pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Warp [H, W, C] pixels."""
        source = pixels.astype(np.float32) if pixels.dtype == np.float16 else pixels
        if self._scale < 1:  # or fine detail would alias
            source = cv2.GaussianBlur(source, (0, 0), 0.4 * math.sqrt(self._scale**-2 - 1))
        moved = cv2.warpAffine(source, self._matrix, self._size, borderMode=cv2.BORDER_REPLICATE)
        return moved.reshape(pixels.shape).astype(pixels.dtype, copy=False)
