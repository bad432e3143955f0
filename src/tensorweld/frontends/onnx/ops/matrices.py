"""Matrix products, Einstein sums and determinants."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.frontends.layers.broadcasting import broadcast_to
from tensorweld.frontends.layers.einsum import einsum
from tensorweld.frontends.onnx.contrib import MICROSOFT, accept_only
from tensorweld.frontends.onnx.matmul import matmul
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.ops.block_quantized import quantized_product
from tensorweld.frontends.onnx.qdq import dequantized_product
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, F64


def _turned(x: Value, turns: int) -> Value:
    return ops.matrix_transpose(x) if turns and x.rank > 1 else x


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    if x.dtype.is_integer and factor != int(factor):
        return ops.convert(ops.convert(x, F64) * factor, x.dtype)
    return x * factor


@imports("MatMul")
def matrix_product(op: Op) -> Value:
    a, b = op.input(0), op.input(1)
    op.require(a.dtype is b.dtype, f"{a.type} and {b.type} differ in element type")
    return dequantized_product(op) or quantized_product(op, a, 1) or matmul(a, b)


@imports("Gemm")
def general_matrix_product(op: Op) -> Value:
    a, b, c = _turned(op.input(0), op["transA"]), _turned(op.input(1), op["transB"]), op.optional(2)
    op.require(b.rank == 2 and a.dtype is b.dtype, f"{b.type} is no matrix of {a.dtype}")
    turns, wide = (
        (bool(op["transA"]), bool(op["transB"])),
        ops.widened(a) if a.dtype.is_float else a,
    )
    y = dequantized_product(op, *turns) or quantized_product(op, wide, 1, turns[1])
    y = _scaled(y or matmul(a, b, F32 if a.dtype.is_narrow else a.dtype), op["alpha"])
    if c is not None and op["beta"]:
        y += broadcast_to(_scaled(ops.convert(c, y.dtype), op["beta"]), y.shape)
    return ops.convert(y, a.dtype)


@imports("FusedMatMul", domain=MICROSOFT)
def fused_matrix_product(op: Op) -> Value:
    accept_only(op, "alpha transA transB transBatchA transBatchB", 2)
    factors = []
    for x, side in zip(op.inputs, "AB"):
        if op.get(f"transBatch{side}"):  # The rows come before the batch.
            x = ops.transpose(x, (*range(1, x.rank - 1), 0, x.rank - 1))
        factors.append(_turned(x, op.get(f"trans{side}")))
    return _scaled(matmul(factors[0], factors[1]), op.get("alpha", 1))


@imports("Einsum")
def einstein_sum(op: Op) -> Value:
    dtype = op.input(0).dtype
    return ops.convert(einsum(op["equation"], op.inputs, F32 if dtype.is_narrow else dtype), dtype)


def _eliminate(step: Value, carries: Sequence[Value], _: Sequence[Value]) -> Sequence[Value]:
    """One column of Gaussian elimination, with the largest pivot that is left."""
    a, determinant = carries
    down, across = a.rank - 2, a.rank - 1

    def line(x: Value, axis: int, at: Value) -> Value:
        return ops.reduce(
            ops.Add,
            ops.where(ops.iota(x.shape, axis).eq(ops.broadcast_leading(at, x.shape)), x, 0),
            [axis],
        )

    column = line(a, across, step)
    is_left = ops.iota(column.shape, -1) >= ops.broadcast_leading(step, column.shape)
    best = ops.arg_extreme(ops.Max, ops.where(is_left, ops.Abs(column), -1), down)
    pivot, pivot_row = line(column, down, best), ops.broadcast_over(line(a, down, best), [down], a)
    is_best = ops.iota(a.shape, down).eq(ops.broadcast_leading(best, a.shape))
    a = ops.where(is_best, ops.broadcast_over(line(a, down, step), [down], a), a)
    ratios = line(a, across, step) / ops.broadcast_leading(
        ops.where(pivot.eq(0), 1, pivot), column.shape
    )
    is_below = ops.iota(a.shape, down) > ops.broadcast_leading(step, a.shape)
    a = ops.where(is_below, a - ops.broadcast_leading(ratios, a.shape) * pivot_row, a)
    return a, determinant * ops.where(
        best.eq(ops.broadcast_leading(step, best.shape)), pivot, -pivot
    )


@imports("Det")
def determinant(op: Op) -> Value:
    x = op.input(0)
    op.require(x.rank >= 2 and x.shape[-1] == x.shape[-2], f"{x.type} is not square")
    start = ops.widened(x), ops.full(x.shape[:-2], 1, ops.widened(x).dtype)
    return ops.convert(ops.fori_loop(x.shape[-1], start, (), _eliminate)[1], x.dtype)
