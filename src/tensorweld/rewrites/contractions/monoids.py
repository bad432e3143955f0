"""What a reduction's combiner allows."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.reductions import neutral_element
from tensorweld.ir.types import DType
from tensorweld.rewrites.builders import reshape_of
from tensorweld.rewrites.folding import try_fold

Monoid = type[ops.Binary]
IDEMPOTENT = ops.Max, ops.Min, ops.And, ops.Or


def rounds(dtype: DType) -> bool:
    return dtype.is_float or dtype.is_complex


def distributes(dtype: DType, numerics: Numerics) -> bool:
    """Whether a factor may move out of a sum."""
    return dtype.is_integer or (rounds(dtype) and numerics is Numerics.FAST)


def free_monoid(op: ops.Combining, numerics: Numerics) -> Monoid | None:
    """The op's combiner, if it has one operand, with elements, which it may take in any order."""
    monoid, x = op.monoid, op.inputs[0]
    if monoid is None or x.size == 0 or (x.dtype.is_complex and monoid in IDEMPOTENT):
        return None
    return monoid if numerics.reorders or not rounds(x.dtype) or monoid in IDEMPOTENT else None


def is_neutral(monoid: Monoid, x: Value) -> bool:
    """A sum may count its initial value any number of times, so either zero is neutral."""
    return isinstance(x, ops.Splat) and bool(x.value == neutral_element(monoid, x.dtype).value)


def adds_nothing(monoid: Monoid, x: Value, init: Value) -> bool:
    """Whether more copies of the scalar x leave a reduction from this initial value as it is."""
    return is_neutral(monoid, x) or (monoid in IDEMPOTENT and x is init)


def reduced(monoid: Monoid, x: Value, init: Value, axes: Iterable[int]) -> Value:
    """A reduction in its simplest form."""
    axes = tuple(sorted(axes))
    shape = [x.shape[axis] for axis in ops.other_axes(x.rank, axes)]
    if math.prod(shape) == x.size:
        only = reshape_of(x, shape)
        if is_neutral(monoid, init):
            return only
        combined = monoid(only, ops.broadcast(init, shape))
        return try_fold(combined) or combined
    return ops.reduce(monoid, x, axes, init)
