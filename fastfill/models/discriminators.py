"""The discriminators of arXiv 2212.06310, for a whole image or one object, and three for patches."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastfill import ops
from fastfill.models.layers import Conv, GuideEmbedding, Linear
from fastfill.ops import LINEAR, LRELU, Activation
from fastfill.ops.checks import no_autocast


class View(NamedTuple):
    """A discriminator's input."""

    image: Tensor  # [N, 3, H, W]
    masks: Tensor  # [N, 1, H, W], the hole; or [N, 2, H, W], the hole and the object
    guide: Tensor | None = None  # uint8 [N, 3, H, W]
    features: Sequence[Tensor] = ()  # a frozen backbone's features of `image`
    tokens: Sequence[Tensor] = ()  # maps of a frozen transformer's patch tokens

    def detach(self) -> "View":
        features, tokens = ([x.detach() for x in maps] for maps in (self.features, self.tokens))
        return self._replace(image=self.image.detach(), features=features, tokens=tokens)


class DiscriminatorOutput(NamedTuple):
    """A discriminator's output."""

    logits: list[Tensor]  # each [N, 1] for whole images, or [N, 1, h, w] for patches
    hidden: list[Tensor]  # maps for feature matching
    hinge: bool = False  # whether the logits are for the hinge loss, and not the non-saturating one


def _widths(size: int, first: int, max_width: int) -> tuple[list[int], int]:
    """Return the channels at each scale while `size` halves to between 4 and 7, and that last size."""
    halvings = size.bit_length() - 3
    return [min(first << i, max_width) for i in range(halvings + 1)], size >> halvings


class _Stem(nn.Module):
    def __init__(self, masks: int, embedding: int, width: int) -> None:
        super().__init__()
        self.embed = GuideEmbedding(embedding)
        self.conv = Conv(3 + masks + self.embed.channels, width, 1)

    def forward(self, image: Tensor, masks: Tensor, guide: Tensor) -> Tensor:
        return self.conv(ops.cat([image, masks - 0.5, self.embed(guide)]))


class _ResidualBlock(nn.Module):
    """(act(down(act(conv x))) + conv(downsample x)) / √2, with the √2 folded into both branches."""

    def __init__(self, cin: int, cout: int) -> None:
        super().__init__()
        self.conv = Conv(cin, cin, 3)
        self.down = Conv(cin, cout, 3, down=2, act=LRELU.scaled(math.sqrt(0.5)))
        self.skip = Conv(cin, cout, 1, down=2, act=LINEAR, bias=False, gain=math.sqrt(0.5))

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.conv(x), skip=self.skip(x))


def minibatch_stddev(x: Tensor) -> Tensor:
    """Append a channel to [N, C, H, W]: the mean std within groups of up to four samples.

    Groups are neighbours, so they stay the same when a batch is split into micro-batches or among ranks.
    """
    n, _, h, w = x.shape
    group = next(g for g in (4, 3, 2, 1) if n % g == 0)
    std = (x.unflatten(0, (-1, group)).var(1, correction=0) + 1e-8).sqrt().mean((1, 2, 3))
    return ops.cat([x, std.view(-1, 1, 1, 1).repeat(1, group, h, w).view(n, 1, h, w)])


class ResidualDiscriminator(nn.Module):
    """StyleGAN2's discriminator, for views of `size` pixels with `masks` mask channels."""

    def __init__(self, size: int, masks: int, width: int, max_width: int, embedding: int) -> None:
        super().__init__()
        widths, side = _widths(size, width, max_width)
        self.stem = _Stem(masks, embedding, widths[0])
        self.blocks = nn.Sequential(*(_ResidualBlock(*pair) for pair in pairwise(widths)))
        self.conv = Conv(widths[-1] + 1, widths[-1], 3)
        self.head = nn.Sequential(Linear(widths[-1] * side * side, max_width, act=LRELU), Linear(max_width, 1))

    def forward(self, view: View) -> DiscriminatorOutput:
        x = self.blocks(self.stem(view.image, view.masks, view.guide))
        with no_autocast(x):  # the std is a small difference of large values
            x = self.conv(minibatch_stddev(x.to(self.conv.weight.dtype)))
        return DiscriminatorOutput([self.head(x.flatten(1))], [])


class SemanticDiscriminator(nn.Module):
    """A trainable branch on the view at `size` pixels, joined with a frozen transformer's `token`-wide summary."""

    def __init__(self, size: int, masks: int, width: int, max_width: int, embedding: int, token: int) -> None:
        super().__init__()
        widths, side = _widths(size, width, max_width)
        self.size = size
        self.stem = _Stem(masks, embedding, widths[0])
        self.downs = nn.Sequential(*(Conv(*pair, 3, down=2) for pair in pairwise(widths)))
        self.summary = Linear(widths[-1] * side * side, max_width, act=LRELU)
        self.head = nn.Sequential(Linear(max_width + token, max_width, act=LRELU), Linear(max_width, 1))

    def forward(self, view: View) -> DiscriminatorOutput:
        image, masks, guide, (token,), _ = view
        assert guide is not None
        if image.shape[2] != self.size:
            image, masks = (F.adaptive_avg_pool2d(t, self.size) for t in (image, masks))
            guide = F.interpolate(guide, self.size, mode="nearest-exact")
        summary = self.summary(self.downs(self.stem(image, masks, guide)).flatten(1))
        return DiscriminatorOutput([self.head(torch.cat([summary, token], 1))], [])


class SpectralConv(nn.Module):
    """A convolution whose weight is divided by its largest singular value (arXiv 1802.05957).

    `power_iteration` tracks that value, once per optimiser step rather than per call, so that all forward passes of a
    step use the same weights.
    """

    def __init__(
        self, cin: int, cout: int, k: int, *, down: int = 1, stride: int = 1, act: Activation = LRELU, gain: float = 1
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(cout, cin, k, k))
        self.bias = nn.Parameter(torch.zeros(cout))
        self.left, self.right = nn.Buffer(torch.randn(cout)), nn.Buffer(torch.empty(cin * k * k))
        self.down, self.stride, self.act, self.gain = down, stride, act, gain
        for _ in range(15):
            self.power_iteration()

    @torch.no_grad()
    def power_iteration(self) -> None:
        """Update the estimates of the first singular vectors."""
        matrix = self.weight.flatten(1)
        F.normalize(self.left @ matrix, dim=0, out=self.right)
        F.normalize(matrix @ self.right, dim=0, out=self.left)

    def forward(self, x: Tensor) -> Tensor:
        with no_autocast(x):
            weight = self.weight / (self.left @ self.weight.flatten(1) @ self.right)
        return ops.conv2d(
            x, weight, down=self.down, stride=self.stride, weight_gain=self.gain, bias=self.bias, act=self.act
        )


class ProjectedDiscriminator(nn.Module):
    """A small head on each map of a frozen network (after arXiv 2111.01007); `channels` are the maps' widths."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.bodies = nn.ModuleList(SpectralConv(c, width, 3, gain=2) for c in channels)
        self.heads = nn.ModuleList(SpectralConv(width, 1, 1, act=LINEAR, gain=2) for _ in channels)

    def forward(self, view: View) -> DiscriminatorOutput:
        maps = [*view.features[: len(self.bodies) - len(view.tokens)], *view.tokens]
        hidden = [body(x) for body, x in zip(self.bodies, maps, strict=True)]
        return DiscriminatorOutput([head(x).float() for head, x in zip(self.heads, hidden, strict=True)], hidden)


class PatchDiscriminator(nn.Module):
    """Classifies patches of about 40 pixels from their colours alone."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            [
                SpectralConv(12, width, 3, gain=4),
                SpectralConv(width, 2 * width, 3, down=2, gain=2),
                SpectralConv(2 * width, 2 * width, 3, down=2, gain=2),
            ]
        )
        self.head = SpectralConv(2 * width, 1, 1, act=LINEAR, gain=2)

    def forward(self, view: View) -> DiscriminatorOutput:
        height, width = view.image.shape[2:]
        maps = [F.pixel_unshuffle(view.image[:, :, height % 2 :, width % 2 :], 2)]
        for layer in self.layers:
            maps.append(layer(maps[-1]))
        return DiscriminatorOutput([self.head(maps[-1]).float()], maps[2:])


class SNPatchDiscriminator(nn.Module):
    """DeepFill v2's SN-PatchGAN (arXiv 1806.03589): every channel of its last map is a logit."""

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = pairwise([4, width, 2 * width, *[4 * width] * 4])
        self.layers = nn.Sequential(*(SpectralConv(*pair, 5, stride=2, act=Activation(slope=0.2)) for pair in widths))
        for weight in (each for each in self.parameters() if each.ndim == 4):
            weight.detach().div_(math.sqrt(weight[0].numel()))  # the scale that the published learning rate is for

    def forward(self, view: View) -> DiscriminatorOutput:
        return DiscriminatorOutput([self.layers(ops.cat([view.image, view.masks])).float()], [], hinge=True)
