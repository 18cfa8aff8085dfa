"""Layers with an equalised learning rate: weights are stored at unit variance and scaled where they are used."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastfill import ops
from fastfill.io.categories import NAMES
from fastfill.kernels.arguments import Weights
from fastfill.ops import LINEAR, LRELU, Activation
from fastfill.ops.checks import no_autocast
from fastfill.ops.linear import linear


def _normal(*shape: int, std: float = 1) -> nn.Parameter:
    """Draw a weight, except on the meta device, where models are loaded and drawing would import the compiler."""
    weight = torch.empty(shape)
    return nn.Parameter(weight if weight.is_meta else weight.normal_(0, std))


class Linear(nn.Module):
    """Computes act(x @ weight.T + bias) for x [N, cin]. `lr_multiplier` scales the layer's learning rate."""

    def __init__(
        self, cin: int, cout: int, *, act: Activation = LINEAR, bias_init: float = 0, lr_multiplier: float = 1
    ) -> None:
        super().__init__()
        self.weight = _normal(cout, cin, std=1 / lr_multiplier)
        self.bias = nn.Parameter(torch.full((cout,), bias_init / lr_multiplier))
        self.act, self.lr_multiplier, self.gain = act, lr_multiplier, lr_multiplier / math.sqrt(cin)

    def forward(self, x: Tensor) -> Tensor:
        # Codes and styles keep the weights' precision under autocast.
        with no_autocast(x):
            return linear(x.to(self.weight.dtype), self.weight, self.gain, self.bias, self.lr_multiplier, self.act)


class Conv(nn.Module):
    """Computes skip + act(gain * conv(x) + bias + add), at the same size or, with `down=2`, half of it."""

    def __init__(
        self, cin: int, cout: int, k: int, *, down: int = 1, act: Activation = LRELU, bias: bool = True, gain: float = 1
    ) -> None:
        super().__init__()
        self.weight = _normal(cout, cin, k, k)
        self.bias = nn.Parameter(torch.zeros(cout)) if bias else None
        self.act, self.down, self.gain = act, down, gain / math.sqrt(cin * k * k)

    @property
    def weights(self) -> Weights:
        """Return the parameters of a layer with a bias, for an op that runs it together with another."""
        bias = self.bias
        assert bias is not None
        return Weights(self.weight, self.gain, bias)

    def forward(self, x: Tensor, add: Tensor | None = None, skip: Tensor | None = None) -> Tensor:
        return ops.conv2d(
            x, self.weight, down=self.down, weight_gain=self.gain, bias=self.bias, add=add, act=self.act, skip=skip
        )


class ModulatedConv(nn.Module):
    """Computes StyleGAN2's layer, skip + act(d * conv(style(g) * x) + noise + bias), from the code g [N, code].

    Without an activation it is not demodulated: d is 1.
    """

    def __init__(self, cin: int, cout: int, k: int, code: int, *, up: int = 1, act: Activation = LRELU) -> None:
        super().__init__()
        self.style = Linear(code, cin, bias_init=1)
        self.weight = _normal(cout, cin, k, k)
        self.bias = nn.Parameter(torch.zeros(cout))
        self.act, self.up, self.gain = act, up, 1 / math.sqrt(cin * k * k)

    def forward(self, x: Tensor, g: Tensor, noise: Tensor | None = None, skip: Tensor | None = None) -> Tensor:
        return ops.conv2d(
            x,
            self.weight,
            up=self.up,
            weight_gain=self.gain,
            styles=self.style(g),
            demodulate=self.act != LINEAR,
            noise=noise,
            bias=self.bias,
            act=self.act,
            skip=skip,
        )


class GuideEmbedding(nn.Module):
    """Embeds a guide, uint8 [N, 3, H, W], as `width` channels for its class and one for each kind of line.

    With `patch=2` the result is half the size, and keeps each pixel's lines as channels. Whatever is not given
    becomes zeros.
    """

    def __init__(self, width: int, patch: int = 1) -> None:
        super().__init__()
        self.table = _normal(len(NAMES), width)
        self.patch = patch
        self.channels = width + 2 * patch * patch

    def forward(self, guide: Tensor) -> Tensor:
        classes = F.embedding(guide[:, 0, :: self.patch, :: self.patch].int(), F.pad(self.table, [0, 0, 1, 0]))
        lines = F.pixel_unshuffle(guide[:, 1:], self.patch).to(classes.dtype)
        # 0, 1, 2 (not given, no line, line) become 0, -0.25, 2: lines are rare, so this is roughly centred.
        return ops.cat([classes.permute(0, 3, 1, 2), lines * (1.25 * lines - 1.5)])


def unit_rms(x: Tensor) -> Tensor:
    """Scale each row of x [N, C] to a root mean square of 1."""
    return x * (x.square().mean(1, keepdim=True) + 1e-8).rsqrt()
