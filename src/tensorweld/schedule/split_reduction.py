"""Splits a reduction, as Halide's `rfactor` does: partial results, and then their merge."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tensorweld.ir import index
from tensorweld.ir.index import Axis
from tensorweld.ir.kernel import UNTUNED, Stage, Write
from tensorweld.ir.scalars import Load, Tensor


def split_reduction(stage: Stage, tiling: Sequence[tuple[Axis, int]]) -> tuple[Stage, Stage]:
    """A stage that leaves a partial result for each tile, and one that combines those."""
    tiles = [axis // extent for axis, extent in tiling]
    shape = *(tile.hi + 1 for tile in tiles), *(axis.extent for axis in stage.axes)
    offset = index.flatten([*tiles, *stage.axes], shape)
    each_tile = index.new_axis(math.prod(shape[: len(tiles)]))
    again = index.flatten([each_tile, *stage.axes], (each_tile.extent, *shape[len(tiles) :]))
    writes, partial, final = [], [], []
    for reduction in stage.reductions:
        assert reduction.neutral is not None
        tensors = [Tensor(shape, acc.dtype, stage.location) for acc in reduction.accumulators]
        writes += [Write(x, offset, acc) for x, acc in zip(tensors, reduction.accumulators)]
        partial.append(replace(reduction, inits=reduction.neutral))
        final.append(reduction.merging(Load(tensor, again) for tensor in tensors))
    first = replace(stage, writes=tuple(writes), reductions=tuple(partial))
    merge = replace(stage, reduce_axes=(each_tile,), reductions=tuple(final), summand_bounds=())
    return first, replace(merge, plan=None, knobs=UNTUNED)
