"""Layout propagation: how a view of an op's result becomes views of its operands.

Any view commutes with an elementwise op. Most other ops act on some axes and leave the rest alone,
so they commute with a transpose or reshape that keeps those axes whole.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from tensorweld.analysis.index_maps import ViewStep
from tensorweld.analysis.windows import slice_fields, whole, window_of
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Result, Value
from tensorweld.ir.types import Shape
from tensorweld.rewrites.builders import reshape_step

T = TypeVar("T")


class AxisMapping(NamedTuple):
    """A transpose or reshape of a tensor, with the places that some of its axes keep."""

    step: ViewStep
    shape: Shape
    """Of the result."""
    axes: dict[int, int]

    def for_shape(self, shape: Shape) -> ViewStep:
        """The like step for a tensor that differs only along the kept axes."""
        if self.step.kind is ops.Transpose:
            return self.step
        return reshape_step(self.place(shape, self.shape))

    def place(self, entries: Sequence[T], others: Iterable[T]) -> tuple[T, ...]:
        """The kept axes' entries in their new places, with `others` in the rest."""
        placed = {new: entries[old] for old, new in self.axes.items()}
        return tuple(placed.get(axis, other) for axis, other in enumerate(others))


def axis_mapping(step: ViewStep, shape: Shape, axes: Iterable[int]) -> AxisMapping | None:
    """None unless the step, on a tensor of this shape, keeps each of these axes whole."""
    new = step.attributes[0]
    if step.kind is ops.Transpose:
        places = {axis: new.index(axis) for axis in axes}
        return AxisMapping(step, tuple(shape[axis] for axis in new), places)
    if step.kind is not ops.Reshape:
        return None
    places, free = {}, iter(range(len(new)))
    for axis in axes:
        wanted = math.prod(shape[:axis]), shape[axis]
        place = next((at for at in free if (math.prod(new[:at]), new[at]) == wanted), None)
        if place is None:
            return None
        places[axis] = place
    return AxisMapping(step, new, places)


def acting_axes(op: Value) -> list[int] | None:
    """The axes that the op acts on; None if no view commutes with it."""
    match op:
        case ops.Elementwise():
            return []
        case ops.Concat(_, axis):
            return [axis]
        case ops.Fft(_, _, lengths):
            return list(range(op.rank - len(lengths), op.rank))
        case ops.Reverse(_, axes):
            return sorted(axes)
        case Result(ops.Sort(_, (_,), axis)):
            return [axis]
        case Result(ops.ReduceWindow(_, (_,), _, window)):
            return [axis for axis, own in enumerate(window) if own != ops.WindowAxis(1)]
        case ops.Pad(_, _, low, high, interior):
            return [axis for axis, amounts in enumerate(zip(low, high, interior)) if any(amounts)]
        case ops.Slice(x) | ops.DynamicSlice(x) | ops.DynamicUpdateSlice(_, x) if x.rank:
            return [axis for axis in range(op.rank) if x.shape[axis] != op.shape[axis]]
    return None


def data_of(op: Value) -> tuple[Value, ...]:
    """The operands that have the result's axes: all but fills and starts."""
    return tuple(x for x in (op.op if isinstance(op, Result) else op).inputs if x.rank == op.rank)


class Commuted(NamedTuple):
    operands: list[tuple[Value, ViewStep]]
    build: Callable[[Sequence[Value]], Value]
    """Takes each operand under its step, and returns the op's result under the given one."""


def commuted(op: Value, step: ViewStep) -> Commuted | None:
    if isinstance(op, ops.Elementwise):
        return Commuted([(x, step) for x in op.inputs], op.with_operands)
    axes = acting_axes(op)
    if axes is None or not op.rank or not all(x.size for x in (op, *data_of(op))):
        return None
    if (mapping := axis_mapping(step, op.shape, axes)) is None:
        return None
    places = list(mapping.axes.values())
    if isinstance(op, Result) and _depends_on_order(op.op) and places != sorted(places):
        return None
    if isinstance(op, ops.Fft) and places != list(range(len(mapping.shape)))[-len(places) :]:
        return None
    operands = [(x, mapping.for_shape(x.shape)) for x in data_of(op)]
    return Commuted(operands, lambda xs: _rebuilt(op, mapping, xs))


def _depends_on_order(op: Node) -> bool:
    if not isinstance(op, ops.ReduceWindow):
        return False
    rounds = op.monoid in (ops.Add, ops.Mul) and op.xs[0].dtype.is_float
    return op.monoid is None or rounds or op.xs[0].dtype.is_complex


def _rebuilt(op: Any, mapping: AxisMapping, xs: Sequence[Value]) -> Value:
    zeros = (0,) * len(mapping.shape)
    match op:
        case ops.Concat(_, axis):
            return ops.Concat(tuple(xs), mapping.axes[axis])
        case ops.Pad(_, fill, low, high, interior):
            amounts = (mapping.place(amount, zeros) for amount in (low, high, interior))
            return ops.Pad(xs[0], fill, *amounts)
        case ops.Fft(_, kind, lengths):
            return ops.Fft(xs[0], kind, lengths)
        case ops.Reverse():
            return ops.Reverse(xs[0], tuple(sorted(mapping.axes.values())))
        case Result(ops.Sort(body, _, axis)):
            return ops.Sort(body, tuple(xs), mapping.axes[axis]).results[0]
        case Result(ops.ReduceWindow(body, _, inits, window)):
            window = mapping.place(window, (ops.WindowAxis(1) for _ in zeros))
            return ops.ReduceWindow(body, tuple(xs), inits, window).results[0]
        case ops.Slice():
            spans = mapping.place(window_of(op), whole(mapping.shape))
            return ops.Slice(xs[0], *slice_fields(spans))
    starts = mapping.place(op.starts, (ops.scalar(0, op.starts[0].dtype) for _ in zeros))
    if isinstance(op, ops.DynamicSlice):
        return ops.DynamicSlice(xs[0], starts, mapping.shape)
    return ops.DynamicUpdateSlice(xs[0], xs[1], starts)
