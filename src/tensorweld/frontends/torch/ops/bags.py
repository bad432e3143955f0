"""`EmbeddingBag` and its gradients."""

from __future__ import annotations

import functools
from typing import Any

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.layers.scatters import Monoid, scatter, scatter_along, scatter_last
from tensorweld.frontends.torch.op import Op, widened
from tensorweld.frontends.torch.ops.indexing import positions
from tensorweld.frontends.torch.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I64

_SUM, _MEAN, _MAX = range(3)


def _bags(words: Value, starts: Value, padding: int, count: int) -> tuple[Value, Value]:
    """The bag of each word, or -1 if it is in none, and each bag's size."""
    marks = scatter_last(starts, ops.full(starts.shape, 1, I64), words.size, ops.Add)
    bags = ops.cumulative(ops.Add, marks, 0) - 1
    bags = ops.where(ops.convert(words, I64).eq(padding) | (bags >= count), -1, bags)
    return bags, scatter_last(bags, ops.splat(1, bags.type), count, ops.Add)


def _combined(rows: Value, places: Value, count: int, monoid: Monoid) -> Value:
    assert monoid
    inits = ops.broadcast(ops.default_init(monoid, rows.dtype), (count, rows.shape[1]))
    return scatter(inits, places, rows, ops.IndexingDims((1,), (0,), (0,), 1), monoid)


def _scaled(rows: Value, factors: Value | None) -> Value:
    if factors is None:
        return rows
    return rows * ops.broadcast_leading(ops.convert(factors, rows.dtype), rows.shape)


def _averaged(rows: Value, sizes: Value) -> Value:
    sizes = ops.convert(ops.where(sizes > 0, sizes, 1), rows.dtype)
    return rows / ops.broadcast_leading(sizes, rows.shape)


@imports("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(op: Op, table: Value, words: Value, starts: Value, *rest: Any) -> list[Value]:
    """Of the other results, the gradient needs only the places of the maxima."""
    (_, mode, _, weights, _, padding), count = rest, op.shape[0]
    is_valid = (starts >= ops.pad_axis(starts, 0, 1, -1)) & (starts <= words.size)
    is_valid &= starts.eq(0) | (ops.iota(starts.shape, 0) > 0)
    op.check(is_valid, starts, "offsets must rise from 0 up to the number of indices, but one is")
    words = positions(op, words, table.shape[0])
    bags, sizes = _bags(words, starts, padding, count)
    rows = _scaled(widened(ops.take(table, words)), weights)
    total = _combined(rows, bags, count, ops.Max if mode == _MAX else ops.Add)
    others: list[Value] = [ops.full(op.shape_of(x), 0, I64) for x in op.examples[1:]]
    if mode != _MAX:
        return [_averaged(total, sizes) if mode == _MEAN else total, *others]
    is_best = rows.eq(ops.take(total, bags)) | rows.ne(rows)
    first = _combined(
        ops.where(is_best, ops.iota(rows.shape, 0, I64), words.size), bags, count, ops.Min
    )
    is_filled = ops.broadcast_leading(sizes > 0, total.shape)
    return [
        ops.where(is_filled, total, 0),
        *others[:2],
        ops.where(is_filled, ops.take(words, first), -1),
    ]


@imports("_embedding_bag_backward")
def table_gradient(op: Op, grad: Value, words: Value, starts: Value, *rest: Any) -> Value:
    _, _, maxima, count, by_frequency, mode, is_sparse, weights, padding = rest
    if by_frequency or is_sparse:
        raise UnsupportedError("`scale_grad_by_freq` and `sparse` are not supported")
    grad = widened(grad)
    if mode == _MAX:
        return scatter_along(
            op.operand(0), maxima, grad, 0, functools.partial(scatter, monoid=ops.Add)
        )
    bags, sizes = _bags(words, starts, padding, grad.shape[0])
    rows = _scaled(ops.take(_averaged(grad, sizes) if mode == _MEAN else grad, bags), weights)
    return _combined(rows, ops.where(bags < 0, -1, words), count, ops.Add)


@imports("_embedding_bag_per_sample_weights_backward")
def weights_gradient(
    op: Op, grad: Value, table: Value, words: Value, starts: Value, *rest: Any
) -> Value:
    bags, _ = _bags(words, starts, rest[2], grad.shape[0])
    terms = widened(ops.take(grad, bags)) * widened(ops.take(table, words))
    return ops.where(bags < 0, 0, ops.reduce(ops.Add, terms, [1]))
