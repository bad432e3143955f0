"""Anchors: the values that fusion will store however a graph is cut, and what a cut would cost.

Every other value belongs to the anchors that are computed from it. If those end up in different
functions, each has its own copy, just as inlining would have recomputed it for each.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np

from tensorweld.fusion import reductions
from tensorweld.fusion.costs import recomputation_costs, store_cost
from tensorweld.fusion.elements import is_size
from tensorweld.fusion.layout import channel_axes, has_short_rows
from tensorweld.fusion.repeats import Item
from tensorweld.fusion.strip_mining import LARGE
from tensorweld.ir import costs, ops
from tensorweld.ir.machine import Machine
from tensorweld.ir.node import Node, Parameter, Result, Value
from tensorweld.ir.region import Region
from tensorweld.ir.walk import users_of
from tensorweld.rewrites.costs import work

_Contraction = reductions.Contraction | ops.QuantizedDot
_Update = ops.Scatter | ops.DynamicUpdateSlice
_Outlinable = (
    ops.Elementwise | ops.View | ops.Concat | ops.Pad | ops.DynamicSlice | ops.Gather | _Update
    | _Contraction | ops.Reduce | ops.ReduceWindow | ops.Prefix | Result
)  # fmt: skip
_View = ops.View | ops.Prefix
_Epilogue = ops.Elementwise | ops.Concat | ops.Pad | ops.Slice | ops.Prefix | Result
_NEAR = 12
"""Anchors. A reader that is further from a value seldom shares a kernel with it."""
_MOST_READERS = 512  # keeps the search linear
_FEWEST_ELEMENTS, _DENSE = 16, 0.9


def is_weight(node: Node) -> bool:
    """Whether it is a constant in whose elements no rule would find anything, such as zeros."""
    if not isinstance(node, ops.Constant):
        return isinstance(node, ops.Weight)
    is_large = node.dtype.is_float and node.size >= _FEWEST_ELEMENTS
    return is_large and int(np.count_nonzero(node.literal.array)) >= _DENSE * node.size


def _stays(node: Node) -> bool:
    """Loops, branches and effects stay where the rules for them see their surroundings."""
    op = node.op if isinstance(node, Result) else node
    if not isinstance(op, _Outlinable) or len(op.types) > 1:
        return True
    return any(x.dtype.is_complex or x.is_token for y in (op, *op.inputs) for x in y.types)


def _only_relabels(node: Node) -> bool:
    return isinstance(node, ops.View) and node.size == node.x.size


def _beneath_views(node: Node) -> Node:
    while isinstance(node, _View):
        node = node.x
    return node


def _sizes(nodes: Iterable[Node]) -> set[Node]:
    """They are never stored, so that the bounds that are made of them keep their ranges."""
    found: set[Node] = set()
    for node in nodes:
        if isinstance(node, Value) and not node.shape and is_size(node, found):
            found.add(node)
    return found


def _sources_of_counts(nodes: Sequence[Node], sizes: Container[Node]) -> set[Node]:
    """Dynamic loop bounds can be compared only if every layer loads them from the same tensors."""
    needed: set[Node] = {node.count for node in nodes if isinstance(node, ops.Prefix)}
    for node in reversed(nodes if needed else ()):
        if node in needed and node in sizes:
            needed.update(node.operands)
    return {_beneath_views(node) for node in needed if node not in sizes}


class Anchors:
    def __init__(self, region: Region, machine: Machine) -> None:
        self._region, self._machine = region, machine
        self._users = users_of(region.nodes)
        self._computed = [node for node in region.nodes if node.operands]
        self._staying = set(filter(_stays, self._computed))
        self._readers = self._find_readers()
        self.values = [node for node in self._computed if node in self._readers]
        """In the order in which they are computed."""
        self.positions = {node: at for at, node in enumerate(self.values)}

    def is_read_after(self, anchor: Node, position: int) -> bool:
        return any(self.positions[x] >= position for x in self._readers[anchor])

    def items(self) -> list[Item]:
        """One for each anchor, with all that belongs to it."""
        sizes, works = Counter[Node](), Counter[Node]()
        for node, owner in self._owner_of.items():
            sizes[owner] += 1
            works[owner] += 0 if node in self._staying else work(node)
        share = self._machine.thresholds.boundary_share
        tokens, cuts = self._tokens(), self._cut_costs()
        return [
            Item(tokens[x], sizes[x], works[x] * share, cut) for x, cut in zip(self.values, cuts)
        ]

    def _epilogue_ends(self) -> set[Node]:
        """The last op that has a reduction or an update to itself, and so is fused with it."""
        ends: set[Node] = set()
        for node in self._computed:
            follows = isinstance(node, _Epilogue) or _only_relabels(node)
            own = [x for x in node.operands if follows and x in ends and len(self._users[x]) == 1]
            ends.difference_update(own)
            is_heavy = isinstance(node, _Update | ops.QuantizedDot) or reductions.needs_a_loop(node)
            if own or is_heavy:
                ends.add(node)
        return set(map(_beneath_views, ends))

    def _find_readers(self) -> dict[Node, frozenset[Node]]:
        """For each anchor, those that are computed from it directly."""
        region, users = self._region, self._users
        varying: set[Node] = set(region.params)
        for node in self._computed:
            if not varying.isdisjoint(node.operands):
                varying.add(node)
        self._factors = factors = {
            _beneath_views(x) for op in users if isinstance(op, _Contraction) for x in op.operands
        }
        prepacked = factors - varying
        stored = self._epilogue_ends() - prepacked
        stored.update(x for x in factors & varying if not isinstance(x, ops.Convert))
        sizes = _sizes(region.nodes)
        stored.update(region.results, self._staying, _sources_of_counts(self._computed, sizes))
        inlined = prepacked | sizes
        recomputing = recomputation_costs(region.nodes, users, stored)
        owners: dict[Node, frozenset[Node]] = {}
        found: dict[Node, frozenset[Node]] = {}
        self._owner_of: dict[Node, Node] = {}
        for node in reversed(self._computed):
            first, *others = [owners[user] for user in users[node]] or [frozenset[Node]()]
            readers = first.union(*others) if others else first
            is_costly = len(readers) > 1 and recomputing[node] > costs.CHEAP
            may_store = (is_costly and not isinstance(node, _View)) or len(readers) > _MOST_READERS
            if node in stored or (may_store and isinstance(node, Value) and node not in inlined):
                found[node], owners[node], self._owner_of[node] = readers, frozenset([node]), node
            else:
                owners[node], self._owner_of[node] = readers, self._owner_of[users[node][0]]
        return found

    def _tokens(self) -> Mapping[Node, int]:
        """A number for each structure, up to the anchors, the parameters and the weights."""
        numbers: dict[object, int] = {}
        tokens: dict[Node, int] = {}
        as_operand: dict[Node, int | None] = {}
        for node in self._region.nodes:
            if isinstance(node, Parameter) or is_weight(node):
                as_operand[node] = None
                continue
            operands = map(as_operand.__getitem__, node.operands)
            key = node if node in self._staying else (node.signature, *operands)
            tokens[node] = token = numbers.setdefault(key, len(numbers))
            as_operand[node] = None if node in self._readers else token
        return tokens

    def _cut_costs(self) -> Sequence[float]:
        """Before each anchor: the stores that tile-and-fuse might have kept in cache."""
        changes, barred = ([0] * (len(self.values) + 1) for _ in range(2))
        channels = channel_axes(self._region.nodes)
        for at, node in enumerate(self.values):
            readers = [self.positions[x] for x in self._readers[node]]
            if not readers or node in self._staying:
                continue
            (type_,) = node.types
            cost = type_.size * store_cost(type_.nbytes, self._machine)
            changes[at + 1] += cost
            changes[max((n for n in readers if n <= at + _NEAR), default=at) + 1] -= cost
            if self._must_see_readers(node, channels.get(node)):
                barred[at + 1] += 1
                barred[max(readers) + 1] -= 1
        pairs = zip(itertools.accumulate(changes), itertools.accumulate(barred))
        return [math.inf if is_barred else cost for cost, is_barred in pairs]

    def _must_see_readers(self, node: Node, channels: int | None) -> bool:
        """They choose its layout, or may be strip-mined or reassociated with it."""
        shape = node.types[0].shape
        is_image = channels is not None and math.prod(shape[channels + 1 :]) > 1
        is_factor = isinstance(node, ops.Dot) and node in self._factors
        is_chained = is_factor and len(self._readers[node]) == 1
        return is_image or is_chained or has_short_rows(shape) or math.prod(shape) >= LARGE
