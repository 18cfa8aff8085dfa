"""The typed arguments that ops hand to their references and kernels. This module does not import Triton."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Activation(NamedTuple):
    """Stands for clamp(gain * leaky_relu(x, slope), ±clamp)."""

    slope: float = 1.0
    gain: float = 1.0
    clamp: float = math.inf

    def scaled(self, factor: float) -> "Activation":
        """Return the activation whose result is `factor` times this one's."""
        return Activation(self.slope, self.gain * factor, self.clamp * factor)


LINEAR = Activation()
RELU = Activation(slope=0.0)
LRELU = Activation(slope=0.2, gain=math.sqrt(2), clamp=256.0)


class Epilogue(NamedTuple):
    """Stands for skip + act(scale * x + noise + bias + add), in which convolution, upfirdn and bias_act end.

    Every tensor has four dimensions and broadcasts to x.
    """

    scale: Tensor | None = None
    noise: Tensor | None = None
    bias: Tensor | None = None
    add: Tensor | None = None
    skip: Tensor | None = None
    act: Activation = LINEAR

    def is_identity(self) -> bool:
        return all(t is None for t in (self.scale, self.noise, self.bias, self.add, self.skip)) and self.act == LINEAR


NO_EPILOGUE = Epilogue()


class Geometry(NamedTuple):
    """Describes `F.conv2d` or, if `transposed`, its adjoint. `size` is the result's height and width."""

    size: Sequence[int]
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    transposed: bool = False

    def adjoint(self, size: Sequence[int]) -> "Geometry":
        """Return the convolution that leads back to an input of `size`."""
        return Geometry(size, self.stride, self.dilation, self.padding, not self.transposed)


class Weights(NamedTuple):
    """Holds a plain convolution layer: conv(x, gain * weight) + bias, with weight [O, I, k, k] and bias [O]."""

    weight: Tensor
    gain: float
    bias: Tensor


class Resampling(NamedTuple):
    """Holds the settings of `upfirdn2d`. `up` and `down` are [x, y], and `pad` is [x0, x1, y0, y1]."""

    up: Sequence[int] = (1, 1)
    down: Sequence[int] = (1, 1)
    pad: Sequence[int] = (0, 0, 0, 0)
    flip: bool = False
    gain: float = 1.0

    def output_shape(self, x: Tensor, f: Tensor) -> tuple[int, ...]:
        (n, c, h, w), (left, right, top, bottom) = x.shape, self.pad
        height = (h * self.up[1] + top + bottom - f.shape[0]) // self.down[1] + 1
        return n, c, height, (w * self.up[0] + left + right - f.shape[-1]) // self.down[0] + 1

    def stages(self, f: Tensor) -> list[tuple[Tensor, "Resampling"]]:
        """Return the filters that a kernel applies in order. A long separable one is cheaper one axis at a time."""
        if f.ndim == 2 or len(f) <= 4:
            return [(f, self)]
        (up_x, up_y), (down_x, down_y), (left, right, top, bottom) = self.up, self.down, self.pad
        return [
            (f[None], Resampling((up_x, 1), (down_x, 1), (left, right, 0, 0), self.flip)),
            (f[:, None], Resampling((1, up_y), (1, down_y), (0, 0, top, bottom), self.flip, self.gain)),
        ]


def upfirdn_format(x: Tensor, epilogue: Epilogue) -> torch.memory_format:
    """Return the memory format of upfirdn's result: a contiguous input stays so, unless there is an epilogue."""
    return torch.contiguous_format if epilogue.is_identity() and x.is_contiguous() else torch.channels_last


GROUPS = (Activation, Epilogue, Geometry, Weights, Resampling)
"""The types whose fields `Primitive` spreads out for `torch.library` and autograd."""
