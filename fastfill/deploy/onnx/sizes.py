"""Sizes that are known only when the graph runs."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy

EXAMPLE = 4099  # large, so that no size is taken for a 1 that broadcasts


def _arithmetic(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., int], Callable[..., int]]:
    def apply(a: Any, b: Any) -> int:
        if not isinstance(a, int) or not isinstance(b, int):
            return NotImplemented
        return size(sympy.expand(function(formula(a), formula(b))), function(int(a), int(b)))

    return apply, lambda a, b: apply(b, a)


class Size(int):
    """A formula in the inputs' sizes. As an int it is an example, on which checks and branches are decided."""

    formula: sympy.Expr

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)

    def __neg__(self) -> int:
        return 0 - self


def size(expression: sympy.Expr, example: int) -> int:
    """Return a `Size`, or a plain int if the expression is constant."""
    if expression.is_number:
        return int(expression)
    result = Size(example)
    result.formula = expression
    return result


def unknown(name: str) -> int:
    return size(sympy.Symbol(name, integer=True, positive=True), EXAMPLE)


def formula(value: int) -> sympy.Expr:
    return value.formula if isinstance(value, Size) else sympy.Integer(value)


def same(a: Sequence[int], b: Sequence[int]) -> bool:
    """Return whether two shapes are equal for every input, and not only for the example."""
    return list(map(formula, a)) == list(map(formula, b))


def round_up(value: int, multiple: int) -> int:
    """Round up to a multiple, with a formula that still simplifies when it is halved."""
    return (value + multiple - 1) // multiple * multiple
