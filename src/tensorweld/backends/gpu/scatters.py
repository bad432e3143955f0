"""Scatters whose indices may repeat, in parallel and with the same result on every run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import replace

from tensorweld.backends.gpu.access import Point, point_at
from tensorweld.backends.gpu.accumulators import Team
from tensorweld.backends.gpu.atomics import keyed_axes, number_of, start_of, update_of, with_atomics
from tensorweld.backends.gpu.code import KernelBuilder
from tensorweld.backends.gpu.grid import Algorithm, Grid, Plan
from tensorweld.backends.gpu.schedules import threads_for, threads_to_fill
from tensorweld.backends.gpu.workgroups import each_row
from tensorweld.cached import cached_property
from tensorweld.fusion import combiners
from tensorweld.fusion.elements import all_of
from tensorweld.ir import index, ops
from tensorweld.ir.index import ZERO, Index, IndexCast, axes_in, clip, volume, within
from tensorweld.ir.kernel import ALWAYS, Reduction, Stage, Write
from tensorweld.ir.loops import Element
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.reductions import neutral_element
from tensorweld.ir.scalars import Load, Substitution, Tensor, from_index, loads_in, new_variable
from tensorweld.ir.steps import Block, Kernel, Loop, Step
from tensorweld.ir.types import I32, I64, U32, U64
from tensorweld.runtime.gpu.abi import DeviceProperties

_FEW_UPDATES = 4
"""In order, each waits for memory. So many take as long as a launch."""
_MOST_MATCHED = 256
_LONG_RUN = 256
_MASKED_FOR_A_THREAD, _MASKED_FOR_AN_ATOMIC = 1024, 16


class Scatters:
    """The algorithms for a stage whose writes may collide."""

    def __init__(
        self, stage: Stage, device: DeviceProperties, numerics: Numerics, invariant: Set[Tensor]
    ) -> None:
        """If the stage is in a loop, `invariant` has the tensors that the loop does not change."""
        self._stage, self._device, self._updates = stage, device, volume(stage.ordered)
        self.masked, self.key_stage = _as_masked(stage, numerics), _key_stage(stage)
        self.atomic = with_atomics(stage, device, numerics)
        indices = {load.tensor for load in self.key_stage.loads} if self.key_stage else set()
        self.sorts_once = bool(invariant) and indices <= invariant

    @cached_property
    def _suitability(self) -> dict[str, bool]:
        """Each algorithm that can do the work, best first, and whether it suits."""
        stage, is_cpu, full = self._stage, self._device.is_cpu, threads_to_fill(self._device)
        is_direct = self.atomic == [stage]
        suits: dict[str, bool] = {Algorithm.ATOMIC: not is_cpu} if is_direct else {}
        is_wide = 4 * stage.points >= self._updates * full
        suits[Algorithm.SERIAL] = is_cpu or is_wide or self._updates <= _FEW_UPDATES
        if (count := volume(keyed_axes(stage))) <= _MOST_MATCHED:
            suits[Algorithm.MATCHED] = count * stage.points <= _MOST_MATCHED * full
        has_long_runs = stage.points > _LONG_RUN * stage.writes[0].tensor.size
        is_sorted_freely = self.sorts_once and not has_long_runs
        if self.masked and self.masked.points <= 16 * _MASKED_FOR_A_THREAD * full:
            most = _MASKED_FOR_A_THREAD * full * (16 if has_long_runs else 1)
            most = _MASKED_FOR_AN_ATOMIC * (stage.points + full) if self.atomic else most
            suits[Algorithm.MASKED] = self.masked.points <= most and not is_sorted_freely
        if self.atomic and not is_direct:
            suits[Algorithm.ATOMIC] = not is_sorted_freely
        return {**suits, Algorithm.SORTED: True} if self.key_stage else suits

    def default_for(self, algorithm: str) -> Plan:
        algorithm = algorithm if algorithm in self._suitability else Algorithm.SERIAL
        points = self._stage.points // (self._updates if algorithm == Algorithm.SERIAL else 1)
        return Plan(algorithm, threads_for(points, self._device))

    def default(self) -> Plan:
        suitable = (algorithm for algorithm, suits in self._suitability.items() if suits)
        return self.default_for(next(suitable, Algorithm.SERIAL))

    def candidates(self) -> Iterator[Plan]:
        return map(self.default_for, self._suitability)


def _as_masked(stage: Stage, numerics: Numerics) -> Stage | None:
    """The scatter as a masked reduction: each element visits every update, and takes its own."""
    if not (found := update_of(stage)):
        return None
    (monoid, update), write = found, stage.writes[0]
    dtype = update.dtype
    if dtype.is_narrow or not combiners.may_reorder(monoid, dtype, numerics):
        return None
    element = index.counter(index.fresh_name(), write.tensor.size)
    neutral, acc = neutral_element(monoid, dtype), new_variable(dtype)
    is_meant = all_of([write.guard, within(write.offset - element, 0, 0)])
    summands = (ops.Select(is_meant, update, neutral),)
    body = combiners.monoid_body([monoid], [dtype])
    assert write.old
    return replace(
        stage,
        axes=axes_in([element]),
        writes=(Write(write.tensor, element, monoid(write.old, acc), ALWAYS, write.old),),
        reduce_axes=stage.axes,
        reductions=(Reduction(body, (neutral,), summands, (acc,), (neutral,)),),
        ordered=frozenset(),
    )


def _number_bits(count: int) -> int:
    return (count - 1).bit_length()


def _key_stage(stage: Stage) -> Stage | None:
    """Makes a sort key for each update: its target in the high bits, its number in the low.

    Sorted, each target's updates are one run, in their order. Dropped ones go last.
    """
    write, keyed = stage.writes[0], keyed_axes(stage)
    bits = _number_bits(volume(keyed))
    if (needed := bits + write.tensor.size.bit_length()) >= 64:
        return None
    word = U32 if needed <= 32 else U64
    target = ops.where(write.guard, from_index(start_of(stage), word), write.tensor.size)
    number = number_of(keyed)
    keys = Tensor((volume(keyed),), word, stage.location)
    key = Write(keys, number, target << bits | from_index(number, word))
    return Stage(tuple(keyed), (key,), location=stage.location)


def order_test(keys: Tensor) -> Stage:
    """Writes 1 if the keys are sorted already, and else 0."""
    at, acc, one = index.new_axis(keys.size - 1), new_variable(I32), ops.scalar(1, I32)
    ascends = ops.convert(Load(keys, at) < Load(keys, at + 1), I32)
    least = Reduction(combiners.monoid_body([ops.Min], [I32]), (one,), (ascends,), (acc,), (one,))
    write = Write(Tensor((), I32, keys.location), ZERO, acc)
    return Stage((), (write,), (at,), (least,), location=keys.location)


def in_key_order(stage: Stage, keys: Tensor) -> Stage:
    keyed, turn = keyed_axes(stage), index.new_axis(keys.size)
    update = IndexCast(Load(keys, turn) & (1 << _number_bits(keys.size)) - 1)
    axes = turn, *(axis for axis in stage.axes if axis not in keyed)
    point = point_at(keyed, clip(update, 0, keys.size - 1))
    return stage.substitute(point, axes=axes, ordered=frozenset([turn]))


@contextmanager
def _accumulating(
    code: KernelBuilder, stage: Stage, point: Point
) -> Iterator[Callable[[Point], None]]:
    """Holds a point's targets in registers. What it gives applies the update at another point."""
    at, writes = Substitution(point), stage.writes
    offsets = [at(write.offset) for write in writes]
    cells = [code.private(write.tensor.dtype) for write in writes]
    for cell, write, offset in zip(cells, writes, offsets):
        code.write(cell, code.read(write.tensor, offset))

    def apply(other: Point) -> None:
        olds = {w.old: code.read(cell) for w, cell in zip(writes, cells) if w.old}
        value = Substitution({**point, **olds, **other})
        code.store([Element(cell, ZERO, value(w.value)) for cell, w in zip(cells, writes)])

    yield apply
    for cell, write, offset in zip(cells, writes, offsets):
        code.write(write.tensor, code.read(cell), offset)


def emit_sorted_scatter(code: KernelBuilder, grid: Grid) -> None:
    """The thread at the head of each run applies all of it."""
    assert grid.keys
    (stage,), keys = grid.stages, grid.keys
    turn, count = stage.axes[0], keys.size

    def target(at: Index) -> Value:
        return Load(keys, at) >> _number_bits(count)

    with each_row(code, stage.axes, Team.of(code, 1, 0)) as (point, guards):
        at = Substitution(point)
        head: Index = at(turn)
        is_head = within(head, 0, 0) | target(clip(head - 1, 0, count)).ne(target(head))
        is_kept = at(stage.writes[0].guard)
        with code.when(*guards, is_head, is_kept), _accumulating(code, stage, point) as apply:
            code.write(cursor := code.private(I64), head)
            with code.forever():
                now = code.read(cursor)
                code.leave_unless(now < count)
                place = code.below(now, count)
                code.leave_unless(target(place).eq(target(head)))
                apply({turn: place})
                code.write(cursor, now + 1)


def emit_matched_scatter(code: KernelBuilder, grid: Grid) -> None:
    """Each update finds the first and the last with its target. The first applies them all."""
    (stage,) = grid.stages
    keyed, start, guard = keyed_axes(stage), start_of(stage), stage.writes[0].guard
    axes, count = [*keyed, *(x for x in stage.axes if x not in keyed)], volume(keyed)
    with each_row(code, axes, Team.of(code, 1, 0)) as (point, guards):
        at = Substitution(point)

        def matches(number: Index) -> Value:
            other = Substitution(point | point_at(keyed, number))
            return all_of([other(guard), within(other(start) - at(start), 0, 0)])

        with code.when(*guards, at(guard)):
            own, first, last = from_index(at(number_of(keyed)), I32), *map(code.private, [I32] * 2)
            code.write(first, own)
            with code.loop(count, unroll=32) as number:
                found = ops.Select(matches(number), from_index(number, I32), own)
                code.write(first, ops.Min(code.read(first), found))
                code.write(last, ops.Max(code.read(last), found))
            with (
                code.when(code.read(first).eq(own)),
                _accumulating(code, stage, point) as apply,
                code.loop(code.below(code.read(last) - own, count) + 1) as step,
            ):
                number = code.below(own + from_index(step, I32), count)
                with code.when(matches(number)):
                    apply(point_at(keyed, number))


def hoist_indices(block: Block) -> Block:
    """Moves out of loops the invariant stages that give a scatter's indices, to sort them once."""
    steps: list[Step] = []
    for step in block.steps:
        if isinstance(step, Loop):
            moved = _invariant_index_kernels(step)
            body = Block(tuple(x for x in step.body.steps if x not in moved), step.body.results)
            steps += moved
            step = step.with_blocks([step.test, body])
        steps.append(step)
    return Block(tuple(steps), block.results)


def _invariant_index_kernels(loop: Loop) -> list[Kernel]:
    kernels = [step for step in loop.body.steps if isinstance(step, Kernel)]
    writers = Counter(tensor for step in loop.body.steps for tensor in step.writes)
    invariant, needed, found = set(loop.uses), set[Tensor](), list[Kernel]()
    for kernel in kernels:
        is_whole = not kernel.consumes and all(writers[x] == 1 for x in kernel.writes)
        if is_whole and invariant.issuperset(kernel.uses):
            invariant.update(kernel.writes)
        for write in (stage.writes[0] for stage in kernel.stages if stage.ordered):
            needed.update(load.tensor for load in loads_in([write.offset, write.guard]))
    for kernel in reversed(kernels):
        if invariant.issuperset(kernel.writes) and not needed.isdisjoint(kernel.writes):
            needed.update(kernel.uses)
            found.append(kernel)
    return found[::-1]
