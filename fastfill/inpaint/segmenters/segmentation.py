"""The steps before and after the network that all segmenters share."""

from collections.abc import Mapping

import cv2
import numpy as np
import torch
from torch import Tensor

from fastfill.errors import InputError
from fastfill.io.guides import nearest
from fastfill.io.panoptic import Panoptic

MASK_SIDE = 640  # masks are drawn in at most this many pixels squared, and their ids enlarged from there


def check(pixels: np.ndarray, hole: np.ndarray | None) -> None:
    """Refuse arguments that `Segmenter.segment` does not take."""
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise InputError(f"a segmenter takes uint8 RGB pixels [H, W, 3], got {pixels.dtype} {list(pixels.shape)}")
    if hole is not None and (hole.dtype != bool or hole.shape != pixels.shape[:2]):
        raise InputError(f"the hole must be bool {list(pixels.shape[:2])}, got {hole.dtype} {list(hole.shape)}")


def network_input(pixels: np.ndarray, hole: np.ndarray | None, size: tuple[int, int]) -> tuple[Tensor, Tensor | None]:
    """Return the image [1, 3, h, w] in [-1, 1] at `size` = (h, w), and the hole [1, 1, h, w] if there is one.

    What the hole hides is blanked before resizing, and every pixel that a blank one reaches joins the hole.
    """
    method = cv2.INTER_AREA if size[0] <= pixels.shape[0] and size[1] <= pixels.shape[1] else cv2.INTER_LINEAR
    hidden = None
    if hole is not None and hole.any():
        pixels = pixels * ~hole[..., None]
        hidden = torch.from_numpy(cv2.resize(hole * np.uint8(255), size[::-1], interpolation=method) > 0)
    image = torch.from_numpy(cv2.resize(pixels, size[::-1], interpolation=method)).permute(2, 0, 1)
    return image[None] / 127.5 - 1, None if hidden is None else hidden[None, None].float()


def reduced(shape: tuple[int, ...], side: int = MASK_SIDE) -> tuple[int, int]:
    """Return the (h, w) of an image that is reduced to at most `side` pixels squared."""
    scale = min(1, side / (shape[0] * shape[1]) ** 0.5)
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def numbered(ids: np.ndarray, segments: Mapping[int, tuple[int, float]], shape: tuple[int, ...]) -> Panoptic:
    """Build a layout of size `shape`, with its segments numbered from 1.

    `ids` is [h, w], of 0 or more. `segments` is {id: (COCO category id, score)}, and any other id is void.
    """
    areas = np.bincount(ids.ravel())
    present = [segment for segment in np.flatnonzero(areas).tolist() if segment in segments]
    table = np.zeros(len(areas), np.int32)
    table[present] = np.arange(1, len(present) + 1)
    return Panoptic.of(
        nearest(table[ids], shape[0], shape[1]),
        {new: segments[old][0] for new, old in enumerate(present, 1)},
        {new: segments[old][1] for new, old in enumerate(present, 1)},
    )
