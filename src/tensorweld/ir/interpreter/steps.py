"""Runs blocks of steps. Each tensor has a buffer of its own, so memory planning plays no part."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from tensorweld.ir.interpreter.buffers import Buffer, fail, poison
from tensorweld.ir.interpreter.kernels import run_kernel, with_some_tiles
from tensorweld.ir.interpreter.stages import run_stage
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Allocate, Block, Branch, Call, Demand, Kernel, Loop, Program, Step
from tensorweld.ir.types import Array


def interpret(program: Program, arguments: Sequence[Array]) -> list[Array]:
    """Raises `CheckError` for an access out of bounds or out of its tile, and for a data race."""
    params = zip(program.params, arguments, strict=True)
    interpreter = _Interpreter({tensor: Buffer(tensor, np.asarray(x)) for tensor, x in params})
    with np.errstate(all="ignore"):
        results = interpreter.run(program.main)
    return [np.array(x.data).reshape(x.tensor.shape) for x in results]


def _dying(block: Block) -> list[list[Tensor]]:
    """For each step, the block's own tensors that it is the last to touch."""
    own = {tensor for step in block.steps for tensor in step.writes}.difference(block.results)
    last = {x: at for at, step in enumerate(block.steps) for x in step.reads + step.writes}
    dying: list[list[Tensor]] = [[] for _ in block.steps]
    for tensor in own:
        dying[last[tensor]].append(tensor)
    return dying


class _Interpreter:
    def __init__(self, buffers: dict[Tensor, Buffer]) -> None:
        self._buffers = buffers
        self._dying, self._tiled = functools.cache(_dying), functools.cache(with_some_tiles)

    def run(self, block: Block) -> list[Buffer]:
        defined: set[Tensor] = set()  # Several steps may each write a piece of one tensor.
        for step, dying in zip(block.steps, self._dying(block)):
            if isinstance(step, Loop):
                self._bind(step.outputs, self._loop(step))
            elif isinstance(step, Branch):
                index = int(self._buffer(step.index).data[0])
                arm = step.arms[index if 0 <= index < len(step.arms) else -1]
                self._bind(step.outputs, self.run(arm))
            else:
                for tensor in set(step.writes) - defined:
                    self._allocate(tensor)
                defined.update(step.writes)
                self._compute(step)
            for tensor in dying:
                del self._buffers[tensor]
        return [self._buffer(tensor) for tensor in block.results]

    def _buffer(self, tensor: Tensor) -> Buffer:
        if tensor in self._buffers:
            return self._buffers[tensor]
        if tensor.contents is not None:
            return Buffer(tensor, tensor.contents)
        if tensor.size and not tensor.initializers:
            fail(tensor, "is read, but no step has written it")
        self._allocate(tensor)
        for stage in tensor.initializers:
            run_stage(stage, {}, self._buffer)
        return self._buffers[tensor]

    def _allocate(self, tensor: Tensor) -> None:
        data = self._buffer(tensor.base).data.copy() if tensor.base else poison(tensor, tensor.size)
        self._buffers[tensor] = Buffer(tensor, data)

    def _bind(self, tensors: Iterable[Tensor], buffers: Iterable[Buffer]) -> None:
        self._buffers.update({x: Buffer(x, y.data) for x, y in zip(tensors, buffers, strict=True)})

    def _loop(self, loop: Loop) -> list[Buffer]:
        carried = [self._buffer(tensor) for tensor in loop.inits]
        while True:
            self._bind(loop.carried, carried)
            if not self.run(loop.test)[0].data[0]:
                return carried
            carried = self.run(loop.body)

    def _compute(self, step: Step) -> None:
        if isinstance(step, Kernel):
            run_kernel(self._tiled(step), self._buffer)
        elif isinstance(step, Call):
            pairs = zip(step.arguments, step.op.inputs)
            results = step.op.evaluate(*(self._buffer(x).data.reshape(y.shape) for x, y in pairs))
            for tensor, result in zip(step.outputs, results, strict=True):
                self._buffer(tensor).data[:] = np.ravel(result)
        else:
            assert isinstance(step, Allocate | Demand), step
