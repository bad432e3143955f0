"""Adds a tensor that is zero but for a few updates, by making those updates to the total."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorweld.analysis.loops import loop_info
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Result, Value
from tensorweld.ir.ops import Case, While
from tensorweld.ir.region import parameters
from tensorweld.ir.types import I64
from tensorweld.ir.walk import substitute, topological
from tensorweld.rewrites.builders import reshape_of
from tensorweld.rewrites.control.editors import BranchEditor
from tensorweld.rewrites.indexing.access import access_of
from tensorweld.rewrites.indexing.updates import Update, beneath_reshapes, history, one_hot_update

_MOST_TERMS = 64


def is_zero(x: Value) -> bool:
    return isinstance(x, ops.Splat) and x.value == 0


def may_be_sparse(x: Value) -> bool:
    """A cheap look at what x starts from."""
    *_, (first, _) = history(x)
    if isinstance(first, ops.Add):
        return any(is_zero(y) or isinstance(y, ops.Pad) or Update.of(y) for y in first.inputs)
    is_nested = isinstance(first, Result) and isinstance(first.op, Case | While)
    return is_nested or is_zero(first) or isinstance(first, ops.Pad | ops.Select | ops.Convert)


def _as_update(x: Value) -> Update | None:
    """Padding with zeros is a block update of zeros, and so is a one-hot mask."""
    if isinstance(x, ops.Pad) and is_zero(x.fill) and min(x.low + x.high) >= 0 == max(x.interior):
        starts = tuple(ops.scalar(low, I64) for low in x.low)
        x = ops.DynamicUpdateSlice(ops.splat(0, x.type), x.x, starts)
    elif (masked := one_hot_update(x)) and (update := Update.of(masked)) and is_zero(update.base):
        return update
    return Update.of(x)


class SparseSum:
    def __init__(self, zero: Value | None = None) -> None:
        self._zero = zero
        self.leaves: list[Value] = []
        """The updates' values and positions."""
        self.touched = 0
        self.regroups = False
        """Whether terms that were summed first now reach the total one by one."""
        self.replaced: list[dict[Node, Value]] = []
        """For each loop or branch that now adds to the total itself, its other results."""
        self._terms = 0

    def into(self, total: Value, x: Value, scale: Callable[[Value], Value] | None) -> Value | None:
        """total + scale(x), or None if x is not sparse."""
        x = beneath_reshapes(x)
        self._terms += 1
        if is_zero(x) or x is self._zero or self._terms > _MOST_TERMS:
            return total if self._terms <= _MOST_TERMS else None
        if update := _as_update(x):
            return self._update(total, update, scale)
        self.regroups = True
        if isinstance(x, ops.Add):
            partial = self.into(total, x.x, scale)
            return partial and self.into(partial, x.y, scale)
        if scale or not isinstance(x, Result) or not isinstance(x.op, Case | While):
            return None
        if x.op in topological([total]):
            return None
        inside = self._branches if isinstance(x.op, Case) else self._loop
        results = inside(reshape_of(total, x.shape), x)
        if results is None:
            return None
        self.replaced.append({old: new for old, new in zip(x.op.results, results) if old is not x})
        return reshape_of(results[x.index], total.shape)

    def _update(
        self, total: Value, update: Update, scale: Callable[[Value], Value] | None
    ) -> Value | None:
        is_first = is_zero(update.base)
        is_distinct = not update.scatter or access_of(update.scatter).distinct
        term = update.values if is_first and is_distinct and update.overwrites else update.summand
        if is_first and is_distinct and update.scatter and update.scatter.monoid is ops.Mul:
            term = update.read(update.base) * update.values
        if term is None:
            return None
        self.regroups |= not (is_first and is_distinct)
        self.touched += term.size
        self.leaves += term, *update.positions
        partial = self.into(total, update.base, scale)
        return partial and update.write(partial, scale(term) if scale else term, ops.Add)

    def _branches(self, total: Value, x: Result) -> Sequence[Value] | None:
        assert isinstance(x.op, Case)
        editor = BranchEditor(x.op)
        given = editor.capture(total)
        for branch in editor.branches:
            inner = SparseSum()
            if not (new := inner.into(given, branch[x.index], None)):
                return None
            branch[x.index] = new
            branch[:] = inner.rebound(branch)
            self.touched += inner.touched
        return editor.results()

    def _loop(self, total: Value, x: Result) -> Sequence[Value] | None:
        """A loop that only ever adds to its carry may as well start from the total."""
        loop = x.op
        assert isinstance(loop, While)
        carry, nexts = loop.body.params[x.index], list(loop.body.results)
        (stand_in,), inner = parameters([x.type]), SparseSum(carry)
        if not (new := inner.into(stand_in, nexts[x.index], None)):
            return None
        reads_once = sum(carry is y for y in _summands(nexts[x.index])) == 1
        nexts[x.index] = new
        is_read = carry in topological(inner.rebound(nexts))
        if is_read or not reads_once or x.index in loop_info(loop).read_by_cond:
            return None
        inits = list(loop.inits)
        if not (start := self.into(total, inits[x.index], None)):
            return None
        inits[x.index] = start
        changed: While = loop.replace(inits=tuple(inits))
        return changed.results

    def rebound(self, roots: Sequence[Value]) -> Sequence[Value]:
        for replacements in reversed(self.replaced):
            roots = substitute(roots, replacements)
        return roots


def _summands(x: Value) -> list[Value]:
    """What a sparse sum starts from, along each path."""
    x = beneath_reshapes(x)
    if isinstance(x, ops.Add):
        return _summands(x.x) + _summands(x.y)
    if isinstance(x, Result) and isinstance(x.op, While):
        return _summands(x.op.inits[x.index])
    return _summands(update.base) if (update := Update.of(x)) else [x]


class Scaled(NamedTuple):
    """A term of a sum, as a factor and a tensor that may be sparse."""

    x: Value
    factor: Value | None
    """One element."""
    is_subtracted: bool

    @staticmethod
    def of(op: ops.Add | ops.Sub, term: Value) -> Scaled:
        pairs = (term.inputs, term.inputs[::-1]) if isinstance(term, ops.Mul) else ()
        for x, factor in () if term.dtype.is_complex else pairs:
            if isinstance(factor, ops.Splat):
                return Scaled(x, ops.broadcast(factor, ()), isinstance(op, ops.Sub))
            if isinstance(factor, ops.Broadcast) and factor.x.size == 1:
                return Scaled(x, factor.x, isinstance(op, ops.Sub))
        return Scaled(term, None, isinstance(op, ops.Sub))

    @property
    def scale(self) -> Callable[[Value], Value] | None:
        """What is done to each update, if anything."""

        def apply(x: Value) -> Value:
            if self.factor:
                x = x * ops.broadcast(reshape_of(self.factor, ()), x.shape)
            return -x if self.is_subtracted else x

        return apply if self.factor or self.is_subtracted else None

    @property
    def is_dense(self) -> Value | None:
        """If it may be so: whether the factor makes NaN of every zero."""
        if not self.factor or not self.factor.dtype.is_float:
            return None
        if isinstance(self.factor, ops.Splat) and math.isfinite(self.factor.value):
            return None
        return ~ops.IsFinite(reshape_of(self.factor, ()))
