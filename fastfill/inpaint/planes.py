"""Filters on float32 [H, W, C] pictures of which only a part is known."""

import cv2
import numpy as np

TINY = 1e-6


def resize(x: np.ndarray, shape: tuple[int, ...], how: int | None = None) -> np.ndarray:
    """To `shape` = (h, w): by default averaging when that is smaller, and bicubic when it is larger."""
    if x.shape[:2] == shape[:2]:
        return x
    how = how or (cv2.INTER_AREA if shape[0] * shape[1] < x.shape[0] * x.shape[1] else cv2.INTER_CUBIC)
    return cv2.resize(x, (shape[1], shape[0]), interpolation=how).reshape(shape[0], shape[1], -1)


def blur(x: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(x, (0, 0), sigma, borderType=cv2.BORDER_REFLECT).reshape(x.shape)


def spread(weighted: np.ndarray, weight: np.ndarray, sigma: float, floor: float = TINY) -> np.ndarray:
    """The local mean of values given times their weights. It fades to zero where the weight falls under `floor`."""
    return blur(weighted, sigma) / np.maximum(blur(weight, sigma), floor)


class Known:
    """A crop's known pixels. The others are dropped here, before any filter could spread them."""

    def __init__(self, pixels: np.ndarray, known: np.ndarray, white: int) -> None:
        self.colour = np.multiply(pixels, np.float32(1 / white), dtype=np.float32, order="C")
        """From 0 to 1, and 0 where unknown."""
        np.copyto(self.colour, 0, where=~known[..., None])
        self.weight = known[..., None].astype(np.float32)

    def reduced(self, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """The mean known colour under each pixel of a smaller picture, and which of them are known well enough."""
        colour, weight = resize(self.colour, shape), resize(self.weight, shape)
        return colour / np.maximum(weight, TINY), weight[..., 0] > weight.max() / 2
