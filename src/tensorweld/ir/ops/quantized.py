"""What a `QuantizedDot` is legalized to."""

from __future__ import annotations

import numpy as np

from tensorweld.ir.node import Value
from tensorweld.ir.ops.elementwise import Elementwise
from tensorweld.ir.ops.reductions import evaluate_each
from tensorweld.ir.region import Region
from tensorweld.ir.types import I32, U32, Array, TensorType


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


class ByteDot(Elementwise):
    """`start` plus the products of the unsigned bytes of `codes` with the signed ones of `xs`."""

    start: Value
    codes: tuple[Value, ...]
    xs: tuple[Value, ...]
    largest: int
    """No byte of the codes exceeds it, which lets a processor keep narrower sums."""

    def infer(self) -> TensorType:
        words = self.start.type.with_dtype(U32)
        fits = self.start.dtype is I32 and all(x.type == words for x in self.codes + self.xs)
        self.require(fits and len(self.codes) == len(self.xs), "expected pairs of words")
        return self.start.type

    def evaluate(self, *arrays: Array) -> Array:
        total, *words = np.broadcast_arrays(*arrays)
        for codes, xs in zip(words, words[len(self.codes) :]):
            left, right = np.array(codes)[..., None], np.array(xs)[..., None]
            products = left.view(np.uint8).astype(np.int32) * right.view(np.int8)
            total = total + products.sum(-1, np.int32)
        return np.asarray(total)
