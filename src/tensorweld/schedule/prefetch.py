"""Software prefetching for loads that stream through more memory than a cache holds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from tensorweld.ir import index
from tensorweld.ir.index import Axis, Index
from tensorweld.ir.kernel import Stage
from tensorweld.ir.loops import Product, divide
from tensorweld.ir.machine import Machine
from tensorweld.ir.scalars import Load, Substitution

_WEIGHTS_AHEAD, _BUFFER_AHEAD = 8192, 2048
"""In bytes. A buffer under a dynamic bound has small pages and short rows, so it gets less."""
_PANEL_AHEAD, _WIDEST_PANEL = 2048, 256
_LONGEST_ROW = 128
TILE_ROWS = Axis("rows in the tile", 1 << 10)
"""In a prefetch, it stands for the height of the register tile that makes it."""


def stream_prefetches(stage: Stage, vector: Axis, width: int, machine: Machine) -> tuple[Load, ...]:
    """One for each cache line of quantized weights, or of a buffer under a dynamic bound."""
    loads, distance = stage.quantized_loads, _WEIGHTS_AHEAD
    if stage.dynamic_axes and not loads:
        loads = [x for x in stage.loads if x.tensor.base and x.symbols & {*stage.dynamic_axes}]
        distance = _BUFFER_AHEAD
        if vector not in stage.dynamic_axes:
            width = min(vector.extent, _LONGEST_ROW)  # one pass fetches whole rows for the next
    ahead: dict[object, Load] = {}
    distance = stage.knobs.ahead or distance
    for load in loads if distance > 0 else ():
        size = load.dtype.itemsize
        if load.offset.stride(vector) == 1 and load.tensor.nbytes >= 2 * machine.cache_bytes(1):
            for start in range(0, width * size, machine.line_bytes):
                line = (load.offset.parts[1] * size + start) // machine.line_bytes
                later = Load(load.tensor, load.offset + (distance + start) // size)
                ahead.setdefault((load.tensor, line), later)
    return tuple(ahead.values())


def panel_prefetches(
    stage: Stage, columns: Axis, row_steps: Mapping[Axis, int], machine: Machine
) -> Iterator[Load]:
    """For each reduction step of a contraction: later steps, and a share of the next panel.

    Some processors do not keep up with a panel that comes from L2. And a model's weights
    do not stay in cache between calls: unaided, the first rows would wait for a panel to come from
    memory, and memory would be idle during all the others.
    """
    k = index.flatten(stage.reduce_axes, tuple(axis.extent for axis in stage.reduce_axes))
    counts = tuple(-(-stage.typical([axis]) // step) for axis, step in row_steps.items())
    number = index.flatten([axis // step for axis, step in row_steps.items()], counts)
    width, passes = columns.extent, math.prod(counts)
    panel, share = stage.reduction_size * width, -(-width // passes)
    for load in stage.loads:
        size, line = load.dtype.itemsize, machine.line_bytes // load.dtype.itemsize
        start = Substitution(dict.fromkeys([*stage.reduce_axes, columns], index.ZERO))(load.offset)
        if load.offset is not start + k * width + columns:
            continue
        if row_steps and panel * size >= machine.cache_bytes(1) and width * size <= _WIDEST_PANEL:
            soon = start + k * width + _PANEL_AHEAD // size
            yield from (Load(load.tensor, soon + x) for x in range(0, width, line))
        if load.tensor.is_constant and load.tensor.nbytes >= 2 * machine.cache_bytes(1):
            if len(row_steps) == 1 and not row_steps.keys().isdisjoint(stage.dynamic_axes):
                start += panel + _dynamic_share(stage, k, width, next(iter(row_steps)))
                yield from (Load(load.tensor, start + x) for x in range(0, -(-width // 2), line))
                continue
            start += panel if passes > 1 else _WEIGHTS_AHEAD // size
            start += number * -(-panel // passes) + k * share
            yield from (Load(load.tensor, start + x) for x in range(0, share, line))


def _dynamic_share(stage: Stage, k: Index, width: int, row: Axis) -> Index:
    """Where in the next panel to fetch, so that however many rows there are, they cover it."""
    rows = index.clip(stage.count(row), 1, row.extent)
    per_row = divide(index.const(stage.reduction_size * width), rows)[0]
    share = index.clip(divide(TILE_ROWS * width + rows - 1, rows)[0], 0, width)
    return Product(row, per_row) + Product(k, share)
