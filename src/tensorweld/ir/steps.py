"""A program as a sequence of steps on stored tensors: kernels, loops, branches and calls."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from typing import TypeVarTuple

from tensorweld.cached import cached_property
from tensorweld.dataclass import dataclass
from tensorweld.ir import ops
from tensorweld.ir.index import Axis, Index, clip, const, maximum
from tensorweld.ir.kernel import Stage, Write
from tensorweld.ir.scalars import Load, Tensor, loads_in
from tensorweld.ir.types import TensorType

Tensors = tuple[Tensor, ...]
Extra = TypeVarTuple("Extra")


def _distinct(tensors: Iterable[Tensor]) -> Tensors:
    return tuple(dict.fromkeys(tensors))


class Step:
    @property
    def uses(self) -> Tensors:
        """What it reads while it runs."""
        return ()

    @property
    def writes(self) -> Tensors:
        return getattr(self, "outputs", ())

    @property
    def consumes(self) -> Tensors:
        """Its destination operands, which it updates in place if nothing else needs them."""
        return tuple(tensor.base for tensor in self.writes if tensor.base)

    @property
    def reads(self) -> Tensors:
        return self.uses + self.consumes

    @property
    def blocks(self) -> tuple[Block, ...]:
        return ()

    def with_blocks(self, blocks: Sequence[Block]) -> Step:
        return self


def count_touches(steps: Iterable[Step], results: Tensors) -> Counter[Tensor]:
    """How many steps access each tensor. Being returned counts as one more."""
    return Counter([*(t for step in steps for t in {*step.reads, *step.writes}), *results])


@dataclass(frozen=True, eq=False)
class Block:
    steps: tuple[Step, ...]
    results: Tensors

    @cached_property
    def free(self) -> Tensors:
        """The tensors that it reads and does not write."""
        written = {tensor for step in self.steps for tensor in step.writes}
        read = (*(tensor for step in self.steps for tensor in step.reads), *self.results)
        return _distinct(tensor for tensor in read if tensor not in written)

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for block in step.blocks:
                yield from block.all_steps()

    def transform(self, change: Callable[[Block, *Extra], Block], *extra: *Extra) -> Block:
        """Apply a change to every block, innermost first."""
        steps = (x.with_blocks([y.transform(change, *extra) for y in x.blocks]) for x in self.steps)
        return change(Block(tuple(steps), self.results), *extra)


def _by_tensor(stages: Iterable[Iterable[Load | Write]]) -> dict[Tensor, list[tuple[int, Index]]]:
    found: dict[Tensor, list[tuple[int, Index]]] = {}
    for position, accesses in enumerate(stages):
        for access in accesses:
            found.setdefault(access.tensor, []).append((position, access.offset))
    return found


@dataclass(frozen=True, eq=False)
class Kernel(Step):
    """Stages that are fused along outer axes, and run tile by tile with no barrier between."""

    stages: tuple[Stage, ...]
    fused_axes: tuple[tuple[Axis, ...], ...] = ()
    """For each fused loop, its axis in each stage."""
    tile: tuple[int, ...] = ()
    """The tile size of each fused axis. A tile is one task."""
    scratch: Mapping[Tensor, int] = field(default_factory=dict)
    """The tensors that exist only one tile at a time, and the elements in a tile."""
    is_threaded: bool = False

    @cached_property
    def reduces(self) -> bool:
        return any(stage.reductions for stage in self.stages)

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(axes[0].extent for axes in self.fused_axes)

    def axes_of(self, position: int) -> tuple[Axis, ...]:
        return tuple(axes[position] for axes in self.fused_axes)

    @cached_property
    def tile_counts(self) -> dict[int, int]:
        """By position, for each fused axis that has more than one tile."""
        counts = (-(-extent // n) for extent, n in zip(self.extents, self.tile))
        return {at: count for at, count in enumerate(counts) if count > 1}

    def count(self, at: int) -> Index:
        """How much of a fused axis has work, as far as is known before the kernel starts."""
        pairs = [
            (x, axis) for x, axis in zip(self.stages, self.fused_axes[at]) if axis in x.all_axes
        ]
        if pairs and all(axis in x.axes and axis in x.dynamic_axes for x, axis in pairs):
            counts = dict.fromkeys(stage.count(axis) for stage, axis in pairs)
            if not any(load.tensor in self.writer_of for load in loads_in(counts)):
                return clip(functools.reduce(maximum, counts), 0, self.extents[at])
        return const(self.extents[at])

    @cached_property
    def typical_extents(self) -> tuple[int, ...]:
        """Those of the fused axes in a typical call."""
        if not any(stage.dynamic_axes for stage in self.stages):
            return self.extents
        pairs = (zip(self.stages, axes) for axes in self.fused_axes)
        return tuple(max(stage.typical([axis]) for stage, axis in each) for each in pairs)

    @cached_property
    def consumes(self) -> Tensors:
        return super().consumes

    @cached_property
    def writer_of(self) -> dict[Tensor, int]:
        """The position of a stage that writes each tensor."""
        return {w.tensor: n for n, stage in enumerate(self.stages) for w in stage.writes}

    @cached_property
    def offsets_written(self) -> dict[Tensor, list[tuple[int, Index]]]:
        """For each tensor, its writes, each with its stage's position."""
        return _by_tensor(stage.writes for stage in self.stages)

    @cached_property
    def offsets_read(self) -> dict[Tensor, list[tuple[int, Index]]]:
        """Likewise, its loads."""
        return _by_tensor(stage.loads for stage in self.stages)

    def tiled_axes_of(self, position: int) -> tuple[int, ...]:
        """The tiled axes that a stage depends on: all, unless `schedule.compute_at` put it here."""
        axes = self.stages[position].all_axes
        return tuple(at for at in self.tile_counts if self.fused_axes[at][position] in axes)

    @cached_property
    def uses(self) -> Tensors:
        loaded = [load.tensor for stage in self.stages for load in stage.loads]
        return _distinct([tensor for tensor in loaded if tensor not in self.scratch])

    @cached_property
    def writes(self) -> Tensors:
        return tuple([tensor for tensor in self.writer_of if tensor not in self.scratch])


@dataclass(frozen=True, eq=False)
class Loop(Step):
    """`carried` hold `inits`, then each iteration's results, and end as `outputs`."""

    inits: Tensors
    carried: Tensors
    outputs: Tensors
    test: Block
    body: Block
    op: ops.While | None = None
    """The op that it was lowered from, if any."""

    @cached_property
    def uses(self) -> Tensors:
        carried = set(self.carried)
        return _distinct(t for t in self.test.free + self.body.free if t not in carried)

    @property
    def consumes(self) -> Tensors:
        return self.inits

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.test, self.body

    def with_blocks(self, blocks: Sequence[Block]) -> Step:
        return replace(self, test=blocks[0], body=blocks[1])


@dataclass(frozen=True, eq=False)
class Branch(Step):
    """Runs one arm: the last, if the index is out of range."""

    index: Tensor
    arms: tuple[Block, ...]
    outputs: Tensors

    @cached_property
    def uses(self) -> Tensors:
        return _distinct((self.index, *(t for arm in self.arms for t in arm.free)))

    @cached_property
    def consumes(self) -> Tensors:
        inside = {t for arm in self.arms for step in arm.steps for t in step.consumes}
        return tuple(tensor for tensor in self.uses if tensor in inside)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.arms

    def with_blocks(self, blocks: Sequence[Block]) -> Step:
        return replace(self, arms=tuple(blocks))


@dataclass(frozen=True, eq=False)
class Call(Step):
    """Code that is not made of stages. It gets a pointer to each argument, and fills `outputs`."""

    op: ops.HostCall | ops.ForeignCall | ops.Routine | ops.SortKeys | ops.FftColumns
    arguments: Tensors
    outputs: Tensors

    @cached_property
    def uses(self) -> Tensors:
        return tuple(tensor for tensor in self.arguments if tensor not in self.outputs)


@dataclass(frozen=True, eq=False)
class Invocation(Step):
    """Calls an outlined function. `inline_functions` removes these steps."""

    function: Program
    arguments: Tensors
    outputs: Tensors

    @property
    def uses(self) -> Tensors:
        return self.arguments

    @cached_property
    def consumes(self) -> Tensors:
        inside = {tensor for step in self.function.main.steps for tensor in step.consumes}
        return tuple(x for x, param in zip(self.arguments, self.function.params) if param in inside)


@dataclass(frozen=True, eq=False)
class Allocate(Step):
    """Defines uninitialized tensors."""

    outputs: Tensors


@dataclass(frozen=True, eq=False)
class Demand(Step):
    """Says that the block's results, loops, branches and calls need only a part of a tensor.

    It is the elements at `offset` where no bound is negative. `bound_loops` removes these steps.
    """

    tensor: Tensor
    offset: Index
    bounds: tuple[Index, ...]

    @property
    def uses(self) -> Tensors:
        return _distinct(load.tensor for load in loads_in(self.bounds))


@dataclass(frozen=True, eq=False)
class Program:
    params: Tensors
    main: Block

    @property
    def types(self) -> tuple[tuple[TensorType, ...], tuple[TensorType, ...]]:
        """Of its parameters, and of its results."""
        return tuple(x.type for x in self.params), tuple(x.type for x in self.main.results)
