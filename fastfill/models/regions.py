"""The part of each decoder scale that matters for a hole. On a CPU the rest is skipped, with the same result.

Only the spatial stream is cropped. The global stream stays whole, because demodulation sums over all of its styles.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fastfill.io.boxes import Box
from fastfill.models.config import GeneratorConfig

RIM = 3
"""A block's result is wrong this near to a cut: two pixels from its upsampling, and one from its 3x3 convolution."""


class Region(NamedTuple):
    """Describes what the spatial stream covers at one scale. The default covers everything."""

    box: Box | None = None
    source: Box | None = None
    """The part of the coarser scale's region that is upsampled to `box`."""
    corner: tuple[int, int] = (0, 0)
    """The top and the left of `box`, in the image's pixels."""

    def crop(self, x: Tensor) -> Tensor:
        """Return this region of x [N, C, H, W], a whole map of this scale."""
        return _crop(x, self.box)

    def crop_coarser(self, x: Tensor) -> Tensor:
        """Return the part of x [N, C, H, W], which covers the coarser scale's region, that lies under this one."""
        return _crop(x, self.source)


def decoder_regions(box: Box | None, shape: Sequence[int], config: GeneratorConfig) -> list[Region]:
    """Return each decoder block's region, from the coarsest, for a result that is right in `box` of a padded image."""
    strides = [config.patch << level for level in range(len(config.widths) - 1)]
    if box is None:
        return [Region()] * len(strides)
    needed, sources = box.reduced(config.patch), []
    for stride in strides:
        needed = needed.grown(RIM, (shape[0] // stride, shape[1] // stride)).reduced(2)
        sources.append(needed)
    regions: list[Region] = []
    for source, stride in zip(reversed(sources), reversed(strides), strict=True):
        box, coarser = source.scaled(2), regions[-1].box if regions else None
        regions.append(Region(box, source.within(coarser) if coarser else source, (box.y0 * stride, box.x0 * stride)))
    return regions


def _crop(x: Tensor, box: Box | None) -> Tensor:
    return x if box is None else x[:, :, box.y0 : box.y1, box.x0 : box.x1]
