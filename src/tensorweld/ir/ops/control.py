"""Loops, branches and calls of functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensorweld.ir.node import MultiOp, Value
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import BOOL, I32, Array, TensorType, scalar_type


class While(MultiOp):
    """Both regions take the carried values and then the captures. The results are the carries."""

    inits: tuple[Value, ...]
    captures: tuple[Value, ...]
    cond: Region
    body: Region

    @staticmethod
    def of(
        inits: Sequence[Value],
        captures: Sequence[Value],
        cond: Callable[..., Value],
        body: Callable[..., Iterable[Value]],
    ) -> While:
        params = parameters(value.type for value in (*inits, *captures))
        return While(
            tuple(inits), tuple(captures), Region.of(params, cond), Region.of(params, body)
        )

    def infer(self) -> Iterable[TensorType]:
        given = tuple(value.type for value in self.inputs)
        carried = given[: len(self.inits)]
        fits = self.cond.param_types == self.body.param_types == given
        self.require(fits, "its regions take other types")
        if self.body.result_types != carried:
            self.require(False, f"the body is {self.body}")
        if self.cond.result_types != (scalar_type(BOOL),):
            self.require(False, f"the condition is {self.cond}")
        return carried

    @property
    def regions(self) -> tuple[Region, ...]:
        return self.cond, self.body

    def with_regions(self, regions: Sequence[Region]) -> Any:
        return self.replace(cond=regions[0], body=regions[1])

    def evaluate(self, *arrays: Array) -> Sequence[Array]:
        carries, captures = list(arrays[: len(self.inits)]), arrays[len(self.inits) :]
        while self.cond.evaluate(*carries, *captures)[0]:
            carries = self.body.evaluate(*carries, *captures)
        return carries


class Case(MultiOp):
    """Runs one branch on the captures: the last, if the index is out of range.

    A boolean index is an `if`: branch 0 runs on false and branch 1 on true.
    """

    index: Value
    captures: tuple[Value, ...]
    branches: tuple[Region, ...]

    def infer(self) -> Iterable[TensorType]:
        wanted = scalar_type(I32), scalar_type(BOOL)
        self.require(self.index.type in wanted, "the index must be an i32 or boolean scalar")
        self.require(self.branches, "it has no branch")
        self.require(self.index.dtype is I32 or len(self.branches) == 2, "an if has two branches")
        signature = tuple(value.type for value in self.captures), self.branches[0].result_types
        for branch in self.branches:
            self.require((branch.param_types, branch.result_types) == signature, f"one is {branch}")
        return signature[1]

    @property
    def regions(self) -> tuple[Region, ...]:
        return self.branches

    def with_regions(self, regions: Sequence[Region]) -> Any:
        return self.replace(branches=tuple(regions))

    def branch_for(self, index: int) -> Region:
        return self.branches[index if 0 <= index < len(self.branches) else -1]

    def evaluate(self, index: Array, *captures: Array) -> Sequence[Array]:
        return self.branch_for(int(index)).evaluate(*captures)


class Invoke(MultiOp):
    """Calls a function. A `Weight` among the body's parameters takes a constant."""

    xs: tuple[Value, ...]
    body: Region

    def infer(self) -> Iterable[TensorType]:
        fits = self.body.param_types == tuple(x.type for x in self.xs)
        self.require(fits, "its body takes other types")
        return self.body.result_types

    @property
    def regions(self) -> tuple[Region, ...]:
        return (self.body,)

    def with_regions(self, regions: Sequence[Region]) -> Any:
        return Invoke(self.xs, regions[0])

    def evaluate(self, *xs: Array) -> Sequence[Array]:
        return self.body.evaluate(*xs)


class Barrier(MultiOp):
    """Returns its operands. No rewrite looks through it."""

    xs: tuple[Value, ...]

    def infer(self) -> Iterable[TensorType]:
        return (x.type for x in self.xs)

    def evaluate(self, *xs: Array) -> Sequence[Array]:
        return xs
