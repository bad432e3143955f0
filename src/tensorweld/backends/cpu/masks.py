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
from tensorweld.ir.walk import on_demand

_OPCODES = {ops.And: "and", ops.Or: "or", ops.Xor: "xor"}


def _is_logic(x: Node) -> bool:
    return (type(x) in _OPCODES or isinstance(x, ops.Not)) and width_of(x) > 1


def widens_masks(machine: Machine, node: ops.Select, width: int) -> bool:
    if machine.has_masks or not machine.is_x86:
        return False
    fills_registers = node.dtype.bits >= 32 and width * node.dtype.itemsize >= machine.vector_bytes
    return fills_registers and _is_logic(node.condition)


def widened_mask(
    out: FunctionBuilder, select: ops.Select, booleans: Callable[[Value], Register]
) -> Register:
    """The select's condition, computed in lanes as wide as its own."""
    word, real = f"i{select.dtype.bits}", "float" if select.dtype.bits == 32 else "double"
    known: dict[Node, Register] = {}
    for x, operands in on_demand(select.condition, known, lambda x: x.operands * _is_logic(x)):
        if isinstance(x, ops.Not) and operands:
            known[x] = out.binary("xor", known[x.x], -1)
        elif operands:
            known[x] = out.binary(_OPCODES[type(x)], *(known[y] for y in operands))
        else:  # The fence hides that these are booleans.
            lanes = out.cast("bitcast", out.int_cast(booleans(x), word), real)
            known[x] = out.cast("bitcast", out.intrinsic("arithmetic.fence", lanes), word)
    return out.binary("icmp slt", known[select.condition], 0)
