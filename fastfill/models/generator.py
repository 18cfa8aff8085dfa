"""The CM-GAN generator (arXiv 2203.11947) with a guide input (arXiv 2212.06310)."""

from itertools import pairwise
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastfill import ops
from fastfill.io.boxes import Box
from fastfill.models.blocks import CascadedBlock, FourierConv
from fastfill.models.config import GeneratorConfig
from fastfill.models.layers import Conv, GuideEmbedding, Linear, unit_rms
from fastfill.models.regions import Region, decoder_regions
from fastfill.ops import LRELU
from fastfill.ops.composite import composite
from fastfill.ops.prefill import prefill

GRID = 4
"""The global code reads and writes a grid of this side, whatever the image's size."""


class Generator(nn.Module):
    """Fills holes with an encoder of Fourier convolutions, a global code, and a decoder of cascaded modulation."""

    def __init__(self, config: GeneratorConfig) -> None:
        super().__init__()
        self.config = config
        widths, pixels = config.widths, config.patch**2
        bottom, code = widths[-1] * GRID * GRID, config.code + config.latent

        self.embed = GuideEmbedding(config.embedding, config.patch)
        self.stem = Conv(4 * pixels + self.embed.channels, widths[0], 1)
        self.encoder = nn.ModuleList(FourierConv(*pair) for pair in zip(widths, config.spectral, strict=True))
        self.downs = nn.ModuleList(Conv(fine, coarse, 3, down=2) for fine, coarse in pairwise(widths))
        self.to_code = Linear(bottom, config.code)
        self.mapping = nn.Sequential(
            *(Linear(config.latent, config.latent, act=LRELU, lr_multiplier=0.01) for _ in range(config.mapping_layers))
        )
        self.starts = nn.ModuleList(Linear(config.code, bottom, act=LRELU) for _ in range(2))
        blocks = [
            CascadedBlock(widths[i + 1], widths[i], code, 3 if i else 3 * pixels, last=i == 0)
            for i in reversed(range(len(widths) - 1))
        ]
        self.decoder = nn.ModuleList(blocks)
        if config.prefill:
            for block in blocks:
                nn.init.zeros_(block.to_rgb.weight)

    def sample(self, n: int, height: int, width: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Draw a latent [n, latent] and noise [n, 2, height, width], on the device of the random `generator`."""
        latent = torch.randn(n, self.config.latent, generator=generator, device=generator.device)
        return latent, torch.randn(n, 2, height, width, generator=generator, device=generator.device)

    def forward(
        self, image: Tensor, hole: Tensor, guide: Tensor | None, latent: Tensor, noise: Tensor, box: Box | None = None
    ) -> Tensor:
        """Fill `image` [N, 3, H, W], in [-1, 1], where `hole` [N, 1, H, W] is 1. Any size will do.

        `guide` is uint8 [N, 3, H, W] (see `io.guides`); `latent` and `noise` are as `sample` gives them. A `box`
        that holds every image's hole gives the same result with less work (see `regions.py`).
        """
        x, missing, multiple = image, hole, self.config.multiple
        margin = [0, -image.shape[3] % multiple, 0, -image.shape[2] % multiple]
        if any(margin):
            x, missing, noise = (F.pad(t, margin, "replicate") for t in (x, missing, noise))
            guide = None if guide is None else F.pad(guide, margin, "replicate")
        if self.config.prefill:
            x = prefill(x, missing, multiple.bit_length() - 1)
        else:
            x = ops.cat([0.5 - missing, x * (1 - missing)])
        guess = x[:, 1:] if self.config.prefill else None
        regions = decoder_regions(box, x.shape[2:], self.config)
        detail, coarse = self._predict(x, guide, latent, noise, regions)
        return composite(image, hole, detail, coarse, guess, self.config.patch, *regions[-1].corner)

    def _predict(
        self, x: Tensor, guide: Tensor | None, latent: Tensor, noise: Tensor, regions: list[Region]
    ) -> tuple[Tensor, Tensor | None]:
        """Return the finest scale's RGB, in patches, and the sum of the other scales' at full resolution."""
        *skips, bottom = self._encode(x, guide)
        s = unit_rms(self.to_code(F.adaptive_avg_pool2d(bottom, GRID).flatten(1)))
        g = torch.cat([s, self.mapping(unit_rms(latent))], 1)
        x, y = (bottom + _stretched(start(s), bottom.shape[2:]) for start in self.starts)
        detail = coarse = None
        for block, region in zip(cast("list[CascadedBlock]", self.decoder), regions, strict=True):
            if detail is not None:
                coarse = ops.upsample2d(region.crop_coarser(detail if coarse is None else coarse + detail).contiguous())
            first, second = block.scaled_noise(noise, skips[-1].shape[2:], region)
            x, y = block.upsample(x, y, skips.pop(), g, first, region)
            x, t = block.advance_global(x, g)
            a, b = block.affine(t, g, region)
            del t
            y, detail = block(y, a, b, g, second, region)
            del a, b
            detail = detail.to(g.dtype)
        assert detail is not None
        return detail, coarse if coarse is None or self.config.patch == 1 else ops.upsample2d(coarse)

    def _stem(self, x: Tensor, guide: Tensor | None) -> Tensor:
        # The stem's first inputs are the pixels of a patch, which a strided convolution reads where they lie.
        patch, stem = self.config.patch, self.stem
        pixels, guided = stem.weight.split([4 * patch**2, self.embed.channels], 1)
        return ops.conv2d(
            x,
            pixels.view(-1, 4, patch, patch),
            stride=patch,
            padding=0,
            weight_gain=stem.gain,
            bias=stem.bias,
            add=None if guide is None else ops.conv2d(self.embed(guide), guided, weight_gain=stem.gain),
            act=LRELU,
        )

    def _encode(self, x: Tensor, guide: Tensor | None) -> list[Tensor]:
        """Return the features of each scale, from the finest."""
        features = [self.encoder[0](self._stem(x, guide))]
        for level, down in enumerate(self.downs, 1):
            features.append(self.encoder[level](down(features[-1])))
        return features


def _stretched(code: Tensor, size: torch.Size) -> Tensor:
    """Resize the grid that a code [N, C * GRID * GRID] stands for to [N, C, *size]."""
    # Channels-last, or a GPU gives each output position one thread for all images and channels.
    grid = code.unflatten(1, (-1, GRID, GRID)).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    return F.interpolate(grid, size, mode="bilinear")
