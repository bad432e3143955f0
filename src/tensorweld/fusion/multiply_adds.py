"""Contraction of products into additions. It is done once, so every copy of a value agrees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorweld.fusion.costs import delays_from
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.region import Region

_NARROW = 4
"""Elements. A recurrence on so few is bound by the latency of its chain."""


class Addend(NamedTuple):
    is_used_once: bool
    delay: int | None
    """The length of its chain from the narrow carries of a loop, if it depends on any."""


def recurrence_delays(body: Region, carries: int) -> dict[Node, int]:
    narrow = (x for x in body.params[:carries] if x.size <= _NARROW and x.dtype.is_float)
    delays = delays_from(body, narrow)
    return {x: delay for x, delay in delays.items() if x.types[0].size <= _NARROW}


def _fused_side(node: ops.Add | ops.Sub, addends: Sequence[Addend]) -> int | None:
    """Which operand is a product that should not be rounded by itself."""
    products = [at for at, x in enumerate(node.inputs) if isinstance(x, ops.Mul)]
    delays = [-1 if x.delay is None else x.delay for x in addends]
    if len(products) == 2:
        # Rounding one product and not the other would break a*b - b*a = 0. A recurrence's own
        # product and an unrelated input's are no such pair.
        is_unrelated = min(delays) < 0 and {*node.x.operands}.isdisjoint(node.y.operands)
        products = [at for at in products if is_unrelated and delays[at] >= 0]
    # A multiply-add takes longer than an addition, if the chain runs through its addend.
    worthwhile = (at for at in products if delays[at] >= delays[1 - at])
    return next((at for at in worthwhile if addends[at].is_used_once), None)


def contract(node: ops.Add | ops.Sub, addends: Sequence[Addend]) -> Value:
    if not node.dtype.is_float or node.dtype.is_narrow:
        return node
    if (at := _fused_side(node, addends)) is None:
        return node
    (x, y), addend = node.inputs[at].inputs, node.inputs[1 - at]
    if isinstance(node, ops.Sub):
        x, addend = (-x, addend) if at else (x, -addend)
    return by_pieces(ops.Fma(x, y, addend, is_exact=False))


def by_pieces(step: ops.Fma) -> Value:
    """A polynomial whose coefficients are each selected becomes a select of polynomials.

    That is no more instructions, and a piece that no lane takes can then be skipped.
    """
    last = step.operands[-1]
    if not isinstance(last, ops.Select) or ops.Splat not in map(type, last.operands):
        return step
    alike = {
        x for x in step.operands if isinstance(x, ops.Select) and x.condition is last.condition
    }
    if len(alike) < 2:
        return step
    pieces = ([x.operands[arm] if x in alike else x for x in step.operands] for arm in (1, 2))
    return ops.Select(last.condition, *(by_pieces(step.with_operands(xs)) for xs in pieces))
