"""Halos: the padding of a convolution's input, which costs less to store than to test for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable
from typing import cast

from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value

_WIDEST_HALO = 8


class HaloPad(ops.Pad):
    """It is stored as a halo and an interior, so that x is computed straight into it."""

    @property
    def interior_slice(self) -> Value:
        return ops.slice_box(self, self.low, map(sum, zip(self.low, self.x.shape)))


def channel_mask(op: ops.Convolution) -> ops.Prefix | None:
    """The length mask on the summed channels, which in a kernel's gradient are a dynamic batch."""
    if not isinstance(mask := op.lhs, ops.Prefix) or mask.count.rank:
        return None
    return mask if mask.axis == op.dims.lhs[1] and mask.fill is ops.scalar(0, mask.dtype) else None


def _unmasked(op: ops.Convolution) -> ops.Convolution:
    return op.replace(lhs=mask.x) if (mask := channel_mask(op)) else op


def padding_of(op: ops.Convolution) -> ops.Pad | None:
    """Its window's, or else its operand's: quantized images are padded with their zero point."""
    if all((w.low, w.high, w.base_dilation) == (0, 0, 1) for w in op.window) or not op.size:
        is_padded = type(op.lhs) is ops.Pad and isinstance(op.lhs.fill, ops.Splat) and op.size
        return cast(ops.Pad, op.lhs) if is_padded else None
    low, high, interior = ([0] * op.lhs.rank for _ in range(3))
    for axis, window in zip(op.dims.lhs[2:], op.window):
        low[axis], high[axis], interior[axis] = window.low, window.high, window.base_dilation - 1
    return ops.Pad(op.lhs, ops.scalar(0, op.lhs.dtype), tuple(low), tuple(high), tuple(interior))


def pad_first(op: ops.Convolution) -> ops.Convolution:
    if mask := channel_mask(op):  # It bounds the sum only if it stays outside the padding.
        op = pad_first(_unmasked(op))
        return cast(ops.Convolution, op.replace(lhs=mask.replace(x=op.lhs)))
    if (padded := padding_of(op)) is None:
        return op
    # The operand may already be the interior of just this padding.
    if isinstance(padded.x, ops.Slice) and isinstance(whole := padded.x.x, HaloPad):
        is_same = whole.interior_slice is padded.x and whole.fields[1:] == padded.fields[1:]
        padded = whole if is_same else padded
    plain = tuple(w._replace(low=0, high=0, base_dilation=1) for w in op.window)
    return cast(ops.Convolution, op.replace(lhs=padded, window=plain))


def worth_a_halo(nodes: Iterable[Node], images: Container[Node]) -> dict[Node, ops.Pad]:
    """The images that convolutions pad in one way alone. All their consumers can use that copy."""
    found: dict[Node, set[ops.Pad]] = defaultdict(set)
    for node in nodes:
        pad = padding_of(_unmasked(node)) if isinstance(node, ops.Convolution) else None
        if pad and pad.x in images:
            found[pad.x].add(pad)
    return {x: pad for x, (pad, *others) in found.items() if not others and is_thin(pad)}


def is_thin(pad: ops.Pad) -> bool:
    widths = pad.low + pad.high
    return min(widths) >= 0 and max(widths) <= _WIDEST_HALO and not any(pad.interior)
