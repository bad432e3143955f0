"""Loop collapsing: merges adjacent axes that every index uses as one."""

from __future__ import annotations

import itertools

from tensorweld.ir.index import ZERO, Affine, Axis, new_axis
from tensorweld.ir.kernel import Stage
from tensorweld.ir.walk import topological


def collapse(stage: Stage) -> Stage:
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
