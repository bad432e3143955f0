"""Reductions and scatters as the interpreter runs them where the order of their terms is open.

Their own `evaluate` is a chain in the element type, as strict numerics have it, and a long chain
stalls. These accumulate in f64 and round once. They share no tree with compiled code.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from tensorweld.ir import accumulation, ops
from tensorweld.ir.node import Node
from tensorweld.ir.ops.reductions import evaluate_each, pad_for_windows, slide
from tensorweld.ir.region import Region
from tensorweld.ir.types import F64, Array, dtype_of

_N = TypeVar("_N", bound=Node)


def precise_region(region: Region) -> Region:
    return region.transform(precise)


def precise(op: _N) -> _N:
    """The op with the same fields, and an `evaluate` that long folds do not stall."""
    if (variant := _VARIANTS.get(type(op))) is None:
        return op
    if isinstance(op, ops.Combining):
        is_precise_already = isinstance(op, accumulation.Reducing) and ops.monoids_of(op.body)
        if is_precise_already or accumulation.chain_length(op) <= accumulation.SHORT_CHAIN:
            return op
    made: _N = variant(*op.fields)
    return made


def _in_doubles(arrays: Sequence[Array]) -> list[Array]:
    return [x.astype(accumulation.at_least(dtype_of(x.dtype), F64).numpy) for x in arrays]


def _rounded(op: Node, results: Sequence[Array]) -> list[Array]:
    return [np.asarray(x).astype(type_.dtype.numpy) for x, type_ in zip(results, op.types)]


class _Reduce(ops.Reduce):
    def evaluate(self, *arrays: Array) -> Sequence[Array]:
        wide, given = accumulation.widened(ops.Reduce(*self.fields), F64), _in_doubles(arrays)
        if not accumulation.is_associative(self):
            return _rounded(self, wide.evaluate(*given))
        combine, count = functools.partial(evaluate_each, wide.body), len(self.xs)
        rows = self.rows(given[:count])
        while (length := len(rows[0])) > 1:
            pairs = combine(*(row[side : length // 2 * 2 : 2] for side in (0, 1) for row in rows))
            rows = [np.concatenate([x, row[length // 2 * 2 :]]) for x, row in zip(pairs, rows)]
        return _rounded(self, combine(*given[count:], *(row[0, ...] for row in rows)))


class _ReduceWindow(ops.ReduceWindow):
    def evaluate(self, *arrays: Array) -> Sequence[Array]:
        wide, given = accumulation.widened(ops.ReduceWindow(*self.fields), F64), _in_doubles(arrays)
        if not self.types[0].size or not accumulation.is_associative(self):
            return _rounded(self, wide.evaluate(*given))
        combine, inits = functools.partial(evaluate_each, wide.body), given[len(self.xs) :]
        terms = [pad_for_windows(x, init, self.window) for x, init in zip(given, inits)]
        return _rounded(self, combine(*inits, *slide(combine, terms, self.window)))


class _Scatter(ops.Scatter):
    def evaluate(self, *arrays: Array) -> Sequence[Array]:
        if not accumulation.rounds(self.body) or not all(x.size for x in arrays):
            return super().evaluate(*arrays)
        given = _in_doubles(arrays)
        if self.monoid is not ops.Add:
            wide = accumulation.widened(ops.Scatter(*self.fields), F64)
            return _rounded(self, wide.evaluate(*given))
        total, (landing, places) = given[0].flatten(), self.places(given[1])
        np.add.at(total, places, given[2].ravel()[landing])
        return _rounded(self, [total.reshape(self.xs[0].shape)])


class _SelectAndScatter(ops.SelectAndScatter):
    def evaluate(self, x: Array, source: Array, init: Array) -> Array:
        dtype, body = accumulation.at_least(self.dtype, F64), self.scatter
        operands = ops.convert(self.source, dtype), ops.convert(self.init, dtype)
        regions = self.select, accumulation.widened_body(body, F64)
        wide = ops.SelectAndScatter(self.x, *operands, self.window, *regions)
        return _rounded(self, [wide.evaluate(x, *_in_doubles([source, init]))])[0]


_VARIANTS: dict[type[Node], Any] = {
    ops.Reduce: _Reduce,
    ops.ReduceWindow: _ReduceWindow,
    ops.Scatter: _Scatter,
    ops.SelectAndScatter: _SelectAndScatter,
}
