"""What may be assumed of a combining region."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.node import Parameter, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.reductions import evaluate_each
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import F32, Array, DType


def accumulator_dtype(dtype: DType) -> DType:
    return F32 if dtype.is_float and dtype.is_narrow else dtype


def monoid_body(monoids: Sequence[type[ops.Binary]], dtypes: Sequence[DType]) -> Region:
    return _monoid_body(tuple(monoids), tuple(dtypes))


@functools.lru_cache(maxsize=256)
def _monoid_body(monoids: tuple[type[ops.Binary], ...], dtypes: tuple[DType, ...]) -> Region:
    params = scalar_parameters([*dtypes, *dtypes])
    pairs = zip(monoids, params, params[len(dtypes) :])
    return Region(params, tuple(monoid(acc, x) for monoid, acc, x in pairs))


def may_reorder(monoid: type[ops.Binary], dtype: DType, numerics: Numerics) -> bool:
    return numerics.reorders or not dtype.is_float or monoid in (ops.Max, ops.Min)


@functools.lru_cache(maxsize=256)
def as_arg_extreme(body: Region) -> Region | None:
    """For an argmax or argmin, a body that gives the same result in whatever order it is applied.

    A body that only compares and selects cannot tell apart inputs that are ordered alike, so
    trying one input of each order proves what it does on all.
    """
    if len(body.params) != 4 or not body.params[1].dtype.is_integer:
        return None
    a, i, b, j = body.params
    for node in body.nodes:
        if isinstance(node, ops.Compare):
            operands = set(node.operands)
            if node.total_order or not (operands <= {a, b} or operands <= {i, j}):
                return None
        elif not isinstance(node, ops.Select | Parameter) and not (
            isinstance(node, ops.And | ops.Or | ops.Not) and node.dtype.is_bool
        ):
            return None
    samples = [0, 1, np.nan] if a.dtype.is_float else [0, 1]
    grid = np.array(list(itertools.product(samples, [0, 1], samples, [0, 1])))
    # Of two NaNs the usual body keeps the left one, which is the earlier when applied in order.
    grid = grid[~(np.isnan(grid[:, 0]) & np.isnan(grid[:, 2]) & (grid[:, 1] > grid[:, 3]))]
    inputs = [column.astype(param.dtype.numpy) for column, param in zip(grid.T, body.params)]

    def table(region: Region) -> Array:
        return np.array([x.astype(np.float64) for x in evaluate_each(region, *inputs)])

    for direction in ("GT", "LT"):
        symmetric = Region.of(body.params, functools.partial(ops.pick_extreme, direction))
        if np.array_equal(table(body), table(symmetric), equal_nan=True):
            return symmetric
    return None


def in_order(symmetric: Region) -> Region:
    """An argmax or argmin need not compare the indices if they ascend."""
    a, i, b, j = symmetric.params
    is_max = symmetric.results == ops.pick_extreme("GT", a, i, b, j)
    keeps: Value = a >= b if is_max else a <= b
    keeps = keeps | a.ne(a) if a.dtype.is_float else keeps
    return Region(symmetric.params, (ops.Select(keeps, a, b), ops.Select(keeps, i, j)))
