"""Linear quantization, and products of quantized tensors."""

from __future__ import annotations

from tensorweld.frontends.layers.broadcasting import broadcast_all, broadcast_along, broadcast_to
from tensorweld.frontends.layers.packing import per_element
from tensorweld.frontends.onnx.contrib import MICROSOFT
from tensorweld.frontends.onnx.integers import (
    integer_convolution,
    integer_product,
    per_channel,
)
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.ops.casts import to_small_float
from tensorweld.frontends.onnx.qdq import quantized_input, zero_point
from tensorweld.frontends.onnx.table import imports
from tensorweld.frontends.onnx.windows import window_over
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, I32, U8, DType


def _for_each_element(op: Op, values: Value, x: Value) -> Value:
    """Scales or zero points, which are for the whole tensor, for slices of it, or for blocks."""
    if values.size == 1:
        return broadcast_along(values, 0, x.shape)
    axis, block = op.axis(op.get("axis", 1), x.rank), op.get("block_size")
    wanted = [x.shape[axis]]
    if block:
        wanted = [-(-n // block) if a == axis else n for a, n in enumerate(x.shape)]
    op.require(list(values.shape) == wanted, f"{values.type} must have the shape {wanted}")
    return (
        per_element(values, axis, block, x.shape[axis])
        if block
        else broadcast_along(values, axis, x.shape)
    )


def _rounded(x: Value, zero: Value | None, dtype: DType) -> Value:
    """The nearest integer, moved by the zero point, and kept in the type's range."""
    x = ops.RoundEven(x) if zero is None else ops.RoundEven(x) + ops.convert(zero, x.dtype)
    return ops.convert(x, dtype)


@imports("QuantizeLinear")
@imports("QuantizeLinear", domain=MICROSOFT)
def quantize(op: Op) -> Value:
    x, scale, zero = op.input(0), op.input(1), op.optional(2)
    dtype = op.dtype("output_dtype", U8) if zero is None else zero.dtype
    precision = op.dtype("precision", scale.dtype if scale.dtype.bits > 8 else F32)
    precision = precision if precision.is_float else F32
    if precision is F32 and (known := quantized_input(op, 0)) and known.axis is None:
        given = (
            op.folded(ops.reshape(y, ()))
            for y in (scale, zero or ops.scalar(0, dtype))
            if y.size == 1
        )
        if tuple(given) == (known.scale, known.zero):
            return known.codes
    if dtype.is_integer:
        zero = zero_point(op, zero, scale, F32 if precision.bits < 32 else precision)
    scale = op.outlined(ops.convert(scale, precision))
    ratio = ops.convert(x, precision) / _for_each_element(op, scale, x)
    ratio, zero = ops.widened(ratio), zero and _for_each_element(op, zero, x)
    if dtype.is_integer:
        return _rounded(ratio, zero, dtype)
    if zero is not None:
        ratio += ops.convert(zero, ratio.dtype)
    return to_small_float(ratio, dtype, op.get("saturate", 1))


@imports("DequantizeLinear")
@imports("DequantizeLinear", domain=MICROSOFT)
def dequantize(op: Op) -> Value:
    x, scale = op.input(0), op.input(1)
    y = ops.convert(x, F32)
    if zero := zero_point(op, op.optional(2), scale, F32):
        y -= _for_each_element(op, zero, x)
    y *= _for_each_element(op, op.outlined(ops.convert(scale, F32)), x)
    return ops.convert(y, op.dtype("output_dtype", scale.dtype))


@imports("DynamicQuantizeLinear")
def dynamic_quantization(op: Op) -> list[Value]:
    return quantize_dynamically(op.input(0))


def quantize_dynamically(x: Value) -> list[Value]:
    """The codes, scale and zero point with which bytes span all of x, and 0."""
    origin = ops.scalar(0, x.dtype)
    low, high = (end(ops.reduce(end, x, range(x.rank)), origin) for end in (ops.Min, ops.Max))
    scale = ops.where(high.eq(low), 1, (high - low) / 255)
    zero = _rounded(-low / scale, None, U8)
    y = _rounded(x / ops.broadcast(scale, x.shape), ops.broadcast(zero, x.shape), U8)
    return [y, scale, zero]


def _as_column(x: Value) -> Value:
    """A vector of parameters for the left operand of a product has one for each row."""
    return ops.reshape(x, (x.size, 1)) if x.rank == 1 else x


def _product(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    return integer_product(a, b, a_zero and _as_column(a_zero), b_zero)


@imports("MatMulInteger")
def product_of_integers(op: Op) -> Value:
    return _product(op.input(0), op.input(1), op.optional(2), op.optional(3))


def _requantized(op: Op, total: Value, left_scale: Value, right_scale: Value) -> Value:
    """For the ops whose inputs 6 and 7 are the result's scale and zero point."""
    scales = (ops.convert(scale, F32) for scale in (left_scale, right_scale, op.input(6)))
    left, right, own = broadcast_all(*scales)
    factor = broadcast_to(op.outlined(left * right / own), total.shape)
    if not (dtype := op.input(7).dtype).is_integer:
        raise op.unsupported(f"results of {dtype} are not supported")
    zero = zero_point(op, op.input(7), op.input(6), F32)
    return _rounded(
        ops.convert(total, F32) * factor, zero and broadcast_to(zero, total.shape), dtype
    )


@imports("QLinearMatMul")
def requantized_product(op: Op) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, *_ = op.inputs
    if a.dtype.is_float or b.dtype.is_float:
        raise op.unsupported("operands of 8-bit floats are not supported")
    zeros = zero_point(op, a_zero, a_scale, I32), zero_point(op, b_zero, b_scale, I32)
    return _requantized(op, _product(a, b, *zeros), _as_column(a_scale), b_scale)


def _convolution(
    op: Op, x: Value, kernel: Value, x_zero: Value | None, kernel_zero: Value | None
) -> Value:
    window = window_over(op, x.shape[2:], kernel.shape[2:])
    return integer_convolution(x, kernel, x_zero, kernel_zero, window, op["group"])


@imports("ConvInteger")
def convolution_of_integers(op: Op) -> Value:
    return _convolution(op, op.input(0), op.input(1), op.optional(2), op.optional(3))


@imports("QLinearConv")
def quantized_convolution(op: Op) -> Value:
    x, x_scale, x_zero, kernel, kernel_scale, kernel_zero = map(op.input, range(6))
    total = _convolution(op, x, kernel, x_zero, kernel_zero)
    if (bias := op.optional(8)) is not None:
        total += broadcast_along(bias, 1, total.shape)
    return _requantized(op, total, x_scale, per_channel(kernel_scale, x.rank))
