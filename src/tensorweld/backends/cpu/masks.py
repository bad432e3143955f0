"""Logic on masks in whole lanes, for an x86 processor with no mask registers.

LLVM would pack each vector of booleans into narrower lanes, and unpack the result again.
"""

from __future__ import annotations

from collections.abc import Callable

from tensorweld.backends.cpu.builder import FunctionBuilder, Register
from tensorweld.ir import ops
from tensorweld.ir.loops import width_of
from tensorweld.ir.machine import Machine
from tensorweld.ir.node import Node, Value
from tensorweld.ir.types import DType
from tensorweld.ir.walk import on_demand

_OPCODES: dict[type, str] = {ops.And: "and", ops.Or: "or", ops.Xor: "xor", ops.Compare: "xor"}


def _is_logic(x: Node) -> bool:
    if isinstance(x, ops.Compare) and not (x.direction == "NE" and x.x.dtype.is_bool):
        return False
    return (type(x) in _OPCODES or isinstance(x, ops.Not)) and width_of(x) > 1


def _has_wide_masks(machine: Machine, dtype: DType, width: int) -> bool:
    fills_registers = dtype.bits >= 32 and width * dtype.itemsize >= machine.vector_bytes
    return fills_registers and machine.is_x86 and not machine.has_masks


def mask_of(
    out: FunctionBuilder, condition: Value, dtype: DType, booleans: Callable[[Value], Register]
) -> Register:
    """The condition of a select between values of this type, or what is converted to it."""
    given = booleans(condition)
    if not _is_logic(condition) or not _has_wide_masks(out.module.machine, dtype, given.width):
        return given
    return out.binary("icmp slt", _in_words(out, condition, dtype, booleans), 0)


def folded_mask(
    out: FunctionBuilder, condition: Value, dtype: DType, booleans: Callable[[Value], Register]
) -> Register:
    """A mask of one register, in which some lane is set if any of the condition's is."""
    given, machine = booleans(condition), out.module.machine
    if not _has_wide_masks(machine, dtype, given.width):
        return given
    words = _in_words(out, condition, dtype, booleans)
    while words.width * dtype.itemsize > machine.vector_bytes:
        half = words.width // 2
        words = out.binary("or", *(out.shuffle(words, range(n, n + half)) for n in (0, half)))
    return out.binary("icmp slt", words, 0)


def _in_words(
    out: FunctionBuilder, condition: Value, dtype: DType, booleans: Callable[[Value], Register]
) -> Register:
    word, real = f"i{dtype.bits}", "float" if dtype.bits == 32 else "double"
    known: dict[Node, Register] = {}
    for x, operands in on_demand(condition, known, lambda x: x.operands * _is_logic(x)):
        if isinstance(x, ops.Not) and operands:
            known[x] = out.binary("xor", known[x.x], -1)
        elif operands:
            known[x] = out.binary(_OPCODES[type(x)], *(known[y] for y in operands))
        else:  # The fence hides that these are booleans.
            lanes = out.cast("bitcast", out.int_cast(booleans(x), word), real)
            known[x] = out.cast("bitcast", out.intrinsic("arithmetic.fence", lanes), word)
    return known[condition]
