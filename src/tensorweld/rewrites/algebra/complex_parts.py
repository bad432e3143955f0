"""Complex numbers that are put together only to be taken apart.

A conjugate is imported as its parts, except on its way to text, where it stays one op.
"""

from __future__ import annotations

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops import Abs, Complex, Convert, Imag, Neg, Real
from tensorweld.rewrites.builders import clone_or_fold
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import improves
from tensorweld.rewrites.rule import fed_by, rule

_PARTWISE = ops.Add, ops.Sub, Neg


def _conjugated(z: Value) -> Value | None:
    """The number whose conjugate z is."""
    match z:
        case ops.Composite("chlo.conj", (w,)):
            return w
        case Complex(Real(w), Neg(Imag(other))) if other is w and w.dtype.is_complex:
            return w
    return None


def _known_part(kind: type[Real | Imag], z: Value) -> Value | None:
    """The part, if it is available without a `Real` or `Imag` of z."""
    if isinstance(z, Complex):
        return z.x if kind is Real else z.y
    if kind is Real and (w := _conjugated(z)):
        return Real(w)
    real = z.x if isinstance(z, Convert) and z.dtype.is_complex else z
    if real.dtype.is_complex:
        return None
    dtype = z.dtype.real
    return ops.convert(real, dtype) if kind is Real else ops.splat(0, z.type.with_dtype(dtype))


def _part(kind: type[Real | Imag], z: Value) -> Value:
    return _known_part(kind, z) or clone_or_fold(kind(z), [z])


@rule(Real, benefit=16, aliases=["real_conj_simplify", "real_convert_simplify"])
def real_op_canon(op: Real) -> Value | None:
    """The real part of a number made from its parts, or of a real number."""
    return _known_part(Real, op.x)


@rule(Imag, benefit=16)
def imag_op_canon(op: Imag) -> Value | None:
    """The imaginary part of a number made from its parts, or of a real number."""
    return _known_part(Imag, op.x)


@rule(Complex, benefit=8, aliases=["involution_conj_simplify"])
def complex_of_parts(op: Complex) -> Value | None:
    """A number made from another's parts is that one; with no imaginary part, a conversion."""
    match op:
        case Complex(Real(z), Imag(w)) if z is w and z.dtype.is_complex:
            return z
        case Complex(x, ops.Splat(bits)) if not any(bits):
            return Convert(x, op.dtype)
    return None


@rule(Real, Imag, aliases=["elementwise_complex_simplify"])
def part_of_sum(op: Real | Imag, context: Context) -> Value | None:
    """A part of a sum is the sum of that part of each term, where that takes fewer ops."""
    if not isinstance(op.x, _PARTWISE) or not op.x.dtype.is_complex:
        return None
    new = clone_or_fold(op.x, [_part(type(op), z) for z in op.x.inputs])
    return new if improves(op, new, context) else None


@rule(*_PARTWISE, aliases=["add_complex_simplify", "sub_complex_simplify"])
@fed_by(Complex)
def sum_by_parts(op: ops.Elementwise, context: Context) -> Value | None:
    """Numbers made from their parts are added or negated part by part, where that is shorter."""
    if not op.dtype.is_complex or not any(isinstance(z, Complex) for z in op.inputs):
        return None
    parts = [clone_or_fold(op, [_part(kind, z) for z in op.inputs]) for kind in (Real, Imag)]
    new = Complex(*(x.x.x if isinstance(x, Neg) and isinstance(x.x, Neg) else x for x in parts))
    return new if improves(op, new, context) else None


@rule(Abs, Convert)
def unread_part(op: Abs | Convert) -> Value | None:
    """A magnitude ignores the signs of the parts, and a real number the imaginary part."""
    match op:
        case Convert(Complex(x, _), dtype) if not dtype.is_complex and not dtype.is_bool:
            return ops.convert(x, dtype)
        case Abs(z) if z.dtype.is_complex and (w := z.x if isinstance(z, Neg) else _conjugated(z)):
            return Abs(w)
        case Abs(Convert(x) as z) if z.dtype.is_complex and x.dtype is op.dtype:
            return Abs(x)
    return None


@rule(
    ops.Composite,
    Neg,
    aliases=[
        "conj_convert_simplify",
        "conj_real",
        "involution_conj_simplify",
        "conj_complex_negate",
        "negate_imag_conj",
    ],
)
def conj_complex_simplify(op: Value, context: Context) -> Value | None:
    """A conjugate does nothing to a real number, and cancels another or a negated part."""
    match op:
        case ops.Composite("chlo.conj", (Complex(x, y),)):
            new = Complex(x, y.x if isinstance(y, Neg) else clone_or_fold(-y, [y]))
            return new if improves(op, new, context) else None
        case ops.Composite("chlo.conj", (z,)):
            return _conjugated(z) if z.dtype.is_complex else z
        case Neg(Imag(z)) if z.dtype.is_complex and (w := _conjugated(z)):
            return Imag(w)
    return None
