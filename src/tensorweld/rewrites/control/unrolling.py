"""Loops that make few trips, or none."""

from __future__ import annotations

import numpy as np

from tensorweld.analysis.loops import computed_from, facts_of, is_movable
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.ops import While
from tensorweld.ir.region import Region
from tensorweld.ir.types import Array
from tensorweld.ir.walk import topological
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import Literal, has_bounded_work, is_light, op_count, work
from tensorweld.rewrites.rule import Replacement, rule

_MOST_TRIPS = 16
_MOST_NATIVE_OPS = 640
_SMALL_WORK = 4096
_MOST_SIMULATED_OPS = 4096


def _known_carries(loop: While) -> list[int]:
    """The small inputs that are known at compile time on every trip."""
    params = loop.body.params
    sources: list[Node] = [p for p, x in zip(params, loop.inputs) if not isinstance(x, Literal)]
    sources += [node for node in loop.body.nodes if not _is_foldable(node)]
    unknown = facts_of(loop).reached_from(sources)
    return [index for index, param in enumerate(params) if param not in unknown]


def _is_foldable(node: Node) -> bool:
    simple = isinstance(node, Parameter | ops.Elementwise) or is_light(node)
    return simple and is_movable(node) and node.types[0].size <= _SMALL_WORK


def _simulated(loop: While, most: int) -> tuple[int, dict[int, Array]] | None:
    """The trip count and the known carries' last values, by running just those, `most` times."""
    inputs, facts = loop.inputs, facts_of(loop)
    tested = sorted(facts.tested)
    constant = all(isinstance(inputs[index], Literal) for index in tested)
    if not constant or not all(map(_is_foldable, loop.cond.nodes)):
        return None
    known = _known_carries(loop) if most else tested
    if not facts.tested.issubset(known):
        return None
    test = Region(tuple(loop.cond.params[index] for index in tested), loop.cond.results)
    following = (*loop.body.results, *loop.body.params[len(loop.inits) :])
    step = Region(tuple(loop.body.params[i] for i in known), tuple(following[i] for i in known))
    state = {index: inputs[index].evaluate() for index in known}
    for trip in range(most + 1):
        if not test.evaluate(*(state[index] for index in tested))[0]:
            return trip, state
        if trip < most:
            state = dict(zip(known, step.evaluate(*state.values())))
    return None


def _trips_up_to(loop: While, most: int) -> int | None:
    trips = facts_of(loop).trips
    if trips is not None:
        return trips if trips <= most else None
    found = _simulated(loop, most)
    return found[0] if found else None


@rule(While, benefit=3)
def while_const_prop(loop: While) -> Replacement:
    """A short loop on small constants is run now."""
    if not all(isinstance(x, Literal) and x.size <= _SMALL_WORK for x in loop.inputs):
        return None
    most = _MOST_SIMULATED_OPS // (len(loop.body.nodes) + len(loop.cond.nodes))
    if (facts_of(loop).trips or 0) > most or len(_known_carries(loop)) < len(loop.inputs):
        return None
    found = _simulated(loop, most)
    return [ops.constant(np.array(found[1][i])) for i in range(len(loop.inits))] if found else None


@rule(While, benefit=10)
def while_never_runs(loop: While) -> Replacement:
    """A loop whose test fails at once returns its initial values."""
    return loop.inits if _trips_up_to(loop, 0) == 0 else None


@rule(While, parameter=0)
def enzyme_hlo_unroll(loop: While, context: Context) -> Replacement:
    """Unroll loops of up to this many trips. With 0, unroll those where it pays."""
    trips = _trips_up_to(loop, context.parameter or _MOST_TRIPS)
    if trips is None or not (context.parameter or trips <= 1 or _pays(loop, trips, context)):
        return None
    # Copies of a random draw would be one node, and copies of a collective would share a channel.
    if trips > 1 and any(isinstance(node, ops.Rng | ops.Opaque) for node in loop.body.all_nodes()):
        return None
    carries: tuple[Value, ...] = loop.inits
    for _ in range(trips):
        carries = loop.body.inline(*carries, *loop.captures)
    return carries


def _pays(loop: While, trips: int, context: Context) -> bool:
    """Native code gains if the trips fuse, and text if it gets no longer."""
    known = _known_carries(loop)
    folded = computed_from(loop.body, (loop.body.params[index] for index in known))
    invariant = facts_of(loop).invariant
    # Constants fold, but those that differ from trip to trip remain as one op each.
    repeated = [node for node in loop.body.nodes if node not in folded and node not in invariant]
    if context.native:
        fuses = all(_fuses(node) for node in repeated)
        return fuses and trips * op_count(repeated) <= _MOST_NATIVE_OPS
    varying = {x for node in repeated for x in _data(node) if x in folded and x not in invariant}
    once = topological(x for node in repeated for x in _data(node) if x in invariant)
    return trips * (op_count(repeated) + len(varying)) + op_count(once) <= op_count([loop])


def _data(node: Node) -> tuple[Node, ...]:
    return (node.x,) if isinstance(node, ops.DynamicSlice) else node.operands


def _fuses(node: Node) -> bool:
    joins = isinstance(node, ops.Elementwise | ops.Gather) or is_light(node)
    is_small = has_bounded_work(node) and work(node) <= _SMALL_WORK
    return joins or (is_small and not isinstance(node, While))
