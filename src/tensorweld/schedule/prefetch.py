"""Software prefetching for loads that stream through more memory than a cache holds."""

from __future__ import annotations

from collections.abc import Iterator

from tensorweld.ir import index
from tensorweld.ir.index import Axis
from tensorweld.ir.kernel import ContractionPlan, Stage
from tensorweld.ir.machine import Machine
from tensorweld.ir.scalars import Load, Substitution

WEIGHTS_AHEAD, _BUFFER_AHEAD = 8192, 2048
"""In bytes. A buffer under a dynamic bound has small pages and short rows, so it gets less."""
_LONGEST_ROW = 128


def stream_prefetches(stage: Stage, vector: Axis, width: int, machine: Machine) -> tuple[Load, ...]:
    """One for each cache line of quantized weights, or of a buffer under a dynamic bound."""
    loads, distance = stage.quantized_loads, WEIGHTS_AHEAD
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


def is_panel(stage: Stage, load: Load, columns: Axis) -> bool:
    """Whether each reduction step reads a vector that begins where the last one ended."""
    k = index.flatten(stage.reduce_axes, tuple(axis.extent for axis in stage.reduce_axes))
    start = Substitution(dict.fromkeys([*stage.reduce_axes, columns], index.ZERO))(load.offset)
    stride = load.offset.stride(columns) or 0
    return stride > 0 and load.offset is start + (k * columns.extent + columns) * stride


def panel_prefetches(stage: Stage, plan: ContractionPlan, machine: Machine) -> Iterator[Load]:
    """Some processors do not keep up with a panel that comes from L2."""
    for load in stage.operand_loads if plan.ahead else ():
        if is_panel(stage, load, plan.vector):
            size = load.dtype.itemsize
            soon = Substitution({plan.vector: index.ZERO})(load.offset) + plan.ahead // size
            lines = range(0, plan.width, machine.line_bytes // size)
            yield from (Load(load.tensor, soon + x) for x in lines)
