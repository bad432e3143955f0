"""The QDQ format, in which a node between `DequantizeLinear`s stands for its integer form."""

from __future__ import annotations

import copy
from typing import NamedTuple

from tensorweld.frontends.layers.broadcasting import broadcast_all, broadcast_to
from tensorweld.frontends.onnx.contrib import MICROSOFT
from tensorweld.frontends.onnx.integers import integer_product, nonzero
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import handler_for
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, I8, I32, U8, DType

_SELECTS = "Flatten Gather Identity MaxPool Reshape Slice Squeeze Transpose Unsqueeze"
"""Each element of their results is an element of their first input."""
_LONGEST_CHAIN = 8
_SAFE_SCALES = 1e-18, 1e18
"""Between these, neither a scaled byte nor a product of two scales leaves the normal floats."""
_LONGEST_SUM = I32.limits[1] // 255**2


class Quantized(NamedTuple):
    """`(codes - zero) * scale`, with bytes for codes and scales that are positive constants."""

    codes: Value
    scale: Value
    zero: Value
    axis: int | None
    """That along which scales and zero points lie. With None, they are scalars."""

    def along(self, values: Value) -> Value:
        """Its scales or zero points, shaped to broadcast against its codes."""
        after = 0 if self.axis is None else self.codes.rank - self.axis - 1
        return ops.reshape(values, (*values.shape, *[1] * after))

    def transposed(self, perm: tuple[int, ...]) -> Quantized:
        axis = None if self.axis is None else perm.index(self.axis)
        return self._replace(codes=ops.transpose(self.codes, perm), axis=axis)


def _dequantized(op: Op) -> Quantized | None:
    codes, scale = op.input(0), op.input(1)
    zero = op.optional(2) or ops.full(scale.shape, 0, codes.dtype)
    is_plain = codes.dtype in (I8, U8) and zero.dtype is codes.dtype and scale.dtype is F32
    if not is_plain or op.get("block_size") or op.dtype("output_dtype", F32) is not F32:
        return None
    low, high = _SAFE_SCALES
    if (known := op.constant(scale)) is None or not ((low < known) & (known < high)).all():
        return None
    if scale.size == zero.size == 1:
        return Quantized(
            codes, ops.constant(known.reshape(())), op.folded(ops.reshape(zero, ())), None
        )
    axis = op.axis(op.get("axis", 1), codes.rank)
    return Quantized(codes, ops.constant(known), zero, axis) if scale.shape == zero.shape else None


def quantized_input(op: Op, at: int, depth: int = _LONGEST_CHAIN) -> Quantized | None:
    """The bytes behind an input. Nodes that only select elements are repeated on them."""
    if not (source := op.producer(at)) or source.node.outputs[0] != op.node.inputs[at]:
        return None
    if source.type == "DequantizeLinear" and source.node.domain in ("", MICROSOFT):
        return _dequantized(source)
    handler = handler_for("", source.type, source.opset)
    selects = handler and depth and not source.node.domain and source.type in _SELECTS.split()
    if not (handler and selects and (found := quantized_input(source, 0, depth - 1))):
        return None
    if source.type == "Transpose":
        return found.transposed(source.get("perm") or tuple(reversed(range(found.codes.rank))))
    if found.axis is not None or source.wants(1):
        return None
    on_bytes = copy.copy(source)
    on_bytes.items = [found.codes, *source.items[1:]]
    codes = results[0] if isinstance(results := handler(on_bytes), list) else results
    assert isinstance(codes, Value)
    return found._replace(codes=codes)


def zero_point(op: Op, zero: Value | None, scale: Value, dtype: DType) -> Value | None:
    """In the type that it is used in, unless it is 0."""
    zero = nonzero(zero and op.folded(zero))
    return zero and op.outlined(ops.convert(zero, dtype), scale)


def sums_exactly(length: int) -> bool:
    """Whether no sum of so many products of centred bytes can overflow."""
    return length <= _LONGEST_SUM


def dequantized_product(op: Op, turns_a: bool = False, turns_b: bool = False) -> Value | None:
    """The matrix product of the first two inputs, if both are bytes with scales off the sum."""
    if not (a := quantized_input(op, 0)) or not (b := quantized_input(op, 1)):
        return None
    if min(a.codes.rank, b.codes.rank) < 2 or (turns_a and a.codes.rank > 2):
        return None
    a, b = (x.transposed((1, 0)) if turns else x for x, turns in ((a, turns_a), (b, turns_b)))
    if a.axis == a.codes.rank - 1 or b.axis == b.codes.rank - 2:
        return None
    if not sums_exactly(a.codes.shape[-1]):
        return None
    zeros = (zero_point(op, x.along(x.zero), x.scale, I32) for x in (a, b))
    total = integer_product(a.codes, b.codes, *zeros)
    return scaled(op, total, a.along(a.scale), b.along(b.scale))


def scaled(op: Op, total: Value, left: Value, right: Value) -> Value:
    """A sum of products as floats, by the scales of its two operands."""
    scale = op.outlined(ops.Mul(*broadcast_all(left, right)))
    return ops.convert(total, F32) * broadcast_to(scale, total.shape)
