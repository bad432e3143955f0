"""Speculative vectorization of a recurrence that forgets its start, as a stable filter does.

Each lane takes one chunk of the trips, and guesses its first state by running the end of the chunk
before. The guess is right, to the bit, once two runs on the same inputs have merged. Nothing is
kept unless every lane began exactly where its neighbour ended, so results are those of the loop.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from tensorweld.analysis.loops import is_pure, loop_info
from tensorweld.fusion.costs import delays_from
from tensorweld.ir import costs, ops
from tensorweld.ir.machine import Machine
from tensorweld.ir.node import Forward, Node, Parameter, Result, Value
from tensorweld.ir.ops import While
from tensorweld.ir.ops.reductions import MONOIDS
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import I32
from tensorweld.ir.walk import substitute, topological
from tensorweld.rewrites.batching.batch import Batch, Operand, UnbatchableError, as_batch
from tensorweld.rewrites.batching.budget import fits, largest
from tensorweld.rewrites.batching.nested import vmap_region
from tensorweld.rewrites.batching.vectorized_loop import VectorizedLoop

_FEW_LANES, _MANY_LANES, _LONG_CHUNK = 16, 32, 2048
_LARGEST_STATE, _MOST_NODES = 16, 300
_LEAST_SAVING = 1 << 17
"""Cycles in each run of the loop, to repay compiling its body three more times."""
_SAVING_PER_FORCED_NODE = 1 << 14
"""What reads no data is mostly an integrator under a forcing term, whose probe seldom merges."""
_WARM_UP, _LEAST_WARM_UP = 3, 64
"""A lane warms up for this many times the trips that the probe took to merge, and some more."""


class _Recurrence(NamedTuple):
    states: list[int]
    """The carries that feed back. The others count, accumulate or store what they are given."""
    inputs: list[Value]
    """The body's values that the states depend on, and that depend on no state."""
    outputs: list[Value]
    """What the other carries need."""
    step: Region
    """From the states and the inputs, to the next states and the outputs."""


def speculate(main: Region, machine: Machine) -> Region:
    def visit(loop: Node) -> Node | None:
        if not isinstance(loop, While) or not (recurrence := _recurrence_of(loop)):
            return None
        if not _pays(loop, recurrence, machine):
            return None
        try:
            results = _speculated(loop, recurrence)
        except UnbatchableError:
            return None
        return Forward(tuple(results)) if should_run(OptKind.SPECULATE, loop) else None

    return main.transform(visit)


def _accumulates(carry: Value, following: Value) -> bool:
    """A sum or the like never forgets."""
    while isinstance(following, (*MONOIDS, ops.Sub)):
        chain = [x for x in following.inputs if carry in topological([x])]
        if len(chain) != 1 or not isinstance(chain[0], Parameter | type(following)):
            return False
        following = chain[0]
    return following is carry


def _recurrence_of(loop: While) -> _Recurrence | None:
    info, (params, nexts) = loop_info(loop), (loop.body.params, loop.body.results)
    if (info.trip_count or 0) not in range(costs.SPECULATED_TRIPS, 1 << 31) or not is_pure(loop):
        return None
    if len(loop.body.nodes) > _MOST_NODES:
        return None
    small = (at for at, x in enumerate(nexts) if x.size <= _LARGEST_STATE)
    varying = (at for at in small if params[at] not in info.independent)
    states = [at for at in varying if not _accumulates(params[at], nexts[at])]
    own, roots = [params[at] for at in states], [nexts[at] for at in states]
    chain = {*topological(roots, info.independent), *own}
    if not 0 < sum(x.size for x in own) <= _LARGEST_STATE or not all(map(_suits_lanes, chain)):
        return None
    if any(isinstance(x, Parameter) and x not in own for x in chain):
        return None
    chain |= {x for x in loop.body.nodes if isinstance(x, Result) and x.op in chain}
    rest = [x for at, x in enumerate(nexts) if at not in states]
    outputs = [x for x in _read_by(rest, topological(rest, chain)) if x in chain]
    read = _read_by(roots, [x for x in loop.body.nodes if x in chain])
    inputs = [x for x in read if x not in chain and not isinstance(x, ops.Splat)]
    if info.invariant.issuperset(inputs):
        return None  # With no inputs to follow, it is chaotic, periodic or soon at rest.
    fresh = parameters(x.type for x in (*own, *inputs))
    step = Region(fresh, substitute([*roots, *outputs], dict(zip((*own, *inputs), fresh))))
    return _Recurrence(states, inputs, outputs, step)


def _pays(loop: While, recurrence: _Recurrence, machine: Machine) -> bool:
    """Whether waiting for the chain takes much longer than transposing what goes in and out."""
    info, count = loop_info(loop), len(recurrence.states)
    delays = delays_from(recurrence.step, recurrence.step.params[:count])
    chain = costs.LATENCY * max(delays.get(x, 0) for x in recurrence.step.results[:count])
    moved = (x for x in (*recurrence.inputs, *recurrence.outputs) if x not in info.invariant)
    nbytes, trips = sum(x.type.nbytes for x in moved), info.trip_count or 0
    is_cached = 2 * trips * nbytes <= machine.cache_bytes(3)
    moving = nbytes * (costs.TRANSPOSED_BYTE if is_cached else costs.TRANSPOSED_FAR_BYTE)
    sources = topological(loop.captures)
    is_forced = not any(
        isinstance(x, Parameter | ops.Constant) and x.size >= trips for x in sources
    )
    least = max(_LEAST_SAVING, is_forced * _SAVING_PER_FORCED_NODE * len(recurrence.step.nodes))
    return trips * (chain - moving) >= least and chain >= 2 * moving


def _suits_lanes(node: Node) -> bool:
    is_narrow = all(x.size <= _LARGEST_STATE**2 for x in node.types)
    return is_narrow and not isinstance(node, While | ops.Routine | ops.ForeignCall)


def _read_by(roots: Sequence[Value], nodes: Sequence[Node]) -> list[Value]:
    read = dict.fromkeys([*roots, *(x for node in nodes for x in node.operands)])
    return [x for x in read if isinstance(x, Value)]


def _speculated(loop: While, recurrence: _Recurrence) -> Sequence[Value]:
    """The loop itself makes the trips that are left: all of them, or those past the last chunk."""
    trips = loop_info(loop).trip_count or 0
    lanes = _MANY_LANES if trips >= _MANY_LANES * _LONG_CHUNK else _FEW_LANES
    chunk = trips // lanes
    probed, has_merged = _probe(loop, recurrence.states, chunk // 2)
    warm_up = probed * _WARM_UP + _LEAST_WARM_UP
    is_right, finals, tables = _passes(loop, recurrence, lanes, chunk, warm_up)
    if not fits(tables, largest([*loop.inputs, *loop.body.nodes]), trips, native=True):
        raise UnbatchableError
    done = _other_carries(loop, recurrence, [_by_trip(x) for x in tables], lanes * chunk)
    carries: Sequence[Value] = [finals.get(at, x) for at, x in enumerate(done)]
    carries = _if(is_right, carries, loop.inits, [*loop.inputs, *tables, *finals.values()])
    carries = _if(has_merged, carries, loop.inits, [*loop.inputs, warm_up])
    return While(tuple(carries), loop.captures, loop.cond, loop.body).results


def _differ(xs: Sequence[Value], ys: Sequence[Value], kept: int = 0) -> Value:
    """In any bit, along all but so many last axes."""

    def bits(x: Value) -> Value:
        return ops.bitcast(x, x.dtype.unsigned) if x.dtype.is_float else x

    pairs = zip(map(bits, xs), map(bits, ys))
    tests = (ops.reduce(ops.Or, x.ne(y), range(x.rank - kept)) for x, y in pairs)
    return functools.reduce(operator.or_, tests)


def _probe(loop: While, states: Sequence[int], most: int) -> tuple[Value, Value]:
    """How many trips it takes for runs from two starts to merge, and whether they did."""
    count = len(states)

    def are_apart(*xs: Value) -> Value:
        return _differ(xs[:count], [xs[count + at] for at in states])

    def trip(number: Value, *xs: Value) -> Sequence[Value]:
        given, others = xs[count:], dict(zip(states, xs))
        first = loop.body.inline(*given)
        second = loop.body.inline(*(others.get(at, x) for at, x in enumerate(given)))
        needed = {*states, *loop_info(loop).steps}
        nexts = (x if at in needed else given[at] for at, x in enumerate(first))
        return number + 1, *(second[at] for at in states), *nexts

    moved = (~x if x.dtype.is_bool else x + 1 for x in (loop.inits[at] for at in states))
    number, *ends = While.of(
        (ops.scalar(0, I32), *moved, *loop.inits),
        loop.captures,
        lambda number, *xs: (number < most) & are_apart(*xs),
        trip,
    ).results
    return number, ~are_apart(*ends)


def _in_lanes(x: Value, shape: Sequence[int]) -> Batch:
    """Lanes are the last axis, so that vectors are dense."""
    return Batch.of(x, (*range(1, x.rank), 0), (x.shape[-1], *shape))


def _lanes_last(x: Operand, lanes: int) -> Value:
    batch = as_batch(x, lanes)
    return batch.arranged((*range(1, len(batch.shape)), 0))


def _by_row(table: Batch, lanes: int, chunk: int) -> Value:
    rest = table.shape[1:]
    chunks = ops.reshape(ops.slice_axis(table.stacked, 0, 0, lanes * chunk), (lanes, chunk, *rest))
    return ops.transpose(chunks, (*range(1, chunks.rank), 0))


def _by_trip(rows: Value) -> Value:
    chunks = ops.transpose(rows, (rows.rank - 1, *range(rows.rank - 1)))
    return ops.reshape(chunks, (chunks.shape[0] * chunks.shape[1], *chunks.shape[2:]))


def _passes(
    loop: While, recurrence: _Recurrence, lanes: int, chunk: int, warm_up: Value
) -> tuple[Value, dict[int, Value], Sequence[Value]]:
    """Whether the lanes came to agree, the last lane's final states, and the outputs by row."""
    inits, count = [loop.inits[at] for at in recurrence.states], len(recurrence.states)
    operands = VectorizedLoop(loop).values(recurrence.inputs)
    given = [_by_row(x, lanes, chunk) if isinstance(x, Batch) else x for x in operands]
    shapes = (x.type.with_shape((chunk, *x.shape, lanes)) for x in recurrence.outputs)
    blanks = [ops.Undefined(type_) for type_ in shapes]
    carried = count + len(blanks)

    def trip(row: Value, *xs: Value) -> Sequence[Value]:
        states = [_in_lanes(x, x.shape[:-1]) for x in xs[:count]]
        inputs = (
            _in_lanes(ops.dynamic_index(x, row), own.shape[1:]) if isinstance(own, Batch) else x
            for x, own in zip(xs[carried:], operands)
        )
        results = [
            _lanes_last(x, lanes) for x in vmap_region(recurrence.step, [*states, *inputs], lanes)
        ]
        stores = zip(xs[count:carried], results[count:])
        return row + 1, *results[:count], *(ops.dynamic_update_index(x, row, y) for x, y in stores)

    def one_pass(number: Value, first: Value, _: Value, *xs: Value) -> Sequence[Value]:
        ends, tables, captures = xs[:count], xs[count:carried], xs[carried:]

        def starts_after(ends: Sequence[Value]) -> list[Value]:
            before = (ops.slice_axis(x, x.rank - 1, 0, lanes - 1) for x in ends)
            pairs = zip((ops.reshape(x, (*x.shape, 1)) for x in captures), before)
            return [ops.concat(pair, pair[0].rank - 1) for pair in pairs]

        starts = starts_after(ends)
        inner = While.of((first, *starts, *tables), captures[count:], lambda n, *_: n < chunk, trip)
        moved = _differ(starts, starts_after(inner.results[1 : 1 + count]), kept=1)
        wrong = ops.reduce(ops.Add, ops.convert(moved, I32), [0])
        return number + 1, ops.scalar(0, I32), ops.where(number.eq(0), 1, wrong), *inner.results[1:]

    def goes_on(number: Value, _: Value, wrong: Value, *xs: Value) -> Value:
        """After the warm-up, a pass puts at least one more lane right, and mostly all."""
        return (wrong > 0) & (wrong <= lanes // 3) & (number < lanes // 2)

    first = ops.Max(chunk - warm_up, ops.scalar(0, I32))
    guesses = (ops.broadcast_leading(x, (*x.shape, lanes)) for x in inits)
    _, _, wrong, *results = While.of(
        (ops.scalar(0, I32), first, ops.scalar(1, I32), *guesses, *blanks),
        (*inits, *given),
        goes_on,
        one_pass,
    ).results
    finals = (ops.index_axis(x, x.rank - 1, lanes - 1) for x in results[:count])
    return wrong.eq(0), dict(zip(recurrence.states, finals)), results[count:]


def _other_carries(
    loop: While, recurrence: _Recurrence, tables: Sequence[Value], trips: int
) -> Sequence[Value]:
    """The loop with its recurrence's values at hand, which the rules will batch."""
    params, shared = loop.body.params, len(loop.captures)
    nexts = [params[at] if at in recurrence.states else x for at, x in enumerate(loop.body.results)]

    def trip(number: Value, carries: Sequence[Value], captures: Sequence[Value]) -> Sequence[Value]:
        rows = (ops.dynamic_index(x, number) for x in captures[shared:])
        known = dict(zip(params, (*carries, *captures[:shared])))
        new = substitute(nexts, known | dict(zip(recurrence.outputs, rows)))
        return [carries[at] if at in recurrence.states else x for at, x in enumerate(new)]

    return ops.fori_loop(trips, loop.inits, [*loop.captures, *tables], trip)


def _if(
    condition: Value, taken: Sequence[Value], skipped: Sequence[Value], ready: Sequence[Value]
) -> Sequence[Value]:
    """A branch that holds all the work of its results but for what leads to the `ready` values."""
    before = {x for x in topological(ready) if not isinstance(x, ops.Splat | ops.Undefined)}
    results = [*taken, *skipped]
    captures = [x for x in _read_by(results, topological(results, before)) if x in before]
    params = parameters(x.type for x in captures)
    arms = (Region(params, substitute(xs, dict(zip(captures, params)))) for xs in (skipped, taken))
    return ops.Case(condition, tuple(captures), tuple(arms)).results
