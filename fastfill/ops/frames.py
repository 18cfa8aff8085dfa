"""The two ends of a generator, which work on colours at full resolution. Only CPUs have kernels, without gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfill.ops.primitive import primitive
from fastfill.ops.upfirdn import downsample2d, upfirdn2d, upsample2d

REACH = 8


def push_pull(known: Tensor, keep: Tensor, levels: int) -> Tensor:
    """Spread the colours of `known` (zero where `keep` is) into the hole through a pyramid; sides divide by 2^levels.

    Colours travel multiplied by their weight, which rides as a fourth channel, so that neither the hole nor the
    zero padding darkens them.
    """
    pyramid = [torch.cat([known, keep], 1)]
    for _ in range(levels):
        pyramid.append(downsample2d(pyramid[-1]))
    # At the top, every known colour reaches every place, and the nearer ones count for far more.
    decay = torch.arange(-REACH, REACH + 1, device=known.device).abs().mul(-1.5).exp()
    coarse = upfirdn2d(pyramid[-1], decay, padding=REACH) + 1e-6 * pyramid[-1].mean((2, 3), keepdim=True)
    coarse = coarse / coarse[:, 3:].clamp(min=1e-20)
    for level in pyramid[:0:-1]:
        level = level / level[:, 3:].clamp(min=0.25)  # a quarter of known pixels counts as fully known
        coarse = upsample2d(torch.addcmul(level, 1 - level[:, 3:], coarse))
    return torch.addcmul(known, (1 - keep) / coarse[:, 3:].clamp(min=1e-8), coarse[:, :3])


@primitive()
def prefill(image: Tensor, hole: Tensor, levels: int) -> Tensor:
    """[N, 4, H, W]: 0.5 - hole, then the image with a smooth first guess in its hole."""
    keep = 1 - hole
    return torch.cat([keep - 0.5, push_pull(image * keep, keep, levels)], 1)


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
    """The image with detail + coarse + guess in its hole. All three may overhang the bottom and the right.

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
