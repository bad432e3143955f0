"""A GPU back end as the tuner sees it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorweld.backends.gpu.launch_fusion import MACHINE
from tensorweld.backends.gpu.module import ModuleState
from tensorweld.backends.gpu.planning import KINDS, Planner
from tensorweld.compiler import gpu_pipeline
from tensorweld.compiler.options import Options
from tensorweld.ir.steps import Program
from tensorweld.ir.types import Array
from tensorweld.memory.bufferize import bufferize
from tensorweld.memory.donation import Donations
from tensorweld.runtime.gpu.abi import Dialect
from tensorweld.runtime.gpu.arrays import DeviceArray, to_device
from tensorweld.runtime.gpu.devices import open_device
from tensorweld.runtime.gpu.program import LoadedDeviceProgram
from tensorweld.tuning.measure import BuildResult, Run


class GpuBackend:
    kinds: Sequence[str] = KINDS
    machine = MACHINE

    def __init__(self, dialect: Dialect, options: Options) -> None:
        self._device, self._options = open_device(dialect), options
        self._properties = properties = self._device.properties
        self.device, self.name = repr(properties), f"{properties.name} ({dialect})"

    def schedule(self, program: Program) -> Program:
        return gpu_pipeline.schedule(program, Planner(self._properties, self._options.numerics))

    def generate(self, program: Program, donations: Donations, kind: str | None) -> BuildResult:
        if kind:
            planner = Planner(self._properties, self._options.numerics)
            launches = Program(program.params, planner.launches(program.main))
        else:
            launches = self.schedule(program)
        placed = bufferize(launches, donations)
        code = gpu_pipeline.generate(
            placed, *program.types, self._options, ModuleState(self._properties)
        )

        def load() -> list[Run]:
            return [LoadedDeviceProgram(self._device, code).run_on]

        return BuildResult(hash((code.source, code.commands)), code.aliases, load)

    def upload(self, array: Array) -> DeviceArray:
        return to_device(self._device, np.asarray(array))
