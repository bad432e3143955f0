"""Gram matrices. Each task packs a slab's rows, a block at a time, and fills the lower tiles."""

from __future__ import annotations

from tensorweld.backends.cpu.routines.code import Code, Variable
from tensorweld.backends.cpu.routines.dispatch import Buffers, emits
from tensorweld.backends.cpu.routines.panels import Panels, Tile
from tensorweld.backends.cpu.routines.values import Int
from tensorweld.backends.cpu.routines.views import View, clear, copy
from tensorweld.ir import ops

_DEPTH = 128


@emits
def _partial_grams(op: ops.PartialGrams, code: Code, buffers: Buffers) -> None:
    (x, result), (count, n, _) = buffers.split(1, 1), op.types[0].shape
    x, tile = x.T if op.axis else x, Tile.of(x, n)
    width, side = tile.width, tile.padded(n)
    for task in code.serial_tasks(count, op.slab * n * n // tile.lanes // 2):
        packed, total = Panels.of(x, tile, _DEPTH, n, None), x.temporary(side, side)
        clear(total, side, side)
        clear(packed.view.at(packed.count - 1), _DEPTH, width)
        first = op.first + task * op.slab
        stop = code.min(first + op.slab, op.x.shape[op.axis])
        for start in code.range(first, stop, _DEPTH):
            depth = code.min(stop - start, _DEPTH)
            for p in code.range(packed.count):
                copy(packed.view.at(p), x.shifted(start, p * width), depth, packed.real_columns(p))
            _add_lower_tiles(total, packed, depth)
            code.safepoint()
        for p in code.range(packed.count):
            at, columns = p * width, packed.real_columns(p)
            lower, own = total.shifted(at, at), result.at(task).shifted(at, at)
            copy(own, lower, n - at, columns)
            copy(own.shifted(0, width), lower.shifted(width).T, columns, n - at - columns)


def _add_lower_tiles(total: View, packed: Panels, depth: Int) -> None:
    code, tile = packed.code, packed.tile
    for p in code.range(packed.count):
        panel = packed.view.at(p).vectors(tile.lanes)
        for i in code.range(p * tile.width, packed.columns, tile.rows):
            sums = {(r, j): Variable(panel.zero) for r in range(tile.rows) for j in tile.starts}
            factors = packed.from_column(i)
            for k in code.range(depth):
                known = {j: panel[k, j] for j in tile.starts}
                for r in range(tile.rows):
                    factor = factors[k, r]
                    for j in tile.starts:
                        sums[r, j].value = sums[r, j].value.plus_product(factor, known[j])
            for at, each in sums.items():
                total.shifted(i, p * tile.width).vectors(tile.lanes)[at] += each.value
