"""Matrices packed in panels a few vectors wide, and the register tile that eliminates in them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tensorweld.backends.cpu.builder import constant_vector
from tensorweld.backends.cpu.routines.code import Code, Variable
from tensorweld.backends.cpu.routines.values import Int, Number
from tensorweld.backends.cpu.routines.views import View, copy
from tensorweld.dataclass import dataclass

_DEPTH_BYTES = 9 << 10
"""Of each operand's panel, the part that stays in L1 while the tiles of a block of rows use it."""


class Tile(NamedTuple):
    """So many rows of so many vectors are accumulated in registers."""

    rows: int
    vectors: int
    lanes: int

    @staticmethod
    def of(a: View, columns: int) -> Tile:
        """For a matrix with so many columns: the shape that wastes least on loads and padding."""
        machine, parts = a.code.machine, len(a.planes)
        lanes = machine.vector_bytes // a.dtype.itemsize
        fitting = [
            Tile(rows, vectors, lanes)
            for rows in (2, 4, 8)
            for vectors in (1, 2, 3)
            if parts * (rows * vectors + vectors + 1) <= machine.vector_registers
            and vectors * lanes % rows == 0
        ]

        def cost(tile: Tile) -> tuple[float, int]:
            products = tile.rows * tile.vectors * parts * parts
            cycles = max(products, 8 * parts, (tile.rows + tile.vectors) * parts * 1.5)
            return cycles / products * (columns + -columns % tile.width), tile.rows

        return min(fitting, key=cost)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def starts(self) -> range:
        """The first column of each vector."""
        return range(0, self.width, self.lanes)

    def count(self, columns: int) -> int:
        return -(-columns // self.width)

    def padded(self, columns: int) -> int:
        return self.count(columns) * self.width

    def columns(self, like: Number, start: int) -> Number:
        """The numbers of a vector's columns, as integers of its width."""
        numbers = range(start, start + self.lanes)
        return Number(like.code, constant_vector(like.bits.re.element, numbers))


@dataclass(frozen=True)
class Panels:
    """The axes of `view` are the panel, the row, and the column within the panel."""

    view: View
    tile: Tile
    rows: int
    columns: int

    @staticmethod
    def of(like: View, tile: Tile, rows: int, columns: int, within: View | None) -> Panels:
        shape = tile.count(columns), tile.padded(rows), tile.width
        return Panels(like.temporary(*shape, within=within), tile, rows, columns)

    @property
    def code(self) -> Code:
        return self.view.code

    @property
    def count(self) -> int:
        return self.tile.count(self.columns)

    def after(self, within: View | None) -> View | None:
        """The rest of the workspace that these are at the start of."""
        size = len(self.view.planes) * self.count * self.view.strides[0]
        return within and replace(within, offset=within.offset + size)

    def real_columns(self, p: Int) -> Int:
        width = self.tile.width
        return self.code.min(self.columns - p * width, width) if self.columns % width else width

    def from_column(self, column: Int) -> View:
        """The rest of the panel that holds this column."""
        return self.view.at(column // self.tile.width).shifted(0, column % self.tile.width)

    def pack(self, p: Int, source: View, rows: Int | None = None, slot: Int | None = None) -> None:
        """Fill a panel, or its first rows, from a matrix. Padding is zero."""
        code, tile = self.code, self.tile
        panel = self.view.at(p if slot is None else slot)
        end = tile.padded(self.rows) if rows is None else rows
        real_rows, real_columns = code.min(end, self.rows), self.real_columns(p)
        if self.rows % tile.width or self.columns % tile.width:
            is_ragged = code.number(real_columns) < tile.width
            for i in code.range(is_ragged.choose(0, code.number(real_rows)).counter, end):
                for j in tile.starts:
                    panel.vectors(tile.lanes)[i, j] = 0
        copy(panel, source.shifted(0, p * tile.width), real_rows, real_columns)

    def unpack(
        self, p: Int, target: View, rows: Int | None = None, slot: Int | None = None
    ) -> None:
        rows = self.rows if rows is None else self.code.min(rows, self.rows)
        panel = self.view.at(p if slot is None else slot)
        copy(target.shifted(0, p * self.tile.width), panel, rows, self.real_columns(p))


Factors = Callable[[Int, Int], View]
"""The square of a matrix at this row and column. They and its side are as a tile's rows."""


def by_columns(packed: Panels) -> Factors:
    """The transpose of a packed matrix."""
    return lambda i, k: packed.from_column(i).shifted(k).T


def by_rows(packed: Panels) -> Factors:
    return lambda i, k: packed.from_column(k).shifted(i)


def eliminate(
    panel: View,
    tile: Tile,
    factors: Factors,
    rows: tuple[Int, Int],
    terms: tuple[Int, Int],
    diagonal: Callable[[Number], Number] | None,
) -> None:
    """Forward substitution: take `factors[i, k] * panel[k]` from `panel[i]`, for each term k < i.

    Rows that are themselves terms are then multiplied by `diagonal(factors[i, i])`.
    """
    code, x = panel.code, panel.vectors(tile.lanes)
    depth = _DEPTH_BYTES // (tile.width * panel.dtype.itemsize * len(panel.planes))
    depth = max(depth - depth % tile.width, tile.width)
    for start in code.range(*terms, depth):
        stop = code.min(start + depth, terms[1])
        for i in code.range(code.max(rows[0], start), rows[1], tile.rows):
            sums = [[Variable(x[i + r, j]) for j in tile.starts] for r in range(tile.rows)]
            for k in code.range(start, code.min(stop, i), tile.rows):
                square = factors(i, k)
                for term in range(tile.rows):
                    known = [x[k + term, j] for j in tile.starts]
                    for r, row in enumerate(sums):
                        _subtract(row, square[r, term], known)
            for _ in code.when(i < stop):
                square = factors(i, i)
                for r, row in enumerate(sums):
                    for term in range(r):
                        _subtract(row, square[r, term], [total.value for total in sums[term]])
                    if diagonal:
                        scale = diagonal(square[r, r])
                        for total in row:
                            total.value *= scale
            for r, row in enumerate(sums):
                for j, total in zip(tile.starts, row):
                    x[i + r, j] = total.value


def _subtract(row: list[Variable], factor: Number, known: list[Number]) -> None:
    for total, x in zip(row, known):
        total.value = total.value.minus_product(factor, x)
