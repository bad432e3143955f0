"""The batched form of each op. An operand that all members share gets no batch axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tensorweld.analysis.loops import is_pure
from tensorweld.ir import ops
from tensorweld.ir.location import located
from tensorweld.ir.node import MultiOp, Node, Result, Value
from tensorweld.ir.ops.reductions import overwriting
from tensorweld.ir.types import BOOL, Shape
from tensorweld.rewrites.batching.batch import (
    Batch,
    Operand,
    UnbatchableError,
    as_batch,
    materialized,
    reshaped,
    shifted,
    stacked,
)
from tensorweld.rewrites.batching.dynamic_slices import block_indices, view_of_blocks


def batch_node(node: Node, operands: Sequence[Any], count: int) -> Any:
    """An `Operand` for a value, and a sequence of them for an op with several results."""
    if isinstance(node, Result):
        return operands[0][node.index]
    with located(node.location):
        if not any(isinstance(operand, Batch) for operand in operands):
            shared = node.with_operands(operands)
            return shared.results if isinstance(shared, MultiOp) else shared
        if not is_pure(node) or not all(t.size for x in (node, *node.operands) for t in x.types):
            raise UnbatchableError
        return batched_form(node, count, *operands)


@functools.singledispatch
def batched_form(op: Node, count: int, *operands: Any) -> Any:
    """At least one operand is a `Batch`, and a lone operand always is."""
    raise UnbatchableError


def _shared(*operands: Operand) -> list[Value]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    if len(values) < len(operands):
        raise UnbatchableError
    return values


def _common_layout(operands: Sequence[Operand], count: int, *more: int) -> list[int]:
    """All the axes along which some operand varies, in the order of the fullest that is batched."""
    leader = max((x for x in operands if isinstance(x, Batch)), key=lambda x: len(x.axes))
    return leader.layout([*more, *(axis for x in operands for axis in as_batch(x, count).axes)])


@batched_form.register
def _elementwise(op: ops.Elementwise, count: int, *operands: Operand) -> Batch:
    layout = _common_layout(operands, count)
    result = op.with_operands(as_batch(x, count).arranged(layout) for x in operands)
    return Batch(result, tuple(layout), (count, *op.shape))


@batched_form.register
def _broadcast(op: ops.Broadcast, count: int, x: Batch) -> Batch:
    return x.relabelled(dict(enumerate(op.dims)), op.shape)


@batched_form.register
def _transpose(op: ops.Transpose, count: int, x: Batch) -> Batch:
    return x.relabelled({old: new for new, old in enumerate(op.perm)}, op.shape)


def _long_axes(shape: Shape) -> dict[int, int]:
    return {axis: extent for axis, extent in enumerate(shape) if extent != 1}


@batched_form.register
def _reshape(op: ops.Reshape, count: int, x: Batch) -> Batch:
    old, new = _long_axes(op.x.shape), _long_axes(op.shape)
    if list(old.values()) == list(new.values()) or x.axes == (0,):
        return x.relabelled(dict(zip(old, new)), op.shape)
    return Batch.of(reshaped(x.stacked, (count, *op.shape)))


@batched_form.register
def _slice(op: ops.Slice, count: int, x: Batch) -> Batch:
    fields = (0, *op.starts), (count, *op.limits), (1, *op.strides)
    starts, limits, strides = (tuple(field[axis] for axis in x.axes) for field in fields)
    return Batch.of(ops.Slice(x.value, starts, limits, strides), x.axes, (count, *op.shape))


@batched_form.register
def _reverse(op: ops.Reverse, count: int, x: Batch) -> Batch:
    axes = tuple(at for at, axis in enumerate(x.axes) if axis - 1 in op.axes)
    return Batch(ops.Reverse(x.value, axes), x.axes, x.shape)


@batched_form.register
def _concat(op: ops.Concat, count: int, *parts: Operand) -> Batch:
    layout = _common_layout(parts, count, op.axis + 1)
    arranged = [as_batch(part, count).arranged(layout) for part in parts]
    return Batch.of(ops.concat(arranged, layout.index(op.axis + 1)), layout, (count, *op.shape))


@batched_form.register
def _pad(op: ops.Pad, count: int, x: Operand, fill: Operand) -> Batch:
    if isinstance(fill, Value):
        widths = (0, *op.low), (0, *op.high), (0, *op.interior)
        return Batch.of(ops.Pad(stacked(x, count), fill, *widths))
    inside = op.replace(x=ops.full(op.x.shape, True, BOOL), fill=ops.scalar(False, BOOL))
    padded = batch_node(op, [x, ops.scalar(0, op.dtype)], count)
    fills = fill.relabelled({}, op.shape)
    return _elementwise(ops.Select(inside, op, op), count, inside, padded, fills)


@batched_form.register
def _on_last_axes(op: ops.Repack | ops.Cholesky | ops.Fft, count: int, x: Batch) -> Batch:
    return Batch.of(op.with_operands([x.stacked]))


def _all_stacked(op: MultiOp) -> list[Batch]:
    return [Batch.of(result) for result in op.results]


@batched_form.register
def _foreign_call(op: ops.ForeignCall, count: int, *xs: Operand) -> list[Operand]:
    """What the calls only read can stay shared, and each thread has its own workspaces."""
    is_own = [isinstance(x, Batch) or at in (*op.written, *op.stacked) for at, x in enumerate(xs)]
    own = tuple(at for at in range(len(xs)) if is_own[at] and at not in op.workspaces)
    if op.batch > 1 and own != op.stacked:
        raise UnbatchableError
    operands = tuple(
        stacked(x, count) if at in own else op.xs[at] if at in op.workspaces else x
        for at, x in enumerate(xs)
    )
    results = op.replace(xs=operands, batch=count * op.batch, stacked=own).results
    return [Batch.of(x) if at in own else x for at, x in zip(op.written, results)]


@batched_form.register
def _factorization(op: ops.Factorization, count: int, *xs: Operand) -> list[Operand]:
    shapes = ((count * op.batch, *x.shape[1:]) for x in op.inputs)
    whole = op.with_operands(map(reshaped, (materialized(x, count) for x in xs), shapes))
    pairs = zip(whole.results[:-1], op.types)
    return [
        *(Batch.of(reshaped(x, (count, *t.shape))) for x, t in pairs),
        ops.Undefined(op.workspace),
    ]


@batched_form.register
def _top_k(op: ops.TopK, count: int, x: Batch) -> list[Batch]:
    return _all_stacked(op.replace(x=x.stacked))


@batched_form.register
def _sort(op: ops.Sort, count: int, *xs: Operand) -> list[Batch]:
    return _all_stacked(op.replace(xs=tuple(stacked(x, count) for x in xs), axis=op.axis + 1))


@batched_form.register
def _reduce(op: ops.Reduce, count: int, *operands: Operand) -> list[Batch]:
    xs, inits = operands[: len(op.xs)], _shared(*operands[len(op.xs) :])
    layout = _common_layout(xs, count, *shifted(op.axes))
    if [axis - 1 for axis in layout if axis - 1 in op.axes] != list(op.axes):
        layout.sort()  # the elements are combined in row-major order
    axes = tuple(at for at, axis in enumerate(layout) if axis - 1 in op.axes)
    arranged = tuple(as_batch(x, count).arranged(layout) for x in xs)
    kept = [axis and op.kept.index(axis - 1) + 1 for axis in layout if axis - 1 not in op.axes]
    results = op.replace(xs=arranged, inits=tuple(inits), axes=axes).results
    return [Batch.of(result, kept, (count, *op.types[0].shape)) for result in results]


@batched_form.register
def _reduce_window(op: ops.ReduceWindow, count: int, *operands: Operand) -> list[Batch]:
    xs, inits = operands[: len(op.xs)], tuple(_shared(*operands[len(op.xs) :]))
    window = ops.WindowAxis(1), *op.window
    xs = tuple(materialized(x, count) for x in xs)
    return _all_stacked(op.replace(xs=xs, inits=inits, window=window))


@batched_form.register
def _select_and_scatter(
    op: ops.SelectAndScatter, count: int, x: Operand, source: Operand, init: Operand
) -> Batch:
    operands = {"x": stacked(x, count), "source": stacked(source, count), "init": _shared(init)[0]}
    return Batch.of(op.replace(**operands, window=(ops.WindowAxis(1), *op.window)))


@batched_form.register
def _dot(op: ops.Dot, count: int, lhs: Operand, rhs: Operand) -> Batch:
    """Axes are named by their place in the result; contracted ones get negative names."""
    dims, shape = op.dims, (count, *op.shape)
    sides = [
        _factor(lhs, dims.lhs_batch, dims.lhs_contracting, op.lhs_free, len(dims.lhs_batch)),
        _factor(rhs, dims.rhs_batch, dims.rhs_contracting, op.rhs_free, op.rank - len(op.rhs_free)),
    ]
    if isinstance(lhs, Value) and not op.precision:
        sides.reverse()  # the members stay outermost
    (left, left_names), (right, right_names) = sides
    batch = sorted(name for name in left_names if name in right_names and name >= 0)
    summed = sorted((name for name in left_names if name < 0), reverse=True)
    places = (
        tuple(map(names.index, group))
        for group in (summed, batch)
        for names in (left_names, right_names)
    )
    product = op.replace(lhs=left, rhs=right, dims=ops.DotDims(*places))
    free = (name for name in left_names + right_names if name >= 0 and name not in batch)
    return Batch.of(product, (*batch, *free), shape)


def _factor(
    x: Operand, batch: Shape, contracting: Shape, free: Shape, first_free: int
) -> tuple[Value, list[int]]:
    names: Mapping[int, int] = (
        {0: 0}
        | {axis + 1: at + 1 for at, axis in enumerate(batch)}
        | {axis + 1: -1 - at for at, axis in enumerate(contracting)}
        | {axis + 1: first_free + at + 1 for at, axis in enumerate(free)}
    )
    batched = as_batch(x, 1)
    layout = batched.layout()
    return batched.arranged(layout), [names[axis] for axis in layout]


def folded_into(x: Batch, axis: int) -> Value:
    """The members one after another along one of their own axes."""
    layout = list(range(1, len(x.shape)))
    layout.insert(axis, 0)
    shape = list(x.shape[1:])
    shape[axis] *= x.count
    return reshaped(x.arranged(layout), shape)


def _unfolded_from(x: Value, axis: int, count: int) -> Batch:
    member = (*x.shape[:axis], x.shape[axis] // count, *x.shape[axis + 1 :])
    layout = list(range(1, x.rank + 1))
    layout.insert(axis, 0)
    return Batch.of(reshaped(x, (*member[:axis], count, *member[axis:])), layout, (count, *member))


@batched_form.register
def _convolution(op: ops.Convolution, count: int, lhs: Operand, rhs: Operand) -> Batch:
    dims = op.dims
    if isinstance(lhs, Batch) and isinstance(rhs, Value) and op.batch_groups == 1:
        result = op.replace(lhs=folded_into(lhs, dims.lhs[0]), rhs=rhs)
        return _unfolded_from(result, dims.out[0], count)
    if isinstance(rhs, Value) or op.batch_groups > 1 or (isinstance(lhs, Value) and op.groups > 1):
        raise UnbatchableError
    groups = op.feature_groups
    if isinstance(lhs, Batch):
        lhs, groups = folded_into(lhs, dims.lhs[1]), groups * count
    result = op.replace(lhs=lhs, rhs=folded_into(rhs, dims.rhs[0]), feature_groups=groups)
    return _unfolded_from(result, dims.out[1], count)


@batched_form.register
def _triangular_solve(op: ops.TriangularSolve, count: int, a: Operand, b: Operand) -> Batch:
    if isinstance(a, Batch):
        return Batch.of(op.replace(a=a.stacked, b=stacked(b, count)))
    axis = op.rank - (1 if op.left_side else 2)
    return _unfolded_from(op.replace(a=a, b=folded_into(as_batch(b, count), axis)), axis, count)


def _block_starts(starts: Sequence[Operand]) -> tuple[Value, ...] | None:
    """The starts in the stacked tensor, if all members share theirs."""
    shared = [start for start in starts if isinstance(start, Value)]
    return (ops.scalar(0, shared[0].dtype), *shared) if len(shared) == len(starts) else None


@batched_form.register
def _dynamic_slice(op: ops.DynamicSlice, count: int, x: Operand, *starts: Operand) -> Operand:
    if op.shape == op.x.shape:
        return x
    if isinstance(x, Batch) and (shared := _block_starts(starts)):
        layout = x.layout()
        shape = (count, *op.shape)
        picked = tuple(shared[a] for a in layout), tuple(shape[a] for a in layout)
        return Batch.of(ops.DynamicSlice(x.arranged(layout), *picked), layout, shape)
    if isinstance(x, Value) and (view := view_of_blocks(x, starts, op.shape, count)):
        return view
    own = isinstance(x, Batch)
    indices, dims, axes = block_indices(op.x.shape, starts, op.shape, count, own=own, clamp=False)
    source, sizes = (x.stacked, (1, *op.shape)) if isinstance(x, Batch) else (x, op.shape)
    return Batch.of(ops.Gather(source, indices, dims, sizes), axes, (count, *op.shape))


@batched_form.register
def _dynamic_update_slice(
    op: ops.DynamicUpdateSlice, count: int, x: Operand, update: Operand, *starts: Operand
) -> Operand:
    if op.update.shape == op.shape:
        return update
    targets = materialized(x, count, allowance=2 * op.update.size)
    if shared := _block_starts(starts):
        return Batch.of(ops.DynamicUpdateSlice(targets, stacked(update, count), shared))
    sizes = op.update.shape
    indices, dims, axes = block_indices(op.shape, starts, sizes, count, own=True, clamp=True)
    updates = (as_batch(update, count).arranged(axes),)
    scatter = ops.Scatter(overwriting(op.dtype), (targets,), indices, updates, dims, unique=True)
    return Batch.of(scatter.results[0])


def indexing_dims(dims: ops.IndexingDims, own_tensor: bool, own_indices: bool) -> ops.IndexingDims:
    """The dimension numbers once the members are axis 0 of the result or the updates."""
    dims = dims._replace(window=shifted(dims.window))
    if own_tensor:
        dims = dims._replace(
            collapsed=shifted(dims.collapsed),
            indexed=shifted(dims.indexed),
            operand_batch=shifted(dims.operand_batch),
        )
    if not own_indices:
        return dims._replace(window=(0, *dims.window))
    paired = (0,) if own_tensor else ()
    return dims._replace(
        index_vector=dims.index_vector + 1,
        operand_batch=paired + dims.operand_batch,
        indices_batch=paired + shifted(dims.indices_batch),
    )


def _stacked_if_batched(x: Operand) -> Value:
    return x.stacked if isinstance(x, Batch) else x


@batched_form.register
def _gather(op: ops.Gather, count: int, x: Operand, indices: Operand) -> Batch:
    own_tensor, own_indices = isinstance(x, Batch), isinstance(indices, Batch)
    sizes = (1 if own_indices else count, *op.sizes) if own_tensor else op.sizes
    dims = indexing_dims(op.dims, own_tensor, own_indices)
    return Batch.of(ops.Gather(_stacked_if_batched(x), _stacked_if_batched(indices), dims, sizes))


@batched_form.register
def _scatter(op: ops.Scatter, count: int, *operands: Operand) -> list[Batch]:
    xs, indices, updates = operands[: len(op.xs)], operands[len(op.xs)], operands[len(op.xs) + 1 :]
    allowance = 2 * math.prod(op.updates[0].shape)
    return _all_stacked(
        op.replace(
            xs=tuple(materialized(x, count, allowance) for x in xs),
            indices=_stacked_if_batched(indices),
            updates=tuple(stacked(update, count) for update in updates),
            dims=indexing_dims(op.dims, True, isinstance(indices, Batch)),
        )
    )
