"""Which updates change their operand in place, and what must be stored for that to be cheap."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import TypeGuard

from tensorweld.ir import ops
from tensorweld.ir.node import Node, Result, Value

_IN_REGISTERS = 8
_SEARCH_LIMIT = 256
_UNROLLED, _MANY = 4, 64

Users = Mapping[Node, Sequence[Node]]


def is_alias(node: Node) -> TypeGuard[ops.Reshape | ops.Prefix]:
    """Whether its operand's buffer serves for it too."""
    return ops.is_hint(node) or isinstance(node, ops.Reshape)


def beneath_aliases(value: Value) -> Value:
    while is_alias(value):
        value = value.x
    return value


def beneath_views(x: Value) -> Node:
    while isinstance(x, ops.View):
        x = x.x
    return x.op if isinstance(x, Result) else x


def changes_nothing(update: Node) -> bool:
    """Whether a scatter or a block update has no element to write."""
    return not update.inputs[-1 if isinstance(update, ops.Scatter) else 1].size


def bases_of(node: Node, users: Users, writable: Container[Node]) -> tuple[Value, ...]:
    """The operands that the node's results start as, if it is to be done in place."""
    if isinstance(node, ops.Scatter):
        return node.xs
    if not isinstance(node, ops.DynamicUpdateSlice) or node.update.size == node.size:
        return ()
    is_fixed = all(isinstance(start, ops.Splat) for start in node.starts)
    if node.size <= _IN_REGISTERS and not is_fixed:
        return ()
    if isinstance(node.x, ops.Undefined) and node.size > _IN_REGISTERS:
        return (node.x,)
    # Padding is a pass over it all anyway, which can take whole rows from the update as it goes.
    has_whole_rows = node.update.shape[-1] == node.shape[-1] > _IN_REGISTERS
    is_padded = isinstance(node.x, ops.Pad | ops.Prefix) and not is_alias(node.x)
    if is_padded and len(users[node.x]) == 1 and has_whole_rows:
        return ()
    # Where most of it changes and the old value is still wanted, one pass over it all beats a copy.
    others = set(users[node.x]) - {node} - _read_pointwise(node, beneath_aliases(node.x), users)
    is_wanted = bool(others) or not (node.x.operands or node.x in writable)
    if is_fixed and _sets_components(node) and (is_wanted or node.x.operands):
        return ()
    return () if is_fixed and is_wanted and 2 * node.update.size >= node.size else (node.x,)


def _sets_components(update: ops.DynamicUpdateSlice) -> bool:
    """Whether it sets a part of each of many tiny vectors or matrices, and so every cache line."""
    kept = itertools.takewhile(lambda n: n[0] == n[1], zip(update.shape, update.update.shape))
    inner = update.shape[len([*kept]) :]
    is_tiny = len(inner) <= 2 and max(inner) <= _UNROLLED
    return is_tiny and update.size >= _MANY * math.prod(inner)


def _may_depend(value: Node, base: Node) -> bool:
    pending, seen = [value], set[Node]()
    while pending and len(seen) < _SEARCH_LIMIT:
        node = pending.pop()
        if node is base:
            return True
        if node.serial > base.serial and node not in seen:
            seen.add(node)
            pending += node.operands
    return bool(pending)


def stored_before_update(node: Node, bases: Sequence[Value], users: Users) -> Iterator[Value]:
    """Small values that would otherwise read a base during or after the update, forcing a copy."""
    for base in map(beneath_aliases, bases):
        if len(users[base]) == 1 and base in bases and node.inputs.count(base) == 1:
            continue
        candidates = [x for x in node.inputs[len(bases) :] if _may_depend(x, base)]
        aliases: list[Node] = [base]
        for alias in aliases:
            if len(users[alias]) > _SEARCH_LIMIT:
                continue
            for user in users[alias]:
                if is_alias(user):
                    aliases.append(user)
                elif isinstance(user, ops.DynamicSlice | ops.Gather | ops.Slice):
                    candidates.append(user)
        harmless = _read_pointwise(node, base, users)
        small = (x for x in candidates if 2 * x.size <= base.size and x not in harmless)
        yield from map(beneath_aliases, small)


def _read_pointwise(update: Node, base: Value, users: Users) -> set[Value]:
    """The ops from the base to the new block, if no element is read after it is written."""
    if not isinstance(update, ops.DynamicUpdateSlice):
        return set()
    found, pending = set[Value](), [update.update]
    while pending:
        value = pending.pop()
        if value in found or not _may_depend(value, base):
            continue
        found.add(value)
        if len(found) > _SEARCH_LIMIT:
            return set()
        if isinstance(value, ops.Elementwise) or _only_squeezes(value):
            pending += value.inputs
        elif not _is_same_or_disjoint(value, update):
            return set()
    is_private = all(user is update or user in found for x in found for user in users[x])
    return found if is_private else set()


def _only_squeezes(value: Value) -> bool:
    if not isinstance(value, ops.Reshape):
        return False
    return [n for n in value.shape if n > 1] == [n for n in value.x.shape if n > 1]


def _is_same_or_disjoint(read: Value, update: ops.DynamicUpdateSlice) -> bool:
    sizes = update.update.shape
    if isinstance(read, ops.DynamicSlice):
        return (read.x, read.starts, read.shape) == (update.x, update.starts, sizes)
    starts = [start.value for start in update.starts if isinstance(start, ops.Splat)]
    if not isinstance(read, ops.Slice) or read.x is not update.x or len(starts) < read.rank:
        return False
    starts = [min(max(at, 0), n - size) for at, n, size in zip(starts, update.shape, sizes)]
    spans = zip(read.starts, read.limits, starts, sizes)
    is_same = (read.starts, read.shape, set(read.strides)) == (tuple(starts), sizes, {1})
    return is_same or any(limit <= at or at + size <= first for first, limit, at, size in spans)
