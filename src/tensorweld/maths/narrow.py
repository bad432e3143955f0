"""Types that processors lack. They are held as raw bits, widened for each op and rounded back."""

from __future__ import annotations

import functools
import math
import operator

import ml_dtypes
import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops import (
    Abs,
    Convert,
    CountLeadingZeros,
    Elementwise,
    Fma,
    Max,
    Min,
    Neg,
    Popcount,
    ShiftLeft,
    ShiftRightArithmetic,
    ShiftRightLogical,
    Splat,
    Word,
    WordDot,
    bitcast,
    convert,
    scalar,
    where,
)
from tensorweld.ir.types import BF16, DTYPES, F16, F32, F64, I8, I16, I32, U8, U16, U32, DType
from tensorweld.maths.exact import shift_right_rounding
from tensorweld.maths.floats import bits, format_of, is_negative, like, pattern, sign_of

_SCALE = DTYPES["f8E8M0FNU"]  # only an exponent: it has no sign, no zero and no infinity
_EXACT = (
    ops.Max | ops.Min | ops.Clamp | ops.Floor | ops.Ceil | ops.RoundEven | ops.RoundAway | ops.Sign
)
_ARITHMETIC = ops.Add | ops.Sub | ops.Mul | ops.Div | ops.Sqrt | ops.Rsqrt


def compute_wide(op: Elementwise) -> Value:
    """Any op but a conversion, on narrow operands."""
    x = op.inputs[0]
    match op:
        case Neg() | Abs() if x.dtype in (BF16, F16):
            return bitcast(bits(x) ^ 0x8000 if isinstance(op, Neg) else bits(x) & 0x7FFF, x.dtype)
        case Max() | Min() if x.dtype is F16 and not any(isinstance(y, Splat) for y in op.inputs):
            return _half_extremum(op)
        case Popcount() | ShiftLeft() | ShiftRightLogical():
            result = op.with_operands(convert(bits(operand), U8) for operand in op.inputs)
        case CountLeadingZeros():
            result = CountLeadingZeros(convert(bits(x), U8)) - (8 - x.dtype.bits)
        case ShiftRightArithmetic(_, count):
            result = convert(bitcast(x, x.dtype.signed), I8) >> convert(bits(count), I8)
        case _:
            # Single precision would round the sum of a product twice.
            wide = F64 if isinstance(op, Fma) else _wide_type(x.dtype)
            result = op.with_operands(
                scalar(x.value, wide) if isinstance(x, Splat) else convert(x, wide)
                for x in op.inputs
            )
            if op.dtype is BF16 and isinstance(op, _EXACT | _ARITHMETIC | ops.Function):
                return _round_result(result)
    return convert(result, op.dtype)


def _half_extremum(op: Max | Min) -> Value:
    """On the bits, which order as integers do unless both are negative. A NaN's are the largest."""
    x, y = (bitcast(each, I16) for each in op.inputs)
    opposite = Min(x, y) if isinstance(op, Max) else Max(x, y)
    picked, size = where((x & y) < 0, opposite, type(op)(x, y)), Max(x & 0x7FFF, y & 0x7FFF)
    return bitcast(where(size > 0x7C00, size, picked), F16)


def _round_result(x: Value) -> Value:
    """To bf16, with no test for NaN: one from bf16 operands has no low bits for rounding to carry.

    The exception is a GPU's own NaN, which has every bit but the sign, and a function may
    set that too.
    """
    if isinstance(x, _EXACT):
        return bitcast(Convert(bits(x) >> 16, U16), BF16)
    word = Min(bitcast(x, I32), scalar(0x7FFF0000, I32))
    if not isinstance(x, _ARITHMETIC):
        word = Min(bits(word), scalar(0xFFFF0000, U32))
    return bitcast(Convert(shift_right_rounding(bits(word), 16), U16), BF16)


def convert_narrow(x: Value, dtype: DType) -> Value:
    """A conversion from or to a narrow type."""
    if x.dtype is dtype:
        return x
    if x.dtype.is_narrow:
        return convert(_widen_float(x) if x.dtype.is_float else _widen_integer(x), dtype)
    if dtype.is_integer:
        return _narrow_integer(x, dtype)
    if x.dtype is F64 and dtype is F16:  # Many processors convert singles themselves.
        odd = _rounded_to_odd(bits(x), format_of(F64).mantissa - format_of(F32).mantissa)
        return Convert(Convert(bitcast(odd, F64), F32), F16)
    if x.dtype.is_float:
        return _narrow_float(x, dtype)
    return Convert(_to_float_for_rounding(x, dtype), dtype)


def _wide_type(dtype: DType) -> DType:
    return F32 if dtype.is_float else I8 if dtype.is_signed else U8


def _widen_integer(x: Value) -> Value:
    byte, sign = Convert(bits(x), U8), 1 << x.dtype.bits - 1
    return (bitcast(byte, I8) ^ sign) - sign if x.dtype.is_signed else byte


def _narrow_integer(x: Value, dtype: DType) -> Value:
    byte = convert(x, _wide_type(dtype))
    if x.dtype.is_float:
        low, high = (like(limit, byte) for limit in dtype.limits)
        byte = Min(Max(byte, low), high)
    return bitcast(Convert(bits(byte), dtype.unsigned), dtype)


def _to_float_for_rounding(x: Value, dtype: DType) -> Value:
    """The integer as a float that rounds to `dtype` as the integer itself would."""
    wide = F64 if x.dtype.bits == 64 else F32
    precision = format_of(wide).mantissa + 1
    if x.dtype.bits <= precision or float(ml_dtypes.finfo(dtype.numpy).max) < 2**precision:
        return Convert(x, wide)
    odd = _rounded_to_odd(x, x.dtype.bits - precision)
    return Convert(where(bits(Abs(x)) < 1 << precision, x, odd), wide)


def _rounded_to_odd(word: Value, count: int) -> Value:
    """The last `count` bits become a sticky bit, which makes a second rounding harmless."""
    lost = (1 << count) - 1
    return (word | (word & lost) + lost) & ~lost


def _has_signed_zero(dtype: DType) -> bool:
    return pattern(-0.0, dtype) != 0


def _widen_float(x: Value) -> Value:
    form, single = format_of(x.dtype), format_of(F32)
    code = Convert(bits(x), U32)
    if x.dtype is BF16:
        return bitcast(code << 16, F32)
    if x.dtype is _SCALE:
        value = bitcast(Max(code << single.mantissa, like(pattern(2.0**-127, F32), code)), F32)
        return where(code.eq(0xFF), math.nan, value)

    size = code & form.sign_bit - 1
    aligned = size << single.mantissa - form.mantissa
    rebias = single.bias - form.bias << single.mantissa
    # No subnormal single takes part, as the processor may read those as zero.
    subnormal = bitcast(aligned + pattern(form.tiny, F32), F32) - form.tiny
    word = where(size < 1 << form.mantissa, bits(subnormal), aligned + rebias)
    largest = pattern(ml_dtypes.finfo(x.dtype.numpy).max, x.dtype)
    if largest < form.sign_bit - 1:  # the codes above are infinity and NaN
        word = where(size > largest, aligned | pattern(math.inf, F32), word)
    value = bitcast(word | (code ^ size) << 32 - x.dtype.bits, F32)
    return value if _has_signed_zero(x.dtype) else where(code.eq(form.sign_bit), -math.nan, value)


def _narrow_float(x: Value, dtype: DType) -> Value:
    if dtype is BF16 and x.dtype is F32:
        word = where(x.ne(x), bits(x) >> 16 | 0x40, shift_right_rounding(bits(x), 16))
        return bitcast(Convert(word, U16), BF16)
    code = _scale_code(x) if dtype is _SCALE else _float_code(x, dtype)
    return bitcast(Convert(code, dtype.unsigned), dtype)


def _scale_code(x: Value) -> Value:
    """The nearest power of two. Ties go up, and whatever is out of range is NaN."""
    form = format_of(x.dtype)
    exponent = bits(x) + (1 << form.mantissa - 1) >> form.mantissa
    code = where(x < 1.5 * 2.0**-127, 0, exponent - (form.bias - 127))
    positive = ~is_negative(x) & bits(x).ne(0)
    return where(positive & (x < 1.5 * 2.0**127), code, 0xFF)


def _float_code(x: Value, dtype: DType) -> Value:
    """Round to nearest even. Overflow gives infinity, or else NaN, or else the largest number."""
    source, target = format_of(x.dtype), format_of(dtype)
    size, dropped = Abs(x), source.mantissa - target.mantissa
    normal = shift_right_rounding(bits(size), dropped, target.bias - source.bias << source.mantissa)
    # Beside this, the processor itself rounds at the last place of a subnormal.
    aligner = target.tiny * 2.0**dropped
    subnormal = bits(size + aligner) - pattern(aligner, x.dtype)
    with np.errstate(all="ignore"):
        overflow, nan, negative_nan = (pattern(v, dtype) for v in (math.inf, math.nan, -math.nan))
    code = where(size < target.tiny, subnormal, Min(normal, like(overflow, normal)))
    code = where(x.ne(x), nan, code)
    sign = sign_of(x) >> x.dtype.bits - dtype.bits
    if not _has_signed_zero(dtype):
        return where(code.eq(0), code, code | sign)
    return code ^ sign if negative_nan < nan else code | sign


def word(op: Word) -> Value:
    parts = (Convert(bits(x), U32) << n * x.dtype.bits for n, x in enumerate(op.parts))
    return functools.reduce(operator.or_, parts)


def word_dot(op: WordDot) -> Value:
    total, width = op.start, op.elements[0].bits
    for pair in zip(op.xs, op.ys):
        for low in range(0, 32, width):
            x, y = (_part(z << 32 - width - low, dtype) for z, dtype in zip(pair, op.elements))
            total += x * y
    return total


def _part(word: Value, dtype: DType) -> Value:
    """The element in a word's highest bits, widened."""
    rest = 32 - dtype.bits
    if dtype is BF16:
        return bitcast(word >> rest << rest, F32)
    return bitcast(word, I32) >> rest if dtype.is_signed else bitcast(word >> rest, I32)
