"""Evaluates the small tensors that decide shapes, on ints and `Dim`s."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorweld.frontends.dynamic import conditions
from tensorweld.frontends.dynamic.ranges import range_of
from tensorweld.ir import dims, ops
from tensorweld.ir.dims import Dim
from tensorweld.ir.node import MultiOp, Node, Parameter, Value
from tensorweld.ir.types import Array, TensorType

SMALL = 64
"""The most elements of a tensor that is taken for sizes."""
FOLDED_SIZE = 256
_NEVER_FOLDED = (
    Parameter | ops.Seed | ops.Weight | ops.Check | ops.While | ops.Case | ops.CustomCall
    | ops.Opaque | ops.Rng | ops.RngBitGenerator
)  # fmt: skip


def _quotient(dividend: Any, divisor: Any) -> Any:
    """It rounds toward zero."""
    if divisor == 0:
        return -1
    return abs(dividend) // abs(divisor) * (1 if (dividend < 0) == (divisor < 0) else -1)


def _minimum(left: int, right: int) -> int:
    """A tile's size stays symbolic. A guard would give an axis of one tile its own code."""
    left, right = dims.resolved(left), dims.resolved(right)
    for tile, rest in (left, right), (right, left):
        if dims.is_backed(tile) and not dims.is_backed(rest) and range_of(tile)[1] > 1:
            low, high = range_of(rest - tile)
            if low < 0 < high:
                return dims.from_atom(dims.Apply("min", *sorted((tile, rest), key=dims.key_of)))
    return dims.minimum(left, right)


_ARITHMETIC: dict[type[Node], Callable[..., Any]] = {
    ops.Add: operator.add,
    ops.Sub: operator.sub,
    ops.Mul: operator.mul,
    ops.Neg: operator.neg,
    ops.Abs: abs,
    ops.Min: _minimum,
    ops.Max: dims.maximum,
    ops.Clamp: lambda low, x, high: dims.minimum(dims.maximum(x, low), high),
    ops.Div: _quotient,
    ops.Rem: lambda a, b: a - _quotient(a, b) * b,
    ops.Sign: conditions.sign,
}
_MOVING = ops.View | ops.Concat | ops.Pad | ops.Select | ops.Gather
_MOVING_BLOCKS = ops.DynamicSlice | ops.DynamicUpdateSlice


def evaluate(node: Node, operands: list[Any]) -> Any:
    """On arrays of numbers."""
    assert isinstance(node, Value | MultiOp)
    with np.errstate(all="ignore"):
        result = node.evaluate(*operands)
    return np.asarray(result) if isinstance(node, Value) else result


def is_small(type_: TensorType, most: int = SMALL) -> bool:
    return Dim not in map(type, type_.shape) and type_.size <= most and not type_.is_token


def is_cheap(node: Node) -> bool:
    """Whether it costs next to nothing to evaluate. A large constant may be a lookup table."""
    if isinstance(node, _NEVER_FOLDED):
        return False
    if isinstance(node, ops.Constant | ops.Splat):
        return Dim not in map(type, node.shape)
    is_lookup = isinstance(node, ops.Slice | ops.DynamicSlice | ops.Gather)
    read = () if is_lookup else (x.type for x in node.inputs)
    return all(is_small(type_, FOLDED_SIZE) for type_ in (*node.types, *read))


def holds_sizes(value: Node) -> bool:
    """Whether its elements may be symbols. Narrower integers would wrap."""
    return _is_wide(value) and value.types[0].dtype.is_signed


def _is_wide(value: Node) -> bool:
    if not isinstance(value, Value) or not is_small(value.type):
        return False
    return value.dtype.is_integer and value.dtype.bits >= 32


def is_symbolic(node: Node) -> bool:
    """Whether `evaluate_sizes` takes it, given that its operands can be evaluated."""
    if not isinstance(node, Value) or dims.dims_in((node.fields, node.types)):
        return isinstance(node, ops.Extent)
    if not all(is_small(x.type) for x in (node, *node.inputs)):
        return False
    if node.dtype.is_bool:
        is_logic = isinstance(node, ops.Elementwise | ops.View | ops.Concat)
        return is_logic and all(x.dtype.is_bool or _is_wide(x) for x in node.inputs)
    if not _is_wide(node):
        return False
    if isinstance(node, ops.Reduce | ops.Convert):
        return node.inputs[0].dtype.is_bool or _is_wide(node.inputs[0])
    return type(node) in _ARITHMETIC or isinstance(node, _MOVING | _MOVING_BLOCKS | ops.Check)


def evaluate_sizes(node: Value, operands: list[Array]) -> Array:
    """Integers and booleans that depend on sizes are arrays of objects."""
    if isinstance(node, ops.Extent):
        return _objects([node.of], ())
    if not any(x.dtype == object for x in operands):
        return np.asarray(evaluate(node, operands))
    if function := _element_function(node):
        columns = (x.astype(object).flat for x in operands)
        return _objects([function(*xs) for xs in zip(*columns)], node.shape)
    if node.dtype.is_bool:
        return np.asarray(evaluate(node, [*map(exactly, operands, node.inputs)]))
    moved = range(len(operands))
    if isinstance(node, ops.Gather | _MOVING_BLOCKS):
        moved = range(1 + isinstance(node, ops.DynamicUpdateSlice))
    typed = (
        x.astype(object) if at in moved else exactly(x, node.inputs[at])
        for at, x in enumerate(operands)
    )
    result = node.evaluate(*typed)
    return result if isinstance(result, np.ndarray) else _objects([result], ())


def _element_function(node: Value) -> Callable[..., Any] | None:
    if isinstance(node, ops.Select) and not node.dtype.is_bool:
        return conditions.select
    if node.dtype.is_bool:
        return conditions.function_of(node)
    if isinstance(node, ops.Convert) and node.x.dtype.is_bool:
        return lambda x: int(bool(x))
    function = (lambda x: x) if isinstance(node, ops.Convert) else _ARITHMETIC.get(type(node))
    if function is None or (node.dtype.is_signed and node.inputs[0].dtype.is_signed):
        return function
    low, high = node.dtype.limits

    def wrapping(*xs: int) -> int:
        size: int = function(*xs)
        return size if low <= size <= high else (size - low) % (high - low + 1) + low

    return wrapping


def exactly(sizes: Array, value: Value) -> Array:
    """Specialized."""
    if sizes.dtype != object:
        return sizes
    if value.dtype.is_bool:
        return sizes.astype(bool)
    low, high = value.dtype.limits
    wrapped = [(int(n) - low) % (high - low + 1) + low for n in sizes.flat]
    return np.array(wrapped, value.dtype.numpy).reshape(sizes.shape)


def _objects(items: list[Any], shape: tuple[int, ...]) -> Array:
    array = np.empty(len(items), object)
    array[:] = items
    return array.reshape(shape)
