"""Batch normalization, as the arithmetic that the specification gives for it."""

from __future__ import annotations

import math

from tensorweld.frontends.stablehlo.importer import Importer
from tensorweld.frontends.stablehlo.ops.table import handles
from tensorweld.frontends.stablehlo.syntax import Operation
from tensorweld.ir import ops
from tensorweld.ir.node import Value


class _Features:
    """Moves between a tensor and vectors along its feature axis."""

    def __init__(self, op: Operation, x: Value) -> None:
        self.shape, self.axis, self.epsilon = x.shape, op["feature_index"], op["epsilon"]
        self.others = ops.other_axes(x.rank, (self.axis,))
        self.count = math.prod(x.shape[axis] for axis in self.others)

    def spread(self, vector: Value) -> Value:
        return ops.broadcast(vector, self.shape, (self.axis,))

    def sum(self, x: Value) -> Value:
        return ops.reduce(ops.Add, x, self.others) if self.others else x

    def deviation(self, variance: Value) -> Value:
        return self.spread(ops.Sqrt(variance + self.epsilon))


@handles("batch_norm_inference")
def _inference(importer: Importer, op: Operation, x: Value, *vectors: Value) -> Value:
    scale, offset, mean, variance = vectors
    features = _Features(op, x)
    normalized = (x - features.spread(mean)) / features.deviation(variance)
    return features.spread(scale) * normalized + features.spread(offset)


@handles("batch_norm_training")
def _training(
    importer: Importer, op: Operation, x: Value, scale: Value, offset: Value
) -> tuple[Value, ...]:
    features = _Features(op, x)
    mean = features.sum(x) / features.count
    centred = x - features.spread(mean)
    variance = features.sum(centred * centred) / features.count
    return _inference(importer, op, x, scale, offset, mean, variance), mean, variance


@handles("batch_norm_grad")
def _gradient(importer: Importer, op: Operation, x: Value, *rest: Value) -> tuple[Value, ...]:
    scale, mean, variance, gradient = rest
    features = _Features(op, x)
    deviation = features.deviation(variance)
    normalized = (x - features.spread(mean)) / deviation
    of_scale, of_offset = features.sum(gradient * normalized), features.sum(gradient)
    through_statistics = features.spread(of_offset) + normalized * features.spread(of_scale)
    of_x = features.spread(scale) / deviation * (gradient - through_statistics / features.count)
    return of_x, of_scale, of_offset
