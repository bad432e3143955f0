"""Rewrites each distinct stage once, and instantiates the result for those that repeat it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from tensorweld.ir.fingerprints import fingerprint
from tensorweld.ir.kernel import Stage
from tensorweld.ir.node import Node
from tensorweld.ir.records import replace
from tensorweld.ir.scalars import Load, Tensor, Variable, rebuilt
from tensorweld.ir.walk import topological

Rewrite = Callable[[Stage], Sequence[Stage]]


class StageRewrites:
    def __init__(self, rewrite: Rewrite, traits: Callable[[Tensor], Hashable]) -> None:
        """`traits` gives all that the rewrite knows of a tensor, beyond the fingerprint."""
        self._rewrite, self._traits = rewrite, traits
        self._known: dict[Hashable, tuple[Stage, Sequence[Stage]]] = {}

    def __call__(self, stage: Stage) -> Sequence[Stage]:
        key, tensors, _ = fingerprint(stage)
        if (known := self._known.get(whole_key := (key, *map(self._traits, tensors)))) is None:
            stages = self._rewrite(stage)
            if all(map(_can_be_renamed, stages)):
                self._known[whole_key] = stage, stages
            return stages
        first, stages = known
        if len(stages) == 1 and stages[0] is first:
            return [stage]
        renamed = dict(zip(fingerprint(first).tensors, tensors))
        for tensor in (write.tensor for part in stages for write in part.writes):
            if tensor not in renamed:
                renamed[tensor] = replace(tensor, location=stage.location)
        return [_instance(part, renamed, stage) for part in stages]


def _can_be_renamed(stage: Stage) -> bool:
    """A variable keeps its identity, so nothing that defines it may be a load."""
    variables = [x for x in stage.nodes if type(x) is Variable and x.varies]
    return not any(type(x) is Load for x in topological(variables))


def _instance(template: Stage, tensors: Mapping[Tensor, Tensor], original: Stage) -> Stage:
    neutral = [x for reduction in template.reductions for x in reduction.neutral or ()]
    new: dict[Node, Any] = {}
    for node in template.nodes + topological([*template.all_bounds, *neutral]):
        if type(node) is Load:
            new[node] = Load(tensors[node.tensor], new.get(node.offset, node.offset))
        elif not new.keys().isdisjoint(node.operands):
            new[node] = rebuilt(node, [new.get(x, x) for x in node.operands])

    def renamed(value: Any) -> Any:
        return new.get(value, value)

    writes = (replace(x.substitute(renamed), tensor=tensors[x.tensor]) for x in template.writes)
    return replace(
        template,
        writes=tuple(writes),
        reductions=tuple([reduction.substitute(renamed) for reduction in template.reductions]),
        bounds=tuple(map(renamed, template.bounds)),
        summand_bounds=tuple(map(renamed, template.summand_bounds)),
        location=original.location,
        origins=template.origins and original.origins,
    )
