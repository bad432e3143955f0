"""Quantized matmuls: computing only the rows that are read."""

from __future__ import annotations

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops import DynamicSlice, QuantizedDot, Reshape, Slice
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.rule import fed_by, rule


@rule(Slice, DynamicSlice)
@fed_by(QuantizedDot, Reshape)
def slice_quantized_rows(op: Slice | DynamicSlice, context: Context) -> Value | None:
    """Some whole rows of a quantized matmul come from just those rows of its operand."""
    product = op.x.x if isinstance(op.x, Reshape) else op.x
    if not isinstance(product, QuantizedDot) or not op.rank or op.size == product.size:
        return None
    is_alone = context.used_once(op.x) and context.used_once(product)
    if not is_alone or not op.shape[-1] == op.x.shape[-1] == product.shape[-1]:
        return None
    length = product.x.shape[-1]
    x = ops.reshape(product.x, (*op.x.shape[:-1], length))
    if isinstance(op, Slice):
        rows: Value = Slice(x, op.starts, (*op.limits[:-1], length), (*op.strides[:-1], 1))
    else:
        rows = DynamicSlice(x, op.starts, (*op.shape[:-1], length))
    result: Value = product.replace(x=rows)
    return result
