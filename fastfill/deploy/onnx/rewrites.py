"""Peephole optimisations made while tracing. Each function returns None where it does not apply.

A rewrite builds new nodes in place of its operand's, so it is for operands that nothing else reads, as are those within
an op's epilogue.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fastfill.deploy.onnx.traced import Traced, made_by, node

_AFFINE = ("Conv", "ConvTranspose", "Gemm")  # of (x, weight, bias)


def _rebuilt(x: Traced, *operands: Tensor | None) -> Tensor:
    return node(x.op, *operands, shape=x.shape, **x.attributes)


def addition(x: Any, term: Tensor) -> Tensor | None:
    """Fold an added per-channel constant into the convolution's bias."""
    if not made_by(x, "Conv") or isinstance(term, Traced) or term.shape != (1, x.shape[1], 1, 1):
        return None
    source, weight, bias = x.operands
    return _rebuilt(x, source, weight, term.flatten() if bias is None else bias + term.flatten())


def channels(x: Any, part: slice) -> Tensor | None:
    """Make a slice of a convolution's channels a convolution, which needs no copy and fuses with its activation."""
    if not made_by(x, "Conv") or x.attributes["group"] > 1:
        return None
    source, weight, bias = x.operands
    shape = [x.shape[0], len(weight[part]), *x.shape[2:]]
    return node("Conv", source, weight[part], None if bias is None else bias[part], shape=shape, **x.attributes)


def upsampling(conv: Traced) -> Tensor | None:
    """Turn `upfirdn`'s zero insertion and filter into one transposed convolution."""
    chain: list[Any] = [conv]
    for op in ("Pad", "Reshape", "Pad", "Reshape"):
        chain.append(chain[-1].operands[0])
        if not made_by(chain[-1], op):
            return None
    _, padded, _, stuffed, cells = chain
    x, taps, up = cells.operands[0], chain[0].operands[1], [stuffed.shape[3], stuffed.shape[5]]
    margins, kernel = padded.operands[1].tolist(), conv.attributes["kernel_shape"]
    crops = [kernel[i] - 1 - margins[2 + i] for i in (0, 1)] + [kernel[i] - up[i] - margins[6 + i] for i in (0, 1)]
    if min(crops) < 0 or conv.attributes["strides"] != [1, 1]:
        return None
    attributes: dict[str, Any] = conv.attributes | {"strides": up, "pads": crops}
    return node("ConvTranspose", x, taps.flip(2, 3), None, shape=conv.shape, **attributes)


def product(x: Any, factor: Any) -> Tensor | None:
    """Fold an activation's gain, or an fp16 demodulation, into what computes `x`."""
    if made_by(x, "LeakyRelu") and isinstance(factor, float) and factor > 0:
        return _scaled(x, factor)
    if x.dtype == torch.float16 and made_by(x, *_AFFINE) and made_by(x.operands[0], "Mul") and made_by(factor, "Cast"):
        return _demodulated(x, factor.operands[0])
    return None


def _scaled(x: Any, gain: float) -> Tensor | None:
    """Move an activation's gain into weights and other small tensors, which saves a multiplication per pixel."""
    if not isinstance(x, Traced):
        return x * gain
    if x.op in _AFFINE:
        return _rebuilt(x, x.operands[0], *(t if t is None else t * gain for t in x.operands[1:]))
    if x.op in ("LeakyRelu", "Reshape", "Add"):
        count = 2 if x.op == "Add" else 1
        parts = [_scaled(part, gain) for part in x.operands[:count]]
        return None if any(part is None for part in parts) else _rebuilt(x, *parts, *x.operands[count:])
    if x.op == "Mul" and (last := _scaled(x.operands[1], gain)) is not None:
        return _rebuilt(x, x.operands[0], last)
    small = x.shape[1] == 1 or math.prod(x.shape[2:]) == 1
    return node("Mul", x, torch.tensor(gain, dtype=x.dtype)) if small else None


def _demodulated(sums: Traced, scale: Any) -> Tensor | None:
    """Compute conv(x * styles) * scale without overflow in fp16, where the unscaled sums may exceed 65504.

    The smallest scale of each sample moves into the styles, which leaves no sum larger than its scaled value.
    """
    modulated: Any = sums.operands[0]
    if scale.shape[2:] != (1, 1) or sums.operands[2] is not None:
        return None
    x, styles = modulated.operands
    least = scale.amin(1, keepdim=True)
    reduced = (styles.operands[0] * least).to(x.dtype) if made_by(styles, "Cast") else styles * least.to(x.dtype)
    return node("Mul", _rebuilt(sums, x * reduced, *sums.operands[1:]), (scale / least).to(x.dtype))
