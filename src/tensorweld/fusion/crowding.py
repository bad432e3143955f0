"""A test in each call for whether very many of a scatter's updates meet in one element.

It counts a sample of the indices: one at a random place in each run, so that no period hides from
it. An index that occurs 131,072 times is expected 128 times, and the odds of its appearing fewer
than 16 times are under 1 in 10^35.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import BOOL, I32, U32
from tensorweld.rewrites.indexing.access import components, last_starts

_RUN, _CROWD = 1024, 16
_GOLDEN_RATIO = 0x9E3779B1
_WIDEST_WINDOW = 4
"""A branch needs the updates stored. A scatter computes wider rows in vectors, and stores none."""

Lowering = Callable[[ops.Scatter], Sequence[Value]]


def can_sample(op: ops.Scatter) -> bool:
    """Whether updates meet only if their indices are equal."""
    slides = any(op.sizes[axis] > 1 for axis in op.dims.indexed)
    return op.indices.size >= _RUN * _CROWD and not slides and math.prod(op.sizes) <= _WIDEST_WINDOW


def _is_crowded(op: ops.Scatter) -> Value:
    count = op.indices.size // len(op.dims.indexed) // _RUN
    places = np.arange(count) * _RUN + np.random.default_rng(0).integers(0, _RUN, count)
    hashes: Value = ops.full((count,), 0, U32)
    is_inside: Value = ops.full((count,), True, BOOL)
    for component, last in zip(components(op), last_starts(op)):
        sample = ops.take(ops.reshape(component, (component.size,)), ops.constant(places))
        hashes = (hashes + ops.convert(sample, U32)) * _GOLDEN_RATIO
        is_inside &= (sample >= 0) & (sample <= last)
    bits = count.bit_length()
    buckets = ops.ShiftRightLogical(hashes, ops.splat(32 - bits, hashes.type))
    blank, ones = ops.full((1 << bits,), 0, I32), ops.convert(is_inside, I32)
    return ops.reduce(ops.Max, ops.add_to_rows(blank, buckets, ones), (0,)) >= _CROWD


def by_crowding(op: ops.Scatter, usual: Lowering, crowded: Lowering) -> Sequence[Value]:
    captures = tuple(dict.fromkeys(x for x in op.inputs if not isinstance(x, ops.Splat)))
    params = parameters(x.type for x in captures)
    own = dict[Value, Value](zip(captures, params))
    inside = op.with_operands([own.get(x, x) for x in op.inputs])
    arms = tuple(Region(params, tuple(lower(inside))) for lower in (usual, crowded))
    return ops.Case(_is_crowded(op), captures, arms).results
