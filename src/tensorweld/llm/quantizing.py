"""Rounds rows of weights to blocks of 4- or 8-bit codes, with a kernel compiled for the purpose.

A block has one bf16 scale, and its zero point is the middle code.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from tensorweld.compiler.cache import ProgramCache
from tensorweld.compiler.options import Options
from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import BF16, F32, U32, Array, TensorType
from tensorweld.runtime.program import LoadedProgram

if TYPE_CHECKING:
    from tensorweld.ir.node import Value

BLOCK = 32
_BLOCKS_AT_ONCE = 1 << 11
_TRIED = np.linspace(6.6, 9.6, 16, dtype=np.float32)
"""The 4-bit codes, before rounding and clipping, that a block's peak is tried at."""
_LEAST_IMPORTANCE = 0.1
_LEAST = 1e-30


def quantize(rows: Array, bits: int, threads: int = 1) -> tuple[Array, Array]:
    """The words, `[rows, blocks, bits]`, and the scales."""
    count, columns = rows.shape
    blocks = -(-columns // BLOCK)
    total = count * blocks + -(count * blocks) % _BLOCKS_AT_ONCE
    values = np.zeros((total, BLOCK), np.float32)
    values[: count * blocks].reshape(count, -1)[:, :columns] = rows
    words, scales = np.empty((total, bits), U32.numpy), np.empty(total, BF16.numpy)
    for first in range(0, total, _BLOCKS_AT_ONCE):
        part = slice(first, first + _BLOCKS_AT_ONCE)
        _kernel(bits, threads).run_on([values[part], words[part], scales[part]])
    used = slice(count * blocks)
    return words[used].reshape(count, blocks, bits), scales[used].reshape(count, blocks)


@functools.cache
def _kernel(bits: int, threads: int) -> LoadedProgram:
    options = Options(keeps_subnormals=True)
    program = ProgramCache(__name__).program(lambda: _graph(bits), options, str(bits))
    return LoadedProgram(program, threads)


def _graph(bits: int) -> Graph:
    (x,) = params = parameters([TensorType((_BLOCKS_AT_ONCE, BLOCK), F32)])
    low, high = (ops.reduce(monoid, x, (1,)) for monoid in (ops.Min, ops.Max))
    # There is one more negative code than positive ones, so the peak is given a negative one.
    peak = ops.where(high > -low, high, low)
    peak = ops.where(ops.Abs(peak) > _LEAST, peak, _LEAST)
    scale = peak * (-1 / 127.5) if bits == 8 else _best_scale(x, peak, bits)
    stored = ops.convert(scale, BF16)
    codes = _codes(x / ops.broadcast_leading(ops.convert(stored, F32), x.shape), bits)
    codes = ops.convert(codes + 2 ** (bits - 1), U32)
    codes = ops.reshape(codes, (_BLOCKS_AT_ONCE, bits, 32 // bits))
    words = ops.reduce(ops.Or, codes << ops.iota(codes.shape, 2, U32) * bits, (2,))
    return Graph(Region(params, (words, stored)), "quantize")


def _codes(x: Value, bits: int) -> Value:
    half = 2 ** (bits - 1)
    return ops.RoundEven(ops.Clamp(ops.splat(-half, x.type), x, ops.splat(half - 1, x.type)))


def _best_scale(x: Value, peak: Value, bits: int) -> Value:
    """Each candidate gives codes, to which a scale is fitted by weighted least squares."""
    tried = ops.constant(-_TRIED)
    shape = (*x.shape, tried.size)
    x = ops.broadcast_leading(x / ops.broadcast_leading(peak, x.shape), shape)
    codes = _codes(x * ops.broadcast(tried, shape), bits)
    # Plain least squares would clip the largest weights, and those matter the most.
    weighted = codes * (x * x + _LEAST_IMPORTANCE)
    overlap, norm = (ops.reduce(ops.Add, weighted * y, (1,)) for y in (x, codes))
    fitted = ops.where(norm > 0, overlap / norm, -1 / 2 ** (bits - 1))
    gain = fitted * overlap
    is_best = gain >= ops.broadcast_leading(ops.reduce(ops.Max, gain, (1,)), gain.shape)
    return ops.reduce(ops.Min, ops.where(is_best, fitted, 0), (1,)) * peak
