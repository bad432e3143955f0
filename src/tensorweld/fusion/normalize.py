"""Normalizes a new stage: its inlined reductions become its own, and its indices affine."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.fusion.reductions import InlinedReduction
from tensorweld.ir import index
from tensorweld.ir.index import Axis, FloorDiv, Index, Mod
from tensorweld.ir.kernel import Stage, Write
from tensorweld.ir.node import Value
from tensorweld.ir.records import replace
from tensorweld.ir.scalars import Load, Tensor, Variable
from tensorweld.ir.types import DType

_MOST_REDUCTIONS = 8


def temporary(axes: Sequence[Axis], dtype: DType, stage: Stage) -> tuple[Tensor, Index]:
    """A tensor with an element for each point of these axes, and that element's offset."""
    shape = tuple(axis.extent for axis in axes)
    return Tensor(shape, dtype, stage.location), index.flatten(axes, shape)


def normalize(stage: Stage) -> list[Stage]:
    return [_remove_divisions(part) for part in _adopt_reductions(stage)]


def _adopt_reductions(stage: Stage) -> list[Stage]:
    """A stage keeps reductions that can share their loops. Any others get stages of their own."""
    variables = (node.name for node in stage.write_nodes if isinstance(node, Variable))
    groups: dict[object, list[InlinedReduction]] = {}
    for count, inlined in enumerate(dict.fromkeys(v[0] for v in variables if isinstance(v, tuple))):
        alone = Stage(stage.axes, (), inlined.axes, (inlined.reduction,))
        offsets = [load.offset for load in alone.loads]
        dense = frozenset(a for a in stage.axes + inlined.axes for o in offsets if o.stride(a) == 1)
        kind = inlined.axes, dense, alone.is_contraction, alone.reorders, count // _MOST_REDUCTIONS
        groups.setdefault(kind, []).append(inlined)
    if not groups:
        return [stage]
    earlier = list(groups.values())
    # A reduction that waited for another's result could not join the kernel that feeds both.
    is_contraction = Stage(stage.axes, (), reductions=(earlier[-1][0].reduction,)).is_contraction
    kept = earlier.pop() if is_contraction or len(earlier) == 1 else []
    stages = []
    loads: dict[Value, Value] = {}
    for group in earlier:
        reductions = tuple(inlined.reduction for inlined in group)
        read = {symbol for r in reductions for x in r.summands + r.inits for symbol in x.symbols}
        axes = tuple(axis for axis in stage.axes if axis in read)
        writes = []
        for acc in (acc for reduction in reductions for acc in reduction.accumulators):
            tensor, offset = temporary(axes, acc.dtype, stage)
            writes.append(Write(tensor, offset, acc))
            loads[acc] = Load(tensor, offset)
        part = Stage(axes, tuple(writes), group[0].axes, reductions)
        stages.append(replace(part, location=stage.location, origins=stage.origins))
    reduced = kept[0].axes if kept else ()
    last = replace(stage, reduce_axes=reduced, reductions=tuple(x.reduction for x in kept))
    return [*stages, last.substitute(loads) if loads else last]


def _remove_divisions(stage: Stage) -> Stage:
    """Split axes where that turns a quotient or remainder into an axis."""
    while not stage.is_scan:
        for node in stage.nodes:
            if isinstance(node, FloorDiv | Mod) and (found := _even_split(node)):
                stage, _, _ = stage.split(*found)
                break
        else:
            break
    return stage


def _even_split(node: FloorDiv | Mod) -> tuple[Axis, int] | None:
    terms, offset = node.x.parts
    if offset % node.divisor:
        return None
    for axis, factor in terms.items():
        inner = node.divisor // factor if factor > 0 and node.divisor % factor == 0 else 1
        if isinstance(axis, Axis) and 1 < inner < axis.extent and axis.extent % inner == 0:
            return axis, inner
    return None
