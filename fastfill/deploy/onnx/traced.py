"""Tensors that record what is done to them."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import groupby
from typing import Any, TypeVar

import sympy
import torch
from onnx import TensorProto
from torch import Tensor

from fastfill.deploy.onnx.sizes import Size, formula, same, unknown

Function = TypeVar("Function", bound=Callable[..., Any])

TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.uint8: TensorProto.UINT8,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
}
_DESCRIPTIONS = {"device", "dtype", "is_cpu", "is_floating_point", "ndim", "requires_grad"}
_TRANSLATIONS: dict[str, Callable[..., Any]] = {}


class Traced(Tensor):
    """The result of one ONNX node. Its `operands` are other results, or plain tensors, which are constants."""

    op: str
    operands: tuple[Tensor | None, ...]
    attributes: dict[str, Any]
    sides: tuple[int, ...]

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return self.sides

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.op}{list(self.sides)}"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        if name in _DESCRIPTIONS:
            return super().__torch_function__(func, types, args, kwargs)
        if name not in _TRANSLATIONS:
            raise NotImplementedError(f"ONNX export has no translation of {name}; add one in fastfill/deploy/onnx")
        return _TRANSLATIONS[name](*args, **(kwargs or {}))


def translates(*names: str) -> Callable[[Function], Function]:
    """Register the ONNX translation of the PyTorch functions, methods and operators of these names."""

    def register(function: Function) -> Function:
        _TRANSLATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def node(
    op: str, *operands: Any, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None, **attributes: Any
) -> Traced:
    """Record an ONNX node. Its shape and type are by default those of the first operand."""
    sides = tuple(operands[0].shape if shape is None else shape)
    result = torch.empty([0] * len(sides), dtype=dtype or operands[0].dtype).as_subclass(Traced)
    result.op, result.operands, result.attributes, result.sides = op, operands, attributes, sides
    return result


def made_by(x: Any, *ops: str) -> bool:
    return isinstance(x, Traced) and x.op in ops


def placeholders(inputs: Mapping[str, tuple[torch.dtype, Sequence[int | str]]]) -> dict[str, Tensor]:
    """Make a graph's inputs from each one's type and shape. A side given by a name may be anything."""
    return {
        name: node("Input", shape=[unknown(s) if isinstance(s, str) else s for s in shape], dtype=dtype, name=name)
        for name, (dtype, shape) in inputs.items()
    }


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    return node("Cast", x, dtype=dtype, to=TYPES[dtype]) if isinstance(x, Traced) else x.to(dtype)


def reshaped(x: Any, shape: Sequence[int]) -> Tensor:
    if made_by(x, "Reshape"):
        x = x.operands[0]
    return x if same(x.shape, shape) else node("Reshape", x, integers(shape), shape=shape)


def integers(values: Sequence[int]) -> Tensor:
    """Return sizes, such as a shape, as an int64 vector."""
    parts: list[Tensor] = []
    for dynamic, group in groupby(values, lambda value: isinstance(value, Size)):
        run = list(group)
        parts += [_evaluated(formula(each)) for each in run] if dynamic else [torch.tensor(run)]
    return parts[0] if len(parts) == 1 else node("Concat", *parts, shape=[len(values)], axis=0)


def _evaluated(expression: sympy.Expr) -> Tensor:
    if expression.is_Integer:
        return torch.tensor([int(expression)])
    if expression.is_Symbol:
        return node("Side", shape=[1], dtype=torch.int64, name=expression.name)
    if expression.is_Pow:
        op, terms = "Mul", [expression.base] * int(expression.exp)
    elif isinstance(expression, sympy.floor):  # Div truncates, which is the same for sizes
        op, terms = "Div", sympy.fraction(sympy.together(expression.args[0]))
    else:
        op, terms = type(expression).__name__, expression.args
    return reduce(lambda a, b: node(op, a, b), map(_evaluated, terms))


def number(value: float) -> Tensor:
    """Return a number or size as an fp32 tensor. Given a bare `Size`, PyTorch would use its example value."""
    return cast(integers([value]) if isinstance(value, Size) else torch.tensor(value), torch.float32)


def arange(count: int) -> Tensor:
    """Return 0, 1, ... as fp32. It is a constant unless `count` is a `Size`."""
    if not isinstance(count, Size):
        return torch.arange(count, dtype=torch.float32)
    end = node("Squeeze", integers([count]), torch.tensor([0]), shape=[])
    return cast(node("Range", torch.tensor(0), end, torch.tensor(1), shape=[count]), torch.float32)
