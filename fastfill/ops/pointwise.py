"""bias_act, the gate, and the small ops from which other ops' gradients are built."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfill.kernels.arguments import LINEAR, Activation, Epilogue
from fastfill.ops.checks import check_companion, check_image
from fastfill.ops.epilogue import (
    apply_epilogue,
    check_epilogue,
    epilogue_backward,
    load_epilogue,
    save_epilogue,
    sum_dtype,
)
from fastfill.ops.primitive import Gradients, Primitive, needs_grad, primitive


def bias_act(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    scale: Tensor | None = None,
    noise: Tensor | None = None,
    add: Tensor | None = None,
    act: Activation = LINEAR,
    skip: Tensor | None = None,
) -> Tensor:
    """Compute skip + act(scale * x + noise + bias + add) for x [N, C, H, W], in one kernel.

    `bias` is [C] or [N, C]; `scale`, `add` and `skip` may also be [N, C, H, W]; `noise` is [H, W] or [N, 1, H, W].
    """
    check_image("x", x)
    epilogue = check_epilogue(Epilogue(scale, noise, bias, add, skip, act), x, x.shape)
    return with_epilogue(pointwise, x, epilogue=epilogue)


def cat(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate tensors [N, *, H, W] along their channels."""
    result = parts[0]
    check_image("parts[0]", result)
    for part in parts[1:]:
        check_image("each part", part)
        check_companion("each part", part, result)
        if part.shape[0] != result.shape[0] or part.shape[2:] != result.shape[2:]:
            raise ValueError(f"parts may differ only in channels, got {[list(p.shape) for p in parts]}")
        result = join(result, part.to(result.dtype))
    return result


def gated(x: Tensor, *, elu: bool = True) -> Tensor:
    """Compute elu(a) * sigmoid(b), or with relu, where a and b are the halves of the channels of x [N, 2C, H, W]."""
    check_image("x", x)
    if x.shape[1] % 2:
        raise ValueError(f"x must have an even number of channels, got {list(x.shape)}")
    return gate(x, bool(elu))


def with_epilogue(op: Primitive, *args: Any, epilogue: Epilogue) -> Tensor:
    """Run an op that ends in an epilogue. The gradient reads the output before the skip, so training adds it apart."""
    if epilogue.skip is None or not needs_grad(*args, epilogue):
        return op(*args, epilogue)
    return pointwise(op(*args, epilogue._replace(skip=None)), Epilogue(add=epilogue.skip))


def multiply(x: Tensor, scale: Tensor | None) -> Tensor:
    return x if scale is None else pointwise(x, Epilogue(scale=scale))


def scale_grad(g: Tensor, x: Tensor, scale: Tensor) -> Tensor:
    """Compute the gradient of `scale` in scale * x, given the product's."""
    per_channel = scale.shape[2:] == (1, 1)
    return (pixel_dot(g, x) if per_channel else multiply(g, x)).sum_to_size(scale.shape)


@primitive()
def pointwise(x: Tensor, epilogue: Epilogue) -> Tensor:
    return apply_epilogue(x, epilogue)


def _pointwise_save(ctx: Any, y: Tensor, x: Tensor, epilogue: Epilogue) -> None:
    save_epilogue(ctx, y, epilogue, None if epilogue.scale is None else x)


def _pointwise_backward(ctx: Any, dy: Tensor, wanted: set[str]) -> Gradients:
    y, epilogue, (x,) = load_epilogue(ctx)
    # This scale may be zero or a map, so its gradient comes from x.
    g, gradients = epilogue_backward(dy, y, epilogue, wanted - {"epilogue_scale"})
    if "x" in wanted:
        gradients["x"] = multiply(g, epilogue.scale)
    if epilogue.scale is not None and "epilogue_scale" in wanted:
        gradients["epilogue_scale"] = scale_grad(g, x, epilogue.scale)
    return gradients


pointwise.differentiate(_pointwise_save, _pointwise_backward)


@primitive()
def gate(x: Tensor, elu: bool) -> Tensor:
    a, b = x.chunk(2, 1)
    return (F.elu if elu else F.relu)(a) * b.sigmoid()


@primitive()
def pixel_dot(a: Tensor, b: Tensor) -> Tensor:
    """Sum a * b over pixels, giving [N, C, 1, 1]."""
    return (a.to(sum_dtype(a)) * b).sum((2, 3), keepdim=True)


def _pixel_dot_backward(ctx: Any, dy: Tensor, wanted: set[str]) -> Gradients:
    a, b = ctx.saved_tensors
    return {name: multiply(other, dy) for name, other in (("a", b), ("b", a)) if name in wanted}


pixel_dot.differentiate(lambda ctx, y, a, b: ctx.save_for_backward(a, b), _pixel_dot_backward)


@primitive()
def join(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat([a, b], 1)


def _join_save(ctx: Any, y: Tensor, a: Tensor, b: Tensor) -> None:
    ctx.split = a.shape[1]


join.differentiate(_join_save, lambda ctx, dy, _: {"a": dy[:, : ctx.split], "b": dy[:, ctx.split :]})
