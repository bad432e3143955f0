"""Small matrices side by side, one in each vector lane, so that scalar algorithms run on vectors.

Lanes differ only by selects, so no result depends on the rest of the batch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensorweld.backends.cpu.routines.code import Code, Variable
from tensorweld.backends.cpu.routines.values import Int, Number
from tensorweld.backends.cpu.routines.views import View, shuffled, transposed
from tensorweld.dataclass import dataclass
from tensorweld.ir.loops import padded
from tensorweld.ir.types import I32, DType

_UNROLLED = 3


@dataclass(frozen=True)
class Group:
    """The matrices of one task. Spare lanes repeat the last one, and store the same."""

    code: Code
    items: list[Int]

    @property
    def lanes(self) -> int:
        return len(self.items)

    def _runs(self, size: int) -> Iterator[tuple[Int, int]]:
        """The elements that are transposed together. The last run may overlap the one before."""
        length = min(4, self.lanes, 1 << size.bit_length() - 1)
        for start in self.code.range(0, size, length):
            yield self.code.min(start, size - length), length

    def _rows(self, batch: View, length: int) -> list[View]:
        return [replace(batch.at(item), strides=(1,), width=length) for item in self.items]

    def load(self, batch: View, *shape: int) -> View:
        own = batch.temporary(*shape, width=self.lanes)
        flat = replace(own, strides=(self.lanes,))
        for start, length in self._runs(math.prod(shape)):
            runs = [row[start] for row in self._rows(batch, length)]
            for n, x in enumerate(transposed([_joined(runs[k::length]) for k in range(length)])):
                flat[start + n] = x
        return own

    def store(self, batch: View, own: View, size: int) -> None:
        flat, out = replace(own, strides=(self.lanes,)), self.code.out
        for start, length in self._runs(size):
            squares = transposed([flat[start + n] for n in range(length)])
            for lane, row in enumerate(self._rows(batch, length)):
                run = range(lane - lane % length, lane - lane % length + length)
                row[start] = squares[lane % length].each(lambda x: out.extract_lanes(x, run))  # noqa: B023

    def store_each(self, batch: View, x: Number) -> None:
        for lane, item in enumerate(self.items):
            batch[item] = x.lane(lane)


def _joined(vectors: list[Number]) -> Number:
    if len(vectors) == 1:
        return vectors[0]
    if vectors[0].re.width == 1:
        vectors = [x.widened(2) for x in vectors]
        return _joined([shuffled(x, y, [0, 2]) for x, y in zip(vectors[::2], vectors[1::2])])
    whole = range(2 * vectors[0].re.width)
    return _joined([shuffled(x, y, whole) for x, y in zip(vectors[::2], vectors[1::2])])


def groups(code: Code, batch: int, dtype: DType, work: int, registers: int = 1) -> Iterator[Group]:
    """More `registers` hide the latency of divisions and square roots."""
    lanes = min(registers * code.machine.vector_bytes // dtype.itemsize, padded(batch), 16)
    count, code.unrolled = -(-batch // lanes), _UNROLLED
    for task in code.parallel(count, count, work):
        items = [task * lanes + lane for lane in range(lanes)]
        yield Group(code, [code.min(x, batch - 1) for x in items] if batch % lanes else items)


def note_failure(info: Variable, failed: Number, step: Int) -> None:
    """LAPACK's `info` is the first step that failed, counted from 1."""
    info.value = (failed & info.value.eq(0)).choose(step + 1, info.value)


def larger(x: Number, y: Number) -> Number:
    """Of two sizes. A NaN is kept."""
    return (x.bits > y.bits).choose(x, y)


def power_of_two_scales(size: Number, dtype: DType, exponent: int) -> tuple[Number, Number]:
    """A factor that brings a size to about 2^exponent, and its reciprocal. Both are exact.

    Both are NaN if the size is not finite.
    """
    limits = np.finfo(dtype.numpy)
    mantissa, bias = int(limits.nmant), int(limits.maxexp) - 1
    own = size.bits & (2 * bias + 1 << mantissa)
    down = own - (exponent << mantissa)
    down = (down < 1 << mantissa).choose(1 << mantissa, down)
    poison = size - size
    scales = down.like(2 * bias << mantissa) - down, down
    up, down = (x.cast("bitcast", size.re.element) + poison for x in scales)
    return up, down


def lu(group: Group, a: View, m: int, n: int) -> tuple[View, Number]:
    """In place, as `getrf`. Returns the pivots and info."""
    code, numbers = group.code, replace(a.real, dtype=I32)
    pivots, info = numbers.temporary(min(m, n), width=group.lanes), Variable(numbers.zero)
    for k in code.range(min(m, n)):
        best = Variable(a[k, k].size.bits)
        row = Variable(best.value.like(k))
        for i in code.range(k + 1, m):
            size = a[i, k].size.bits
            wins = size > best.value
            best.value, row.value = wins.choose(size, best.value), wins.choose(i, row.value)
        pivots[k] = row.value.cast("trunc", "i32") + 1
        for lane in code.range(group.lanes):
            other = row.value.lane(lane).counter
            for _ in code.when(other.ne(k)):
                for j in code.range(n):
                    a.lane(lane).swap((k, j), (other, j))
        is_zero = a[k, k].size.eq(0)
        note_failure(info, is_zero, k)
        pivot = is_zero.choose(1, a[k, k])
        inverse = pivot.reciprocal
        for i in code.range(k + 1, m):
            # A real quotient is exact where rows repeat, and so the next pivot is exactly zero.
            a[i, k] = factor = a[i, k] * inverse if pivot.im else a[i, k] / pivot
            for j in code.range(k + 1, n):
                a[i, j] = a[i, j].minus_product(factor, a[k, j])
    return pivots, info.value


def cholesky(group: Group, a: View, n: int) -> Number:
    """The lower triangle, in place, with zeros in the other. Returns info."""
    code, info = group.code, Variable(replace(a.real, dtype=I32).zero)
    for k in code.range(n):
        note_failure(info, ~(a[k, k].real > 0), k)
        a[k, k] = root = a[k, k].real.sqrt
        inverse = root.reciprocal
        for i in code.range(k + 1, n):
            a[i, k] = factor = a[i, k] * inverse
            a[k, i] = 0
            for j in code.range(k + 1, i + 1):
                a[i, j] = a[i, j].minus_product(factor, a[j, k].conj)
    for _ in code.when((failed := info.value.ne(0)).any):
        spoil(a, n, failed)
    return info.value


def spoil(lower: View, n: int, failed: Number) -> None:
    for i in lower.code.range(n):
        for j in lower.code.range(i + 1):
            lower[i, j] = failed.choose(lower[i, j] * math.nan, lower[i, j])
