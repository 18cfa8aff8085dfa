"""DeepFill v2 (arXiv 1806.03589): gated convolutions, coarse to fine, with contextual attention (arXiv 1801.07892)."""

from collections.abc import Callable, Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastfill import ops
from fastfill.models.config import GatedConfig
from fastfill.ops.checks import no_autocast
from fastfill.ops.epilogue import sum_dtype

DILATIONS = (2, 4, 8, 16)
SHARPNESS = 10  # multiplies the attention's scores: higher copies one patch, and lower blends several


class PlainConv(nn.Module):
    """Convolves. It starts as an orthogonal centre tap (arXiv 1806.05393), so that a signal survives 34 layers."""

    def __init__(self, cin: int, cout: int, k: int = 3, stride: int = 1, dilation: int = 1, gain: float = 1) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(cout, cin, k, k)), nn.Parameter(torch.zeros(cout))
        self.stride, self.dilation = stride, dilation
        if not self.weight.is_meta:
            centre = nn.init.orthogonal_(torch.empty(cout, cin), gain * max(cout / cin, 1) ** 0.5)
            self.weight.detach()[:, :, k // 2, k // 2] = centre

    def forward(self, x: Tensor) -> Tensor:
        return ops.conv2d(x, self.weight, stride=self.stride, dilation=self.dilation, bias=self.bias)


class GatedConv(PlainConv):
    """Computes elu(a) * sigmoid(b), or with relu, where one convolution makes both a and b."""

    def __init__(self, cin: int, cout: int, k: int = 3, stride: int = 1, dilation: int = 1, elu: bool = True) -> None:
        super().__init__(cin, 2 * cout, k, stride, dilation, gain=2)  # a gate starts half open
        self.elu = elu

    def forward(self, x: Tensor) -> Tensor:
        return ops.gated(super().forward(x), elu=self.elu)


def _encoder(cin: int, c: int, halved: int, quartered: int, last_elu: bool = True) -> nn.Sequential:
    """Build the layers to 4c channels at a quarter of the size. The strided ones have `halved` and `quartered`."""
    return nn.Sequential(
        GatedConv(cin, c, 5),
        GatedConv(c, halved, stride=2),
        GatedConv(halved, 2 * c),
        GatedConv(2 * c, quartered, stride=2),
        GatedConv(quartered, 4 * c),
        GatedConv(4 * c, 4 * c, elu=last_elu),
    )


def _dilated(c: int) -> nn.Sequential:
    return nn.Sequential(*(GatedConv(4 * c, 4 * c, dilation=d) for d in DILATIONS))


def _decoder(cin: int, c: int) -> nn.Sequential:
    return nn.Sequential(
        GatedConv(cin, 4 * c),
        GatedConv(4 * c, 4 * c),
        nn.Upsample(scale_factor=2),
        GatedConv(4 * c, 2 * c),
        GatedConv(2 * c, 2 * c),
        nn.Upsample(scale_factor=2),
        GatedConv(2 * c, c),
        GatedConv(c, c // 2),
        PlainConv(c // 2, 3),
        nn.Tanh(),
    )


class GatedGenerator(nn.Module):
    """Fills holes with a coarse network, and refines that with a dilated branch and an attention branch."""

    def __init__(self, config: GatedConfig) -> None:
        super().__init__()
        self.config, c = config, config.width
        self.coarse = nn.Sequential(_encoder(5, c, 2 * c, 4 * c), _dilated(c), _decoder(4 * c, c))
        self.invent = nn.Sequential(_encoder(3, c, c, 2 * c), _dilated(c))
        self.describe = _encoder(3, c, c, 4 * c, last_elu=False)
        self.borrow = nn.Sequential(GatedConv(4 * c, 4 * c), GatedConv(4 * c, 4 * c))
        self.merge = _decoder(8 * c, c)

    def sample(self, n: int, height: int, width: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return zeros in the shapes of `Generator.sample`'s latent and noise."""
        zero = torch.zeros((), device=generator.device)
        return zero.expand(n, self.config.latent), zero.expand(n, 2, height, width)

    def forward(
        self,
        image: Tensor,
        hole: Tensor,
        guide: Tensor | None,
        latent: Tensor,
        noise: Tensor,
        on_stages: Callable[[Sequence[Tensor]], object] | None = None,
    ) -> Tensor:
        """Fill as `Generator.forward` does, ignoring guide, latent and noise. A callback `on_stages` gets `stages`."""
        stages = self.stages(image, hole)
        if on_stages:
            on_stages(stages)
        return torch.lerp(image * (1 - hole), stages[1], hole)

    def stages(self, image: Tensor, hole: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coarse and the refined image, each [N, 3, H, W], before compositing."""
        height, width = image.shape[2:]
        known = image * (1 - hole)
        margin = [0, -width % self.config.multiple, 0, -height % self.config.multiple]
        if any(margin):
            known, hole = (F.pad(t, margin, "replicate") for t in (known, hole))
        coarse = self.coarse(ops.cat([known, torch.ones_like(hole), hole])).to(known.dtype)
        draft = torch.lerp(known, coarse, hole)
        borrowed = self.borrow(contextual_attention(self.describe(draft), hole[:, :, ::4, ::4]))
        refined = self.merge(ops.cat([self.invent(draft), borrowed])).to(known.dtype)
        return coarse[:, :, :height, :width], refined[:, :, :height, :width]


def contextual_attention(x: Tensor, hole: Tensor) -> Tensor:
    """Rebuild x [N, C, 2h, 2w] from those of its own patches that lie outside `hole` [N, 1, 2h, 2w].

    It is written in slices and matrix products, which every ONNX runtime has.
    """
    h, w = x.shape[2] // 2, x.shape[3] // 2
    with no_autocast(x):  # a query is not normalised, so scores pass fp16's range
        wide = x.to(sum_dtype(x))
        queries = _patches(F.pad(wide[:, :, ::2, ::2], [1] * 4), 3)
        keys = queries * queries.square().sum(1, keepdim=True).clamp(min=1e-8).rsqrt()
        scores = _propagated(queries.mT @ keys)  # [N, query, key]
        scores = _transposed(_propagated(_transposed(scores, h, w)), w, h)
        free = 1 - F.max_pool2d(hole[:, :, ::2, ::2].to(wide.dtype), 3, 1, 1).flatten(2)
        # The tiny term keeps subnormal numbers out of the product below, which they would slow ten times.
        weights = (((SHARPNESS * free * scores).softmax(2) + 1e-20) * free).to(x.dtype)
    # A 4x4 patch at stride 2 is a 2x2 patch of 2x2 cells.
    values = _patches(F.pixel_unshuffle(F.pad(x, [1] * 4), 2), 2)
    corners = (values @ weights.mT).unflatten(2, (h, w)).chunk(4, 1)
    a, b, c, d = (F.pad(t, [j, 1 - j, i, 1 - i]) for t, (i, j) in zip(corners, product((0, 1), (0, 1)), strict=True))
    return F.pixel_shuffle(a + b + c + d, 2)[:, :, 1:-1, 1:-1] / 4


def _patches(x: Tensor, k: int) -> Tensor:
    """Return [N, k * k * C, positions]: every k x k patch, tap by tap."""
    h, w = x.shape[2] - k + 1, x.shape[3] - k + 1
    return torch.cat([x[:, :, i : i + h, j : j + w] for i in range(k) for j in range(k)], 1).flatten(2)


def _propagated(scores: Tensor) -> Tensor:
    """Add the scores of the previous and of the next query with the previous and the next key."""
    padded = F.pad(scores, [1] * 4)
    return padded[:, :-2, :-2] + scores + padded[:, 2:, 2:]


def _transposed(scores: Tensor, h: int, w: int) -> Tensor:
    """Return the same scores with both h x w grids listed column by column."""
    return scores.reshape(-1, h, w, h, w).permute(0, 2, 1, 4, 3).reshape(scores.shape)
