"""A build of a program that reads the clock around its steps and counts its blocks' runs."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tensorweld.backends.cpu.builder import Register, literal
from tensorweld.backends.cpu.program import ProgramEmitter
from tensorweld.backends.cpu.tasks import TaskFunction
from tensorweld.ir.machine import Machine
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Block, Branch, Call, Kernel, Loop, Step
from tensorweld.ir.types import I64
from tensorweld.memory.bufferize import Bufferized
from tensorweld.memory.buffers import SMALL, Copy


class ProfilingEmitter(ProgramEmitter):
    """Kernels that are emitted in line take less time than the clock does, and are left alone."""

    is_instrumented = True

    def __init__(self, program: Bufferized, arena_bytes: int, machine: Machine) -> None:
        super().__init__(program, arena_bytes, machine)
        steps = list(program.main.all_steps())
        blocks = [program.main, *(block for step in steps for block in step.blocks)]
        self._position = {owner: at for at, owner in enumerate([*steps, *blocks])}
        self._block_of = {step: block for block in blocks for step in block.steps}
        self._timed: set[Step] = set()
        self._launching: Step | None = None
        self.counters = np.zeros(len(self._position), np.int64)
        """Nanoseconds for each step and runs for each block. Running the program adds to them."""
        table = Tensor(self.counters.shape, I64, contents=self.counters)
        self._counters, self._now = self._link(table), self._out.alloca("[2 x i64]")

    def reading(self, counters: Sequence[float], step: Step) -> tuple[float | None, int]:
        """A step's seconds, if it was timed, and how often it ran."""
        seconds = counters[self._position[step]] / 1e9 if step in self._timed else None
        return seconds, round(counters[self._position[self._block_of[step]]])

    def _add(self, owner: Step | Block, amount: Register) -> None:
        out = self._out
        counter = out.address(self._counters, "i64", self._position[owner])
        total = out.binary("add", out.compute("i64", 1, f"load i64, {counter}"), amount)
        out.add(f"store {total}, {counter}")

    def _clock(self) -> Register:
        out = self._out
        out.call("i32", 1, "clock_gettime", [literal("i32", time.CLOCK_MONOTONIC), self._now])
        seconds, nanoseconds = (
            out.compute("i64", 1, f"load i64, {out.address(self._now, 'i64', n)}") for n in (0, 1)
        )
        return out.binary("add", out.binary("mul", seconds, 10**9), nanoseconds)

    @contextmanager
    def _timing(self, step: Step | None) -> Iterator[None]:
        start = self._clock() if step else None
        yield
        if step and start:
            self._timed.add(step)
            self._add(step, self._out.binary("sub", self._clock(), start))

    def _block(self, block: Block) -> None:
        self._add(block, literal("i64", 1))
        super()._block(block)

    def _kernel(self, kernel: Kernel) -> None:
        self._launching = kernel
        super()._kernel(kernel)
        self._launching = None

    def _launch(
        self,
        function: TaskFunction,
        buffers: Sequence[Register],
        is_threaded: bool,
        count: Register | None = None,
    ) -> None:
        with self._timing(self._launching):
            super()._launch(function, buffers, is_threaded, count)

    def _copy(self, copy: Copy) -> None:
        with self._timing(copy if copy.source.nbytes > SMALL else None):
            super()._copy(copy)

    def _call(self, call: Call) -> None:
        with self._timing(call):
            super()._call(call)

    def _loop(self, loop: Loop) -> None:
        with self._timing(loop):
            super()._loop(loop)

    def _branch(self, branch: Branch) -> None:
        with self._timing(branch):
            super()._branch(branch)
