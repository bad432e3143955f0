"""Vectors that run across rows of a few elements, such as points or the channels of pixels.

One row fills a vector badly. Several whole rows fill several, and each access is then a run of
memory and a fixed shuffle.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tensorweld.ir import ops
from tensorweld.ir.index import Axis, Index, Within, counter, fresh_name, linear, new_axis
from tensorweld.ir.kernel import ALWAYS, Stage
from tensorweld.schedule.estimate import peeled_stride
from tensorweld.schedule.nests import peel_points
from tensorweld.schedule.plan import Plan

_LONGEST_ROW, _FEWEST_ROWS, _ROWS_AT_ONCE = 7, 32, 8


def has_short_rows(stage: Stage, plan: Plan) -> bool:
    """Whether rows are written one after another, and the plan takes them singly or transposed."""
    if stage.reductions or stage.all_bounds or len(stage.axes) < 2:
        return False
    row, column = stage.axes[-2:]
    if column.extent > _LONGEST_ROW or row.extent < _FEWEST_ROWS:
        return False
    if plan.vector is not column and not _is_uniform(stage, row, column):
        return False
    if stage.ordered or any(write.guard is not ALWAYS or write.old for write in stage.writes):
        return False
    written = {(x.offset.stride(row), x.offset.stride(column)) for x in stage.writes}
    return written == {(column.extent, 1)} and all(
        _is_one_run(x.offset, row, column) for x in stage.loads
    )


def _is_one_run(offset: Index, row: Axis, column: Axis) -> bool:
    """Whether the elements for neighbouring rows and columns lie close together."""
    in_row = linear(term for term in offset.parts[0].items() if column in term[0].symbols)
    stride = peeled_stride(offset, row)
    return stride is not None and max(abs(stride), in_row.hi - in_row.lo) <= 2 * column.extent


def _is_uniform(stage: Stage, row: Axis, column: Axis) -> bool:
    """Whether transposing spares no arithmetic: none is done once a row, or for some columns."""
    computed = [x for x in stage.nodes if isinstance(x, ops.Elementwise) and not x.dtype.is_bool]
    if all(isinstance(x, ops.Select) for x in computed):
        return True
    is_piecewise = any(isinstance(x, Within) and column in x.symbols for x in stage.nodes)
    return not is_piecewise and all(column in x.symbols for x in computed if row in x.symbols)


def across_rows(stage: Stage, plan: Plan) -> Iterator[tuple[Stage, Plan]]:
    """One part for each range of rows between the points where a pad or the like changes piece."""
    row, column = stage.axes[-2:]
    for first, end in itertools.pairwise([0, *peel_points(stage, row), row.extent]):
        rows, flat = counter(fresh_name(), end - first), new_axis((end - first) * column.extent)
        part = stage.reindex({row: rows + first}, {row: []})
        places = {rows: flat // column.extent} if end - first > 1 else {}
        part = part.reindex({**places, column: flat % column.extent}, {column: [flat]})
        step = min(min(plan.lanes, _ROWS_AT_ONCE) * column.extent, flat.extent)
        yield part, Plan(part.axes, flat, plan.lanes, {flat: step}, False, plan.cycles)
