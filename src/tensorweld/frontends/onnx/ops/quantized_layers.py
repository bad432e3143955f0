"""The nodes that ONNX Runtime's quantizer writes beyond the standard's."""

from __future__ import annotations

from tensorweld.frontends.onnx.broadcasting import broadcast_to
from tensorweld.frontends.onnx.contrib import MICROSOFT, accept_only
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.ops.quantization import quantize_dynamically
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


def _scaled(total: Value, left: Value, right: Value) -> Value:
    return ops.convert(total, F32) * (
        broadcast_to(left, total.shape) * broadcast_to(right, total.shape)
    )


@imports("DynamicQuantizeMatMul", "MatMulIntegerToFloat", domain=MICROSOFT)
def product_to_floats(op: Op) -> Value:
    is_dynamic = op.type == "DynamicQuantizeMatMul"
    accept_only(op, "", 5 if is_dynamic else 7)
    a, a_scale, a_zero = quantize_dynamically(op) if is_dynamic else map(op.optional, (0, 2, 4))
    b_scale, b_zero, bias = map(op.optional, (2, 3, 4) if is_dynamic else (3, 5, 6))
    if a_scale is None or b_scale is None or a_scale.dtype is not F32 or a_scale.size > 1:
        raise op.unsupported("it needs both scales in float, and only one for the left operand")
    y = _scaled(op.apply("MatMulInteger", a, op.input(1), a_zero, b_zero), a_scale, b_scale)
    return y if bias is None else y + broadcast_to(bias, y.shape)


@imports("QGemm", domain=MICROSOFT)
def quantized_general_product(op: Op) -> Value:
    accept_only(op, "alpha transA transB", 9)
    sides = zip(map(op.input, (0, 3)), "AB")
    a, b = (ops.matrix_transpose(x) if op.get(f"trans{side}") else x for x, side in sides)
    total = op.apply("MatMulInteger", a, b, op.optional(2), op.optional(5))
    if (bias := op.optional(6)) is not None:
        total += broadcast_to(bias, total.shape)
    y = _scaled(total, op.input(1) * op.get("alpha", 1), op.input(4))
    return y if op.optional(7) is None else _quantized(op, y, 7, a)
