"""Finds the convolution in a sum of products, whichever op and layout it is written with."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorweld.frontends.linalg.vectorization import (
    IterationSpace,
    Vectorized,
    as_element,
    element,
    new_loops,
)
from tensorweld.frontends.linalg.walks import replace_in
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import Shape


@dataclass
class _Roles:
    """The loops of each kind, and the axes of the image that they run along."""

    batch: list[int] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)
    features: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    taps: list[int] = field(default_factory=list)
    window: list[ops.WindowAxis] = field(default_factory=list)
    image_axes: list[int] = field(default_factory=list)
    """For each axis of the image its loop, or for a spatial axis that of its steps."""
    starts: list[int] = field(default_factory=list)
    limits: list[int] = field(default_factory=list)


def _roles(
    space: IterationSpace, positions: Sequence[Value], weights: Shape, reduced: Shape
) -> _Roles | None:
    roles = _Roles()
    for form in map(space.linear, positions):
        if form is None or form.start is None or min(form.coeffs.values(), default=0) <= 0:
            return None
        axis, *taps = sorted(form.coeffs, key=reduced.__contains__)
        if len(taps) == 1 and taps[0] in reduced and axis not in reduced + weights:
            stride, dilation = form.coeffs[axis], form.coeffs[taps[0]]
            roles.window.append(ops.WindowAxis(space.extents[taps[0]], stride, dilation=dilation))
            roles.steps.append(axis)
            roles.taps += taps
        elif not taps and form.coeffs[axis] == 1:
            kept = roles.groups if axis in weights else roles.batch
            (roles.features if axis in reduced else kept).append(axis)
        else:
            return None
        roles.image_axes.append(axis)
        roles.starts.append(form.start)
        roles.limits.append(form.start + space.reach(form)[1] + 1)
    used = roles.image_axes + roles.taps
    fits = len(set(used)) == len(used) and set(roles.features + roles.taps) == set(reduced)
    return roles if roles.taps and fits and set(reduced) <= set(weights) else None


def _only_element(space: IterationSpace, factor: Value) -> Value | None:
    """The one element that the factor is a function of, if there is no other that varies."""
    while not as_element(factor):
        varying = {x for x in factor.inputs if space.vectorize(x).axes}
        if len(varying) != 1 or not isinstance(factor, ops.Elementwise):
            return None
        factor = varying.pop()
    return factor


def convolve(
    space: IterationSpace, sample: Value, weight: Value, reduced: Shape
) -> Vectorized | None:
    source, weights = _only_element(space, sample), space.vectorize(weight)
    if not source or not (read := as_element(source)):
        return None
    roles = _roles(space, read.starts, weights.axes, reduced)
    if not roles or min(roles.starts) < 0 or any(map(operator.gt, roles.limits, read.x.shape)):
        return None
    window = ops.slice_box(read.x, roles.starts, roles.limits)
    pixels = IterationSpace(loops := new_loops(window.shape))
    (pixel,) = replace_in([sample], {source: element(window, list(loops))})
    image = pixels.broadcast(pixels.vectorize(pixel), pixels.axes)

    outputs = [axis for axis in weights.axes if axis not in reduced and axis not in roles.groups]
    steps, taps = [[axis] for axis in roles.steps], [[axis] for axis in roles.taps]
    lhs = [roles.batch, roles.groups + roles.features, *steps]
    rhs = [roles.groups + outputs, roles.features, *taps]
    out = [roles.batch, roles.groups + outputs, *steps]
    # Each tensor keeps the order that its axes have, so that the usual layouts need no transposes.
    image, lhs_dims = _merged(Vectorized(image, tuple(roles.image_axes)), lhs)
    kernel, rhs_dims = _merged(_as_stored(space, weight), rhs)
    count = math.prod(space.shape(roles.groups))
    dims = ops.ConvDims(lhs_dims, rhs_dims, lhs_dims)
    result = ops.Convolution(image, kernel, dims, tuple(roles.window), image.dtype, count)
    axes = tuple(axis for at in range(len(out)) for axis in out[lhs_dims.index(at)])
    return Vectorized(ops.reshape(result, space.shape(axes)), axes)


def _as_stored(space: IterationSpace, scalar: Value) -> Vectorized:
    value, axes = space.vectorize(scalar)
    if isinstance(value, ops.Transpose):
        return Vectorized(value.x, tuple(axes[value.perm.index(at)] for at in range(value.rank)))
    return Vectorized(value, axes)


def _merged(given: Vectorized, roles: Sequence[Sequence[int]]) -> tuple[Value, Shape]:
    """The value with one axis for each list of loops, and where each of those axes is."""
    value, axes = given
    order = sorted(range(len(roles)), key=lambda n: max(map(axes.index, roles[n]), default=-1))
    value = ops.transpose(value, (axes.index(axis) for n in order for axis in roles[n]))
    extents = dict(zip(axes, given.value.shape))
    shape = [math.prod(extents[axis] for axis in roles[n]) for n in order]
    return ops.reshape(value, shape), tuple(map(order.index, range(len(roles))))
