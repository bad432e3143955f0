"""Full unrolling, and constant folding of loops."""

from __future__ import annotations

import numpy as np

from tensorweld.analysis.loops import computed_from, is_pure, loop_info
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.ops import While
from tensorweld.ir.region import Region
from tensorweld.ir.types import Array
from tensorweld.ir.walk import topological
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import ConstantLike, has_bounded_work, is_cheap, op_count, work
from tensorweld.rewrites.rule import Replacement, rule

_MAX_TRIP_COUNT = 16
_MOST_NATIVE_OPS = 640
_SMALL_WORK = 4096
_MOST_SIMULATED_OPS = 4096


def _known_carries(loop: While) -> list[int]:
    """The small inputs that are known at compile time on every iteration."""
    params = loop.body.params
    sources = [node for node in loop.body.nodes if not _is_foldable(node)]
    sources += [p for p, x in zip(params, loop.inputs) if not isinstance(x, ConstantLike)]
    unknown = loop_info(loop).reached_from(sources)
    return [index for index, param in enumerate(params) if param not in unknown]


def _is_foldable(node: Node) -> bool:
    simple = isinstance(node, Parameter | ops.Elementwise) or is_cheap(node)
    return simple and is_pure(node) and node.types[0].size <= _SMALL_WORK


def _simulated(loop: While, most: int) -> tuple[int, dict[int, Array]] | None:
    """The trip count and the known carries' last values, by running just those, `most` times."""
    inputs, info = loop.inputs, loop_info(loop)
    read_by_cond = sorted(info.read_by_cond)
    constant = all(isinstance(inputs[index], ConstantLike) for index in read_by_cond)
    if not constant or not all(map(_is_foldable, loop.cond.nodes)):
        return None
    known = _known_carries(loop) if most else read_by_cond
    if not info.read_by_cond.issubset(known):
        return None
    cond = Region(tuple(loop.cond.params[index] for index in read_by_cond), loop.cond.results)
    following = (*loop.body.results, *loop.body.params[len(loop.inits) :])
    step = Region(tuple(loop.body.params[i] for i in known), tuple(following[i] for i in known))
    state = {index: inputs[index].evaluate() for index in known}
    for iteration in range(most + 1):
        if not cond.evaluate(*(state[index] for index in read_by_cond))[0]:
            return iteration, state
        if iteration < most:
            state = dict(zip(known, step.evaluate(*state.values())))
    return None


def _trip_count_up_to(loop: While, most: int) -> int | None:
    trip_count = loop_info(loop).trip_count
    if trip_count is not None:
        return trip_count if trip_count <= most else None
    found = _simulated(loop, most)
    return found[0] if found else None


@rule(While, benefit=3)
def while_const_prop(loop: While) -> Replacement:
    """A short loop on small constants is evaluated at compile time."""
    if not all(isinstance(x, ConstantLike) and x.size <= _SMALL_WORK for x in loop.inputs):
        return None
    most = _MOST_SIMULATED_OPS // (len(loop.body.nodes) + len(loop.cond.nodes))
    if (loop_info(loop).trip_count or 0) > most or len(_known_carries(loop)) < len(loop.inputs):
        return None
    found = _simulated(loop, most)
    return [ops.constant(np.array(found[1][i])) for i in range(len(loop.inits))] if found else None


@rule(While, benefit=10)
def while_never_runs(loop: While) -> Replacement:
    """A loop whose condition fails at once returns its initial values."""
    return loop.inits if _trip_count_up_to(loop, 0) == 0 else None


@rule(While, parameter=0)
def enzyme_hlo_unroll(loop: While, context: Context) -> Replacement:
    """Unroll loops up to this trip count. With 0, unroll where it is profitable."""
    trip_count = _trip_count_up_to(loop, context.parameter or _MAX_TRIP_COUNT)
    if trip_count is None or not (context.parameter or _is_profitable(loop, trip_count, context)):
        return None
    # Copies of a random draw would be one node, and copies of a collective would share a channel.
    if trip_count > 1 and any(isinstance(x, ops.Rng | ops.Opaque) for x in loop.body.all_nodes()):
        return None
    carries: tuple[Value, ...] = loop.inits
    for _ in range(trip_count):
        carries = loop.body.inline(*carries, *loop.captures)
    return carries


def _is_profitable(loop: While, trip_count: int, context: Context) -> bool:
    """Native code gains if the iterations fuse, and text if it gets no longer."""
    if trip_count <= 1:
        return True
    known = _known_carries(loop)
    folded = computed_from(loop.body, (loop.body.params[index] for index in known))
    invariant = loop_info(loop).invariant
    # Constants fold, but those that differ from iteration to iteration remain as one op each.
    repeated = [node for node in loop.body.nodes if node not in folded and node not in invariant]
    if context.native:
        fuses = all(_fuses(node) for node in repeated)
        return fuses and trip_count * op_count(repeated) <= _MOST_NATIVE_OPS
    varying = {x for node in repeated for x in _data(node) if x in folded and x not in invariant}
    once = topological(x for node in repeated for x in _data(node) if x in invariant)
    return trip_count * (op_count(repeated) + len(varying)) + op_count(once) <= op_count([loop])


def _data(node: Node) -> tuple[Node, ...]:
    return (node.x,) if isinstance(node, ops.DynamicSlice) else node.operands


def _fuses(node: Node) -> bool:
    joins = isinstance(node, ops.Elementwise | ops.Gather) or is_cheap(node)
    is_small = has_bounded_work(node) and work(node) <= _SMALL_WORK
    return joins or (is_small and not isinstance(node, While))
