"""Small integers packed into bytes and words, the first in the lowest bits."""

from __future__ import annotations

import math

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import BF16, F32, U16, U32, Shape
from tensorweld.runtime.linking import release_pages


def unpack(packed: Value, bits: int) -> Value:
    """Each unsigned element along the last axis becomes as many as it holds."""
    each = packed.dtype.bits // bits
    if each == 1:
        return packed
    shape = (*packed.shape, each)
    codes = (ops.broadcast_leading(packed, shape) >> ops.iota(shape, -1, packed.dtype) * bits) & (
        2**bits - 1
    )
    return ops.reshape(codes, (*packed.shape[:-1], packed.shape[-1] * each))


def pack(codes: Value, bits: int) -> Value:
    """Codes from 0 to 2**bits - 1 along the last axis, which they must fill whole words of."""
    each = U32.bits // bits
    shape = (*codes.shape[:-1], codes.shape[-1] // each, each)
    placed = ops.reshape(ops.convert(codes, U32), shape) << ops.iota(shape, -1, U32) * bits
    return ops.reduce(ops.Or, placed, (len(shape) - 1,))


def as_words(packed: Value, shape: Shape) -> Value:
    """Bytes as words in this shape. Those of a weight stay where they are."""
    source = packed
    while isinstance(source, ops.Reshape):
        source = source.x
    if isinstance(source, ops.Weight | ops.Constant):
        words = source.literal.array.reshape(-1).view(U32.numpy).reshape(shape)
        return (
            ops.weight(source.name, words)
            if isinstance(source, ops.Weight)
            else ops.constant(words)
        )
    return ops.Repack(ops.reshape(packed, (*shape, packed.size // max(math.prod(shape), 1))), U32)


def as_bf16_if_exact(scales: Value) -> Value:
    """The scales in bf16 if that is exact, as for a bf16 model: a tenth less to stream."""
    if not isinstance(scales, ops.Weight | ops.Constant) or scales.dtype is not F32:
        return scales
    is_exact = not scales.literal.array.reshape(-1).view(U16.numpy)[::2].any()
    release_pages(scales.literal.array)
    if is_exact and isinstance(scales, ops.Constant):
        return ops.constant(scales.literal.array.astype(BF16.numpy))
    return ops.convert(scales, BF16) if is_exact else scales


def per_element(blocks: Value, axis: int, block: int, extent: int) -> Value:
    """Repeat each entry along the axis for the elements of its block, `extent` in all."""
    before, count, after = blocks.shape[:axis], blocks.shape[axis], blocks.shape[axis + 1 :]
    kept = ops.other_axes(blocks.rank + 1, (axis + 1,))
    repeated = ops.broadcast(blocks, (*before, count, block, *after), kept)
    return ops.slice_axis(ops.reshape(repeated, (*before, count * block, *after)), axis, 0, extent)


def scaled(codes: Value, scales: Value, zeros: Value) -> Value:
    return (ops.convert(codes, scales.dtype) - ops.convert(zeros, scales.dtype)) * scales


def dequantize(codes: Value, scales: Value, zeros: Value, axis: int, block: int) -> Value:
    """With a scale and a zero point for each block along the axis."""
    return scaled(codes, *(per_element(x, axis, block, codes.shape[axis]) for x in (scales, zeros)))
