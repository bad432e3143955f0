"""Recognizes reductions whose terms may be taken in any order: sums, products, convolutions."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from tensorweld.frontends.linalg.arithmetic import ignoring_nan
from tensorweld.frontends.linalg.convolutions import convolve
from tensorweld.frontends.linalg.vectorization import IterationSpace, Vectorized
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops.reductions import MONOIDS, combiner
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import BOOL, DType, Shape


class Reduction(NamedTuple):
    monoid: type[ops.Binary]
    terms: tuple[Value, ...]
    skips_nan: bool = False
    dtype: DType | None = None
    """Set if the integers are combined as this type, which has the other signedness."""

    @property
    def rounds(self) -> bool:
        return self.monoid in (ops.Add, ops.Mul) and self.terms[0].dtype.is_inexact


def recognize(old: Value, new: Value, varying: Container[Node]) -> Reduction | None:
    """How `new` combines `old` with terms. `varying` has the nodes that depend on `old`."""
    match new:
        case ops.Max(ops.Select(_, x, y)) | ops.Min(ops.Select(_, x, y)) if old in (
            x,
            y,
        ) and new is ignoring_nan(type(new), y, x):
            term = y if x is old else x
            return None if term in varying else Reduction(type(new), (term,), skips_nan=True)
        case ops.Convert(inner) if old.dtype.is_integer and inner.dtype is old.dtype.unsigned:
            found = recognize(ops.Convert(old, inner.dtype), inner, varying)
            return found and found._replace(dtype=inner.dtype)
        case ops.Select(ops.Compare(a, b, direction), x, y) if (
            old.dtype.is_integer and {a, b} == {x, y} and direction not in ("EQ", "NE")
        ):
            pick = ops.Max if (direction[0] == "G") == (a is x) else ops.Min
            return _chain(old, pick(x, y), varying)
    return _chain(old, new, varying)


def _chain(old: Value, new: Value, varying: Container[Node]) -> Reduction | None:
    monoids, terms = set[type[ops.Binary]](), []
    monoid: type[ops.Binary]
    while new is not old:
        match new:
            case ops.Fma(x, y, rest) if x not in varying and y not in varying:
                monoid, term = ops.Add, x * y
            case ops.Sub(rest, y) if y not in varying:
                monoid, term = ops.Add, -y
            case ops.Binary(x, y) if isinstance(new, MONOIDS) and (x in varying) != (y in varying):
                monoid, (rest, term) = type(new), (x, y) if x in varying else (y, x)
            case _:
                return None
        monoids.add(monoid)
        terms.append(term)
        new = rest
    return Reduction(monoids.pop(), tuple(reversed(terms))) if len(monoids) == 1 else None


def reduce(
    space: IterationSpace, tensor: Value, positions: Sequence[Value], how: Reduction
) -> Value:
    """The tensor after every point has combined its terms into its element."""
    if how.dtype:
        done = reduce(space, ops.Convert(tensor, how.dtype), positions, how._replace(dtype=None))
        return ops.Convert(done, tensor.dtype)
    kept = space.axes_of(positions)
    reduced = tuple(axis for axis in space.axes if axis not in kept)
    total = functools.reduce(how.monoid, (_total(space, x, kept, reduced, how) for x in how.terms))
    combine = functools.partial(ignoring_nan, how.monoid) if how.skips_nan else how.monoid
    if not space.is_injective(positions, kept):
        body = Region.of(scalar_parameters([tensor.dtype] * 2), combine)
        return space.write(tensor, positions, Vectorized(total, kept), body)
    if how.skips_nan and isinstance(tensor, ops.Splat) and not math.isnan(tensor.value):
        combine = how.monoid
        total = reduce_loops(space, without_nan(how), kept, reduced, how.monoid)
    if not _is_neutral(tensor, how.monoid):
        total = combine(space.broadcast(space.read(tensor, positions), kept), total)
    return space.write(tensor, positions, Vectorized(total, kept))


def _is_neutral(tensor: Value, monoid: type[ops.Binary]) -> bool:
    return tensor is ops.broadcast(ops.default_init(monoid, tensor.dtype), tensor.shape)


def without_nan(how: Reduction) -> Value:
    (term,) = how.terms
    return ops.Select(term.ne(term), ops.default_init(how.monoid, term.dtype), term)


def _total(
    space: IterationSpace, term: Value, kept: Shape, reduced: Shape, how: Reduction
) -> Value:
    if how.skips_nan:
        has_number = reduce_loops(space, term.eq(term), kept, reduced, ops.Or)
        return ops.where(
            has_number, reduce_loops(space, without_nan(how), kept, reduced, how.monoid), math.nan
        )
    if reduced and how.monoid is ops.Add and isinstance(term, ops.Mul) and term.dtype is not BOOL:
        found = convolve(space, term.x, term.y, reduced) or convolve(space, term.y, term.x, reduced)
        if found := found or _dot(space.vectorize(term.x), space.vectorize(term.y), reduced):
            return space.broadcast(found, kept)
    return reduce_loops(space, term, kept, reduced, how.monoid)


def reduce_loops(
    space: IterationSpace, term: Value, kept: Shape, reduced: Shape, monoid: type[ops.Binary]
) -> Value:
    vector = space.vectorize(term)
    if reduced:
        axes = sorted({*vector.axes, *reduced})
        dims = tuple(map(axes.index, reduced))
        terms, start = space.broadcast(vector, axes), ops.default_init(monoid, term.dtype)
        (total,) = ops.Reduce(combiner(monoid, term.dtype), (terms,), (start,), dims).results
        vector = Vectorized(total, tuple(axis for axis in axes if axis not in reduced))
    return space.broadcast(vector, kept)


def _dot(x: Vectorized, y: Vectorized, reduced: Shape) -> Vectorized | None:
    """None if the sum is no contraction: one factor lacks a summed axis, or the two are alike."""
    if not set(reduced) <= set(x.axes) & set(y.axes) or x.axes == y.axes:
        return None
    batch = [axis for axis in x.axes if axis in y.axes and axis not in reduced]
    groups = ((reduced, x), (reduced, y), (batch, x), (batch, y))
    dims = ops.DotDims(*(tuple(map(vector.axes.index, axes)) for axes, vector in groups))
    free = [axis for axis in x.axes + y.axes if (axis in x.axes) != (axis in y.axes)]
    return Vectorized(ops.Dot(x.value, y.value, dims, x.value.dtype), (*batch, *free))
