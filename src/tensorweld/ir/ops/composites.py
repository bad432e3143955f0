"""Composite ops: each decomposes into a few others, but a back end does better with it whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar, TypeGuard

from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops.build import broadcast, convert, pad_axis, reshape, slice_axis, where
from tensorweld.ir.ops.build_reductions import reduce
from tensorweld.ir.ops.constants import Iota, Undefined, splat
from tensorweld.ir.ops.contractions import Dot, DotDims
from tensorweld.ir.ops.elementwise import Abs, Max, RoundEven
from tensorweld.ir.ops.shape import Slice
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import F32, I64, U32, Array, TensorType

_LEAST_PEAK = 1e-30
"""A block of zeros still needs a scale that can be inverted."""


class Decomposable(Value):
    decompose: ClassVar[Callable[..., Value]]
    """The same value in StableHLO's ops."""

    def evaluate(self, *arrays: Array) -> Array:
        params = parameters(x.type for x in self.inputs)
        return Region(params, (self.with_operands(params).decompose(),)).evaluate(*arrays)[0]


class Prefix(Decomposable):
    """A length mask: x where the index along an axis is below `count`, and `fill` elsewhere.

    A reduction for which the fill is neutral takes the count as a dynamic loop bound. The count is
    a scalar, or else *ragged*: it has the leading axes of x, and so gives each row its own length.
    """

    x: Value
    axis: int
    count: Value
    fill: Value

    def infer(self) -> TensorType:
        self.require(0 <= self.axis < self.x.rank, f"there is no axis {self.axis}")
        self.require(self.count.dtype.is_signed, "the count is no integer")
        rows = self.x.shape[: min(self.count.rank, self.axis)]
        self.require(self.count.shape == rows, "the count does not have the axes that come first")
        self.require(self.fill.type == self.x.type.with_shape(()), "the fill is not one element")
        return self.x.type

    def decompose(self) -> Value:
        count = broadcast(convert(self.count, I64), self.shape, range(self.count.rank))
        return where(Iota(count.type, self.axis) < count, self.x, broadcast(self.fill, self.shape))


def is_hint(node: Node) -> TypeGuard[Prefix]:
    """Whether it is a length mask that only says that nothing past its count matters."""
    return isinstance(node, Prefix) and isinstance(node.fill, Undefined)


class QuantizedDot(Decomposable):
    """`x[..., K] @ W.T`, where each block of a row of W is `(codes - zero) * scale`.

    `words` is [N, blocks, words in a block], with the first code in a word's lowest bits. Codes
    past K are ignored. `scales` and `zeros` are [N, blocks]. Sums are taken in f32.
    """

    x: Value
    words: Value
    scales: Value
    zeros: Value
    bits: int
    rounds: bool
    """Each block of x is first rounded to 8 bits, so that the products are of integers."""
    bounds_pairs: bool = False
    """Its steps are also so large that no pair's sum is past 128. Two products with 8-bit codes
    then fit in 16 bits, which `vpmaddubsw` needs."""

    def infer(self) -> TensorType:
        x, words = self.x, self.words
        self.require(self.bits in (2, 4, 8), "codes must have 2, 4 or 8 bits")
        self.require(words.dtype is U32 and words.rank == 3, "the codes are not blocks of words")
        self.require(x.rank and x.dtype.is_float and self.scales.dtype.is_float, "expected floats")
        fits = self.scales.shape == self.zeros.shape == words.shape[:2]
        self.require(fits, "each block needs one scale and one zero point")
        fits = self.block > 0 and -(-x.shape[-1] // self.block) == words.shape[1]
        self.require(fits, "the blocks do not fit the operand's last axis")
        return x.type.with_shape((*x.shape[:-1], words.shape[0]))

    @property
    def block(self) -> int:
        return self.words.shape[2] * 32 // self.bits

    def blocks_of_x(self) -> Value:
        """[rows, blocks, block], padded with zeros."""
        *rows, length = self.x.shape
        x, blocks = convert(self.x, F32), self.words.shape[1]
        if spare := blocks * self.block - length:
            x = pad_axis(x, -1, 0, spare)
        return reshape(x, (self.x.type.with_shape(rows).size, blocks, self.block))

    def rounded_x(self) -> tuple[Value, Value]:
        """`blocks_of_x` as whole numbers up to 127, and what 127 stands for in each block."""
        x = self.blocks_of_x()
        sizes: Value = Abs(x)
        if self.bounds_pairs:
            left, right = (Slice(x, (0, 0, at), x.shape, (1, 1, 2)) for at in (0, 1))
            sizes = Max(Max(Abs(left), Abs(right)), Abs(left + right))
        peaks = reduce(Max, sizes, [2], _LEAST_PEAK)
        return RoundEven(x * broadcast(127 / peaks, x.shape, (0, 1))), peaks

    def decompose(self) -> Value:
        x = self.blocks_of_x()
        if self.rounds:
            x, peaks = self.rounded_x()
            x *= broadcast(peaks / 127, x.shape, (0, 1))
        words = broadcast(self.words, (*self.words.shape, 32 // self.bits), range(3))
        codes = words >> Iota(words.type, 3) * self.bits & splat(2**self.bits - 1, words.type)
        codes, zeros, scales = (
            broadcast(convert(part, F32), words.shape, range(part.rank))
            for part in (codes, self.zeros, self.scales)
        )
        padded = x.shape[1] * self.block
        x, weights = (
            slice_axis(reshape(y, (y.shape[0], padded)), 1, 0, self.x.shape[-1])
            for y in (x, (codes - zeros) * scales)
        )
        return convert(reshape(Dot(x, weights, DotDims((1,), (1,)), F32), self.shape), self.dtype)
