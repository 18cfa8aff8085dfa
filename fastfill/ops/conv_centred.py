"""A convolution plus a 1x1 one. Only CPUs have a kernel for the two together, without gradients."""

import torch.nn.functional as F
from torch import Tensor

from fastfill.kernels.arguments import Activation, Weights
from fastfill.ops.conv import conv2d
from fastfill.ops.primitive import primitive


@primitive()
def convolve_centred(x: Tensor, wide: Weights, centre: Tensor, centre_gain: float, act: Activation) -> Tensor:
    """Compute act(wide(x) + conv(x, centre_gain * centre)), by adding centre [O, I, 1, 1] to the middle tap."""
    weight = wide.weight + F.pad(centre * (centre_gain / wide.gain), [wide.weight.shape[2] // 2] * 4)
    return conv2d(x, weight, weight_gain=wide.gain, bias=wide.bias, act=act)
