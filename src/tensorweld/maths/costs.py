"""What an op costs for each vector of elements, in instructions as cheap as an addition."""

from __future__ import annotations

import functools

from tensorweld.ir import ops
from tensorweld.ir.node import Node
from tensorweld.ir.region import Region
from tensorweld.maths.expansion import expansion_of, is_primitive

_COMPLEX_FUNCTION, _COMPLEX_ARITHMETIC = 100, 4


def cost(node: Node) -> int:
    """It is the same at every rank, and 0 for a node that is not elementwise."""
    if not isinstance(node, ops.Elementwise):
        return 0
    own = vars(node)
    if (found := own.get("_cost")) is None:
        found = own["_cost"] = _elementwise_cost(node)
    return found


def _elementwise_cost(node: ops.Elementwise) -> int:
    if node.dtype.is_complex or node.inputs[0].dtype.is_complex:
        return _COMPLEX_FUNCTION if isinstance(node, ops.Function) else _COMPLEX_ARITHMETIC
    if isinstance(node, ops.WordDot):
        return len(node.xs)
    if isinstance(node, ops.Word):
        return 0  # its parts are mostly one load
    return _primitive_cost(node) if is_primitive(node) else _total(expansion_of(node))


@functools.cache
def _total(region: Region) -> int:
    return sum(map(cost, region.nodes))


def _primitive_cost(op: ops.Elementwise) -> int:
    match op:
        case ops.Bitcast():
            return 0
        case ops.Div(_, divisor) | ops.Rem(_, divisor) if op.dtype.is_integer:
            return 6 if isinstance(divisor, ops.Splat) else 40
        case ops.Div() | ops.Sqrt() | ops.Lookup() | ops.Popcount() | ops.CountLeadingZeros():
            return 6
        case ops.Max() | ops.Min() if op.dtype.is_float:
            return 3
        case ops.Convert(x) if x.dtype.is_float and op.dtype.is_integer:
            return 4
    return 1
