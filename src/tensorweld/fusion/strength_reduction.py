"""Strength reduction: cheaper forms of ops, for what is known of their operands."""

from __future__ import annotations

import math

import numpy as np

from tensorweld.analysis.value_ranges import range_of
from tensorweld.fusion.updates import beneath_views
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.region import Region
from tensorweld.ir.types import F32, F64, I8, I32, U8
from tensorweld.maths.doubleword import DoubleWord
from tensorweld.maths.exact import exact_reciprocal
from tensorweld.maths.floats import fma
from tensorweld.maths.powers import WholePower, float_power, is_special_exponent, log_of_size

_LARGEST_EXPONENT = 63
_WORTH_PACKING = 8
_WORTH_SHARING = 256
_LARGEST_TABLE = 1 << 20


def reduce_strength(main: Region, may_divide_by_fma: bool) -> Region:
    """A quotient's correction may underflow, which is slow unless subnormals are flushed."""

    def cheaper(op: Node) -> Value | None:
        if type(op) is ops.Pow and op.dtype.is_float:
            return _whole_power(op) or _sharing_logarithms(op)
        if isinstance(op, ops.Dot) and op.dtype.is_bool:
            return _by_counting(op)
        is_division = isinstance(op, ops.Div) and op.dtype in (F32, F64)
        return _by_reciprocal(*op.inputs) if is_division and may_divide_by_fma else None

    def visit(op: Node) -> Value | None:
        return new if (new := cheaper(op)) and should_run(OptKind.CANONICALIZE, op, new) else None

    return main.transform(visit) if any(map(cheaper, main.all_nodes())) else main


def _by_reciprocal(x: Value, divisor: Value) -> Value | None:
    if not (parts := isinstance(divisor, ops.Splat) and exact_reciprocal(divisor.value, x.dtype)):
        return None
    return fma(x, parts[0], x * parts[1]) if parts[1] else x * parts[0]


def _by_counting(op: ops.Dot) -> Value | None:
    """A product of boolean matrices counts its terms, so that it takes dot-product instructions."""
    sides = (op.lhs, op.lhs_free), (op.rhs, op.rhs_free)
    reuse = min(math.prod(x.shape[axis] for axis in free) for x, free in sides)
    if not all(x.dtype.is_bool for x in op.inputs) or reuse < _WORTH_PACKING:
        return None
    return ops.Dot(ops.Convert(op.lhs, U8), ops.Convert(op.rhs, I8), op.dims, I32).ne(0)


def _is_whole(x: Node) -> bool:
    """Of the finite elements."""
    match x:
        case ops.View():
            return _is_whole(beneath_views(x))
        case ops.Splat():
            return bool(x.value % 1 == 0)
        case ops.Constant() if x.size <= _LARGEST_TABLE:
            return bool((np.rint(x.literal.array) == x.literal.array).all())
        case ops.Convert():
            return x.x.dtype.is_integer
        case ops.Add(y, ops.Splat() as z) | ops.Sub(y, ops.Splat() as z):  # as in a derivative
            return _is_whole(z) and _is_whole(y)
    return isinstance(x, ops.Iota)


def _whole_power(op: ops.Pow) -> Value | None:
    if not _is_whole(op.y) or (isinstance(op.y, ops.Splat) and is_special_exponent(op.y)):
        return None
    known = range_of(op.y)
    if not known.is_finite or (most := max(-known.low, known.high)) > _LARGEST_EXPONENT:
        return None
    return WholePower(op.x, op.y, max(int(most).bit_length(), 1), known.low < 0)


def _sharing_logarithms(op: ops.Pow) -> Value | None:
    """Over half of a power's work is the logarithm, which a repeated base needs only once."""
    base = op.x
    if not isinstance(base, ops.Broadcast) or op.dtype.is_narrow or op.size < _WORTH_SHARING:
        return None
    if not 1 < base.x.size <= op.size // 2:  # A scalar's is hoisted as it is.
        return None
    parts = (ops.broadcast(part, op.shape, base.dims) for part in log_of_size(base.x))
    return float_power(base, op.y, DoubleWord(*parts))
