"""Strip mining: a loop that cannot be batched whole becomes a loop over blocks that can."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.analysis.loops import is_pure, loop_info
from tensorweld.ir import ops
from tensorweld.ir.node import Parameter, Value
from tensorweld.ir.ops import While
from tensorweld.ir.types import I32
from tensorweld.ir.walk import topological
from tensorweld.rewrites.batching.precompute import has_work_to_batch
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.rule import Replacement, rule

_SHORT_BLOCK = 256
"""For a count that is known only at run time, since the trips past the last block stay scalar."""
_LONG_BLOCKS = range(1 << 16, 1 << 14, -1)
"""Enough for threads to share, with tables that stay in cache."""
_FEWEST_BLOCKS = 4


@rule(While, benefit=0)
def while_strip_mine(loop: While, context: Context) -> Replacement:
    """For native code: a very long or a dynamic count of trips runs in blocks of a fixed count.

    The other rules then batch the scalar functions in each block.
    """
    count = loop_info(loop).trip_count
    is_short = count is not None and count < _FEWEST_BLOCKS * _LONG_BLOCKS[0]
    if not context.native or is_short or not is_pure(loop) or not has_work_to_batch(loop):
        return None
    if count is None:
        return _in_blocks_to_a_bound(loop)
    size = next((n for n in _LONG_BLOCKS if count % n == 0), _LONG_BLOCKS[0])
    carries = ops.fori_loop(
        count // size, loop.inits, loop.captures, lambda _, *xs: _block(loop, size, *xs)
    )
    return _block(loop, count % size, carries, loop.captures)


def _block(
    loop: While, size: int, carries: Sequence[Value], captures: Sequence[Value]
) -> Sequence[Value]:
    return ops.fori_loop(size, carries, captures, lambda _, xs, ys: loop.body.inline(*xs, *ys))


def _counts_up(loop: While) -> bool:
    """Whether the condition is `i < n` alone, for a fixed n and an i that grows by 1."""
    info = loop_info(loop)
    match loop.cond.results[0]:
        case ops.Compare(Parameter(index=at), bound, "LT") if bound.dtype.bits >= 32:
            read = {x.index for x in topological([bound]) if isinstance(x, Parameter)}
            return info.constant_steps.get(at) == 1 and read <= {*info.invariant_inputs}
    return False


def _in_blocks_to_a_bound(loop: While) -> Replacement:
    most, carried = loop_info(loop).max_trip_count, len(loop.inits)
    if not _counts_up(loop) or (most is not None and most < _FEWEST_BLOCKS * _SHORT_BLOCK):
        return None

    def has_a_block(*xs: Value) -> Value:
        (goes_on,) = loop.cond.inline(*xs)
        counter, bound = goes_on.inputs
        return goes_on & (ops.bitcast(bound - counter, counter.dtype.unsigned) >= _SHORT_BLOCK)

    carries = While.of(
        loop.inits,
        loop.captures,
        has_a_block,
        lambda *xs: _block(loop, _SHORT_BLOCK, xs[:carried], xs[carried:]),
    ).results
    # The remainder has a counter of its own, which tells every rule that it is short.
    return While.of(
        (ops.scalar(0, I32), *carries),
        loop.captures,
        lambda n, *xs: (n < _SHORT_BLOCK) & loop.cond.inline(*xs)[0],
        lambda n, *xs: (n + 1, *loop.body.inline(*xs)),
    ).results[1:]
