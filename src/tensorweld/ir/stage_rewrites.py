"""Rewrites each distinct stage once, and instantiates the result for those that repeat it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from tensorweld.ir.fingerprints import fingerprint
from tensorweld.ir.kernel import Stage
from tensorweld.ir.records import replace
from tensorweld.ir.renaming import renamed_stage
from tensorweld.ir.scalars import Tensor

Rewrite = Callable[[Stage], Sequence[Stage]]


class StageRewrites:
    def __init__(self, rewrite: Rewrite, traits: Callable[[Tensor], Hashable]) -> None:
        """`traits` gives all that the rewrite knows of a tensor, beyond the fingerprint."""
        self._rewrite, self._traits = rewrite, traits
        self._known: dict[Hashable, tuple[Stage, Sequence[Stage]]] = {}

    def __call__(self, stage: Stage) -> Sequence[Stage]:
        key, tensors, _ = fingerprint(stage)
        if (known := self._known.get(whole_key := (key, *map(self._traits, tensors)))) is None:
            self._known[whole_key] = stage, (stages := self._rewrite(stage))
            return stages
        first, stages = known
        if len(stages) == 1 and stages[0] is first:
            return [stage]
        renamed = dict(zip(fingerprint(first).tensors, tensors))
        for tensor in (write.tensor for part in stages for write in part.writes):
            if tensor not in renamed:
                renamed[tensor] = replace(tensor, location=stage.location)
        return [
            renamed_stage(
                x, renamed.__getitem__, location=stage.location, origins=x.origins and stage.origins
            )
            for x in stages
        ]
