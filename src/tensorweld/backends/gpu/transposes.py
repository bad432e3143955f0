"""A stage that reads along one axis and writes along another transposes tiles in local memory."""

from __future__ import annotations

from tensorweld.backends.gpu.access import Point, fastest_last, main_access, point_at, step_along
from tensorweld.backends.gpu.code import KernelBuilder
from tensorweld.backends.gpu.grid import Grid, ceil_div
from tensorweld.backends.gpu.stages import write_point
from tensorweld.ir import index
from tensorweld.ir.index import Axis, Index, volume, within
from tensorweld.ir.kernel import Stage
from tensorweld.ir.loops import Element
from tensorweld.ir.node import Value
from tensorweld.ir.scalars import Load, Substitution

SIDE = 32
_PITCH = SIDE + 1  # so that reading a column has no bank conflicts


def transposed_axes(stage: Stage) -> tuple[Axis, Axis, list[Load]] | None:
    """The axis along which it writes, another along which it reads, and the loads that do so."""
    axes = fastest_last(stage.axes, main_access(stage)[1])
    if len(axes) < 2 or 2 * axes[-1].extent < SIDE or stage.bounds:
        return None
    written = axes.pop()
    far = [x for x in stage.loads if (x.offset.stride(written) or 0) >= SIDE // 2]
    for read in (axis for axis in reversed(axes) if 2 * axis.extent >= SIDE):
        if loads := [x for x in far if step_along(x.offset, read) == 1]:
            return written, read, loads
    return None


def tile_bytes(loads: list[Load]) -> int:
    return sum(SIDE * _PITCH * load.dtype.itemsize for load in loads)


def emit_transpose(code: KernelBuilder, grid: Grid) -> None:
    (stage,) = grid.stages
    found = transposed_axes(stage)
    assert found
    written, read, loads = found
    others = [axis for axis in stage.axes if axis not in (written, read)]
    counts = volume(others), ceil_div(read.extent, SIDE), ceil_div(written.extent, SIDE)
    group = code.workgroup(counts[0] * counts[1] * counts[2])
    rest, *corner = index.unflatten(group, counts)
    squares = {load: code.local(load.dtype, SIDE * _PITCH) for load in loads}

    def locate(row: Index, column: Index) -> tuple[Point, list[Value]]:
        places = {read: corner[0] * SIDE + row, written: corner[1] * SIDE + column}
        point: Point = {axis: code.below(place, axis.extent) for axis, place in places.items()}
        guards = [within(place, 0, axis.extent - 1) for axis, place in places.items()]
        return point | point_at(others, rest), guards

    with code.loop(SIDE * SIDE, code.thread, code.threads, unroll=4) as n:
        (point, guards), place = locate(n % SIDE, n // SIDE), n % SIDE * _PITCH + n // SIDE
        with code.when(*guards):
            at = Substitution(point)
            code.store([Element(square, place, at(load)) for load, square in squares.items()])
    code.barrier()
    with code.loop(SIDE * SIDE, code.thread, code.threads) as n:
        (point, guards), place = locate(n // SIDE, n % SIDE), n // SIDE * _PITCH + n % SIDE
        with code.when(*guards):
            turned: Point = {load: code.read(square, place) for load, square in squares.items()}
            write_point(code, stage, point | turned)
