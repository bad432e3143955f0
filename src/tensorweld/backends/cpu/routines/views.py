"""Strided views of a routine's buffers and scratch. Complex numbers have a plane for each part."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorweld.backends.cpu.access import MemRef
from tensorweld.backends.cpu.builder import Register, from_bits, memory_type
from tensorweld.backends.cpu.routines.code import SCRATCH, Code
from tensorweld.backends.cpu.routines.values import Int, Number, Operand
from tensorweld.dataclass import dataclass
from tensorweld.ir.types import DType, Shape, row_major_strides

_SQUARE = 4
"""The side of the blocks in which matrices are copied."""


@dataclass(frozen=True)
class View:
    """Indexing it loads or stores `width` elements, which lie `step` apart."""

    code: Code
    dtype: DType
    planes: tuple[tuple[Register, int], ...]
    """A pointer and an offset from it."""
    strides: Shape
    offset: Int = 0
    width: int = 1
    step: int = 1
    is_conjugated: bool = False

    @staticmethod
    def of(code: Code, pointers: Sequence[Register], dtype: DType, *shape: int) -> View:
        return View(code, dtype, tuple((x, 0) for x in pointers), row_major_strides(shape))

    def temporary(self, *shape: int, width: int = 1, within: View | None = None) -> View:
        """An array of vectors of this type, in scratch or else at the start of another view."""
        size = math.prod(shape) * width
        if within:
            pointer, first = within.planes[0]
        else:
            nbytes = len(self.planes) * size * self.dtype.itemsize
            pointer, first = SCRATCH, self.code.allocate(nbytes) // self.dtype.itemsize
        planes = tuple((pointer, first + n * size) for n in range(len(self.planes)))
        strides = row_major_strides((*shape, width))[:-1]
        return View(self.code, self.dtype, planes, strides, within.offset if within else 0, width)

    @property
    def real(self) -> View:
        return replace(self, planes=self.planes[:1])

    @property
    def zero(self) -> Number:
        zero = from_bits(bytes(self.dtype.itemsize), self.dtype)
        return Number(self.code, *[zero] * len(self.planes)).widened(self.width)

    @property
    def T(self) -> View:
        return replace(self, strides=self.strides[::-1])

    @property
    def conj(self) -> View:
        return replace(self, is_conjugated=not self.is_conjugated)

    def shifted(self, *at: Int) -> View:
        offset = self.offset
        for i, stride in zip(at, self.strides):
            offset = offset + i * stride
        return replace(self, offset=offset)

    def at(self, *at: Int) -> View:
        """The part with these leading coordinates."""
        return replace(self.shifted(*at), strides=self.strides[len(at) :])

    def reversed(self, axis: int, extent: int) -> View:
        strides = tuple(-x if n == axis else x for n, x in enumerate(self.strides))
        return replace(self.shifted(*[0] * axis, extent - 1), strides=strides)

    def vectors(self, width: int, axis: int = -1) -> View:
        """With accesses that run along an axis."""
        return replace(self, width=width, step=self.strides[axis])

    def lane(self, number: Int) -> View:
        return replace(self, offset=self.offset + number * self.step, width=1)

    def _memory(self, at: Int | tuple[Int, ...]) -> Iterator[tuple[MemRef, list[int]]]:
        code, element = self.code, memory_type(self.dtype)
        offset = self.shifted(*(at if isinstance(at, tuple) else [at])).offset
        for pointer, first in self.planes:
            if isinstance(offset, int):
                first += offset
            else:
                key = pointer, code.register(offset.variable_part)
                pointer = code.once(key, lambda: code.out.address(key[0], element, key[1]))  # noqa: B023
                first += offset.constant
            lanes = [first + n * self.step for n in range(self.width)]
            yield MemRef(code.out, pointer, self.dtype), lanes

    def __getitem__(self, at: Int | tuple[Int, ...]) -> Number:
        x = Number(self.code, *(memory.load(lanes) for memory, lanes in self._memory(at)))
        return x.conj if self.is_conjugated else x

    def __setitem__(self, at: Int | tuple[Int, ...], value: Operand) -> None:
        x = self.zero.like(value).widened(self.width)
        x = x.conj if self.is_conjugated else x
        for (memory, lanes), part in zip(self._memory(at), (x.re, x.imag.re)):
            memory.store(lanes, part)

    def swap(self, first: tuple[Int, ...], second: tuple[Int, ...]) -> None:
        self[first], self[second] = self[second], self[first]


def shuffled(x: Number, y: Number, positions: Sequence[int]) -> Number:
    return Number(x.code, *(x.code.out.shuffle(a, positions, b) for a, b in zip(x.parts, y.parts)))


def transposed(rows: Sequence[Number]) -> list[Number]:
    """Each square of these vectors. A round exchanges one bit of the row and of the lane."""
    rows, width = list(rows), rows[0].re.width
    for bit in (1 << at for at in range(len(rows).bit_length() - 1)):
        lower = [width + lane - bit if lane & bit else lane for lane in range(width)]
        upper = [lane + bit for lane in lower]
        for at in (row for row in range(len(rows)) if not row & bit):
            x, y = rows[at], rows[at + bit]
            rows[at], rows[at + bit] = shuffled(x, y, lower), shuffled(x, y, upper)
    return rows


def copy(target: View, source: View, rows: Int, columns: Int) -> None:
    """Of a matrix, whichever way each side runs. The inner loop is over `columns`."""
    code = target.code
    into, out_of = (int(abs(x.strides[1]) == 1) for x in (target, source))
    whole_rows, whole_columns = (n // _SQUARE * _SQUARE for n in (rows, columns))

    def places(axis: int, i: Int, j: Int) -> list[tuple[Int, Int]]:
        return [(i + n, j) if axis else (i, j + n) for n in range(_SQUARE)]

    for i in code.range(0, whole_rows, _SQUARE):
        for j in code.range(0, whole_columns, _SQUARE):
            block = [source.vectors(_SQUARE, out_of)[at] for at in places(out_of, i, j)]
            for at, x in zip(places(into, i, j), block if into == out_of else transposed(block)):
                target.vectors(_SQUARE, into)[at] = x
    for j in code.range(whole_columns, columns):
        for i in code.range(whole_rows):
            target[i, j] = source[i, j]
    for i in code.range(whole_rows, rows):
        for j in code.range(columns):
            target[i, j] = source[i, j]


def clear(a: View, rows: Int, columns: Int) -> None:
    if a.strides[1] != 1:
        a, rows, columns = a.T, columns, rows
    whole = columns // _SQUARE * _SQUARE
    for i in a.code.range(rows):
        for j in a.code.range(0, whole, _SQUARE):
            a.vectors(_SQUARE)[i, j] = 0
        for j in a.code.range(whole, columns):
            a[i, j] = 0
