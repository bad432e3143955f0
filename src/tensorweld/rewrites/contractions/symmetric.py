"""Matrices that are symmetric by construction."""

from __future__ import annotations

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops import Dot, Transpose
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.contractions.monoids import rounds
from tensorweld.rewrites.rule import rule

_DEPTH = 6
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
