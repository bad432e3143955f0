"""Quantized weights, made up, and graphs that use them."""

import itertools

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import U8, TensorType, dtype_of

_NUMBERS = itertools.count()


def weight(array):
    """A weight of any size, under a name of its own."""
    return ops.Weight(f"w{next(_NUMBERS)}", ops.Literal(array))


def graph_on(function, *arrays):
    params = parameters(TensorType(x.shape, dtype_of(x.dtype)) for x in arrays)
    return Graph(Region.of(params, function))


class Matrix:
    """[rows, length], with the floats that it stands for."""

    def __init__(self, rows, length, block=32, bits=4, zeros=None, seed=0):
        random, blocks = np.random.default_rng(seed), -(-length // block)
        codes = random.integers(0, 2**bits, (rows, blocks, block), np.uint32)
        scales = random.normal(size=(rows, blocks)).astype(np.float32) / length**0.5 / 2**bits
        self.zeros = ops.full(scales.shape, 2 ** (bits - 1), U8)
        points = np.full(scales.shape, 2 ** (bits - 1))
        if zeros:
            points = random.uniform(0, 2**bits, scales.shape).astype(zeros)
            self.zeros = weight(points)
        placed = codes.reshape(rows, blocks, -1, 32 // bits) << np.arange(0, 32, bits, np.uint32)
        self.words, self.scales = weight(placed.sum(3, np.uint32)), weight(scales)
        floats = (codes - points[..., None].astype(np.float64)) * scales[..., None]
        self.floats, self.bits = floats.reshape(rows, -1)[:, :length], bits

    def times(self, x, rounds=True):
        return ops.QuantizedDot(x, self.words, self.scales, self.zeros, self.bits, rounds)
