"""Tensors from scalars, scalars from tensors, and assertions."""

from __future__ import annotations

from typing import Any

from tensorweld.frontends.torch.op import Op, Scalar, as_value
from tensorweld.frontends.torch.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import BOOL, F64, I64


@imports(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided zeros zeros_like "
    "new_zeros zero _efficientzerotensor prims.empty_strided prims.empty_permuted"
)
def zeros(op: Op, *_: Any, **__: Any) -> Value:
    return op.operand(0, op.dtype)


@imports("ones ones_like new_ones")
def ones(op: Op, *_: Any) -> Value:
    return op.operand(1, op.dtype)


@imports("full full_like new_full fill scalar_tensor prims.scalar_tensor prims.fill")
def full(op: Op, *arguments: Any) -> Value:
    return op.operand(arguments[-1], op.dtype)


@imports("arange")
def arange(op: Op, *ends: Scalar) -> Value:
    start, _, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
    return iota(op, start=start, step=step)


@imports("prims.iota")
def iota(op: Op, *_: Any, start: Scalar, step: Scalar) -> Value:
    is_whole = all(isinstance(x, int) or getattr(x, "dtype", 0) is I64 for x in (start, step))
    dtype = I64 if is_whole or op.dtype.is_integer else F64
    return ops.iota(op.shape, 0, dtype) * op.operand(step, dtype) + op.operand(start, dtype)


@imports("_local_scalar_dense item prims.item")
def item(op: Op, x: Value) -> Value:
    dtype = F64 if x.dtype.is_float else BOOL if x.dtype.is_bool else I64
    return ops.convert(ops.reshape(x, ()), dtype)


@imports("_assert_async _assert_scalar")
def assertion(op: Op, condition: Scalar, message: str = "an assertion fails") -> None:
    holds = as_value(condition, BOOL)
    op.check(holds, ops.convert(holds, I64), f"{message}: the condition is")


@imports("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")
def remark(op: Op, *_: Any, **__: Any) -> None:
    """What tracing has shown, or an assertion repeats."""


@imports("with_effects")
def with_effects(op: Op, token: Any, target: Any, *arguments: Any) -> list[Any]:
    """The only effects that have importers are checks, which keep their order with no token."""
    return [op.importer.items[token], op.importer.apply(op.node, target, arguments)]
