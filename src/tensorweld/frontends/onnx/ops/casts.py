"""Changes of element type."""

from __future__ import annotations

import ml_dtypes
from onnx import TensorProto

from tensorweld.frontends.layers.functions import clamped
from tensorweld.frontends.onnx.items import Item, Strings
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import DTYPES, F32, F64, I32, U8, DType

_POWERS_OF_TWO = DTYPES["f8E8M0FNU"]


def to_small_float(x: Value, dtype: DType, saturates: bool) -> Value:
    """With `saturates`, what is too large for a type of 8 bits becomes its largest number."""
    if saturates and dtype.bits == 8:
        largest = float(ml_dtypes.finfo(dtype.numpy).max)
        x = ops.convert(x, F64 if x.dtype is F64 else F32)
        x = clamped(x, -largest, largest)
    return ops.convert(x, dtype)


def _to_power_of_two(op: Op, x: Value) -> Value:
    """The type is a biased exponent alone, so the rounding is a carry out of the mantissa."""
    x = ops.convert(x, F64 if x.dtype is F64 else F32)
    info, mode = ml_dtypes.finfo(x.dtype.numpy), op["round_mode"]
    carries = {"down": 0, "nearest": 1 << info.nmant - 1, "up": (1 << info.nmant) - 1}
    op.require(mode in carries, f"no round_mode is {mode!r}")
    bits = ops.bitcast(x, x.dtype.signed) & x.dtype.signed.limits[1]
    code = (bits + carries[mode] >> info.nmant) - (info.maxexp - 128)
    if x.dtype is F32:  # The least power, 2**-127, is subnormal there and has no exponent.
        least = 1 << info.nmant - 1
        code = ops.where(bits <= least + (mode == "nearest") * (least // 2 - 1), 0, code)
    code = clamped(code, 0, 254 if op["saturate"] else 255)
    return ops.bitcast(ops.convert(ops.where(x.ne(x), 255, code), U8), _POWERS_OF_TWO)


@imports("Cast", "CastLike")
def cast(op: Op) -> Item:
    if isinstance(op.item(0), Strings) and op.get("to") == TensorProto.STRING:
        return op.item(0)
    x = op.input(0)
    dtype = op.dtype("to") if op.type == "Cast" else op.input(1).dtype
    if x.dtype is dtype:
        return x
    if dtype is _POWERS_OF_TWO:
        return _to_power_of_two(op, x)
    if dtype.is_float:
        return to_small_float(x, dtype, op.get("saturate", 1))
    if x.dtype.is_float and dtype.is_integer and dtype.bits < 32:
        # ONNX leaves overflow open. Runtimes wrap, but for the packed types its reference gives 0.
        x, (low, high) = ops.convert(x, I32), dtype.limits
        x = ops.where((x >= low) & (x <= high), x, 0) if dtype.is_narrow else x
    return ops.convert(x, dtype)


@imports("BitCast")
def bit_cast(op: Op) -> Value:
    x, dtype = op.input(0), op.dtype("to")
    if x.dtype.is_bool:
        x = ops.convert(x, U8)
    return ops.bitcast(x, U8).ne(0) if dtype.is_bool else ops.bitcast(x, dtype)
