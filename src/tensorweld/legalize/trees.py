"""A long reduction or window as a tree of short ones, for any associative body.

Each level combines runs of neighbouring terms, so the terms keep their order, and the blocks of a
level are independent work for vectors and threads. The initial value need not be neutral: blocks
start from their first term, and only the root takes the init.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from tensorweld.dataclass import dataclass
from tensorweld.ir import accumulation, ops
from tensorweld.ir.accumulation import Reducing
from tensorweld.ir.node import Value
from tensorweld.ir.ops.reductions import apply_each, is_elementwise
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import BOOL, Shape

_LONGEST_CHAIN = 512
"""As in the sums that back ends take in blocks themselves."""
_BLOCK = 64

Values = Sequence[Value]


def is_long(op: ops.Combining) -> bool:
    return accumulation.chain_length(op) > _LONGEST_CHAIN and all(x.size for x in op.results)


def as_tree(op: Reducing) -> Values:
    tree = _Tree(op.body, op.inits)
    if isinstance(op, ops.Reduce):
        return tree.reduce(op.xs, op.axes)
    if not (along := accumulation.cumulative_axis(op)):
        return tree.windows(op.xs, op.window)
    axis, backwards = along
    if not backwards:
        return tree.scan(op.xs, axis)
    mirrored = _Tree(accumulation.swapped(op.body), op.inits)
    results = mirrored.scan([ops.Reverse(x, (axis,)) for x in op.xs], axis)
    return [ops.Reverse(x, (axis,)) for x in results]


def _block_size(extent: int) -> int:
    """One that divides the extent needs no padding."""
    wanted = max(min(_BLOCK, 1 << (extent.bit_length() + 1) // 2, extent - 1), 2)
    even = (n for n in range(wanted // 2 + 1, min(2 * wanted, extent)) if extent % n == 0)
    return min(even, key=lambda n: (-math.gcd(n, 16), abs(n - wanted)), default=wanted)


def _padded(xs: Values, fills: Values, axis: int, low: int, high: int) -> Values:
    return (
        [ops.pad_axis(x, axis, low, high, fill) for x, fill in zip(xs, fills)]
        if low or high
        else xs
    )


def _in_blocks(xs: Values, fills: Values, axis: int) -> Values:
    """The axis becomes two: the blocks, and the terms of each."""
    shape, size = xs[0].shape, _block_size(xs[0].shape[axis])
    split = *shape[:axis], -(-shape[axis] // size), size, *shape[axis + 1 :]
    return [ops.reshape(x, split) for x in _padded(xs, fills, axis, 0, -shape[axis] % size)]


def _along(rank: int, axis: int, window: ops.WindowAxis) -> tuple[ops.WindowAxis, ...]:
    return tuple(window if at == axis else ops.WindowAxis(1) for at in range(rank))


def _running(x: Value, axis: int) -> tuple[ops.WindowAxis, ...]:
    return _along(x.rank, axis, ops.WindowAxis(x.shape[axis], low=x.shape[axis] - 1))


def _flagged(xs: Values) -> tuple[Value, ...]:
    return *xs, ops.full(xs[0].shape, True, BOOL)


@dataclass(frozen=True)
class _Tree:
    body: Region
    inits: tuple[Value, ...]

    @property
    def _lifted(self) -> Region:
        """The body with an identity adjoined: a last operand says if the others hold a term."""
        count = len(self.inits)

        def combine(*params: Value) -> Iterable[Value]:
            (*old, has_old), (*new, has_new) = params[: count + 1], params[count + 1 :]
            for both, x, y in zip(self.body.inline(*old, *new), old, new):
                yield ops.Select(has_new, ops.Select(has_old, both, y), x)
            yield has_old | has_new

        return Region.of(scalar_parameters([*(x.dtype for x in self.inits), BOOL] * 2), combine)

    @property
    def _identity(self) -> tuple[Value, ...]:
        return *self.inits, ops.scalar(False, BOOL)

    def _partials(self, flagged: Values, axes: Shape) -> Values:
        return ops.Reduce(self._lifted, tuple(flagged), self._identity, axes).results[:-1]

    def _slid(self, xs: Values, window: tuple[ops.WindowAxis, ...]) -> Values:
        return ops.ReduceWindow(self._lifted, _flagged(xs), self._identity, window).results[:-1]

    def _combined(self, lefts: Values, rights: Values) -> Values:
        if is_elementwise(self.body):
            return apply_each(self.body, *lefts, *rights)
        shape = 1, *lefts[0].shape
        pairs = [ops.concat([ops.reshape(x, shape) for x in xy], 0) for xy in zip(lefts, rights)]
        return self._partials(_flagged(pairs), (0,))

    def reduce(self, xs: Values, axes: Shape) -> Values:
        xs, axes = self._shortened(xs, axes)
        return ops.Reduce(self.body, tuple(xs), self.inits, axes).results

    def _shortened(self, xs: Values, axes: Shape) -> tuple[Values, Shape]:
        """Few enough partial results for a chain, and the axes that they lie along."""
        while math.prod(xs[0].shape[axis] for axis in axes) > _LONGEST_CHAIN:
            shape, last = xs[0].shape, axes[-1]
            if last - 1 in axes:
                merged = *shape[: last - 1], shape[last - 1] * shape[last], *shape[last + 1 :]
                xs, axes = [ops.reshape(x, merged) for x in xs], axes[:-1]
            elif shape[last] > _LONGEST_CHAIN:
                xs = self._partials(_in_blocks(_flagged(xs), self._identity, last), (last + 1,))
            else:
                counts = itertools.accumulate((shape[axis] for axis in axes[::-1]), int.__mul__)
                kept = sum(count > _LONGEST_CHAIN for count in counts)
                xs, axes = self._partials(_flagged(xs), axes[kept:]), axes[:kept]
        return xs, axes

    def scan(self, xs: Values, axis: int) -> Values:
        """Each block is scanned alone, and then follows the total of all blocks before it."""
        shape = xs[0].shape
        if shape[axis] <= _LONGEST_CHAIN:
            return ops.ReduceWindow(self.body, tuple(xs), self.inits, _running(xs[0], axis)).results
        blocks = _in_blocks(xs, self.inits, axis)
        within, split = self._slid(blocks, _running(blocks[0], axis + 1)), blocks[0].shape
        count, size = split[axis : axis + 2]
        outer = ops.other_axes(len(split), (axis + 1,))
        lasts = (ops.slice_axis(x, axis + 1, size - 1, size) for x in within)
        totals = [ops.reshape(x, (split[at] for at in outer)) for x in lasts]
        before = self.scan(_padded(totals, self.inits, axis, 1, -1), axis)
        results = self._combined([ops.broadcast(x, split, outer) for x in before], within)
        whole = *shape[:axis], count * size, *shape[axis + 1 :]
        return [ops.slice_axis(ops.reshape(x, whole), axis, 0, shape[axis]) for x in results]

    def windows(self, xs: Values, window: Sequence[ops.WindowAxis]) -> Values:
        """One axis at a time, the last first, which is the order of a window's elements."""
        low, high = tuple(w.low for w in window), tuple(w.high for w in window)
        holes = tuple(w.base_dilation - 1 for w in window)
        if any(low + high + holes):
            xs = [ops.Pad(x, init, low, high, holes) for x, init in zip(xs, self.inits)]
        for axis, w in reversed(list(enumerate(window))):
            xs = self._windows_along(xs, axis, w._replace(low=0, high=0, base_dilation=1))
        return self._combined([ops.broadcast(init, xs[0].shape) for init in self.inits], xs)

    def _windows_along(self, xs: Values, axis: int, window: ops.WindowAxis) -> Values:
        rank, extent = xs[0].rank, xs[0].shape[axis]
        if window == ops.WindowAxis(1):
            return xs
        if window.size <= _LONGEST_CHAIN:
            return self._slid(xs, _along(rank, axis, window))
        steps = window.steps(extent)
        if steps * window.size <= _BLOCK * extent:
            xs, axes = self._shortened([_unfolded(x, axis, window) for x in xs], (axis + 1,))
            return self._partials(_flagged(xs), axes)
        # Windows that overlap this much share their blocks: one starts at every position.
        size = _BLOCK // 2 + 1
        count, rest = divmod(window.size, size)
        blocks = self._windows_along(xs, axis, window._replace(size=size, stride=1))
        spaced = window._replace(size=count, dilation=size * window.dilation)
        heads = [
            ops.slice_axis(x, axis, 0, steps) for x in self._windows_along(blocks, axis, spaced)
        ]
        if not rest:
            return heads
        later = [ops.slice_axis(x, axis, count * spaced.dilation, extent) for x in xs]
        return self._combined(heads, self._windows_along(later, axis, window._replace(size=rest)))


def _unfolded(x: Value, axis: int, window: ops.WindowAxis) -> Value:
    """The axis becomes two: the windows, and the elements of each."""
    shape, dtype = (window.steps(x.shape[axis]), window.size), ops.index_dtype(x.shape[axis])
    places = ops.iota(shape, 0, dtype) * window.stride + ops.iota(shape, 1, dtype) * window.dilation
    dims = ops.IndexingDims(ops.other_axes(x.rank + 1, (axis, axis + 1)), (axis,), (axis,), 2)
    return ops.Gather(x, places, dims, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
