"""Convolutions that would multiply zeros: those between dilated elements, and those of padding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops import Convolution, WindowAxis
from tensorweld.ir.ops.shape import dilated
from tensorweld.ir.types import Shape
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import work
from tensorweld.rewrites.rule import rule

_WORTH_A_KERNEL = 1 << 21
"""Products that a split must save for each further convolution, which is more code to compile."""
_MOST_PIECES = 64
_FEW_OUTPUTS = 8
"""Phases would only interleave the channels of groups that have fewer, such as depthwise ones."""
_BLOCKS = 8
_LEAST_SAVING = 0.2
_LEAST_REUSE = 48
"""Each block reads the kernel anew, so it needs this many positions to use it at."""


def _with(shape: Shape, axis: int, *extents: int) -> Shape:
    return *shape[:axis], *extents, *shape[axis + 1 :]


def _over(op: Convolution, axis: int, kernel: Value, w: WindowAxis, steps: int) -> Convolution:
    """The op with another kernel, which takes so many steps along one spatial axis."""
    reach = dilated(steps, w.stride) + dilated(w.size, w.dilation) - 1
    w = w._replace(high=reach - w.low - op.lhs.shape[op.dims.lhs[2 + axis]])
    result: Convolution = op.replace(
        rhs=kernel, window=(*op.window[:axis], w, *op.window[axis + 1 :])
    )
    return result


class _Phase(NamedTuple):
    """Outputs that lie a period apart meet the operand's elements with the same taps."""

    start: int
    """The element under the first tap, at the first of these outputs."""
    taps: range


def _phase(w: WindowAxis, output: int) -> _Phase:
    first, period = (
        output * w.stride - w.low,
        w.base_dilation // math.gcd(w.dilation, w.base_dilation),
    )
    for tap in range(min(period, w.size)):
        start, is_hole = divmod(first + tap * w.dilation, w.base_dilation)
        if not is_hole:
            return _Phase(start, range(tap, w.size, period))
    return _Phase(0, range(0))


def _runs(w: WindowAxis, outputs: range) -> list[list[_Phase]]:
    """Adjacent phases that read the same elements are one convolution, with more channels."""
    phases = (_phase(w, output) for output in outputs)
    return [list(run) for _, run in itertools.groupby(phases, lambda x: (x.start, len(x.taps)))]


def _run_of_phases(
    op: Convolution, axis: int, run: Sequence[_Phase], steps: int, room: int
) -> Value:
    """Its result has an axis of phases after that of the steps."""
    w, (feature, _, *taps), (_, channel, *space) = op.window[axis], op.dims.rhs, op.dims.out
    size, outputs = len(run[0].taps), op.shape[channel] // op.groups
    if not size:
        return ops.full(_with(op.shape, space[axis], steps, len(run)), 0, op.dtype)
    kernel = ops.take(op.rhs, ops.constant(np.array([x.taps for x in run], np.int32)), taps[axis])
    kernel = _phases_into_channels(kernel, taps[axis], feature + (feature > taps[axis]), op.groups)
    stride, dilation = (n // math.gcd(n, w.base_dilation) for n in (w.stride, w.dilation))
    plain = WindowAxis(size, stride, -run[0].start, dilation=dilation)
    y = _by_phase(_over(op, axis, kernel, plain, steps), room)
    y = ops.reshape(y, _with(y.shape, channel, op.groups, len(run), outputs))
    order = [a for a in range(y.rank) if a != channel + 1]
    order.insert(space[axis] + (space[axis] > channel) + 1, channel + 1)
    return ops.reshape(ops.transpose(y, order), _with(op.shape, space[axis], steps, len(run)))


def _phases_into_channels(kernel: Value, phases: int, feature: int, groups: int) -> Value:
    """Each group's output features are repeated for every phase, whose own axis goes."""
    shape = _with(kernel.shape, feature, kernel.shape[feature] * kernel.shape[phases])
    kernel = ops.reshape(
        kernel, _with(kernel.shape, feature, groups, kernel.shape[feature] // groups)
    )
    moved = phases + (phases > feature)
    order = [axis for axis in range(kernel.rank) if axis != moved]
    order.insert(order.index(feature) + 1, moved)
    return ops.reshape(ops.transpose(kernel, order), _with(shape, phases))


def _by_phase(op: Convolution, room: int = _MOST_PIECES) -> Value:
    """As at most `room` convolutions that dilate no operand, whose results are interleaved."""
    axes = [axis for axis, w in enumerate(op.window) if w.base_dilation > 1]
    if not axes:
        return op
    w, along = op.window[axis := axes[-1]], op.dims.out[2 + axis]
    extent = op.shape[along]
    period = min(w.base_dilation // math.gcd(w.stride, w.base_dilation), extent)
    products = work(op) / math.prod(w.base_dilation for w in op.window)
    is_narrow = op.groups > 1 and op.shape[op.dims.out[1]] < _FEW_OUTPUTS * op.groups

    def runs_from(early: int) -> list[list[_Phase]]:
        runs = _runs(w, range(-early, period - early))
        is_apart = is_narrow and period ** len(axes) <= min(room, _FEW_OUTPUTS)
        return [[phase] for run in runs for phase in run] if is_apart else runs

    def cost(early: int) -> float:
        computed = -(-(extent + early) // period) * period
        return products * computed / extent + _WORTH_A_KERNEL * len(runs_from(early))

    # Starting some outputs early joins the last run to the first, but may take one more step.
    early = min(0, len(runs_from(0)[-1]) % period * (period < extent), key=cost)
    runs, steps = runs_from(early), -(-(extent + early) // period)
    if len(runs) > room:
        return op
    y = ops.concat([_run_of_phases(op, axis, x, steps, room // len(runs)) for x in runs], along + 1)
    y = ops.reshape(y, _with(op.shape, along, steps * period))
    return ops.slice_axis(y, along, early, early + extent)


@rule(Convolution, needs=Numerics.DEFAULT, benefit=0)
def split_convolution_by_phase(op: Convolution, context: Context) -> Value | None:
    """A transposed convolution is a plain one for each phase of its result."""
    if not (context.native and op.size and op.lhs.size and op.rhs.size):
        return None
    return None if (split := _by_phase(op)) is op else split


def _live_taps(w: WindowAxis, extent: int, outputs: range) -> range:
    """Those that leave the padding at some of these outputs."""
    first = -((outputs[-1] * w.stride - w.low) // w.dilation)
    last = (extent - 1 + w.low - outputs[0] * w.stride) // w.dilation
    return range(max(first, 0), min(last + 1, w.size))


def _blocks(op: Convolution, axis: int) -> list[range]:
    """Ranges of the outputs along an axis, each of which is to have only its own live taps."""
    w, extent = op.window[axis], op.lhs.shape[op.dims.lhs[2 + axis]]
    whole = range(op.shape[op.dims.out[2 + axis]])
    if w.size > _BLOCKS:
        edges = {len(whole) * n // _BLOCKS for n in range(_BLOCKS)}
    else:  # where each tap enters the operand, and where it leaves
        places = (w.low - tap * w.dilation + end for tap in range(w.size) for end in (0, extent))
        edges = {0, *filter(whole.__contains__, (-(-place // w.stride) for place in places))}
    blocks = [range(*ends) for ends in itertools.pairwise([*sorted(edges), len(whole)])]
    kept = sum(len(block) * len(_live_taps(w, extent, block)) for block in blocks)
    saving = 1 - kept / (len(whole) * w.size)
    reuse = op.size // op.shape[op.dims.out[1]] // len(blocks)
    pays = saving >= _LEAST_SAVING and saving * work(op) >= _WORTH_A_KERNEL * len(blocks)
    return blocks if pays and reuse >= _LEAST_REUSE else [whole]


def _block(op: Convolution, axis: int, outputs: range) -> Value:
    w, extent = op.window[axis], op.lhs.shape[op.dims.lhs[2 + axis]]
    if not (taps := _live_taps(w, extent, outputs)):
        return ops.full(_with(op.shape, op.dims.out[2 + axis], len(outputs)), 0, op.dtype)
    kernel = ops.slice_axis(op.rhs, op.dims.rhs[2 + axis], taps.start, taps.stop)
    low = w.low - outputs[0] * w.stride - taps[0] * w.dilation
    return _over(op, axis, kernel, w._replace(size=len(taps), low=low), len(outputs))


@rule(Convolution, needs=Numerics.DEFAULT, benefit=0)
def skip_convolution_padding(op: Convolution, context: Context) -> Value | None:
    """Taps are dropped where they meet only padding: everywhere, or in a block of the result."""
    if not (context.native and op.size and op.lhs.size and op.rhs.size):
        return None
    for axis, w in enumerate(op.window):
        if w.base_dilation == 1 and max(w.low, w.high) > 0:
            along, extent = op.dims.out[2 + axis], op.lhs.shape[op.dims.lhs[2 + axis]]
            if len(_live_taps(w, extent, range(op.shape[along]))) < w.size:
                return _block(op, axis, range(op.shape[along]))
            if len(blocks := _blocks(op, axis)) > 1:
                return ops.concat([_block(op, axis, block) for block in blocks], along)
    return None
