"""What contractions of quantized and narrow elements are lowered to."""

from __future__ import annotations

import numpy as np

from tensorweld.ir.node import Value
from tensorweld.ir.ops.elementwise import Elementwise
from tensorweld.ir.ops.reductions import evaluate_each
from tensorweld.ir.region import Region
from tensorweld.ir.types import F32, I8, I32, U8, U32, Array, DType, TensorType


class BlockProduct(Value):
    """A matrix product whose terms are any function of a block of a row and a block of a column.

    Each of `rows` is [M, blocks, n] and each of `columns` is [N, blocks, n], for an n of its own.
    `term` takes all those elements of one block in order, and gives two factors. The result is
    [M, N]: the sums of their products over the blocks.
    """

    term: Region
    rows: tuple[Value, ...]
    columns: tuple[Value, ...]

    def infer(self) -> TensorType:
        given = [x.dtype for x in self.inputs for _ in range(x.shape[2])]
        self.require(given == [x.dtype for x in self.term.params], "the term takes other elements")
        self.require(len({x.shape[1] for x in self.inputs}) == 1, "the counts of blocks differ")
        shape = self.rows[0].shape[0], self.columns[0].shape[0]
        return TensorType(shape, self.term.results[0].dtype)

    def evaluate(self, *arrays: Array) -> Array:
        count = len(self.rows)
        spread = [x[:, None] for x in arrays[:count]] + [x[None] for x in arrays[count:]]
        x, y = evaluate_each(self.term, *(part for x in spread for part in np.moveaxis(x, 3, 0)))
        return np.asarray((x.astype(np.float64) * y).sum(2), self.dtype.numpy)


class Word(Elementwise):
    """Two or four narrow elements as the 32 bits that they would be in memory."""

    parts: tuple[Value, ...]

    def result_dtype(self, dtype: DType) -> DType:
        self.require(len(self.parts) * dtype.bits == 32, "the parts do not fill a word")
        return U32

    def evaluate(self, *arrays: Array) -> Array:
        return np.stack(np.broadcast_arrays(*arrays), -1).view(np.uint32)[..., 0]


class WordDot(Elementwise):
    """`start` plus the products of the elements in the words `xs` with those in the words `ys`."""

    start: Value
    xs: tuple[Value, ...]
    ys: tuple[Value, ...]
    elements: tuple[DType, DType] = (U8, I8)
    largest: int = 255
    """No unsigned byte of xs exceeds it, which lets a processor keep narrower sums."""
    pairs_fit: bool = False
    """The two products in each half of a word add up to something that 16 bits hold."""

    def infer(self) -> TensorType:
        words, total = self.start.type.with_dtype(U32), F32 if self.elements[0].is_float else I32
        fits = self.start.dtype is total and all(x.type == words for x in self.xs + self.ys)
        self.require(fits and len(self.xs) == len(self.ys), "expected pairs of words")
        return self.start.type

    def evaluate(self, *arrays: Array) -> Array:
        total, *words = np.broadcast_arrays(*arrays)
        for pair in zip(words, words[len(self.xs) :]):
            x, y = (np.array(z)[..., None].view(t.numpy) for z, t in zip(pair, self.elements))
            total = total + (x.astype(total.dtype) * y.astype(total.dtype)).sum(-1, total.dtype)
        return np.asarray(total)
