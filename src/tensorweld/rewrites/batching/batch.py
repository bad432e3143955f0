"""A batched value, as in vmap. Its members are iterations of a loop, or isomorphic ops."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tensorweld.analysis.scalar_evolution import AddRec
from tensorweld.dataclass import dataclass
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I64, DType, Shape, TensorType


class UnbatchableError(Exception):
    """An op has no batched form, or only one that copies an invariant operand for each member."""


def reshaped(x: Value, shape: Iterable[int]) -> Value:
    shape = tuple(shape)
    if isinstance(x, ops.Splat):
        return ops.broadcast(x, shape)
    return ops.reshape(x.x if isinstance(x, ops.Reshape) else x, shape)


@dataclass(frozen=True)
class Batch:
    """A tensor of `shape`, whose axis 0 runs over the members, stored in whatever layout it came.

    Axis i of `value` is axis `axes[i]` of that tensor, which does not vary along the others. So
    transposes, broadcasts and axes of extent 1 cost no op until one that needs them comes.
    """

    value: Value
    axes: Shape
    shape: Shape
    recurrence: AddRec | None = None
    """What member t holds, if it is an integer that is affine in t and never wraps."""

    @staticmethod
    def of(value: Value, axes: Iterable[int] | None = None, shape: Shape | None = None) -> Batch:
        axes = range(value.rank) if axes is None else axes
        kept = {axis: extent for axis, extent in zip(axes, value.shape) if extent != 1}
        return Batch(reshaped(value, kept.values()), tuple(kept), shape or value.shape)

    @staticmethod
    def counting(terms: AddRec, count: int, type_: TensorType) -> Batch:
        roomy = type_.dtype if count <= type_.dtype.limits[1] else I64
        value = ops.convert(ops.iota((count,), 0, roomy), type_.dtype)
        value = value if terms.step == 1 else value * terms.step
        value = value + terms.start if terms.start else value
        exact = terms.within(*type_.dtype.limits, count - 1)
        return Batch(value, (0,), (count, *type_.shape), terms if exact else None)

    @property
    def count(self) -> int:
        return self.shape[0]

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def arranged(self, axes: Sequence[int], shape: Shape | None = None) -> Value:
        """The tensor with these of its axes, in this order. They include all of `self.axes`."""
        extents = [(shape or self.shape)[axis] for axis in axes]
        if tuple(axis for axis, extent in zip(axes, extents) if extent != 1) == self.axes:
            return reshaped(self.value, extents)
        if len(axes) == len(self.axes):
            return ops.transpose(self.value, map(self.axes.index, axes))
        return ops.broadcast(self.value, extents, map(axes.index, self.axes))

    @property
    def stacked(self) -> Value:
        """The members, stacked along axis 0."""
        return self.arranged(range(len(self.shape)))

    def layout(self, wanted: Iterable[int] | None = None) -> list[int]:
        """An order of its own axes and these that needs no transpose. By default, of all."""
        order = list(self.axes)
        if wanted is None:
            wanted = (axis for axis, extent in enumerate(self.shape) if extent != 1)
        for axis in sorted(set(wanted).difference(order)):
            order.insert(next((i for i, a in enumerate(order) if a > axis), len(order)), axis)
        return order

    def relabelled(self, places: dict[int, int], shape: Shape) -> Batch:
        """The same elements, with each axis of a member at its place in `shape`."""
        axes = tuple(axis and places[axis - 1] + 1 for axis in self.axes)
        return replace(self, axes=axes, shape=(self.count, *shape))

    def reversed(self) -> Batch:
        return Batch(ops.Reverse(self.value, (self.axes.index(0),)), self.axes, self.shape)

    def member(self, index: int) -> Value:
        row = ops.slice_axis(self.value, self.axes.index(0), index, index + 1)
        return Batch.of(row, self.axes, self.shape).arranged(range(1, len(self.shape)))


Operand: TypeAlias = Batch | Value
"""A plain value is shared by all members: it has no batch axis."""


def as_batch(x: Operand, count: int) -> Batch:
    """A shared value as a batch that does not vary along axis 0. Nothing is copied yet."""
    if isinstance(x, Batch):
        return x
    shape = (count, *x.shape)
    if isinstance(x, ops.Splat):
        return Batch(reshaped(x, ()), (), shape)
    source, axes = (x.x, x.dims) if isinstance(x, ops.Broadcast) else (x, range(x.rank))
    return Batch.of(source, (axis + 1 for axis in axes), shape)


def stacked(x: Operand, count: int) -> Value:
    """For an op that reads each element of x once for each of its results."""
    return as_batch(x, count).stacked


def materialized(x: Operand, count: int, allowance: int = 1) -> Value:
    """For an op that works in a copy of x. Only a shared value that is trivial may be repeated."""
    if isinstance(x, ops.Undefined):
        return ops.Undefined(x.type.with_shape((count, *x.shape)))
    batch = as_batch(x, count)
    if batch is not x and batch.value.size > allowance and not isinstance(x, ops.Iota):
        raise UnbatchableError
    return batch.stacked


def last_member(x: Operand) -> Value:
    return x.member(x.count - 1) if isinstance(x, Batch) else x


def shifted(axes: Iterable[int]) -> Shape:
    """A member's axes, as those of the stacked tensor."""
    return tuple(axis + 1 for axis in axes)
