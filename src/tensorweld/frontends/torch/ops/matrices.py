"""Matrix products and distances."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

from tensorweld.frontends.layers.einsum import Operand, contract
from tensorweld.frontends.torch.op import Op, Scalar, as_value, widened
from tensorweld.frontends.torch.table import imports
from tensorweld.ir import dims, ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import DType, Shape


def _unmerged(x: Value, labels: str) -> Operand:
    """PyTorch merges batch axes for a product. If they are padded, that would be a gather."""
    if isinstance(x, ops.Transpose):
        return _unmerged(x.x, "".join(labels[axis] for axis in x.inverse))
    if isinstance(x, ops.Reshape) and (merged := x.x.rank - x.rank + 1) > 1:
        has_gaps = any(map(dims.is_dynamic, x.x.shape[1:merged]))
        if has_gaps and dims.same(x.x.shape[merged:], x.shape[1:]):
            return Operand(x.x, (*((labels[0], at) for at in range(merged)), *labels[1:]))
    return Operand(x, tuple(labels))


def _parts(x: Operand, label: str) -> dict[Hashable, int]:
    """The axes that one of the product's own stands for."""
    return {
        key: n for key, n in x.extents.items() if label == (key[0] if type(key) is tuple else key)
    }


def _product(a: Value, b: Value, equation: str, dtype: DType) -> tuple[Value, Shape]:
    """With axes that may be unmerged, and how many of them each of the result's has become."""
    left, right, wanted = equation.split()
    x, y = _unmerged(a, left), _unmerged(b, right)
    for label in set(left) & set(right):
        ours, theirs = _parts(x, label), _parts(y, label)
        if ours.keys() != theirs.keys() or not dims.same(ours.values(), theirs.values()):
            x, y = Operand(a, tuple(left)), Operand(b, tuple(right))
    groups = [_parts(x, label) or _parts(y, label) for label in wanted]
    kept = [key for group in groups for key in group]
    return contract(x, y, kept, dtype).ordered(kept), tuple(map(len, groups))


_EQUATIONS = {
    "mm": "ik kj ij", "bmm": "bik bkj bij", "mv": "ik k i", "addmm": "ik kj ij",
    "baddbmm": "bik bkj bij", "addbmm": "bik bkj ij", "addmv": "ik k i", "_int_mm": "ik kj ij",
}  # fmt: skip


@imports("mm bmm mv _int_mm")
def product(op: Op, a: Value, b: Value, *_: Any) -> Value:
    total = _product(a, b, _EQUATIONS[op.name], op.wide_dtype)[0]
    return ops.reshape(ops.convert(total, op.dtype), op.shape)


@imports("dot")
def dot(op: Op, a: Value, b: Value) -> Value:
    return ops.Dot(a, b, ops.DotDims((0,), (0,)), op.wide_dtype)


@imports("addmm.default baddbmm.default addbmm addmv")
def added_product(op: Op, bias: Value, a: Value, b: Value, beta: Scalar, alpha: Scalar) -> Value:
    total, counts = _product(a, b, _EQUATIONS[op.name], op.wide_dtype)
    if bias.rank > 1 or counts[-1] > 1:
        total = ops.reshape(total, op.shape)

    def scaled(x: Value, factor: Scalar) -> Value:
        x = ops.broadcast(ops.convert(x, total.dtype), total.shape)
        return x if factor == 1 else x * ops.broadcast(as_value(factor, x.dtype), x.shape)

    total = scaled(total, alpha) if beta == 0 else scaled(total, alpha) + scaled(bias, beta)
    return ops.reshape(ops.convert(total, op.dtype), op.shape)


@imports("_trilinear")
def trilinear(op: Op, *arguments: Any) -> Value:
    tensors, missing, summed = arguments[:3], arguments[3:6], arguments[6]
    rank = tensors[0].rank + len(missing[0])
    x, y, z = (Operand(t, ops.other_axes(rank, gone)) for t, gone in zip(tensors, missing))
    kept = ops.other_axes(rank, summed)
    partial = contract(x, y, {*kept, *z.labels}, op.wide_dtype)
    z = z._replace(value=widened(z.value))
    return contract(partial, z, kept, op.wide_dtype).ordered(kept)


@imports("_cdist_forward")
def distances(op: Op, a: Value, b: Value, p: float, mode: int | None) -> Value:
    shape = *op.shape, a.shape[-1]
    rows = ops.reshape(widened(a), (*a.shape[:-1], 1, shape[-1]))
    columns = ops.reshape(widened(b), (*b.shape[:-2], 1, *b.shape[-2:]))
    gaps, last = (
        ops.Abs(ops.broadcast(rows, shape) - ops.broadcast(columns, shape)),
        [len(op.shape)],
    )
    if p in (0, 1):
        return ops.reduce(ops.Add, gaps if p else ops.Sign(gaps), last)
    if p == 2:
        return ops.Sqrt(ops.reduce(ops.Add, gaps * gaps, last))
    if p == math.inf:
        return ops.reduce(ops.Max, gaps, last, init=0)
    total = ops.reduce(ops.Add, ops.Pow(gaps, ops.splat(p, gaps.type)), last)
    return ops.Pow(total, ops.splat(1 / p, total.type))
