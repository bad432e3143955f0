"""The legality test of fusion: whether a range of an axis owns a disjoint part of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.ir.index import Axis, Index
from tensorweld.ir.scalars import Tensor


def is_component(offset: Index, axis: Axis, stride: int) -> bool:
    """Whether `offset // stride % axis.extent`, a mixed-radix component, is the axis itself."""
    if offset.stride(axis) != stride:
        return False
    (terms, low), period, span = offset.parts, stride * axis.extent, 0
    for term, factor in terms.items():
        if term is not axis and factor % period:
            low += min(factor * term.lo, factor * term.hi)
            span += abs(factor) * (term.hi - term.lo)
    return low % period + span < stride


def common_stride(tensor: Tensor, accesses: Sequence[tuple[Index, Axis]]) -> int | None:
    """The stride of the component that each axis is in its offset, if they all have the same."""
    offset, axis = accesses[0]
    stride = offset.stride(axis)
    if not stride or stride < 0 or tensor.size % (stride * axis.extent):
        return None
    return stride if all(is_component(offset, axis, stride) for offset, axis in accesses) else None
