"""Stages: an index space, and scalar expressions that say what to write at each point of it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tensorweld.cached import cached_property
from tensorweld.ir import ops
from tensorweld.ir.index import Axis, Index, Within, axes_in, counter, fresh_name, volume
from tensorweld.ir.location import UNKNOWN, Location
from tensorweld.ir.loops import strip_mine
from tensorweld.ir.machine import Machine
from tensorweld.ir.node import Node, Value
from tensorweld.ir.region import Region
from tensorweld.ir.scalars import Load, Substitution, Tensor, Variable
from tensorweld.ir.types import BOOL
from tensorweld.ir.walk import topological

ALWAYS = ops.scalar(True, BOOL)


@dataclass(frozen=True)
class Write:
    tensor: Tensor
    offset: Index
    value: Value
    guard: Value = ALWAYS
    old: Variable | None = None
    """Stands, in the stage's values, for what the element held before."""

    def substitute(self, new: Substitution) -> Write:
        return Write(self.tensor, new(self.offset), new(self.value), new(self.guard), self.old)


@dataclass(frozen=True)
class Reduction:
    """Combines `terms` along the stage's `over` axes. The stage's writes use the `totals`."""

    body: Region
    inits: tuple[Value, ...]
    summands: tuple[Value, ...]
    accumulators: tuple[Variable, ...]
    neutral: tuple[Value, ...] | None = None
    """Set if the terms may be combined in any order: what a partial result starts from."""
    contracts: bool = False
    """The term is a product that may be added without being rounded first."""
    quantized_loads: tuple[Value, ...] = ()
    """In a product with quantized weights, the elements of those that a term reads."""

    def substitute(self, new: Substitution) -> Reduction:
        neutral = self.neutral and tuple(map(new, self.neutral))
        inits, summands = tuple(map(new, self.inits)), tuple(map(new, self.summands))
        quantized_loads = tuple(map(new, self.quantized_loads))
        return Reduction(
            self.body, inits, summands, self.accumulators, neutral, self.contracts, quantized_loads
        )

    def combine(self, accs: Sequence[Value], summands: Sequence[Value]) -> tuple[Value, ...]:
        if self.contracts and isinstance(summands[0], ops.Mul):
            return (ops.Fma(summands[0].x, summands[0].y, accs[0]),)
        return self.body.inline(*accs, *summands)

    @property
    def is_float_sum(self) -> bool:
        sums = (x for x in self.body.results if isinstance(x, ops.Add) and x.dtype.is_float)
        return self.neutral is not None and any(sums)


class Knobs(NamedTuple):
    """How the tuner wants a stage run on a CPU. A zero leaves the matter to the heuristics.

    None names an axis, so they still hold once the stage is cut into tiles and its axes merged.
    """

    vector: int = 0
    """How far down the cost model's ranking the vector axis is."""
    registers: int = 0
    """How many registers a vector spans."""
    rows: int = 0
    """How many points of another parallel axis are done at once."""
    unroll: int = 0
    """How many terms are taken in one trip."""
    panels: int = 0
    """1 packs no operand of a product, and 2 + n packs along the nth best axis."""
    row_panels: int = 0
    """1 leaves the rows of a packed product where they are, and 2 packs them too."""
    ahead: int = 0
    """How many bytes ahead a stream of weights is fetched. A negative number fetches none."""


UNTUNED = Knobs()


@dataclass(frozen=True, eq=False)
class Stage:
    axes: tuple[Axis, ...]
    writes: tuple[Write, ...]
    reduce_axes: tuple[Axis, ...] = ()
    reductions: tuple[Reduction, ...] = ()
    is_scan: bool = False
    """The writes happen after every term, as in a cumulative sum."""
    ordered: frozenset[Axis] = frozenset()
    """Axes along which writes may land on one element, and so must keep their order."""
    is_packing: bool = False
    """It only lays an operand out for another stage."""
    bound: Index | None = None
    """A count, less the position along an axis. Points where it is negative may be skipped.

    Nothing depends on what they would write, and their terms are guarded so as to be neutral.
    """
    knobs: Knobs = UNTUNED
    location: Location = UNKNOWN
    origins: tuple[Node, ...] = ()
    """The graph's ops whose work it does. They are listed only while `remarks` has a listener."""

    @cached_property
    def summand_nodes(self) -> list[Node]:
        """What is computed for each term of the reductions."""
        return topological(
            summand for reduction in self.reductions for summand in reduction.summands
        )

    @cached_property
    def write_nodes(self) -> list[Node]:
        """What is computed for each point that is written."""
        inits = [init for reduction in self.reductions for init in reduction.inits]
        written = (x for write in self.writes for x in (write.value, write.offset, write.guard))
        return topological([*inits, *written, *filter(None, [self.bound])])

    @cached_property
    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(self.summand_nodes + self.write_nodes))

    @cached_property
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]

    @property
    def accesses(self) -> list[tuple[Tensor, Index]]:
        return [(x.tensor, x.offset) for x in self.loads] + [
            (w.tensor, w.offset) for w in self.writes
        ]

    @property
    def points(self) -> int:
        return volume(self.axes) * volume(self.reduce_axes)

    @property
    def work(self) -> int:
        """Scalar operations: a cheap stand-in for cycles."""
        return self.points * len(self.nodes)

    def lanes(self, machine: Machine) -> int:
        """How many of its elements fill a vector register."""
        dtypes = {n.dtype for n in self.nodes if isinstance(n, Value) and not isinstance(n, Index)}
        floats = [max(dtype.itemsize, 4) for dtype in dtypes if dtype.is_float]
        return machine.vector_bytes // max(floats or [dtype.itemsize for dtype in dtypes])

    @property
    def reorders(self) -> bool:
        """Whether the `over` axes may be walked in any order."""
        return not self.is_scan and all(r.neutral is not None for r in self.reductions)

    @cached_property
    def dynamic_axes(self) -> tuple[Axis, ...]:
        """The axes that end early."""
        return tuple(
            x for x in (*self.axes, *self.reduce_axes) if self.bound and x in self.bound.symbols
        )

    @cached_property
    def unmasked(self) -> Stage:
        """The stage as it is at points that are live."""
        tests = (x for x in self.summand_nodes if isinstance(x, Within) and x.high == x.x.hi)
        guards = {test: ALWAYS for test in tests if test.x - test.low is self.bound}
        return self.substitute(guards) if guards else self

    @cached_property
    def quantized_loads(self) -> list[Load]:
        found = (x for reduction in self.reductions for x in reduction.quantized_loads)
        return list(dict.fromkeys(x for x in found if isinstance(x, Load) and x.symbols))

    @cached_property
    def weight_axes(self) -> tuple[Axis, ...]:
        """The axes that choose among quantized weights."""
        return tuple(
            axis for axis in self.axes if any(axis in x.symbols for x in self.quantized_loads)
        )

    @property
    def is_contraction(self) -> bool:
        return bool(self.operands or self.quantized_loads)

    @cached_property
    def operands(self) -> list[tuple[Value, Value]]:
        """If this is a contraction, the two factors of each of its sums."""
        found = []
        for reduction in self.reductions:
            summand = reduction.summands[0]
            if self.is_scan or not isinstance(summand, ops.Mul) or len(reduction.summands) > 1:
                return []
            if reduction.quantized_loads or (summand.x.symbols ^ summand.y.symbols).isdisjoint(
                self.axes
            ):
                return []
            found.append((summand.x, summand.y))
        return found

    @property
    def operand_loads(self) -> list[Load]:
        return [x for pair in self.operands for x in pair if isinstance(x, Load)]

    def substitute(self, replacements: Mapping[Any, Value], **changes: Any) -> Stage:
        new = Substitution(replacements)
        writes = tuple(write.substitute(new) for write in self.writes)
        reductions = tuple(reduction.substitute(new) for reduction in self.reductions)
        bound = self.bound and new(self.bound)
        return replace(self, writes=writes, reductions=reductions, bound=bound, **changes)

    def reindex(
        self, replacements: Mapping[Any, Value], successors: Mapping[Axis, Sequence[Index]]
    ) -> Stage:
        """Substitute, and put its successors in each axis's place."""

        def follow(axes: Any) -> tuple[Axis, ...]:
            return axes_in(new for axis in axes for new in successors.get(axis, [axis]))

        ordered = frozenset(follow(self.ordered))
        return self.substitute(
            replacements,
            axes=follow(self.axes),
            reduce_axes=follow(self.reduce_axes),
            ordered=ordered,
        )

    def split(self, axis: Axis, inner_extent: int) -> tuple[Stage, Index, Index]:
        """The stage with two axes in the place of one, and those two. The split must be even."""
        outer = counter(fresh_name(), axis.extent // inner_extent)
        inner = counter(fresh_name(), inner_extent)
        position = outer * inner_extent + inner
        return self.reindex({axis: position}, {axis: (outer, inner)}), outer, inner

    def peel(self, axis: Axis, step: int) -> Iterator[tuple[Stage, Index]]:
        """The stage on the whole steps of an axis and on the remainder, each with its new axis."""
        for start, count, size in strip_mine(0, axis.extent, step):
            part = counter(fresh_name(), count * size)
            yield self.reindex({axis: part + start}, {axis: (part,)}), part
