"""Tensors whose axes have labels, as in an einsum. Views then only relabel their operand.

A rule peels the views off an op's operands, builds the op on what is left, and `arranged` puts the
result in the order that its users want. It keeps that candidate only if it is profitable.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tensorweld.analysis.index_maps import ViewStep, reshape_groups
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import Shape
from tensorweld.rewrites.builders import reshape_step, view_of
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import SMALL, cost_delta, improves

Labels = tuple[Hashable, ...]
Extents = dict[Hashable, int]


class Labelled(NamedTuple):
    """The value repeats along every label that it lacks."""

    value: Value
    labels: Labels

    @property
    def extents(self) -> Extents:
        return dict(zip(self.labels, self.value.shape))

    def axes(self, labels: Sequence[Hashable]) -> Shape:
        return tuple(map(self.labels.index, labels))


def peel_view(x: Labelled) -> Labelled | None:
    """The source of a view that keeps each axis whole. Its unmatched unit axes get new labels."""
    view, sources = x.value, {}
    match view:
        case ops.Splat() if view.rank:
            return Labelled(ops.Splat(view.bits, view.type.with_shape(())), ())
        case ops.Transpose():
            sources = {old: new for new, old in enumerate(view.perm)}
        case ops.Broadcast():
            pairs = enumerate(view.dims)
            sources = {old: new for old, new in pairs if view.x.shape[old] == view.shape[new]}
        case ops.Reshape():
            groups = list(reshape_groups(view.x.shape, view.shape))
            if any(len(old + new) > 2 for old, new in groups):
                return None
            units = ([a for a, n in enumerate(v.shape) if n == 1] for v in (view.x, view))
            sources = dict(zip(*units)) | {old[0]: new[0] for old, new in groups}
        case _:
            return None
    labels = (x.labels[sources[a]] if a in sources else object() for a in range(view.x.rank))
    return Labelled(view.x, tuple(labels))


def arranged(x: Labelled, wanted: Mapping[Hashable, int], *then: ViewStep) -> Value:
    """x with these labels and extents, in their order. Any other label of x has extent 1."""
    kept = [label for label, extent in x.extents.items() if extent > 1]
    dims = tuple(map(list(wanted).index, kept))
    placing = ViewStep(ops.Broadcast, (tuple(wanted.values()), dims))
    return view_of(x.value, reshape_step(wanted[label] for label in kept), placing, *then)


def if_profitable(op: Value, new: Value | None, context: Context) -> Value | None:
    """The candidate, if it is shorter or saves enough work to be worth a few more ops."""
    if new is None or improves(op, new, context):
        return new
    delta = cost_delta(op, new, context)
    return new if -delta.work > SMALL * max(delta.ops, 1) and delta.copied <= -delta.work else None


def cheapest(op: Value, candidates: Sequence[Value | None], context: Context) -> Value | None:
    paying = [new for new in candidates if new and if_profitable(op, new, context)]
    return min(paying, key=lambda new: _by_work(op, new, context), default=None)


def _by_work(op: Value, new: Value, context: Context) -> tuple[int, int]:
    delta = cost_delta(op, new, context)
    return delta.work, delta.ops
