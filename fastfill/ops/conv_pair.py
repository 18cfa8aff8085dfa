"""Two convolutions side by side. Only CPUs have a kernel for the two together, without gradients."""

from torch import Tensor

from fastfill.kernels.arguments import Activation, Weights
from fastfill.ops.conv import conv2d
from fastfill.ops.pointwise import cat
from fastfill.ops.primitive import primitive


@primitive()
def convolve_pair(x: Tensor, first: Weights, z: Tensor, second: Weights, add: Tensor, act: Activation) -> Tensor:
    """Compute act(cat[first(x), second(z) + add]), for two weights of one kernel size.

    x, z and add are [N, *, H, W]. Where z is the leading channels of x, the kernel reads them once.
    """
    b = conv2d(z, second.weight, weight_gain=second.gain, bias=second.bias, add=add, act=act)
    return cat([conv2d(x, first.weight, weight_gain=first.gain, bias=first.bias, act=act), b])
