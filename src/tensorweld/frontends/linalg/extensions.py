"""The ops of torch-mlir's `tm_tensor` and of IREE's `iree_linalg_ext`, which grew from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from xdsl.ir.affine import AffineDimExpr, AffineMap

from tensorweld.frontends.layers.attention import softmax
from tensorweld.frontends.layers.einsum import Operand, contract
from tensorweld.frontends.linalg.importer import Handler, Importer, Item, handles
from tensorweld.frontends.linalg.structured import projection, structured
from tensorweld.frontends.linalg.syntax import Operation, shape_error, unsupported
from tensorweld.ir import ops
from tensorweld.ir.node import Parameter, Value
from tensorweld.ir.ops.reductions import apply_each, is_elementwise, monoids_of
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import I32, DType

OPS: list[str] = []


def _in_both(name: str) -> Callable[[Handler], Handler]:
    OPS.extend(names := (f"tm_tensor.{name}", f"iree_linalg_ext.{name}"))
    return handles(*names)


def _body(importer: Importer, op: Operation, *dtypes: DType) -> Region:
    params = scalar_parameters(dtypes)
    results, checks = importer.in_region(importer.run, op.regions[0], params)
    body = Region(params, tuple(results))
    is_closed = all(x in params for x in body.nodes if isinstance(x, Parameter))
    if checks or not is_closed or not is_elementwise(body):
        raise unsupported(f"{op.name} with a body that reads more than its arguments and constants")
    return body


def _axis(op: Operation, x: Value) -> int:
    if not 0 <= (axis := int(op["dimension"])) < x.rank:
        raise shape_error(f"{x.type} has no dimension {axis}")
    return axis


@_in_both("scan")
def _scan(importer: Importer, op: Operation, x: Value, out: Value, start: Value) -> Sequence[Value]:
    """An exclusive scan is the inclusive one of its start and all elements but the last."""
    axis, body = _axis(op, x), _body(importer, op, x.dtype, x.dtype)
    if not x.size:
        return x, start
    if not op["inclusive"]:
        first = ops.keep_dims(start, [axis], x)
        x = ops.concat([first, ops.slice_axis(x, axis, 0, x.shape[axis] - 1)], axis)
    monoids = monoids_of(body)
    if monoids and not (importer.keeps_order and x.dtype.is_inexact):
        totals = ops.cumulative(monoids[0], x, axis)
    else:
        totals = _scanned_in_order(body, x, axis)
    return totals, ops.index_axis(totals, axis, x.shape[axis] - 1)


def _scanned_in_order(body: Region, x: Value, axis: int) -> Value:
    def step(i: Value, carries: Sequence[Value], _: Sequence[Value]) -> Sequence[Value]:
        (rows,) = carries
        (total,) = apply_each(body, ops.dynamic_index(rows, i), ops.dynamic_index(rows, i + 1))
        return [ops.dynamic_update_index(rows, i + 1, total)]

    order = axis, *ops.other_axes(x.rank, (axis,))
    (rows,) = ops.fori_loop(x.shape[axis] - 1, [ops.transpose(x, order)], (), step)
    return ops.transpose(rows, map(order.index, range(x.rank)))


@_in_both("sort")
def _sort(importer: Importer, op: Operation, *operands: Value) -> Sequence[Value]:
    """The body says whether two elements are in order, as `<` and `<=` both do. Ties stay."""
    xs = operands[: len(op.results)]
    body = _body(importer, op, *(x.dtype for x in xs for _ in "lr"))
    swapped = (body.params[at ^ 1] for at in range(len(body.params)))
    less = Region(body.params, (body.results[0] & ~body.inline(*swapped)[0],))
    return ops.Sort(less, xs, _axis(op, xs[0])).results


@_in_both("topk")
def _top_k(importer: Importer, op: Operation, x: Value, *rest: Value) -> Sequence[Value]:
    """The `outs` hold the best so far. Of equal elements, the lower index wins."""
    *given, best, places = rest
    axis, body = _axis(op, x), _body(importer, op, x.dtype, x.dtype)

    def less(a: Value, b: Value, i: Value, j: Value) -> Value:
        (first,), (second,) = body.inline(a, b), body.inline(b, a)
        return ops.Select(first ^ second, first, i < j)

    indices = given[0] if given else ops.iota(x.shape, axis, places.dtype)
    joined = ops.concat([best, x], axis), ops.concat([places, indices], axis)
    params = scalar_parameters(part.dtype for part in joined for _ in "lr")
    ordered = ops.Sort(Region.of(params, less), joined, axis).results
    return [ops.slice_axis(part, axis, 0, best.shape[axis]) for part in ordered]


@_in_both("arg_compare")
def _arg_compare(importer: Importer, op: Operation, *operands: Value) -> Sequence[Item]:
    has_base = op.operands[-1].type.is_scalar
    x, *_ = tensors = operands[: len(operands) - has_base]
    axis = _axis(op, x)

    def body(value: Value, *rest: Value) -> Sequence[Value]:
        *given, best, place = rest
        number = importer.loops[axis] + operands[-1] if has_base else importer.loops[axis]
        (wins,) = importer.run(op.regions[0], [value, best])
        index = given[0] if given else ops.convert(number, place.dtype)
        return ops.Select(wins, value, best), ops.Select(wins, index, place)

    whole, kept = (projection(x.rank, ops.other_axes(x.rank, gone)) for gone in ((), (axis,)))
    return structured(importer, op, tensors, [*[whole] * (len(tensors) - 2), kept, kept], body)


def _indexing(op: Operation, x: Value, indices: Value, slices: Value) -> ops.IndexingDims:
    """The slices' last axes lie along those of x. With one index, its own axis may be left out."""
    indexed = tuple(op.get("dimension_map", range(indices.shape[-1])))
    is_implicit = slices.shape[: indices.rank] == indices.shape and len(indexed) == 1
    lanes = indices.rank - (not is_implicit or slices.rank != indices.rank + x.rank - 1)
    window = tuple(range(lanes, slices.rank))
    return ops.IndexingDims(window, tuple(range(x.rank - len(window))), indexed, lanes)


@_in_both("scatter")
def _scatter(importer: Importer, op: Operation, updates: Value, indices: Value, x: Value) -> Value:
    """The body takes the update and then the old element."""
    body = _body(importer, op, x.dtype, x.dtype)
    combiner = Region(body.params, body.inline(*body.params[::-1]))
    if not updates.size:
        return x
    return ops.Scatter(
        combiner, (x,), indices, (updates,), _indexing(op, x, indices, updates)
    ).results[0]


@_in_both("gather")
def _gather(importer: Importer, op: Operation, x: Value, indices: Value, out: Value) -> Value:
    dims = _indexing(op, x, indices, out)
    sizes = *[1] * len(dims.collapsed), *out.shape[dims.index_vector :]
    return ops.Gather(x, indices, dims, sizes)


@_in_both("fft")
def _butterflies(importer: Importer, op: Operation, stage: Value, *parts: Value) -> Sequence[Value]:
    """One stage of a radix-2 transform, in time, along the last axis."""
    *twiddles, real, imag = parts
    half = 1 << int(importer.sizes.of(stage)) - 1
    if not twiddles:
        angles = ops.iota((half,), 0, real.dtype) * (-math.pi / half)
        twiddles = [ops.Cos(angles), ops.Sin(angles)]
    x = ops.reshape(
        ops.Complex(real, imag), (*real.shape[:-1], real.shape[-1] // (2 * half), 2, half)
    )
    even, odd = (ops.slice_axis(x, real.rank, at, at + 1) for at in (0, 1))
    odd *= ops.broadcast(ops.Complex(*twiddles), odd.shape)
    return ops.complex_parts(
        ops.reshape(ops.concat([even + odd, even - odd], real.rank), real.shape)
    )


@_in_both("attention")
def _attention(importer: Importer, op: Operation, *operands: Value) -> Value:
    """IREE's has a scale among its operands, and a map for each. A mask selects, or is added."""
    if "indexing_maps" in op.attributes:
        labels = [_labels(op, x) for x in op["indexing_maps"]]
        query, keys, values, factor, *masks, out = (
            Operand(*x) for x in zip(operands, labels, strict=True)
        )
        scale = factor.value
    else:
        batch = range(operands[0].rank - 2)
        axes = ["qc", "kc", "kv", *["qk"] * (len(operands) - 4), "qv"]
        query, keys, values, *masks, out = (
            Operand(x, (*batch, *a)) for x, a in zip(operands, axes)
        )
        scale = ops.scalar(
            op.get("scale") or 1 / math.sqrt(query.value.shape[-1]), ops.widened(query.value).dtype
        )
    over = [label for label in keys.labels if label not in query.labels + out.labels]
    if len(over) != 1:
        raise unsupported(f"{op.name} over {len(over)} axes of keys")
    query, keys, values = (x._replace(value=ops.widened(x.value)) for x in (query, keys, values))
    order = *(x for x in out.labels if x in query.labels + keys.labels), *over
    scores = contract(query, keys, order, query.value.dtype).ordered(order)
    scores *= ops.broadcast(ops.convert(scale, scores.dtype), scores.shape)
    if op.regions and op.regions[0].params:
        dtype = op.regions[0].params[0].type.tensor.dtype
        (changed,) = apply_each(_body(importer, op, dtype), ops.convert(scores, dtype))
        scores = ops.convert(changed, scores.dtype)
    if op.get("is_causal"):
        rows, columns = (ops.iota(scores.shape, axis, I32) for axis in (-2, -1))
        scores = ops.where(columns <= rows, scores, -math.inf)
    for mask in masks:
        own = [label for label in order if label in mask.labels]
        x = ops.broadcast(mask.ordered(own), scores.shape, map(order.index, own))
        if x.dtype.is_float:
            scores += ops.convert(x, scores.dtype)
        else:
            scores = ops.where(x if x.dtype.is_bool else x.ne(0), scores, -math.inf)
    result = contract(Operand(softmax(scores), order), values, out.labels, scores.dtype)
    return ops.convert(result.ordered(out.labels), out.value.dtype)


def _labels(op: Operation, mapping: AffineMap) -> tuple[int, ...]:
    loops = tuple(x.position for x in mapping.results if isinstance(x, AffineDimExpr))
    if len(loops) < len(mapping.results):
        raise unsupported(f"{op.name} with the map {mapping}")
    return loops
