"""The instructions for index expressions."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.backends.cpu.access import constant_lanes
from tensorweld.backends.cpu.builder import (
    FunctionBuilder,
    Register,
    constant_vector,
    literal,
    pad_lanes,
)
from tensorweld.ir.index import Affine, Clip, FloorDiv, Index, IndexCast, Mod
from tensorweld.ir.loops import Product, Quotient, padded, width_of
from tensorweld.ir.types import I32, I64, U64


def _index_type(index: Index, width: int) -> str:
    """Vectors of indices are half the size where their range allows."""
    low, high = I32.limits
    return "i32" if width > 1 and low <= index.lo and index.hi <= high else "i64"


def emit_index(
    out: FunctionBuilder, node: Index, parts: Sequence[Index], xs: Sequence[Register]
) -> Register:
    """From the registers of its parts. With none, it is a constant in each lane.

    An affine index has the sum of its other terms and then its last. A remainder has its quotient
    after its operands.
    """
    width = padded(width_of(node))
    element = _index_type(node, width)
    if not xs:
        numbers = constant_lanes(node)
        assert numbers, f"{node} is not defined here"
        if width == 1:
            return literal(element, numbers[0])
        return constant_vector(element, pad_lanes(numbers))
    if isinstance(node, Affine):
        *rest, last = (out.int_cast(x, element) for x in xs)
        factor, addend = node.parts[0][parts[-1]], rest[0] if rest else node.offset
        scaled = last if factor == 1 else out.binary("mul", last, factor)
        return out.binary("add", scaled, addend) if addend else scaled
    if isinstance(node, Product):
        return out.binary("mul", *(out.int_cast(x, element) for x in xs))
    if isinstance(node, Quotient):
        x, divisor, *known = (out.int_cast(x, element) for x in xs)
        if known:
            return out.binary("sub", x, out.binary("mul", known[0], divisor))
        # In f64 it is exact, and LLVM would move an integer division into the loops below.
        ratio = out.binary("fdiv", *(out.cast("sitofp", y, "double") for y in (x, divisor)))
        return out.cast("fptosi", ratio, element)
    (x,) = xs
    if isinstance(node, IndexCast):
        if node.x.dtype is U64:
            x = out.intrinsic("umin", x, literal("i64", I64.limits[1], width))
        return out.int_cast(x, element, node.x.dtype.is_signed)
    if isinstance(node, Clip):
        x = out.int_cast(x, max(x.element, element))
        for name, bound in (("smax", node.low), ("smin", node.high)):
            x = out.intrinsic(name, x, literal(x.element, bound, width))
    else:
        assert isinstance(node, FloorDiv | Mod)
        x = out.binary("udiv" if isinstance(node, FloorDiv) else "urem", x, node.divisor)
    return out.int_cast(x, element)
