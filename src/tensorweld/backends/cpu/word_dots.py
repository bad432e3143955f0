"""`WordDot` in the instructions that processors have for it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tensorweld.backends.cpu.builder import FunctionBuilder, Register, literal, vector_type
from tensorweld.ir import ops
from tensorweld.ir.machine import ByteDots, Machine
from tensorweld.ir.types import BF16, I8, I16, U8

_LEAST_LANES = 4
_LOW_HALVES = 0x0F0F0F0F
_LARGEST_SHORT = 2**15 - 1
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}

Pairs = Sequence[Sequence[Register]]


def has_instruction(machine: Machine, op: ops.WordDot, width: int) -> bool:
    if op.elements == (U8, I8):
        return machine.byte_dots is not None and width >= _LEAST_LANES
    return machine.dot_operand(*op.elements) is op.elements[0] and width >= _LEAST_LANES


def emit_word_dot(out: FunctionBuilder, op: ops.WordDot, operands: Sequence[Register]) -> Register:
    machine, width = out.module.machine, operands[0].width
    if width > machine.vector_bytes // 4:
        halves = (range(width // 2), range(width // 2, width))
        low, high = (
            emit_word_dot(out, op, [out.extract_lanes(x, at) for x in operands]) for at in halves
        )
        return out.shuffle(low, range(width), high)
    total, *words = operands
    pairs = list(zip(words, words[len(op.xs) :]))
    if op.elements[0] is BF16:
        return _chain(out, f"x86.avx512bf16.dpbf16ps.{32 * width}", total, pairs, "bfloat")
    if op.elements[0] is I16:
        return _of_shorts(out, total, pairs)
    if op.elements == (U8, U8):
        return _chain(out, "aarch64.neon.udot.v4i32.v16i8", total, pairs, "i8")
    is_exact = machine.byte_dots is ByteDots.VNNI or (
        op.pairs_fit and machine.byte_dots is not ByteDots.ARM
    )
    if op.elements[0] is I8 or op.largest <= 127 or is_exact:
        return _of_bytes(out, total, pairs, op.largest)
    # The other instructions are not exact for codes past 127, so those go a half at a time.
    lows = [(out.binary("and", x, _LOW_HALVES), y) for x, y in pairs]
    highs = [(out.binary("and", out.binary("lshr", x, 4), _LOW_HALVES), y) for x, y in pairs]
    sixteens = _of_bytes(out, literal("i32", 0, width), highs, 15)
    return _of_bytes(out, out.binary("add", total, out.binary("shl", sixteens, 4)), lows, 15)


def _unpacked(out: FunctionBuilder, words: Sequence[Register], element: str) -> list[Register]:
    count = words[0].width * (4 if element == "i8" else 2)
    parts = vector_type(element, count)
    return [out.compute(element, count, f"bitcast {word} to {parts}") for word in words]


def _chain(
    out: FunctionBuilder, intrinsic: str, total: Register, pairs: Pairs, element: str
) -> Register:
    for pair in pairs:
        operands = [total, *_unpacked(out, pair, element)]
        total = out.call(total.element, total.width, f"llvm.{intrinsic}", operands)
    return total


def _add_pairs(out: FunctionBuilder, total: Register, shorts: Sequence[Register]) -> Register:
    sums = out.call("i32", total.width, f"llvm.x86.{_PMADDWD[total.width]}", shorts)
    return out.binary("add", total, sums)


def _of_shorts(out: FunctionBuilder, total: Register, pairs: Pairs) -> Register:
    if out.module.machine.byte_dots is ByteDots.VNNI:
        return _chain(out, f"x86.avx512.vpdpwssd.{32 * total.width}", total, pairs, "i16")
    for pair in pairs:
        total = _add_pairs(out, total, _unpacked(out, pair, "i16"))
    return total


def _of_bytes(out: FunctionBuilder, total: Register, pairs: Pairs, largest: int) -> Register:
    width, instruction = total.width, out.module.machine.byte_dots
    if instruction is ByteDots.VNNI:
        return _chain(out, f"x86.avx512.vpdpbusd.{32 * width}", total, pairs, "i8")
    if instruction is ByteDots.ARM:
        return _chain(out, "aarch64.neon.sdot.v4i32.v16i8", total, pairs, "i8")
    # Sums of two products are kept in 16 bits for as long as they cannot overflow.
    at_once, multiply = max(_LARGEST_SHORT // (256 * max(largest, 1)), 1), _PMADDUBSW[width]
    for first in range(0, len(pairs), at_once):
        operands = (_unpacked(out, pair, "i8") for pair in pairs[first : first + at_once])
        shorts = (out.call("i16", 2 * width, f"llvm.x86.{multiply}", xs) for xs in operands)
        narrow = functools.reduce(functools.partial(out.binary, "add"), shorts)
        total = _add_pairs(out, total, [narrow, literal("i16", 1, 2 * width)])
    return total
