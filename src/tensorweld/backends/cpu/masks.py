"""Logic on masks, a register at a time, for a processor with no mask registers.

LLVM packs a vector of booleans that spans several registers into bytes, and unpacks it again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeGuard

from tensorweld import maths
from tensorweld.backends.cpu.builder import FunctionBuilder, Register
from tensorweld.backends.cpu.primitives import emit_primitive
from tensorweld.ir import ops
from tensorweld.ir.index import Index
from tensorweld.ir.loops import width_of
from tensorweld.ir.machine import Machine
from tensorweld.ir.node import Value

_LOGIC = ops.And | ops.Or | ops.Xor | ops.Not


def _lanes(machine: Machine, node: Value) -> int:
    return machine.vector_bytes // node.dtype.itemsize


def splits_masks(machine: Machine, node: Value, width: int) -> bool:
    if not isinstance(node, ops.Select) or machine.has_masks or node.dtype.bits < 32:
        return False
    is_wide = width in (n * _lanes(machine, node) for n in (2, 4, 8))
    return is_wide and isinstance(node.condition, _LOGIC)


def _is_split(x: Value) -> TypeGuard[ops.Elementwise]:
    is_test = isinstance(x, ops.Compare | _LOGIC) and x.dtype.is_bool and maths.is_primitive(x)
    return is_test and width_of(x) > 1 and not any(isinstance(y, Index) for y in x.inputs)


def select_by_registers(
    out: FunctionBuilder,
    node: ops.Elementwise,
    xs: Sequence[Register],
    whole: Callable[[Value], Register],
) -> Register:
    def select(lanes: range) -> Register:
        known: dict[Value, Register] = {}

        def mask(x: Value) -> Register:
            if x not in known and _is_split(x):
                known[x] = emit_primitive(out, x, [*map(mask, x.inputs)])
            return known.get(x) or out.extract_lanes(whole(x), lanes)

        return out.select(mask(node.inputs[0]), *(out.extract_lanes(x, lanes) for x in xs[1:]))

    step = _lanes(out.module.machine, node)
    parts = [select(range(first, first + step)) for first in range(0, xs[0].width, step)]
    while len(parts) > 1:
        both = range(2 * parts[0].width)
        parts = [out.shuffle(x, both, y) for x, y in zip(parts[::2], parts[1::2])]
    return parts[0]
