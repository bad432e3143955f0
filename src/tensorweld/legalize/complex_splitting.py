"""Replaces every complex tensor with two real ones.

While a region is rebuilt, each complex value stands as `Complex(re, im)`, so the graph stays well
typed and every op finds its operands' parts one node away. None of these nodes is left at the end.
Parts are interleaved where other code reads the bytes, at the program's edges and in calls, and in
large scatter-adds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.node import Forward, MultiOp, Node, Parameter, Value
from tensorweld.ir.ops.random import halves, whole
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import F32, U32, U64, DType, Shape, TensorType
from tensorweld.ir.walk import topological, transform
from tensorweld.legalize.complex_functions import FUNCTIONS, Pair, compare, modulus
from tensorweld.legalize.lowering import refusal

_MOVES = (ops.View, ops.Concat, ops.Pad, ops.DynamicSlice, ops.DynamicUpdateSlice, ops.Gather)
_FEWEST_PAIRS = 1 << 12


def split_complex(main: Region) -> Region:
    """A complex parameter or result becomes a real one with a last axis of 2."""
    params = tuple(p.replace(type=_interleaved_type(p.type)) for p in main.params)
    arguments = map(_from_interleaved, params, main.param_types)
    return Region(params, tuple(map(_interleaved, _split_results(main, arguments))))


def _split_results(region: Region, arguments: Iterable[Value]) -> tuple[Value, ...]:
    return transform(region.results, _split_node, dict(zip(region.params, arguments)))


def _split_region(region: Region, order: Sequence[int] | None = None) -> Region:
    """The region on parts. `order` gives the position of each part among the new parameters."""
    types = _part_types(region.param_types)
    # Keeping the scope keeps equal regions equal, and a loop's two regions on one parameter list.
    scope = region.params[0].scope if types else None
    params = [Parameter(scope, at, type_) for at, type_ in zip(order or range(len(types)), types)]
    results = _split_results(region, _regroup(params, region.param_types))
    return Region(tuple(sorted(params, key=lambda param: param.index)), _flatten(results))


def _part_types(types: Iterable[TensorType]) -> list[TensorType]:
    return [t.with_dtype(t.dtype.real) for t in types for _ in range(1 + t.dtype.is_complex)]


def _flatten(values: Iterable[Value]) -> tuple[Value, ...]:
    return tuple(part for value in values for part in ops.complex_parts(value))


def _regroup(parts: Iterable[Value], types: Iterable[TensorType]) -> tuple[Value, ...]:
    rest = iter(parts)
    return tuple(
        ops.Complex(next(rest), next(rest)) if t.dtype.is_complex else next(rest) for t in types
    )


def _interleaved_type(type_: TensorType) -> TensorType:
    if not type_.dtype.is_complex:
        return type_
    return type_._replace(shape=(*type_.shape, 2), dtype=type_.dtype.real)


def _interleaved(z: Value) -> Value:
    if not isinstance(z, ops.Complex):
        return z
    if z.x is z.y and isinstance(z.x, ops.Undefined):
        return ops.Undefined(_interleaved_type(z.type))
    if z.x is z.y:
        return ops.broadcast(z.x, (*z.shape, 2), range(z.rank))
    match z.x:
        case ops.Reshape(ops.Slice(pairs)) if pairs.type == _interleaved_type(z.type):
            if _from_interleaved(pairs, z.type) is z:
                return pairs
    return ops.Concat(tuple(ops.Reshape(part, (*z.shape, 1)) for part in z.inputs), z.rank)


def _from_interleaved(pairs: Value, type_: TensorType) -> Value:
    if not type_.dtype.is_complex:
        return pairs
    return ops.Complex(ops.index_axis(pairs, -1, 0), ops.index_axis(pairs, -1, 1))


def _pair(x: Value) -> Pair:
    re, im, *_ = *ops.complex_parts(x), ops.splat(0, x.type.with_dtype(x.dtype.real))
    return Pair(re, im)


def _split_node(node: Node) -> Node | None:
    if not any(t.dtype.is_complex for value in (node, *node.inputs) for t in value.types):
        return node.with_regions([_split_inside(region) for region in node.regions])
    if isinstance(node, MultiOp):
        return Forward(_split_multi_op(node))
    assert isinstance(node, Value)
    found = _split_value(node)
    return ops.Complex(found.re, found.im) if isinstance(found, Pair) else found


def _split_inside(region: Region) -> Region:
    return Region(region.params, transform(region.results, _split_node))


def _split_value(op: Value) -> Value | Pair:
    match op:
        case ops.Complex():
            return op
        case ops.Real(z):
            return _pair(z).re
        case ops.Imag(z):
            return _pair(z).im
        case ops.Abs(z):
            return modulus(_pair(z))
        case ops.Compare(z, w, direction):
            return compare(_pair(z), _pair(w), direction)
        case ops.Convert(x, dtype):
            return _convert(x, dtype)
        case ops.Bitcast(x, dtype):
            return _bitcast(x, dtype)
        case ops.Repack(x):
            wanted = _interleaved_type(op.type)
            return _from_interleaved(_recast(_interleaved(x), wanted.shape, wanted.dtype), op.type)
        case ops.Splat():
            part = op.type.with_dtype(op.dtype.real)
            return Pair(*(ops.Splat(f(op.element).tobytes(), part) for f in (np.real, np.imag)))
        case ops.Undefined(type_):
            return Pair(*[ops.Undefined(type_.with_dtype(op.dtype.real))] * 2)
        case ops.Constant(literal):
            return Pair(ops.constant(literal.array.real), ops.constant(literal.array.imag))
        case ops.Iota(type_, axis):
            return _pair(ops.Iota(type_.with_dtype(op.dtype.real), axis))
        case ops.Dot() | ops.Convolution():
            return _contract(op)
    if isinstance(op, (*_MOVES, ops.Select)):
        return Pair(
            *(op.with_operands(ops.complex_parts(x)[at] for x in op.inputs) for at in (0, -1))
        )
    if type(op) not in FUNCTIONS:
        raise refusal(op, f"{type(op).__name__} is not supported on complex numbers")
    return FUNCTIONS[type(op)](*map(_pair, op.inputs))


def _convert(x: Value, dtype: DType) -> Value | Pair:
    if dtype.is_bool:
        return ~_pair(x).equals(0)
    parts = [ops.convert(part, dtype.real) for part in ops.complex_parts(x)]
    if not dtype.is_complex:
        return parts[0]
    return Pair(*parts) if len(parts) == 2 else _pair(parts[0])


def _bitcast(x: Value, dtype: DType) -> Value | Pair:
    """Only a pair of singles is as wide as a real type."""
    if x.dtype is dtype:
        return x
    if dtype.is_complex:
        low, high = halves(ops.bitcast(x, U64))
        return Pair(ops.bitcast(low, F32), ops.bitcast(high, F32))
    return ops.bitcast(whole(*(ops.bitcast(part, U32) for part in ops.complex_parts(x))), dtype)


def _recast(x: Value, shape: Shape, dtype: DType) -> Value:
    """The same bytes as another real tensor."""
    if dtype.bits > x.dtype.bits:
        x = ops.reshape(x, (*shape, dtype.bits // x.dtype.bits))
    same_width = dtype.bits == x.dtype.bits
    return ops.reshape(ops.bitcast(x, dtype) if same_width else ops.Repack(x, dtype), shape)


def _contract(op: ops.Dot | ops.Convolution) -> Value | Pair:
    """Four real contractions, or two if one side is real. Three would cost accuracy."""

    def product(lhs: Value, rhs: Value) -> Value:
        result: Value = op.replace(lhs=lhs, rhs=rhs, dtype=op.dtype.real)
        return result

    lhs, rhs = ops.complex_parts(op.lhs), ops.complex_parts(op.rhs)
    terms = [product(left, right) for left in lhs for right in rhs]
    if len(terms) == 1 or not op.dtype.is_complex:
        return _convert(terms[0], op.dtype)
    return Pair(*terms) if len(terms) == 2 else Pair(terms[0] - terms[3], terms[1] + terms[2])


def _split_multi_op(op: MultiOp) -> tuple[Value, ...]:
    if isinstance(op, ops.HostCall | ops.ForeignCall):
        call = op.with_operands(map(_interleaved, op.xs))
        if isinstance(op, ops.HostCall):
            call = call.replace(result_types=tuple(map(_interleaved_type, op.types)))
        return tuple(map(_from_interleaved, call.results, op.types))
    return _regroup(_results_on_parts(op), op.types)


def _results_on_parts(op: MultiOp) -> Sequence[Value]:
    match op:
        case ops.While(inits, captures, cond, body):
            regions = _split_region(cond), _split_region(body)
            return ops.While(_flatten(inits), _flatten(captures), *regions).results
        case ops.Case(index, captures, branches):
            return ops.Case(index, _flatten(captures), tuple(map(_split_region, branches))).results
        case ops.Barrier(xs):
            return ops.Barrier(_flatten(xs)).results
        case ops.Sort(body, xs, axis):
            return ops.Sort(_split_region(body, _comparator_order(xs)), _flatten(xs), axis).results
        case ops.Reduce() | ops.ReduceWindow():
            return _combine_parts(op, op.xs, "inits")
        case ops.Scatter(xs=(x,), updates=(update,)) if _adds_pairs(op):
            dims = op.dims._replace(window=(*op.dims.window, update.rank))
            pairs, body = _interleaved(x), ops.combiner(ops.Add, x.dtype.real)
            summed = ops.Scatter(body, (pairs,), op.indices, (_interleaved(update),), dims)
            return ops.complex_parts(_from_interleaved(summed.results[0], x.type))
        case ops.Scatter():
            return _combine_parts(op, op.xs, "updates")
    raise refusal(op, f"{type(op).__name__} is not supported on complex numbers")


def _adds_pairs(op: ops.Scatter) -> bool:
    """Many single elements are added faster with their parts side by side, in one cache line."""
    is_dense = (
        op.updates[0].size >= max(op.xs[0].size, _FEWEST_PAIRS) and max(op.sizes, default=0) == 1
    )
    return op.monoid is ops.Add and is_dense and not op.unique


def _comparator_order(xs: Sequence[Value]) -> list[int]:
    """A comparator wants the left and the right element of each part side by side."""
    order: list[int] = []
    for x in xs:
        order += [len(order) + at for at in ((0, 2, 1, 3) if x.dtype.is_complex else (0, 1))]
    return order


def _combine_parts(op: ops.Combining, whole: Sequence[Value], others: str) -> Sequence[Value]:
    """Parts that never meet, as in a sum, get an op each: back ends are fastest on those."""
    body, xs, seconds = _split_region(op.body), _flatten(whole), _flatten(getattr(op, others))
    pairs = [body.params[at :: len(xs)] for at in range(len(xs))]

    def combine(region: Region, chosen: slice) -> tuple[Value, ...]:
        made: MultiOp = op.replace(body=region, xs=xs[chosen], **{others: seconds[chosen]})
        return made.results

    if not all(map(_depends_only_on, body.results, pairs)):
        return combine(body, slice(None))
    results: list[Value] = []
    for at, (result, pair) in enumerate(zip(body.results, pairs)):
        alone: Callable[..., Iterable[Value]] = Region(pair, (result,)).inline
        region = Region.of(scalar_parameters([result.dtype] * 2), alone)
        results += combine(region, slice(at, at + 1))
    return results


def _depends_only_on(value: Value, params: Sequence[Parameter]) -> bool:
    return all(node in params for node in topological([value]) if isinstance(node, Parameter))
