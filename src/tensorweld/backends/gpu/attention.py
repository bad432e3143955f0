"""Attention with an online softmax: a workgroup takes a tile of queries through all the keys.

It keeps each row's largest logit so far, and rescales the row's sums whenever that grows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorweld.backends.gpu.access import Point
from tensorweld.backends.gpu.attention_matching import Formula
from tensorweld.backends.gpu.code import EmittedKernel, KernelBuilder
from tensorweld.backends.gpu.expressions import Source
from tensorweld.backends.gpu.grid import Algorithm, ceil_div
from tensorweld.backends.gpu.schedules import default_threads, local_budget
from tensorweld.ir import ops
from tensorweld.ir.index import ZERO, Coordinates, Index, clip, unflatten, within
from tensorweld.ir.node import Value
from tensorweld.ir.scalars import Substitution, Tensor
from tensorweld.ir.types import F32

_LARGEST_TILE = 32
_LANES = 16
"""The threads that share some rows. Each takes every sixteenth key, and then channel."""
_THREADS = 128
_NOTHING = ops.scalar(-math.inf, F32)


def emit_attention(source: Source, formula: Formula) -> EmittedKernel:
    """Its pointers are the operands, and then the results."""
    return _Emitter(source, formula).emit()


def _count(axes: Coordinates) -> int:
    return math.prod(axis.hi + 1 for axis in axes)


def _point(axes: Coordinates, at: Index) -> Point:
    """Past the end, the last one."""
    found = unflatten(clip(at, 0, _count(axes) - 1), tuple(axis.hi + 1 for axis in axes))
    return {axis: x for axis, x in zip(axes, found) if axis is not ZERO}


def _shift(peak: Value) -> Value:
    """While a row has seen only masked keys, its weights are 0 and not NaN."""
    return ops.where(peak.eq(_NOTHING), 0, peak)


class _Emitter:
    def __init__(self, source: Source, formula: Formula) -> None:
        self._formula = formula
        self._depth, self._channels = formula.depth.hi + 1, formula.channel.hi + 1
        self._pitch = max(self._depth, self._channels) | 1  # odd, against bank conflicts
        tile = _LARGEST_TILE
        while tile * (2 * self._pitch + tile + 3) * F32.itemsize > local_budget(source.device):
            tile //= 2
        threads = default_threads(source.device, min(_THREADS, tile * tile))
        self._code, self._tile = KernelBuilder(source, threads), tile
        self._lanes = min(_LANES, tile, threads)
        self._height = tile * self._lanes // threads
        """The rows that a thread has."""

    def emit(self) -> EmittedKernel:
        code, formula, tile = self._code, self._formula, self._tile
        results = [Tensor(type_.shape, type_.dtype) for type_ in formula.result_types]
        for tensor in *formula.tensors, *results:
            code.pointer([tensor], is_written=tensor in results)
        counts = _count(formula.batch), ceil_div(_count(formula.rows), tile)
        batch, down = unflatten(code.workgroup(math.prod(counts)), counts)
        self._outer, self._first_row = _point(formula.batch, batch), down * tile
        self._queries, self._shared = (code.local(F32, tile * self._pitch) for _ in range(2))
        self._weights = code.local(F32, tile * (tile + 1))
        self._peaks, self._scales = (code.local(F32, tile) for _ in range(2))
        self._width = ceil_div(self._channels, self._lanes)
        self._sums = code.private(F32, self._height * self._width)
        self._totals = code.private(F32, self._height)
        self._fill(self._queries, formula.query, formula.rows, self._first_row, formula.depth)
        with code.loop(tile, code.thread, code.threads) as row:
            code.write(self._peaks, _NOTHING, row)
        with code.loop(ceil_div(formula.key_at.hi + 1, tile)) as step:
            self._step(step * tile)
        self._finish(results)
        return code.finish(Algorithm.ATTENTION)

    def _fill(self, to: Tensor, x: Value, axes: Coordinates, first: Index, across: Index) -> None:
        code, length = self._code, across.hi + 1
        with code.scope(), code.loop(self._tile * length, code.thread, code.threads) as n:
            point = self._outer | _point(axes, first + n // length) | _point((across,), n % length)
            code.write(to, Substitution(point)(x), n // length * self._pitch + n % length)

    @contextmanager
    def _own(self, width: int) -> Iterator[tuple[Index, Index, Index]]:
        """Unrolls a thread's rows by `width` columns: each one's number, row and column."""
        code, lanes = self._code, self._lanes
        with code.scope(), code.unrolled(self._height * width) as n:
            row = code.thread // lanes * self._height + n // width
            yield n, row, n % width * lanes + code.thread % lanes

    def _step(self, first: Index) -> None:
        code, formula, tile = self._code, self._formula, self._tile
        keys = (formula.key_at,)
        self._fill(self._shared, formula.key, keys, first, formula.depth)
        code.barrier()
        self._logits(first)
        code.barrier()
        self._fill(self._shared, formula.value, keys, first, formula.channel)
        self._raise_peaks()
        code.barrier()
        with self._own(tile // self._lanes) as (_, row, key):
            logit = code.read(self._weights, place := row * (tile + 1) + key)
            code.write(self._weights, ops.Exp(logit - _shift(code.read(self._peaks, row))), place)
        code.barrier()
        self._accumulate(clip(formula.key_at.hi + 1 - first, 0, tile))
        code.barrier()

    def _logits(self, first: Index) -> None:
        code, formula, width = self._code, self._formula, self._tile // self._lanes
        scores = code.private(F32, self._height * width)
        with code.loop(self._depth) as at, self._own(width) as (n, row, key):
            query = code.read(self._queries, row * self._pitch + at)
            factor = code.read(self._shared, key * self._pitch + at)
            code.write(scores, ops.Fma(query, factor, code.read(scores, n), is_exact=False), n)
        with self._own(width) as (n, row, key):
            point = self._outer | _point(formula.rows, self._first_row + row)
            point |= _point((formula.key_at,), first + key) | {formula.score: code.read(scores, n)}
            exists = within(first + key, 0, formula.key_at.hi)
            logit = ops.where(exists, Substitution(point)(formula.logit), _NOTHING)
            code.write(self._weights, logit, row * (self._tile + 1) + key)

    def _raise_peaks(self) -> None:
        code, tile = self._code, self._tile
        with code.scope(), code.loop(tile, code.thread, code.threads) as row:
            code.write(peak := code.private(F32), before := code.read(self._peaks, row))
            with code.loop(tile) as key:
                logit = code.read(self._weights, row * (tile + 1) + key)
                code.write(peak, ops.Max(code.read(peak), logit))
            code.write(self._peaks, after := code.read(peak), row)
            code.write(self._scales, ops.Exp(before - _shift(after)), row)

    def _accumulate(self, keys: Index) -> None:
        """A tile's terms are summed apart, so that a long row loses none against its total."""
        code, width = self._code, self._width
        sums, totals = code.private(F32, self._sums.size), code.private(F32, self._height)
        with code.loop(keys) as key:
            with self._own(1) as (n, row, _):
                weight = code.read(self._weights, row * (self._tile + 1) + key)
                code.write(totals, code.read(totals, n) + weight, n)
            with self._own(width) as (n, row, channel):
                weight = code.read(self._weights, row * (self._tile + 1) + key)
                place = key * self._pitch + clip(channel, 0, self._channels - 1)
                value = code.read(self._shared, place)
                code.write(sums, ops.Fma(weight, value, code.read(sums, n), is_exact=False), n)
        for whole, part, columns in (self._sums, sums, width), (self._totals, totals, 1):
            with self._own(columns) as (n, row, _):
                scaled = code.read(whole, n) * code.read(self._scales, row)
                code.write(whole, scaled + code.read(part, n), n)

    def _finish(self, results: Sequence[Tensor]) -> None:
        code, formula = self._code, self._formula
        with self._own(self._width) as (n, row, channel):
            place = self._first_row + row
            at = Substitution(
                self._outer | _point(formula.rows, place) | _point((formula.channel,), channel)
            )
            peak = code.read(self._peaks, row)
            spoiled = ops.where(peak.eq(_NOTHING), math.nan, ops.scalar(0, F32))
            total = code.read(self._totals, n // self._width) + spoiled
            mixed = code.read(self._sums, n) + spoiled
            mixed = mixed / total if formula.normalizes else mixed
            with code.when(within(place, 0, _count(formula.rows) - 1)):
                lasts = self._channels - 1, 0
                for result, x, offset, last in zip(results, (mixed, total), formula.offsets, lasts):
                    with code.when(within(channel, 0, last)):
                        code.write(result, ops.convert(x, result.dtype), at(offset))
