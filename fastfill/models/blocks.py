"""CM-GAN's building blocks."""

import math

import torch
from torch import Tensor, nn

from fastfill import ops
from fastfill.io.boxes import Box
from fastfill.models.layers import Conv, Linear, ModulatedConv
from fastfill.ops import LINEAR, LRELU
from fastfill.ops.checks import autocast, no_autocast
from fastfill.ops.composed import convolve_centred, convolve_pair

HALF = math.sqrt(0.5)


def cut(x: Tensor, box: Box | None) -> Tensor:
    return x if box is None else x[:, :, box.y0 : box.y1, box.x0 : box.x1]


class FourierConv(nn.Module):
    """Fast Fourier convolution: the last `spectral` channels see the whole image through its spectrum."""

    def __init__(self, width: int, spectral: int) -> None:
        super().__init__()
        self.split, half = width - spectral, spectral // 2
        self.local = Conv(width, self.split, 3)
        self.local_to_global = Conv(self.split, spectral, 3, gain=HALF)
        self.reduce = Conv(spectral, half, 1)
        self.mix = Conv(2 * half, 2 * half, 1)
        self.expand = Conv(half, spectral, 1, act=LINEAR, bias=False, gain=HALF * HALF)

    def forward(self, x: Tensor) -> Tensor:
        x = autocast(x)
        near, far = x.split([self.split, x.shape[1] - self.split], 1)
        a, b = self.local, self.local_to_global
        return convolve_pair(
            x, a.weight, a.gain, a.bias, None, near, b.weight, b.gain, b.bias, self._spectral(far), *LRELU
        )

    def _spectral(self, x: Tensor) -> Tensor:
        t = self.reduce(x)
        # The constant term grows with the image's side, so the spectrum stays in the weights' precision.
        with no_autocast(x):
            spectrum = ops.rfft2(t.to(self.mix.weight.dtype))
            u = ops.irfft2(self.mix(spectrum, skip=spectrum), t.shape[3])  # the skip adds t, without a pass of its own
        return self.expand(u.to(t.dtype))


class AffineParameters(nn.Module):
    """The affine parameter network: a map of styles A and a map of biases B from the global stream."""

    def __init__(self, width: int, code: int) -> None:
        super().__init__()
        self.first = Conv(width, width, 1)
        self.wide = Conv(width, width, 3, gain=HALF)
        self.narrow = Conv(width, width, 1, bias=False, gain=HALF)
        self.style = Linear(code, width, bias_init=1)
        self.to_styles = Conv(width, width, 1, act=LINEAR, bias=False)
        self.to_biases = Conv(width, width, 1, act=LINEAR)
        nn.init.zeros_(self.to_styles.weight)
        nn.init.zeros_(self.to_biases.weight)

    def hidden(self, x: Tensor) -> Tensor:
        wide, narrow = self.wide, self.narrow
        return convolve_centred(self.first(x), wide.weight, wide.gain, narrow.weight, narrow.gain, wide.bias, *LRELU)

    def forward(self, t: Tensor, g: Tensor, box: Box | None) -> tuple[Tensor, Tensor]:
        """From `hidden`'s result, A and the part of B in `box`."""
        biases = self.to_biases(cut(t, box))
        return ops.conv2d(t, self.to_styles.weight, weight_gain=self.to_styles.gain, bias=self.style(g)), biases


class CascadedBlock(nn.Module):
    """One scale of the decoder: the global block, whose features then modulate the spatial block."""

    RIM = 3
    """Two pixels for the spatial block's upsampling, and one for its 3x3 convolution."""

    def __init__(self, cin: int, width: int, code: int, colours: int, *, last: bool) -> None:
        super().__init__()
        self.global_up = ModulatedConv(cin, width, 3, code, up=2)
        self.global_conv = None if last else ModulatedConv(width, width, 3, code)
        self.affine = AffineParameters(width, code)
        self.spatial_up = ModulatedConv(cin, width, 3, code, up=2)
        self.spatial_conv = Conv(width, width, 3, bias=False)
        self.noise_strength = nn.Parameter(torch.zeros(2, 1, 1))
        self.to_rgb = ModulatedConv(width, colours, 1, code, act=LINEAR)

    def forward(self, streams: list[Tensor], skips: list[Tensor], g: Tensor, noise: Tensor, box: Box | None) -> Tensor:
        """Advance `streams` (global, spatial) by one scale, using up the last of `skips`; return this scale's RGB.

        With a `box`, the spatial stream and the RGB cover only that, and are wrong within `RIM` of where it cuts the
        frame. The global stream is always whole, because demodulation sums over all of A.

        Tensors come in lists that are emptied, and names are reused, so that each is freed after its last use.
        """
        height, width = skips[-1].shape[2:]
        first, second = (cut(noise[:, :, :height, :width], box) * self.noise_strength).split(1, 1)
        y = self.spatial_up(streams.pop(), g, noise=first, skip=cut(skips[-1], box))
        x = self.global_up(streams.pop(), g, skip=skips.pop())
        if self.global_conv is not None:
            streams.append(self.global_conv(x, g))
        x = self.affine.hidden(x)
        x, biases = self.affine(x, g, box)
        conv = self.spatial_conv
        y = ops.conv2d(
            y, conv.weight, weight_gain=conv.gain, styles=cut(x, box), demodulate=x, noise=second, add=biases, act=LRELU
        )
        streams.append(y)
        return self.to_rgb(y, g)
