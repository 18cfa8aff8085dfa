"""Inpainting thin gaps, with the network run only where they are.

A gap is covered with small tiles. These are packed side by side into sheets of a size that the network was trained at,
and the sheets run as a batch. A sheet holds tiles of one image only, so no image's fill depends on another's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch

from fastfill.errors import InputError
from fastfill.inpaint.filling import check_finite
from fastfill.runtime import Runtime

SHEET = 128  # px a side. On a CPU, tiles gave 15.2 scenes a second at 640x480, where whole frames gave 6.6.
GPU_BATCH = 32  # sheets; every batch is padded to this, so that one CUDA graph serves them all
CPU_BATCH = 8


class _Sheets(NamedTuple):
    pixels: np.ndarray  # uint8 [N, SHEET, SHEET, 4]: colour, and 1 in the gap
    latent: np.ndarray
    noise: np.ndarray


class SeamFiller:
    """Fills gaps that are about `width` pixels across."""

    def __init__(self, runtime: Runtime, width: int = 4) -> None:
        if "none" not in runtime.config.guides:
            raise InputError("seams are filled without a guide, and this model was trained only with guides")
        self.runtime = runtime
        self.tile = 32 if width <= 6 else 64 if width <= 16 else SHEET
        self.margin = self.tile // 8  # of context, on each side of the part of a tile that is used
        self.core = self.tile - 2 * self.margin
        self.on_gpu = runtime.on_gpu

    def __call__(
        self, images: Sequence[np.ndarray], gaps: Sequence[np.ndarray], streams: Sequence[np.random.Generator]
    ) -> None:
        """Fill each uint8 [H, W, 3] image in place where its bool gap is true, with noise from its own stream."""
        work = [
            (image, gap, corners, self._pack(image, gap, corners, random))
            for image, gap, random in zip(images, gaps, streams, strict=True)
            if (corners := cover(gap, self.core))
        ]
        # The CPU's kernels choose their method by the batch's size, and would round differently beside other images.
        for group in [work] if self.on_gpu and work else [[each] for each in work]:
            filled = self._run(_Sheets(*map(np.concatenate, zip(*(sheets for *_, sheets in group), strict=True))))
            for image, gap, corners, sheets in group:
                own, filled = np.split(filled, [len(sheets.pixels)])
                self._unpack(own, image, gap, corners)

    def _pack(
        self, image: np.ndarray, gap: np.ndarray, corners: list[tuple[int, int]], random: np.random.Generator
    ) -> _Sheets:
        tile, across = self.tile, SHEET // self.tile
        count = -(-len(corners) // across**2)
        pixels = cv2.cvtColor(image, cv2.COLOR_RGB2RGBA)
        pixels[..., 3] = gap
        pixels = cv2.copyMakeBorder(pixels, self.margin, tile, self.margin, tile, cv2.BORDER_REFLECT)
        tiles = np.stack([pixels[y : y + tile, x : x + tile] for y, x in np.resize(corners, (count * across**2, 2))])
        return _Sheets(
            tiles.reshape(count, across, across, tile, tile, 4).swapaxes(2, 3).reshape(count, SHEET, SHEET, 4),
            random.standard_normal((count, self.runtime.config.latent), np.float32),
            random.standard_normal((count, 2, SHEET, SHEET), np.float32),
        )

    def _unpack(self, sheets: np.ndarray, image: np.ndarray, gap: np.ndarray, corners: list[tuple[int, int]]) -> None:
        tile, across, margin = self.tile, SHEET // self.tile, self.margin
        tiles = sheets.reshape(-1, across, tile, across, tile, 3).swapaxes(2, 3).reshape(-1, tile, tile, 3)
        for (y, x), fill in zip(corners, tiles[:, margin:, margin:], strict=False):
            core = np.s_[y : y + self.core, x : x + self.core]
            height, width = gap[core].shape
            np.copyto(image[core], fill[:height, :width], where=gap[core][..., None])

    def _run(self, sheets: _Sheets) -> np.ndarray:
        """Run the network on the sheets, and return uint8 [N, SHEET, SHEET, 3]."""
        count, batch, results = len(sheets.pixels), GPU_BATCH if self.on_gpu else CPU_BATCH, []
        for start in range(0, count, batch):
            rows = np.arange(start, start + batch if self.on_gpu else min(start + batch, count)) % count
            pixels, latent, noise = (torch.from_numpy(each[rows]) for each in sheets)
            colour, hole = pixels.permute(0, 3, 1, 2).contiguous().float().split([3, 1], 1)
            fill = self.runtime((colour / 127.5 - 1) * (1 - hole), hole.contiguous(), None, latent, noise)
            check_finite(fill)
            results.append((fill * 127.5 + 128).clamp(0, 255).byte().permute(0, 2, 3, 1).numpy())
        return np.concatenate(results)[:count]


def cover(gap: np.ndarray, side: int) -> list[tuple[int, int]]:
    """Return the corners (y, x) of squares that between them cover `gap`, bool [H, W].

    Each starts at the top row that is left, and slides along it to where it takes in the most.
    """
    todo, corners, window = gap.copy(), [], np.ones(side, int)
    for y in np.flatnonzero(gap.any(1)).tolist():
        while todo[y, first := int(todo[y].argmax())]:
            left = max(first - side + 1, 0)
            gains = np.convolve(todo[y : y + side, left : first + side].sum(0), window)[side - 1 :]
            x = left + int(gains[: first - left + 1].argmax())
            todo[y : y + side, x : x + side] = False
            corners.append((y, x))
    return corners
