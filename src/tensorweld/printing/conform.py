"""Legalizes a graph to StableHLO, which allows a little less."""

from __future__ import annotations

from tensorweld.ir import ops
from tensorweld.ir.mlir_syntax import CHECK, mlir_string
from tensorweld.ir.node import Node, Value
from tensorweld.ir.region import Region
from tensorweld.ir.types import I64, ORDER, U64
from tensorweld.legalize.checks import as_checks, defer_checks, has_checks


def conform(region: Region) -> Region:
    return (_with_checks_last(region) if has_checks(region) else region).transform(_conforming)


def _with_checks_last(region: Region) -> Region:
    """StableHLO has no check. Here, outside all loops, XLA drops them and tensorweld finds them."""
    results, status, failures = defer_checks(region.results)
    return Region(region.params, (*results, as_checks(ops.AfterAll((), ORDER), status, failures)))


def _conforming(node: Node) -> Node | None:
    match node:
        case ops.Decomposable():
            return node.decompose()
        case ops.Check(order, holds, shown, message):
            types, mark = (holds.type, shown.type, ORDER), f"{CHECK} = {mlir_string(message)}"
            name = "stablehlo.optimization_barrier"
            return ops.Opaque(name, (holds, shown), types, mark, "", (order,)).results[-1]
        case ops.Seed():
            return ops.Rng("UNIFORM", ops.scalar(0, U64), ops.scalar(U64.limits[1], U64), (2,))
        case ops.Weight(_, literal):
            return ops.Constant(literal)
        case ops.Abs(x) if x.dtype.is_integer and not x.dtype.is_signed:
            return x
        case ops.Sign(x) if x.dtype.is_integer and not x.dtype.is_signed:
            return ops.Min(x, ops.splat(1, x.type))
        case ops.Iota(type_, axis) if type_.dtype.is_bool:
            return ops.Convert(ops.Iota(type_.with_dtype(I64), axis), type_.dtype)
        case ops.DynamicSlice() | ops.DynamicUpdateSlice():
            return _with_starts_of_one_type(node)
        case ops.Reduce() if node.monoid:
            # MLIR has a one-line form for this order of the operands.
            return ops.Reduce(ops.combiner(node.monoid, node.xs[0].dtype), *node.fields[1:])
    return None


def _with_starts_of_one_type(node: ops.DynamicSlice | ops.DynamicUpdateSlice) -> Node | None:
    if len({start.dtype for start in node.starts}) <= 1:
        return None
    variable = {start.dtype for start in node.starts if not isinstance(start, ops.Splat)}
    dtype = variable.pop() if len(variable) == 1 else I64
    if max(node.x.shape) > dtype.limits[1]:
        dtype = I64

    def converted(start: Value, extent: int) -> Value:
        if isinstance(start, ops.Splat):
            return ops.scalar(min(max(start.value, 0), extent), dtype)
        if start.dtype is U64 and dtype is I64:
            start = ops.Min(start, ops.scalar(extent, U64))
        return ops.convert(start, dtype)

    conforming: Node = node.replace(starts=tuple(map(converted, node.starts, node.x.shape)))
    return conforming
