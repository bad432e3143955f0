"""Reductions and scans over the first dimension of arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.kernel import Reduction
from tensorweld.ir.ops.reductions import evaluate_each
from tensorweld.ir.types import Array

Arrays = Sequence[Array]


def ufunc_of(op: object) -> np.ufunc | None:
    """The NumPy function that is exactly this op, if there is one."""
    if not isinstance(op, ops.Binary) or op.dtype.is_narrow or not op.commutative:
        return None
    compute: Any = op.compute
    return compute if isinstance(compute, np.ufunc) else None


def reduce(reduction: Reduction, accumulators: Arrays, rows: Arrays) -> Arrays:
    """Where the reduction allows any order, this takes another, so that a false claim shows."""
    if reduction.neutral is None:
        return [prefixes[-1, ...] for prefixes in scan(reduction, accumulators, rows)]
    while (length := len(rows[0])) > 1:
        half = length // 2
        pairs = evaluate_each(reduction.body, *(x[n : n + half] for n in (0, half) for x in rows))
        rows = [np.concatenate([x, row[2 * half :]]) for x, row in zip(pairs, rows)]
    return evaluate_each(reduction.body, *accumulators, *(row[0, ...] for row in rows))


def scan(reduction: Reduction, accumulators: Arrays, rows: Arrays) -> Arrays:
    """The accumulators after each row."""
    body, pairs = reduction.body, zip(accumulators, rows)
    found = [np.concatenate([np.broadcast_to(x, (1, *row.shape[1:])), row]) for x, row in pairs]
    ufuncs = [ufunc for op in body.results if (ufunc := ufunc_of(op))]
    if ops.monoids_of(body) and len(ufuncs) == len(found):
        return [f.accumulate(x, dtype=x.dtype)[1:] for f, x in zip(ufuncs, found)]

    def combine(earlier: slice, later: slice) -> None:
        results = evaluate_each(body, *(x[side] for side in (earlier, later) for x in found))
        for x, result in zip(found, [np.array(result) for result in results]):
            x[later] = result

    if reduction.neutral is None:
        for at in range(len(rows[0])):
            combine(slice(at, at + 1), slice(at + 1, at + 2))
    else:  # Hillis and Steele's scan
        for distance in (1 << n for n in range(len(rows[0]).bit_length())):
            combine(slice(-distance), slice(distance, None))
    return [x[1:] for x in found]


def contract(x: Array, y: Array, shape: tuple[int, ...], summed: int) -> Array:
    """The sum of x * y over the first dimensions of the shape that both broadcast to."""
    x, y = (z.reshape((1,) * (len(shape) - z.ndim) + z.shape) for z in (x, y))
    x = np.broadcast_to(x, shape[:summed] + x.shape[summed:])
    labels = [[n for n, extent in enumerate(z.shape) if extent > 1] for z in (x, y)]
    kept = [n for n in range(summed, len(shape)) if n in labels[0] + labels[1]]
    left, right = (z.squeeze().astype(np.float64) for z in (x, y))
    operands: list[Any] = [left, labels[0], right, labels[1], kept]
    total = np.einsum(*operands, optimize=True)
    result_shape = np.broadcast_shapes(x.shape, y.shape)[summed:]
    return np.asarray(total).astype(x.dtype).reshape(result_shape)
