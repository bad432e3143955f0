"""Panels and register tiles for a matmul with quantized weights.

A panel is one register wide whatever the number of rows, so that programs for one token and for
many read the same repacked weights.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensorweld.ir import index
from tensorweld.ir.index import Axis, axes_in, volume
from tensorweld.ir.kernel import Stage, Write
from tensorweld.ir.scalars import Load, Tensor

_ROWS_FOR_PANELS = 4
_MOST_ROWS = 8
"""Spilling accumulators costs less than unpacking again, so this holds with few registers too."""


def in_panels(stage: Stage, lanes: int, is_hoisted: bool) -> Iterator[Stage]:
    """`is_hoisted` says that the packing will be done only once."""
    columns = stage.weight_axes
    if not columns or not (is_hoisted or volume(stage.axes) >= _ROWS_FOR_PANELS * volume(columns)):
        yield stage
        return
    for part, axis in stage.peel(columns[-1], lanes):
        yield from _packed(part, axis, lanes) if isinstance(axis, Axis) else [part]


def _packed(stage: Stage, axis: Axis, lanes: int) -> Iterator[Stage]:
    """Each iteration's loads of one type are contiguous, and the next iteration's follow."""
    stage, _, inner = stage.split(axis, min(lanes, axis.extent))
    (lane,) = axes_in([inner])
    groups: dict[object, list[Load]] = defaultdict(list)
    for load in stage.quantized_loads:
        groups[load.dtype, load.symbols].append(load)
    replacements = {}
    for loads in groups.values():
        symbols, dtype = loads[0].symbols, loads[0].dtype
        outer = [x for x in stage.all_axes if x in symbols and x is not lane]
        shape = *(x.extent for x in outer), len(loads), lane.extent
        tensor, writes = Tensor(shape, dtype, stage.location), []
        # A loop copies each contiguous run, which takes far less code than a write an element.
        step = index.counter(index.fresh_name(), run := _run_length(loads))
        for position, load in enumerate(loads):
            offset = index.flatten([*outer, index.const(position), lane], shape)
            replacements[load] = Load(tensor, offset)
            if position % run == 0:
                source = Load(load.tensor, load.offset + step)
                writes.append(Write(tensor, offset + step * lane.extent, source))
        axes = axes_in([*outer, step, lane])
        yield Stage(axes, tuple(writes), is_packing=True, location=stage.location)
    yield stage.substitute(replacements)


def _run_length(loads: Sequence[Load]) -> int:
    """The loads come in runs of this many contiguous elements."""
    pairs = enumerate(itertools.pairwise(loads), 1)
    ends = (n for n, (x, y) in pairs if x.tensor is not y.tensor or x.offset + 1 is not y.offset)
    return math.gcd(len(loads), *ends)


def row_tile(stage: Stage) -> tuple[list[Axis], int]:
    """The axes along which unpacked weights are reused, and the unroll factor of the last."""
    axes = [axis for axis in stage.axes if axis not in stage.weight_axes]
    if not axes:
        return [], 1
    extent = axes[-1].extent
    trips = -(-extent // (stage.knobs.rows or _MOST_ROWS))
    return axes, -(-extent // trips)
