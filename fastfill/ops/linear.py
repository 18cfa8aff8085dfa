"""A fully connected layer. Only CPUs have a kernel for it, without gradients."""

import torch
from torch import Tensor

from fastfill.kernels.arguments import LINEAR, Activation
from fastfill.ops.pointwise import bias_act
from fastfill.ops.primitive import primitive


@primitive()
def linear(x: Tensor, weight: Tensor, weight_gain: float, bias: Tensor, bias_gain: float, act: Activation) -> Tensor:
    """Compute act(weight_gain * x @ weight.T + bias_gain * bias), with x [N, I], weight [O, I] and bias [O]."""
    x = torch.addmm(bias, x, weight.T, beta=bias_gain, alpha=weight_gain)
    return x if act == LINEAR else bias_act(x[:, :, None, None], act=act).flatten(1)
