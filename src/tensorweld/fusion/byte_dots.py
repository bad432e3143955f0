"""An int8 matmul, in terms of dot-product instructions that take four bytes at a time."""

from __future__ import annotations

import functools
import math

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import I8, I32, U8, U32, Shape

_WORDS_IN_A_BLOCK = 8
_BYTES_IN_A_BLOCK = 4 * _WORDS_IN_A_BLOCK
_FEWEST_COLUMNS = 8


def as_byte_dots(op: ops.Dot) -> Value:
    """Processors multiply signed bytes by unsigned ones. Any others are shifted by 128."""
    dims, is_bytes = op.dims, {op.lhs.dtype, op.rhs.dtype} <= {I8, U8}
    length = math.prod(op.lhs.shape[axis] for axis in dims.lhs_contracting)
    if not is_bytes or op.dtype is not I32 or dims.lhs_batch or not op.size:
        return op
    if length < 2 * _BYTES_IN_A_BLOCK or op.rhs.size < _FEWEST_COLUMNS * length:
        return op
    rows = _lines(op.lhs, op.lhs_free + dims.lhs_contracting, length)
    columns = _lines(op.rhs, op.rhs_free + dims.rhs_contracting, length)
    lowered, raised = 128 * (rows.dtype is U8), 128 * (columns.dtype is I8)
    total: Value = ops.BlockProduct(
        _block_dot(), (_words(rows, lowered),), (_words(columns, raised),)
    )
    if raised:
        total -= ops.broadcast((_sums(rows) - length * lowered) * raised, total.shape, [0])
    if lowered:
        total += ops.broadcast(_sums(columns) * lowered, total.shape, [1])
    return ops.reshape(total, op.shape)


def _lines(x: Value, order: Shape, length: int) -> Value:
    return ops.reshape(ops.transpose(x, order), (x.size // length, length))


def _sums(lines: Value) -> Value:
    return ops.reduce(ops.Add, ops.convert(lines, I32), [1])


def _words(lines: Value, flipped: int) -> Value:
    """`[lines, blocks, words]`, with these bits of each byte flipped, and zeros at the end."""
    wide = ops.convert(ops.bitcast(lines, U8), U32)
    wide = wide ^ flipped if flipped else wide
    if rest := -lines.shape[1] % _BYTES_IN_A_BLOCK:
        wide = ops.pad_axis(wide, 1, 0, rest)
    shape = lines.shape[0], wide.shape[1] // _BYTES_IN_A_BLOCK, _WORDS_IN_A_BLOCK, 4
    return ops.reduce(ops.Or, ops.reshape(wide, shape) << ops.iota(shape, 3, U32) * 8, [3])


@functools.cache
def _block_dot() -> Region:
    words = scalar_parameters([U32] * 2 * _WORDS_IN_A_BLOCK)
    xs, codes = words[:_WORDS_IN_A_BLOCK], words[_WORDS_IN_A_BLOCK:]
    return Region(words, (ops.ByteDot(ops.scalar(0, I32), codes, xs, 255), ops.scalar(1, I32)))
