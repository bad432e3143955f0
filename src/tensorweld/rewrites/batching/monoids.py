"""Combining the members of a batch into one value."""

from __future__ import annotations

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.reductions import neutral_element
from tensorweld.ir.types import DType
from tensorweld.rewrites.batching.batch import Batch
from tensorweld.rewrites.contractions.monoids import Monoid


def numerics_to_reorder(monoid: Monoid, dtype: DType) -> Numerics | None:
    """What it takes to combine such elements in another order; None if nothing allows it."""
    if dtype.is_integer or dtype.is_bool:
        return Numerics.STRICT
    if dtype.is_complex:
        return Numerics.DEFAULT if monoid is ops.Add else None
    if dtype.bits < 16:
        return None  # some have no infinity or no negative zero to start from
    if monoid in (ops.Max, ops.Min):
        return Numerics.STRICT
    # Narrow floats round after each op, where a reduction does not.
    return Numerics.FAST if dtype.is_narrow else Numerics.DEFAULT


def reduce_batch(monoid: Monoid, terms: Batch, start: Value | None = None) -> Value:
    """The members combined, after `start`."""
    init = neutral_element(monoid, terms.dtype)
    if isinstance(start, ops.Splat) and start.value == init.value:
        init, start = ops.Splat(start.bits, init.type), None
    at = terms.axes.index(0)
    total = _summed_product(terms.value, at) if monoid is ops.Add else None
    total = total or ops.reduce(monoid, terms.value, [at], init)
    rest = (*terms.axes[:at], *terms.axes[at + 1 :])
    total = Batch(total, rest, terms.shape).arranged(range(1, len(terms.shape)))
    return total if start is None else monoid(start, total)


def _summed_product(x: Value, axis: int) -> Value | None:
    """A sum over a batch axis of a product is one more contracted axis."""
    if not isinstance(x, ops.Dot) or axis >= len(x.dims.lhs_batch):
        return None
    lhs, rhs = list(x.dims.lhs_batch), list(x.dims.rhs_batch)
    summed = (lhs.pop(axis), *x.dims.lhs_contracting), (rhs.pop(axis), *x.dims.rhs_contracting)
    product: Value = x.replace(dims=ops.DotDims(*summed, tuple(lhs), tuple(rhs)))
    return product
