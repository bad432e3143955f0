"""Loads and stores of vectors whose lanes lie at known distances from a first address."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorweld.backends.cpu.text import FunctionText, Register, integers, memory_type, vector_type
from tensorweld.ir.index import Axis, Index, IndexCast, const, linear
from tensorweld.ir.loops import Lane, padded, width_of
from tensorweld.ir.node import Node
from tensorweld.ir.scalars import Substitution
from tensorweld.ir.types import DType

_DENSE_ENOUGH = 4


def _lane_values(index: Index, lane: Axis) -> list[int]:
    """An index that depends on nothing but the lane, for each lane."""
    if (stride := index.stride(lane)) is not None:
        return [index.parts[1] + stride * n for n in range(lane.extent)]
    return [Substitution({lane: const(n)})(index).lo for n in range(lane.extent)]


def split_offset(offset: Index) -> tuple[Index, Index]:
    """The part that all lanes share, and the rest."""
    terms, constant = offset.parts
    if width_of(offset) == 1:
        return linear(terms.items()), linear((), constant)
    shared = linear((t, c) for t, c in terms.items() if width_of(t) == 1)
    return shared, linear(((t, c) for t, c in terms.items() if width_of(t) > 1), constant)


def fixed_lanes(index: Index) -> list[int] | None:
    if not index.symbols:
        return [index.lo] if index.is_constant else None
    lane = next(iter(index.symbols))
    is_fixed = len(index.symbols) == 1 and isinstance(lane, Lane) and not _reads_data(index)
    return _lane_values(index, lane) if is_fixed else None


def _reads_data(index: Node) -> bool:
    return isinstance(index, IndexCast) or any(map(_reads_data, index.operands))


def from_memory(out: FunctionText, x: Register, dtype: DType) -> Register:
    if dtype.is_bool:
        return out.binary("icmp ne", x, 0)
    return out.binary("and", x, (1 << dtype.bits) - 1) if dtype.bits < 8 else x


def _first_lanes(count: int) -> Register:
    return integers("i1", [int(lane < count) for lane in range(padded(count))])


class Memory(NamedTuple):
    out: FunctionText
    first: Register
    dtype: DType
    may_mask: bool
    """Masks are the fast way to part of a register, but keep a small tensor out of registers."""

    def load(self, offsets: Sequence[int]) -> Register:
        out, low = self.out, min(offsets)
        span = max(offsets) - low + 1
        if span <= _DENSE_ENOUGH * len(offsets):
            positions = [offset - low for offset in offsets]
            run = self._load_run(low, span)
            return run if positions == list(range(span)) else out.pick(run, positions)
        result = Register(memory_type(self.dtype), padded(len(offsets)), "zeroinitializer")
        for lane, offset in enumerate(offsets):
            insert = f"insertelement {result}, {self._load_run(offset, 1)}, i32 {lane}"
            result = out.compute(result.element, result.width, insert)
        return result

    def store(self, offsets: Sequence[int], x: Register) -> None:
        out = self.out
        x = out.cast("zext", x, memory_type(self.dtype))
        order = sorted(range(len(offsets)), key=offsets.__getitem__)
        is_dense = offsets[order[-1]] - offsets[order[0]] < len(order)
        for run in [order] if is_dense else [[lane] for lane in order]:
            part = x if run == list(range(len(offsets))) else out.pick(x, run)
            address = self._address(offsets[run[0]])
            if part.width > len(run) and self.may_mask:
                name = f"llvm.masked.store.{part.suffix}.p0"
                out.call("void", 1, name, [part, address, _first_lanes(len(run))])
            else:
                part = out.shuffle(part, range(len(run))) if part.width > len(run) else part
                out.add(f"store {part}, {address}, align {self.dtype.itemsize}")

    def _address(self, offset: int) -> Register:
        return (
            self.out.address(self.first, memory_type(self.dtype), offset) if offset else self.first
        )

    def _load_run(self, start: int, count: int) -> Register:
        out, element, address = self.out, memory_type(self.dtype), self._address(start)
        zeros = Register(element, padded(count), "zeroinitializer")
        if zeros.width > count and self.may_mask:
            name = f"llvm.masked.load.{zeros.suffix}.p0"
            return out.call(element, zeros.width, name, [address, _first_lanes(count), zeros])
        load = f"load {vector_type(element, count)}, {address}, align {self.dtype.itemsize}"
        run = out.compute(element, count, load)
        return (
            run
            if zeros.width == count
            else out.shuffle(run, [min(n, count) for n in range(zeros.width)])
        )
