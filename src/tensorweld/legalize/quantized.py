"""A product with quantized weights, as one sum whose every term unpacks its own few words."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import F32, I32, U32, DType
from tensorweld.legalize.lowering import Context, Lowered, lowers

_INTEGERS_IN_A_TERM = 32
_FLOATS_IN_A_TERM = 16
_EVERY_BYTE = 0x01010101
_MAGIC = 1.5 * 2**23
"""Adding it leaves a small whole number in the low bits of a float."""


@lowers(ops.QuantizedDot)
def _quantized_dot(op: ops.QuantizedDot, context: Context) -> Lowered:
    if not op.size or not op.x.size:
        return ops.splat(0, op.type)
    count, blocks, block_words = op.words.shape
    most = (_INTEGERS_IN_A_TERM if op.rounds else _FLOATS_IN_A_TERM) * op.bits // 32
    width = max(n for n in range(1, most + 1) if block_words % n == 0)
    terms = blocks * block_words // width

    def for_each_term(x: Value) -> Value:
        repeated = ops.broadcast_leading(x, (*x.shape, block_words // width))
        return ops.reshape(repeated, (x.shape[0], terms, 1))

    columns = [ops.reshape(op.words, (count, terms, width)), for_each_term(op.scales)]
    zero = _whole_number(op.zeros)
    if zero is None:
        columns.append(for_each_term(op.zeros))
    x, peaks = op.rounded_x() if op.rounds else (op.blocks_of_x(), None)
    rows = [ops.reshape(x, (x.shape[0], terms, width * 32 // op.bits))]
    if peaks:
        # The zero point is taken out of a term all at once, through the sum of x.
        sums = ops.reduce(ops.Add, _as_integers(rows[0]), [2])
        offsets = ops.convert(-sums, F32) if zero is None else sums * -zero
        rows = [_as_words(rows[0], op.bits), ops.broadcast_leading(offsets, (*sums.shape, 1))]
        rows.append(for_each_term(peaks))
    dtypes = tuple(y.dtype for y in (*rows, *columns) for _ in range(y.shape[2]))
    layout = dtypes, width, op.bits
    term = _integer_term(*layout, op.bounds_pairs) if peaks else _float_term(*layout, zero)
    product: Value = ops.BlockProduct(term, tuple(rows), tuple(columns))
    product = product * (1 / 127) if peaks else product
    return ops.convert(ops.reshape(product, op.shape), op.dtype)


def _whole_number(zeros: Value) -> int | None:
    """The zero point, if all blocks have the same one and it could be a code."""
    is_code = isinstance(zeros, ops.Splat) and zeros.value in range(256)
    return int(zeros.value) if isinstance(zeros, ops.Splat) and is_code else None


def _as_integers(x: Value) -> Value:
    """Whole numbers that are small, so that no conversion need saturate."""
    return ops.bitcast(x + _MAGIC, I32) - int(np.float32(_MAGIC).view(np.int32))


def _as_words(x: Value, bits: int) -> Value:
    """Whole numbers as bytes, in the order in which a shift and a mask take codes from a word."""
    rows, terms, length = x.shape
    planes = 8 // bits
    values = ops.reshape(x, (rows, terms, length // (4 * planes), 4, planes))
    shifts = ops.broadcast(ops.constant(np.arange(0, 32, 8, dtype=np.uint32)), values.shape, [3])
    placed = (ops.bitcast(values + _MAGIC, U32) & 0xFF) << shifts
    return ops.reshape(ops.reduce(ops.Or, placed, [3]), (rows, terms, length // 4))


def _split(params: Sequence[Value], *counts: int) -> list[Sequence[Value]]:
    """Runs of these lengths, and then the rest."""
    ends = [sum(counts[:n]) for n in range(len(counts) + 1)]
    return [params[start:end] for start, end in zip(ends, [*ends[1:], None])]


def _fields(word: Value, bits: int, count: int, mask: int) -> list[Value]:
    return [(word >> n * bits if n else word) & mask for n in range(count)]


@functools.cache
def _integer_term(dtypes: tuple[DType, ...], width: int, bits: int, pairs_fit: bool) -> Region:
    params, planes, largest = scalar_parameters(dtypes), 8 // bits, 2**bits - 1
    xs, (offset, peak), words, (scale, *zeros) = _split(params, width * planes, 2, width)
    codes = tuple(x for w in words for x in _fields(w, bits, planes, largest * _EVERY_BYTE))
    start = ops.scalar(0, I32) if zeros else offset
    total = ops.convert(
        ops.WordDot(start, codes, tuple(xs), largest=largest, pairs_fit=pairs_fit), F32
    )
    if zeros:
        total = ops.Fma(ops.convert(zeros[0], F32), offset, total, is_exact=False)
    return Region(params, (total, ops.convert(scale, F32) * peak))


@functools.cache
def _float_term(dtypes: tuple[DType, ...], width: int, bits: int, zero: int | None) -> Region:
    params, in_a_word = scalar_parameters(dtypes), 32 // bits
    xs, words, (scale, *zeros) = _split(params, width * in_a_word, width)
    point = ops.convert(zeros[0], F32) if zeros else ops.scalar(zero, F32)
    codes = (x for word in words for x in _fields(word, bits, in_a_word, 2**bits - 1))
    weights = [ops.convert(ops.bitcast(code, I32), F32) - point for code in codes]
    total = xs[0] * weights[0]
    for x, weight in zip(xs[1:], weights[1:]):
        total = ops.Fma(x, weight, total, is_exact=False)
    return Region(params, (total, ops.convert(scale, F32)))
