"""Products of which only the diagonal is read, and products with diagonal or one-hot matrices."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from tensorweld.analysis.value_ranges import facts_of
from tensorweld.ir import ops
from tensorweld.ir.node import Result, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops import Dot
from tensorweld.ir.ops.reductions import overwriting
from tensorweld.ir.types import I32
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.contractions.contraction import Contraction
from tensorweld.rewrites.contractions.dots import vanishes_by_zero
from tensorweld.rewrites.contractions.labels import Labelled, arranged, if_profitable, peel_view
from tensorweld.rewrites.contractions.monoids import is_neutral
from tensorweld.rewrites.costs import HEAVY
from tensorweld.rewrites.rule import fed_by, rule

_DEPTH = 5


def _is_square(x: Value) -> bool:
    return x.rank == 2 and x.shape[0] == x.shape[1] > 1


def _vector_in(x: Value) -> Labelled | None:
    """A vector or a scalar that the matrix repeats, labelled by the matrix's axis."""
    source = Labelled(x, (0, 1))
    while source.value.rank > 1 and (inner := peel_view(source)):
        source = inner
    varying = {label: n for label, n in source.extents.items() if n > 1}
    return Labelled(arranged(source, varying), tuple(varying)) if len(varying) < 2 else None


def _diagonal(x: Value, depth: int = _DEPTH) -> Value:
    """Of a square matrix, computed from as little of its operands as may be."""
    if vector := _vector_in(x):
        return ops.broadcast(vector.value, x.shape[:1])
    match x:
        case ops.Iota():
            return ops.iota(x.shape[:1], 0, x.dtype)
        case ops.Transpose():
            return _diagonal(x.x, depth)
        case ops.Elementwise() if depth:
            new: Value = x.with_operands(_diagonal(y, depth - 1) if y.rank else y for y in x.inputs)
            return new
        case Dot() if len(x.lhs_free) == len(x.rhs_free) == 1:
            paired = x.dims._replace(lhs_batch=x.lhs_free, rhs_batch=x.rhs_free)
            return Dot(x.lhs, x.rhs, paired, x.dtype, x.precision)
    return ops.diagonal(x)


def _leads_to_a_product(x: Value, depth: int = _DEPTH) -> bool:
    if isinstance(x, ops.Elementwise | ops.Transpose) and depth:
        return any(_leads_to_a_product(y, depth - 1) for y in x.inputs)
    return isinstance(x, Dot)


def _counts_along(x: Value) -> int | None:
    """The axis of a matrix of integers whose positions its elements are."""
    affine = facts_of(x).affine if x.dtype.is_integer else None
    if not affine or affine.offset or sorted(affine.steps) != [0, 1]:
        return None
    return affine.steps.index(1)


def _is_identity(mask: Value) -> bool:
    if isinstance(mask, ops.Constant):
        is_mask = mask.dtype.is_bool and _is_square(mask)
        return is_mask and np.array_equal(mask.evaluate(), np.eye(mask.shape[0]))
    is_test = isinstance(mask, ops.Compare) and mask.direction == "EQ" and _is_square(mask)
    return is_test and {*map(_counts_along, mask.inputs)} == {0, 1}


@rule(ops.Gather, ops.Slice)
def dot_general_only_diagonal_access(op: ops.Gather | ops.Slice, context: Context) -> Value | None:
    """The diagonal of a matrix product pairs each row with one column."""
    matrix = op.x.x if isinstance(op, ops.Slice) and isinstance(op.x, ops.Reshape) else op.x
    if not _is_square(matrix) or op.size != matrix.shape[0] or not _leads_to_a_product(matrix):
        return None
    if isinstance(op, ops.Slice):
        is_diagonal = (op.starts, op.strides) == ((0,), (op.size + 1,))
    else:
        has_pairs = op.indices.shape == (op.size, 2) and op.dims.index_vector == 1
        is_diagonal = has_pairs and op.sizes == (1, 1) and _counts_along(op.indices) == 0
    if not is_diagonal:
        return None
    return if_profitable(op, ops.reshape(_diagonal(matrix), op.shape), context)


@rule(ops.Reduce, needs=Numerics.DEFAULT)
@fed_by(ops.Select)
def trace_to_diagonal(op: ops.Reduce, context: Context) -> Value | None:
    """A sum that masks all but the diagonal of a matrix computes only that."""
    match op.xs:
        case [ops.Select(mask, kept, rest)] if op.monoid is ops.Add and len(op.axes) == 2:
            if is_neutral(ops.Add, rest) and _is_identity(mask):
                (total,) = ops.Reduce(op.body, (_diagonal(kept),), op.inits, (0,)).results
                return if_profitable(op.results[0], total, context)
    return None


class _Rows(NamedTuple):
    """A matrix with at most one element in each row that is not a product with zero."""

    elements: Value
    columns: Value | None = None
    """Where they are, unless on the diagonal. One that is out of range leaves its row zero."""
    factor: Labelled | None = None
    """What multiplies the zeros too, labelled by an axis of the matrix."""


def _sparse_rows(x: Value, summed: int) -> _Rows | None:
    match x:
        case ops.Select(mask, kept, rest) if is_neutral(ops.Add, rest) and _is_identity(mask):
            return _Rows(_diagonal(kept))
        case ops.Convert(mask) if mask.dtype.is_bool:
            ones = ops.splat(1, x.type.with_shape([x.shape[1 - summed]]))
            if _is_identity(mask):
                return _Rows(ones)
            return _Rows(ones, columns) if (columns := _hot_columns(mask, summed)) else None
        case ops.Mul():
            for mask, factor in x.inputs, x.inputs[::-1]:
                is_identity = isinstance(mask, ops.Convert) and _is_identity(mask.x)
                if is_identity and (vector := _vector_in(factor)):
                    return _Rows(_diagonal(factor), factor=vector)
        case Result(ops.Scatter(body, (base,), indices, (updates,), dims) as scatter):
            stores = body == overwriting(x.dtype) or scatter.monoid is ops.Add
            has_pairs = indices.shape == (x.shape[0], 2) and dims.index_vector == 1
            is_filled = stores and is_neutral(ops.Add, base) and has_pairs and not dims.window
            if is_filled and _is_square(x) and _counts_along(indices) == 0:
                return _Rows(updates)
    return None


def _hot_columns(mask: Value, summed: int) -> Value | None:
    if isinstance(mask, ops.Compare) and mask.direction == "EQ":
        for counting, given in mask.inputs, mask.inputs[::-1]:
            vector = _vector_in(given) if _counts_along(counting) == summed else None
            if vector and vector.labels == (1 - summed,) and given.dtype.bits >= 32:
                return vector.value
    return None


def _is_not_finite(x: Value) -> Value:
    return ops.convert(~ops.IsFinite(x), I32)


@rule(Dot)
@fed_by(ops.Select, ops.Convert, ops.Mul, ops.Scatter)
def diagonal_tensor_dot_general_rewrite(op: Dot, context: Context) -> Value | None:
    """A product with a diagonal or one-hot matrix scales or picks rows of the other operand.

    A result is still NaN if one of the zeros would have met an element that is not finite.
    """
    product, dtype = Contraction.of(op), op.dtype
    if len(product.summed) != 1 or {x.dtype for x in op.inputs} != {dtype} or not op.size:
        return None
    if not (dtype.is_integer or (dtype.is_float and context.numerics.reorders)):
        return None
    (summed,) = product.summed
    for matrix, other in (product.lhs, product.rhs), (product.rhs, product.lhs):
        free = [label for label in matrix.labels if label not in other.labels]
        if matrix.value.rank == 2 and len(free) == 1 and min(matrix.value.shape) > 1:
            axis = matrix.labels.index(summed)
            if rows := _sparse_rows(matrix.value, axis):
                labels = tuple(free[0] if x == summed else x for x in other.labels)
                picked = _picked(rows, axis, other.value, other.labels.index(summed), context)
                return if_profitable(op, arranged(Labelled(picked, labels), product.out), context)
    return None


@rule(ops.Reduce, needs=Numerics.DEFAULT)
@fed_by(ops.Mul)
def reduce_one_hot_product(op: ops.Reduce, context: Context) -> Value | None:
    """A sum of a vector times a one-hot matrix gathers from the vector, or scatters it."""
    x, (init, *_) = op.xs[0], op.inits
    if op.monoid is not ops.Add or not isinstance(x, ops.Mul) or not x.dtype.is_float:
        return None
    if x.rank != 2 or len(op.axes) != 1 or x.size < HEAVY or min(x.shape) < 2:
        return None
    (summed,) = op.axes
    for hot, factor in x.inputs, x.inputs[::-1]:
        vector = _vector_in(factor)
        if not isinstance(hot, ops.Convert) or not vector or vector.labels != (summed,):
            continue
        if ops.is_plus_zero(init) and (columns := _hot_columns(hot.x, summed)):
            rows = _Rows(ops.splat(1, op.types[0]), columns)
            return if_profitable(op.results[0], _picked(rows, 0, vector.value, 0, context), context)
        if columns := _hot_columns(hot.x, 1 - summed):
            totals = _scattered(vector.value, columns, init, x.shape[1 - summed])
            return if_profitable(op.results[0], totals, context)
    return None


def _scattered(terms: Value, columns: Value, init: Value, extent: int) -> Value:
    """Each term reaches the other columns too, as a zero of its sign or as NaN."""

    def added(start: Value, updates: Value) -> Value:
        body, base = ops.combiner(ops.Add, updates.dtype), ops.broadcast(start, (extent,))
        dims = ops.IndexingDims((), (0,), (0,), 1)
        return ops.Scatter(body, (base,), columns, (updates,), dims, False).results[0]

    zeros = ops.reduce(ops.Add, ops.where(ops.IsFinite(terms), terms, 0) * 0, [0], init)
    spoiling = _is_not_finite(terms)
    missed = added(ops.reduce(ops.Add, spoiling, [0]), -spoiling)
    return ops.where(missed > 0, math.nan, added(zeros, terms))


def _picked(rows: _Rows, summed: int, other: Value, axis: int, context: Context) -> Value:
    """The product, with the matrix's rows in the place of the other operand's summed `axis`."""
    own, extent = other, other.shape[axis]
    if columns := rows.columns:
        own = ops.take(other, columns, axis)
        inside = ops.broadcast((columns >= 0) & (columns < extent), own.shape, [axis])
        own = ops.where(inside, own, 0)
    result = own * ops.broadcast(rows.elements, own.shape, [axis])
    if not other.dtype.is_float:
        return result
    spoiled = []
    if not vanishes_by_zero(other, other.dtype, context.numerics):
        counts = ops.reduce(ops.Add, _is_not_finite(other), [axis])
        counts = ops.broadcast(counts, own.shape, ops.other_axes(own.rank, (axis,)))
        spoiled.append(counts > _is_not_finite(own))
    if rows.factor and not vanishes_by_zero(rows.factor.value, other.dtype, context.numerics):
        each = _is_not_finite(rows.elements)
        if rows.factor.labels == (summed,):
            each = ops.broadcast(ops.reduce(ops.Add, each, [0]), each.shape) - each
        spoiled.append(ops.broadcast(each > 0, own.shape, [axis]))
    result += 0.0  # A sum of zeros of both signs is positive.
    return functools.reduce(lambda x, mask: ops.where(mask, math.nan, x), spoiled, result)
