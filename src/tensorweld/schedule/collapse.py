"""Loop collapsing: merges axes that every index uses as one, and a contraction's dynamic rows."""

from __future__ import annotations

import itertools
from dataclasses import replace

from tensorweld.ir.index import ZERO, Affine, Axis, clip, new_axis, within
from tensorweld.ir.kernel import ALWAYS, Stage
from tensorweld.ir.loops import divide
from tensorweld.ir.scalars import multiply
from tensorweld.ir.walk import topological

_WHOLE_VECTORS = 16
_WORTH_A_DIVISION = 128
_ENOUGH_ROWS = 8


def collapse(stage: Stage) -> Stage:
    stage = _collapsed(stage)
    if len(stage.axes) < 2 or stage.reductions or stage.axes[-1].extent % _WHOLE_VECTORS == 0:
        return stage
    # A bound on rows that fill vectors badly is one on their elements too.
    row, column = stage.axes[-2:]
    if row not in stage.dynamic_axes or column in stage.dynamic_axes:
        return stage
    bounds = tuple(
        (x + 1) * column.extent - 1 - column if x.stride(row) == -1 else x for x in stage.bounds
    )
    merged = _collapsed(replace(stage, bounds=bounds))
    return merged if len(merged.axes) < len(stage.axes) else stage


def _collapsed(stage: Stage) -> Stage:
    if stage.is_scan or (len(stage.axes) < 2 and len(stage.reduce_axes) < 2):
        return stage
    nodes = stage.nodes + topological(stage.all_bounds)
    sums = [node.parts[0] for node in nodes if isinstance(node, Affine)]
    bare = {x for node in nodes if not isinstance(node, Affine) for x in node.operands}
    bare.update(write.offset for write in stage.writes)

    def is_one(outer: Axis, inner: Axis) -> bool:
        if outer in bare or inner in bare or (outer in stage.ordered) != (inner in stage.ordered):
            return False
        return all(terms.get(outer, 0) == terms.get(inner, 0) * inner.extent for terms in sums)

    merged: dict[Axis, Axis] = {}
    dropped: list[Axis] = []
    for axes in (stage.axes, stage.reduce_axes):
        for outer, inner in itertools.pairwise(axes):
            if is_one(outer, inner):
                merged[inner] = new_axis(merged.pop(outer, outer).extent * inner.extent)
                dropped.append(outer)
    if not merged:
        return stage
    replacements = {**dict.fromkeys(dropped, ZERO), **merged}
    return stage.reindex(replacements, {axis: [new] for axis, new in replacements.items()})


def coalesce_rows(stage: Stage) -> Stage:
    """One dense axis for two dynamic ones, such as batch and length, to fill register tiles.

    Each row finds its place by a division, outside the reduction loop.
    """
    if not stage.is_contraction or stage.reduction_size < _WORTH_A_DIVISION:
        return stage
    factors = [x for pair in stage.operands for x in pair]
    rows = [
        axis
        for axis in stage.axes
        if axis in stage.dynamic_axes
        and axis not in stage.weight_axes
        and all(w.offset.stride(axis) != 1 and w.guard is ALWAYS for w in stage.writes)
        and all(
            len(x.symbols & {*stage.all_axes}) == 1 for x in stage.all_bounds if axis in x.symbols
        )
    ]
    if len(rows) < 2 or stage.count(rows[-1]).lo >= _ENOUGH_ROWS:
        return stage
    outer, inner = rows[-2:]
    if any((outer in x.symbols) != (inner in x.symbols) for x in factors):
        return stage
    row, length = new_axis(outer.extent * inner.extent), stage.count(inner)
    last = stage.count(outer) - 1
    bound = multiply(last + 1, length) - 1 - row
    quotient, remainder = divide(row, clip(length, 1, inner.extent))
    others = tuple(x for x in stage.bounds if x.symbols.isdisjoint([outer, inner]))
    places = {outer: clip(quotient, 0, outer.hi), inner: remainder}
    stage = replace(stage, bounds=others, plan=None).reindex(places, {outer: [], inner: [row]})
    # A tile that overruns the bound repeats rows, which an update in place must not see.
    exists = within(last - quotient, 0, outer.hi)
    writes = tuple(replace(write, guard=exists) for write in stage.writes)
    return replace(stage, writes=writes, bounds=(*stage.bounds, bound))
