"""The elements of reductions, windows and contractions, as expressions of their accumulators."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Sequence

from tensorweld.dataclass import dataclass
from tensorweld.fusion import combiners
from tensorweld.fusion.elements import Element, LoopLevel, Need, each, padded
from tensorweld.fusion.halos import channel_mask
from tensorweld.fusion.words import OfWords, in_a_word, word_summand
from tensorweld.ir import accumulation, index, ops
from tensorweld.ir.index import Axis, Coordinates, Index
from tensorweld.ir.kernel import Reduction
from tensorweld.ir.node import Node, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.reductions import neutral_element
from tensorweld.ir.records import replace
from tensorweld.ir.scalars import Variable
from tensorweld.ir.types import F32, F64, DType, Shape

Contraction = ops.Dot | ops.Convolution | ops.BlockProduct
ReducingOp = ops.Reduce | ops.ReduceWindow | Contraction

_UNROLLED = 4
"""A reduction of up to this many summands becomes plain arithmetic, which fuses anywhere."""


@dataclass(eq=False)
class InlinedReduction:
    """Its accumulators appear in an expression, as variables named (this object, position)."""

    axes: tuple[Axis, ...]
    unnamed: Reduction

    @property
    def reduction(self) -> Reduction:
        """Not cached: the intern table holds a variable's name, so the cycle would leak."""
        dtypes = (init.dtype for init in self.unnamed.inits)
        accs = tuple(Variable((self, position), dtype) for position, dtype in enumerate(dtypes))
        return replace(self.unnamed, accumulators=accs)


def reduction_shape(op: ReducingOp) -> Shape:
    match op:
        case ops.Reduce():
            return tuple(op.xs[0].shape[axis] for axis in op.axes)
        case ops.ReduceWindow():
            return tuple(window.size for window in op.window)
        case ops.BlockProduct():
            return op.rows[0].shape[1:2]
    axes = op.dims.rhs_contracting if isinstance(op, ops.Dot) else _reduced_axes(op)
    shape = tuple(op.rhs.shape[axis] for axis in axes)
    return shape and (*shape[:-1], shape[-1] // in_a_word(op))


def _reduced_axes(op: ops.Convolution) -> Shape:
    """The filter's reduction axes. Few features, or a dynamic count, make a poor inner loop."""
    _, feature, *space = op.dims.rhs
    is_short = space and (op.rhs.shape[feature] < op.rhs.shape[space[-1]] or channel_mask(op))
    return (feature, *space) if is_short and in_a_word(op) == 1 else (*space, feature)


def needs_a_loop(op: Node) -> bool:
    most = 1 if isinstance(op, ops.BlockProduct) else _UNROLLED
    return isinstance(op, ReducingOp) and math.prod(reduction_shape(op)) > most


def _placed(rank: int, *groups: tuple[Sequence[int], Sequence[Index]]) -> Coordinates:
    at = {axis: i for axes, indices in groups for axis, i in zip(axes, indices)}
    return tuple(at[axis] for axis in range(rank))


def _operand_indices(
    op: ops.Dot | ops.Convolution, at: Coordinates, k: Coordinates
) -> list[Coordinates]:
    if isinstance(op, ops.Dot):
        dims, batch = op.dims, len(op.dims.lhs_batch)
        rhs_free = at[batch + len(op.lhs_free) :]
        left = (dims.lhs_batch + op.lhs_free, at), (dims.lhs_contracting, k)
        right = (dims.rhs_batch, at), (op.rhs_free, rhs_free), (dims.rhs_contracting, k)
        return [_placed(op.lhs.rank, *left), _placed(op.rhs.rank, *right)]
    image, output, *steps = (at[axis] for axis in op.dims.out)
    feature, *offsets = (k[_reduced_axes(op).index(axis)] for axis in op.dims.rhs[1:])
    weights = output, feature, *offsets
    group = output // (op.shape[op.dims.out[1]] // op.groups)
    if op.feature_groups > 1:
        feature += group * op.rhs.shape[op.dims.rhs[1]]
    elif op.batch_groups > 1:
        image += group * op.shape[op.dims.out[0]]
    space = (i * w.stride + j * w.dilation for i, j, w in zip(steps, offsets, op.window))
    pixel = image, feature, *space
    return [_placed(op.rank, (op.dims.lhs, pixel)), _placed(op.rank, (op.dims.rhs, weights))]


def _accumulator_dtype(op: Contraction) -> DType:
    if not op.dtype.is_float or isinstance(op, ops.BlockProduct):
        return op.dtype
    return F64 if F64 in (op.dtype, op.lhs.dtype, op.rhs.dtype) else F32


def _block_of(operands: Sequence[Value], line: Index, k: Coordinates, level: LoopLevel) -> Element:
    values = []
    for x in operands:
        for position in range(x.shape[2]):
            values.append((yield Need(x, (line, *k, index.const(position)), level)))
    return tuple(values)


def _summands(op: ReducingOp, at: Coordinates, k: Coordinates, level: LoopLevel) -> Element:
    values = []
    if isinstance(op, ops.Reduce):
        return (yield from each(op.xs, _placed(op.xs[0].rank, (op.kept, at), (op.axes, k)), level))
    if isinstance(op, ops.ReduceWindow):
        place = tuple(i * w.stride + j * w.dilation for i, j, w in zip(at, k, op.window))
        low, gaps = tuple(w.low for w in op.window), tuple(w.base_dilation - 1 for w in op.window)
        for x, init in zip(op.xs, op.inits):
            values.append((yield from padded(x, init, low, gaps, place, level)))
        return values
    if isinstance(op, ops.BlockProduct):
        rows = yield from _block_of(op.rows, at[0], k, level)
        weights = yield from _block_of(op.columns, at[1], k, level)
        return [ops.Mul(*op.term.inline(*rows, *weights))]
    if isinstance(op, OfWords):
        for part in range(count := in_a_word(op)):
            places = _operand_indices(op, at, (*k[:-1], k[-1] * count + part))
            for x, place in zip((op.lhs, op.rhs), places):
                values.append((yield Need(x, place, level)))
        return [word_summand(values[::2], values[1::2], _accumulator_dtype(op))]
    for x, place in zip((op.lhs, op.rhs), _operand_indices(op, at, k)):
        values.append(ops.convert((yield from each([x], place, level))[0], _accumulator_dtype(op)))
    return [ops.Mul(*values)]


def _ascends(op: ops.Reduce | ops.ReduceWindow) -> bool:
    """Whether an argmax numbers its elements along its one axis, and starts from the first."""
    indices, first = op.xs[1], op.inits[1]
    if not isinstance(op, ops.Reduce) or not isinstance(indices, ops.Iota):
        return False
    counts_up = (
        op.axes == (indices.axis,) and indices.shape[indices.axis] <= indices.dtype.limits[1]
    )
    return counts_up and isinstance(first, ops.Splat) and first.value <= 0


def describe(
    op: ReducingOp,
    inits: Sequence[Value],
    numerics: Numerics,
    used_once: Container[Node],
    widen: Callable[[DType], DType] = combiners.accumulator_dtype,
) -> Reduction:
    """The op's reduction, whose summands the caller fills in."""
    monoids: Sequence[type[ops.Binary]] | None
    if isinstance(op, Contraction):
        monoids, inits, is_product = [ops.Add], [ops.scalar(0, _accumulator_dtype(op))], True
    else:
        monoids = ops.monoids_of(op.body)
        first = op.xs[0]
        is_product = len(op.xs) == 1 and isinstance(first, ops.Mul) and first in used_once
        if monoids is None:
            symmetric = combiners.as_arg_extreme(op.body)
            restart = tuple(inits) if symmetric else None
            step = combiners.in_order(symmetric) if symmetric and _ascends(op) else None
            return Reduction(symmetric or op.body, tuple(inits), (), (), restart, in_order=step)
    dtypes = [widen(init.dtype) for init in inits]
    reorders = all(combiners.may_reorder(monoids[n], t, numerics) for n, t in enumerate(dtypes))
    neutral = tuple(map(neutral_element, monoids, dtypes)) if reorders else None
    body = combiners.monoid_body(monoids, dtypes)
    reduction = Reduction(body, tuple(map(ops.convert, inits, dtypes)), (), (), neutral)
    contracts = is_product and reduction.is_float_sum and inits[0].dtype is dtypes[0]
    is_fused = isinstance(op, OfWords | ops.BlockProduct) or (
        isinstance(op, ops.Dot) and op.precision == ops.FUSED
    )
    return replace(reduction, contracts=contracts or is_fused)


def with_summands(reduction: Reduction, xs: Sequence[Value], k: Coordinates) -> InlinedReduction:
    summands = tuple(ops.convert(x, init.dtype) for x, init in zip(xs, reduction.inits))
    return InlinedReduction(index.axes_in(k), replace(reduction, summands=summands))


def reduced_element(
    op: ReducingOp, at: Coordinates, level: LoopLevel, numerics: Numerics, once: Container[Node]
) -> Element:
    is_contraction = isinstance(op, Contraction)
    inits = () if isinstance(op, Contraction) else (yield from each(op.inits, (), level.inside()))
    reduction, shape = describe(op, inits, numerics, once), reduction_shape(op)
    accs: Sequence[Value] = reduction.inits
    if needs_a_loop(op):
        # Equal extents get equal axes, so that two reductions in one stage can share their loops.
        longer = [n for n in shape if n > 1]
        counters = (index.counter(("reduced", position), n) for position, n in enumerate(longer))
        k = tuple(next(counters) if n > 1 else index.ZERO for n in shape)
        inner = level.inside(index.axes_in(k))
        summands = yield from _summands(op, at, k, inner)
        if isinstance(op, ops.BlockProduct):
            weights = yield from _block_of(op.columns, at[1], k, inner)
            reduction = replace(reduction, quantized_loads=weights)
        accs = with_summands(reduction, summands, k).reduction.accumulators
    else:
        for count, position in enumerate(itertools.product(*map(range, shape))):
            summands = yield from _summands(op, at, tuple(map(index.const, position)), level)
            summands = [ops.convert(summand, acc.dtype) for summand, acc in zip(summands, accs)]
            accs = summands if is_contraction and not count else reduction.combine(accs, summands)
    results = tuple(ops.convert(acc, type_.dtype) for acc, type_ in zip(accs, op.types))
    return results[0] if is_contraction else results


def cumulative_axis(op: Node) -> tuple[int, bool] | None:
    """The axis along which a stage can carry the op's accumulators, and whether backwards."""
    along = accumulation.cumulative_axis(op)
    # Strict numerics combine a variadic window from the left, which only a forward scan does.
    return None if along and along[1] and len(op.types) > 1 else along
