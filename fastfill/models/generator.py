"""The CM-GAN generator (arXiv 2203.11947) with a guide input (arXiv 2212.06310)."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastfill import ops
from fastfill.io.boxes import Box
from fastfill.models.blocks import CascadedBlock, FourierConv, cut
from fastfill.models.config import GeneratorConfig
from fastfill.models.layers import Conv, GuideEmbedding, Linear, unit_rms
from fastfill.ops import LRELU
from fastfill.ops.frames import composite, prefill

GRID = 4
"""The global code reads and writes a grid of this side, whatever the image's size."""


class Generator(nn.Module):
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
            *(Linear(config.latent, config.latent, act=LRELU, rate=0.01) for _ in range(config.mapping_layers))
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
        """A latent and noise for `n` images, on the generator's device."""
        latent = torch.randn(n, self.config.latent, generator=generator, device=generator.device)
        return latent, torch.randn(n, 2, height, width, generator=generator, device=generator.device)

    def forward(
        self, image: Tensor, hole: Tensor, guide: Tensor | None, latent: Tensor, noise: Tensor, box: Box | None = None
    ) -> Tensor:
        """Fill `image` [N, 3, H, W], in [-1, 1], where `hole` [N, 1, H, W] is 1. Any size will do.

        `guide` is uint8 [N, 3, H, W] (see `data.guides`); `latent` and `noise` are as `sample` gives them. A `box`
        that holds every image's hole gives the same result with less work.
        """
        config, (height, width) = self.config, image.shape[2:]
        x, missing = image, hole
        margin = [0, -width % config.multiple, 0, -height % config.multiple]
        if any(margin):
            x, missing, noise = (F.pad(t, margin, "replicate") for t in (x, missing, noise))
            guide = None if guide is None else F.pad(guide, margin, "replicate")
        if config.prefill:
            x = prefill(x, missing, config.multiple.bit_length() - 1)
        else:
            x = ops.cat([0.5 - missing, x * (1 - missing)])
        guess, skips = x[:, 1:] if config.prefill else None, self._encode(x, guide)
        boxes = self._boxes(box, skips)
        detail, coarse = self._decode(skips, latent, noise, boxes)
        left, top = boxes[-1].scaled(config.patch)[:2] if boxes[-1] else (0, 0)
        return composite(image, hole, detail, coarse, guess, config.patch, top, left)

    def _boxes(self, box: Box | None, skips: list[Tensor]) -> list[Box | None]:
        """What the spatial stream must cover at each scale, from the coarsest, to be right in `box`."""
        if box is None:
            return [None] * len(skips)
        boxes = [box.reduced(self.config.patch)]
        for skip in skips[:-1]:
            half = boxes.pop().grown(CascadedBlock.RIM, skip.shape[2:]).reduced(2)
            boxes += [half.scaled(2), half]
        return [Box(0, 0, skips[-1].shape[3], skips[-1].shape[2]), *boxes[-2::-1]]

    def _encode(self, x: Tensor, guide: Tensor | None) -> list[Tensor]:
        # The stem's first inputs are the pixels of a patch, which a strided convolution reads where they lie.
        patch, stem = self.config.patch, self.stem
        pixels, guided = stem.weight.split([4 * patch**2, self.embed.channels], 1)
        x = ops.conv2d(
            x,
            pixels.view(-1, 4, patch, patch),
            stride=patch,
            padding=0,
            weight_gain=stem.gain,
            bias=stem.bias,
            add=None if guide is None else ops.conv2d(self.embed(guide), guided, weight_gain=stem.gain),
            act=LRELU,
        )
        skips = []
        for level, block in enumerate(self.encoder):
            x = block(x)
            skips.append(x)
            if level < len(self.downs):
                x = self.downs[level](x)
        return skips

    def _decode(
        self, skips: list[Tensor], latent: Tensor, noise: Tensor, boxes: list[Box | None]
    ) -> tuple[Tensor, Tensor | None]:
        """The finest scale's RGB, in patches, and the sum of the others' at full resolution, in the last of `boxes`."""
        bottom = skips.pop()
        s = unit_rms(self.to_code(F.adaptive_avg_pool2d(bottom, GRID).flatten(1)))
        g = torch.cat([s, self.mapping(unit_rms(latent))], 1)
        # Channels-last, or a GPU gives each output position one thread for all images and channels.
        grids = [start(s).unflatten(1, (-1, GRID, GRID)).permute(0, 2, 3, 1).contiguous() for start in self.starts]
        streams = [bottom + F.interpolate(x.permute(0, 3, 1, 2), bottom.shape[2:], mode="bilinear") for x in grids]
        detail = rgb = None
        for block, (before, box) in zip(self.decoder, pairwise(boxes), strict=True):
            part = box.reduced(2).within(before) if box and before else None
            streams[1] = cut(streams[1], part)
            if detail is not None:
                rgb = ops.upsample2d(cut(detail if rgb is None else rgb + detail, part).contiguous())
            detail = block(streams, skips, g, noise, box).to(g.dtype)
        assert detail is not None
        return detail, rgb if rgb is None or self.config.patch == 1 else ops.upsample2d(rgb)
