"""Linear maps that TensorRT 10 has no operator for, as matrix products.

For a fixed size the matrices are constants. Otherwise the graph makes each of them once.
"""

import math

import torch
from torch import Tensor

from fastfill.deploy.onnx.traced import arange, number, translates


def _dft_basis(rows: int, columns: int, period: int) -> tuple[Tensor, Tensor]:
    """Return the DFT matrices cos and sin of 2 pi jk / period, divided by sqrt(period)."""
    jk = arange(rows)[:, None] * arange(columns)
    length = number(period)
    angle = (jk - (jk / length).floor() * length) * (2 * math.pi) / length  # whole periods would cost precision
    return angle.cos() / length.sqrt(), angle.sin() / length.sqrt()


def _dft_along_height(real: Tensor, imaginary: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the complex DFT. Swapping the two parts, both going in and coming out, gives the inverse."""
    height = real.shape[2]
    cos, sin = _dft_basis(height, height, height)
    both = torch.cat([real, imaginary], 2)
    return torch.cat([cos, sin], 1) @ both, torch.cat([-sin, cos], 1) @ both


@translates("rfft2")
def rfft2(x: Tensor) -> Tensor:
    width = x.shape[3]
    cos, sin = _dft_basis(width, width // 2 + 1, width)
    return torch.cat(_dft_along_height(x @ cos, x @ -sin), 1)


@translates("irfft2")
def irfft2(spectrum: Tensor, width: int) -> Tensor:
    imaginary, real = _dft_along_height(*spectrum.chunk(2, 1)[::-1])
    cos, sin = _dft_basis(width, width // 2 + 1, width)
    twice = 2 * arange(width // 2 + 1)
    count = 1 + (twice * (number(width) - twice)).clamp(0, 1)  # a column stands for its mirror image too, if it has one
    return torch.cat([real, imaginary], 3) @ torch.cat([cos * count, -sin * count], 1).mT


def _averages(count: int, length: int) -> Tensor:
    """Return the pooling matrix [count, length]. Row i averages the samples that the i-th interval touches."""
    starts, samples = arange(count)[:, None] * number(length), arange(length) * count
    touched = (samples + count - starts).clamp(0, 1) * (starts + number(length) - samples).clamp(0, 1)
    return touched / touched.sum(1, keepdim=True)


@translates("adaptive_avg_pool2d")
def adaptive_avg_pool2d(x: Tensor, side: int) -> Tensor:
    if x.shape[2:] == (side, side):
        return x
    return (_averages(side, x.shape[2]) @ (x @ _averages(side, x.shape[3]).mT)).to(x.dtype)
