"""The generator's first guess at the hole. Only CPUs have a kernel for it, without gradients."""

import torch
from torch import Tensor

from fastfill.ops.primitive import primitive
from fastfill.ops.upfirdn import downsample2d, upfirdn2d, upsample2d

REACH = 8
"""The radius of the filter at the top of the pyramid. A wider one costs more; beyond it, the mean colour is used."""


def push_pull(known: Tensor, keep: Tensor, levels: int) -> Tensor:
    """Spread the colours of `known` (zero where `keep` is) into the hole through a pyramid; sides divide by 2^levels.

    Colours travel multiplied by their weight, which is a fourth channel, so that neither the hole nor the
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
    """Return [N, 4, H, W]: 0.5 - hole [N, 1, H, W], then image [N, 3, H, W] with a smooth guess in its hole."""
    keep = 1 - hole
    return torch.cat([keep - 0.5, push_pull(image * keep, keep, levels)], 1)
