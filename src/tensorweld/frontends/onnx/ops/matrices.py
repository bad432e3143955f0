"""Matrix products, Einstein sums and determinants."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Sequence

from tensorweld.frontends.layers.norms import widened
from tensorweld.frontends.onnx.broadcasting import stretched
from tensorweld.frontends.onnx.folds import fold, place_of_extreme, spread
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.ops.block_quantized import quantized_product
from tensorweld.frontends.onnx.products import Factor, contract, matmul
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, F64
from tensorweld.legalize.tensors import iota, repeat, stretch, transposed

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _turned(x: Value, turns: int) -> Value:
    return transposed(x) if turns and x.rank > 1 else x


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
    return quantized_product(op, a, 1) or matmul(a, b)


@imports("Gemm")
def general_matrix_product(op: Op) -> Value:
    a, b, c = _turned(op.input(0), op["transA"]), _turned(op.input(1), op["transB"]), op.optional(2)
    op.require(b.rank == 2 and a.dtype is b.dtype, f"{b.type} is no matrix of {a.dtype}")
    y = quantized_product(op, widened(a) if a.dtype.is_float else a, 1, bool(op["transB"]))
    y = _scaled(y or matmul(a, b, F32 if a.dtype.is_narrow else a.dtype), op["alpha"])
    if c is not None and op["beta"]:
        y += stretched(_scaled(ops.convert(c, y.dtype), op["beta"]), y.shape)
    return ops.convert(y, a.dtype)


@imports("FusedMatMul", domain="com.microsoft")
def fused_matrix_product(op: Op) -> Value:
    factors = []
    for x, side in zip(op.inputs, "AB"):
        if op.get(f"transBatch{side}"):  # The rows come before the batch.
            x = ops.transpose(x, (*range(1, x.rank - 1), 0, x.rank - 1))
        factors.append(_turned(x, op.get(f"trans{side}")))
    return _scaled(matmul(factors[0], factors[1]), op.get("alpha", 1))


def _labels(op: Op, term: str, rank: int) -> tuple[Hashable, ...]:
    """Letters, and for the axes of an ellipsis numbers that count back from its end."""
    if not (found := _TERM.fullmatch(term)):
        raise op.invalid(f"{term!r} is no term of an equation")
    before, dots, after = found.groups()
    hidden = rank - len(before + after)
    op.require(hidden >= 0 if dots else hidden == 0, f"{term!r} does not name {rank} axes")
    return *before, *range(-hidden, 0), *after


def _on_diagonals(op: Op, x: Value, labels: Sequence[Hashable]) -> Factor:
    """The factor with one axis for each label."""
    repeated = [label for label, count in Counter(labels).items() if count > 1]
    for label in repeated:
        axes = tuple(axis for axis, own in enumerate(labels) if own == label)
        extent = x.shape[axes[0]]
        op.require(all(x.shape[a] == extent for a in axes), f"the axes {label} differ in extent")
        dims = ops.IndexingDims(tuple(range(1, x.rank - len(axes) + 1)), axes, axes, 1)
        sizes = tuple(min(n, 1) if axis in axes else n for axis, n in enumerate(x.shape))
        x = ops.Gather(x, iota((extent, len(axes)), 0), dims, sizes)
        labels = label, *(own for own in labels if own != label)
    return Factor(x, tuple(labels))


@imports("Einsum")
def einstein_sum(op: Op) -> Value:
    given, arrow, wanted = op["equation"].replace(" ", "").partition("->")
    terms, xs = given.split(","), op.inputs
    op.require(len(terms) == len(xs), f"the equation has {len(terms)} terms for {len(xs)} inputs")
    spelled = [_labels(op, term, x.rank) for term, x in zip(terms, xs)]
    counts = Counter(label for labels in spelled for label in labels)
    if not arrow:
        once = (x for x, count in counts.items() if isinstance(x, str) and count == 1)
        wanted = "..." + "".join(sorted(once))
    hidden = sum(isinstance(label, int) for label in counts) if "..." in wanted else 0
    result = _labels(op, wanted, len(wanted.replace("...", "")) + hidden)
    op.require(len(counts.keys() & set(result)) == len(result), f"{wanted!r} is no possible result")
    total, *rest = (_on_diagonals(op, x, labels) for x, labels in zip(xs, spelled))
    dtype = F32 if xs[0].dtype.is_narrow else xs[0].dtype
    while rest:
        factor = rest.pop(0)
        total = contract(total, factor, {*result, *(x for f in rest for x in f.labels)}, dtype)
    return ops.convert(total.keeping(result).ordered(result), xs[0].dtype)


def _eliminate(step: Value, carries: Sequence[Value], _: Sequence[Value]) -> Sequence[Value]:
    """One column of Gaussian elimination, with the largest pivot that is left."""
    a, determinant = carries
    down, across = a.rank - 2, a.rank - 1

    def line(x: Value, axis: int, at: Value) -> Value:
        return fold(ops.Add, ops.where(iota(x.shape, axis).eq(stretch(at, x.shape)), x, 0), [axis])

    column = line(a, across, step)
    is_left = iota(column.shape, -1) >= stretch(step, column.shape)
    best = place_of_extreme(ops.Max, ops.where(is_left, ops.Abs(column), -1), down)
    pivot, pivot_row = line(column, down, best), spread(line(a, down, best), [down], a)
    is_best = iota(a.shape, down).eq(stretch(best, a.shape))
    a = ops.where(is_best, spread(line(a, down, step), [down], a), a)
    ratios = line(a, across, step) / stretch(ops.where(pivot.eq(0), 1, pivot), column.shape)
    is_below = iota(a.shape, down) > stretch(step, a.shape)
    a = ops.where(is_below, a - stretch(ratios, a.shape) * pivot_row, a)
    return a, determinant * ops.where(best.eq(stretch(step, best.shape)), pivot, -pivot)


@imports("Det")
def determinant(op: Op) -> Value:
    x = op.input(0)
    op.require(x.rank >= 2 and x.shape[-1] == x.shape[-2], f"{x.type} is not square")
    start = widened(x), ops.full(x.shape[:-2], 1, widened(x).dtype)
    return ops.convert(repeat(x.shape[-1], start, (), _eliminate)[1], x.dtype)
