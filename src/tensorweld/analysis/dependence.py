"""Loop-carried dependences between the slices that a loop reads and writes in a carry."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorweld.analysis.loops import loop_info
from tensorweld.analysis.scalar_evolution import AddRec, ScalarEvolution
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.types import Shape

_MOST_PAIRS = 4096


class Access(NamedTuple):
    node: Value
    starts: tuple[AddRec | None, ...]
    """After clamping; None where that is not known."""
    sizes: Shape
    order: int
    """How many writes of the same iteration precede it."""


class Accesses(NamedTuple):
    writes: list[Access]
    reads: list[Access]


def update_chain(loop: ops.While, index: int) -> list[Value] | None:
    """The carry and its versions, if its next value is made from it by block updates alone."""
    versions = [loop.body.results[index]]
    while isinstance(update := versions[-1], ops.DynamicUpdateSlice):
        versions.append(update.x)
    return versions[::-1] if len(versions) > 1 and update is loop.body.params[index] else None


def accesses(loop: ops.While, index: int) -> Accesses | None:
    """All that the loop does with a carry, if that is to read and write blocks of it."""
    versions, info = update_chain(loop, index), loop_info(loop)
    if versions is None or index in info.read_by_cond:
        return None
    if any(info.returned[version] > (version is versions[-1]) for version in versions):
        return None
    found = Accesses([], [])
    for order, version in enumerate(versions):
        following: Node | None = versions[order + 1] if order + 1 < len(versions) else None
        for user in info.users[version]:
            if not (access := _access(user, version, order, info.scev)):
                return None
            if isinstance(user, ops.DynamicUpdateSlice) != (user is following):
                return None
            (found.writes if user is following else found.reads).append(access)
    return found


def _access(node: Node, x: Value, order: int, known: ScalarEvolution) -> Access | None:
    if node.operands[0] is not x or x in node.operands[1:]:
        return None
    match node:
        case ops.Slice(_, starts, limits):
            spans = tuple(limit - start for start, limit in zip(starts, limits))
            return Access(node, tuple(map(AddRec, starts)), spans, order)
        case ops.DynamicSlice(_, starts, sizes) | ops.DynamicUpdateSlice(
            _, Value(shape=sizes), starts
        ):
            rooms = (extent - size for extent, size in zip(x.shape, sizes))
            clamped = tuple(_clamped(start, room, known) for start, room in zip(starts, rooms))
            return Access(node, clamped, sizes, order)
    return None


def _clamped(start: Value, room: int, known: ScalarEvolution) -> AddRec | None:
    found = known.exact(start) if room else AddRec(0)
    if found and not found.step:
        return AddRec(min(max(found.start, 0), room))
    return found if found and found.within(0, room, known.last or 0) else None


def may_depend(earlier: Access, later: Access, trip_count: int) -> bool:
    """Whether `earlier` may touch an element that `later` touches on a later iteration."""
    for a, b, a_size, b_size in zip(earlier.starts, later.starts, earlier.sizes, later.sizes):
        if a is None or b is None:
            continue
        if a.step == b.step:
            # They overlap at distance m if -b_size < gap + step * m < a_size.
            gap, step, below, above = b.start - a.start, a.step, b_size, a_size
            if step < 0:
                gap, step, below, above = -gap, -step, above, below
            apart = max(1, (-below - gap) // step + 1) if step else 1
            if apart >= trip_count or not -below < gap + step * apart < above:
                return False
        else:
            (a_low, a_high), (b_low, b_high) = a.span(trip_count - 1), b.span(trip_count - 1)
            if a_high + a_size <= b_low or b_high + b_size <= a_low:
                return False
    return True


def can_distribute(found: Accesses, trip_count: int) -> bool:
    """Whether loop distribution is legal: each access may get a loop of its own."""
    writes, reads = found
    if len(writes) * (len(writes) + len(reads)) > _MOST_PAIRS:
        return False
    for write in writes:
        overtaken: Sequence[Access] = [a for a in (*writes, *reads) if a.order <= write.order]
        if any(may_depend(write, access, trip_count) for access in overtaken):
            return False
        if any(may_depend(read, write, trip_count) for read in reads if read.order > write.order):
            return False
    return True


def covers(write: Access, shape: Shape, trip_count: int) -> bool:
    """Whether the blocks that it writes cover the whole tensor."""
    partial = [axis for axis, extent in enumerate(shape) if write.sizes[axis] < extent]
    if len(partial) != 1 or (start := write.starts[partial[0]]) is None:
        return not partial and trip_count > 0
    size = write.sizes[partial[0]]
    return abs(start.step) == size and trip_count * size == shape[partial[0]]
