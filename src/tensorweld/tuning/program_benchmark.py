"""A whole program in a form that can be timed on any arguments.

Its callbacks are never called, and each loop makes a set number of trips. So it has no effects,
it always ends, and it does the same work under every schedule.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorweld.analysis.loops import loop_info
from tensorweld.fusion.functions import inline_functions
from tensorweld.ir import index, ops
from tensorweld.ir.kernel import Stage, Write
from tensorweld.ir.node import Value
from tensorweld.ir.scalars import Load, Tensor
from tensorweld.ir.steps import Block, Call, Kernel, Loop, Program, Step
from tensorweld.ir.types import I64, Array
from tensorweld.memory.donation import Donations
from tensorweld.tuning.ab_timing import AbTimer
from tensorweld.tuning.inputs import InputGenerator, index_limits
from tensorweld.tuning.measure import Backend, Clock, Variant, Workload

_USUAL_TRIPS = 50
_ENOUGH_SECONDS = 0.01


class ProgramBenchmark:
    """Its last parameter caps the trips of every loop."""

    def __init__(self, backend: Backend, program: Program, donations: Donations) -> None:
        self._cap, self._most_trips = Tensor((), I64), 1
        self.runs: dict[Tensor, float] = {}
        """How often each tensor is written in a real call, as far as can be told."""
        main = self._block(program.main, 1)
        self.workload = Workload(backend, Program((*program.params, self._cap), main), donations)
        read = {tensor for step in main.all_steps() for tensor in step.uses}
        self.weight_bytes = sum(tensor.nbytes for tensor in read if tensor.is_constant)

    def timer(
        self, clock: Clock, variant: Variant, given: Sequence[Array | None]
    ) -> tuple[AbTimer, float]:
        """A timer with the fewest loop trips that can be timed, and this variant's time on it."""
        program, upload = self.workload.program, self.workload.backend.upload
        steps = inline_functions(program).main.all_steps()
        kernels = (step for step in steps if isinstance(step, Kernel))
        generator = InputGenerator(
            index_limits(stage for kernel in kernels for stage in kernel.stages)
        )
        known = dict(zip(program.params[:-1], given))
        arguments = [
            upload(generator.sample(x) if (array := known.get(x)) is None else array)
            for x in program.params[:-1]
        ]
        results = [upload(np.zeros(x.shape, x.dtype.numpy)) for x in program.main.results]
        cap = 2
        while True:
            timer = AbTimer(clock, [*arguments, upload(np.array(cap, np.int64)), *results])
            seconds = timer.seconds(variant)
            if seconds > _ENOUGH_SECONDS or cap >= self._most_trips:
                return timer, seconds
            cap *= 2

    def _block(self, block: Block, runs: float) -> Block:
        steps: list[Step] = []
        for step in block.steps:
            if isinstance(step, Loop):
                steps += self._loop(step, runs)
            elif isinstance(step, Call) and isinstance(step.op, ops.HostCall):
                steps.append(replace(step, op=_stubbed(step.op)))
            else:
                arms = [self._block(arm, runs / len(step.blocks)) for arm in step.blocks]
                steps.append(step.with_blocks(arms))
            self.runs.update(dict.fromkeys(step.writes, runs))
        return Block(tuple(steps), block.results)

    def _loop(self, loop: Loop, runs: float) -> list[Step]:
        trips = _likely_trips(loop)
        self._most_trips = max(self._most_trips, trips)
        self.runs.update(dict.fromkeys(loop.carried, runs * trips))
        test, body = (self._block(block, runs * trips) for block in loop.blocks)
        count, final = Tensor((), I64), Tensor((), I64)
        so_far = Load(count, index.ZERO)
        start, step = _scalar(ops.scalar(0, I64)), _scalar(so_far + 1)
        more = _scalar((so_far < trips) & (so_far < Load(self._cap, index.ZERO)))
        # The old condition stays a result, so that the kernels that make it stay as they are.
        test = Block((*test.steps, more), (*more.writes, *test.results))
        body = Block((*body.steps, step), (*body.results, *step.writes))
        carries = (*loop.inits, *start.writes), (*loop.carried, count), (*loop.outputs, final)
        return [start, Loop(*carries, test, body)]


def _scalar(value: Value) -> Kernel:
    return Kernel((Stage((), (Write(Tensor((), value.dtype), index.ZERO, value),)),))


def _likely_trips(loop: Loop) -> int:
    """A constant in the loop's condition is only an upper bound on its trip count."""
    if loop.op and (trips := loop_info(loop.op).trip_count) is not None:
        return trips
    kernels = (step for step in loop.test.steps if isinstance(step, Kernel))
    nodes = (node for kernel in kernels for stage in kernel.stages for node in stage.nodes)
    tests = [node for node in nodes if isinstance(node, ops.Compare)]
    numbers = (x for test in tests for x in test.operands if isinstance(x, ops.Splat))
    bounds = [int(x.value) for x in numbers if x.dtype.is_integer and 1 < x.value < 1 << 30]
    return min([*bounds, _USUAL_TRIPS])


def _stubbed(op: ops.HostCall) -> ops.HostCall:
    def zeros(*_: Array) -> list[Array]:
        return [np.zeros(type_.shape, type_.dtype.numpy) for type_ in op.function.result_types]

    stubbed: ops.HostCall = op.replace(function=replace(op.function, call=zeros))
    return stubbed
