"""What the classifiers and regressors of `ai.onnx.ml` share: their rows, labels and transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorweld.frontends.onnx.items import Item, Strings
from tensorweld.frontends.onnx.op import Op
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, F64, DType

ML = "ai.onnx.ml"
_NEWTON_STEPS = 4
_LEAST_NONZERO = 1e-7


def real(x: Value) -> Value:
    """Integers are scored in single precision."""
    return ops.convert(x, F64 if x.dtype is F64 else F32)


def rows_of(op: Op) -> Value:
    """A row for each sample. A vector is one sample."""
    x = real(op.input(0))
    op.require(x.rank in (1, 2), f"its input must be a matrix or one row, not {x.type}")
    return x if x.rank == 2 else ops.reshape(x, (1, *x.shape))


def table(op: Op, numbers: Any, dtype: DType) -> Value:
    """Numbers from the node's attributes. Many are a weight, which the code does not hold."""
    array = np.ascontiguousarray(numbers, dtype.numpy)
    return ops.weight(op.scope.importer.weight_name(op.node.name), array)


def matrix(op: Op, name: str, rows: int, like: Value) -> Value:
    """An attribute that has a row as long as a sample for each of so many things."""
    numbers, width = op[name], int(like.shape[1])
    problem = f"its {len(numbers)} {name} are not {rows} for each of {width} features"
    op.require(len(numbers) == rows * width, problem)
    return table(op, np.reshape(numbers, (rows, width)), like.dtype)


def by_column(op: Op, numbers: Sequence[float], like: Value) -> Value:
    """One number for all, or one for each position along the last axis."""
    if len(numbers) == 1:
        return ops.splat(numbers[0], like.type)
    op.require(like.shape[-1:] == (len(numbers),), f"{len(numbers)} numbers do not fit {like.type}")
    return ops.broadcast(table(op, numbers, like.dtype), like.shape)


def times_rows(x: Value, rows: Value) -> Value:
    return ops.Dot(x, rows, ops.DotDims((1,), (1,)), x.dtype)


def class_labels(op: Op) -> Sequence[Any]:
    names = "classlabels_strings", "classlabels_int64s", "classlabels_ints"
    labels = next(filter(None, map(op.get, names)), ())
    op.require(labels, "it has no class labels")
    return labels


def labelled(op: Op, classes: Value) -> Item:
    """The label of each row, from the number of its class."""
    known = op.elements(class_labels(op))
    if isinstance(known, Strings):
        return Strings(ops.take(known.codes, classes))
    return ops.take(known, classes)


def two_sided(scores: Value, is_probability: bool = False) -> Value:
    """The scores of both classes, from a column for the second."""
    return ops.concat([1 - scores if is_probability else -scores, scores], 1)


def transformed(op: Op, scores: Value, how: str | None = None) -> Value:
    match how or op["post_transform"]:
        case "NONE":
            return scores
        case "LOGISTIC":
            return ops.Logistic(scores)
        case "SOFTMAX":
            return op.apply("Softmax", scores)
        case "SOFTMAX_ZERO":
            counts = ops.Abs(scores) > _LEAST_NONZERO
            return ops.where(counts, op.apply("Softmax", ops.where(counts, scores, -np.inf)), 0)
        case "PROBIT":
            return ops.convert(_probit(ops.convert(scores, F64)), scores.dtype)
        case other:
            raise op.invalid(f"no post_transform is {other!r}")


def _probit(p: Value) -> Value:
    """The normal quantile: Winitzki's inverse error function, refined by Newton's method."""
    y, a = 2 * p - 1, 0.147
    log = ops.Log(4 * p * (1 - p))
    middle = 2 / (np.pi * a) + log / 2
    estimate = x = ops.Sign(y) * ops.Sqrt(ops.Sqrt(middle * middle - log / a) - middle)
    for _ in range(_NEWTON_STEPS):
        x = x - (ops.Erf(x) - y) * ops.Exp(x * x) * (math.sqrt(np.pi) / 2)
    return ops.Select(ops.Abs(y) < 1 - 1e-12, x, estimate) * math.sqrt(2)
