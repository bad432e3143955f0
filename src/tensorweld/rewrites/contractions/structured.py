"""Matrices that are symmetric or diagonal by construction."""

from __future__ import annotations

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.node import Result, Value
from tensorweld.ir.ops import Dot, Transpose
from tensorweld.ir.ops.reductions import overwriting
from tensorweld.ir.region import Region
from tensorweld.ir.types import Array
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.contractions.contraction import Contraction
from tensorweld.rewrites.contractions.dots import vanishes_by_zero
from tensorweld.rewrites.contractions.labels import Labelled, arranged, peel_view
from tensorweld.rewrites.contractions.monoids import is_neutral, rounds
from tensorweld.rewrites.rule import rule

_DEPTH = 6
_LARGEST_MASK = 1 << 24
_SWAP = 1, 0


@rule(Transpose, default=False)
def transpose_symmetric_simplify(op: Transpose, context: Context) -> Value | None:
    """A symmetric matrix, such as a + a^T or a a^T, is its own transpose."""
    is_square = op.perm == _SWAP and op.shape == op.x.shape
    return op.x if is_square and _is_symmetric(op.x, context.numerics.reorders, _DEPTH) else None


def _is_symmetric(x: Value, reorders: bool, depth: int) -> bool:
    match x:
        case ops.Splat():
            return True
        case ops.Constant():
            return x.evaluate().tobytes() == x.evaluate().T.tobytes()
        case ops.Broadcast():
            return x.x.size == 1
        case ops.Binary(a, b) if x.commutative and (_swaps(a, b) or _swaps(b, a)):
            return True
        case Dot(a, b, dims) if a.rank == b.rank == 2 and not dims.lhs_batch:
            same_axis = dims.lhs_contracting == dims.rhs_contracting
            is_gram = a is b if same_axis else _swaps(a, b) or _swaps(b, a)
            return is_gram and (reorders or not rounds(x.dtype))
        case ops.Elementwise() if depth:
            return all(_is_symmetric(operand, reorders, depth - 1) for operand in x.inputs)
    return False


def _swaps(x: Value, source: Value) -> bool:
    return isinstance(x, Transpose) and x.perm == _SWAP and x.x is source


@rule(Dot, default=False)
def diagonal_tensor_dot_general_rewrite(op: Dot, context: Context) -> Value | None:
    """A product with a diagonal matrix scales the other operand, if that is finite."""
    product = Contraction.of(op)
    if len(product.summed) != 1 or {x.dtype for x in op.inputs} != {op.dtype}:
        return None
    (summed,) = product.summed
    for matrix, other in (product.lhs, product.rhs), (product.rhs, product.lhs):
        free = [label for label in matrix.labels if label not in other.labels]
        if matrix.value.rank != 2 or len(free) != 1:
            continue
        if vanishes_by_zero(other.value, op.dtype, context.numerics) and (
            scales := _diagonal(matrix.value)
        ):
            labels = tuple(free[0] if label == summed else label for label in other.labels)
            factors = Labelled(scales, (free[0],)), Labelled(other.value, labels)
            return ops.Mul(*(arranged(x, product.out) for x in factors))
    return None


def _diagonal(x: Value) -> Value | None:
    """The diagonal of a square matrix that is zero elsewhere."""
    if x.shape[0] != x.shape[1] or not 1 < x.size <= _LARGEST_MASK:
        return None
    match x:
        case ops.Select(mask, kept, rest) if is_neutral(ops.Add, rest):
            if np.array_equal(_evaluated(mask), np.eye(x.shape[0], dtype=bool)):
                source = Labelled(kept, (0, 1))
                while source.value.rank > 1 and (inner := peel_view(source)):
                    source = inner
                is_vector = source.value.shape == x.shape[:1]
                return source.value if is_vector else ops.diagonal(kept)
        case Result(ops.Scatter(body, (base,), indices, (updates,), dims) as scatter):
            stores = body == overwriting(x.dtype) or scatter.monoid is ops.Add
            if stores and is_neutral(ops.Add, base) and updates.rank == 1 and not dims.window:
                pairs = np.repeat(np.arange(x.shape[0]), 2).reshape(-1, 2)
                is_in_order = dims.index_vector == 1 and np.array_equal(_evaluated(indices), pairs)
                return updates if is_in_order else None
    return None


def _evaluated(x: Value) -> Array:
    """Its elements, or none if they depend on data."""
    region = Region((), (x,))
    plain = ops.Elementwise | ops.View | ops.Concat | ops.Iota | ops.Splat | ops.Constant
    is_closed = all(isinstance(n, plain) for n in region.nodes)
    return region.evaluate()[0] if is_closed else np.zeros(0)
