"""Prefetching for the loads that pass once through more memory than any cache holds."""

from __future__ import annotations

from tensorweld.ir.index import Axis
from tensorweld.ir.kernel import Stage
from tensorweld.ir.scalars import Load

_STREAMED_FROM_BYTES = 1 << 16
_BYTES_AHEAD = 4096
_CACHE_LINE = 64


def read_ahead(stage: Stage, vector: Axis, width: int) -> tuple[Load, ...]:
    """Places in quantized weights or a cache that later trips will read, one for each line."""
    cached = (x for x in stage.loads if x.tensor.base and x.symbols.intersection(stage.live_axes))
    ahead: dict[object, Load] = {}
    for load in (*stage.columns, *cached):
        size = load.dtype.itemsize
        if load.offset.stride(vector) == 1 and load.tensor.nbytes >= _STREAMED_FROM_BYTES:
            for start in range(0, width * size, _CACHE_LINE):
                line = (load.offset.parts[1] * size + start) // _CACHE_LINE
                later = load.offset + (_BYTES_AHEAD + start) // size
                ahead.setdefault((load.tensor, line), Load(load.tensor, later))
    return tuple(ahead.values())
