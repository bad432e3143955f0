"""Interval arithmetic for the elementwise ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.types import BF16, F16, F32, F64, Array, DType


class Interval(NamedTuple):
    """Every element that is not NaN lies in [low, high]. Booleans count as 0 and 1."""

    low: Any
    high: Any
    nan: bool = False
    minus_zero: bool = False
    """Whether -0.0 may occur even though `low` is 0."""

    @property
    def sign_is_clear(self) -> bool:
        """No element is negative or -0.0. A NaN may have either sign."""
        return bool(self.low >= 0) and not self.minus_zero

    @property
    def has_infinity(self) -> bool:
        return bool(self.low == -math.inf or self.high == math.inf)

    @property
    def is_finite(self) -> bool:
        return not self.nan and not self.has_infinity

    @property
    def has_zero(self) -> bool:
        return bool(self.low <= 0 <= self.high)

    def within(self, low: Any, high: Any) -> bool:
        return not self.nan and bool(low <= self.low and self.high <= high)


ANY_FLOAT = Interval(-math.inf, math.inf, nan=True)
FALSE, TRUE, EITHER = Interval(0, 0), Interval(1, 1), Interval(0, 1)
MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "EQ": "EQ", "NE": "NE"}
"""Each direction of a comparison, with the operands swapped."""
_IEEE = F16, BF16, F32, F64


def is_discrete(dtype: DType) -> bool:
    return dtype.is_integer or dtype.is_bool


@functools.cache
def full_range(dtype: DType) -> Interval:
    return Interval(*dtype.limits) if is_discrete(dtype) else ANY_FLOAT


def hull(ranges: Iterable[Interval]) -> Interval:
    lows, highs, nans, zeros = zip(*ranges)
    return Interval(min(lows), max(highs), any(nans), any(zeros))


def wrap_shift(low: int, high: int, dtype: DType) -> int | None:
    """What wrapping to the type adds to these integers, if that is the same for all of them."""
    least, most = dtype.limits
    shift = -((low - least) >> dtype.bits << dtype.bits)
    return shift if high + shift <= most else None


@functools.cache
def _precision(dtype: DType) -> tuple[float, float, float]:
    info = ml_dtypes.finfo(dtype.numpy)
    return float(info.eps), float(info.smallest_normal), float(info.max)


def holds_integers(dtype: DType, low: int, high: int) -> bool:
    """Whether the float type has every integer from low to high."""
    return dtype in _IEEE and max(-low, high) <= 2 / _precision(dtype)[0]


def counts_to(dtype: DType, last: int) -> bool:
    """Whether an iota of this type is exact up to `last`."""
    return last <= dtype.limits[1] if dtype.is_integer else holds_integers(dtype, 0, last)


def range_of_array(array: Array, dtype: DType) -> Interval:
    if is_discrete(dtype):
        array = ops.elementwise.widen(array, dtype)
        return Interval(int(array.min()), int(array.max()))
    if dtype not in _IEEE:
        return ANY_FLOAT
    with np.errstate(invalid="ignore"):
        array = array.astype(np.float64)
    numbers = array[~np.isnan(array)]
    if not numbers.size:
        return ANY_FLOAT
    low, high = float(numbers.min()), float(numbers.max())
    exact = Interval(low, high, numbers.size < array.size, bool(np.signbit(numbers).any()))
    return _rounded(exact, dtype, ulps=0)


def _rounded(real: Interval, dtype: DType, ulps: int = 8) -> Interval:
    """Widen for rounding, approximate functions, contraction, overflow and flushed subnormals."""
    eps, tiny, huge = _precision(dtype)

    def down(bound: float) -> float:
        bound = min(bound, huge)
        bound *= 1 - ulps * eps if bound > 0 else 1 + ulps * eps
        if abs(bound) < tiny:
            return -tiny if bound < 0 else 0.0
        return -math.inf if bound < -huge else bound

    return Interval(down(real.low), 0.0 - down(-real.high), real.nan, not real.sign_is_clear)


def compare(direction: str, x: Interval, y: Interval) -> Interval:
    if direction in ("GT", "GE"):
        direction, x, y = "L" + direction[1], y, x
    if direction == "LT":
        always, never = x.high < y.low, x.low >= y.high
    elif direction == "LE":
        always, never = x.high <= y.low, x.low > y.high
    else:
        always, never = x.low == x.high == y.low == y.high, x.high < y.low or y.high < x.low
    always = always and not x.nan and not y.nan
    if direction == "NE":
        always, never = never, always
    return TRUE if always else FALSE if never else EITHER


def apply(op: ops.Elementwise, operands: list[Interval]) -> Interval:
    """The range of the op's result, given those of its operands."""
    source, target = op.inputs[0].dtype, op.dtype
    if isinstance(op, ops.Select):
        condition, yes, no = operands
        return yes if condition.low else hull((yes, no)) if condition.high else no
    if not all(is_discrete(dtype) or dtype in _IEEE for dtype in (source, target)):
        return full_range(target)
    match op:
        case ops.Compare(total_order=False):
            return compare(op.direction, *operands)
        case ops.IsFinite():
            return TRUE if operands[0].is_finite else EITHER
        case ops.Convert():
            return _convert(operands[0], source, target)
        case ops.Min() | ops.Max():
            return _extremum(isinstance(op, ops.Max), *operands)
        case ops.Clamp():
            return _extremum(False, _extremum(True, *operands[:2]), operands[2])
    if source is not target:
        return full_range(target)
    if target.is_float:
        real = _real(op, *operands)
        exact = isinstance(op, ops.Neg | ops.Abs | ops.Sign)
        return ANY_FLOAT if real is None else _rounded(real, target, 0 if exact else 8)
    if all(x.low == x.high for x in operands):
        with np.errstate(all="ignore"):
            result = op.evaluate(*[np.array([x.low], source.numpy) for x in operands])
        return range_of_array(result, target)
    bounds = _logical(op, *operands) if target.is_bool else _integer(op, *operands)
    return full_range(target) if bounds is None else _wrapped(*bounds, target)


def _wrapped(low: int, high: int, dtype: DType) -> Interval:
    shift = wrap_shift(low, high, dtype)
    return full_range(dtype) if shift is None else Interval(low + shift, high + shift)


def _extremum(greater: bool, x: Interval, y: Interval) -> Interval:
    pick = max if greater else min
    clear = pick(x.sign_is_clear, y.sign_is_clear)
    signed_zero = isinstance(x.low, float) and not clear
    return Interval(pick(x.low, y.low), pick(x.high, y.high), x.nan or y.nan, signed_zero)


def _convert(x: Interval, source: DType, target: DType) -> Interval:
    if target.is_bool:
        return compare("NE", x, FALSE)
    if target.is_float:
        real = x._replace(low=float(x.low), high=float(x.high))
        if is_discrete(source) and holds_integers(target, x.low, x.high):
            return real
        return _rounded(real, target, 0 if target.bits >= 2 * source.bits else 1)
    if is_discrete(source):
        return _wrapped(x.low, x.high, target)
    least, most = target.limits
    low, high = (math.trunc(min(max(bound, least), most)) for bound in x[:2])
    return hull((Interval(low, high), FALSE)) if x.nan else Interval(low, high)


def _logical(op: ops.Elementwise, x: Interval, y: Interval = EITHER) -> tuple[int, int] | None:
    match op:
        case ops.And() | ops.Mul():
            return x.low & y.low, x.high & y.high
        case ops.Or() | ops.Add():
            return x.low | y.low, x.high | y.high
    return None


def _magnitudes(x: Interval) -> tuple[Any, Any]:
    return max(x.low, -x.high, 0), max(-x.low, x.high)


def _products(op: ops.Mul, x: Interval, y: Interval) -> tuple[Any, Any]:
    if op.x is op.y:
        least, most = _magnitudes(x)
        return least * least, most * most
    corners = [a * b if a and b else 0 for a in x[:2] for b in y[:2]]
    return min(corners), max(corners)


def _integer(op: ops.Elementwise, x: Interval, y: Interval = EITHER) -> tuple[int, int] | None:
    """Bounds on the result before it wraps."""
    bits = op.dtype.bits
    counted = y.within(0, bits - 1)
    match op:
        case ops.Add():
            return x.low + y.low, x.high + y.high
        case ops.Sub():
            return x.low - y.high, x.high - y.low
        case ops.Mul():
            return _products(op, x, y)
        case ops.Neg():
            return -x.high, -x.low
        case ops.Not():
            return ~x.high, ~x.low
        case ops.Abs():
            return _magnitudes(x)
        case ops.Sign():
            return max(min(x.low, 1), -1), max(min(x.high, 1), -1)
        case ops.Popcount() | ops.CountLeadingZeros():
            return 0, bits
        case ops.Div() if not y.has_zero:
            corners = [abs(a) // abs(b) * (1 if a * b > 0 else -1) for a in x[:2] for b in y[:2]]
            return min(corners), max(corners)
        case ops.Rem():
            most = 1 << bits if y.has_zero else _magnitudes(y)[1] - 1
            return min(max(x.low, -most), 0), max(min(x.high, most), 0)
        case ops.And() if x.low >= 0 or y.low >= 0:
            return 0, min(side.high for side in (x, y) if side.low >= 0)
        case ops.Or() | ops.Xor() if x.low >= 0 and y.low >= 0:
            return 0, (1 << max(x.high, y.high).bit_length()) - 1
        case ops.ShiftLeft() if counted:
            return min(x.low << y.low, x.low << y.high), max(x.high << y.low, x.high << y.high)
        case ops.ShiftRightLogical() if counted:
            low, high = (x.low, x.high) if x.low >= 0 else (0, (1 << bits) - 1)
            return low >> y.high, high >> y.low
        case ops.ShiftRightArithmetic() if counted and op.dtype.is_signed:
            return min(x.low >> y.low, x.low >> y.high), max(x.high >> y.low, x.high >> y.high)
    return None


def _negated(x: Interval) -> Interval:
    return Interval(-x.high, -x.low, x.nan, x.high >= 0)


def _sum(x: Interval, y: Interval) -> Interval:
    opposed = (x.high == math.inf and y.low == -math.inf) or (
        y.high == math.inf and x.low == -math.inf
    )
    signed_zero = not x.sign_is_clear and not y.sign_is_clear
    return Interval(x.low + y.low, x.high + y.high, x.nan or y.nan or opposed, signed_zero)


def _real(op: ops.Elementwise, x: Interval, y: Interval = FALSE) -> Interval | None:
    """Bounds on a float op before rounding. No low bound is +inf, and no high bound is -inf."""
    signed = not (x.sign_is_clear and y.sign_is_clear)
    nan = x.nan or y.nan
    match op:
        case ops.Add():
            return _sum(x, y)
        case ops.Sub():
            return _sum(x, _negated(y))
        case ops.Neg():
            return _negated(x)
        case ops.Abs():
            low, high = _magnitudes(x)
            return Interval(low, high, nan)
        case ops.Sign():
            return Interval(-1.0 if x.low < 0 else 0.0, 1.0 if x.high > 0 else 0.0, nan, signed)
        case ops.Mul():
            square = op.x is op.y
            zero_by_infinity = (x.has_zero and y.has_infinity) or (y.has_zero and x.has_infinity)
            low, high = _products(op, x, y)
            nan = nan or (zero_by_infinity and not square)
            return Interval(low, high, nan, signed and not square)
        case ops.Div() if not y.has_zero and not x.has_infinity:
            corners = [a / b for a in x[:2] for b in y[:2]]
            return Interval(min(corners), max(corners), nan, signed)
        case ops.Div() | ops.Pow() if x.sign_is_clear and (not signed or isinstance(op, ops.Pow)):
            return Interval(0.0, math.inf, nan=True)
        case ops.Floor() | ops.Ceil() | ops.RoundEven() | ops.RoundAway():
            return Interval(float(np.floor(x.low)), float(np.ceil(x.high)), nan, signed)
        case ops.Sqrt():
            low, high = (math.sqrt(max(bound, 0)) for bound in x[:2])
            return Interval(low, high, nan or x.low < 0, signed)
        case ops.Rsqrt() if not signed:
            return Interval(0.0, x.low**-0.5 if x.low else math.inf, nan)
        case ops.Exp() | ops.Exp2() if x.high <= 0:
            return Interval(0.0, 1.0, nan)
        case ops.Exp() | ops.Exp2():
            return Interval(0.0, math.exp(max(x.high, 0)) * 2 if x.high < 700 else math.inf, nan)
        case ops.Log() | ops.Log2() if x.low >= 0:
            return Interval(-1100.0 if x.low else -math.inf, max(x.high, 1.0), nan)
        case ops.Logistic():
            return Interval(0.0, 1.0, nan)
        case ops.Tanh() | ops.Erf():
            return Interval(-1.0 if x.low < 0 else 0.0, 1.0, nan, signed)
        case ops.Sin() | ops.Cos():
            return Interval(-1.0, 1.0, not x.is_finite)
    return None
