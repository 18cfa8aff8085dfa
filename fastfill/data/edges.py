"""Canny edges for a batch, in integer arithmetic, so that every device and batch size finds the same ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfill.data.random_masks import grow

_BLUR = (1, 2, 7, 17, 31, 45, 50, 45, 31, 17, 7, 2, 1)  # a Gaussian of sigma 2, summing to 256
_WHITE = 255 * 16  # after blurring
_LOW, _HIGH = 0.1, 0.2  # Sobel magnitudes of an image in [0, 1]


def canny(images: Tensor) -> Tensor:
    """Find the edges of uint8 [N, H, W, 3] images, as bool [N, H, W]."""
    red, green, blue = images.permute(3, 0, 1, 2).int().contiguous()
    grey = F.pad(77 * red + 150 * green + 29 * blue, (7, 7, 7, 7), mode="replicate")
    grey = _filter(_filter(grey, _BLUR, 1) >> 8, _BLUR, 2) >> 12
    dx = _filter(grey[:, :, 2:] - grey[:, :, :-2], (1, 2, 1), 1)
    dy = _filter(grey[:, 2:] - grey[:, :-2], (1, 2, 1), 2)
    strength = dx * dx + dy * dy

    height, width = strength.shape[1:]
    padded = F.pad(strength, (1, 1, 1, 1))

    def peak(y: int, x: int) -> Tensor:
        before, after = (padded[:, 1 + s * y :, 1 + s * x :][:, :height, :width] for s in (-1, 1))
        return (strength > before) & (strength >= after)

    across, down = dy.abs() * 70 <= dx.abs() * 29, dx.abs() * 70 < dy.abs() * 29  # 29 / 70 is tan 22.5 degrees
    falling = (dx ^ dy) >= 0
    diagonal = ~(across | down) & ((falling & peak(1, 1)) | (~falling & peak(1, -1)))
    weak = ((across & peak(0, 1)) | (down & peak(1, 0)) | diagonal) & (strength > int((_LOW * _WHITE) ** 2))
    return _connected(weak & (strength > int((_HIGH * _WHITE) ** 2)), weak)


def _filter(x: Tensor, taps: tuple[int, ...], axis: int) -> Tensor:
    length = x.shape[axis] - len(taps) + 1
    total = x.narrow(axis, 0, length) * taps[0]
    for offset, tap in enumerate(taps[1:], 1):
        total.add_(x.narrow(axis, offset, length), alpha=tap)
    return total


def _connected(seeds: Tensor, within: Tensor) -> Tensor:
    """Return the pixels of `within` that a chain of 8-neighbours joins to a seed."""
    while True:
        before = seeds
        for _ in range(8):
            seeds = grow(seeds, square=True) & within
        if torch.equal(seeds, before):
            return seeds
