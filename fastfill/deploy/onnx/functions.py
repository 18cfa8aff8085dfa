"""PyTorch's arithmetic and indexing in ONNX, as far as the generators use them."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate, zip_longest
from typing import Any

import torch
from torch import Tensor

from fastfill.deploy.onnx import rewrites
from fastfill.deploy.onnx.sizes import same
from fastfill.deploy.onnx.traced import Traced, cast, integers, made_by, node, number, reshaped, translates

for _name in ("Cos", "Sin", "Floor", "Round", "Sqrt", "Sigmoid", "Tanh", "Neg"):
    translates(_name.lower())(partial(node, _name))
translates("contiguous")(lambda x, memory_format=None: x)
translates("to")(lambda x, dtype=None, memory_format=None: cast(x, dtype or x.dtype))
translates("float")(lambda x: cast(x, torch.float32))
translates("int")(lambda x: cast(x, torch.int32))
translates("square")(lambda x: node("Mul", x, x))
translates("rsqrt")(lambda x: node("Reciprocal", x.sqrt()))
translates("rsub")(lambda a, b: binary("Sub", b, a))
translates("ones_like")(lambda x: x * 0 + 1)
translates("lerp")(lambda a, b, weight: a + weight * (b - a))
translates("addcmul")(lambda a, b, c: a + b * c)
translates("softmax")(lambda x, dim: node("Softmax", x, axis=dim))
translates("mT")(lambda x: x.permute(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def broadcast(a: Sequence[int], b: Sequence[int]) -> list[int]:
    return [max(pair) for pair in zip_longest(reversed(a), reversed(b), fillvalue=1)][::-1]


def _promoted(*values: Any) -> list[Tensor]:
    """Cast tensors, numbers and sizes to the tensors' common type."""
    dtype = reduce(torch.promote_types, [value.dtype for value in values if isinstance(value, Tensor)])
    return [cast(value if isinstance(value, Tensor) else number(value), dtype) for value in values]


def binary(op: str, *operands: Any) -> Tensor:
    a, b = _promoted(*operands)
    better = rewrites.product(a, operands[1]) if op == "Mul" else rewrites.addition(a, b) if op == "Add" else None
    return node(op, a, b, shape=broadcast(a.shape, b.shape)) if better is None else better


for _name in ("Add", "Sub", "Mul", "Div"):
    translates(_name.lower())(partial(binary, _name))


@translates("clamp")
def clamp(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    return node("Clip", x, *(None if end is None else torch.tensor(end, dtype=x.dtype) for end in (min, max)))


def reduction(op: str, x: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    axes = [axis % x.ndim for axis in ([dim] if isinstance(dim, int) else dim)]
    shape = [1 if axis in axes else side for axis, side in enumerate(x.shape) if keepdim or axis not in axes]
    return node(op, x, integers(axes), shape=shape, keepdims=int(keepdim))


for _name, _op in {"sum": "ReduceSum", "mean": "ReduceMean", "amin": "ReduceMin"}.items():
    translates(_name)(partial(reduction, _op))


@translates("matmul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return node("MatMul", *_promoted(a, b), shape=[*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]])


@translates("cat")
def cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    return node("Concat", *_promoted(*parts), shape=shape, axis=dim)


@translates("permute")
def permute(x: Any, *order: int) -> Tensor:
    if made_by(x, "Transpose"):
        x, order = x.operands[0], tuple(x.attributes["perm"][axis] for axis in order)
    if order == tuple(range(x.ndim)):
        return x
    return node("Transpose", x, shape=[x.shape[axis] for axis in order], perm=order)


@translates("reshape")
def reshape(x: Tensor, *sides: Any) -> Tensor:
    shape = sides if isinstance(sides[0], int) else sides[0]
    return reshaped(x, _inferred(shape, x.shape))


def _inferred(shape: Sequence[int], before: Sequence[int]) -> list[int]:
    return [math.prod(before) // -math.prod(shape) if side == -1 else side for side in shape]


@translates("flatten")
def flatten(x: Tensor, start: int) -> Tensor:
    return reshaped(x, [*x.shape[:start], math.prod(x.shape[start:])])


@translates("unflatten")
def unflatten(x: Tensor, dim: int, sides: Sequence[int]) -> Tensor:
    return reshaped(x, [*x.shape[:dim], *_inferred(sides, [x.shape[dim]]), *x.shape[dim + 1 :]])


@translates("getitem")
def getitem(x: Traced, index: Any) -> Tensor:
    """Index with slices, integers and None."""
    index = index if isinstance(index, tuple) else (index,)
    cuts, cut_shape, shape = [], list(x.shape), list[int]()
    axes = iter(range(x.ndim))
    for item in index:
        if item is None:
            shape.append(1)
            continue
        axis = next(axes)
        side, part = x.shape[axis], item if isinstance(item, slice) else slice(item, item + 1)
        start, stop, step = part.start or 0, side if part.stop is None else part.stop, part.step or 1
        start, stop = (end + side if end < 0 else min(end, side) for end in (start, stop))
        if not same([start, stop, step], [0, side, 1]):
            cuts.append((start, stop, axis, step))
            cut_shape[axis] = (stop - start + step - 1) // step
        shape += [cut_shape[axis]] * isinstance(item, slice)
    cut = node("Slice", x, *map(integers, zip(*cuts, strict=True)), shape=cut_shape) if cuts else x
    return reshaped(cut, shape + [x.shape[axis] for axis in axes])


@translates("split")
def split(x: Tensor, sides: int | Sequence[int], dim: int) -> list[Tensor]:
    sides = [sides] * (x.shape[dim] // sides) if isinstance(sides, int) else sides
    results = []
    for side, end in zip(sides, accumulate(sides), strict=True):
        part = slice(end - side, end)
        better = rewrites.channels(x, part) if dim == 1 else None
        results.append(x[(*[slice(None)] * dim, part)] if better is None else better)
    return results


@translates("chunk")
def chunk(x: Tensor, count: int, dim: int) -> list[Tensor]:
    return split(x, x.shape[dim] // count, dim)
