"""Parts of the generator that are one kernel on a CPU without gradients, and a few other ops anywhere else."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfill.ops.conv import conv2d
from fastfill.ops.epilogue import LINEAR, Activation
from fastfill.ops.pointwise import bias_act, cat
from fastfill.ops.primitive import primitive


@primitive()
def linear(
    x: Tensor,
    weight: Tensor,
    weight_gain: float,
    bias: Tensor,
    bias_gain: float,
    slope: float,
    gain: float,
    clamp: float,
) -> Tensor:
    """A fully connected layer on x [N, I]."""
    x, act = torch.addmm(bias, x, weight.T, beta=bias_gain, alpha=weight_gain), Activation(slope, gain, clamp)
    return x if act == LINEAR else bias_act(x[:, :, None, None], act=act).flatten(1)


@primitive()
def convolve_centred(
    x: Tensor,
    weight: Tensor,
    weight_gain: float,
    centre: Tensor,
    centre_gain: float,
    bias: Tensor,
    slope: float,
    gain: float,
    clamp: float,
) -> Tensor:
    """The sum of a `conv2d` and a 1x1 one, whose weight joins the other's middle tap."""
    weight = weight + F.pad(centre * (centre_gain / weight_gain), [weight.shape[2] // 2] * 4)
    return conv2d(x, weight, weight_gain=weight_gain, bias=bias, act=Activation(slope, gain, clamp))


@primitive()
def convolve_pair(
    x: Tensor,
    weight: Tensor,
    weight_gain: float,
    bias: Tensor,
    add: Tensor | None,
    other_x: Tensor,
    other_weight: Tensor,
    other_weight_gain: float,
    other_bias: Tensor,
    other_add: Tensor | None,
    slope: float,
    gain: float,
    clamp: float,
) -> Tensor:
    """The channels of two `conv2d` of one kernel size. The kernel reads a shared input once."""
    act = Activation(slope, gain, clamp)
    other = conv2d(other_x, other_weight, weight_gain=other_weight_gain, bias=other_bias, add=other_add, act=act)
    return cat([conv2d(x, weight, weight_gain=weight_gain, bias=bias, add=add, act=act), other])
