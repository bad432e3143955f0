"""The compile report for a GPU: its launches and their source."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorweld.backends.gpu.grid import Algorithm, Grid
from tensorweld.backends.gpu.module import ModuleState
from tensorweld.backends.gpu.sorting import Sort
from tensorweld.compiler import gpu_pipeline
from tensorweld.diagnose.records import LaunchRecord, StepRecord
from tensorweld.diagnose.report import BackendOutput, CompileReport
from tensorweld.diagnose.sources import sources_of
from tensorweld.ir.index import Axis
from tensorweld.ir.ops.gpu import LibraryProduct, SolverCall
from tensorweld.ir.remarks import collecting_remarks
from tensorweld.ir.steps import Call, Kernel, Step
from tensorweld.runtime.gpu.abi import Dialect, Launch
from tensorweld.runtime.gpu.devices import open_device


class DeviceReport(CompileReport):
    def _build(self) -> BackendOutput:
        job, self.device = self._job, open_device(Dialect(self._job.target))
        found = self.device.properties
        with collecting_remarks() as remarks:
            placed = gpu_pipeline.place(job.graph, job.options, found)
        self._module = module = ModuleState(found)
        types = job.graph.main.param_types, job.graph.main.result_types
        self.program = program = gpu_pipeline.generate(placed, *types, job.options, module)
        self.commands = module.commands_of
        return BackendOutput(
            placed, remarks, found.name, found.compute_units, program.stats, program.arena_bytes
        )

    def _step(self, step: Step, record: StepRecord) -> None:
        if isinstance(step, Sort):
            record.kind, record.title = "routine", "sort"
            record.sources = sources_of((), [step.location], self._job.may_quote)
            self._access(step, record, step.keys)
            record.bytes_read = record.bytes_written = sum(key.nbytes for key in step.keys)
        else:
            super()._step(step, record)
        if isinstance(step, Call) and isinstance(op := step.op, LibraryProduct):
            (batch, m, n, k), precision = op.sizes, "tf32" if op.allows_tf32 else op.lhs.dtype
            record.title = (
                f"{self.device.properties.blas}: {batch} of {m}x{k} by {k}x{n} in {precision}"
            )
        if isinstance(step, Call) and isinstance(call := step.op, SolverCall):
            (batch, m, n, _), name = call.sizes, call.prefix + call.routine
            record.title = f"{self.device.properties.solver}: {name} on {batch} of {m}x{n}"
        launches = self._launches(step)
        record.launches = [
            LaunchRecord(x.kernel, math.prod(x.groups), math.prod(x.workgroup)) for x in launches
        ]
        names = dict.fromkeys(launch.kernel for launch in launches)
        texts = [record.code, *map(self._module.source.definition, names)]
        record.code = "\n\n".join(filter(None, texts))

    def _launches(self, step: Step) -> list[Launch]:
        return [command for command in self.commands[step] if isinstance(command, Launch)]

    def _is_scalar_code(self, step: Step) -> bool:
        """Even scalar code takes a launch, except in the condition of a counted loop."""
        return isinstance(step, Kernel) and not self.commands[step]

    def _schedule(self, kernel: Kernel, record: StepRecord) -> None:
        record.tasks = sum(math.prod(launch.groups) for launch in self._launches(kernel)) or 1
        record.threaded = True

    def _lanes(self, kernel: Kernel, position: int) -> tuple[Sequence[Axis], int]:
        assert isinstance(kernel, Grid)
        plan, over = kernel.plans[position], kernel.stages[position].reduce_axes
        is_shared = over and plan.lanes > 1 and plan.algorithm != Algorithm.TILED
        return (over, plan.lanes) if is_shared else ((), 1)
