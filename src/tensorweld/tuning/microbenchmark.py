"""One kernel as a program of its own, in conditions like those that it meets in the whole."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from tensorweld.ir.node import Node, Value
from tensorweld.ir.region import Region
from tensorweld.ir.scalars import Load, Tensor
from tensorweld.ir.steps import Block, Kernel, Program
from tensorweld.ir.types import Array, DType
from tensorweld.ir.walk import transform
from tensorweld.memory.donation import Donation
from tensorweld.schedule.choices import Choice
from tensorweld.tuning.inputs import InputGenerator, index_limits
from tensorweld.tuning.measure import Backend, Workload

_OUT_OF_CACHE = 64 << 20
_MOST_COPIES = 128
_NAMES = itertools.count()


class Microbenchmark:
    """Constant and loop-invariant inputs become weights here, so packing them is not timed.

    A kernel that mostly reads weights is repeated on copies of them, until they fill as much memory
    as the program's do. Otherwise it would run with a warmer cache than in the program.
    """

    def __init__(
        self, backend: Backend, choice: Choice, producers: Sequence[Kernel], weight_bytes: int
    ) -> None:
        kernels = (*producers, choice.kernel)
        written = {tensor for kernel in kernels for tensor in kernel.writer_of}
        inputs = list(dict.fromkeys(x for k in kernels for x in k.reads if x not in written))
        invariant = [x for x in inputs if x.is_constant or x in choice.invariant]
        weights = [x for x in invariant if x.folded is None]
        self.limits = index_limits(stage for kernel in kernels for stage in kernel.stages)
        generator = InputGenerator(self.limits)
        contents = {tensor: generator.sample(tensor) for tensor in weights}
        self.copies = _copies(choice.kernel, weights, weight_bytes)
        steps: list[Kernel] = []
        results: list[Tensor] = []
        for number in range(self.copies):
            new = {
                x: _weight(x, array.copy() if number else array) for x, array in contents.items()
            }
            new |= {x: dataclasses.replace(x, base=None) for x in written}
            for tensor in written:
                new[tensor].base = tensor.base and new.get(tensor.base, tensor.base)
            steps += [_TensorReplacer(new).apply(kernel) for kernel in kernels]
            results += steps[-1].writes
        params = tuple(x for x in inputs if x not in invariant)
        donations = {
            params.index(x.base): Donation([n]) for n, x in enumerate(results) if x.base in params
        }
        program = Program(params, Block(tuple(steps), tuple(results)))
        self.nbytes = sum(x.nbytes for x in {x for step in steps for x in step.reads + step.writes})
        self.workload = Workload(backend, program, donations, choice.kind)


def _copies(kernel: Kernel, weights: Sequence[Tensor], weight_bytes: int) -> int:
    own = sum(tensor.nbytes for tensor in weights)
    if kernel.consumes or 2 * own <= sum(x.nbytes for x in {*kernel.uses, *kernel.writes}):
        return 1
    return max(min(min(weight_bytes, _OUT_OF_CACHE) // own, _MOST_COPIES), 1)


def _weight(tensor: Tensor, contents: Array) -> Tensor:
    name = f"microbenchmark {next(_NAMES)}"
    return Tensor(tensor.shape, tensor.dtype, tensor.location, contents, name=name)


class _TensorReplacer:
    """Substitutes tensors throughout a kernel."""

    def __init__(self, new: Mapping[Tensor, Tensor]) -> None:
        self._new = new

    def apply(self, field: Any) -> Any:
        if isinstance(field, Tensor):
            return self._new.get(field, field)
        if isinstance(field, Value):
            return transform([field], self._load)[0]
        if type(field) is tuple:
            return tuple(map(self.apply, field))
        if isinstance(field, Mapping):
            return {self.apply(key): self.apply(value) for key, value in field.items()}
        if dataclasses.is_dataclass(field) and not isinstance(field, type | Region | DType):
            names = (part.name for part in dataclasses.fields(field))
            return dataclasses.replace(field, **{x: self.apply(getattr(field, x)) for x in names})
        return field

    def _load(self, node: Node) -> Node | None:
        return node.replace(tensor=self.apply(node.tensor)) if isinstance(node, Load) else None
