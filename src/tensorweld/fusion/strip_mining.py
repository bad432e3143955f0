"""Strip mining: a computation on all pairs becomes a loop over strips, in linear memory.

Fusion stores a value that is read along two different axes, as a gradient reads each pair's force.
Here such a value exists one strip at a time. Where a strip needs a total over all strips, a second
loop computes the strips again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import field
from typing import Any, NamedTuple, cast

from tensorweld.dataclass import dataclass
from tensorweld.fusion.strips import (
    Axes,
    Cut,
    Strip,
    as_stack,
    has_strips,
    operand_axes,
    reduction_axes,
)
from tensorweld.ir import accumulation, ops
from tensorweld.ir.node import MultiOp, Node, Result, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.reductions import neutral_element
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import F32, F64, I32
from tensorweld.ir.walk import on_demand, substitute, topological, transform, users_of
from tensorweld.rewrites.costs import work

LARGE = 1 << 21
"""Elements. A smaller tensor may as well be stored."""
_STRIP = 1 << 19
_FEWEST_ROWS = 64
_EXPANSIONS = 4096, 512, 64, 12
"""By how much the pairs outnumber all that goes in and comes out. The first that holds is used."""
_MOST_RECOMPUTED = 4

_FREE = ops.Splat | ops.Iota


class _Exit(NamedTuple):
    """A small op that reads pairs."""

    op: Node
    axes: Axes
    axis: int | None
    """Of its result. None means that strips give partial results."""

    @property
    def extent(self) -> int:
        cuts = zip(self.op.operands, self.axes)
        return next((x.types[0].shape[axis] for x, axis in cuts if axis is not None), 0)

    @property
    def results(self) -> Sequence[Value]:
        return self.op.results if isinstance(self.op, MultiOp) else (cast(Value, self.op),)


def _exits(op: Node, numerics: Numerics) -> Iterator[_Exit]:
    for axis in range(op.types[0].rank):
        if axes := operand_axes(op, axis):
            yield _Exit(op, axes, axis)
    if numerics.reorders or not op.types[0].dtype.is_inexact:
        yield from (_Exit(op, axes, None) for axes in reduction_axes(op))


@dataclass
class _Loop:
    pairs: set[Node]
    exits: list[_Exit] = field(default_factory=list)
    computed: dict[Cut, list[Cut]] = field(default_factory=dict)
    """Each strip that the loop computes, with its operands."""
    dependent: set[Node] = field(default_factory=set)
    """What needs one of the exits, and so cannot be captured."""

    def _is_inside(self, node: Node) -> bool:
        return node in self.pairs or node in self.dependent

    def needs(self, exit_: _Exit) -> dict[Cut, list[Cut]] | None:
        """The strips that this exit adds, or None if the loop cannot compute them."""
        added: dict[Cut, list[Cut]] = {}
        pending = list(zip(exit_.op.operands, exit_.axes))
        while pending:
            node, axis = cut = pending.pop()
            if self._is_inside(node) and cut not in self.computed and cut not in added:
                if axis is None or (axes := operand_axes(node, axis)) is None:
                    return None
                added[cut] = list(zip(node.operands, axes))
                pending += added[cut]
        return added

    def add(self, exit_: _Exit, needs: dict[Cut, list[Cut]]) -> None:
        self.exits.append(exit_)
        self.computed |= needs
        self.dependent.add(exit_.op)

    def extend(self, later: Sequence[Node], numerics: Numerics) -> None:
        """Take in each later exit that shares pairs with the loop."""
        for node in later:
            if not self.dependent.isdisjoint(node.operands):
                self.dependent.add(node)
            if node in self.pairs or self.pairs.isdisjoint(node.operands):
                continue
            for exit_ in _exits(node, numerics):
                needs = self.needs(exit_) if exit_.extent == self.exits[0].extent else None
                read = [
                    *zip(node.operands, exit_.axes),
                    *(x for xs in (needs or {}).values() for x in xs),
                ]
                if needs is not None and any(x in self.computed for x in read):
                    self.add(exit_, needs)
                    break

    def rows(self) -> int:
        """A divisor of the extent, if one is near the aim."""
        extent = self.exits[0].extent
        widest = max(node.types[0].size for node, _ in self.computed) // extent
        aim = min(max(_STRIP // widest, _FEWEST_ROWS), extent // 4)
        near = sorted(range(aim // 2 + 1, 3 * aim // 2), key=lambda n: (n % 4 > 0, abs(n - aim)))
        return next((n for n in near if extent % n == 0), aim)


class _LoopBuilder:
    def __init__(self, loop: _Loop) -> None:
        self._loop, self._extent, rows = loop, loop.exits[0].extent, loop.rows()
        (self._counter,) = parameters([ops.scalar(0, I32).type])
        # The last strip overlaps the one before it, if need be.
        last = ops.scalar(self._extent - rows, I32)
        self._strip = Strip(
            ops.Min(self._counter, last) if self._extent % rows else self._counter, rows
        )
        self._captures: dict[Value, Value] = {}
        self._built: dict[Any, Any] = {}

    def _captured(self, x: Value) -> Value:
        if isinstance(x, _FREE):
            return x
        if isinstance(x, ops.Broadcast | ops.Reshape):
            return cast(Value, x.replace(x=self._captured(x.x)))
        return self._captures.get(x) or self._captures.setdefault(x, parameters([x.type])[0])

    def _build(self, root: Any) -> Any:
        computed: Any = self._loop.computed
        for cut, needs in on_demand(root, self._built, lambda x: computed.get(x, ())):
            node, axis = cut
            if cut in computed or (axis is not None and isinstance(node, _FREE)):
                self._built[cut] = self._strip.of(node, axis, [self._built[x] for x in needs])
            else:
                whole = self._captured(node)
                self._built[cut] = whole if axis is None else self._strip.cut(whole, axis)
        return self._built[root]

    def _unrepeated(self, x: Value, axis: int | None, neutral: Value) -> Value:
        if axis is None or self._strip.start is self._counter:
            return x
        is_new = self._strip.positions(x.shape, axis) >= ops.broadcast(self._counter, x.shape)
        return ops.Select(is_new, x, ops.broadcast(neutral, x.shape))

    def _carries(self, exit_: _Exit) -> Iterator[tuple[Value, Value, Value]]:
        """For each result: its init, its parameter and its next value."""
        op, axes, axis = exit_
        operands = [self._build(cut) for cut in zip(op.operands, axes)]
        if axis is not None:
            strips = exit_._replace(op=self._strip.of(op, axis, operands)).results
            for whole, strip in zip(exit_.results, strips):
                (carry,), starts = parameters([whole.type]), self._strip.starts(whole, axis)
                yield ops.Undefined(whole.type), carry, ops.DynamicUpdateSlice(carry, strip, starts)
            return
        (whole,) = exit_.results
        monoid = op.monoid if isinstance(op, ops.Reduce) else ops.Add
        assert monoid
        operands = [
            self._unrepeated(x, axis, neutral_element(monoid, x.dtype))
            for x, axis in zip(operands, axes)
        ]
        init: Value
        init = neutral = neutral_element(monoid, whole.dtype)
        if isinstance(op, ops.Reduce):
            init, operands[-1] = op.inits[0], neutral
        part, dtype = op.with_operands(operands), whole.dtype
        if dtype.is_float and monoid in (ops.Add, ops.Mul):
            dtype = accumulation.at_least(dtype, F64 if dtype is F32 else F32)
            if isinstance(part, ops.Reduce):
                part = accumulation.widened(part, F32)
            else:
                part = part.replace(dtype=accumulation.at_least(part.dtype, F32))
        (carry,), (partial,) = (
            parameters([whole.type.with_dtype(dtype)]),
            exit_._replace(op=part).results,
        )
        start = ops.broadcast(ops.convert(init, dtype), whole.shape)
        yield start, carry, monoid(carry, ops.convert(partial, dtype))

    def results(self, exits: Sequence[_Exit]) -> dict[Node, Value]:
        first = ops.scalar(0, I32), self._counter, self._counter + self._strip.rows
        inits, carries, nexts = zip(first, *(x for exit_ in exits for x in self._carries(exit_)))
        loose = [*carries, *self._captures.values()]

        def body(*params: Value) -> Sequence[Value]:
            return substitute(nexts, dict(zip(loose, params)))

        loop = ops.While.of(inits, [*self._captures], lambda i, *_: i < self._extent, body)
        old = (x for exit_ in exits for x in exit_.results)
        return {x: ops.convert(new, x.dtype) for x, new in zip(old, loop.results[1:])}


def _pairs_around(seed: Node, users: dict[Node, list[Node]], least: int) -> tuple[set[Node], bool]:
    """The large nodes that are connected to the seed, and whether all could go by strips."""
    found, pending = {seed}, [seed]
    while pending:
        node = pending.pop()
        if not all(map(has_strips, (node, *users[node]))):
            return found, False
        # The operands of a small user too, since it reads all of them in one loop.
        for x in (*node.operands, *users[node], *(y for z in users[node] for y in z.operands)):
            if x.types[0].size >= least and x not in found and not isinstance(x, _FREE):
                found.add(x)
                pending.append(x)
    return found, True


def _best_loop(nodes: Sequence[Node], pairs: set[Node], numerics: Numerics) -> _Loop | None:
    """For the first exit: the loop that takes in most others."""
    at = next(n for n, x in enumerate(nodes) if x not in pairs and not pairs.isdisjoint(x.operands))
    loops = []
    for exit_ in _exits(nodes[at], numerics):
        loop = _Loop(pairs)
        if exit_.extent >= 4 * _FEWEST_ROWS and (needs := loop.needs(exit_)):
            loop.add(exit_, needs)
            loop.extend(nodes[at + 1 :], numerics)
            loops.append(loop)
    return max(loops, key=lambda loop: len(loop.exits), default=None)


def _mined(roots: Sequence[Value], pairs: set[Node], numerics: Numerics) -> Sequence[Value] | None:
    budget = _MOST_RECOMPUTED * work(*pairs)
    while not pairs.isdisjoint(nodes := topological(roots)):
        if not pairs.isdisjoint(roots) or not (loop := _best_loop(nodes, pairs, numerics)):
            return None
        if (budget := budget - work(*(node for node, _ in loop.computed))) < 0:
            return None
        every = {x for exit_ in loop.exits for x in exit_.results}
        outside = {*roots, *(x for node in topological(roots, every) for x in node.operands)}
        read = [exit_ for exit_ in loop.exits if not outside.isdisjoint(exit_.results)]
        remaining = [x for x in nodes if x in pairs and isinstance(x, Value)]
        new = substitute([*roots, *remaining], _LoopBuilder(loop).results(read))
        roots, pairs = new[: len(roots)], set(new[len(roots) :])
        pairs |= {x.op for x in pairs if isinstance(x, Result)}
    return roots


def _mined_region(region: Region, numerics: Numerics) -> Region:
    roots = stacked = transform(region.results, as_stack)
    declined: set[Node] = set()
    is_changed = True
    while is_changed:
        users, is_changed = users_of(topological(roots)), False
        large = [x for x in users if has_strips(x) and x.types[0].size >= LARGE]
        for seed in sorted(large, key=lambda x: -x.types[0].size):
            if seed in declined:
                continue
            for expansion in _EXPANSIONS:
                pairs, is_closed = _pairs_around(seed, users, seed.types[0].size // expansion)
                if is_closed and (mined := _mined(roots, pairs, numerics)):
                    roots, is_changed = tuple(mined), True
                    break
            if is_changed:
                break
            declined |= pairs
    return region if roots is stacked else Region(region.params, roots)


def strip_mine(main: Region, numerics: Numerics) -> Region:
    """Every computation on all pairs that can go by strips, also in loops and branches."""

    def visit(node: Node) -> Node:
        return node.with_regions([_mined_region(x, numerics) for x in node.regions])

    is_large = any(type_.size >= LARGE for node in main.all_nodes() for type_ in node.types)
    return _mined_region(main.transform(visit), numerics) if is_large else main
