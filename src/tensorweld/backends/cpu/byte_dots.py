"""`ByteDot` in the instructions that processors have for it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tensorweld.backends.cpu.builder import FunctionBuilder, Register, literal, vector_type
from tensorweld.ir import ops
from tensorweld.ir.machine import ByteDots, Machine

_LEAST_LANES = 4
_LOW_HALVES = 0x0F0F0F0F
_LARGEST_SHORT = 2**15 - 1
_X86_NAMES = {
    4: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}


def has_instruction(machine: Machine, width: int) -> bool:
    return machine.byte_dots is not None and width >= _LEAST_LANES


def emit_byte_dot(out: FunctionBuilder, op: ops.ByteDot, operands: Sequence[Register]) -> Register:
    width, lanes = operands[0].width, out.module.machine.vector_bytes // 4
    if width > lanes:
        halves = (range(width // 2), range(width // 2, width))
        low, high = (
            emit_byte_dot(out, op, [out.extract_lanes(x, at) for x in operands]) for at in halves
        )
        return out.shuffle(low, range(width), high)
    total, *words = operands
    codes, xs = words[: len(op.codes)], words[len(op.codes) :]
    if op.largest <= 127 or out.module.machine.byte_dots is ByteDots.VNNI:
        return _in_one_register(out, total, codes, xs, op.largest)
    # The other instructions are not exact for codes past 127, so those go a half at a time.
    lows = [out.binary("and", word, _LOW_HALVES) for word in codes]
    highs = [out.binary("and", out.binary("lshr", word, 4), _LOW_HALVES) for word in codes]
    sixteens = _in_one_register(out, literal("i32", 0, width), highs, xs, 15)
    return _in_one_register(
        out, out.binary("add", total, out.binary("shl", sixteens, 4)), lows, xs, 15
    )


def _in_one_register(
    out: FunctionBuilder, total: Register, codes: list[Register], xs: list[Register], largest: int
) -> Register:
    width = total.width
    as_bytes = vector_type("i8", 4 * width)
    pairs = [
        [out.compute("i8", 4 * width, f"bitcast {word} to {as_bytes}") for word in pair]
        for pair in zip(codes, xs)
    ]
    if out.module.machine.byte_dots is ByteDots.PAIRS:
        return _by_pairs(out, total, pairs, largest)
    name = f"llvm.x86.avx512.vpdpbusd.{32 * width}"
    if out.module.machine.byte_dots is ByteDots.ARM:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    for pair in pairs:
        total = out.call("i32", width, name, [total, *pair])
    return total


def _by_pairs(
    out: FunctionBuilder, total: Register, pairs: Sequence[Sequence[Register]], largest: int
) -> Register:
    """Sums of two products are kept in 16 bits for as long as they cannot overflow."""
    width, at_once = total.width, _LARGEST_SHORT // (2 * 128 * max(largest, 1))
    multiply, widen = (f"llvm.x86.{name}" for name in _X86_NAMES[width])
    for first in range(0, len(pairs), at_once):
        shorts = (out.call("i16", 2 * width, multiply, x) for x in pairs[first : first + at_once])
        narrow = functools.reduce(functools.partial(out.binary, "add"), shorts)
        wide = out.call("i32", width, widen, [narrow, literal("i16", 1, 2 * width)])
        total = out.binary("add", total, wide)
    return total
