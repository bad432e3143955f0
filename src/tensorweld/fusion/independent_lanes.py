"""Finds the axis along which a loop is many independent loops, as `vmap` makes, and cuts it.

Demand runs backwards from a strip of each carry. The lanes are independent if that asks for no
other part of any carry.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tensorweld.fusion.strips import Axes, Cut, Strip, operand_axes
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Result, Value
from tensorweld.ir.ops import Case, While
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.walk import on_demand

_ALL_RESULTS = -1
"""The axis of a nested loop or branch, each of whose results has its own."""


def active_lanes(loop: While) -> Value | None:
    """The batched condition of a loop that runs while any lane does, and leaves the rest alone."""
    (test,) = loop.cond.results
    op = test.op if isinstance(test, Result) else None
    if not isinstance(op, ops.Reduce) or op.monoid is not ops.Or:
        return None
    if op.inits[0] is not ops.scalar(False, test.dtype):
        return None
    (active,) = Region(loop.cond.params, op.xs).inline(*loop.body.params)
    for carry, result in zip(loop.body.params, loop.body.results):
        if not isinstance(result, ops.Select) or result.if_false is not carry:
            return None
        mask = result.condition
        is_leading = isinstance(mask, ops.Broadcast) and mask.dims == tuple(range(active.rank))
        if mask is not active and not (is_leading and mask.operands[0] is active):
            return None
    return op.xs[0]


class Lanes:
    def __init__(self, extent: int) -> None:
        self.extent = extent
        self.cuts: dict[While | Case, dict[Cut, list[Cut]]] = {}
        """For each op with independent lanes, what a strip of it computes, with the operands."""
        self.axes_of = functools.cache(self._axes_of)

    def _candidates(self, x: Value) -> list[int | None]:
        return [*(axis for axis, n in enumerate(x.shape) if n == self.extent), None]

    def _needs(self, node: Node, axis: int | None) -> list[Cut] | None:
        if isinstance(node, Parameter):
            return []
        if isinstance(node, Result) and isinstance(node.op, While | Case):
            if (axes := self.axes_of(node.op)) and axes[node.index] == axis:
                return [(node.op, _ALL_RESULTS)]
            return None if axis is not None else [(node.op, None)]
        if isinstance(node, Result) and isinstance(node.op, ops.Barrier):
            return [(node.op.xs[node.index], axis)]
        if axis == _ALL_RESULTS:
            assert isinstance(node, While | Case)
            leading = zip(node.inits, self.axes_of(node) or ()) if isinstance(node, While) else ()
            first = [(node.index, None)] if isinstance(node, Case) else [*leading]
            return first + [(x, along) for x, _, along in self._captured(node)]
        axes = (None,) * len(node.operands) if axis is None else operand_axes(node, axis)
        return None if axes is None else list(zip(node.operands, axes))

    def _demand(self, found: dict[Cut, list[Cut]], roots: Sequence[Cut]) -> list[Cut] | None:
        """Add what the roots need, and return the parameters among that."""
        pending, params = list(roots), []
        while pending:
            if (cut := pending.pop()) not in found:
                if (needs := self._needs(*cut)) is None:
                    return None
                found[cut] = needs
                pending += needs
                params += [cut] if isinstance(cut[0], Parameter) else []
        return params

    def _axes_of(self, op: While | Case) -> Axes | None:
        """The lane axis of each result, which is None for one that all lanes share."""
        found: dict[Cut, list[Cut]] = {}
        if isinstance(op, Case):
            axes = tuple(self._candidates(x)[0] for x in op.results)
            roots = [cut for branch in op.branches for cut in zip(branch.results, axes)]
            self.cuts[op] = found
            return None if self._demand(found, roots) is None else axes
        known: dict[int, int | None] = {}
        if not self._settle(op, found, known, [self._test_of(op)]):
            return None
        for index, carry in enumerate(op.inits):
            for axis in self._candidates(carry) if index not in known else ():
                trial, guess = dict(found), known | {index: axis}
                if self._settle(op, trial, guess, [(op.body.results[index], axis)]):
                    found, known = trial, guess
                    break
            if index not in known:
                return None
        self.cuts[op] = found
        axes = tuple(known[index] for index in range(len(op.inits)))
        return None if self._test_of(op)[1] == 0 and set(axes) != {0} else axes

    def _test_of(self, loop: While) -> Cut:
        active = active_lanes(loop)
        is_cut = active is not None and active.shape[:1] == (self.extent,)
        return (active, 0) if is_cut else (loop.cond.results[0], None)

    def _settle(
        self,
        loop: While,
        found: dict[Cut, list[Cut]],
        known: dict[int, int | None],
        roots: list[Cut],
    ) -> bool:
        while roots:
            if (params := self._demand(found, roots)) is None:
                return False
            roots = []
            for param, axis in params:
                if param.index < len(loop.inits):
                    if known.setdefault(param.index, axis) != axis:
                        return False
                    roots.append((loop.body.results[param.index], axis))
        return True

    def _captured(self, op: While | Case) -> list[tuple[Value, int, int | None]]:
        """Each capture that is read, with its parameter's index and the axis of its strip."""
        first = len(op.regions[0].params) - len(op.captures)
        read = ((x.index, axis) for x, axis in self.cuts[op] if isinstance(x, Parameter))
        return [
            (op.captures[at - first], at, axis) for at, axis in dict.fromkeys(read) if at >= first
        ]

    def operands(self, op: While) -> list[Cut]:
        """What `strip` takes."""
        return self._needs(op, _ALL_RESULTS) or []

    def strip(self, op: While | Case, strip: Strip, operands: Sequence[Value]) -> While | Case:
        """The op on some of its lanes. Its regions capture where those start."""
        axes, cuts = self.axes_of(op) or (), self.cuts[op]
        leading = len(op.inits) if isinstance(op, While) else 1
        captures = *operands[leading:], strip.start
        keys = [*enumerate(axes)] if isinstance(op, While) else []
        given = *operands[: len(keys)], *captures
        keys += [(at, axis) for _, at, axis in self._captured(op)]

        def region(roots: Sequence[Cut]) -> Region:
            params = parameters(x.type for x in given)
            inner, bound = Strip(params[-1], strip.rows), dict(zip(keys, params))
            built: dict[Any, Any] = {}
            for root in roots:
                for cut, needs in on_demand(root, built, cuts.__getitem__):  # type: ignore[arg-type]
                    built[cut] = self._build(cut, [built[x] for x in needs], inner, bound)
            return Region(params, tuple(built[root] for root in roots))

        if isinstance(op, Case):
            arms = (region([*zip(branch.results, axes)]) for branch in op.branches)
            return Case(operands[0], captures, tuple(arms))
        test = region([self._test_of(op)])
        if rank := test.results[0].rank:
            test = Region(test.params, (ops.reduce(ops.Or, test.results[0], range(rank)),))
        return While(given[:leading], captures, test, region([*zip(op.body.results, axes)]))

    def _build(self, cut: Cut, operands: list[Any], strip: Strip, bound: dict[Any, Any]) -> Any:
        node, axis = cut
        if isinstance(node, Parameter):
            return bound[node.index, axis]
        if axis == _ALL_RESULTS:
            return self.strip(node, strip, operands)
        if isinstance(node, Result) and isinstance(node.op, ops.Barrier):
            return ops.Barrier(tuple(operands)).results[0]
        if axis is None or isinstance(node, Result):
            return node.with_operands(operands)
        return strip.of(node, axis, operands)
