"""The values of a routine, whose operators emit LLVM. Python numbers mix with them, and fold."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from tensorweld.backends.cpu.builder import Register, from_bits, literal
from tensorweld.dataclass import dataclass
from tensorweld.ir.types import F32, F64

if TYPE_CHECKING:
    from tensorweld.backends.cpu.routines.code import Code

Int: TypeAlias = "Counter | int"
Operand: TypeAlias = "Number | Counter | float"


def _on_counters(opcode: str) -> Callable[[Counter, Int], Counter]:
    def apply(x: Counter, y: Int) -> Counter:
        return Counter(x.code, x.code.pure(opcode, x, y))

    return apply


def _comparison(predicate: str) -> Callable[[Counter, Int], Number]:
    def apply(x: Counter, y: Int) -> Number:
        return Number(x.code, x.code.pure(f"icmp {predicate}", x, y))

    return apply


@dataclass(frozen=True)
class Counter:
    """A 64-bit integer known at run time. Its constant part is kept apart, for addresses."""

    code: Code
    base: Register
    constant: int = 0

    def __add__(self, other: Int) -> Counter:
        if isinstance(other, int):
            return Counter(self.code, self.base, self.constant + other)
        total = self.code.pure("add nsw", self.variable_part, other.variable_part)
        return Counter(self.code, total, self.constant + other.constant)

    def __mul__(self, other: Int) -> Int:
        if not isinstance(other, int):
            return Counter(self.code, self.code.pure("mul nsw", self, other))
        if other in (0, 1):
            return self if other else 0
        scaled = self.code.pure("mul nsw", self.variable_part, other)
        return Counter(self.code, scaled, self.constant * other)

    def __sub__(self, other: Int) -> Counter:
        return self + other * -1

    def __rsub__(self, other: int) -> Int:
        return self * -1 + other

    @property
    def variable_part(self) -> Counter:
        return Counter(self.code, self.base)

    __radd__, __rmul__ = __add__, __mul__
    __floordiv__, __mod__ = _on_counters("udiv"), _on_counters("urem")  # of what is not negative
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("slt", "sle", "sgt", "sge"))
    eq, ne, below = map(_comparison, ("eq", "ne", "ult"))


def _on_parts(on_floats: str, on_integers: str) -> Callable[[Number, Operand], Number]:
    def apply(x: Number, y: Operand) -> Number:
        y, opcode = x.like(y), on_floats if x.is_float else on_integers
        return Number(x.code, x.code.out.binary(opcode, *x.code.aligned(x.re, y.re)))

    return apply


_add, _sub = _on_parts("fadd", "add"), _on_parts("fsub", "sub")
_mul, _div = _on_parts("fmul", "mul"), _on_parts("fdiv", "sdiv")


@dataclass(frozen=True)
class Number:
    """A scalar or a vector of booleans, integers, reals or complex numbers."""

    code: Code
    re: Register
    im: Register | None = None

    @property
    def parts(self) -> tuple[Register, ...]:
        return (self.re, self.im) if self.im else (self.re,)

    @property
    def is_float(self) -> bool:
        return not self.re.element.startswith("i")

    @property
    def real(self) -> Number:
        return Number(self.code, self.re)

    @property
    def imag(self) -> Number:
        return Number(self.code, self.im) if self.im else self.like(0)

    @property
    def conj(self) -> Number:
        return self.real.with_imag(-self.imag) if self.im else self

    def with_imag(self, imag: Number) -> Number:
        return Number(self.code, *self.code.aligned(self.re, imag.re))

    def like(self, x: Operand) -> Number:
        """A Python number or a counter as a real of this type. Any other stays as it is."""
        if isinstance(x, Number):
            return x
        element, out = self.re.element, self.code.out
        if isinstance(x, Counter):
            scalar = out.int_cast(self.code.register(x), element)
        elif self.is_float:
            dtype, form = (F32, "f") if element == "float" else (F64, "d")
            scalar = from_bits(struct.pack("<" + form, x), dtype)
        else:
            scalar = literal(element, int(x))
        return Number(self.code, out.splat(scalar, self.re.width))

    def each(self, function: Callable[[Register], Register]) -> Number:
        return Number(self.code, *map(function, self.parts))

    def widened(self, width: int) -> Number:
        return self.each(lambda x: self.code.out.splat(x, width))

    def lane(self, at: Int) -> Number:
        out, position = self.code.out, self.code.register(at)
        if self.re.width == 1:
            return self
        return self.each(lambda x: out.compute(x.element, 1, f"extractelement {x}, {position}"))

    def __add__(self, other: Operand) -> Number:
        y = self.like(other)
        if self.im and y.im:
            return _add(self, y).with_imag(_add(self.imag, y.imag))
        return (
            _add(self, y).with_imag((self if self.im else y).imag)
            if self.im or y.im
            else _add(self, y)
        )

    def __sub__(self, other: Operand) -> Number:
        y = self.like(other)
        return self + -y if self.im or y.im else _sub(self, y)

    def __mul__(self, other: Operand) -> Number:
        y = self.like(other)
        if self.im and y.im:
            return (self * y.real).plus_product(self.times_i, y.imag)
        z, scale = (y, self) if y.im else (self, y)
        return _mul(z, scale).with_imag(_mul(z.imag, scale)) if z.im else _mul(z, scale)

    def __truediv__(self, other: Operand) -> Number:
        y = self.like(other)
        return self * y.reciprocal if self.im or y.im else _div(self, y)

    def __neg__(self) -> Number:
        return self.each(lambda x: self.code.out.compute(x.element, x.width, f"fneg {x}"))

    def __invert__(self) -> Number:
        return self ^ 1

    __and__, __or__, __xor__ = (_on_parts("", name) for name in ("and", "or", "xor"))
    __lt__, __le__ = _on_parts("fcmp olt", "icmp slt"), _on_parts("fcmp ole", "icmp sle")
    __gt__, __ge__ = _on_parts("fcmp ogt", "icmp sgt"), _on_parts("fcmp oge", "icmp sge")
    eq, ne = _on_parts("fcmp oeq", "icmp eq"), _on_parts("fcmp une", "icmp ne")

    @property
    def times_i(self) -> Number:
        return (-self.imag).with_imag(self.real)

    def plus_product(self, x: Number, y: Number) -> Number:
        """In fused multiply-adds, where the processor has them."""
        if x.im and y.im:
            return self.plus_product(x, y.real).plus_product(x.times_i, y.imag)
        if not self.is_float:
            return self + x * y
        z, scale = (y, x) if y.im else (x, y)

        def fused(total: Number, part: Number) -> Number:
            xs = self.code.aligned(part.re, scale.re, total.re)
            return Number(self.code, self.code.out.intrinsic("fmuladd", *xs))

        real = fused(self, z)
        if z.im:
            return real.with_imag(fused(self.imag, z.imag))
        return real.with_imag(self.imag) if self.im else real

    def minus_product(self, x: Number, y: Number) -> Number:
        return self.plus_product(-x, y)

    def _intrinsic(self, name: str) -> Number:
        return Number(self.code, self.code.out.intrinsic(name, self.re))

    @property
    def sqrt(self) -> Number:
        return self._intrinsic("sqrt")

    @property
    def size(self) -> Number:
        """|re| + |im|."""
        return self.real.size + self.imag.size if self.im else self._intrinsic("fabs")

    @property
    def squared_modulus(self) -> Number:
        square = self.real * self.real
        return square.plus_product(self.imag, self.imag) if self.im else square

    @property
    def reciprocal(self) -> Number:
        """No intermediate overflows unless the result does."""
        if not self.im:
            return _div(self.like(1), self)
        scale = self.size.reciprocal
        scaled = self * scale
        return scaled.conj * (scale / scaled.squared_modulus)

    def with_sign_of(self, other: Number) -> Number:
        xs = self.code.aligned(self.re, other.re)
        return Number(self.code, self.code.out.intrinsic("copysign", *xs))

    def cast(self, opcode: str, element: str) -> Number:
        return self.each(lambda x: self.code.out.cast(opcode, x, element))

    @property
    def bits(self) -> Number:
        """As integers, sizes keep their order, and a NaN is the greatest."""
        return self.cast("bitcast", "i32" if self.re.element == "float" else "i64")

    @property
    def counter(self) -> Counter:
        return Counter(self.code, self.code.out.int_cast(self.re, "i64"))

    @property
    def any(self) -> Number:
        if self.re.width == 1:
            return self
        out, word = self.code.out, f"i{self.re.width}"
        lanes = out.compute(word, 1, f"bitcast {self.re} to {word}")
        return Number(self.code, out.binary("icmp ne", lanes, 0))

    @property
    def sum(self) -> Number:
        """Of its lanes, as a tree."""
        out, half = self.code.out, self.re.width // 2
        if not half:
            return self
        low = self.each(lambda x: out.extract_lanes(x, range(half)))
        return (low + self.each(lambda x: out.extract_lanes(x, range(half, 2 * half)))).sum

    def choose(self, if_true: Operand, if_false: Operand) -> Number:
        """A select by these booleans."""
        typed = next(x for x in (if_true, if_false) if isinstance(x, Number))
        x, y = typed.like(if_true), typed.like(if_false)
        if x.im or y.im:
            return self.choose(x.real, y.real).with_imag(self.choose(x.imag, y.imag))
        _, *arms = self.code.aligned(self.re, x.re, y.re)
        return Number(self.code, self.code.out.select(self.re, *arms))
