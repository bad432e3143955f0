"""Elementary functions and activations."""

from __future__ import annotations

from collections.abc import Callable

from tensorweld.frontends.layers import functions
from tensorweld.frontends.layers.broadcasting import broadcast_all, broadcast_to
from tensorweld.frontends.layers.functions import (
    elu,
    gelu,
    hard_sigmoid,
    leaky_relu,
    relu,
    softplus,
    softsign,
    thresholded_relu,
)
from tensorweld.frontends.onnx.contrib import MICROSOFT, accept_only
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F64


def _shrink(x: Value, op: Op) -> Value:
    limit, bias = op["lambd"], op["bias"]
    return ops.where(x < -limit, x + bias, ops.where(x > limit, x - bias, 0))


_FORMULAS: dict[str, Callable[[Value, Op], Value]] = {
    "Acos": lambda x, op: functions.acos(x),
    "Acosh": lambda x, op: functions.acosh(x),
    "Asin": lambda x, op: functions.asin(x),
    "Asinh": lambda x, op: functions.asinh(x),
    "Atan": lambda x, op: functions.atan(x),
    "Atanh": lambda x, op: functions.atanh(x),
    "Celu": lambda x, op: ops.where(x < 0, ops.Expm1(x / op["alpha"]) * op["alpha"], x),
    "Cosh": lambda x, op: functions.cosh(x),
    "Elu": lambda x, op: elu(x, op["alpha"]),
    "Erf": lambda x, op: ops.Erf(x),
    "Gelu": lambda x, op: gelu(x, op["approximate"] == "tanh"),
    "HardSigmoid": lambda x, op: hard_sigmoid(x, op["alpha"], op["beta"]),
    "HardSwish": lambda x, op: x * hard_sigmoid(x, 1 / 6, 0.5),
    "LeakyRelu": lambda x, op: leaky_relu(x, op["alpha"]),
    "Mish": lambda x, op: x * ops.Tanh(softplus(x)),
    "Selu": lambda x, op: elu(x, op["alpha"]) * op["gamma"],
    "Shrink": _shrink,
    "Sinh": lambda x, op: functions.sinh(x),
    "Softplus": lambda x, op: softplus(x),
    "Softsign": lambda x, op: softsign(x),
    "Swish": lambda x, op: x * ops.Logistic(x * op["alpha"]),
    "ThresholdedRelu": lambda x, op: thresholded_relu(x, op["alpha"]),
}


@imports(*_FORMULAS)
def formula(op: Op) -> Value:
    """It is worked out in single precision at least, and rounded once."""
    x = op.input(0)
    wide = ops.widened(x) if x.dtype.is_float else ops.convert(x, F64)
    return ops.convert(_FORMULAS[op.type](wide, op), x.dtype)


@imports("Relu")
def rectifier(op: Op) -> Value:
    return relu(op.input(0))


@imports("PRelu")
def parametric_rectifier(op: Op) -> Value:
    x = op.input(0)
    return leaky_relu(x, broadcast_to(op.input(1), x.shape))


@imports("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def biased_gelu(op: Op) -> Value:
    accept_only(op, "", 1 if op.type == "Gelu" else 2)
    x, bias = ops.widened(op.input(0)), op.optional(1)
    if bias is not None:
        x = ops.Add(*broadcast_all(x, ops.widened(bias)))
    return ops.convert(gelu(x, op.type == "FastGelu"), op.input(0).dtype)


@imports("QuickGelu", domain=MICROSOFT)
def quick_gelu(op: Op) -> Value:
    accept_only(op, "alpha", 1)
    x = ops.widened(op.input(0))
    return ops.convert(x * ops.Logistic(x * op.get("alpha", 1.702)), op.input(0).dtype)
