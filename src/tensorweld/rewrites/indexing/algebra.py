"""Gathers and scatters among one another, and among elementwise ops."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.node import Result, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops import Gather, Scatter, Splat
from tensorweld.ir.ops.reductions import is_elementwise, overwriting
from tensorweld.ir.region import Region
from tensorweld.rewrites.algebra.predicates import lacks_minus_zero
from tensorweld.rewrites.builders import clone_or_fold, reshape_of
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import HEAVY, cost_delta
from tensorweld.rewrites.folding import LARGEST_NEW_CONSTANT
from tensorweld.rewrites.indexing.access import Indexing, access_of, grid_of, is_empty, overwrites
from tensorweld.rewrites.indexing.affine import apply_combiner
from tensorweld.rewrites.indexing.dimensions import with_unit_windows
from tensorweld.rewrites.masks.boxes import vanishes_in_products
from tensorweld.rewrites.rule import fed_by, rule

_MUCH_SMALLER = 4


def single_scatter(value: Value) -> Scatter | None:
    op = value.op if isinstance(value, Result) else None
    return op if isinstance(op, Scatter) and len(op.xs) == 1 and not is_empty(op) else None


def same_places(a: Indexing, b: Indexing) -> bool:
    """Whether the two, on operands of one shape, name the same elements in the same order."""
    if a.indices is not b.indices or a.sizes != b.sizes or is_empty(a):
        return False
    dims = a.dims if a.dims == b.dims else with_unit_windows(a, grid_of(b))
    return dims == b.dims


def _written(op: Scatter, x: Value, update: Value, body: Region | None = None) -> Value:
    new: Scatter = op.replace(xs=(x,), updates=(update,), body=body or op.body)
    return new.results[0]


@rule(Scatter, benefit=0)
def scatter_indices_are_unique(op: Scatter) -> Sequence[Value] | None:
    """A scatter that provably writes no element twice says so."""
    if op.unique or is_empty(op) or not access_of(op).distinct:
        return None
    new: Scatter = op.replace(unique=True)
    return new.results


@rule(Scatter, benefit=10)
def scatter_update_computation_const_prop(op: Scatter, context: Context) -> Sequence[Value] | None:
    """A combiner that keeps the old element does nothing; one that ignores it overwrites."""
    if op.body.results == op.body.params[: len(op.xs)]:
        return op.xs
    if len(op.xs) > 1 or is_empty(op) or not is_elementwise(op.body):
        return None
    (x,), (update,) = op.xs, op.updates
    old = ops.broadcast(x, update.shape) if isinstance(x, Splat) else None
    if old and isinstance(update, Splat) and apply_combiner(op.body, old, update)[0] is old:
        return op.xs
    if overwrites(op):
        return None
    if op.body.params[0] not in op.body.nodes:
        (new,) = apply_combiner(op.body, update, update)
    elif old and access_of(op).distinct:
        (new,) = apply_combiner(op.body, old, update)
        new = update if op.monoid and _is_neutral(op.monoid, old, context.numerics) else new
    else:
        return None
    free = new is update or isinstance(new, Splat)
    return [_written(op, x, new, overwriting(x.dtype))] if free else None


def _is_neutral(op: type[ops.Binary], value: Value, numerics: Numerics) -> bool:
    """Whether op(x, value) is x."""
    if not isinstance(value, Splat) or value.dtype.is_complex:
        return False
    if op in (ops.Mul, ops.Div):
        return bool(value.value == 1)
    if op not in (ops.Add, ops.Sub, ops.Or, ops.Xor) or value.value != 0:
        return False
    any_zero = not value.dtype.is_float or numerics is Numerics.FAST
    return any_zero or bool(np.signbit(value.value)) == (op is ops.Add)


@rule(Scatter, benefit=10)
def scatter_of_scatter_simplify(op: Scatter, context: Context) -> Sequence[Value] | None:
    """Two scatters to the same places are one, if the later overwrites or both accumulate."""
    inner = single_scatter(op.xs[0]) if len(op.xs) == 1 else None
    if inner is None or not same_places(inner, op) or not context.used_once(op.xs[0]):
        return None
    (x,), (update,) = inner.xs, op.updates
    if overwrites(op):
        return [_written(op, x, update)]
    earlier = reshape_of(inner.updates[0], update.shape)
    if overwrites(inner) and is_elementwise(op.body) and access_of(op).distinct:
        return [_written(op, x, apply_combiner(op.body, earlier, update)[0], inner.body)]
    rounds = x.dtype.is_inexact and op.monoid in (ops.Add, ops.Mul)
    may_reorder = not rounds or (op.monoid is ops.Add and context.numerics.reorders)
    if op.monoid and op.monoid is inner.monoid and may_reorder and not x.dtype.is_complex:
        return [_written(op, x, op.monoid(earlier, update))]
    return None


def _reads_back(value: Value, op: Scatter) -> bool:
    """Whether the value is what the scatter's operand has at the scatter's places."""
    read = value.x if isinstance(value, ops.Reshape) else value
    return isinstance(read, Gather) and read.x is op.xs[0] and same_places(read, op)


@rule(Scatter, benefit=10)
def scatter_of_gather_identity(op: Scatter) -> Sequence[Value] | None:
    """Storing back what was read from the same places changes nothing."""
    is_noop = len(op.xs) == 1 and overwrites(op) and _reads_back(op.updates[0], op)
    return op.xs if is_noop else None


@rule(Scatter, benefit=10)
def scatter_masked_index_simplify(op: Scatter, context: Context) -> Sequence[Value] | None:
    """Lanes that store the old value back are dropped instead, if no two lanes share a place."""
    update, indices = op.updates[0], op.indices
    if len(op.xs) > 1 or not overwrites(op) or not isinstance(update, ops.Select):
        return None
    mask, new, old = update.inputs
    if indices.size != mask.size or op.dims.window or not indices.dtype.is_signed:
        return None
    if not _reads_back(old, op) or not access_of(op).distinct or not context.used_once(update):
        return None
    masked = ops.where(reshape_of(mask, indices.shape), indices, -1)
    (result,) = op.replace(indices=masked, updates=(new,), unique=False).results
    return [result] if context.used_once(old) else None


@rule(Gather, benefit=10)
def gather_of_scatter_simplify(op: Gather) -> Value | None:
    """Reading back gives the updates, if all were in bounds and none overwrote another."""
    scatter = single_scatter(op.x)
    if scatter is None or not overwrites(scatter) or not same_places(scatter, op):
        return None
    access, (update,) = access_of(scatter), scatter.updates
    survives = access.inside.constant == 1 and (access.distinct or isinstance(update, Splat))
    return reshape_of(update, op.shape) if survives else None


@rule(Gather)
def gather_gather(op: Gather, context: Context) -> Value | None:
    """A gather of a gather of single elements gathers the inner one's indices instead."""
    inner = op.x
    if not isinstance(inner, Gather) or is_empty(op) or is_empty(inner) or op.size > inner.size:
        return None
    if inner.dims.window or inner.dims.operand_batch or len(inner.dims.indexed) != 1:
        return None
    indices = clone_or_fold(op, [reshape_of(inner.indices, inner.shape), op.indices])
    new = Gather(inner.x, indices, inner.dims._replace(index_vector=op.rank), inner.sizes)
    delta = cost_delta(op, new, context)
    return new if delta.ops < 0 or (delta.ops == 0 and delta.work < 0) else None


@rule(Scatter, benefit=3)
def scatter_to_gather(op: Scatter, context: Context) -> Sequence[Value] | None:
    """Overwriting every element, at constant indices, is gathering the updates that win."""
    (x, *others), update = op.xs, op.updates[0]
    if others or is_empty(op) or not overwrites(op) or not isinstance(op.indices, ops.Constant):
        return None
    if not x.size <= update.size <= max(op.indices.size, LARGEST_NEW_CONSTANT):
        return None
    landing, places = op.places(op.indices.literal.array)
    written, last = np.unique(places[::-1], return_index=True)
    if len(written) < x.size:
        return None
    winners = ops.constant(landing[::-1][last].reshape(x.shape))
    dims = ops.IndexingDims((), (0,), (0,), x.rank)
    new = Gather(reshape_of(update, [update.size]), winners, dims, (1,))
    return [new] if context.native or cost_delta(op.results[0], new, context).ops <= 0 else None


@rule(Gather)
def gather_elementwise(op: Gather, context: Context) -> Value | None:
    """An elementwise op is computed after a gather that keeps fewer elements."""
    x = op.x
    if not isinstance(x, ops.Elementwise) or not 0 < op.size < x.size or not context.used_once(x):
        return None
    new = clone_or_fold(x, (clone_or_fold(op, [operand, op.indices]) for operand in x.inputs))
    spares_work = op.size * _MUCH_SMALLER <= x.size and (context.native or x.size >= HEAVY)
    return new if spares_work or cost_delta(op, new, context).ops <= 0 else None


@rule(ops.Elementwise)
@fed_by(Gather)
def elementwise_gather(op: ops.Elementwise, context: Context) -> Value | None:
    """An elementwise op is computed before gathers from a smaller table."""
    gathers = {x for x in op.inputs if not isinstance(x, Splat)}
    first = next((x for x in op.inputs if x in gathers), None)
    if not isinstance(first, Gather) or not 0 < first.x.size <= op.size - (len(gathers) == 1):
        return None
    tables: dict[Value, Value] = {}
    for x in gathers:
        if not isinstance(x, Gather) or x.fields[1:] != first.fields[1:]:
            return None
        if x.x.shape != first.x.shape or not context.used_once(x):
            return None
        tables[x] = x.x
    table = clone_or_fold(
        op, (tables.get(x) or ops.broadcast(x, first.x.shape, ()) for x in op.inputs)
    )
    new = Gather(table, first.indices, first.dims, first.sizes)
    return new if cost_delta(op, new, context).ops <= 0 else None


@rule(ops.Elementwise)
@fed_by(Scatter)
def unary_elementwise_scatter_simplify(op: ops.Elementwise, context: Context) -> Value | None:
    """An elementwise op on what was scattered over a constant is computed on the updates."""
    varying = {x for x in op.inputs if not isinstance(x, Splat)}
    if len(varying) != 1 or not (scatter := single_scatter(x := varying.pop())):
        return None
    (base,), (update,) = scatter.xs, scatter.updates
    if not isinstance(base, Splat) or not overwrites(scatter) or update.size > base.size:
        return None

    def on(value: Value) -> Value:
        return clone_or_fold(
            op, (value if y is x else ops.broadcast(y, value.shape, ()) for y in op.inputs)
        )

    new = _written(scatter, on(base), on(update), overwriting(op.dtype))
    return new if context.used_once(x) and cost_delta(op, new, context).ops <= 0 else None


@rule(
    ops.Add,
    ops.Sub,
    ops.Mul,
    ops.Div,
    ops.Or,
    ops.Xor,
    aliases=[
        "while_scatter_accumulator_no_add",
        "scatter_sub_simplify",
        "scatter_multiply_simplify",
        "scatter_div_simplify",
    ],
)
@fed_by(Scatter)
def scatter_add_simplify(op: ops.Binary, context: Context) -> Value | None:
    """Combining y with what was scattered over a neutral constant is scattering into y."""
    kind, numerics = type(op), context.numerics
    for y, sparse in ((op.x, op.y), (op.y, op.x))[: 1 + op.commutative]:
        scatter = single_scatter(sparse)
        if scatter is None or y is sparse or not isinstance(scatter.xs[0], Splat):
            continue
        unsigned_zeros = kind is ops.Add and op.dtype.is_float and lacks_minus_zero(y)
        if not _is_neutral(kind, scatter.xs[0], Numerics.FAST if unsigned_zeros else numerics):
            continue
        regroups = not op.dtype.is_float or (kind is ops.Add and numerics.reorders)
        accumulates = scatter.monoid is kind and (regroups or access_of(scatter).distinct)
        stores = overwrites(scatter) and access_of(scatter).distinct
        if (accumulates or stores) and context.used_once(sparse):
            return _written(scatter, y, scatter.updates[0], ops.combiner(kind, op.dtype))
    return None


@rule(ops.Mul)
@fed_by(Scatter)
def scatter_multiply_simplify(op: ops.Mul, context: Context) -> Value | None:
    """A product with what was scattered over zeros is computed only at its indices."""
    if not vanishes_in_products(op.dtype, context.numerics) or op.size < HEAVY:
        return None
    for y, sparse in ((op.x, op.y), (op.y, op.x)):
        scatter = single_scatter(sparse)
        if scatter is None or y is sparse or not overwrites(scatter):
            continue
        (zeros,), (update,) = scatter.xs, scatter.updates
        is_sparse = isinstance(zeros, Splat) and zeros.value == 0
        if is_sparse and update.size * _MUCH_SMALLER <= op.size and context.used_once(sparse):
            factors = Gather(y, scatter.indices, scatter.dims, scatter.sizes)
            return _written(scatter, zeros, update * factors)
    return None
