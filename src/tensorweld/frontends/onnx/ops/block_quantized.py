"""Products and lookups on weights that are quantized in blocks, and stay so in memory."""

from __future__ import annotations

import math

import numpy as np

from tensorweld.frontends.layers.broadcasting import broadcast_to
from tensorweld.frontends.layers.packing import (
    as_bf16_if_exact,
    as_words,
    dequantize,
    pack,
    per_element,
    scaled,
    unpack,
)
from tensorweld.frontends.onnx.contrib import MICROSOFT, accept_only
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.ops.indexing import positions
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I32, U8, U32

_WIDTHS = 2, 4, 8
_ROUNDS_ACTIVATIONS = 4
"""The accuracy level that allows it."""
_USUAL_BLOCK, _LONGEST_BLOCK = 32, 256


@imports("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(op: Op) -> Value:
    accept_only(op, "K N bits block_size accuracy_level", 6, {"weight_prepacked": 0})
    x, packed, zeros, bias = op.input(0), op.input(1), op.optional(3), op.optional(5)
    depth, rows, bits, block = op["K"], op["N"], op.get("bits", 4), op["block_size"]
    if bits not in _WIDTHS:
        raise op.unsupported(f"bits is {bits}, not 2, 4 or 8")
    op.require(block >= 16 and block.bit_count() == 1, f"block_size is {block}")
    op.require(x.shape[-1:] == (depth,), f"K is {depth}, but A is {x.type}")
    blocks = math.ceil(depth / block)
    shape = (rows, blocks, block * bits // 8)
    fits = packed.dtype is U8 and packed.size == math.prod(shape)
    op.require(fits, f"B must be ui8{list(shape)}, not {packed.type}")
    words = as_words(packed, (rows, blocks, block * bits // U32.bits))
    scales = ops.reshape(as_bf16_if_exact(op.input(2)), (rows, blocks))
    if zeros is None:
        zeros = ops.full(scales.shape, 2 ** (bits - 1), U8)
    elif zeros.dtype is U8:
        zeros = unpack(ops.reshape(zeros, (rows, math.ceil(blocks * bits / 8))), bits)
        zeros = ops.slice_axis(zeros, 1, 0, blocks)
    wide, rounds = ops.widened(x), op.get("accuracy_level") == _ROUNDS_ACTIVATIONS
    if (groups := op.optional(4)) is not None:
        wide, words, rounds = *_by_group(op, wide, words, groups, bits), False
    y: Value = ops.QuantizedDot(wide, words, scales, ops.reshape(zeros, scales.shape), bits, rounds)
    return ops.convert(y if bias is None else y + broadcast_to(ops.widened(bias), y.shape), x.dtype)


def _by_group(op: Op, x: Value, words: Value, groups: Value, bits: int) -> tuple[Value, Value]:
    """Both operands reordered, so that the columns which g_idx gives one scale lie together."""
    (rows, blocks, _), block, depth = words.shape, op["block_size"], x.shape[-1]
    known = op.constant(groups)
    if known is None or not np.array_equal(np.sort(known[:depth]), np.arange(depth) // block):
        raise op.unsupported("g_idx must be constant, and give each block block_size columns")
    order = np.concatenate([known[:depth].argsort(kind="stable"), np.arange(depth, blocks * block)])
    codes = ops.take(
        unpack(ops.reshape(words, (rows, words.size // rows)), bits), ops.constant(order), 1
    )
    return ops.take(x, ops.constant(order[:depth]), x.rank - 1), ops.reshape(
        pack(codes, bits), words.shape
    )


@imports("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(op: Op) -> Value:
    accept_only(op, "bits block_size gather_axis quantize_axis", 4)
    data, indices, scales, zeros = op.input(0), op.input(1), op.input(2), op.optional(3)
    if not data.dtype.is_integer:
        raise op.unsupported(f"data of type {data.dtype} is not supported")
    gathered = op.axis(op.get("gather_axis", 0), data.rank)
    blocked = op.axis(op.get("quantize_axis", 1), data.rank)
    bits, block, is_bytes = op.get("bits", 4), op.get("block_size", 128), data.dtype is U8
    if is_bytes:
        op.require(bits in _WIDTHS, f"bits is {bits}, not 2, 4 or 8")
        op.require(blocked == data.rank - 1 != gathered, "bytes are packed along the last axis")
    extents = list(data.shape)
    extents[blocked] = math.ceil(extents[blocked] * (8 // bits if is_bytes else 1) / block)
    op.require(list(scales.shape) == extents, f"the scales must be {extents}, not {scales.type}")
    indices = positions(op, indices, [data.shape[gathered]])
    block_at = indices / block if gathered == blocked else indices
    codes, scales = ops.take(data, indices, gathered), ops.take(scales, block_at, gathered)
    if zeros is None:
        zeros = ops.full(scales.shape, 2 ** (bits - 1) * is_bytes, U8)
    else:
        zeros = ops.take(zeros, block_at, gathered)
        if is_bytes:
            zeros = ops.slice_axis(unpack(zeros, bits), zeros.rank - 1, 0, scales.shape[-1])
    op.require(zeros.shape == scales.shape, "the zero points do not fit the scales")
    if gathered == blocked:
        rows = scaled(codes, ops.widened(scales), zeros)
    else:
        axis = blocked + (indices.rank - 1) * (blocked > gathered)
        codes = unpack(codes, bits) if is_bytes else codes
        rows = dequantize(codes, ops.widened(scales), zeros, axis, block)
    return ops.convert(rows, scales.dtype)


def quantized_product(op: Op, x: Value, at: int, is_transposed: bool = False) -> Value | None:
    """`x @ W`, or `x @ W.T`, if input `at` is a matrix W that is dequantized from weights.

    Its codes are packed anew when the program is loaded, and it never exists as floats.
    """
    source, depth_axis = op.producer(at), int(is_transposed)
    if source and source.node.function == ("", "Transpose", "") and op.input(at).rank == 2:
        depth_axis = source.get("perm", (1, 0))[depth_axis]
        source = source.producer(0)
    if not source or source.type != "DequantizeLinear" or source.node.domain not in ("", MICROSOFT):
        return None
    codes, scales, zeros = source.input(0), source.input(1), source.optional(2)
    zeros = ops.full(scales.shape, 0, I32) if zeros is None else zeros
    bits = codes.dtype.bits
    if (
        not (codes.dtype.is_integer and bits in _WIDTHS and codes.rank == 2 and codes.size)
        or not (x.rank and x.shape[-1] == codes.shape[depth_axis] and x.dtype.is_float)
        or any(map(op.context.sources, (codes, scales, zeros)))
    ):
        return None
    order = (1 - depth_axis, depth_axis)
    codes, lowest = ops.transpose(codes, order), codes.dtype.limits[0]
    rows, depth = codes.shape
    span = source.get("block_size", 0) if scales.size > 1 else 0
    is_along_depth = scales.size > 1 and source.get("axis", 1) % 2 == depth_axis
    block = math.gcd(span, _LONGEST_BLOCK) if 0 < span < depth else _USUAL_BLOCK
    if is_along_depth != bool(span) or block * bits < U32.bits:
        return None  # A scale would serve less than a word of a row's codes.
    blocks = math.ceil(depth / block)

    def by_block(table: Value) -> Value:
        if not span:
            return ops.broadcast(ops.reshape(table, (table.size,)), (rows, blocks), (0,))
        return per_element(ops.transpose(table, order), 1, math.ceil(span / block), blocks)

    unsigned = ops.pad_axis(ops.convert(codes, I32) - lowest, 1, 0, blocks * block - depth)
    words = pack(ops.reshape(unsigned, (rows, blocks, block)), bits)
    if isinstance(zeros, ops.Splat):
        zeros = ops.full((rows, blocks), int(zeros.value) - lowest, U8)
    else:
        zeros = ops.convert(by_block(ops.convert(zeros, I32) - lowest), U8)
    return ops.QuantizedDot(x, words, by_block(as_bf16_if_exact(scales)), zeros, bits, False)
