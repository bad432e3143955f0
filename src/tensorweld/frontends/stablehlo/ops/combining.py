"""Ops whose regions work on scalars: reductions, scatters, sorts and maps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorweld.frontends.declared import DYNAMIC
from tensorweld.frontends.stablehlo.importer import Closure, Importer
from tensorweld.frontends.stablehlo.items import leaves
from tensorweld.frontends.stablehlo.ops.contractions import padding_of, window_of
from tensorweld.frontends.stablehlo.ops.table import handles
from tensorweld.frontends.stablehlo.syntax import HloBlock, Operation, tensors_of
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.ops.reductions import apply_each, is_elementwise
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import I64, ORDER, Shape, TensorType


class _Body(NamedTuple):
    region: Region
    """It takes the block's own parameters, and then the captures."""
    captures: tuple[Value, ...]


def pure_body(
    importer: Importer, op: Operation, block: HloBlock, types: Sequence[TensorType] = ()
) -> _Body:
    """Its parameters are those of every other such body, so equal bodies are one."""
    closure, order = Closure(importer, op, None), Parameter(object(), 0, ORDER)
    params = [
        closure.declare(type_) for type_ in types or tensors_of(block.param_types, op.location)
    ]
    results, after = closure.run(block, params, order)
    if after is not order:
        raise op.unsupported("cannot have an effect in its body")
    return _Body(Region(tuple(closure.params), tuple(leaves(results))), tuple(closure.captures))


def _scalar_captures(op: Operation, body: _Body) -> tuple[Value, ...]:
    """A closed body gets each captured scalar through one more operand: its broadcast."""
    if any(capture.rank for capture in body.captures):
        raise op.unsupported("can use only scalars and constants from outside its body")
    return body.captures


def _combiner(
    importer: Importer, op: Operation, block: HloBlock, *groups: Sequence[Value]
) -> tuple[Region, list[tuple[Value, ...]]]:
    """The region, and the groups of operands in its element types, which may be wider."""
    body = pure_body(importer, op, block)
    region, extra, count = body.region, _scalar_captures(op, body), len(groups[0])
    dtypes = [param.dtype for param in region.params[:count]]
    if extra:
        params = scalar_parameters((dtypes + [value.dtype for value in extra]) * 2)
        old, new = params[: len(params) // 2], params[len(params) // 2 :]
        results = region.inline(*old[:count], *new[:count], *old[count:])
        region = Region(params, results + old[count:])
    return region, [
        (*map(ops.convert, group, dtypes), *(ops.broadcast(x, group[0].shape) for x in extra))
        for group in groups
    ]


def _halves(operands: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
    return operands[: len(operands) // 2], operands[len(operands) // 2 :]


@handles("reduce")
def _reduce(importer: Importer, op: Operation, *operands: Value) -> Sequence[Value]:
    body, (xs, inits) = _combiner(importer, op, op.regions[0], *_halves(operands))
    return ops.Reduce(body, xs, inits, tuple(sorted(op["dimensions"]))).results[: len(op.results)]


@handles("reduce_window")
def _reduce_window(importer: Importer, op: Operation, *operands: Value) -> Sequence[Value]:
    body, (xs, inits) = _combiner(importer, op, op.regions[0], *_halves(operands))
    dilations = op.get("base_dilations"), op.get("window_dilations")
    window = window_of(
        op["window_dimensions"], op.get("window_strides"), padding_of(op), *dilations
    )
    return ops.ReduceWindow(body, xs, inits, window).results[: len(op.results)]


@handles("@stablehlo.dynamic_reduce_window")
def _dynamic_reduce_window(importer: Importer, op: Operation, *operands: Value) -> Node:
    block = importer.body_of(op, op["called_computations"][0])
    body, (xs, inits) = _combiner(importer, op, block, *_halves(operands[:-5]))
    inits = tuple(importer.constant_for(init) or init for init in inits)  # JAX broadcasts them.
    sizes, strides, *dilations, padding = (
        importer.integers(op, x, "window") for x in operands[-5:]
    )
    return ops.ReduceWindow(body, xs, inits, window_of(sizes, strides, padding, *dilations))


@handles("scatter")
def _scatter(importer: Importer, op: Operation, *operands: Value) -> Sequence[Value]:
    count = len(op.results)
    groups = operands[:count], operands[count + 1 :]
    body, (xs, updates) = _combiner(importer, op, op.regions[0], *groups)
    dims, unique = op["scatter_dimension_numbers"], op.get("unique_indices", False)
    return ops.Scatter(body, xs, operands[count], updates, dims, unique).results[:count]


@handles("select_and_scatter")
def _select_and_scatter(importer: Importer, op: Operation, x: Value, *rest: Value) -> Value:
    select, scatter = (pure_body(importer, op, block) for block in op.regions)
    if select.captures or scatter.captures:
        raise op.unsupported("can use only constants from outside its regions")
    source, init = (ops.convert(value, scatter.region.params[0].dtype) for value in rest)
    sizes = op.get("window_dimensions", (1,) * x.rank)
    window = window_of(sizes, op.get("window_strides"), padding_of(op))
    return ops.SelectAndScatter(x, source, init, window, select.region, scatter.region)


def _sorted(
    importer: Importer, op: Operation, block: HloBlock, xs: Sequence[Value], axis: int
) -> Sequence[Value]:
    body = pure_body(importer, op, block)
    region, extra = body.region, _scalar_captures(op, body)
    if extra:
        params = scalar_parameters(x.dtype for x in (*xs, *extra) for _ in "lr")
        region = Region(params, region.inline(*params[: 2 * len(xs)], *params[2 * len(xs) :: 2]))
    operands = (*xs, *(ops.broadcast(x, xs[0].shape) for x in extra))
    return ops.Sort(region, operands, axis + xs[0].rank * (axis < 0)).results[: len(xs)]


@handles("sort")
def _sort(importer: Importer, op: Operation, *xs: Value) -> Sequence[Value]:
    return _sorted(importer, op, op.regions[0], xs, op.get("dimension", -1))


@handles("chlo.top_k", "@mhlo.topk", "@stablehlo.dynamic_top_k")
def _top_k(importer: Importer, op: Operation, x: Value, k: Value | None = None) -> Node:
    if k is not None:
        return ops.TopK(x, *importer.integers(op, k, "k"))
    settings = op.get("mhlo.attributes") or op.get("composite_attributes") or {"k": op["k"]}
    if not settings.get("largest", True):
        raise op.unsupported("is supported only for the largest elements")
    return ops.TopK(x, settings["k"])


@handles("@ApproxTopK", "@stablehlo.dynamic_approx_top_k", one_device=True)
def _approximate_top_k(importer: Importer, op: Operation, *operands: Value) -> Sequence[Value]:
    """The exact result is a valid approximation."""
    config, count = op["mhlo.backend_config"], len(op.results)
    axis, block = config["reduction_dim"], importer.body_of(op, op["called_computations"][0])
    k = op.type.shape[axis]
    if k == DYNAMIC:
        k = config.get("top_k") or importer.integers(op, operands[2 * count], "k")[0]
    ordered = _sorted(importer, op, block, operands[:count], axis)
    return tuple(ops.slice_axis(x, axis, 0, k) for x in ordered)


@handles("map", elementwise=True)
def _map(importer: Importer, op: Operation, *xs: Value) -> Value:
    region, captures = pure_body(importer, op, op.regions[0])
    shape = xs[0].shape
    if not is_elementwise(region):
        return _map_by_loop(region, xs, captures, shape)
    return apply_each(region, *xs, *(x if x.rank else ops.broadcast(x, shape) for x in captures))[0]


def _map_by_loop(
    region: Region, xs: Sequence[Value], captures: Sequence[Value], shape: Shape
) -> Value:
    size, dtype = xs[0].size, region.results[0].dtype
    if size == 0:
        return ops.full(shape, 0, dtype)

    def step(at: Value, done: Value, *fixed: Value) -> tuple[Value, Value]:
        elements = [ops.reshape(ops.DynamicSlice(x, (at,), (1,)), ()) for x in fixed[: len(xs)]]
        (result,) = region.inline(*elements, *fixed[len(xs) :])
        return at + 1, ops.DynamicUpdateSlice(done, ops.reshape(result, (1,)), (at,))

    inits = ops.scalar(0, I64), ops.full((size,), 0, dtype)
    fixed = [*(ops.reshape(x, (size,)) for x in xs), *captures]
    return ops.reshape(ops.While.of(inits, fixed, lambda at, *_: at < size, step).results[1], shape)
