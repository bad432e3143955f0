"""Sums of products. Both operands are converted to the accumulator's type first."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorweld.cached import cached_property
from tensorweld.ir.node import Value
from tensorweld.ir.ops.elementwise import Convert, widen
from tensorweld.ir.ops.reductions import WindowAxis, pad_for_windows
from tensorweld.ir.ops.shape import are_axes, other_axes
from tensorweld.ir.types import Array, DType, Shape, TensorType


def _factor(value: Value, array: Array, result: DType) -> Array:
    """An operand in a type in which the whole sum can be taken."""
    if result.is_inexact:
        array = array if result.is_complex else array.real
        return array.astype(np.complex128 if result.is_complex else np.float64)
    return widen(Convert(value, result).evaluate(array), result)


FUSED = "fused"
"""A `Dot.precision`: each product is fused with its addition, under strict numerics too."""


class DotDims(NamedTuple):
    lhs_contracting: Shape
    rhs_contracting: Shape
    lhs_batch: Shape = ()
    rhs_batch: Shape = ()


class Dot(Value):
    """The result's axes are the batch axes, then the free ones of lhs, then those of rhs."""

    lhs: Value
    rhs: Value
    dims: DotDims
    dtype: DType
    precision: str = ""
    """StableHLO's precision or algorithm attributes, for other devices. Ours is always full."""

    def infer(self) -> TensorType:
        lhs, rhs, dims = self.lhs.shape, self.rhs.shape, self.dims
        left, right = dims.lhs_batch + dims.lhs_contracting, dims.rhs_batch + dims.rhs_contracting
        fits = are_axes(left, len(lhs)) and are_axes(right, len(rhs))
        fits = fits and len(dims.lhs_batch) == len(dims.rhs_batch)
        self.require(fits and [lhs[a] for a in left] == [rhs[a] for a in right], "{} differ", dims)
        shape = [lhs[a] for a in dims.lhs_batch + self.lhs_free] + [rhs[a] for a in self.rhs_free]
        return TensorType(tuple(shape), self.dtype)

    @cached_property
    def lhs_free(self) -> Shape:
        return other_axes(self.lhs.rank, self.dims.lhs_batch, self.dims.lhs_contracting)

    @cached_property
    def rhs_free(self) -> Shape:
        return other_axes(self.rhs.rank, self.dims.rhs_batch, self.dims.rhs_contracting)

    def evaluate(self, lhs: Array, rhs: Array) -> Array:
        def matrices(value: Value, array: Array, *groups: Shape) -> Array:
            shape = [math.prod(array.shape[axis] for axis in group) for group in groups]
            return _factor(value, array, self.dtype).transpose(sum(groups, ())).reshape(shape)

        dims = self.dims
        left = matrices(self.lhs, lhs, dims.lhs_batch, self.lhs_free, dims.lhs_contracting)
        right = matrices(self.rhs, rhs, dims.rhs_batch, dims.rhs_contracting, self.rhs_free)
        return np.asarray(left @ right).reshape(self.shape).astype(self.dtype.numpy)


class ConvDims(NamedTuple):
    """Where each role lies among the axes of the three tensors."""

    lhs: Shape
    """Batch, feature, then the spatial axes."""
    rhs: Shape
    """Output feature, input feature, then the spatial axes."""
    out: Shape
    """Batch, feature, then the spatial axes."""


class Convolution(Value):
    """StableHLO's `window_reversal` is a `Reverse` of rhs."""

    lhs: Value
    rhs: Value
    dims: ConvDims
    window: tuple[WindowAxis, ...]
    dtype: DType
    feature_groups: int = 1
    batch_groups: int = 1
    precision: str = ""

    def infer(self) -> TensorType:
        rank = len(self.window) + 2
        fits = self.lhs.rank == self.rhs.rank == rank
        fits = fits and all(sorted(roles) == list(range(rank)) for roles in self.dims)
        self.require(fits, "{} does not fit", self.dims)
        batch, features, *space = (self.lhs.shape[axis] for axis in self.dims.lhs)
        outputs, inputs, *sizes = (self.rhs.shape[axis] for axis in self.dims.rhs)
        self.require(sizes == [w.size for w in self.window], "the window is not the kernel's size")
        fits = min(self.feature_groups, self.batch_groups) == 1
        fits = fits and features == inputs * self.feature_groups and batch % self.batch_groups == 0
        self.require(fits and outputs % self.groups == 0, "the groups do not fit the features")
        extents = [batch // self.batch_groups, outputs, *map(WindowAxis.steps, self.window, space)]
        return TensorType(tuple(extents[self.dims.out.index(a)] for a in range(rank)), self.dtype)

    @property
    def groups(self) -> int:
        return self.feature_groups * self.batch_groups

    def evaluate(self, lhs: Array, rhs: Array) -> Array:
        if self.size == 0:
            return np.zeros(self.shape, self.dtype.numpy)
        x = _factor(self.lhs, lhs, self.dtype).transpose(self.dims.lhs)
        kernel = _factor(self.rhs, rhs, self.dtype).transpose(self.dims.rhs)
        x = pad_for_windows(x, np.zeros((), x.dtype), [WindowAxis(1)] * 2 + list(self.window))
        batch, outputs, *steps = (self.shape[axis] for axis in self.dims.out)
        inputs, points = kernel.shape[1], math.prod(steps)
        total = np.zeros((batch, self.groups, outputs // self.groups, points), x.dtype)
        for offsets in np.ndindex(kernel.shape[2:]):
            taken = x[
                (slice(None),) * 2 + tuple(map(WindowAxis.taken, self.window, offsets, steps))
            ]
            taken = taken.reshape(self.batch_groups, batch, self.feature_groups, inputs, points)
            taken = taken.swapaxes(0, 1).reshape(batch, self.groups, inputs, points)
            total += kernel[(..., *offsets)].reshape(*total.shape[1:3], inputs) @ taken
        result = total.reshape(batch, outputs, *steps).transpose(np.argsort(self.dims.out))
        return result.astype(self.dtype.numpy)
