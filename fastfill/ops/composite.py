"""The generator's last step. Only CPUs have a kernel for it, without gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfill.ops.primitive import primitive


@primitive()
def composite(
    image: Tensor,
    hole: Tensor,
    detail: Tensor,
    coarse: Tensor | None,
    guess: Tensor | None,
    patch: int,
    top: int,
    left: int,
) -> Tensor:
    """Return image [N, 3, H, W] with detail + coarse + guess in its hole. These may overhang at the bottom and right.

    Each position of `detail` holds a square of `patch` pixels. It and `coarse` start at (`top`, `left`).
    """
    fill = F.pixel_shuffle(detail.contiguous(), patch) if patch > 1 else detail
    if coarse is not None:
        fill = coarse + fill
    height, width = image.shape[2:]
    if top or left or fill.shape[2] < height or fill.shape[3] < width:
        fill = F.pad(fill, [left, width - left - fill.shape[3], top, height - top - fill.shape[2]])
    fill = fill[:, :, :height, :width]
    if guess is not None:
        fill = fill + guess[:, :, :height, :width]
    return torch.lerp(image * (1 - hole), fill.to(image.dtype), hole)
