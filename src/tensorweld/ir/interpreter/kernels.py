"""Runs a kernel task by task, each on its tile of the fused axes."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from tensorweld.ir.interpreter.buffers import Buffer, SharedBuffer, TileBuffer, TiledDimension
from tensorweld.ir.interpreter.expressions import Box, Memory
from tensorweld.ir.interpreter.stages import run_stage
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Kernel


def with_some_tiles(kernel: Kernel) -> Kernel:
    """Fusion claims that any tiles will do, so a kernel that has none yet is run in halves.

    A reduction axis stays whole: tiling it takes a second kernel, for the partial results.
    """
    if kernel.tile or len(kernel.stages) == 1:
        return kernel
    extents, tile = kernel.extents, []
    for axes, extent in zip(kernel.fused_axes, extents):
        is_reduced = any(axis in stage.reduce_axes for axis, stage in zip(axes, kernel.stages))
        tile.append(extent if is_reduced else -(-extent // 2))
    scratch = {x: x.size // math.prod(extents) * math.prod(tile) for x in kernel.scratch}
    return replace(kernel, tile=tuple(tile), scratch=scratch)


def run_kernel(kernel: Kernel, memory: Memory) -> None:
    updated = (write.tensor for stage in kernel.stages for write in stage.writes if write.old)
    contended = {*kernel.uses, *updated}.intersection(kernel.writes) if kernel.tile_counts else ()
    shared = {tensor: SharedBuffer(memory(tensor)) for tensor in contended}
    local: dict[Tensor, Buffer] = dict(shared)
    tiles: list[Box | None] = [None] * len(kernel.stages)
    for task, numbers in enumerate(itertools.product(*map(range, kernel.tile_counts.values()))):
        for buffer in shared.values():
            buffer.task = task
        # A stage that lacks some of the tiled axes runs only when its own tile changes.
        number_of, before = dict(zip(kernel.tile_counts, numbers)), tiles
        tiles = [_tile(kernel, position, number_of) for position in range(len(tiles))]
        for tensor in kernel.scratch:
            if (tile := tiles[kernel.writer_of[tensor]]) != before[kernel.writer_of[tensor]]:
                local[tensor] = _scratch(kernel, tensor, tile or {})
        for stage, tile, previous in zip(kernel.stages, tiles, before):
            if tile != previous:
                run_stage(stage, tile or {}, lambda tensor: local.get(tensor) or memory(tensor))


def _tile(kernel: Kernel, position: int, number_of: dict[int, int]) -> Box:
    tile = {}
    for at in kernel.tiled_axes_of(position):
        axis, size = kernel.fused_axes[at][position], kernel.tile[at]
        tile[axis] = range(axis.extent)[number_of[at] * size :][:size]
    return tile


def _scratch(kernel: Kernel, tensor: Tensor, tile: Box) -> TileBuffer:
    position = kernel.writer_of[tensor]
    offset = next(x.offset for x in kernel.stages[position].writes if x.tensor is tensor)
    sizes = (kernel.tile[at] for at in kernel.tiled_axes_of(position))
    dimensions = [
        TiledDimension(offset.stride(axis) or 0, axis.extent, span.start, size)
        for (axis, span), size in zip(tile.items(), sizes)
    ]
    return TileBuffer(tensor, kernel.scratch[tensor], dimensions)
