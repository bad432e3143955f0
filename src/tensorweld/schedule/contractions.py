"""Plans a contraction: its vector axis, register tile, packing, cache blocks and prefetching.

The plan follows from the `Machine` and is carried on the stage. `packing` makes the copies that it
asks for, `tiling` gives each task one of its cache blocks, and `blocked_nests` builds its loops.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field
from functools import partial

from tensorweld.dataclass import dataclass
from tensorweld.ir import costs, ops
from tensorweld.ir.index import Axis, volume
from tensorweld.ir.kernel import ContractionPlan, Packing, Stage
from tensorweld.ir.machine import Machine
from tensorweld.ir.node import Value
from tensorweld.ir.scalars import Load, Tensor, first_load, loads_in
from tensorweld.ir.steps import Kernel
from tensorweld.ir.types import BF16, F16
from tensorweld.ir.walk import topological
from tensorweld.schedule.choices import Choice, Schedule, choose
from tensorweld.schedule.estimate import best_vector_axis, estimate, may_vectorize
from tensorweld.schedule.panels import packing_stage
from tensorweld.schedule.register_tiles import (
    RegisterTile,
    even_heights,
    is_one_instruction,
    register_tiles,
    rows_in_flight,
    tail_rows,
)

CONTRACTION = "product"
IsInvariant = Callable[[Tensor], bool]

_WORTH_A_CHOICE = 1 << 13
_MOST_GROWTH = 16
_ROWS_FOR_A_COPY = 12
_ROWS_FOR_QUANTIZED_PANELS = 4
_QUANTIZED_ROWS = 8
"""Spilling accumulators costs less than unpacking again, so this holds with few registers too."""
_ROWS_FOR_WIDE_WEIGHTS = 24
_COLUMNS_FOR_A_TRANSPOSE = 128
_PANELS_IN_L2, _LEAST_DEPTH = 8, 256
_PARTIALS = 4
"""An operand is this many times as large as the partial results of split-K."""
_UNROLL = 4
_FEW_ROWS, _FEW_TILES = 6, 256
_STREAMS = 16
"""Rows of a matrix that the hardware prefetchers can follow at once."""
_PANEL_AHEAD, _WIDEST_PANEL = 2048, 256


def plan_contraction(
    kernel: Kernel, machine: Machine, is_invariant: IsInvariant
) -> ContractionPlan | None:
    """For a kernel of one stage, before fusion. A tuning record may overrule any part."""
    (stage,) = kernel.stages
    asked: Schedule = {}
    if stage.operands and not stage.summand_bounds and stage.points >= _WORTH_A_CHOICE:
        invariant = tuple(filter(is_invariant, kernel.uses))
        neighbours = partial(_neighbours, stage, machine, is_invariant)
        asked = choose(Choice(CONTRACTION, kernel, {}, neighbours, invariant))
    return _Planner(stage, machine, is_invariant, asked).plan()


def plan_along(stage: Stage, axis: Axis, machine: Machine) -> ContractionPlan:
    """For a part of a contraction that its plan no longer fits. Its operands stay as they are."""
    return _Planner(stage, machine).along(axis)


def can_outline(stage: Stage, axis: Axis) -> bool:
    """Whether a microkernel can do the sums: from zero, through pointers that move evenly."""
    if axis not in stage.axes or stage.summand_bounds or stage.ordered or not stage.reorders:
        return False
    if any(r.inits != (ops.scalar(0, stage.accumulators[0].dtype),) for r in stage.reductions):
        return False
    operands = (x for pair in stage.operands for x in pair)
    loads = [first_load(x) for x in operands]
    axes = *stage.reduce_axes, axis
    strides = (load and load.offset.stride(x) for load in loads for x in axes)
    return bool(loads and stage.reduce_axes) and all(
        stride is not None and stride >= 0 for stride in strides
    )


def _is_plain(operand: Value) -> bool:
    """Whether it goes from memory to a register in one instruction."""
    load = first_load(operand)
    return load is (operand.parts[0] if isinstance(operand, ops.Word) else operand)


@dataclass(frozen=True)
class _Planner:
    stage: Stage
    machine: Machine
    is_invariant: IsInvariant = lambda tensor: tensor.is_constant
    asked: Schedule = field(default_factory=dict)

    def _knob(self, name: str, default: int) -> int:
        return int(self.asked.get(name, default))

    def plan(self) -> ContractionPlan | None:
        stage = self.stage
        if stage.quantized_loads:
            return self._of_quantized_weights()
        plain_axis, plain_cycles = best_vector_axis(stage, stage.lanes(self.machine))
        cycles = {x: self._cycles_if_packed(x) for x in stage.axes[::-1] if self._may_pack(x)}
        ranked = [x for x in sorted(cycles, key=cycles.__getitem__) if cycles[x] < math.inf]
        rank = self._knob("panels", -1)
        if rank < 0:
            rank = int(bool(ranked) and cycles[ranked[0]] < plain_cycles)
            if not rank and plain_axis in ranked and self._wants_panels(plain_axis):
                rank = 1 + ranked.index(plain_axis)
        if rank and ranked:
            axis = ranked[:rank][-1]
            return self.along(axis, self._packing(axis), self._packs_rows(axis))
        if plain_axis and stage.operands_along(plain_axis):
            return self.along(plain_axis, packs_rows=self._packs_rows(plain_axis))
        return None

    def along(
        self, axis: Axis, panels: Packing = Packing.NONE, packs_rows: bool = False
    ) -> ContractionPlan:
        stage, machine = self.stage, self.machine
        if stage.quantized_loads:
            return self._quantized_along(axis, panels)
        is_outlined = self._is_outlined(axis, panels, packs_rows)
        row_axis, rows, registers = self._tile(axis, is_outlined)
        width = min(registers * stage.accumulator_lanes(machine), axis.extent)
        step_bytes = width * sum(x.dtype.itemsize for x in stage.operands_along(axis))
        depth = self._depth(axis, panels, step_bytes) if is_outlined else 0
        is_in_l1 = stage.reduction_size * step_bytes < machine.cache_bytes(1)
        # The hardware keeps up with a cache line in each step, where prefetches only take slots.
        is_fast = machine.line_bytes < step_bytes <= _WIDEST_PANEL
        ahead = _PANEL_AHEAD if is_fast and row_axis and not is_in_l1 else 0
        return ContractionPlan(
            axis,
            width,
            row_axis,
            rows,
            tail_rows(rows, rows_in_flight(stage, registers)),
            panels,
            packs_rows,
            depth,
            # If a product's addition is apart, LLVM reassociates an unrolled loop and spills.
            self._knob("unroll", _UNROLL if is_one_instruction(stage, machine) else 1),
            self._knob("ahead", ahead),
            self._part(axis, rows * width, step_bytes) if is_outlined else 0,
        )

    def _part(self, axis: Axis, tile: int, step_bytes: int) -> int:
        """Split-K, if a panel would leave L2 before it is read, or the results make few tasks."""
        stage, wide = self.stage, self.stage.operands_along(axis)
        length, outputs = stage.reduction_size, volume(stage.axes)
        if stage.dynamic_axes or outputs * costs.FEW_OUTPUTS <= length:  # tiling splits those
            return 0
        largest = max(volume(x.symbols) for pair in stage.operands for x in pair)
        has_few_tasks = outputs < _FEW_TILES * tile
        least = (2 if has_few_tasks else 4) * self.machine.thresholds.sum_block
        part = max(least, _PARTIALS * outputs * length // largest)
        is_hoisted = self._is_hoisted(wide)
        pays = has_few_tasks or length * step_bytes > self.machine.max_tile_bytes
        return self._knob("part", part if pays and length >= 4 * part and not is_hoisted else 0)

    def _tile(self, axis: Axis, is_outlined: bool) -> RegisterTile:
        tiles = register_tiles(self.stage, axis, self.machine, is_outlined)
        asked = (
            tile
            for tile in tiles
            if tile[1:] == (self._knob("rows", tile.rows), self._knob("registers", tile.registers))
        )
        return next(asked, tiles[0])

    def _is_outlined(self, axis: Axis, panels: Packing, packs_rows: bool) -> bool:
        """A call, and accumulators that pass through memory, take a long sum to repay.

        Very few results are summed in line, in several chains.
        """
        stage = self.stage
        is_long = stage.reduction_size >= self.machine.thresholds.microkernel_steps
        is_long &= 2 * volume(stage.axes) > costs.IN_FLIGHT * stage.accumulator_lanes(self.machine)
        if not self._knob("depth", is_long) or axis not in stage.axes or stage.summand_bounds:
            return False
        wide = stage.operands_along(axis)
        copied = (x for pair in stage.operands for x in pair)
        copies = {
            x: Load(write.tensor, write.offset)
            for x in copied
            if (panels if x in wide else packs_rows)
            for write in packing_stage(stage, x, ()).writes
        }
        return can_outline(stage.with_operands(copies), axis)

    def _depth(self, axis: Axis, panels: Packing, step_bytes: int) -> int:
        """A block of a panel, and of all the rows of a task that pass over it, stay in L2."""
        stage, machine = self.stage, self.machine
        pitch = 0 if panels else self._pitch(axis)
        depth = machine.cache_bytes(2) // _PANELS_IN_L2 // max(step_bytes, pitch)
        depth = max(depth, _LEAST_DEPTH)
        if pitch > self._short_pitch():
            # Each step reads another row of the matrix, and later register tiles find it in L1.
            is_reread = stage.typical(stage.axes_outside(stage.operands_along(axis))) > _FEW_ROWS
            depth = _STREAMS * (4 if is_reread else 1)
            depth //= 1 if pitch % machine.critical_stride else 2
        return self._knob("depth", min(depth, 4 * machine.thresholds.sum_block))

    def _pitch(self, axis: Axis) -> int:
        """The bytes between reduction steps of the vector operand, or 0 if it stays in L2."""
        loads = filter(None, map(first_load, self.stage.operands_along(axis)))
        return max(map(self._step_bytes, filter(self._is_large, loads)), default=0)

    def _short_pitch(self) -> int:
        """Up to this, a block of whole rows stays in L2."""
        return self.machine.max_tile_bytes // _LEAST_DEPTH

    def _step_bytes(self, load: Load) -> int:
        return abs(load.offset.stride(self.stage.reduce_axes[-1]) or 0) * load.dtype.itemsize

    def _is_large(self, load: Load) -> bool:
        nbytes = min(volume(load.symbols) * load.dtype.itemsize, load.tensor.nbytes)
        return nbytes > self.machine.max_tile_bytes

    def _reuse(self, operand: Value) -> int:
        return volume(self.stage.axes_outside([operand]))

    def _may_pack(self, axis: Axis) -> bool:
        stage = self.stage
        is_one_sided = all((axis in x.symbols) != (axis in y.symbols) for x, y in stage.operands)
        in_place = map(self._is_read_in_place, stage.operands_along(axis))
        return may_vectorize(stage, axis) and is_one_sided and not any(in_place)

    def _is_read_in_place(self, operand: Value) -> bool:
        """Whether it is the filled part of a buffer such as a cache, or few rows would reuse it."""
        if operand.symbols.isdisjoint(self.stage.dynamic_axes):
            return False
        is_updated = any(load.tensor.base for load in loads_in([operand]))
        return self._reuse(operand) < _ROWS_FOR_A_COPY or is_updated

    def _grows_much(self, operand: Value) -> bool:
        sizes = (load.tensor.size for load in loads_in([operand]))
        return volume(operand.symbols) > _MOST_GROWTH * max([self.machine.cache_bytes(1), *sizes])

    def _cycles_if_packed(self, axis: Axis) -> float:
        stage, lanes = self.stage, self.stage.lanes(self.machine)
        wide = stage.operands_along(axis)
        total = estimate(stage, axis, lanes, dense=set(topological(wide)))
        for operand in wide:
            if self._grows_much(operand):
                return math.inf
            _, cycles = best_vector_axis(packing_stage(stage, operand, (axis,)), lanes)
            is_hoisted = self._is_hoisted([operand])
            total += cycles / costs.PACKED_USES if is_hoisted else cycles + costs.PACKING_SETUP
        return total

    def _wants_panels(self, axis: Axis) -> bool:
        """Rows of a wide matrix lie far apart, which wastes most of the cache and the TLB.

        And a word whose parts lie apart takes shuffles, however narrow the matrix.
        """
        stage, machine = self.stage, self.machine
        wide, most = stage.operands_along(axis), stage.points / machine.thresholds.panel_reuse
        apart = loads_in(x for x in wide if isinstance(x, ops.Word) and not first_load(x))
        far = [*filter(None, map(first_load, wide))]
        is_small = sum(volume(x.symbols) * x.dtype.itemsize for x in far) <= machine.cache_bytes(1)
        if is_small or (plan := self.along(axis)).width >= axis.extent:
            far = []
        if far and plan.depth and not stage.dynamic_axes and (pitch := self._pitch(axis)):
            # Blocks of the sum keep such a matrix in cache with no copy, if less well.
            if pitch <= self._short_pitch() and 4 * pitch % machine.critical_stride:
                most /= costs.SHORT_BLOCK_REUSE
            else:
                most /= costs.BLOCK_REUSE / (1 if pitch % machine.critical_stride else 2)
        return any(self._is_hoisted([x]) or volume(x.symbols) <= most for x in (*apart, *far))

    def _is_hoisted(self, operands: Sequence[Value]) -> bool:
        """Whether their panels are made once. A slice that each trip moves is packed in each."""
        return all(self.is_invariant(load.tensor) for load in loads_in(operands))

    def _packing(self, axis: Axis) -> Packing:
        """Narrow weights stay narrow, but for bytes that many rows would each have to widen."""
        stage = self.stage
        halves = (BF16, F16) if self.machine.converts_halves else (BF16,)

        def stays_narrow(x: Value) -> bool:
            part = x.parts[0] if isinstance(x, ops.Word) else x
            load = first_load(part)
            if not load or not load.tensor.is_constant or load.dtype.bits >= part.dtype.bits:
                return False
            if part is x:
                return load.dtype in halves or (load.dtype.is_integer and load.dtype.bits >= 8)
            return stage.typical(stage.axes_outside([x])) < _ROWS_FOR_WIDE_WEIGHTS

        is_narrow = all(map(stays_narrow, stage.operands_along(axis)))
        return Packing.LOADS if is_narrow else Packing.VALUES

    def _packs_rows(self, axis: Axis) -> bool:
        """A row's scalars must cost one load each, and should not each take a new cache line."""
        stage, lanes = self.stage, self.stage.accumulator_lanes(self.machine)
        others = stage.operands_across(axis)
        if axis not in stage.axes or not others or not stage.reduce_axes:
            return False
        if any(self._is_read_in_place(x) or self._grows_much(x) for x in others):
            return False

        def pays(x: Value) -> bool:
            if not (load := first_load(x)) or not _is_plain(x):
                return self._reuse(x) >= 2 * lanes and volume(x.symbols) > lanes
            is_strided = self._step_bytes(load) >= self.machine.line_bytes and self._is_large(load)
            is_whole = volume(x.symbols) <= load.tensor.size
            return is_strided and is_whole and self._reuse(x) >= _COLUMNS_FOR_A_TRANSPOSE

        return bool(self._knob("row_panels", any(map(pays, others))))

    def _of_quantized_weights(self) -> ContractionPlan | None:
        stage = self.stage
        if not (columns := stage.weight_axes):
            return None
        is_hoisted = all(self.is_invariant(load.tensor) for load in stage.quantized_loads)
        is_reused = volume(stage.axes) >= _ROWS_FOR_QUANTIZED_PANELS * volume(columns)
        return self.along(columns[-1], Packing.LOADS) if is_hoisted or is_reused else None

    def _quantized_along(self, axis: Axis, panels: Packing) -> ContractionPlan:
        """A panel is one register wide for any rows, so one token and many share the weights."""
        stage = self.stage
        row_axis = next(reversed(stage.axes_outside(stage.quantized_loads)), None)
        rows = even_heights(row_axis.extent, _QUANTIZED_ROWS)[0][1] if row_axis else 1
        tail = tail_rows(rows, -(-rows // 2))
        width = min(self.machine.vector_bytes // 4, axis.extent)
        return ContractionPlan(axis, width, row_axis, rows, tail, panels)


def _neighbours(
    stage: Stage, machine: Machine, is_invariant: IsInvariant, best: Schedule
) -> Iterator[Schedule]:
    """The next best tiles by the cost model come first."""
    plan = _Planner(stage, machine, is_invariant, best).plan()
    changes: list[Schedule] = [{"panels": n} for n in (1, 0, 2)]
    if plan:
        tiles = register_tiles(stage, plan.vector, machine, plan.depth > 0)
        shapes = [{"rows": x.rows, "registers": x.registers} for x in tiles[:12]]
        depths = (2 * plan.depth, plan.depth // 2, 0) if plan.depth > 1 else (_LEAST_DEPTH,)
        changes = [
            *shapes[:4],
            *changes,
            {"row_panels": int(not plan.packs_rows)},
            *({"depth": n} for n in depths),
            {"ahead": 0 if plan.ahead else _PANEL_AHEAD},
            {"part": 0 if plan.part else _PARTIALS * _LEAST_DEPTH},
            {"unroll": 1 if plan.unroll > 1 else _UNROLL},
            *shapes[4:],
        ]
    return ({**best, **change} for change in changes)
