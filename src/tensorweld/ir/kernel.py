"""Stages, like `linalg.generic`: an iteration space, and what to write at each point of it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from tensorweld.cached import cached_property
from tensorweld.dataclass import dataclass
from tensorweld.ir import ops
from tensorweld.ir.costs import DYNAMIC_SLACK
from tensorweld.ir.index import (
    ZERO,
    Axis,
    Index,
    Within,
    axes_in,
    clip,
    const,
    counter,
    fresh_name,
    minimum,
    row_axes,
    volume,
    within,
)
from tensorweld.ir.location import UNKNOWN, Location
from tensorweld.ir.loops import strip_mine
from tensorweld.ir.machine import Machine
from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops.reductions import neutral_element
from tensorweld.ir.records import replace
from tensorweld.ir.region import Region
from tensorweld.ir.scalars import (
    Load,
    Substitution,
    Tensor,
    Variable,
    first_load,
    loads_in,
    simplify,
)
from tensorweld.ir.types import BOOL
from tensorweld.ir.walk import topological

ALWAYS = ops.scalar(True, BOOL)
_MOVES = Load | ops.Splat | ops.Select | Within | ops.And
"""Narrow floats pass through these as they are. Arithmetic widens them."""


@dataclass(frozen=True)
class Write:
    tensor: Tensor
    offset: Index
    value: Value
    guard: Value = ALWAYS
    old: Variable | None = None
    """The element's previous value, for a read-modify-write such as a scatter."""

    def substitute(self, new: Callable[[Any], Any]) -> Write:
        return Write(self.tensor, new(self.offset), new(self.value), new(self.guard), self.old)


@dataclass(frozen=True)
class Reduction:
    """Combines `summands` along `Stage.reduce_axes`, with any `body`, into `accumulators`."""

    body: Region
    inits: tuple[Value, ...]
    summands: tuple[Value, ...]
    accumulators: tuple[Variable, ...]
    neutral: tuple[Value, ...] | None = None
    """Set if it may be reassociated: the neutral elements that partial results start from."""
    contracts: bool = False
    """The summand is a product that may be fused with its addition, as one instruction."""
    quantized_loads: tuple[Value, ...] = ()
    """The summand's loads of quantized weights and their scales."""
    in_order: Region | None = None
    """A cheaper body, for a summand that comes after all that the accumulators have seen."""

    def substitute(self, new: Callable[[Any], Any]) -> Reduction:
        neutral = self.neutral and tuple(map(new, self.neutral))
        inits, summands = tuple(map(new, self.inits)), tuple(map(new, self.summands))
        loads = tuple(map(new, self.quantized_loads))
        return replace(self, inits=inits, summands=summands, neutral=neutral, quantized_loads=loads)

    def combine(self, accs: Sequence[Value], summands: Sequence[Value]) -> tuple[Value, ...]:
        if self.contracts and isinstance(summands[0], ops.Mul):
            return (ops.Fma(summands[0].x, summands[0].y, accs[0], is_exact=False),)
        if self.contracts and isinstance(summands[0], ops.WordDot):
            return (summands[0].replace(start=accs[0]),)
        return (self.in_order or self.body).inline(*accs, *summands)

    @property
    def factors(self) -> tuple[Value, Value] | None:
        """If its summand is a product: two elements, or two words."""
        match self.summands:
            case (ops.Mul(x, y) | ops.WordDot(_, (x,), (y,)),):
                return x, y
        return None

    def merging(self, partials: Iterable[Value]) -> Reduction:
        """The second half of a split reduction, whose summands are the first half's results."""
        return replace(
            self, summands=tuple(partials), contracts=False, quantized_loads=(), in_order=None
        )

    @property
    def is_float_sum(self) -> bool:
        sums = (x for x in self.body.results if isinstance(x, ops.Add) and x.dtype.is_float)
        return self.neutral is not None and any(sums)


class Knobs(NamedTuple):
    """A stage's tuned schedule, where 0 is the default. Knobs name no axis, so survive tiling."""

    vector: int = 0  # the vector axis's rank in the cost model
    registers: int = 0  # for one vector
    rows: int = 0  # the unroll-and-jam factor of another parallel axis
    unroll: int = 0  # the unroll factor of the reduction loop
    ahead: int = 0  # the prefetch distance for weights, in bytes, or negative for no prefetching
    scalar: int = 0  # 1 for plain loops, for a stage that takes longer to compile than to run


UNTUNED = Knobs()


class Packing(IntEnum):
    """What a contraction's panels hold."""

    NONE = 0
    VALUES = 1  # the operand, ready to multiply
    LOADS = 2  # the narrow or quantized elements that it is computed from


class ContractionPlan(NamedTuple):
    """How a contraction runs on a CPU. `schedule.contractions` chooses it."""

    vector: Axis
    width: int
    """The register tile's lanes along `vector`, and so a panel's."""
    row_axis: Axis | None
    rows: int
    """The register tile's height. A microkernel takes them from all row axes, not only this."""
    tail: int
    """The height of the tiles that end a dynamic count of rows."""
    panels: Packing = Packing.NONE
    packs_rows: bool = False
    depth: int = 0
    """The reduction steps in a cache block, which is one call of a microkernel. 0 for none."""
    unroll: int = 1
    """Of the microkernel's innermost loop."""
    ahead: int = 0
    """The prefetch distance within a panel, in bytes."""
    part: int = 0
    """For split-K: the reduction steps of one task, which leaves partial results. 0 for all."""
    follows_rows: bool = False
    """Its sum is split by tiles of rows, which the product before it has left in cache."""

    def following(self, successors: Mapping[Axis, Sequence[Index]]) -> ContractionPlan | None:
        """On the axes that take the place of its own, unless its register tile no longer fits."""

        def follow(axis: Axis | None, least: int) -> Axis | None:
            found = axes_in(successors.get(axis, [axis])) if axis else ()
            return found[-1] if found and found[-1].extent >= least else None

        vector = follow(self.vector, self.width)
        row_axis = follow(self.row_axis, 1 if self.depth else self.rows)
        fits = row_axis or self.depth or not self.row_axis
        return self._replace(vector=vector, row_axis=row_axis) if vector and fits else None


@dataclass(frozen=True, eq=False)
class Stage:
    axes: tuple[Axis, ...]
    writes: tuple[Write, ...]
    reduce_axes: tuple[Axis, ...] = ()
    reductions: tuple[Reduction, ...] = ()
    is_scan: bool = False
    ordered: frozenset[Axis] = frozenset()
    """Axes with a loop-carried dependence: their writes may collide, and so keep their order."""
    is_packing: bool = False
    bounds: tuple[Index, ...] = ()
    """Dynamic loop bounds, each as `last - axis`. Points where one is negative may be skipped.

    Nothing needs what they write, so a loop may as well run on to the end of a vector or a tile.
    """
    summand_bounds: tuple[Index, ...] = ()
    """Likewise, but summands past these must be left out: a loop stops exactly, or is `masked`."""
    plan: ContractionPlan | None = None
    knobs: Knobs = UNTUNED
    location: Location = UNKNOWN
    origins: tuple[Node, ...] = ()
    """The graph's ops whose work it does. They are listed only while `remarks` has a listener."""

    @cached_property
    def summand_nodes(self) -> list[Node]:
        """What is computed inside the reduction loops."""
        return topological(x for reduction in self.reductions for x in reduction.summands)

    @cached_property
    def write_nodes(self) -> list[Node]:
        """What is computed outside them: the inits and the epilogue."""
        inits = [init for reduction in self.reductions for init in reduction.inits]
        written = (x for write in self.writes for x in (write.value, write.offset, write.guard))
        return topological([*inits, *written])

    @cached_property
    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(self.summand_nodes + self.write_nodes))

    @cached_property
    def loads(self) -> list[Load]:
        loads = [node for node in self.nodes if isinstance(node, Load)]
        return list(dict.fromkeys(loads + loads_in(self.all_bounds))) if self.all_bounds else loads

    @cached_property
    def accesses(self) -> list[tuple[Tensor, Index]]:
        accesses: tuple[Load | Write, ...] = *self.loads, *self.writes
        return [(x.tensor, x.offset) for x in accesses]

    @cached_property
    def all_axes(self) -> tuple[Axis, ...]:
        return self.axes + self.reduce_axes

    @property
    def accumulators(self) -> list[Variable]:
        return [x for reduction in self.reductions for x in reduction.accumulators]

    @cached_property
    def reduction_size(self) -> int:
        return volume(self.reduce_axes)

    @cached_property
    def points(self) -> int:
        return volume(self.all_axes)

    @property
    def work(self) -> int:
        """Scalar operations: a cheap stand-in for cycles."""
        return self.points * len(self.nodes)

    @cached_property
    def typical_work(self) -> int:
        return self.typical(self.all_axes) * len(self.nodes)

    def lanes(self, machine: Machine) -> int:
        """How many of its elements fill a vector register."""
        return machine.vector_bytes // self._widest

    @cached_property
    def _widest(self) -> int:
        values = [n for n in self.nodes if isinstance(n, Value) and not isinstance(n, Index)]
        # A scalar such as a size or a loop's counter fills no vector.
        dtypes = {n.dtype for n in values if n.symbols} or {x.tensor.dtype for x in self.writes}
        only_moves = not self.reductions and all(isinstance(n, _MOVES) for n in values)
        floats = [max(x.itemsize, 1 if only_moves else 4) for x in dtypes if x.is_float]
        return max(floats or [dtype.itemsize for dtype in dtypes])

    def accumulator_lanes(self, machine: Machine) -> int:
        return machine.vector_bytes // max(acc.dtype.itemsize for acc in self.accumulators)

    @property
    def reorders(self) -> bool:
        """Whether its reductions may be reassociated."""
        return not self.is_scan and all(r.neutral is not None for r in self.reductions)

    @property
    def all_bounds(self) -> tuple[Index, ...]:
        return self.bounds + self.summand_bounds

    @cached_property
    def dynamic_axes(self) -> tuple[Axis, ...]:
        return tuple(filter(self._bounds_on, self.all_axes)) if self.all_bounds else ()

    def _bounds_on(self, axis: Axis) -> list[Index]:
        bounds = self.all_bounds if axis in self.reduce_axes else self.bounds
        falling = (x for x in bounds if (x.stride(axis) or 0) < 0)
        return [x for x in falling if self.falls_by_row(x)]

    def falls_by_row(self, bound: Index) -> bool:
        """Whether it is monotonic, or will be in a tile that has one point of `ragged_axes`."""
        rows = row_axes(bound)
        axes = (x for x in self.all_axes if x in bound.symbols and x not in rows)
        return rows.isdisjoint(self.reduce_axes) and all((bound.stride(x) or 0) < 0 for x in axes)

    @cached_property
    def ragged_axes(self) -> tuple[Axis, ...]:
        """Those along which a bound on another axis varies."""
        return tuple(x for x in self.axes if any(x in row_axes(y) for y in self.all_bounds))

    def is_monotonic(self, bound: Index) -> bool:
        """Whether it falls evenly along each of its axes, so that a loop can stop at it."""
        return all((bound.stride(x) or 0) < 0 for x in self.all_axes if x in bound.symbols)

    def count(self, axis: Axis, placed: Mapping[Any, Value] | None = None) -> Index:
        """How much of an axis is within the bounds, with the others at 0 unless `placed`."""
        counts = []
        for bound in filter(self.is_monotonic, self._bounds_on(axis)):
            origin = {x: ZERO if x is axis else (placed or {}).get(x, ZERO) for x in self.all_axes}
            counts.append(Substitution(origin)(bound) // -(bound.stride(axis) or 0) + 1)
        least = functools.reduce(minimum, counts) if counts else const(axis.extent)
        return clip(least, 0, axis.extent)

    @cached_property
    def _typical(self) -> dict[Axis, int]:
        """The geometric mean of each count's range, or a share of it if it may be 0."""
        found = {axis: axis.extent for axis in self.dynamic_axes}
        for axis in self.dynamic_axes:
            for bound in self._bounds_on(axis):
                end = Substitution(dict.fromkeys(bound.symbols, ZERO))(bound) + 1
                count = math.sqrt(end.lo * end.hi) if end.lo > 0 else max(end.hi / DYNAMIC_SLACK, 1)
                found[axis] = min(found[axis], math.ceil(count / -(bound.stride(axis) or 0)))
        return found

    def typical(self, axes: Iterable[Axis]) -> int:
        """The points of these axes that are within the bounds in a typical call."""
        return math.prod([self._typical.get(axis, axis.extent) for axis in axes])

    @cached_property
    def masked(self) -> Stage:
        """With neutral summands past `summand_bounds`, so that its loops may overrun them."""
        tests = [within(bound, 0, bound.hi) for bound in self.summand_bounds]

        def mask(x: Value, fill: Value) -> Value:
            return functools.reduce(lambda x, test: simplify(ops.Select(test, x, fill)), tests, x)

        def masked(reduction: Reduction) -> Reduction:
            first, monoids = reduction.summands[0], ops.monoids_of(reduction.body)
            if not monoids:  # It has no neutral element, so its summands have kept their masks.
                return reduction
            if reduction.contracts and isinstance(first, ops.Mul):
                product = ops.Mul(*(mask(x, ops.scalar(0, x.dtype)) for x in first.inputs))
                return replace(reduction, summands=(product,))
            fills = map(neutral_element, monoids, (x.dtype for x in reduction.summands))
            return replace(reduction, summands=tuple(map(mask, reduction.summands, fills)))

        return replace(self, reductions=tuple(map(masked, self.reductions))) if tests else self

    @cached_property
    def quantized_loads(self) -> list[Load]:
        found = (x for reduction in self.reductions for x in reduction.quantized_loads)
        return list(dict.fromkeys(x for x in found if isinstance(x, Load) and x.symbols))

    @cached_property
    def weight_axes(self) -> tuple[Axis, ...]:
        """The parallel axes that index quantized weights."""
        return tuple(a for a in self.axes if any(a in x.symbols for x in self.quantized_loads))

    @property
    def is_contraction(self) -> bool:
        return bool(self.operands or self.quantized_loads)

    @cached_property
    def operands(self) -> list[tuple[Value, Value]]:
        """If this is a contraction, the left and right operand of each reduction."""
        found = []
        for reduction in self.reductions:
            if self.is_scan or not (pair := reduction.factors):
                return []
            free_axes = (pair[0].symbols ^ pair[1].symbols).intersection(self.axes)
            if reduction.quantized_loads or not free_axes:
                return []
            found.append(pair)
        return found

    @cached_property
    def operand_loads(self) -> list[Load]:
        return [load for pair in self.operands for x in pair if (load := first_load(x))]

    def operands_along(self, axis: Axis) -> list[Value]:
        """The operands of a contraction that vary along the axis."""
        return list(dict.fromkeys(x for pair in self.operands for x in pair if axis in x.symbols))

    def operands_across(self, axis: Axis) -> list[Value]:
        operands = dict.fromkeys(x for pair in self.operands for x in pair)
        return [x for x in operands if axis not in x.symbols]

    def axes_outside(self, operands: Sequence[Value]) -> list[Axis]:
        """The parallel axes along which these operands are invariant."""
        return [axis for axis in self.axes if not any(axis in x.symbols for x in operands)]

    def with_operands(self, new: Mapping[Value, Value]) -> Stage:
        """A contraction with some of its operands replaced."""
        products = (reduction.summands[0] for reduction in self.reductions)
        summands = (x.with_operands(new.get(y, y) for y in x.inputs) for x in products)
        pairs = zip(self.reductions, summands)
        return replace(self, reductions=tuple(replace(r, summands=(x,)) for r, x in pairs))

    @cached_property
    def largest_operand(self) -> int:
        """The bytes of the largest tensor that it contracts."""
        return max([load.tensor.nbytes for load in self.operand_loads], default=0)

    def substitute(self, replacements: Mapping[Any, Value], **changes: Any) -> Stage:
        new = Substitution(replacements)
        writes = tuple(write.substitute(new) for write in self.writes)
        reductions = tuple(reduction.substitute(new) for reduction in self.reductions)
        if self.all_bounds:
            for name, bounds in ("bounds", self.bounds), ("summand_bounds", self.summand_bounds):
                changes.setdefault(name, tuple(x for x in map(new, bounds) if x.lo < 0))
        return replace(self, writes=writes, reductions=reductions, **changes)

    def reindex(
        self, replacements: Mapping[Any, Value], successors: Mapping[Axis, Sequence[Index]]
    ) -> Stage:
        """Substitute, and replace each axis of the iteration space by its successors."""

        def follow(axes: Any) -> tuple[Axis, ...]:
            return axes_in(new for axis in axes for new in successors.get(axis, [axis]))

        axes, reduced, ordered = map(follow, (self.axes, self.reduce_axes, self.ordered))
        space = {"axes": axes, "reduce_axes": reduced, "ordered": frozenset(ordered)}
        return self.substitute(
            replacements, **space, plan=self.plan and self.plan.following(successors)
        )

    def split(self, axis: Axis, inner_extent: int) -> tuple[Stage, Index, Index]:
        """The stage with an axis split evenly in two, and the outer and inner one."""
        outer = counter(fresh_name(), axis.extent // inner_extent)
        inner = counter(fresh_name(), inner_extent)
        stage = self.reindex({axis: outer * inner_extent + inner}, {axis: (outer, inner)})
        return stage, outer, inner

    def peel(self, axis: Axis, step: int) -> Iterator[tuple[Stage, Index]]:
        """The stage on the whole steps of an axis and on the remainder, each with its new axis."""
        for start, count, size in strip_mine(0, axis.extent, step):
            part = counter(fresh_name(), count * size)
            yield self.reindex({axis: part + start}, {axis: (part,)}), part
