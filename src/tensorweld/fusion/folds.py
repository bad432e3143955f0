"""Elements of the ops that combine many terms: reductions, windows and contractions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

from tensorweld.fusion import combiners
from tensorweld.fusion.elements import Element, Need, Site, each, padded
from tensorweld.ir import accumulation, index, ops
from tensorweld.ir.index import Axis, Coordinates, Index
from tensorweld.ir.kernel import Reduction
from tensorweld.ir.node import Node, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.reductions import neutral_element
from tensorweld.ir.scalars import Variable
from tensorweld.ir.types import F32, F64, DType, Shape

Product = ops.Dot | ops.Convolution | ops.BlockProduct
Folding = ops.Reduce | ops.ReduceWindow | Product

_WRITTEN_OUT = 4
"""Up to this many terms are plain arithmetic, which fuses anywhere."""


@dataclass(eq=False)
class Fold:
    """A reduction whose totals appear in an expression, as variables named (fold, position)."""

    over: tuple[Axis, ...]
    unnamed: Reduction

    @property
    def reduction(self) -> Reduction:
        """Not kept: the table of nodes holds a variable's name, so neither would ever be freed."""
        dtypes = (init.dtype for init in self.unnamed.inits)
        totals = tuple(Variable((self, position), dtype) for position, dtype in enumerate(dtypes))
        return replace(self.unnamed, totals=totals)


def term_shape(op: Folding) -> Shape:
    match op:
        case ops.Reduce():
            return tuple(op.xs[0].shape[axis] for axis in op.axes)
        case ops.ReduceWindow():
            return tuple(window.size for window in op.window)
        case ops.BlockProduct():
            return op.rows[0].shape[1:2]
        case ops.Dot():
            return tuple(op.lhs.shape[axis] for axis in op.dims.lhs_contracting)
    return tuple(op.rhs.shape[axis] for axis in _term_axes(op))


def _term_axes(op: ops.Convolution) -> Shape:
    """The kernel's axes that are summed over. Very few features would make a poor inner loop."""
    _, feature, *space = op.dims.rhs
    is_short = space and op.rhs.shape[feature] < op.rhs.shape[space[-1]]
    return (feature, *space) if is_short else (*space, feature)


def needs_a_loop(op: Node) -> bool:
    most = 1 if isinstance(op, ops.BlockProduct) else _WRITTEN_OUT
    return isinstance(op, Folding) and math.prod(term_shape(op)) > most


def _placed(rank: int, *groups: tuple[Sequence[int], Sequence[Index]]) -> Coordinates:
    at = {axis: i for axes, indices in groups for axis, i in zip(axes, indices)}
    return tuple(at[axis] for axis in range(rank))


def _factor_places(
    op: ops.Dot | ops.Convolution, at: Coordinates, k: Coordinates
) -> list[Coordinates]:
    if isinstance(op, ops.Dot):
        dims, batch = op.dims, len(op.dims.lhs_batch)
        rhs_free = at[batch + len(op.lhs_free) :]
        left = (dims.lhs_batch + op.lhs_free, at), (dims.lhs_contracting, k)
        right = (dims.rhs_batch, at), (op.rhs_free, rhs_free), (dims.rhs_contracting, k)
        return [_placed(op.lhs.rank, *left), _placed(op.rhs.rank, *right)]
    image, output, *steps = (at[axis] for axis in op.dims.out)
    feature, *offsets = (k[_term_axes(op).index(axis)] for axis in op.dims.rhs[1:])
    weights = output, feature, *offsets
    group = output // (op.shape[op.dims.out[1]] // op.groups)
    if op.feature_groups > 1:
        feature += group * op.rhs.shape[op.dims.rhs[1]]
    elif op.batch_groups > 1:
        image += group * op.shape[op.dims.out[0]]
    space = (i * w.stride + j * w.dilation for i, j, w in zip(steps, offsets, op.window))
    return [
        _placed(op.rank, (op.dims.lhs, (image, feature, *space))),
        _placed(op.rank, (op.dims.rhs, weights)),
    ]


def _product_dtype(op: Product) -> DType:
    if not op.dtype.is_float or isinstance(op, ops.BlockProduct):
        return op.dtype
    return F64 if F64 in (op.dtype, op.lhs.dtype, op.rhs.dtype) else F32


def _block_of(operands: Sequence[Value], line: Index, k: Coordinates, site: Site) -> Element:
    values = []
    for x in operands:
        for position in range(x.shape[2]):
            values.append((yield Need(x, (line, *k, index.const(position)), site)))
    return tuple(values)


def _terms(op: Folding, at: Coordinates, k: Coordinates, site: Site) -> Element:
    values = []
    if isinstance(op, ops.Reduce):
        return (yield from each(op.xs, _placed(op.xs[0].rank, (op.kept, at), (op.axes, k)), site))
    if isinstance(op, ops.ReduceWindow):
        place = tuple(i * w.stride + j * w.dilation for i, j, w in zip(at, k, op.window))
        low, gaps = tuple(w.low for w in op.window), tuple(w.base_dilation - 1 for w in op.window)
        for x, init in zip(op.xs, op.inits):
            values.append((yield from padded(x, init, low, gaps, place, site)))
        return values
    if isinstance(op, ops.BlockProduct):
        rows = yield from _block_of(op.rows, at[0], k, site)
        return [
            ops.Mul(*op.term.inline(*rows, *(yield from _block_of(op.columns, at[1], k, site))))
        ]
    for x, place in zip((op.lhs, op.rhs), _factor_places(op, at, k)):
        values.append(ops.convert((yield from each([x], place, site))[0], _product_dtype(op)))
    return [ops.Mul(*values)]


def describe(
    op: Folding,
    inits: Sequence[Value],
    numerics: Numerics,
    used_once: Container[Node],
    widen: Callable[[DType], DType] = combiners.accumulator_dtype,
) -> Reduction:
    """How the op combines its terms, which are left for the caller to fill in."""
    monoids: Sequence[type[ops.Binary]] | None
    if isinstance(op, Product):
        monoids, inits, is_product = [ops.Add], [ops.scalar(0, _product_dtype(op))], True
    else:
        monoids = ops.monoids_of(op.body)
        first = op.xs[0]
        is_product = len(op.xs) == 1 and isinstance(first, ops.Mul) and first in used_once
        if monoids is None:
            symmetric = combiners.as_arg_extreme(op.body)
            restart = tuple(inits) if symmetric else None
            return Reduction(symmetric or op.body, tuple(inits), (), (), restart)
    dtypes = [widen(init.dtype) for init in inits]
    reorders = all(combiners.may_reorder(monoids[n], t, numerics) for n, t in enumerate(dtypes))
    neutral = tuple(map(neutral_element, monoids, dtypes)) if reorders else None
    body = combiners.monoid_body(monoids, dtypes)
    reduction = Reduction(body, tuple(map(ops.convert, inits, dtypes)), (), (), neutral)
    contracts = is_product and reduction.is_float_sum and inits[0].dtype is dtypes[0]
    return replace(reduction, contracts=contracts)


def with_terms(reduction: Reduction, terms: Sequence[Value], over: Sequence[Index]) -> Fold:
    dtypes = [init.dtype for init in reduction.inits]
    return Fold(
        index.axes_in(over), replace(reduction, terms=tuple(map(ops.convert, terms, dtypes)))
    )


def folded_element(
    op: Folding, at: Coordinates, site: Site, numerics: Numerics, used_once: Container[Node]
) -> Element:
    is_contraction = isinstance(op, Product)
    inits = () if isinstance(op, Product) else (yield from each(op.inits, (), site.inside()))
    reduction, shape = describe(op, inits, numerics, used_once), term_shape(op)
    totals: Sequence[Value] = reduction.inits
    if needs_a_loop(op):
        # Equal extents get equal axes, so that two reductions in one stage can share their loops.
        longer = [n for n in shape if n > 1]
        counters = (index.counter(("term", position), n) for position, n in enumerate(longer))
        k = tuple(next(counters) if n > 1 else index.ZERO for n in shape)
        inner = site.inside(index.axes_in(k))
        terms = yield from _terms(op, at, k, inner)
        if isinstance(op, ops.BlockProduct):
            columns = yield from _block_of(op.columns, at[1], k, inner)
            reduction = replace(reduction, columns=columns)
        totals = with_terms(reduction, terms, k).reduction.totals
    else:
        for count, position in enumerate(itertools.product(*map(range, shape))):
            terms = yield from _terms(op, at, tuple(map(index.const, position)), site)
            terms = [ops.convert(term, total.dtype) for term, total in zip(terms, totals)]
            totals = terms if is_contraction and not count else reduction.combine(totals, terms)
    results = tuple(ops.convert(total, type_.dtype) for total, type_ in zip(totals, op.types))
    return results[0] if is_contraction else results


def cumulative_axis(op: Node) -> tuple[int, bool] | None:
    """The axis along which a stage can carry the op's accumulators, and whether backwards."""
    along = accumulation.cumulative_axis(op)
    # Strict numerics take a variadic window's terms from the left, which only a forward scan does.
    return None if along and along[1] and len(op.types) > 1 else along
