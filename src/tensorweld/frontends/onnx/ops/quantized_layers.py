"""The nodes that ONNX Runtime's quantizer writes beyond the standard's."""

from __future__ import annotations

import copy
import math

from tensorweld.frontends.layers.broadcasting import broadcast_to
from tensorweld.frontends.onnx.contrib import MICROSOFT, accept_only
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.ops.fused_layers import (
    INERT_IN_ATTENTION,
    attend,
    normalized_embedding,
)
from tensorweld.frontends.onnx.ops.quantization import quantize_dynamically
from tensorweld.frontends.onnx.qdq import scaled
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32

_ATTRIBUTES = {
    "QLinearAdd": "",
    "QLinearAveragePool": "auto_pad ceil_mode count_include_pad kernel_shape pads strides",
    "QLinearGlobalAveragePool": "",
    "QLinearLeakyRelu": "alpha",
    "QLinearMul": "",
    "QLinearSigmoid": "",
}


def _real(op: Op, first: int) -> Value:
    """The input at this place, through the scale and the zero point that follow it."""
    return op.apply("DequantizeLinear", *map(op.optional, range(first, first + 3)))


def _quantized(op: Op, y: Value, first: int, like: Value) -> Value:
    """By the scale at this place, and the zero point after it."""
    zero = op.optional(first + 1) or ops.scalar(0, like.dtype)
    return op.apply("QuantizeLinear", y, op.input(first), zero)


@imports(*_ATTRIBUTES, domain=MICROSOFT)
def through_floats(op: Op) -> Value:
    count = 2 if op.type in ("QLinearAdd", "QLinearMul") else 1
    accept_only(op, f"{_ATTRIBUTES[op.type]} channels_last", 3 * count + 2)
    if op.get("channels_last"):
        raise op.unsupported("channels_last is not supported")
    given = {name: op[name] for name in op.attributes if name != "channels_last"}
    y = op.apply(
        op.type.removeprefix("QLinear"), *(_real(op, 3 * n) for n in range(count)), **given
    )
    return _quantized(op, y, 3 * count, op.input(0))


@imports("QLinearConcat", domain=MICROSOFT)
def quantized_concatenation(op: Op) -> Value:
    accept_only(op, "axis", len(op.items))
    parts = (_real(op, first) for first in range(2, len(op.items), 3))
    return _quantized(op, op.apply("Concat", *parts, axis=op["axis"]), 0, op.input(2))


@imports("QLinearSoftmax", domain=MICROSOFT)
def quantized_softmax(op: Op) -> Value:
    """Before opset 13, a softmax takes all the axes from its own on as one."""
    accept_only(op, "axis opset", 5)
    x, is_flat = _real(op, 0), op["opset"] < 13
    axis = op.axis(op.get("axis", 1 if is_flat else -1), x.rank)
    rows = ops.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:]))) if is_flat else x
    return _quantized(
        op, ops.reshape(op.apply("Softmax", rows, axis=axis), x.shape), 3, op.input(0)
    )


@imports("QLinearWhere", domain=MICROSOFT)
def quantized_choice(op: Op) -> Value:
    accept_only(op, "", 9)
    return _quantized(
        op, op.apply("Where", op.input(0), _real(op, 1), _real(op, 4)), 7, op.input(1)
    )


@imports("QAttention", domain=MICROSOFT)
def quantized_attention(op: Op) -> list[Value]:
    accept_only(op, "num_heads scale mask_filter_value unidirectional", 9, INERT_IN_ATTENTION)
    total = op.apply("MatMulInteger", op.input(0), op.input(1), op.optional(6), op.optional(7))
    y, width = scaled(op, total, op.input(3), op.input(4)), total.shape[-1] // 3
    projections = [ops.slice_axis(y, 2, n * width, (n + 1) * width) for n in range(3)]
    return attend(op, projections, op.optional(2), op.optional(5), op.optional(8), None)


@imports("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embedding(op: Op) -> list[Value]:
    accept_only(op, "epsilon mask_index_type", 18)
    tables = (
        op.optional(at) and op.apply("DequantizeLinear", *map(op.input, (at, at + 6, at + 11)))
        for at in range(2, 7)
    )
    inner = copy.copy(op)
    inner.items = [*op.items[:2], *tables, op.optional(7)]
    return normalized_embedding(inner)[:2]


@imports("DynamicQuantizeMatMul", "MatMulIntegerToFloat", domain=MICROSOFT)
def product_to_floats(op: Op) -> Value:
    is_dynamic = op.type == "DynamicQuantizeMatMul"
    accept_only(op, "", 5 if is_dynamic else 7)
    a, a_scale, a_zero = (
        quantize_dynamically(op.input(0)) if is_dynamic else map(op.optional, (0, 2, 4))
    )
    b_scale, b_zero, bias = map(op.optional, (2, 3, 4) if is_dynamic else (3, 5, 6))
    if a_scale is None or b_scale is None or a_scale.dtype is not F32 or a_scale.size > 1:
        raise op.unsupported("it needs both scales in float, and only one for the left operand")
    y = scaled(op, op.apply("MatMulInteger", a, op.input(1), a_zero, b_zero), a_scale, b_scale)
    return y if bias is None else y + broadcast_to(bias, y.shape)


@imports("QGemm", domain=MICROSOFT)
def quantized_general_product(op: Op) -> Value:
    accept_only(op, "alpha transA transB", 9)
    sides = zip(map(op.input, (0, 3)), "AB")
    a, b = (ops.matrix_transpose(x) if op.get(f"trans{side}") else x for x, side in sides)
    total = op.apply("MatMulInteger", a, b, op.optional(2), op.optional(5))
    if (bias := op.optional(6)) is not None:
        total += broadcast_to(bias, total.shape)
    y = scaled(op, total, op.input(1) * op.get("alpha", 1), op.input(4))
    return y if op.optional(7) is None else _quantized(op, y, 7, a)
