"""The linear models and support vector machines of `ai.onnx.ml`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from tensorweld.frontends.layers.functions import clamped
from tensorweld.frontends.onnx.contrib import MICROSOFT
from tensorweld.frontends.onnx.items import Item
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.scores import (
    ML,
    by_column,
    class_labels,
    labelled,
    matrix,
    rows_of,
    table,
    times_rows,
    transformed,
    two_sided,
)
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, I32

_LEAST_PROBABILITY = 1e-7
_MOST_SWEEPS = 100
_TOLERANCE = 0.005


def _affine(op: Op, x: Value, count: int, intercepts: str) -> Value:
    scores = times_rows(x, matrix(op, "coefficients", count, x))
    return scores + by_column(op, op.get(intercepts) or [0], scores)


def _classified(op: Op, scores: Value) -> list[Item]:
    if scores.shape[1] == 1 and len(class_labels(op)) == 2:
        scores = two_sided(scores)
    best = ops.arg_extreme(ops.Max, scores, 1)
    return [labelled(op, best), ops.convert(transformed(op, scores), F32)]


@imports("LinearRegressor", domain=ML)
def linear_regressor(op: Op) -> Value:
    scores = _affine(op, rows_of(op), op["targets"], "intercepts")
    return ops.convert(transformed(op, scores), F32)


@imports("LinearClassifier", domain=ML)
def linear_classifier(op: Op) -> list[Item]:
    x = rows_of(op)
    count = len(op.get("intercepts", ())) or len(op["coefficients"]) // int(x.shape[1])
    return _classified(op, _affine(op, x, count, "intercepts"))


def _squared_distances(x: Value, y: Value) -> Value:
    """Between rows. Expanding the square would give a matmul, and cancel for near points."""
    shape = x.shape[0], *y.shape
    differences = ops.broadcast(x, shape, (0, 2)) - ops.broadcast(y, shape, (1, 2))
    return ops.reduce(ops.Add, differences * differences, [2])


@imports("CDist", domain=MICROSOFT)
def distances(op: Op) -> Value:
    if (metric := op.get("metric", "sqeuclidean")) not in ("sqeuclidean", "euclidean"):
        raise op.unsupported(f"the metric {metric!r} is not supported")
    squares = _squared_distances(*op.inputs)
    return ops.Sqrt(squares) if metric == "euclidean" else squares


def _kernel(op: Op, x: Value, count: int) -> Value:
    """Of each row with each support vector."""
    vectors, kind = matrix(op, "support_vectors", count, x), op["kernel_type"]
    gamma, offset, degree = op.get("kernel_params") or (0, 0, 0)
    if kind == "RBF":
        return ops.Exp(_squared_distances(x, vectors) * -gamma)
    products = times_rows(x, vectors)
    if kind == "POLY":
        return op.apply("Pow", products * gamma + offset, ops.scalar(degree, x.dtype))
    op.require(kind in ("LINEAR", "SIGMOID"), f"no kernel_type is {kind!r}")
    return products if kind == "LINEAR" else ops.Tanh(products * gamma + offset)


@imports("SVMRegressor", domain=ML)
def svm_regressor(op: Op) -> Value:
    x = rows_of(op)
    scores = _affine(op, _kernel(op, x, op["n_supports"]) if op["n_supports"] else x, 1, "rho")
    if op["one_class"]:
        scores = ops.where(scores > 0, ops.splat(1, scores.type), -1)
    return ops.convert(transformed(op, scores), F32)


@imports("SVMClassifier", domain=ML)
def svm_classifier(op: Op) -> list[Item]:
    """As in LIBSVM: a machine for each pair of classes, and a vote."""
    x, count = rows_of(op), len(class_labels(op))
    if not any(sizes := op.get("vectors_per_class", ())):
        return _classified(op, _affine(op, x, len(op["coefficients"]) // int(x.shape[1]), "rho"))
    op.require(len(sizes) == count, "it needs vectors_per_class for each class")
    pairs, owners = list(itertools.combinations(range(count), 2)), np.repeat(range(count), sizes)
    given = np.reshape(op["coefficients"], (count - 1, len(owners)))
    weights = [(owners == i) * given[j - 1] + (owners == j) * given[i] for i, j in pairs]
    scores = times_rows(_kernel(op, x, len(owners)), table(op, weights, x.dtype))
    scores += by_column(op, op["rho"], scores)
    first, second = (np.eye(count)[:, side] for side in np.transpose(pairs))
    votes = times_rows(ops.convert(scores > 0, F32), table(op, first - second, F32))
    votes += by_column(op, second.sum(1).tolist(), votes)
    if op.get("prob_a"):
        exponents = scores * by_column(op, op["prob_a"], scores) + by_column(
            op, op["prob_b"], scores
        )
        wins = clamped(ops.Logistic(-exponents), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        scores = _coupled(op, wins, pairs, count)
    elif count == 2:
        scores = two_sided(scores)
    best = ops.arg_extreme(ops.Max, votes, 1)
    return [labelled(op, best), ops.convert(transformed(op, scores), F32)]


def _coupled(op: Op, wins: Value, pairs: Sequence[tuple[int, int]], count: int) -> Value:
    """Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng.

    LIBSVM stops its sweeps early, at a tolerance of 0.5%, so each row must stop where it does.
    """
    places = np.full((count, count), 2 * len(pairs))
    for at, (i, j) in enumerate(pairs):
        places[i, j], places[j, i] = at, len(pairs) + at
    wins = ops.matrix_transpose(wins)  # With the rows last, each step is vectorized along them.
    r = ops.take(ops.pad_axis(ops.concat([wins, 1 - wins], 0), 0, 0, 1), table(op, places, I32))
    squares = ops.broadcast(ops.reduce(ops.Add, r * r, [0]), r.shape, (0, 2))
    is_diagonal = ops.iota(r.shape, 0).eq(ops.iota(r.shape, 1))
    q = ops.Select(is_diagonal, squares, -r * ops.transpose(r, (1, 0, 2)))

    def times(q: Value, p: Value) -> Value:
        return ops.reduce(ops.Add, q * ops.broadcast(p, q.shape), [q.rank - 2])

    def is_open(p: Value, q: Value) -> Value:
        qp = times(q, p)
        errors = ops.Abs(qp - ops.broadcast(times(qp, p), p.shape))
        return ops.reduce(ops.Max, errors, [0]) >= _TOLERANCE / count

    def step(t: Value, carries: Sequence[Value], captures: Sequence[Value]) -> Sequence[Value]:
        (p,), (q,) = carries, captures
        qp, own = times(q, p), ops.dynamic_index(ops.dynamic_index(q, t), t)
        change = ops.broadcast((times(qp, p) - ops.dynamic_index(qp, t)) / own, p.shape)
        is_own = ops.iota(p.shape, 0).eq(ops.broadcast(t, p.shape))
        return [ops.Select(is_own, p + change, p) / (1 + change)]

    def goes_on(sweeps: Value, p: Value, q: Value) -> Value:
        return (sweeps < _MOST_SWEEPS) & ops.reduce(ops.Or, is_open(p, q), [0])

    def sweep(sweeps: Value, p: Value, q: Value) -> Sequence[Value]:
        (better,) = ops.fori_loop(count, [p], [q], step)
        return sweeps + 1, ops.Select(ops.broadcast(is_open(p, q), p.shape), better, p)

    start = ops.scalar(0, I32), ops.full(q.shape[1:], 1 / count, q.dtype)
    return ops.matrix_transpose(ops.While.of(start, [q], goes_on, sweep).results[1])
