"""Gram matrices of tall operands, as in the normal equations and in covariances.

A contraction's tasks divide its result, which is small here. This divides the rows instead, and
computes only one triangle.
"""

from __future__ import annotations

from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.region import Region
from tensorweld.ir.types import F32, F64

_COLUMNS = range(8, 513)
_SLAB_ROWS, _SLAB_WORK = 128, 1 << 16
"""The least that repay storing and adding a partial result."""
_FEWEST_SLABS, _MOST_SLABS = 4, 256


def with_partial_grams(main: Region) -> Region:
    """Length masks would not bound a routine's work, so a program that has any keeps its dots."""
    nodes = list(main.all_nodes())
    if not any(map(_partial_grams, nodes)) or any(isinstance(node, ops.Prefix) for node in nodes):
        return main
    return main.transform(_gram)


def _rows(x: Value, axis: int) -> tuple[Value, int, int]:
    """Beneath its views: a matrix, its axis that this one is, and the first row that is read."""
    if isinstance(x, ops.Transpose):
        return _rows(x.x, x.perm[axis])
    if isinstance(x, ops.Slice) and x is ops.slice_axis(x.x, axis, x.starts[axis], x.x.shape[axis]):
        whole, own, first = _rows(x.x, axis)
        return whole, own, first + x.starts[axis]
    return x, axis, 0


def _partial_grams(op: Node) -> ops.PartialGrams | None:
    if not isinstance(op, ops.Dot) or not op.rank == op.lhs.rank == op.rhs.rank == 2:
        return None
    if op.dims.lhs_batch or op.dtype not in (F32, F64) or op.dtype is not op.lhs.dtype:
        return None
    left, right = (_rows(x, axis) for x, (axis,) in zip(op.inputs, op.dims))
    if left != right or (n := op.shape[0]) not in _COLUMNS:
        return None
    rows = op.lhs.size // n
    count = min(rows // max(_SLAB_ROWS, 3 * n // 2, _SLAB_WORK // n**2), _MOST_SLABS)
    if count < _FEWEST_SLABS or isinstance(left[0], ops.Constant | ops.Weight):
        return None
    return ops.PartialGrams(*left, -(-rows // (1 << count.bit_length() - 1)))


def _gram(op: Node) -> Value | None:
    if not (partial := _partial_grams(op)):
        return None
    total = ops.reduce(ops.Add, partial.results[0], (0,))
    return total if should_run(OptKind.CANONICALIZE, op, total) else None
