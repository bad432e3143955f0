"""Loads and stores of vectors whose lanes lie at known distances from a first address."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorweld.backends.cpu.builder import (
    FunctionBuilder,
    Register,
    constant_vector,
    literal,
    memory_type,
    pad_lanes,
    vector_type,
)
from tensorweld.ir.index import ZERO, Affine, Axis, Index, IndexCast, const, linear
from tensorweld.ir.loops import Lane, padded, width_of
from tensorweld.ir.node import Node
from tensorweld.ir.scalars import Substitution
from tensorweld.ir.types import F16, DType

_DENSE_ENOUGH = 4
_LONGEST_ODD_LOAD = 3
_LONGEST_SPLIT_LOAD = 8


def _lane_values(index: Index, lane: Axis) -> list[int]:
    """An index that depends on nothing but the lane, for each lane."""
    if (stride := index.stride(lane)) is not None:
        return [index.parts[1] + stride * n for n in range(lane.extent)]
    return [Substitution({lane: const(n)})(index).lo for n in range(lane.extent)]


def split_offset(offset: Index) -> tuple[Index, Index]:
    """Its uniform part, which all lanes share, and its varying part."""
    terms, constant = offset.parts
    if type(offset) is Affine and len(terms) > 1:  # Its terms are in order, and simplified.
        return _part(terms, False, 0), _part(terms, True, constant)
    if width_of(offset) == 1:
        return linear(terms.items()), const(constant)
    return ZERO, offset


def _part(terms: Mapping[Index, int], varies: bool, constant: int) -> Index:
    own = {term: factor for term, factor in terms.items() if (width_of(term) > 1) is varies}
    if len(own) < 2:
        return linear(own.items(), constant)
    return Affine(tuple(own), tuple(own.values()), constant)


def constant_lanes(index: Index) -> list[int] | None:
    if not index.symbols:
        return [index.lo] if index.is_constant else None
    lane = next(iter(index.symbols))
    is_fixed = len(index.symbols) == 1 and isinstance(lane, Lane) and not _reads_data(index)
    return _lane_values(index, lane) if is_fixed else None


def _reads_data(index: Node) -> bool:
    return isinstance(index, IndexCast) or any(map(_reads_data, index.operands))


def from_memory(out: FunctionBuilder, x: Register, dtype: DType) -> Register:
    if dtype.is_bool:
        return out.binary("icmp ne", x, 0)
    return out.binary("and", x, (1 << dtype.bits) - 1) if dtype.bits < 8 else x


def in_a_new_register(out: FunctionBuilder, half: Register) -> Register:
    """On x86, LLVM would insert an f16 into whichever vector is at hand, and wait for that one."""
    word = out.cast("bitcast", out.int_cast(half, "i32", is_signed=False), "float")
    return out.int_cast(out.cast("bitcast", out.intrinsic("arithmetic.fence", word), "i32"), "i16")


def _first_lanes(count: int) -> Register:
    return constant_vector("i1", [int(lane < count) for lane in range(padded(count))])


class MemRef(NamedTuple):
    """Every access to a tensor is emitted here, where checked mode sees its real width."""

    out: FunctionBuilder
    first: Register
    dtype: DType
    may_mask: bool = False
    """Masks are the fast way to part of a register, but keep a small tensor out of registers."""

    def load(self, offsets: Sequence[int]) -> Register:
        out, low = self.out, min(offsets)
        span = max(offsets) - low + 1
        # LLVM 22's AVX-512 back end may abort on a load such as <7 x float>. It is masked instead,
        # or taken lane by lane where SROA may yet remove it.
        may_abort = out.module.machine.has_masks and _LONGEST_ODD_LOAD < span < padded(span)
        by_lanes = may_abort and not self.may_mask and self.first.name in out.promotable
        if span <= _DENSE_ENOUGH * len(offsets) and not by_lanes:
            positions = [offset - low for offset in offsets]
            if len(set(offsets)) < span < padded(span) and span > _LONGEST_SPLIT_LOAD:
                return self._load_halves(low, span, positions)
            run = self._load_run(low, span, positions, self.may_mask or may_abort)
            return run if positions == list(range(span)) else out.extract_lanes(run, positions)
        result = self._zeros(padded(len(offsets)))
        for lane, offset in enumerate(offsets):
            insert = f"insertelement {result}, {self._load_run(offset, 1, [0], False)}, i32 {lane}"
            result = out.compute(result.element, result.width, insert)
        return result

    def _load_halves(self, low: int, span: int, positions: Sequence[int]) -> Register:
        """Two whole vectors that overlap. LLVM would piece an odd length together from scalars."""
        half = padded(span) // 2
        second = span - half
        first_used, second_used = (
            [n for n in positions if n < half],
            [n - second for n in positions if n >= half],
        )
        first, last = (
            self._load_run(low, half, first_used, False),
            self._load_run(low + second, half, second_used, False),
        )
        return self.out.shuffle(
            first, pad_lanes([n if n < half else half + n - second for n in positions]), last
        )

    def store(self, offsets: Sequence[int], x: Register) -> None:
        out = self.out
        x = out.cast("zext", x, memory_type(self.dtype))
        order = sorted(range(len(offsets)), key=offsets.__getitem__)
        is_dense = offsets[order[-1]] - offsets[order[0]] < len(order)
        for run in [order] if is_dense else [[lane] for lane in order]:
            part = x if run == list(range(len(offsets))) else out.extract_lanes(x, run)
            self._store_run(offsets[run[0]], len(run), part)

    def load_masked(self, mask: Register) -> Register:
        return self._masked_load(self.first, self._checked_mask(mask, is_store=False))

    def store_masked(self, mask: Register, x: Register) -> None:
        self._masked_store(x, self.first, self._checked_mask(mask, is_store=True))

    def gather(self, offsets: Register) -> Register:
        out, unset = self.out, Register(memory_type(self.dtype), offsets.width, "poison")
        has_instruction = out.module.machine.gathers and self.dtype.itemsize >= 4
        if offsets.width > 1 and not has_instruction:
            return self._gather_by_lanes(offsets)
        pointers = out.address(self.first, unset.element, offsets)
        if out.instrumenter:
            pointers = out.instrumenter.check_gather(pointers, self.dtype)
        if offsets.width == 1:
            return out.compute(unset.element, 1, f"load {unset.element}, {pointers}")
        name = f"llvm.masked.gather.{unset.suffix}.{pointers.suffix}"
        every_lane = literal("i1", "true", unset.width)
        return out.call(unset.element, unset.width, name, [pointers, every_lane, unset])

    def _gather_by_lanes(self, offsets: Register) -> Register:
        """LLVM would compute whole addresses in vectors. Offsets leave a register two at a time."""
        out, width = self.out, offsets.width
        if offsets.element == "i32":
            # The fence hides which bits are known. From those, LLVM's x86 address matcher may
            # conclude that the low half needs no mask.
            count = width // 2
            cast = f"bitcast {offsets} to {vector_type('double', count)}"
            bits = out.intrinsic("arithmetic.fence", out.compute("double", count, cast))
            pairs = out.compute("i64", count, f"bitcast {bits} to {vector_type('i64', count)}")
            words = (out.extract_lanes(pairs, [n]) for n in range(width // 2))
            halves = (half for x in words for half in (out.binary("shl", x, 32), x))
            scalars = (out.binary("ashr", half, 32) for half in halves)
        else:
            scalars = (out.extract_lanes(offsets, [n]) for n in range(width))
        result = self._zeros(width)
        for lane, offset in enumerate(scalars):
            insert = f"insertelement {result}, {self.gather(offset)}, i32 {lane}"
            result = out.compute(result.element, width, insert)
        return result

    @property
    def _is_local_half(self) -> bool:
        """As an integer, a carry would cross to a general register and back in every trip."""
        is_local = self.dtype is F16 and self.first.name in self.out.promotable
        return is_local and self.out.module.machine.converts_halves

    def _zeros(self, width: int) -> Register:
        return Register(memory_type(self.dtype), width, "zeroinitializer")

    def _address(self, start: int, count: int, used: Sequence[int], is_store: bool) -> Register:
        out, address = self.out, self.first
        address = out.address(address, memory_type(self.dtype), start) if start else address
        if out.instrumenter:
            return out.instrumenter.check_run(address, self.dtype, count, used, is_store)
        return address

    def _checked_mask(self, mask: Register, is_store: bool) -> Register:
        if instrumenter := self.out.instrumenter:
            return instrumenter.check_mask(self.first, self.dtype, mask, is_store)
        return mask

    def _load_run(self, start: int, count: int, used: Sequence[int], may_mask: bool) -> Register:
        out, address = self.out, self._address(start, count, used, is_store=False)
        if padded(count) > count and may_mask:
            return self._masked_load(address, _first_lanes(count))
        if count == 1 and self._is_local_half:
            half = out.intrinsic(
                "arithmetic.fence", out.compute("half", 1, f"load half, {address}")
            )
            return out.cast("bitcast", half, "i16")
        zeros = self._zeros(count)
        load = f"load {zeros.type}, {address}, align {self.dtype.itemsize}"
        run = out.compute(zeros.element, count, load)
        if padded(count) == count:
            return run
        return out.shuffle(run, [min(n, count) for n in range(padded(count))])

    def _store_run(self, start: int, count: int, x: Register) -> None:
        out, address = self.out, self._address(start, count, range(count), is_store=True)
        if x.width > count and self.may_mask:
            self._masked_store(x, address, _first_lanes(count))
        else:
            x = out.shuffle(x, range(count)) if x.width > count else x
            if count == 1 and self._is_local_half:
                x = out.intrinsic("arithmetic.fence", out.cast("bitcast", x, "half"))
            out.add(f"store {x}, {address}, align {self.dtype.itemsize}")

    def _masked_load(self, address: Register, mask: Register) -> Register:
        zeros = self._zeros(mask.width)
        name = f"llvm.masked.load.{zeros.suffix}.p0"
        return self.out.call(zeros.element, zeros.width, name, [address, mask, zeros])

    def _masked_store(self, x: Register, address: Register, mask: Register) -> None:
        self.out.call("void", 1, f"llvm.masked.store.{x.suffix}.p0", [x, address, mask])
