"""CHLO ops that the graph has no node for.

jaxlib's pass expands each in a module of its own, at the types that it has here. So the ops that do
have nodes are left alone, and the pass never meets a dynamic dimension.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from tensorweld.errors import Error, ShapeError
from tensorweld.frontends.declared import is_static
from tensorweld.frontends.stablehlo.importer import Call, Importer
from tensorweld.frontends.stablehlo.items import leaves
from tensorweld.frontends.stablehlo.literals import parse_dense
from tensorweld.frontends.stablehlo.mlir import MlirModule
from tensorweld.frontends.stablehlo.ops.table import HANDLERS, handles
from tensorweld.frontends.stablehlo.syntax import HloBlock, Operation
from tensorweld.ir import ops
from tensorweld.ir.accumulation import at_least
from tensorweld.ir.dims import Dim
from tensorweld.ir.location import UNKNOWN
from tensorweld.ir.mlir_syntax import mlir_type
from tensorweld.ir.node import Value
from tensorweld.ir.ops.reductions import apply_each
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import F32, DType, TensorType, scalar_type

_EXPANDED = (
    "_asin_acos_kernel", "acos", "acosh", "asin", "asinh", "atan", "atanh", "bessel_i1e", "conj",
    "cosh", "erf_inv", "erfc", "is_inf", "is_neg_inf", "is_pos_inf", "mulhi", "next_after",
    "polygamma", "sinh", "square", "zeta",
)  # fmt: skip
_ROUNDED_ONCE = {f"chlo.{x}" for x in ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "sinh")}
_BROADCASTING = (
    "add", "and", "atan2", "compare", "complex", "divide", "maximum", "minimum", "multiply",
    "next_after", "or", "polygamma", "power", "remainder", "select", "shift_left",
    "shift_right_arithmetic", "shift_right_logical", "subtract", "xor", "zeta",
)  # fmt: skip


@functools.lru_cache(maxsize=256)
def _expansion(
    name: str, attributes: str, operands: tuple[TensorType, ...], result: TensorType
) -> HloBlock:
    names, types = [f"%x{at}" for at in range(len(operands))], list(map(mlir_type, operands))
    text = f"""func.func @main({", ".join(map(": ".join, zip(names, types)))})
        -> {mlir_type(result)} {{
      %y = "{name}"({", ".join(names)}) {{{attributes}}}
        : ({", ".join(types)}) -> {mlir_type(result)}
      return %y : {mlir_type(result)}
    }}"""
    module = MlirModule(text.encode(), name)
    module.run_passes("func.func(chlo-legalize-to-stablehlo)")
    body = module.functions["main"].body
    assert body is not None
    for op, _ in body.walk():
        op.location = UNKNOWN
    return body


def _expand(name: str, op: Operation, xs: tuple[Value, ...], result: TensorType) -> Call:
    own = (key for key in op.attributes if "." not in key and key != "broadcast_dimensions")
    attributes = ", ".join(f"{key} = {op.attributes[key].text}" for key in own)
    try:
        body = _expansion(name, attributes, tuple(x.type for x in xs), result)
    except Error as error:
        raise op.unsupported(f"is not supported on {[x.type for x in xs]} ({error})") from None
    if any(inner.name == name for inner in body.ops):
        raise op.unsupported(f"is not supported on {[x.type for x in xs]}")
    return Call(body, xs)


def _in_one_piece(importer: Importer, op: Operation, x: Value, wide: DType) -> Value:
    """jaxlib rounds each step of some to 16 bits, and spends three exponentials on sinh."""
    x = ops.convert(x, wide)
    if op.name in ("chlo.sinh", "chlo.cosh"):
        from tensorweld.legalize.complex_functions import hyperbolic

        sinh, cosh, rest = hyperbolic(x)
        return (sinh if op.name == "chlo.sinh" else cosh) * rest
    params = scalar_parameters([wide])
    call = _expand(op.name, op, params, scalar_type(wide))
    return apply_each(Region(params, tuple(leaves(importer.run(*call)))), x)[0]


@handles(*(f"chlo.{name}" for name in _EXPANDED), elementwise=True)
def _elementwise(importer: Importer, op: Operation, *xs: Value) -> Call | Value:
    is_dynamic = any(Dim in map(type, x.shape) for x in xs)
    is_kept = importer.portable and (op.name != "chlo.square" or op.type.dtype.is_complex)
    if not importer.portable and op.name in _ROUNDED_ONCE and (dtype := op.type.dtype).is_float:
        return ops.convert(_in_one_piece(importer, op, xs[0], at_least(dtype, F32)), dtype)
    if not (is_kept or is_dynamic):
        return _expand(op.name, op, xs, op.type.with_shape(xs[0].shape))
    params = scalar_parameters(x.dtype for x in xs)
    call = _expand(op.name, op, params, scalar_type(op.type.dtype))
    body = Region(params, tuple(leaves(importer.run(*call))))
    return ops.Composite(op.name, xs, body) if is_kept else apply_each(body, *xs)[0]


@handles("chlo.ragged_dot")
def _ragged_dot(importer: Importer, op: Operation, *xs: Value) -> Call:
    if not is_static(op.type):
        raise op.unsupported("is supported only where the shape of its result is known")
    exact = tuple(
        ops.Reshape(x, tuple(map(int, x.shape))) if Dim in map(type, x.shape) else x for x in xs
    )
    return _expand(op.name, op, exact, op.type)


@handles(*(f"chlo.broadcast_{name}" for name in _BROADCASTING))
def _broadcasting(importer: Importer, op: Operation, *xs: Value) -> Any:
    rank = max(x.rank for x in xs)
    placed = op.get("broadcast_dimensions")
    dims = [placed if placed and x.rank < rank else range(rank - x.rank, rank) for x in xs]
    extents = [dict(zip(axes, x.shape)) for axes, x in zip(dims, xs)]
    stretched = ([found[a] for found in extents if found.get(a, 1) != 1] for a in range(rank))
    shape = []
    for first, *others in (sizes or [1] for sizes in stretched):
        if any(size != first for size in others):
            raise ShapeError(f"{op.location}: {[x.type for x in xs]} do not broadcast")
        shape.append(first)
    xs = tuple(ops.broadcast(x, shape, axes) for x, axes in zip(xs, dims))
    name = op.name.removeprefix("chlo.broadcast_")
    if name in _EXPANDED:
        return _elementwise(importer, replace(op, name=f"chlo.{name}"), *xs)
    return HANDLERS[f"stablehlo.{name}"](importer, op, *xs)


@handles("chlo.constant_like", elementwise=True)
def _constant_like(importer: Importer, op: Operation, like: Value) -> Value:
    value = op["value"]
    if isinstance(value, str):  # `#complex.number<:f32 1.0, 2.0> : complex<f32>`
        parts = value.partition(">")[0].partition(" ")[2]
        value = parse_dense(parts, scalar_type(op.type.dtype))
    return ops.splat(value, op.type.with_shape(like.shape))
