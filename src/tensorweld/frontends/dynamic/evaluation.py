"""Evaluates the small tensors that decide shapes, on ints and `Dim`s."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorweld.ir import dims, ops
from tensorweld.ir.node import MultiOp, Node, Value
from tensorweld.ir.types import Array

SMALL = 64
"""The most elements of a tensor that is taken for sizes."""


def _quotient(dividend: Any, divisor: Any) -> Any:
    """It rounds toward zero."""
    if divisor == 0:
        return -1
    return abs(dividend) // abs(divisor) * (1 if (dividend < 0) == (divisor < 0) else -1)


_ARITHMETIC: dict[type[Node], Callable[..., Any]] = {
    ops.Add: operator.add,
    ops.Sub: operator.sub,
    ops.Mul: operator.mul,
    ops.Neg: operator.neg,
    ops.Abs: abs,
    ops.Min: dims.minimum,
    ops.Max: dims.maximum,
    ops.Clamp: lambda low, x, high: dims.minimum(dims.maximum(x, low), high),
    ops.Div: _quotient,
    ops.Rem: lambda a, b: a - _quotient(a, b) * b,
    ops.Sign: lambda x: (x > 0) - (x < 0),
}
_MOVING = ops.View | ops.Concat | ops.Pad | ops.Select | ops.Gather
_MOVING_BLOCKS = ops.DynamicSlice | ops.DynamicUpdateSlice


def evaluate(node: Node, operands: list[Any]) -> Any:
    """On arrays of numbers."""
    assert isinstance(node, Value | MultiOp)
    with np.errstate(all="ignore"):
        result = node.evaluate(*operands)
    return np.asarray(result) if isinstance(node, Value) else result


def holds_sizes(value: Node) -> bool:
    """Whether its elements may be symbols. Narrower integers would wrap."""
    if not isinstance(value, Value) or any(dims.dims_in(value.shape)) or value.size > SMALL:
        return False
    return value.dtype.is_signed and value.dtype.bits >= 32


def is_symbolic(node: Node) -> bool:
    """Whether `evaluate_sizes` takes it, given that its operands can be evaluated."""
    if not isinstance(node, Value) or any(True for _ in dims.dims_in((node.fields, node.types))):
        return isinstance(node, ops.Extent)
    if node.size > SMALL:
        return False
    if node.dtype.is_bool:
        is_logic = isinstance(node, ops.Elementwise | ops.View | ops.Concat)
        return is_logic and all(x.dtype.is_bool or holds_sizes(x) for x in node.inputs)
    if not holds_sizes(node):
        return False
    if isinstance(node, ops.Reduce | ops.Convert):
        return node.inputs[0].dtype.is_bool or holds_sizes(node.inputs[0])
    return type(node) in _ARITHMETIC or isinstance(node, _MOVING | _MOVING_BLOCKS | ops.Check)


def evaluate_sizes(node: Value, operands: list[Array]) -> Array:
    """Integers are arrays of objects. Booleans are plain, so each comparison may be a guard."""
    if isinstance(node, ops.Extent):
        return _objects([node.of], ())
    if not any(x.dtype == object for x in operands):
        return np.asarray(evaluate(node, operands))
    function = _ARITHMETIC.get(type(node))
    if isinstance(node, ops.Compare):
        function = functools.partial(_compare, node.direction)
    elif isinstance(node, ops.Convert):
        function = functools.partial(_compare, "NE", 0) if node.dtype.is_bool else lambda x: x
    if function:
        columns = (x.astype(object).flat for x in operands)
        result = _objects([function(*xs) for xs in zip(*columns)], node.shape)
        return result.astype(bool) if node.dtype.is_bool else result
    moved = range(1, 3) if isinstance(node, ops.Select) else range(len(operands))
    if isinstance(node, ops.Gather | _MOVING_BLOCKS):
        moved = range(1 + isinstance(node, ops.DynamicUpdateSlice))
    typed = (
        x.astype(object) if at in moved else exactly(x, node.inputs[at])
        for at, x in enumerate(operands)
    )
    result = node.evaluate(*typed)
    return result if isinstance(result, np.ndarray) else _objects([result], ())


def exactly(sizes: Array, value: Value) -> Array:
    """Specialized."""
    if sizes.dtype != object:
        return sizes
    low, high = value.dtype.limits
    wrapped = [(int(n) - low) % (high - low + 1) + low for n in sizes.flat]
    return np.array(wrapped, value.dtype.numpy).reshape(sizes.shape)


def _compare(direction: str, left: int, right: int) -> bool:
    if direction in ("EQ", "NE"):  # Unlike `==`, this does not pass over what it cannot decide.
        return dims.are_equal(left, right) == (direction == "EQ")
    return bool(getattr(operator, direction.lower())(left, right))


def _objects(items: list[Any], shape: tuple[int, ...]) -> Array:
    array = np.empty(len(items), object)
    array[:] = items
    return array.reshape(shape)
