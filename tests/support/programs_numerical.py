"""Random chains of inexact work: functions, normalizations, transforms and factorizations."""

import random

import numpy as np

from support.quantized import graph_on
from tensorweld.ir import ops
from tensorweld.ir.types import BF16, F16

_EXTENTS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 30, 33)
_BATCHED = (0,), (0,)


def _function(rng, x, y):
    bounded = rng.choice([ops.Tanh, ops.Sin, ops.Cos, ops.Logistic, ops.Erf])
    positive = rng.choice([ops.Log, ops.Log1p, ops.Sqrt, ops.Rsqrt, ops.Cbrt])
    return rng.choice([bounded(x) * y + x, positive(x * x + 0.5) - y, ops.Atan2(x, y * y + 1)])


def _normalized(rng, x, y):
    if rng.random() < 0.5:
        weights = ops.Exp(x - ops.broadcast_leading(ops.reduce(ops.Max, x, (2,)), x.shape))
        return weights / ops.broadcast_leading(ops.reduce(ops.Add, weights, (2,)), x.shape)
    centred = x - ops.broadcast_leading(ops.reduce(ops.Add, x, (2,)) / x.shape[2], x.shape)
    return centred * ops.broadcast_leading(
        ops.Rsqrt(ops.reduce(ops.Add, centred * centred, (2,)) + 1), x.shape
    )


def _rounded(rng, x, y):
    narrow = rng.choice([BF16, F16])
    return ops.Convert(ops.Convert(ops.Tanh(x), narrow) * ops.Convert(y, narrow) + 1, x.dtype)


def _filtered(rng, x, y):
    lengths = x.shape[rng.randint(1, 2) :]
    if rng.random() < 0.5:
        spectrum = ops.Fft(x, "RFFT", lengths) * ops.Fft(y, "RFFT", lengths)
        return ops.Fft(spectrum, "IRFFT", lengths) / int(np.prod(lengths))
    spectrum = ops.Fft(ops.Complex(x, y), rng.choice(["FFT", "IFFT"]), lengths)
    return rng.choice([ops.Real, ops.Imag, ops.Abs])(spectrum) / lengths[0]


def _solved(rng, x, y):
    gram = ops.Dot(y, y, ops.DotDims((2,), (2,), *_BATCHED), x.dtype) / x.shape[2]
    gram += ops.convert(ops.Iota(gram.type, 1).eq(ops.Iota(gram.type, 2)), x.dtype)
    lower, turned = rng.random() < 0.5, rng.choice(["NO_TRANSPOSE", "TRANSPOSE"])
    return ops.TriangularSolve(ops.Cholesky(gram, lower), x, True, lower, False, turned)


def _mixed(rng, x, y):
    scores = ops.Tanh(ops.Dot(x, y, ops.DotDims((2,), (2,), *_BATCHED), x.dtype))
    return ops.Dot(scores, y, ops.DotDims((2,), (1,), *_BATCHED), x.dtype) / x.shape[1]


def numerical_chain(seed):
    """A graph and its inputs."""
    rng, data = random.Random(seed), np.random.default_rng(seed)
    shape, dtype = (rng.choice([1, 2, 9]), *rng.choices(_EXTENTS, k=2)), rng.choice("ffd")
    inputs = [data.standard_normal(shape).astype(dtype) for _ in "xy"]
    steps = [_function] * 3 + [_normalized] * 2 + [_rounded, _filtered, _solved, _mixed]

    def chain(x, y):
        for step in rng.choices(steps, k=rng.randint(1, 3)):
            x = step(rng, x, y)
        return x

    return graph_on(chain, *inputs), inputs
