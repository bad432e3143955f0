"""Ops that rearrange elements in a way known at compile time."""

from __future__ import annotations

import math

import numpy as np

from tensorweld.ir.dims import maximum, same
from tensorweld.ir.node import Value
from tensorweld.ir.ops.elementwise import bits_of
from tensorweld.ir.types import I32, Array, DType, Shape, TensorType, scalar_type


def are_axes(axes: Shape, rank: int) -> bool:
    return len(set(axes)) == len(axes) and all(0 <= axis < rank for axis in axes)


def other_axes(rank: int, *groups: Shape) -> Shape:
    """The axes that are in none of the groups, in order."""
    return tuple(sorted(set(range(rank)).difference(*groups)))


class View(Value):
    """Each element of the result is one element of x."""

    x: Value


class Broadcast(View):
    """Axis i of x becomes axis dims[i] of the result, stretched if its extent is 1."""

    shape: Shape
    dims: Shape

    def infer(self) -> TensorType:
        fits = len(self.dims) == self.x.rank and are_axes(self.dims, len(self.shape))
        fits = fits and all(
            same([n], [1]) or n in (self.shape[d], 1) for n, d in zip(self.x.shape, self.dims)
        )
        self.require(fits, "dims {} do not map it into shape {}", self.dims, self.shape)
        return self.x.type.with_shape(self.shape)

    @property
    def varying_axes(self) -> set[int]:
        """The result's axes along which it does not just repeat."""
        return {to for to, extent in zip(self.dims, self.x.shape) if extent > 1}

    def evaluate(self, x: Array) -> Array:
        ordered = x.transpose(tuple(np.argsort(self.dims)))
        return np.broadcast_to(
            np.expand_dims(ordered, other_axes(self.rank, self.dims)), self.shape
        )


class Reshape(View):
    shape: Shape

    def infer(self) -> TensorType:
        self.require(math.prod(self.shape) == self.x.size, "{} has another size", self.shape)
        return self.x.type.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        return x.reshape(self.shape)


class Transpose(View):
    """Axis i of the result is axis perm[i] of x."""

    perm: Shape

    def infer(self) -> TensorType:
        fits = sorted(self.perm) == list(range(self.x.rank))
        self.require(fits, "{} does not permute its axes", self.perm)
        return self.x.type.with_shape(self.x.shape[axis] for axis in self.perm)

    @property
    def inverse(self) -> Shape:
        return tuple(map(self.perm.index, range(self.rank)))

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.perm)


class Reverse(View):
    axes: Shape

    def infer(self) -> TensorType:
        self.require(are_axes(self.axes, self.x.rank), "{} are not its axes", self.axes)
        return self.x.type

    def evaluate(self, x: Array) -> Array:
        return np.flip(x, self.axes)


class Slice(View):
    starts: Shape
    limits: Shape
    strides: Shape

    def infer(self) -> TensorType:
        spans = list(zip(self.starts, self.limits, self.strides))
        fits = len(self.starts) == len(self.limits) == len(self.strides) == self.x.rank and all(
            0 <= start <= limit <= n and step > 0
            for (start, limit, step), n in zip(spans, self.x.shape)
        )
        self.require(fits, "{} is not a slice of it", spans)
        return self.x.type.with_shape(
            (limit - start + step - 1) // step for start, limit, step in spans
        )

    def evaluate(self, x: Array) -> Array:
        return x[tuple(map(slice, self.starts, self.limits, self.strides))]


class Concat(Value):
    parts: tuple[Value, ...]
    axis: int

    def infer(self) -> TensorType:
        self.require(self.parts and 0 <= self.axis < self.parts[0].rank, "no axis {}", self.axis)
        before, after = self.parts[0].shape[: self.axis], self.parts[0].shape[self.axis + 1 :]
        for part in self.parts:
            rest = part.shape[: self.axis], part.shape[self.axis + 1 :], part.rank, part.dtype
            fits = rest == (before, after, self.parts[0].rank, self.parts[0].dtype)
            self.require(fits, "the parts differ off axis {}", self.axis)
        total = sum(part.shape[self.axis] for part in self.parts)
        return self.parts[0].type.with_shape((*before, total, *after))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


def dilated(extent: int, dilation: int) -> int:
    """The span of `extent` elements that lie `dilation` apart."""
    return extent if dilation == 1 else maximum((extent - 1) * dilation + 1, 0)


def pad_array(x: Array, fill: Array, low: Shape, high: Shape, interior: Shape) -> Array:
    shape = [lo + dilated(n, gap + 1) + hi for n, lo, hi, gap in zip(x.shape, low, high, interior)]
    result = np.full(shape, fill, x.dtype)
    places = [lo + np.arange(n) * (gap + 1) for n, lo, gap in zip(x.shape, low, interior)]
    kept = [(place >= 0) & (place < n) for place, n in zip(places, shape)]
    result[np.ix_(*[place[keep] for place, keep in zip(places, kept)])] = x[np.ix_(*kept)]
    return result


class Pad(Value):
    """Negative `low` and `high` cut elements off."""

    x: Value
    fill: Value
    low: Shape
    high: Shape
    interior: Shape

    def infer(self) -> TensorType:
        self.require(self.fill.type == scalar_type(self.x.dtype), "the fill must be one element")
        counts = len(self.low) == len(self.high) == len(self.interior) == self.x.rank
        self.require(counts and min(self.interior, default=0) >= 0, "the padding does not fit")
        spans = zip(self.x.shape, self.low, self.high, self.interior)
        shape = [low + dilated(n, gap + 1) + high for n, low, high, gap in spans]
        self.require(all(n >= 0 for n in shape), "the padding cuts off more than there is")
        return self.x.type.with_shape(shape)

    def evaluate(self, x: Array, fill: Array) -> Array:
        return pad_array(x, fill, self.low, self.high, self.interior)


class Repack(Value):
    """A bitcast to another width: it adds or consumes a last axis, low bits first."""

    x: Value
    dtype: DType

    def infer(self) -> TensorType:
        old, new = self.x.dtype.bits, self.dtype.bits
        self.require(old != new, "a cast to the same width is a Bitcast")
        if new < old:
            return TensorType((*self.x.shape, old // new), self.dtype)
        self.require(self.x.shape[-1:] == (new // old,), "the last axis must be {}", new // old)
        return TensorType(self.x.shape[:-1], self.dtype)

    def evaluate(self, x: Array) -> Array:
        old, new = self.x.dtype.bits, self.dtype.bits
        if min(old, new) >= 8:
            return np.ascontiguousarray(x).reshape(-1).view(self.dtype.numpy).reshape(self.shape)
        shifts = np.arange(0, max(old, new), min(old, new), dtype=np.uint64)
        bits = bits_of(x, self.x.dtype)
        bits = bits[..., None] >> shifts & 2**new - 1 if new < old else (bits << shifts).sum(-1)
        return np.asarray(bits).astype(f"u{self.dtype.itemsize}").view(self.dtype.numpy)


class SetDimensionSize(Value):
    """Makes `axis` bounded: only its first `count` elements exist."""

    x: Value
    count: Value
    axis: int

    def infer(self) -> TensorType:
        self.require(0 <= self.axis < self.x.rank, "no axis {}", self.axis)
        self.require(self.count.type == scalar_type(I32), "the size must be an i32 scalar")
        return self.x.type._replace(bounded=tuple(sorted({*self.x.type.bounded, self.axis})))

    def evaluate(self, x: Array, count: Array) -> Array:
        return x[(slice(None),) * self.axis + (slice(max(int(count), 0)),)]
