"""CM-GAN's building blocks."""

import math

import torch
from torch import Tensor, nn

from fastfill import ops
from fastfill.models.layers import Conv, Linear, ModulatedConv
from fastfill.models.regions import Region
from fastfill.ops import LINEAR, LRELU
from fastfill.ops.checks import autocast, no_autocast
from fastfill.ops.conv_centred import convolve_centred
from fastfill.ops.conv_pair import convolve_pair

SQRT_HALF = math.sqrt(0.5)
"""The gain that keeps a sum of two branches at unit variance."""


class FourierConv(nn.Module):
    """Computes a fast Fourier convolution, whose last `spectral` channels see the whole image through its spectrum.

    cat[x_local, x_global] = x
    y = lrelu(cat[local(x), local_to_global(x_local) + expand(t + irfft(mix(rfft(t))))]), where t = reduce(x_global)
    """

    def __init__(self, width: int, spectral: int) -> None:
        super().__init__()
        self.split, half = width - spectral, spectral // 2
        self.local = Conv(width, self.split, 3)
        self.local_to_global = Conv(self.split, spectral, 3, gain=SQRT_HALF)
        self.reduce = Conv(spectral, half, 1)
        self.mix = Conv(2 * half, 2 * half, 1)
        self.expand = Conv(half, spectral, 1, act=LINEAR, bias=False, gain=SQRT_HALF * SQRT_HALF)

    def forward(self, x: Tensor) -> Tensor:
        x = autocast(x)
        x_local, x_global = x.split([self.split, x.shape[1] - self.split], 1)
        spectral = self._spectral(x_global)
        return convolve_pair(x, self.local.weights, x_local, self.local_to_global.weights, spectral, LRELU)

    def _spectral(self, x: Tensor) -> Tensor:
        t = self.reduce(x)
        # The constant term grows with the image's side, so the spectrum stays in the weights' precision.
        with no_autocast(x):
            spectrum = ops.rfft2(t.to(self.mix.weight.dtype))
            u = ops.irfft2(self.mix(spectrum, skip=spectrum), t.shape[3])  # the skip adds t with no extra kernel
        return self.expand(u.to(t.dtype))


class AffineParameters(nn.Module):
    """Computes the maps of styles A and of biases B from the global stream x: CM-GAN's affine parameter network.

    t = lrelu(wide(first(x)) + narrow(first(x)))
    A = to_styles(t) + style(g)
    B = to_biases(t)
    """

    def __init__(self, width: int, code: int) -> None:
        super().__init__()
        self.first = Conv(width, width, 1)
        self.wide = Conv(width, width, 3, gain=SQRT_HALF)
        self.narrow = Conv(width, width, 1, bias=False, gain=SQRT_HALF)
        self.style = Linear(code, width, bias_init=1)
        self.to_styles = Conv(width, width, 1, act=LINEAR, bias=False)
        self.to_biases = Conv(width, width, 1, act=LINEAR)
        nn.init.zeros_(self.to_styles.weight)
        nn.init.zeros_(self.to_biases.weight)

    def hidden(self, x: Tensor) -> Tensor:
        """Return t."""
        return convolve_centred(self.first(x), self.wide.weights, self.narrow.weight, self.narrow.gain, LRELU)

    def forward(self, t: Tensor, g: Tensor, region: Region) -> tuple[Tensor, Tensor]:
        """Return all of A, and B within `region`."""
        biases = self.to_biases(region.crop(t))
        return ops.conv2d(t, self.to_styles.weight, weight_gain=self.to_styles.gain, bias=self.style(g)), biases


class CascadedBlock(nn.Module):
    """Computes one scale of the decoder, in which the global stream x modulates the spatial stream y.

    upsample:        x = global_up(x, g) + skip
                     y = spatial_up(y, g, noise) + skip
    advance_global:  t = affine.hidden(x)
                     x = global_conv(x, g)
    affine:          A, B = affine(t, g)
    forward:         y = lrelu(d * spatial_conv(A * y) + noise + B)

    These are separate calls so that each tensor is freed after its last use; as two, `paper` took a fifth more memory.
    y, B, the noise and the RGB cover the `region`, and the rest is whole.
    """

    def __init__(self, cin: int, width: int, code: int, colours: int, *, last: bool) -> None:
        super().__init__()
        self.global_up = ModulatedConv(cin, width, 3, code, up=2)
        self.global_conv = None if last else ModulatedConv(width, width, 3, code)
        self.affine = AffineParameters(width, code)
        self.spatial_up = ModulatedConv(cin, width, 3, code, up=2)
        self.spatial_conv = Conv(width, width, 3, bias=False)
        self.noise_strength = nn.Parameter(torch.zeros(2, 1, 1))
        self.to_rgb = ModulatedConv(width, colours, 1, code, act=LINEAR)

    def scaled_noise(self, noise: Tensor, size: torch.Size, region: Region) -> list[Tensor]:
        """Return the noise of `upsample` and of `forward` at a scale of `size`, from the image's [N, 2, H, W]."""
        return (region.crop(noise[:, :, : size[0], : size[1]]) * self.noise_strength).split(1, 1)

    def upsample(
        self, x: Tensor, y: Tensor, skip: Tensor, g: Tensor, noise: Tensor, region: Region
    ) -> tuple[Tensor, Tensor]:
        """Bring x and y [N, cin, h, w] to the shape of the encoder's `skip` [N, width, 2h, 2w]."""
        y = self.spatial_up(region.crop_coarser(y), g, noise=noise, skip=region.crop(skip))
        return self.global_up(x, g, skip=skip), y

    def advance_global(self, x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next scale's x, and t. The last block has no next x, and returns the small g in its place."""
        return g if self.global_conv is None else self.global_conv(x, g), self.affine.hidden(x)

    def forward(self, y: Tensor, a: Tensor, b: Tensor, g: Tensor, noise: Tensor, region: Region) -> tuple[Tensor, ...]:
        """Return the next scale's y, and this scale's RGB."""
        weight, gain = self.spatial_conv.weight, self.spatial_conv.gain
        y = ops.conv2d(y, weight, weight_gain=gain, styles=region.crop(a), demodulate=a, noise=noise, add=b, act=LRELU)
        return y, self.to_rgb(y, g)
