"""Rotary position embeddings."""

from __future__ import annotations

from typing import NamedTuple

from tensorweld.ir import ops
from tensorweld.ir.node import Value


class Rotation(NamedTuple):
    cos: Value
    """`[batch or 1, tokens, pairs]`, like `sin`."""
    sin: Value
    interleaved: bool = False
    """Whether a pair is channels (2j, 2j + 1) and not (j, j + pairs)."""

    @staticmethod
    def at(positions: Value, cos: Value, sin: Value, interleaved: bool = False) -> Rotation:
        """From tables with a row for each position."""
        return Rotation(ops.take(cos, positions), ops.take(sin, positions), interleaved)

    def apply(self, x: Value) -> Value:
        """Turn the first pairs of channels of `[batch, heads, tokens, channels]`."""
        pairs, channels = self.cos.shape[-1], x.shape[3]
        within, across = (4, 3) if self.interleaved else (3, 4)
        shape = (*x.shape[:3], *((pairs, 2) if self.interleaved else (2, pairs)))
        both = ops.reshape(ops.widened(ops.slice_axis(x, 3, 0, 2 * pairs)), shape)
        cos, sin = (ops.convert(table, both.dtype) for table in (self.cos, self.sin))
        cos = ops.broadcast(cos, shape, (0, 2, across))
        one_side = ops.reshape(
            sin, (*sin.shape[:2], *((pairs, 1) if self.interleaved else (1, pairs)))
        )
        signed_sin = ops.broadcast(
            ops.concat([-one_side, one_side], within - 1), shape, (0, 2, 3, 4)
        )
        turned = both * cos + ops.Reverse(both, (within,)) * signed_sin
        turned = ops.convert(ops.reshape(turned, (*x.shape[:3], 2 * pairs)), x.dtype)
        if 2 * pairs == channels:
            return turned
        return ops.concat([turned, ops.slice_axis(x, 3, 2 * pairs, channels)], 3)


def positions_from(starts: Value, count: int) -> Value:
    """`[batch, count]`, counting up from each row's start."""
    shape = (starts.shape[0], count)
    return ops.broadcast(starts, shape, (0,)) + ops.iota(shape, 1, starts.dtype)
