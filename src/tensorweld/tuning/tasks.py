"""Tuning tasks: the distinct choices in a program, and the share of its work that each has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from tensorweld.dataclass import dataclass
from tensorweld.ir.index import Axis
from tensorweld.ir.kernel import Stage
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Kernel
from tensorweld.schedule.choices import Choice

_CONTRACTION_WEIGHT = 0.25
"""The relative cost of an op in a contraction, whose operands are reused from registers."""


@dataclass
class TuningTask:
    choice: Choice
    producers: Sequence[Kernel]
    """Kernels that only pack its operands, and which it may take into its own tasks."""
    runs: float = 0

    @property
    def work(self) -> float:
        """A rough count, which only decides what is timed first."""
        return self.runs * sum(map(_work, self.choice.kernel.stages))

    @property
    def main_stage(self) -> Stage:
        return max(self.choice.kernel.stages, key=_work)

    @property
    def title(self) -> str:
        def extents(axes: Sequence[Axis]) -> str:
            return "x".join(str(axis.extent) for axis in axes) or "1"

        stage, others = self.main_stage, len(self.choice.kernel.stages) - 1
        noun = "product" if stage.is_contraction else "scan" if stage.is_scan else "reduction"
        over = f" over {extents(stage.reduce_axes)}" if stage.reduce_axes else ""
        noun = noun if stage.reductions else "scatter" if stage.ordered else "map"
        what = f"{noun} {stage.writes[0].tensor.dtype}"
        return f"{what} {extents(stage.axes)}{over}" + (f" (+{others})" if others else "")


def _work(stage: Stage) -> float:
    work = stage.points * len(stage.summand_nodes) * (_CONTRACTION_WEIGHT if stage.operands else 1)
    return work + len(stage.write_nodes) * (stage.points if not stage.reduce_axes else 0)


def tasks_of(choices: Sequence[Choice], runs: Mapping[Tensor, float]) -> list[TuningTask]:
    """The choices are of one kind. The task with the most work comes first."""

    def runs_of(kernel: Kernel) -> float:
        return max((runs.get(x, 0) for x in kernel.uses + kernel.writes), default=0) or 1

    kernels = [choice.kernel for choice in choices]
    readers = Counter(tensor for kernel in kernels for tensor in kernel.uses)
    packers = {
        kernel.writes[0]: kernel
        for kernel in kernels
        if len(kernel.stages) == 1
        and kernel.stages[0].is_packing
        and readers[kernel.writes[0]] == 1
    }
    tasks: dict[str, TuningTask] = {}
    for choice in choices:
        kernel = choice.kernel
        if kernel is packers.get(kernel.writes[0]):
            continue
        producers = [packers[x] for x in kernel.uses if x in packers]
        beside = [producer for producer in producers if runs_of(producer) == runs_of(kernel)]
        tasks.setdefault(choice.key, TuningTask(choice, beside)).runs += runs_of(kernel)
    return sorted(tasks.values(), key=lambda task: -task.work)
