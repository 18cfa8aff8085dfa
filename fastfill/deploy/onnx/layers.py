"""`torch.nn.functional` in ONNX, as far as the generators use it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastfill.deploy.onnx import rewrites
from fastfill.deploy.onnx.sizes import same
from fastfill.deploy.onnx.traced import integers, node, reshaped, translates

Pair = int | Sequence[int]

translates("relu")(lambda x, **_: node("Relu", x))
translates("elu")(lambda x, alpha, **_: node("Elu", x, alpha=float(alpha)))
translates("leaky_relu")(lambda x, negative_slope, **_: node("LeakyRelu", x, alpha=float(negative_slope)))


def _pair(value: Pair) -> list[int]:
    return [value] * 2 if isinstance(value, int) else list(value)


def _window(x: Tensor, channels: int, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair) -> dict[str, Any]:
    """Return the output shape and the attributes of an operator that slides a window."""
    k, s, p, d = map(_pair, (kernel, stride, padding, dilation))
    sides = [(x.shape[2 + i] + 2 * p[i] - d[i] * (k[i] - 1) - 1) // s[i] + 1 for i in (0, 1)]
    return {"shape": [x.shape[0], channels, *sides], "kernel_shape": k, "strides": s, "pads": p * 2, "dilations": d}


@translates("conv2d")
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    window = _window(x, len(weight), weight.shape[2:], stride, padding, dilation)
    conv = node("Conv", x, weight, bias, group=groups, **window)
    return conv if (better := rewrites.upsampling(conv)) is None else better


@translates("conv_transpose2d")
def conv_transpose2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, extra: Pair, groups: int, dilation: int
) -> Tensor:
    k, more = weight.shape[2:], _pair(extra)
    sides = [(x.shape[2 + i] - 1) * stride - 2 * padding + dilation * (k[i] - 1) + more[i] + 1 for i in (0, 1)]
    window = _window(x, weight.shape[1] * groups, k, stride, padding, dilation)
    window["shape"][2:] = sides
    return node("ConvTranspose", x, weight, bias, group=groups, output_padding=more, **window)


@translates("max_pool2d")
def max_pool2d(x: Tensor, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair, **_: Any) -> Tensor:
    return node("MaxPool", x, **_window(x, x.shape[1], kernel, stride, padding, dilation))


@translates("addmm")
def addmm(bias: Tensor, x: Tensor, weight: Tensor, beta: float, alpha: float) -> Tensor:
    return node("Gemm", x, weight * alpha, bias * beta, shape=[x.shape[0], weight.shape[1]])


@translates("embedding")
def embedding(ids: Tensor, table: Tensor, **_: Any) -> Tensor:
    return node("Gather", table, ids, shape=[*ids.shape, table.shape[1]])


@translates("pad")
def pad(x: Tensor, pad: Sequence[int], mode: str, value: None) -> Tensor:
    margins = [*pad, *[0] * (2 * x.ndim - len(pad))]
    before, after = margins[-2::-2], margins[::-2]
    shape = [sum(lengths) for lengths in zip(x.shape, before, after, strict=True)]
    if same(shape, x.shape):
        return x
    return node("Pad", x, integers(before + after), shape=shape, mode={"replicate": "edge"}.get(mode, mode))


@translates("pixel_shuffle")
def pixel_shuffle(x: Tensor, k: int) -> Tensor:
    n, c, h, w = x.shape
    return x if k == 1 else node("DepthToSpace", x, shape=[n, c // k**2, h * k, w * k], blocksize=k, mode="CRD")


@translates("pixel_unshuffle")
def pixel_unshuffle(x: Tensor, k: int) -> Tensor:
    """Reshape and transpose, because ONNX's SpaceToDepth orders the channels another way."""
    n, c, h, w = x.shape
    if k == 1:
        return x
    cells = reshaped(x, [n * c, h // k, k, w // k, k]).permute(0, 2, 4, 1, 3)
    return reshaped(cells, [n, c * k * k, h // k, w // k])


@translates("interpolate")
def interpolate(x: Tensor, size: Sequence[int] | None, scale_factor: float, mode: str, **_: Any) -> Tensor:
    how = {
        "nearest": {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        "bilinear": {"mode": "linear", "coordinate_transformation_mode": "half_pixel"},
    }[mode]
    # Always by size: TensorRT-RTX fails to build a Resize by scales of a dynamic shape.
    shape = [*x.shape[:2], *(size or (side * int(scale_factor) for side in x.shape[2:]))]
    return x if same(shape, x.shape) else node("Resize", x, None, None, integers(shape), shape=shape, dtype=None, **how)
