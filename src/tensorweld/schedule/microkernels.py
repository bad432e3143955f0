"""Microkernels: a contraction's innermost loops, as functions with run-time trip counts.

One sums a block of the reduction for one register tile. It knows only the tile's shape and the
element types, so layers of every size call the same few, and each has its epilogue just once.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tensorweld.ir import index
from tensorweld.ir.index import ZERO, Axis, Index
from tensorweld.ir.kernel import Reduction
from tensorweld.ir.loops import (
    Carry,
    Element,
    Fence,
    For,
    If,
    Microkernel,
    Prefetch,
    Product,
    Scope,
    Statement,
    Store,
    lanes,
)
from tensorweld.ir.node import Value
from tensorweld.ir.scalars import Load, Substitution, Tensor, Variable, loads_in, new_variable
from tensorweld.ir.types import I8, DType

_UNBOUNDED = 1 << 40
STEP = Axis("the offset of a step", _UNBOUNDED)
"""In a `Signature`, where an operand is read in the current step."""


class Operand(NamedTuple):
    dtype: DType
    stride: int | None
    """Between steps of the innermost loop. None if it is given at run time."""
    is_shared: bool
    """Whether all rows read the same, through one pointer."""
    ahead: tuple[int, ...] = ()
    """The offsets that each trip prefetches, from where it reads."""


class Signature(NamedTuple):
    """Whatever a microkernel's code depends on.

    Its pointers are the accumulators, each operand's, and one to prefetch through. Its sizes are
    the accumulators' pitch, the distance between their reductions, the number of the block, each
    loop's trips, and each loop's stride for every operand and for the prefetches.
    """

    reductions: tuple[Reduction, ...]
    """Their summands load from `placeholder(n)` for operand n."""
    operands: tuple[Operand, ...]
    rows: int
    width: int
    loops: int
    unroll: int
    has_remainder: bool
    """If so, a last size says how many single steps follow the unrolled ones."""
    fetches: int
    """Cache lines of the next panel that each trip prefetches."""
    line_bytes: int


@functools.cache
def placeholder(name: object, dtype: DType) -> Tensor:
    return Tensor((_UNBOUNDED,), dtype)


@functools.lru_cache(maxsize=256)
def microkernel(signature: Signature) -> Microkernel:
    return _Builder(signature).build()


class _Builder:
    def __init__(self, signature: Signature) -> None:
        self._signature, self._sizes = signature, list[Axis]()
        self._pitch, self._between, self._block = (self._size() for _ in range(3))
        self._trips = [self._size() + 1 for _ in range(signature.loops)]
        self._strides = [
            [self._size() if is_given else None for is_given in given]
            for given in given_strides(signature)
        ]
        self._rest = self._size() if signature.has_remainder else None
        self._pointers = [
            [placeholder((n, row), x.dtype) for row in range(1 if x.is_shared else signature.rows)]
            for n, x in enumerate(signature.operands)
        ]
        self._ahead = placeholder("ahead", I8)

    def _size(self) -> Axis:
        self._sizes.append(index.new_axis(_UNBOUNDED))
        return self._sizes[-1]

    def build(self) -> Microkernel:
        signature = self._signature
        zeros = [r.inits[0] for _ in range(signature.rows) for r in signature.reductions]
        body, sums = self._nest([ZERO] * len(self._strides), 0, zeros)
        tile, count = placeholder("sums", zeros[0].dtype), len(signature.reductions)
        places = [
            self._pitch * (n // count) + self._between * (n % count) + lanes(signature.width)
            for n in range(len(sums))
        ]
        first = (Element(tile, at, x) for at, x in zip(places, sums))
        later = (Element(tile, at, Load(tile, at) + x) for at, x in zip(places, sums))
        is_first = index.within(self._block, 0, 0)
        body.append(If(is_first, [Store(tuple(first))]))
        body.append(If(~is_first, [Scope([Store((element,)) for element in later])]))
        pointers = tile, *(x for rows in self._pointers for x in rows)
        return Microkernel((*pointers, *[self._ahead][: signature.fetches]), (*self._sizes,), body)

    def _nest(
        self, offsets: Sequence[Index], level: int, sums: Sequence[Value]
    ) -> tuple[list[Statement], Sequence[Value]]:
        signature, trips = self._signature, self._trips[level]
        if level + 1 < signature.loops:
            each, inside = index.new_axis(trips.hi), self._variables(sums)
            moved = [x + self._scaled(each, n, level) for n, x in enumerate(offsets)]
            return self._loop(each, trips, sums, inside, *self._nest(moved, level + 1, inside))
        each, inside = index.new_axis(trips.hi), self._variables(sums)
        ahead, following = self._prefetches(offsets, each), list[Value](inside)
        for copy in range(signature.unroll):
            if copy:  # or LLVM loads for all the copies first, and spills
                ahead.append(Fence(tuple(following)))
            following = self._step(offsets, each * signature.unroll + copy, following)
        statements, sums = self._loop(each, trips, sums, inside, ahead, following)
        if self._rest:
            each, inside = index.new_axis(signature.unroll), self._variables(sums)
            following = self._step(offsets, trips * signature.unroll + each, inside)
            more, sums = self._loop(each, self._rest, sums, inside, [], following)
            statements += more
        return statements, sums

    def _scaled(self, count: Index, operand: int, level: int) -> Index:
        if stride := self._strides[operand][level]:
            return Product(count, stride)
        return count * self._signature.operands[operand].stride

    def _prefetches(self, offsets: Sequence[Index], trip: Index) -> list[Statement]:
        signature, found = self._signature, list[Statement]()
        for n, operand in enumerate(signature.operands):
            here = offsets[n] + self._scaled(trip * signature.unroll, n, -1)
            found += (Prefetch(self._pointers[n][0], here + x) for x in operand.ahead)
        for line in range(signature.fetches):
            here = offsets[-1] + self._scaled(trip, -1, -1)
            found.append(Prefetch(self._ahead, here + line * signature.line_bytes, level=2))
        return found

    def _step(self, offsets: Sequence[Index], step: Index, sums: Sequence[Value]) -> list[Value]:
        signature, following = self._signature, list[Value]()
        numbers = {placeholder(n, x.dtype): n for n, x in enumerate(signature.operands)}
        loads = loads_in(r.summands[0] for r in signature.reductions)
        for row in range(signature.rows):
            moved = {}
            for load in loads:
                pointers = self._pointers[n := numbers[load.tensor]]
                offset = load.offset - STEP + offsets[n] + self._scaled(step, n, -1)
                moved[load] = Load(pointers[row % len(pointers)], offset)
            at = Substitution(moved)
            for r in signature.reductions:
                following += r.combine([sums[len(following)]], [at(r.summands[0])])
        return following

    def _variables(self, sums: Sequence[Value]) -> list[Variable]:
        return [new_variable(x.dtype, [lanes(self._signature.width)]) for x in sums]

    def _loop(
        self,
        each: Axis,
        trips: Index,
        inits: Sequence[Value],
        inside: Sequence[Variable],
        body: list[Statement],
        following: Sequence[Value],
    ) -> tuple[list[Statement], Sequence[Value]]:
        after = self._variables(inits)
        carries = tuple(map(Carry, inside, inits, following, after))
        return [For(each, body, carries, trips)], after


def given_strides(signature: Signature) -> list[list[bool]]:
    """For each operand, and then for the prefetches: which loops' strides are among the sizes."""
    outer = [True] * (signature.loops - 1)
    given = [[*outer, operand.stride is None] for operand in signature.operands]
    return [*given, *[[*outer, True]][: signature.fetches]]
