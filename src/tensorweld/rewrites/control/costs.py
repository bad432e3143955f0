"""Estimates of work and of printed size, by which rules decide whether a change pays."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tensorweld.analysis.loops import facts_of, is_movable
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Result

Literal = ops.Splat | ops.Constant | ops.Weight | ops.Iota | ops.Undefined
"""The ops that are known at compile time."""

_FUNCTION_WORK = 16
_SLOW = ops.Function | ops.Div | ops.Rem
_KNOWN = (
    Literal | Parameter | Result | ops.View | ops.Elementwise | ops.Concat | ops.Pad | ops.Repack
    | ops.DynamicSlice | ops.DynamicUpdateSlice | ops.Gather | ops.WithBody | ops.TopK
    | ops.Prefix
)  # fmt: skip


def work(nodes: Iterable[Node]) -> float:
    """Roughly how many simple operations the nodes take: infinity if there is no telling."""
    return sum(_work(node) for node in nodes)


def _work(node: Node) -> float:
    largest = max((type_.size for type_ in node.types), default=0)
    match node:
        case _ if isinstance(node, Literal | Parameter | Result | ops.View):
            return 0
        case ops.While():
            trips = facts_of(node).most_trips
            return math.inf if trips is None else trips and trips * work(node.body.nodes)
        case ops.Case():
            return max(work(branch.nodes) for branch in node.branches)
        case ops.Dot():
            return largest * math.prod(node.lhs.shape[a] for a in node.dims.lhs_contracting)
        case ops.QuantizedDot():
            return largest * node.x.shape[-1]
        case ops.Convolution():
            return largest * node.rhs.size / max(node.rhs.shape[node.dims.rhs[0]], 1)
        case ops.ReduceWindow():
            return largest * math.prod(axis.size for axis in node.window)
        case ops.WithBody() | ops.TopK():
            return sum(operand.size for operand in node.inputs)
        case _ if isinstance(node, _SLOW):
            return largest * _FUNCTION_WORK
    return largest if isinstance(node, _KNOWN) else math.inf


def is_light(node: Node) -> bool:
    """Whether recomputing an element costs about as much as loading it."""
    light = Literal | ops.View | ops.Elementwise | ops.Concat | ops.Pad | ops.DynamicSlice
    return isinstance(node, light) and not isinstance(node, _SLOW)


def is_speculable(node: Node) -> bool:
    """Whether it may run where the program would not have run it: it ends, and cannot fail."""
    return is_movable(node) and _work(node) < math.inf


def op_count(nodes: Iterable[Node]) -> int:
    """How many ops the nodes print as, with those of their regions."""
    return sum(
        1 + sum(op_count(region.nodes) + 1 for region in node.regions)
        for node in nodes
        if not isinstance(node, Parameter | Result)
    )
