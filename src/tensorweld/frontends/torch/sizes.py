"""PyTorch's symbolic numbers, which are SymPy expressions, as dynamic dimensions or as scalars."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.frontends.dynamic.context import ImportContext
from tensorweld.frontends.layers.functions import floored_quotient, floored_remainder, truncated
from tensorweld.ir import dims, ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import BOOL, F64, I64

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool

_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": lambda *xs: sum(xs),
    "Mul": lambda *xs: math.prod(xs),
    "Pow": lambda x, n: math.prod([x] * n),
    "PowByNatural": lambda x, n: math.prod([x] * n),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": lambda *xs: functools.reduce(dims.maximum, xs),
    "Min": lambda *xs: functools.reduce(dims.minimum, xs),
    "Abs": abs,
    "Identity": lambda x: x,
}


def _in_floats(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *xs: function(*(ops.convert(x, F64) for x in xs))


def _chained(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda *xs: functools.reduce(function, xs)


_ON_SCALARS: dict[str, Callable[..., Value]] = {
    **{name: _chained(getattr(ops, name)) for name in ("Add", "Mul", "Max", "Min", "And", "Or")},
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), ops.Pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), floored_quotient),
    **dict.fromkeys(("Mod", "PythonMod"), floored_remainder),
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), _in_floats(ops.Div)),
    **dict.fromkeys(("FloorToInt", "floor"), _in_floats(ops.Floor)),
    **dict.fromkeys(("CeilToInt", "ceiling"), _in_floats(ops.Ceil)),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), _in_floats(truncated)),
    **{
        f"OpaqueUnaryFn_{name.lower()}": _in_floats(getattr(ops, name))
        for name in ("Sqrt", "Exp", "Log", "Log2", "Sin", "Cos", "Tan", "Tanh")
    },
    "RoundToInt": _in_floats(ops.RoundEven),
    "ToFloat": _in_floats(lambda x: x),
    "Identity": lambda x: x,
    "Abs": ops.Abs,
    "Not": ops.Not,
    "Equality": Value.eq,
    "Unequality": Value.ne,
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
}


def _expression(number: Any) -> Any:
    return number.node.expr


class Symbols:
    """What PyTorch's symbols stand for in one import: each a size, or a computed scalar."""

    def __init__(self, context: ImportContext) -> None:
        self._context = context
        self._bound: dict[Any, int | Value] = {}

    def bind(self, number: Any, meaning: int | Value) -> None:
        """If the number is a symbol that has no meaning yet."""
        if isinstance(number, SYMBOLIC):
            for symbol in _expression(number), number.node._expr:
                if symbol.is_Symbol:
                    self._bound.setdefault(symbol, meaning)
            if isinstance(number, torch.SymBool):  # It is spelled as a test of an integer.
                for symbol in _expression(number).free_symbols:
                    self._bound.setdefault(symbol, meaning)

    def require(self, number: Any, size: int, place: str) -> None:
        """The guard tells the environment that both are one size."""
        is_known = isinstance(number, int) or _expression(number).free_symbols <= set(self._bound)
        if is_known and not dims.are_equal(wanted := self.size(number), size):
            raise ArgumentError(f"{place} must be {int(wanted)}, not {int(size)}")

    def size(self, number: Any) -> int:
        """One that the program computes breaks the graph."""
        return self._size(_expression(number)) if isinstance(number, SYMBOLIC) else number

    def scalar(self, number: Any) -> Value:
        return self._scalar(_expression(number))

    def _meaning(self, symbol: Any) -> int | Value:
        if symbol not in self._bound:
            raise UnsupportedError(f"no input gives the size {symbol}")
        return self._bound[symbol]

    def _is_of_sizes(self, expression: Any) -> bool:
        if expression.is_Symbol:
            return not isinstance(self._meaning(expression), Value)
        is_known = expression.is_Integer or type(expression).__name__ in _ON_SIZES
        return is_known and all(map(self._is_of_sizes, expression.args))

    def _size(self, expression: Any) -> int:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol and not isinstance(size := self._meaning(expression), Value):
            return dims.resolved(size)
        function = _ON_SIZES.get(type(expression).__name__)
        if function and all(x.is_integer for x in expression.args):
            return dims.resolved(function(*map(self._size, expression.args)))
        return self._context.sizes(self._scalar(expression))[0]

    def _scalar(self, expression: Any) -> Value:
        name, is_integer = type(expression).__name__, getattr(expression, "is_integer", False)
        if name in ("BooleanTrue", "BooleanFalse"):
            return ops.scalar(bool(expression), BOOL)
        if self._is_of_sizes(expression):
            return ops.scalar(self._size(expression), I64)
        if not expression.free_symbols and expression.is_number:
            return ops.scalar(float(expression), F64)
        if expression.is_Symbol:
            found = self._meaning(expression)
            assert isinstance(found, Value)
        elif name == "Piecewise":
            found = self._scalar(expression.args[-1][0])
            for choice, condition in expression.args[-2::-1]:
                found = ops.Select(self._scalar(condition), self._scalar(choice), found)
        elif name in _ON_SCALARS:
            xs = [self._scalar(x) for x in expression.args]
            is_float = any(x.dtype.is_float for x in xs)
            found = _ON_SCALARS[name](*(ops.convert(x, F64) if is_float else x for x in xs))
        else:
            raise UnsupportedError(f"the function {name} of sizes is not supported")
        return ops.convert(found, I64) if is_integer else found
