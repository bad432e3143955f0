"""Elementary functions and activations that are formulas in the graph's own functions."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorweld.frontends.onnx.broadcasting import broadcast_all, broadcast_to
from tensorweld.frontends.onnx.contrib import MICROSOFT, accept_only
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.ops.arithmetic import clamped, with_sign_of
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F64

_HUGE = 2.0**28
"""From here on, adding 1 to a square changes nothing."""


def _other_leg(x: Value) -> Value:
    return ops.Sqrt((1 - x) * (1 + x))


def _half_exp(size: Value) -> Value:
    """exp(size) / 2, which stays finite a little longer than exp does."""
    root = ops.Exp(size * 0.5)
    return root * 0.5 * root


def _sinh(x: Value) -> Value:
    size = ops.Abs(x)
    grown = ops.Expm1(size)
    near_zero = (grown + grown / (grown + 1)) * 0.5
    return with_sign_of(x, ops.where(size < 40, near_zero, _half_exp(size)))


def _cosh(x: Value) -> Value:
    half = _half_exp(ops.Abs(x))
    return half + 0.25 / half


def _log_of_sum(size: Value, excess: Value) -> Value:
    """log(1 + excess), or where the size is huge and that may overflow, log(2 size)."""
    is_huge = size > _HUGE
    logarithm = ops.Log1p(ops.where(is_huge, size, excess))
    return ops.where(is_huge, logarithm + math.log(2), logarithm)


def _asinh(x: Value) -> Value:
    size = ops.Abs(x)
    return with_sign_of(x, _log_of_sum(size, size + x * x / (1 + ops.Sqrt(1 + x * x))))


def relu(x: Value) -> Value:
    return ops.Max(x, ops.splat(0, x.type))


def leaky_relu(x: Value, slope: Value | float) -> Value:
    return ops.where(x < 0, x * slope, x)


def thresholded_relu(x: Value, least: float) -> Value:
    return ops.where(x > least, x, 0)


def softsign(x: Value) -> Value:
    return x / (1 + ops.Abs(x))


def softplus(x: Value) -> Value:
    return relu(x) + ops.Log1p(ops.Exp(-ops.Abs(x)))


def hard_sigmoid(x: Value, alpha: float, beta: float) -> Value:
    return clamped(x * alpha + beta, 0, 1)


def elu(x: Value, alpha: float) -> Value:
    return ops.where(x < 0, ops.Expm1(x) * alpha, x)


def gelu(x: Value, approximates: bool = False) -> Value:
    if approximates:  # (1 + tanh(y)) / 2 is the logistic function of 2y
        scale = 2 * math.sqrt(2 / math.pi)
        return x * ops.Logistic(x * (x * x * (0.044715 * scale) + scale))
    return x * (ops.Erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


def _shrink(x: Value, op: Op) -> Value:
    limit, bias = op["lambd"], op["bias"]
    return ops.where(x < -limit, x + bias, ops.where(x > limit, x - bias, 0))


_FORMULAS: dict[str, Callable[[Value, Op], Value]] = {
    "Acos": lambda x, op: ops.Atan2(_other_leg(x), x),
    "Acosh": lambda x, op: _log_of_sum(x, x - 1 + ops.Sqrt(x - 1) * ops.Sqrt(x + 1)),
    "Asin": lambda x, op: ops.Atan2(x, _other_leg(x)),
    "Asinh": lambda x, op: _asinh(x),
    "Atan": lambda x, op: ops.Atan2(x, ops.splat(1, x.type)),
    "Atanh": lambda x, op: (ops.Log1p(x) - ops.Log1p(-x)) * 0.5,
    "Celu": lambda x, op: ops.where(x < 0, ops.Expm1(x / op["alpha"]) * op["alpha"], x),
    "Cosh": lambda x, op: _cosh(x),
    "Elu": lambda x, op: elu(x, op["alpha"]),
    "Erf": lambda x, op: ops.Erf(x),
    "Gelu": lambda x, op: gelu(x, op["approximate"] == "tanh"),
    "HardSigmoid": lambda x, op: hard_sigmoid(x, op["alpha"], op["beta"]),
    "HardSwish": lambda x, op: x * hard_sigmoid(x, 1 / 6, 0.5),
    "LeakyRelu": lambda x, op: leaky_relu(x, op["alpha"]),
    "Mish": lambda x, op: x * ops.Tanh(softplus(x)),
    "Selu": lambda x, op: elu(x, op["alpha"]) * op["gamma"],
    "Shrink": _shrink,
    "Sinh": lambda x, op: _sinh(x),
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
