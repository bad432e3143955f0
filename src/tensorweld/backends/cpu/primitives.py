"""The instructions for each primitive of `maths`. None of them can trap or give poison."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorweld.backends.cpu.access import MemRef, from_memory
from tensorweld.backends.cpu.builder import (
    FunctionBuilder,
    Register,
    element_type,
    from_bits,
    joined,
    literal,
)
from tensorweld.backends.cpu.fma import emit_fma
from tensorweld.ir import ops
from tensorweld.ir.loops import width_of
from tensorweld.ir.node import Node, Value
from tensorweld.ir.types import F16, F32, F64, DType

_ON_FLOATS = {ops.Add: "fadd", ops.Sub: "fsub", ops.Mul: "fmul", ops.Div: "fdiv"}
_ON_BITS = {ops.And: "and", ops.Or: "or", ops.Xor: "xor"}
_ON_INTEGERS = {**_ON_BITS, ops.Add: "add", ops.Sub: "sub", ops.Mul: "mul"}
_ON_BOOLEANS = {**_ON_BITS, ops.Add: "or", ops.Max: "or", ops.Mul: "and", ops.Min: "and"}
_FLOAT_INTRINSICS = {
    ops.Abs: "fabs",
    ops.Sqrt: "sqrt",
    ops.Floor: "floor",
    ops.Ceil: "ceil",
    ops.RoundEven: "roundeven",
}
_NO = literal("i1", "false")


def emit_primitive(out: FunctionBuilder, node: ops.Elementwise, xs: Sequence[Register]) -> Register:
    """The operands all have the same width. A division may have `reciprocal_for` it as a third."""
    x, dtype, kind = xs[0], node.inputs[0].dtype, type(node)
    opcodes = _ON_FLOATS if dtype.is_float else _ON_BOOLEANS if dtype.is_bool else _ON_INTEGERS
    if kind in opcodes:
        return out.binary(opcodes[kind], *xs)
    if dtype.is_float and kind in _FLOAT_INTRINSICS:
        return out.intrinsic(_FLOAT_INTRINSICS[kind], *xs)
    sign = "s" if dtype.is_signed else "u"
    match node:
        case ops.Fma():
            return emit_fma(out, node, *xs)
        case ops.Select() if x.width == 1 and node.dtype.is_integer:  # or LLVM makes a branch of it
            select = f"select {joined(xs)}, !unpredictable !{{}}"
            return out.compute(xs[1].element, 1, select)
        case ops.Select():
            return out.select(*xs)
        case ops.Compare(direction=direction) if dtype.is_float:
            return out.binary(f"fcmp {'u' if direction == 'NE' else 'o'}{direction.lower()}", *xs)
        case ops.Compare(direction=direction):
            return out.binary(
                f"icmp {sign * (direction not in ('EQ', 'NE'))}{direction.lower()}", *xs
            )
        case ops.Convert():
            return _convert(out, x, dtype, node.dtype)
        case ops.Bitcast():
            return out.cast("bitcast", x, element_type(node.dtype))
        case ops.Max() | ops.Min() if dtype.is_float:
            return _float_extremum(out, node, xs)
        case ops.Max() | ops.Min():
            return out.intrinsic(sign + kind.__name__.lower(), *xs)
        case ops.Neg() if dtype.is_float:
            return out.compute(x.element, x.width, f"fneg {x}")
        case ops.Neg():
            return out.binary("sub", literal(x.element, 0, x.width), x)
        case ops.Abs():
            return out.intrinsic("abs", x, _NO) if dtype.is_signed else x
        case ops.Not():
            return out.binary("xor", x, -1)
        case ops.Popcount():
            return out.intrinsic("ctpop", x)
        case ops.CountLeadingZeros():
            return out.intrinsic("ctlz", x, _NO)
        case ops.Div() | ops.Rem():
            return _divide(out, node, *xs)
        case ops.ShiftRightArithmetic():
            most = literal(x.element, dtype.bits - 1, x.width)
            return out.binary("ashr", x, out.intrinsic("umin", xs[1], most))
        case ops.ShiftLeft() | ops.ShiftRightLogical():
            shifted = out.binary("shl" if kind is ops.ShiftLeft else "lshr", *xs)
            is_inside = out.binary("icmp ult", xs[1], dtype.bits)
            return out.select(is_inside, shifted, literal(x.element, 0, x.width))
    assert isinstance(node, ops.Lookup), f"{node} is not a primitive"
    position = out.int_cast(x, "i64" if dtype.bits > 32 else "i32")
    for name, bound in (("smax", 0), ("smin", node.table.array.size - 1)):
        position = out.intrinsic(name, position, literal(position.element, bound, x.width))
    table = MemRef(out, out.table(node.table.array), node.dtype)
    return from_memory(out, table.gather(position), node.dtype)


def _float_extremum(out: FunctionBuilder, node: ops.Binary, xs: Sequence[Register]) -> Register:
    is_max = isinstance(node, ops.Max)
    for bound, limit, x in ((node.y, xs[1], xs[0]), (node.x, xs[0], xs[1])):
        if isinstance(bound, ops.Splat) and not math.isnan(bound.value):
            # Against a constant one comparison does: a NaN fails it, and of two zeros one is known.
            wins_ties = bound.value == 0 and (math.copysign(1, bound.value) > 0) == is_max
            test = f"fcmp o{'l' if is_max else 'g'}{'e' if wins_ties else 't'}"
            return out.select(out.binary(test, x, limit), limit, x)
    if not out.module.machine.is_x86:  # one instruction keeps NaN and orders the zeros
        return out.intrinsic("maximum" if is_max else "minimum", *xs)
    # Both orders agree except on NaN, which survives an `or`, and in the sign of two zeros.
    test, bits = "fcmp ogt" if is_max else "fcmp olt", f"i{node.dtype.bits}"
    picks = (out.select(out.binary(test, x, y), x, y) for x, y in (xs, xs[::-1]))
    first, second = (out.cast("bitcast", pick, bits) for pick in picks)
    if is_max and xs[0].width == 1:  # A mask for the sign would move scalars to integer registers.
        ordered = out.cast("bitcast", out.binary("and", first, second), xs[0].element)
        return out.unless_rarely(out.binary("fcmp uno", *xs), out.binary("fadd", *xs), ordered)
    result = out.binary("or", first, second)
    if is_max:
        signs_differ = out.binary("and", out.binary("xor", first, second), 1 << node.dtype.bits - 1)
        result = out.binary("xor", result, signs_differ)
    return out.cast("bitcast", result, xs[0].element)


def reciprocal_for(node: Node) -> Value | None:
    """What a vector of integers is multiplied by in place of a division, which no processor has.

    It is too large by so little that only a whole quotient's rounding error is made up for.
    """
    if not isinstance(node, ops.Div | ops.Rem) or not node.dtype.is_integer or width_of(node) == 1:
        return None
    if node.dtype.bits > 32 or node.dtype.is_narrow or isinstance(node.y, ops.Splat):
        return None
    real, excess = (F64, 2.0**-45) if node.dtype.bits == 32 else (F32, 2.0**-20)
    return (1 + excess) / ops.Convert(node.y, real)


def _divide(
    out: FunctionBuilder,
    node: ops.Binary,
    x: Register,
    y: Register,
    reciprocal: Register | None = None,
) -> Register:
    is_zero = is_unsafe = out.binary("icmp eq", y, 0)
    sign, all_ones = "s" if node.dtype.is_signed else "u", literal(x.element, -1, x.width)
    if reciprocal:
        ratio = out.binary("fmul", out.cast(f"{sign}itofp", x, reciprocal.element), reciprocal)
        quotient = out.select(is_zero, all_ones, out.cast(f"fpto{sign}i", ratio, x.element))
        if node.dtype.is_signed:
            negated = out.binary("sub", literal(x.element, 0, x.width), x)
            quotient = out.select(out.binary("icmp eq", y, -1), negated, quotient)
        is_quotient = isinstance(node, ops.Div)
        return quotient if is_quotient else out.binary("sub", x, out.binary("mul", quotient, y))
    if node.dtype.is_signed:
        is_least = out.binary("icmp eq", x, node.dtype.limits[0])
        overflows = out.binary("and", is_least, out.binary("icmp eq", y, -1))
        is_unsafe = out.binary("or", is_zero, overflows)
    divisor = out.select(is_unsafe, literal(y.element, 1, y.width), y)
    result = out.binary(sign + type(node).__name__.lower(), x, divisor)
    return out.select(is_zero, all_ones if isinstance(node, ops.Div) else x, result)


def _convert(out: FunctionBuilder, x: Register, source: DType, target: DType) -> Register:
    element = element_type(target)
    if target.is_bool:
        zero = Register(x.element, x.width, "zeroinitializer")
        return out.binary("fcmp une" if source.is_float else "icmp ne", x, zero)
    if source is F16:
        return out.cast("fpext", out.cast("bitcast", x, "half"), element)
    if target is F16:
        return out.cast("bitcast", out.cast("fptrunc", x, "half"), element)
    if target.is_float and source.is_float:
        return out.cast("fpext" if target.bits > source.bits else "fptrunc", x, element)
    if target.is_float:
        return out.cast("sitofp" if source.is_signed else "uitofp", x, element)
    if not source.is_float:
        resized = out.int_cast(x, element, source.is_signed)
        return out.binary("and", resized, target.limits[1]) if target.is_narrow else resized
    low, high = target.limits

    def number(value: int) -> Register:
        return out.splat(from_bits(ops.scalar(value, source).bits, source), x.width)

    if target.bits <= 16:  # Both limits are floats, so a clamp does, and NaN fails its first test.
        x = out.select(out.binary("fcmp ord", x, x), x, number(0)) if low else x
        for test, edge in (("ogt", low), ("olt", high)):
            x = out.select(out.binary(f"fcmp {test}", x, number(edge)), x, number(edge))
        return out.int_cast(out.cast("fptosi", x, "i32"), element)
    result = out.cast("fptosi" if target.is_signed else "fptoui", x, element)
    for test, edge, value in (("ole", low, low), ("oge", high + 1, high), ("uno", 0, 0)):
        is_past = out.binary(f"fcmp {test}", x, number(edge))
        result = out.select(is_past, literal(element, value, x.width), result)
    return result
