"""Index expressions: integers that never wrap, each with a known range.

The operators and functions here simplify as they build, so equal indices are mostly one node.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from tensorweld.cached import cached_property
from tensorweld.ir.node import Value
from tensorweld.ir.ops import scalar
from tensorweld.ir.types import BOOL, I64, Shape, TensorType, row_major_strides, scalar_type

_INDEX = scalar_type(I64)
_NAMES = itertools.count()


def fresh_name() -> int:
    return next(_NAMES)


class _Ranged:
    lo: int
    hi: int
    """The range includes both ends."""


class Index(Value, _Ranged):
    type, types, shape, dtype = _INDEX, (_INDEX,), (), I64

    def _set_types(self) -> None:
        own = self.__dict__
        own["lo"], own["hi"] = self.bounds()

    def bounds(self) -> tuple[int, int]:
        raise TypeError("Index is abstract")

    @property
    def is_constant(self) -> bool:
        return self.lo == self.hi

    @property
    def parts(self) -> tuple[dict[Index, int], int]:
        """The coefficient of each term, and the constant."""
        return {self: 1}, 0

    def stride(self, axis: Index) -> int | None:
        """The coefficient of an axis, or None if the index is not affine in it."""
        return 1 if self is axis else None if axis in self.symbols else 0

    def __add__(self, other: Any) -> Index:
        if isinstance(other, Index):
            return linear([(self, 1), (other, 1)])
        return linear([(self, 1)], other) if other else self

    def __sub__(self, other: Any) -> Index:
        return linear([(self, 1), (other, -1)]) if isinstance(other, Index) else self + -int(other)

    def __radd__(self, other: Any) -> Index:
        return self.__add__(other)

    def __rsub__(self, other: Any) -> Index:
        return self * -1 + other if isinstance(other, int) else linear([(other, 1), (self, -1)])

    def __mul__(self, factor: Any) -> Index:
        return self if factor == 1 else linear([(self, factor)])

    def __floordiv__(self, divisor: int) -> Index:
        return _divide(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return _divide(self, divisor)[1]


class Axis(Index):
    """An induction variable, from 0 to below `extent`."""

    name: object
    extent: int

    def bounds(self) -> tuple[int, int]:
        vars(self)["symbols"] = frozenset([self])
        return 0, self.extent - 1

    def __repr__(self) -> str:
        return f"i{self.name}<{self.extent}"


class Affine(Index):
    terms: tuple[Index, ...]
    coefficients: tuple[int, ...]
    offset: int

    def bounds(self) -> tuple[int, int]:
        lo = hi = self.offset
        for term, factor in zip(self.terms, self.coefficients):
            lo += factor * (term.lo if factor > 0 else term.hi)
            hi += factor * (term.hi if factor > 0 else term.lo)
        return lo, hi

    @cached_property
    def parts(self) -> tuple[dict[Index, int], int]:
        return dict(zip(self.terms, self.coefficients)), self.offset

    @cached_property
    def _strides(self) -> dict[Index, int | None]:
        uneven = [x for term in self.terms if not isinstance(term, Axis) for x in term.symbols]
        return dict(zip(self.terms, self.coefficients)) | dict.fromkeys(uneven)

    def stride(self, axis: Index) -> int | None:
        return self._strides.get(axis, 0)


class FloorDiv(Index):
    """x is never negative, here or in `Mod`."""

    x: Index
    divisor: int

    def bounds(self) -> tuple[int, int]:
        return self.x.lo // self.divisor, self.x.hi // self.divisor


class Mod(Index):
    x: Index
    divisor: int

    def bounds(self) -> tuple[int, int]:
        return 0, self.divisor - 1


class Clip(Index):
    x: Index
    low: int
    high: int

    def bounds(self) -> tuple[int, int]:
        return self.low, self.high


class IndexCast(Index):
    """An integer that the program computed. It is clipped before any arithmetic is done on it."""

    x: Value

    def bounds(self) -> tuple[int, int]:
        low, high = self.x.dtype.limits
        return low, min(high, I64.limits[1])


class Within(Value):
    """Whether low <= x <= high."""

    x: Index
    low: int
    high: int

    def infer(self) -> TensorType:
        return scalar_type(BOOL)


Coordinates = tuple[Index, ...]


def const(number: int) -> Index:
    return Affine((), (), number)


ZERO = const(0)


def new_axis(extent: int) -> Axis:
    return Axis(fresh_name(), extent)


def counter(name: object, extent: int) -> Index:
    """An axis, or zero in the place of an axis of extent 1."""
    return ZERO if extent == 1 else Axis(name, extent)


def axes_in(indices: Iterable[Index]) -> tuple[Axis, ...]:
    return tuple(index for index in indices if isinstance(index, Axis))


def row_axes(bound: Index) -> frozenset[Axis]:
    """Of a ragged bound, `last[row] - axis`: the axes along which its end varies."""
    rising = (term for term, factor in bound.parts[0].items() if factor > 0)
    return frozenset().union(*(term.symbols for term in rising))


def volume(axes: Iterable[Axis]) -> int:
    return math.prod([axis.extent for axis in axes])


def linear(products: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    """The sum of each index times its factor, plus the offset."""
    terms: dict[Index, int] = {}
    for index, factor in products:
        if index.lo == index.hi:
            offset += index.lo * factor
        elif type(index) is Affine:
            offset += index.offset * factor
            for term, inner in zip(index.terms, index.coefficients):
                terms[term] = terms.get(term, 0) + inner * factor
        else:
            terms[index] = terms.get(index, 0) + factor
    if 0 in terms.values():
        terms = {term: factor for term, factor in terms.items() if factor}
    if len(terms) < 2:
        if not offset and 1 in terms.values():
            return next(iter(terms))
        return Affine(tuple(terms), tuple(terms.values()), offset)
    for term, factor in terms.items():
        if type(term) is Mod:
            quotient = term.x // term.divisor
            if terms.get(quotient) == factor * term.divisor:
                rest = [pair for pair in terms.items() if pair[0] not in (term, quotient)]
                return linear([*rest, (term.x, factor)], offset)
    _, _, ordered, factors = zip(*sorted([(-abs(n), x.serial, x, n) for x, n in terms.items()]))
    return Affine(ordered, factors, offset)


def _separate(x: Index, unit: int) -> tuple[Index, Index]:
    """x as unit * whole + rest, where no coefficient of rest is a multiple of the unit."""
    terms, offset = x.parts
    whole = linear(((t, c // unit) for t, c in terms.items() if c % unit == 0))
    rest = linear(((t, c) for t, c in terms.items() if c % unit), offset)
    carried = rest.lo // unit
    return whole + carried, rest - carried * unit


def _divide(x: Index, divisor: int) -> tuple[Index, Index]:
    """The quotient, rounded down, and the remainder."""
    if divisor == 1:
        return x, ZERO
    if x.lo >= 0 and x.hi < divisor:
        return ZERO, x
    whole, rest = _separate(x, divisor)
    if rest.hi < divisor:
        return whole, rest
    terms, last = rest.parts
    if (last + 1) % divisor == 0 and all(n < 0 <= term.lo for term, n in terms.items()):
        quotient, remainder = _divide(last - rest, divisor)  # a reversal reverses both digits
        return whole + last // divisor - quotient, divisor - 1 - remainder
    units = {math.gcd(factor, divisor) for factor in rest.parts[0].values()} - {1}
    for unit in sorted(units, reverse=True):
        coarse, fine = _separate(rest, unit)
        if fine.hi < unit:
            quotient, remainder = _divide(coarse, divisor // unit)
            return whole + quotient, remainder * unit + fine
    match rest:
        case FloorDiv():
            return whole + rest.x // (rest.divisor * divisor), Mod(rest, divisor)
        case Mod() if rest.divisor % divisor == 0:
            quotient, remainder = _divide(rest.x, divisor)
            return whole + quotient % (rest.divisor // divisor), remainder
    return whole + FloorDiv(rest, divisor), Mod(rest, divisor)


def clip(x: Index, low: int, high: int) -> Index:
    if low <= x.lo and x.hi <= high:
        return x
    low, high = min(max(x.lo, low), high), max(min(x.hi, high), low)
    return const(low) if low == high else Clip(x, low, high)


def maximum(x: Index, y: Index) -> Index:
    excess = y - x
    return x + clip(excess, 0, max(excess.hi, 0))


def minimum(x: Index, y: Index) -> Index:
    return x + y - maximum(x, y)


def within(x: Index, low: int, high: int) -> Value:
    low, high = max(low, x.lo), min(high, x.hi)
    if low > high or (low, high) == (x.lo, x.hi):
        return scalar(low <= high, BOOL)
    return Within(x, low, high)


def flatten(coordinates: Sequence[Index], shape: Shape) -> Index:
    return linear(zip(coordinates, row_major_strides(shape)))


def unflatten(offset: Index, shape: Shape) -> Coordinates:
    coordinates = []
    for extent in reversed(shape[1:]):
        offset, coordinate = _divide(offset, extent)
        coordinates.append(coordinate)
    return (offset if shape[0] > 1 else ZERO, *coordinates[::-1]) if shape else ()


def is_static(index: Value) -> bool:
    """Whether the index is known without reading any data, and is never clipped."""
    if isinstance(index, Affine | FloorDiv | Mod):
        return all(map(is_static, index.inputs))
    return isinstance(index, Axis)
