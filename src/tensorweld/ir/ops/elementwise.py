"""Ops that work on each element alone: arithmetic, logic, comparison and conversion.

All operands have the result's shape. At rank 0 these are also the scalar expressions of kernels.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from tensorweld.ir.node import Value
from tensorweld.ir.ops.fma import fused_multiply_add
from tensorweld.ir.types import (
    BOOL,
    C64,
    C128,
    F32,
    F64,
    I64,
    U8,
    U64,
    Array,
    DType,
    Kind,
    TensorType,
)

INTEGERS = frozenset({Kind.SIGNED, Kind.UNSIGNED})
BITS = INTEGERS | {Kind.BOOL}
FLOATS = frozenset({Kind.FLOAT})
INEXACT = FLOATS | {Kind.COMPLEX}
NUMBERS = INTEGERS | INEXACT
ANY = NUMBERS | BITS


def widen(x: Array, dtype: DType) -> Array:
    """The array in a type that NumPy has arithmetic for and that holds every value."""
    if not dtype.is_narrow:
        return x
    return x.astype(np.float32 if dtype.is_float else np.int8 if dtype.is_signed else np.uint8)


def bits_of(x: Array, dtype: DType) -> Array:
    """The elements' bit patterns as unsigned 64-bit integers."""
    return np.asarray(x.view(f"u{dtype.itemsize}").astype(np.uint64) & np.uint64(2**dtype.bits - 1))


class Elementwise(Value):
    """`compute` gives the meaning, on arrays whose narrow types have been widened."""

    kinds: ClassVar[frozenset[Kind]] = ANY
    commutative: ClassVar[bool] = False
    compute: ClassVar[Callable[..., Any]]

    def infer(self) -> TensorType:
        first = self.inputs[0]
        for x in self.inputs:
            if x.type != first.type:
                self.require(False, "the operands differ in type")
        self.require(first.dtype.kind in self.kinds, "it is not defined on this element type")
        return first.type.with_dtype(self.result_dtype(first.dtype))

    def result_dtype(self, dtype: DType) -> DType:
        return dtype

    def evaluate(self, *arrays: Array) -> Array:
        dtype = self.inputs[0].dtype
        result = self.compute(*[widen(array, dtype) for array in arrays])
        return np.asarray(result).astype(self.dtype.numpy, copy=False)


class Unary(Elementwise):
    x: Value


class Binary(Elementwise):
    x: Value
    y: Value


class Neg(Unary):
    kinds = NUMBERS
    compute = np.negative


class Abs(Unary):
    kinds = NUMBERS
    compute = np.abs

    def result_dtype(self, dtype: DType) -> DType:
        return dtype.real


class Sign(Unary):
    kinds = NUMBERS

    def compute(self, x: Array) -> Array:
        return np.where(x == 0, x, x / np.abs(x) if self.dtype.is_complex else np.sign(x))


class Not(Unary):
    kinds = BITS
    compute = np.invert


class Popcount(Unary):
    kinds = INTEGERS

    def compute(self, x: Array) -> Any:
        return np.bitwise_count(bits_of(x, self.dtype))


class CountLeadingZeros(Unary):
    kinds = INTEGERS

    def compute(self, x: Array) -> Any:
        smeared = bits_of(x, self.dtype)
        for shift in (1, 2, 4, 8, 16, 32):
            smeared = smeared | smeared >> np.uint64(shift)
        return self.dtype.bits - np.bitwise_count(smeared)


class Ceil(Unary):
    kinds = FLOATS
    compute = np.ceil


class Floor(Unary):
    kinds = FLOATS
    compute = np.floor


class RoundEven(Unary):
    kinds = FLOATS
    compute = np.rint


class RoundAway(Unary):
    kinds = FLOATS

    def compute(self, x: Array) -> Any:
        whole = np.trunc(x)
        return np.copysign(np.abs(whole) + (np.abs(x - whole) >= 0.5), x)


class IsFinite(Unary):
    kinds = FLOATS
    compute = np.isfinite

    def result_dtype(self, dtype: DType) -> DType:
        return BOOL


class Real(Unary):
    kinds = INEXACT
    compute = staticmethod(np.real)

    def result_dtype(self, dtype: DType) -> DType:
        return dtype.real


class Imag(Unary):
    kinds = INEXACT
    compute = staticmethod(np.imag)

    def result_dtype(self, dtype: DType) -> DType:
        return dtype.real


class Complex(Binary):
    kinds = FLOATS

    def result_dtype(self, dtype: DType) -> DType:
        self.require(dtype in (F32, F64), "the parts must be f32 or f64")
        return C64 if dtype is F32 else C128

    def compute(self, x: Array, y: Array) -> Array:
        result = np.empty(np.broadcast_shapes(x.shape, y.shape), self.dtype.numpy)
        result.real, result.imag = x, y
        return result


class Add(Binary):
    """On booleans, `or`."""

    commutative = True
    compute = np.add


class Sub(Binary):
    kinds = NUMBERS
    compute = np.subtract


class Mul(Binary):
    """On booleans, `and`."""

    commutative = True
    compute = np.multiply


class Div(Binary):
    """Integers round toward zero; x / 0 has all bits set, and MIN / -1 is MIN."""

    kinds = NUMBERS

    def compute(self, x: Array, y: Array) -> Any:
        if not self.dtype.is_integer:
            return x / y
        divisor = np.where(y == 0, np.ones_like(y), y)
        return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, divisor)) // divisor)


class Rem(Binary):
    """It has the sign of x. For integers, x % 0 is x."""

    kinds = INTEGERS | FLOATS

    def compute(self, x: Array, y: Array) -> Any:
        return np.where(y == 0, x, np.fmod(x, y)) if self.dtype.is_integer else np.fmod(x, y)


class _Extremum(Binary):
    """NaN wins, -0 is less than +0, and complex numbers are ordered by real part first."""

    commutative = True
    pick: ClassVar[np.ufunc]
    sign_of_tie: ClassVar[np.ufunc]

    def compute(self, x: Array, y: Array) -> Any:
        if not self.dtype.is_float:
            return self.pick(x, y)
        negative = self.sign_of_tie(np.signbit(x), np.signbit(y))
        return np.where(x == y, np.where(negative, -np.abs(x), np.abs(x)), self.pick(x, y))


class Max(_Extremum):
    pick, sign_of_tie = np.maximum, np.logical_and


class Min(_Extremum):
    pick, sign_of_tie = np.minimum, np.logical_or


class And(Binary):
    kinds, commutative = BITS, True
    compute = np.bitwise_and


class Or(Binary):
    kinds, commutative = BITS, True
    compute = np.bitwise_or


class Xor(Binary):
    kinds, commutative = BITS, True
    compute = np.bitwise_xor


class ShiftLeft(Binary):
    """In every shift the count is unsigned, and one of the width or more shifts all bits out."""

    kinds = INTEGERS

    def compute(self, x: Array, y: Array) -> Any:
        return bits_of(x, self.dtype) << bits_of(y, self.dtype)


class ShiftRightLogical(Binary):
    kinds = INTEGERS

    def compute(self, x: Array, y: Array) -> Any:
        return bits_of(x, self.dtype) >> bits_of(y, self.dtype)


class ShiftRightArithmetic(Binary):
    kinds = INTEGERS

    def compute(self, x: Array, y: Array) -> Any:
        spare = 64 - self.dtype.bits
        signed = (bits_of(x, self.dtype) << np.uint64(spare)).astype(np.int64) >> spare
        return signed >> np.minimum(bits_of(y, self.dtype), 63).astype(np.int64)


class Compare(Binary):
    """`direction` is EQ, NE, LT, LE, GT or GE. In total order, -NaN < -inf < -0 < +0 < NaN."""

    direction: str
    total_order: bool = False

    def result_dtype(self, dtype: DType) -> DType:
        self.require(self.direction in ("EQ", "NE", "LT", "LE", "GT", "GE"), "unknown direction")
        self.require(dtype.is_float or not self.total_order, "only floats have a total order")
        return BOOL

    def evaluate(self, *arrays: Array) -> Array:
        dtype = self.x.dtype
        key = total_order_key if self.total_order else widen
        compare = getattr(operator, self.direction.lower())
        return np.asarray(compare(*[key(array, dtype) for array in arrays]))


def total_order_key(x: Array, dtype: DType) -> Array:
    """Unsigned integers that are ordered as these floats are in total order."""
    bits, sign = bits_of(x, dtype), np.uint64(1 << dtype.bits - 1)
    if ml_dtypes.finfo(dtype.numpy).min > 0:
        return bits
    return np.where(bits & sign, bits ^ np.uint64(2**dtype.bits - 1), bits | sign)


class Select(Elementwise):
    condition: Value
    if_true: Value
    if_false: Value

    def infer(self) -> TensorType:
        self.require(self.if_true.type == self.if_false.type, "the choices differ in type")
        wanted = self.if_true.type.with_dtype(BOOL)
        self.require(self.condition.type == wanted, "the condition must be {}", wanted)
        return self.if_true.type

    def evaluate(self, *arrays: Array) -> Array:
        return np.where(arrays[0], arrays[1], arrays[2])


class Clamp(Elementwise):
    low: Value
    x: Value
    high: Value

    def compute(self, low: Array, x: Array, high: Array) -> Any:
        return Min(self.x, self.high).compute(Max(self.x, self.low).compute(x, low), high)


class Fma(Elementwise):
    """x * y + z, rounded once."""

    x: Value
    y: Value
    z: Value
    is_exact: bool = True
    """Otherwise a processor with no such instruction may round the product too."""
    kinds = FLOATS

    def compute(self, x: Array, y: Array, z: Array) -> Any:
        return fused_multiply_add(x, y, z, single=self.dtype is F32)


class Convert(Unary):
    """Integers wrap; float to integer truncates and saturates, and NaN gives 0."""

    dtype: DType

    def result_dtype(self, dtype: DType) -> DType:
        return self.dtype

    def compute(self, x: Array) -> Any:
        target = self.dtype
        if target.is_bool:
            return x != 0
        if not target.is_complex:
            x = np.real(x)
        if target.is_integer and x.dtype.kind == "f":
            low, high = target.limits
            whole = (I64 if target.is_signed else U64).numpy.type
            x = np.trunc(np.nan_to_num(x.astype(np.float64), nan=0.0))
            inside = np.where((x > low) & (x < high), x, 0).astype(whole)
            return np.where(x <= low, whole(low), np.where(x >= high, whole(high), inside))
        return x


class Bitcast(Unary):
    """The same bits as another type of the same width. `Repack` changes the width."""

    dtype: DType

    def result_dtype(self, dtype: DType) -> DType:
        self.require(dtype.bits == self.dtype.bits, "{} has another width", self.dtype)
        return self.dtype

    def evaluate(self, *arrays: Array) -> Array:
        (x,) = arrays
        if self.dtype.bits < 8:
            x = bits_of(x, self.dtype).astype(U8.numpy)
        return x.view(self.dtype.numpy)


class ReducePrecision(Unary):
    """Round to a narrower float format that has no subnormals, keeping the type."""

    exponent_bits: int
    mantissa_bits: int
    kinds = FLOATS

    def compute(self, x: Array) -> Any:
        info = ml_dtypes.finfo(self.dtype.numpy)
        result = x.astype(np.float64)
        if self.mantissa_bits < info.nmant:
            # Ties go to an even last bit, which is the exponent's when no mantissa is left.
            bits = bits_of(x.astype(self.dtype.numpy), self.dtype)
            dropped = info.nmant - self.mantissa_bits
            bias = (1 << dropped - 1) - 1 + (bits >> dropped & 1)
            rounded = (bits + bias >> dropped << dropped).astype(f"u{self.dtype.itemsize}")
            result = rounded.view(self.dtype.numpy).astype(np.float64)
        if self.exponent_bits < info.nexp:
            top = 2 ** (self.exponent_bits - 1)
            size = np.abs(result)
            size = np.where(size >= 2.0**top, np.inf, np.where(size < 2.0 ** (2 - top), 0, size))
            result = np.copysign(size, result)
        return np.where(np.isnan(x), x, result)
