"""A fused multiply-add for processors that lack one. LLVM would call the C library for each lane.

The sum of an exact product is rounded to odd, which makes the second rounding harmless (Boldo and
Melquiond, "Emulation of a FMA and correctly rounded sums", 2008).
"""

from __future__ import annotations

import functools
import math

from tensorweld.backends.cpu.builder import FunctionBuilder, Register, from_bits, literal
from tensorweld.ir import ops
from tensorweld.ir.types import F64

_LOW_BITS = 27
_TINY = 2.0**-900
"""From here up, no error term is subnormal."""


def emit_fma(out: FunctionBuilder, op: ops.Fma, x: Register, y: Register, z: Register) -> Register:
    if out.module.machine.has_fma:
        return out.intrinsic("fma", x, y, z)
    if not op.is_exact:
        return out.binary("fadd", out.binary("fmul", x, y), z)
    if op.dtype is F64:
        return _of_doubles(out, x, y, z)
    x, y, z = (out.cast("fpext", operand, "double") for operand in (x, y, z))
    return out.cast("fptrunc", _sum_to_odd(out, out.binary("fmul", x, y), z), "float")


def _of_doubles(out: FunctionBuilder, x: Register, y: Register, z: Register) -> Register:
    """Dekker's product. Only operands at the ends of the range are left to the C library."""
    product = out.binary("fmul", x, y)
    error = out.compute("double", x.width, f"fneg {product}")
    y_halves = _halves(out, y)
    for a in _halves(out, x):
        for b in y_halves:
            error = out.binary("fadd", error, out.binary("fmul", a, b))
    total, lost = _two_sum(out, product, z)
    rest = _sum_to_odd(out, lost, error)
    result = out.select(_test(out, "oeq", rest, 0), total, out.binary("fadd", total, rest))

    def is_tiny(value: Register, *factors: Register) -> Register:
        tests = [_test(out, "olt", out.intrinsic("fabs", value), _TINY)]
        tests += (_test(out, "one", factor, 0) for factor in factors)
        return functools.reduce(functools.partial(out.binary, "and"), tests)

    doubts = [is_tiny(product, x, y), *(is_tiny(operand, operand) for operand in (x, y, z))]
    doubts.append(_test(out, "ueq", out.intrinsic("fabs", result), math.inf))
    is_doubtful = functools.reduce(functools.partial(out.binary, "or"), doubts)
    return out.if_any_lane(is_doubtful, result, lambda: out.intrinsic("fma", x, y, z))


def _test(out: FunctionBuilder, predicate: str, x: Register, number: float) -> Register:
    constant = from_bits(ops.scalar(number, F64).bits, F64)
    return out.binary(f"fcmp {predicate}", x, out.splat(constant, x.width))


def _halves(out: FunctionBuilder, x: Register) -> tuple[Register, Register]:
    rounded = out.binary("add", out.cast("bitcast", x, "i64"), 1 << _LOW_BITS - 1)
    high = out.cast("bitcast", out.binary("and", rounded, -1 << _LOW_BITS), "double")
    return high, out.binary("fsub", x, high)


def _two_sum(out: FunctionBuilder, x: Register, y: Register) -> tuple[Register, Register]:
    total = out.binary("fadd", x, y)
    y_taken = out.binary("fsub", total, x)
    x_lost = out.binary("fsub", x, out.binary("fsub", total, y_taken))
    return total, out.binary("fadd", x_lost, out.binary("fsub", y, y_taken))


def _sum_to_odd(out: FunctionBuilder, x: Register, y: Register) -> Register:
    """Truncated towards zero, with the last bit set if anything was lost."""
    total, lost = _two_sum(out, x, y)
    bits, lost_bits = (out.cast("bitcast", value, "i64") for value in (total, lost))
    is_inexact = _test(out, "one", lost, 0)
    sticky = out.select(is_inexact, literal("i64", 1, x.width), literal("i64", 0, x.width))
    rounded_up = out.binary("lshr", out.binary("xor", bits, lost_bits), 63)
    truncated = out.binary("sub", bits, out.binary("and", rounded_up, sticky))
    return out.cast("bitcast", out.binary("or", truncated, sticky), "double")
