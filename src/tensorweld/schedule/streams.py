"""Prefetching for the loads that pass once through more memory than any cache holds."""

from __future__ import annotations

from tensorweld.ir.index import Axis
from tensorweld.ir.kernel import Stage
from tensorweld.ir.scalars import Load

_STREAMED_FROM_BYTES = 1 << 16
_WEIGHTS_AHEAD, _CACHE_AHEAD = 8192, 2048
"""In bytes. A cache lies in small pages and short stretches, so less of it is fetched in vain."""
_LINE = 64
_LONGEST_ROW = 128


def read_ahead(stage: Stage, vector: Axis, width: int) -> tuple[Load, ...]:
    """Places in quantized weights or a cache that later trips will read, one for each line."""
    loads, distance = stage.columns, _WEIGHTS_AHEAD
    if stage.live_axes:
        loads = [x for x in stage.loads if x.tensor.base and x.symbols & {*stage.live_axes}]
        distance = _CACHE_AHEAD
        if vector not in stage.live_axes:
            width = min(vector.extent, _LONGEST_ROW)  # one pass fetches whole rows for the next
    ahead: dict[object, Load] = {}
    distance = stage.knobs.ahead or distance
    for load in loads if distance > 0 else ():
        size = load.dtype.itemsize
        if load.offset.stride(vector) == 1 and load.tensor.nbytes >= _STREAMED_FROM_BYTES:
            for start in range(0, width * size, _LINE):
                line = (load.offset.parts[1] * size + start) // _LINE
                later = Load(load.tensor, load.offset + (distance + start) // size)
                ahead.setdefault((load.tensor, line), later)
    return tuple(ahead.values())
