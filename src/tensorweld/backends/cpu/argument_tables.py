"""Lists a launch's pointers in a constant table, which one loop turns into its arguments.

A store for each would make the entry function, and LLVM's time, grow with the number of layers.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorweld.backends.cpu.builder import FunctionBuilder, Register, joined, literal
from tensorweld.cached import cached_property

_IN_ARENA = 0
"""An entry is `4 * n + kind`: the arena's byte n, or else item n of the first or second array."""


class ArgumentTables:
    def __init__(self, out: FunctionBuilder, arena: Register, *arrays: Register) -> None:
        self._out, self._bases = out, (arena, *arrays)
        self._entries: dict[Register, int] = {}

    def in_arena(self, offset: int) -> Register:
        self._entries[pointer := self._out.address(self._bases[0], "i8", offset)] = 4 * offset
        return pointer

    def loaded(self, array: Register, position: int) -> Register:
        pointer = self._out.load_pointer(array, position)
        self._entries[pointer] = 4 * position + self._bases.index(array)
        return pointer

    def fill(self, array: Register, pointers: Sequence[Register]) -> list[int]:
        """Returns the positions that are left to store, such as those of buffers on the stack."""
        out, entries = self._out, [self._entries.get(x, _IN_ARENA) for x in pointers]
        table, count = out.table(np.array(entries, "<i8")), literal("i64", len(entries))
        out.add(f"call void {out.use(self._loop)}({joined([array, table, count, *self._bases])})")
        return [at for at, pointer in enumerate(pointers) if pointer not in self._entries]

    @cached_property
    def _loop(self) -> str:
        out = FunctionBuilder(self._out.module)
        array, table, arena, first, second = (Register("ptr", 1, out.fresh()) for _ in range(5))
        count = Register("i64", 1, "%count")
        out.begin_block("start")
        out.begin_block("each")
        at = out.compute("i64", 1, "phi i64 [0, %start], [%next, %each]")
        entry = out.compute("i64", 1, f"load i64, {out.address(table, 'i64', at)}")
        kind, n = out.binary("and", entry, 3), out.binary("lshr", entry, 2)
        in_arena = out.binary("icmp eq", kind, _IN_ARENA)
        item = out.address(out.select(out.binary("icmp eq", kind, 1), first, second), "ptr", n)
        # With no branch to mispredict, an entry for the arena makes a needless load of the table.
        loaded = out.compute("ptr", 1, f"load ptr, {out.select(in_arena, table, item)}")
        pointer = out.select(in_arena, out.address(arena, "i8", n), loaded)
        out.add(f"store {pointer}, {out.address(array, 'ptr', at)}")
        out.add(f"%next = add {at}, 1")
        out.branch(out.binary("icmp eq", count, literal("i64", "%next")), "end", "each", then="end")
        out.add("ret void")
        params = array, table, count, arena, first, second
        return out.define("void", params, "noinline nounwind")
