"""The compile report for the CPU: its tiles, threads and vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorweld.backends.cpu.program import ProgramEmitter
from tensorweld.compiler import pipeline
from tensorweld.diagnose.records import StepRecord
from tensorweld.diagnose.report import BackendOutput, CompileReport
from tensorweld.ir.index import Axis
from tensorweld.ir.kernel import Stage
from tensorweld.ir.remarks import collecting_remarks
from tensorweld.ir.steps import Kernel
from tensorweld.memory.arena import assign_offsets
from tensorweld.runtime.host import host_machine
from tensorweld.schedule.collapse import collapse
from tensorweld.schedule.plan import plan_stage
from tensorweld.schedule.tasks import on_first_tile


class CpuReport(CompileReport):
    def _build(self) -> BackendOutput:
        job, self._machine = self._job, host_machine()
        with collecting_remarks() as remarks:
            placed = pipeline.place(job.graph, job.options)
        emitter = ProgramEmitter(placed, assign_offsets(placed.buffers), self._machine)
        self.native = native = pipeline.generate(emitter, job.graph, job.options)
        memory = native.arena_bytes, job.threads * native.scratch_bytes
        return BackendOutput(
            placed, remarks, self._machine.name, job.threads, native.stats, *memory
        )

    def _schedule(self, kernel: Kernel, record: StepRecord) -> None:
        record.tasks, record.threaded = math.prod(kernel.tile_counts.values()), kernel.is_threaded
        record.tile = {f"s{n}": extent for n, extent in enumerate(kernel.tile)}

    def _lanes(self, kernel: Kernel, position: int) -> tuple[Sequence[Axis], int]:
        part, whole = on_first_tile(kernel, position)
        merged = collapse(part)
        plan = plan_stage(merged, self._machine)
        along = [whole[axis] for axis in _parts_of(plan.vector, merged, part)]
        return along, min(plan.lanes, plan.vector.extent) if plan.vector else 1


def _parts_of(axis: Axis | None, merged: Stage, stage: Stage) -> list[Axis]:
    """The axes of the stage that became this axis of the collapsed one."""
    remaining = iter(stage.all_axes)
    for candidate in merged.all_axes:
        parts = [next(remaining)]
        while math.prod(part.extent for part in parts) < candidate.extent:
            parts.append(next(remaining))
        if candidate is axis:
            return parts
    return []
