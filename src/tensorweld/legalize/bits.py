"""Ops that only read bits in another way."""

from __future__ import annotations

import functools

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.legalize.lowering import Context, Lowered, lowers


def _unsigned(x: Value) -> Value:
    return x if x.dtype.is_bool else ops.bitcast(x, x.dtype.unsigned)


@lowers(ops.Repack)
def _repack(op: ops.Repack, context: Context) -> Lowered:
    bits, old, new = _unsigned(op.x), op.x.dtype.bits, op.dtype.bits
    if new < old:
        pieces = ops.broadcast_leading(bits, op.shape) >> ops.iota(op.shape, -1, bits.dtype) * new
        if op.dtype.is_bool:
            return (pieces & 1).ne(0)
        return ops.bitcast(ops.convert(pieces, op.dtype.unsigned), op.dtype)
    wide = ops.convert(bits, op.dtype.unsigned)
    shifted = [ops.index_axis(wide, -1, at) << at * old for at in range(new // old)]
    return ops.bitcast(functools.reduce(ops.Or, shifted), op.dtype)


@lowers(ops.Real, ops.Imag)
def _part_of_a_real_number(op: ops.Real | ops.Imag, context: Context) -> Lowered:
    return op.x if isinstance(op, ops.Real) else ops.splat(0, op.type)
