"""Estimates, in vector instructions an element, of recomputing a value and of waiting for one."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence

from tensorweld import maths
from tensorweld.fusion import reductions
from tensorweld.ir import ops
from tensorweld.ir.costs import CHEAP, ELEMENT_GATHER, STORE_IN_L2, STORE_IN_L3, STORE_IN_MEMORY
from tensorweld.ir.machine import Machine
from tensorweld.ir.node import MultiOp, Node, Result
from tensorweld.ir.region import Region

_CAP = 10_000
_LOAD_OR_SHORT_SUM = 3
_THIN = 32
"""A part of a concatenation that is this many times smaller is a border."""


def _is_affine(node: Node, affine_nodes: Container[Node]) -> bool:
    """Whether each element is an affine function of its index, and so is part of an address."""
    if isinstance(node, ops.Splat | ops.Iota):
        return node.dtype.is_integer
    if isinstance(node, ops.Mul) and not any(isinstance(x, ops.Splat) for x in node.operands):
        return False
    affine = ops.View | ops.Add | ops.Sub | ops.Neg | ops.Mul | ops.Convert
    if not isinstance(node, affine) or not node.dtype.is_integer:
        return False
    return all(operand in affine_nodes for operand in node.operands)


def _own_cost(node: Node) -> int:
    match node:
        case ops.Elementwise():
            return maths.cost(node)
        case ops.View() | ops.Splat() | ops.DynamicSlice() | Result():
            return 0
        case ops.Concat():
            return len(node.parts) - 1
        case ops.Gather():
            return ELEMENT_GATHER if node.sizes[-1:] == (1,) else 1
    return 1


def _counted_twice(node: Node, as_operand: Mapping[Node, int]) -> int:
    """In `x + f(x)`, x is computed once."""
    if not isinstance(node, ops.Elementwise):
        return 0
    operands = dict.fromkeys(node.operands)
    inlined = (x for x in operands if isinstance(x, ops.Elementwise) and as_operand[x] > 1)
    shared = {y: as_operand[x] for x in inlined for y in x.operands if y in operands}
    return sum(min(as_operand[y], most - 1) for y, most in shared.items())


def recomputation_costs(
    nodes: Sequence[Node], users: Mapping[Node, Sequence[Node]], stored: Container[Node]
) -> dict[Node, int]:
    """For each node, its own cost and that of all that would be inlined into it."""
    costs: dict[Node, int] = {}
    as_operand: dict[Node, int] = {}
    affine_nodes: set[Node] = set()
    for node in nodes:
        if _is_affine(node, affine_nodes):
            affine_nodes.add(node)
            cost = int(not isinstance(node, ops.Splat))
        else:
            size = node.types[0].size if node.types else 0
            operands = dict.fromkeys(node.operands)
            # A much smaller operand is computed outside the inner loop, or else is stored.
            inherited = sum(
                min(as_operand[x], int(x.types[0].size > 1))
                if x.types[0].size * (_THIN if isinstance(node, ops.Concat) else 4) <= size
                else as_operand[x]
                for x in operands
                if x.types
            )
            cost = _own_cost(node) + inherited - _counted_twice(node, as_operand)
            if isinstance(node, reductions.ReducingOp):
                cost *= math.prod(reductions.reduction_shape(node))
        costs[node] = cost = min(cost, _CAP)
        is_opaque = isinstance(node, MultiOp) and not isinstance(node, reductions.ReducingOp)
        is_shared = len(users[node]) > 1 and cost > CHEAP
        is_loaded = node in stored or is_opaque or is_shared or reductions.needs_a_loop(node)
        as_operand[node] = 1 if is_loaded else cost
    return costs


def store_cost(nbytes: int, machine: Machine) -> int:
    if nbytes < machine.cache_bytes(2):
        return STORE_IN_L2
    return STORE_IN_L3 if nbytes < 2 * machine.cache_bytes(3) else STORE_IN_MEMORY


def delays_from(region: Region, sources: Iterable[Node]) -> dict[Node, int]:
    """For what depends on these, the cost of the longest chain of ops that leads to it."""
    delays: dict[Node, int] = dict.fromkeys(sources, 0)
    for node in region.nodes if delays else ():
        if before := [delays[x] for x in node.operands if x in delays]:
            is_step = isinstance(node, ops.Dot | ops.Reduce | ops.Gather | ops.DynamicSlice)
            delays[node] = max(before) + (_LOAD_OR_SHORT_SUM if is_step else maths.cost(node))
    return delays
