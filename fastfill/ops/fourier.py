"""The orthonormal real 2-D Fourier transform, with real and imaginary parts as channels."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from fastfill.ops.checks import check_image
from fastfill.ops.epilogue import sum_dtype
from fastfill.ops.primitive import primitive


def rfft2(x: Tensor) -> Tensor:
    """Transform x [N, C, H, W], in at least fp32, to [N, 2C, H, W // 2 + 1]: the real parts, then the imaginary."""
    if has_torch_function((x,)):  # ONNX export takes the transforms whole, and writes them as matrix products
        return handle_torch_function(rfft2, (x,), x)
    check_image("x", x)
    return analyse(x, 1.0)


def irfft2(spectrum: Tensor, width: int) -> Tensor:
    """Invert `rfft2` for an image `width` wide."""
    if has_torch_function((spectrum,)):
        return handle_torch_function(irfft2, (spectrum,), spectrum, width)
    check_image("spectrum", spectrum)
    if spectrum.shape[1] % 2 or width < 1 or spectrum.shape[3] != width // 2 + 1:
        raise ValueError(
            f"a width of {width} needs a spectrum [N, 2C, H, {width // 2 + 1}], got {list(spectrum.shape)}"
        )
    return synthesise(spectrum, width, 2.0)


def _weigh(z: Tensor, width: int, interior: float) -> Tensor:
    """Multiply by `interior` the columns whose mirror images a half spectrum leaves out."""
    return z if interior == 1 else torch.where(_is_interior(z, width), z * interior, z)


def _is_interior(z: Tensor, width: int) -> Tensor:
    return torch.arange(0, 2 * z.shape[3], 2, device=z.device) % width != 0


# For any one `interior`, these two are each other's adjoints.
@primitive()
def analyse(x: Tensor, interior: float) -> Tensor:
    z = torch.fft.rfft2(x.to(sum_dtype(x)), norm="ortho")
    return _weigh(torch.cat([z.real, z.imag], 1), x.shape[3], interior).to(x.dtype)


@primitive()
def synthesise(spectrum: Tensor, width: int, interior: float) -> Tensor:
    z = torch.complex(*_weigh(spectrum.to(sum_dtype(spectrum)), width, interior / 2).chunk(2, 1))
    z = torch.fft.ifft(z, dim=2, norm="ortho")
    # A real row has no imaginary part in the columns that mirror themselves. CPUs ignore one there, but cuFFT does not.
    z = torch.complex(z.real, z.imag * _is_interior(z, width))
    return torch.fft.irfft(z, width, norm="ortho").to(spectrum.dtype)


def _analyse_save(ctx: Any, spectrum: Tensor, x: Tensor, interior: float) -> None:
    ctx.width, ctx.interior = x.shape[3], interior


def _synthesise_save(ctx: Any, x: Tensor, spectrum: Tensor, width: int, interior: float) -> None:
    ctx.interior = interior


analyse.differentiate(_analyse_save, lambda ctx, dy, _: {"x": synthesise(dy, ctx.width, ctx.interior)})
synthesise.differentiate(_synthesise_save, lambda ctx, dy, _: {"spectrum": analyse(dy, ctx.interior)})
