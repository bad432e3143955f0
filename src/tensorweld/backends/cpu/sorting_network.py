"""Bitonic sorting networks on vector registers, as straight-line LLVM text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensorweld.backends.cpu.builder import FunctionBuilder, Register

Entries = tuple[Register, ...]
"""One vector of entries: a register for each word of the key, the most significant first."""


def is_less(out: FunctionBuilder, a: Entries, b: Entries) -> Register:
    """Words are compared as signed integers."""
    less = out.binary("icmp slt", a[-1], b[-1])
    for x, y in zip(a[-2::-1], b[-2::-1]):
        before, tied = (out.binary(f"icmp {how}", x, y) for how in ("slt", "eq"))
        less = out.binary("or", before, out.binary("and", tied, less))
    return less


def in_order(out: FunctionBuilder, a: Entries, b: Entries) -> tuple[Entries, Entries]:
    """The lesser and the greater entry of each lane."""
    less = is_less(out, a, b)
    low, high = (tuple(out.select(less, x, y) for x, y in zip(*xs)) for xs in ((a, b), (b, a)))
    return low, high


def shuffle(out: FunctionBuilder, a: Entries, b: Entries, sources: Iterable[int]) -> Entries:
    """Lanes of b are numbered after those of a."""
    sources = list(sources)
    if sources == list(range(a[0].width)):
        return a
    return tuple(out.shuffle(x, sources, y) for x, y in zip(a, b))


class _RegisterBlock:
    """Entries in registers. Some bits of an entry's position choose its lane, the rest a register.

    Entries that differ in a register bit are compared without a shuffle, so each step first moves
    its own bit out of the lanes.
    """

    def __init__(self, out: FunctionBuilder, vectors: Sequence[Entries], lane_bits: range) -> None:
        self.out, self.lanes, self.lane_bits = out, vectors[0][0].width, list(lane_bits)
        self.size = len(vectors) * self.lanes
        self.registers = dict(zip(self._first_positions(lane_bits), vectors))

    def _first_positions(self, lane_bits: Sequence[int]) -> list[int]:
        in_lanes = sum(1 << bit for bit in lane_bits)
        return [position for position in range(self.size) if not position & in_lanes]

    def _positions(self, first: int, lane_bits: Sequence[int]) -> list[int]:
        positions = [first]
        for bit in lane_bits:
            positions += [position | 1 << bit for position in positions]
        return positions

    def _arrange(self, lane_bits: list[int], mirrored: int = 0) -> None:
        """Change at most one of the lane bits, and reverse every other run of `mirrored`."""
        places = {
            position: (first, lane)
            for first in self.registers
            for lane, position in enumerate(self._positions(first, self.lane_bits))
        }
        arranged = {}
        for first in self._first_positions(lane_bits):
            flip = mirrored - 1 if first & mirrored else 0
            wanted = [places[position ^ flip] for position in self._positions(first, lane_bits)]
            pair = list(dict.fromkeys(register for register, _ in wanted))
            lanes = (pair.index(register) * self.lanes + lane for register, lane in wanted)
            a, b = self.registers[pair[0]], self.registers[pair[-1]]
            arranged[first] = shuffle(self.out, a, b, lanes)
        self.registers, self.lane_bits = arranged, lane_bits

    def run(self, steps: Sequence[tuple[int, bool]]) -> list[Entries]:
        """Each step is a bit to compare across, and whether it starts to merge two sorted runs."""
        every_bit = range(self.size.bit_length() - 1)
        for at, (bit, starts_merge) in enumerate(steps):
            later = [step[0] for step in steps[at:]]
            in_registers = [other for other in every_bit if other not in self.lane_bits]
            idlest = max(in_registers, key=lambda b: later.index(b) if b in later else len(later))
            lane_bits = [idlest if other == bit else other for other in self.lane_bits]
            self._arrange(lane_bits, starts_merge << bit)
            for low in self._first_positions([*lane_bits, bit]):
                pair = self.registers[low], self.registers[low | 1 << bit]
                self.registers[low], self.registers[low | 1 << bit] = in_order(self.out, *pair)

        natural = list(range(len(self.lane_bits)))
        while len(missing := [bit for bit in natural if bit not in self.lane_bits]) > 1:
            highest = max(self.lane_bits)
            self._arrange([missing[0] if bit == highest else bit for bit in self.lane_bits])
        self._arrange(natural)
        return list(self.registers.values())


def sort_vectors(out: FunctionBuilder, vectors: Sequence[Entries]) -> list[Entries]:
    """Sort the entries of two, four or more vectors as one sequence."""
    levels = (len(vectors) * vectors[0][0].width).bit_length() - 1
    # Unsorted entries may be numbered in any way. This way, the first levels need no shuffles.
    block = _RegisterBlock(out, vectors, range(len(vectors).bit_length() - 1, levels))
    return block.run([(bit, bit == top) for top in range(levels) for bit in range(top, -1, -1)])


def sort_bitonic_vectors(out: FunctionBuilder, vectors: Sequence[Entries]) -> list[Entries]:
    """The same for a sequence that rises and then falls, or is a rotation of one."""
    levels = (len(vectors) * vectors[0][0].width).bit_length() - 1
    block = _RegisterBlock(out, vectors, range(vectors[0][0].width.bit_length() - 1))
    return block.run([(bit, False) for bit in reversed(range(levels))])
