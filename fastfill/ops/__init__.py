"""Fused operators. Each takes NCHW-shaped tensors in either memory format and differentiates to any order."""

from fastfill.kernels.arguments import LINEAR, LRELU, RELU, Activation
from fastfill.ops import table  # noqa: F401 (gives the ops their kernels)
from fastfill.ops.backend import use_backend
from fastfill.ops.conv import conv2d, modulated_conv2d
from fastfill.ops.crop import crop_nearest, crop_resize
from fastfill.ops.fourier import irfft2, rfft2
from fastfill.ops.pointwise import bias_act, cat, gated
from fastfill.ops.upfirdn import downsample2d, upfirdn2d, upsample2d

__all__ = [
    "LINEAR",
    "LRELU",
    "RELU",
    "Activation",
    "bias_act",
    "cat",
    "conv2d",
    "crop_nearest",
    "crop_resize",
    "downsample2d",
    "gated",
    "irfft2",
    "modulated_conv2d",
    "rfft2",
    "upfirdn2d",
    "upsample2d",
    "use_backend",
]
