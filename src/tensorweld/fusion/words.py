"""Puts contractions of narrow elements in the form that dot-product instructions take.

Those multiply the two or four elements in a 32-bit word of each operand, and add the products to
one accumulator. So the last reduction axis must be whole words, and contiguous in memory.
"""

from __future__ import annotations

import math

from tensorweld.fusion.halos import padding_of
from tensorweld.ir import ops
from tensorweld.ir.location import located
from tensorweld.ir.machine import Machine
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.region import Region
from tensorweld.ir.types import BF16, F32, I16, I32, U8, DType
from tensorweld.ir.walk import transform

_SHORTEST_SUM = 16


class DotOfWords(ops.Dot):
    """lhs has the type that the instruction takes. rhs may be narrower, and is widened late."""


class ConvolutionOfWords(ops.Convolution):
    """Likewise."""


OfWords = DotOfWords | ConvolutionOfWords


def word_axes(op: ops.Dot | ops.Convolution) -> tuple[int, int]:
    """The axis of each operand along which words are taken."""
    if isinstance(op, ops.Dot):
        return op.dims.lhs_contracting[-1], op.dims.rhs_contracting[-1]
    return op.dims.lhs[1], op.dims.rhs[1]


def in_a_word(op: Node) -> int:
    return 4 // op.lhs.dtype.itemsize if isinstance(op, OfWords) else 1


def word_summand(lefts: list[Value], rights: list[Value], dtype: DType) -> Value:
    left = lefts[0].dtype
    right = left if left.itemsize > 1 else rights[0].dtype
    x, y = ops.Word(tuple(lefts)), ops.Word(tuple(ops.convert(z, right) for z in rights))
    if right is U8 and left is not U8:
        x, y, left, right = y, x, right, left
    return ops.WordDot(ops.scalar(0, dtype), (x,), (y,), (left, right))


def in_words(region: Region, numerics: Numerics, machine: Machine) -> Region:
    """In this region alone."""

    def visit(op: Node) -> Node:
        if isinstance(op, ops.Dot | ops.Convolution) and (left := _taken(op, numerics, machine)):
            with located(op.location):
                new = _of_words(op, left)
            return new if should_run(OptKind.CANONICALIZE, op, new) else op
        return op

    products = (x for x in region.nodes if isinstance(x, ops.Dot | ops.Convolution))
    if not any(_taken(op, numerics, machine) for op in products):
        return region
    return Region(region.params, transform(region.results, visit))


def _taken(op: ops.Dot | ops.Convolution, numerics: Numerics, machine: Machine) -> DType | None:
    """The type in which an instruction would take lhs, if one serves."""
    is_float = op.lhs.dtype is BF16 and op.dtype in (BF16, F32) and numerics.reorders
    left = machine.dot_operand(op.lhs.dtype, op.rhs.dtype)
    if not left or not op.size or not (is_float or (op.dtype is I32 and left.is_integer)):
        return None
    if math.prod(op.rhs.shape[axis] for axis in _summed(op)) < _SHORTEST_SUM:
        return None
    extent = op.rhs.shape[word_axes(op)[1]]
    is_grouped = isinstance(op, ops.Convolution) and op.feature_groups > 1
    return None if extent < 2 or (is_grouped and extent % (4 // left.itemsize)) else left


def _summed(op: ops.Dot | ops.Convolution) -> tuple[int, ...]:
    return op.dims.rhs_contracting if isinstance(op, ops.Dot) else op.dims.rhs[1:]


def _of_words(op: ops.Dot | ops.Convolution, left: DType) -> Value:
    """A byte of the wrong signedness is shifted by 128, which sums of rhs then make up for."""
    shift = 0 if left in (op.lhs.dtype, I16) else 128 if left is U8 else -128
    if isinstance(op, ops.Convolution) and shift and (padded := padding_of(op)):
        plain = tuple(w._replace(low=0, high=0, base_dilation=1) for w in op.window)
        op = op.replace(lhs=padded, window=plain)
    axis, rhs_axis = word_axes(op)
    rest = -op.rhs.shape[rhs_axis] % (4 // left.itemsize)
    lhs = _as_taken(op.lhs, left, axis, rest)
    rhs = ops.pad_axis(op.rhs, rhs_axis, 0, rest) if rest else op.rhs
    total: Value
    if isinstance(op, ops.Dot):
        total = DotOfWords(*op.replace(lhs=lhs, rhs=rhs).fields)
        kept = ops.other_axes(op.rhs.rank, _summed(op))
        places = [*range(len(op.dims.rhs_batch)), *range(op.rank - len(op.rhs_free), op.rank)]
        place_of = dict(zip(op.dims.rhs_batch + op.rhs_free, places))
        dims = [place_of[axis] for axis in kept]
    else:
        whole: ops.Convolution = op.replace(lhs=lhs, rhs=rhs)
        total, dims = ConvolutionOfWords(*_channels_last(whole).fields), [op.dims.out[1]]
    if not shift:
        return total
    sums = ops.reduce(ops.Add, ops.convert(op.rhs, I32), sorted(_summed(op)))
    return total - ops.broadcast(sums * shift, op.shape, dims)


def _as_taken(x: Value, dtype: DType, axis: int, rest: int) -> Value:
    """Beneath a pad, which can then still become a halo."""
    if type(x) is ops.Pad and isinstance(x.fill, ops.Splat) and x.shape[axis] == x.x.shape[axis]:
        (fill,) = Region((), (_converted(x.fill, dtype),)).evaluate()
        padded: Value = x.replace(x=_as_taken(x.x, dtype, axis, rest), fill=ops.constant(fill))
        return padded
    x = _converted(x, dtype)
    return ops.pad_axis(x, axis, 0, rest) if rest else x


def _converted(x: Value, dtype: DType) -> Value:
    if dtype in (x.dtype, I16):
        return ops.convert(x, dtype)
    return ops.bitcast(ops.bitcast(x, U8) ^ 128, dtype)


def _channels_last(op: ops.Convolution) -> ops.Convolution:
    """A temporary gets that layout from the inliner, but an argument must be copied."""
    batch, feature, *space = op.dims.lhs
    if not isinstance(op.lhs, Parameter) or feature == op.rank - 1:
        return op
    dims = op.dims._replace(lhs=(0, op.rank - 1, *range(1, op.rank - 1)))
    moved: ops.Convolution = op.replace(
        lhs=ops.transpose(op.lhs, (batch, *space, feature)), dims=dims
    )
    return moved
